"""The engine against transformers on one sequence at a time, and its decode step on fake GPU tensors."""

import copy
import gc
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import ledom
from cuda_emulation import RecordedGraph, emulate_cuda_graphs
from ledom.config.schema import ModelConfig
from ledom.errors import InputError
from ledom.inference import engine as engine_module
from ledom.inference.cuda_graphs import CapturedDecodeStep
from ledom.inference.decode_step import DecodeState
from ledom.inference.engine import NativeEngine
from ledom.inference.generation import GenerationRequest, StoppingCriteria, run_requests
from ledom.inference.kv_cache import KVCache
from ledom.inference.sampler import SamplingFeatures
from ledom.inference.sampling import SamplingParams
from ledom.model.decoder import Decoder, build_unsharded_model
from ledom.model.parameters import get_parameter_specs
from reference import create_hf_model

MAX_SEQ_LEN, VOCAB_SIZE = 32, 700
CRITERIA = StoppingCriteria([b"x"] * VOCAB_SIZE, list(range(0, VOCAB_SIZE, 9)))
NO_STOP = StoppingCriteria([b"x"] * VOCAB_SIZE, [])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("engine")
    hf_model = create_hf_model(directory, vocab_size=VOCAB_SIZE, max_position_embeddings=MAX_SEQ_LEN)
    return ledom.load(directory, "cpu").executor.model.decoder, hf_model


@st.composite
def requests(draw):
    prompt = draw(st.lists(st.integers(3, 4), min_size=1, max_size=6)) * draw(st.sampled_from([1, 5]))
    params = SamplingParams(
        max_new_tokens=(max_new_tokens := draw(st.sampled_from([0, 1, 3, 9, 12]))),
        temperature=draw(st.sampled_from([0.0, 0.7, 3.0])),
        top_k=draw(st.sampled_from([None, 5, 600])),
        top_p=draw(st.sampled_from([1.0, 0.5, 0.99])),
        seed=draw(st.integers(0, 2)),
        min_new_tokens=draw(st.integers(0, max_new_tokens)),
        repetition_penalty=draw(st.sampled_from([1.0, 0.6, 2.0])),
        top_logprob_count=draw(st.sampled_from([0, 1, 3])),
    )
    return GenerationRequest(np.array(prompt), params.limit_tokens(MAX_SEQ_LEN + 1 - len(prompt)), CRITERIA)


@torch.no_grad()
def check_output(hf_model, request, output):
    """Check each token against the distribution of transformers' logits processors, at the request's variate."""
    prompt, params, stop_ids = request.prompt_token_ids.tolist(), request.sampling_params, CRITERIA.stop_token_ids
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_new_tokens, stop_ids),
        transformers.TemperatureLogitsWarper(params.temperature or 1.0),
        transformers.TopKLogitsWarper(params.top_k or VOCAB_SIZE if params.temperature else 1),
        transformers.TopPLogitsWarper(params.top_p),
    ]
    sequence, generator = torch.tensor([prompt + output.token_ids]), request.create_generator()
    logits = hf_model(sequence).logits[:, len(prompt) - 1 :]
    assert (len(output.token_ids) == params.max_new_tokens) == (output.finish_reason == "length")
    assert len(output.top_logprobs) == (len(output.token_ids) if params.top_logprob_count else 0)
    for index in range(len(output.token_ids) + (output.finish_reason == "end")):
        scores = transformers.LogitsProcessorList(processors)(sequence[:, : len(prompt) + index], logits[:, index] + 0)
        expected_id = int((scores[0].double().softmax(-1).cumsum(-1) <= generator.random()).sum())
        if index == len(output.token_ids):
            assert expected_id in stop_ids
            return
        logprobs = logits[0, index].log_softmax(-1)
        assert output.token_ids[index] == expected_id
        assert output.logprobs[index] == pytest.approx(logprobs[expected_id].item(), abs=1e-3)
        if params.top_logprob_count:
            top_values, top_ids = (x.tolist() for x in logprobs.topk(params.top_logprob_count))
            assert output.top_logprobs[index] == pytest.approx(dict(zip(top_ids, top_values, strict=True)), abs=1e-3)


def fill_new_tensors_with_nan():
    """Make a read of an entry that was never written visible."""
    empty = torch.empty

    def allocate(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 10**9)

    return patch("torch.empty", allocate)


