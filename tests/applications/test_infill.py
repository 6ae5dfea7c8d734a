"""Infilling must recover any span of a text that its models have memorized, whatever the tokens at the joins."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from helpers import parse_jsonl, run_in_process, write_rows
from ledom.applications.model_pair import ModelPair
from ledom.applications.options import InfillConfig
from ledom.applications.proposer import Proposer
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.stored_model import StoredModel
from ledom.cli import application_commands
from ledom.config.schema import ModelConfig
from ledom.errors import InputError
from ledom.model.init import make_weight_initializer
from ledom.tokenizer.loader import open_tokenizer
from reference import compute_hf_logprobs
from third_party_tokenizers import write_hf_tokenizer

pytestmark = pytest.mark.slow  # the fixture trains models

TEXT = "Quick brown foxes jumped over 語中 Привет naïve 🦊 dogs:\n        return lazily."
LONG_TEXT = " ".join(f"word{first}{second}" for first in "abcdefgh" for second in "ijklmnopqr")
CONTEXT = 64
# With these, a byte-level tokenizer learns a token that is 語 and the first byte of the next character.
STRADDLING_TEXTS = [f"a 語{chr(0x4000 + 64 * index + index % 7)}" for index in range(40)]
OPTIONS = {"samples": 3, "max_new_tokens": 16}


def export_memorizing_model(directory, tokenizer, training_direction):
    """Train a model on TEXT and on windows of LONG_TEXT, with transformers and torch.optim, and return `directory`."""
    model_config = ModelConfig(layers=1, hidden=48, heads=2, ffn=64, vocab_size=tokenizer.vocab_size)
    model = StoredModel(
        model_config=model_config,
        read_slice=make_weight_initializer(model_config, 0),
        max_seq_len=CONTEXT,
        direction="forward" if training_direction == "forward" else "reverse",
        is_bidirectional=training_direction == "both",
        tokenizer=tokenizer,
    )
    export_model(model, directory)
    start_ids = {"forward": {1: 2}, "reverse": {-1: 2}, "both": {1: 2, -1: 1}}[training_direction]  # by step
    hf_model, rng = AutoModelForCausalLM.from_pretrained(directory), random.Random(0)
    optimizer = torch.optim.Adam(hf_model.parameters(), 0.01, betas=(0.9, 0.95))
    text_ids, long_ids = tokenizer.encode(TEXT), tokenizer.encode(LONG_TEXT)
    for _ in range(100):
        inputs, labels = [], []
        for step, start_id in start_ids.items():
            inputs.append([start_id, *text_ids[::step], 2])
            labels.append(inputs[-1])
            for start in (rng.randrange(len(long_ids) - len(text_ids)) for _ in range(2)):
                inputs.append([start_id, *long_ids[start : start + len(text_ids) + 1][::step]])
                labels.append([-100, -100, *inputs[-1][2:]])
        optimizer.zero_grad()
        hf_model(torch.tensor(inputs), labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
    [weights_path] = directory.glob("*.safetensors")
    save_file(hf_model.state_dict(), weights_path, {"format": "pt"})
    return directory


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """A byte-level forward and reverse model, and a bidirectional one with a dummy prefix and byte fallback."""
    directory = tmp_path_factory.mktemp("infill")
    texts = [TEXT.replace("語中", "").replace("🦊", ""), LONG_TEXT, *STRADDLING_TEXTS]
    options = {"model_type": "bpe", "vocab_size": 600, "hard_vocab_limit": False, "byte_fallback": True}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    options |= {"allow_whitespace_only_pieces": True, "character_coverage": 1.0}
    lines = "\n".join(texts[:2]).splitlines()
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_prefix=directory / "pieces", **options)
    tokenizers = dict.fromkeys(["forward", "reverse"], write_hf_tokenizer(directory / "bytes", "gpt-2", texts))
    tokenizers["both"] = directory / "pieces.model"
    return {
        name: export_memorizing_model(directory / name, open_tokenizer(path), name) for name, path in tokenizers.items()
    }


@pytest.fixture(scope="module", params=["twins", "bidirectional", "two tokenizers"])
def models(request, model_paths):
    names = {"twins": ["forward", "reverse"], "bidirectional": ["both", "both"], "two tokenizers": ["both", "reverse"]}
    forward, reverse = (ledom.load(model_paths[name], "cpu") for name in names[request.param])
    return {"forward": forward, "reverse": reverse}


@pytest.mark.parametrize(
    "middle",
    [
        " brown foxes",
        "ick brown f",  # both joins are inside tokens
        "ro",  # the middle is inside one token
        "brown ",
        "中 При",  # the left join is inside a token that ends inside a character
        "er 語",
        "ет naï",
        "🦊",
        "    return",
        "Quick br",  # the prefix is empty
        "urn lazily.",  # the suffix is empty
    ],
)
def test_memorized_span_is_recovered(models, middle):
    prefix, suffix = TEXT.split(middle)
    assert ledom.infill(prefix, suffix, **models, **OPTIONS)[0].text == middle


@pytest.mark.parametrize("models", ["twins", "bidirectional"], indirect=True)
@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_each_direction_alone_proposes_the_span_at_every_join(models, direction):
    proposer = Proposer(ModelPair(**models, device="cpu", precision="fp32").load_models()[direction == "reverse"])
    config, missed_spans = InfillConfig(samples=1, max_new_tokens=6), []
    for start in range(TEXT.index("over"), TEXT.index("return")):
        [middles] = proposer.sample_middles(TEXT[:start], TEXT[start + 2 :], config)
        if TEXT[start : start + 2] not in middles:
            missed_spans.append(TEXT[start : start + 2])
    assert missed_spans == []


def test_middle_is_empty_if_the_text_is_complete(models):
    assert ledom.infill(TEXT[:9], TEXT[9:], **models, **OPTIONS)[0].text == ""


def test_prefix_and_suffix_may_both_be_empty(models):
    assert ledom.infill("", "", **models, samples=1, max_new_tokens=32)[0].text == TEXT


@pytest.mark.parametrize("middle", ["dbj wordbk w", "rddq worddr word", "hk wordhl"])
def test_context_longer_than_the_models_is_truncated(models, middle):
    prefix, suffix = LONG_TEXT.split(middle)
    assert ledom.infill(prefix, suffix, **models, **OPTIONS)[0].text == middle


def test_huge_context_is_truncated_to_the_text_beside_the_gap(models):
    prefix, suffix = LONG_TEXT.split("wordek")
    assert ledom.infill("汉" * 10**6 + prefix, suffix + "字" * 10**6, **models, **OPTIONS)[0].text == "wordek"


@pytest.mark.parametrize(("prefix", "suffix"), [("Quick br", "es jumped"), ("", " foxes"), ("over 語", "")])
def test_scores_match_transformers(model_paths, prefix, suffix):
    paths = {"forward": model_paths["forward"], "reverse": model_paths["both"]}
    middles = ledom.infill(prefix, suffix, **paths, device="cpu", **OPTIONS)
    for direction, step, start_id, far_text in [("forward", 1, 2, suffix), ("reverse", -1, 1, prefix)]:
        hf_model = AutoModelForCausalLM.from_pretrained(paths[direction])
        tokenizer = AutoTokenizer.from_pretrained(paths[direction])
        for middle in middles:
            token_ids = tokenizer(prefix + middle.text + suffix, add_special_tokens=False).input_ids[::step]
            expected = sum(compute_hf_logprobs(hf_model, [start_id], token_ids + ([] if far_text else [2])))
            assert middle.logprobs[direction] == pytest.approx(expected, abs=1e-3)
    assert [middle.score for middle in middles] == sorted((sum(m.logprobs.values()) / 2 for m in middles), reverse=True)


def test_pattern_constrains_the_middle(models):
    middles = ledom.infill("Quick", " jumped", **models, pattern=r" \w+", **OPTIONS)
    assert {" brown", " foxes"} <= {middle.text for middle in middles}
    assert {middle.text.count(" ") for middle in middles} == {1}


def test_bidirectional_model_is_loaded_once(model_paths):
    forward_lm, reverse_lm = ModelPair(model_paths["both"], model_paths["both"], "cpu", "fp32").load_models()
    assert forward_lm.executor is reverse_lm.executor


def test_command_prints_the_middle(model_paths):
    command = "infill", "Qu", TEXT[13:], "--forward", model_paths["forward"], "--reverse", model_paths["reverse"]
    assert json.loads(run_in_process(*command, "--json"))["text"] == TEXT[2:13]
    assert run_in_process("infill", "", TEXT[13:], "--reverse", model_paths["both"]) == TEXT[:13] + "\n"


def test_command_resumes_a_file(model_paths, tmp_path, monkeypatch):
    gaps = [{"id": 1, "prompt": TEXT[:5], "Suffix": TEXT[11:]}, {"id": 2, "prompt": None, "suffix": TEXT[3:]}]
    file, out = write_rows(tmp_path / "gaps.jsonl", gaps), tmp_path / "middles.jsonl"
    command = "infill", "--file", file, "--prefix-key", "prompt", "--reverse", model_paths["both"], "--samples", 2
    monkeypatch.setattr(application_commands, "_GAPS_PER_BATCH", 1)
    run_in_process(*command, "--out", out, "--share", "1/2")
    run_in_process(*command, "--out", out)
    assert out.read_text() == run_in_process(*command)
    assert [(row["id"], row["text"]) for row in parse_jsonl(out.read_text())] == [(1, " brown"), (2, "Qui")]
    with pytest.raises(InputError, match="seed: saved 0"):
        run_in_process(*command, "--out", out, "--seed", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a b", "needs a forward and a reverse model"),
        ("a b --reverse {reverse}", "cannot be the forward model"),
        ("a b --forward {both} --reverse {forward}", "cannot be the reverse model"),
        ("a --reverse {both}", "either PREFIX and SUFFIX, or --file"),
        ("a b --reverse {both} --out middles.jsonl", "need --file"),
        ("a b --reverse {both} --pattern (", "not a regular expression"),
        ("a b --reverse {both} --pattern zzz --samples 1", "no candidate matches"),
        ("a b --reverse {both} --samples 0", "samples must be at least 1"),
        ("a b --reverse {both} --max-context-tokens 3", "max_context_tokens is 3"),
        ("a \udcff --reverse {both}", "suffix is not valid Unicode"),
    ],
)
def test_invalid_argument_is_named(model_paths, arguments, message):
    with pytest.raises(InputError, match=message):
        run_in_process("infill", *(argument.format(**model_paths) for argument in arguments.split()))
