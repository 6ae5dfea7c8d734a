"""The exceptions that Ledom raises. Commands print a `LedomError` or an `OSError` without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class LedomError(Exception):
    """An anticipated failure, whose message states the cause."""


class InputError(LedomError, ValueError):
    """An invalid argument, setting or input file. Repeating the same call fails again."""


class CorruptFileError(InputError):
    """A file is truncated or fails its checksum."""


class UnsupportedModelError(InputError):
    """A valid model uses a feature that Ledom's decoder does not implement."""


class InvalidItemError(InputError):
    """The item at `index` of a batch is invalid. A caller that knows the item's file and line can report those."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(f"item {index + 1}: {cause}" if index else cause)
        self.index, self.cause = index, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.index, self.cause)


class StorageError(LedomError):
    """A file cannot be read. A retry may succeed, after `retry_after` seconds if the server requested a delay."""

    retry_after = 0.0


class ServerError(LedomError):
    """The server that runs a model's weights is unreachable or gives an invalid response, after any retries."""


class WorkerError(LedomError):
    """A worker process died, or a rank is unreachable."""


class DeviceError(LedomError):
    """A device is unusable or computes an incorrect result."""


class KernelMismatchError(DeviceError):
    """A kernel's result differs from plain PyTorch's by more than its tolerance."""

    @classmethod
    def raise_if_exceeded(cls, name: str, error: float, tolerance: float) -> None:
        if error > tolerance:
            raise cls(f"{name} differs from plain PyTorch by {error:.1%}; the limit is {tolerance:.1%}")


class DivergenceError(LedomError):
    """The training loss is not finite, or too many consecutive steps were skipped."""


class CheckpointSaveError(LedomError):
    """A checkpoint could not be written. Earlier checkpoints are intact."""


class RunDirectoryLostError(LedomError):
    """The run directory was moved, removed or taken by another job while this job was running."""


class DependencyError(LedomError):
    """An installed library lacks something that Ledom needs from it."""


@contextmanager
def add_path_to_errors(path: object) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, as that of a write to a full disk does not."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), error.filename or str(path)) from None
