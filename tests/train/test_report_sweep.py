"""`ledom report` on several runs: their differences, their differing settings and the swept one."""

import json

import pytest
from matplotlib.figure import Figure

from helpers import FORMAT_1, run_in_process, write_rows
from ledom.config.loader import merge_configs, parse_overrides
from ledom.train.metrics.report import find_differing_settings, read_run_histories
from ledom.train.metrics.report_plot import compute_loss_differences
from ledom.train.metrics.report_sweep import find_swept_setting, group_runs, list_final_metrics, plot_sweep


def write_run(directory, *overrides, offset=0.0, step_count=40, tokens_per_step=10, tokenizer_hash="0"):
    """Write a run of 40 steps whose loss is `offset + 5 - tokens / 100`, and return `directory`."""
    metadata = json.loads((FORMAT_1 / "run/run.json").read_text())
    metadata["config"] = merge_configs(metadata["config"], parse_overrides([f"run_dir={directory}", *overrides]))
    metadata["hashes"]["the tokenizer"] = tokenizer_hash
    constants = {"grad_norm": 1, "lr": 1, "tokens_per_s": 1}
    records = [
        {"step": step, "tokens": step * tokens_per_step, "loss": offset + 5 - step * tokens_per_step / 100} | constants
        for step in range(1, step_count + 1)
    ]
    validation = {"step": step_count, "validation": {"text": {"bits_per_byte": 2 + offset}}}
    write_rows(directory / "metrics.jsonl", [*records, validation])
    write_rows(directory / "run.json", [metadata])
    return directory


def test_report_lists_differing_settings_and_plots_sweep(tmp_path):
    runs = [
        write_run(tmp_path / "a", "optimizer.lr=0.01", "data.sources.text.path=https://user:secret@localhost/x"),
        write_run(tmp_path / "$b^$", "optimizer.lr=0.04", "train.kernels=auto"),  # a default is no difference
    ]
    rows = json.loads(run_in_process("report", *runs, "--out", tmp_path / "report.svg", "--json"))
    assert rows[0]["settings"] == {"data.sources.text.path": "https://localhost/x", "optimizer.lr": 0.01}
    for expected in "Training loss minus that of a", "Final training loss", "Final bits per byte", "optimizer.lr":
        assert expected in (tmp_path / "report.svg").read_text()


def test_report_omits_loss_comparisons_if_tokenizers_differ(tmp_path):
    runs = [
        write_run(tmp_path / str(size), f"model.vocab_size={size}", tokenizer_hash=str(size)) for size in (333, 400)
    ]
    table = run_in_process("report", *runs, "--out", tmp_path / "report.svg")
    assert table.splitlines()[-2].split() == ["model.vocab_size", "333", "400"]
    plot = (tmp_path / "report.svg").read_text()
    assert [title in plot for title in ("minus", "Final training loss", "Final bits per byte")] == [False, False, True]


def test_differences_are_at_equal_tokens_within_common_range(tmp_path):
    directories = [write_run(tmp_path / "a", tokens_per_step=7), write_run(tmp_path / "b", offset=0.25)]
    baseline, run = read_run_histories(directories)
    tokens, differences = compute_loss_differences(run, baseline).T
    assert tokens.tolist() == list(range(10, 281, 10))
    assert differences == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("overrides", "expected_key", "expected_groups"),
    [
        (["direction=reverse", "direction=forward checkpoint.every=7"], None, None),
        (["train.seed=1", "train.seed=2"], "train.seed", {"": [0, 1]}),
        (["train.batch_size=8 train.steps=80", "train.batch_size=16"], "train.batch_size", {"": [0, 1]}),
        (["optimizer.name=adamw", "optimizer.name=muon"], "optimizer.name", {"": [0, 1]}),
        ([f"model.hidden={8 * n} model.heads={n}" for n in (1, 2, 4)], "model.hidden", {"": [0, 1, 2]}),
        (
            [f"optimizer.lr={lr} direction={name}" for lr in (0.1, 0.2) for name in ("reverse", "forward")],
            "optimizer.lr",
            {"direction=reverse": [0, 2], "direction=forward": [1, 3]},
        ),
    ],
)
def test_swept_setting_and_series_are_found(tmp_path, overrides, expected_key, expected_groups):
    runs = read_run_histories([write_run(tmp_path / str(i), *text.split()) for i, text in enumerate(overrides)])
    key = find_swept_setting(find_differing_settings(runs))
    assert key == expected_key
    assert (key and group_runs(runs, key)) == expected_groups


def test_sweep_line_is_sorted_and_excludes_unfinished_run(tmp_path):
    cases = (0.4, 40), (0.1, 40), (0.2, 9)
    runs = read_run_histories(
        [write_run(tmp_path / str(lr), f"optimizer.lr={lr}", offset=lr, step_count=count) for lr, count in cases]
    )
    axes = Figure().add_subplot()
    plot_sweep(axes, runs, "optimizer.lr", list_final_metrics(runs, True)["Final training loss"])
    assert axes.lines[0].get_xydata().ravel() == pytest.approx([0.1, 1.1, 0.4, 1.4])