@pytest.mark.slow
@pytest.mark.parametrize("is_captured", [False, True])
@settings(max_examples=15)
@given(
    events=st.lists(st.one_of(requests(), requests(), st.just("step"), st.integers(0, 9)), min_size=8, max_size=20),
    entry_count=st.sampled_from([40, 70, 1000]),
)
def test_outputs_match_transformers_as_requests_come_and_go(is_captured, models, events, entry_count):
    decoder, hf_model = models
    engine, added, aborted, outputs = NativeEngine(decoder), [], set(), {}
    with (
        emulate_cuda_graphs() if is_captured else nullcontext(),
        patch.object(engine_module, "MAX_BATCH_SIZE", 3),
        patch("ledom.inference.kv_cache._CPU_CACHE_BYTES", entry_count * 256),
        patch.object(engine_module, "check_decode_step"),
        fill_new_tensors_with_nan(),
    ):
        for event in events:
            if event == "step":
                outputs |= engine.step()
            elif isinstance(event, GenerationRequest):
                engine.add_request(event)
                added.append(event)
            elif unfinished := [request for request in added if request not in outputs]:
                engine.abort_request(request := unfinished[event % len(unfinished)])
                aborted.add(request)
        while len(outputs) + len(aborted) < len(added):
            outputs |= engine.step()
        assert engine.step() == {}
    assert outputs.keys() == set(added) - aborted
    for request, output in outputs.items():
        check_output(hf_model, request, output)


def make_request(prompt, max_new_tokens):
    return GenerationRequest(np.array(prompt), SamplingParams(max_new_tokens), NO_STOP)


