"""Reads the rows of an input file, for the commands that run a model on each row."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ledom.data.corpus.answer_column import read_answer_rows
from ledom.data.corpus.discovery import find_input_files
from ledom.errors import InputError
from ledom.utils.paths import expand_home
from ledom.utils.rows import Row


class RowReader[T]:
    """Reads `file` through `parse_row`. Each line of plain text becomes the row `{key: line}`."""

    def __init__(self, file: Path, key: str, parse_row: Callable[[Row], T]) -> None:
        self._file_splits = find_input_files([expand_home(file).absolute()], keys=[key])
        self._key, self._parse_row = key, parse_row

    def read_items(self) -> Iterator[tuple[str, T]]:
        """Yield each row's location and parsed value. An error names the row's file and line."""
        for file_split in self._file_splits:
            file_name = file_split.name
            for row_number, row in read_answer_rows(file_split, self._key):
                location = f"{file_name}, line {row_number}"
                try:
                    item = self._parse_row(row)
                except InputError as error:
                    raise InputError(f"{location}: {error}") from None
                yield location, item
