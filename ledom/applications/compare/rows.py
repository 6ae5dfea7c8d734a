"""Reduces two models' token scores of a document to one JSON row, which is all that the summary needs."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from ledom.applications.document_scores import ByteOffsets, DocumentScores, score_documents
from ledom.applications.shard_documents import Document
from ledom.errors import InputError
from ledom.inference.language_model import LanguageModel
from ledom.utils.rows import Row

SPAN_BYTES = 200
POSITION_BIN_EDGES = np.array([0, *(2**exponent for exponent in range(3, 40))])  # in bytes


def build_rows(models: Sequence[LanguageModel], documents: list[Document]) -> list[Row]:
    """Return one row for each document. Its results are None if the models cannot be scored on the same bytes."""
    rows = []
    all_scores = score_documents(models, [document.text for document in documents])
    for (source, number, text), scores in zip(documents, all_scores, strict=True):
        content = text.encode()
        row: Row = {"source": source, "document": number, "bytes": len(content)}
        row |= dict.fromkeys(["gap", "bits_per_byte", "tokens", "spans", "bits_by_position"])
        if scores and content:
            if not all(math.isfinite(model_scores.total_logprob) for model_scores in scores):
                totals = [model_scores.total_logprob for model_scores in scores]
                raise InputError(f"the models' log-probabilities of {source}, document {number}, are {totals}")
            row |= _compute_results(content, scores)
        rows.append(row | {"text": text})
    return rows


def find_common_boundaries(content: bytes, scores: list[DocumentScores]) -> ByteOffsets:
    """Return the offsets in `content`, including both ends, that split no character and no token of either model."""
    offsets = reduce(np.intersect1d, [model_scores.offsets for model_scores in scores])
    return offsets[np.frombuffer(content + b"\0", np.uint8)[offsets] & 0xC0 != 0x80]


def accumulate_bits(scores: list[DocumentScores], offsets: ByteOffsets) -> NDArray[np.float64]:
    """Return each model's bits for the text before each of `offsets`, with shape (model_count, len(offsets)).

    A token's bits are spread evenly over its bytes. The EOS is excluded: its cost would be mistaken for the text's.
    """
    results = []
    for model_scores in scores:
        totals = -np.cumsum(model_scores.logprobs, dtype=np.float64)
        has_bytes = model_scores.offsets[1:] > 0  # a dummy prefix has none, so it is merged into the next token
        results.append(np.interp(offsets, np.r_[0, model_scores.offsets[1:][has_bytes]], np.r_[0, totals[has_bytes]]))
    return np.array(results) / math.log(2)


def get_position_edges(byte_count: int) -> ByteOffsets:
    """Return the edges of the position bins that a document of `byte_count` bytes occupies."""
    return np.r_[POSITION_BIN_EDGES[: np.searchsorted(POSITION_BIN_EDGES, byte_count)], byte_count]


def _compute_results(content: bytes, scores: list[DocumentScores]) -> Row:
    boundaries, edges = find_common_boundaries(content, scores), get_position_edges(len(content))
    cumulative_bits = accumulate_bits(scores, boundaries)
    bits_per_byte = [-model_scores.total_logprob / math.log(2) / len(content) for model_scores in scores]
    from_start = np.diff(accumulate_bits(scores, edges))
    from_end = -np.diff(accumulate_bits(scores, len(content) - edges))
    return {
        "gap": bits_per_byte[0] - bits_per_byte[1],
        "bits_per_byte": bits_per_byte,
        "tokens": [len(model_scores.token_ids) for model_scores in scores],
        "spans": _find_best_spans(boundaries, cumulative_bits[0] - cumulative_bits[1]),
        "bits_by_position": {"from_start": from_start.round(3).tolist(), "from_end": from_end.round(3).tolist()},
    }


def _find_best_spans(boundaries: ByteOffsets, cumulative_gaps: NDArray[np.float64]) -> list[Row]:
    """Return, for each model, the span of about `SPAN_BYTES` whose gap in bits favours it most."""
    starts = np.flatnonzero(boundaries <= max(0, boundaries[-1] - SPAN_BYTES))
    stops = np.searchsorted(boundaries, boundaries[starts] + SPAN_BYTES).clip(max=len(boundaries) - 1)
    gaps = cumulative_gaps[stops] - cumulative_gaps[starts]
    return [
        {"start": int(boundaries[starts[i]]), "stop": int(boundaries[stops[i]]), "gap_bits": float(gaps[i])}
        for i in (gaps.argmin(), gaps.argmax())
    ]
