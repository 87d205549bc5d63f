"""The files of a run."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.conventions import raw_observation
from tjpo_gym.errors import InputError
from tjpo_gym.records import Episode, Group, Info, Step, decision_points

FORMAT_VERSION = 1
CONFIG, METRICS, MODEL, EVALUATION, EPISODES = "config.json", "metrics.jsonl", "model", "eval.json", "episodes.jsonl"
TRANSCRIPTS, TENSORBOARD, REPORT = "transcripts.txt", "tensorboard", "report.html"

_RECOMPUTABLE_INFO = ("features", "descriptors", "anchor", "raw_observation")


def check_available(config: TrainConfig) -> None:
    """Refuse a folder that holds anything, unless it holds a run and the user asked to replace that."""
    if config.out is None or _is_free(folder := Path(config.out)):
        return
    if not holds_run(folder):
        raise InputError(f"{folder} is not empty and holds no run; give --out a new or empty folder.")
    if not config.overwrite:
        raise InputError(f"{folder} already holds a run; give --out another folder, or pass --overwrite to replace it.")
    if any(source.resolve().is_relative_to((folder / MODEL).resolve()) for source in _sources(config.model)):
        raise InputError(
            f"replacing {folder} would delete the model that this run starts from; give --out another folder."
        )


def check_available_for_evaluation(folder: Path | None, overwrite: bool) -> None:
    if folder is None or _is_free(folder):
        return
    if holds_run(folder):
        raise InputError(
            f"{folder} holds a run with its own evaluation; give --out another folder, such as one inside."
        )
    if not (folder / EVALUATION).is_file():
        raise InputError(f"{folder} is not empty and holds no evaluation; give --out a new or empty folder.")
    if not overwrite:
        raise InputError(f"{folder} already holds an evaluation; give --out another folder, or pass --overwrite.")


def make_folder(out: Path | None) -> Path:
    with writing():
        folder = _new_folder() if out is None else Path(out)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def create(config: TrainConfig, method: str, *, made_env_in_python: bool) -> Path:
    check_available(config)
    folder = make_folder(config.out)
    with writing():
        # Only what a run writes is removed: notes that the user keeps beside it stay.
        for name in (EVALUATION, EPISODES, TRANSCRIPTS, REPORT):
            (folder / name).unlink(missing_ok=True)
        for name in (MODEL, TENSORBOARD):
            if (folder / name).exists():
                shutil.rmtree(folder / name)
        settings = {name: value for name, value in asdict(config).items() if name not in ("out", "overwrite")}
        settings |= {"made_env_in_python": True} if made_env_in_python else {}
        _write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, "method": method, **settings})
        (folder / METRICS).write_bytes(b"")
    return folder


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}; give --out another place.") from error


def append_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    with (folder / METRICS).open("a", encoding="utf-8") as file:
        print(json.dumps(metrics), file=file)


def append_transcript(folder: Path, title: str, episode: Episode) -> None:
    lines = [f"===== {title}, task {episode.task_id}: {'success' if episode.success else 'failure'} ====="]
    for number, ((prompt, _), step) in enumerate(zip(decision_points(episode), episode.steps, strict=True), start=1):
        outcome = f"reward {step.reward:g}" + ("" if step.valid else ", invalid")
        # Indented, so that no prompt or reply can pass for a heading.
        lines += [
            f"Prompt {number}",
            indent(prompt, "    "),
            f"Reply {number} ({outcome})",
            indent(step.action, "    "),
        ]
    with (folder / TRANSCRIPTS).open("a", encoding="utf-8") as file:
        print(*lines, "", sep="\n", file=file)


def write_evaluation(
    folder: Path, summary: Mapping[str, Any], groups: Sequence[Group], sketch: Callable[[Episode], Any] | None = None
) -> None:
    (folder / EVALUATION).unlink(missing_ok=True)  # It is written last, so it never stands beside others' episodes.
    with (folder / EPISODES).open("w", encoding="utf-8") as file:
        for group in groups:
            for rollout, episode in enumerate(group.episodes):
                record = _episode_record(episode, rollout) | ({"sketch": sketch(episode)} if sketch else {})
                print(json.dumps(record, default=_as_json), file=file)
    _write_json(folder / EVALUATION, summary)


def holds_run(folder: Path) -> bool:
    # A Hugging Face model has a config.json too, but no metrics.
    return (
        (folder / CONFIG).is_file()
        and (folder / METRICS).is_file()
        and b'"format_version"' in (folder / CONFIG).read_bytes()
    )


def read_config(folder: Path) -> dict[str, Any]:
    with reading(folder / CONFIG) as path:
        config = json.loads(path.read_bytes())
        version, _ = config["format_version"], config["method"]
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}; upgrade tjpo-gym.")
    # A setting that is newer than the run has the default, under which runs behave as they did before it.
    return asdict(as_train_config(config)) | config


def as_train_config(stored: Mapping[str, Any]) -> TrainConfig:
    names = {field.name for field in fields(TrainConfig)}
    with reading(Path(CONFIG)):
        return TrainConfig(**{name: value for name, value in stored.items() if name in names})


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    with reading(folder / METRICS) as path:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def read_evaluation(folder: Path) -> dict[str, Any]:
    with reading(folder / EVALUATION) as path:
        return json.loads(path.read_bytes())


def read_groups(folder: Path) -> Iterator[Group]:
    return (group for group, _ in read_groups_with_sketches(folder))


def read_groups_with_sketches(folder: Path) -> Iterator[tuple[Group, list[Any]]]:
    episodes: list[Episode] = []
    sketches: list[Any] = []
    with reading(folder / EPISODES) as path, path.open("rb") as file:
        for record in map(json.loads, filter(bytes.strip, file)):
            if record.pop("rollout") == 0 and episodes:
                yield Group(episodes[0].task_id, tuple(episodes)), sketches
                episodes, sketches = [], []
            sketches.append(record.pop("sketch", None))
            episodes.append(Episode(**record | {"steps": tuple(Step(**step) for step in record["steps"])}))
        yield Group(episodes[0].task_id, tuple(episodes)), sketches


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or not as tjpo wrote it: {error!r}.") from error


def _episode_record(episode: Episode, rollout: int) -> dict[str, Any]:
    """The episode with the environment's own observations, of which the prompts can be made again."""

    def kept(info: Info) -> Info:
        return {key: value for key, value in info.items() if key not in _RECOMPUTABLE_INFO}

    return {
        "task_id": episode.task_id,
        "rollout": rollout,
        "success": episode.success,
        "initial_observation": raw_observation(episode.initial_observation, episode.initial_info),
        "initial_info": kept(episode.initial_info),
        "steps": [
            {
                "observation": raw_observation(step.observation, step.info),
                "action": step.action,
                "reward": step.reward,
                "info": kept(step.info),
            }
            for step in episode.steps
        ],
    }


def _sources(model: str | None) -> Iterator[Path]:
    """The model's folder and, if that holds an adapter, the folder of its base."""
    if model:
        yield Path(model)
        with suppress(OSError, ValueError, LookupError, TypeError):  # Loading it reports what is wrong with it.
            yield Path(json.loads(Path(model, "adapter_config.json").read_bytes())["base_model_name_or_path"])


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")).name)


def _is_free(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file; give --out the name of a folder.")
    return not folder.exists() or not any(folder.iterdir())


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, default=_as_json) + "\n", encoding="utf-8")


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
