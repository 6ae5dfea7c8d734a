"""Tests of the public `LanguageModel` interface, mostly on the trained models of both directions."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import ledom
from ledom.errors import InputError
from ledom.inference.generation import GenerationOutput
from ledom.inference.scoring import score_continuations
from ledom.model.rope import get_rope_table
from reference import create_hf_model

pytestmark = pytest.mark.slow

EOS_TOKEN_ID = 2

sequences = st.lists(st.integers(3, 332), min_size=1, max_size=12)


@pytest.fixture(scope="module")
def reverse_lm(trained):
    return ledom.load(trained["reverse"], "cpu")


@pytest.fixture(scope="module")
def forward_lm(trained):
    return ledom.load(trained["forward"], "cpu")


def compute_suffix_logprob(directory, token_ids, suffix_length):
    """Return the log-probability of the last `suffix_length` of `token_ids`, computed by transformers."""
    logprobs = AutoModelForCausalLM.from_pretrained(directory)(torch.tensor([token_ids[:-1]])).logits[0].log_softmax(-1)
    return sum(logprobs[i - 1, token_ids[i]].item() for i in range(len(token_ids) - suffix_length, len(token_ids)))


def test_logprob_matches_transformers(reverse_lm, forward_lm, exported, tokenizer):
    left, right = tokenizer.encode("The cat oft"), tokenizer.encode("en purrs. 🙂")
    expected = compute_suffix_logprob(exported["reverse"], [EOS_TOKEN_ID, *right[::-1], *left[::-1]], len(left))
    assert reverse_lm.logprob("The cat oft", given="en purrs. 🙂") == pytest.approx(expected, abs=1e-4)
    expected = compute_suffix_logprob(exported["forward"], [EOS_TOKEN_ID, *left, *right], len(right))
    assert forward_lm.logprob("en purrs. 🙂", given="The cat oft") == pytest.approx(expected, abs=1e-4)


@given(first_prefix=sequences, second_prefix=sequences, suffix=sequences)
def test_reverse_logprobs_do_not_depend_on_preceding_text(reverse_lm, first_prefix, second_prefix, suffix):
    def score_suffix(prefix):
        (scores,) = score_continuations(reverse_lm.executor, [([EOS_TOKEN_ID], (prefix + suffix)[::-1])])
        return scores.logprobs[: len(suffix)]

    torch.testing.assert_close(score_suffix(first_prefix), score_suffix(second_prefix), atol=1e-4, rtol=0)


def test_trained_models_predict_in_their_own_direction(reverse_lm, forward_lm):
    assert (reverse_lm.direction, forward_lm.direction) == ("reverse", "forward")
    for animal, sound in ("cat", "purrs"), ("dog", "barks"):
        assert reverse_lm.generate(f" often {sound}.", max_new_tokens=8).endswith(f"The {animal}")
        assert forward_lm.generate(f"Day 1: The {animal} often", max_new_tokens=8).startswith(f" {sound}.")
    correct_logprob, incorrect_logprob = reverse_lm.logprob([" cat", " dog"], given=" often purrs.")
    assert correct_logprob > incorrect_logprob + 1


def test_greedy_generate_matches_transformers(reverse_lm, exported, tokenizer):
    prompt = [EOS_TOKEN_ID, *tokenizer.encode(" never hoots.")[::-1]]
    hf_model = AutoModelForCausalLM.from_pretrained(exported["reverse"])
    new_ids = hf_model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
    assert reverse_lm.generate(" never hoots.", max_new_tokens=20) == tokenizer.decode(new_ids[::-1])


def test_list_arguments_match_single_calls(reverse_lm):
    texts, givens = ["The cat", "", "Day 3: The owl never hoots. The cow"], [" purrs.", "x", ""]
    expected = [reverse_lm.logprob(*pair) for pair in zip(texts, givens, strict=True)]
    assert reverse_lm.logprob(texts, givens) == pytest.approx(expected, abs=1e-4)
    assert reverse_lm.generate(givens) == [reverse_lm.generate(given) for given in givens]


def test_logprob_accepts_empty_input(reverse_lm):
    assert reverse_lm.logprob("", "x") == 0
    assert reverse_lm.logprob("") == 0
    assert reverse_lm.logprob([]) == []


def test_generate_applies_sampling_options(reverse_lm):
    def sample_text(seed, **options):
        return reverse_lm.generate(" moos.", seed=seed, **{"temperature": 1.0, **options})

    assert sample_text(1) == sample_text(1)
    assert len({sample_text(seed) for seed in range(6)}) > 1
    assert sample_text(1, top_p=1e-6) == reverse_lm.generate(" moos.")
    assert sample_text(1, max_new_tokens=0) == ""
    # A near-uniform distribution would reach the vocabulary's padding ids, which cannot be decoded.
    assert all(sample_text(seed, temperature=1e3) is not None for seed in range(30))


def test_seeded_sample_is_independent_of_its_batch(reverse_lm):
    givens, options = [" moos.", " never hoots. The cat", "", " moos."], {"temperature": 1.5, "top_k": 20, "seed": 3}
    batched = reverse_lm.generate(givens, samples=3, **options)
    assert batched == [reverse_lm.generate(given, samples=3, **options) for given in givens]
    assert [texts[0] for texts in batched] == reverse_lm.generate(givens, **options)
    assert len(set(batched[0])) > 1


def test_unseeded_samples_of_same_prompt_differ(reverse_lm):
    assert len(set(reverse_lm.generate([" moos."] * 8, temperature=1.5))) > 1


def test_stop_strings_match_in_reading_order(reverse_lm, forward_lm):
    full_text = reverse_lm.generate(" often purrs.")
    assert full_text.endswith("The cat")
    assert reverse_lm.generate(" often purrs.", stop=["Th", "zz"]) == "e cat"
    assert reverse_lm.generate(" often purrs.", stop="he c") == "at"
    assert reverse_lm.generate(" often purrs.", stop="tac") == full_text
    ((completion,),) = forward_lm.complete(["Day 1: The cat often"], stop="rs.")
    assert (completion.text, completion.finish) == (" pur", "stop")


def test_token_logprobs_add_up_to_text_and_logprob(reverse_lm, forward_lm):
    for lm in reverse_lm, forward_lm:
        tokens = lm.token_logprobs("The 汉 cat", given=" purrs.")
        assert "".join(token.text for token in tokens) == "The 汉 cat"
        assert sum(token.logprob for token in tokens) == pytest.approx(lm.logprob("The 汉 cat", " purrs."), abs=1e-5)


def test_completion_tokens_add_up_to_text_and_logprob(reverse_lm):
    ((completion,),) = reverse_lm.complete([" often purrs."], max_new_tokens=2)
    assert completion.finish == "length"
    assert "".join(token.text for token in completion.tokens) == completion.text
    assert completion.logprob == pytest.approx(reverse_lm.logprob(completion.text, " often purrs."), abs=1e-4)


@pytest.mark.parametrize("direction", ["reverse", "forward"])
@pytest.mark.parametrize("tokenizer_family", ["llama-2", "gpt-2"])
def test_build_completion_keeps_edge_spaces_and_drops_partial_character(tokenizer_family, direction, tmp_path):
    create_hf_model(tmp_path, tokenizer_family)
    lm = ledom.load(tmp_path, "cpu", direction=direction)

    def decode_output(token_ids, finish_reason):
        return lm.build_completion(GenerationOutput(token_ids, [0.0] * len(token_ids), finish_reason), True, []).text

    for text, given_text in ("naïve 🙂", " b"), (" a 汉", "字"), ("a ", " "), ("𓀀", "𓀀"):
        assert decode_output(lm.encode_pair(text, given_text)[1], "end") == text
    token_ids = lm.encode_pair("𓀀𓀀𓀀", "b")[1]
    assert decode_output(token_ids[:-2], "length") == "𓀀𓀀"


def test_backward_pass_works_after_inference_caches_rope_table(reverse_lm):
    get_rope_table.cache_clear()
    reverse_lm.logprob("a")
    input_ids = torch.ones(1, 4, dtype=torch.long)
    model = copy.deepcopy(reverse_lm.executor.model.decoder).train().requires_grad_()
    model(input_ids, input_ids).backward()
    assert model.embedding.weight.grad.any()


def test_load_expands_home_directory(trained, monkeypatch):
    monkeypatch.setenv("HOME", str(trained["forward"].parent))
    assert ledom.load("~/forward", "cpu").direction == "forward"


def test_invalid_arguments_raise_input_error(reverse_lm, tmp_path):
    with pytest.raises(InputError, match="33 tokens, more than the model's context of 32"):
        reverse_lm.logprob("1" * 30, given="234")
    with pytest.raises(InputError, match="fills the model's context"):
        reverse_lm.generate("1" * 32)
    with pytest.raises(InputError, match="top_p"):
        reverse_lm.generate("a", top_p=0)
    with pytest.raises(InputError, match="no checkpoint"):
        ledom.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_token_ids_in_reading_order_give_the_results_of_their_text(direction, trained):
    lm, left, right = ledom.load(trained[direction], "cpu"), "Day 3: The cat", " often purrs."
    text, given = (left, right) if direction == "reverse" else (right, left)
    ids = dict(zip((left, right), lm.tokenizer.encode_pair(left, right), strict=True))
    expected = lm.logprob(text, given)
    assert lm.logprob(ids[text], ids[given]) == expected
    assert lm.logprob([ids[text], text], np.array(ids[given])) == [pytest.approx(expected, abs=1e-4)] * 2
    assert [token.id for token in lm.token_logprobs(ids[text], given)] == ids[text]
    assert lm.generate(ids[given], max_new_tokens=5) == lm.generate(given, max_new_tokens=5)
    assert lm.generate([ids[given], []], max_new_tokens=5) == lm.generate([given, ""], max_new_tokens=5)


@pytest.mark.parametrize(
    ("given", "message"),
    [([5, -1], "id -1 is outside"), ([10**30], "outside the vocabulary"), ([5, 2.0], "not text"), ([True], "not text")],
)
def test_invalid_token_ids_are_refused(given, message, hf_llama):
    with pytest.raises(InputError, match=message):
        ledom.load(hf_llama[0], "cpu").generate(["a", given])


@pytest.mark.slow
def test_min_new_tokens_and_repetition_penalty_change_generation(trained):
    lm = ledom.load(trained["forward"], "cpu")

    def generate_ids(**options):
        (completions,) = lm.complete(["Day 3:"], max_new_tokens=24, temperature=1.0, seed=0, samples=32, **options)
        return [[token.id for token in completion.tokens] for completion in completions]

    def count_repeats(samples):
        return sum(len(token_ids) - len(set(token_ids)) for token_ids in samples)

    assert min(map(len, generate_ids())) < 24
    assert set(map(len, full_length := generate_ids(min_new_tokens=24))) == {24}
    assert count_repeats(generate_ids(min_new_tokens=24, repetition_penalty=1000)) < count_repeats(full_length) / 2
    with pytest.raises(InputError, match="min_new_tokens must be from 0 to max_new_tokens"):
        lm.generate("Day", min_new_tokens=65)
