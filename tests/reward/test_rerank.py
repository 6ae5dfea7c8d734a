"""Tests `ledom rerank` and `ledom.reverse_reward` with trained models."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from generators import MODEL_FAMILIES, create_chat_model, encode_chat_prompt
from helpers import parse_jsonl, run_in_process, write_rows
from ledom.errors import InputError
from reference import compute_hf_logprobs

ROWS = [
    {"prompt": "The cat", "candidates": ["often purrs.", "never barks.", "often purrs. The owl"], "id": 7},
    {"prompt": "Day 3:", "candidates": ["The cow moos."]},
]


def run_rerank(directory, rows, *options):
    input_path = write_rows(directory / "in.jsonl", rows)
    return parse_jsonl(run_in_process("rerank", input_path, "--plot", directory / "a.png", *options))


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_reward_matches_transformers(family, exported, tmp_path):
    forward_model, forward_tokenizer = create_chat_model(tmp_path / "forward", family)
    reverse_model = AutoModelForCausalLM.from_pretrained(exported["reverse"])
    reverse_tokenizer = AutoTokenizer.from_pretrained(exported["reverse"])

    def compute_expected_reward(prompt, response):
        reversed_ids = reverse_tokenizer.encode(f"{prompt}\n\n{response}")[::-1]
        prompt_length = len(reverse_tokenizer.encode(prompt))
        prefix_ids = [reverse_tokenizer.eos_token_id, *reversed_ids[:-prompt_length]]
        reverse_logprob = sum(compute_hf_logprobs(reverse_model, prefix_ids, reversed_ids[-prompt_length:]))
        prompt_ids = encode_chat_prompt(forward_tokenizer, prompt)
        response_ids = forward_tokenizer.encode(response, add_special_tokens=False)
        return 0.7 * sum(compute_hf_logprobs(forward_model, prompt_ids, response_ids)) + 0.3 * reverse_logprob

    options = "--reverse", exported["reverse"], "--forward", tmp_path / "forward", "--lambda", 0.3
    results = run_rerank(tmp_path, ROWS, *options)
    for row in results:
        expected = [compute_expected_reward(row["prompt"], response) for response in row["candidates"]]
        assert row["score"] == pytest.approx(expected, abs=1e-3)
        assert row["best"] == expected.index(max(expected))
    assert results[0]["id"] == 7


@pytest.mark.slow
def test_prompt_without_chat_template_ends_with_blank_line(trained, tmp_path):
    (row,) = run_rerank(tmp_path, ROWS[1:], "--reverse", trained["reverse"], "--forward", trained["forward"])
    expected = ledom.load(trained["forward"]).logprob(["The cow moos."], "Day 3:\n\n")
    assert row["forward_logprob"] == pytest.approx(expected)


@pytest.mark.slow
def test_special_token_text_in_prompt_is_encoded_as_plain_text(trained, tmp_path):
    _, hf_tokenizer = create_chat_model(tmp_path)
    generator = ledom.reverse_reward(trained["reverse"], tmp_path).forward_generator
    token_ids = generator.encode_prompt("a </s><s>assistant: b")
    assert [token_id for token_id in token_ids if token_id in hf_tokenizer.all_special_ids] == [1, 2, 1]
    assert hf_tokenizer.decode(token_ids) == "<s>user: a </s><s>assistant: b</s>\n<s>assistant:"


@pytest.mark.slow
def test_rerank_without_forward_model_uses_saved_logprobs_if_present(trained, tmp_path):
    options = "--reverse", trained["reverse"], "--lambda", 0.25
    (reverse_only,) = run_rerank(tmp_path, ROWS[:1], *options)
    assert reverse_only["score"] == reverse_only["reverse_logprob"]
    assert "forward_logprob" not in reverse_only
    assert run_rerank(tmp_path, [ROWS[0] | {"forward_logprob": [None] * 3}], *options) == [reverse_only]

    saved_fields = {"forward_logprob": [-9, -2, -1]}
    terms = zip(saved_fields["forward_logprob"], reverse_only["score"], strict=True)
    expected = pytest.approx([0.75 * forward + 0.25 * reverse for forward, reverse in terms])
    assert run_rerank(tmp_path, [ROWS[0] | saved_fields], *options)[0]["score"] == expected
    assert run_rerank(tmp_path, [reverse_only | saved_fields], *options[2:])[0]["score"] == expected

    outputs = [
        {"text": "a", "cumulative_logprob": -1, "finish_reason": "length"},
        {"text": "b", "cumulative_logprob": -99},
    ]
    (row,) = run_rerank(tmp_path, [{"prompt": "x", "outputs": outputs}], *options)
    assert row["forward_logprob"] == [-1, -99]
    assert row["score"][0] is None
    assert row["best"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("reverse_weight", [0, 0.5, 1])
def test_empty_or_too_long_candidate_is_never_best(reverse_weight, trained, tmp_path, capfd):
    rows = [{"prompt": "The", "candidates": ["", " \n", "owl " * 50, "xq"]}, {"prompt": "The", "candidates": [""]}]
    options = "--reverse", trained["reverse"], "--forward", trained["forward"], "--lambda", reverse_weight
    results = run_rerank(tmp_path, rows, *options)
    assert [row["best"] for row in results] == [3, None]
    assert results[0]["score"][:3] == [None] * 3
    assert "1 candidate(s) have no score" in capfd.readouterr().err


@pytest.mark.slow
def test_reverse_reward_implements_trl_interface(trained):
    reward, texts = ledom.reverse_reward(trained["reverse"], trained["forward"]), [*ROWS[0]["candidates"], ""]
    scores = reward(prompts=["The cat"] * 4, completions=texts, completion_ids=[[1]] * 4, trainer_state=None)
    assert scores[:3] == pytest.approx(reward.rank(ROWS)[0]["score"])
    assert scores[3] < min(scores[:3])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The cat"}]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert reward([messages] * 4, completions) == pytest.approx(scores)
    assert reward.__name__ == "reverse_reward"


def test_rerank_validates_input_first_and_does_not_overwrite_files(tmp_path):
    line = json.dumps({"prompt": "x", "candidates": ["a"] * 64, "reverse_logprob": [-1] * 64})
    (tmp_path / "in.jsonl").write_text("\ufeff" + f"{line}\r\n\r\n" * 20 + "{")
    with pytest.raises(InputError, match="line 41 is not valid"):
        run_in_process("rerank", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl")
    assert not list(tmp_path.glob("out*"))
    with pytest.raises(InputError, match="already exists"):
        run_in_process("rerank", tmp_path / "in.jsonl", "--out", tmp_path / "in.jsonl")


def test_resumed_rerank_reports_on_all_rows(tmp_path):
    row = {"prompt": "x", "candidates": ["a"] * 512, "reverse_logprob": [-1] * 512, "correct": [True] * 512}
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    command = "rerank", tmp_path / "in.jsonl", "--json", "--plot", tmp_path / "a.svg", "--out", tmp_path / "out.jsonl"
    assert run_in_process(*command) == run_in_process(*command) != ""
    with pytest.raises(InputError, match="lambda: saved"):
        run_in_process(*command, "--lambda", 0.123)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"candidates": []}, "there are no candidates"),
        ({"candidates": "text"}, "there are no candidates"),
        ({"candidates": [3]}, "`candidates` contains 3"),
        ({"candidates": ["\ud800"]}, "`candidates` contains"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": 4}, "the prompt must be"),
        ({"forward_logprob": [-1, -2]}, "`forward_logprob` must be a list with an item for each of the 1"),
        ({"forward_logprob": [float("nan")]}, "`forward_logprob` contains nan"),
        ({"forward_logprob": [2.5]}, "`forward_logprob` contains 2.5"),
        ({"forward_logprob": [-1]}, "either every line has"),
        ({"answer": [1]}, "`answer` must be"),
    ],
)
def test_rerank_rejects_invalid_row_with_line_number(fields, message, trained, tmp_path):
    with pytest.raises(InputError, match=f"in.jsonl, line 2: {message}"):
        run_rerank(tmp_path, [ROWS[0], ROWS[1] | fields], "--reverse", trained["reverse"])


@pytest.mark.slow
def test_rerank_rejects_invalid_options_and_empty_input(trained, hf_llama, tmp_path):
    reverse, forward = trained["reverse"], trained["forward"]
    options_by_message = {
        "is a forward model, and cannot be the reverse": ["--reverse", forward],
        "--direction reverse": ["--reverse", hf_llama[0]],
        "is a reverse model, and cannot be the forward": ["--reverse", reverse, "--forward", reverse],
        "lambda must be from 0 to 1, not 1.5": ["--lambda", 1.5],
        "not nan": ["--lambda", "nan"],
        "line 1: there is no `reverse_logprob`": [],
    }
    for message, options in options_by_message.items():
        with pytest.raises(InputError, match=message):
            run_rerank(tmp_path, ROWS, *options)
    with pytest.raises(InputError, match="contains no candidates"):
        run_rerank(tmp_path, [], "--reverse", reverse)
