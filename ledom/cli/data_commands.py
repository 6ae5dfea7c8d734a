"""The data commands: `ledom tokenizer`, `ledom prepare`, `ledom inspect` and `ledom batches`."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

from ledom.cli.arguments import ConfigArgument, JsonOption, OverridesArgument, ShareOption
from ledom.errors import InputError
from ledom.utils.counts import parse_count
from ledom.utils.file_formats import SUPPORTED_FORMATS

app = Typer()

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # escaped, because a terminal would interpret them


class TextUnit(StrEnum):
    """The values of --text-unit."""

    file = "file"
    paragraph = "paragraph"
    line = "line"


def _parse_count_option(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None


InputsArgument = Annotated[
    list[str],
    Argument(help=f"Hugging Face datasets, or files, directories, globs or URLs of {SUPPORTED_FORMATS}."),
]
TextKeyOption = Annotated[
    list[str] | None, Option(help="The field that holds the text; by default, text. Repeat it for alternatives.")
]
TextUnitOption = Annotated[TextUnit, Option(help="The part of a .txt file that forms one document.")]
SubsetOption = Annotated[str | None, Option(help="A Hugging Face dataset's configuration.")]
SplitOption = Annotated[str | None, Option(help="A Hugging Face dataset's split. By default, train.")]
HoldoutOption = Annotated[float, Option(min=0, max=1, help="The fraction of documents in the validation split.")]


@app.command()
def tokenizer(
    inputs: InputsArgument,
    vocab_size: Annotated[int, Option(min=300, help="The number of tokens in the vocabulary.")],
    out: Annotated[Path, Option(help="The SentencePiece model to write.")],
    text_key: TextKeyOption = None,
    text_unit: TextUnitOption = TextUnit.file,
    subset: SubsetOption = None,
    split: SplitOption = None,
    holdout: HoldoutOption = 0.0,
    sample_mb: Annotated[int, Option(min=1, help="The amount of text to train on, in MB.")] = 256,
) -> None:
    """Train a lossless SentencePiece tokenizer."""
    from ledom.data.corpus.discovery import find_input_files
    from ledom.data.corpus.records import TextExtractionConfig
    from ledom.data.prepare.tokenizer_corpus import train_tokenizer

    extraction_config = TextExtractionConfig(",".join(text_key or ["text"]), text_unit.value)
    files = find_input_files(inputs, subset, split, extraction_config.keys)
    train_tokenizer(files, out, vocab_size, extraction_config, holdout, sample_mb * 10**6)


@app.command()
def prepare(
    inputs: InputsArgument,
    tokenizer: Annotated[str, Option(help="A SentencePiece model, or a Hugging Face directory or hub name.")],
    out: Annotated[str, Option(metavar="PATH", help="The output directory.")],
    text_key: TextKeyOption = None,
    text_unit: TextUnitOption = TextUnit.file,
    subset: SubsetOption = None,
    split: SplitOption = None,
    holdout: HoldoutOption = 0.0,
    max_tokens: Annotated[
        int | None,
        Option(
            parser=_parse_count_option,
            metavar="COUNT",
            help="Sample files at random, up to this many tokens, such as 284B.",
        ),
    ] = None,
    seed: Annotated[int, Option(help="The random seed for --max-tokens.")] = 0,
    shard_mb: Annotated[float, Option(min=0.001, max=2048, help="The size of a shard, in MiB.")] = 64,
    workers: Annotated[int | None, Option(min=1, help="Worker processes. By default, one per core.")] = None,
    share: ShareOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenize a corpus into shards, which serve both directions. Repeat the command to resume.

    If the only input is a shard set, its documents are encoded again with --tokenizer.
    """
    from ledom.data.corpus.discovery import find_input_files
    from ledom.data.corpus.prepared_set import find_prepared_set, list_prepared_files
    from ledom.data.corpus.records import TextExtractionConfig
    from ledom.data.inspect import summarize_shard_set
    from ledom.data.prepare.array_task import resolve_array_task
    from ledom.data.prepare.pipeline import match_input_set, prepare_shards
    from ledom.data.prepare.staging import TokenBudget
    from ledom.data.prepare.worker import ShardingConfig
    from ledom.data.shards.shard_set import ShardSet
    from ledom.tokenizer.loader import open_tokenizer
    from ledom.utils.paths import expand_home, is_url

    if is_url(out):
        raise InputError("--out must be a directory on a file system; copy it to the bucket when it is finished")
    output_directory, token_budget = expand_home(Path(out)), TokenBudget(max_tokens, seed) if max_tokens else None
    extraction_config = TextExtractionConfig(",".join(text_key or ["text"]), text_unit.value)
    config = ShardingConfig(extraction_config, holdout, round(shard_mb * 2**20))
    if len(inputs) == 1 and not (subset or split) and (input_set := find_prepared_set(inputs[0])):
        files, config = list_prepared_files(input_set), match_input_set(input_set, config)
    else:
        files = find_input_files(inputs, subset, split, extraction_config.keys)
    is_finished = prepare_shards(
        files, open_tokenizer(tokenizer), output_directory, config, token_budget, workers, resolve_array_task(share)
    )
    if is_finished:
        shard_set = ShardSet(output_directory)
        shard_set.check_sizes()
        _print_summary(summarize_shard_set(shard_set), as_json)


