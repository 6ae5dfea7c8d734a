"""Scores whole documents of any length, under the same conditions for each of several models.

A document's log-probability includes the EOS token that ends it in model order. Only then do the two directions
estimate the same quantity; without it, one is the probability of a prefix and the other of a suffix.

A document that exceeds a context is cut into chunks at the same bytes for all models, such that any two adjacent chunks
fit every context. Each chunk is scored once, given the chunk that precedes it in model order.
"""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ledom.errors import InputError
from ledom.inference.language_model import LanguageModel
from ledom.inference.scoring import score_continuations
from ledom.tokenizer.base import Tokenizer

ByteOffsets = NDArray[np.int64]


class DocumentScores(NamedTuple):
    """One model's scores of one document, in nats and in reading order."""

    token_ids: list[int]
    offsets: ByteOffsets  # token i is the UTF-8 bytes [offsets[i], offsets[i + 1]); a dummy prefix is not among them
    logprobs: NDArray[np.float32]
    eos_logprob: float

    @property
    def total_logprob(self) -> float:
        return float(self.logprobs.sum(dtype=np.float64)) + self.eos_logprob


class _Encoding(NamedTuple):
    token_ids: list[int]
    offsets: ByteOffsets  # as in `DocumentScores`, but a dummy prefix starts at -1, so that they strictly increase


def score_documents(models: Sequence[LanguageModel], texts: Sequence[str]) -> list[list[DocumentScores] | None]:
    """Return each model's scores for each of `texts`.

    A text gets None if any model's tokenizer changes it, as by normalization: that model would predict other bytes.
    """
    max_token_counts = [lm.context - len(lm.prompt_format.build_prompt([])) for lm in models]
    if min(max_token_counts) < 2:
        raise InputError(f"a context of {min(lm.context for lm in models)} tokens is too short to score documents")
    contents = [text.encode() for text in texts]
    encodings: dict[int, list[_Encoding]] = {}
    for index, row in enumerate(zip(*(_encode_losslessly(lm.tokenizer, contents) for lm in models), strict=True)):
        if all(row):
            encodings[index] = list(row)
    cuts = [_find_cuts([encoding.offsets[:-1] for encoding in row], max_token_counts) for row in encodings.values()]
    columns = [_score_encodings(lm, [row[i] for row in encodings.values()], cuts) for i, lm in enumerate(models)]
    scores = dict(zip(encodings, map(list, zip(*columns, strict=True)), strict=True))
    return [scores.get(index) for index in range(len(texts))]


def _encode_losslessly(tokenizer: Tokenizer, contents: list[bytes]) -> list[_Encoding | None]:
    """Return the encoding of each UTF-8 text, or None if its tokens do not spell it."""
    encodings: list[_Encoding | None] = []
    token_bytes = tokenizer.token_bytes
    for content, token_ids in zip(contents, tokenizer.encode_batch(contents), strict=True):
        pieces = [token_bytes[token_id] for token_id in token_ids]
        decoded = b"".join(pieces)
        offsets = np.cumsum([len(content) - len(decoded), *map(len, pieces)])
        encodings.append(
            _Encoding(token_ids, offsets) if decoded in (content, b" " + content) and all(pieces) else None
        )
    return encodings


def _find_cuts(token_starts: list[ByteOffsets], max_token_counts: list[int]) -> list[int]:
    """Return the byte offsets at which to cut a document, in which model i's tokens start at `token_starts[i]`."""
    if all(len(starts) <= count for starts, count in zip(token_starts, max_token_counts, strict=True)):
        return []
    return _cut_evenly(token_starts, [count // 2 for count in max_token_counts])


def _cut_evenly(token_starts: list[ByteOffsets], chunk_sizes: list[int]) -> list[int]:
    """Return cuts between which at most `chunk_sizes[i]` tokens of model i start.

    The chunks have equal token counts, because a short remainder at one end would favour one direction.
    """
    starts, chunk_size = max(
        zip(token_starts, chunk_sizes, strict=True), key=lambda pair: (len(pair[0]) / pair[1], pair[0].tobytes())
    )
    if (chunk_count := -(-len(starts) // chunk_size)) <= 1:
        return []
    cuts = starts[np.arange(1, chunk_count) * len(starts) // chunk_count].tolist()
    chunks = zip(*(np.split(offsets, np.searchsorted(offsets, cuts)) for offsets in token_starts), strict=True)
    # A chunk may still have too many tokens of another tokenizer.
    return sorted(cuts + [cut for chunk in chunks for cut in _cut_evenly(list(chunk), chunk_sizes)])


def _score_encodings(lm: LanguageModel, encodings: list[_Encoding], cuts: list[list[int]]) -> list[DocumentScores]:
    windows = [_build_windows(lm, *pair) for pair in zip(encodings, cuts, strict=True)]
    window_scores = iter(score_continuations(lm.executor, [pair for pairs in windows for pair in pairs]))
    results = []
    for (token_ids, offsets), pairs in zip(encodings, windows, strict=True):
        logprobs = np.concatenate([scores.logprobs for scores in islice(window_scores, len(pairs))])
        token_logprobs = np.array(lm.to_model_order(logprobs[:-1].tolist()), np.float32)
        results.append(DocumentScores(token_ids, offsets.clip(min=0), token_logprobs, float(logprobs[-1])))
    return results


def _build_windows(lm: LanguageModel, encoding: _Encoding, cuts: list[int]) -> list[tuple[list[int], list[int]]]:
    """Return (prompt, continuation) pairs in model order, whose continuations are the document and its EOS."""
    bounds = [0, *np.searchsorted(encoding.offsets[:-1], cuts).tolist(), len(encoding.token_ids)]
    chunks = lm.to_model_order([lm.to_model_order(encoding.token_ids[start:stop]) for start, stop in pairwise(bounds)])
    chunks[-1] = [*chunks[-1], lm.tokenizer.eos_token_id]
    start_ids = lm.prompt_format.build_prompt([])
    first_window = start_ids, [token_id for chunk in chunks[:2] for token_id in chunk]
    return [first_window, *((start_ids + previous, chunk) for previous, chunk in pairwise(chunks[1:]))]
