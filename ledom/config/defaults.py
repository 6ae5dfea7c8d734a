"""Defaults and option values that the command line and the Python interface share.

`import ledom` and `ledom --help` import this module, so it must import only the standard library.
"""

from enum import StrEnum


class Precision(StrEnum):
    """The dtype of a loaded model's weights. `auto` is bf16 on a GPU that supports it natively, otherwise fp32."""

    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"


class ExplicitPrecision(StrEnum):
    """A dtype without `auto`, for exports and the lab, whose results must not depend on the machine."""

    fp32 = "fp32"
    bf16 = "bf16"


DEFAULT_PRECISION = Precision.auto

# Greedy decoding. `top_k` and `seed` default to None, which disables them.
DEFAULT_MAX_NEW_TOKENS = 64
DEFAULT_TEMPERATURE = 0.0
DEFAULT_TOP_P = 1.0

DEFAULT_LAMBDA = 0.5  # the weight of the reward's reverse term; docs/results/reward-results.md explains the value
