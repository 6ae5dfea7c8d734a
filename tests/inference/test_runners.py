"""Compares both implementations of `ModelRunner` with plain transformers on one sequence at a time."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ledom
from families import FAMILY_NAMES, write_tiny_model
from ledom.checkpoint import loader
from ledom.errors import InputError
from ledom.inference.generation import StoppingCriteria, generate_outputs
from ledom.inference.runners.huggingface import HuggingFaceRunner
from ledom.inference.runners.native import NativeRunner
from ledom.inference.sampling import SamplingParams
from ledom.inference.scoring import score_continuations
from model_directories import edit_json
from reference import compute_hf_logprobs

MAX_SEQ_LEN = 40
# Every vocabulary is larger than the tokenizer's.
BASE_CONFIG = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
BASE_CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
BASE_CONFIG |= {"max_position_embeddings": MAX_SEQ_LEN, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GEMMA_CONFIG = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
VISION_CONFIG = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
BART_CONFIG = {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.5, "forced_eos_token_id": None}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
HF_CONFIGS = {
    "gemma3_text": BASE_CONFIG | GEMMA_CONFIG | {"final_logit_softcapping": 2.0},
    "gemma3": {"text_config": BASE_CONFIG | GEMMA_CONFIG, "vision_config": VISION_CONFIG},
    "gpt2": BASE_CONFIG,  # a position beyond the context raises IndexError
    "mistral": BASE_CONFIG | {"sliding_window": 4},
    "mamba": BASE_CONFIG,
    "rwkv": BASE_CONFIG,  # ignores the attention mask, and decodes a batch incorrectly
    "bart": BASE_CONFIG | BART_CONFIG,  # has no position_ids
    "phi3": BASE_CONFIG | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20},
}
MODEL_NAMES = [*(f"native-{family}" for family in FAMILY_NAMES), *HF_CONFIGS]
PROMPTS = [[5, 6, 7], [5, 6, 7, 8, 9, 10, 11], [9, 8, 7], [4], list(range(3, MAX_SEQ_LEN))]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def write_hf_model(tmp_path_factory):
    tokenizer_directory = tmp_path_factory.mktemp("tokenizer")
    write_tiny_model("qwen2", tokenizer_directory)
    hf_tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)

    def write(model_type, directory, **overrides):
        torch.manual_seed(0)
        hf_config = AutoConfig.for_model(model_type, **HF_CONFIGS.get(model_type, BASE_CONFIG) | overrides)
        hf_model = AutoModelForCausalLM.from_config(hf_config).eval()
        hf_model.save_pretrained(directory)
        hf_tokenizer.save_pretrained(directory)
        return hf_model

    return write


@pytest.fixture(scope="module")
def load_models(tmp_path_factory, write_hf_model):
    @cache
    def load(name):
        directory, family = tmp_path_factory.mktemp(name), name.removeprefix("native-")
        hf_model = write_hf_model(name, directory) if name == family else write_tiny_model(family, directory)
        return ledom.load(directory, "cpu"), hf_model

    return load


def decode_greedily(hf_model, prompt, token_count, allowed_ids):
    """Return the most probable of `allowed_ids` at each step, computed without a cache."""
    token_ids = []
    for _ in range(token_count):
        logits = hf_model(torch.tensor([prompt + token_ids])).logits[0, -1]
        token_ids.append(allowed_ids[logits[allowed_ids].argmax()])
    return token_ids


@pytest.mark.parametrize("max_logit_count", [400 * 5, 2**29])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_scores_match_transformers(name, max_logit_count, load_models):
    lm, hf_model = load_models(name)
    assert type(lm.executor.model) is (HuggingFaceRunner if name in HF_CONFIGS else NativeRunner)
    pairs = [(prompt[:9], [*prompt[::-1][:21], 12, 13]) for prompt in PROMPTS]
    with patch("ledom.inference.runners.huggingface._MAX_LOGIT_COUNT", max_logit_count):
        actual = score_continuations(lm.executor, pairs)
    for pair, scores in zip(pairs, actual, strict=True):
        assert scores.logprobs == pytest.approx(compute_hf_logprobs(hf_model, *pair), abs=1e-4)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_greedy_batch_matches_transformers_within_tokenizer_vocabulary(name, load_models):
    lm, hf_model = load_models(name)
    allowed_ids = [token_id for token_id, text in enumerate(lm.tokenizer.token_bytes) if text]
    outputs = lm.generate_from_ids(PROMPTS, SamplingParams(8), StoppingCriteria(lm.tokenizer.token_bytes, []))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        token_count = min(8, lm.context + 1 - len(prompt))
        assert output.token_ids == decode_greedily(hf_model, prompt, token_count, allowed_ids)
        expected = compute_hf_logprobs(hf_model, prompt, output.token_ids[:-1])
        assert output.logprobs[:-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["native-qwen2", *HF_CONFIGS])
def test_seeded_samples_with_stop_string_do_not_depend_on_batch(name, load_models):
    lm, givens = load_models(name)[0], ["The cat", "Day 7: the dog ran", "A"]
    options = {"temperature": 3.0, "seed": 1, "max_new_tokens": 8, "stop": ["e", "a", "o"], "samples": 3}
    batched = [sample for samples in lm.complete(givens, **options) for sample in samples]
    separate = [sample for given in givens for sample in lm.complete([given], **options)[0]]
    assert [sample.text for sample in batched] == [sample.text for sample in separate]
    assert [sample.logprob for sample in batched] == pytest.approx([sample.logprob for sample in separate], abs=1e-3)
    assert "stop" in {sample.finish for sample in batched}


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_generation_continued_from_cached_prefix_matches_transformers(family, load_models):
    lm, hf_model = load_models(f"native-{family}")
    prompts, criteria = PROMPTS, StoppingCriteria([b"x"] * 400, [], [b"xxx"])
    for extends_output in False, True:
        requests = lm.build_requests(prompts, SamplingParams(9), criteria)
        outputs = generate_outputs(lm.executor, [replace(x, extends_output=extends_output) for x in requests])
        prompts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    for prompt, token_ids, output in zip(PROMPTS, prompts, outputs, strict=True):
        expected = compute_hf_logprobs(hf_model, prompt, token_ids[len(prompt) :])
        assert output.logprobs == pytest.approx(expected[3:], abs=1e-4)


@pytest.mark.parametrize(("name", "expected"), [("gemma3", [4]), ("gpt2", [4]), ("bart", [1, 2, 1])])
def test_generate_batches_prompts_where_safe(name, expected, load_models):
    lm = load_models(name)[0]
    runner, arguments = lm.executor.model, (PROMPTS[:4], SamplingParams(2), lm.build_stopping_criteria([], "forward"))
    lm.generate_from_ids(*arguments)  # runs the probes
    with patch.object(runner.model, "generate", wraps=runner.model.generate) as generate:
        lm.generate_from_ids(*arguments)
    assert [len(call.args[0]) for call in generate.call_args_list] == expected


@pytest.mark.parametrize("name", ["native-qwen2", "gpt2"])
def test_generation_config_adds_only_eos_ids_and_repetition_penalty(name, write_hf_model, tmp_path):
    hf_model = write_hf_model(name, tmp_path) if name in HF_CONFIGS else write_tiny_model("qwen2", tmp_path)
    input_ids = AutoTokenizer.from_pretrained(tmp_path)("The cat", return_tensors="pt").input_ids
    options = {"repetition_penalty": 1.5, "suppress_tokens": [0, 1, 2, *range(330, 400)], "max_new_tokens": 12}
    expected = hf_model.generate(input_ids, **options)[0, input_ids.size(1) :].tolist()
    fields = {"do_sample": True, "temperature": 9.0, "top_k": 5, "min_p": 0.5, "num_return_sequences": 2}
    fields |= {"max_new_tokens": 2, "repetition_penalty": 1.5, "eos_token_id": [0, expected[-1]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(fields))
    ((completion,),) = ledom.load(tmp_path, "cpu").complete(["The cat"])
    expected = expected[: expected.index(expected[-1])]
    assert ([token.id for token in completion.tokens], completion.finish) == (expected, "end")
    assert completion.logprob == pytest.approx(sum(compute_hf_logprobs(hf_model, input_ids[0], expected)), abs=1e-3)


def test_reverse_model_runs_on_transformers_on_two_devices(write_hf_model, tmp_path):
    hf_model = write_hf_model("gpt2", tmp_path)
    lm = ledom.load(tmp_path, "cpu,cpu", direction="reverse")
    with closing(lm.executor):
        actual, text = lm.logprob("The cat", " sat"), lm.generate(" sat", max_new_tokens=4)
    given_ids, text_ids = (lm.tokenizer.encode(part)[::-1] for part in (" sat", "The cat"))
    assert actual == pytest.approx(sum(compute_hf_logprobs(hf_model, [0, *given_ids], text_ids)), abs=1e-3)
    edit_json(tmp_path / "config.json", direction="reverse")
    assert text == ledom.load(tmp_path, "cpu").generate(" sat", max_new_tokens=4)
    with pytest.raises(InputError, match="is a reverse model"):
        ledom.load(tmp_path, direction="forward")


def test_load_resolves_model_once_and_logs_runner(write_hf_model, tmp_path):
    write_hf_model("mistral", tmp_path / "window")
    write_tiny_model("qwen3", tmp_path / "full")
    with (
        patch.object(loader, "resolve_model_directory", side_effect=[tmp_path / "window", tmp_path / "full"]),
        patch("ledom.utils.logging.log.info") as log_info,
    ):
        ledom.load("lab/window", "cpu")
        ledom.load("lab/full", "cpu")
    assert "Running lab/window on transformers, because lab/window has sliding_window=4" in str(log_info.mock_calls)
    assert "Running lab/full on Ledom's decoder" in str(log_info.mock_calls)


def test_load_rejects_encoder(write_hf_model, tmp_path):
    write_hf_model("bert", tmp_path)
    with pytest.raises(InputError, match="attends to later tokens"):
        ledom.load(tmp_path, "cpu")


def test_load_rejects_stored_layer_missing_from_config(write_hf_model, tmp_path):
    write_hf_model("mistral", tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1, layer_types=...)
    with pytest.raises(InputError, match=r"model\.layers\.1\."):
        ledom.load(tmp_path, "cpu")


def test_token_id_outside_model_vocabulary_is_input_error(write_hf_model, tmp_path):
    write_hf_model("gpt2", tmp_path, vocab_size=260)
    with pytest.raises(InputError, match="vocab_size=260, but a text has token id"):
        ledom.load(tmp_path, "cpu").logprob("Day 7: the cat")
