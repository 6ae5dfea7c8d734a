"""Attention of one query token per sequence over a KV cache whose entries are in any order.

An implementation takes `index_table` (slot_count, max_seq_len), `slots` and `seq_lens`, both (batch_size,), and returns
the function that every layer of one decode step calls. Row i attends to `index_table[slots[i], : seq_lens[i]]`. That
function takes q, (batch_size, heads, head_dim), and keys and values, (capacity, kv_heads, head_dim), and returns the
shape of q. `paged_attention_triton` has the implementation for a GPU.
"""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

type CacheAttentionFn = Callable[[Tensor, Tensor, Tensor], Tensor]
type PagedAttention = Callable[[Tensor, Tensor, Tensor], CacheAttentionFn]


def prepare_gather_attention(index_table: Tensor, slots: Tensor, seq_lens: Tensor) -> CacheAttentionFn:
    """The reference, for any device: copies each sequence's entries into a padded batch."""
    positions = torch.arange(int(seq_lens.max()), device=slots.device)
    mask = positions < seq_lens[:, None]
    cache_indices = index_table[slots[:, None], positions * mask]  # an unwritten entry may be NaN, even if masked

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        k, v = (buffer[cache_indices].transpose(1, 2).to(q.dtype) for buffer in (keys, values))
        # The query heads that share a KV head go in the sequence dimension, so each KV head is read once.
        grouped_q = q.unflatten(1, (keys.size(1), -1))
        return F.scaled_dot_product_attention(grouped_q, k, v, mask[:, None, None]).reshape(q.shape)

    return attend


def prepare_sparse_attention(index_table: Tensor, slots: Tensor, seq_lens: Tensor) -> CacheAttentionFn:
    """For a CPU and an fp32 cache: the scores are a sparse matrix, so entries are neither copied nor padded."""

    @cache
    def build_pattern(head_count: int, capacity: int, kv_head_count: int) -> tuple[Tensor, ...]:
        """Return the matrix, with a row per query head and a column per cached head, and its indices in both forms."""
        table, kv_heads = index_table.numpy(), np.arange(head_count)[:, None] // (head_count // kv_head_count)
        sequences = (table[slot, :length] for slot, length in zip(slots.tolist(), seq_lens.tolist(), strict=True))
        columns = torch.from_numpy(np.concatenate([(x * kv_head_count + kv_heads).ravel() for x in sequences]))
        row_lengths = seq_lens.repeat_interleave(head_count)
        offsets, shape = F.pad(row_lengths.cumsum(0), (1, 0)), (len(row_lengths), capacity * kv_head_count)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            # The columns are not sorted, which `sampled_addmm` does not need: it computes each value separately.
            pattern = torch.sparse_csr_tensor(
                offsets, columns, torch.zeros(len(columns)), shape, check_invariants=False
            )
        return pattern, offsets, columns, torch.repeat_interleave(row_lengths)

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        pattern, offsets, columns, rows = build_pattern(q.size(1), *keys.shape[:2])
        head_dim = q.size(-1)
        queries, keys, values = q.reshape(-1, head_dim).float(), keys.view(-1, head_dim), values.view(-1, head_dim)
        scores = torch.sparse.sampled_addmm(
            pattern, queries, keys.T, beta=0, alpha=head_dim**-0.5, out=pattern
        ).values()
        weights = (scores - torch.segment_reduce(scores, "max", offsets=offsets).index_select(0, rows)).exp_()
        output = torch.embedding_bag(values, columns, offsets, per_sample_weights=weights, include_last_offset=True)[0]
        return output.div_(torch.segment_reduce(weights, "sum", offsets=offsets)[:, None]).view(q.shape).to(q.dtype)

    return attend
