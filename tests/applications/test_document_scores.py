"""Reading a shard set's documents, and scoring documents of any length, compared with transformers."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import ledom
from helpers import EDGE_CASE_TEXTS, generate_stories, make_shards, read_shard_texts
from ledom.applications.document_scores import _find_cuts, score_documents
from ledom.applications.shard_documents import DocumentReader
from ledom.errors import InputError
from model_directories import export_untrained_model
from reference import compute_hf_logprobs, create_hf_model
from third_party_tokenizers import train_sentencepiece_tokenizer

LONG_TEXT = " ".join(generate_stories(25, 7)) + " 汉字 🙂"


def test_reader_yields_validation_documents_of_each_source(workspace):
    documents = list(DocumentReader([workspace]).read_documents())
    expected = [(name, *pair) for name in "ab" for pair in enumerate(read_shard_texts(workspace / name, "validation"))]
    assert documents == expected


def test_reader_selects_evenly_spaced_documents(workspace):
    reader = DocumentReader([workspace / "a", workspace / "b", workspace / "a/"], "train", limit=7)
    texts = [read_shard_texts(workspace / name) for name in "ab"]
    expected = [source_texts[index * len(source_texts) // 7] for source_texts in texts for index in range(7)]
    assert len(reader) == 14
    assert [document.text for batch in reader.read_batches(200) for document in batch] == expected


def test_reader_distinguishes_sources_with_one_directory_name(workspace, tmp_path):
    locations = [workspace / "a", shutil.copytree(workspace / "b", tmp_path / "a")]
    assert list(DocumentReader(locations).sources) == list(map(str, locations))


def test_reader_rejects_shards_without_validation_split(workspace, tmp_path):
    make_shards([workspace / "a.jsonl"], workspace / "tok.model", tmp_path / "unsplit")
    with pytest.raises(InputError, match="unsplit has no validation documents"):
        DocumentReader([tmp_path])


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_scores_match_transformers(tokenizer, tmp_path, direction, is_bidirectional):
    directory = export_untrained_model(tokenizer, tmp_path / "model", direction, is_bidirectional)
    lm, hf_model = ledom.load(directory, "cpu", direction=direction), AutoModelForCausalLM.from_pretrained(directory)
    step = -1 if direction == "reverse" else 1
    start_ids = [tokenizer.direction_token_ids[is_bidirectional and direction == "reverse"]]
    texts = [LONG_TEXT, *(text for text in EDGE_CASE_TEXTS if "▁" not in text)]
    for text, (scores,) in zip(texts, score_documents([lm], texts), strict=True):
        token_ids = tokenizer.encode(text)
        chunk_count = 1 if len(token_ids) <= 255 else -(-len(token_ids) // 127)
        bounds = [index * len(token_ids) // chunk_count for index in range(chunk_count + 1)]
        chunks = [token_ids[start:stop][::step] for start, stop in pairwise(bounds)][::step]
        chunks[-1].append(tokenizer.eos_token_id)
        expected = [
            logprob
            for previous, chunk in pairwise([[], *chunks])
            for logprob in compute_hf_logprobs(hf_model, start_ids + previous, chunk)
        ]
        assert [*scores.logprobs[::step], scores.eos_logprob] == pytest.approx(expected, abs=1e-4)
        assert (scores.offsets[0], scores.offsets[-1]) == (0, len(text.encode()))


def test_model_with_longer_context_is_limited_to_shorter_one(tmp_path):
    for context in 40, 1024:
        create_hf_model(tmp_path / str(context), max_position_embeddings=context)
    short_lm, long_lm = (ledom.load(tmp_path / name, "cpu") for name in ("40", "1024"))
    ((short_scores, long_scores),) = score_documents([short_lm, long_lm], [LONG_TEXT])
    assert long_scores.logprobs == pytest.approx(short_scores.logprobs, abs=1e-4)


def test_text_that_one_tokenizer_normalizes_is_scored_by_neither_model(tokenizer, tmp_path):
    normalizing_tokenizer = train_sentencepiece_tokenizer(tmp_path / "nfkc.model", byte_fallback=True)
    directories = [
        export_untrained_model(tokenizer, tmp_path / "lossless"),
        export_untrained_model(normalizing_tokenizer, tmp_path / "normalizing"),
    ]
    scores = score_documents([ledom.load(directory, "cpu") for directory in directories], ["a  ﬁ", "The cat"])
    assert [row is None for row in scores] == [True, False]


@given(st.lists(st.tuples(st.sets(st.integers(-1, 200), min_size=1), st.integers(2, 40)), min_size=1, max_size=2))
def test_adjacent_chunks_fit_every_context_in_either_model_order(models):
    token_starts, max_token_counts = [np.array(sorted(starts)) for starts, _ in models], [count for _, count in models]
    cuts = _find_cuts(token_starts, max_token_counts)
    assert cuts == _find_cuts(token_starts[::-1], max_token_counts[::-1])
    for starts, max_token_count in zip(token_starts, max_token_counts, strict=True):
        token_counts = np.histogram(starts, [-2, *cuts, 201])[0].tolist()
        assert max(map(sum, pairwise([0, *token_counts]))) <= max_token_count
