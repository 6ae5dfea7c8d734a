"""Tests best-of-N sampling, beam search and the resumption of `ledom solve`."""

import json
import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import ledom
from generators import MODEL_FAMILIES, create_chat_model, encode_chat_prompt
from helpers import parse_jsonl, run_in_process, write_rows
from ledom.errors import InputError
from ledom.inference.generation import GenerationOutput, StoppingCriteria
from ledom.inference.sampling import SamplingParams
from ledom.model.decoder import Decoder
from ledom.reward import search
from ledom.reward.search import Hypothesis, SearchConfig, search_solutions, select_best_hypotheses
from reference import compute_hf_logprobs, create_hf_model, load_hf_llama

QUESTIONS = [{"question": "Day 1:", "answer": "So\n#### 4"}, {"problem": "The cat", "answer": 2.0}] * 2


def run_solve(directory, trained, *options, forward=None):
    """Return the stdout of `ledom solve` and the rows of its solutions file."""
    input_path = write_rows(directory / "questions.jsonl", QUESTIONS)
    model_options = "--forward", forward or trained["forward"], "--reverse", trained["reverse"], "--instruction", ""
    default_options = "--max-new-tokens", 8, "-n", 3, "--out", directory / "out"
    stdout = run_in_process("solve", input_path, *model_options, *default_options, *options)
    return stdout, parse_jsonl((directory / "out/solutions.jsonl").read_text())


@pytest.mark.slow
def test_wide_beam_matches_exhaustive_search(trained):
    """The search space has four tokens, each from the top 2, and a space ends a step."""
    reward, question = ledom.reverse_reward(trained["reverse"], trained["forward"], weight=0.6), "Day 7:"
    forward_model = load_hf_llama(reward.forward_generator.lm.prompt_format)
    reverse_model = load_hf_llama(reward.reverse_scorer.lm.prompt_format)
    tokenizer = reward.reverse_scorer.lm.tokenizer
    eos_token_id = tokenizer.eos_token_id
    prompt_ids = [eos_token_id, *tokenizer.encode(question + "\n\n")]

    def enumerate_leaves(token_ids):
        if len(token_ids) == 4:
            return [token_ids]
        with torch.no_grad():
            top_token_ids = forward_model(torch.tensor([prompt_ids + token_ids])).logits[0, -1].topk(2).indices.tolist()
        return [
            leaf
            for token_id in top_token_ids
            for leaf in ([token_ids] if token_id == eos_token_id else enumerate_leaves([*token_ids, token_id]))
        ]

    def score_leaf(token_ids):
        text = tokenizer.decode(token_ids, is_continuation=True).strip()
        prefix_ids = [eos_token_id, *tokenizer.encode("\n\n" + text, is_continuation=True)[::-1]]
        reverse_logprob = sum(compute_hf_logprobs(reverse_model, prefix_ids, tokenizer.encode(question)[::-1]))
        return 0.4 * sum(compute_hf_logprobs(forward_model, prompt_ids, token_ids)) + 0.6 * reverse_logprob, text

    extend_hypotheses = search._Searcher._extend_hypotheses

    def extend_without_truncation(*arguments):  # makes every leaf count as finished
        children = extend_hypotheses(*arguments)
        return [replace(child, state="finished") if child.state == "truncated" else child for child in children]

    sampling = SamplingParams(4, 100.0, top_k=2, seed=0)
    config = SearchConfig("beam", sampling, beam_width=16, expansion_count=40, step_separator=" ")
    with patch.object(search._Searcher, "_extend_hypotheses", extend_without_truncation):
        (row,) = search_solutions([question], config, reward)
    expected = sorted(score_leaf(token_ids) for token_ids in enumerate_leaves([]) if token_ids)
    assert len(expected) > 8
    assert sorted(row["score"]) == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert row["candidates"][row["best"]] == expected[-1][1]


