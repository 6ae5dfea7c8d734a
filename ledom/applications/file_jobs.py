"""Implements `ledom score` and `ledom generate --file`, by connecting an input and a model to a resumable output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ledom.applications.document_rows import score_document_rows
from ledom.applications.shard_documents import DocumentReader
from ledom.data.corpus.prepared_set import find_prepared_set
from ledom.data.corpus.row_reader import RowReader
from ledom.data.resumable_output import LocatedItems, process_resumably
from ledom.inference.lazy_model import LazyModel
from ledom.inference.text_rows import TextRow, TextRowProcessor, parse_generate_row, parse_score_row
from ledom.utils.paths import expand_home, is_url
from ledom.utils.rows import Row

_CHARACTERS_PER_SEQUENCE = 1024  # converts `LazyModel.batch_size` to a batch size for scoring
_ROW_OVERHEAD_CHARACTERS = 128  # bounds the number of short rows in a batch


@dataclass(frozen=True)
class FileJob:
    """Runs `model` on an input. The other fields are the options of the same names."""

    model: LazyModel
    per_token: bool
    out: Path | None
    share: str | None

    def generate_file(self, file: Path, given_key: str, options: dict[str, Any]) -> None:
        """Write `options["samples"]` rows for each row of `file`. `options` are those of `LanguageModel.complete`."""
        processor = TextRowProcessor(self.model, self.per_token)
        reader = RowReader(file, given_key, lambda row: processor.validate_row(parse_generate_row(row, given_key)))
        settings = {"command": "generate", "given_key": given_key, **options}
        batch_size = self.model.batch_size // options["samples"]
        self._run_job(reader.read_items, partial(processor.generate_rows, **options), settings, batch_size)
        processor.warn_of_null_results()

    def score_file(self, file: Path, text_key: str, given_key: str | None) -> None:
        """Write each row of `file` with its score."""
        processor = TextRowProcessor(self.model, self.per_token)

        def parse_row(row: Row) -> TextRow:
            return processor.validate_row(parse_score_row(row, text_key, given_key))

        self._run_job(
            RowReader(file, text_key, parse_row).read_items,
            processor.score_rows,
            {"command": "score", "text_key": text_key, "given_key": given_key},
            self.model.batch_size * _CHARACTERS_PER_SEQUENCE,
            get_item_size=lambda row: len(row.text or "") + len(row.given) + _ROW_OVERHEAD_CHARACTERS,
        )
        processor.warn_of_null_results()

    def score_shards(self, location: str, split: str) -> None:
        """Write a row for each document in `split` of the shard sets at `location`."""
        reader = DocumentReader([location], split)
        self._run_job(
            reader.read_items,
            lambda documents: score_document_rows(self.model.lm, documents, self.per_token),
            {"command": "score", "split": split},
            self.model.batch_size * _CHARACTERS_PER_SEQUENCE,
            get_item_size=lambda document: len(document.text) + _ROW_OVERHEAD_CHARACTERS,
            unit="documents",
        )

    def _run_job[T](
        self,
        read_items: Callable[[], LocatedItems[T]],
        process_batch: Callable[[list[T]], list[Row]],
        settings: dict[str, Any],
        batch_size: int,
        **options: Any,
    ) -> None:
        if self.out:
            settings = settings | {"per_token": self.per_token} | self.model.compute_settings()
        process_resumably(read_items, process_batch, self.out, settings, batch_size, share=self.share, **options)


def is_shard_input(location: str) -> bool:
    """Return whether `location` is a shard set, or a directory that contains nothing but shard sets."""
    if find_prepared_set(location):
        return True
    children = [] if is_url(location) else list(expand_home(Path(location)).glob("[!.]*"))
    return bool(children) and all(child.is_dir() and find_prepared_set(str(child)) for child in children)
