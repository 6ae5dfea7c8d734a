"""Retrieval scores equal transformers' on untrained models, so no test depends on a model's quality."""

import math
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from helpers import generate_stories, parse_jsonl, run_in_process, write_rows
from ledom.applications import retrieve
from ledom.applications.bm25 import BM25Index
from ledom.applications.options import PassageUnit
from ledom.applications.passages import split_passages
from ledom.cli import application_commands
from ledom.errors import InputError
from ledom.model.decoder import Decoder
from ledom.tokenizer.loader import open_tokenizer
from model_directories import export_untrained_model
from reference import compute_hf_logprobs
from third_party_tokenizers import write_hf_tokenizer

DOCUMENTS = ["The cat purrs. Zzz.", "A dog barks at the dogs.\n\nThe owl hoots!", "汉字 naïve </s> 🙂", "Cows moo."]
QUERIES = ["Which dog barked?", "Does the cat purr?", "汉?"]


@pytest.fixture(scope="module")
def export_model(tmp_path_factory):
    @cache
    def export(family="gpt-2", direction="reverse"):
        tokenizer = open_tokenizer(write_hf_tokenizer(tmp_path_factory.mktemp("tokenizer"), family))
        return export_untrained_model(tokenizer, tmp_path_factory.mktemp("model") / "export", direction)

    return export


@pytest.fixture(scope="module")
def lm(export_model):
    return ledom.load(export_model(), "cpu")


@pytest.mark.parametrize("direction", ["reverse", "forward"])
@pytest.mark.parametrize("family", ["gpt-2", "llama-2"])
def test_scores_and_order_match_transformers(export_model, family, direction):
    directory = export_model(family, direction)
    hf_model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)

    def encode(text):
        return tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids

    def compute_logprob(query, document):
        left, right = (query, "|" + document) if direction == "reverse" else (document + "|", query)
        left_ids, right_ids = encode(left), encode("🙂" + right)[len(encode("🙂")) :]  # without a dummy prefix
        prompt_ids, target_ids = (right_ids[::-1], left_ids[::-1]) if direction == "reverse" else (left_ids, right_ids)
        return sum(compute_hf_logprobs(hf_model, [tokenizer.eos_token_id, *prompt_ids], target_ids))

    rankings = ledom.retrieve(directory, QUERIES, DOCUMENTS, device="cpu", top_k=3, separator="|")
    for query, hits in zip(QUERIES, rankings, strict=True):
        expected = sorted(((compute_logprob(query, text), i) for i, text in enumerate(DOCUMENTS)), reverse=True)[:3]
        assert [hit.document for hit in hits] == [index for _, index in expected]
        assert [hit.score for hit in hits] == pytest.approx([logprob for logprob, _ in expected], abs=1e-3)


def test_default_separator_is_a_blank_line(lm):
    [[hit]] = ledom.retrieve(lm, QUERIES[:1], DOCUMENTS[:1])
    assert hit.logprob == pytest.approx(lm.logprob(QUERIES[0], "\n\n" + DOCUMENTS[0]), abs=1e-4)


def test_each_document_is_read_once_for_all_queries(lm, monkeypatch):
    documents = [" ".join(generate_stories(3, seed)) + f" {seed}" for seed in range(3)]
    queries, token_counts, compute_hidden_states = [f"cat {i}" for i in range(30)], [], Decoder.compute_hidden_states

    def count_tokens(decoder, input_ids, *arguments, **options):
        token_counts.append(input_ids.numel())
        return compute_hidden_states(decoder, input_ids, *arguments, **options)

    monkeypatch.setattr(Decoder, "compute_hidden_states", count_tokens)
    ledom.retrieve(lm, queries, documents)
    query_tokens = sum(len(lm.tokenizer.encode(query)) for query in queries)
    assert 0 < sum(token_counts) <= sum(len(lm.tokenizer.encode(text)) + 3 + query_tokens for text in documents)


def test_long_document_gets_its_best_window(lm, export_model):
    document, hf_model = " ".join(generate_stories(25, 0)), AutoModelForCausalLM.from_pretrained(export_model())
    document_ids, separator_ids, query_ids = (lm.tokenizer.encode(text)[::-1] for text in (document, "|", QUERIES[0]))
    window_size = 256 - len(separator_ids) - len(query_ids)
    assert len(document_ids) > 2 * window_size
    windows = [document_ids[i : i + window_size] for i in range(0, len(document_ids) - window_size + 128, 128)]
    logprobs = [sum(compute_hf_logprobs(hf_model, [2, *window, *separator_ids], query_ids)) for window in windows]
    [[hit]] = ledom.retrieve(lm, QUERIES[:1], [document], separator="|")
    assert hit.logprob == pytest.approx(max(logprobs), abs=1e-3)


@given(st.integers(1, 300), st.integers(1, 100))
def test_windows_cover_every_token(token_count, window_size):
    windows = retrieve._split_windows(list(range(token_count)), window_size)
    assert {token for window in windows for token in window} == set(range(token_count))
    assert all(0 < len(window) <= window_size for window in windows)


def test_hits_depend_on_neither_other_queries_nor_batches(lm, monkeypatch):
    documents = [*DOCUMENTS, " ".join(generate_stories(20, 0))]
    rankings = ledom.retrieve(lm, [*QUERIES, "cat " * 60], documents)
    monkeypatch.setattr(retrieve, "_MAX_PENDING_TOKENS", 50)
    [hits] = ledom.retrieve(lm, QUERIES[1:2], documents)
    assert {hit.document: hit.score for hit in hits} == pytest.approx({h.document: h.score for h in rankings[1]})


