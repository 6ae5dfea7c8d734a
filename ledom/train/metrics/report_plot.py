"""The plot of `ledom report`: each run's curves, their differences, and the final results of a sweep."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from ledom.train.metrics.report import TOKENIZER_SETTING, RunHistory, find_differing_settings
from ledom.train.metrics.report_sweep import find_swept_setting, list_final_metrics, plot_sweep
from ledom.utils.logging import log
from ledom.utils.paths import check_plot_suffix

_SMOOTHED_POINT_COUNT, _SMOOTHED_DIFFERENCE_COUNT = 200, 25  # a difference is small beside its noise
_COLUMN_COUNT = 4
_STEP_METRIC_TITLES = {
    "loss": "Training loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens/s",
}


def plot_runs(runs: list[RunHistory], output_path: Path) -> None:
    """Plot the metrics of `runs` against tokens, with one subplot for each metric, and save it to `output_path`."""
    check_plot_suffix(output_path, "--out")
    source_names = sorted({name for run in runs for record in run.validation_records for name in record["validation"]})
    titles = [*_STEP_METRIC_TITLES.values(), *(f"Validation on {name}, bits per byte" for name in source_names)]
    settings = find_differing_settings(runs)
    if not (has_one_tokenizer := TOKENIZER_SETTING not in settings):
        log.info("The runs have different tokenizers, so compare their bits per byte and not their losses")
    if has_difference := len(runs) > 1 and has_one_tokenizer:
        titles.append(f"Training loss minus that of {runs[0].name[-22:]}")
    swept_key = find_swept_setting(settings)
    final_metrics = list_final_metrics(runs, has_one_tokenizer) if swept_key else {}
    row_count = math.ceil((len(titles) + len(final_metrics)) / _COLUMN_COUNT)
    figure = Figure(figsize=(17, 3.8 * row_count + 0.5), layout="constrained")
    subplots = [figure.add_subplot(row_count, _COLUMN_COUNT, index + 1) for index in range(len(titles))]
    for axes, title in zip(subplots, titles, strict=True):
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("tokens")
        axes.xaxis.set_major_formatter(lambda value, _: EngFormatter(sep="")(value).replace("G", "B"))
        axes.grid(alpha=0.3)

    loss_axes, grad_norm_axes, _, throughput_axes, *validation_subplots = subplots
    for index, run in enumerate(runs):
        for axes, key in zip(subplots, _STEP_METRIC_TITLES, strict=False):
            _plot_points(axes, _get_points(run, key), _SMOOTHED_POINT_COUNT, f"C{index}")
        for axes, source_name in zip(validation_subplots, source_names, strict=False):
            _plot_validation(axes, run, source_name, f"C{index}")
    if has_difference:
        _plot_loss_differences(subplots[-1], runs)
    for index, (title, values) in enumerate(final_metrics.items(), len(titles) + 1):
        assert swept_key
        plot_sweep(figure.add_subplot(row_count, _COLUMN_COUNT, index, title=title), runs, swept_key, values)
    smoothed_lines = loss_axes.lines[1::2]
    _set_loss_limits(loss_axes)
    grad_norm_axes.set_yscale("log")
    throughput_axes.set_ylim(bottom=0)
    for index, run in enumerate(runs):
        for axes in subplots if run.parent_step_count else ():  # marks the branch point
            axes.axvline(run.step_records[run.parent_step_count - 1]["tokens"], color=f"C{index}", linestyle=":")

    labels = [run.name if run.direction in run.name else f"{run.name} ({run.direction})" for run in runs]
    legend = figure.legend(smoothed_lines, labels, loc="outside upper center", ncols=4, frameon=False)
    for text in legend.texts:
        text.set_parse_math(False)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=110)


def compute_loss_differences(run: RunHistory, baseline: RunHistory) -> NDArray[np.float64]:
    """Return rows of (tokens, loss of `run` minus that of `baseline`), for the token counts that both have reached."""
    points, baseline_points = _get_points(run, "loss"), _get_points(baseline, "loss")
    if not len(baseline_points):
        return baseline_points
    points[:, 1] -= np.interp(points[:, 0], baseline_points[:, 0], baseline_points[:, 1], left=np.nan, right=np.nan)
    return points[~np.isnan(points[:, 1])]


def _get_points(run: RunHistory, key: str) -> NDArray[np.float64]:
    pairs = [(record["tokens"], record[key]) for record in run.step_records if record[key] is not None]
    return np.array(pairs, np.float64).reshape(-1, 2)


def _plot_loss_differences(axes: Axes, runs: list[RunHistory]) -> None:
    for index, run in enumerate(runs[1:], 1):
        _plot_points(axes, compute_loss_differences(run, runs[0]), _SMOOTHED_DIFFERENCE_COUNT, f"C{index}")
    # The range is that of the smoothed lines without their first points, which are in the warm-up.
    means = np.concatenate([np.asarray(line.get_ydata())[1:] for line in axes.lines[1::2]] + [np.zeros(1)])
    if margin := 0.25 * np.ptp(means):
        axes.set_ylim(means.min() - margin, means.max() + margin)
    axes.axhline(0, color="C0", linewidth=1.4)
    axes.set_ylabel("nats per token")


def _plot_points(axes: Axes, points: NDArray[np.float64], mean_count: int, color: str) -> None:
    """Plot two lines: the raw values, translucent, so that spikes are visible, and the means of adjacent steps."""
    means = [chunk.mean(0) for chunk in np.array_split(points, mean_count) if len(chunk)]
    axes.plot(*points.T, color=color, alpha=0.2, linewidth=0.5)
    axes.plot(*np.reshape(means, (-1, 2)).T, color=color, linewidth=1.4)


def _plot_validation(axes: Axes, run: RunHistory, source_name: str, color: str) -> None:
    tokens_by_step = {record["step"]: record["tokens"] for record in run.step_records}
    records = [
        record
        for record in run.validation_records
        if source_name in record["validation"] and record["step"] in tokens_by_step
    ]
    bits_per_byte = [record["validation"][source_name]["bits_per_byte"] for record in records]
    axes.plot([tokens_by_step[record["step"]] for record in records], bits_per_byte, "o-", ms=3, color=color)


def _set_loss_limits(axes: Axes) -> None:
    """Exclude the initial steep decrease from the y range, because it would hide the differences between runs."""
    curves = [np.asarray(line.get_ydata()) for line in axes.lines]
    losses = np.concatenate([curve[len(curve) // 30 :] for curve in curves])
    if len(losses) and np.ptp(losses):
        axes.set_ylim(losses.min() - 0.05 * np.ptp(losses), losses.max() + 0.15 * np.ptp(losses))
