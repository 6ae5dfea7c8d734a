"""A missing private or patched attribute of DeepSpeed or PyTorch raises `DependencyError` before the first step."""

import importlib
import re
from datetime import timedelta
from importlib.metadata import version

import pytest
import torch

from helpers import run_rank_jobs
from ledom.config.schema import TrainConfig
from ledom.errors import DependencyError

pytestmark = pytest.mark.slow

STAGE_1_AND_2_TARGETS = {
    "optimizer": ["optimizer", "update_lp_params"],
    "optimizer_module": ["is_invalid_grad_norm"],
    "parameter": ["_hp_mapping"],
    "mapping": ["lp_fragment_address", "hp_fragment_address", "param_group_index"],
    "lp_address": ["start", "numel"],
    "hp_address": ["start"],
}
STAGE_3_TARGETS = {
    "engine": ["was_step_applied"],
    "optimizer": [
        "optimizer",
        "param_groups",
        "persistent_parameters",
        "fp32_partitioned_groups_flat",
        "fp16_groups",
        "sub_group_to_group_id",
        "grad_position",
        "get_param_id",
        "empty_partition_cache",
        "partition_grads",
        "independent_gradient_partition_epilogue",
        "_partition_all_parameters",
        "_reassign_or_swap_out_partitioned_parameters",
        "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition",
        "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads",
    ],
    "optimizer_module": ["is_invalid_grad_norm"],
    "parameter": ["ds_id", "ds_numel", "ds_tensor"],
}
# Each selects a different optimizer class of DeepSpeed.
OPTIMIZERS = {
    "stage-1-bf16": (["train={zero_stage: 1, precision: bf16}"], STAGE_1_AND_2_TARGETS),
    "stage-2": (["train.zero_stage=2"], STAGE_1_AND_2_TARGETS),
    "stage-3": (["train.reduce_once=false"], STAGE_3_TARGETS),
}
JOBS = {
    f"{optimizer_name}-{owner_name}-{attribute}": ("build_engine_without_attribute", overrides, owner_name, attribute)
    for optimizer_name, (overrides, targets) in OPTIMIZERS.items()
    for owner_name, attributes in targets.items()
    for attribute in attributes
}


def make_message_pattern(library, attribute):
    return rf"{library} {re.escape(version(library))}\S* has no attribute \S+\.{attribute},"


@pytest.fixture(scope="module")
def errors(config_file, tmp_path_factory):
    jobs = JOBS | {"foreach_zero": ("build_engine_without_attribute", [], "torch", "_foreach_zero_")}
    return run_rank_jobs(1, config_file, tmp_path_factory.mktemp("zero-attributes"), jobs)


@pytest.mark.parametrize("job_name", JOBS)
def test_engine_rejects_missing_deepspeed_attribute(job_name, errors):
    assert errors[job_name]["type"] == "DependencyError"
    assert re.match(make_message_pattern("deepspeed", JOBS[job_name][-1]), errors[job_name]["message"])


def test_engine_rejects_missing_torch_attribute(errors):
    assert errors["foreach_zero"]["type"] == "DependencyError"
    assert re.match(make_message_pattern("torch", "_foreach_zero_"), errors["foreach_zero"]["message"])


@pytest.mark.parametrize(
    ("module_name", "attribute"),
    [
        ("deepspeed.ops", "_probe_compatible_ops"),
        ("deepspeed.ops", "__compatible_ops__"),
        ("deepspeed.runtime.compiler", "compile"),
        ("torch.distributed.distributed_c10d", "default_pg_timeout"),
        ("torch.distributed.distributed_c10d", "default_pg_nccl_timeout"),
    ],
)
def test_process_group_rejects_missing_attribute(module_name, attribute, monkeypatch):
    from ledom.train.zero.process_group import init_deepspeed_process_group  # slow to import

    namespace = vars(importlib.import_module(module_name))
    monkeypatch.delitem(namespace, attribute, raising=False)
    monkeypatch.delitem(namespace, "__getattr__", raising=False)  # deepspeed.ops creates __compatible_ops__ lazily
    with pytest.raises(DependencyError, match=make_message_pattern(module_name.partition(".")[0], attribute)):
        init_deepspeed_process_group(timedelta(seconds=1))


def test_auto_precision_rejects_missing_cpu_feature_check(monkeypatch):
    from ledom.train.zero.initialize import resolve_training_dtype  # slow to import

    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    with pytest.raises(DependencyError, match=make_message_pattern("torch", "_is_avx512_bf16_supported")):
        resolve_training_dtype(TrainConfig.model_construct(precision="auto"), torch.device("cpu"))
