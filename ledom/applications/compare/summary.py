"""Aggregates the rows of a comparison. It keeps 24 bytes for each document, and the texts of a few examples."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import bootstrap
from tabulate import tabulate

from ledom.applications.compare.rows import POSITION_BIN_EDGES, SPAN_BYTES, get_position_edges
from ledom.errors import InputError
from ledom.utils.rows import Row

Summary = dict[str, Any]
_EXAMPLE_COUNT = 5
_RESAMPLE_COUNT = 4000
_GAP_SIGNS = 1, -1  # multiplying a gap by a model's sign makes it negative where that model is better


class SummaryBuilder:
    """Accumulates rows. `document_rows[i]` and `span_rows[i]` are those that favour model i most, best first."""

    def __init__(self) -> None:
        self.document_rows: list[list[Row]] = [[], []]
        self.span_rows: list[list[Row]] = [[], []]
        self._skipped_count, self._token_counts = 0, np.zeros(2, np.int64)
        self._totals = defaultdict[str, array](lambda: array("d"))  # per document: bytes, and each model's bits
        # For each source and end of the document: documents, bytes and each model's bits in each position bin.
        self._bins = defaultdict[tuple[str, str], Any](lambda: np.zeros((4, len(POSITION_BIN_EDGES))))

    def add_row(self, row: Row) -> None:
        """Add a result of `build_rows`."""
        if row["gap"] is None:
            self._skipped_count += 1
            return
        self._token_counts += row["tokens"]
        self._totals[row["source"]].extend([row["bytes"], *(rate * row["bytes"] for rate in row["bits_per_byte"])])
        byte_counts = np.diff(get_position_edges(row["bytes"]))
        for origin, bits in row["bits_by_position"].items():
            self._bins[row["source"], origin][:, : len(byte_counts)] += [byte_counts > 0, byte_counts, *bits]
        for index, sign in enumerate(_GAP_SIGNS):
            # Without the discount, the most extreme gaps would be those of documents of a few tokens.
            _keep_best(self.document_rows[index], row, lambda r, s=sign: s * r["gap"] * min(1, r["bytes"] / SPAN_BYTES))
            _keep_best(self.span_rows[index], row, lambda r, s=sign, i=index: s * r["spans"][i]["gap_bits"])

    def build_summary(self, models: list[Row]) -> Summary:
        """Return what `ledom compare --json` prints. The entries of "models" extend those of `models`."""
        if not self._totals:
            raise InputError(f"a model's tokenizer changes the text of all {self._skipped_count:,} document(s)")
        totals = {source: np.reshape(values, (-1, 3)) for source, values in self._totals.items()}
        overall = _summarize_totals(np.concatenate(list(totals.values())))
        bits_per_byte = overall.pop("bits_per_byte")
        return {
            "models": [
                model
                | {"bytes": overall["bytes"], "tokens": int(self._token_counts[i]), "bits_per_byte": bits_per_byte[i]}
                | self._list_examples(i)
                for i, model in enumerate(models)
            ],
            **overall,
            "skipped": self._skipped_count,
            "sources": {
                source: _summarize_totals(values)
                | {"by_position": {origin: self._list_bins(source, origin) for origin in ("from_start", "from_end")}}
                for source, values in totals.items()
            },
        }

    def _list_examples(self, index: int) -> Row:
        documents = [
            {key: row[key] for key in ("source", "document", "bytes", "gap")} for row in self.document_rows[index]
        ]
        spans = []
        for row in self.span_rows[index]:
            span = row["spans"][index]
            text = row["text"].encode()[span["start"] : span["stop"]].decode()
            spans.append({"source": row["source"], "document": row["document"], **span, "text": text})
        return {"best_documents": documents, "best_spans": spans}

    def _list_bins(self, source: str, origin: str) -> list[Row]:
        return [
            {"start": int(POSITION_BIN_EDGES[i]), "stop": int(POSITION_BIN_EDGES[i + 1])}
            | {"documents": int(document_count), "bits_per_byte": [model_bits / byte_count for model_bits in bits]}
            for i, (document_count, byte_count, *bits) in enumerate(self._bins[source, origin].T.tolist())
            if document_count
        ]


def get_model_labels(summary: Summary) -> list[str]:
    """Return a distinct label for each model: its name, with its direction unless the name contains it."""
    labels = [
        model["model"] if model["direction"] in model["model"] else f"{model['model']} ({model['direction']})"
        for model in summary["models"]
    ]
    if labels[0] == labels[1]:
        return [
            f"{number}: {model['model']} ({model['direction']})" for number, model in enumerate(summary["models"], 1)
        ]
    return labels


def list_source_results(summary: Summary) -> list[tuple[str, Row]]:
    """Return (name, result) for each source and, if there are several, for all of their documents."""
    overall = summary | {"bits_per_byte": [model["bits_per_byte"] for model in summary["models"]]}
    return [*summary["sources"].items(), *([("all", overall)] if len(summary["sources"]) > 1 else [])]


def build_table(summary: Summary) -> list[list[str]]:
    """Return the cells of the table of bits per byte, starting with its header."""
    return [["source", "documents", "bytes", *get_model_labels(summary), "gap", "95% interval"]] + [
        [
            name,
            *(f"{result[key]:,}" for key in ("documents", "bytes")),
            *(f"{rate:.4f}" for rate in result["bits_per_byte"]),
            f"{result['gap']:+.4f}",
            "{:+.4f} to {:+.4f}".format(*result["gap_interval"]) if result["gap_interval"] else "-",
        ]
        for name, result in list_source_results(summary)
    ]


def format_summary(summary: Summary) -> str:
    """Return the table of bits per byte as plain text."""
    table = tabulate(build_table(summary), tablefmt="plain", disable_numparse=True, colalign=["left", *["right"] * 6])
    return f"{table}\nBits per byte. A negative gap favours {get_model_labels(summary)[0]}."


def _keep_best(rows: list[Row], row: Row, get_key: Callable[..., float]) -> None:
    """Update `rows` in place to those with the most negative keys, considering `row` too."""
    if get_key(row) < 0:
        rows[:] = sorted([*rows, row], key=get_key)[:_EXAMPLE_COUNT]


def _summarize_totals(totals: Any) -> Row:
    """Summarize `totals`, which has a row of (bytes, first model's bits, second model's bits) for each document."""
    byte_counts, gap_bits = totals[:, 0], totals[:, 1] - totals[:, 2]

    def compute_gap(gap_bits: Any, byte_counts: Any, axis: int = 0) -> Any:
        return gap_bits.sum(axis) / byte_counts.sum(axis)

    interval = None
    if len(totals) > 1:  # whole documents are resampled, because the tokens of one are not independent
        options = {"n_resamples": _RESAMPLE_COUNT, "batch": max(1, 2**18 // len(totals)), "rng": 0}
        result = bootstrap((gap_bits, byte_counts), compute_gap, paired=True, method="percentile", **options)
        interval = list(map(float, result.confidence_interval))
    return {
        "documents": len(totals),
        "bytes": int(byte_counts.sum()),
        "bits_per_byte": (totals[:, 1:].sum(0) / byte_counts.sum()).tolist(),
        "gap": float(compute_gap(gap_bits, byte_counts)),
        "gap_interval": interval,
    }
