"""Takes a folder for one run: a new one, one to replace, or one to resume. This module does not import torch."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tjpo_gym.agents import run_folder
from tjpo_gym.agents.config import FREE_TO_CHANGE, TrainConfig
from tjpo_gym.agents.files import as_json, remove, writing
from tjpo_gym.agents.run_folder import CHECKPOINTS, CONFIG, EPISODES, EVALUATION, LOCK, METRICS, MODEL, REPORT
from tjpo_gym.errors import InputError

# Only what a run writes is removed: notes that the user keeps beside it stay. Without the first, it is unfinished.
_WRITTEN = (EVALUATION, REPORT, EPISODES, MODEL, CHECKPOINTS, METRICS, run_folder.TRANSCRIPTS, run_folder.TENSORBOARD)


@dataclass
class Claim:
    folder: Path
    origin: Mapping[str, Any]
    begun: bool = False

    def begin(self, config: TrainConfig) -> None:
        """Call it once the settings have proved sound: until then, a run that is to be replaced stays whole."""
        self.begun = True
        with writing(self.folder):
            for name in () if config.resume else _WRITTEN:
                remove(self.folder / name)
        run_folder.write_config(self.folder, config, self.origin)


@contextmanager
def claimed(config: TrainConfig, origin: Mapping[str, Any]) -> Iterator[Claim]:
    out = config.out and Path(config.out)
    if out and not run_folder.is_free(out) and not run_folder.holds_run(out):
        raise InputError(f"{out} is not empty and holds no run; give --out a new or empty folder.")
    target = out or Path("runs")
    missing = [path for path in (target, *target.parents) if not path.exists()]
    folder = run_folder.make_folder(out)
    claim, is_new = Claim(folder, origin), False
    try:
        with _locked(folder):
            if is_new := not run_folder.holds_run(folder):
                # At once, so that a run that is killed while it loads can be resumed by its folder alone.
                run_folder.write_config(folder, config, origin)
            else:
                _check_existing(folder, config, origin)
            yield claim
    except KeyboardInterrupt as stop:
        if is_new or claim.begun or config.resume:
            stop.add_note(f"Go on with: tjpo train --resume --out {shlex.quote(str(folder))}")
        raise
    except Exception:
        if is_new and not claim.begun:  # Wrong settings leave nothing behind.
            for name in (CONFIG, LOCK):
                remove(folder / name)
            for path in [folder] * (out is None) + missing:
                with suppress(OSError):
                    path.rmdir()
        raise


def _locked(folder: Path) -> AbstractContextManager[Any]:
    """The system releases the lock however the process ends."""
    with writing(folder):
        try:
            return FileLock(folder / LOCK).acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is using {folder}; stop that one, or give --out another folder.") from None


def _check_existing(folder: Path, config: TrainConfig, origin: Mapping[str, Any]) -> None:
    if config.resume:
        _check_same_run(folder, config, origin)
    elif not config.overwrite:
        raise InputError(
            f"{folder} already holds a run; pass --resume to go on with it or --overwrite to replace it, "
            "or give --out another folder."
        )
    elif any(
        source.resolve().is_relative_to((folder / name).resolve())
        for source in _sources(config.model)
        for name in (MODEL, CHECKPOINTS)
    ):
        raise InputError(
            f"replacing {folder} would delete the model that this run starts from; give --out another folder."
        )


def _check_same_run(folder: Path, config: TrainConfig, origin: Mapping[str, Any]) -> None:
    stored = run_folder.read_config(folder)
    given = json.loads(as_json(run_folder.settings_of(config)))
    conflicts = [
        f"{name} is {stored[name]!r}, not {value!r}"
        for name, value in given.items()
        if value != stored[name]
        and name not in FREE_TO_CHANGE
        and not (value is None and name in ("descriptor", "preset"))
    ]
    if conflicts:
        raise InputError(
            f"the run in {folder} has other settings: {'; '.join(conflicts)}. "
            "Leave those flags out, or start a new run with --model set to one of its checkpoints."
        )
    if any(stored.get(name) != origin.get(name) for name in ("method", "made_env_in_python")):
        raise InputError(f"resume {folder} as it was started: with the same make_env and advantage, or with neither.")


def _sources(model: str | None) -> Iterator[Path]:
    """The model's folder and, if that holds an adapter, the folder of its base."""
    if model:
        yield Path(model)
        with suppress(OSError, ValueError, LookupError, TypeError):  # Loading it reports what is wrong with it.
            yield Path(json.loads(Path(model, "adapter_config.json").read_bytes())["base_model_name_or_path"])
