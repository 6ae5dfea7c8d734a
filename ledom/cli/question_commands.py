"""Defines `ledom questions`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ledom.applications.options import AnswerMatch, QuestionConfig
from ledom.cli.arguments import DeviceOption, OutOption, PrecisionOption, ServerOption, ShareOption
from ledom.cli.reward_commands import ChatOption, InstructionOption
from ledom.config.defaults import DEFAULT_PRECISION
from ledom.utils.escapes import decode_escapes

app = Typer()


@app.command("questions")
def generate_questions(
    file: Annotated[Path, Argument(help='Lines of {"answer": ...}, or a .txt with one answer per line.')],
    reverse: Annotated[Path, Option(help="A reverse model that was fine-tuned on pairs. It writes the questions.")],
    forward: Annotated[Path, Option(help="Any causal model that answers questions.")],
    answer_key: Annotated[str, Option(help="The field with the answer.")] = "answer",
    samples: Annotated[int, Option(min=1, help="Questions sampled per answer.")] = QuestionConfig.samples,
    max_new_tokens: Annotated[int, Option(min=1, help="For each model.")] = QuestionConfig.max_new_tokens,
    temperature: Annotated[float, Option(help="For the reverse model.")] = QuestionConfig.temperature,
    seed: int = QuestionConfig.seed,
    match: Annotated[AnswerMatch, Option(help="Compare final mathematical answers, or texts.")] = AnswerMatch.auto,
    chat: ChatOption = True,
    instruction: InstructionOption = "",
    out: OutOption = None,
    share: ShareOption = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: DeviceOption = "all",
    reverse_server: ServerOption = None,
    forward_server: ServerOption = None,
) -> None:
    """Generate questions for answers, and print the pairs that the forward model answers consistently."""
    from ledom.applications.questions import QuestionGenerator
    from ledom.reward.models import RewardModelConfig

    config = QuestionConfig(samples, max_new_tokens, temperature, seed, match.value)
    instruction = decode_escapes(instruction, keep_latex=True)
    model_config = RewardModelConfig(
        reverse, forward, precision.value, chat, instruction, reverse_server, forward_server
    )
    QuestionGenerator(model_config, config, device).process_file(file, answer_key, out, share)
