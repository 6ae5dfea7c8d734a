"""A model whose options and files are checked before its weights load, as a job may be refused or already finished."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ledom.checkpoint.loader import open_any_model
from ledom.checkpoint.resolve import compute_model_fingerprint
from ledom.direction import Direction
from ledom.inference.language_model import LanguageModel
from ledom.inference.loader import load_on_devices, resolve_devices, resolve_precision

# A GPU's engine decodes hundreds of sequences at once, and runs below capacity only at the end of a batch.
_SEQUENCES_PER_CPU, _SEQUENCES_PER_GPU = 256, 4096


class LazyModel:
    """Opens `model`, and loads its weights on the first use of `lm`. The arguments are those of `ledom.load`."""

    def __init__(
        self,
        model: Path,
        device: str | None,
        direction: Direction | None,
        precision: str,
        separator: str | None = None,
        server: str | None = None,
    ) -> None:
        self._device, self._separator = device, separator
        self._precision = resolve_precision(precision, resolve_devices(device))  # before any download
        self._model = open_any_model(model, direction, server)
        self.prompt_format = self._model.prompt_format
        self.batch_size = compute_batch_size(device, server)

    @cached_property
    def lm(self) -> LanguageModel:
        lm = load_on_devices(self._model, self._device, self._precision)
        if self._separator is not None:
            lm.separator = self._separator
        return lm

    def compute_settings(self) -> dict[str, Any]:
        """Return what identifies this model in the settings of an output file. It reads the model's files."""
        return {
            "model fingerprint": compute_model_fingerprint(self._model.directory),
            "direction": self.prompt_format.direction,
            "precision": "the server's" if self._model.server else self._precision,
            "separator": self._separator,
        }


def compute_batch_size(device: str | None, server: str | None = None) -> int:
    """Return how many sequences to generate between two writes of an output file."""
    if server:
        return _SEQUENCES_PER_GPU
    return sum(_SEQUENCES_PER_CPU if item.type == "cpu" else _SEQUENCES_PER_GPU for item in resolve_devices(device))
