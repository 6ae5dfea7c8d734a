"""The command that combines checkpoints."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ledom.cli.arguments import ExportPrecisionOption, ShardSizeOption
from ledom.config.defaults import ExplicitPrecision

app = Typer()


@app.command()
def average(
    checkpoints: Annotated[
        list[Path],
        Argument(
            metavar="CHECKPOINT...",
            help="Two or more checkpoints, run directories, Hugging Face directories or hub names. The first supplies "
            "the chat template and the generation config.",
        ),
    ],
    out: Annotated[Path, Option(help="The directory to create.")],
    precision: ExportPrecisionOption = ExplicitPrecision.fp32,
    shard_gb: ShardSizeOption = 2,
) -> None:
    """Export the mean of several models' weights."""
    from ledom.checkpoint.average import average_models
    from ledom.inference.loader import DTYPES

    average_models(checkpoints, out, DTYPES[precision], int(shard_gb * 1e9))
