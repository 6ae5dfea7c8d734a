"""Each field of a model's config files is either applied, or rejected with an error that names it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from helpers import FORMAT_1, encode_jsonl, make_shards, read_shard_texts
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.loader import open_any_model, open_model
from ledom.checkpoint.stored_model import StoredModel
from ledom.errors import InputError
from ledom.inference.sampling import SamplingParams
from ledom.run.config import load_config
from ledom.tokenizer.chat_template import ChatTemplate
from ledom.tokenizer.huggingface import HuggingFaceTokenizer
from ledom.tokenizer.loader import open_tokenizer
from model_directories import (
    PROMPT_TEXT,
    TEXT,
    assert_ledom_matches_transformers,
    edit_json,
    export_directory,
    export_untrained_model,
)
from reference import compute_hf_logprobs
from third_party_tokenizers import train_sentencepiece_tokenizer

CHAT_TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "The cat"}]


@pytest.fixture
def source_directory(hf_llama, tmp_path):
    """An editable copy of a third-party model."""
    return shutil.copytree(hf_llama[0], tmp_path / "source")


def read_config(directory, name="config.json"):
    return json.loads((directory / name).read_text())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("is_causal", None),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("attention_chunk_size", 8),
        ("rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("rope_scaling", "linear"),
        ("configuration_files", ["config.4.0.0.json"]),
        ("transformers_weights", "missing.safetensors"),
        ("max_position_embeddings", None),
        ("ledom_pair_layout", {"separator": 3}),
    ],
)
def test_open_model_rejects_unsupported_config_field(key, value, source_directory):
    edit_json(source_directory / "config.json", **{key: value})
    with pytest.raises(InputError, match=key):
        open_model(source_directory)


def test_open_any_model_rejects_non_causal_model_and_unmerged_adapter(source_directory):
    edit_json(source_directory / "config.json", is_causal=False)
    with pytest.raises(InputError, match="is_causal"):
        open_any_model(source_directory)
    edit_json(source_directory / "config.json", is_causal=...)
    edit_json(source_directory / "adapter_config.json", peft_type="LORA")
    with pytest.raises(InputError, match=r"adapter_config\.json"):
        open_any_model(source_directory)


def test_open_model_rejects_missing_tokenizer_files(source_directory):
    for path in source_directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json|Hugging Face tokenizer"):
        open_model(source_directory)


def test_open_model_rejects_malformed_weights_file_and_index(source_directory):
    (source_directory / "model.safetensors").unlink()
    torch.save({"state_dict": {}}, source_directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="flat state dict"):
        open_model(source_directory)
    edit_json(source_directory / "model.safetensors.index.json", metadata={})
    with pytest.raises(InputError, match="weight_map"):
        open_model(source_directory)


def test_generation_stops_at_ordinary_token_declared_as_eos(source_directory):
    (completion,) = ledom.load(source_directory).complete([PROMPT_TEXT], max_new_tokens=3)[0]
    assert completion.finish == "length"
    lm = ledom.load(source_directory)
    prompt_ids = torch.tensor([lm.encode_pair("", PROMPT_TEXT)[0]])
    token_ids = (
        AutoModelForCausalLM.from_pretrained(source_directory).generate(prompt_ids, max_new_tokens=2)[0, -2:].tolist()
    )
    edit_json(source_directory / "generation_config.json", eos_token_id=token_ids[1])
    (completion,) = ledom.load(source_directory).complete([PROMPT_TEXT], max_new_tokens=3)[0]
    assert completion.text == lm.tokenizer.decode(token_ids[:1])
    assert completion.finish == "end"


@pytest.mark.parametrize("penalty", [0.5, 3.0])
def test_repetition_penalty_matches_transformers(penalty, source_directory):
    prompt_texts, eos_token_ids = [PROMPT_TEXT, "The", TEXT, "a a a"], list(range(0, 300, 12))  # varied output lengths
    edit_json(source_directory / "generation_config.json", eos_token_id=[1, 2, *eos_token_ids])
    unpenalized = ledom.load(source_directory).generate(prompt_texts, max_new_tokens=40)
    edit_json(source_directory / "generation_config.json", repetition_penalty=penalty)
    lm, hf_model = ledom.load(source_directory), AutoModelForCausalLM.from_pretrained(source_directory)
    prompts = [lm.encode_pair("", text)[0] for text in prompt_texts]
    outputs = lm.generate_from_ids(prompts, SamplingParams(40), lm.build_stopping_criteria([], "forward"))
    for prompt_ids, output in zip(prompts, outputs, strict=True):
        expected = hf_model.generate(torch.tensor([prompt_ids]), max_new_tokens=40)[0, len(prompt_ids) :].tolist()
        assert output.token_ids == [
            token_id for token_id in expected if token_id not in lm.prompt_format.stop_token_ids
        ]
        assert output.logprobs == pytest.approx(compute_hf_logprobs(hf_model, prompt_ids, output.token_ids), abs=1e-3)
    assert lm.generate(prompt_texts, max_new_tokens=40) != unpenalized


@pytest.mark.parametrize("file_name", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(("key", "value"), [("suppress_tokens", [5]), ("forced_bos_token_id", 0), ("num_beams", 4)])
def test_unsupported_generation_field_is_rejected_only_for_generation(
    file_name, key, value, source_directory, tmp_path
):
    expected = ledom.load(source_directory).logprob(TEXT)
    (source_directory / "generation_config.json").unlink()
    edit_json(source_directory / file_name, **{key: value})
    lm = ledom.load(source_directory)
    assert lm.logprob(TEXT) == expected
    with pytest.raises(InputError, match=f"{file_name} has {key}"):
        lm.generate(PROMPT_TEXT)
    assert read_config(export_directory(source_directory, tmp_path / "export"), file_name)[key] == value


@pytest.mark.parametrize("tokenizer_type", ["sentencepiece", "hugging-face"])
@pytest.mark.slow
def test_export_resaved_with_truncation_does_not_truncate(tokenizer_type, tokenizer, hf_llama, tmp_path):
    original = tokenizer if tokenizer_type == "sentencepiece" else open_tokenizer(hf_llama[0])
    exported_directory = export_untrained_model(original, tmp_path / "export")
    hf_tokenizer = AutoTokenizer.from_pretrained(exported_directory)
    hf_tokenizer("The cat", truncation=True, padding="max_length", max_length=8)
    hf_tokenizer.save_pretrained(resaved_directory := tmp_path / "tuned")
    AutoModelForCausalLM.from_pretrained(exported_directory).save_pretrained(resaved_directory)
    assert ledom.load(resaved_directory).logprob(TEXT, PROMPT_TEXT) == ledom.load(exported_directory).logprob(
        TEXT, PROMPT_TEXT
    )

    (tmp_path / "corpus.jsonl").write_bytes(encode_jsonl([TEXT * 9, "a"]))
    make_shards([tmp_path / "corpus.jsonl"], resaved_directory, tmp_path / "shards")
    assert sorted(read_shard_texts(tmp_path / "shards")) == [TEXT * 9, "a"]

    hf_tokenizer.save_pretrained(exported_directory)
    expected = tokenizer if tokenizer_type == "sentencepiece" else open_tokenizer(resaved_directory)
    assert open_tokenizer(exported_directory).sha256 == expected.sha256


def test_saved_tokenizer_definition_neither_truncates_nor_adds_tokens(hf_llama):
    """Shards prepared from an export that transformers saved again contain such a definition."""
    saved_tokenizer = HuggingFaceTokenizer((hf_llama[0] / "tokenizer.json").read_bytes(), "</s>")
    assert read_config(hf_llama[0], "tokenizer.json")["truncation"]
    assert saved_tokenizer.encode(TEXT) == open_tokenizer(hf_llama[0]).encode(TEXT)


@pytest.mark.parametrize("tokenizer_type", ["bpe", "unigram", "hugging-face"])
def test_export_without_checksum_preserves_tokenizer_hash(tokenizer_type, hf_llama, tmp_path):
    if tokenizer_type == "unigram":  # with enough scores that a JSON round trip changes some
        tokenizer = train_sentencepiece_tokenizer(
            tmp_path / "model", [str(index**3) for index in range(3000)], vocab_size=1000
        )
    else:
        tokenizer = open_tokenizer(FORMAT_1 / "shards" if tokenizer_type == "bpe" else hf_llama[0])
    edit_json(export_untrained_model(tokenizer, tmp_path / "export") / "config.json", ledom_tokenizer=...)
    assert open_tokenizer(tmp_path / "export").sha256 == tokenizer.sha256


def test_export_fine_tuned_with_new_eos_preserves_bos_token(tokenizer, tmp_path):
    exported_directory = export_untrained_model(tokenizer, tmp_path / "export", "reverse", is_bidirectional=True)
    hf_tokenizer = AutoTokenizer.from_pretrained(exported_directory)
    hf_tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    hf_tokenizer.save_pretrained(exported_directory)
    with pytest.raises(InputError, match="bos_token_id"):
        open_model(exported_directory)
    edit_json(exported_directory / "config.json", direction="reverse")
    stored_model = open_model(exported_directory)
    assert stored_model.build_prompt([]) == [tokenizer.eos_token_id]
    assert stored_model.stop_token_ids == [tokenizer.vocab_size, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"eos_token": "<s>"}, "eos_token"),
        ({"bos_token": {"content": "<bos>"}}, "bos_token"),
        ({"add_prefix_space": True}, "add_prefix_space"),
        ({"added_tokens_decoder": {"333": {"content": "zebra", "special": False}}}, "zebra"),
        ({"added_tokens_decoder": {"333": {"content": "<|PAD|>", "special": True}}}, None),
    ],
)
def test_custom_tokenizer_config_must_match_sentencepiece_model(fields, message, source_directory, tokenizer, tmp_path):
    (source_directory / "tokenizer.json").unlink()
    tokenizer.save(source_directory)
    (source_directory / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["a.B", None]}} | fields)
    )
    if message:
        with pytest.raises(InputError, match=message):
            open_model(source_directory)
        return
    exported_directory = export_directory(source_directory, tmp_path / "export")
    assert AutoTokenizer.from_pretrained(exported_directory).convert_tokens_to_ids("<|PAD|>") == 333
    assert open_model(source_directory).build_prompt([]) == [1]
    assert open_model(exported_directory).build_prompt([]) == [1]
    assert AutoTokenizer.from_pretrained(exported_directory)(TEXT).input_ids == [1, *tokenizer.encode(TEXT)]


@pytest.mark.parametrize("storage", ["key", "list", "files"])
def test_export_preserves_chat_templates(storage, source_directory, tmp_path):
    if storage == "files":
        hf_tokenizer = AutoTokenizer.from_pretrained(source_directory)
        hf_tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": "tools"}
        hf_tokenizer.save_pretrained(source_directory)
    else:
        template = CHAT_TEMPLATE if storage == "key" else [{"name": "default", "template": CHAT_TEMPLATE}]
        edit_json(source_directory / "tokenizer_config.json", chat_template=template)
    exported_directory = export_directory(source_directory, tmp_path / "export")
    source_tokenizer, exported_tokenizer = map(AutoTokenizer.from_pretrained, (source_directory, exported_directory))
    assert exported_tokenizer.chat_template == source_tokenizer.chat_template
    expected = [1, *open_tokenizer(source_directory).encode("The cat"), 2]
    assert exported_tokenizer.apply_chat_template(MESSAGES, return_dict=True)["input_ids"] == expected

    edit_json(exported_directory / "tokenizer_config.json", split_special_tokens=True)
    assert ChatTemplate(exported_directory, open_tokenizer(exported_directory)).encode_messages(MESSAGES) == expected


def test_export_preserves_config_fields_licence_and_source_card(source_directory, tmp_path):
    edit_json(
        source_directory / "config.json", attention_dropout=0.1, pad_token_id=0, project="x", torch_dtype="float16"
    )
    edit_json(source_directory / "generation_config.json", do_sample=True, temperature=0.6, eos_token_id=[2, 0])
    edit_json(
        source_directory / "tokenizer_config.json", pad_token="<unk>", padding_side="left", extra_special_tokens=["<s>"]
    )
    (source_directory / "LICENSE.txt").write_text("licence")
    (source_directory / "README.md").write_text("card")
    exported_directory = export_directory(export_directory(source_directory, tmp_path / "first"), tmp_path / "second")

    config = read_config(exported_directory)
    assert config["attention_dropout"] == 0.1
    assert config["pad_token_id"] == 0
    assert config["project"] == "x"
    assert "torch_dtype" not in config
    assert read_config(exported_directory, "generation_config.json") == read_config(
        source_directory, "generation_config.json"
    )
    assert (exported_directory / "LICENSE.txt").read_text() == "licence"
    assert (exported_directory / "README.source.md").read_text() == "card"
    source_tokenizer, exported_tokenizer = map(AutoTokenizer.from_pretrained, (source_directory, exported_directory))
    assert exported_tokenizer.special_tokens_map == source_tokenizer.special_tokens_map
    assert exported_tokenizer.all_special_ids == source_tokenizer.all_special_ids
    assert exported_tokenizer(["a", TEXT], padding=True).data == source_tokenizer(["a", TEXT], padding=True).data
    assert open_tokenizer(exported_directory).sha256 == open_tokenizer(source_directory).sha256
    assert_ledom_matches_transformers(exported_directory)


def test_export_marks_sft_model_as_fine_tuned(source_directory, tmp_path):
    assert "ledom_fine_tuned" not in read_config(export_directory(source_directory, tmp_path / "untuned"))
    config, imported = load_config("reverse-reward", [f"init_from={source_directory}"]), open_model(source_directory)
    export_model(StoredModel.from_run_config(config, imported.tokenizer, imported.read_slice), tmp_path / "first")
    assert read_config(export_directory(tmp_path / "first", tmp_path / "second"))["ledom_fine_tuned"] is True


def test_export_has_direction_only_if_declared(source_directory, tmp_path):
    exported_directory = export_directory(source_directory, tmp_path / "export")
    assert "direction" not in read_config(exported_directory)
    assert "tags: [ledom]" in (exported_directory / "README.md").read_text()
    assert read_config(export_directory(exported_directory, tmp_path / "forward", "forward"))["direction"] == "forward"

    expected = ledom.load(source_directory, direction="reverse").logprob(PROMPT_TEXT, TEXT)
    assert ledom.load(exported_directory, direction="reverse").logprob(PROMPT_TEXT, TEXT) == expected
    reverse_directory = export_directory(exported_directory, tmp_path / "reverse", "reverse")
    assert ledom.load(reverse_directory).logprob(PROMPT_TEXT, TEXT) == expected
    assert AutoTokenizer.from_pretrained(reverse_directory)(TEXT).input_ids == open_tokenizer(source_directory).encode(
        TEXT
    )
    assert read_config(reverse_directory, "generation_config.json")["bos_token_id"] == 2
