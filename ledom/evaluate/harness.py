"""Adapters from `LanguageModel` to the `LM` interface of lm-evaluation-harness, one for each direction."""

import re
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from ledom.config.schema import EvalConfig
from ledom.errors import InputError
from ledom.evaluate.examples import (
    FewShotExample,
    build_choice_example,
    build_solved_example,
    has_row_description,
    render_prompt_template,
)
from ledom.evaluate.prompts import PaperPromptBuilder, build_posterior_pair
from ledom.evaluate.tasks import SAMPLING_GEN_KWARGS, Benchmark, uses_test_split_for_fewshot
from ledom.inference.generation import GenerationOutput, StoppingCriteria
from ledom.inference.language_model import LanguageModel
from ledom.inference.sampling import SamplingParams
from ledom.inference.scoring import score_continuations
from ledom.utils.logging import log
from ledom.utils.rows import Row

TokenPair = tuple[list[int], list[int]]  # (prompt, continuation), in model order
ExampleKey = tuple[str, int]  # (task name, doc_id)

# Metrics of a choice's own tokens or length, which the posterior protocol lacks because it scores the question.
_CHOICE_METRIC_PATTERN = re.compile(r"_norm|^(acc_bytes|exact_match|likelihood)(_stderr)?(,|$)")


class ForwardHarnessLM(LM):
    """Evaluates a model on the harness's own prompts. `request_log` records each example's ids, in model order."""

    protocol = "forward"

    def __init__(self, lm: LanguageModel, config: EvalConfig) -> None:
        super().__init__()
        self.lm, self.config = lm, config
        self.request_log: dict[ExampleKey, list[dict[str, Any]]] = defaultdict(list)
        self.truncated_examples: set[ExampleKey] = set()

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = []
        for request in requests:
            prompt, continuation = self._encode_pair(request)
            pairs.append((self._truncate_prompt(request, prompt, len(continuation)), continuation))
            self._log_request(request, prompt_ids=pairs[-1][0], scored_ids=continuation)
        results = score_continuations(self.lm.executor, pairs)
        return [(scores.total_logprob, bool(scores.is_greedy.all())) for scores in results]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Score each text in the harness's disjoint windows. The last window's prompt extends to fill the context."""
        windows_per_text = [list(self._split_into_windows(request.args[0])) for request in requests]
        all_windows = [window for windows in windows_per_text for window in windows]
        results = iter(score_continuations(self.lm.executor, all_windows))
        return [sum(scores.total_logprob for scores in islice(results, len(windows))) for windows in windows_per_text]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        requests_by_options, texts = defaultdict(list), {}
        for request in {id(request): request for request in requests}.values():  # each occurs `repeats` times
            requests_by_options[repr(request.args[1]), request.repeats].append(request)
        for group in requests_by_options.values():
            gen_kwargs, repeats = normalize_gen_kwargs(group[0].args[1]), group[0].repeats
            sampling_params, until = self._build_sampling_params(gen_kwargs), list(filter(None, gen_kwargs["until"]))
            prompts = [
                self._truncate_prompt(request, self._encode_prompt(request), sampling_params.max_new_tokens + 1)
                for request in group
            ]
            stopping_criteria = self._build_stopping_criteria(until)
            all_outputs = iter(self.lm.generate_from_ids(prompts, sampling_params, stopping_criteria, repeats))
            for request, prompt in zip(group, prompts, strict=True):
                outputs = list(islice(all_outputs, repeats))
                texts[id(request)] = [self._decode_output(request, output, until) for output in outputs]
                for output in outputs:
                    self._log_request(
                        request, prompt_ids=prompt, generated_ids=output.token_ids, finish=output.finish_reason
                    )
        return [texts[id(request)].pop(0) for request in requests]

    def describe_requests(self, key: ExampleKey) -> list[dict[str, Any]]:
        """Return the example's entries of `request_log`, each with the text of its `prompt` in model order."""
        token_bytes = self.lm.tokenizer.token_bytes
        return [
            request | {"prompt": b"".join(token_bytes[i] for i in request["prompt_ids"]).decode(errors="replace")}
            for request in self.request_log[key]
        ]

    def remove_undefined_metrics(self, harness_output: dict[str, Any]) -> None:
        """Remove the metrics that have no meaning under `protocol` from the result of `evaluate`, in place."""
        if self.protocol != "posterior":
            return
        samples = list(chain.from_iterable(harness_output.get("samples", {}).values()))
        for sample in samples:
            for metric in list(filter(_CHOICE_METRIC_PATTERN.search, sample["metrics"])):
                sample["metrics"].remove(metric)
                del sample[metric]
        for metrics in chain(harness_output["results"].values(), harness_output.get("groups", {}).values()):
            for key in list(filter(_CHOICE_METRIC_PATTERN.search, metrics)):
                del metrics[key]
                metrics.get("sample_count", {}).pop(key, None)

    def _split_into_windows(self, text: str) -> Iterator[TokenPair]:
        prompt, token_ids = self.lm.encode_pair(text, "")
        # As in training, every window of a bidirectional model starts with the token that selects the direction.
        prefix = prompt if self.lm.prompt_format.is_bidirectional else []
        token_ids, stride = prompt[-1:] + token_ids, self.lm.context - len(prefix)
        for start in range(1, len(token_ids), stride):
            stop = min(start + stride, len(token_ids))
            yield prefix + token_ids[max(len(prefix), stop - stride - 1) : start], token_ids[start:stop]

    def _encode_pair(self, request: Instance) -> TokenPair:
        prompt, continuation = request.args
        stripped_prompt = prompt.rstrip()  # trailing whitespace is tokenized with the continuation
        return self.lm.encode_pair(prompt[len(stripped_prompt) :] + continuation, stripped_prompt)

    def _encode_prompt(self, request: Instance) -> list[int]:
        return self.lm.encode_pair("", request.args[0])[0]

    def _build_stopping_criteria(self, until: list[str]) -> StoppingCriteria:
        """Allow special tokens, as the harness's `hf` model does: `until` matches them, and the output omits them."""
        return self.lm.build_stopping_criteria(until, "forward", allow_special=True)

    def _decode_output(self, request: Instance, output: GenerationOutput, until: list[str]) -> str:
        return postprocess_generated_text(self.lm.build_completion(output, True, until).text, until, None)

    def _build_sampling_params(self, gen_kwargs: dict[str, Any]) -> SamplingParams:
        max_new_tokens = self.config.max_new_tokens or gen_kwargs["max_gen_toks"]
        if max_new_tokens > (limit := self.lm.context // 2):
            log.warning(f"generating at most {limit} tokens, half the context, instead of {max_new_tokens}")
        temperature = gen_kwargs.get("temperature", 1.0) if gen_kwargs["do_sample"] else 0.0
        options = {key: gen_kwargs[key] for key in SAMPLING_GEN_KWARGS if gen_kwargs.get(key) is not None}
        options["top_k"] = options.get("top_k") or None  # in transformers, 0 disables it
        return SamplingParams(max_new_tokens, temperature, seed=self.config.seed, **options).limit_tokens(limit)

    def _truncate_prompt(self, request: Instance, prompt: list[int], continuation_length: int) -> list[int]:
        """Left-truncate `prompt` to fit the context, as the harness does. Ledom's own models keep their start token."""
        max_length = self.lm.context + 1 - continuation_length
        prefix_length = int(self.lm.prompt_format.prefix_token_ids is None)
        if len(prompt) <= max_length:
            return prompt
        if max_length < 1:
            raise InputError(
                f"{request.task_name}: example {request.doc_id} has {continuation_length} tokens to score, "
                f"more than the model's context of {self.lm.context}"
            )
        self.truncated_examples.add((request.task_name, request.doc_id))
        return prompt[:prefix_length] + prompt[len(prompt) - max_length + prefix_length :]

    def _log_request(self, request: Instance, **fields: Any) -> None:
        self.request_log[request.task_name, request.doc_id].append(fields)


class ReverseHarnessLM(ForwardHarnessLM):
    """Replaces the harness's prompts with those of `protocol`, built from the same rows and few-shot examples.

    Create it after the tasks' few-shot seeds are set, and before the harness builds their requests.
    """

    def __init__(self, lm: LanguageModel, config: EvalConfig, benchmark: Benchmark, protocol: str) -> None:
        super().__init__(lm, config)
        self.protocol, self._prompt_builder = protocol, PaperPromptBuilder(lm.tokenizer, benchmark.registry.markers)
        self._tasks = {
            name: task for name, task in benchmark.tasks.items() if task.OUTPUT_TYPE != "loglikelihood_rolling"
        }
        self._templates = {name: getattr(benchmark.get_task_spec(name), protocol) for name in self._tasks}
        self._sampler_rngs = {
            name: copy(task.sampler.rnd) for name, task in self._tasks.items() if hasattr(task, "sampler")
        }
        self._fewshot_rows: dict[ExampleKey, list[Row]] = {}
        self._fewshot_examples: dict[ExampleKey, list[FewShotExample]] = {}
        self._check_tasks()

    def _check_tasks(self) -> None:
        """Raise `InputError` if the protocol cannot express a task, and warn of what it omits."""
        for name, task in self._tasks.items():
            methods = "fewshot_context", "construct_requests"
            if any(getattr(type(task), method) is not getattr(ConfigurableTask, method) for method in methods):
                raise InputError(f"{name} builds its prompts in Python code, so it needs a forward model")
            if self.protocol == "posterior" and task.OUTPUT_TYPE != "multiple_choice":
                raise InputError(f"the posterior protocol is for multiple choice, which {name} is not")
            if self.protocol == "posterior" and all(map(_CHOICE_METRIC_PATTERN.search, task.higher_is_better())):
                raise InputError(f"the posterior protocol has none of {name}'s metrics {list(task.higher_is_better())}")
        for name, task in self._tasks.items():
            if task.config.description and not has_row_description(task) and self._templates[name].question is None:
                log.warning(f"the {self.protocol} protocol omits a task's constant description, such as that of {name}")
                break

    def _encode_pair(self, request: Instance) -> TokenPair:
        task, templates = self._get_task(request), self._templates[request.task_name]
        fewshot_examples = self._get_fewshot_examples(request)
        if task.OUTPUT_TYPE == "loglikelihood":
            example = build_solved_example(task, templates, request.doc)
        else:
            choices = task.doc_to_choice(request.doc)
            example = build_choice_example(task, templates, request.doc, request.idx % len(choices))
            if self.protocol == "posterior" and templates.choices is None and _are_letter_labels(choices):
                raise InputError(
                    f"{request.task_name}'s choices are letters; set posterior.choices to their text in the templates"
                )
            if request.idx >= len(choices):  # acc_mutual_info subtracts the score of each choice without its question
                # Under the posterior protocol that term is log P(question), a constant, for which 0 is returned.
                example, fewshot_examples = FewShotExample("", example.answer if self.protocol == "paper" else ""), []
        if self.protocol == "posterior":
            prompt, continuation = build_posterior_pair(self.lm.tokenizer, example, fewshot_examples)
            # The limit does not depend on the prompt, so every choice scores the same suffix of a long question.
            if len(continuation) > (max_length := self.lm.context * 3 // 4):
                continuation = continuation[:max_length]
                self.truncated_examples.add((request.task_name, request.doc_id))
        else:
            prompt, continuation = self._prompt_builder.build_pair(example, fewshot_examples)
        return self.lm.prompt_format.build_prompt(prompt), continuation

    def _encode_prompt(self, request: Instance) -> list[int]:
        example = build_solved_example(self._get_task(request), self._templates[request.task_name], request.doc)
        prompt = self._prompt_builder.build_prompt(example.question, self._get_fewshot_examples(request))
        return self.lm.prompt_format.build_prompt(prompt)

    def _build_stopping_criteria(self, until: list[str]) -> StoppingCriteria:
        return self.lm.build_stopping_criteria([self._prompt_builder.stop_string], "forward")

    def _decode_output(self, request: Instance, output: GenerationOutput, until: list[str]) -> str:
        templates = self._templates[request.task_name]
        parts = self._prompt_builder.parse_output(output.token_ids, templates.steps is not None)
        return render_prompt_template(templates.response, parts)

    def _get_task(self, request: Instance) -> Any:
        if request.task_name not in self._tasks:
            raise InputError(
                f"a reverse model needs the task of each {request.request_type} request, and {request.task_name} is "
                "unknown; call lm_eval.simple_evaluate or lm_eval.evaluate after importing ledom.evaluate.plugin"
            )
        return self._tasks[request.task_name]

    def _get_fewshot_examples(self, request: Instance) -> list[FewShotExample]:
        name, task, key = request.task_name, self._tasks[request.task_name], (request.task_name, request.doc_id)
        if task.config.num_fewshot and key not in self._fewshot_examples:
            if key not in self._fewshot_rows:
                self._replay_fewshot_sampling(name)
            self._fewshot_examples[key] = [
                build_solved_example(task, self._templates[name], row, task.fewshot_cfg)
                for row in self._fewshot_rows[key]
            ]
        return self._fewshot_examples.get(key, [])

    def _replay_fewshot_sampling(self, name: str) -> None:
        """Sample for all the task's examples in order, as the harness did: its cache may pass on only some of them."""
        task = self._tasks[name]
        task.sampler.rnd = self._sampler_rngs[name]
        for doc_id, doc in {request.doc_id: request.doc for request in task.instances}.items():
            eval_doc = doc if uses_test_split_for_fewshot(task) else None
            self._fewshot_rows[name, doc_id] = task.sampler.sample(n=task.config.num_fewshot, eval_doc=eval_doc)


def create_harness_lm(lm: LanguageModel, config: EvalConfig, benchmark: Benchmark, protocol: str) -> ForwardHarnessLM:
    """Return the adapter for the direction of `lm`. `protocol` applies only to a reverse model."""
    if lm.direction == "reverse":
        return ReverseHarnessLM(lm, config, benchmark, protocol)
    return ForwardHarnessLM(lm, config)


def _are_letter_labels(choices: list[str]) -> bool:
    return [choice.strip(" ().").upper() for choice in choices] == list(ascii_uppercase[: len(choices)])
