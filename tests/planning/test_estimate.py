"""`ledom plan`, checked against hand calculations and against steps on fake tensors."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from helpers import run_in_process, run_ledom, run_tool, trace_imports
from ledom.planning.memory import DeviceTopology, estimate_communication_bytes, fits_in_memory, resolve_auto_settings
from ledom.run.config import load_config
from open_models import OPEN_MODELS, write_model_config


def run_plan_command(*arguments):
    return json.loads(run_ledom("plan", *arguments, "--json").stdout)


def test_estimate_for_ledom_2b_matches_hand_calculation():
    estimate = run_plan_command("ledom-2b", "--gpus=64", "--gpu=H100", "--mfu=0.5")
    assert (estimate["parameters"], estimate["steps"], estimate["micro_batch_size"]) == (2_244_552_704, 51_856, 2)
    assert estimate["compute_s"] == pytest.approx(1024 * 8192 * 14.5e9 / (64 * 989e12 * 0.5), rel=0.002)
    assert estimate["hours"] == pytest.approx(51_856 * (estimate["compute_s"] + estimate["communication_s"]) / 3600)
    assert estimate["memory_gb"] == pytest.approx(sum(estimate["memory_parts_gb"].values()))
    assert estimate["reduce_once"]
    assert estimate["traffic_gb"] == pytest.approx((2 + 4) * 2.244552704 * 63 / 64)
    assert estimate["memory_parts_gb"]["optimizer"] == pytest.approx(12 * 2.244552704 / 64)


def test_plan_command_warns_about_memory_without_importing_torch():
    result, imported_modules = trace_imports("plan", "ledom-7b", "--gpus=1")
    assert "may not fit" in result.stdout
    assert "pydantic" in imported_modules
    assert imported_modules.isdisjoint({"torch", "deepspeed"})


def test_plan_command_needs_no_data():
    assert run_plan_command("tiny", "model.vocab_size=4096")["parameters"] == 1_614_720


@pytest.mark.parametrize("name", OPEN_MODELS)
def test_flip_plan_counts_the_parameters_of_transformers(name, tmp_path):
    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(write_model_config(name, tmp_path))
    for arguments in ["flip"], ["flip-gpu", "--gpus=8"], ["flip-gpu", "--gpus=64"]:
        estimate = json.loads(run_in_process("plan", *arguments, f"init_from={tmp_path}", "--json"))
        assert estimate["parameters"] == hf_model.num_parameters()
        assert estimate["fits"] or arguments[0] == "flip"


def test_plan_command_rejects_unknown_gpu():
    assert "not one of" in run_ledom("plan", "tiny", "--gpu=tpu", check=False).stderr


@given(st.sampled_from([1, 8, 64, 256]), st.integers(10, 200), st.sampled_from([512, 8192]))
def test_auto_settings_minimize_recomputation_then_communication(world_size, memory_gb, seq_len):
    config = load_config("ledom-2b", [f"data.seq_len={seq_len}"])
    topology = DeviceTopology(world_size, memory_gb * 1e9, on_gpu=True, dtype_bytes=2, is_single_node=world_size <= 8)
    resolved, modes = resolve_auto_settings(config, topology), [False, "selective", True]
    micro_batch_size, mode = resolved.train.micro_batch_size, resolved.train.activation_checkpointing
    assert 1024 % (micro_batch_size * world_size) == 0
    if not fits_in_memory(resolved, topology):
        assert (micro_batch_size, mode) == (1, True)
    if micro_batch_size * world_size != 1024:
        assert not fits_in_memory(resolved.with_train(micro_batch_size=2 * micro_batch_size), topology)

    min_memory_config = resolved.with_train(micro_batch_size=1, keep_gathered=False, reduce_once=False)
    reduce_once_config = min_memory_config.with_train(keep_gathered=True, reduce_once=True)
    assert resolved.train.reduce_once == fits_in_memory(reduce_once_config, topology)
    for faster_mode in modes[: modes.index(mode)]:
        assert not fits_in_memory(min_memory_config.with_train(activation_checkpointing=faster_mode), topology)
    assert estimate_communication_bytes(resolved, topology) <= estimate_communication_bytes(min_memory_config, topology)


def test_auto_micro_batch_on_cpu_is_limited_to_8192_tokens(config_file):
    configs = [
        load_config(config_file, ["train.batch_size=24", f"data.seq_len={seq_len}"])
        for seq_len in (32, 1024, 8192, 32768)
    ]
    topology = DeviceTopology(2, 1e10, on_gpu=False, dtype_bytes=4, is_single_node=True)
    assert [resolve_auto_settings(config, topology).train.micro_batch_size for config in configs] == [12, 6, 1, 1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["ledom-7b", "--passes=1", "train.precision=fp8", "train.reduce_once=true"],
        ["ledom-2b-fast", "--ranks=8", "train.reduce_once=false", "train.activation_checkpointing=selective"],
        ["ledom-2b", "train.precision=fp8"],
        [
            "ledom-2b",
            "--ranks=8",
            "--passes=1",
            "train={precision: fp8, kernels: reference, activation_checkpointing: true}",
        ],
    ],
)
@pytest.mark.slow
def test_estimates_match_dry_run_of_full_size_model(arguments):
    check_dry_run(arguments)


@pytest.mark.parametrize(
    ("name", "override"),
    [("qwen3-4b", "train={reduce_once: false, keep_gathered: false}"), ("olmo2-1b", "train.precision=fp8")],
)
@pytest.mark.slow
def test_estimates_match_dry_run_of_open_model(name, override, tmp_path):
    write_model_config(name, tmp_path, num_hidden_layers=6)  # the simulation takes time for each block
    check_dry_run(["flip-gpu", f"init_from={tmp_path}", "--ranks=8", "--passes=1", "train.batch_size=32", override])


def check_dry_run(arguments):
    counts = run_tool("dry_run", *arguments)
    assert counts["tensors_gb"]["planned"] == pytest.approx(counts["tensors_gb"]["counted"], rel=0.1)
    assert counts["traffic_gb"]["planned"] == pytest.approx(counts["traffic_gb"]["counted"], rel=0.05)


@pytest.mark.parametrize("name", ["ledom-2b", "ledom-7b"])
@pytest.mark.slow
def test_fp8_block_moves_at_most_15_percent_more_bytes_than_bf16(name):
    """The tool uses meta tensors, which dispatch to CUDA's operators and check their dtypes and layouts."""
    counts = run_tool("count_block", name)
    assert 1 < counts["fp8_byte_ratio"] <= 1.15
    assert counts["fp8"]["launches"] < 50
