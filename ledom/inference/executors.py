"""Executors run jobs on a model: in this process, or in one worker process per device."""

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from typing import Any, Protocol

import torch

from ledom.errors import WorkerError
from ledom.utils.logging import track_progress
from ledom.utils.process import exit_with_parent

type ExecutorJob[T] = Callable[[Any], T]  # a picklable function of the worker's model, usually a `ModelRunner`


class Executor(Protocol):
    """Runs jobs on `worker_count` workers, each of which has its own copy of the model."""

    worker_count: int

    def run_jobs[T](self, jobs: Sequence[ExecutorJob[T]]) -> Iterable[T]:
        """Call each job with a worker's model, and yield the results in the order of `jobs`."""

    def close(self) -> None:
        """Release the workers and their models."""


def run_batches[T](
    executor: Executor, batches: Sequence[list[int]], make_job: Callable[[list[int]], ExecutorJob[list[T]]], unit: str
) -> dict[int, T]:
    """Run one job per batch of item indices, and return the results by item index. `unit` labels the progress bar."""
    results: dict[int, T] = {}
    with track_progress(unit, sum(map(len, batches))) if len(batches) > 1 else nullcontext() as advance:
        for batch, outputs in zip(batches, executor.run_jobs([make_job(batch) for batch in batches]), strict=True):
            results |= zip(batch, outputs, strict=True)
            if advance:
                advance(len(batch))
    return results


class LocalExecutor:
    """Runs jobs sequentially in the calling process."""

    worker_count = 1

    def __init__(self, model: Any) -> None:
        self.model = model

    def run_jobs[T](self, jobs: Sequence[ExecutorJob[T]]) -> Iterable[T]:
        return (job(self.model) for job in jobs)

    def close(self) -> None:
        del self.model


class MultiprocessExecutor:
    """Runs jobs in one process per device, and raises `WorkerError` if one of them dies.

    Threads would contend for the GIL: decoding launches more small kernels than one interpreter can for several GPUs.
    """

    def __init__(self, load_model: Callable[[torch.device], Any], devices: Sequence[torch.device]) -> None:
        mp_context = multiprocessing.get_context("spawn")
        self.worker_count, self._device_queue = len(devices), mp_context.SimpleQueue()
        for device in devices:
            self._device_queue.put(device)
        thread_count = max(1, torch.get_num_threads() // self.worker_count)
        arguments = load_model, self._device_queue, thread_count, mp_context.Barrier(self.worker_count)
        self._pool = ProcessPoolExecutor(self.worker_count, mp_context, _initialize_worker, arguments)

    def load_models(self) -> None:
        """Load the model in every worker now. Otherwise each worker loads it in its first job."""
        list(self._map_jobs(_run_job_in_each_worker, [id] * self.worker_count))

    def run_jobs[T](self, jobs: Sequence[ExecutorJob[T]]) -> Iterable[T]:
        return self._map_jobs(_run_job_in_worker, jobs)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _map_jobs[T](self, run_job: Callable[[ExecutorJob[T]], T], jobs: Sequence[ExecutorJob[T]]) -> Iterable[T]:
        try:
            yield from self._pool.map(run_job, jobs)
        except BrokenProcessPool:
            raise WorkerError("a device's worker process died, possibly out of memory") from None


_worker_state: dict[str, Any] = {}


def _initialize_worker(
    load_model: Callable[[torch.device], Any], device_queue: Any, thread_count: int, barrier: Any
) -> None:
    exit_with_parent()
    torch.set_num_threads(thread_count)
    _worker_state.update(load_model=load_model, device=device_queue.get(), barrier=barrier)


def _run_job_in_each_worker[T](job: ExecutorJob[T]) -> T:
    _worker_state["barrier"].wait()  # so that no worker takes two of the jobs
    return _run_job_in_worker(job)


def _run_job_in_worker[T](job: ExecutorJob[T]) -> T:
    if "model" not in _worker_state:  # loaded in the first job, so that a loading error reaches the caller
        if _worker_state["device"].type == "cuda":
            torch.cuda.set_device(_worker_state["device"])
        _worker_state["model"] = _worker_state["load_model"](_worker_state["device"])
    return job(_worker_state["model"])
