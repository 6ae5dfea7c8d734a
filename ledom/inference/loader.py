"""Loads a model onto one device or several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ledom.checkpoint.loader import OpenedModel, open_model
from ledom.checkpoint.stored_model import StoredModel
from ledom.config.defaults import Precision
from ledom.direction import Direction
from ledom.errors import InputError
from ledom.inference.executors import LocalExecutor, MultiprocessExecutor
from ledom.inference.language_model import LanguageModel
from ledom.inference.runners.base import ModelRunner
from ledom.inference.runners.huggingface import HuggingFaceRunner
from ledom.inference.runners.native import NativeRunner
from ledom.model.decoder import build_unsharded_model
from ledom.model.parameters import get_weight_shapes
from ledom.utils.logging import log

_ALIGNMENT_BYTES = 64  # as torch aligns its own allocations
DTYPES: dict[str, torch.dtype] = {Precision.fp32: torch.float32, Precision.bf16: torch.bfloat16}


def load_on_devices(model: OpenedModel, device: str | None, precision: str) -> LanguageModel:
    """Load the weights of `model` on each device of `device`, or connect to `model.server` if it is set."""
    if model.server is not None:
        from ledom.inference.runners.remote.handshake import connect_to_server

        runner = connect_to_server(model, model.server)
        return LanguageModel(replace(model.prompt_format, max_seq_len=runner.max_seq_len), LocalExecutor(runner))
    devices = resolve_devices(device)
    load_runner = _select_runner(model, resolve_precision(precision, devices), is_local := len(devices) == 1)
    if is_local:
        return LanguageModel(model.prompt_format, LocalExecutor(load_runner(devices[0])))
    executor = MultiprocessExecutor(load_runner, devices)
    executor.load_models()  # before another model's KV cache takes half of the free memory
    return LanguageModel(model.prompt_format, executor)


def resolve_devices(device: str | None) -> Sequence[torch.device]:
    """Return the devices for a comma-separated list, "all" (every GPU) or None (one GPU).

    The last two fall back to the CPU. Raises `InputError` if a device is unknown or unavailable.
    """
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    names = {None: ["cuda"] if gpus else ["cpu"], "all": gpus or ["cpu"]}.get(device) or str(device).split(",")
    try:
        return [torch.empty(0, device=name.strip()).device for name in names]
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {device}: {error}") from None


def resolve_precision(precision: str, devices: Sequence[torch.device]) -> str:
    """Return "fp32" or "bf16". "auto" is bf16 if every device is a GPU that supports it without emulation."""
    if precision in DTYPES:
        return str(precision)
    if precision != Precision.auto:
        raise InputError(f"precision must be auto, fp32 or bf16, not {precision}")
    has_bf16 = all(device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) for device in devices)
    return "bf16" if has_bf16 else "fp32"


def _select_runner(model: OpenedModel, precision: str, is_local: bool) -> Callable[[torch.device], ModelRunner]:
    """Log which runner `model` needs, and return a function that loads it, which is picklable unless `is_local`."""
    prompt_format, dtype = model.prompt_format, DTYPES[precision]
    if not isinstance(prompt_format, StoredModel):
        log.info(f"Running {model.name} on transformers, because {model.unsupported_reason}")
        return partial(HuggingFaceRunner, model.directory, model.name, prompt_format.max_seq_len, dtype)
    log.info(f"Running {model.name} on Ledom's decoder in {precision}")
    if is_local:
        return partial(_load_native_runner, prompt_format, dtype)
    return partial(_reopen_native_runner, model.directory, prompt_format.direction, dtype)


def _load_native_runner(model: StoredModel, dtype: torch.dtype, device: torch.device) -> NativeRunner:
    weights = _allocate_tensors(get_weight_shapes(model.model_config), dtype, device)
    for name, weight in weights.items():
        weight.copy_(model.read_tensor(name))
    return NativeRunner(build_unsharded_model(model.model_config, model.max_seq_len, weights.__getitem__))


def _allocate_tensors(
    shapes: dict[str, tuple[int, ...]], dtype: torch.dtype, device: torch.device
) -> dict[str, torch.Tensor]:
    """On a CPU, they share one NumPy buffer, whose huge pages speed up the decode step's pass over the weights."""
    if device.type != "cpu":
        return {name: torch.empty(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    buffer, tensors = np.empty(sum(size + _ALIGNMENT_BYTES for size in sizes.values()), np.uint8), {}
    for name, size in sizes.items():
        array, buffer = np.split(buffer[-buffer.ctypes.data % _ALIGNMENT_BYTES :], [size])
        tensors[name] = torch.from_numpy(array).view(dtype).view(shapes[name])
    return tensors


def _reopen_native_runner(
    directory: Path, direction: Direction, dtype: torch.dtype, device: torch.device
) -> NativeRunner:
    return _load_native_runner(open_model(directory, direction), dtype, device)
