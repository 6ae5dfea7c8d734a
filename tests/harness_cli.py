"""Runs lm-evaluation-harness's own command line in this process."""

import json
import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import lm_eval.evaluator
import lm_eval.tasks
import pytest
from lm_eval._cli import HarnessCLI

from helpers import parse_jsonl
from ledom.evaluate.registration import register_harness_model


def run_lm_eval(task_directory, *arguments):
    """Return the results file, with each task's logged samples under "samples". Only `task_directory` has tasks."""
    register_harness_model()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as output_directory:
        options = "--include_path", task_directory, "--output_path", output_directory, "--log_samples"
        patch.setattr(sys, "argv", ["lm_eval", *map(str, (*arguments, *options))])
        # Indexing the harness's own tasks and describing the machine would each take seconds.
        patch.setattr(lm_eval.tasks, "TaskManager", partial(lm_eval.tasks.TaskManager, include_defaults=False))
        patch.setattr(lm_eval.evaluator, "add_env_info", lambda _: None)
        patch.setattr(logging.getLogger("ledom"), "hasHandlers", lambda: True)  # keeps other tests' log capture
        patch.setenv("TOKENIZERS_PARALLELISM", "false")  # the command sets it, and this restores it
        cli = HarnessCLI()
        cli.execute(cli.parse_args())
        results = json.loads(next(Path(output_directory).glob("*/results_*.json")).read_text())
        sample_paths = {name: next(Path(output_directory).glob(f"*/samples_{name}_2*")) for name in results["configs"]}
        return results | {"samples": {name: parse_jsonl(path.read_text()) for name, path in sample_paths.items()}}
