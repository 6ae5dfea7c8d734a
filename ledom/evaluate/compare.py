"""Runs the same benchmarks on several models in sequence."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ledom.checkpoint.loader import open_any_model
from ledom.config.schema import EvalConfig
from ledom.errors import InputError
from ledom.evaluate.results import EvalResult
from ledom.evaluate.run import run_benchmarks
from ledom.evaluate.tasks import load_benchmarks
from ledom.inference.lazy_model import LazyModel
from ledom.inference.loader import load_on_devices
from ledom.utils.files import write_json
from ledom.utils.logging import log
from ledom.utils.paths import check_directory_unused


def compare_models(
    directions: dict[Path, Any],
    config: EvalConfig,
    device: str | None,
    precision: str,
    output_directory: Path | None,
    servers: Sequence[str] = (),
) -> dict[str, list[EvalResult]]:
    """Evaluate each model in `directions`, which maps it to its direction or None, and return the results by model.

    `output_directory` gets one subdirectory per model, with results.json and each example's prompts and outputs.
    `servers` is empty, or has for each model the URL of the server that runs its weights.
    """
    if servers and len(servers) != len(directions):
        raise InputError(f"--server is given {len(servers)} times for {len(directions)} model(s); give one per model")
    server_by_model = dict(zip(directions, servers, strict=False))
    if output_directory:
        check_directory_unused(output_directory)
    benchmarks = load_benchmarks(config)
    for model, direction in list(directions.items())[1:]:
        # Reject an invalid model or server before the first model runs for hours.
        if (opened_model := open_any_model(model, direction, server_by_model.get(model))).server is not None:
            load_on_devices(opened_model, device, precision).executor.close()
    results: dict[str, list[EvalResult]] = {}
    for model_number, (model, direction) in enumerate(directions.items(), 1):
        lm = LazyModel(model, device, direction, precision, server=server_by_model.get(model)).lm
        if directory := output_directory and output_directory / re.sub(r"[^\w.-]", "_", f"{model_number}-{model.name}"):
            directory.mkdir(parents=True)
        model_results = results[str(model)] = []
        for result in run_benchmarks(lm, benchmarks, config, directory):
            model_results.append(result)
            log.info(f"{model}: {result.task} ({result.protocol}) {result.metric} {result.score:.4f}")
            if directory:
                metadata = {"model": str(model), "settings": config.model_dump(mode="json")}
                rows = [model_result.to_json() for model_result in model_results]
                write_json(directory / "results.json", metadata | {"results": rows})
        lm.executor.close()  # free its memory before the next model is loaded
    return results
