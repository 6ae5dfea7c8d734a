"""Tests of `ledom eval` on synthetic benchmark data."""

import json
from pathlib import Path

import lm_eval
import pytest
from lm_eval import evaluator
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

import ledom
from benchmark_rows import write_benchmarks, write_task
from helpers import parse_jsonl, run_in_process, write_rows
from ledom.config.schema import EvalConfig
from ledom.errors import InputError
from ledom.evaluate.harness import ForwardHarnessLM
from ledom.evaluate.tasks import load_benchmarks
from ledom.inference.generation import GenerationOutput
from reference import compute_hf_logprobs, create_hf_model

PAPER_TASKS = "gsm8k,hellaswag,humaneval,nq_open,openbookqa,boolq,triviaqa,winogrande,mmlu"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    task_files = (Path(lm_eval.__file__).parent / "tasks/mmlu/default").glob("mmlu_*.yaml")
    subjects = [file.stem.removeprefix("mmlu_") for file in task_files]
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"), subjects)


def run_eval(data_directory, *arguments):
    return json.loads(run_in_process("eval", *arguments, "--data-dir", data_directory, "--json"))


def write_custom_task(directory, **overrides):
    """Write a harness task with one short and one long example, and return the path of its YAML file."""
    rows = [{"q": "The cat often purrs. " * count, "a": " moos"} for count in (1, 30)]
    return str(write_task(directory, "custom", rows, **{"doc_to_text": "q", "doc_to_target": "a"} | overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adds_bos", "overrides"), [(True, {}), (False, {"model_type": "mistral", "sliding_window": 9})]
)
def test_forward_harness_lm_matches_hflm(adds_bos, overrides, data_directory, tmp_path):
    hf_model = create_hf_model(tmp_path, max_position_embeddings=80, **overrides)  # so that both truncate some prompts
    if not adds_bos:
        tokenizer_json = json.loads((tmp_path / "tokenizer.json").read_text())
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_json | {"post_processor": None}))
    rolling_task = write_custom_task(tmp_path, output_type="loglikelihood_rolling", doc_to_target="q", num_fewshot=0)
    # In a rolling task, the harness would add a second BOS.
    tasks = "hellaswag", "boolq", "winogrande", "gsm8k", *[rolling_task] * (not adds_bos)
    config = EvalConfig(tasks=tasks, data_dir=data_directory, shots=2, max_new_tokens=5)
    reference_lm = HFLM(hf_model, tokenizer=AutoTokenizer.from_pretrained(tmp_path), batch_size=1)
    harness_lm = ForwardHarnessLM(ledom.load(tmp_path), config)

    def normalize_response(response):
        if isinstance(response, tuple):  # (logprob, is_greedy)
            return response[0]
        return response.replace("\ufffd", "") if isinstance(response, str) else response

    def collect_responses(model, benchmark):
        ((name, task),) = benchmark.tasks.items()
        task.set_fewshot_seed(1)
        if name == "gsm8k":
            task.set_config("generation_kwargs", {"max_gen_toks": 5}, update=True)
        samples = evaluator.evaluate(model, benchmark.task_dict)["samples"][name]
        return [normalize_response(responses[0]) for sample in samples for responses in sample["resps"]]

    for benchmark in load_benchmarks(config):
        actual = collect_responses(harness_lm, benchmark)
        assert actual == pytest.approx(collect_responses(reference_lm, benchmark), abs=2e-3)
    assert harness_lm.truncated_examples


def test_eval_scores_continuation_that_would_merge_with_last_prompt_token(hf_llama, tmp_path):
    task = write_custom_task(tmp_path, output_type="loglikelihood", doc_to_text="The ca", doc_to_target="t")
    run_in_process("eval", hf_llama[0], "--tasks", task, "--save", tmp_path / "out")
    (request,) = parse_jsonl(next(tmp_path.glob("out/*/custom-forward.jsonl")).read_text())[0]["requests"]
    assert request["prompt"] == "The ca"
    assert len(request["scored_ids"]) == 1


