"""Loads benchmarks by name as lm-evaluation-harness tasks. Only this module imports its private modules."""

import difflib
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.api.task
import lm_eval.tasks
from lm_eval.api.samplers import FirstNSampler
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Kind, TaskIndex

from ledom.config.schema import EvalConfig
from ledom.errors import DependencyError, InputError, LedomError
from ledom.evaluate import humaneval
from ledom.evaluate.local_data import build_local_overrides
from ledom.evaluate.registry import TaskRegistry, TaskSpec, load_task_registry

_HARNESS_TASKS_DIRECTORY = Path(lm_eval.tasks.__file__).parent
SAMPLING_GEN_KWARGS = "top_k", "top_p", "min_new_tokens", "repetition_penalty"  # fields of `SamplingParams`
_GEN_KWARGS = "until", "max_gen_toks", "do_sample", "temperature", *SAMPLING_GEN_KWARGS

# For each of MMLU's 57 subjects, the harness would print a progress bar and a hint about its own command line.
lm_eval.api.task.tqdm = lambda rows, **_: rows
lm_eval.api.task.eval_logger.addFilter(lambda record: "Custom kwargs" not in record.getMessage())


@dataclass(frozen=True)
class Benchmark:
    """Loaded harness tasks, such as one task or the subjects of MMLU, with their prompt templates."""

    name: str
    registry: TaskRegistry
    task_dict: dict[str, Any]  # the argument of `lm_eval.evaluator.evaluate`

    @property
    def tasks(self) -> dict[str, Any]:
        return self.task_dict["tasks"]

    @property
    def is_multiple_choice(self) -> bool:
        return all(task.OUTPUT_TYPE == "multiple_choice" for task in self.tasks.values())

    def get_task_spec(self, task_name: str) -> TaskSpec:
        """Return the registry's entry for the task, or else for a group that contains it, or else for `name`."""
        groups = self.task_dict.get("groups", {}).items()
        group_names = [name for name, group in groups if self.tasks[task_name] in group.get_all_tasks()]
        return self.registry.get_task_spec(_get_spec_name(task_name), *reversed(group_names), self.name)


def load_benchmarks(config: EvalConfig) -> list[Benchmark]:
    """Load `config.tasks`. An invalid name, dataset or option raises `InputError` here, before any model runs."""
    registry, benchmarks = load_task_registry(config.templates), []
    for name in dict.fromkeys(config.tasks):
        spec = registry.get_task_spec(spec_name := _get_spec_name(name))
        directory = config.data_dir / spec_name if config.data_dir and spec.examples else None
        benchmark = Benchmark(name, registry, _load_task_dict(name, spec, directory))
        if config.protocols == ("posterior",) and not benchmark.is_multiple_choice:
            raise InputError(f"the posterior protocol is for multiple choice, which {name} is not")
        for task in benchmark.tasks.values():
            _configure_task(task, spec, config)
        benchmarks.append(benchmark)
    return benchmarks


def check_task_names(config: EvalConfig) -> None:
    """Raise `InputError` if a name in `config.tasks` is unknown, without reading any task's data."""
    registry = load_task_registry(config.templates)
    for name in config.tasks:
        _find_task(name, registry.get_task_spec(_get_spec_name(name)), {})


def check_gen_kwargs(task: Any) -> None:
    """Raise `InputError` if `task` has a generation option that Ledom would not apply."""
    if task.OUTPUT_TYPE == "generate_until":
        for key, value in normalize_gen_kwargs(task.config.generation_kwargs or {}).items():
            if key not in _GEN_KWARGS and value is not None and (key, value) != ("num_beams", 1):
                raise InputError(
                    f"{task.config.task} has the generation option {key}={value!r}; "
                    f"Ledom applies only {', '.join(_GEN_KWARGS)}"
                )


def _get_spec_name(name: str) -> str:
    """Return the task's key in the registry. MMLU's subjects share one."""
    is_mmlu_subject = name.startswith("mmlu_") and name in _build_task_index(_HARNESS_TASKS_DIRECTORY / "mmlu/default")
    return "mmlu" if is_mmlu_subject else name


def _find_task(name: str, spec: TaskSpec, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Return the harness's entry for the task, the index of its subtasks, and the overrides to build it with."""
    if name == "humaneval":
        overrides = humaneval.build_task_config() | overrides
        index, entry = {}, TaskIndex.entry_from_config(overrides)
    elif name.endswith((".yaml", ".yml")) and Path(name).is_file():
        entry = TaskIndex.entry_from_path(Path(name))
        is_group = entry and entry.kind == Kind.GROUP
        index = _build_task_index(_HARNESS_TASKS_DIRECTORY) | _build_task_index(Path(name).parent) if is_group else {}
    else:
        index = _build_task_index(_HARNESS_TASKS_DIRECTORY / (spec.folder or ""))  # the full index takes many seconds
        entry = index.get(name)
    if entry is None:
        hint = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name.lower(), index, 1))
        raise InputError(f"lm-evaluation-harness has no task {name}{hint}")
    return entry, index, overrides


def _load_task_dict(name: str, spec: TaskSpec, directory: Path | None) -> dict[str, Any]:
    entry, index, overrides = _find_task(name, spec, build_local_overrides(spec, directory) if directory else {})
    try:
        task_or_group = TaskFactory(meta={}).build(entry, overrides=overrides, registry=index)
    except LedomError:
        raise
    except Exception as error:  # a task's own code may raise any exception
        source = directory or "its source"
        raise InputError(f"cannot load {name} from {source}: {type(error).__name__}: {error}") from None
    return lm_eval.tasks.TaskManager(include_defaults=False).load(task_or_group)


@cache
def _build_task_index(directory: Path) -> dict[str, Any]:
    return TaskIndex().build([directory])


def _configure_task(task: Any, spec: TaskSpec, config: EvalConfig) -> None:
    """Check that `task` may run, and set its number of few-shot examples and their sampler."""
    name = task.config.task
    check_gen_kwargs(task)
    if getattr(task, "UNSAFE_CODE", False) and not config.run_code:
        raise InputError(f"{name} executes model-generated code; allow that with --run-code (benchmarks.run_code)")
    if name == "humaneval" and not humaneval.run_program("pass"):
        raise DependencyError(f"cannot grade humaneval: {sys.executable} does not start within the resource limits")
    shot_count = next(count for count in (config.shots, spec.shots, task.config.num_fewshot, 0) if count is not None)
    if task.config.num_fewshot == 0 and spec.shots is None:
        shot_count = 0  # in the harness, an explicit 0 marks a task as zero-shot only
    row_count = len(task.sampler.df) - uses_test_split_for_fewshot(task) if hasattr(task, "sampler") else 0
    if shot_count > row_count:
        raise InputError(
            f"{name} has {row_count} rows to sample few-shot examples from, fewer than {shot_count}; "
            "reduce --shots (benchmarks.shots)"
        )
    task.set_config("num_fewshot", shot_count)
    if config.same_shots and shot_count:
        task.sampler = FirstNSampler(task.sampler.df[: shot_count + 1])  # one row may be the evaluated example


def uses_test_split_for_fewshot(task: Any) -> bool:
    """Return whether the harness must exclude the evaluated example when it samples few-shot examples."""
    return task.fewshot_cfg.split == task.config.test_split
