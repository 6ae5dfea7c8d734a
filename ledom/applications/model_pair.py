"""The forward and the reverse model of `ledom infill`. One bidirectional model serves as both, and is loaded once."""

from pathlib import Path
from typing import Any

from ledom.direction import Direction
from ledom.errors import InputError
from ledom.inference.language_model import LanguageModel
from ledom.inference.lazy_model import LazyModel

type ModelSource = str | Path | LanguageModel


class ModelPair:
    """Checks the directions of `forward` and `reverse` before any weights are read. Each defaults to the other."""

    def __init__(
        self,
        forward: ModelSource | None,
        reverse: ModelSource | None,
        device: str | None,
        precision: str,
        forward_server: str | None = None,
        reverse_server: str | None = None,
    ) -> None:
        if not (default := forward or reverse):
            raise InputError("infilling needs a forward and a reverse model, or one trained with `direction: both`")
        default_server = None if forward and reverse else forward_server or reverse_server
        sources: dict[Direction, tuple[ModelSource, str | None]] = {
            "forward": (forward or default, forward_server or default_server),
            "reverse": (reverse or default, reverse_server or default_server),
        }
        opened_models = {
            (model, server): model
            if isinstance(model, LanguageModel)
            else LazyModel(Path(model), device, None, precision, server=server)
            for model, server in dict.fromkeys(sources.values())
        }
        self._models = {direction: opened_models[source] for direction, source in sources.items()}
        for direction, model in self._models.items():
            if model.prompt_format.with_direction(direction).direction != direction:
                name = "the loaded model" if isinstance(model, LanguageModel) else sources[direction][0]
                raise InputError(
                    f"{name} is a {model.prompt_format.direction} model, and cannot be the {direction} model; "
                    "only a model trained with `direction: both` serves as both"
                )

    def load_models(self) -> list[LanguageModel]:
        """Return the forward and the reverse model."""
        models = {name: model.lm if isinstance(model, LazyModel) else model for name, model in self._models.items()}
        return [LanguageModel(lm.prompt_format.with_direction(name), lm.executor) for name, lm in models.items()]

    def compute_settings(self) -> dict[str, Any]:
        """Return what identifies the models in the settings of an output file."""
        return {name: model.compute_settings() for name, model in self._models.items() if isinstance(model, LazyModel)}
