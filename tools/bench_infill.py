"""Measure the exact match of `ledom infill` beside two forward-only baselines that get at least as much compute.

    python tools/bench_infill.py --reverse runs/reverse --forward runs/forward --shards shards/general \\
        --humaneval HumanEval-SingleLineInfilling.jsonl.gz

The gaps are single lines of HumanEval, and one to three words of the validation documents of --shards. All methods
get the same context, token healing and pattern. A seeded quarter of the problems or documents selects each method's
temperature, ranking rule and sample count, and the rest are reported. Compute is tokens through a model, in which a
prefix that one call shares counts once.
"""

import argparse
import gzip
import json
import math
import operator
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from tabulate import tabulate

from intervals import format_mean
from ledom.applications import proposer
from ledom.applications.infill import Infiller
from ledom.applications.model_pair import ModelPair
from ledom.applications.options import InfillConfig
from ledom.applications.shard_documents import DocumentReader
from ledom.config.defaults import DEFAULT_PRECISION
from ledom.inference import language_model
from ledom.inference.generation import generate_outputs
from ledom.inference.language_model import LanguageModel
from ledom.inference.scoring import score_continuations

Predictions = dict[str, str]  # by ranking rule


class Gap(NamedTuple):
    cluster: str  # the problem or document
    prefix: str
    middle: str
    suffix: str


class Method(NamedTuple):
    name: str
    models: list[LanguageModel]
    predict: Callable[[Infiller, Gap], Predictions]
    stop_strings: Sequence[str] = ()  # with these, a baseline spends no tokens beyond the end of the line


class TokenCounter:
    """Wraps the scorer and the engine, and counts the tokens that they process."""

    token_count = 0

    def score_continuations(self, executor: Any, pairs: Any, *arguments: Any) -> Any:
        self._count_shared_tokens(prompt + continuation[:-1] for prompt, continuation in pairs)
        return score_continuations(executor, pairs, *arguments)

    def generate_outputs(self, executor: Any, requests: Any) -> Any:
        outputs = generate_outputs(executor, requests)
        self._count_shared_tokens(list(map(int, request.prompt_token_ids)) for request in requests)
        self.token_count += sum(len(output.token_ids) for output in outputs)
        return outputs

    def _count_shared_tokens(self, sequences: Iterable[list[int]]) -> None:
        for previous, current in pairwise([list[int](), *sorted(sequences)]):
            self.token_count += len(current) - sum(takewhile(bool, map(operator.eq, previous, current)))


def predict_with_both(infiller: Infiller, gap: Gap) -> Predictions:
    return {"whole text": next((middle.text for middle in infiller.rank_middles(gap.prefix, gap.suffix)), "")}


def predict_by_generation(infiller: Infiller, gap: Gap) -> Predictions:
    """Use no probability of the suffix. The last rule reads its first word, as a stop string would."""
    prefix, suffix = infiller.truncate_context(gap.prefix, gap.suffix)
    samples = infiller.proposers[0].sample_middles(prefix, suffix, infiller.config)
    stop_string = re.split(r"(?<=\S)\s", suffix)[0]
    valid_middles, stopped_middles = [], []
    for middles in samples:
        # A middle may not end inside a word, unless the sample does.
        complete = [m for m in middles if m.endswith("\n") or not middles[-1][len(m) :][:1].strip()]
        valid_middles.append(list(filter(infiller.matches_pattern, complete)))
        stopped_middles += [m for m in valid_middles[-1] if middles[-1].startswith(m + stop_string)]
    majority = max(counts := Counter(chain(*valid_middles)), key=counts.__getitem__, default="")
    return {
        "majority": majority,
        "greedy": next(iter(valid_middles[0]), majority),
        "majority before the suffix's first word": max(stopped_middles, key=stopped_middles.count, default=majority),
    }


def predict_by_forward_ranking(infiller: Infiller, gap: Gap) -> Predictions:
    """Run `ledom infill`'s own search with the forward model alone."""
    prefix, suffix = infiller.truncate_context(gap.prefix, gap.suffix)
    middles = infiller.rank_middles(prefix, suffix)
    # These are prefixes of the texts that were just scored, so they are not counted again.
    with patch.object(language_model, "score_continuations", score_continuations):
        logprobs = infiller.proposers[0].score_texts([prefix + middle.text for middle in middles])
    suffix_logprobs = {middle.text: middle.score - logprob for middle, logprob in zip(middles, logprobs, strict=True)}
    return {
        "middle and suffix": next(iter(suffix_logprobs), ""),
        "suffix": max(suffix_logprobs, key=suffix_logprobs.__getitem__, default=""),
    }


def evaluate_method(method: Method, config: InfillConfig, gaps: list[Gap]) -> tuple[dict[str, Any], float]:
    """Return each rule's exact match and similarity, of shape (2, gap_count), and the mean token count."""
    infiller, counter = Infiller(method.models, config), TokenCounter()
    if method.stop_strings:
        infiller.proposers[0].stopping_criteria = method.models[0].build_stopping_criteria(
            method.stop_strings, "forward"
        )
    with (
        patch.object(language_model, "score_continuations", counter.score_continuations),
        patch.object(proposer, "score_continuations", counter.score_continuations),
        patch.object(proposer, "generate_outputs", counter.generate_outputs),
    ):
        predictions = [method.predict(infiller, gap) for gap in gaps]
    metrics = {}
    for rule in predictions[0]:
        pairs = [(gap.middle, texts[rule]) for gap, texts in zip(gaps, predictions, strict=True)]
        metrics[rule] = np.array([(a == b, SequenceMatcher(None, a.strip(), b.strip()).ratio()) for a, b in pairs]).T
    return metrics, counter.token_count / len(gaps)


