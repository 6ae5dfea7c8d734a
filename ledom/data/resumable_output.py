"""Runs a command on each item of its input, in batches, and writes the result rows to a file that survives a kill.

Each batch's rows become one file in `OUT.unfinished`, and the job that ends last concatenates these into `OUT`. Batch
boundaries depend on neither time nor `--share`, so neither changes the rounding of a result. The settings and the
locks stay in the hidden directory `.OUT.ledom`, so that a finished command can be repeated.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ledom.config.loader import diff_configs, flatten_config
from ledom.data.prepare.array_task import ArrayTask, resolve_array_task
from ledom.errors import InputError, InvalidItemError, add_path_to_errors
from ledom.utils.file_formats import parse_file_name
from ledom.utils.files import fsync_path, read_json, write_atomically, write_json
from ledom.utils.locks import hold_file_lock
from ledom.utils.logging import log, track_progress
from ledom.utils.paths import expand_home
from ledom.utils.rows import Row, format_row, print_row

FORMAT_VERSION = 1
type LocatedItems[T] = Iterable[tuple[str, T]]  # (a location for error messages, such as "a.jsonl, line 3"; the item)


class _BatchInfo(NamedTuple):
    item_count: int
    checksum: str


def process_resumably[T](
    read_items: Callable[[], LocatedItems[T]],
    process_batch: Callable[[list[T]], Iterable[Row]],
    out: Path | None,
    settings: Mapping[str, Any],
    batch_size: int,
    *,
    get_item_size: Callable[[T], int] = lambda _: 1,
    share: str | None = "0/1",
    unit: str = "rows",
) -> bool:
    """Write the rows that `process_batch` returns to `out`, or print them if it is None. Return whether `out` is whole.

    Args:
        read_items: Called twice: to validate, count and hash the JSON-serializable items, then to process them.
        process_batch: Skipped for finished batches. An `InvalidItemError` is reported with the item's location.
        settings: Whatever else determines the rows, as JSON values. A job with other values cannot resume `out`.
        batch_size: A batch ends when the sum of `get_item_size` reaches it. A resumed job keeps the saved value.
        share: The value of `--share`. With `out`, None means this task of the SLURM array.
        unit: What the progress messages call the items.
    """
    task = resolve_array_task(share) if out or share is not None else ArrayTask()
    output = _OutputFile(out) if out else None
    batch_size = (output and output.read_saved_batch_size()) or batch_size
    infos = [_describe_batch(batch) for batch in split_batches(read_items(), batch_size, get_item_size)]
    own_indices = range(task.index, len(infos), task.count)

    def process_batches(indices: Iterable[int]) -> Iterator[tuple[int, list[Row]]]:
        pending = set(indices)
        batches = split_batches(read_items(), batch_size, get_item_size)
        with track_progress(unit, sum(infos[index].item_count for index in pending)) as advance:
            for index in range(max(pending, default=-1) + 1):
                batch = next(batches, [])
                if index not in pending:
                    continue
                if _describe_batch(batch) != infos[index]:
                    raise InputError("the input changed while this command was reading it")
                try:
                    rows = list(process_batch([item for _, item in batch]))
                except InvalidItemError as error:
                    raise InputError(f"{batch[error.index][0]}: {error.cause}") from None
                yield index, rows
                advance(len(batch))

    if not output:
        for _, rows in process_batches(own_indices):
            for row in rows:
                print_row(row)
        return True

    item_count = sum(info.item_count for info in infos)
    input_checksum = xxhash.xxh3_64_hexdigest("".join(info.checksum for info in infos).encode())
    settings = {**settings, "input": f"{item_count:,} {unit}, checksum {input_checksum}", "batch size": batch_size}
    with output.open_share(json.loads(json.dumps(settings, default=str)), task, len(infos)) as missing_indices:
        if missing_indices is None:
            log.info(f"{out} is already finished")
            return True
        done_count = item_count - sum(infos[index].item_count for index in missing_indices)
        log.info(f"Writing to {out}; {done_count:,} of {item_count:,} {unit} are done")
        for index, rows in process_batches(missing_indices.intersection(own_indices)):
            output.write_batch(index, rows)
        if missing_count := output.finish(len(infos)):
            log.info(
                f"Job {task.index}/{task.count} is done. {out} is unfinished until other jobs write {missing_count:,} "
                "more batch(es). If there are none, pass --share 0/1"
            )
        return not missing_count


def describe_changed_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """Return a line for an error message for each setting that differs, by its dotted key."""
    changes = diff_configs(dict(flatten_config(saved)), dict(flatten_config(current)))
    return {key: f"{key}: saved {old!r}, current {new!r}" for key, old, new in changes}


def split_batches[T](
    items: LocatedItems[T], batch_size: int, get_item_size: Callable[[T], int]
) -> Iterator[list[tuple[str, T]]]:
    """Yield `items` in lists, each of which ends once the sum of `get_item_size` reaches `batch_size`."""
    batch, size = [], 0
    for location, item in items:
        batch.append((location, item))
        if (size := size + max(1, get_item_size(item))) >= batch_size:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _describe_batch(batch: list[tuple[str, Any]]) -> _BatchInfo:
    return _BatchInfo(len(batch), xxhash.xxh3_64_hexdigest(format_row({"items": [item for _, item in batch]}).encode()))


class _OutputFile:
    """The file `out`, its finished batches and its saved state."""

    def __init__(self, out: Path) -> None:
        if re.match(r"[\w+-]+:/", str(out)):
            raise InputError(f"--out must be a local file, not {out}")
        parsed = parse_file_name(out.name)
        if parsed and (parsed.compression or parsed.format in ("parquet", "arrow", "csv", "tsv")):
            raise InputError(f"--out is written as uncompressed JSON Lines, so it cannot be named {out.name}")
        self._name, self._path = out, expand_home(out).resolve()
        self._batch_directory = self._path.parent / f"{self._path.name}.unfinished"
        self._state_directory = self._path.parent / f".{self._path.name}.ledom"
        self._state_path = self._state_directory / "state.json"
        if not self._state_path.exists():
            self._check_absent(self._path, self._batch_directory)

    def read_saved_batch_size(self) -> int | None:
        """Return the batch size of the existing results, if there are any."""
        return self._read_state()["settings"]["batch size"] if self._has_results() else None

    @contextmanager
    def open_share(self, settings: dict[str, Any], task: ArrayTask, batch_count: int) -> Iterator[set[int] | None]:
        """Lock the share of `task`, and yield the indices of all missing batches, or None if the file is finished."""
        conflict_message = f"another job is writing to {self._name}"
        with ExitStack() as stack:
            with hold_file_lock(self._state_directory / "state.lock"):
                state = self._read_state() if self._state_path.exists() else {"settings": {}}
                if is_finished := self._path.exists():
                    self._check_finished(state)
                if (changes := describe_changed_settings(state["settings"], settings)) and self._has_results():
                    results = self._name if is_finished else self._batch_directory
                    heading = f"{results} holds other results; choose another --out, remove it, or restore these:"
                    raise InputError("\n  ".join([heading, *changes.values()]))
                if is_finished:
                    self._remove_batches()  # the job that finished it may have been killed before it did so
                else:
                    # Only the other shares of the same array, with the same settings, may be running.
                    for lock_path in self._state_directory.glob("share-*.lock"):
                        if changes or not lock_path.name.endswith(f"-of-{task.count}.lock"):
                            with hold_file_lock(lock_path, "\n  ".join([conflict_message, *changes.values()])):
                                pass
                    lock_path = self._state_directory / f"share-{task.index}-of-{task.count}.lock"
                    stack.enter_context(hold_file_lock(lock_path, conflict_message))
                    write_json(self._state_path, {"format_version": FORMAT_VERSION, "settings": settings})
                missing_indices = None if is_finished else self._find_missing_indices(batch_count)
            yield missing_indices

    def write_batch(self, index: int, rows: list[Row]) -> None:
        """Store the rows of batch `index` atomically."""
        self._batch_directory.mkdir(exist_ok=True)
        write_atomically(self._get_batch_path(index), "".join(format_row(row) + "\n" for row in rows).encode())

    def finish(self, batch_count: int) -> int:
        """Concatenate the batches into the file, unless some are missing. Return the number of missing batches."""
        with hold_file_lock(self._state_directory / "state.lock"):
            if self._path.exists():
                self._check_finished(self._read_state())
                return 0
            if missing_indices := self._find_missing_indices(batch_count):
                return len(missing_indices)
            merged_path = self._state_directory / "merged"
            with add_path_to_errors(merged_path), merged_path.open("wb") as merged_file:
                for index in range(batch_count):
                    with self._get_batch_path(index).open("rb") as batch_file:
                        shutil.copyfileobj(batch_file, merged_file)
            fsync_path(merged_path)
            write_json(self._state_path, self._read_state() | {"checksum": _hash_file(merged_path)})
            self._check_absent(self._path)
            merged_path.rename(self._path)
            fsync_path(self._path.parent)
            self._remove_batches()
            return 0

    def _read_state(self) -> dict[str, Any]:
        return read_json(self._state_path, FORMAT_VERSION)

    def _has_results(self) -> bool:
        return self._path.exists() or any(self._batch_directory.glob("*.batch"))

    def _get_batch_path(self, index: int) -> Path:
        return self._batch_directory / f"{index:08}.batch"

    def _find_missing_indices(self, batch_count: int) -> set[int]:
        existing_paths = set(self._batch_directory.glob("*.batch"))
        return {index for index in range(batch_count) if self._get_batch_path(index) not in existing_paths}

    def _remove_batches(self) -> None:
        for path in self._batch_directory.glob("*.batch"):
            path.unlink()
        with suppress(OSError):  # it is missing, or has files of the user's
            self._batch_directory.rmdir()

    def _check_finished(self, state: Mapping[str, Any]) -> None:
        """Raise `InputError` if the existing file is not the one that `state` describes."""
        if not self._path.is_file() or state.get("checksum") != _hash_file(self._path):
            self._check_absent(self._path)

    @staticmethod
    def _check_absent(*paths: Path) -> None:
        for path in paths:
            if path.exists():
                raise InputError(f"{path} already exists; choose another --out or remove it")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
