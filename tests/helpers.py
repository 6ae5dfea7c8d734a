import io
import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import torch

from fork_server import prepare_fork_client
from ledom.checkpoint.native import Checkpoint
from ledom.checkpoint.paths import list_checkpoints
from ledom.data.corpus.discovery import find_input_files
from ledom.data.prepare.pipeline import prepare_shards
from ledom.data.prepare.worker import ShardingConfig
from ledom.data.shards.shard_set import ShardSet
from ledom.data.shards.token_stream import TokenStream
from ledom.launcher.local import find_free_port, launch_ranks
from ledom.model.parameters import get_parameter_specs
from ledom.tokenizer.loader import open_tokenizer

ROOT = Path(__file__).parent.parent
FORMAT_1 = ROOT / "tests/format-1"
PRETRAIN = ROOT / "launch/pretrain.py"
BIN = Path(sys.executable).parent

EDGE_CASE_TEXTS = [
    "def f(x):\n\tif x:\r\n        return  x²  # two spaces \n\n\n",
    "  leading and trailing  ",
    "汉字 русский عربى हिन्दी 🙂👩‍👩‍👧 ﬁ Ａ e\u0301",
    "a <s>old</s> b <unk> <0x41> <|endoftext|>",
    "sparkline ▁▂▃ ▁ ▁▁",
    "\x00\x01\u2028\u0085\ufeff\ufffd",
    "12345.678",
    " ",
    "",
]


def generate_stories(count, seed):
    """Return documents in which a sentence's last word determines its subject, which a reverse model can learn."""
    rng = random.Random(seed)
    pairs = [("cat", "purrs"), ("dog", "barks"), ("owl", "hoots"), ("cow", "moos")]

    def generate_sentence():
        animal, sound = rng.choice(pairs)
        return f"The {animal} {rng.choice(['often', 'never', 'always'])} {sound}."

    return [f"Day {i}: " + " ".join(generate_sentence() for _ in range(rng.randint(1, 6))) for i in range(count)]


def encode_jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def make_shards(inputs, tokenizer, output_directory, holdout=0.0, shard_bytes=2**26, workers=1, **options):
    config = ShardingConfig(holdout=holdout, shard_bytes=shard_bytes)
    return prepare_shards(
        find_input_files(inputs), open_tokenizer(tokenizer), output_directory, config, worker_count=workers, **options
    )


def open_token_stream(directory, split="train"):
    shards = ShardSet(directory)
    return TokenStream(getattr(shards, split), shards.eos_token_id)


def read_shard_texts(directory, split="train"):
    tokenizer, stream = ShardSet(directory).load_tokenizer(), open_token_stream(directory, split)
    token_ids = stream.read_sequence(0, len(stream)).tolist()
    eos_indices = [i for i, token in enumerate(token_ids) if token == tokenizer.eos_token_id]
    return [tokenizer.decode(token_ids[start + 1 : stop]) for start, stop in pairwise(eos_indices)]


def snapshot_directory(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_command(*command, check=True, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=900, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_ledom(*arguments, **options):
    return run_command(sys.executable, "-m", "ledom", *arguments, **options)


def run_tool(name, *arguments):
    """Run `tools/{name}.py` in a process that has imported PyTorch and DeepSpeed, and return its JSON output."""
    return json.loads(run_command(sys.executable, *prepare_fork_client(), ROOT / f"tools/{name}.py", *arguments).stdout)


def run_in_process(*arguments):
    """Run a `ledom` command in this process, which avoids start-up time, and return its standard output."""
    from ledom.cli.commands import app  # a GPU node may lack typer

    with redirect_stdout(io.StringIO()) as output:
        app([str(argument) for argument in arguments], standalone_mode=False)
    return output.getvalue()


def parse_jsonl(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trace_imports(*arguments):
    """Run a `ledom` command, and return its result and the names of the modules that it imported."""
    result = run_command(sys.executable, "-X", "importtime", "-m", "ledom", *arguments)
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def build_deepspeed_command():
    return BIN / "deepspeed", "--num_gpus=2", f"--master_port={find_free_port()}", f"--hostfile={os.devnull}", PRETRAIN


def run_deepspeed(*arguments, **options):
    return run_command(*build_deepspeed_command(), *arguments, **options)


def run_rank_jobs(world_size, config, directory, jobs):
    """Run {name: (function of rank_jobs.py, overrides)} in one launch, since start-up takes longer than the jobs."""
    directory.mkdir(exist_ok=True)
    arguments = [str(ROOT / "tests/rank_jobs.py"), str(config), str(directory), json.dumps(jobs)]
    if os.environ.get("DS_ACCELERATOR") == "cpu" and "TRITON_INTERPRET" not in os.environ:  # both are read at import
        arguments = prepare_fork_client(world_size) + arguments
    assert launch_ranks(arguments, world_size) == 0
    return json.loads((directory / "results.json").read_text())


def read_metric(run_directory, key="loss"):
    lines = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    return [line[key] for line in lines if key in line]


def count_logged_steps(run_directory):
    """Count the steps in metrics.jsonl, whose last line may be incomplete."""
    file = run_directory / "metrics.jsonl"
    return file.read_text().count('"lr"') if file.exists() else 0


def list_saved_steps(run_directory):
    return [int(path.name.removeprefix("step-")) for path in list_checkpoints(run_directory)]


def read_checkpoint_state(checkpoint):
    """Return all of a checkpoint's weights and optimizer state as one flat tensor."""
    checkpoint = Checkpoint(checkpoint)
    return torch.cat(
        [
            checkpoint.read_slice(state_key, name, 0, spec.numel)
            for name, spec in get_parameter_specs(checkpoint.config.model).items()
            for state_key in ("weight", *spec.get_state_keys(checkpoint.config.optimizer))
        ]
    )


def copy_as_interrupted(source, target):
    """Copy a run in the state that a kill during its last save would have left."""
    shutil.copytree(source, target)
    last = list_checkpoints(target)[-1]
    (last.rename(last.with_suffix(".partial")) / "checkpoint.json").unlink()
    with (target / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tok')
