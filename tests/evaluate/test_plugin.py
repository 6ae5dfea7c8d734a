"""Tests of `lm_eval --model ledom`, against transformers, the harness's `hf` model and `ledom eval`."""

import json
import sys
from dataclasses import replace

import lm_eval.caching.cache
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from transformers import AutoTokenizer

from benchmark_rows import PAIRS, SOUNDS, write_task
from harness_cli import run_lm_eval
from helpers import run_command, run_in_process
from inference_servers import MockVllm
from ledom.checkpoint.huggingface.export import export_model
from ledom.checkpoint.loader import open_model
from ledom.errors import InputError
from ledom.evaluate.plugin import LedomLM
from reference import compute_hf_logprobs
from servers import serve_application

ROWS = [{"q": f"The {animal} often", "a": f" {sound}", "label": i} for i, (animal, sound) in enumerate(PAIRS)]
TASKS = "choice,cloze,generation,rolling"


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")

    def add_task(name, output_type, metrics, **fields):
        fields = {"doc_to_text": "q", "doc_to_target": "a", "output_type": output_type} | fields
        write_task(directory, name, ROWS, metric_list=[{"metric": metric} for metric in metrics], **fields)

    choice_fields = {"doc_to_target": "label", "doc_to_choice": SOUNDS}
    add_task("choice", "multiple_choice", ["acc", "acc_norm", "acc_mutual_info"], **choice_fields)
    add_task("normalized", "multiple_choice", ["acc_norm"], **choice_fields)
    add_task("described", "multiple_choice", ["acc"], description="{{label}}. ", gen_prefix="says", **choice_fields)
    add_task("cloze", "loglikelihood", ["acc"])
    add_task("generation", "generate_until", ["exact_match"], generation_kwargs={"max_gen_toks": 4}, repeats=2)
    add_task("rolling", "loglikelihood_rolling", ["bits_per_byte"], doc_to_target="{{q * 3}}", num_fewshot=0)
    aggregates = [{"metric": "acc"}, {"metric": "acc_norm"}]
    group = {"group": "animals", "task": ["choice", "described"], "aggregate_metric_list": aggregates}
    (directory / "animals.yaml").write_text(yaml.safe_dump(group))
    return directory


