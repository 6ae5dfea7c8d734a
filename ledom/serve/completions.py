"""`/v1/completions`. Texts, tokens and offsets are in reading order, so a reverse model's text precedes its prompt."""

import asyncio
import math
import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from ledom.direction import Direction, is_prompt_on_right, reorder_list
from ledom.errors import DeviceError
from ledom.inference.generation import GenerationOutput, GenerationRequest
from ledom.inference.language_model import LanguageModel
from ledom.inference.sampling import SamplingParams
from ledom.inference.scoring import TokenScores, score_continuations
from ledom.serve.schemas import MAX_RESPONSE_LOGPROBS, ApiError, CompletionBody
from ledom.serve.served_model import ServedModel

type JsonObject = dict[str, Any]


class _Prompt(NamedTuple):
    prefix_ids: list[int]  # the model's start tokens, which are never echoed
    token_ids: list[int]  # in model order


class _Span(NamedTuple):
    """A prompt or a completion. The lists have an item per token in model order, and are empty without `logprobs`."""

    text: str
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


async def create_completion(model: ServedModel, body: CompletionBody) -> JsonObject:
    """Return OpenAI's completion object, with `n` consecutive choices for each prompt."""
    prompts, requests = await asyncio.to_thread(_prepare_requests, model, body)
    scores: Sequence[TokenScores | None] = [None] * len(prompts)
    if body.echo and body.logprobs is not None:
        # Without a start token, nothing predicts the prompt's first token.
        pairs = [(prefix, token_ids) if prefix else (token_ids[:1], token_ids[1:]) for prefix, token_ids in prompts]
        scores = await model.thread.run_scoring_job(
            lambda: score_continuations(model.lm.executor, pairs, body.logprobs or 0)
        )
    outputs = await model.thread.generate_outputs(requests) if requests else [GenerationOutput()] * body.sequence_count
    choices = await asyncio.to_thread(_build_choices, model, body, prompts, scores, outputs)
    usage = {
        "prompt_tokens": sum(len(prompt.token_ids) for prompt in prompts),
        "completion_tokens": sum(len(output.token_ids) for output in outputs),
    }
    return {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": model.name,
        "choices": choices,
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def encode_event_stream(completion: JsonObject, include_usage: bool) -> bytes:
    """Return server-sent events with one entire choice each: clients append chunks, but a reverse model prepends."""
    chunks = [completion | {"choices": [choice], "usage": None} for choice in completion["choices"]]
    chunks += [completion | {"choices": []}] if include_usage else []
    return b"".join(b"data: %s\n\n" % data for data in [*map(orjson.dumps, chunks), b"[DONE]"])


def _prepare_requests(model: ServedModel, body: CompletionBody) -> tuple[list[_Prompt], list[GenerationRequest]]:
    """Encode the prompts and check every limit, so that the engine receives only valid requests."""
    lm, requests = model.lm, []
    for prompt in body.prompt:
        model.check_prompt_size(prompt)
    if body.max_tokens:
        prompts = _encode_prompts(lm, body.prompt)
        sampling_params = SamplingParams(
            max_new_tokens=body.max_tokens,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            seed=body.seed,
            min_new_tokens=body.min_tokens,
            repetition_penalty=body.repetition_penalty,
            top_logprob_count=body.logprobs or 0,
        )
        prompt_ids = [prefix_ids + token_ids for prefix_ids, token_ids in prompts]
        stopping_criteria = lm.build_stopping_criteria(body.stop, lm.direction)
        requests = lm.build_requests(prompt_ids, sampling_params, stopping_criteria, body.n)
    else:  # as in `ledom score`, the text has no separator and continues no other text
        prompts = list(map(_Prompt._make, lm.encode_for_scoring(body.prompt, "")))
    if body.logprobs is not None:
        token_count = sum(request.sampling_params.max_new_tokens for request in requests)
        token_count += body.n * sum(len(prompt.token_ids) for prompt in prompts) if body.echo else 0
        if (logprob_count := token_count * (body.logprobs + 1)) > MAX_RESPONSE_LOGPROBS:
            message = f"the response may have {logprob_count:,} log-probabilities"
            raise ApiError(400, f"{message}; the limit is {MAX_RESPONSE_LOGPROBS:,}", "logprobs")
    return prompts, requests


def _encode_prompts(lm: LanguageModel, givens: list[Any]) -> list[_Prompt]:
    prompts, prefix_length = [], len(lm.prompt_format.build_prompt([0])) - 1
    for given, token_ids in zip(givens, lm.encode_for_generation(givens), strict=True):
        start = prefix_length if given else len(token_ids)  # an empty prompt always has a start token
        prompts.append(_Prompt(token_ids[:start], token_ids[start:]))
    return prompts


def _build_choices(
    model: ServedModel,
    body: CompletionBody,
    prompts: list[_Prompt],
    scores: Sequence[TokenScores | None],
    outputs: list[GenerationOutput],
) -> list[JsonObject]:
    lm, choices = model.lm, list[JsonObject]()
    for prompt, prompt_scores in zip(prompts, scores, strict=True):
        prompt_spans = [_build_prompt_span(model, body, prompt, prompt_scores)] if body.echo else []
        for output in outputs[len(choices) : len(choices) + body.n]:
            text = lm.build_completion(output, bool(prompt.token_ids), body.stop).text
            spans = [
                *prompt_spans,
                _build_span(model, body, text, output.token_ids, output.logprobs, output.top_logprobs),
            ]
            choices.append(
                {
                    "index": len(choices),
                    "text": "".join(span.text for span in lm.to_model_order(spans)),
                    "logprobs": None if body.logprobs is None else _join_logprobs(spans, lm.direction),
                    "finish_reason": "length" if output.finish_reason == "length" else "stop",
                }
            )
    return choices


def _build_prompt_span(model: ServedModel, body: CompletionBody, prompt: _Prompt, scores: TokenScores | None) -> _Span:
    lm = model.lm
    is_continuation = body.max_tokens > 0 and is_prompt_on_right(lm.direction)
    text = lm.tokenizer.decode(lm.to_model_order(prompt.token_ids), is_continuation=is_continuation)
    if scores is None:
        return _Span(text, [], [], [])
    return _build_span(model, body, text, prompt.token_ids, scores.logprobs.tolist(), scores.top_logprobs)


def _build_span(
    model: ServedModel,
    body: CompletionBody,
    text: str,
    token_ids: list[int],
    logprobs: list[float],
    top_logprobs: Sequence[dict[int, float]],
) -> _Span:
    """Return the span of `token_ids`, in model order. The first has no log-probability if `logprobs` is shorter."""
    if not all(map(math.isfinite, logprobs)):
        raise DeviceError("the model's log-probabilities are not finite: its weights have diverged or are corrupt")
    if body.logprobs is None:
        return _Span(text, [], [], [])
    lm, labels, padding = model.lm, model.token_labels, [None] * (len(token_ids) - len(logprobs))
    alternatives: list[dict[str, float] | None] = [*padding]
    for index, (token_id, logprob) in enumerate(zip(token_ids[len(padding) :], logprobs, strict=True)):
        by_label: dict[str, float] = {}
        by_id = (top_logprobs[index] if body.logprobs else {}) | {token_id: logprob}
        for other_id, other_logprob in sorted(by_id.items(), key=lambda item: -item[1]):
            if other_id < len(labels):  # the model's vocabulary may be padded
                by_label.setdefault(labels[other_id], other_logprob)  # a byte token may equal a one-character token
        alternatives.append(by_label)
    token_texts = lm.to_model_order([token.text for token in lm.build_tokens(token_ids, [0.0] * len(token_ids))])
    return _Span(text, split_text_by_tokens(text, token_texts, lm.direction), [*padding, *logprobs], alternatives)


def split_text_by_tokens(text: str, token_texts: list[str], direction: Direction) -> list[str]:
    """Return the substring of `text` that each of `token_texts` contributes. Both lists are in model order.

    The substrings always join to `text`, which may lack a stop string, a dummy prefix space or a partial character,
    and may replace invalid UTF-8 with a different number of U+FFFD.
    """
    step = -1 if direction == "reverse" else 1
    text, offset, substrings = text[::step], 0, []
    for token_text in token_texts:
        start = offset
        for character in token_text[::step]:
            while character != "\ufffd" and text.startswith("\ufffd", offset):
                offset += 1
            offset += text.startswith(character, offset)
        substrings.append(text[start:offset])
    if substrings:
        substrings[-1] += text[offset:]
    return [substring[::step] for substring in substrings]


def _join_logprobs(spans: list[_Span], direction: Direction) -> JsonObject:
    fields = {
        name: reorder_list([item for span in spans for item in getattr(span, name)], direction)
        for name in ("tokens", "token_logprobs", "top_logprobs")
    }
    return fields | {"text_offset": list(accumulate(map(len, fields["tokens"]), initial=0))[:-1]}
