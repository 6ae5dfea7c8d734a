"""Simulate training a full-size model as rank 0 of many, with fake tensors and a fake process group.

The real engine and DeepSpeed run, uncompiled, but nothing is computed. The tool resumes, runs two steps, counts the
bytes of live tensors, of collectives and of a checkpoint, and prints them with the estimates of `ledom plan`.

    python tools/dry_run.py ledom-7b --ranks 64 [--evaluate] [key=value ...]
"""

import argparse
import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import Mock, patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ledom.config.schema import Config
from ledom.model.decoder import build_unsharded_model
from ledom.planning.hardware import GPU_SPECS
from ledom.planning.memory import (
    DeviceTopology,
    count_state_bytes,
    estimate_communication_bytes,
    estimate_memory_breakdown,
    resolve_auto_settings,
)
from ledom.run.config import load_config

if TYPE_CHECKING:  # DeepSpeed reads DS_ACCELERATOR at import
    from ledom.train.engine import TrainingEngine


class ByteCounter(TorchDispatchMode):
    """Tracks the current and peak bytes of live tensors, and the bytes that collectives communicate."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = self.collective_bytes = 0
        self._tracked_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else False  # DeepSpeed checks whether the norm is invalid
        if op.namespace == "c10d":
            max_bytes = max((leaf.nbytes for leaf in tree_leaves(args) if torch.is_tensor(leaf)), default=0)
            self.collective_bytes += max_bytes * (2 if "allreduce" in op.name() else 1)
        result = op(*args, **kwargs or {})
        for leaf in filter(torch.is_tensor, tree_leaves(result)):
            if leaf.device.type != "meta" and (storage := leaf.untyped_storage()) not in self._tracked_storages:
                self._tracked_storages.add(storage)
                self._add_live_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_live_bytes, -storage.nbytes())
        return result

    def _add_live_bytes(self, byte_count: int) -> None:
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class FusedRMSNorm(torch.autograd.Function):
    """Saves only its input, like the compiled RMSNorm and CUDA's kernel. The CPU's eager one saves two fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.weight_shape = weight.shape
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        return grad_output.new_empty(ctx.saved_tensors[0].shape), grad_output.new_empty(ctx.weight_shape), None


@contextmanager
def simulate_cluster(topology: DeviceTopology) -> Iterator[tuple[Any, ByteCounter]]:
    """Yield a mock `DistributedContext` for rank 0 of a fake process group, and a counter of the fake tensors."""
    world_size = topology.world_size
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    from ledom.distributed.context import DistributedContext
    from ledom.train.zero.process_group import init_deepspeed_process_group

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    init_deepspeed_process_group(dist.default_pg_timeout)
    dist_context = Mock(rank=0, world_size=world_size, device=torch.device("cpu"), get_topology=lambda _: topology)
    dist_context.all_reduce_sum = dist_context.all_reduce_max = lambda values: values
    dist_context.all_gather_object = lambda value: [value] * world_size
    dist_context.all_to_all = partial(DistributedContext.all_to_all, dist_context)
    with (
        # These read tensor values, which fake tensors lack.
        patch("ledom.train.self_check._find_error", return_value=""),
        patch.object(FakeTensor, "tolist", lambda tensor: [1.0] * len(tensor)),
        patch("ledom.train.engine.select_attention_backend", return_value="sdpa"),
        patch("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"),
        patch("ledom.model.operators.rms_norm", FusedRMSNorm.apply),
        patch.object(torch.nn.Module, "_apply", lambda module, *_: module),  # no device transfer is needed
        patch("torch.cuda.is_available", lambda: False),  # each new fake tensor would query the driver
        FakeTensorMode(allow_non_fake_inputs=True),
        ByteCounter() as counter,
    ):
        yield dist_context, counter


