"""Finds and reads the game files that `alfworld-download` gives, and says what an engine that plays them offers."""

import json
import logging
import os
from collections import Counter
from collections.abc import Set
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tjpo_gym.envs.alfworld.pddl import Fact
from tjpo_gym.errors import InputError

SPLITS = ("train", "valid_train", "valid_seen", "valid_unseen", "valid")
TASK_TYPES = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
Listing = tuple[tuple[str, ...], dict[str, int]]  # The playable games, and the number skipped for each reason.
Found = tuple[Path, tuple[str, ...], dict[str, int]]
GAME_FILE = "game.tw-pddl"
MAX_FILE_BYTES = 10_000_000  # Real games have up to 0.14 MB.

_RELEASE = "json_2.1.1"
_PARTS = ("pddl_domain", "grammar", "pddl_problem")
_GET_THE_DATA = (
    "get the games with `pip install alfworld && alfworld-download`, or give the folder that holds "
    f"{_RELEASE} as data_dir or, without that, as ALFWORLD_DATA."
)


class GameFile(NamedTuple):
    """A game's file and its time of change. Caches use it as their key, so that an edited file is read again."""

    path: Path
    modified: int


def game_file(folder: Path, task_id: str) -> GameFile:
    path = folder / task_id / GAME_FILE
    return GameFile(path, path.stat().st_mtime_ns if path.exists() else 0)


def split_folder(data_dir: str | os.PathLike[str] | None, split: str) -> Path:
    root = Path(str(data_dir or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld")).expanduser().absolute()
    folder = (root if root.name == _RELEASE else root / _RELEASE) / split
    if not folder.is_dir():
        raise InputError(f"there are no ALFWorld games at {folder}; {_GET_THE_DATA}")
    return folder


def task_type_of(task_id: str) -> str:
    return task_id.split("/")[-2].partition("-")[0]


def find_games(data_dir: str | os.PathLike[str] | None, split: str, task_types: tuple[str, ...] | None) -> Found:
    """Return the folder under which a split's task ids are paths, and its listing."""
    if split != "valid":
        folder = split_folder(data_dir, split)
        return folder, *list_games(folder, task_types)
    parts = [find_games(data_dir, part, task_types) for part in ("valid_seen", "valid_unseen")]
    task_ids = tuple(f"{folder.name}/{task_id}" for folder, own, _ in parts for task_id in own)
    return parts[0][0].parent, task_ids, dict(Counter(parts[0][2]) + Counter(parts[1][2]))


def list_games(folder: Path, task_types: tuple[str, ...] | None) -> Listing:
    """List the games that alfworld would play. Every file is read, so that a damaged one shows at once."""
    return _list_games(folder, task_types, folder.stat().st_mtime_ns)


@lru_cache(maxsize=16)  # A runner makes hundreds of environments.
def _list_games(folder: Path, task_types: tuple[str, ...] | None, modified: int) -> Listing:
    # Hidden folders are other programs' litter, such as .ipynb_checkpoints.
    trials = sorted(path.relative_to(folder).as_posix() for path in folder.glob("[!.]*/[!.]*/"))
    reasons = {
        task_id: _reason_to_skip(folder, task_id)
        for task_id in trials
        if task_types is None or task_type_of(task_id) in task_types
    }
    task_ids = tuple(task_id for task_id, reason in reasons.items() if not reason)
    skipped = dict(Counter(filter(None, reasons.values())))
    report = f"skipped {sum(skipped.values())} ({', '.join(f'{n} {reason}' for reason, n in skipped.items())})"
    if not task_ids:
        kind = f" of the type {' or '.join(task_types)}" if task_types else ""
        raise InputError(f"{folder} holds no playable game{kind}{f', {report}' if skipped else ''}; {_GET_THE_DATA}")
    if skipped:
        logging.getLogger(__name__).warning("ALFWorld %s: %d playable games, %s.", folder.name, len(task_ids), report)
    return task_ids, skipped


def read_game(path: Path) -> dict[str, Any]:
    try:
        too_large = path.stat().st_size > MAX_FILE_BYTES
        game: Any = None if too_large else json.loads(path.read_bytes())
    except OSError as error:
        raise damaged(path, f"it cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from error
    if too_large:
        raise damaged(path, f"it is larger than {MAX_FILE_BYTES:,} bytes")
    for part in _PARTS:
        if not isinstance(game, dict) or not isinstance(game.get(part), str) or not game[part]:
            raise damaged(path, f"it has no text under {part!r}")
    return game


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}; restore it with `alfworld-download --force`, or remove it.")


def _reason_to_skip(folder: Path, task_id: str) -> str | None:
    path = folder / task_id / GAME_FILE
    # alfworld looks at the whole path, and so finds no games under a folder such as /mnt/removable.
    if "movable" in task_id or "Sliced" in task_id:
        return "movable_or_sliced"
    if not os.path.lexists(path):
        return "no_game_file"
    return None if read_game(path).get("solvable") else "not_solvable"


class View(NamedTuple):
    """The game after a start or a command."""

    observation: str
    commands: tuple[str, ...]  # Sorted.
    won: bool
    changes: Set[Fact]  # The facts that have come or gone since the start.


class Engine(Protocol):
    def start(self, file: GameFile) -> View: ...

    def step(self, command: str) -> View: ...

    def close(self) -> None: ...
