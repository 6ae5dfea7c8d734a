"""Compares a GPU's captured decode step with plain PyTorch, before it generates for any request."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ledom.errors import KernelMismatchError
from ledom.inference.decode_step import DecodeStep
from ledom.inference.generation import GenerationOutput, GenerationRequest, StoppingCriteria
from ledom.inference.sampling import SamplingParams
from ledom.kernels.paged_attention import prepare_gather_attention
from ledom.kernels.reference import compute_relative_error
from ledom.model.attention.sdpa import sdpa

_ATTENTION_TOLERANCE = 0.02
_LOGPROB_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # relative
_NEW_TOKEN_COUNT, _MAX_PROMPT_LENGTH = 12, 100


def check_decode_step(
    decode_step: DecodeStep, generate: Callable[[Sequence[GenerationRequest]], list[GenerationOutput]]
) -> None:
    """Raise `KernelMismatchError` unless `generate`, which must use `decode_step`, agrees with the uncached model."""
    _check_attention(decode_step)
    decoder, device = decode_step.state.decoder, decode_step.state.device
    vocab_size, length = len(decoder.head.weight), min(_MAX_PROMPT_LENGTH, decoder.max_seq_len // 2)
    # Every feature of the sampler is in use, and three sequences need a padding row.
    params = SamplingParams(min(_NEW_TOKEN_COUNT, length), 2.0, vocab_size // 2, 0.99, 0, 0, 1.1, 1)
    criteria, token_ids = StoppingCriteria([b"x"] * vocab_size, []), np.arange(length) * 97 % vocab_size
    prompts = token_ids, token_ids[: 1 + length // 2], token_ids[-1:]
    actual, expected = [], []
    for prompt, output in zip(
        prompts, generate([GenerationRequest(x, params, criteria) for x in prompts]), strict=True
    ):
        sequence = torch.tensor([[*prompt.tolist(), *output.token_ids]], device=device)
        positions = torch.arange(sequence.size(1) - 1, device=device)[None]
        hidden_states = decoder.compute_hidden_states(sequence[:, :-1], positions, [sdpa] * len(decoder.blocks))
        logprobs = decoder.compute_logits(hidden_states[0, len(prompt) - 1 :]).float().log_softmax(-1)
        expected += logprobs.gather(-1, sequence[0, len(prompt) :, None])[:, 0].tolist()
        actual += output.logprobs
    error = compute_relative_error(torch.tensor(actual), torch.tensor(expected))
    KernelMismatchError.raise_if_exceeded("the decode step", error, _LOGPROB_TOLERANCES[decoder.head.weight.dtype])


def _check_attention(decode_step: DecodeStep) -> None:
    """Use random keys and values, since the log-probabilities of a model may depend little on one head."""
    decoder, device = decode_step.state.decoder, decode_step.state.device
    config, length = decoder.model_config, min(4096, decoder.max_seq_len)
    generator = torch.Generator().manual_seed(0)
    index_table = torch.zeros(3, decoder.max_seq_len, dtype=torch.int32)
    index_table[:, :length] = torch.rand(3, length, generator=generator).argsort()
    indices = index_table.to(device), *torch.tensor([[2, 0, 1], [length, 1, 1 + length // 3]], device=device)
    shapes = (3, config.heads), (length, config.kv_heads), (length, config.kv_heads)
    qkv = [2 * torch.randn(*shape, config.resolved_head_dim, generator=generator) for shape in shapes]
    qkv = [tensor.to(decoder.head.weight) for tensor in qkv]
    actual = decode_step.paged_attention(*indices)(*qkv)
    error = compute_relative_error(actual, prepare_gather_attention(*indices)(*(x.float() for x in qkv)))
    KernelMismatchError.raise_if_exceeded("paged attention", error, _ATTENTION_TOLERANCE)