@pytest.fixture(scope="module")
def reverse_directory(hf_llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin") / "reverse"
    export_model(open_model(hf_llama[0], "reverse"), directory)
    return directory


@pytest.fixture(scope="module")
def run_reverse(task_directory, reverse_directory):
    def run(tasks, *options, model_args=""):
        model_options = "--model", "ledom", "--model_args", f"pretrained={reverse_directory},{model_args}"
        return run_lm_eval(task_directory, *model_options, "--tasks", tasks, *options)

    return run


@pytest.fixture(scope="module")
def hf_tokenizer(reverse_directory):
    return AutoTokenizer.from_pretrained(reverse_directory)


def get_responses(results, task):
    """Return the first response to each of the task's requests: a log-probability or a generated text."""
    responses = [repeats[0] for sample in results["samples"][task] for repeats in sample["resps"]]
    if task == "generation":
        return [text.replace("\ufffd", "") for text in responses]
    return [float(response[0] if isinstance(response, list) else response) for response in responses]


def test_paper_scores_equal_transformers_on_reversed_ids(run_reverse, hf_llama, hf_tokenizer):
    results, encode, start = run_reverse("choice,cloze,rolling"), hf_tokenizer.encode, [hf_tokenizer.eos_token_id]

    def compute_logprob(question, answer):
        prompt = start + (encode(question)[::-1] + encode(" :Question\n") if question else [])
        return sum(compute_hf_logprobs(hf_llama[1], prompt, encode(answer)[::-1]))

    expected = {
        "choice": [compute_logprob(question, sound) for row in ROWS for question in (row["q"], "") for sound in SOUNDS],
        "cloze": [compute_logprob(row["q"], row["a"]) for row in ROWS],
        "rolling": [compute_logprob("", row["q"] * 3) for row in ROWS],
    }
    for task, logprobs in expected.items():
        assert get_responses(results, task) == pytest.approx(logprobs, abs=1e-3)
    assert (results["config"]["direction"], results["config"]["protocol"]) == ("reverse", "paper")


def test_posterior_scores_question_and_omits_length_normalized_metrics(run_reverse, hf_llama, hf_tokenizer):
    results, encode = run_reverse("animals", model_args="protocol=posterior"), hf_tokenizer.encode
    prompt = [hf_tokenizer.eos_token_id, *encode(" purrs")[::-1]]
    for task, question in ("choice", "The cat often"), ("described", "0. The cat often says"):
        expected = sum(compute_hf_logprobs(hf_llama[1], prompt, encode(question)[::-1]))
        assert get_responses(results, task)[0] == pytest.approx(expected, abs=1e-3)
    assert results["results"]["choice"]["acc_mutual_info,none"] == results["results"]["choice"]["acc,none"]
    assert "acc,none" in results["groups"]["animals"]
    assert "acc_norm" not in json.dumps([results[key] for key in ("results", "groups", "samples")])


@pytest.mark.parametrize(("protocol", "tasks"), [("paper", TASKS), ("posterior", "choice")])
def test_results_equal_ledom_eval(protocol, tasks, run_reverse, task_directory, reverse_directory, tmp_path):
    results = run_reverse(tasks, "--num_fewshot", 2, "--seed", 7, "--limit", 3, model_args=f"protocol={protocol}")
    task_paths = ",".join(str(task_directory / f"{task}.yaml") for task in tasks.split(","))
    options = "--shots", 2, "--seed", 7, "--limit", 3, "--protocol", protocol, "--save", tmp_path / "out", "--json"
    for row in json.loads(run_in_process("eval", reverse_directory, "--tasks", task_paths, *options)):
        assert results["results"][row["task"]][f"{row['metric']},none"] == pytest.approx(row["score"])
    for task, samples in results["samples"].items():
        lines = next(tmp_path.glob(f"out/*/{task}-*.jsonl")).read_text().splitlines()
        assert [sample["ledom_requests"] for sample in samples] == [json.loads(line)["requests"] for line in lines]


def test_forward_responses_equal_hf_model(task_directory, hf_llama):
    options = "--model_args", f"pretrained={hf_llama[0]},max_length=20", "--num_fewshot", 2, "--batch_size", 2
    options += "--tasks", "choice,cloze,generation", "--system_instruction", "Who?"
    options += "--gen_kwargs", "repetition_penalty=0.2,min_new_tokens=2,num_beams=1"
    actual, expected = (run_lm_eval(task_directory, "--model", model, *options) for model in ("ledom", "hf"))
    for task in expected["samples"]:
        assert get_responses(actual, task) == pytest.approx(get_responses(expected, task), abs=1e-3)


@pytest.mark.parametrize(("tasks", "hf_args"), [("choice,cloze", "add_bos_token=True"), ("rolling", "")])
def test_forward_model_trained_by_ledom_equals_hf_model(tasks, hf_args, task_directory, exported):
    actual, expected = (
        run_lm_eval(
            task_directory,
            "--model",
            model,
            "--model_args",
            f"pretrained={exported['forward']},{args}",
            "--tasks",
            tasks,
        )
        for model, args in [("ledom", ""), ("hf", hf_args)]
    )
    for task in expected["samples"]:
        assert get_responses(actual, task) == pytest.approx(get_responses(expected, task), abs=1e-3)


def test_fewshot_examples_match_forward_prompt_with_partial_caches(run_reverse, hf_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(lm_eval.caching.cache, "PATH", str(tmp_path))
    options = "--num_fewshot", 2, "--use_cache", tmp_path / "cache", "--cache_requests"
    run_reverse("cloze", *options, "true", "--limit", 2)
    samples = run_reverse("cloze", *options, "true")["samples"]["cloze"]
    assert [len(sample["ledom_requests"]) for sample in samples] == [0, 0, 1, 1], "the first two come from the cache"
    for sample in samples[2:]:
        forward_prompt = sample["arguments"]["gen_args_0"]["arg_0"]
        reverse_prompt = hf_tokenizer.decode(sample["ledom_requests"][0]["prompt_ids"][::-1])
        forward_rows = sorted(
            (row for row in ROWS if row["q"] in forward_prompt), key=lambda row: -forward_prompt.index(row["q"])
        )
        assert forward_rows == sorted(
            (row for row in ROWS if row["q"] in reverse_prompt), key=lambda row: reverse_prompt.index(row["q"])
        )


@pytest.mark.slow
def test_server_responses_equal_local_ones(run_reverse, reverse_directory):
    with serve_application(MockVllm(reverse_directory)) as url:
        actual = run_reverse(TASKS, "--limit", 1, model_args=f"server={url}")
    expected = run_reverse(TASKS, "--limit", 1)
    for task in expected["samples"]:
        assert get_responses(actual, task) == pytest.approx(get_responses(expected, task), abs=1e-3)


def test_cache_is_not_shared_between_protocols(run_reverse, tmp_path):
    run_reverse("choice", "--use_cache", tmp_path / "cache")
    actual = run_reverse("choice", "--use_cache", tmp_path / "cache", model_args="protocol=posterior")
    expected = run_reverse("choice", model_args="protocol=posterior")
    assert get_responses(actual, "choice") == get_responses(expected, "choice")


def test_samples_option_logs_the_selected_example(run_reverse, hf_tokenizer):
    (sample,) = run_reverse("cloze", "--samples", '{"cloze": [2]}')["samples"]["cloze"]
    assert hf_tokenizer.decode(sample["ledom_requests"][0]["scored_ids"][::-1]) == ROWS[2]["a"]


def test_templates_of_a_group_apply_to_its_tasks(run_reverse, tmp_path):
    (tmp_path / "templates.yaml").write_text('animals: {paper: {question: "{{label}}"}}')
    results = run_reverse("animals", model_args=f"templates={tmp_path / 'templates.yaml'}")
    assert results["samples"]["described"][1]["ledom_requests"][0]["prompt"] == "1 :Question\n"


def test_sampling_follows_the_seed_option(run_reverse):
    options = "--gen_kwargs", "do_sample=True,temperature=2", "--seed"
    first, same, other = (get_responses(run_reverse("generation", *options, seed), "generation") for seed in (1, 1, 2))
    assert first == same
    assert first != other


def test_every_rolling_window_of_bidirectional_model_starts_with_direction_token(hf_llama, tmp_path):
    export_model(replace(open_model(hf_llama[0], "reverse"), is_bidirectional=True), tmp_path / "both")
    start = json.loads((tmp_path / "both/config.json").read_text())["ledom_reverse_start_id"]
    text = "a b c d e f g"
    token_ids = AutoTokenizer.from_pretrained(tmp_path / "both").encode(text)[::-1]
    assert 6 < len(token_ids) <= 12
    windows = [([start], token_ids[:6]), ([start, *token_ids[-7:6]], token_ids[6:])]
    expected = sum(sum(compute_hf_logprobs(hf_llama[1], *window)) for window in windows)
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0)]
    assert LedomLM(tmp_path / "both", max_length=7).loglikelihood_rolling(requests) == pytest.approx(
        [expected], abs=1e-3
    )


