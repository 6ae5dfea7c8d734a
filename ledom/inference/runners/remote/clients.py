"""Translates requests for token ids in model order into each server's API.

No request has text, so no server adds BOS or matches a stop string. Every request sets each sampling option, because
a server's defaults come from its command line or from the model's generation config.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlencode

from ledom.errors import InputError, ServerError
from ledom.inference.runners.remote.connection import Connection
from ledom.inference.sampling import SamplingParams

MAX_LOGIT_BIAS = 1e4  # forces a token, and its negative suppresses one; vLLM clamps it to 100
_NEUTRAL_OPTIONS = {"min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Prediction(NamedTuple):
    """The log-probability of a token, and those of the most probable tokens at its position, by token id."""

    logprob: float
    top_logprobs: dict[int, float]


class Chunk(NamedTuple):
    """The tokens of one response, including a stop token. `predictions` is None if the server omitted any."""

    token_ids: list[int]
    predictions: list[Prediction] | None


@dataclass
class Client(ABC):
    """The API of one model on one server."""

    connection: Connection
    model_card: dict[str, Any]  # its entry in /v1/models
    eos_token_id: int

    @abstractmethod
    async def fetch_limits(self) -> tuple[int | None, int | None]:
        """Return the most input tokens that can be scored, and the most concurrent sequences. None is unknown."""

    @abstractmethod
    async def detokenize_ids(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids` under the server's tokenizer."""

    @abstractmethod
    async def generate_chunk(
        self, prompt: list[int], params: SamplingParams, logit_bias: dict[int, float], stop_token_ids: list[int]
    ) -> Chunk:
        """Return at most `params.max_new_tokens` tokens. The server may stop at its own stop tokens instead."""

    @abstractmethod
    async def score_targets(self, prompt: list[int], targets: list[int], top_count: int) -> list[Prediction]:
        """Return the prediction of each of `targets` after `prompt`, with at least `top_count` top tokens."""

    def _check_prompt_length(self, reported_length: int, prompt: list[int]) -> None:
        if reported_length != len(prompt):
            raise ServerError(
                f"{self.connection.url} ran a prompt of {int(reported_length)} tokens, but {len(prompt)} were sent: "
                "it truncates prompts or adds tokens"
            )


class VllmClient(Client):
    """vLLM's extension of OpenAI's /v1/completions."""

    async def fetch_limits(self) -> tuple[int | None, int | None]:
        max_model_len = self.model_card.get("max_model_len")
        return max_model_len and max_model_len - 2, None  # it also counts the last target and one generated token

    async def detokenize_ids(self, token_ids: list[int]) -> str:
        body = {"model": self.model_card["id"], "tokens": token_ids}
        return (await self.connection.request_json("/detokenize", body))["prompt"]

    async def generate_chunk(
        self, prompt: list[int], params: SamplingParams, logit_bias: dict[int, float], stop_token_ids: list[int]
    ) -> Chunk:
        options = _build_sampling_options(params, logit_bias, stop_token_ids) | {"seed": params.seed}
        options |= {"logprobs": params.top_logprob_count, "return_tokens_as_token_ids": True}
        choice = await self._complete_prompt(prompt, options | {"max_tokens": params.max_new_tokens})
        predictions = [
            Prediction(logprob, {int(key.removeprefix("token_id:")): value for key, value in (top or {}).items()})
            for logprob, top in zip(
                choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"], strict=True
            )
        ]
        return Chunk(choice["token_ids"], predictions)

    async def score_targets(self, prompt: list[int], targets: list[int], top_count: int) -> list[Prediction]:
        options = {"max_tokens": 1, "temperature": 0.0, "prompt_logprobs": top_count}
        choice = await self._complete_prompt(prompt + targets, options)
        return [
            Prediction(top[str(token_id)]["logprob"], {int(key): entry["logprob"] for key, entry in top.items()})
            for token_id, top in zip(targets, choice["prompt_logprobs"][len(prompt) :], strict=True)
        ]

    async def _complete_prompt(self, prompt: list[int], options: dict[str, Any]) -> Any:
        body = {"model": self.model_card["id"], "prompt": prompt, "add_special_tokens": False, "return_token_ids": True}
        response = await self.connection.request_json("/v1/completions", body | options)
        self._check_prompt_length(response["usage"]["prompt_tokens"], prompt)
        return response["choices"][0]


