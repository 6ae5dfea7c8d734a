"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ledom.config.defaults import ExplicitPrecision, Precision

PrecisionOption = Annotated[Precision, Option(help="The weights' dtype. auto is bf16 on a GPU that has it, else fp32.")]
ExportPrecisionOption = Annotated[ExplicitPrecision, Option(help="The dtype of the exported weights.")]
ServerOption = Annotated[
    str | None, Option(metavar="URL", help="A vLLM, SGLang or llama.cpp server that runs this model's weights.")
]
DeviceOption = Annotated[str | None, Option(help="Devices, such as cpu, cuda:1 or cuda:0,cuda:1; `all` is every GPU.")]
ConfigArgument = Annotated[str, Argument(help="A YAML file, or the name of a built-in config, such as ledom-2b.")]
OverridesArgument = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config overrides, such as train.steps=100.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
ShardSizeOption = Annotated[float, Option(min=1e-6, help="The size of each file in GB, and about the memory needed.")]
OutOption = Annotated[Path | None, Option(help="Write the rows to this file. Repeat the command to resume.")]
ShareOption = Annotated[
    str | None, Option(metavar="K/N", help="Run as job K of N, from 0. By default, from the SLURM array.")
]
