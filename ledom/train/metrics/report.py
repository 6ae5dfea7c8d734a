"""`ledom report`: reads several runs, and summarizes their metrics and the settings on which they differ."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from tabulate import tabulate

from ledom.config.loader import flatten_config, validate_config
from ledom.config.schema import Config
from ledom.errors import InputError
from ledom.run.metrics_file import PARENT_METRICS_FILE, MetricsRecord, read_metrics, read_metrics_with_parents
from ledom.utils.files import read_json
from ledom.utils.paths import expand_home
from ledom.utils.storage.filesystem import redact_url

TOKENIZER_SETTING = "hash of the tokenizer"


@dataclass(frozen=True)
class RunHistory:
    """A run's metrics. Those of a branch start with its parents' records."""

    name: str
    direction: str
    step_records: list[MetricsRecord]
    validation_records: list[MetricsRecord]
    parent_step_count: int  # how many of `step_records` are the parents'
    settings: dict[str, Any]  # of its latest launch, by dotted key, with the hashes of its data

    @property
    def is_finished(self) -> bool:
        return self.step_records[-1]["step"] >= self.settings.get("train.steps", 0)


def read_run_histories(run_directories: list[Path]) -> list[RunHistory]:
    """Read the metrics of `run_directories`. Each run's name is its path relative to their common parent."""
    run_directories = [expand_home(directory).resolve() for directory in run_directories]
    common_parent, runs = os.path.commonpath([directory.parent for directory in run_directories]), []
    for directory in run_directories:
        records = read_metrics_with_parents(directory)
        if not (step_records := [record for record in records if "loss" in record]):
            raise InputError(f"{directory} is not a run directory with at least one logged step")
        settings = _read_settings(directory)
        validation_records = [record for record in records if "validation" in record]
        parent_records = read_metrics(path) if (path := directory / PARENT_METRICS_FILE).exists() else []
        parent_step_count = sum("loss" in record for record in parent_records)
        name = str(directory.relative_to(common_parent))
        runs.append(
            RunHistory(name, settings["direction"], step_records, validation_records, parent_step_count, settings)
        )
    return runs


def _read_settings(run_directory: Path) -> dict[str, Any]:
    metadata = read_json(run_directory / "run.json")
    config_dict = metadata["config"]
    with suppress(InputError):  # adds the defaults that an earlier release lacked; a later one may have unknown keys
        config_dict = validate_config(Config, config_dict).model_dump(mode="json")
    values = dict(flatten_config(config_dict)) | dict(flatten_config(metadata.get("hashes", {}), "hash of "))
    values.pop("run_dir", None)
    return {key: redact_url(value) if isinstance(value, str) else value for key, value in values.items()}


def find_differing_settings(runs: list[RunHistory]) -> dict[str, list[Any]]:
    """Return each run's value, or None if it has none, for each setting on which `runs` differ."""
    values = {key: [run.settings.get(key) for run in runs] for run in runs for key in run.settings}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def format_setting(value: Any) -> str:
    """Return `value` as it is written in an override."""
    return value if isinstance(value, str) else json.dumps(value)


def summarize_runs(runs: list[RunHistory]) -> list[dict[str, Any]]:
    """Return each run's summary, with its values of the differing settings under "settings"."""
    settings = find_differing_settings(runs)
    return [
        summarize_run(run) | {"settings": {key: settings[key][i] for key in settings}} for i, run in enumerate(runs)
    ]


def summarize_run(run: RunHistory) -> dict[str, Any]:
    """Return the summary table's row for `run`. "loss" is the mean over the last 1% of its own steps."""
    records = run.step_records[run.parent_step_count :] or run.step_records
    last_losses = [record["loss"] for record in records[-max(1, len(records) // 100) :] if record["loss"] is not None]
    metrics_by_source = run.validation_records[-1]["validation"] if run.validation_records else {}
    return {
        "run": run.name,
        "direction": run.direction,
        "step": run.step_records[-1]["step"],
        "tokens": run.step_records[-1]["tokens"],
        "loss": fmean(last_losses) if last_losses else None,
        "tokens_per_s": median(record["tokens_per_s"] for record in records),
        "skipped": sum("skipped" in record for record in records),
        "bits_per_byte": {name: metrics["bits_per_byte"] for name, metrics in metrics_by_source.items()},
    }


def format_run_summaries(summaries: list[dict[str, Any]]) -> str:
    """Return plain-text tables of the metrics and of any differing settings in the result of `summarize_runs`."""
    keys = [key for key in summaries[0] if key != "settings"]
    tables = [[keys, *([_format_cell(summary[key]) for key in keys] for summary in summaries)]]
    if names := list(summaries[0]["settings"]):
        rows = ([name, *(format_setting(summary["settings"][name]) for summary in summaries)] for name in names)
        tables.append([["setting", *(summary["run"] for summary in summaries)], *rows])
    return "\n\n".join(tabulate(rows, tablefmt="plain", disable_numparse=True) for rows in tables)


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_cell(metric)}" for name, metric in value.items())
    if isinstance(value, int | float):
        return f"{value:.4f}" if isinstance(value, float) and value < 100 else f"{value:,.0f}"
    return value or "-"
