"""Replays the decode step from CUDA graphs, because launching its kernels takes the host longer than they run."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ledom.inference.decode_step import DecodeState, DecodeStep
from ledom.inference.sampler import Samples, SamplingFeatures
from ledom.kernels.paged_attention_triton import prepare_triton_attention
from ledom.model.operators import INFERENCE_OPERATORS


class CapturedDecodeStep(DecodeStep):
    """Captures a graph on the first use of each batch size, padded to a power of two, and each `SamplingFeatures`."""

    def __init__(self, state: DecodeState, is_compiled: bool) -> None:
        operators = INFERENCE_OPERATORS
        if is_compiled:  # these two are about half of a block's kernels
            operators = operators._replace(
                prepare_qkv=torch.compile(operators.prepare_qkv), add_normalized=torch.compile(operators.add_normalized)
            )
        super().__init__(state, prepare_triton_attention, operators)
        self._graphs: dict[tuple[int, SamplingFeatures], tuple[Tensor, Callable[[], Samples]]] = {}

    def run_steps(self, slots: list[int], features: SamplingFeatures, step_count: int) -> list[Samples]:
        state, batch_size = self.state, 1 << (len(slots) - 1).bit_length()
        if (batch_size, features) not in self._graphs:
            # Capturing runs the step once, so every row is padding: no sequence may advance.
            static_slots = torch.full([batch_size], state.padding_slot, device=state.device)
            replay = self._capture(lambda: self.run_step(static_slots, features))
            self._graphs[batch_size, features] = static_slots, replay
        static_slots, replay = self._graphs[batch_size, features]
        static_slots.copy_(torch.tensor(slots + [state.padding_slot] * (batch_size - len(slots))))
        state.cache.seq_lens[state.padding_slot] = 0
        return [replay() for _ in range(step_count)]

    @cached_property
    def _pool_and_stream(self) -> tuple[Any, torch.cuda.Stream]:
        """Graphs share memory only if they share both. torch's default capture stream may be on another device."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def _capture(self, run_step: Callable[[], Samples]) -> Callable[[], Samples]:
        """Return a function that replays `run_step` and copies its results out of the graphs' shared memory."""
        run_step()  # compiles the kernels and creates cuBLAS's handle, which a capture may not
        graph, (memory_pool, stream) = torch.cuda.CUDAGraph(), self._pool_and_stream
        with torch.cuda.graph(graph, memory_pool, stream, "thread_local"):  # other threads may use CUDA
            token_ids, logprobs = run_step()

        def replay() -> Samples:
            graph.replay()
            return token_ids.clone(), logprobs.clone()

        return replay
