"""The names in a run folder, and its config.json."""

import ast
import json
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.run.files import as_json, read_json, reading, write_json, writing
from tjpo_gym.errors import InputError

FORMAT_VERSION = 1
CONFIG, METRICS, MODEL, EVALUATION, EPISODES = "config.json", "metrics.jsonl", "model", "eval.json", "episodes.jsonl"
CHECKPOINTS, TRANSCRIPTS, TENSORBOARD, REPORT = "checkpoints", "transcripts.txt", "tensorboard", "report.html"
LOCK = ".lock"
# All that a run writes after its config.json. Without the first, it is unfinished.
WRITTEN = (EVALUATION, REPORT, EPISODES, MODEL, CHECKPOINTS, METRICS, TRANSCRIPTS, TENSORBOARD)

# What holds for one call. A folder from someone else must not be able to switch on remote code.
_NOT_STORED = ("out", "overwrite", "resume", "trust_remote_code")
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")


def holds_run(folder: Path) -> bool:
    with reading(folder / CONFIG) as path:  # A Hugging Face model has a config.json too.
        return path.is_file() and ((folder / METRICS).is_file() or b'"format_version"' in path.read_bytes())


def is_finished(folder: Path) -> bool:
    return holds_run(folder) and (folder / EVALUATION).is_file()


def names_taken(folder: Path) -> list[str]:
    """What the folder holds that a run would write over. Other files, such as a log, are left alone."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file; give --out the name of a folder.")
    paths = (folder / name for name in (CONFIG, *WRITTEN))
    return [path.name for path in paths if path.is_file() or (path.is_dir() and any(path.iterdir()))]


def make_folder(out: Path | None) -> Path:
    with writing(Path(out or "runs")) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        return folder if out else folder / Path(tempfile.mkdtemp("", time.strftime("%Y%m%d-%H%M%S-"), folder)).name


def settings_of(config: TrainConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in _NOT_STORED}


def write_config(folder: Path, config: TrainConfig, origin: Mapping[str, Any]) -> None:
    """`origin` has the `method`, and what else is known about the run but is no setting."""
    settings = settings_of(config)
    for name in _ARGUMENTS:  # JSON has no tuples, sets or numeric keys, and an environment may need them back.
        with suppress(ValueError, SyntaxError):
            if json.loads(as_json(given := settings[name])) != given == ast.literal_eval(repr(given)):
                settings[f"{name}_in_python"] = repr(given)
    write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **origin, **settings})


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    with reading(folder / CONFIG) as path:
        version, _ = config["format_version"], config["method"]
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}; upgrade tjpo-gym.")
    # A setting that is newer than the run has the default, under which runs behave as they did before it.
    return settings_of(as_train_config(config)) | config


def as_train_config(stored: Mapping[str, Any]) -> TrainConfig:
    names = {field.name for field in fields(TrainConfig)}.difference(_NOT_STORED)
    with reading(Path(CONFIG)):
        exact = {name: ast.literal_eval(text) for name in _ARGUMENTS if (text := stored.get(f"{name}_in_python"))}
        return TrainConfig(**{name: value for name, value in stored.items() if name in names} | exact)
