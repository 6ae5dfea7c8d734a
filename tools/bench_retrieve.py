"""Measure the MRR of `ledom retrieve` on XQuAD beside BM25 and a prompted forward model, and its speed.

    python tools/bench_retrieve.py --reverse runs/reverse --forward runs/forward --xquad xquad.en.json

A seeded quarter of the articles selects each method's settings, and the rest are reported. Each question is ranked
against all paragraphs of its own split. Both models score the same pairs, and select among four prompts.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import batched, product
from pathlib import Path
from typing import Any, NamedTuple

import bm25s
import numpy as np
import torch
from numpy.typing import NDArray
from Stemmer import Stemmer
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import ledom
from intervals import format_mean
from ledom.applications.bm25 import BM25Index
from ledom.applications.model_pair import ModelPair
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.loader import open_model
from ledom.inference.language_model import LanguageModel
from ledom.inference.loader import DTYPES

SEPARATORS = {
    "reverse": ["\n\n", " ", "\nAnswer: ", "\n\nThe following passage answers this question.\n\n"],
    "forward": ["\n\n", "", "\nQuestion:", "\n\nPlease write a question based on this passage.\nQuestion:"],
}
BM25_GRID = list(product([1.5, 0.9, 1.2, 2.0], [0.75, 0.4, 1.0], [True, False], ["english", None]))
BM25_WEIGHTS = [0.5, 1, 2, 4, 8, 16, 32, 64]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Scores = NDArray[np.float64]  # (question_count, paragraph_count)


class Split(NamedTuple):
    paragraphs: list[str]
    questions: list[str]
    labels: list[int]  # each question's paragraph index
    articles: list[str]  # each question's article title

    @classmethod
    def from_articles(cls, articles: list[Any], max_questions: int | None, rng: random.Random) -> "Split":
        paragraphs = [(article["title"], paragraph) for article in articles for paragraph in article["paragraphs"]]
        rows = [(qa["question"].strip(), i, title) for i, (title, p) in enumerate(paragraphs) for qa in p["qas"]]
        rng.shuffle(rows)
        questions, labels, titles = zip(*rows[:max_questions], strict=True)
        return cls([p["context"].strip() for _, p in paragraphs], list(questions), list(labels), list(titles))

    def compute_reciprocal_ranks(self, scores: Scores) -> NDArray[np.float64]:
        """Return each question's reciprocal rank. Tied paragraphs get their mean rank."""
        label_scores = scores[np.arange(len(scores)), self.labels][:, None]
        return 2 / ((scores > label_scores).sum(1) + (scores >= label_scores).sum(1) + 1)

    def select_setting[T](self, settings: list[T], compute_scores: Callable[[T], Scores]) -> tuple[T, Scores]:
        """Return the setting with the highest MRR, and its scores. The first wins a tie."""
        results = ((setting, compute_scores(setting)) for setting in settings)
        return max(results, key=lambda result: self.compute_reciprocal_ranks(result[1]).mean())


def score_with_model(lm: LanguageModel, split: Split, separator: str) -> Scores:
    # A space belongs to the following word's token, so a forward prompt must not end in one.
    space = " " if lm.direction == "forward" and not separator.endswith("\n") else ""
    queries = [space + question for question in split.questions]
    rankings = ledom.retrieve(lm, queries, split.paragraphs, top_k=len(split.paragraphs), separator=separator)
    return np.array([[hit.logprob for hit in sorted(hits)] for hits in rankings])


def score_with_default_bm25(split: Split) -> Scores:
    return np.array(list(map(BM25Index(split.paragraphs).compute_scores, split.questions)))


def score_with_bm25(split: Split, setting: tuple[float, float, bool, str | None]) -> Scores:
    k1, b, stems, stopwords = setting
    stemmer, index = Stemmer("english") if stems else None, bm25s.BM25(k1=k1, b=b)
    tokenize = partial(bm25s.tokenize, stopwords=stopwords, stemmer=stemmer, return_ids=False, show_progress=False)
    index.index(tokenize(split.paragraphs), show_progress=False)
    return np.array([index.get_scores(terms or [""]) for terms in tokenize(split.questions)])


