"""Decides whether the code that a stored folder names may be imported. The folder may be someone else's."""

import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tjpo_gym.contract.imports import locations_of
from tjpo_gym.errors import InputError
from tjpo_gym.store.sharing import secrets_in, without_secrets
from tjpo_gym.user_cache import cache_folder

_CODE = re.compile(r"([\w.]+):(.*)", re.DOTALL)
# These only compute a number from text, whatever they are given.
_HARMLESS = re.compile(r"trl\.rewards(\.\w+)?:\w+_reward|tjpo_gym\.templates:[A-Z]\w+")


def require_trust(folder: Path, settings: Mapping[str, Any], typed: Sequence[str] = ()) -> None:
    """Refuse settings from `folder` that name any module but the user's own, unless the user has `typed` that name.

    A module is the user's own if it lies neither in the folder nor in Python's installation, whose functions, such as
    `os:system`, would run whatever the folder's model writes.
    """
    typed_names = {part for word in typed for part in re.split(r"""[\s=,\[\]()"']""", word)}
    for server in _servers_in(settings):
        if not (server in typed or f"--mcp={server}" in typed or _record_of(server).exists()):
            shown = without_secrets(server, set(secrets_in(server)))
            raise InputError(
                f"{folder} names the MCP server {shown!r}, which you have not trained with in this working "
                "folder. If you trust it, give it again as --mcp, or pass --trust-remote-code."
            )
    for setting, name in _names_in(settings):
        found = _CODE.fullmatch(name)
        if not found or name in typed_names:
            continue
        module, attribute = found.groups()
        package = module.partition(".")[0]
        if setting == "env" and module in sys.modules:  # It is only imported, and that has happened.
            continue
        if _HARMLESS.fullmatch(name) and not _comes_with(package, folder):
            continue
        reaches_further = setting != "env" and "." in attribute  # As `my_env:os.system` does.
        if reaches_further or not _is_own(package, folder):
            raise InputError(
                f"{folder} names the code {name!r} as its {setting}, which is no module of yours outside that folder. "
                "If you trust it, pass --trust-remote-code."
            )


def remember_servers(settings: Mapping[str, Any]) -> None:
    """Record the MCP servers that the user has named, so that their own runs open without a flag."""
    for record in map(_record_of, _servers_in(settings)):
        with suppress(OSError):  # The user is then asked.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def _record_of(server: str) -> Path:
    """The working folder counts, since `python server.py` is another program in each."""
    return cache_folder() / "servers" / hashlib.sha256(ascii((os.getcwd(), server)).encode()).hexdigest()


def _servers_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for arguments in (settings, settings.get("env_kwargs", {}), settings.get("eval_env_kwargs", {})):
        given = arguments.get("mcp") or ()
        servers = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        yield from map(str, servers)


def _names_in(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for setting, value in settings.items():
        if setting in ("env_kwargs", "eval_env_kwargs"):
            yield from _names_in({key: value[key] for key in ("reward", "tools", "program") if key in value})
        elif setting in ("env", "descriptor", "reply_format", "credit", "reward", "tools", "program"):
            yield from ((setting, name) for name in _texts_in(value))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.split(",")
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _texts_in(part)


def _is_own(package: str, folder: Path) -> bool:
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names or package == "tjpo_gym":
        return False
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    for path in _places_of(package):
        if any(map(path.is_relative_to, installed)) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
            return False
    return not _comes_with(package, folder)


def _comes_with(package: str, folder: Path) -> bool:
    """Say whether a package lies in the folder, or the folder in the package."""
    folder = folder.resolve()
    return any(path.is_relative_to(folder) or folder.is_relative_to(path) for path in _places_of(package))


def _places_of(package: str) -> Iterator[Path]:
    for location in locations_of(package):  # It may be a link to elsewhere.
        yield location.parent.resolve() / location.name
        yield location.resolve()
