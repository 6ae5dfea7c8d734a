"""The command that compares two models."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ledom.cli.arguments import DeviceOption, JsonOption, PrecisionOption, ShareOption
from ledom.cli.model_commands import DirectionChoice, ModelArgument
from ledom.config.defaults import DEFAULT_PRECISION

app = Typer()


@app.command()
def compare(
    first: ModelArgument,
    second: Annotated[Path, Argument(help="Another model, or the same bidirectional one for its other direction.")],
    shards: Annotated[list[str], Option(help="A shard set, or a directory of shard sets. May be repeated.")],
    split: Annotated[str, Option(help="validation or train.")] = "validation",
    limit: Annotated[int | None, Option(min=1, help="Score N evenly spaced documents of each shard set.")] = None,
    out: Annotated[Path | None, Option(help="Write each document's gap here. Repeat the command to resume.")] = None,
    share: ShareOption = None,
    plot: Annotated[Path, Option(help="The plot file: .png, .pdf or .svg.")] = Path("compare.png"),
    page: Annotated[Path, Option(help="The HTML page with the coloured text.")] = Path("compare.html"),
    direction: Annotated[list[DirectionChoice] | None, Option(help="Once for both models, or once per model.")] = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    as_json: JsonOption = False,
) -> None:
    """Compare two models' bits per byte on the same documents."""
    from ledom.applications.shard_documents import DocumentReader

    reader = DocumentReader(shards, split, limit)  # reject invalid shards before torch is imported

    from ledom.applications.compare.run import run_comparison
    from ledom.applications.compare.summary import format_summary

    directions: list[Any] = [choice.value for choice in direction or []]
    summary = run_comparison(
        [first, second], directions, reader, device, precision, out=out, plot=plot, page=page, share=share
    )
    if summary:
        print(json.dumps(summary) if as_json else format_summary(summary))
