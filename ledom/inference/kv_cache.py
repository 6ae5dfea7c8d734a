"""The preallocated KV cache of Ledom's decoder, with one entry per token, and the attention that reads it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ledom.inference.scheduler import RunningSequence
from ledom.kernels.paged_attention import PagedAttention
from ledom.model.attention.prefix_tree import PrefixTreeBatch, split_into_batches
from ledom.model.attention.sdpa import AttentionFn
from ledom.model.decoder import Decoder

_CPU_CACHE_BYTES = 3 * 2**30  # only the pages that are written become resident
_NO_TOKEN = -1


def get_cache_budget_bytes(device: torch.device) -> int:
    """Return the memory that keys and values may use: half of a GPU's free memory."""
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + reusable_bytes) // 2


class KVCache:
    """Keys and values in a buffer of shape (layers, 2, capacity, kv_heads, head_dim), for `slot_count` sequences.

    `index_table[slot, position]` is a token's entry in the buffer, and `seq_lens[slot]` counts a sequence's entries.
    The last slot is for padding rows, and maps every position to entry 0.
    """

    def __init__(self, decoder: Decoder, slot_count: int, min_capacity: int) -> None:
        config, weight = decoder.model_config, decoder.embedding.weight
        self._decoder, device = decoder, weight.device
        dtype = torch.float32 if weight.is_cpu else weight.dtype  # the CPU kernel has no bf16
        self.index_table = torch.empty(slot_count, decoder.max_seq_len, dtype=torch.int32, device=device)
        self.index_table[-1] = 0
        self.seq_lens = torch.zeros(slot_count, dtype=torch.int64, device=device)
        entry_bytes = 2 * config.layers * config.kv_heads * config.resolved_head_dim * dtype.itemsize
        self.capacity = max(min_capacity, min(get_cache_budget_bytes(device) // entry_bytes, self.index_table.numel()))
        shape = config.layers, 2, self.capacity, config.kv_heads, config.resolved_head_dim
        self._layer_buffers = [layer.unbind() for layer in torch.empty(shape, dtype=dtype, device=device)]
        self._pending_token_ids = np.full(self.capacity, _NO_TOKEN, np.int32)  # by entry, until it is computed

    def prefill(self, sequences: Sequence[RunningSequence]) -> None:
        """Fill in the slots of `sequences`, and compute each entry of their prefixes that is not cached, once."""
        prefix_ids, prefix_entries = {}, {}
        for sequence in sequences:
            token_ids, cache_indices = sequence.prefix.token_ids, sequence.prefix.cache_indices
            self.index_table[sequence.slot, : len(cache_indices)] = torch.from_numpy(cache_indices)
            self.seq_lens[sequence.slot] = len(token_ids)
            if (start := sequence.shared_length) < len(token_ids):
                self._pending_token_ids[cache_indices[start : len(token_ids)]] = token_ids[start:]
                prefix_ids[sequence.slot], prefix_entries[sequence.slot] = token_ids, cache_indices[: len(token_ids)]
        # The tree is built on entries instead of token ids, so it shares exactly what the cache shares.
        for slots in split_into_batches(prefix_ids):
            entries = [prefix_entries[slot] for slot in slots]
            self._prefill_tree(PrefixTreeBatch(entries, self.seq_lens.device, self._is_pending))

    def append_positions(self, slots: Tensor, paged_attention: PagedAttention) -> tuple[Tensor, list[AttentionFn]]:
        """Extend the sequences in `slots` by a token. Return its positions and each layer's attention function."""
        positions = self.seq_lens[slots].clamp(max=self.index_table.size(1) - 1)  # an overrun may pass the context
        self.seq_lens[slots] = seq_lens = positions + 1
        attend_cache = paged_attention(self.index_table, slots, seq_lens)

        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attend_cache(q[:, 0], keys, values)[:, None]

        return positions, self._build_attention_fns(self.index_table[slots, positions].long(), attend)

    def _is_pending(self, cache_indices: np.ndarray) -> np.ndarray:
        return self._pending_token_ids[cache_indices] != _NO_TOKEN

    def _prefill_tree(self, tree: PrefixTreeBatch) -> None:
        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return tree.attend(q, keys[tree.input_ids].to(q.dtype), values[tree.input_ids].to(q.dtype), None)

        queries = torch.from_numpy(tree.query_indices)
        cache_indices = tree.input_ids[0, queries]
        if len(host_indices := cache_indices.cpu().numpy()):
            input_ids = torch.from_numpy(self._pending_token_ids[None, host_indices]).to(cache_indices.device)
            attention_fns = self._build_attention_fns(cache_indices, attend)
            self._decoder.compute_hidden_states(input_ids, tree.position_ids[:, queries], attention_fns)
            self._pending_token_ids[host_indices] = _NO_TOKEN

    def _build_attention_fns(
        self, cache_indices: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> list[AttentionFn]:
        """Return a function per layer, which writes k and v to `cache_indices` and calls `attend(q, keys, values)`."""

        def write_and_attend(keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
            keys.index_copy_(0, cache_indices, k.flatten(0, 1).to(keys.dtype))
            values.index_copy_(0, cache_indices, v.flatten(0, 1).to(keys.dtype))
            return attend(q, keys, values)

        return [partial(write_and_attend, *buffers) for buffers in self._layer_buffers]