def test_bm25_matches_a_hand_computation():
    idf = math.log(1 + 2.5 / 1.5)  # one text of three contains "dog"; the texts have 3, 2 and 1 terms
    expected = idf * 2 / (2 + 1.5 * (0.25 + 0.75 * 3 / 2))
    scores = BM25Index(["A dog barks at the dogs", "Cats purr", "Owl"]).compute_scores("The DOG?")
    assert scores.tolist() == pytest.approx([expected, 0, 0])


@pytest.mark.parametrize(("texts", "query"), [(["?", "the"], "dog"), (["dog", "?"], "the?"), (["dog", "?"], "cat")])
def test_bm25_is_zero_without_a_common_term(texts, query):
    assert BM25Index(texts).compute_scores(query).tolist() == [0, 0]


def test_bm25_selects_each_querys_candidates_and_adds_to_the_score(lm):
    rankings = ledom.retrieve(lm, QUERIES[:2], DOCUMENTS, bm25_top_k=1, bm25_weight=2)
    assert [[hit.document for hit in hits] for hits in rankings] == [[1], [0]]
    for query, [hit] in zip(QUERIES[:2], rankings, strict=True):
        bm25 = BM25Index(DOCUMENTS).compute_scores(query).max()
        assert hit.score == pytest.approx(lm.logprob(query, "\n\n" + hit.text) + 2 * bm25, abs=1e-3)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("document", ['Pi is 3.14. "Is it?" Yes\r\n \r\n汉。字']),
        ("paragraph", ['Pi is 3.14. "Is it?" Yes', "汉。字"]),
        ("sentence", ["Pi is 3.14.", '"Is it?"', "Yes", "汉。", "字"]),
    ],
)
def test_unit_selects_the_passages(lm, unit, expected):
    [hits] = ledom.retrieve(lm, ["pi"], [" ", ' Pi is 3.14. "Is it?" Yes\r\n \r\n汉。字\n'], unit=unit)
    assert [(hit.document, hit.text) for hit in sorted(hits)] == [(1, text) for text in expected]


@given(st.text("a. \n\r。'"), st.sampled_from(PassageUnit))
def test_passages_are_slices_that_lose_only_whitespace(document, unit):
    passages = list(split_passages([document], unit))
    assert all(document[passage.start : passage.end] == passage.text for passage in passages)
    assert "".join("".join(passage.text for passage in passages).split()) == "".join(document.split())


@pytest.mark.parametrize(
    ("queries", "documents", "options", "message"),
    [
        ("cat", DOCUMENTS, {}, "queries must be a list"),
        (QUERIES, ["cat", 7], {}, r"documents\[1\] must be text"),
        (["\ud800"], DOCUMENTS, {}, r"queries\[0\] is not valid Unicode"),
        (["cat", "汉 " * 200], DOCUMENTS, {}, "item 2: the query has"),
        (QUERIES, ["", " "], {}, "nothing to rank"),
        (QUERIES, DOCUMENTS, {"top_k": 0}, "top_k must be at least 1"),
        (QUERIES, DOCUMENTS, {"unit": "word"}, "unit must be"),
        (QUERIES, DOCUMENTS, {"bm25_weight": math.nan}, "bm25_weight must be finite"),
    ],
)
def test_invalid_input_is_named(lm, queries, documents, options, message):
    with pytest.raises(InputError, match=message):
        ledom.retrieve(lm, queries, documents, **options)


def test_diverged_model_is_rejected(export_model):
    lm = ledom.load(export_model(), "cpu")
    lm.executor.model.decoder.head.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match="not finite"):
        ledom.retrieve(lm, QUERIES, DOCUMENTS)


def test_command_keeps_fields_and_gives_null_for_an_unusable_query(lm, export_model, tmp_path):
    queries = [{"_id": 1, "Question": QUERIES[0]}, {"_id": 2, "text": "汉 " * 200}, {"_id": 3, "query": None}]
    documents = [{"_id": f"d{index}", "text": text} for index, text in enumerate([None, *DOCUMENTS])]
    files = write_rows(tmp_path / "queries.jsonl", queries), write_rows(tmp_path / "documents.jsonl", documents)
    rows = parse_jsonl(run_in_process("retrieve", export_model(), *files, "--top-k", 2, "--device", "cpu"))
    [hits] = ledom.retrieve(lm, QUERIES[:1], DOCUMENTS, top_k=2)
    assert [row | {"hits": None} for row in rows] == [query | {"hits": None} for query in queries]
    assert [hit["id"] for hit in rows[0]["hits"]] == [f"d{hit.document + 1}" for hit in hits]
    assert rows[0]["hits"][0]["location"].endswith(f"documents.jsonl, line {hits[0].document + 2}")
    assert [row["hits"] for row in rows[1:]] == [None, None]


def test_command_resumes_only_with_the_same_documents(export_model, tmp_path, monkeypatch):
    (tmp_path / "queries.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(QUERIES)).encode())
    documents = write_rows(tmp_path / "documents.jsonl", [{"text": text} for text in DOCUMENTS])
    command, out = ("retrieve", export_model(), tmp_path / "queries.txt", documents), tmp_path / "hits.jsonl"
    monkeypatch.setattr(application_commands, "_QUERIES_PER_BATCH", 1)
    run_in_process(*command, "--out", out, "--share", "1/2")
    assert not out.exists()
    run_in_process(*command, "--out", out)
    assert out.read_text() == run_in_process(*command)
    assert [row["query"] for row in parse_jsonl(out.read_text())] == QUERIES
    write_rows(documents, [{"text": text} for text in DOCUMENTS[::-1]])
    with pytest.raises(InputError, match="documents: saved"):
        run_in_process(*command, "--out", out)
