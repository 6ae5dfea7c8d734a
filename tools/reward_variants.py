"""Measures variants of the reverse term that give less credit for copying the question.

    python tools/reward_variants.py prepare gsm8k/pairs.jsonl gsm8k
    python tools/reward_variants.py measure MODEL gsm8k/selection.jsonl

`measure` takes any reverse model, and the input of `ledom rerank` with `correct` or `answer` in every row.
`prepare` writes variant_pairs.jsonl, which has each pair twice: as it is, and with only its response's arithmetic.
It also writes selection.jsonl, with synthetic candidates for the prompts that data.pairs.holdout=0.05 holds out.
"""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, batched, pairwise
from pathlib import Path

import numpy as np
from scipy import stats
from tabulate import tabulate

import ledom
from gsm8k_files import read_dataset, write_jsonl
from ledom.data.corpus.records import is_validation_text
from ledom.inference.language_model import LanguageModel, Token
from ledom.reward.inputs.candidates import parse_candidate_row
from ledom.reward.inputs.prompts import extract_question
from ledom.reward.reporting.accuracy import FloatArray, GradedQuestion
from ledom.reward.reporting.report import build_accuracy_report, format_interval
from ledom.tokenizer.prompt_response import attach_separator
from ledom.utils.logging import log, track_progress
from ledom.utils.rows import Row

SELECTION_HOLDOUT = 0.05
BATCH_SIZE = 64  # questions
NUMBER, OPERATOR, WORD = re.compile(r"\d+(?:[.,]\d+)*"), re.compile(r"[-+*/]|\bx\b"), re.compile(r"\w+")
WHOLE_QUESTION, COPIED_PAIRS = "whole question", "no model: word pairs copied"


def extract_arithmetic(solution: str) -> str:
    """Return the numbers, operators and equals signs of each line of `solution`."""
    pattern = f"{NUMBER.pattern}|{OPERATOR.pattern}|="
    return "\n".join(filter(None, (" ".join(re.findall(pattern, line)) for line in solution.splitlines())))


def build_selection_row(pair: Row, rng: random.Random) -> Row:
    """Return the response of `pair`, and copies without a step, with another number and with another operator.

    Each step of each candidate loses its words with probability 0.25, so that copying varies whatever the label.
    """
    *steps, final_line = pair["response"].splitlines()
    body, omitted_index = "\n".join(steps), rng.randrange(len(steps))
    bodies = [body, "\n".join(steps[:omitted_index] + steps[omitted_index + 1 :])]
    if numbers := sorted(set(NUMBER.findall(pair["prompt"])) & set(NUMBER.findall(body))):
        number = rng.choice(numbers)
        wrong_number = number[:-1] + rng.choice("0123456789".replace(number[-1], ""))
        bodies.append(NUMBER.sub(lambda match: wrong_number if match[0] == number else match[0], body))
    if operators := list(OPERATOR.finditer(body)):
        operator = rng.choice(operators)
        wrong_operator = rng.choice("+-*/".replace(operator[0].replace("x", "*"), ""))
        bodies.append(body[: operator.start()] + wrong_operator + body[operator.end() :])
    candidates = [
        "\n".join([*(extract_arithmetic(line) or line if rng.random() < 0.25 else line for line in lines), final_line])
        for lines in map(str.splitlines, bodies)
    ]
    return {"prompt": pair["prompt"], "candidates": candidates, "correct": [True] + [False] * (len(bodies) - 1)}


def write_variant_files(pairs_path: Path, output_directory: Path) -> None:
    """Write variant_pairs.jsonl and selection.jsonl to `output_directory`."""
    pairs, rng = list(read_dataset(pairs_path)), random.Random(0)
    arithmetic_pairs = [pair | {"response": extract_arithmetic(pair["response"])} for pair in pairs]
    write_jsonl(output_directory / "variant_pairs.jsonl", pairs + arithmetic_pairs)
    held_out_pairs = (pair for pair in pairs if is_validation_text(pair["prompt"].encode(), SELECTION_HOLDOUT))
    write_jsonl(output_directory / "selection.jsonl", (build_selection_row(pair, rng) for pair in held_out_pairs))


def find_word_pairs(text: str) -> set[tuple[str, str]]:
    """Return the pairs of adjacent words of `text`, in lower case."""
    return set(pairwise(WORD.findall(text.lower())))


def mask_tokens(tokens: Sequence[Token], question: str, spans: Iterable[tuple[int, int]]) -> FloatArray:
    """Return 1 for each of the `tokens` of `question` that overlaps one of the character `spans`, and otherwise 0."""
    indices = {index for span in spans for index in range(*span)}
    lengths = [len(token.text) for token in tokens]
    offsets = accumulate(lengths, initial=len(question) - sum(lengths))  # a tokenizer may prepend a space
    return np.array([not indices.isdisjoint(range(*token_span)) for token_span in pairwise(offsets)], float)


