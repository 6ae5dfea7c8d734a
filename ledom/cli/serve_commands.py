"""Defines `ledom serve`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from ledom.cli.arguments import PrecisionOption, ServerOption
from ledom.cli.model_commands import DirectionOption, ModelArgument
from ledom.cli.reward_commands import ChatOption, InstructionOption, LambdaOption
from ledom.config.defaults import DEFAULT_LAMBDA, DEFAULT_PRECISION
from ledom.errors import InputError
from ledom.reward.formula import check_lambda
from ledom.utils.escapes import decode_escapes

app = Typer()


@app.command()
def serve(
    model: ModelArgument,
    host: Annotated[str, Option(help="Any address but loopback needs a key in LEDOM_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    name: Annotated[str | None, Option(help="The model's id in the API. Default: MODEL.")] = None,
    max_sequences: Annotated[int, Option(min=1, help="Queued and running sequences. More get status 429.")] = 1024,
    forward: Annotated[Path | None, Option(help="A causal model that computes /v1/rerank's forward term.")] = None,
    reverse_weight: LambdaOption = DEFAULT_LAMBDA,
    chat: ChatOption = True,
    instruction: InstructionOption = "",
    server: ServerOption = None,
    forward_server: ServerOption = None,
    direction: DirectionOption = None,
    precision: PrecisionOption = DEFAULT_PRECISION,
    device: Annotated[str | None, Option(help="One device, such as cpu or cuda:1.")] = None,
) -> None:
    """Serve OpenAI's completions API in reading order, and Reverse Reward."""
    from ledom.serve.listener import open_listener, read_api_key

    check_lambda(reverse_weight)
    api_key = read_api_key()
    # uvicorn handles either signal and then raises it again, so both must end in the same cleanup.
    with open_listener(host, port, api_key) as listener, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)

        from ledom.inference.lazy_model import LazyModel
        from ledom.inference.loader import resolve_devices
        from ledom.reward.models import RewardModelConfig
        from ledom.reward.rerank import ReverseReward
        from ledom.serve.served_model import ServedModel
        from ledom.serve.server import ModelServer

        if len(resolve_devices(device)) > 1:
            raise InputError(f"a server uses one device, not --device {device}; start one server for each")
        direction_name: Any = direction and direction.value
        lm, reward = LazyModel(model, device, direction_name, precision.value, server=server).lm, None
        if lm.direction == "reverse":
            instruction = decode_escapes(instruction, keep_latex=True)
            reward_config = RewardModelConfig(
                None, forward, precision.value, chat, instruction, forward_server=forward_server
            )
            reward = ReverseReward(reward_config, reverse_weight, device)
        elif forward or forward_server:
            raise InputError(f"--forward is for Reverse Reward, which needs a reverse MODEL, but {model} runs forward")
        ModelServer(ServedModel(name or str(model), lm, reward), api_key, max_sequences).serve_until_stopped(listener)
