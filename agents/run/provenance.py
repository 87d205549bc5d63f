"""Notices when the code or the tasks of a resumed run are not those that it began with."""

import logging
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path

_TASKS = "the tasks"


def take_fingerprints(tasks: str, env_module: str) -> dict[str, str]:
    """Fingerprint each loaded module that is ours, the environment's, or not part of the Python installation."""
    packages = {"tjpo_gym", env_module.partition(".")[0]}
    fingerprints = {_TASKS: tasks}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str):
            continue
        is_installed = file.startswith((sys.prefix, sys.base_prefix)) or "site-packages" in file
        if (not is_installed or name.partition(".")[0] in packages) and Path(file).is_file():
            fingerprints[name] = f"{zlib.crc32(Path(file).read_bytes()):08x}"
    return fingerprints


def warn_of_changes(before: Mapping[str, str], now: Mapping[str, str]) -> None:
    changed = (name for name in now if before.get(name, now[name]) != now[name])
    names = sorted({name if name == _TASKS else f"the code of {name.partition('.')[0]}" for name in changed})
    if names:
        logging.getLogger(__name__).warning(
            "Warning: %s changed since the checkpoint, so the run may not end as an unbroken one would.",
            " and ".join(names),
        )
