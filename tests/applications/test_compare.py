"""`ledom compare`: its metrics against transformers, scipy and a run's validation, and its files."""

import json
import math
import shutil
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from helpers import (
    FORMAT_1,
    encode_jsonl,
    generate_stories,
    make_shards,
    parse_jsonl,
    read_metric,
    read_shard_texts,
    run_in_process,
)
from ledom.applications.compare import run
from ledom.applications.compare.summary import SummaryBuilder
from ledom.errors import InputError
from model_directories import edit_tensors, export_untrained_model
from reference import compute_hf_logprobs, create_hf_model
from third_party_tokenizers import train_sentencepiece_tokenizer

pytestmark = pytest.mark.slow
MARKUP = "<b>a</b> &amp; </pre> {{ 7 * 7 }} 汉字 🙂 \"'"
TEXTS = ["  ".join(generate_stories(4, 3)), MARKUP, " ".join(generate_stories(100, 0))]


class PageParser(HTMLParser):
    """Collects a page's tags, and the text of each excerpt."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.excerpts, self._is_in_excerpt = [], [], False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "pre":
            self._is_in_excerpt = True
            self.excerpts.append("")

    def handle_endtag(self, tag):
        self._is_in_excerpt &= tag != "pre"

    def handle_data(self, data):
        if self._is_in_excerpt:
            self.excerpts[-1] += data


@pytest.fixture(scope="module")
def models(tokenizer, tmp_path_factory):
    """Untrained models: "llama" has another tokenizer and a longer context than the others."""
    directory = tmp_path_factory.mktemp("models")
    create_hf_model(directory / "llama")
    for name in "reverse", "forward", "both":
        export_untrained_model(
            tokenizer, directory / name, "forward" if name == "forward" else "reverse", name == "both"
        )
    return directory


@pytest.fixture(scope="module")
def shards(workspace, tmp_path_factory):
    """A shard set whose training split is `TEXTS`, with markup in its name."""
    directory = tmp_path_factory.mktemp("shards")
    (directory / "corpus.jsonl").write_bytes(encode_jsonl(TEXTS))
    make_shards([directory / "corpus.jsonl"], workspace / "tok.model", directory / "<b>$y^$")
    return directory / "<b>$y^$"


def compute_reference_bits(directory, texts, step, start_token_id=None):
    """Return the bits of each token of each text in model order, ending with its EOS, using only transformers."""
    tokenizer, model = AutoTokenizer.from_pretrained(directory), AutoModelForCausalLM.from_pretrained(directory)
    start_ids = [tokenizer.eos_token_id if start_token_id is None else start_token_id]
    targets = ([*tokenizer.encode(text, add_special_tokens=False)[::step], tokenizer.eos_token_id] for text in texts)
    return [-np.array(compute_hf_logprobs(model, start_ids, token_ids)) / math.log(2) for token_ids in targets]


def test_models_with_different_tokenizers_match_transformers_and_scipy(workspace, models, tmp_path):
    arguments = "--shards", workspace / "a", "--shards", workspace / "b", "--out", tmp_path / "gaps.jsonl", "--json"
    files = "--plot", tmp_path / "plots/compare.svg", "--page", tmp_path / "pages/compare.html"
    summary = json.loads(run_in_process("compare", models / "reverse", models / "llama", *arguments, *files))
    texts = [text for name in "ab" for text in read_shard_texts(workspace / name, "validation")]
    byte_counts = np.array([len(text.encode()) for text in texts])
    token_bits = (
        compute_reference_bits(models / "reverse", texts, -1),
        compute_reference_bits(models / "llama", texts, 1, 1),
    )
    bits = np.array([list(map(sum, documents)) for documents in token_bits])
    assert [model["bytes"] for model in summary["models"]] == [byte_counts.sum()] * 2
    assert [model["bits_per_byte"] for model in summary["models"]] == pytest.approx(bits.sum(1) / byte_counts.sum())

    rows, expected_gaps = parse_jsonl((tmp_path / "gaps.jsonl").read_text()), (bits[0] - bits[1]) / byte_counts
    assert [row["text"] for row in rows] == texts
    assert [row["gap"] for row in rows] == pytest.approx(expected_gaps, abs=1e-5)
    expected_interval = bootstrap(
        (*bits, byte_counts), lambda a, b, n: (a.sum() - b.sum()) / n.sum(), paired=True, vectorized=False, rng=1
    ).confidence_interval
    assert summary["gap_interval"] == pytest.approx(expected_interval, abs=0.06 * np.ptp(expected_interval))
    assert "bytes before its end" in (tmp_path / "plots/compare.svg").read_text()


def test_bidirectional_model_named_twice_runs_in_both_directions(workspace, tokenizer, models):
    summary = ledom.compare(models / "both", models / "both", workspace / "a", device="cpu")
    texts = read_shard_texts(workspace / "a", "validation")
    assert [model["direction"] for model in summary["models"]] == ["reverse", "forward"]
    for model, step, start_id in zip(summary["models"], (-1, 1), tokenizer.direction_token_ids[::-1], strict=True):
        expected_bits = sum(map(sum, compute_reference_bits(models / "both", texts, step, start_id)))
        assert model["bits_per_byte"] * model["bytes"] == pytest.approx(expected_bits)
    swapped = ledom.compare(
        models / "both", models / "both", workspace / "a", direction=["forward", "reverse"], device="cpu"
    )
    assert swapped["gap_interval"] == pytest.approx([-bound for bound in reversed(summary["gap_interval"])])


def test_positions_and_spans_are_in_reading_order(tokenizer, models, shards):
    text = TEXTS[0]
    summary = ledom.compare(models / "reverse", models / "forward", shards, split="train", limit=1, device="cpu")
    lengths = [len(tokenizer.token_bytes[token_id]) for token_id in tokenizer.encode(text)]
    lengths[0] -= len(tokenizer.dummy_prefix)
    byte_bits = []
    for name, step in ("reverse", -1), ("forward", 1):
        bits = compute_reference_bits(models / name, [text], step)[0][:-1][::step]
        bits[1] += 0 if lengths[0] else bits[0]
        byte_bits.append(np.repeat(bits / np.maximum(lengths, 1), lengths))
    for origin, step in ("from_start", 1), ("from_end", -1):
        for row in summary["sources"][shards.name]["by_position"][origin]:
            expected = [bits[::step][row["start"] : row["stop"]].mean() for bits in byte_bits]
            assert row["bits_per_byte"] == pytest.approx(expected, abs=1e-3)
    spans = [span for model in summary["models"] for span in model["best_spans"]]
    assert spans
    for span in spans:
        assert span["text"] == text[span["start"] : span["stop"]]
        assert span["gap_bits"] == pytest.approx(
            (byte_bits[0] - byte_bits[1])[span["start"] : span["stop"]].sum(), abs=1e-2
        )
    assert summary["gap_interval"] is None


def test_bits_per_byte_is_close_to_validation_of_run():
    summary = ledom.compare(FORMAT_1 / "run", FORMAT_1 / "run", FORMAT_1 / "shards", device="cpu")
    # Validation packs documents into sequences, so more of its tokens have little context.
    expected = read_metric(FORMAT_1 / "run", "validation")[-1]["text"]["bits_per_byte"]
    assert summary["models"][0]["bits_per_byte"] == pytest.approx(expected, rel=0.05)
    assert summary["gap_interval"] == [0, 0]


def test_page_is_escaped_self_contained_and_bounded(models, shards, tmp_path):
    model_directory = shutil.copytree(models / "reverse", tmp_path / "<b>$x^$")
    ledom.compare(model_directory, models / "llama", shards, split="train", page=tmp_path / "page.html", device="cpu")
    page = PageParser(tmp_path / "page.html")
    assert MARKUP in page.excerpts
    assert not {"b", "script", "link", "a"} & {tag for tag, _ in page.tags}
    assert [attributes["src"][:10] for _, attributes in page.tags if "src" in attributes] == ["data:image"]
    assert 700 < max(map(len, page.excerpts)) < 900


def test_resumed_share_gives_result_of_single_job(workspace, models, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_BATCH_CHARACTERS", 300)
    arguments, out = (models / "reverse", models / "forward", workspace / "a"), tmp_path / "gaps.jsonl"
    expected = ledom.compare(*arguments, device="cpu")
    options = "--shards", workspace / "a", "--out", out, "--device", "cpu", "--share", "1/2"
    assert run_in_process("compare", *arguments[:2], *options) == ""
    with pytest.raises(InputError, match="model fingerprint: saved"):
        ledom.compare(models / "reverse", models / "llama", workspace / "a", out=out, device="cpu")
    assert ledom.compare(*arguments, out=out, device="cpu") == expected
    monkeypatch.setattr("ledom.inference.lazy_model.load_on_devices", None)
    assert ledom.compare(*arguments, out=out, device="cpu") == expected


def test_document_that_tokenizer_changes_is_excluded_for_both_models(models, shards, tmp_path):
    normalizing_tokenizer = train_sentencepiece_tokenizer(tmp_path / "nfkc.model", byte_fallback=True)
    arguments = models / "reverse", export_untrained_model(normalizing_tokenizer, tmp_path / "model")
    summary = ledom.compare(*arguments, shards, split="train", device="cpu")
    assert summary["skipped"] == 1  # the first text has consecutive spaces
    assert [model["bytes"] for model in summary["models"]] == [len("".join(TEXTS[1:]).encode())] * 2
    with pytest.raises(InputError, match="changes the text of all 1 document"):
        ledom.compare(*arguments, shards, split="train", limit=1, device="cpu")


def test_non_finite_scores_are_rejected(workspace, models, tmp_path):
    directory = shutil.copytree(models / "llama", tmp_path / "diverged")
    edit_tensors(directory, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(InputError, match="nan"):
        ledom.compare(models / "reverse", directory, workspace / "a", device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plot": "plot.jpg"}, "--plot must end"),
        ({"page": "gaps.jsonl"}, "--page must end"),
        ({"page": "a.html", "out": "a.html"}, "the value of --out"),
        ({"split": "test"}, "split must be"),
        ({"direction": "forward"}, "is a reverse model"),
        ({"direction": ["reverse"] * 3}, "3 times"),
    ],
)
def test_invalid_option_is_rejected(workspace, models, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        ledom.compare(models / "reverse", models / "forward", workspace / "a", **options)


def test_summary_keeps_largest_gaps_in_constant_memory_per_document():
    gaps, builder = np.random.default_rng(0).normal(size=2000).tolist(), SummaryBuilder()
    tracemalloc.start()
    for number, gap in enumerate(gaps):
        row = {"source": "a", "document": number, "bytes": 900, "gap": gap, "bits_per_byte": [9 + gap, 9]}
        row |= {"tokens": [1, 1], "spans": [{"start": 0, "stop": 1, "gap_bits": gap}] * 2, "bits_by_position": {}}
        builder.add_row(row | {"text": f"{number:900}"})
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 100 * len(gaps)
    actual = [
        [row["document"] for row in model["best_documents"]] for model in builder.build_summary([{}, {}])["models"]
    ]
    assert actual == [np.argsort(gaps)[:5].tolist(), np.argsort(gaps)[::-1][:5].tolist()]