def run_step(engine: "TrainingEngine") -> None:
    """Run one optimizer step on a batch of zeros."""
    config = engine.config
    token_ids = np.zeros((config.train.batch_size // engine.dist_context.world_size, config.data.seq_len), np.int64)
    assert engine.train_step(token_ids, token_ids, config.optimizer.lr).is_applied


def run_evaluations(engine: "TrainingEngine") -> None:
    """Validate on one micro-batch, then score one sequence with an unsharded copy of the model, as benchmarks do."""
    from ledom.train.validation import compute_validation_metrics

    config, token_ids = engine.config, np.zeros(engine.config.data.seq_len, np.int64)
    validation_set = engine.micro_batch_size * engine.dist_context.world_size, lambda _: (token_ids, token_ids)
    compute_validation_metrics(engine, validation_set, Mock(token_bytes=[b"a"]), config)
    decoder = build_unsharded_model(config.model, len(token_ids), engine.zero_optimizer.gather_weight)
    assert decoder(*torch.from_numpy(token_ids).expand(2, 1, -1)).shape == token_ids.shape


def load_checkpoint(engine: "TrainingEngine") -> None:
    """Load weights and optimizer state from a checkpoint of fake tensors."""

    def read_slice(state_key: str, name: str, start: int, stop: int) -> torch.Tensor:
        return torch.empty(stop - start, dtype=torch.float32)

    engine.zero_optimizer.load_weights(partial(read_slice, "weight"))
    engine.zero_optimizer.load_optimizer_state(read_slice, update_count=1)


def simulate_training(config: Config, topology: DeviceTopology, evaluate: bool) -> tuple[int, int, int]:
    """Return rank 0's peak tensor bytes after step 1, its collectives' bytes in step 2, and its checkpoint bytes."""
    with simulate_cluster(topology) as (dist_context, counter):
        from ledom.train.engine import TrainingEngine

        engine = TrainingEngine(config, separator_token_ids=0, dist_context=dist_context)
        load_checkpoint(engine)
        run_step(engine)  # ZeRO-3 traces this step to decide which parameters to keep and to prefetch
        checkpoint_bytes = sum(state_slice.values.nbytes for state_slice in engine.zero_optimizer.iter_state_slices())
        counter.peak_bytes = 0
        if evaluate:
            run_evaluations(engine)
        counter.collective_bytes = 0
        run_step(engine)
        return counter.peak_bytes, counter.collective_bytes, checkpoint_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--ranks", type=int, default=64, help="the world size")
    parser.add_argument("--passes", type=int, default=2, help="micro-batches per step")
    parser.add_argument("--evaluate", action="store_true", help="validate and benchmark between the two steps")
    options = parser.parse_intermixed_args()
    # Without a document mask, the CPU's attention kernel saves the same tensors as FlashAttention.
    overrides = ["train.precision=bf16", *options.overrides, "train.compile=false", "data.mask_documents=false"]
    world_size = options.ranks
    topology = DeviceTopology(
        world_size, GPU_SPECS["h100"].memory_bytes, on_gpu=True, dtype_bytes=2, is_single_node=world_size <= 8
    )
    config = resolve_auto_settings(load_config(options.config, overrides, needs_data=False), topology)
    micro_batch_size = int(config.train.micro_batch_size)
    config = config.with_train(batch_size=micro_batch_size * options.passes * world_size)

    peak_bytes, collective_bytes, checkpoint_bytes = simulate_training(config, topology, options.evaluate)
    memory_breakdown = estimate_memory_breakdown(config, topology)
    byte_counts = {
        "tensors_gb": (peak_bytes, sum(memory_breakdown.values()) - memory_breakdown["runtime"]),
        "traffic_gb": (
            collective_bytes * (world_size - 1) / world_size,
            estimate_communication_bytes(config, topology),
        ),
        "checkpoint_gb": (checkpoint_bytes, count_state_bytes(config) / world_size),
    }
    metrics = {
        name: {"counted": round(counted_bytes / 1e9, 2), "planned": round(planned_bytes / 1e9, 2)}
        for name, (counted_bytes, planned_bytes) in byte_counts.items()
    }
    print(json.dumps({"micro_batch_size": micro_batch_size, **metrics}))


if __name__ == "__main__":
    main()
