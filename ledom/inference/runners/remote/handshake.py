"""Connects to a server, and checks that it runs a model with MODEL's tokenizer and direction."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ledom.checkpoint.loader import OpenedModel
from ledom.direction import reorder_list
from ledom.errors import InputError
from ledom.inference.generation import MAX_BATCH_SIZE
from ledom.inference.runners.remote.clients import MAX_LOGIT_BIAS, Client, LlamaCppClient, SglangClient, VllmClient
from ledom.inference.runners.remote.connection import Connection, read_positive_integer
from ledom.inference.runners.remote.runner import RemoteRunner, report_malformed_response
from ledom.inference.sampling import SamplingParams
from ledom.utils.logging import log

_CLIENT_CLASSES: dict[str, type[Client]] = {"llamacpp": LlamaCppClient, "sglang": SglangClient}  # by `owned_by`
_PROBE_TEXT = (
    "There are many ways to solve this problem, and one of them is to look at the number of people in each group. "
    "If we know that the first group has more than the second, then we can use the same method to find the answer. "
    "It is important to make sure that the result is correct, so we will check it at the end of the day."
)
_MAX_PROBE_TOKENS = 96


def connect_to_server(model: OpenedModel, url: str) -> RemoteRunner:
    """Return a runner for `model` on the server at `url`. Its `max_seq_len` fits both the model and the server."""
    connection, prompt_format = Connection(url), model.prompt_format
    concurrency = read_positive_integer("LEDOM_SERVER_CONCURRENCY", MAX_BATCH_SIZE)
    with report_malformed_response(connection.url):
        model_cards = connection.run_coroutine(connection.request_json("/v1/models"))["data"]
        model_card = _select_model_card(model_cards, model.name, connection)
        client_class = _CLIENT_CLASSES.get(model_card.get("owned_by", ""), VllmClient)
        client = client_class(connection, model_card, prompt_format.tokenizer.eos_token_id)
        server_max_seq_len, slot_count = connection.run_coroutine(client.fetch_limits())
        max_seq_len = min(prompt_format.max_seq_len, server_max_seq_len or prompt_format.max_seq_len)
        runner = RemoteRunner(client, max_seq_len, min(concurrency, slot_count or concurrency))
        _check_tokenizer(client, model)
        _check_direction(runner, model)
        runner.has_raw_output_logprobs = _has_raw_output_logprobs(client, model)
    log.info(f"Running {model.name} as {connection.quote_text(model_card['id'])} on {connection.url}")
    if max_seq_len < prompt_format.max_seq_len:
        report = log.warning if prompt_format.max_seq_len - max_seq_len > 7 else log.info  # every server reserves a few
        report(
            f"{connection.url} limits the context to {max_seq_len} of the model's {prompt_format.max_seq_len} tokens"
        )
    return runner


def _select_model_card(model_cards: list[dict[str, Any]], name: Path, connection: Connection) -> dict[str, Any]:
    if any(card.get("owned_by") == "ledom" for card in model_cards):
        raise InputError(
            f"{connection.url} is `ledom serve`, which takes text in reading order; call it with an OpenAI client, "
            "or give the URL of a vLLM, SGLang or llama.cpp server"
        )
    if len({card.get("root") or card["id"] for card in model_cards}) == 1:  # one model, possibly with aliases
        return model_cards[0]
    for served_name in str(name), name.name:
        if matches := [card for card in model_cards if served_name in (card["id"], card.get("root"))]:
            return matches[0]
    served_names = connection.quote_text(", ".join(card["id"] for card in model_cards))
    raise InputError(f"{connection.url} has {len(model_cards)} models, and none is named {name}: {served_names}")


def _check_tokenizer(client: Client, model: OpenedModel) -> None:
    """Compare the text of every alphanumeric token. Ledom sends ids, so how the server splits a text is irrelevant."""
    texts = [token.decode(errors="replace").strip() for token in model.prompt_format.tokenizer.token_bytes]
    token_ids = [token_id for token_id, text in enumerate(texts) if text.isalnum()]
    server_text = client.connection.run_coroutine(client.detokenize_ids(token_ids))
    if "".join(server_text.split()) != "".join(texts[token_id] for token_id in token_ids):
        raise InputError(f"the tokenizer of {client.connection.url} differs from that of {model.name}")


def _check_direction(runner: RemoteRunner, model: OpenedModel) -> None:
    """Raise `InputError` if a text is significantly more probable in the opposite order, as it is for the twin."""
    prompt_format = model.prompt_format
    prefix = prompt_format.build_prompt([])
    token_ids = prompt_format.tokenizer.encode(_PROBE_TEXT)[: min(_MAX_PROBE_TOKENS, runner.max_seq_len - len(prefix))]
    token_ids = reorder_list(token_ids, prompt_format.direction)
    targets = [token_ids, token_ids[::-1]]
    scores, opposite_scores = runner.score_batch([np.array(prefix + ids[:-1]) for ids in targets], targets)
    gains = opposite_scores.logprobs[::-1] - scores.logprobs  # paired by token, so that its frequency cancels
    if gains.mean() > max(0.1, 3.5 * gains.std() / math.sqrt(len(gains))):
        raise InputError(
            f"{model.name} is a {prompt_format.direction} model, but the model on {runner.client.connection.url} has "
            f"the opposite direction: a test text gains {gains.mean():.1f} nats per token in the opposite order"
        )


def _has_raw_output_logprobs(client: Client, model: OpenedModel) -> bool:
    """Return whether a forced token is reported as improbable. It is not under vLLM's processed_logprobs mode."""
    prompt, token_id = model.prompt_format.build_prompt([]), model.prompt_format.tokenizer.encode("q")[-1]
    job = client.generate_chunk(prompt, SamplingParams(1, temperature=1.0, seed=0), {token_id: MAX_LOGIT_BIAS}, [])
    predictions = client.connection.run_coroutine(job).predictions
    return predictions is not None and predictions[0].logprob < -0.01
