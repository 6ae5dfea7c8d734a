"""The interface between a loaded model and the code that scores or generates with it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ledom.direction import TokenIds
from ledom.errors import InputError
from ledom.inference.generation import Engine
from ledom.inference.scoring import TokenScores


class ModelRunner(Protocol):
    """A causal model on one device. Ids are in model order, and a result does not depend on the rest of its batch."""

    max_seq_len: int

    @property
    def engine(self) -> Engine:
        """The engine that generates with this model."""

    def score_batch(
        self, inputs: Sequence[TokenIds], targets: Sequence[list[int]], top_logprob_count: int = 0
    ) -> list[TokenScores]:
        """Return the scores of each `targets[i]`, the labels of the last positions of `inputs[i]`."""


def check_token_ids(sequences: Sequence[TokenIds | list[int]], vocab_size: int, origin: object = "the model") -> None:
    """Raise `InputError` for an id with no embedding, which on a GPU would abort every request of the process."""
    if (token_id := np.concatenate(sequences).max()) >= vocab_size:
        raise InputError(f"{origin} has vocab_size={vocab_size}, but a text has token id {token_id}")
