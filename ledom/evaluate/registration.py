"""Makes the `lm_eval` command find `--model ledom`, and stops its other models from misreading a reverse export.

lm-eval 0.4.13 loads no plugins: its `lm_eval.models` entry points are newer. So setup.py installs a .pth file, which
calls `install_import_hook` only in a process whose command is `lm_eval` or `lm-eval`. That happens before `sys.path` is
complete, so this module's top level imports only the standard library.
"""

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ledom.errors import InputError


class _RegistrationHook:
    """A meta path finder that finds nothing, and registers the model when the harness imports its evaluator."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "lm_eval.evaluator":
            register_harness_model()


def install_import_hook() -> None:
    """Arrange for `register_harness_model` to run before the harness looks up `--model`."""
    sys.meta_path.insert(0, _RegistrationHook)


@cache
def register_harness_model() -> None:
    """Register `LedomLM` as "ledom", and make the harness's own models refuse a reverse or bidirectional export."""
    import lm_eval.models  # noqa: F401  (the harness registers its own models only while the registry is empty)
    from lm_eval.api.model import LM
    from lm_eval.api.registry import model_registry

    model_registry.register("ledom", target="ledom.evaluate.plugin:LedomLM")
    create_model = LM.create_from_arg_obj.__func__

    def create_checked_model(cls: type, arg_dict: dict[str, Any], additional_config: Any = None) -> Any:
        if cls.__module__.startswith("lm_eval."):
            _check_forward_model(arg_dict)
        return create_model(cls, arg_dict, additional_config)

    LM.create_from_arg_obj = classmethod(create_checked_model)


def _check_forward_model(model_args: dict[str, Any]) -> None:
    """Raise `InputError` if `model_args` names a model that needs reversed ids or a direction token."""
    # The API models' `model` is a hub name only sometimes, so it must not cause a request to the hub.
    name = str(model_args.get("pretrained") or model_args.get("model"))
    if not (model_args.get("pretrained") or Path(name).is_dir()):
        return
    from transformers import PretrainedConfig

    hf_config: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # the harness reports a model that it cannot open
        hub_options = {key: str(model_args[key]) for key in ("revision", "subfolder") if model_args.get(key)}
        hf_config, _ = PretrainedConfig.get_config_dict(name, **hub_options)
    if hf_config.get("direction") in ("reverse", "both"):
        raise InputError(
            f"{name} has direction={hf_config['direction']}, which this --model ignores, so its scores would be wrong; "
            "use --model ledom"
        )
