"""The commands that plan, start and report on runs."""

import json
import math
import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ledom.cli.arguments import ConfigArgument, JsonOption, OverridesArgument
from ledom.errors import InputError

app = Typer()


@app.command()
def train(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    ranks: Annotated[int | None, Option(min=1, help="The world size. By default one per GPU, or 1.")] = None,
) -> None:
    """Train on this machine. Repeat the command to resume."""
    from ledom.launcher.local import launch_training
    from ledom.run.config import load_config
    from ledom.run.resolve import resolve_run
    from ledom.utils.process import get_gpu_count

    run_config = load_config(config, overrides or [])
    world_size = ranks or get_gpu_count() or 1
    resolve_run(run_config, world_size, check_shards=False)  # report an invalid config once, before the ranks start
    sys.exit(launch_training(config, overrides or [], world_size))


@app.command()
def plan(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    gpus: Annotated[
        int | None, Option(min=1, help="The total number of GPUs. By default 8, if that divides the batch.")
    ] = None,
    gpu: Annotated[str, Option(help="The GPU model: h100, h200, a100 or a100-40gb.")] = "h100",
    gpus_per_node: Annotated[int, Option(min=1)] = 8,
    mfu: Annotated[float, Option(min=0.01, max=1, help="The fraction of peak FLOP/s during compute.")] = 0.45,
    network_gbps: Annotated[
        float | None, Option(min=0.1, help="Network bandwidth per node in Gbit/s. By default typical for --gpu.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a run's memory and time. It needs no GPU and no data."""
    from ledom.planning.estimate import estimate_run, format_estimate
    from ledom.run.config import load_config

    run_config = load_config(config, overrides or [], needs_data=False)
    train_config = run_config.train
    micro_batch_size = 1 if train_config.micro_batch_size == "auto" else train_config.micro_batch_size
    gpu_count = gpus or math.gcd(8, train_config.batch_size // micro_batch_size)
    estimate = estimate_run(run_config, gpu, gpu_count, gpus_per_node, mfu, network_gbps)
    print(json.dumps(estimate) if as_json else format_estimate(estimate))


@app.command(context_settings={"ignore_unknown_options": True})
def submit(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    nodes: Annotated[int, Option(min=1)] = 1,
    gpus_per_node: Annotated[
        str | None,
        Option(help="COUNT or TYPE:COUNT. By default 8, or what --gres or --gpus requests. 0 trains on CPUs."),
    ] = None,
    ranks_per_node: Annotated[int | None, Option(min=1, help="By default one per GPU, or 1 on CPUs.")] = None,
    partition: str | None = None,
    account: str | None = None,
    time: Annotated[str | None, Option(help="The time limit per attempt, such as 24:00:00.")] = None,
    container: Annotated[str | None, Option(help="An Apptainer image with Ledom installed.")] = None,
    save_minutes: Annotated[int, Option(min=1, max=1000, help="Save this long before the time limit.")] = 5,
    retries: Annotated[int, Option(min=0, help="Max consecutive requeues without a new checkpoint.")] = 3,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the batch script and submit nothing.")] = False,
) -> None:
    """Submit a run to SLURM, and print the job's id. Any other --option=value goes to sbatch."""
    from ledom.launcher import sbatch_options, slurm
    from ledom.run.config import load_config

    arguments = overrides or []
    for option, value in pairwise(arguments):
        if option.startswith("-") and "=" not in option + value and not value.startswith("-"):
            raise InputError(f"write {option} {value} as --option=value, with sbatch's long name")
    run_config = load_config(config, [argument for argument in arguments if not argument.startswith("-")])
    option_values = {"partition": partition, "account": account, "time": time, "gpus-per-node": gpus_per_node}
    options = [f"--{name}={value}" for name, value in option_values.items() if value is not None]
    options += [argument for argument in arguments if argument.startswith("-")]
    request = sbatch_options.resolve_request(options, nodes, ranks_per_node, 60 * save_minutes)
    job = slurm.SlurmJob(request, container, retries)
    print(slurm.preview_job(run_config, job) if dry_run else slurm.submit_job(run_config, job))


@app.command()
def doctor(as_json: JsonOption = False) -> None:
    """Check the libraries, GPUs, kernels and collectives, and benchmark the 2B model. Takes at most eight minutes."""
    from ledom.doctor.results import CheckResult
    from ledom.doctor.runner import run_checks

    def print_result(result: CheckResult) -> None:
        line = f"{result.status:<9}{result.name:<34}{result.detail}".replace("\n", "\n" + " " * 9)
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    results = run_checks(print_result)
    passed = all(result.status != "failed" for result in results)
    if as_json:
        print(json.dumps({"passed": passed, "checks": [result._asdict() for result in results]}))
    sys.exit(0 if passed else 1)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(help="Run directories.")],
    out: Annotated[Path, Option(help="The plot file: .png, .pdf or .svg.")] = Path("report.png"),
    as_json: JsonOption = False,
) -> None:
    """Plot the curves of one or more runs, and print a summary of each and the settings that differ."""
    from ledom.train.metrics.report import format_run_summaries, read_run_histories, summarize_runs
    from ledom.train.metrics.report_plot import plot_runs
    from ledom.utils.logging import log

    histories = read_run_histories(runs)
    plot_runs(histories, out)
    log.info(f"Wrote {out}")
    rows = summarize_runs(histories)
    print(json.dumps(rows) if as_json else format_run_summaries(rows))
