"""Benchmark greedy generation of requests with widely varying lengths, against transformers and, if installed, vLLM.

    python tools/bench_generate.py HuggingFaceTB/SmolLM2-135M
    python tools/bench_generate.py runs/reverse-2b-export --precision bf16 --max-length 1024 --batch-sizes 64 256

MODEL is a Hugging Face directory or hub name. Prompts are random token ids, so none shares a prefix. Prompt and output
lengths are log-uniform, and each side generates exactly the requested number of tokens. Loading and a warm-up are not
timed. transformers' `generate` gets batches sorted by output length, its best case: a client rarely knows that length.
"""

import argparse
import importlib.util
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

import ledom
from ledom.checkpoint.resolve import resolve_model_directory
from ledom.inference.generation import StoppingCriteria, generate_outputs
from ledom.inference.language_model import LanguageModel
from ledom.inference.loader import DTYPES
from ledom.inference.sampling import SamplingParams

Request = tuple[list[int], int]  # a prompt and the number of tokens to generate
Generate = Callable[[list[Request]], list[list[int]]]


def sample_requests(count: int, vocab_size: int, options: argparse.Namespace) -> list[Request]:
    """Return `count` requests whose lengths are from `--min-length` to `--max-length`."""
    generator = np.random.default_rng([options.seed, count])
    lengths = np.exp(generator.uniform(np.log(options.min_length), np.log(options.max_length), (count, 2))).round()
    return [(generator.integers(vocab_size, size=size).tolist(), limit) for size, limit in lengths.astype(int).tolist()]


def generate_ledom(lm: LanguageModel, requests: list[Request]) -> list[list[int]]:
    criteria = StoppingCriteria([b"x"] * lm.executor.model.decoder.head.weight.size(0), [])  # type: ignore[attr-defined]
    built = [lm.build_requests([prompt], SamplingParams(limit), criteria)[0] for prompt, limit in requests]
    return [output.token_ids for output in generate_outputs(lm.executor, built)]


def generate_static(model: Any, batch_size: int, requests: list[Request]) -> list[list[int]]:
    order, outputs = sorted(range(len(requests)), key=lambda index: requests[index][1]), dict[int, list[int]]()
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        prompts = [torch.tensor(requests[index][0], device=model.device) for index in batch]
        input_ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        sequences = model.generate(
            input_ids.clamp(min=0), attention_mask=(input_ids >= 0).long(), max_new_tokens=requests[batch[-1]][1]
        )
        outputs |= zip(batch, sequences[:, input_ids.size(1) :].tolist(), strict=True)
    return [outputs[index][:limit] for index, (_, limit) in enumerate(requests)]


def generate_continuous(manager: Any, requests: list[Request]) -> list[list[int]]:
    request_ids = [manager.add_request(prompt, max_new_tokens=limit) for prompt, limit in requests]
    results = {result.request_id: result for result in (manager.get_result() for _ in requests)}
    return [results[request_id].generated_tokens for request_id in request_ids]


def generate_vllm(llm: Any, requests: list[Request]) -> list[list[int]]:
    params_class = importlib.import_module("vllm").SamplingParams
    params = [params_class(temperature=0, max_tokens=limit, ignore_eos=True) for _, limit in requests]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def load_sides(lm: LanguageModel, device: str, options: argparse.Namespace) -> Iterator[tuple[str, Generate]]:
    yield "Ledom", partial(generate_ledom, lm)
    directory, dtype = resolve_model_directory(options.model), DTYPES[options.precision]
    model: Any = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
    model.to(device).generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    for size in options.batch_sizes:
        yield f"generate, batches of {size}", partial(generate_static, model, size)
    for size in options.batch_tokens:
        config = ContinuousBatchingConfig(max_batch_tokens=size, max_memory_percent=0.25)
        generation_config = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=1)
        with model.continuous_batching_context_manager(generation_config, continuous_batching_config=config) as manager:
            yield f"continuous batching, {size} tokens a step", partial(generate_continuous, manager)
    if device == "cuda" and importlib.util.find_spec("vllm"):
        llm = importlib.import_module("vllm").LLM(str(directory), dtype=dtype, gpu_memory_utilization=0.25)
        yield "vLLM", partial(generate_vllm, llm)


def time_generation(generate: Generate, requests: list[Request]) -> tuple[float, list[list[int]]]:
    start_time = time.perf_counter()
    outputs = generate(requests)  # they are on the host, so the device is synchronized
    return time.perf_counter() - start_time, outputs


def measure_speed(lm: LanguageModel, device: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield a row for each side and workload. One request is timed several times, and the fastest counts."""
    vocab_size, expected = lm.tokenizer.vocab_size, dict[str, tuple[float, list[list[int]]]]()
    prompts = np.random.default_rng(options.seed).integers(vocab_size, size=(3, 32)).tolist()
    workloads = {
        "one request": [[(prompt, options.max_length // 2)] for prompt in prompts],
        f"{options.requests} requests": [sample_requests(options.requests, vocab_size, options)],
    }
    for side, generate in load_sides(lm, device, options):
        # On a GPU, the warm-up compiles kernels and captures a graph for each batch size.
        generate(sample_requests(options.requests + 1, vocab_size, options) if device == "cuda" else [([1, 2], 4)])
        for name, trials in workloads.items():
            times, outputs = zip(*(time_generation(generate, requests) for requests in trials), strict=True)
            ledom_seconds, ledom_outputs = expected.setdefault(name, (min(times), outputs[0]))
            yield {
                "workload": name,
                "side": side,
                "seconds": min(times),
                "tokens/s": sum(map(len, outputs[0])) / min(times),
                "Ledom's speed": min(times) / ledom_seconds,
                "equal outputs": sum(a == b for a, b in zip(outputs[0], ledom_outputs, strict=True)),
            }


def measure_memory(lm: LanguageModel, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the memory after `--requests` requests, and after ten times as many."""
    for count in options.requests, 10 * options.requests:
        seconds, _ = time_generation(
            partial(generate_ledom, lm), sample_requests(count, lm.tokenizer.vocab_size, options)
        )
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        yield {
            "requests": count,
            "seconds": seconds,
            "host GB": peak_gb,
            "GPU GB": torch.cuda.max_memory_reserved() / 1e9,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--min-length", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[32, 256], help="for transformers' generate")
    parser.add_argument("--batch-tokens", type=int, nargs="*", default=[256], help="for its continuous batching")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", action="store_true", help="measure Ledom's peak memory instead")
    options, rows = parser.parse_args(), []
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lm = ledom.load(options.model, device, precision=options.precision)
    for row in measure_memory(lm, options) if options.memory else measure_speed(lm, device, options):
        print(row, file=sys.stderr)
        rows.append(row)
    print(tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
