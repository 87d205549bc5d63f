"""Train an agent from a preset, evaluate it, and show its solutions."""

import ast
from collections.abc import Sequence
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from tjpo_gym import agents
from tjpo_gym.errors import require_choice
from tjpo_gym.scripts.presets import PRESETS

_REGISTRY = ConstructorRegistry()


def main(arguments: Sequence[str]) -> None:
    config = parse(arguments)
    # Imported late, as they load SciPy and torch, which --help and a wrong flag should not wait for.
    from transformers.utils.logging import disable_progress_bar

    from tjpo_gym.scripts.summary import describe_run

    disable_progress_bar()
    print(describe_run(agents.train(config)))


def parse(arguments: Sequence[str]) -> agents.TrainConfig:
    if arguments and not arguments[0].startswith("-"):
        require_choice("the preset", arguments[0], PRESETS)
    return tyro.extras.overridable_config_cli(
        PRESETS, prog="tjpo train", description=__doc__, args=arguments, registry=_REGISTRY
    )


@_REGISTRY.primitive_rule
def _keyword_arguments(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if info.type != dict[str, Any]:
        return None
    return PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=lambda pairs: dict(map(_name_and_value, pairs)),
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
        return name, text
