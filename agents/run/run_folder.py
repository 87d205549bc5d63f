"""The run folder's names and its config.json, with reading and writing that leaves no half-written file."""

import ast
import errno
import inspect
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.errors import InputError

FORMAT_VERSION = 1
CONFIG, METRICS, MODEL, EVALUATION, EPISODES = "config.json", "metrics.jsonl", "model", "eval.json", "episodes.jsonl"
CHECKPOINTS, TRANSCRIPTS, TENSORBOARD, REPORT = "checkpoints", "transcripts.txt", "tensorboard", "report.html"
WARM_START, LOCK, BASELINE, EXPORTED_CONFIG = "warm_start.jsonl", ".lock", "without-credit", "tjpo.json"
ENGINE_WEIGHTS = ".engine-weights"
# All that a run writes after its config.json. Without the first, it is unfinished.
WRITTEN = (EVALUATION, REPORT, EPISODES, MODEL, CHECKPOINTS, METRICS, WARM_START, TRANSCRIPTS, TENSORBOARD, BASELINE)

# What holds for one call. A folder from someone else must not be able to switch on remote code.
_NOT_STORED = ("out", "overwrite", "resume", "trust_remote_code")
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
PARTIAL = ".partial"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@with_config(extra="allow")
class _Header(TypedDict):
    format_version: Any
    method: str


def holds_run(folder: Path) -> bool:
    with reading(folder / CONFIG) as path:  # A Hugging Face model has a config.json too.
        return path.is_file() and ((folder / METRICS).is_file() or b'"format_version"' in path.read_bytes())


def is_finished(folder: Path, iterations: int) -> bool:
    return holds_run(folder) and (folder / EVALUATION).is_file() and read_config(folder)["iterations"] >= iterations


def locate_model(source: str) -> tuple[str, dict[str, Any] | None]:
    """Return the model that a run folder, a checkpoint, an export or a name stands for, and any run's settings."""
    run = Path(source)
    if (run / EXPORTED_CONFIG).is_file():
        return source, read_config(run, EXPORTED_CONFIG)
    if run.absolute().parent.name == CHECKPOINTS:
        run = run.absolute().parent.parent
    elif run.name == MODEL and holds_run(run.parent):
        run = run.parent
    elif holds_run(run) and not Path(source := str(run / MODEL)).is_dir():
        raise InputError(f"{run} has no model, because its training has not finished; resume it, or name a checkpoint.")
    return source, read_config(run) if holds_run(run) else None


def names_taken(folder: Path) -> list[str]:
    """List what the folder holds that a run would write over. Other files, such as a log, are left alone."""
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
    return {name: value for name, value in vars(config).items() if name not in _NOT_STORED}


def write_config(folder: Path, config: TrainConfig, origin: Mapping[str, Any]) -> None:
    """Write config.json. `origin` has the `method`, and what else is known about the run but is no setting."""
    settings = settings_of(config)
    for name in _ARGUMENTS:  # JSON has no tuples, sets or numeric keys, and an environment may need them back.
        with suppress(ValueError, SyntaxError):
            if json.loads(as_json(given := settings[name])) != given == ast.literal_eval(repr(given)):
                settings[f"{name}_in_python"] = repr(given)
    with atomically(folder / CONFIG) as partial:
        partial.write_text(
            as_json({"format_version": FORMAT_VERSION, **origin, **settings}, 2) + "\n", encoding="utf-8"
        )


def read_config(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    config = read_json(path := folder / name, _Header)
    if (version := config["format_version"]) != FORMAT_VERSION:
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}; upgrade tjpo-gym.")
    # A setting that is newer than the run has the default, under which runs behave as they did before it.
    defaults: dict[str, Any] = json.loads(as_json(settings_of(as_train_config(config))))
    return defaults | config


def as_train_config(stored: Mapping[str, Any]) -> TrainConfig:
    names = {field.name for field in fields(TrainConfig)}.difference(_NOT_STORED)
    with reading(Path(CONFIG)):
        exact = {name: ast.literal_eval(text) for name in _ARGUMENTS if (text := stored.get(f"{name}_in_python"))}
        settings = {"keep_rules": False, **stored}  # A run from before that setting keeps its prompts.
        return TrainConfig(**{name: value for name, value in settings.items() if name in names} | exact)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"][:1])) or "its content"
        raise InputError(f"{path} is damaged, or not as tjpo wrote it: {where}: {fault['msg']}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or not as tjpo wrote it: {error!r}.") from error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. What was saved before is whole; "
            f"{'make room' if error.errno in (None, *_NO_ROOM) else 'mend that'} and go on with --resume, "
            "or give --out another place."
        ) from error


@contextmanager
def atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield where to write a file or folder, which becomes `path` in one step, if `durable` once it is on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        remove(partial)
        try:
            yield partial
            for written in [*partial.rglob("*"), partial] if durable else ():
                flush(written)
            remove(earlier := path.with_name(f".{path.name}.earlier{PARTIAL}"))
            if partial.is_dir() and os.path.lexists(path):  # A folder cannot be replaced in one step.
                path.rename(earlier)
            partial.replace(path)
            flush(path.parent)
            remove(earlier)
        finally:
            remove(partial)


def flush(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_json(path: Path, schema: Any = dict[str, Any]) -> Any:
    """Read a JSON file, and check it against a type."""
    with reading(path):
        return TypeAdapter(schema).validate_python(json.loads(path.read_bytes()))


def as_json(content: Any, indent: int | None = None) -> str:
    return json.dumps(content, indent=indent, default=_plain, skipkeys=True)


def _plain(value: Any) -> Any:
    if inspect.isfunction(value):
        return f"{value.__module__}:{value.__qualname__}"
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if callable(value):  # An address would differ when the run is resumed.
        return re.sub(" at 0x[0-9a-fA-F]+", "", str(value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gG" else str(value)
