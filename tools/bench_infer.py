"""Benchmark reranking against transformers, and evaluation against the harness's `hf` model.

Both sides get the same weights, precision, device and requests, and their results are compared. Loading is not timed.

    python tools/bench_infer.py HuggingFaceTB/SmolLM2-135M --data-dir eval
    python tools/bench_infer.py HuggingFaceTB/SmolLM2-135M --only rerank --reverse MODEL --candidates FILE
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from tabulate import tabulate
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.loader import open_model
from ledom.checkpoint.resolve import resolve_model_directory
from ledom.config.defaults import DEFAULT_LAMBDA
from ledom.config.schema import EvalConfig
from ledom.evaluate.harness import ForwardHarnessLM
from ledom.evaluate.tasks import load_benchmarks
from ledom.inference.loader import DTYPES

Workload = Callable[[], list[float]]  # returns log-probabilities
Case = tuple[str, Workload, list[Workload]]  # a name, Ledom's workload, and the baseline's at each batch size


class InferenceBenchmark:
    """Loads the forward model in both Ledom and transformers, and builds the cases that compare them."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, "cuda" if torch.cuda.is_available() else "cpu"
        self.lm = ledom.load(options.model, self.device, precision=options.precision)
        directory = resolve_model_directory(options.model)
        self.hf_model = AutoModelForCausalLM.from_pretrained(directory, dtype=DTYPES[options.precision]).to(self.device)
        self.tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def build_choices_cases(self) -> Iterator[Case]:
        """Yield the scoring of each multiple-choice task in `--choices`."""

        def compute_logprobs(model: Any, requests: list[Any]) -> list[float]:
            return [logprob for logprob, _ in model.loglikelihood(requests)]

        hf_lms = [HFLM(self.hf_model, tokenizer=self.tokenizer, batch_size=size) for size in self.options.eval_batch]
        for case in self.options.choices:
            task, shot_count, limit = case.split(":")
            requests = self._build_requests(task, int(shot_count), int(limit))
            workload = partial(compute_logprobs, ForwardHarnessLM(self.lm, EvalConfig()), requests)
            baselines: list[Workload] = [partial(compute_logprobs, hf_lm, requests) for hf_lm in hf_lms]
            yield f"{task}, {shot_count} shots, {limit} examples", workload, baselines

    def build_rerank_cases(self) -> Iterator[Case]:
        """Yield the reranking of `--candidates`, against unsorted and length-sorted padded batches."""
        options = self.options
        with options.candidates.open() as file:
            rows = [json.loads(line) for line in islice(file, options.questions)]
        reward = ledom.reverse_reward(
            options.reverse, options.model, chat=False, device=self.device, precision=options.precision
        )
        with tempfile.TemporaryDirectory() as directory:
            export_model(open_model(options.reverse), export_directory := Path(directory, "model"))
            model = AutoModelForCausalLM.from_pretrained(export_directory, dtype=DTYPES[options.precision])
            model, tokenizer = model.to(self.device), AutoTokenizer.from_pretrained(export_directory)

        def compute_rewards() -> list[float]:
            return [score for row in reward.rank(rows) for score in row["score"]]

        for name, sort_by_length in ("in the file's order", False), ("sorted by length", True):
            baselines: list[Workload] = [
                partial(self._compute_hf_rewards, rows, model, tokenizer, batch_size, sort_by_length)
                for batch_size in options.rerank_batch
            ]
            yield f"rerank, {len(rows)} questions, baseline batches {name}", compute_rewards, baselines

    def _compute_hf_rewards(
        self, rows: list[Any], reverse_model: Any, reverse_tokenizer: Any, batch_size: int, sort_by_length: bool
    ) -> list[float]:
        pairs = [(row["prompt"], response) for row in rows for response in row["candidates"]]
        forward_pairs = [
            (self.tokenizer.encode(f"{prompt}\n\n"), self.tokenizer.encode(response, add_special_tokens=False))
            for prompt, response in pairs
        ]
        encode, prefix = reverse_tokenizer.encode, [reverse_tokenizer.eos_token_id]
        reverse_pairs = [(prefix + encode(f"\n\n{response}")[::-1], encode(prompt)[::-1]) for prompt, response in pairs]
        forward_logprobs = compute_padded_logprobs(self.hf_model, forward_pairs, batch_size, sort_by_length)
        reverse_logprobs = compute_padded_logprobs(reverse_model, reverse_pairs, batch_size, sort_by_length)
        return [
            (1 - DEFAULT_LAMBDA) * forward + DEFAULT_LAMBDA * reverse
            for forward, reverse in zip(forward_logprobs, reverse_logprobs, strict=True)
        ]

    def _build_requests(self, name: str, shot_count: int, limit: int) -> list[Any]:
        config = EvalConfig(tasks=(name,), data_dir=self.options.data_dir, shots=shot_count)
        (benchmark,) = load_benchmarks(config)
        for task in benchmark.tasks.values():
            task.set_fewshot_seed(config.seed)
            task.build_all_requests(limit=limit)
        return [request for task in benchmark.tasks.values() for request in task.instances]