def run_mock_beam_search(trained, transitions, **config_overrides):
    """Run beam search with a mock generator. `transitions` is {prefix: [(step, finish_reason, token_logprob)]}."""
    reward = ledom.reverse_reward(trained["reverse"], trained["forward"], weight=0)
    tokenizer, prompt_length = reward.forward_generator.lm.tokenizer, len(reward.forward_generator.encode_prompt("q"))

    def generate_step(request):
        prefix = tokenizer.decode(request.prompt_token_ids[prompt_length:].tolist(), is_continuation=True)
        text, finish_reason, logprob = transitions[prefix][request.sample_index % len(transitions[prefix])]
        token_ids = tokenizer.encode(text, is_continuation=True)
        return GenerationOutput(token_ids, [logprob] * len(token_ids), finish_reason)

    config = SearchConfig("beam", SamplingParams(99), step_separator="|", beam_width=2, **config_overrides)
    with patch("ledom.reward.search.run_requests", lambda _, requests: list(map(generate_step, requests))):
        return search_solutions(["q"], config, reward)[0]


@pytest.mark.slow
def test_beam_search_keeps_finished_hypotheses_and_normalizes_length(trained):
    transitions = {
        "": [("a|", "stop", -2), ("bbbbbbbb|", "stop", -1), ("\\boxed{1}|", "stop", -1.5), ("", "end", 0)],
        "bbbbbbbb|": [("c|", "stop", -3), ("\\boxed{}|", "stop", -1), ("dd", "length", 0)],
        "bbbbbbbb|\\boxed{}|": [("e", "end", -1)],
    }
    row = run_mock_beam_search(trained, transitions)
    assert row["candidates"] == ["\\boxed{1}|", "bbbbbbbb|\\boxed{}|e"]
    assert row["finished"] == [True, True]
    assert run_mock_beam_search(trained, transitions, max_steps=1)["candidates"] == ["\\boxed{1}|"]
    assert run_mock_beam_search(trained, {"": transitions[""][:2]}, max_steps=1)["finished"] == [False, False]
    assert run_mock_beam_search(trained, {"": [("aa", "length", -1)]})["best"] == 0


def test_reverse_logprob_breaks_tie_between_equal_normalized_forward_logprobs():
    hypotheses = [
        Hypothesis(0, [], (1,) * length, "a", "active", -length, reverse_logprob)
        for length, reverse_logprob in [(1, -9), (9, -8), (5, None)]
    ]
    assert select_best_hypotheses(hypotheses, 3, 0.1) == [hypotheses[1], hypotheses[0]]


def test_leading_blank_line_does_not_end_step():
    criteria = StoppingCriteria([b"\n\n", b"a", b"\n"], [], [b"\n\n"], ignores_leading_whitespace=True)
    actual = [criteria.matches_stop_string(token_ids) for token_ids in ([0], [0, 1], [0, 1, 2], [0, 1, 2, 2])]
    assert actual == [False, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["best-of-n", "beam"])
@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_solve_matches_transformers_greedy_generation(family, strategy, trained, tmp_path):
    hf_model, hf_tokenizer = create_chat_model(tmp_path / "forward", family)
    suppress_tokens = [token_id for token_id in hf_tokenizer.all_special_ids if token_id != 2]
    suppress_tokens += range(len(hf_tokenizer), hf_model.config.vocab_size)
    options = "--strategy", strategy, "--step", "e", "--top-k", 1, "--limit", 2
    for row in run_solve(tmp_path, trained, *options, forward=tmp_path / "forward")[1]:
        prompt_ids = encode_chat_prompt(hf_tokenizer, row["prompt"])
        (output_ids,) = hf_model.generate(
            torch.tensor([prompt_ids]), max_new_tokens=8, suppress_tokens=suppress_tokens, eos_token_id=2
        )
        token_ids = [token_id for token_id in output_ids[len(prompt_ids) :].tolist() if token_id != 2]
        expected_text = hf_tokenizer.decode(token_ids).strip()
        assert row["greedy"] == expected_text
        assert row["candidates"][0] == expected_text
        expected_logprob = sum(compute_hf_logprobs(hf_model, prompt_ids, token_ids))
        assert row["forward_logprob"][0] == pytest.approx(expected_logprob, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "prefill_count"), [("best-of-n", 1), ("beam", 2)])  # beam's greedy pass adds one
def test_search_prefills_shared_prefix_once(strategy, prefill_count, trained):
    reward = ledom.reverse_reward(trained["reverse"], trained["forward"])
    generator, compute_hidden_states, prefill_lengths = reward.forward_generator, Decoder.compute_hidden_states, []

    def record_prefill(decoder, token_ids, *arguments, **keywords):
        if decoder is generator.lm.executor.model.decoder and token_ids.size(1) > 1:
            prefill_lengths.append(token_ids.size(1))
        return compute_hidden_states(decoder, token_ids, *arguments, **keywords)

    config = SearchConfig(strategy, SamplingParams(10, 1.0, seed=0), sample_count=8, step_separator=" ")
    with patch.object(Decoder, "compute_hidden_states", record_prefill):
        search_solutions(["Day 7:"], config, reward)
    prefix_length = len(generator.encode_prompt("Day 7:")) - 1  # a decode step reads the last token
    assert prefill_lengths == [prefix_length] * prefill_count


