"""Tests of `ledom serve` through the official `openai` client, against real servers on loopback."""

import http.client
import json
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import openai
import pytest
import torch
from werkzeug import Response

import ledom
from helpers import run_in_process, wait_until
from inference_servers import MockVllm
from ledom.errors import DeviceError, InputError
from ledom.reward import models as reward_models
from ledom.reward.models import RewardModelConfig
from ledom.reward.rerank import ReverseReward
from ledom.serve.completions import split_text_by_tokens
from ledom.serve.listener import API_KEY_VARIABLE, get_base_url, open_listener
from ledom.serve.schemas import MAX_BODY_BYTES
from ledom.serve.served_model import ServedModel
from ledom.serve.server import ModelServer
from model_directories import edit_json
from reference import create_hf_model
from servers import serve_application

# The client marks the completions API as deprecated, in favour of chat.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

PROMPT = "The cat purrs. 龘"
JSON_HEADERS = {"Content-Type": "application/json"}
ROW = {"prompt": "What does the cat do?", "candidates": ["It purrs.", "", "The dog barks.", "龘" * 100]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Random models with a dummy prefix and byte fallback, which generate much invalid UTF-8."""
    models = {}
    for direction in "reverse", "forward":
        directory = tmp_path_factory.mktemp(direction)
        hf_model = create_hf_model(directory, "llama-2", max_position_embeddings=128)
        edit_json(directory / "config.json", direction=direction)
        models[direction] = SimpleNamespace(directory=directory, hf_model=hf_model, lm=ledom.load(directory, "cpu"))
    return models


@contextmanager
def start_server(directory, api_key="", max_sequences=64, forward_directory=None, **load_options):
    """Yield a server that runs in a thread of this process, with its port, engine and OpenAI client."""
    lm = ledom.load(directory, "cpu", **load_options)
    runner, reward = lm.executor.model, ReverseReward(RewardModelConfig(None, forward_directory), 0.5, "cpu")
    server = ModelServer(ServedModel("tiny", lm, reward if lm.direction == "reverse" else None), api_key, max_sequences)
    with open_listener("127.0.0.1", 0, api_key) as listener, ThreadPoolExecutor(1) as pool:
        client = openai.OpenAI(base_url=get_base_url(listener), api_key=api_key or "unused", max_retries=0, timeout=60)
        port, result = listener.getsockname()[1], pool.submit(server.serve_until_stopped, listener)
        try:
            with client:
                yield SimpleNamespace(client=client, port=port, runner=runner, uvicorn=server, result=result)
        finally:
            server.should_exit = True


@pytest.fixture(scope="module")
def servers(models):
    with start_server(models["reverse"].directory) as reverse, start_server(models["forward"].directory) as forward:
        yield {"reverse": reverse, "forward": forward}


@pytest.fixture(scope="module")
def server(servers):
    return servers["reverse"]


@pytest.fixture(params=["reverse", "forward"])
def direction(request):
    return request.param


def create_completion(server, prompt=PROMPT, **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def send_request(server, path, body=None, headers=JSON_HEADERS):
    """Send a request that the OpenAI client would not, and return the open connection."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def read_response(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def fetch_json(*arguments):
    return read_response(send_request(*arguments))


def get_sequence_count(server):
    return fetch_json(server, "/health")[1]["sequences"]


@contextmanager
def pause_engine(server):
    """Make `step` do no work, and yield the set of requests that the engine holds."""
    engine, requests = server.runner.engine, set()
    add_request, abort_request = engine.add_request, engine.abort_request
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "step", lambda: time.sleep(0.005) or {})
        patch.setattr(engine, "add_request", lambda request: (add_request(request), requests.add(request)))
        patch.setattr(engine, "abort_request", lambda request: (abort_request(request), requests.remove(request)))
        yield requests


