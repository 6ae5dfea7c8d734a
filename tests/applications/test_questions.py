"""Tests of `ledom questions`. Scripted outputs replace those of tuned models, which take minutes to train."""

import pytest

import ledom
from helpers import parse_jsonl, run_in_process, write_rows
from ledom.applications import questions
from ledom.data.corpus.discovery import find_input_files
from ledom.data.corpus.records import read_sft_pairs
from ledom.direction import reorder_list
from ledom.errors import InputError
from ledom.inference.generation import GenerationOutput
from model_directories import export_untrained_model

# The continuation of each prompt, by sample index. None reaches the token limit.
SCRIPT = {
    "\n\n21": ["What is 3 * 7?", "what is 3 * 7?", "What is 3 * 8?", "Is it 21?", None, "What is 20 + 1?"],
    "\n\nParis": ["Which city?", "Which river?", "", "", "", ""],
    "What is 3 * 7?\n\n": ["3 * 7 = 21. So it is \\boxed{21}."],
    "What is 3 * 8?\n\n": ["24"],
    "What is 20 + 1?\n\n": [None],
    "Which city?\n\n": ["paris."],
    "Which river?\n\n": ["The Seine"],
}
EXPECTED_PAIRS = [("What is 3 * 7?", "21"), ("Which city?", "Paris")]


@pytest.fixture(scope="module")
def models(tokenizer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("questions")
    return [export_untrained_model(tokenizer, directory / name, name) for name in ("reverse", "forward")]


@pytest.fixture
def sample_indices(tokenizer, monkeypatch):
    """Replace generation by `SCRIPT`, and return a list that collects the reverse model's sample indices."""
    indices = []

    def generate_output(request):
        is_reverse = (direction := request.stopping_criteria.direction) == "reverse"
        prompt_ids = reorder_list(request.prompt_token_ids[1:].tolist(), direction)
        text = SCRIPT[tokenizer.decode(prompt_ids, is_continuation=is_reverse)][request.sample_index % 6]
        indices.extend([request.sample_index] * is_reverse)
        token_ids = reorder_list(
            tokenizer.encode("21" if text is None else text, is_continuation=not is_reverse), direction
        )
        return GenerationOutput(token_ids, [0.0] * len(token_ids), "length" if text is None else "end")

    monkeypatch.setattr(questions, "generate_outputs", lambda _, requests: list(map(generate_output, requests)))
    return indices


def test_command_writes_consistent_pairs_for_fine_tuning(models, sample_indices, tmp_path, capsys):
    answers = write_rows(tmp_path / "answers.jsonl", [{"Answer": 21}, {"Answer": None}, {"Answer": "Paris"}])
    out = tmp_path / "pairs.jsonl"
    run_in_process("questions", answers, "--reverse", models[0], "--forward", models[1], "--samples", 6, "--out", out)
    rows = read_sft_pairs(find_input_files([out])[0], "prompt", "response")
    assert [pair for pairs in rows for pair in pairs] == EXPECTED_PAIRS
    assert [row["answer_index"] for row in parse_jsonl(out.read_text())] == [0, 2]
    assert "Kept 2 of 18 questions" in capsys.readouterr().err


def test_repeated_answers_get_distinct_samples(models, sample_indices):
    pairs = ledom.generate_questions(["21", "Paris", "21"], *models, samples=6)
    assert [(pair["prompt"], pair["response"]) for pair in pairs] == [*EXPECTED_PAIRS, EXPECTED_PAIRS[0]]
    assert sample_indices == list(range(18))


def test_untrained_models_and_overlong_answer_give_no_pairs(models):
    assert ledom.generate_questions(["21", "cat " * 300], *models, max_new_tokens=4) == []


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ("21", {}, "a list of texts"),
        (["21", ["a"]], {}, "item 2: .* must be a text or a number"),
        (["21"], {"samples": 0}, "samples"),
        (["21"], {"match": "exact"}, "match must be"),
    ],
)
def test_invalid_arguments_are_refused(answers, options, message, models):
    with pytest.raises(InputError, match=message):
        ledom.generate_questions(answers, *models, **options)


def test_swapped_models_are_refused(models):
    with pytest.raises(InputError, match="cannot be the reverse model"):
        ledom.generate_questions(["21"], *models[::-1])


@pytest.mark.parametrize(
    ("expected", "actual", "match", "is_same"),
    [
        ("3 + 4 = 7\n#### 7", "4 + 3 is 7.\n#### 7", "auto", True),
        ("3 + 4 = 7\n#### 7", "3 + 4 = 7\n#### 8", "auto", False),
        ("So \\boxed{\\frac{1}{2}}.", "The answer is 0.5", "auto", True),
        ("The answer is 1,000.", "It is 1000", "auto", True),
        ("21", "I do not know.", "auto", False),
        ("21", "It is 21.", "text", False),
        ("Paris has 2 airports", "Rome has 2 airports", "auto", False),
        ("#### 2 cities\nParis has 2 airports", "Rome has 2 airports", "auto", False),
        ("She has 2 cats", "There are 2", "math", True),
        ("Paris", "Rome", "math", False),
    ],
)
def test_answer_comparison(expected, actual, match, is_same):
    assert questions.is_same_answer(expected, actual, match) is is_same
