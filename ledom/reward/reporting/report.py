"""Compares the accuracy of the reward with that of its baselines, with confidence intervals."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy import stats
from tabulate import tabulate

from ledom.reward.reporting.accuracy import FloatArray, GradedQuestion, SubsetMask

LAMBDAS = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0]
TEMPERATURES = [1000.0, 30.0, 10.0, 3.0, 1.0]  # in nats
FORWARD_METHOD, RANDOM_METHOD = "forward likelihood", "random pick"

SelectionMethod = Callable[[int, SubsetMask], float]  # (question_index, subsets) -> accuracy


def build_accuracy_report(questions: Sequence[GradedQuestion], reverse_weight: float) -> dict[str, Any]:
    """Return the report that `--json` prints: each method's accuracy and paired gain, and curves over N and lambda."""
    has_forward = any("forward_logprob" in question.reward_terms for question in questions)
    # In this order, cross-validation breaks ties in favour of the lambda nearest to `reverse_weight`.
    lambdas = sorted(LAMBDAS, key=lambda weight: abs(weight - reverse_weight)) if has_forward else [1.0]
    evaluate = partial(_evaluate_method, questions)

    def bind_method(rule: Callable[..., float], *hyperparameters: float) -> SelectionMethod:
        return lambda index, subsets: rule(questions[index], subsets, *hyperparameters)

    def cross_validate[Point: tuple[float, ...]](
        rule: Callable[..., float], grid: list[Point]
    ) -> tuple[SelectionMethod, list[Point]]:
        """Select a point of `grid` for the even-indexed questions on the odd-indexed ones, and vice versa."""
        accuracies = np.array([evaluate(bind_method(rule, *point)) for point in grid])
        best_points = [grid[accuracies[:, 1 - fold :: 2].sum(1).round(9).argmax()] for fold in (0, 1)]
        return lambda index, subsets: rule(questions[index], subsets, *best_points[index % 2]), best_points

    selected_points: dict[str, Any] = {}
    methods = {RANDOM_METHOD: bind_method(GradedQuestion.evaluate_random_choice)}
    if has_forward:
        methods[FORWARD_METHOD] = bind_method(GradedQuestion.evaluate_reward, 0)
    methods["reverse term"] = bind_method(GradedQuestion.evaluate_reward, 1)
    if has_forward:
        methods[f"reward, lambda {reverse_weight:g}"] = bind_method(GradedQuestion.evaluate_reward, reverse_weight)
        methods["reward, lambda from the other half"], selected_points["reward"] = cross_validate(
            GradedQuestion.evaluate_reward, [*product(lambdas)]
        )
    methods["majority vote"] = bind_method(GradedQuestion.evaluate_majority_vote)
    methods["weighted vote"], selected_points["vote"] = cross_validate(
        GradedQuestion.evaluate_weighted_vote, [*product(lambdas, TEMPERATURES)]
    )
    methods["oracle"] = bind_method(GradedQuestion.evaluate_oracle)

    results = {name: evaluate(method) for name, method in methods.items()}
    if all(question.is_greedy_correct is not None for question in questions):
        results = {"greedy": np.array([question.is_greedy_correct for question in questions], float)} | results
    is_beam_search = any(question.is_beam_search for question in questions)
    baseline = "greedy" if is_beam_search and "greedy" in results else FORWARD_METHOD if has_forward else RANDOM_METHOD
    max_candidates = max(len(question.is_correct) for question in questions)
    subset_sizes = sorted({max_candidates, *(2**exponent for exponent in range(max_candidates.bit_length()))})
    curves = {name: [evaluate(method, size).mean() for size in subset_sizes] for name, method in methods.items()}
    return {
        "questions": len(questions),
        "lambda": reverse_weight if has_forward else 1.0,
        "baseline": baseline,
        "methods": [
            {"method": name, **_summarize_accuracy(accuracies), **_summarize_gain(accuracies - results[baseline])}
            for name, accuracies in results.items()
        ],
        "chosen": selected_points,
        "among_survivors": is_beam_search,
        "by_n": {"n": subset_sizes} | curves,
        "by_lambda": [
            {"lambda": weight, **_summarize_accuracy(evaluate(bind_method(GradedQuestion.evaluate_reward, weight)))}
            for weight in sorted(lambdas)
        ],
    }


def format_accuracy_report(report: dict[str, Any]) -> str:
    """Return `report` as a Markdown table, followed by the cross-validated hyperparameters."""
    baseline = report["baseline"]
    rows = [
        [
            row["method"],
            format_interval(row, "accuracy"),
            "" if row["method"] == baseline else format_interval(row, "gain", "+"),
        ]
        for row in report["methods"]
    ]
    headers = [f"{report['questions']:,} questions", "% correct (95% interval)", f"paired gain over {baseline}"]
    descriptions = {"reward": "reward's lambda", "vote": "weighted vote's lambda, temperature"}
    notes = [
        f"The {descriptions[key]}, by two-fold cross-validation: "
        + " and ".join(", ".join(f"{value:g}" for value in point) for point in points)
        for key, points in report["chosen"].items()
    ]
    if report["among_survivors"]:
        notes.append("Every method except greedy selects among the final beams, which the reward has already filtered.")
    return "\n".join([tabulate(rows, headers, "github", disable_numparse=True), "", *notes])


def format_interval(row: dict[str, Any], key: str, sign: str = "") -> str:
    """Return the `accuracy` or `gain` of a report's `row` and its interval, in percent. `sign` is a format option."""
    low, high = row[f"{key}_interval"]
    return f"{100 * row[key]:{sign}.1f} ({100 * low:{sign}.1f} to {100 * high:{sign}.1f})"


def _evaluate_method(
    questions: Sequence[GradedQuestion], method: SelectionMethod, subset_size: int = 2**31
) -> FloatArray:
    """Return the accuracy of `method` on each question, given `subset_size` candidates (by default all of them)."""
    rng = np.random.default_rng(0)  # every method gets the same subsets
    return np.array(
        [method(index, question.sample_subsets(subset_size, rng)) for index, question in enumerate(questions)]
    )


def _summarize_accuracy(accuracies: FloatArray) -> dict[str, Any]:
    """Return the mean and its Wilson interval, which is valid for few questions and conservative for averaged ties."""
    mean, shrinkage = float(accuracies.mean()), stats.norm.ppf(0.975) ** 2 / len(accuracies)  # shrinkage = z^2 / n
    center, margin = mean + shrinkage / 2, math.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4)
    return {
        "accuracy": mean,
        "accuracy_interval": [max(0, center - margin) / (1 + shrinkage), (center + margin) / (1 + shrinkage)],
    }


def _summarize_gain(differences: FloatArray) -> dict[str, Any]:
    """Return the mean of the paired `differences` and its 95% Student's t interval."""
    gain, question_count = float(differences.mean()), len(differences)
    margin = stats.t.ppf(0.975, question_count - 1) * stats.sem(differences) if question_count > 1 else 2
    return {"gain": gain, "gain_interval": [max(gain - margin, -1), min(gain + margin, 1)]}
