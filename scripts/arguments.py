"""Reads flags as people type them, for every subcommand: `--env-kwargs NAME=VALUE ...`, switches and line breaks."""

import ast
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_type_hints

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from tjpo_gym.errors import InputError, require_choice

REGISTRY = ConstructorRegistry()
DICT_FLAGS = ("env_kwargs", "eval_env_kwargs", "chat_template_kwargs")
_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class EnvOptions:
    env: tyro.conf.Positional[str]
    """A Gymnasium id. With module:Name-v0, the module is imported first, also from the current folder."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the environment."""
    descriptor: str | None = None
    """A descriptor of the environment's, a template or module:attribute, as in `tjpo train`."""


def flags_in(arguments: Sequence[str]) -> list[str]:
    """List the settings that were typed, by their names in Python."""
    return [word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")]


def with_line_breaks(text: str) -> str:
    r"""Turn a typed `\n` into a line break, and `\\n` into those two characters."""
    return re.sub(r"\\(\\?)n", lambda found: r"\n" if found[1] else "\n", text)


def normalized(arguments: Sequence[str], options: type) -> list[str]:
    """Write `--switch=false` and `--switch false` as tyro takes them, and refuse a flag that it would misread."""
    for name in DICT_FLAGS:
        if flags_in(arguments).count(name) > 1:  # tyro would keep only the last.
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is given twice; put all of its values after one, as in {flag} a=1 b=2.")
    for name in ("reward", "tools"):
        if flags_in(arguments).count(name) > 1:
            raise InputError(
                f"--{name} is given twice; name all functions after one, or a list of them as module:LIST."
            )
    switches = [name.replace("_", "-") for name, hint in get_type_hints(options).items() if hint is bool]
    result, pending = [], list(arguments)
    while pending:
        flag, equals, value = (word := pending.pop(0)).partition("=")
        if flag.startswith("--") and (name := flag[2:].replace("_", "-")) in switches:
            if not equals:
                value = pending.pop(0) if pending and pending[0].lower() in ("true", "false") else "true"
            require_choice(flag, value.lower(), ("true", "false"))
            word = f"--{name}" if value.lower() == "true" else f"--no-{name}"
        result.append(word)
        if word in ("--reward", "--tools") and pending:  # Several names are one value, as in Python.
            names = [pending.pop(0)]
            while pending and not pending[0].startswith("-"):
                names.append(pending.pop(0))
            result.append(",".join(names))
    return result


@REGISTRY.primitive_rule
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
    return name, _value(text)


def _value(text: str) -> Any:
    for parse in (ast.literal_eval, lambda text: _WORDS[text.lower()]):
        with suppress(ValueError, SyntaxError, KeyError):
            return parse(text)
    if text.startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(text)
    text = text if os.sep == "\\" else with_line_breaks(text)  # On Windows, it is likelier to be a path.
    if text.startswith("[") and text.endswith("]"):  # The shell has taken the quotes off the words of a list.
        return [_WORDS.get(word.strip().lower(), word.strip()) for word in text[1:-1].split(",")]
    return text
