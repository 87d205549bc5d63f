"""Makes flags of a run's settings, for every subcommand, and reads `--config FILE.toml`."""

import ast
import inspect
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, fields, make_dataclass
from datetime import date
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from tjpo_gym.agents import settings
from tjpo_gym.agents.config import DEFAULTS, HINTS, OF_A_DATASET, SECTIONS, with_dataset
from tjpo_gym.errors import InputError
from tjpo_gym.scripts.arguments import REGISTRY, flag_name, split_off_switches, with_line_breaks

Options = TypeVar("Options")

NO_FLAGS = ("preset", "keep_rules", "way_names")
ENVIRONMENT = ("env_kwargs", *OF_A_DATASET)
# `--help` shows these, where a subcommand has more settings than fit on a screen.
COMMON = (
    *("out", "resume", "seed", "env", "env_kwargs", "dataset", "reward", "tools", "mcp", "program"),
    *("diversity_weight", "descriptor", "ways", "outage_rate", "model", "lora_rank", "warm_start_data"),
    *("iterations", "groups", "group_size", "learning_rate", "max_reply_tokens", "eval_split", "eval_tasks"),
)


def names_in(*sections: Any) -> list[str]:
    return [one.name for section in sections for one in fields(section) if one.name not in NO_FLAGS]


def parse(
    command: str,
    arguments: Sequence[str],
    options: type[Options],
    names: Collection[str],
    *,
    prefix: str = "",
    shown: Mapping[str, Any] | None = None,
    description: str = "",
) -> tuple[Options, dict[str, Any]]:
    """Read a subcommand's own `options`, and those of the settings with these `names` that were typed.

    A flag leaves the `prefix` off its setting's name. The help gives the values in `shown`, if any, as defaults.
    """
    description = description or options.__doc__ or ""
    if {"-h", "--help"} & set(arguments) and len(names) > len(COMMON):
        names = [name for name in names if name in COMMON]
        description += "\n\nThese are the usual flags. --help-all lists them all."
    flags = {name.removeprefix(prefix): name for name in names}
    hints = {flag: str | None if HINTS[name] is Any else HINTS[name] for flag, name in flags.items()}

    def as_field(flag: str) -> tuple[str, Any, Any]:
        text = tyro.conf.arg(help=documentation()[flags[flag]], help_behavior_hint=None if shown else "")
        return flag, Annotated[hints[flag], text], field(default_factory=lambda: (shown or DEFAULTS)[flags[flag]])

    # tyro groups its help by nested dataclasses, so it gets the sections side by side, and keeps their flags flat.
    groups: dict[str, Any] = {"own": options}
    for section in SECTIONS:
        if own := [as_field(flag) for flag, name in flags.items() if name in section.__annotations__]:
            title = section.__name__.removesuffix("Config").lower()
            groups[title] = make_dataclass(title, own, namespace={"__doc__": section.__doc__})
    words = ["--help" if word == "--help-all" else word for word in arguments]
    words, switched = split_off_switches(words, hints, options)
    parsed: Any = tyro.cli(
        make_dataclass(command, groups.items()),
        prog=f"tjpo {command}",
        description=description,
        args=words,
        registry=REGISTRY,
        config=(tyro.conf.OmitArgPrefixes,),
    )
    values = {flag: value for group in vars(parsed).values() for flag, value in vars(group).items()}
    typed: dict[str, Any] = {flag: values[flag] for flag in map(flag_name, words) if flag in flags} | switched
    for flag in typed.keys() & {"prompt", "system_prompt"}:
        typed[flag] = typed[flag] and with_line_breaks(typed[flag])
    return parsed.own, {flags[flag]: value for flag, value in typed.items()}


def environment_in(typed: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Return the id and the arguments of the environment that the typed settings name."""
    expanded = with_dataset(typed)
    return expanded.get("env"), expanded.get("env_kwargs", {})


def read_file(path: Path) -> dict[str, Any]:
    """Read settings from TOML. Their names are those of the flags, with - or _."""
    try:
        given = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
    found = {key.replace("-", "_"): str(value) if type(value) is date else value for key, value in given.items()}
    if len(found) < len(given):
        raise InputError(f"{path} has a setting twice, with - and with _; remove one.")
    for name, value in found.items():
        if isinstance(value, dict) and name not in DEFAULTS:
            raise InputError(f"{path} has a table [{name}], which is no setting; put its lines at the top of the file.")
    return found


@cache
def documentation() -> dict[str, str]:
    """Return the docstring of each setting."""
    sections = [node for node in ast.parse(inspect.getsource(settings)).body if isinstance(node, ast.ClassDef)]
    return {
        ast.unparse(node.target): ast.literal_eval(following.value)
        for section in sections
        for node, following in pairwise(section.body)
        if isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr)
    }
