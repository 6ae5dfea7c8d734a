"""Decides, on the host, which requests run and which entries of the KV cache each one uses.

An entry holds one token's keys and values. Sequences share the entries of a common prefix, by reference count. A
request reserves entries for its longest possible output when it starts, so a running sequence is never preempted.
"""

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from ledom.direction import TokenIds
from ledom.inference.generation import GenerationOutput, GenerationRequest
from ledom.model.attention.prefix_tree import count_common_prefix

_MAX_PREFILL_TOKENS = 2**14  # per step, which bounds the delay of the running sequences
_get_sort_key = attrgetter("sort_key")

type RequestQueue = OrderedDict[GenerationRequest, None]  # an ordered set


@dataclass(eq=False)
class CachedPrefix:
    """Tokens that later prompts may share. `cache_indices` has their entries, followed by any reserved ones."""

    token_ids: TokenIds
    cache_indices: TokenIds

    def __post_init__(self) -> None:
        self.sort_key = self.token_ids.tobytes()


@dataclass
class RunningSequence:
    """A request that has a slot. Its prefix excludes the prompt's last token, which the first decode step reads."""

    request: GenerationRequest
    slot: int
    prefix: CachedPrefix
    shared_length: int  # of the part of `prefix` that another sequence computes
    output: GenerationOutput = field(default_factory=GenerationOutput)


class Scheduler:
    """Starts requests in order of arrival. Entry 0 of the `capacity` entries is left for padding rows.

    A sequence may be decoded for `overrun` steps after its last token. The last `slot_count` finished sequences stay
    cached until their entries are needed or a new call starts, so that beam search continues them without a prefill.
    """

    def __init__(self, slot_count: int, capacity: int, max_seq_len: int, overrun: int) -> None:
        self.running: dict[GenerationRequest, RunningSequence] = {}
        self._slot_count, self._max_seq_len, self._overrun = slot_count, max_seq_len, overrun
        self._free_slots = list(reversed(range(slot_count)))
        # A stack, so that no more memory is ever written than the largest load needs.
        self._free_indices, self._free_count = np.arange(capacity - 1, 0, -1), capacity - 1
        self._reference_counts = np.zeros(capacity, np.int32)
        self._sorted_prefixes, self._finished_prefixes = list[CachedPrefix](), deque[CachedPrefix]()

    def start_requests(self, waiting: RequestQueue) -> list[RunningSequence]:
        """Move the first requests of `waiting` to `running` while they fit, and return their sequences."""
        if waiting and not self.running and not next(iter(waiting)).extends_output:
            while self._finished_prefixes:  # otherwise the rounding of a seeded call would depend on earlier calls
                self._remove_prefix(self._finished_prefixes.popleft())
        sequences, prefill_count = [], 0
        while waiting and self._free_slots and prefill_count < _MAX_PREFILL_TOKENS:
            if (sequence := self._start_request(next(iter(waiting)))) is None:
                break
            del waiting[sequence.request]
            sequences.append(sequence)
            prefill_count += len(sequence.prefix.token_ids) - sequence.shared_length
        return sequences

    def finish_request(self, request: GenerationRequest) -> GenerationOutput:
        """Free the slot and the unused entries of a running request, and return its output."""
        sequence = self.running.pop(request)
        token_ids = np.array([*request.prompt_token_ids.tolist(), *sequence.output.token_ids][:-1], np.int64)
        self._free_slots.append(sequence.slot)
        self._finished_prefixes.append(self._add_prefix(token_ids, sequence.prefix.cache_indices[: len(token_ids)]))
        self._remove_prefix(sequence.prefix)
        if len(self._finished_prefixes) > self._slot_count:
            self._remove_prefix(self._finished_prefixes.popleft())
        return sequence.output

    def _start_request(self, request: GenerationRequest) -> RunningSequence | None:
        token_ids = request.prompt_token_ids[:-1].astype(np.int64)
        entry_count = min(len(token_ids) + request.sampling_params.max_new_tokens + self._overrun, self._max_seq_len)
        while True:
            shared_indices = self._match_prefix(token_ids)
            if (new_count := entry_count - len(shared_indices)) <= self._free_count:
                break
            if not self._finished_prefixes:
                return None
            self._remove_prefix(self._finished_prefixes.popleft())
        new_indices = self._free_indices[self._free_count - new_count : self._free_count][::-1]
        self._free_count -= new_count
        prefix = self._add_prefix(token_ids, np.concatenate([shared_indices, new_indices]))
        self.running[request] = RunningSequence(request, self._free_slots.pop(), prefix, len(shared_indices))
        return self.running[request]

    def _match_prefix(self, token_ids: TokenIds) -> TokenIds:
        """Return the entries of the longest cached prefix of `token_ids`, which a neighbour in sorted order has."""
        index = bisect_left(self._sorted_prefixes, token_ids.tobytes(), key=_get_sort_key)
        matches = (
            prefix.cache_indices[: count_common_prefix(prefix.token_ids, token_ids)]
            for prefix in self._sorted_prefixes[max(0, index - 1) : index + 1]
        )
        return max(matches, key=len, default=token_ids[:0])

    def _add_prefix(self, token_ids: TokenIds, cache_indices: TokenIds) -> CachedPrefix:
        self._reference_counts[cache_indices] += 1
        insort(self._sorted_prefixes, prefix := CachedPrefix(token_ids, cache_indices), key=_get_sort_key)
        return prefix

    def _remove_prefix(self, prefix: CachedPrefix) -> None:
        self._sorted_prefixes.remove(prefix)
        self._reference_counts[prefix.cache_indices] -= 1
        freed_indices = prefix.cache_indices[self._reference_counts[prefix.cache_indices] == 0]
        self._free_indices[self._free_count : self._free_count + len(freed_indices)] = freed_indices[::-1]
        self._free_count += len(freed_indices)
