"""Formats the arithmetic problems as text, and evaluates a language model on them in context."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean

from ledom.checkpoint.loader import open_any_model
from ledom.checkpoint.resolve import compute_model_fingerprint, resolve_model_directory
from ledom.direction import is_prompt_on_right
from ledom.inference.loader import load_on_devices
from ledom.inference.sampling import SamplingParams
from ledom.lab.arithmetic.problems import ProblemSet, generate_problems
from ledom.lab.arithmetic.solver import Problem
from ledom.lab.config import ArithmeticSweepOptions, ArithmeticTrialConfig
from ledom.lab.curse.people import generate_pseudowords
from ledom.lab.sweep.grid import Sweep
from ledom.lab.sweep.runner import hash_json
from ledom.lab.sweep.summary import TrialResult, build_trial_labels
from ledom.reward.grading.grader import grade_answers
from ledom.reward.models import RewardModelConfig, encode_forward_prompt
from ledom.utils.files import write_atomically
from ledom.utils.locks import hold_file_lock
from ledom.utils.logging import log
from ledom.utils.rows import Row

_INSTRUCTION = "End with the number."


def format_problems(problem_set: ProblemSet, seed: int) -> list[Row]:
    """Return a row of `kind`, `prompt`, `ending` and `answer` for each problem. `ledom solve` can read these rows."""
    rng = random.Random(seed)
    return [
        {"kind": kind} | _format_problem(problem, rng)
        for kind, problems in problem_set.groups.items()
        for problem in problems
    ]


def _format_problem(problem: Problem, rng: random.Random) -> Row:
    variables = sorted({variable for equation in problem.sums for variable in equation})
    names = generate_pseudowords(len(variables), rng)
    phrases = {variable: f"{name}'s number" for variable, name in zip(variables, names, strict=True)}
    facts = [f"{phrases[variable]} is {value}." for variable, value in problem.known_values.items()]
    facts += [f"{phrases[left]} plus {phrases[right]} equals {phrases[total]}." for left, right, total in problem.sums]
    rng.shuffle(facts)
    text, target = " ".join(facts), phrases[problem.target]
    return {"prompt": f"{text} What is {target}?", "ending": f" is {target}. {text}", "answer": problem.answer}


def evaluate_in_context(sweep: Sweep[ArithmeticTrialConfig, ArithmeticSweepOptions]) -> Iterator[TrialResult]:
    """Write each distinct problem set of `sweep` as text. If `in_context` is set, yield that model's result on each."""
    options, configs = sweep.options, list({config.extract_problem_config(): None for config in sweep.trials})
    problem_sets = [format_problems(generate_problems(config), config.seed) for config in configs]
    model_directory = options.in_context and resolve_model_directory(options.in_context, allow_any_architecture=True)
    model_fingerprint = model_directory and compute_model_fingerprint(model_directory)
    (text_directory := sweep.output_directory / "text").mkdir(parents=True, exist_ok=True)
    for label, config, rows in zip(build_trial_labels(configs, "design"), configs, problem_sets, strict=True):
        stem = f"{options.scale}-seed-{config.seed}-{hash_json(rows)[:8]}"
        _write_rows(text_directory / f"{stem}.jsonl", rows)
        if model_directory:
            generation_args = sweep.trials[0].precision, options.max_new_tokens
            answers_path = text_directory / f"{stem}-answered-{hash_json(model_fingerprint, generation_args)[:8]}.jsonl"
            if not answers_path.exists():
                _write_rows(answers_path, _generate_answers(rows, model_directory, options.device, *generation_args))
            log.info(f"The answers of {options.in_context} are in {answers_path}")
            answered_rows = list(map(json.loads, answers_path.read_bytes().splitlines()))
            yield label | {"design": "in_context"}, config.seed, _compute_metrics(answered_rows)


def _generate_answers(
    rows: list[Row], model_directory: Path, device: str, precision: str, max_new_tokens: int
) -> list[Row]:
    """Return `rows` with a graded greedy `response`, which is None if the prompt exceeds the context length.

    A forward model continues `prompt`. A reverse model generates the text that precedes `ending`.
    """
    model = open_any_model(model_directory).with_direction("forward")
    lm = load_on_devices(model, device, precision)
    if is_prompt_on_right(lm.direction):
        prompts = [lm.encode_pair("0", row["ending"])[0] for row in rows]
    else:
        chat_template = RewardModelConfig(None).open_chat_template(model)
        prompts = [encode_forward_prompt(lm.prompt_format, chat_template, _INSTRUCTION, row["prompt"]) for row in rows]
    valid_prompts = {index: prompt_ids for index, prompt_ids in enumerate(prompts) if len(prompt_ids) < lm.context}
    with closing(lm.executor):
        greedy_params = SamplingParams(max_new_tokens, 0.0, None, 1.0, None)
        stopping_criteria = lm.build_stopping_criteria([], lm.direction)
        outputs = lm.generate_from_ids(list(valid_prompts.values()), greedy_params, stopping_criteria, 1)
    texts = {
        index: lm.build_completion(output, True, []).text for index, output in zip(valid_prompts, outputs, strict=True)
    }
    return [
        row
        | {"response": texts.get(index), "is_right": index in texts and grade_answers([texts[index]], row["answer"])[0]}
        for index, row in enumerate(rows)
    ]


def _compute_metrics(rows: list[Row]) -> dict[str, float]:
    metrics = defaultdict(list)
    for row in rows:
        metrics[f"{row['kind']}_accuracy"].append(row["is_right"])
        metrics[f"{row['kind']}_too_long"].append(row["response"] is None)
    if too_long_count := sum(row["response"] is None for row in rows):
        log.warning(
            f"{too_long_count} of {len(rows)} problems exceed the model's context length and count as incorrect"
        )
    return {key: fmean(values) for key, values in metrics.items()}


def _write_rows(path: Path, rows: list[Row]) -> None:
    with hold_file_lock(path.with_name(".lock")):  # jobs for other designs write the same problems
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
