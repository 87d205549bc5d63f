"""Imports the modules that settings name, also from the working folder."""

import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from tjpo_gym.errors import InputError


def import_attribute(setting: str, name: str, choices: Sequence[str] = ()) -> Any:
    """Import what a setting names as `module:attribute`. `choices` are the other values that it could have had."""
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        others = f"one of {', '.join(choices)}, or " if choices else ""
        raise InputError(f"{setting} must be {others}module:attribute; got {name!r}.")
    make_importable(module)
    try:
        imported = pkgutil.resolve_name(f"{module}:")
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and lacks something of its own.
        raise InputError(f"{setting} {name!r}: there is no module {module!r} here; leave out any .py.") from None
    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        raise InputError(f"{setting} {name!r}: {imported.__file__} has no {attribute!r}.") from None


def make_importable(module: str) -> None:
    """Put the working folder on the path if the module is only there.

    It is not always there, since libraries try to import optional packages, and would run a download of such a name.
    """
    package = module.partition(".")[0]
    if package not in sys.modules and not importlib.util.find_spec(package) and _in_working_folder(package):
        sys.path.append("")


def locations_of(package: str) -> list[Path]:
    """List the file or the folders from which a top-level module would be imported, without running it."""
    spec = importlib.util.find_spec(package) or _in_working_folder(package)
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(place).absolute() for place in places]


def _in_working_folder(package: str) -> ModuleSpec | None:
    return PathFinder.find_spec(package, [os.getcwd()])
