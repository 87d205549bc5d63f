"""Train an agent from a preset, evaluate it, and show its solutions."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from tjpo_gym import agents
from tjpo_gym.errors import InputError, require_choice
from tjpo_gym.scripts.presets import PRESETS

_REGISTRY = ConstructorRegistry()


class _Typed(dict[str, Any]):
    """Arguments that the user typed, even if they equal the preset's."""


def main(arguments: Sequence[str]) -> None:
    config = parse(arguments)
    # Imported late, as they load SciPy and torch, which --help and a wrong flag should not wait for.
    from accelerate import PartialState
    from transformers.utils.logging import disable_progress_bar

    from tjpo_gym.scripts.summary import describe_run

    disable_progress_bar()
    folder = agents.train(config)
    if PartialState().is_main_process:
        print(describe_run(folder))
    PartialState().destroy_process_group()


def parse(arguments: Sequence[str]) -> agents.TrainConfig:
    if arguments and not arguments[0].startswith("-"):
        require_choice("the preset", arguments[0], PRESETS)
    flags = [argument.partition("=")[0].replace("_", "-") for argument in arguments]
    for flag in ("--env-kwargs", "--eval-env-kwargs"):
        if flags.count(flag) > 1:  # tyro would keep only the last.
            raise InputError(f"{flag} is given twice; put all of its values after one, as in {flag} a=1 b=2.")
    config = tyro.extras.overridable_config_cli(
        PRESETS, prog="tjpo train", description=__doc__, args=arguments, registry=_REGISTRY
    )
    return _keep_preset_arguments(config, PRESETS[arguments[0]][1])


def _keep_preset_arguments(config: agents.TrainConfig, preset: agents.TrainConfig) -> agents.TrainConfig:
    """A flag would replace a whole dict of the preset's. Keep those entries about which the user said nothing."""
    given, given_for_eval = (
        dict(values) if isinstance(values, _Typed) else {} for values in (config.env_kwargs, config.eval_env_kwargs)
    )
    if config.env != preset.env:
        return replace(config, env_kwargs=given, eval_env_kwargs=given_for_eval)
    kept_for_eval = {name: value for name, value in preset.eval_env_kwargs.items() if name not in given}
    return replace(config, env_kwargs=preset.env_kwargs | given, eval_env_kwargs=kept_for_eval | given_for_eval)


@_REGISTRY.primitive_rule
def _keyword_arguments(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if info.type != dict[str, Any]:
        return None
    return PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=lambda pairs: _Typed(map(_name_and_value, pairs)),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda values: [f"{name}={value!r}" for name, value in values.items()],
    )


def _name_and_value(pair: str) -> tuple[str, Any]:
    name, equals, text = pair.partition("=")
    if not name or not equals:
        raise ValueError(f"expected NAME=VALUE, got {pair!r}")
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError):
        # The shell has taken the quotes off the words of a list.
        is_list = text.startswith("[") and text.endswith("]")
        return name, [word.strip() for word in text[1:-1].split(",")] if is_list else text
