"""The full loop (step, validate, benchmark, save, resume) with the settings of the 2B and 7B on 1, 8 and 64 GPUs.

ZeRO-3 never releases or prefetches the weights of a model below its thresholds, which would hide errors in both.
"""

import json
from typing import NamedTuple

import pytest
import torch

from benchmark_rows import write_benchmarks
from helpers import read_checkpoint_state, read_metric, run_rank_jobs, run_tool
from ledom.checkpoint.loader import open_model
from ledom.checkpoint.paths import list_checkpoints
from ledom.planning.estimate import estimate_run
from ledom.planning.hardware import GPU_SPECS
from ledom.run.config import load_config
from reference import load_hf_llama, train_reference_model

pytestmark = pytest.mark.slow

DEPLOYMENTS = [(config_name, gpu_count) for config_name in ("ledom-2b", "ledom-7b") for gpu_count in (1, 8, 64)]
# Deeper than the 7B's reuse distance, with every matrix above the scaled persistence threshold.
MODEL_OVERRIDES = ["model={layers: 6, hidden: 40, heads: 4, kv_heads: 1, ffn: 107}", "train.batch_size=8"]


class Regime(NamedTuple):
    """A topology, and the `train` settings that the memory planner selects for it."""

    config_name: str
    world_size: int  # 2 represents every world size above 1
    is_single_node: bool
    activation_checkpointing: bool | str
    keep_gathered: bool
    reduce_once: bool

    def __str__(self):
        return "-".join(map(str, self))


SETTING_NAMES = Regime._fields[3:]


def resolve_regime(config_name, gpu_count, gpu_name):
    estimate = estimate_run(load_config(config_name), gpu_name, gpu_count, gpus_per_node=8, mfu=0.5, network_gbps=None)
    return Regime(config_name, min(gpu_count, 2), gpu_count <= 8, *(estimate[name] for name in SETTING_NAMES))


REGIMES = list(dict.fromkeys(resolve_regime(*deployment, name) for deployment in DEPLOYMENTS for name in GPU_SPECS))


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("regimes")


@pytest.fixture(scope="module")
def status_counts(output_directory, config_file):
    """Train in each regime, and once under ZeRO-1, which neither releases nor prefetches weights."""
    benchmarks = {"tasks": ["hellaswag"], "every": 2, "shots": 0, "protocols": ["posterior"]}
    benchmarks["data_dir"] = str(write_benchmarks(output_directory / "benchmarks"))
    overrides = [*MODEL_OVERRIDES, "train.micro_batch_size=2", "checkpoint.every=2"]
    overrides.append(f"benchmarks={json.dumps(benchmarks)}")
    jobs_by_world_size = {1: {"stage-1": ("train", [*overrides, "train.zero_stage=1"])}, 2: {}}
    for regime in REGIMES:
        regime_overrides = [f"train.{name}={getattr(regime, name)}" for name in SETTING_NAMES]
        job = "train_in_regime", [*overrides, *regime_overrides], regime.config_name, regime.is_single_node
        jobs_by_world_size[regime.world_size][str(regime)] = job
    results = {}
    for world_size, jobs in jobs_by_world_size.items():
        results |= run_rank_jobs(world_size, config_file, output_directory, jobs)
    return results


@pytest.fixture(scope="module")
def reference_run(config_file):
    return train_reference_model(load_config(config_file, MODEL_OVERRIDES))


def read_validation_losses(run_directory):
    return [metrics["loss"] for record in read_metric(run_directory, "validation") for metrics in record.values()]


@pytest.mark.parametrize("regime", REGIMES, ids=str)
def test_regime_matches_reference(regime, status_counts, output_directory, reference_run):
    run_directory, (expected_history, expected_model) = output_directory / str(regime), reference_run
    for key, expected in expected_history.items():
        assert read_metric(run_directory, key) == pytest.approx(expected, rel=2e-5), key
    actual_model = load_hf_llama(open_model(run_directory))
    torch.testing.assert_close(actual_model.state_dict(), expected_model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("regime", REGIMES, ids=str)
def test_regime_evaluations_match_zero_1(regime, status_counts, output_directory):
    run_directory, zero_1_directory = output_directory / str(regime), output_directory / "stage-1"
    losses = read_validation_losses(run_directory)
    assert len(losses) == 4
    assert losses == pytest.approx(read_validation_losses(zero_1_directory), rel=2e-5)
    scores = read_metric(run_directory, "benchmarks")
    assert len(scores) == 2
    assert all(scores)
    assert scores == read_metric(zero_1_directory, "benchmarks")


@pytest.mark.parametrize("regime", REGIMES, ids=str)
def test_regime_resume_is_bitwise_exact(regime, status_counts, output_directory):
    run_directory, resumed_directory = output_directory / str(regime), output_directory / f"{regime}-resumed"
    for key in "loss", "grad_norm", "validation", "benchmarks":
        assert read_metric(resumed_directory, key) == read_metric(run_directory, key), key
    expected = read_checkpoint_state(list_checkpoints(run_directory)[-1])
    assert torch.equal(read_checkpoint_state(list_checkpoints(resumed_directory)[-1]), expected)


def test_scaled_thresholds_make_zero_3_release_and_prefetch(status_counts):
    counts_by_validation = status_counts[str(resolve_regime("ledom-7b", 8, "h100"))]
    assert counts_by_validation
    for counts in counts_by_validation:
        assert counts.keys() >= {"NOT_AVAILABLE", "INFLIGHT"}


@pytest.mark.parametrize(("config_name", "gpu_count"), DEPLOYMENTS)
def test_full_size_dry_run_matches_memory_estimate(config_name, gpu_count):
    arguments = config_name, f"--ranks={gpu_count}", "--passes=1", "--evaluate"
    results = run_tool("dry_run", *arguments)
    tolerances = {"tensors_gb": 0.1, "checkpoint_gb": 0.01}
    # With reduce_once, the step reuses the all-gather of validation, so it communicates less than estimated.
    if not resolve_regime(config_name, gpu_count, "h100").reduce_once:
        tolerances["traffic_gb"] = 0.05
    for key, tolerance in tolerances.items():
        assert results[key]["counted"] == pytest.approx(results[key]["planned"], rel=tolerance), key
