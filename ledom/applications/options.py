"""The options of `infill`, `retrieve` and `questions`. `ledom --help` imports this module, so it imports no library."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum

from ledom.errors import InputError


class PassageUnit(StrEnum):
    """What `ledom retrieve` ranks."""

    document = "document"
    paragraph = "paragraph"
    sentence = "sentence"


@dataclass(frozen=True)
class RetrievalConfig:
    """The options of `ledom.retrieve`."""

    top_k: int = 10
    unit: str = PassageUnit.document
    bm25_top_k: int | None = None
    bm25_weight: float = 0.0
    separator: str | None = None

    def __post_init__(self) -> None:
        if self.unit not in PassageUnit:
            raise InputError(f"unit must be one of {', '.join(PassageUnit)}, not {self.unit!r}")
        _check_positive(top_k=self.top_k, bm25_top_k=self.bm25_top_k)
        if not 0 <= self.bm25_weight < math.inf:
            raise InputError(f"bm25_weight must be finite and cannot be negative, but it is {self.bm25_weight}")


@dataclass(frozen=True)
class InfillConfig:
    """The options of `ledom.infill`."""

    pattern: str | None = None
    samples: int = 16
    max_new_tokens: int = 48
    temperature: float = 0.8
    seed: int = 0
    max_context_tokens: int = 2048

    def __post_init__(self) -> None:
        _check_positive(samples=self.samples, max_new_tokens=self.max_new_tokens)
        _check_positive(max_context_tokens=self.max_context_tokens)
        if not 0 <= self.temperature < math.inf or self.seed < 0:
            raise InputError(
                f"temperature and seed must be finite and cannot be negative, but they are {self.temperature} and "
                f"{self.seed}"
            )
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise InputError(f"pattern {self.pattern!r} is not a regular expression: {error}") from None


class AnswerMatch(StrEnum):
    """How the forward model's answer is compared with the given one."""

    auto = "auto"
    math = "math"
    text = "text"


@dataclass(frozen=True)
class QuestionConfig:
    """The options of `ledom.generate_questions`."""

    samples: int = 4
    max_new_tokens: int = 512
    temperature: float = 0.8
    seed: int = 0
    match: str = AnswerMatch.auto

    def __post_init__(self) -> None:
        if self.samples < 1 or self.max_new_tokens < 1:
            raise InputError(
                f"samples and max_new_tokens must be at least 1, but they are {self.samples} and {self.max_new_tokens}"
            )
        if self.match not in AnswerMatch:
            raise InputError(f"match must be one of {', '.join(AnswerMatch)}, not {self.match!r}")


def _check_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")
