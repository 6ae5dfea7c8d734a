"""Generates word problems for `ledom questions`, and checks generated pairs without a model.

    python tools/word_problems.py generate word-problems     # writes train.jsonl and answers.jsonl
    python tools/word_problems.py check pairs.jsonl

No solution in answers.jsonl occurs in train.jsonl.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path

NAMES = "Mia", "Tom", "Ann", "Sam", "Lee", "Eva"
ITEMS = "books", "cards", "stones", "coins", "apples", "eggs"
VERBS = {"+": ("finds", "buys", "wins"), "-": ("loses", "sells", "drops")}


def build_problems() -> dict[str, list[str]]:
    """Return every solution, with all the questions that it solves."""
    problems = {}
    for name, item, left, operator, right in product(NAMES, ITEMS, range(2, 10), VERBS, range(2, 10)):
        if (result := left + right if operator == "+" else left - right) > 0:
            solution = f"{name} has {left} {operator} {right} = {result} {item}.\n#### {result}"
            problems[solution] = [
                f"{name} has {left} {item} and {verb} {right}. How many are there now?" for verb in VERBS[operator]
            ]
    return problems


def write_files(directory: Path, answer_count: int = 300) -> None:
    """Write `answer_count` solutions to answers.jsonl, and the pairs of all other solutions to train.jsonl."""
    problems = build_problems()
    solutions = random.Random(0).sample(list(problems), len(problems))
    answers = [{"answer": solution} for solution in solutions[:answer_count]]
    pairs = [
        {"prompt": text, "response": solution} for solution in solutions[answer_count:] for text in problems[solution]
    ]
    directory.mkdir(parents=True, exist_ok=True)
    for name, rows in ("answers", answers), ("train", pairs):
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def check_pairs(path: Path) -> None:
    """Print how many pairs in `path` have a question with the right answer, and how many are entirely correct."""
    problems, pairs = build_problems(), [json.loads(line) for line in path.read_text().splitlines()]
    results = {question: solution.split()[-1] for solution in problems for question in problems[solution]}
    same_result_count = sum(results.get(pair["prompt"]) == pair["response"].split()[-1] for pair in pairs)
    correct_count = sum(pair["prompt"] in problems[pair["response"]] for pair in pairs)
    print(f"{len(pairs)} pairs: {same_result_count} have the right final answer, {correct_count} are entirely correct")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["generate", "check"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    (write_files if arguments.command == "generate" else check_pairs)(arguments.path)