def test_models_endpoint_describes_the_model(server):
    (model,) = server.client.models.list()
    assert (model.id, model.direction, model.max_model_len) == ("tiny", "reverse", 128)
    assert server.client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="this server runs 'tiny'"):
        server.client.completions.create(model="other", prompt=PROMPT)


def test_completions_equal_the_python_interface(servers, models, direction):
    prompts, options = [PROMPT, "", "The dog"], {"temperature": 0.9, "top_p": 0.95, "seed": 3, "stop": ["e", "og"]}
    extensions = {"top_k": 200, "repetition_penalty": 1.2}
    expected_groups = models[direction].lm.complete(
        prompts, max_new_tokens=12, min_new_tokens=2, samples=4, **options, **extensions
    )
    response = create_completion(
        servers[direction],
        prompts,
        max_tokens=12,
        n=4,
        logprobs=0,
        extra_body=extensions | {"min_tokens": 2},
        **options,
    )
    expected_completions = [completion for group in expected_groups for completion in group]
    assert [choice.index for choice in response.choices] == list(range(12))
    assert {choice.finish_reason for choice in response.choices} == {"stop", "length"}
    assert response.usage.completion_tokens == sum(len(completion.tokens) for completion in expected_completions)
    for choice, expected in zip(response.choices, expected_completions, strict=True):
        assert choice.text == expected.text
        assert "".join(choice.logprobs.tokens) == choice.text
        assert choice.logprobs.token_logprobs == pytest.approx([token.logprob for token in expected.tokens], abs=1e-4)


def test_echoed_logprobs_of_token_ids_equal_transformers(servers, models, direction):
    model, step = models[direction], -1 if direction == "reverse" else 1
    prompt_ids = model.lm.tokenizer.encode(PROMPT, is_continuation=direction == "reverse")
    ((completion,),) = model.lm.complete([PROMPT], max_new_tokens=5)
    options = {"max_tokens": 5, "temperature": 0, "echo": True, "logprobs": 3}
    (choice,) = create_completion(servers[direction], prompt_ids, **options).choices
    assert choice.text == "".join([PROMPT, completion.text][::step])

    target_ids = prompt_ids[::step] + [token.id for token in completion.tokens][::step]  # in model order
    with torch.no_grad():
        input_ids = torch.tensor([model.lm.prompt_format.build_prompt(target_ids[:-1])])
        expected_logprobs = model.hf_model(input_ids).logits[0].log_softmax(-1)
    logprobs = choice.logprobs
    expected = expected_logprobs[range(len(target_ids)), target_ids].tolist()
    assert logprobs.token_logprobs[::step] == pytest.approx(expected, abs=1e-4)
    top_values = [list(alternatives.values()) for alternatives in logprobs.top_logprobs[::step]]
    assert [values[0] for values in top_values] == pytest.approx(expected_logprobs.amax(-1).tolist(), abs=1e-4)
    assert {len(values) for values in top_values} == {3, 4}  # 4 if the token itself is not among the top 3
    assert any("bytes:\\xe9" in alternatives for alternatives in logprobs.top_logprobs)
    assert "".join(logprobs.tokens) == choice.text
    assert all(map(choice.text.startswith, logprobs.tokens, logprobs.text_offset))
    assert create_completion(servers[direction], PROMPT, **options).choices[0].text == choice.text


def test_echo_without_new_tokens_equals_ledom_score(servers, models, direction):
    response = create_completion(servers[direction], [PROMPT, ""], max_tokens=0, echo=True, logprobs=0, n=2)
    expected = [token.logprob for token in models[direction].lm.token_logprobs(PROMPT)]
    assert [choice.text for choice in response.choices] == [PROMPT, PROMPT, "", ""]
    assert response.choices[1].logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert response.usage.total_tokens == len(expected)


