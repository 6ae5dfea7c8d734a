"""Samples the next token from logits, with a temperature, top-k and top-p for each sequence."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ledom.config.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_TEMPERATURE, DEFAULT_TOP_P
from ledom.errors import InputError


@dataclass(frozen=True)
class SamplingParams:
    """Generation options. Temperature 0 is greedy decoding, and `top_k` applies before `top_p`."""

    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    temperature: float = DEFAULT_TEMPERATURE
    top_k: int | None = None
    top_p: float = DEFAULT_TOP_P
    seed: int | None = None
    min_new_tokens: int = 0  # stop tokens are suppressed until this many tokens are generated
    repetition_penalty: float | None = None  # `LanguageModel.build_requests` replaces None with the model's own
    top_logprob_count: int = 0  # the number of most probable tokens to return for each position

    def __post_init__(self) -> None:
        if self.max_new_tokens < 0 or not 0 <= self.temperature < math.inf or (self.seed or 0) < 0:
            raise InputError(
                "max_new_tokens, temperature and seed must be finite and cannot be negative, but they are "
                f"{self.max_new_tokens}, {self.temperature} and {self.seed}"
            )
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, not {self.top_k}")
        if not 0 <= self.min_new_tokens <= self.max_new_tokens:
            raise InputError(
                f"min_new_tokens must be from 0 to max_new_tokens ({self.max_new_tokens}), not {self.min_new_tokens}"
            )
        if self.repetition_penalty is not None and not 1e-3 <= self.repetition_penalty <= 1e3:
            raise InputError(f"repetition_penalty must be from 0.001 to 1000, not {self.repetition_penalty}")

    def limit_tokens(self, limit: int) -> "SamplingParams":
        """Return these options with at most `limit` new tokens, or with none if it is negative."""
        if (limit := max(0, limit)) >= self.max_new_tokens:
            return self
        return replace(self, max_new_tokens=limit, min_new_tokens=min(limit, self.min_new_tokens))


def compute_weights(logits: Tensor, temperature: Tensor) -> Tensor:
    """Return unnormalized probabilities for `logits`, (batch_size, vocab_size), and `temperature`, (batch_size, 1)."""
    return (logits - logits.amax(-1, keepdim=True)).div_(temperature.clamp(1e-30, 1e30)).exp_()


def truncate_weights(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return `weights` with zeros outside each row's `top_k` (0 disables it) and `top_p`, both (batch_size, 1)."""
    sorted_weights, last_index = _sort_descending(weights), weights.size(-1) - 1
    top_k_threshold = sorted_weights.gather(-1, (top_k - 1).clamp(0, last_index)) * (top_k > 0)
    cdf = sorted_weights.masked_fill_(sorted_weights < top_k_threshold, 0).cumsum(-1)
    top_p_index = torch.searchsorted(cdf, top_p * cdf[:, -1:]).clamp(max=last_index)
    threshold = torch.maximum(top_k_threshold, sorted_weights.gather(-1, top_p_index) * (top_p < 1))
    return weights.masked_fill_(weights < threshold, 0)


def sample_tokens(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return token ids, (batch_size, 1), sampled by inverse CDF from `weights`, (batch_size, vocab_size).

    `uniforms` has one float64 variate in [0, 1) per row, so a token does not depend on the rest of the batch.
    """
    cdf = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cdf, uniforms * cdf[:, -1:], right=True).clamp(max=weights.size(-1) - 1)


def _sort_descending(x: Tensor) -> Tensor:
    if x.is_cpu:  # NumPy's vectorized sort is faster even than torch's top-k
        return torch.from_numpy(np.sort(x.numpy())).flip(-1)
    return x.sort(descending=True).values