def test_request_joins_running_batch_when_slot_is_freed(models, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_BATCH_SIZE", 2)
    engine, queued = NativeEngine(models[0]), [make_request([5, 6], count) for count in (6, 2, 3, 20, 1)]
    for request in queued:
        engine.add_request(request)
    finished = [[queued.index(request) for request in engine.step()] for _ in range(6)]
    assert finished == [[], [1], [], [], [2], [0]]
    engine.abort_request(queued[3])
    assert list(engine.step()) == [queued[4]]
    assert engine.step() == {}


def test_shared_prefix_and_continued_output_are_prefilled_once(models):
    engine, token_counts, compute = NativeEngine(models[0]), [], Decoder.compute_hidden_states

    def count_tokens(decoder, input_ids, *arguments):
        token_counts.append(input_ids.numel())
        return compute(decoder, input_ids, *arguments)

    with patch.object(Decoder, "compute_hidden_states", count_tokens):
        prompts = [[1, 2, 3, 4, 5]] * 3 + [[1, 2, 3, 7, 8, 9]]
        outputs = run_requests(engine, [make_request(prompt, 2) for prompt in prompts])
        run_requests(engine, [replace(make_request(prompts[0] + outputs[0].token_ids, 1), extends_output=True)])
    assert token_counts == [4 + 2, 4, 4, 1]  # one prefill, two steps, and one step of the continuation


def test_outputs_do_not_depend_on_earlier_calls_even_in_rounding(models):
    engine, generator = NativeEngine(models[0]), np.random.default_rng(0)
    first, second = ([make_request(generator.integers(3, size=20), 3) for _ in range(count)] for count in (30, 20))
    run_requests(engine, first + second[:5])
    assert run_requests(engine, second) == run_requests(NativeEngine(models[0]), second)


@pytest.mark.slow
def test_cache_entries_in_use_do_not_grow_with_request_count(models, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_BATCH_SIZE", 16)
    generator, prefill, max_indices = np.random.default_rng(0), KVCache.prefill, [0]

    def record_indices(cache, sequences):
        max_indices.extend(sequence.prefix.cache_indices.max() for sequence in sequences)
        prefill(cache, sequences)

    with patch.object(KVCache, "prefill", record_indices):
        run_requests(NativeEngine(models[0]), [make_request(generator.integers(99, size=4), 3) for _ in range(640)])
    assert max(max_indices) <= 2 * 16 * 6  # the running sequences and as many finished ones


def test_engine_is_usable_after_interrupted_prefill(models):
    engine, request = NativeEngine(models[0]), make_request([1, 2, 3, 4], 3)
    with (
        patch.object(Decoder, "compute_hidden_states", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run_requests(engine, [request, make_request([1, 2], 9)])
    assert run_requests(engine, [request]) == run_requests(NativeEngine(models[0]), [request])


@pytest.mark.parametrize(("prompt", "message"), [([], "after 0"), ([1] * 30, "context of 32"), ([700], "token id 700")])
def test_add_request_rejects_what_the_model_cannot_run(prompt, message, models):
    with pytest.raises(InputError, match=message):
        NativeEngine(models[0]).add_request(make_request(prompt, 4))


def test_close_frees_weights_without_garbage_collector(hf_llama):
    lm = ledom.load(hf_llama[0], "cpu")
    lm.generate("The", max_new_tokens=2)
    reference = weakref.ref(lm.executor.model.decoder.blocks[0].qkv)
    gc.disable()
    try:
        lm.close()
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "attention", "stale input"])
def test_self_check_rejects_faulty_captured_step(fault, models, caplog):
    replay = RecordedGraph.replay

    def replay_without_last_write(graph):
        graph.calls = graph.calls[: -1 if "index_put" in str(graph.calls[-1][0]) else None]
        replay(graph)

    patches = {
        None: nullcontext(),
        "attention": patch("ledom.inference.cuda_graphs.prepare_triton_attention", lambda *_: lambda q, k, v: q),
        "stale input": patch.object(RecordedGraph, "replay", replay_without_last_write),
    }
    with emulate_cuda_graphs(), patches[fault], torch.inference_mode():
        batch = engine_module._build_batch(models[0], 0, False)
    assert (batch is None) == bool(fault)
    assert ("differs from plain PyTorch" in caplog.text) == bool(fault)


@pytest.mark.slow
def test_graphs_share_one_memory_pool_and_capture_stream(models):
    """The allocator reuses a block only on the stream that allocated it, even within a pool."""
    with emulate_cuda_graphs(), patch("torch.cuda.graph", side_effect=lambda graph, *_: graph) as capture:
        run_requests(NativeEngine(models[0]), [make_request([1, 2], 1), make_request([3], 9)])
    assert capture.call_count == 3
    assert len({call.args[1:] for call in capture.call_args_list}) == 1


@pytest.mark.slow
def test_nan_logits_are_detected_in_any_step_between_host_synchronizations(models):
    decoder, request = copy.deepcopy(models[0]), make_request([1, 2], 4)
    with emulate_cuda_graphs():
        [output] = run_requests(engine := NativeEngine(decoder), [request])
        decoder.embedding.weight[output.token_ids[0]] = torch.nan  # the input of the second step
        with pytest.raises(InputError, match="logits are not finite"):
            run_requests(engine, [request])


@pytest.mark.slow
@pytest.mark.parametrize("features", [SamplingFeatures(False, False, False, 0), SamplingFeatures(True, True, True, 5)])
def test_gpu_decode_step_has_static_shapes_and_no_host_synchronization(features):
    """Fake tensors have no values, so an operation that reads one or has a data-dependent shape raises."""
    config = ModelConfig(layers=2, hidden=2048, heads=8, kv_heads=1, ffn=16384, vocab_size=64128)
    allocate = partial(torch.empty, dtype=torch.bfloat16, device="cuda:0")
    with FakeTensorMode(), patch("ledom.inference.kv_cache.get_cache_budget_bytes", lambda _: 2**35):
        with patch("ledom.model.decoder.get_rope_table", lambda *_: allocate(2, 8192, 1, 128).float()):
            decoder = build_unsharded_model(
                config, 8192, lambda name: allocate(get_parameter_specs(config)[name].shape)
            )
            decode_step, traces = CapturedDecodeStep(DecodeState(decoder, 256, 0), False), []
            slots = allocate(256).long()
            decode_step.run_step(slots, features)
        for _ in range(2):
            with RecordedGraph() as graph:
                decode_step.run_step(slots, features)
            leaves = tree_leaves([call for call in graph.calls if call[0].namespace != "prim"])
            traces.append([(x.shape, x.device.type) if torch.is_tensor(x) else x for x in leaves])
    assert traces[0] == traces[1]
    assert {leaf[1] for leaf in traces[0] if isinstance(leaf, tuple)} == {"cuda"}
    assert traces[0].count(torch.ops.ledom.paged_attention.default) == config.layers