def match_compute(method: Method, config: InfillConfig, token_budget: float, gaps: list[Gap]) -> InfillConfig:
    """Return `config` with enough samples for `method` to process `token_budget` tokens a gap."""
    while token_budget and (token_count := evaluate_method(method, config, gaps)[1]) < token_budget:
        config = replace(config, samples=math.ceil(config.samples * 1.1 * token_budget / token_count))
    return config


def print_table(methods: list[Method], config: InfillConfig, gaps: list[Gap], options: argparse.Namespace) -> None:
    rng, clusters = random.Random(options.seed), sorted({gap.cluster for gap in gaps})
    dev_clusters = set(rng.sample(clusters, len(clusters) // 4))
    rng.shuffle(gaps)
    dev = [gap for gap in gaps if gap.cluster in dev_clusters][: options.dev_gaps]
    test = [gap for gap in gaps if gap.cluster not in dev_clusters][: options.test_gaps]
    test_clusters, rows, matches = [gap.cluster for gap in test], list[list[str]](), []
    calibration_gaps, token_budget = dev[:8], 0.0
    for method in methods:  # the first sets the budget
        configs = [replace(config, temperature=temperature) for temperature in options.temperatures]
        dev_results = {
            (matched, rule): metrics.mean(1).tolist()  # similarity breaks a tie in exact match
            for matched in (match_compute(method, config, token_budget, calibration_gaps) for config in configs)
            for rule, metrics in evaluate_method(method, matched, dev)[0].items()
        }
        selected, rule = max(dev_results, key=dev_results.__getitem__)
        token_budget = token_budget or 1.05 * evaluate_method(method, selected, calibration_gaps)[1]
        metrics, token_count = evaluate_method(method, selected, test)
        matches.append(100 * metrics[rule][0])
        columns = [format_mean(100 * values, test_clusters, ".1f") for values in metrics[rule]]
        difference = format_mean(matches[0] - matches[-1], test_clusters, "+.1f") if rows else ""
        settings = f"{selected.samples} samples at {selected.temperature}, {rule}"
        rows.append([method.name, columns[0], difference, columns[1], f"{token_count:,.0f}", settings])
    print(f"{len(test)} gaps in {len(set(test_clusters))} clusters; settings are from {len(dev)} gaps in others")
    headers = ["Method", "Exact match, %", "Infill minus this", "Similarity, %", "Tokens a gap", "Settings"]
    print(tabulate(rows, headers, "github"), flush=True)


def read_line_gaps(path: Path) -> list[Gap]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        rows = [json.loads(line) for line in file]
    return [Gap(r["task_id"].rpartition("/")[0], r["prompt"], r["canonical_solution"], r["suffix"]) for r in rows]


def cut_word_gaps(shards: str, seed: int) -> list[Gap]:
    """Return ten gaps of one to three words from each of at most 1,000 validation documents."""
    gaps, rng = [], random.Random(seed)
    for index, document in enumerate(DocumentReader([shards], limit=1000).read_documents()):
        text = document.text
        for word_count in (rng.randint(1, 3) for _ in range(10)):
            if spans := [match.span(1) for match in re.finditer(rf"(?<=\S)(?=((?: \S+){{{word_count}}}) \S)", text)]:
                start, end = rng.choice(spans)
                gaps.append(Gap(str(index), text[:start], text[start:end], text[end:]))
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reverse", type=Path, required=True)
    parser.add_argument("--forward", type=Path, required=True)
    parser.add_argument("--humaneval", type=Path)
    parser.add_argument("--shards")
    parser.add_argument("--dev-gaps", type=int, default=250, help="the size of a seeded subset")
    parser.add_argument("--test-gaps", type=int, default=1000, help="the size of a seeded subset")
    parser.add_argument("--samples", type=int, default=InfillConfig.samples, help="from each end, for ledom infill")
    parser.add_argument("--max-context-tokens", type=int, default=InfillConfig.max_context_tokens)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.5, 0.8, 1.0])
    parser.add_argument("--precision", default=DEFAULT_PRECISION)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (options.humaneval or options.shards):
        parser.error("pass --humaneval, --shards or both")
    forward_lm, reverse_lm = ModelPair(options.forward, options.reverse, None, options.precision).load_models()

    def run_task(gaps: list[Gap], pattern: str, max_new_tokens: int, stop_strings: list[str]) -> None:
        methods = [
            Method("ledom infill", [forward_lm, reverse_lm], predict_with_both),
            Method("Forward generation", [forward_lm], predict_by_generation, stop_strings),
            Method("Forward samples, ranked", [forward_lm], predict_by_forward_ranking, stop_strings),
        ]
        config = InfillConfig(pattern, options.samples, max_new_tokens, seed=options.seed)
        print(f"\nPattern {pattern}")
        print_table(methods, replace(config, max_context_tokens=options.max_context_tokens), gaps, options)

    if options.humaneval:
        run_task(read_line_gaps(options.humaneval), r".*\S.*\n", 32, ["\n"])
    if options.shards:
        run_task(cut_word_gaps(options.shards, options.seed), r"( \S+){1,3}", 8, [])


if __name__ == "__main__":
    main()
