"""The decode step: one token for each sequence of a batch, from state that stays on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ledom.inference.kv_cache import KVCache
from ledom.inference.sampler import Sampler, Samples, SamplingFeatures
from ledom.inference.scheduler import RunningSequence
from ledom.kernels.paged_attention import PagedAttention, prepare_gather_attention, prepare_sparse_attention
from ledom.model.decoder import Decoder
from ledom.model.operators import INFERENCE_OPERATORS, Operators


class DecodeState:
    """The cache, the sampling state and the next input of `slot_count` sequences, and of one slot for padding rows."""

    def __init__(self, decoder: Decoder, slot_count: int, min_capacity: int) -> None:
        self.decoder, self.padding_slot, self.device = decoder, slot_count, decoder.embedding.weight.device
        self.input_ids = torch.zeros(slot_count + 1, dtype=torch.int64, device=self.device)
        self.sampler = Sampler(slot_count + 1, len(decoder.head.weight), decoder.max_seq_len, self.device)
        self.cache = KVCache(decoder, slot_count + 1, min_capacity)

    def prefill(self, sequences: Sequence[RunningSequence]) -> None:
        """Prepare the slots of `sequences` for their first decode step."""
        for sequence in sequences:
            self.sampler.assign_slot(sequence.slot, sequence.request)
            self.input_ids[sequence.slot] = int(sequence.request.prompt_token_ids[-1])
        self.cache.prefill(sequences)


@dataclass
class DecodeStep:
    """Runs the model eagerly on `state`, with the given implementations."""

    state: DecodeState
    paged_attention: PagedAttention
    operators: Operators = INFERENCE_OPERATORS

    def run_steps(self, slots: list[int], features: SamplingFeatures, step_count: int) -> list[Samples]:
        """Return the samples of `step_count` steps, whose first rows are those of `slots`."""
        slot_tensor = torch.tensor(slots, device=self.state.device)
        return [self.run_step(slot_tensor, features) for _ in range(step_count)]

    def run_step(self, slots: Tensor, features: SamplingFeatures) -> Samples:
        """Sample a token for each of `slots`, and make it the slot's next input."""
        state, decoder = self.state, self.state.decoder
        positions, attention_fns = state.cache.append_positions(slots, self.paged_attention)
        input_ids = state.input_ids[slots, None]
        hidden_states = decoder.compute_hidden_states(input_ids, positions[:, None], attention_fns, self.operators)
        samples = state.sampler.sample(decoder.compute_logits(hidden_states[:, 0]), slots, features)
        state.input_ids[slots] = samples[0][:, 0]
        return samples


def build_eager_step(state: DecodeState) -> DecodeStep:
    """Return the step that needs no compiler, for the device of `state`."""
    is_cpu = state.device.type == "cpu"
    return DecodeStep(state, prepare_sparse_attention if is_cpu else prepare_gather_attention)
