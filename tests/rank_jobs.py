"""Jobs that `helpers.run_rank_jobs` runs on every rank of one launch.

Each job takes a `ResolvedRun`, and rank 0's return value is its result. `dist_context` and `is_last_rank` are globals.
"""

import json
import os
import resource
import signal
import sys
import time
import warnings
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from helpers import copy_as_interrupted, count_logged_steps
from ledom.checkpoint import native
from ledom.data.loading.pretraining import PretrainingDataLoader
from ledom.direction import make_inputs_and_labels
from ledom.distributed.health_check import run_health_check
from ledom.distributed.shutdown import ShutdownHandler
from ledom.errors import InputError, LedomError
from ledom.model.init import make_weight_initializer
from ledom.model.parameters import count_block_parameters
from ledom.planning.memory import get_zero_bucket_size, resolve_auto_settings
from ledom.run.config import load_config
from ledom.run.resolve import resolve_run
from ledom.train import loop
from ledom.train.engine import TrainingEngine
from ledom.train.optim import muon
from ledom.train.zero import initialize
from ledom.train.zero.library import deepspeed
from ledom.train.zero.process_group import init_distributed


def train(run):
    loop.train(run, dist_context, ShutdownHandler())


def train_with_small_buckets(run):
    """Update the model as a large one is updated: in several flat partitions, each in several Muon buckets."""
    with patch.object(initialize, "ZERO_SUB_GROUP_SIZE", 5000), patch.object(muon, "MUON_BUCKET_SIZE", 2000):
        train(run)


def train_as_multi_node(run):
    loop.train(run, replace(dist_context, is_single_node=False), ShutdownHandler())


def capture_error(function, *arguments):
    """Return the type name and the message of the `LedomError` that `function` raises, or None."""
    try:
        function(*arguments)
    except LedomError as error:
        return {"type": type(error).__name__, "message": str(error)}


def train_and_capture_error(run):
    return capture_error(train, run)


def train_and_resume(run):
    """Train, then resume an interrupted copy of the run in `{run_dir}-resumed`."""
    train(run)
    resumed_directory = run.config.run_dir.with_name(f"{run.config.run_dir.name}-resumed")
    if dist_context.is_main_process:
        copy_as_interrupted(run.config.run_dir, resumed_directory)
    dist_context.barrier()
    train(resolve_run(run.config.model_copy(update={"run_dir": resumed_directory}), dist_context.world_size))


def train_in_regime(run, config_name, is_single_node):
    """Train and resume with ZeRO-3's thresholds scaled to span as many blocks as in the model of `config_name`.

    Returns the number of parameters with each ZeRO-3 status at the end of each validation.
    """
    full_size_config, model_config = load_config(config_name, needs_data=False).model, run.config.model
    scale = count_block_parameters(model_config) / count_block_parameters(full_size_config)
    make_deepspeed_config, compute_metrics = initialize._make_deepspeed_config, loop.compute_validation_metrics
    status_counts = []

    def make_scaled_config(*arguments):
        deepspeed_config = make_deepspeed_config(*arguments)
        zero_config = deepspeed_config["zero_optimization"]
        unscaled = deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**zero_config)
        zero_config["stage3_max_reuse_distance"] = round(scale * unscaled.max_reuse_distance)
        zero_config["stage3_max_live_parameters"] = round(scale * unscaled.max_live_parameters)
        zero_config["sub_group_size"] = round(scale * unscaled.sub_group_size)
        # Scaled by the size of a norm weight instead, so that norm weights stay persistent.
        zero_config["stage3_param_persistence_threshold"] = (
            unscaled.param_persistence_threshold * model_config.hidden // full_size_config.hidden
        )
        return deepspeed_config

    def validate_and_count_statuses(engine, *arguments):
        metrics = compute_metrics(engine, *arguments)
        parameters = engine.deepspeed_engine.module.parameters()
        status_counts.append(Counter(parameter.ds_status.name for parameter in parameters))
        return metrics

    bucket_size = round(scale * get_zero_bucket_size(full_size_config))
    with (
        patch.object(initialize, "_make_deepspeed_config", make_scaled_config),
        patch.object(initialize, "get_zero_bucket_size", return_value=bucket_size),
        patch.object(loop, "compute_validation_metrics", validate_and_count_statuses),
        patch.dict(globals(), dist_context=replace(dist_context, is_single_node=is_single_node)),
    ):
        train_and_resume(run)
    return status_counts


