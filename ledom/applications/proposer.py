"""Proposes middles from one end of a gap, with one model.

The near text is the one that the model reads before the gap: the prefix for a forward model, and the suffix for a
reverse one. The far text is the other. Bytes are in model order here, so that one code path serves both directions.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import numpy as np

from ledom.applications.options import InfillConfig
from ledom.inference.generation import GenerationRequest, generate_outputs
from ledom.inference.language_model import LanguageModel
from ledom.inference.sampling import SamplingParams
from ledom.inference.scoring import score_continuations

_TOP_TOKEN_COUNT = 20  # the most top log-probabilities that servers return by default
_MAX_SPANNING_TOKENS = 128  # for each start position, in addition to the model's top tokens

type Prompts = dict[
    tuple[int, ...], bytes
]  # ids without the start tokens, and the bytes that they add to the near text


class Proposer:
    """Samples middles from `lm`, and scores texts with it."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm, self.stopping_criteria = lm, lm.build_stopping_criteria([], lm.direction)
        self._token_bytes = [self._reorder_bytes(token) for token in lm.tokenizer.token_bytes]
        self._sorted_tokens = sorted((token, token_id) for token_id, token in enumerate(self._token_bytes))
        self._max_token_bytes = max(map(len, self._token_bytes))
        self._dummy_prefix = " " if lm.tokenizer.has_dummy_prefix else ""

    def sample_middles(self, prefix: str, suffix: str, config: InfillConfig) -> list[list[str]]:
        """Return, for each sample, the middles that end at each of its tokens, shortest first. Sample 0 is greedy."""
        near_text, far_text = self.lm.to_model_order([self._dummy_prefix + prefix, suffix])
        prompts = self._find_prompts(near_text)
        prompt_ids, far_bytes = list(prompts), self._reorder_bytes(far_text.encode())
        logprobs = np.array(self._score_token_ids([list(token_ids) for token_ids in prompt_ids]))
        noise = np.random.default_rng(config.seed).gumbel(size=(config.samples, len(prompts))) * config.temperature
        noise[0] = 0
        sampled_prompts = [prompt_ids[index] for index in (logprobs + noise).argmax(1)]  # the Gumbel-max trick
        params = SamplingParams(config.max_new_tokens, config.temperature, seed=config.seed, repetition_penalty=1.0)
        requests = [
            GenerationRequest(
                np.array(self.lm.prompt_format.build_prompt(list(token_ids))),
                params if index else replace(params, temperature=0),
                self.stopping_criteria,
                index,
            )
            for index, token_ids in enumerate(sampled_prompts)
        ]
        return [
            list(self._cut_middles([prompts[prompt], *(self._token_bytes[i] for i in output.token_ids)], far_bytes))
            for prompt, output in zip(sampled_prompts, generate_outputs(self.lm.executor, requests), strict=True)
        ]

    def score_texts(self, texts: Sequence[str], with_eos: bool = False) -> list[float]:
        """Return log P(text) for each text, or -inf if it exceeds the context. `with_eos` also scores the final EOS."""
        tokenizer = self.lm.tokenizer
        eos_ids = [tokenizer.eos_token_id] if with_eos else []
        batch = tokenizer.encode_batch([text.encode() for text in texts])
        return self._score_token_ids([self.lm.to_model_order(token_ids) + eos_ids for token_ids in batch])

    def _score_token_ids(self, sequences: list[list[int]]) -> list[float]:
        start_ids = self.lm.prompt_format.build_prompt([])
        pairs = {i: (start_ids, ids) for i, ids in enumerate(sequences) if len(start_ids + ids) - 1 <= self.lm.context}
        logprobs = dict(zip(pairs, self.lm.score_ids(list(pairs.values())), strict=True))
        return [logprobs.get(index, -np.inf) for index in range(len(sequences))]

    def _find_prompts(self, near_text: str) -> Prompts:
        """Return the ids of `near_text`, and its other tokenizations that end in a token that spans the join.

        This is token healing: a model that reads "The qu" as two complete tokens rarely continues it with "ick".
        """
        near_ids = self._encode_bytes(self._reorder_bytes(near_text.encode()))
        stems = {stem: ids for stem in self._find_stems(near_text, near_ids) if (ids := self._find_extensions(stem[1]))}
        pairs = [(self.lm.prompt_format.build_prompt(list(stem_ids)), [ids[0]]) for (stem_ids, _), ids in stems.items()]
        prompts: Prompts = {near_ids: b""}
        for ((stem_ids, tail), token_ids), scores in zip(
            stems.items(), score_continuations(self.lm.executor, pairs, _TOP_TOKEN_COUNT), strict=True
        ):
            # A low id is a frequent token, in both BPE and unigram vocabularies.
            for token_id in [*token_ids[:_MAX_SPANNING_TOKENS], *sorted(scores.top_logprobs[0].keys() & token_ids)]:
                prompts[(*stem_ids, token_id)] = self._token_bytes[token_id][len(tail) :]
        return prompts

    def _find_stems(self, near_text: str, near_ids: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], bytes]]:
        """Yield (ids, tail) for each split of `near_text` at which a token that spans the join could start."""
        near_bytes = self._reorder_bytes(near_text.encode())
        for start in range(max(len(near_bytes) - self._max_token_bytes, 0), len(near_bytes)):
            if self._find_extensions(near_bytes[start:]):
                with suppress(UnicodeDecodeError):
                    yield self._encode_bytes(near_bytes[:start]), near_bytes[start:]
        tail = b""  # a byte-level token may also start inside a character, which only a token boundary reveals
        for start in range(len(near_ids))[: -self._max_token_bytes : -1]:
            tail = self._token_bytes[near_ids[start]] + tail
            yield near_ids[:start], tail

    def _find_extensions(self, tail: bytes) -> list[int]:
        """Return the ids, in ascending order, of the tokens that start with `tail` and are longer."""
        indices = range(bisect_left(self._sorted_tokens, (tail + b"\0",)), len(self._sorted_tokens))
        tokens = (self._sorted_tokens[index] for index in indices)
        return sorted(token_id for _, token_id in takewhile(lambda token: token[0].startswith(tail), tokens))

    def _cut_middles(self, tokens: list[bytes], far_bytes: bytes) -> Iterator[str]:
        """Yield the text up to each token's end, and up to each offset after which the token starts the far text."""
        middle = b""
        for token in tokens:
            for offset in range(min(len(token), 1), len(token) + 1):
                if far_bytes.startswith(token[offset:]):
                    with suppress(UnicodeDecodeError):
                        yield self._reorder_bytes(middle + token[:offset]).decode()
            middle += token

    def _encode_bytes(self, text: bytes) -> tuple[int, ...]:
        token_ids = self.lm.tokenizer.encode(self._reorder_bytes(text).decode(), is_continuation=True)
        return tuple(self.lm.to_model_order(token_ids))

    def _reorder_bytes(self, text: bytes) -> bytes:
        return bytes(self.lm.to_model_order(list(text)))
