"""Loads Ledom's per-benchmark config: `benchmarks.yaml`, which documents the fields, and a user's overrides."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from ledom.config.loader import RawConfig, merge_configs
from ledom.config.schema import BaseConfig
from ledom.config.yaml_files import read_yaml
from ledom.errors import InputError


def _validate_marker(marker: str) -> str:
    if not marker.strip():
        raise ValueError("a marker cannot be blank")
    return marker


Marker = Annotated[str, AfterValidator(_validate_marker)]


class PromptMarkers(BaseConfig):
    """The strings that follow each part of a `paper` prompt."""

    question: Marker
    steps: Marker
    answer: Marker


class PromptTemplates(BaseConfig):
    """Jinja templates for the parts of a prompt. None selects the harness's own text."""

    question: str | None = None
    steps: str | None = None
    answer: str | None = None
    choices: list[str] | None = None
    response: str = "{{answer}}"


class TaskSpec(BaseConfig):
    """One benchmark's entry. The field names are keys of `--templates` files."""

    folder: str | None = None
    shots: int | None = None
    examples: tuple[str, ...] = ()
    demonstrations: tuple[str, ...] = ()
    paper: PromptTemplates = PromptTemplates()
    posterior: PromptTemplates = PromptTemplates()


class TaskRegistry(BaseModel):
    """The prompt markers, and a `TaskSpec` under each task name."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, TaskSpec]
    markers: PromptMarkers

    def get_task_spec(self, *names: str) -> TaskSpec:
        """Return the spec of the first of `names` that has an entry, or the default spec."""
        return next((self.__pydantic_extra__[name] for name in names if name in self.__pydantic_extra__), TaskSpec())


def load_task_registry(templates_path: Path | None = None) -> TaskRegistry:
    """Return `benchmarks.yaml`, overridden by the YAML file `templates_path`. Raises `InputError` if it is invalid."""
    config_dict: RawConfig = {}
    for path in filter(None, [Path(__file__).with_name("benchmarks.yaml"), templates_path]):
        config_dict = merge_configs(config_dict, read_yaml(path))
    try:
        return TaskRegistry.model_validate(config_dict)
    except ValidationError as error:
        details = error.errors()[0]
        raise InputError(f"{templates_path}: {'.'.join(map(str, details['loc']))}: {details['msg']}") from None