def compute_variant_scores(
    question: str, candidates: Sequence[str], scored_tokens: Sequence[Sequence[Token]]
) -> dict[str, FloatArray]:
    """Return each variant's score of each candidate.

    `scored_tokens` has the tokens of `question` given each candidate, and then given each candidate's arithmetic.
    """
    logprobs = np.array([[token.logprob for token in tokens] for tokens in scored_tokens])
    given_solution, given_arithmetic = np.split(logprobs, 2)
    copied_pairs = [find_word_pairs(question) & find_word_pairs(candidate) for candidate in candidates]
    # All candidates share one mask. With its own, a candidate would gain by copying, from having fewer tokens scored.
    copied_spans = (
        (left.start(), right.end())
        for left, right in pairwise(WORD.finditer(question))
        if any((left[0].lower(), right[0].lower()) in pairs for pairs in copied_pairs)
    )
    is_copied = mask_tokens(scored_tokens[0], question, copied_spans)
    is_number = mask_tokens(scored_tokens[0], question, (match.span() for match in NUMBER.finditer(question)))
    numbers = set(NUMBER.findall(question))
    return {
        WHOLE_QUESTION: given_solution.sum(1),
        "numbers": given_solution @ is_number,
        "words that no candidate copies": given_solution @ (1 - is_copied),
        "whole question, given the arithmetic": given_arithmetic.sum(1),
        "numbers, given the arithmetic": given_arithmetic @ is_number,
        COPIED_PAIRS: np.array([len(pairs) for pairs in copied_pairs], float),
        "no model: numbers used": np.array([len(numbers & set(NUMBER.findall(text))) for text in candidates], float),
    }


def score_rows(lm: LanguageModel, rows: Sequence[Row]) -> tuple[list[Row], dict[str, list[FloatArray]]]:
    """Return the `rows` whose candidates all fit the context length of `lm`, and each variant's scores of them."""
    scored_rows, scores = [], defaultdict[str, list[FloatArray]](list)
    separator = lm.prompt_format.sft_format.separator  # the reward uses it even if `lm` is not fine-tuned
    with track_progress("questions", len(rows)) as advance:
        for batch in batched(rows, BATCH_SIZE):
            items = []
            for row in batch:
                question = extract_question(row["prompt"])
                texts = [*row["candidates"], *map(extract_arithmetic, row["candidates"])]
                givens = [attach_separator(text, separator, "reverse") for text in texts]
                if givens and all(lm.can_score([question] * len(givens), givens)):
                    items.append((row, question, givens))
            questions = [question for _, question, givens in items for _ in givens]
            results = iter(lm.token_logprobs(questions, [given for _, _, givens in items for given in givens]))
            for row, question, givens in items:
                scored_rows.append(row)
                scored_tokens = [next(results) for _ in givens]
                for name, values in compute_variant_scores(question, row["candidates"], scored_tokens).items():
                    scores[name].append(values)
            advance(len(batch))
    return scored_rows, dict(scores)


def center_by_question(values: Iterable[FloatArray]) -> FloatArray:
    """Return the concatenation of `values`, each less its mean."""
    return np.concatenate([question_values - question_values.mean() for question_values in values])


def format_variant_table(rows: Sequence[Row], scores: dict[str, list[FloatArray]]) -> str:
    """Return a Markdown table of each variant's accuracy, and its correlations within a question."""
    questions = [GradedQuestion.from_row(row) for row in rows]
    copying = center_by_question(scores[COPIED_PAIRS])
    correctness = center_by_question(question.is_correct for question in questions)
    slope = center_by_question(scores[WHOLE_QUESTION]) @ copying / max(copying @ copying, 1e-9)  # uses no labels
    residuals = [
        total - slope * count for total, count in zip(scores[WHOLE_QUESTION], scores[COPIED_PAIRS], strict=True)
    ]
    table = []
    for name, values in (scores | {f"whole question, less {slope:.1f} nats a copied pair": residuals}).items():
        rescored_questions = [
            replace(question, reward_terms={"candidates": row["candidates"], "reverse_logprob": terms.tolist()})
            for question, row, terms in zip(questions, rows, values, strict=True)
        ]
        methods = {entry["method"]: entry for entry in build_accuracy_report(rescored_questions, 1)["methods"]}
        correlations = [stats.pearsonr(center_by_question(values), other).statistic for other in (copying, correctness)]
        table.append(
            [
                name,
                format_interval(methods["reverse term"], "accuracy"),
                format_interval(methods["reverse term"], "gain", "+"),
                f"{100 * methods['weighted vote']['accuracy']:.1f}",
                *(f"{correlation:.2f}" for correlation in correlations),
            ]
        )
    table += [[name, format_interval(methods[name], "accuracy")] for name in ("random pick", "majority vote", "oracle")]
    headers = [f"{len(rows):,} questions", "% correct", "gain over random", "weighted vote", "r, copying", "r, correct"]
    return tabulate(table, headers, "github", disable_numparse=True)


def measure_variants(model_path: Path, candidates_path: Path) -> str:
    """Return the table of the reverse model at `model_path` on the rows of `candidates_path`."""
    rows = [parse_candidate_row(row) for row in read_dataset(candidates_path)]
    if not all("correct" in row or row.get("answer") is not None for row in rows):
        raise SystemExit(f"every row of {candidates_path} needs `correct` or `answer`")
    if (lm := ledom.load(model_path)).direction != "reverse":
        raise SystemExit(f"{model_path} is a {lm.direction} model, not a reverse model")
    scored_rows, scores = score_rows(lm, rows)
    if not scored_rows:
        raise SystemExit(f"no row of {candidates_path} fits the context length of {lm.context} tokens")
    if skipped_count := len(rows) - len(scored_rows):
        log.warning(f"{skipped_count:,} row(s) are skipped: they have no candidates, or exceed {lm.context} tokens")
    return format_variant_table(scored_rows, scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, names in ("prepare", ["pairs", "output_directory"]), ("measure", ["model", "candidates"]):
        subparser = commands.add_parser(command)
        for name in names:
            subparser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if arguments.command == "prepare":
        write_variant_files(arguments.pairs, arguments.output_directory)
    else:
        print(measure_variants(arguments.model, arguments.candidates))


if __name__ == "__main__":
    main()