@torch.inference_mode()
def compute_padded_logprobs(
    model: Any, pairs: list[tuple[list[int], list[int]]], batch_size: int, sort_by_length: bool
) -> list[float]:
    """Return log P(continuation | prompt) for each pair of token ids, from a transformers model in padded batches."""
    order, totals = sorted(range(len(pairs)), key=lambda i: sort_by_length * sum(map(len, pairs[i]))), {}
    for start in range(0, len(order), batch_size):
        batch = [pairs[i] for i in order[start : start + batch_size]]
        sequences = [torch.tensor(prompt + continuation) for prompt, continuation in batch]
        token_ids = pad_sequence(sequences, batch_first=True).to(model.device)
        logits = model(token_ids[:, :-1], use_cache=False).logits  # right padding needs no attention mask
        for row, (prompt, continuation) in enumerate(batch):
            positions = slice(len(prompt) - 1, len(prompt) + len(continuation) - 1)
            loss = cross_entropy(logits[row, positions].float(), token_ids[row, 1:][positions], reduction="sum")
            totals[order[start + row]] = -loss
    return [float(totals[i]) for i in range(len(pairs))]


def time_workload(workload: Workload) -> tuple[float, list[Any]]:
    """Return the seconds that `workload` takes, and its results."""
    start_time = time.perf_counter()
    results = workload()  # the results are on the host, so the device is synchronized
    return time.perf_counter() - start_time, results


def run_case(name: str, workload: Workload, baselines: list[Workload]) -> dict[str, Any]:
    """Return a table row that compares the time and results of `workload` with those of the fastest baseline."""
    (seconds, actual), (baseline_seconds, expected) = time_workload(workload), min(map(time_workload, baselines))
    return {
        "case": name,
        "ledom_s": seconds,
        "peer_s": baseline_seconds,
        "ratio": baseline_seconds / seconds,
        "results": f"within {max(abs(a - b) for a, b in zip(actual, expected, strict=True)):.0e} nats",
    }


def run_cases(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Warm up both models, then run the cases that `--only` selects."""
    benchmark = InferenceBenchmark(options)
    benchmark.lm.logprob("A warm-up")
    compute_padded_logprobs(benchmark.hf_model, [([1, 2], [3])], 1, False)
    groups = [options.only] if options.only else ["choices", *["rerank"] * bool(options.reverse)]
    return [run_case(*case) for group in groups for case in getattr(benchmark, f"build_{group}_cases")()]


def measure_rerank_memory(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the time and peak RSS of `ledom rerank` on `--candidates`, and on ten copies of it."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for copy_count in 1, 10:
            (path := Path(directory, "in.jsonl")).write_bytes(options.candidates.read_bytes() * copy_count)
            command: list[Any] = [sys.executable, "-m", "ledom", "rerank", path, "--reverse", options.reverse]
            start_time = time.perf_counter()
            process = subprocess.Popen([*command, "--plot", Path(directory, "a.png")], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            seconds = time.perf_counter() - start_time
            rows.append({"copies": copy_count, "seconds": seconds, "peak_gb": usage.ru_maxrss / 1e6})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    batch_help = "batch sizes to try for the baseline"
    parser.add_argument("model", type=Path, help="a forward Hugging Face model that Ledom did not export")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--only", choices=["choices", "rerank", "memory"])
    parser.add_argument("--eval-batch", type=int, nargs="+", default=[1, 8, 64], help=batch_help)
    cases = ["hellaswag:5:3", "openbookqa:5:10", "winogrande:5:10", "mmlu_anatomy:5:12", "boolq:5:3", "hellaswag:0:12"]
    parser.add_argument("--choices", nargs="+", default=cases, metavar="TASK:SHOTS:EXAMPLES")
    parser.add_argument("--reverse", type=Path, help="a reverse model with a byte-level tokenizer, for reranking")
    parser.add_argument("--candidates", type=Path, help="an input file for `ledom rerank`")
    parser.add_argument("--questions", type=int, default=8, help="the number of lines of --candidates to use")
    parser.add_argument("--rerank-batch", type=int, nargs="+", default=[4, 16], help=batch_help)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    rows = measure_rerank_memory(options) if options.only == "memory" else run_cases(options)
    print(json.dumps(rows) if options.json else tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
