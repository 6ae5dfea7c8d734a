"""Inputs for paged attention, and its result by the definition."""

import torch


def make_paged_inputs(seq_lens, head_count, kv_head_count, head_dim):
    """Return (index_table, slots, seq_lens) and (q, keys, values). Entries are shuffled, and unused ones are NaN."""
    generator, capacity = torch.Generator().manual_seed(sum(seq_lens)), sum(seq_lens) + 5
    slots = torch.randperm(len(seq_lens) + 2, generator=generator)[: len(seq_lens)]
    unused_indices, *sequences = torch.randperm(capacity, generator=generator).split([5, *seq_lens])
    index_table = torch.full([len(seq_lens) + 2, max(seq_lens) + 3], int(unused_indices[0]), dtype=torch.int32)
    for slot, cache_indices in zip(slots, sequences, strict=True):
        index_table[slot, : len(cache_indices)] = cache_indices
    q = torch.randn(len(seq_lens), head_count, head_dim, generator=generator)
    cache = torch.randn(2, capacity, kv_head_count, head_dim, generator=generator)
    cache[:, unused_indices] = torch.nan
    return (index_table, slots, torch.tensor(seq_lens)), (q, *cache)


def compute_expected_attention(index_table, slots, seq_lens, q, keys, values):
    outputs = []
    for slot, seq_len, row_q in zip(slots, seq_lens, q.double(), strict=True):
        cache_indices, group_size = index_table[slot, :seq_len], q.size(1) // keys.size(1)
        k, v = (buffer[cache_indices].double().repeat_interleave(group_size, 1) for buffer in (keys, values))
        weights = (torch.einsum("hd,thd->ht", row_q, k) / q.size(2) ** 0.5).softmax(-1)
        outputs.append(torch.einsum("ht,thd->hd", weights, v))
    return torch.stack(outputs).float()
