"""Defines the Reverse Reward commands: `ledom rerank` and `ledom solve`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ledom.cli.arguments import DeviceOption, JsonOption, PrecisionOption, ServerOption
from ledom.config.defaults import DEFAULT_LAMBDA, DEFAULT_PRECISION, DEFAULT_TOP_P
from ledom.reward.formula import check_lambda
from ledom.utils.escapes import decode_escapes

app = Typer()

DEFAULT_INSTRUCTION = "Reason step by step, and put the final answer in \\boxed{}."


class Strategy(StrEnum):
    """The values of `--strategy`."""

    best_of_n = "best-of-n"
    beam = "beam"


LambdaOption = Annotated[float, Option("--lambda", help="Weight of the reverse term in the reward, from 0 to 1.")]
ChatOption = Annotated[bool, Option(help="Use the forward model's chat template, if it has one.")]
InstructionOption = Annotated[str, Option(help="Text appended to each question, for the forward model only.")]


@app.command()
def rerank(
    file: Annotated[Path, Argument(help='Rows of {"prompt": ..., "candidates": [...]}, or vLLM or OpenAI outputs.')],
    reverse: Annotated[Path | None, Option(help="The reverse model. Default: the file's reverse_logprob.")] = None,
    forward: Annotated[Path | None, Option(help="Any causal model. Default: the file's forward_logprob.")] = None,
    requests: Annotated[Path | None, Option(help="A batch's input file, with the prompt of each custom_id.")] = None,
    reverse_weight: LambdaOption = DEFAULT_LAMBDA,
    chat: ChatOption = True,
    instruction: InstructionOption = "",
    out: Annotated[Path | None, Option(help="Write the rows to this resumable file, and the report to stdout.")] = None,
    plot: Annotated[Path, Option(help="Path of the report's plot: .png, .pdf or .svg.")] = Path("rerank.png"),
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    reverse_server: ServerOption = None,
    forward_server: ServerOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Print each row with its rewards and best candidate, and an accuracy report if answers are known."""
    from ledom.utils.paths import check_plot_suffix

    check_lambda(reverse_weight)
    check_plot_suffix(plot, "--plot")

    from ledom.reward.models import RewardModelConfig
    from ledom.reward.rerank_file import rerank_file

    instruction = decode_escapes(instruction, keep_latex=True)
    config = RewardModelConfig(reverse, forward, precision.value, chat, instruction, reverse_server, forward_server)
    summary = rerank_file(file, requests, config, reverse_weight, device, out)
    if report := summary.finalize_report(reverse_weight, plot, as_json):
        print(report, file=sys.stdout if out else sys.stderr)


@app.command()
def solve(
    file: Annotated[Path, Argument(help="Rows with a problem, question or prompt, and optionally an answer.")],
    forward: Annotated[Path, Option(help="The generator: a Ledom model or any Hugging Face causal model.")],
    reverse: Annotated[Path, Option(help="The reverse model.")],
    strategy: Strategy = Strategy.best_of_n,
    reverse_weight: LambdaOption = DEFAULT_LAMBDA,
    samples: Annotated[int, Option("--samples", "-n", min=1, help="The N of best-of-n.")] = 64,
    beams: Annotated[int, Option(min=1, help="Beam width.")] = 4,
    expansions: Annotated[int, Option(min=1, help="Next steps sampled from each beam.")] = 3,
    step: Annotated[
        str, Option(help="Step separator; \\n is a newline. Default: the reverse model's layout.step, or a blank line.")
    ] = "",
    max_steps: Annotated[int, Option(min=1, help="Maximum steps in beam search.")] = 40,
    max_new_tokens: Annotated[int, Option(min=1, help="Maximum tokens in one solution.")] = 1024,
    temperature: float = 0.7,
    top_k: int | None = None,
    top_p: float = DEFAULT_TOP_P,
    seed: int = 0,
    chat: ChatOption = True,
    instruction: InstructionOption = DEFAULT_INSTRUCTION,
    limit: Annotated[
        int | None, Option(min=1, help="Solve only the first N questions. A later run may raise it.")
    ] = None,
    out: Annotated[Path | None, Option(help="Output directory. Default: a directory in runs/solve.")] = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    reverse_server: ServerOption = None,
    forward_server: ServerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate solutions and select the best by the reward. Repeat the command to resume."""
    from ledom.reward.inputs.questions import read_questions

    check_lambda(reverse_weight)
    questions = read_questions(file, limit)

    from ledom.inference.sampling import SamplingParams
    from ledom.reward.models import RewardModelConfig
    from ledom.reward.reporting.summary import RerankSummary
    from ledom.reward.search import SearchConfig
    from ledom.reward.solve import solve_questions

    strategy_name: Any = strategy.value
    sampling = SamplingParams(max_new_tokens, temperature, top_k, top_p, seed)
    search_config = SearchConfig(strategy_name, sampling, samples, beams, expansions, decode_escapes(step), max_steps)
    instruction = decode_escapes(instruction, keep_latex=True)
    reward_config = RewardModelConfig(
        reverse, forward, precision.value, chat, instruction, reverse_server, forward_server
    )
    output_directory, rows = solve_questions(questions, reward_config, search_config, reverse_weight, device, out)
    summary = RerankSummary()
    summary.add_rows(rows)
    serialized_rows = json.dumps(rows) if as_json else "\n".join(map(json.dumps, rows))
    print(summary.finalize_report(reverse_weight, output_directory / "report.png", as_json) or serialized_rows)
