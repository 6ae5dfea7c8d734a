"""The one thread that uses the models: it steps the engine, and runs scoring batches between the steps."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from ledom.inference.executors import Executor, ExecutorJob
from ledom.inference.generation import Engine, GenerationOutput, GenerationRequest

_STOP_TIMEOUT_SECONDS = 5  # a scoring batch may be waiting for an upstream server
_CANCELLATION_POLL_SECONDS = 0.1


@dataclass(eq=False)
class _GenerationJob:
    requests: Sequence[GenerationRequest]
    outputs: dict[GenerationRequest, GenerationOutput] = field(default_factory=dict)
    future: Future[list[GenerationOutput]] = field(default_factory=Future)


class ModelThread(threading.Thread):
    """Runs the jobs that coroutines submit. Cancelling a coroutine aborts its job, whether queued or running."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(name="model", daemon=True)
        self._engine, self._is_stopping = engine, False
        self._commands = SimpleQueue[Callable[[], object]]()  # the only way for another thread to reach the models
        self._generation_jobs: dict[GenerationRequest, _GenerationJob] = {}  # by each request that is in the engine
        # Scoring jobs have their own thread, because tokenizing a large one would stall generation for seconds.
        self._scoring_pool, self._scoring_cancelled = ThreadPoolExecutor(1), threading.Event()

    async def generate_outputs(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        """Return the output of each request. They share the engine's batch with every other job's."""
        job = _GenerationJob(requests)
        self._commands.put(partial(self._add_job, job))
        try:
            return await asyncio.wrap_future(job.future)
        except asyncio.CancelledError:
            self._commands.put(partial(self._abort_job, job))
            raise

    async def run_scoring_job[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`, which scores through an `InterleavingExecutor`."""
        cancelled = threading.Event()

        def run_job() -> T:
            self._scoring_cancelled = cancelled
            return function()

        try:
            return await asyncio.wrap_future(self._scoring_pool.submit(run_job))
        finally:
            cancelled.set()

    def run_scoring_batch[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the model thread, for the running scoring job. Raises `CancelledError` if that ended."""
        future = Future[T]()
        if not self._scoring_cancelled.is_set():
            self._commands.put(partial(_run_into_future, function, future))
        while not self._scoring_cancelled.is_set():
            if wait([future], _CANCELLATION_POLL_SECONDS).done:
                return future.result()
        raise CancelledError

    def stop(self) -> None:
        """End the thread after its current step or scoring batch."""
        self._is_stopping = True
        self._commands.put(lambda: None)
        self._scoring_pool.shutdown(wait=False, cancel_futures=True)
        self.join(_STOP_TIMEOUT_SECONDS)

    def run(self) -> None:
        while not self._is_stopping:
            # Commands that arrive meanwhile wait for the next iteration, so that they cannot starve the engine.
            for _ in range(self._commands.qsize() or (0 if self._generation_jobs else 1)):
                self._commands.get()()
            if self._generation_jobs:
                self._step_engine()

    def _step_engine(self) -> None:
        try:
            outputs = self._engine.step()
        except Exception as error:
            # An upstream server's error identifies its request. Any other, such as a device's, affects the whole batch.
            failed_request = vars(error).get("request")
            for job in {job for request, job in self._generation_jobs.items() if failed_request in (None, request)}:
                self._fail_job(job, error)
            return
        for request, output in outputs.items():
            job = self._generation_jobs.pop(request)
            job.outputs[request] = output
            if len(job.outputs) == len(job.requests):
                _resolve_future(job.future.set_result, [job.outputs[request] for request in job.requests])

    def _add_job(self, job: _GenerationJob) -> None:
        try:
            for request in job.requests:
                self._engine.add_request(request)
                self._generation_jobs[request] = job
        except Exception as error:
            self._fail_job(job, error)

    def _fail_job(self, job: _GenerationJob, error: Exception) -> None:
        _resolve_future(job.future.set_exception, error)
        self._abort_job(job)

    def _abort_job(self, job: _GenerationJob) -> None:
        for request in job.requests:
            if self._generation_jobs.pop(request, None):
                self._engine.abort_request(request)


class InterleavingExecutor:
    """Wraps a model's executor, so that each batch of a scoring job runs on the model thread, between engine steps."""

    worker_count = 1

    def __init__(self, executor: Executor, model_thread: ModelThread) -> None:
        self._executor, self._model_thread = executor, model_thread

    def run_jobs[T](self, jobs: Sequence[ExecutorJob[T]]) -> Iterator[T]:
        return (self._model_thread.run_scoring_batch(partial(self._run_job, job)) for job in jobs)

    def _run_job[T](self, job: ExecutorJob[T]) -> T:
        (result,) = self._executor.run_jobs([job])
        return result

    def close(self) -> None:
        self._executor.close()


def _run_into_future[T](function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)


def _resolve_future[T](set_outcome: Callable[[T], None], outcome: T) -> None:
    with suppress(InvalidStateError):  # the event loop may cancel the future at any time
        set_outcome(outcome)
