"""End-to-end tests of the commands, each in a subprocess."""

import json
import os
import shutil
import sys
import zipfile
from functools import partial

import pytest

from helpers import ROOT, read_metric, run_command, run_deepspeed, run_ledom, trace_imports


def test_help_imports_no_heavy_module():
    result, imported_modules = trace_imports("--help")
    assert "prepare" in result.stdout
    assert not imported_modules & {"torch", "numpy", "pydantic", "deepspeed"}


@pytest.mark.slow
def test_prepare_accepts_output_of_tokenizer_command(workspace, tmp_path):
    run_ledom("tokenizer", workspace / "a.jsonl", "--vocab-size", 320, "--out", tmp_path / "new/tok.model")
    arguments = workspace / "a.jsonl", "--tokenizer", tmp_path / "new/tok.model", "--out", tmp_path / "shards"
    assert json.loads(run_ledom("prepare", *arguments, "--json").stdout)["documents"] == 300


@pytest.mark.slow
def test_train_writes_documented_metrics(trained):
    row = json.loads((trained["reverse"] / "metrics.jsonl").read_text().splitlines()[0])
    keys = ["step", "tokens", "loss", "grad_norm", "lr", "tokens_per_s", "mfu", "memory_gb", "data_wait_s", "sources"]
    assert list(row) == keys
    assert 0 < row["mfu"] < 1
    assert 0.2 < row["memory_gb"] < 2
    assert [source["tokens"] for source in row["sources"].values()] == [9 * 32, 3 * 32]
    assert (row["step"], row["tokens"]) == (1, 12 * 32)


@pytest.mark.slow
def test_generate_runs_without_importing_deepspeed_or_transformers(trained):
    result, imported_modules = trace_imports("generate", trained["reverse"], " never barks.")
    assert result.stdout.endswith("The dog\n")
    assert not imported_modules & {"deepspeed", "transformers", "sympy"}


@pytest.mark.slow
@pytest.mark.parametrize("run_training", [run_deepspeed, partial(run_ledom, "train")], ids=["deepspeed", "ledom"])
def test_train_reports_unknown_setting_once_without_traceback(run_training, config_file):
    result = run_training(config_file, "train.setps=3", check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("did you mean train.steps?") == 1


@pytest.mark.slow
def test_train_suggests_disabling_compile_when_compiler_is_missing(config_file, tmp_path):
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = run_ledom("train", config_file, f"run_dir={tmp_path}", "train.compile=true", env=environment, check=False)
    assert result.returncode == 1
    assert "train.compile=false" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_demo_runs_from_wheel(tmp_path):
    def ignore_outputs(directory, names):
        # Only at the top level, because ledom/data/shards is a package.
        output_names = ("runs", "shards", "exports") if directory == str(ROOT) else ()
        return [name for name in names if name.startswith(".") or name in output_names]

    source_directory = shutil.copytree(str(ROOT), tmp_path / "source", ignore=ignore_outputs)
    build_script = "from setuptools import build_meta; build_meta.build_wheel('..')"
    run_command(sys.executable, "-c", build_script, cwd=source_directory)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    script = "import ledom.config.loader; print(ledom.config.loader.SHIPPED_CONFIG_DIRECTORY)"
    assert run_command(sys.executable, "-c", script, **options).stdout.strip() == str(tmp_path / "site/ledom/configs")
    assert (tmp_path / "site/ledom/evaluate/benchmarks.yaml").exists()
    assert (tmp_path / "site/ledom_lm_eval.pth").exists()
    assert (tmp_path / "site/ledom/lab/reversal/sweep.yaml").exists()
    assert "#SBATCH --nodes=8" in run_ledom("submit", "ledom-2b", "--nodes=8", "--dry-run", **options).stdout
    assert (tmp_path / "site/ledom/doctor/worker.py").exists()
    result = run_ledom("demo", "train.steps=5", "train.compile=false", **options)
    assert "[is raised.]" in result.stdout
    assert "leaked" not in result.stderr
    assert len(read_metric(tmp_path / "runs/demo/run")) == 5