@pytest.mark.parametrize(
    ("task", "options", "model_args", "message"),
    [
        ("choice", ["--apply_chat_template"], "", "does not support --apply_chat_template"),
        ("choice", ["--system_instruction", "Be brief."], "", "no --system_instruction"),
        ("generation", ["--gen_kwargs", "num_beams=4"], "", "num_beams=4"),
        ("generation", [], "protocol=posterior", "multiple choice, which generation is not"),
        ("normalized", [], "protocol=posterior", "none of normalized's metrics"),
        ("choice", [], "protocol=other", "protocol must be"),
        ("choice", [], "direction=forward", "is a reverse model"),
        ("choice", [], "dtype=float16", "no argument dtype"),
        ("choice", [], "max_length=2000", "max_length must be"),
        ("choice", ["--model", "hf"], "", "direction=reverse.*use --model ledom"),
    ],
)
def test_unsupported_options_are_rejected(task, options, model_args, message, run_reverse):
    with pytest.raises(InputError, match=message):
        run_reverse(task, *options, model_args=model_args)


def test_launch_with_several_processes_is_rejected(run_reverse, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="--device all"):
        run_reverse("choice")


def test_task_with_custom_requests_is_rejected(reverse_directory, task_directory):
    class CustomTask(ConfigurableTask):
        def construct_requests(self, doc, ctx, **kwargs):
            raise AssertionError

    task = lm_eval.tasks.TaskManager(include_path=task_directory, include_defaults=False).load("cloze")["tasks"][
        "cloze"
    ]
    task.__class__ = CustomTask
    with pytest.raises(InputError, match="builds its prompts in Python code"):
        lm_eval.evaluate(LedomLM(reverse_directory), {"tasks": {"cloze": task}})


def test_request_without_its_task_is_rejected(reverse_directory):
    with pytest.raises(InputError, match="needs the task"):
        LedomLM(reverse_directory).loglikelihood([Instance("loglikelihood", {}, ("The cat", " purrs"), 0)])


@pytest.mark.slow
@pytest.mark.parametrize(("command", "expected"), [("lm_eval", "True"), ("other", "False")])
def test_installed_hook_registers_model_only_for_the_harness_command(command, expected, tmp_path):
    # The hook runs before the evaluator's own imports, so an empty module stands in for it and saves seconds.
    (tmp_path / "evaluator.py").touch()
    (tmp_path / command).write_text(
        f"import lm_eval; lm_eval.__path__.insert(0, {str(tmp_path)!r}); import lm_eval.evaluator\n"
        "from lm_eval.api.registry import model_registry; print('ledom' in model_registry)"
    )
    assert run_command(sys.executable, tmp_path / command).stdout.strip() == expected