@pytest.mark.slow
def test_eval_runs_all_paper_tasks_in_both_directions(data_directory, hf_llama, tmp_path):
    reverse_directory = tmp_path / "reverse"
    run_in_process("export", hf_llama[0], reverse_directory, "--direction", "reverse")
    options = "--shots", 1, "--max-new-tokens", 3, "--protocol", "paper,posterior", "--save", tmp_path / "out"
    rows = run_eval(data_directory, hf_llama[0], reverse_directory, "--tasks", PAPER_TASKS, "--run-code", *options)
    chances = {"hellaswag": 0.25, "openbookqa": 0.25, "boolq": 0.5, "winogrande": 0.5, "mmlu": 0.25}
    expected = {(task, protocol) for task in PAPER_TASKS.split(",") for protocol in ("forward", "paper")}
    assert {(row["task"], row["protocol"]) for row in rows} == expected | {(task, "posterior") for task in chances}
    for row in rows:
        assert row["chance"] == chances.get(row["task"], 0)
        assert row["examples"] == (57 if row["task"] == "mmlu" else 4)
    assert {row["metric"] for row in rows if row["protocol"] == "posterior"} == {"acc"}

    def read_logs(model_number, name):
        return parse_jsonl(next(tmp_path.glob(f"out/{model_number}-*/{name}.jsonl")).read_text())

    def decode_reversed(token_ids):
        return AutoTokenizer.from_pretrained(reverse_directory).decode(token_ids[::-1])

    example = read_logs(2, "mmlu-posterior")[0]
    prompt_ids, scored_ids = example["requests"][2]["prompt_ids"], example["requests"][2]["scored_ids"]
    assert decode_reversed(prompt_ids) == " owl\n\nQuestion: Who barks?\nAnswer: dog</s>"
    assert decode_reversed(scored_ids) == "Question: Who purrs?\nAnswer:"
    expected_logprob = sum(compute_hf_logprobs(hf_llama[1], prompt_ids, scored_ids))
    assert example["outputs"][2][0] == pytest.approx(expected_logprob, abs=1e-3)
    example = read_logs(2, "winogrande-posterior")[0]
    assert decode_reversed(example["requests"][1]["scored_ids"]) == "The cow often purrs."

    for forward, paper in zip(read_logs(1, "nq_open-forward"), read_logs(2, "nq_open-paper"), strict=True):
        forward_fewshot_answer = forward["requests"][0]["prompt"].split("\nA: ")[1][:3]
        paper_fewshot_answer = paper["requests"][0]["prompt"].split(" :Answer")[0][-3:]
        assert forward_fewshot_answer != forward["row"]["answer"][0]
        assert sorted(paper_fewshot_answer) == sorted(forward_fewshot_answer), "the same few-shot example, reversed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "parts"),
    [
        ("gsm8k", [("9 or 1", " :Step\n"), ("3", " :Answer")]),
        ("humaneval", [("    return 2\n", " :Answer")]),
        ("nq_open", [("the owl", " :Answer")]),
    ],
)
def test_paper_protocol_accepts_correct_reversed_answer(task, parts, data_directory, exported, tokenizer, monkeypatch):
    token_ids = [
        token_id for text, marker in parts for token_id in [*tokenizer.encode(text)[::-1], *tokenizer.encode(marker)]
    ]
    monkeypatch.setattr(
        "ledom.inference.language_model.LanguageModel.generate_from_ids",
        lambda lm, prompts, *args: [GenerationOutput(token_ids)] * len(prompts),
    )
    rows = run_eval(data_directory, exported["reverse"], "--tasks", task, "--shots", 1, "--run-code")
    assert {row["score"] for row in rows} == {0.25}  # the answer is correct for one of the four examples


@pytest.mark.slow
def test_posterior_protocol_gives_trained_reverse_model_full_accuracy(data_directory, exported):
    options = "--tasks", "winogrande,hellaswag", "--shots", 0, "--protocol", "posterior", "--data-dir", data_directory
    lines = run_in_process("eval", *exported.values(), *options).splitlines()
    assert "reverse-export (posterior)" in lines[0]
    assert "forward-export (forward)" in lines[0]
    for line in lines[2:4]:
        assert line.count("100.0 ± 0.0") == 2


def test_templates_file_overrides_marker_and_question(data_directory, hf_llama, tmp_path):
    templates_path = tmp_path / "templates.yaml"
    templates_path.write_text('markers: {question: " Q"}\nboolq: {paper: {question: "{{question}}"}}')
    options = "--templates", templates_path, "--shots", 0, "--save", tmp_path / "out", "--direction", "reverse"
    run_eval(data_directory, hf_llama[0], "--tasks", "boolq", *options)
    assert parse_jsonl(next(tmp_path.glob("out/*/*.jsonl")).read_text())[0]["requests"][0]["prompt"] == " cata Q"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tasks", "humaneval"], "--run-code"),
        (["--tasks", "gsm8k", "--protocol", "posterior"], "multiple choice, which gsm8k is not"),
        (["--tasks", "boolq", "--protocol", "other"], "--protocol"),
        (["--tasks", "boolq", "--shots", 4], "3 rows to sample few-shot examples from"),
        (["--tasks", "boolq", "--data-dir", "/absent"], "no validation.jsonl"),
    ],
)
def test_eval_rejects_invalid_options(options, message, data_directory, hf_llama):
    with pytest.raises(InputError, match=message):
        run_in_process("eval", hf_llama[0], "--data-dir", data_directory, *options)


def test_data_dir_prefers_exact_file_name(data_directory, hf_llama, tmp_path):
    rows = parse_jsonl((data_directory / "boolq/validation.jsonl").read_text())
    write_rows(tmp_path / "boolq/validation_old.jsonl", rows[:1])
    write_rows(tmp_path / "boolq/validation.jsonl", rows)
    assert run_eval(tmp_path, hf_llama[0], "--tasks", "boolq", "--shots", 0)[0]["examples"] == 4


def test_data_dir_reports_line_with_missing_field(data_directory, hf_llama, tmp_path):
    rows = parse_jsonl((data_directory / "boolq/validation.jsonl").read_text())
    del rows[2]["passage"]
    write_rows(tmp_path / "boolq/validation.jsonl", rows)
    with pytest.raises(InputError, match="line 3 has no 'passage'"):
        run_eval(tmp_path, hf_llama[0], "--tasks", "boolq")


def test_posterior_protocol_rejects_letter_choices(hf_llama, tmp_path):
    task = write_custom_task(tmp_path, output_type="multiple_choice", doc_to_target=0, doc_to_choice=["(A)", "(B)"])
    with pytest.raises(InputError, match="choices are letters"):
        run_in_process("eval", hf_llama[0], "--tasks", task, "--direction", "reverse", "--protocol", "posterior")
