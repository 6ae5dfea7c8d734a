"""Plots a comparison: the gap on each source, and bits per byte by position in the document."""

from itertools import takewhile

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ledom.applications.compare.summary import Summary, get_model_labels, list_source_results
from ledom.utils.rows import Row

MODEL_COLORS = "#1f77b4", "#e8710a"
_MAX_POSITION_SOURCES = 6
_MIN_BIN_DOCUMENTS = 5  # a bin with fewer shows those documents' difficulty, not the effect of position


@rc_context({"text.parse_math": False})  # names of models and sources may contain dollar signs
def plot_comparison(summary: Summary) -> Figure:
    """Return the figure of `summary`. Only the sources with the most bytes get panels by position."""
    labels, results = get_model_labels(summary), list_source_results(summary)
    sources = sorted(summary["sources"].items(), key=lambda item: -item[1]["bytes"])[:_MAX_POSITION_SOURCES]
    heights = [1.3 + 0.25 * min(len(results), 40), 2.1 * len(sources) + 0.7]
    figure = Figure(figsize=(10, sum(heights)), dpi=110, layout="constrained")
    gap_figure, position_figure = figure.subfigures(2, 1, height_ratios=heights, squeeze=False)[:, 0]
    _plot_gaps(gap_figure.add_subplot(), results, labels)
    grid = position_figure.subplots(len(sources), 2, sharey="row", squeeze=False, gridspec_kw={"wspace": 0.07})
    for (start_axes, end_axes), (name, result) in zip(grid, sorted(sources), strict=True):
        _plot_positions(start_axes, result["by_position"]["from_start"], result["documents"])
        _plot_positions(end_axes, result["by_position"]["from_end"], result["documents"])
        start_axes.set_ylabel(f"{name[-24:]}\nbits per byte")
        end_axes.invert_xaxis()  # both panels are then in reading order
    grid[-1, 0].set_xlabel("bytes after the start of the document (log scale)")
    grid[-1, 1].set_xlabel("bytes before its end (log scale)")
    position_figure.legend(grid[0, 0].patches, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _plot_gaps(axes: Axes, results: list[tuple[str, Row]], labels: list[str]) -> None:
    for index, (_, result) in enumerate(results):
        axes.plot(result["gap_interval"] or [result["gap"]] * 2, [index, index], color="dimgray")
        axes.plot(result["gap"], index, "o", color="black")
    axes.axvline(0, color="gray", linewidth=0.8)
    limit = max(map(abs, axes.get_xlim()))
    axes.set(xlim=(-limit, limit), ylim=(len(results) - 0.5, -0.5), xlabel="gap in bits per byte, with 95% interval")
    axes.set_yticks(range(len(results)), [name[-24:] for name, _ in results])
    axes.set_title(f"← {labels[0][-40:]} is better", loc="left", color=MODEL_COLORS[0], fontsize=10)
    axes.set_title(f"{labels[1][-40:]} is better →", loc="right", color=MODEL_COLORS[1], fontsize=10)
    axes.grid(alpha=0.3)


def _plot_positions(axes: Axes, bins: list[Row], document_count: int) -> None:
    bins = list(takewhile(lambda row: row["documents"] >= min(_MIN_BIN_DOCUMENTS, document_count), bins))
    edges = [0, *(row["stop"] for row in bins)]
    for rates, color in zip(np.transpose([row["bits_per_byte"] for row in bins]), MODEL_COLORS, strict=True):
        axes.stairs(rates, baseline=None, color=color, linewidth=1.6)
    step = 1 + len(edges) // 8
    axes.set_xticks(range(0, len(edges), step), [f"{edge:,}" for edge in edges[::step]])
    axes.grid(alpha=0.3)
