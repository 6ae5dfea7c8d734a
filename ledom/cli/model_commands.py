"""The commands that convert, use and evaluate a model."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ledom.cli.arguments import (
    DeviceOption,
    ExportPrecisionOption,
    JsonOption,
    OutOption,
    PrecisionOption,
    ServerOption,
    ShardSizeOption,
    ShareOption,
)
from ledom.config.defaults import (
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_PRECISION,
    DEFAULT_TEMPERATURE,
    DEFAULT_TOP_P,
    ExplicitPrecision,
)
from ledom.errors import InputError
from ledom.utils.escapes import decode_escapes

app = Typer()


class DirectionChoice(StrEnum):
    """The values of `--direction`."""

    reverse = "reverse"
    forward = "forward"


_MODEL_HELP = "A run directory, a checkpoint, a Hugging Face directory or a hub name."
ModelArgument = Annotated[Path, Argument(help=_MODEL_HELP)]
DirectionOption = Annotated[
    DirectionChoice | None,
    Option(help="For a model that declares no direction (default: forward) or is bidirectional (default: reverse)."),
]
PerTokenOption = Annotated[bool, Option("--per-token", help="Add each token's log-probability.")]
SeparatorOption = Annotated[
    str | None, Option(help="Inserted between the text and the given text. By default a fine-tuned model's, or none.")
]


@app.command()
def export(
    model: ModelArgument,
    out: Annotated[Path, Argument(help="The directory to create.")],
    precision: ExportPrecisionOption = ExplicitPrecision.fp32,
    shard_gb: ShardSizeOption = 2,
    direction: DirectionOption = None,
) -> None:
    """Export a model in the Hugging Face format of its family."""
    from ledom.checkpoint.huggingface.export import export_model
    from ledom.checkpoint.loader import open_model
    from ledom.inference.loader import DTYPES

    export_model(open_model(model, _to_direction(direction)), out, DTYPES[precision], int(shard_gb * 1e9))


@app.command()
def generate(
    model: ModelArgument,
    text: Annotated[str | None, Argument(help="The prompt: an ending, or for a forward model a beginning.")] = None,
    file: Annotated[Path | None, Option(help='Instead of TEXT: lines of {"given": ...}, or a .txt file.')] = None,
    given_key: Annotated[str, Option(help="The field of --file to condition on.")] = "given",
    separator: SeparatorOption = None,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    min_new_tokens: Annotated[int, Option(help="Suppress the EOS token until this many tokens are generated.")] = 0,
    temperature: Annotated[float, Option(help="0 is greedy decoding.")] = DEFAULT_TEMPERATURE,
    top_k: int | None = None,
    top_p: float = DEFAULT_TOP_P,
    repetition_penalty: Annotated[float | None, Option(help="1 is no penalty. By default the model's own.")] = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="A stop string; \\n is a newline. May be repeated.")] = None,
    samples: Annotated[int, Option(min=1, help="The number of samples per prompt.")] = 1,
    per_token: PerTokenOption = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, as --file and --samples do.")] = False,
    out: OutOption = None,
    share: ShareOption = None,
    direction: DirectionOption = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = None,
    server: ServerOption = None,
) -> None:
    """Generate the text before a prompt (after it, for a forward model)."""
    if (text is None) == (file is None):
        raise InputError("pass either TEXT or --file")
    if not file and (out or share):
        raise InputError("--out and --share apply to --file, not to TEXT")

    from ledom.applications.file_jobs import FileJob
    from ledom.inference.lazy_model import LazyModel
    from ledom.inference.text_rows import TextRow, TextRowProcessor
    from ledom.utils.rows import print_row

    separator = separator and decode_escapes(separator)
    lazy_model = LazyModel(model, device, _to_direction(direction), precision, separator, server)
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options |= {"max_new_tokens": max_new_tokens, "min_new_tokens": min_new_tokens, "samples": samples}
    options |= {"repetition_penalty": repetition_penalty, "stop": [decode_escapes(string) for string in stop or []]}
    if file:
        FileJob(lazy_model, per_token, out, share).generate_file(file, given_key, options)
        return
    processor = TextRowProcessor(lazy_model, per_token)
    rows = processor.generate_rows([TextRow({"given": text}, "", text or "")], **options)
    if processor.overlong_count:
        raise InputError(f"TEXT fills the model's context of {lazy_model.lm.context} tokens")
    for row in rows:
        if as_json or per_token or samples > 1:
            print_row(row)
        else:
            print(row["text"], flush=True)


@app.command()
def score(
    model: ModelArgument,
    file: Annotated[
        str, Argument(help='Lines of {"text": ..., "given": ...}, a .txt with one text per line, or a shard set.')
    ],
    text_key: Annotated[str, Option(help="The field to score.")] = "text",
    given_key: Annotated[str | None, Option(help="The field to condition on: `given` by default, '' for none.")] = None,
    separator: SeparatorOption = None,
    split: Annotated[str | None, Option(help="Of a shard set: validation, the default, or train.")] = None,
    per_token: PerTokenOption = False,
    out: OutOption = None,
    share: ShareOption = None,
    direction: DirectionOption = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    server: ServerOption = None,
) -> None:
    """Print each line with log P(text | given), or each document of a shard set with its score, as JSON Lines."""
    from ledom.applications.file_jobs import FileJob, is_shard_input
    from ledom.inference.lazy_model import LazyModel

    if (has_shards := is_shard_input(file)) and (text_key != "text" or given_key or separator):
        raise InputError("--text-key, --given-key and --separator do not apply to a shard set")
    if split and not has_shards:
        raise InputError(f"--split applies to a shard set, and {file} is not one")
    separator = separator and decode_escapes(separator)
    lazy_model = LazyModel(model, device, _to_direction(direction), precision, separator, server)
    job = FileJob(lazy_model, per_token, out, share)
    if has_shards:
        job.score_shards(file, split or "validation")
    else:
        job.score_file(Path(file), text_key, given_key)


@app.command("eval")
def evaluate(
    models: Annotated[list[Path], Argument(help=_MODEL_HELP)],
    tasks: Annotated[str, Option(help="lm-evaluation-harness tasks or task YAML files, such as gsm8k,boolq.")],
    data_dir: Annotated[Path | None, Option(help="Local data, with a subdirectory per task of the paper.")] = None,
    protocol: Annotated[str, Option(help="For reverse models: paper, posterior or paper,posterior.")] = "paper",
    shots: Annotated[int | None, Option(min=0, help="The number of few-shot examples. By default the task's.")] = None,
    same_shots: Annotated[bool, Option("--same-shots", help="Use fixed few-shot examples, which is faster.")] = False,
    limit: Annotated[int | None, Option(min=1, help="Evaluate the first N examples per task or MMLU subject.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="By default each task's own limit.")] = None,
    seed: Annotated[int, Option(min=0, help="The seed for sampling few-shot examples.")] = 1234,
    templates: Annotated[Path | None, Option(help="A YAML file that overrides a reverse model's prompts.")] = None,
    run_code: Annotated[bool, Option("--run-code", help="Allow HumanEval to execute model-generated code.")] = False,
    save: Annotated[Path | None, Option(help="A directory to create, for every prompt and output.")] = None,
    direction: Annotated[list[DirectionChoice] | None, Option(help="Once for all models, or once per model.")] = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    server: Annotated[list[str] | None, Option(metavar="URL", help="Once per model: the server that runs it.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run few-shot benchmarks on one model or several."""
    from ledom.config.schema import EvalConfig
    from ledom.evaluate.compare import compare_models
    from ledom.evaluate.results import format_eval_table

    if not set(protocols := _split_commas(protocol)) <= {"paper", "posterior"} or not protocols:
        raise InputError(f"--protocol must be paper, posterior or paper,posterior, not {protocol}")
    if not (task_names := _split_commas(tasks)):
        raise InputError("--tasks must name at least one task")
    directions = [_to_direction(choice) for choice in direction or []] or [None]
    if len(directions) not in (1, len(models)):
        raise InputError(f"--direction is given {len(directions)} times for {len(models)} model(s)")
    if len(set(models)) < len(models):
        raise InputError("a model is named twice; run the command once for each direction")
    options: dict[str, Any] = {"tasks": task_names, "protocols": protocols, "data_dir": data_dir, "limit": limit}
    options |= {"shots": shots, "same_shots": same_shots, "seed": seed, "templates": templates, "run_code": run_code}
    config = EvalConfig(max_new_tokens=max_new_tokens, **options)
    directions_by_model = dict(zip(models, directions * len(models), strict=False))
    results = compare_models(directions_by_model, config, device, precision, save, server or [])
    rows = [{"model": model, **result.to_json()} for model in results for result in results[model]]
    print(json.dumps(rows) if as_json else format_eval_table(results))


def _to_direction(choice: DirectionChoice | None) -> Any:
    return choice and choice.value


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
