import os

import pytest
import torch
import yaml
from filelock import FileLock
from hypothesis import settings

from helpers import encode_jsonl, generate_stories, make_shards, run_deepspeed
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.loader import open_model
from ledom.data.corpus.discovery import find_input_files
from ledom.data.prepare.tokenizer_corpus import train_tokenizer
from ledom.tokenizer.loader import open_tokenizer
from reference import create_hf_model
from servers import Bucket

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
os.environ["DS_ACCELERATOR"] = "cpu"  # only test_device.py trains on a GPU
# Two workers share the cores, and OpenMP threads spin while they wait.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if "trained" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def build_once(path, build):
    """Call `build` in the first xdist worker that needs `path`, while the others wait. Tests must not modify `path`."""
    done_path = path.with_name(f".{path.name}.done")
    with FileLock(done_path.with_suffix(".lock")):
        if not done_path.exists():
            build(path)
            done_path.touch()
    return path


@pytest.fixture(scope="session")
def bucket():
    with pytest.MonkeyPatch.context() as patch:
        server = Bucket(patch)
        yield server
        server.stop()


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """A tokenizer and two shard sets, `a` and `b`, which all workers share."""

    def write_workspace(directory):
        directory.mkdir()
        for seed, name in enumerate("ab"):
            (directory / f"{name}.jsonl").write_bytes(encode_jsonl(generate_stories(300, seed)))
        train_tokenizer(find_input_files([directory]), tokenizer_path := directory / "tok.model", vocab_size=333)
        for name in "ab":
            make_shards([directory / f"{name}.jsonl"], tokenizer_path, directory / name, holdout=0.05, shard_bytes=4096)

    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    return build_once(session_directory / "workspace", write_workspace)


@pytest.fixture(scope="session")
def tokenizer(workspace):
    return open_tokenizer(workspace / "tok.model")


@pytest.fixture(scope="session")
def config_file(workspace):
    """Odd sizes, which world sizes 2 and 3 do not divide, and unusual constants, which a default would not match."""
    sources = {"a": {"path": str(workspace / "a"), "weight": 3}, "b": {"path": str(workspace / "b")}}
    config = {
        "run_dir": str(workspace / "unused"),
        "model": {"layers": 2, "hidden": 40, "heads": 4, "ffn": 53, "rope_theta": 5e5, "norm_eps": 1e-3},
        "data": {"seq_len": 32, "sources": sources},
        "train": {"steps": 4, "batch_size": 12, "precision": "fp32", "compile": False},
        "optimizer": {"lr": 1e-2, "warmup_fraction": 0.5},
        "validation": {"every": 2},  # checks that validation does not affect training
    }
    config["model"] |= {"init_std": 0.1, "vocab_size": 335}
    return build_once(workspace / "config.yaml", lambda path: path.write_text(yaml.safe_dump(config)))


@pytest.fixture(scope="session")
def trained(workspace, config_file):
    """Each direction's run directory, trained as a user would."""

    def train_model(directory):
        overrides = f"direction={directory.name}", f"run_dir={directory}", "optimizer.warmup_fraction=0.1"
        run_deepspeed(config_file, *overrides, "train.steps=150", "checkpoint.every=40", "validation.every=75")

    return {direction: build_once(workspace.parent / direction, train_model) for direction in ("reverse", "forward")}


@pytest.fixture(scope="session")
def hf_llama(tmp_path_factory):
    """A directory with tied embeddings and grouped-query attention, and the transformers model that it holds."""
    directory = tmp_path_factory.mktemp("third-party")
    return directory, create_hf_model(directory, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    parent = tmp_path_factory.mktemp("exported")
    for direction, directory in trained.items():
        export_model(open_model(directory), parent / f"{direction}-export", max_file_bytes=60_000)
    return {direction: parent / f"{direction}-export" for direction in trained}
