"""Requests and outputs of generation, in model order, and the `Engine` protocol that turns one into the other."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ledom.direction import Direction, TokenIds, reorder_list
from ledom.errors import InputError
from ledom.inference.executors import Executor, ExecutorJob, LocalExecutor, run_batches
from ledom.inference.sampling import SamplingParams
from ledom.model.attention.prefix_tree import sort_by_prefix
from ledom.utils.logging import track_progress

MAX_BATCH_SIZE = 256  # the sequences that an engine decodes at once
_MAX_JOB_SIZE = 8 * MAX_BATCH_SIZE  # the batch empties at the end of each job

FinishReason = Literal["end", "stop", "length"]  # a stop token such as EOS, a stop string, or the token limit


@dataclass(frozen=True)
class StoppingCriteria:
    """Generation ends at a stop token, or at a stop string in the generated text as it reads in `direction`."""

    # By token id. A token with no bytes is suppressed unless it is a stop token.
    token_bytes: list[bytes] = field(repr=False)
    stop_token_ids: list[int]
    stop_strings: Sequence[bytes] = ()
    direction: Direction = "forward"
    ignores_leading_whitespace: bool = False  # if set, stop strings do not match in the text's leading whitespace

    @cached_property
    def has_bytes(self) -> NDArray[np.bool_]:
        """Whether each token has bytes, by token id."""
        return np.fromiter(map(bool, self.token_bytes), bool)

    def matches_stop_string(self, token_ids: list[int]) -> bool:
        """Return whether the last of `token_ids` completes a stop string."""
        if not self.stop_strings:
            return False
        # Every generated token has at least one byte, so a stop string of n bytes spans at most the last n tokens.
        matches_tail = self._contains_stop_string(self._decode(token_ids[-max(map(len, self.stop_strings)) :]))
        return matches_tail and (
            not self.ignores_leading_whitespace or self._contains_stop_string(self._decode(token_ids).lstrip())
        )

    def _decode(self, token_ids: list[int]) -> bytes:
        return b"".join(reorder_list([self.token_bytes[token_id] for token_id in token_ids], self.direction))

    def _contains_stop_string(self, text: bytes) -> bool:
        return any(stop_string in text for stop_string in self.stop_strings)


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """One sequence to generate. It is hashed by identity, and so identifies its output."""

    prompt_token_ids: TokenIds
    sampling_params: SamplingParams
    stopping_criteria: StoppingCriteria
    sample_index: int = 0  # among the samples of this prompt
    extends_output: bool = False  # the prompt extends an output of the previous call, which the engine may have cached

    def create_generator(self) -> np.random.Generator:
        """Return the random number generator, which with a seed depends only on the prompt and the sample index."""
        seed, prompt = self.sampling_params.seed, self.prompt_token_ids
        return np.random.default_rng(None if seed is None else [seed, self.sample_index, len(prompt), *prompt.tolist()])

    def check_length(self, max_seq_len: int) -> None:
        """Raise `InputError` unless the prompt has a token, and every model input fits `max_seq_len`."""
        length, max_new_tokens = len(self.prompt_token_ids), self.sampling_params.max_new_tokens
        if not length or (max_new_tokens and length + max_new_tokens - 1 > max_seq_len):
            raise InputError(f"cannot generate {max_new_tokens} tokens after {length} in a context of {max_seq_len}")


@dataclass
class GenerationOutput:
    """The tokens generated for one request."""

    token_ids: list[int] = field(default_factory=list)  # without the stop token
    logprobs: list[float] = field(default_factory=list)  # before temperature, top-k, top-p and repetition penalty
    finish_reason: FinishReason = "length"
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # by token id, if `top_logprob_count` is set


class Engine(Protocol):
    """Generates for requests that may be added and aborted between steps. It is not thread-safe."""

    def add_request(self, request: GenerationRequest) -> None:
        """Queue `request`, or raise `InputError` if the model cannot run it."""

    def abort_request(self, request: GenerationRequest) -> None:
        """Drop `request` and free its memory. An unknown or finished request is ignored."""

    def step(self) -> dict[GenerationRequest, GenerationOutput]:
        """Do a bounded amount of work, and return the requests that finished.

        An error with a `request` attribute ends only that request. After any other, the caller must abort them all.
        """


def append_tokens(
    request: GenerationRequest, output: GenerationOutput, token_ids: Sequence[int], logprobs: Sequence[float]
) -> bool:
    """Append tokens to `output` until a stop token, a stop string or the token limit, and return whether one came."""
    criteria = request.stopping_criteria
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        if token_id in criteria.stop_token_ids:
            output.finish_reason = "end"
            return True
        output.token_ids.append(token_id)
        output.logprobs.append(logprob)
        if criteria.matches_stop_string(output.token_ids):
            output.finish_reason = "stop"
            return True
        if len(output.token_ids) >= request.sampling_params.max_new_tokens:
            return True
    return False


def generate_outputs(executor: Executor, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
    """Return the output of each request, generated on the executor's workers."""
    order = sort_by_prefix({index: request.prompt_token_ids for index, request in enumerate(requests)})

    def make_job(batch: list[int]) -> ExecutorJob[list[GenerationOutput]]:
        return partial(_run_job, [requests[index] for index in batch])

    if isinstance(executor, LocalExecutor):
        has_progress = len(requests) > MAX_BATCH_SIZE
        with track_progress("texts generated", len(requests)) if has_progress else nullcontext() as advance:
            sorted_outputs = run_requests(executor.model.engine, [requests[index] for index in order], advance)
        outputs = dict(zip(order, sorted_outputs, strict=True))
    else:
        job_size = max(1, min(_MAX_JOB_SIZE, math.ceil(len(requests) / executor.worker_count)))
        batches = [order[start : start + job_size] for start in range(0, len(requests), job_size)]
        outputs = run_batches(executor, batches, make_job, "texts generated")
    return [outputs[index] for index in range(len(requests))]


def run_requests(
    engine: Engine, requests: Sequence[GenerationRequest], advance: Callable[[float], None] | None = None
) -> list[GenerationOutput]:
    """Step `engine` until `requests` finish, and return their outputs. `advance` receives the counts that finish."""
    outputs: dict[GenerationRequest, GenerationOutput] = {}
    try:
        for request in requests:
            engine.add_request(request)
        while len(outputs) < len(requests):
            outputs |= (finished := engine.step())
            if advance:
                advance(len(finished))
    except BaseException:
        for request in requests:
            engine.abort_request(request)
        raise
    return [outputs[request] for request in requests]


def _run_job(requests: list[GenerationRequest], runner: Any) -> list[GenerationOutput]:
    return run_requests(runner.engine, requests)
