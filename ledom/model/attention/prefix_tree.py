"""Tree attention: sequences packed as a prefix tree, so that a shared prefix is computed once, with no padding.

Tokens are stored in depth-first order. A token's descendants therefore follow it contiguously, and exactly the tokens
from its own index to the end of its subtree attend to it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ledom.direction import TokenIds

_MAX_BATCH_TOKENS = 4096  # excluding the batch's first sequence


def sort_by_prefix(sequences: Mapping[int, TokenIds]) -> list[int]:
    """Return the keys of `sequences`, sorted so that sequences with a common prefix are adjacent."""
    return sorted(sequences, key=lambda key: sequences[key].tobytes())


def split_into_batches(sequences: Mapping[int, TokenIds]) -> Iterator[list[int]]:
    """Yield the keys of `sequences` in prefix order, in groups that each form a `PrefixTreeBatch` of bounded size."""
    batch, token_count = list[int](), 0
    for key in sort_by_prefix(sequences):
        token_count += len(sequences[key]) - count_common_prefix(sequences[batch[-1]], sequences[key]) if batch else 0
        if token_count > _MAX_BATCH_TOKENS:
            yield batch
            batch, token_count = [], 0
        batch.append(key)
    if batch:
        yield batch


class PrefixTreeBatch:
    """`sequences` packed into one, in which each shares its longest common prefix with its predecessor.

    `input_ids` and `position_ids` have shape (1, token_count). `token_indices[i]` indexes the tokens of sequence i.
    `query_indices` indexes the tokens that need a forward pass: all, or those whose id `select_queries` accepts.
    """

    def __init__(
        self,
        sequences: Sequence[TokenIds],
        device: torch.device,
        select_queries: Callable[[TokenIds], NDArray[np.bool_]] | None = None,
    ) -> None:
        input_ids, position_ids, subtree_ends = np.zeros((3, sum(map(len, sequences))), np.int64)
        self.token_indices: list[TokenIds] = []
        token_count, previous_sequence, indices = 0, input_ids[:0], input_ids[:0]
        for sequence in sequences:
            prefix_length = count_common_prefix(previous_sequence, sequence)
            new_indices = np.arange(token_count, token_count + len(sequence) - prefix_length)
            input_ids[new_indices] = sequence[prefix_length:]
            position_ids[new_indices] = np.arange(prefix_length, len(sequence))
            token_count += len(new_indices)
            previous_sequence, indices = sequence, np.concatenate([indices[:prefix_length], new_indices])
            subtree_ends[indices] = token_count
            self.token_indices.append(indices)
        self.input_ids, self.position_ids = (
            torch.from_numpy(array[None, :token_count]).to(device) for array in (input_ids, position_ids)
        )

        queries = np.flatnonzero(select_queries(input_ids[:token_count])) if select_queries else np.arange(token_count)
        self.query_indices = queries

        # Each chunk is (queries, keys, attention mask). The first sequence is causal and needs no mask, if all its
        # tokens are queries. Each later chunk gathers only the keys that some query of it attends to.
        first_length, chunk_size = len(sequences[0]), 128 if device.type == "cpu" else 1024
        self._query_chunks: list[tuple[slice, Tensor | slice, Tensor | None]] = []
        if is_first_causal := np.array_equal(queries[:first_length], self.token_indices[0]):
            self._query_chunks.append((slice(first_length), slice(first_length), None))
        for start in range(first_length if is_first_causal else 0, len(queries), chunk_size):
            query_indices = queries[start : start + chunk_size, None]
            key_indices = np.flatnonzero(subtree_ends[: query_indices[-1, 0] + 1] > queries[start])
            attention_mask = (key_indices <= query_indices) & (query_indices < subtree_ends[key_indices])
            key_tensor, mask_tensor = (torch.from_numpy(array).to(device) for array in (key_indices, attention_mask))
            self._query_chunks.append((slice(start, start + chunk_size), key_tensor, mask_tensor))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """Attend from each query in `q` to itself and its ancestors in `k` and `v`. `cu_seqlens` is ignored."""
        output = torch.empty_like(q, memory_format=torch.contiguous_format)
        # (num_kv_heads, group_size, token_count, head_dim). The KV heads become the batch dimension because the GPU
        # kernel that supports masks and fp32 does not support grouped-query attention.
        grouped_q, grouped_output = (x[0].unflatten(1, (k.size(2), -1)).permute(1, 2, 0, 3) for x in (q, output))
        for query_slice, key_indices, attention_mask in self._query_chunks:
            k_chunk, v_chunk = (
                x[0, key_indices].transpose(0, 1)[:, None].expand(-1, grouped_q.size(1), -1, -1) for x in (k, v)
            )
            grouped_output[:, :, query_slice] = F.scaled_dot_product_attention(
                grouped_q[:, :, query_slice], k_chunk, v_chunk, attention_mask, is_causal=attention_mask is None
            )
        return output


def count_common_prefix(a: TokenIds, b: TokenIds) -> int:
    """Return the length of the longest common prefix of `a` and `b`."""
    min_length = min(len(a), len(b))
    mismatch_indices = np.flatnonzero(a[:min_length] != b[:min_length])
    return int(mismatch_indices[0]) if len(mismatch_indices) else min_length