def test_first_token_has_no_logprob_without_a_start_token(tmp_path):
    hf_model = create_hf_model(tmp_path)
    edit_json(tmp_path / "tokenizer.json", post_processor=None)
    with start_server(tmp_path) as server:
        (choice,) = create_completion(server, [70, 80], max_tokens=1, echo=True, logprobs=1).choices
    expected = hf_model(torch.tensor([[70]])).logits[0, 0].log_softmax(-1)[80].item()
    assert choice.logprobs.token_logprobs[:2] == [None, pytest.approx(expected, abs=1e-4)]
    assert choice.logprobs.top_logprobs[0] is None


def test_echo_includes_the_separator(models):
    with start_server(models["reverse"].directory, separator="\n\n") as server:
        assert create_completion(server, echo=True, seed=0).choices[0].text.endswith("\n\n" + PROMPT)
        assert create_completion(server, echo=True, max_tokens=0).choices[0].text == PROMPT


@pytest.mark.parametrize(
    ("direction", "text", "token_texts", "expected"),
    [
        ("forward", "a b", [" a", " b.", "\n"], ["a", " b", ""]),  # a dummy prefix, and the stop string ".\n"
        ("reverse", "a 汉", ["汉", "", " ", ".a", "x"], ["汉", "", " ", "a", ""]),  # the stop string "x."
        ("forward", "a\ufffd\ufffdb", ["a", "", "\ufffd", "b"], ["a", "", "\ufffd", "\ufffdb"]),
    ],
)
def test_token_substrings_are_clipped_to_the_text(direction, text, token_texts, expected):
    assert split_text_by_tokens(text, token_texts, direction) == expected


def test_stream_sends_each_choice_whole(server):
    expected = create_completion(server, n=2, seed=0)
    *chunks, last = create_completion(server, n=2, seed=0, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0] for chunk in chunks] == expected.choices
    assert last.usage == expected.usage


def test_values_without_effect_are_accepted(server):
    options = {"best_of": 1, "suffix": None, "frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}}
    response = create_completion(server, seed=0, user="someone", stop=None, max_tokens=None, **options)
    assert response.choices == create_completion(server, seed=0).choices


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"suffix": "x"}, "suffix='x' is not supported"),
        ({"best_of": 2}, "best_of=2 is not supported"),
        ({"frequency_penalty": 0.5}, "use repetition_penalty"),
        ({"presence_penalty": -1}, "use repetition_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias="),
        ({"min_p": 0.1}, "unknown field 'min_p'"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": []}, "prompt: "),
        ({"prompt": [1.5]}, "prompt: must be a text"),
        ({"prompt": [True]}, "prompt: must be a text"),
        ({"prompt": [[5], [-1]]}, "item 2: "),
        ({"prompt": [10**6], "max_tokens": 0}, "1000000"),
        ({"prompt": [5] * 128}, "context of 128"),
        ({"prompt": [5] * 129, "max_tokens": 0}, "context of 128"),
        ({"prompt": "x" * 10**6}, "length 1,000,000 exceeds"),
        ({"prompt": ["a"] * 5, "n": 13}, "65 sequences"),
        ({"max_tokens": "5"}, "max_tokens: .* integer; got '5'"),
        ({"min_tokens": 17}, "exceeds max_tokens=16"),
        ({"temperature": -1}, "temperature: "),
        ({"stop": ""}, "stop: "),
        ({"logprobs": 21}, "logprobs: "),
    ],
)
def test_invalid_field_gets_400_and_its_cause(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message.replace("'", r"\\?'")) as error:
        create_completion(server, extra_body=fields)
    assert error.value.type == "invalid_request_error"


