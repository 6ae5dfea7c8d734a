"""The `Engine` of Ledom's decoder, with continuous batching: a request joins the batch as soon as a slot is free."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

import torch

from ledom.inference.decode_step import DecodeState, DecodeStep, build_eager_step
from ledom.inference.generation import MAX_BATCH_SIZE, GenerationOutput, GenerationRequest
from ledom.inference.runners.base import check_token_ids
from ledom.inference.sampler import SamplingFeatures, record_samples
from ledom.inference.scheduler import RequestQueue, Scheduler
from ledom.inference.self_check import check_decode_step
from ledom.model.decoder import Decoder
from ledom.utils.logging import log

_GPU_STEPS_PER_SYNC = 8  # tokens that are sampled after a sequence's end are discarded
_MIN_COMPILED_STEP_COUNT = 10_000  # compiling takes seconds, and saves a fraction of a millisecond per step


class NativeEngine:
    """Generates with `decoder`. The KV cache is allocated by the first step, so a model that only scores has none."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._device = decoder, decoder.embedding.weight.device
        self._waiting: RequestQueue = OrderedDict()
        self._empty_outputs: dict[GenerationRequest, GenerationOutput] = {}
        self._batch: _Batch | None = None
        self._step_count, self._is_compiled = 0, False

    def add_request(self, request: GenerationRequest) -> None:
        request.check_length(self._decoder.max_seq_len)
        check_token_ids([request.prompt_token_ids], len(self._decoder.embedding.weight))
        if request.sampling_params.max_new_tokens:
            self._waiting[request] = None
        else:
            self._empty_outputs[request] = GenerationOutput()

    def abort_request(self, request: GenerationRequest) -> None:
        self._waiting.pop(request, None)
        self._empty_outputs.pop(request, None)
        if self._batch and request in self._batch.scheduler.running:
            self._batch.scheduler.finish_request(request)

    @torch.inference_mode()
    def step(self) -> dict[GenerationRequest, GenerationOutput]:
        finished, self._empty_outputs = self._empty_outputs, {}
        is_running = bool(self._batch and self._batch.scheduler.running)
        if not is_running and not self._waiting:
            return finished
        try:
            with torch.cuda.device_of(self._decoder.embedding.weight):  # Triton launches on the current device
                batch = self._batch if self._batch and is_running else self._prepare_batch()
                self._step_count += batch.steps_per_sync
                return finished | batch.step(self._waiting)
        except BaseException:  # the cache may have entries that are shared but were never computed
            self._batch = None
            self._waiting.clear()
            raise

    def _prepare_batch(self) -> "_Batch":
        """Return the empty batch. It is rebuilt if the next request exceeds its cache, or to compile its step."""
        limits = [request.sampling_params.max_new_tokens for request in islice(self._waiting, MAX_BATCH_SIZE)]
        step_count = self._step_count + max(limits) * len(self._waiting) // len(limits)
        is_compiled = self._is_compiled or (self._device.type == "cuda" and step_count >= _MIN_COMPILED_STEP_COUNT)
        min_capacity = len(next(iter(self._waiting)).prompt_token_ids) + limits[0] + _GPU_STEPS_PER_SYNC
        if not self._batch or self._batch.capacity < min_capacity or is_compiled != self._is_compiled:
            self._batch, self._is_compiled = None, is_compiled  # frees the previous cache first
            self._batch = _build_batch(self._decoder, min_capacity, is_compiled)
        return self._batch


class _Batch:
    """The running sequences: their state on the device, which `decode_step` advances, and their scheduler."""

    def __init__(self, decode_step: DecodeStep, steps_per_sync: int) -> None:
        self.decode_step, self.steps_per_sync, state = decode_step, steps_per_sync, decode_step.state
        self.capacity = state.cache.capacity
        self.scheduler = Scheduler(state.padding_slot, self.capacity, state.decoder.max_seq_len, steps_per_sync - 1)

    def step(self, waiting: RequestQueue) -> dict[GenerationRequest, GenerationOutput]:
        """Start what fits of `waiting`, decode, and return the requests that finished."""
        self.decode_step.state.prefill(self.scheduler.start_requests(waiting))
        running = self.scheduler.running
        outputs = {request: sequence.output for request, sequence in running.items()}
        max_step_count = max(x.sampling_params.max_new_tokens - len(output.token_ids) for x, output in outputs.items())
        slots, features = [sequence.slot for sequence in running.values()], SamplingFeatures.from_requests(running)
        steps = self.decode_step.run_steps(slots, features, min(self.steps_per_sync, max_step_count))
        return {
            request: self.scheduler.finish_request(request)
            for request, is_finished in zip(outputs, record_samples(steps, outputs), strict=True)
            if is_finished
        }

    def generate(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        """Return the outputs of `requests`, which have the batch to themselves."""
        waiting, outputs = OrderedDict.fromkeys(requests), dict[GenerationRequest, GenerationOutput]()
        while len(outputs) < len(requests):
            outputs |= self.step(waiting)
        return [outputs[request] for request in requests]


def _build_batch(decoder: Decoder, min_capacity: int, is_compiled: bool) -> _Batch:
    """Return a batch that decodes from CUDA graphs if they pass their self-check, and otherwise eagerly."""
    state = DecodeState(decoder, MAX_BATCH_SIZE, min_capacity)
    if state.device.type == "cuda" and (batch := _build_captured_batch(state, is_compiled)):
        return batch
    return _Batch(build_eager_step(state), 1)


def _build_captured_batch(state: DecodeState, is_compiled: bool) -> _Batch | None:
    try:
        from ledom.inference.cuda_graphs import CapturedDecodeStep  # imports Triton

        batch = _Batch(CapturedDecodeStep(state, is_compiled), _GPU_STEPS_PER_SYNC)
        check_decode_step(batch.decode_step, batch.generate)
    except Exception as error:  # Triton and the compiler raise many types, as on a node with no C compiler
        fallback = "without torch.compile" if is_compiled else "without CUDA graphs"
        log.warning(f"the self-check of generation failed: {error}\nFalling back to slower decoding, {fallback}")
        return _build_captured_batch(state, False) if is_compiled else None
    return batch
