"""Tests of `process_resumably`, with a batch function that needs no model."""

import multiprocessing
import os
import random
import signal
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

from helpers import parse_jsonl
from ledom.data.resumable_output import process_resumably
from ledom.errors import InputError, InvalidItemError

ITEMS = range(23)


def square_batch(batch):
    """Each row depends on its whole batch, as a model's rounding does."""
    return [{"square": item**2, "batch_sum": sum(batch)} for item in batch]


def run_job(out, process_batch=square_batch, items=ITEMS, settings=None, batch_size=5, **options):
    def read_items():
        return ((f"line {index + 1}", item) for index, item in enumerate(items))

    settings = settings or {"seed": 1, "stop": ("a",)}
    return process_resumably(read_items, process_batch, out, settings, batch_size, **options)


def interrupt_job(out, batch_count, **options):
    """Run a job that is interrupted after `batch_count` batches."""
    batch_numbers = iter(range(100))

    def process_batch(batch):
        if next(batch_numbers) == batch_count:
            raise KeyboardInterrupt
        return square_batch(batch)

    with suppress(KeyboardInterrupt):
        run_job(out, process_batch, **options)


EXPECTED_ROWS = [row for start in range(0, 23, 5) for row in square_batch(ITEMS[start : start + 5])]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def test_file_equals_standard_output(out, capsys):
    run_job(None)
    printed = capsys.readouterr().out
    assert run_job(out)
    assert out.read_text() == printed
    assert parse_jsonl(printed) == EXPECTED_ROWS
    assert list(out.parent.glob("[!.]*")) == [out]


def test_resumed_job_skips_finished_batches_and_keeps_batch_size(out):
    interrupt_job(out, 3)
    assert not out.exists()
    batches = []
    run_job(out, lambda batch: batches.append(batch) or square_batch(batch), batch_size=7)
    assert batches == [[15, 16, 17, 18, 19], [20, 21, 22]]
    assert parse_jsonl(out.read_text()) == EXPECTED_ROWS


@pytest.mark.parametrize("seed", range(10))
def test_interrupted_arrays_of_any_size_give_same_rows(seed, out):
    generator = random.Random(seed)
    for _ in range(4):
        count = generator.randint(1, 7)
        interrupt_job(out, generator.randint(0, 2), share=f"{generator.randrange(count)}/{count}")
    results = [run_job(out, share=f"{index}/3") for index in generator.sample(range(3), 3)]
    assert results[-1]
    assert parse_jsonl(out.read_text()) == EXPECTED_ROWS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_job_releases_lock_and_resumes(out):
    def process_batch(batch):
        return os.kill(os.getpid(), signal.SIGKILL) if 10 in batch else square_batch(batch)

    process = multiprocessing.get_context("fork").Process(target=run_job, args=(out, process_batch))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    run_job(out)
    assert parse_jsonl(out.read_text()) == EXPECTED_ROWS


def test_slurm_array_selects_share_only_with_output_file(out, monkeypatch, capsys):
    for name, value in {"ID": 1, "MIN": 0, "MAX": 1, "COUNT": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    run_job(None, share=None)
    assert parse_jsonl(capsys.readouterr().out) == EXPECTED_ROWS
    assert not run_job(out, share=None)
    assert run_job(out, share="0/2")


def test_finished_file_is_kept_until_removed(out):
    run_job(out)
    assert run_job(out, lambda _: pytest.fail("a batch was processed again"))
    out.unlink()
    run_job(out, items=[3], settings={"seed": 2})
    assert parse_jsonl(out.read_text()) == square_batch([3])


@pytest.mark.parametrize("batch_count", [2, 99])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"seed": 2, "stop": ["a"]}}, "seed: saved 1, current 2"),
        ({"items": range(24)}, "input: saved '23 rows.*current '24 rows"),
        ({"items": [*range(22), 0]}, "input: saved"),
    ],
)
def test_changed_settings_or_input_are_refused(changes, message, batch_count, out):
    interrupt_job(out, batch_count)
    with pytest.raises(InputError, match=message):
        run_job(out, **changes)
    run_job(out)
    assert parse_jsonl(out.read_text()) == EXPECTED_ROWS


def test_job_without_results_does_not_fix_settings(out):
    interrupt_job(out, 0, settings={"seed": 2})
    assert run_job(out)


@pytest.mark.parametrize("batch_count", [None, 2, 99])
def test_unrelated_file_is_not_overwritten(batch_count, out):
    if batch_count:
        interrupt_job(out, batch_count)
    out.write_text("notes")
    with pytest.raises(InputError, match="already exists"):
        run_job(out)
    assert out.read_text() == "notes"


def test_file_created_during_job_is_not_overwritten(out):
    with pytest.raises(InputError, match="already exists"):
        run_job(out, lambda batch: out.write_text("notes") and square_batch(batch))
    assert out.read_text() == "notes"


@pytest.mark.parametrize("options", [{"share": "0/2"}, {"share": "0/1"}, {"share": "1/2", "settings": {"seed": 2}}])
def test_concurrent_job_is_refused(options, out):
    with pytest.raises(InputError, match="another job is writing"):
        run_job(out, lambda _: [{"is_finished": run_job(out, **options)}], share="0/2")


def test_shares_run_concurrently(out):
    def process_batch(batch):
        assert not run_job(out, share="1/2")
        return square_batch(batch)

    assert run_job(out, process_batch, share="0/2")
    assert parse_jsonl(out.read_text()) == EXPECTED_ROWS


def test_input_changed_during_job_is_refused(out):
    items = list(ITEMS)
    with pytest.raises(InputError, match="input changed"):
        run_job(out, lambda batch: items.pop() and square_batch(batch), items)


def test_invalid_item_is_reported_with_location(out):
    def process_batch(batch):
        if 7 in batch:
            raise InvalidItemError(batch.index(7), "it is odd")
        return []

    with pytest.raises(InputError, match="line 8: it is odd"):
        run_job(out, process_batch)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl.gz", "s3://bucket/out.jsonl"])
def test_unsupported_output_path_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--out"):
        run_job(Path(name))


def test_empty_input_gives_empty_file(out):
    assert run_job(out, items=[])
    assert not out.read_text()


def test_peak_memory_is_independent_of_item_count(tmp_path):
    peaks = []
    for item_count in 1_000, 10_000:
        tracemalloc.start()
        run_job(tmp_path / f"{item_count}.jsonl", items=range(item_count), batch_size=500)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
