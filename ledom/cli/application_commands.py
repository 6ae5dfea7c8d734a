"""The commands that fill a gap in a text and retrieve documents."""

from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ledom.applications.options import InfillConfig, PassageUnit, RetrievalConfig
from ledom.cli.arguments import DeviceOption, JsonOption, OutOption, PrecisionOption, ServerOption, ShareOption
from ledom.cli.model_commands import DirectionOption, ModelArgument
from ledom.config.defaults import DEFAULT_PRECISION
from ledom.errors import InputError
from ledom.utils.escapes import decode_escapes
from ledom.utils.rows import Row, format_row

app = Typer()

# The work between two writes of --out. The queries of a batch share one pass over each document.
_GAPS_PER_BATCH, _QUERIES_PER_BATCH = 8, 1024


@app.command()
def infill(
    prefix: Annotated[str | None, Argument(help="The text before the gap. It may be empty.")] = None,
    suffix: Annotated[str | None, Argument(help="The text after the gap. It may be empty.")] = None,
    forward: Annotated[Path | None, Option(help="The forward model.")] = None,
    reverse: Annotated[Path | None, Option(help="The reverse model. A bidirectional one needs no --forward.")] = None,
    pattern: Annotated[
        str | None, Option(help="A regular expression that the whole middle must match, such as '.+\\n' for a line.")
    ] = None,
    samples: Annotated[int, Option(help="The number of samples from each end.")] = InfillConfig.samples,
    max_new_tokens: Annotated[int, Option(help="The limit on a middle's length.")] = InfillConfig.max_new_tokens,
    temperature: float = InfillConfig.temperature,
    seed: int = InfillConfig.seed,
    max_context_tokens: Annotated[
        int, Option(help="Read at most this many tokens of the prefix and suffix together.")
    ] = InfillConfig.max_context_tokens,
    as_json: JsonOption = False,
    file: Annotated[Path | None, Option(help='Instead of both texts: lines of {"prefix": ..., "suffix": ...}.')] = None,
    prefix_key: Annotated[str, Option(help="The field of --file that has the prefix.")] = "prefix",
    suffix_key: Annotated[str, Option(help="The field of --file that has the suffix.")] = "suffix",
    out: OutOption = None,
    share: ShareOption = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = None,
    forward_server: ServerOption = None,
    reverse_server: ServerOption = None,
) -> None:
    """Print the most probable text between PREFIX and SUFFIX."""
    config = InfillConfig(pattern, samples, max_new_tokens, temperature, seed, max_context_tokens)
    if (suffix is None) == (file is None) or (prefix is None) != (suffix is None):
        raise InputError("pass either PREFIX and SUFFIX, or --file")
    if file is None and (out or share):
        raise InputError("--out and --share need --file")

    from ledom.applications.infill import Infiller
    from ledom.applications.model_pair import ModelPair
    from ledom.applications.rows import build_infill_fields, get_text_field
    from ledom.data.corpus.row_reader import RowReader
    from ledom.data.resumable_output import process_resumably

    models = ModelPair(forward, reverse, device, precision, forward_server, reverse_server)
    load_infiller = cache(lambda: Infiller(models.load_models(), config))

    def parse_row(row: Row) -> Row:
        gap_prefix = get_text_field(row, [prefix_key], "--prefix-key")
        return row | {"prefix": gap_prefix, "suffix": get_text_field(row, [suffix_key], "--suffix-key")}

    def infill_rows(rows: list[Row]) -> list[Row]:
        return [row | build_infill_fields(load_infiller().rank_middles(row["prefix"], row["suffix"])) for row in rows]

    if file:
        settings = models.compute_settings() | asdict(config) if out else {}
        read_items = RowReader(file, prefix_key, parse_row).read_items
        process_resumably(read_items, infill_rows, out, settings, _GAPS_PER_BATCH, share=share, unit="gaps")
        return
    [row] = infill_rows([{"prefix": prefix, "suffix": suffix}])
    if row["text"] is None:
        raise InputError(f"no candidate matches --pattern {pattern!r}; raise --samples or --max-new-tokens")
    print(format_row(row) if as_json else row["text"])


@app.command()
def retrieve(
    model: ModelArgument,
    queries: Annotated[Path, Argument(help='Lines of {"query": ...}, or a .txt with one query per line.')],
    documents: Annotated[Path, Argument(help='Lines of {"text": ...}, or a .txt with one document per line.')],
    top_k: Annotated[int, Option(help="The number of hits for each query.")] = RetrievalConfig.top_k,
    unit: Annotated[PassageUnit, Option(help="The passages to rank.")] = PassageUnit.document,
    bm25_top_k: Annotated[int | None, Option(help="Score only this many of BM25's best passages.")] = None,
    bm25_weight: Annotated[float, Option(help="Add the BM25 score times this.")] = RetrievalConfig.bm25_weight,
    separator: Annotated[
        str | None, Option(help="Between a query and a passage. By default a fine-tuned model's, or a blank line.")
    ] = None,
    query_key: Annotated[str | None, Option(help="The query's field. By default query, question or text.")] = None,
    text_key: Annotated[str, Option(help="The document's field.")] = "text",
    _: Annotated[bool, Option("--json", help="Print JSON Lines, which is the default.")] = False,
    out: OutOption = None,
    share: ShareOption = None,
    direction: DirectionOption = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    server: ServerOption = None,
) -> None:
    """Print each query with the documents that have the highest P(query | document), as JSON Lines."""
    config = RetrievalConfig(top_k, unit, bm25_top_k, bm25_weight, separator and decode_escapes(separator))

    from ledom.applications.retrieve import Retriever
    from ledom.applications.rows import get_text_field, hash_documents, rank_query_rows, read_documents
    from ledom.data.corpus.row_reader import RowReader
    from ledom.data.resumable_output import process_resumably
    from ledom.inference.lazy_model import LazyModel

    query_keys = [query_key] if query_key else ["query", "question", "text"]
    reader = RowReader(queries, query_keys[0], lambda row: (row, get_text_field(row, query_keys, "--query-key")))
    document_rows = read_documents(documents, text_key)
    lazy_model = LazyModel(model, device, direction and direction.value, precision, server=server)  # type: ignore[arg-type]
    load_retriever = cache(lambda: Retriever(lazy_model.lm, [row.text for row in document_rows], config))
    settings = asdict(config)
    if out:
        settings = lazy_model.compute_settings() | settings | {"documents": hash_documents(document_rows)}

    def rank_rows(items: list[tuple[Row, str]]) -> list[Row]:
        return rank_query_rows(load_retriever(), document_rows, items)

    process_resumably(reader.read_items, rank_rows, out, settings, _QUERIES_PER_BATCH, share=share, unit="queries")