@app.command()
def inspect(
    shards: Annotated[str, Argument(help="An output directory of `ledom prepare`, or its URL in a bucket.")],
    verify: Annotated[bool, Option("--verify", help="Read every shard and verify its checksum.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the document, token and shard counts of a shard set."""
    from ledom.data.inspect import summarize_shard_set, verify_shard_set
    from ledom.data.shards.shard_set import ShardSet

    shard_set = ShardSet(shards)
    shard_set.load_tokenizer()  # verifies the tokenizer's hash
    if verify:
        verify_shard_set(shard_set)
    else:
        shard_set.check_sizes()
    _print_summary(summarize_shard_set(shard_set) | {"verified": verify}, as_json)


@app.command()
def batches(
    config: ConfigArgument,
    step: Annotated[int, Option(min=1, help="The step number, from 1, as in metrics.jsonl.")],
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
) -> None:
    """Show the text that a training step reads, in reading order."""
    from ledom.config.limits import MAX_STEPS
    from ledom.config.loader import parse_overrides
    from ledom.data.inspect import decode_pretraining_batch, decode_sft_batch
    from ledom.data.loading.sft import SFTDataset
    from ledom.run.config import load_config
    from ledom.run.history import RUN_METADATA_FILE
    from ledom.run.replay import open_step_data

    if step > MAX_STEPS:
        raise InputError(f"--step is {step:,}, and the limit is {MAX_STEPS:,}")
    overrides, config_path = overrides or [], Path(config)
    is_saved_config = config_path.name == "config.yaml" and config_path.with_name(RUN_METADATA_FILE).exists()
    if is_saved_config and "run_dir" not in parse_overrides(overrides):
        overrides = [*overrides, f"run_dir={config_path.absolute().parent}"]  # the run directory may have moved
    run_config = load_config(config, overrides)
    data = open_step_data(run_config, step)
    if isinstance(data, SFTDataset):
        records = decode_sft_batch(data, step)
    else:
        records = decode_pretraining_batch(data, step, is_bidirectional=run_config.direction == "both")
    if as_json:
        print(json.dumps(list(records)))
        return
    for record in records:
        text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], "<|boundary|>".join(record["texts"]))
        direction = f", {record['direction']}" if "direction" in record else ""
        print(f"=== row {record['row']}: {record['source']}, epoch {record['epoch']}{direction} ===\n{text}")


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary))
        return
    from tabulate import tabulate

    rows = [(key, _format_summary_value(value)) for key, value in summary.items()]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))


def _format_summary_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count:,} {reason}" for reason, count in value.items()) or "0"
    return f"{value:,}" if type(value) is int else str(value)
