"""Tests of `ledom score` and `ledom generate --file` with `--out`, `--share`, token ids and shard sets."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import ledom
from helpers import generate_stories, parse_jsonl, read_shard_texts, run_in_process, write_rows
from ledom.data import resumable_output
from ledom.errors import InputError
from ledom.inference import lazy_model
from model_directories import export_untrained_model

GENERATE_OPTIONS = "--temperature", 1, "--seed", 3, "--samples", 2, "--max-new-tokens", 5


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    return export_untrained_model(tokenizer, tmp_path_factory.mktemp("file-jobs") / "reverse", "reverse")


@pytest.fixture
def input_file(tmp_path, monkeypatch):
    """A file of several batches."""
    monkeypatch.setattr(lazy_model, "_SEQUENCES_PER_CPU", 1)
    rows = [{"text": text, "given": text[:20], "id": index} for index, text in enumerate(generate_stories(14, 0))]
    return write_rows(tmp_path / "in.jsonl", rows)


@pytest.fixture(params=["generate", "score"])
def command(request, model, input_file):
    is_generate = request.param == "generate"
    return ["generate", model, *GENERATE_OPTIONS, "--file", input_file] if is_generate else ["score", model, input_file]


def test_interrupted_command_resumes_to_same_bytes(command, tmp_path, monkeypatch):
    write_atomically = resumable_output.write_atomically

    def fail_on_second_batch(path, data):
        if int(path.stem) == 1:
            raise OSError("the disk is full")
        write_atomically(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(resumable_output, "write_atomically", fail_on_second_batch)
        run_in_process(*command, "--out", tmp_path / "out.jsonl")
    assert not run_in_process(*command, "--out", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == run_in_process(*command)


def test_shares_complete_one_file(command, tmp_path):
    run_in_process(*command, "--out", tmp_path / "out.jsonl", "--share", "1/2")
    assert not (tmp_path / "out.jsonl").exists()
    run_in_process(*command, "--out", tmp_path / "out.jsonl", "--share", "0/2")
    assert (tmp_path / "out.jsonl").read_text() == run_in_process(*command)


def test_changed_model_or_option_is_refused(model, input_file, tokenizer, tmp_path):
    options = "--file", input_file, "--max-new-tokens", 2, "--out", tmp_path / "out.jsonl", "--share", "0/9"
    run_in_process("generate", model, *options)
    run_in_process("generate", shutil.copytree(model, tmp_path / "moved"), *options)
    with pytest.raises(InputError, match="model fingerprint: saved"):
        run_in_process("generate", export_untrained_model(tokenizer, tmp_path / "other"), *options)
    for option, value in ("--min-new-tokens", 1), ("--precision", "bf16"), ("--separator", " "), ("--stop", "a"):
        with pytest.raises(InputError, match=f"{option[2:].replace('-', '_')}: saved"):
            run_in_process("generate", model, *options, option, value)


def test_input_is_not_overwritten(command, input_file):
    expected = input_file.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        run_in_process(*command, "--out", input_file)
    assert input_file.read_bytes() == expected


@pytest.mark.parametrize("value", [[333], [-1], [1.5], ["a"], None])
def test_invalid_last_row_is_reported_before_first_batch(value, model, input_file, tmp_path):
    write_rows(input_file, [{"given": "a"}] * 3 + [{"given": value}])
    with pytest.raises(InputError, match=r"line 4: .*token id"):
        run_in_process("generate", model, "--file", input_file, "--out", tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == [input_file]


def test_token_ids_equal_their_text(command, input_file, tokenizer):
    text_ids, given_ids = tokenizer.encode_pair("The cat", " never purrs.")
    write_rows(input_file, [{"text": "The cat", "given": " never purrs."}, {"text": text_ids, "given": given_ids}])
    logprobs = [row["logprob"] for row in parse_jsonl(run_in_process(*command))]
    assert logprobs[len(logprobs) // 2 :] == pytest.approx(logprobs[: len(logprobs) // 2], abs=1e-4)


def test_generate_passes_minimum_length_and_penalty(model):
    actual = run_in_process("generate", model, " purrs.", "--min-new-tokens", 60, "--repetition-penalty", 9)
    assert actual == ledom.load(model).generate(" purrs.", min_new_tokens=60, repetition_penalty=9) + "\n"
    assert actual != run_in_process("generate", model, " purrs.")


def test_validation_documents_match_transformers(model, workspace, tokenizer, tmp_path):
    run_in_process("score", model, workspace / "a", "--per-token", "--out", tmp_path / "out.jsonl")
    rows = parse_jsonl((tmp_path / "out.jsonl").read_text())
    assert [row["text"] for row in rows] == read_shard_texts(workspace / "a", "validation")
    reference = AutoModelForCausalLM.from_pretrained(model)
    for row in rows:
        token_ids = torch.tensor(
            [[tokenizer.eos_token_id, *tokenizer.encode(row["text"])[::-1], tokenizer.eos_token_id]]
        )
        expected = reference(token_ids, labels=token_ids).loss.item() * row["tokens"]
        assert -row["logprob"] == pytest.approx(expected, rel=1e-4)
        assert row["bits_per_byte"] == pytest.approx(expected / math.log(2) / len(row["text"].encode()), rel=1e-4)
        assert [token["id"] for token in row["per_token"]] == token_ids[0, 1:].flip(0).tolist()


def test_directory_of_shard_sets_names_each_source(model, workspace, tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(workspace / name)
    assert {row["source"] for row in parse_jsonl(run_in_process("score", model, tmp_path))} == {"a", "b"}


def test_options_of_other_input_type_are_refused(model, workspace, input_file):
    with pytest.raises(InputError, match="do not apply to a shard set"):
        run_in_process("score", model, workspace / "a", "--given-key", "given")
    with pytest.raises(InputError, match="--split applies to a shard set"):
        run_in_process("score", model, input_file, "--split", "train")
    with pytest.raises(InputError, match="apply to --file"):
        run_in_process("generate", model, "a", "--out", input_file.with_name("out.jsonl"))
