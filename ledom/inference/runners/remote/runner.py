"""Scores and generates on a server, with a bounded number of sequences in flight."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np

from ledom.direction import TokenIds
from ledom.errors import LedomError, ServerError
from ledom.inference.generation import GenerationOutput, GenerationRequest, append_tokens
from ledom.inference.runners.remote.clients import MAX_LOGIT_BIAS, Client, Prediction
from ledom.inference.runners.remote.connection import KVCacheFullError
from ledom.inference.scoring import TokenScores
from ledom.utils.logging import log

_STEP_TIMEOUT_SECONDS = 0.05
_MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 32, 256
_MAX_INITIAL_SUPPRESSED_TOKENS = 512  # vLLM allows 1,024 entries in logit_bias


class RemoteRunner:
    """A `ModelRunner` that is also its own `Engine`. Its coroutines run on the connection's event loop."""

    def __init__(self, client: Client, max_seq_len: int, concurrency: int) -> None:
        self.client, self.max_seq_len = client, max_seq_len
        self.has_raw_output_logprobs = True  # if not, generated tokens are scored by a second request
        self._concurrency, self._semaphore = concurrency, asyncio.Semaphore(concurrency)
        self._futures: dict[GenerationRequest, Future[GenerationOutput]] = {}
        self._done_requests: SimpleQueue[GenerationRequest] = SimpleQueue()

    @property
    def engine(self) -> "RemoteRunner":
        return self

    def score_batch(
        self, inputs: Sequence[TokenIds], targets: Sequence[list[int]], top_logprob_count: int = 0
    ) -> list[TokenScores]:
        futures = []
        for input_ids, target_ids in zip(inputs, targets, strict=True):
            prompt = input_ids[: len(input_ids) - len(target_ids) + 1].tolist()
            futures.append(self._submit_job(partial(self._score_targets, prompt, target_ids, top_logprob_count)))
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def add_request(self, request: GenerationRequest) -> None:
        request.check_length(self.max_seq_len)
        future = self._futures[request] = self._submit_job(partial(self._generate_output, request))
        future.add_done_callback(partial(self._record_done_request, request))

    def abort_request(self, request: GenerationRequest) -> None:
        if future := self._futures.pop(request, None):
            future.cancel()

    def step(self) -> dict[GenerationRequest, GenerationOutput]:
        """Wait briefly for one request to finish. If it failed, raise its error; the other requests continue."""
        try:
            request = self._done_requests.get(timeout=_STEP_TIMEOUT_SECONDS)
        except Empty:
            return {}
        try:
            return {request: self._futures.pop(request).result()} if request in self._futures else {}
        except LedomError as error:
            error.request = request  # type: ignore[attr-defined]
            raise

    def _record_done_request(self, request: GenerationRequest, future: Future[GenerationOutput]) -> None:
        if not future.cancelled():
            self._done_requests.put(request)

    def _submit_job[T](self, job: Callable[[], Awaitable[T]]) -> Future[T]:
        return self.client.connection.submit_coroutine(self._run_job(job))

    async def _run_job[T](self, job: Callable[[], Awaitable[T]]) -> T:
        """Run `job` once a permit is free. If it overflows a shared KV cache, retire the permit and run it again."""
        while True:
            await self._semaphore.acquire()
            is_exclusive, is_permit_retired = self._concurrency == 1, False
            try:
                with report_malformed_response(self.client.connection.url):
                    return await job()
            except KVCacheFullError:
                if is_exclusive:
                    raise
                if is_permit_retired := self._concurrency > 1:
                    self._concurrency -= 1
                    log.warning(
                        f"the KV cache of {self.client.connection.url} is full, so the concurrency is now "
                        f"{self._concurrency}; start it with --parallel N and a --ctx-size of N contexts"
                    )
            finally:
                if not is_permit_retired:
                    self._semaphore.release()

    async def _score_targets(self, prompt: list[int], targets: list[int], top_count: int) -> TokenScores:
        predictions = await self.client.score_targets(prompt, targets, max(1, top_count))
        self._check_predictions(predictions, len(targets))
        return TokenScores(
            np.array([prediction.logprob for prediction in predictions], np.float32),
            np.array([logprob >= max(top.values()) for logprob, top in predictions]),
            _select_top_logprobs(predictions, top_count),
        )

    async def _generate_output(self, request: GenerationRequest) -> GenerationOutput:
        """Generate in chunks of doubling size, because only Ledom can match a stop string in reading order."""
        params, criteria, url = request.sampling_params, request.stopping_criteria, self.client.connection.url
        prompt, generator, output = request.prompt_token_ids.tolist(), request.create_generator(), GenerationOutput()
        suppressed_ids = np.setdiff1d(np.flatnonzero(~criteria.has_bytes), criteria.stop_token_ids)
        suppression = dict.fromkeys(suppressed_ids[:_MAX_INITIAL_SUPPRESSED_TOKENS].tolist(), -MAX_LOGIT_BIAS)
        needs_scoring, is_finished = not self.has_raw_output_logprobs, not params.max_new_tokens
        while not is_finished:
            length = len(output.token_ids)
            can_stop = length >= params.min_new_tokens
            remaining_count = (params.max_new_tokens if can_stop else params.min_new_tokens) - length
            chunk_size = min(remaining_count, max(length, _MIN_CHUNK_TOKENS), _MAX_CHUNK_TOKENS)
            # Always seeded: a server with a fixed default seed would return identical samples.
            chunk_params = replace(
                params, max_new_tokens=chunk_size, min_new_tokens=0, seed=int(generator.integers(2**31))
            )
            logit_bias = suppression | dict.fromkeys([] if can_stop else criteria.stop_token_ids, -MAX_LOGIT_BIAS)
            token_ids, predictions = await self.client.generate_chunk(
                prompt + output.token_ids, chunk_params, logit_bias, criteria.stop_token_ids
            )
            if not token_ids or logit_bias.keys() & token_ids:
                raise ServerError(f"{url} {'ignores logit_bias' if token_ids else 'generated no token'}")
            if needs_scoring := needs_scoring or predictions is None:
                predictions = [Prediction(0.0, {})] * len(token_ids)
            assert predictions is not None
            self._check_predictions(predictions, len(token_ids))
            for token_id, prediction in zip(token_ids[:chunk_size], predictions, strict=False):
                has_bytes = 0 <= token_id < len(criteria.token_bytes) and criteria.token_bytes[token_id]
                if not has_bytes and token_id not in criteria.stop_token_ids:  # such as the vocabulary's padding
                    suppression[token_id] = -MAX_LOGIT_BIAS
                    break
                output.top_logprobs += _select_top_logprobs([prediction], params.top_logprob_count)
                if is_finished := append_tokens(request, output, [token_id], [prediction.logprob]):
                    break
        del output.top_logprobs[len(output.token_ids) :]
        if needs_scoring and output.token_ids:
            scores = await self._score_targets(prompt, output.token_ids, params.top_logprob_count)
            output.logprobs, output.top_logprobs = scores.logprobs.tolist(), list(scores.top_logprobs)
        return output

    def _check_predictions(self, predictions: list[Prediction], token_count: int) -> None:
        url = self.client.connection.url
        if len(predictions) != token_count:
            raise ServerError(f"{url} returned {len(predictions)} log-probabilities for {token_count} tokens")
        if not all(-math.inf < value < 1e-3 for logprob, top in predictions for value in (logprob, *top.values())):
            raise ServerError(f"{url} returned log-probabilities that are positive or not finite; are they logits?")


@contextmanager
def report_malformed_response(url: str) -> Iterator[None]:
    """Convert the errors of reading a JSON response with missing or mistyped fields into `ServerError`."""
    try:
        yield
    except LedomError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else type(error).__name__
        raise ServerError(f"{url} does not respond as a recent vLLM, SGLang or llama.cpp does: {cause}") from None


def _select_top_logprobs(predictions: list[Prediction], count: int) -> list[dict[int, float]]:
    return [dict(sorted(top.items(), key=lambda item: -item[1])[:count]) for _, top in predictions if count]
