"""Runs benchmarks on one model, and converts the harness's output to results and per-example logs."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval import evaluator

from ledom.config.schema import EvalConfig
from ledom.evaluate.harness import ForwardHarnessLM, create_harness_lm
from ledom.evaluate.results import EvalResult
from ledom.evaluate.tasks import Benchmark
from ledom.inference.language_model import LanguageModel
from ledom.utils.files import write_atomically
from ledom.utils.logging import log


def run_benchmarks(
    lm: LanguageModel,
    benchmarks: Sequence[Benchmark],
    config: EvalConfig,
    output_directory: Path | None = None,
    with_stderr: bool = True,
) -> Iterator[EvalResult]:
    """Yield a result for each benchmark, protocol and metric. `output_directory` gets each example's prompt and output.

    `with_stderr=False` omits standard errors, some of which the harness bootstraps in forked processes.
    """
    options = {"confirm_run_unsafe_code": config.run_code} | ({} if with_stderr else {"bootstrap_iters": 0})
    for benchmark in benchmarks:
        reverse_protocols = [name for name in config.protocols if name == "paper" or benchmark.is_multiple_choice]
        for protocol in dict.fromkeys(reverse_protocols) if lm.direction == "reverse" else ["forward"]:
            log.info(f"Evaluating {benchmark.name} ({protocol})")
            for task in benchmark.tasks.values():
                task.set_fewshot_seed(config.seed)
            harness_lm = create_harness_lm(lm, config, benchmark, protocol)
            with redirect_stdout(sys.stderr):
                harness_output = evaluator.evaluate(harness_lm, benchmark.task_dict, config.limit, **options)
            harness_lm.remove_undefined_metrics(harness_output)
            if output_directory:
                rows = _build_example_logs(harness_output["samples"], harness_lm)
                text = "".join(json.dumps(row, default=str) + "\n" for row in rows)
                write_atomically(output_directory / f"{Path(benchmark.name).stem}-{protocol}.jsonl", text.encode())
            yield from _extract_results(benchmark, harness_output, harness_lm)


def _extract_results(
    benchmark: Benchmark, harness_output: dict[str, Any], harness_lm: ForwardHarnessLM
) -> Iterator[EvalResult]:
    """Yield the metrics of a group's aggregate if it has one, otherwise those of each task."""
    # A metric's key is "metric,filter", where the filter extracts the answer.
    has_aggregate = any("," in key for key in harness_output["results"].get(benchmark.name, ()))
    for name in [benchmark.name] if has_aggregate else benchmark.tasks:
        metrics = harness_output["results"][name]
        tasks = benchmark.tasks if has_aggregate else {name: benchmark.tasks[name]}
        docs = [(task, doc) for task in tasks.values() for _, doc in task.doc_iterator(limit=harness_lm.config.limit)]
        for key, value in metrics.items():
            metric, comma, filter_name = key.partition(",")
            if not comma or metric.endswith("_stderr"):
                continue
            stderr = metrics.get(f"{metric}_stderr,{filter_name}")  # may be NaN or "N/A"
            yield EvalResult(
                task=name,
                protocol=harness_lm.protocol,
                metric=metric if filter_name == "none" else key,
                score=float(value),
                stderr=float(stderr) if isinstance(stderr, float) and not math.isnan(stderr) else None,
                chance=_compute_chance_accuracy(metric, docs),
                example_count=len(docs),
                shot_count=max(task.config.num_fewshot for task in tasks.values()),
                truncated_count=sum(task_name in tasks for task_name, _ in harness_lm.truncated_examples),
            )


def _compute_chance_accuracy(metric: str, docs: list[tuple[Any, dict[str, Any]]]) -> float | None:
    if not metric.startswith(("acc", "exact_match", "pass@")):
        return None
    return fmean(
        1 / len(task.doc_to_choice(doc)) if task.OUTPUT_TYPE == "multiple_choice" else 0.0 for task, doc in docs
    )


def _build_example_logs(
    samples: dict[str, list[dict[str, Any]]], harness_lm: ForwardHarnessLM
) -> Iterator[dict[str, Any]]:
    """Yield one JSON row per example, with its requests, outputs and metrics."""
    for task, task_samples in samples.items():
        rows: dict[int, dict[str, Any]] = {}
        for sample in task_samples:  # an example occurs once per filter
            doc_id, filter_name = sample["doc_id"], sample["filter"]
            requests = harness_lm.describe_requests((task, doc_id))
            row = {"task": task, "example": doc_id, "row": sample["doc"], "requests": requests, "metrics": {}}
            row = rows.setdefault(doc_id, row | {"outputs": [responses[0] for responses in sample["resps"]]})
            for metric in sample["metrics"]:
                row["metrics"][metric if filter_name == "none" else f"{metric},{filter_name}"] = sample[metric]
        yield from rows.values()
