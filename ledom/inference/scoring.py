"""Computes the log-probabilities of token ids in model order."""

from collections.abc import Sequence
from itertools import chain
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ledom.direction import TokenIds
from ledom.inference.executors import Executor, ExecutorJob, run_batches
from ledom.model.attention.prefix_tree import split_into_batches


class TokenScores(NamedTuple):
    """The per-token scores of one continuation."""

    logprobs: NDArray[np.float32]
    is_greedy: NDArray[np.bool_]  # whether the token is the model's argmax
    top_logprobs: Sequence[dict[int, float]] = ()  # of the most probable tokens at each position, if requested

    @property
    def total_logprob(self) -> float:
        return float(self.logprobs.sum(dtype=np.float64))

    def select_tokens(self, indices: TokenIds) -> "TokenScores":
        """Return the scores of the tokens at `indices`."""
        top_logprobs = [self.top_logprobs[index] for index in indices] if self.top_logprobs else []
        return TokenScores(self.logprobs[indices], self.is_greedy[indices], top_logprobs)


def score_tokens(logits: Tensor, rows: TokenIds, labels: TokenIds, top_logprob_count: int) -> TokenScores:
    """Return the score of each `labels[i]` under `logits[rows[i]]`, where `logits` is (row_count, vocab_size)."""
    logprobs, top_logprobs = logits.float().log_softmax(-1), []
    if top_logprob_count:
        top_values, top_ids = (x[rows].tolist() for x in logprobs.topk(min(top_logprob_count, logits.size(-1))))
        top_logprobs = list(map(dict, map(zip, top_ids, top_values)))
    is_greedy = logprobs.max(-1).indices.cpu().numpy()[rows] == labels
    return TokenScores(logprobs[rows, labels].cpu().numpy(), is_greedy, top_logprobs)


def concatenate_scores(chunks: Sequence[TokenScores]) -> TokenScores:
    """Return the scores of the tokens of all `chunks`, in order."""
    logprobs, is_greedy, top_logprobs = zip(*chunks, strict=True)
    return TokenScores(np.concatenate(logprobs), np.concatenate(is_greedy), list(chain(*top_logprobs)))


def score_continuations(
    executor: Executor, pairs: Sequence[tuple[list[int], list[int]]], top_logprob_count: int = 0
) -> list[TokenScores]:
    """Return the scores of the continuation in each (prompt, continuation) pair of token ids."""
    inputs = {
        i: np.array(prompt + continuation[:-1], np.int64)
        for i, (prompt, continuation) in enumerate(pairs)
        if continuation
    }

    def make_job(batch: list[int]) -> ExecutorJob[list[TokenScores]]:
        return methodcaller("score_batch", [inputs[i] for i in batch], [pairs[i][1] for i in batch], top_logprob_count)

    scores = run_batches(executor, list(split_into_batches(inputs)), make_job, "texts scored")
    empty_scores = TokenScores(np.zeros(0, np.float32), np.zeros(0, bool))
    return [scores.get(i, empty_scores) for i in range(len(pairs))]