class SglangClient(Client):
    """SGLang's native /generate, because its /v1/completions names the top tokens only by their text."""

    async def fetch_limits(self) -> tuple[int | None, int | None]:
        max_model_len = self.model_card.get("max_model_len")
        return max_model_len and max_model_len - 7, None  # it reserves 6 tokens, and counts the last target

    async def detokenize_ids(self, token_ids: list[int]) -> str:
        body = {"model": self.model_card["id"], "tokens": token_ids, "skip_special_tokens": False}
        return (await self.connection.request_json("/detokenize", body))["text"]

    async def generate_chunk(
        self, prompt: list[int], params: SamplingParams, logit_bias: dict[int, float], stop_token_ids: list[int]
    ) -> Chunk:
        if params.repetition_penalty not in (None, 1):
            raise InputError(
                f"repetition_penalty is {params.repetition_penalty}, but SGLang's penalty ignores the prompt, unlike "
                "Ledom's; pass repetition_penalty=1, or remove it from the model's generation_config.json"
            )
        options = _build_sampling_options(params, logit_bias, stop_token_ids)
        options |= {"max_new_tokens": params.max_new_tokens, "sampling_seed": params.seed}
        response = await self._complete_prompt(prompt, {"sampling_params": options})
        return Chunk(response["output_ids"], None)  # its output log-probabilities follow temperature and logit_bias

    async def score_targets(self, prompt: list[int], targets: list[int], top_count: int) -> list[Prediction]:
        # The entry of the token at `logprob_start_len` has no log-probability.
        options = {"return_logprob": True, "logprob_start_len": len(prompt) - 1, "top_logprobs_num": top_count}
        sampling_params = {"max_new_tokens": 0, "temperature": 0.0}
        response = await self._complete_prompt(prompt + targets, options | {"sampling_params": sampling_params})
        entries, top_entries = (response["meta_info"][f"input_{name}_logprobs"][1:] for name in ("token", "top"))
        return [
            Prediction(entry[0], {token_id: logprob for logprob, token_id, _ in top})
            for entry, top in zip(entries, top_entries, strict=True)
        ]

    async def _complete_prompt(self, prompt: list[int], options: dict[str, Any]) -> Any:
        adapter = {"lora_path": self.model_card["id"]} if self.model_card.get("parent") else {}
        response = await self.connection.request_json("/generate", {"input_ids": prompt} | adapter | options)
        self._check_prompt_length(response["meta_info"]["prompt_tokens"], prompt)
        return response


class LlamaCppClient(Client):
    """llama.cpp's native /completion, because only it returns every generated token id."""

    _OPTIONS = _NEUTRAL_OPTIONS | {
        "samplers": ["penalties", "top_k", "temperature", "top_p"],
        "mirostat": 0,
        "dynatemp_range": 0.0,
        "ignore_eos": False,
        "post_sampling_probs": False,
        "backend_sampling": False,
        "cache_prompt": True,
        "return_tokens": True,
        # The default parser answers HTTP 500 to invalid UTF-8, such as a character's bytes in reverse order.
        "chat_parser": '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}',
    }

    async def fetch_limits(self) -> tuple[int | None, int | None]:
        properties = await self.connection.request_json(f"/props?{urlencode({'model': self.model_card['id']})}")
        return properties["default_generation_settings"]["n_ctx"] - 1, properties["total_slots"]

    async def detokenize_ids(self, token_ids: list[int]) -> str:
        vocab_size = (self.model_card.get("meta") or {}).get("n_vocab")
        known_ids = [token_id for token_id in token_ids if not vocab_size or token_id < vocab_size]  # others get a 500
        body = {"model": self.model_card["id"], "tokens": known_ids}
        return (await self.connection.request_json("/detokenize", body))["content"]

    async def generate_chunk(
        self, prompt: list[int], params: SamplingParams, logit_bias: dict[int, float], stop_token_ids: list[int]
    ) -> Chunk:
        body = self._OPTIONS | {
            "model": self.model_card["id"],
            "prompt": prompt,
            "n_predict": params.max_new_tokens,
            "temperature": params.temperature,
            "top_k": params.top_k or 0,
            "top_p": params.top_p,
            "seed": params.seed or 0,
            "repeat_penalty": params.repetition_penalty or 1.0,
            "repeat_last_n": len(prompt) + params.max_new_tokens,
            "logit_bias": list(logit_bias.items()),
            "n_probs": max(1, params.top_logprob_count),
        }
        response = await self.connection.request_json("/completion", body)
        self._check_prompt_length(response["tokens_evaluated"], prompt)
        # An entry is omitted while the text ends within a UTF-8 character, and is empty under speculative decoding.
        predictions = [
            Prediction(entry["logprob"], {top["id"]: top["logprob"] for top in entry["top_logprobs"]})
            for entry in response.get("completion_probabilities", [])
            if entry["top_logprobs"]
        ]
        return Chunk(response["tokens"], predictions if len(predictions) == len(response["tokens"]) else None)

    async def score_targets(self, prompt: list[int], targets: list[int], top_count: int) -> list[Prediction]:
        """llama.cpp has no prompt log-probabilities, so this sends a request per token, on its cached prefix."""
        return [
            await self._score_token(prompt + targets[:index], token_id, top_count)
            for index, token_id in enumerate(targets)
        ]

    async def _score_token(self, prompt: list[int], token_id: int, top_count: int) -> Prediction:
        async def force_token(forced_id: int, count: int) -> Prediction | None:
            params = SamplingParams(1, top_logprob_count=count)
            chunk = await self.generate_chunk(prompt, params, {forced_id: MAX_LOGIT_BIAS}, [])
            return chunk.predictions[0] if chunk.predictions and chunk.token_ids == [forced_id] else None

        if prediction := await force_token(token_id, top_count):
            return prediction
        # The token ends within a character. Force EOS instead, and search an increasing number of top tokens.
        for count in 2**8, 2**12, 2**20:
            prediction = await force_token(self.eos_token_id, max(count, top_count))
            if prediction and token_id in prediction.top_logprobs:
                return Prediction(prediction.top_logprobs[token_id], prediction.top_logprobs)
        raise ServerError(f"{self.connection.url} returns no log-probability for token {token_id}")


def _build_sampling_options(
    params: SamplingParams, logit_bias: dict[int, float], stop_token_ids: list[int]
) -> dict[str, Any]:
    """Return the options that vLLM and SGLang share."""
    return _NEUTRAL_OPTIONS | {
        "temperature": params.temperature,
        "top_k": params.top_k or -1,
        "top_p": params.top_p,
        "repetition_penalty": params.repetition_penalty or 1.0,
        "logit_bias": {str(token_id): bias for token_id, bias in logit_bias.items()} or None,
        "stop_token_ids": stop_token_ids,
    }