def test_response_size_is_limited(server, monkeypatch):
    monkeypatch.setattr("ledom.serve.completions.MAX_RESPONSE_LOGPROBS", 100)
    with pytest.raises(openai.BadRequestError, match="may have 160 log-probabilities"):
        create_completion(server, n=2, logprobs=4)


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected_status"),
    [
        ("/v1/completions", b"{", JSON_HEADERS, 400),
        ("/v1/completions", b"[]", JSON_HEADERS, 400),
        ("/v1/completions", rb'{"prompt": "\ud800"}', JSON_HEADERS, 400),
        ("/v1/completions", b" " * (MAX_BODY_BYTES + 1), JSON_HEADERS, 413),
        ("/v1/completions", {"prompt": "a"}, {"Content-Type": "text/plain"}, 415),
        ("/v1/completions", {"prompt": "a"}, {}, 415),
        ("/v1/completions", {"prompt": "a"}, JSON_HEADERS | {"Host": "localhost.example:8000"}, 403),
        ("/v1/models", None, {"Host": "127.0.0.1.example"}, 403),
        ("/v1/completions", None, {}, 405),
        ("/v1/chat/completions", {}, JSON_HEADERS, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_http_request_gets_an_openai_error(server, path, body, headers, expected_status):
    status, response = fetch_json(server, path, body, headers)
    assert status == expected_status
    assert set(response["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000", "[::1]"])
def test_loopback_hosts_and_a_bom_are_accepted(server, host):
    headers = {"Host": host, "Content-Type": "Application/JSON; charset=utf-8"}
    assert fetch_json(server, "/v1/completions", b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1}', headers)[0] == 200


@pytest.mark.parametrize("seed", range(20))
def test_extreme_valid_values_succeed(server, seed):
    values = {
        "prompt": ["", "\0", "</s>", [0], [[], [2, 399]], [5] * 127],
        "temperature": [None, 0, 5e-324, 1e-40, 100],
        "top_p": [None, 5e-324, 1e-40],
        "top_k": [None, 1, 2**31 - 1],
        "repetition_penalty": [None, 0.01, 100],
        "seed": [0, 2**63 - 1],
        "stop": [None, "<s>", "a" * 256],
        "min_tokens": [None, 16],
        "logprobs": [None, 0, 20],
        "echo": [False, True],
    }
    rng = random.Random(seed)
    body = {name: rng.choice(choices) for name, choices in values.items()}
    assert fetch_json(server, "/v1/completions", body)[0] == 200


def test_api_key_is_required_and_never_logged(models, capfd):
    with start_server(models["reverse"].directory, api_key="correct-key") as server:
        assert create_completion(server, extra_headers={"Host": "server.example"}).choices
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="correct-ke").models.list()
        assert fetch_json(server, "/v1/rerank", ROW)[0] == 401
        assert fetch_json(server, "/health", None, {"Authorization": "Bearer é"})[0] == 401
    assert "correct-ke" not in "".join(capfd.readouterr())


def test_rerank_equals_reverse_reward(server, models):
    directories = models["reverse"].directory, models["forward"].directory
    (expected,) = ledom.reverse_reward(*directories, weight=0.25, device="cpu").rank([ROW])
    assert [score is None for score in expected["score"]] == [False, True, False, True]
    row_with_forward_term = ROW | {"forward_logprob": expected["forward_logprob"]}
    with start_server(directories[0], forward_directory=directories[1]) as two_model_server:
        assert fetch_json(two_model_server, "/v1/rerank", ROW | {"lambda": 0.25}) == (200, expected)
        assert fetch_json(two_model_server, "/v1/rerank", row_with_forward_term)[0] == 400
    assert fetch_json(server, "/v1/rerank", row_with_forward_term | {"lambda": 0.25}) == (200, expected)
    assert server.client.post("/rerank", body=ROW, cast_to=object)["score"] == expected["reverse_logprob"]


@pytest.mark.parametrize(
    ("direction", "fields", "message"),
    [
        ("forward", {}, "needs a reverse model"),
        ("reverse", {"lambda": 0.5}, "needs forward_logprob"),
        ("reverse", {"forward_logprob": [-1.0]}, "each of the 4 candidates"),
        ("reverse", {"prompt": 5}, "the prompt must be valid text"),
        ("reverse", {"prompt": "龘" * 100}, "the question exceeds"),
        ("reverse", {"candidates": ["a"] * 65}, "65 sequences"),
    ],
)
def test_invalid_rerank_request_gets_400(servers, direction, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        servers[direction].client.post("/rerank", body=ROW | fields, cast_to=object)


def test_concurrent_clients_get_their_own_replies(server, models):
    lm, prompts = models["reverse"].lm, [f"The cat {index}" * (index % 3 + 1) for index in range(24)]
    bodies = [{"prompt": prompt, "seed": 1, "echo": True, "logprobs": 1} for prompt in prompts]
    connections = [send_request(server, "/v1/completions", body) for body in bodies]
    assert fetch_json(server, "/v1/completions", {"prompt": [10**6]})[0] == 400
    texts = [read_response(connection)[1]["choices"][0]["text"] for connection in connections]
    assert texts == list(map(str.__add__, lm.generate(prompts, max_new_tokens=16, temperature=1, seed=1), prompts))


def test_overload_gets_429_until_a_queued_client_disconnects(server):
    with pause_engine(server) as engine_requests:
        connection = send_request(server, "/v1/completions", {"prompt": PROMPT, "n": 64})
        wait_until(lambda: len(engine_requests) == 64)
        with pytest.raises(openai.RateLimitError, match="--max-sequences is 64") as error:
            create_completion(server)
        assert error.value.response.headers["Retry-After"] == "1"
        connection.close()
        wait_until(lambda: not engine_requests)
        assert get_sequence_count(server) == 0
    assert create_completion(server).choices


def test_generation_interleaves_with_scoring_and_a_disconnect_ends_the_scoring(server, monkeypatch):
    score_batch, batches = server.runner.score_batch, []
    monkeypatch.setattr("ledom.model.attention.prefix_tree._MAX_BATCH_TOKENS", 1)
    monkeypatch.setattr(
        server.runner, "score_batch", lambda *inputs: batches.append(time.sleep(0.2)) or score_batch(*inputs)
    )
    row = ROW | {"candidates": [f"It purrs {index}" for index in range(60)]}
    running_connection = send_request(server, "/v1/rerank", row)
    wait_until(lambda: batches)
    queued_connection = send_request(server, "/v1/rerank", row | {"candidates": ["a", "b", "c"]})
    assert create_completion(server, max_tokens=1).choices
    wait_until(lambda: get_sequence_count(server) == 63, timeout_seconds=10)
    queued_connection.close()
    wait_until(lambda: get_sequence_count(server) == 60, timeout_seconds=10)
    running_connection.close()
    assert fetch_json(server, "/v1/rerank", ROW)[0] == 200  # scoring jobs run in order
    assert len(batches) < 60


def test_generation_continues_while_a_rerank_request_is_tokenized(server, monkeypatch):
    barrier, extract_question = threading.Barrier(2, timeout=60), reward_models.extract_question

    def extract_after_barriers(prompt):
        barrier.wait()
        barrier.wait()
        return extract_question(prompt)

    monkeypatch.setattr(reward_models, "extract_question", extract_after_barriers)
    connection = send_request(server, "/v1/rerank", ROW | {"candidates": ["It purrs."]})
    barrier.wait()
    assert create_completion(server, max_tokens=1).choices
    barrier.wait()
    assert read_response(connection)[0] == 200


def test_proxy_reads_in_reverse_and_isolates_an_upstream_error(models):
    model, upstream = models["reverse"], MockVllm(models["reverse"].directory)
    options = {"max_tokens": 4, "temperature": 0}
    expected_text = model.lm.generate(PROMPT, max_new_tokens=4) + PROMPT
    with serve_application(upstream) as url, start_server(model.directory, server=url) as proxy:
        assert create_completion(proxy, echo=True, logprobs=2, **options).choices[0].text == expected_text
        assert fetch_json(proxy, "/v1/rerank", ROW)[0] == 200
        has_failed = threading.Event()

        def fail_one_prompt(request):
            if request.json["prompt"][-1] == 77:
                return Response("injected", 404)
            has_failed.wait(60)

        upstream.intercept = fail_one_prompt
        connection = send_request(proxy, "/v1/completions", {"prompt": PROMPT, "echo": True} | options)
        wait_until(lambda: get_sequence_count(proxy))
        assert fetch_json(proxy, "/v1/completions", {"prompt": [77], "n": 2})[0] == 502
        has_failed.set()
        assert read_response(connection)[1]["choices"][0]["text"] == expected_text


def raise_runtime_error(*_):
    raise RuntimeError("injected")


@pytest.mark.parametrize("method_name", ["add_request", "step", "score_batch"])
def test_server_continues_after_a_model_error(server, monkeypatch, method_name):
    expected = create_completion(server, seed=0)
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="RuntimeError"):
        patch.setattr(
            server.runner if method_name == "score_batch" else server.runner.engine, method_name, raise_runtime_error
        )
        create_completion(server, n=2, echo=True, logprobs=1)
    assert create_completion(server, seed=0).choices == expected.choices
    assert get_sequence_count(server) == 0


def test_server_stops_if_the_engine_cannot_recover(models, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    with start_server(models["reverse"].directory) as server:
        server.runner.engine.step = server.runner.engine.abort_request = raise_runtime_error
        with pytest.raises(openai.InternalServerError):
            create_completion(server)
        with pytest.raises(DeviceError, match="could not recover"):
            server.result.result(60)


def test_shutdown_answers_503_after_its_timeout(models, monkeypatch):
    monkeypatch.setattr("ledom.serve.server.SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    with start_server(models["reverse"].directory) as server, pause_engine(server) as engine_requests:
        connection = send_request(server, "/v1/completions", {"prompt": PROMPT})
        wait_until(lambda: engine_requests)
        server.uvicorn.should_exit = True
        assert read_response(connection)[0] == 503
        server.result.result(60)


@pytest.fixture
def restore_sigterm_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.usefixtures("restore_sigterm_handler")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_command_finishes_its_request_and_returns_on_a_signal(models, monkeypatch, signal_number):
    listener = open_listener("127.0.0.1", 0, "")
    monkeypatch.setattr("ledom.serve.listener.open_listener", lambda *_: listener)
    monkeypatch.setenv(API_KEY_VARIABLE, "correct-key\n")
    server = SimpleNamespace(port=listener.getsockname()[1])
    headers = JSON_HEADERS | {"Authorization": "Bearer correct-key"}

    def run_client():
        rerank_response = fetch_json(server, "/v1/rerank", ROW | {"model": "tiny"}, headers)
        body = {"prompt": "a", "max_tokens": 120, "min_tokens": 120}
        connection = send_request(server, "/v1/completions", body, headers)
        status_without_key, _ = fetch_json(server, "/v1/models")  # by now the first connection is accepted
        signal.raise_signal(signal_number)
        return rerank_response[1], status_without_key, read_response(connection)[1]

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run_client)
        options = "--forward", models["forward"].directory, "--lambda", 0, "--name", "tiny", "--device", "cpu"
        run_in_process("serve", models["reverse"].directory, *options)
    row, status_without_key, completion = result.result()
    assert row["score"] == row["forward_logprob"]
    assert status_without_key == 401
    assert completion["usage"]["completion_tokens"] == 120


def test_busy_port_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match=f"--port {port}: .*already in use"):
            run_in_process("serve", "/nonexistent", "--port", port)


@pytest.mark.parametrize(("host", "api_key"), [("0.0.0.0", ""), ("::", " "), ("0", "")])
def test_non_loopback_host_without_a_key_is_refused_before_binding(monkeypatch, host, api_key):
    monkeypatch.setenv(API_KEY_VARIABLE, api_key)
    monkeypatch.setattr(socket.socket, "bind", raise_runtime_error)
    with pytest.raises(InputError, match=f"not a loopback address, so {API_KEY_VARIABLE}"):
        run_in_process("serve", "/nonexistent", "--host", host)
