"""Renders a comparison as one HTML file, with the text of its examples coloured by the gap on each token."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise

import numpy as np
from jinja2 import Environment, StrictUndefined

from ledom.applications.compare.plot import MODEL_COLORS, plot_comparison
from ledom.applications.compare.rows import accumulate_bits, find_common_boundaries
from ledom.applications.compare.summary import Summary, SummaryBuilder, build_table, get_model_labels
from ledom.applications.document_scores import DocumentScores, score_documents
from ledom.inference.language_model import LanguageModel
from ledom.utils.rows import Row

_DOCUMENT_EXCERPT_BYTES, _SPAN_EXCERPT_BYTES = 800, 320
_LEVEL_BITS = 0.5, 2, 4, 8  # the gap at which each shade starts
# A newline needs a glyph to carry its colour, and other control characters are invisible or invalid in HTML.
_CONTROL_GLYPHS = {code: chr(0x2400 + code) for code in range(32) if code != ord("\t")} | {ord("\n"): "↵\n"}


def render_page(summary: Summary, builder: SummaryBuilder, models: Sequence[LanguageModel]) -> str:
    """Return the page. The examples of `builder` are scored again, since rows contain no token scores."""
    texts = list(dict.fromkeys(row["text"] for rows in builder.document_rows + builder.span_rows for row in rows))
    scores = dict(zip(texts, score_documents(models, texts), strict=True))

    def build_excerpts(rows_by_model: list[list[Row]], size: int) -> list[list[Row]]:
        return [
            [_build_excerpt(row, row["spans"][index], size, scores[row["text"]] or []) for row in rows]
            for index, rows in enumerate(rows_by_model)
        ]

    plot_comparison(summary).savefig(image := io.BytesIO(), format="png")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        summary=summary,
        labels=get_model_labels(summary),
        table=build_table(summary),
        image=base64.b64encode(image.getvalue()).decode(),
        colors=MODEL_COLORS,
        level_bits=_LEVEL_BITS,
        documents=build_excerpts(builder.document_rows, _DOCUMENT_EXCERPT_BYTES),
        spans=build_excerpts(builder.span_rows, _SPAN_EXCERPT_BYTES),
    )


def _build_excerpt(row: Row, span: Row, size: int, scores: list[DocumentScores]) -> Row:
    """Return `row` with the coloured segments of at most `size` bytes around `span`."""
    content = row["text"].encode()
    start = max(0, min((span["start"] + span["stop"] - size) // 2, len(content) - size))
    stop, boundaries = min(start + size, len(content)), find_common_boundaries(content, scores)
    boundaries = boundaries[np.searchsorted(boundaries, start, "right") - 1 : np.searchsorted(boundaries, stop) + 1]
    segments = [
        {
            "text": content[max(left, start) : min(right, stop)].decode(errors="ignore").translate(_CONTROL_GLYPHS),
            "bits": bits,
            "better_model": int(bits[1] < bits[0]),
            "level": np.searchsorted(_LEVEL_BITS, abs(bits[0] - bits[1])),
            "is_in_span": span["start"] <= left < span["stop"],
        }
        for (left, right), bits in zip(
            pairwise(boundaries), np.diff(accumulate_bits(scores, boundaries)).T, strict=True
        )
    ]
    return row | {"span": span, "start": start, "stop": stop, "segments": segments}
