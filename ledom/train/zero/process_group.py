"""Initializes the process group through DeepSpeed."""

import logging
import warnings
from datetime import timedelta

from ledom.config.schema import FaultsConfig
from ledom.distributed.context import DistributedContext, create_distributed_context
from ledom.train.zero.library import deepspeed
from ledom.train.zero.patches import disable_custom_ops, disable_muon_compilation, set_default_timeouts


def init_distributed(faults: FaultsConfig | None = None) -> DistributedContext:
    """Join the job that a launcher started, with the timeouts in `faults`, and return this rank's context."""
    return create_distributed_context(faults or FaultsConfig(), init_deepspeed_process_group)


def init_deepspeed_process_group(timeout: timedelta) -> None:
    """Initialize the process group, unless this process already has one. `timeout` applies to every collective."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # caused by DeepSpeed's calls
    disable_custom_ops()
    disable_muon_compilation()
    set_default_timeouts(timeout)
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False, timeout=timeout)
