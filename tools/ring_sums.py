"""Generates the ring-sum task of docs/results/reward-results.md, on which checking is easier than solving.

    python tools/ring_sums.py ring-sums

A ring is a cycle of seven digits from 0 to 4. A question gives the sums of the adjacent digits of four rings: 2423000
has the sums 6653002. A solution has one ring in each step, and the answer is the first digit of each ring.
A sum depends on two digits. A first digit depends on all seven sums: it is half of their alternating sum.

Writes train.jsonl, dev.jsonl, test.jsonl and tok.model. No ring occurs in two splits, even rotated or reflected.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from gsm8k_files import write_jsonl
from ledom.data.corpus.discovery import find_input_files
from ledom.data.corpus.records import TextExtractionConfig
from ledom.data.prepare.tokenizer_corpus import train_tokenizer

DIGITS = "01234"  # every sum is one digit
RING_LENGTH = 7  # odd, so that the sums determine the ring
RINGS_PER_PROBLEM = 4
SPLIT_WEIGHTS = {"train": 8, "dev": 1, "test": 1}  # relative numbers of rings
PROBLEM_COUNTS = {"train": 40_000, "dev": 300, "test": 200}
VOCAB_SIZE = 281  # the most that SentencePiece finds in the responses, and below the minimum of `ledom tokenizer`


def compute_sums(ring: str) -> str:
    """Return the sum of each digit of `ring` and its successor."""
    return "".join(str(int(left) + int(right)) for left, right in zip(ring, ring[1:] + ring[0], strict=True))


def build_problem(rings: Sequence[str], restates_question: bool) -> dict[str, str]:
    """Return a row that both `data.pairs` and `ledom solve` read."""
    question, answer = " ".join(map(compute_sums, rings)), "".join(ring[0] for ring in rings)
    steps = [question, *rings] if restates_question else rings
    return {"prompt": question, "response": "\n".join([*steps, f"\\boxed{{{answer}}}"]), "answer": answer}


def split_rings(rng: random.Random) -> dict[str, list[str]]:
    """Assign every ring to a split, together with its rotations and reflections."""
    equivalence_classes = defaultdict[str, list[str]](list)
    for ring in map("".join, product(DIGITS, repeat=RING_LENGTH)):
        variants = (text[shift:] + text[:shift] for text in (ring, ring[::-1]) for shift in range(RING_LENGTH))
        equivalence_classes[min(variants)].append(ring)
    splits: dict[str, list[str]] = {name: [] for name in SPLIT_WEIGHTS}
    for rings in equivalence_classes.values():
        splits[rng.choices([*SPLIT_WEIGHTS], [*SPLIT_WEIGHTS.values()])[0]] += rings
    return splits


def write_task(output_directory: Path, restates_question: bool) -> None:
    """Write the three splits and the tokenizer to `output_directory`."""
    rng = random.Random(0)
    for name, rings in split_rings(rng).items():
        samples = (rng.choices(rings, k=RINGS_PER_PROBLEM) for _ in range(PROBLEM_COUNTS[name]))
        write_jsonl(
            output_directory / f"{name}.jsonl", (build_problem(sample, restates_question) for sample in samples)
        )
    files = find_input_files([output_directory / "train.jsonl"], keys=["response"])
    tokenizer_path = output_directory / "tok.model"
    train_tokenizer(files, tokenizer_path, VOCAB_SIZE, TextExtractionConfig("response"), sample_bytes=100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="a new directory")
    parser.add_argument("--restate", action="store_true", help="begin each solution with a copy of its question")
    arguments = parser.parse_args()
    if arguments.output_directory.exists():
        parser.error(f"output_directory {arguments.output_directory} already exists")
    write_task(arguments.output_directory, arguments.restate)


if __name__ == "__main__":
    main()
