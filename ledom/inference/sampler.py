"""Turns logits into tokens on the device, so that generation has the same semantics in every local engine."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ledom.errors import InputError
from ledom.inference.generation import GenerationOutput, GenerationRequest, append_tokens
from ledom.inference.sampling import compute_weights, sample_tokens, truncate_weights

_SUPPRESSED, _STOP, _SEEN = 1, 2, 4  # the bits of a token's flags

# Token ids and their log-probabilities, each (..., 1 + top_logprob_count): the sampled token, then the most probable.
type Samples = tuple[Tensor, Tensor]


class SamplingFeatures(NamedTuple):
    """The optional work that some sequence of a batch needs. It never changes another sequence's result."""

    is_random: bool
    is_truncated: bool
    has_penalty: bool
    top_logprob_count: int

    @classmethod
    def from_requests(cls, requests: Collection[GenerationRequest]) -> Self:
        all_params = [request.sampling_params for request in requests]
        return cls(
            any(params.temperature for params in all_params),
            any(params.temperature and (params.top_k or params.top_p < 1) for params in all_params),
            any(params.repetition_penalty not in (None, 1) for params in all_params),
            max(params.top_logprob_count for params in all_params),
        )


class Sampler:
    """The sampling state of `slot_count` sequences of at most `max_new_tokens` tokens each."""

    def __init__(self, slot_count: int, vocab_size: int, max_new_tokens: int, device: torch.device) -> None:
        self._params = torch.ones(slot_count, 5, device=device)
        self._token_counts = torch.zeros(slot_count, dtype=torch.int64, device=device)
        self._token_flags = torch.zeros(slot_count, vocab_size, dtype=torch.uint8, device=device)
        self._uniforms = torch.empty(slot_count, max_new_tokens, dtype=torch.float64, device=device)

    def assign_slot(self, slot: int, request: GenerationRequest) -> None:
        """Copy the options and the random variates of `request` to the device."""
        params, criteria, vocab_size = request.sampling_params, request.stopping_criteria, self._token_flags.size(1)
        # Either vocabulary may be the larger: a model may pad its own, or lack some special tokens.
        flags = np.full(max(vocab_size, len(criteria.has_bytes)), _SUPPRESSED, np.uint8)
        flags[: len(criteria.has_bytes)] = np.uint8(_SUPPRESSED) * ~criteria.has_bytes
        flags[[token_id for token_id in criteria.stop_token_ids if token_id < vocab_size]] = _STOP
        flags[request.prompt_token_ids] |= _SEEN
        top_k, penalty = min(params.top_k or 0, vocab_size), params.repetition_penalty or 1
        self._params[slot] = torch.tensor([params.temperature, top_k, params.top_p, penalty, params.min_new_tokens])
        self._token_flags[slot], self._token_counts[slot] = torch.from_numpy(flags[:vocab_size]), 0
        if params.temperature:
            uniforms = request.create_generator().random(params.max_new_tokens)
            self._uniforms[slot, : params.max_new_tokens] = torch.from_numpy(uniforms)

    def sample(self, logits: Tensor, slots: Tensor, features: SamplingFeatures) -> Samples:
        """Sample from `logits`, (batch_size, vocab_size), which it overwrites, for the sequences in `slots`."""
        temperature, top_k, top_p, penalty, min_new_tokens = self._params[slots].split(1, -1)
        flags, token_counts = self._token_flags.index_select(0, slots), self._token_counts[slots]
        scores = logits.float()
        logprobs = scores.log_softmax(-1)
        if features.has_penalty:  # as in transformers
            penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
            scores = torch.where((flags & _SEEN).bool(), penalized, scores)
        masked_bits = (_SUPPRESSED + _STOP * (token_counts[:, None] < min_new_tokens)).to(torch.uint8)
        scores.masked_fill_((flags & masked_bits).bool(), -torch.inf)

        token_ids = scores.max(-1, keepdim=True).indices
        if features.is_random:
            weights = compute_weights(scores, temperature)
            if features.is_truncated:
                weights = truncate_weights(weights, top_k.long(), top_p)
            uniforms = self._uniforms[slots, token_counts.clamp(max=self._uniforms.size(1) - 1)]
            token_ids = torch.where(temperature > 0, sample_tokens(weights, uniforms[:, None]), token_ids)

        self._token_counts[slots] = token_counts + 1
        if features.has_penalty:
            self._token_flags[slots[:, None], token_ids] = flags.gather(-1, token_ids) | _SEEN
        if features.top_logprob_count:
            top_ids = logprobs.topk(min(features.top_logprob_count, logprobs.size(-1))).indices
            token_ids = torch.cat([token_ids, top_ids], -1)
        return token_ids, logprobs.gather(-1, token_ids)


def record_samples(steps: Sequence[Samples], outputs: dict[GenerationRequest, GenerationOutput]) -> list[bool]:
    """Append row i of each of `steps` to the i-th of `outputs`, and return which are finished. Waits for the device."""
    token_ids, logprobs = (torch.stack(tensors, 1)[: len(outputs)].cpu() for tensors in zip(*steps, strict=True))
    if logprobs.isnan().any():
        raise InputError("the model's logits are not finite: its weights have diverged or are corrupt")
    are_finished = []
    rows = zip(outputs.items(), token_ids[..., 0].tolist(), logprobs[..., 0].tolist(), strict=True)
    for row, ((request, output), row_ids, row_logprobs) in enumerate(rows):
        are_finished.append(append_tokens(request, output, row_ids, row_logprobs))
        if count := request.sampling_params.top_logprob_count:
            index = row, slice(len(output.token_ids) - len(output.top_logprobs)), slice(1, 1 + count)
            output.top_logprobs += map(dict, map(zip, token_ids[index].tolist(), logprobs[index].tolist()))
    return are_finished
