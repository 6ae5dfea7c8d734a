"""Compares prefix sharing, the KV cache and sampling with transformers on one sequence at a time."""

import os
import shutil
from contextlib import closing
from operator import attrgetter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import ledom
from ledom.errors import InputError, WorkerError
from ledom.inference.executors import MultiprocessExecutor
from ledom.inference.generation import StoppingCriteria
from ledom.inference.sampling import SamplingParams, compute_weights, sample_tokens, truncate_weights
from ledom.inference.scoring import score_continuations
from ledom.model.attention.prefix_tree import PrefixTreeBatch
from reference import compute_hf_logprobs

MAX_BATCH_TOKENS = "ledom.model.attention.prefix_tree._MAX_BATCH_TOKENS"

# Long repeats of three token ids, so that sequences share long prefixes and span several query chunks.
repeats = st.lists(st.tuples(st.integers(3, 5), st.integers(1, 40)), min_size=1, max_size=4)
sequences = repeats.map(lambda pairs: [token_id for token_id, count in pairs for _ in range(count)])


@pytest.fixture(scope="module")
def lm(hf_llama):
    return ledom.load(hf_llama[0], "cpu")


@pytest.mark.slow
@settings(max_examples=25)
@given(pairs=st.lists(st.tuples(sequences, sequences), min_size=1, max_size=8), max_tokens=st.sampled_from([60, 4096]))
def test_score_continuations_matches_transformers(lm, hf_llama, pairs, max_tokens):
    with patch(MAX_BATCH_TOKENS, max_tokens):
        actual = score_continuations(lm.executor, pairs)
    for pair, scores in zip(pairs, actual, strict=True):
        assert scores.logprobs == pytest.approx(compute_hf_logprobs(hf_llama[1], *pair), abs=1e-3)


def test_prefix_tree_stores_shared_prefix_once():
    token_ids = [7, 8, 9], [7, 8, 5, 6], [7, 8, 5, 6], [7, 4]
    tree = PrefixTreeBatch(list(map(np.array, token_ids)), torch.device("cpu"))
    assert tree.input_ids.tolist() == [[7, 8, 9, 5, 6, 4]]
    assert tree.position_ids.tolist() == [[0, 1, 2, 2, 3, 1]]


@pytest.mark.slow
@settings(max_examples=10)
@given(prompts=st.lists(sequences, min_size=1, max_size=7), cache_bytes=st.sampled_from([1, 10**5, 10**9]))
def test_greedy_decoding_matches_transformers_as_sequences_finish(hf_llama, prompts, cache_bytes):
    lm = ledom.load(hf_llama[0], "cpu")
    hf_model, stop_token_ids = hf_llama[1], list(range(0, 300, 6))
    stopping_criteria = StoppingCriteria([b"x"] * hf_model.config.vocab_size, stop_token_ids)
    with patch("ledom.inference.kv_cache._CPU_CACHE_BYTES", cache_bytes), patch(MAX_BATCH_TOKENS, 100):
        outputs = lm.generate_from_ids(prompts, SamplingParams(12), stopping_criteria)
    for prompt, output in zip(prompts, outputs, strict=True):
        hf_output = hf_model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=stop_token_ids)
        new_ids = hf_output[0, len(prompt) :].tolist()
        expected = (new_ids[:-1], "end") if new_ids[-1] in stop_token_ids else (new_ids, "length")
        assert (output.token_ids, output.finish_reason) == expected
        assert output.logprobs == pytest.approx(compute_hf_logprobs(hf_model, prompt, output.token_ids), abs=1e-3)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, None, 1), (0.5, 9, 1), (1, None, 0.6), (9, 900, 0.9)])
def test_sampling_matches_transformers_distribution(temperature, top_k, top_p):
    logits = warped = 3 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
    for warp in TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 1000), TopPLogitsWarper(top_p):
        warped = warp(None, warped)
    uniforms = (torch.arange(4000, dtype=torch.float64) + 0.5) / 4000
    weights = compute_weights(logits, torch.tensor([[float(temperature)]]))
    weights = truncate_weights(weights, torch.tensor([[top_k or 0]]), torch.tensor([[top_p]]))
    token_ids = sample_tokens(weights.repeat(4000, 1), uniforms[:, None])[:, 0]
    assert warped[0, token_ids].isfinite().all()
    torch.testing.assert_close(token_ids.bincount(minlength=1000) / 4000, warped[0].softmax(-1), atol=3e-4, rtol=0)


@pytest.mark.slow
def test_multiprocess_executor_matches_single_device(lm, hf_llama, tmp_path):
    directory = shutil.copytree(hf_llama[0], tmp_path / "model")
    parallel_lm, texts = ledom.load(directory, "cpu,cpu"), [f"{i}: The cat" for i in range(9)]
    shutil.rmtree(directory)  # `load` returns only when every worker has the weights
    with closing(parallel_lm.executor):
        with patch(MAX_BATCH_TOKENS, 10):
            assert parallel_lm.logprob(texts, "Day") == pytest.approx(lm.logprob(texts, "Day"), abs=1e-3)
        options = {"temperature": 1.0, "seed": 0, "max_new_tokens": 6, "samples": 2}
        assert parallel_lm.generate(texts, **options) == lm.generate(texts, **options)


@pytest.mark.slow
def test_multiprocess_executor_raises_worker_error_if_worker_dies():
    # Each worker's "model" is its device's index, so the job calls os._exit(1).
    executor = MultiprocessExecutor(attrgetter("index"), [torch.device("cpu", 1)] * 2)
    with closing(executor), pytest.raises(WorkerError, match="worker process died") as raised:
        list(executor.run_jobs([os._exit]))
    assert not isinstance(raised.value, InputError)