@pytest.mark.slow
def test_solve_resumed_on_two_devices_matches_uninterrupted_run(trained, tmp_path):
    stdout, expected = run_solve(tmp_path / "uninterrupted", trained, "--json")
    assert json.loads(stdout)["methods"][0]["method"] == "greedy"
    assert (tmp_path / "uninterrupted/out/report.png").exists()
    assert [row["answer"] for row in expected[:2]] == ["4", "2.0"]
    _, (first_row,) = run_solve(tmp_path, trained, "--limit", 1)
    (tmp_path / "out/solutions.jsonl").write_text(json.dumps(first_row | {"kept": True}) + '\n{"prompt": "The')
    table, actual = run_solve(tmp_path, trained, "--device", "cpu,cpu")
    assert actual[0]["kept"]
    assert "weighted vote" in table
    for key in "candidates", "best":
        assert [row[key] for row in actual] == [row[key] for row in expected]
    with pytest.raises(InputError, match=r"sampling\.seed: saved 0, current 1"):
        run_solve(tmp_path, trained, "--seed", 1)


@pytest.mark.slow
def test_resume_rejects_model_changed_in_middle_of_weights_file(trained, tmp_path):
    create_hf_model(model_directory := tmp_path / "forward", intermediate_size=2048)
    _, expected = run_solve(tmp_path, trained, "--limit", 1, forward=model_directory)
    content = bytearray((model_directory / "model.safetensors").read_bytes())
    assert len(content) > 2 * 2**20 + 1
    content[len(content) // 2] ^= 1
    (model_directory / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=r"forward: saved '\w+', current '\w+'"):
        run_solve(tmp_path, trained, forward=model_directory)
    assert parse_jsonl((tmp_path / "out/solutions.jsonl").read_text()) == expected


@pytest.mark.slow
def test_resume_succeeds_after_updating_fingerprints_from_error_message(trained, tmp_path):
    _, (first_row,) = run_solve(tmp_path, trained, "--limit", 1)
    (tmp_path / "out/solutions.jsonl").write_text(json.dumps(first_row | {"kept": True}) + "\n")
    metadata = json.loads((metadata_path := tmp_path / "out/solve.json").read_text())
    metadata["settings"] |= {"forward": "0" * 16, "reverse": "1" * 16}
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=r"copy the current values into .*solve\.json") as error:
        run_solve(tmp_path, trained, "--limit", 2)
    metadata["settings"] |= dict(re.findall(r"(\w+): saved '\w+', current '(\w+)'", str(error.value)))
    metadata_path.write_text(json.dumps(metadata))
    assert [row.get("kept") for row in run_solve(tmp_path, trained, "--limit", 2)[1]] == [True, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "message"), [({"text": "a"}, "there is no text under"), ({"question": "owl " * 40}, "the question fills")]
)
def test_solve_rejects_invalid_question_before_creating_output(row, message, trained, tmp_path):
    input_path = write_rows(tmp_path / "a.jsonl", [QUESTIONS[0], row])
    options = "--forward", trained["forward"], "--reverse", trained["reverse"], "--instruction", ""
    with pytest.raises(InputError, match=f"line 2: {message}"):
        run_in_process("solve", input_path, *options, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [(), ("--out", "out")])
def test_auto_precision_resumes_in_saved_precision(options, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = "--forward", trained["forward"], "--reverse", trained["reverse"], "--instruction", ""
    command = "solve", write_rows(tmp_path / "questions.jsonl", QUESTIONS), *models, "--max-new-tokens", 2, "-n", 1
    run_in_process(*command, *options, "--limit", 1, "--precision", "bf16")
    run_in_process(*command, *options, "--limit", 2)
    [path] = tmp_path.rglob("solve.json")
    assert json.loads(path.read_text())["settings"]["precision"] == "bf16"
    assert len(parse_jsonl(path.with_name("solutions.jsonl").read_text())) == 2
