"""The commands and programs of an export's model card, extracted from it and run."""

import re
import shlex
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledom
from benchmark_rows import write_task
from harness_cli import run_lm_eval
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.huggingface.model_card import build_model_card
from ledom.checkpoint.loader import open_model
from ledom.config.schema import PromptResponseFormat
from llama_cpp import convert_to_gguf, requires_llama_cpp, run_llama_server

pytestmark = pytest.mark.slow

SEPARATOR = "'\"\n```\n{x}$(y)\\"
VARIANTS = ["reverse", "forward", "both", "reverse-tuned", "forward-tuned"]


@pytest.fixture(scope="module", params=VARIANTS)
def export_directory(request, trained, tmp_path_factory):
    model = open_model(trained["forward" if request.param.startswith("forward") else "reverse"])
    model = replace(model, is_bidirectional=request.param == "both", max_seq_len=256)  # the examples must fit
    if request.param.endswith("tuned"):
        model = replace(model, is_fine_tuned=True, sft_format=PromptResponseFormat(separator=SEPARATOR))
    export_model(model, directory := tmp_path_factory.mktemp("card") / "my model")
    return directory


def extract_blocks(card, heading, language):
    """Return the code blocks of `language` in the section `heading`."""
    section = re.search(rf"^##+ {re.escape(heading)}\n(.*?)^##", card, re.S | re.M)[1]
    return re.findall(rf"^```{language}\n(.*?)^```$", section, re.S | re.M)


def read_block(directory, heading, language):
    (block,) = extract_blocks((directory / "README.md").read_text(), heading, language)
    return block


def list_sections(directory, heading):
    """Return (heading, direction) for the section, and for the forward section of a bidirectional model."""
    model = open_model(directory)
    return [(heading, model.direction), *[("The forward direction", "forward")] * model.is_bidirectional]


def check_example(code, directory, capsys, direction=None):
    """Run `code`, and compare its prompt, generated ids and printed text with Ledom's."""
    capsys.readouterr()
    exec(code, variables := {"MODEL": str(directory)})
    printed_text, lm = capsys.readouterr().out, ledom.load(directory, direction=direction)
    text = variables["text"].replace(SEPARATOR, "")
    given_text = lm.separator + text if lm.direction == "reverse" else text + lm.separator
    assert variables["input_ids"] == lm.encode_pair("x" * (lm.direction == "reverse"), given_text)[0]
    ((completion,),) = lm.complete([text])
    new_ids = [token_id for token_id in variables["new_ids"] if token_id != lm.tokenizer.eos_token_id]
    assert lm.to_model_order(new_ids) == [token.id for token in completion.tokens]
    expected = completion.text + given_text if lm.direction == "reverse" else given_text + completion.text
    assert printed_text == expected + "\n"


def test_transformers_example_matches_ledom(export_directory, capsys):
    for heading, direction in list_sections(export_directory, "transformers"):
        check_example(read_block(export_directory, heading, "python"), export_directory, capsys, direction)


def test_ledom_example_prints_a_completion(export_directory, capsys):
    exec(read_block(export_directory, "Ledom", "python"), {"MODEL": export_directory})
    assert capsys.readouterr().out.endswith("\n")


def test_vllm_example_matches_ledom_on_a_mock(export_directory, capsys, monkeypatch):
    class MockLLM:
        def __init__(self, model):
            self._model = AutoModelForCausalLM.from_pretrained(model)

        def generate(self, prompts, sampling_params):
            input_ids = prompts["prompt_token_ids"]
            output = self._model.generate(torch.tensor([input_ids]), max_new_tokens=sampling_params.max_tokens)
            return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=output[0, len(input_ids) :].tolist())])]

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=MockLLM, SamplingParams=SimpleNamespace))
    check_example(read_block(export_directory, "vLLM", "python"), export_directory, capsys)


@requires_llama_cpp
def test_llama_cpp_example_matches_ledom(export_directory, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    conversion, (program, *options) = map(shlex.split, read_block(export_directory, "llama.cpp", "sh").splitlines())
    gguf_path = convert_to_gguf(export_directory, tmp_path / conversion[-1])
    assert program == "llama-server"
    with run_llama_server(gguf_path, *options, "--port", 0) as url:
        code = read_block(export_directory, "llama.cpp", "python")
        card_url = f"http://127.0.0.1:{options[-1]}"
        assert code.count(card_url) == 1
        check_example(code.replace(card_url, url), export_directory, capsys)


def test_lm_eval_command_scores_in_the_right_direction(export_directory, tmp_path):
    rows, fields = [{"text": "The cat often purrs."}], {"doc_to_text": "", "doc_to_target": "text"}
    write_task(tmp_path, "wikitext", rows, output_type="loglikelihood_rolling", **fields)
    write_task(
        tmp_path,
        "hellaswag",
        rows,
        output_type="multiple_choice",
        doc_to_text="text",
        doc_to_target=0,
        doc_to_choice=["a", "b"],
    )
    for heading, direction in list_sections(export_directory, "lm-evaluation-harness"):
        program, *arguments = shlex.split(read_block(export_directory, heading, "sh"))
        assert program == "lm_eval"
        results = run_lm_eval(tmp_path, *(argument.replace("$MODEL", str(export_directory)) for argument in arguments))
        expected = ledom.load(export_directory, direction=direction).logprob(rows[0]["text"])
        assert float(results["samples"]["wikitext"][0]["resps"][0][0]) == pytest.approx(expected, abs=1e-4)


def test_card_starts_with_warning_unless_model_is_forward(export_directory):
    card = (export_directory / "README.md").read_text()
    first_paragraph = card.split("\n# ")[1].split("\n\n")[1]
    assert ("--model hf" in first_paragraph) == (open_model(export_directory).direction == "reverse")
    assert "\n## Safety\n" in card


def test_any_separator_stays_text_and_gives_expected_ids(trained, exported):
    model, hf_tokenizer = open_model(trained["reverse"]), AutoTokenizer.from_pretrained(exported["reverse"])

    @given(st.text(" \n\r\u2028`'\"\\{}#<>/sThe汉"))
    def check_separator(separator):
        card = build_model_card(
            replace(model, is_fine_tuned=True, sft_format=PromptResponseFormat(separator=separator))
        )
        (document,) = extract_blocks(card, "Prompt format", "text")
        assert eval(document, {"prompt": "P", "response": "R"}) == f"P{separator}R"
        (code,) = extract_blocks(card, "transformers", "python")
        exec(code[code.index("text = ") : code.index("model = ")], variables := {"tokenizer": hf_tokenizer})
        assert variables["text_ids"] == model.tokenizer.encode(f"{separator}The answer is 4.", is_continuation=True)

    check_separator()
