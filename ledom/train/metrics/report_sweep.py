"""Finds the setting that a sweep varied, and plots the runs' final results against it."""

from collections import defaultdict
from fnmatch import fnmatch
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ledom.train.metrics.report import RunHistory, find_differing_settings, format_setting, summarize_run

_OPERATIONAL_SETTINGS = "benchmarks.*", "checkpoint.*", "monitor.*", "validation.*", "data.cache_*"
_MARKERS = "osD^vP"
_MAX_LEGEND_ENTRIES = 8


def find_swept_setting(settings: dict[str, list[Any]]) -> str | None:
    """Return the key of `settings` with the most distinct values, preferring a number, or None if there is no sweep.

    Twins are no sweep, and seeds are one only if nothing else varies. The step count often derives from other settings.
    """

    def get_priority(key: str) -> tuple[bool, int, bool, bool]:
        value_count = len(set(map(format_setting, settings[key])))
        return key != "train.seed", value_count, key != "train.steps", _are_numbers(settings[key])

    keys = [key for key in settings if key != "direction" and not key.startswith("hash of ") and _affects_model(key)]
    return max(keys, key=get_priority, default=None)


def list_final_metrics(runs: list[RunHistory], include_loss: bool) -> dict[str, list[float | None]]:
    """Return each run's final values by panel title. Validation uses only the sources that all validated runs have."""
    summaries = list(map(summarize_run, runs))
    metrics = {"Final training loss": [summary["loss"] for summary in summaries]} if include_loss else {}
    validations = [summary["bits_per_byte"] for summary in summaries]
    if any(validations) and (names := set.intersection(*map(set, filter(None, validations)))):
        rows = [[validation.get(name) for name in sorted(names)] for validation in validations]
        metrics["Final bits per byte, mean of sources"] = [None if None in row else fmean(row) for row in rows]
    return metrics


def group_runs(runs: list[RunHistory], swept_key: str) -> dict[str, list[int]]:
    """Return the indices of the runs in each series, by a label of the other settings that they share.

    A setting that the swept one determines, as a model's width may determine its head count, forms no series.
    """
    settings = {key: list(map(format_setting, values)) for key, values in find_differing_settings(runs).items()}
    value_count = len(set(settings[swept_key]))
    keys = [
        key
        for key, values in settings.items()
        if _affects_model(key)
        and (key == "direction" or len(set(zip(settings[swept_key], values, strict=True))) > value_count)
    ]
    groups = defaultdict(list)
    for index in range(len(runs)):
        groups[", ".join(f"{key}={settings[key][index]}" for key in keys)].append(index)
    return groups


def plot_sweep(axes: Axes, runs: list[RunHistory], swept_key: str, results: list[float | None]) -> None:
    """Plot `results` against the setting `swept_key`, in each run's colour. An unfinished run's marker is hollow."""
    values = [run.settings.get(swept_key) for run in runs]
    labels = [format_setting(value)[-20:] for value in values]
    is_numeric = _are_numbers(values)
    x = np.array(values if is_numeric else [values.index(value) for value in values], float)
    y = np.array(results, float)
    if is_numeric and x.min() > 0 and x.max() >= 4 * x.min() and swept_key != "train.seed":
        axes.set_xscale("log")
    groups = group_runs(runs, swept_key)
    for number, (label, indices) in enumerate(groups.items()):
        marker = _MARKERS[number % len(_MARKERS)]
        joined = sorted((index for index in indices if runs[index].is_finished), key=lambda index: x[index])
        line_style = "-" if is_numeric and swept_key != "train.seed" else ""
        axes.plot(x[joined], y[joined], marker + line_style, color="darkgray", linewidth=1, label=label[:60])
        for index in indices:
            fill_style = "full" if runs[index].is_finished else "none"
            axes.plot(x[index], y[index], marker, color=f"C{index}", fillstyle=fill_style, markersize=7)
    ticks = dict(zip(x, labels, strict=True))
    axes.set_xticks(list(ticks), list(ticks.values()), parse_math=False)
    axes.minorticks_off()
    axes.margins(0.12)
    axes.set_xlabel(
        swept_key + ("" if all(run.is_finished for run in runs) else " (hollow: unfinished)"), parse_math=False
    )
    axes.grid(alpha=0.3)
    if 1 < len(groups) <= _MAX_LEGEND_ENTRIES:
        for text in axes.legend(fontsize=8).texts:
            text.set_parse_math(False)


def _affects_model(key: str) -> bool:
    return not any(fnmatch(key, pattern) for pattern in _OPERATIONAL_SETTINGS)


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)
