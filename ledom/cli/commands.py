"""Assembles the Typer application. Commands import their dependencies lazily, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from ledom import __version__
from ledom.cli import (
    application_commands,
    checkpoint_commands,
    compare_commands,
    data_commands,
    lab_commands,
    model_commands,
    question_commands,
    reward_commands,
    run_commands,
    serve_commands,
)
from ledom.cli.arguments import OverridesArgument

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(data_commands.app)
app.add_typer(run_commands.app)
app.add_typer(checkpoint_commands.app)
app.add_typer(model_commands.app)
app.add_typer(compare_commands.app)
app.add_typer(reward_commands.app)
app.add_typer(serve_commands.app)
app.add_typer(question_commands.app)
app.add_typer(application_commands.app)
app.add_typer(lab_commands.app, name="lab")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ledom {__version__}")
        raise Exit


@app.callback()
def initialize_command(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Pretrain and use reverse language models, which predict the previous token."""
    from ledom.utils.logging import configure_logging

    configure_logging()


@app.command()
def demo(
    overrides: OverridesArgument = None,
    out: Annotated[Path, Option(help="The directory for the corpus, shards and run.")] = Path("runs/demo"),
) -> None:
    """Train a small reverse model on text that ships with Python."""
    from ledom.cli.demo import run_demo

    run_demo(out, overrides or [])
