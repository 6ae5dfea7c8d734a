"""Paged attention for a GPU, with launch shapes that depend only on the batch size, so that a CUDA graph can replay it.

Each sequence is split among several programs, because a small batch would otherwise leave most of the GPU idle. A
second kernel combines their partial results by their log-sum-exp.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledom.kernels.paged_attention import CacheAttentionFn

_TARGET_PROGRAM_COUNT = 512  # about four for each multiprocessor of an H100
_MAX_SPLIT_COUNT = 32
_TILE_BYTES = 2**14  # of keys in one iteration


@triton.jit
def attend_split_kernel(
    q_pointer: tl.tensor,
    keys_pointer: tl.tensor,
    values_pointer: tl.tensor,
    index_table_pointer: tl.tensor,
    slots_pointer: tl.tensor,
    seq_lens_pointer: tl.tensor,
    partial_pointer: tl.tensor,  # (batch_size, heads, SPLIT_COUNT, HEAD_DIM)
    log_sum_pointer: tl.tensor,  # (batch_size, heads, SPLIT_COUNT)
    MAX_SEQ_LEN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Attend from the query heads of one KV head to one split of one sequence."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    seq_len = tl.load(seq_lens_pointer + row).to(tl.int32)
    table_pointer = index_table_pointer + tl.load(slots_pointer + row) * MAX_SEQ_LEN
    split_size = tl.cdiv(seq_len, SPLIT_COUNT * BLOCK_TOKENS) * BLOCK_TOKENS
    split_start = split * split_size
    split_end = tl.minimum(split_start + split_size, seq_len)

    group_indices, channels = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_CHANNELS)
    heads = (row * KV_HEADS + kv_head) * GROUP_SIZE + group_indices
    is_head, is_channel = group_indices < GROUP_SIZE, channels[None, :] < HEAD_DIM
    q = tl.load(q_pointer + heads[:, None] * HEAD_DIM + channels[None, :], is_head[:, None] & is_channel, 0.0)

    max_scores = tl.full([BLOCK_HEADS], float("-inf"), tl.float32)
    sums, output = tl.zeros([BLOCK_HEADS], tl.float32), tl.zeros([BLOCK_HEADS, BLOCK_CHANNELS], tl.float32)
    for start in range(split_start, split_end, BLOCK_TOKENS):
        positions = start + tl.arange(0, BLOCK_TOKENS)
        is_token = positions < split_end
        cache_indices = tl.load(table_pointer + positions, is_token, 0).to(tl.int64)
        offsets = (cache_indices[:, None] * KV_HEADS + kv_head) * HEAD_DIM + channels[None, :]
        k = tl.load(keys_pointer + offsets, is_token[:, None] & is_channel, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_max_scores[:, None]), tl.exp(max_scores - new_max_scores)
        v = tl.load(values_pointer + offsets, is_token[:, None] & is_channel, 0.0)
        output = output * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        sums, max_scores = sums * decay + tl.sum(weights, 1), new_max_scores

    # An empty split stores zeros with a log-sum-exp of -inf. In any other, the sum is at least 1.
    sums, splits = tl.maximum(sums, 1.0), heads * SPLIT_COUNT + split
    partial_pointers = partial_pointer + splits[:, None] * HEAD_DIM + channels[None, :]
    tl.store(partial_pointers, output / sums[:, None], is_head[:, None] & is_channel)
    tl.store(log_sum_pointer + splits, max_scores + tl.log(sums), is_head)


@triton.jit
def combine_splits_kernel(
    partial_pointer: tl.tensor,
    log_sum_pointer: tl.tensor,
    output_pointer: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Average the splits of one query head, weighted by their share of the softmax."""
    head, channels = tl.program_id(0), tl.arange(0, BLOCK_CHANNELS)
    splits = head * SPLIT_COUNT + tl.arange(0, SPLIT_COUNT)
    log_sums = tl.load(log_sum_pointer + splits)
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    outputs = tl.load(partial_pointer + splits[:, None] * HEAD_DIM + channels[None, :], channels[None, :] < HEAD_DIM, 0)
    output = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_pointer + head * HEAD_DIM + channels, output, channels < HEAD_DIM)


def get_constants(q: Tensor, kv_head_count: int, max_seq_len: int) -> dict[str, Any]:
    """Return the compile-time arguments of `attend_split_kernel`, for `q` of shape (batch_size, heads, head_dim)."""
    batch_size, head_count, head_dim = q.shape
    group_size, block_channels = head_count // kv_head_count, max(16, triton.next_power_of_2(head_dim))
    split_count = triton.next_power_of_2(triton.cdiv(_TARGET_PROGRAM_COUNT, batch_size * kv_head_count))
    return {
        "MAX_SEQ_LEN": max_seq_len,
        "KV_HEADS": kv_head_count,
        "GROUP_SIZE": group_size,
        "HEAD_DIM": head_dim,
        "SPLIT_COUNT": min(split_count, _MAX_SPLIT_COUNT),
        "BLOCK_HEADS": max(16, triton.next_power_of_2(group_size)),  # the smallest size that `tl.dot` accepts
        "BLOCK_CHANNELS": block_channels,
        "BLOCK_TOKENS": max(16, min(64, _TILE_BYTES // (block_channels * q.itemsize))),
        "num_stages": 2,
    }


@torch.library.custom_op("ledom::paged_attention", mutates_args=())
def attend_cache(
    index_table: Tensor, slots: Tensor, seq_lens: Tensor, q: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Launch both kernels. As a custom operator, it can also be traced on fake tensors."""
    (batch_size, head_count, head_dim), q = q.shape, q.contiguous()
    constants = get_constants(q, keys.size(1), index_table.size(1))
    split_count, output = constants["SPLIT_COUNT"], torch.empty_like(q)
    log_sums = q.new_empty(batch_size, head_count, split_count, dtype=torch.float32)
    partial_outputs = log_sums.new_empty(*log_sums.shape, head_dim)
    attend_split_kernel[batch_size, keys.size(1), split_count](
        q, keys, values, index_table, slots, seq_lens, partial_outputs, log_sums, **constants
    )
    combine_splits_kernel[batch_size * head_count,](
        partial_outputs, log_sums, output, head_dim, split_count, constants["BLOCK_CHANNELS"]
    )
    return output


@attend_cache.register_fake
def _allocate_output(index_table: Tensor, slots: Tensor, seq_lens: Tensor, q: Tensor, *_: Tensor) -> Tensor:
    return q.new_empty(q.shape)


def prepare_triton_attention(index_table: Tensor, slots: Tensor, seq_lens: Tensor) -> CacheAttentionFn:
    """The `PagedAttention` for a GPU."""
    return partial(attend_cache, index_table, slots, seq_lens)
