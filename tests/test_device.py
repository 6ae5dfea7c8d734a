"""Training and inference with the default settings on the available devices: GPUs if there are any, else the CPU.

It runs with `pytest --noconftest`, so that a GPU node needs neither streaming nor hypothesis.
"""

import pytest
import torch

import ledom
from helpers import FORMAT_1, ROOT, read_metric, run_rank_jobs
from ledom.run.config import load_config
from reference import train_reference_model

GPU_COUNT = torch.cuda.device_count()
pytestmark = pytest.mark.slow
requires_gpu = pytest.mark.skipif(not GPU_COUNT, reason="no CUDA device is available")

# The 2B's and 7B's head dimensions. On a CPU these run in fp32, uncompiled; test_engine.py covers bf16 and compiling.
COMMON_OVERRIDES = [
    "model={layers: 1, hidden: 512, heads: 2, ffn: 64, init_std: 0.02}",
    f"data.sources.text.path={FORMAT_1 / 'shards'}",
    "data.seq_len=256",
    "train={steps: 4, batch_size: 4, micro_batch_size: 1}",
    "optimizer.lr=1e-3",  # the other optimizer settings are those of `tiny`, which uses Muon
    "checkpoint.every=2",
]
DEVICE_OVERRIDES = ["train.precision=bf16"] if GPU_COUNT else ["train.precision=fp32", "train.compile=false"]
CASES = {
    "head-256": [],
    "head-192-unmasked": ["model.hidden=384", "data.mask_documents=false"],
    "sharded": ["train.keep_gathered=false"],
    "offload": ["train.offload=all"],
    "recompute": ["train.activation_checkpointing=true"],
    "selective": ["train.activation_checkpointing=selective"],
    "stage-1": ["train.zero_stage=1"],
    "stage-2": ["train.zero_stage=2"],
    "adamw": ["optimizer.name=adamw"],
}
if GPU_COUNT and torch.cuda.get_device_capability() >= (8, 9):
    CASES["fp8"] = ["train={precision: fp8, first_last_blocks_bf16: false}"]
    CASES["fp8-sharded"] = [*CASES["fp8"], *CASES["sharded"]]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("device")


@pytest.fixture(scope="module")
def results(output_directory):
    jobs = {
        name: ("train_and_resume", COMMON_OVERRIDES + DEVICE_OVERRIDES + overrides) for name, overrides in CASES.items()
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        if GPU_COUNT:
            monkeypatch.delenv("DS_ACCELERATOR", raising=False)
            jobs["syncs"] = "list_gpu_synchronizations", COMMON_OVERRIDES + DEVICE_OVERRIDES
        return run_rank_jobs(2 if GPU_COUNT > 1 else 1, "tiny", output_directory, jobs)


@pytest.mark.parametrize("case", CASES)
def test_training_and_resume_match_reference(case, output_directory, results, tmp_path):
    expected_history, _ = train_reference_model(
        load_config("tiny", [f"run_dir={tmp_path}", *COMMON_OVERRIDES, *CASES[case]])
    )
    for run_directory in output_directory / case, output_directory / f"{case}-resumed":
        for key in "loss", "grad_norm":
            assert read_metric(run_directory, key) == pytest.approx(
                expected_history[key], rel=0.03 if GPU_COUNT else 1e-4
            )


@pytest.mark.gpu
@requires_gpu
def test_train_step_synchronizes_with_gpu_once(results):
    assert len([location for location in results["syncs"] if location.startswith(str(ROOT / "ledom"))]) == 1


@pytest.mark.gpu
@requires_gpu
def test_gpu_inference_matches_cpu(output_directory, results, caplog):
    gpu_lm, cpu_lm = (ledom.load(output_directory / "head-256", device, precision="fp32") for device in ("cuda", "cpu"))
    assert gpu_lm.logprob("The cat", " purrs.") == pytest.approx(cpu_lm.logprob("The cat", " purrs."), rel=1e-3)
    texts = [
        f"{index}: The cat often" * (1 + index % 5) for index in range(200)
    ]  # several query chunks of a prefix tree
    assert gpu_lm.logprob(texts, " purrs.") == pytest.approx(cpu_lm.logprob(texts, " purrs."), rel=1e-3)
    bf16_lm = ledom.load(output_directory / "head-256", "cuda", precision="bf16")
    assert bf16_lm.logprob(texts, " purrs.") == pytest.approx(cpu_lm.logprob(texts, " purrs."), rel=0.02)
    for options in {}, {"temperature": 0.1, "top_p": 0.9, "seed": 0}:
        actual, expected = (lm.generate(texts[:3], max_new_tokens=4, **options) for lm in (gpu_lm, cpu_lm))
        assert actual == expected
    assert len(bf16_lm.generate(texts * 2, max_new_tokens=20)) == 400  # more than one batch
    assert "self-check of generation failed" not in caplog.text