def disable_retention():
    """Return a context in which a new ZeRO-3 engine releases every weight after its use, even a norm weight."""
    make_deepspeed_config = initialize._make_deepspeed_config

    def make_config_without_retention(*arguments):
        config = make_deepspeed_config(*arguments)
        config["zero_optimization"] |= {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
        return config

    return patch.object(initialize, "_make_deepspeed_config", make_config_without_retention)


def train_without_retention(run):
    with disable_retention():
        train(run)


def build_engine_and_batch(run):
    """Return an engine with random weights, and this rank's input ids and labels for step 1."""
    engine = TrainingEngine(run.config, run.separator_token_ids, dist_context)
    engine.zero_optimizer.load_weights(make_weight_initializer(run.config.model, 0))
    sequences = PretrainingDataLoader(run.data, "", dist_context.rank, dist_context.world_size).read_sequences(1)
    return engine, make_inputs_and_labels(sequences, "reverse")


def get_decoder(engine):
    return engine.model.decoder if engine.config.train.reduce_once else engine.deepspeed_engine.module


def record_collectives(run):
    """Return a step's all-gathers, reduce-scatters and backward passes through block 0, in order."""
    engine, batch = build_engine_and_batch(run)
    engine.train_step(*batch, 1e-3)
    events = []

    def record_calls(name):
        collective = getattr(dist, name)
        return patch.object(dist, name, lambda *args, **kwargs: events.append(name) or collective(*args, **kwargs))

    get_decoder(engine).blocks[0].attention_norm.register_hook(lambda _: events.append("backward"))
    with record_calls("all_gather_into_tensor"), record_calls("reduce_scatter_tensor"):
        engine.train_step(*batch, 1e-3)
    return events


def count_host_reads(run):
    """Return the functions that read a tensor's values in a step, or whose output shape depends on them."""
    engine, batch = build_engine_and_batch(run)
    engine.train_step(*batch, 1e-3)
    callers = []

    class HostReadRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__"):
                callers.append(sys._getframe(1).f_code.co_name)
            return function(*args, **kwargs or {})

    with HostReadRecorder():
        engine.train_step(*batch, 1e-3)
    return callers


def get_first_step_flops(run):
    engine, batch = build_engine_and_batch(run)
    return engine.train_step(*batch, 0.0).flops


def capture_rope_table(run):
    """Return the RoPE cosines and sines that block 0 receives for positions 256, 257 and 8191."""
    engine, batch = build_engine_and_batch(run)
    tables = []

    def capture_and_abort(module, args, kwargs):
        tables.append(kwargs["rope"][:, [256, 257, 8191], 0].tolist())
        raise StopIteration  # attention over 8192 positions is slow, and not under test

    get_decoder(engine).blocks[0].register_forward_pre_hook(capture_and_abort, with_kwargs=True)
    try:
        engine.train_step(*batch, 0.0)
    except StopIteration:
        return tables[0]


def count_live_weights_after_forward(run):
    """Count block 0's gathered weights that outlive the forward pass, with ZeRO-3 configured to retain none."""
    with disable_retention():
        engine, batch = build_engine_and_batch(run)
    decoder, storages, live_counts = engine.deepspeed_engine.module, [], []
    initial_numel = sum(parameter.numel() for parameter in decoder.parameters())
    decoder.blocks[0].register_forward_pre_hook(
        lambda block, _: storages.extend(StorageWeakRef(weight.untyped_storage()) for weight in block.parameters())
    )
    decoder.register_forward_hook(lambda *_: live_counts.append(sum(not storage.expired() for storage in storages)))
    grad_norm = engine.train_step(*batch, 0.0).grad_norm
    return {
        "initial_numel": initial_numel,
        "tracked_count": len(storages),
        "live_counts": live_counts,
        "grad_norm": grad_norm,
    }


def accumulate_small_gradients(run):
    """Return the accumulated sum of one gradient of 1 and 255 of 1/512, which would be 1 in bf16."""

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(4, 4, bias=False)  # the optimizer needs one of the decoder's names

        def forward(self, gradient):
            return self.head(torch.eye(4, dtype=gradient.dtype) * gradient).sum()

    config = resolve_auto_settings(run.config.with_train(reduce_once=False), dist_context.get_topology(torch.bfloat16))
    deepspeed_engine = initialize.initialize_deepspeed_engine(Scale, config, dist_context)
    for gradient in [1.0] + [1 / 512] * 255:
        deepspeed_engine.backward(deepspeed_engine(torch.tensor(gradient, dtype=torch.bfloat16)))
        deepspeed_engine.step()
    return float(deepspeed_engine.get_global_grad_norm()) / 4 * 256  # the norm is that of 16 equal means


def build_engine_without_attribute(run, owner_name, attribute_name):
    """Delete an attribute as soon as DeepSpeed has initialized, and return the error from `TrainingEngine`."""
    initialize_deepspeed = deepspeed.initialize

    def initialize_and_delete(**arguments):
        deepspeed_engine, *_ = results = initialize_deepspeed(**arguments)
        parameter = deepspeed_engine.module.head.weight
        owner = {
            "torch": lambda: torch,
            "engine": lambda: deepspeed_engine,
            "optimizer": lambda: deepspeed_engine.optimizer,
            "optimizer_module": lambda: sys.modules[type(deepspeed_engine.optimizer).__module__],
            "parameter": lambda: parameter,
            "mapping": lambda: parameter._hp_mapping,
            "lp_address": lambda: parameter._hp_mapping.lp_fragment_address,
            "hp_address": lambda: parameter._hp_mapping.hp_fragment_address,
        }[owner_name]()
        for namespace in owner, *type(owner).__mro__:
            if attribute_name in vars(namespace):
                monkeypatch.delattr(namespace, attribute_name)
        return results

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(deepspeed, "initialize", initialize_and_delete)
        return capture_error(TrainingEngine, run.config, run.separator_token_ids, dist_context)


def train_with_bad_gradients(run, bad_steps=(2,), gradient_offset=torch.inf):
    """Add `gradient_offset` to one gradient on the last rank at `bad_steps`, without changing the loss."""

    class FaultyEngine(TrainingEngine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            get_decoder(self).head.norm.register_hook(self.corrupt_gradient)

        def corrupt_gradient(self, gradient):
            is_bad_step = self.deepspeed_engine.global_steps + 1 in bad_steps
            return gradient + gradient_offset if is_bad_step and is_last_rank else gradient

    with patch.object(loop, "TrainingEngine", FaultyEngine):
        return train_and_capture_error(run)


def train_with_divergence(run):
    return train_with_bad_gradients(run, range(3, 100))


def train_with_gradient_spike(run):
    train_with_bad_gradients(run, [18], 100.0)


def train_with_nan_loss(run):
    """Make the last rank's loss NaN at step 2, with finite gradients."""

    class FaultyEngine(TrainingEngine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            forward_backward = self.model.forward_backward
            self.model.forward_backward = lambda *args, **kwargs: self.corrupt_loss(forward_backward(*args, **kwargs))

        def corrupt_loss(self, loss):
            return loss + torch.nan if self.deepspeed_engine.global_steps == 1 and is_last_rank else loss

    with patch.object(loop, "TrainingEngine", FaultyEngine):
        train(run)


def train_with_slow_saves(run):
    """Return the number of steps that were logged while each checkpoint was being written."""
    write_rank_file, overlapping_step_counts = native.write_rank_file, []

    def write_after_delay(*arguments):
        initial_step_count = count_logged_steps(run.config.run_dir)
        time.sleep(0.5)
        overlapping_step_counts.append(count_logged_steps(run.config.run_dir) - initial_step_count)
        return write_rank_file(*arguments)

    with patch.object(native, "write_rank_file", write_after_delay):
        train(run)
    return overlapping_step_counts


def train_with_full_disk(run):
    """Limit the size of the last rank's files, and return the resulting error."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if is_last_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, original_limits[1]))
    error = train_and_capture_error(run)
    resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    return error


def train_with_signal_in_validation(run):
    """Send SIGTERM to the last rank during validation, and return whether the run finished."""
    compute_metrics = loop.compute_validation_metrics

    def signal_and_validate(*arguments):
        if is_last_rank:
            os.kill(os.getpid(), signal.SIGTERM)
        return compute_metrics(*arguments)

    with patch.object(loop, "compute_validation_metrics", signal_and_validate):
        return loop.train(run, dist_context, ShutdownHandler())


def train_with_validation_error(run):
    with patch.object(loop, "compute_validation_metrics", side_effect=InputError("a validation shard is corrupt")):
        return train_and_capture_error(run)


def train_with_data_loader_error(run):
    load_batch = PretrainingDataLoader.load_batch

    def load_or_raise(data_loader, step, direction):
        if step == 4:
            raise InputError("the bucket does not exist")
        return load_batch(data_loader, step, direction)

    with patch.object(PretrainingDataLoader, "load_batch", load_or_raise):
        return train_and_capture_error(run)


def train_with_blocked_last_rank(run):
    with patch.object(PretrainingDataLoader, "wait_for_batch", lambda *_, **__: not is_last_rank):
        train(run)


def list_gpu_synchronizations(run):
    """Return the source location of each synchronizing CUDA operation in a step."""
    engine, batch = build_engine_and_batch(run)
    engine.train_step(*batch, 1e-3)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        engine.train_step(*batch, 1e-3)
        torch.cuda.set_sync_debug_mode("default")
    return [
        f"{warning.filename}:{warning.lineno}"
        for warning in caught_warnings
        if "synchronizing CUDA operation" in str(warning.message)
    ]


@cache
def check_health_once(dtype):
    """Replace `run_health_check`, whose matmuls take longer than a job where bf16 is emulated."""
    return run_health_check(dist_context, dtype)


if __name__ == "__main__":
    loop.run_health_check = lambda _, dtype: check_health_once(dtype)
    if os.environ.get("TRITON_INTERPRET"):
        from triton_interpreter import patch_fp8_casts

        patch_fp8_casts()
    config_path, output_directory, jobs = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    dist_context, results = init_distributed(load_config(config_path, needs_data=False).faults), {}
    is_last_rank = dist_context.rank == dist_context.world_size - 1
    for job_name, (function_name, overrides, *job_arguments) in jobs.items():
        print(f"job {job_name}", file=sys.stderr)
        job_config = load_config(config_path, [f"run_dir={output_directory / job_name}", *overrides])
        resolved_run = resolve_run(job_config, dist_context.world_size)
        dist_context.barrier()
        results[job_name] = globals()[function_name](resolved_run, *job_arguments)
        dist_context.barrier()
    if dist_context.is_main_process:
        (output_directory / "results.json").write_text(json.dumps(results))
    dist_context.destroy_process_group()
