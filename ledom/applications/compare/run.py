"""Loads two models, scores the documents, and writes the comparison's files."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

from ledom.applications.compare.page import render_page
from ledom.applications.compare.plot import plot_comparison
from ledom.applications.compare.rows import build_rows
from ledom.applications.compare.summary import Summary, SummaryBuilder
from ledom.applications.shard_documents import Document, DocumentReader
from ledom.data.resumable_output import process_resumably
from ledom.direction import Direction
from ledom.errors import InputError, add_path_to_errors
from ledom.inference.language_model import LanguageModel
from ledom.inference.lazy_model import LazyModel
from ledom.inference.loader import resolve_devices
from ledom.utils.files import write_atomically
from ledom.utils.logging import log, track_progress
from ledom.utils.paths import check_plot_suffix, expand_home
from ledom.utils.rows import Row

_BATCH_CHARACTERS = 2**18  # per device


def run_comparison(
    names: Sequence[Path],
    directions: Sequence[Direction],
    reader: DocumentReader,
    device: str | None,
    precision: str,
    *,
    out: Path | None,
    plot: Path | None,
    page: Path | None,
    share: str | None = "0/1",
) -> Summary | None:
    """Compare the two models `names`, as `ledom.compare` describes. Return None if other shares are unfinished."""
    if share not in (None, "0/1") and not out:
        raise InputError(f"--share {share} needs --out")
    plot, page = (path and expand_home(path) for path in (plot, page))
    _prepare_report_paths(out, plot, page)
    models = _open_models(names, directions, device, precision)
    batch_size = _BATCH_CHARACTERS * len(resolve_devices(device))
    descriptions = [
        {"model": str(name), "direction": model.prompt_format.direction}
        for name, model in zip(names, models, strict=True)
    ]

    with ExitStack() as stack:

        @cache  # a job that cannot resume `out` fails before it loads any weights
        def load_models() -> list[LanguageModel]:
            return [stack.enter_context(closing(model.lm)) for model in models]

        def process_batch(documents: list[Document]) -> list[Row]:
            return build_rows(load_models(), documents)

        if out:
            settings = {
                "command": "compare",
                "first": models[0].compute_settings(),
                "second": models[1].compute_settings(),
            }
            if not process_resumably(
                reader.read_items,
                process_batch,
                out,
                settings,
                batch_size,
                get_item_size=lambda document: len(document.text),
                share=share,
                unit="documents",
            ):
                return None
        builder = SummaryBuilder()
        for row in _read_rows(out) if out else _compute_rows(reader, process_batch, batch_size):
            builder.add_row(row)
        summary = builder.build_summary(descriptions)
        if count := summary["skipped"]:
            log.warning(f"{count:,} document(s) are excluded for both models, because a tokenizer changes their text")
        if plot:
            with add_path_to_errors(plot):
                plot_comparison(summary).savefig(plot)
            log.info(f"Wrote {plot}")
        if page:
            write_atomically(page, render_page(summary, builder, load_models()).encode())
            log.info(f"Wrote {page}")
    return summary


def _prepare_report_paths(out: Path | None, plot: Path | None, page: Path | None) -> None:
    """Reject invalid paths and create their directories, before hours of scoring."""
    if plot:
        check_plot_suffix(plot, "--plot")
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--page must end in .html, not {page}")
    for path in filter(None, (plot, page)):
        if path.is_dir() or (out and path.resolve() == expand_home(out).resolve()):
            raise InputError(f"cannot write {path}, which is a directory or the value of --out")
        path.parent.mkdir(parents=True, exist_ok=True)


def _open_models(
    names: Sequence[Path], directions: Sequence[Direction], device: str | None, precision: str
) -> list[LazyModel]:
    """Open both models. A bidirectional model that is named twice runs in both directions, unless they are given."""
    if len(directions) > 2:
        raise InputError(f"--direction is given {len(directions)} times for 2 models")
    first = LazyModel(names[0], device, directions[0] if directions else None, precision)
    is_named_twice = expand_home(names[0]).resolve() == expand_home(names[1]).resolve()
    default_direction: Direction | None = "forward" if is_named_twice and first.prompt_format.is_bidirectional else None
    second = LazyModel(names[1], device, directions[-1] if directions else default_direction, precision)
    if len(contexts := {model.prompt_format.max_seq_len for model in (first, second)}) > 1:
        log.info(f"The contexts are {min(contexts):,} and {max(contexts):,} tokens; both models get the same windows")
    return [first, second]


def _compute_rows(
    reader: DocumentReader, process_batch: Callable[[list[Document]], list[Row]], batch_size: int
) -> Iterator[Row]:
    with track_progress("documents", len(reader)) as advance:
        for documents in reader.read_batches(batch_size):
            yield from process_batch(documents)
            advance(len(documents))


def _read_rows(path: Path) -> Iterator[Row]:
    with expand_home(path).open("rb") as file:
        yield from map(json.loads, file)
