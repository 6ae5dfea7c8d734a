"""Configures Ledom's own processes, and detects their GPUs."""

import atexit
import gc
import multiprocessing
import os
import sys
import threading

from ledom.errors import DeviceError


def exit_with_parent() -> None:
    """Exit this worker when its parent dies. After `kill -9`, it would otherwise block forever and hold its GPU."""
    parent = multiprocessing.parent_process()
    assert parent

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def configure_process_for_torch() -> None:
    """Tune memory allocation and garbage collection. Call it before importing torch, which reads its settings once."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: large CPU tensors are remapped at every step
    # A full collection traverses a million imported objects, which slows imports and exit, and stalls every rank.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules:
        # Its native module would list the uncollected objects as leaks on descriptor 2. Python's messages still appear.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def get_gpu_count() -> int:
    """Return the number of visible GPUs, or 0 with DS_ACCELERATOR=cpu. Raise `DeviceError` if they are unusable."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return 0
    import torch

    device_count = torch.cuda.device_count()
    if device_count and not torch.cuda.is_available():
        raise DeviceError(
            f"there are GPUs, but PyTorch cannot use them; check that the driver supports CUDA {torch.version.cuda}, "
            "or set DS_ACCELERATOR=cpu"
        )
    return device_count