def print_quality(models: list[LanguageModel], dev: Split, test: Split) -> None:
    dev_bm25, test_bm25 = score_with_default_bm25(dev), score_with_default_bm25(test)
    bm25_setting, _ = dev.select_setting(BM25_GRID, partial(score_with_bm25, dev))
    results = {
        "BM25": ("defaults", test_bm25),
        "BM25, tuned": (f"k1, b, stemming, stop words = {bm25_setting}", score_with_bm25(test, bm25_setting)),
    }
    for lm in models:
        separator, dev_scores = dev.select_setting(SEPARATORS[lm.direction], partial(score_with_model, lm, dev))
        fused_scores = {weight: dev_scores + weight * dev_bm25 for weight in BM25_WEIGHTS}
        weight, _ = dev.select_setting(BM25_WEIGHTS, fused_scores.__getitem__)
        scores = score_with_model(lm, test, separator)
        results[lm.direction] = f"separator {separator!r}", scores
        results[f"{lm.direction} + BM25"] = f"bm25_weight {weight}", scores + weight * test_bm25
    ranks = {name: test.compute_reciprocal_ranks(scores) for name, (_, scores) in results.items()}
    chance = np.mean(1 / np.arange(1, len(test.paragraphs) + 1))
    print(f"{len(test.questions)} questions and {len(test.paragraphs)} paragraphs; a random order has MRR {chance:.3f}")
    print(f"Settings are from {len(dev.questions)} questions and {len(dev.paragraphs)} paragraphs of other articles")
    rows = [[name, format_mean(ranks[name], test.articles), setting] for name, (setting, _) in results.items()]
    for name, baseline in [("reverse", "forward"), ("reverse + BM25", "BM25"), ("reverse + BM25", "BM25, tuned")]:
        rows.append([f"{name} minus {baseline}", format_mean(ranks[name] - ranks[baseline], test.articles, "+.3f"), ""])
    print(tabulate(rows, ["Method", "MRR (95% interval)", "Settings"], "github"), flush=True)


@torch.inference_mode()
def score_with_transformers(hf_model: Any, lm: LanguageModel, split: Split, batch_size: int) -> Scores:
    """Score each pair as its own sequence. A batch has one paragraph and similar lengths, so it has little padding."""
    scores = np.empty((len(split.questions), len(split.paragraphs)))
    for column, paragraph in enumerate(split.paragraphs):
        pairs = [lm.encode_pair(question, "\n\n" + paragraph) for question in split.questions]
        for rows in batched(np.argsort([len(target) for _, target in pairs]).tolist(), batch_size):
            labels = pad_sequence([torch.tensor(pairs[row][1]) for row in rows], True, -100).to(DEVICE)
            prompts = torch.tensor(pairs[0][0], device=DEVICE).expand(len(rows), -1)
            input_ids = torch.cat([prompts, labels[:, :-1].clamp(min=0)], 1)
            logits = hf_model(input_ids, use_cache=False, logits_to_keep=labels.size(1)).logits.float()
            losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            scores[rows, column] = -losses.view_as(labels).sum(1).cpu().numpy()
    return scores


def print_speed(lm: LanguageModel, options: argparse.Namespace, test: Split) -> None:
    questions = test.questions[:256]
    longest_question = max(questions, key=lambda question: len(lm.tokenizer.encode(question)))
    paragraphs = [text for text in test.paragraphs if lm.can_score([longest_question], ["\n\n" + text])[0]]
    split = test._replace(questions=questions, paragraphs=random.Random(options.seed).sample(paragraphs, 4))
    with tempfile.TemporaryDirectory() as directory:
        export_model(open_model(options.reverse, "reverse"), Path(directory, "model"))
        hf_model = AutoModelForCausalLM.from_pretrained(Path(directory, "model"), dtype=DTYPES[options.precision])
    hf_model.to(DEVICE)
    workloads = {"ledom": partial(score_with_model, lm, split, "\n\n")}
    for size in options.batch_sizes:
        workloads[f"transformers, batch {size}"] = partial(score_with_transformers, hf_model, lm, split, size)
    read_clock = time.process_time if DEVICE == "cpu" else time.perf_counter
    rates, scores = {name: list[float]() for name in workloads}, {}
    for _, (name, workload) in product(range(3), workloads.items()):
        start_time = read_clock()
        scores[name] = workload()
        rates[name].append(scores[name].size / (read_clock() - start_time))
    rows = [
        [
            name,
            f"{np.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})",
            f"{np.median(rates['ledom']) / np.median(values):.1f}x",
            f"{abs(scores[name] - scores['ledom']).max():.0e}",
        ]
        for name, values in rates.items()
    ]
    lengths = [len(lm.tokenizer.encode(paragraph)) for paragraph in split.paragraphs]
    print(f"\n{len(questions)} questions x paragraphs of {lengths} tokens; {read_clock.__name__} on {DEVICE}, 3 runs")
    print(tabulate(rows, ["Scorer", "Pairs/s (range)", "Ledom's speedup", "Max. difference, nats"], "github"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--reverse", "--forward", "--xquad"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--dev-questions", type=int, help="the size of a seeded subset (default: all)")
    parser.add_argument("--test-questions", type=int, help="the size of a seeded subset (default: all)")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 4, 8, 64], help="for transformers")
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--precision", choices=list(DTYPES), default="fp32" if DEVICE == "cpu" else "bf16")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, articles = random.Random(options.seed), json.loads(options.xquad.read_text("utf-8"))["data"]
    rng.shuffle(articles)
    dev = Split.from_articles(articles[: len(articles) // 4], options.dev_questions, rng)
    test = Split.from_articles(articles[len(articles) // 4 :], options.test_questions, rng)
    forward_lm, reverse_lm = ModelPair(options.forward, options.reverse, DEVICE, options.precision).load_models()
    if options.only != "speed":
        print_quality([forward_lm, reverse_lm], dev, test)
    if options.only != "quality":
        print_speed(reverse_lm, options, test)


if __name__ == "__main__":
    main()
