"""Tests the ring-sum task and the variants of the reverse term, which docs/results/reward-results.md measures."""

import random

import numpy as np
import pytest

import ledom
import reward_variants
import ring_sums
from helpers import parse_jsonl, write_rows
from ledom.data.loading.sft import SFTDataset
from ledom.inference.language_model import Token
from ledom.reward.grading.grader import grade_answers
from ledom.run.config import load_config
from ledom.tokenizer.loader import open_tokenizer


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("task") / "ring-sums"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(ring_sums.PROBLEM_COUNTS, "train", 1000)
        ring_sums.write_task(directory, restates_question=False)
    return directory


def read_split(directory, name):
    return parse_jsonl((directory / f"{name}.jsonl").read_text())


@pytest.mark.slow
def test_each_step_is_the_solution_of_its_linear_system(task_directory):
    matrix = np.eye(7) + np.roll(np.eye(7), 1, axis=1)
    for row in read_split(task_directory, "test"):
        solutions = [np.linalg.solve(matrix, [*map(int, sums)]) for sums in row["prompt"].split()]
        rings = ["".join(str(round(digit)) for digit in solution) for solution in solutions]
        assert row["response"].splitlines() == [*rings, f"\\boxed{{{row['answer']}}}"]
        assert row["answer"] == "".join(ring[0] for ring in rings)


@pytest.mark.slow
@pytest.mark.parametrize("names", [("train", "dev"), ("train", "test"), ("dev", "test")])
def test_splits_share_no_ring_even_rotated_or_reflected(task_directory, names):
    first_rings, second_rings = (
        {ring for row in read_split(task_directory, name) for ring in row["response"].splitlines()[:-1]}
        for name in names
    )
    variants = {
        (text * 2)[start : start + 7] for ring in first_rings for text in (ring, ring[::-1]) for start in range(7)
    }
    assert variants & second_rings == set()


@pytest.mark.slow
def test_shipped_config_skips_no_pair(task_directory, monkeypatch):
    monkeypatch.chdir(task_directory.parent)
    config = load_config("ring-sums")
    assert SFTDataset(config, open_tokenizer(config.data.pairs.tokenizer)).skipped_counts == {}


@pytest.mark.slow
def test_grader_distinguishes_answers_with_leading_zeros():
    responses = [f"0112343\n\\boxed{{{answer}}}" for answer in ("0302", "3020", "0032")]
    assert grade_answers(responses, "0302") == [True, False, False]


def test_variant_scores_match_a_hand_computed_case():
    texts = [" Ann", " has", " 1", "2", " red", " pens"]  # with a tokenizer's prefix space
    scored_tokens = [
        [Token(0, text, -scale * 2.0**index) for index, text in enumerate(texts)] for scale in (1, 10, 100, 1000)
    ]
    scores = reward_variants.compute_variant_scores("Ann has 12 red pens", ["ann has 2", "has 12 red"], scored_tokens)
    assert {name: values.tolist() for name, values in scores.items()} == {
        "whole question": [-63, -630],
        "numbers": [-12, -120],
        "words that no candidate copies": [-32, -320],
        "whole question, given the arithmetic": [-6300, -63000],
        "numbers, given the arithmetic": [-1200, -12000],
        "no model: word pairs copied": [1, 2],
        "no model: numbers used": [0, 1],
    }


def test_selection_row_has_one_correct_candidate_and_three_corruptions():
    pair = {"prompt": "Ann has 3 pens at $1,200.", "response": "She pays 3 x $1,200 = $3,600.\nThe answer is 3600"}
    row = reward_variants.build_selection_row(pair, random.Random(0))
    arithmetic = [reward_variants.extract_arithmetic(candidate) for candidate in row["candidates"]]
    assert row["correct"] == [text == "3 x 1,200 = 3,600\n3600" for text in arithmetic] == [True, False, False, False]


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")  # a constant score has no correlation
def test_whole_question_variant_equals_the_reverse_term(trained, tmp_path):
    row = {"prompt": "Day 1: the cat", "candidates": ["Day 1 + 2", "the dog"], "correct": [True, False]}
    overlong_row = row | {"candidates": ["Day 1 + 2", "the dog " * 500]}
    scored_rows, scores = reward_variants.score_rows(ledom.load(trained["reverse"]), [overlong_row, row])
    (expected,) = ledom.reverse_reward(trained["reverse"]).rank([row])
    assert scored_rows == [row]
    assert scores["whole question"][0] == pytest.approx(expected["reverse_logprob"], abs=1e-3)

    table = reward_variants.measure_variants(trained["reverse"], write_rows(tmp_path / "rows.jsonl", [row, row]))
    accuracy_cell = table.splitlines()[2].split("|")[2].strip()
    assert accuracy_cell.startswith("100.0" if expected["best"] == 0 else "0.0")
