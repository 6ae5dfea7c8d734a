"""Runs best-of-N sampling and step-level beam search, for a batch of questions on one device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from ledom.inference.executors import LocalExecutor
from ledom.inference.generation import Engine, run_requests
from ledom.inference.sampling import SamplingParams
from ledom.reward.formula import compute_reward, rank_candidates
from ledom.reward.models import Prompt
from ledom.reward.rerank import ReverseReward
from ledom.utils.rows import Row

HypothesisState = Literal["active", "finished", "truncated"]
_BOXED_ANSWER = re.compile(r"\\boxed\s*\{\s*[^\s}]")


@dataclass(frozen=True)
class SearchConfig:
    """The options of `ledom solve`. `sample_count` is for best-of-N, and the fields after it are for beam search."""

    strategy: Literal["best-of-n", "beam"]
    sampling: SamplingParams  # max_new_tokens limits the solution, not one step
    sample_count: int = 64
    beam_width: int = 4
    expansion_count: int = 3
    step_separator: str = "\n\n"
    max_steps: int = 40

    @property
    def sequences_per_question(self) -> int:
        """The number of sequences that one question adds to a generation batch."""
        return self.beam_width * self.expansion_count if self.strategy == "beam" else self.sample_count + 1


@dataclass(frozen=True)
class Hypothesis:
    """A partial or complete solution to one question."""

    question_index: int
    prompt_ids: list[int]
    token_ids: tuple[int, ...] = ()
    text: str = ""
    state: HypothesisState = "active"
    forward_logprob: float = 0.0
    reverse_logprob: float | None = None


_Expansion = tuple[Hypothesis, int | None]  # a parent and a sample index, which is None for greedy decoding


def search_solutions(questions: Sequence[Prompt], config: SearchConfig, reward: ReverseReward) -> list[Row]:
    """Return a row for each question, in the output format of `ledom rerank`, with the `greedy` solution added."""
    searcher = _Searcher(questions, config, reward)
    greedy, hypotheses = searcher.run_beam_search() if config.strategy == "beam" else searcher.run_best_of_n()
    rows = []
    for index, question in enumerate(questions):
        candidates = [hypothesis for hypothesis in hypotheses if hypothesis.question_index == index]
        row = {
            "prompt": question,
            "strategy": config.strategy,
            "greedy": greedy[index].text,
            "candidates": [candidate.text for candidate in candidates],
            "finished": [candidate.state == "finished" for candidate in candidates],
            "forward_logprob": [candidate.forward_logprob for candidate in candidates],
            "reverse_logprob": [candidate.reverse_logprob for candidate in candidates],
        }
        rows.append(rank_candidates(row, reward.reverse_weight))
    return rows


def select_best_hypotheses(hypotheses: Sequence[Hypothesis], count: int, reverse_weight: float) -> list[Hypothesis]:
    """Return up to `count` of `hypotheses` in descending order of reward.

    Forward log-probabilities are normalized to the mean length, because their sums would favour the shortest step.
    """
    mean_length = fmean([len(hypothesis.token_ids) for hypothesis in hypotheses] or [0])
    sort_keys = []
    for index, hypothesis in enumerate(hypotheses):
        normalized_logprob = hypothesis.forward_logprob / len(hypothesis.token_ids) * mean_length
        if (score := compute_reward(normalized_logprob, hypothesis.reverse_logprob, reverse_weight)) is not None:
            sort_keys.append((-score, index))
    return [hypotheses[index] for _, index in sorted(sort_keys)[:count]]


class _Searcher:
    def __init__(self, questions: Sequence[Prompt], config: SearchConfig, reward: ReverseReward) -> None:
        generator = reward.forward_generator
        assert reward.reverse_scorer and generator
        self.questions, self.config, self.reverse_weight = questions, config, reward.reverse_weight
        self.reverse_scorer, self.lm = reward.reverse_scorer, generator.lm
        assert isinstance(self.lm.executor, LocalExecutor)
        self.engine: Engine = self.lm.executor.model.engine
        self.roots = [Hypothesis(index, generator.encode_prompt(question)) for index, question in enumerate(questions)]

    def run_best_of_n(self) -> tuple[list[Hypothesis], list[Hypothesis]]:
        """Return the greedy solutions and the sampled solutions."""
        sampled = [(root, sample_index) for root in self.roots for sample_index in range(self.config.sample_count)]
        hypotheses = self._extend_hypotheses([*self._get_greedy_expansions(), *sampled])
        return hypotheses[: len(self.roots)], self._add_reverse_logprobs(hypotheses[len(self.roots) :])

    def run_beam_search(self) -> tuple[list[Hypothesis], list[Hypothesis]]:
        """Return the greedy solutions and the final beams. A selected hypothesis that has finished keeps its slot."""
        config, beams, results = self.config, self.roots, list[Hypothesis]()
        for step in range(1, config.max_steps + 1):
            expansion_count = config.sequences_per_question if step == 1 else config.expansion_count
            expansions = [(beam, sample_index) for beam in beams for sample_index in range(expansion_count)]
            children = self._extend_hypotheses(expansions, config.step_separator)
            children = list({(child.question_index, child.text, child.state): child for child in children}.values())
            children = self._add_reverse_logprobs(children)
            beams = []
            for question_index in sorted({child.question_index for child in children}):
                candidates = [child for child in children if child.question_index == question_index]
                free_slots = config.beam_width - sum(result.question_index == question_index for result in results)
                eligible = [child for child in candidates if child.text and child.state != "truncated"]
                if step == config.max_steps:  # active hypotheses can no longer finish
                    eligible = [child for child in eligible if child.state == "finished"] or eligible
                best = select_best_hypotheses(eligible, free_slots, self.reverse_weight)
                # If none is eligible, fill the slots with ineligible ones, so that every question has a candidate.
                for child in best or sorted(candidates, key=lambda child: child.state != "finished")[:free_slots]:
                    if best and child.state == "active" and step < config.max_steps:
                        beams.append(child)
                    else:
                        results.append(child)
            if not beams:
                break
        return self._extend_hypotheses(self._get_greedy_expansions()), results

    def _get_greedy_expansions(self) -> list[_Expansion]:
        return [(root, None) for root in self.roots]

    def _extend_hypotheses(self, expansions: Sequence[_Expansion], step_separator: str = "") -> list[Hypothesis]:
        """Return each parent extended through the next `step_separator`, or to its end if that is empty."""
        sampling = self.config.sampling
        stopping_criteria = self.lm.build_stopping_criteria([step_separator] if step_separator else [], "forward")
        stopping_criteria = replace(stopping_criteria, ignores_leading_whitespace=True)
        requests = []
        for parent, sample_index in expansions:
            params = sampling.limit_tokens(sampling.max_new_tokens - len(parent.token_ids))
            params = replace(params, temperature=0.0) if sample_index is None else params
            (request,) = self.lm.build_requests([[*parent.prompt_ids, *parent.token_ids]], params, stopping_criteria)
            requests.append(replace(request, sample_index=sample_index or 0, extends_output=bool(parent.token_ids)))
        outputs = run_requests(self.engine, requests)
        children = []
        for (parent, _), output in zip(expansions, outputs, strict=True):
            token_ids = (*parent.token_ids, *output.token_ids)
            text = self.lm.tokenizer.decode(list(token_ids), is_continuation=True).strip()
            is_step_end = output.finish_reason == "stop"
            is_finished = output.finish_reason == "end" or (is_step_end and _BOXED_ANSWER.search(text))
            can_continue = is_step_end and len(token_ids) < sampling.max_new_tokens
            children.append(
                Hypothesis(
                    parent.question_index,
                    parent.prompt_ids,
                    token_ids,
                    text,
                    state="finished" if is_finished else "active" if can_continue else "truncated",
                    forward_logprob=parent.forward_logprob + sum(output.logprobs),
                )
            )
        return children

    def _add_reverse_logprobs(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        pairs = [
            (self.questions[hypothesis.question_index], hypothesis.text) for hypothesis in hypotheses if hypothesis.text
        ]
        logprobs = iter(self.reverse_scorer.compute_logprobs(pairs))
        return [
            replace(hypothesis, reverse_logprob=next(logprobs) if hypothesis.text else None)
            for hypothesis in hypotheses
        ]
