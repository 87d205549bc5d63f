"""Flags of the form `--env-kwargs NAME=VALUE ...`, for every subcommand."""

import ast
from collections.abc import Sequence
from typing import Any

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from tjpo_gym.errors import InputError

REGISTRY = ConstructorRegistry()


class Typed(dict[str, Any]):
    """Arguments that the user typed, even if they equal the preset's."""


def flags_in(arguments: Sequence[str]) -> list[str]:
    """The settings that were typed, by their names in Python."""
    return [word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")]


def refuse_repeats(arguments: Sequence[str]) -> None:
    for name in ("env_kwargs", "eval_env_kwargs"):
        if flags_in(arguments).count(name) > 1:  # tyro would keep only the last.
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is given twice; put all of its values after one, as in {flag} a=1 b=2.")


@REGISTRY.primitive_rule
def _keyword_arguments(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if info.type != dict[str, Any]:
        return None
    return PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=lambda pairs: Typed(map(_name_and_value, pairs)),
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
