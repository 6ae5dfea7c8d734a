"""`lm_eval --model ledom`: the adapters of `ledom eval` behind the harness's own command line and Python calls.

The harness gives a model only finished prompts, but a reverse model's prompts are built from the tasks' rows. So
importing this module wraps `lm_eval.evaluator.evaluate`, to pass the tasks to a `LedomLM` and to no other model.
"""

import inspect
import json
import os
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import xxhash
from lm_eval import evaluator
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CachingLM
from sqlitedict import SqliteDict

from ledom.checkpoint.loader import open_any_model
from ledom.checkpoint.resolve import compute_model_fingerprint
from ledom.config.defaults import DEFAULT_PRECISION
from ledom.config.schema import EvalConfig
from ledom.direction import Direction
from ledom.errors import InputError
from ledom.evaluate.harness import create_harness_lm
from ledom.evaluate.registration import register_harness_model
from ledom.evaluate.registry import load_task_registry
from ledom.evaluate.tasks import Benchmark, check_gen_kwargs
from ledom.inference.loader import load_on_devices, resolve_devices, resolve_precision
from ledom.utils.logging import configure_logging, log
from ledom.utils.paths import expand_home
from ledom.utils.versions import get_versions

_MODEL_ARGS = "pretrained, direction, protocol, precision, server, templates, max_length"
# Ledom sizes its batches by tokens, and never runs a model directory's code.
_UNUSED_ARGS = {"batch_size", "max_batch_size", "trust_remote_code"}


class LedomLM(LM):
    """A harness model for any `MODEL` that Ledom opens. See docs/guides/evaluation.md for its arguments."""

    def __init__(
        self,
        pretrained: str | Path | None = None,
        *,
        direction: Direction | None = None,
        protocol: str = "paper",
        precision: str = DEFAULT_PRECISION.value,
        server: str | None = None,
        templates: str | Path | None = None,
        max_length: int | None = None,
        device: str | None = None,
        **other_args: Any,
    ) -> None:
        super().__init__()
        if unknown_keys := sorted(other_args.keys() - _UNUSED_ARGS):
            raise InputError(f"--model ledom has no argument {unknown_keys[0]}; its arguments are {_MODEL_ARGS}")
        if pretrained is None:
            raise InputError("--model ledom needs --model_args pretrained=MODEL")
        if protocol not in ("paper", "posterior"):
            raise InputError(f"protocol must be paper or posterior, not {protocol}")
        if direction not in (None, "reverse", "forward"):
            raise InputError(f"direction must be reverse or forward, not {direction}")
        if "LOCAL_RANK" in os.environ and (world_size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            raise InputError(
                f"--model ledom starts its own workers, but WORLD_SIZE={world_size}; "
                "run one lm_eval process with --device all, without accelerate or torchrun"
            )
        if not log.hasHandlers():
            configure_logging()
        if device == "cuda:0" and not torch.cuda.is_available():  # the harness's default, even without a GPU
            device = "cpu"
        self._protocol = protocol
        self._registry = load_task_registry(expand_home(Path(templates)) if templates else None)
        self._precision = resolve_precision(precision, resolve_devices(device))
        self._model = open_any_model(Path(str(pretrained)), direction, server)
        self._lm = load_on_devices(self._model, device, self._precision)
        if max_length is not None:
            if type(max_length) is not int or not 2 <= max_length <= self._lm.context:
                raise InputError(f"max_length must be from 2 to the context of {self._lm.context}, not {max_length!r}")
            self._lm.context = max_length
        self._bind_tasks({"tasks": {}})

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._adapter.loglikelihood(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._adapter.loglikelihood_rolling(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._adapter.generate_until(requests)

    def get_model_info(self) -> dict[str, Any]:
        """Return the fields that the harness adds to the `config` of its results."""
        return {
            "direction": self._lm.direction,
            "protocol": self._adapter.protocol,
            "precision": None if self._model.server else self._precision,
            "max_length": self._lm.context,
            "ledom_version": get_versions()["ledom"],
        }

    def run_evaluation(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the harness's `evaluate(**arguments)`, whose `lm` is this model or a cache around it."""
        self._check_prompt_options(arguments)
        self._bind_tasks(arguments["task_dict"])
        if isinstance(cache := arguments["lm"], CachingLM):
            # Its keys are the harness's prompts alone, which do not tell models, directions or protocols apart.
            cache.dbdict.close()
            cache.dbdict = SqliteDict(cache.cache_db, f"ledom_{self._compute_fingerprint()}", autocommit=True)
        log.info(f"Evaluating a {self._lm.direction} model with the {self._adapter.protocol} protocol")
        output = _evaluate(**arguments)
        self._adapter.remove_undefined_metrics(output)
        for name, samples in output.get("samples", {}).items():
            doc_ids = {doc_id: index for index, doc_id in enumerate((arguments.get("samples") or {}).get(name, ()))}
            for sample in samples:
                key = name, doc_ids.get(sample["doc_id"], sample["doc_id"])  # --samples renumbers the examples
                sample["ledom_requests"] = self._adapter.describe_requests(key)
        if count := len(self._adapter.truncated_examples):
            log.warning(f"{count} example(s) were truncated to fit the context of {self._lm.context} tokens")
        return output

    def _check_prompt_options(self, arguments: dict[str, Any]) -> None:
        if arguments.get("apply_chat_template"):
            hint = "a template's turns read forward" if self._lm.direction == "reverse" else "use --model hf for that"
            raise InputError(f"--model ledom does not support --apply_chat_template; {hint}")
        if arguments.get("system_instruction") and self._lm.direction == "reverse":
            raise InputError(
                f"the {self._protocol} protocol has no --system_instruction; add it to the question in a templates file"
            )

    def _bind_tasks(self, task_dict: dict[str, Any]) -> None:
        if "tasks" not in task_dict:
            raise InputError("task_dict must be the result of TaskManager.load, not of the deprecated get_task_dict")
        for task in task_dict["tasks"].values():
            check_gen_kwargs(task)
        config = EvalConfig(seed=torch.initial_seed())  # the third value of --seed, as for the `hf` model's sampling
        self._adapter = create_harness_lm(self._lm, config, Benchmark("", self._registry, task_dict), self._protocol)

    def _compute_fingerprint(self) -> str:
        """Hash everything apart from a request that determines its result."""
        settings = [compute_model_fingerprint(self._model.directory), self._model.server, self._registry.model_dump()]
        return xxhash.xxh3_64_hexdigest(json.dumps([*settings, self.get_model_info()]).encode())


_evaluate = evaluator.evaluate


@wraps(_evaluate)
def _evaluate_any_model(*args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(_evaluate).bind(*args, **kwargs).arguments
    model = arguments["lm"].lm if isinstance(arguments["lm"], CachingLM) else arguments["lm"]
    return model.run_evaluation(arguments) if isinstance(model, LedomLM) else _evaluate(*args, **kwargs)


evaluator.evaluate = _evaluate_any_model
register_harness_model()
