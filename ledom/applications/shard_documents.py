"""Reads the documents of shard sets as text, so that a model with any tokenizer can score them."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ledom.data.resumable_output import split_batches
from ledom.data.shards.documents import decode_shard_documents
from ledom.data.shards.shard_set import MANIFEST_FILE, SPLIT_DIRECTORIES, Shard, ShardSet
from ledom.errors import InputError
from ledom.utils.paths import expand_home, is_url
from ledom.utils.storage.filesystem import redact_url


class Document(NamedTuple):
    """A document of a shard set."""

    source: str
    number: int  # from 0, within the source's split
    text: str


class DocumentReader:
    """The documents of one split of the shard sets at `locations`, each a shard set or a directory of shard sets.

    `limit` selects that many evenly spaced documents of each source. One shard at a time is in memory.
    """

    def __init__(self, locations: Sequence[str | Path], split: str = "validation", limit: int | None = None) -> None:
        if split not in SPLIT_DIRECTORIES:
            raise InputError(f"split must be {' or '.join(SPLIT_DIRECTORIES)}, not {split}")
        if limit is not None and limit < 1:
            raise InputError(f"limit must be at least 1, not {limit}")
        self.sources = _open_sources(locations)
        self._shards: dict[str, list[Shard]] = {name: getattr(source, split) for name, source in self.sources.items()}
        self._numbers: dict[str, Sequence[int]] = {}
        for name, source in self.sources.items():
            if not (count := sum(shard.document_count for shard in self._shards[name])):
                raise InputError(f"{name} has no {split} documents; `ledom prepare --holdout` sets their fraction")
            source.check_sizes()
            self._numbers[name] = (
                [i * count // limit for i in range(limit)] if limit and limit < count else range(count)
            )

    def __len__(self) -> int:
        return sum(map(len, self._numbers.values()))

    def read_documents(self) -> Iterator[Document]:
        """Yield the selected documents. A shard that has none of them is not read."""
        for name, source in self.sources.items():
            numbers, tokenizer, shard_stop = self._numbers[name], source.load_tokenizer(), 0
            for shard in self._shards[name]:
                shard_start, shard_stop = shard_stop, shard_stop + shard.document_count
                selected = numbers[bisect_left(numbers, shard_start) : bisect_left(numbers, shard_stop)]
                if indices := [number - shard_start for number in selected]:
                    texts = decode_shard_documents(source, shard, tokenizer, shard.stream_length, indices)
                    yield from (Document(name, *pair) for pair in zip(selected, texts, strict=True))

    def read_items(self) -> Iterator[tuple[str, Document]]:
        """Yield each selected document after its location for error messages, as `RowReader.read_items` does."""
        return ((f"{document.source}, document {document.number}", document) for document in self.read_documents())

    def read_batches(self, batch_characters: int) -> Iterator[list[Document]]:
        """Yield the selected documents in lists, each of which ends once it has `batch_characters`."""
        for batch in split_batches(self.read_items(), batch_characters, lambda document: len(document.text)):
            yield [document for _, document in batch]


def _open_sources(locations: Sequence[str | Path]) -> dict[str, ShardSet]:
    """Open each shard set once. Its name is its directory's, or its location if two directories have one name."""
    expanded = [path for location in locations for path in _find_shard_sets(str(location))]
    if not (shard_sets := {path if is_url(path) else os.path.realpath(path): ShardSet(path) for path in expanded}):
        raise InputError("shards must name at least one shard set")
    full_names = [redact_url(shard_set.location) for shard_set in shard_sets.values()]
    names = [name.rpartition("/")[2] for name in full_names]
    return dict(zip(names if len(set(names)) == len(names) else full_names, shard_sets.values(), strict=True))


def _find_shard_sets(location: str) -> list[str]:
    if is_url(location):
        return [location.rstrip("/")]
    directory = Path(os.path.normpath(expand_home(Path(location)).absolute()))
    if (directory / MANIFEST_FILE).exists():
        return [str(directory)]
    return sorted(str(path.parent) for path in directory.glob(f"*/{MANIFEST_FILE}")) or [str(directory)]
