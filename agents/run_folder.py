"""The files of a run."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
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
TRANSCRIPTS, TENSORBOARD = "transcripts.txt", "tensorboard"

_RECOMPUTABLE_INFO = ("features", "descriptors", "anchor", "raw_observation")


def check_available(config: TrainConfig) -> None:
    """Refuse a folder that holds anything, unless it holds a run and the user asked to replace that."""
    if config.out is None:
        return
    folder = Path(config.out)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file; give --out the name of a folder.")
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not _holds_run(folder):
        raise InputError(f"{folder} is not empty and holds no run; give --out a new or empty folder.")
    if not config.overwrite:
        raise InputError(f"{folder} already holds a run; give --out another folder, or pass --overwrite to replace it.")
    if any(source.resolve().is_relative_to((folder / MODEL).resolve()) for source in _sources(config.model)):
        raise InputError(
            f"replacing {folder} would delete the model that this run starts from; give --out another folder."
        )


def create(config: TrainConfig, method: str) -> Path:
    check_available(config)
    try:
        folder = _new_folder() if config.out is None else Path(config.out)
        folder.mkdir(parents=True, exist_ok=True)
        # Only what a run writes is removed: notes that the user keeps beside it stay.
        for name in (EVALUATION, EPISODES, TRANSCRIPTS):
            (folder / name).unlink(missing_ok=True)
        for name in (MODEL, TENSORBOARD):
            if (folder / name).exists():
                shutil.rmtree(folder / name)
        settings = {name: value for name, value in asdict(config).items() if name not in ("out", "overwrite")}
        _write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, "method": method, **settings})
        (folder / METRICS).write_bytes(b"")
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}; give --out another folder.") from error
    return folder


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


def write_evaluation(folder: Path, summary: Mapping[str, Any], groups: Sequence[Group]) -> None:
    with (folder / EPISODES).open("w", encoding="utf-8") as file:
        for group in groups:
            for rollout, episode in enumerate(group.episodes):
                print(json.dumps(_episode_record(episode, rollout), default=_as_json), file=file)
    _write_json(folder / EVALUATION, summary)


def read_evaluation(folder: Path) -> dict[str, Any]:
    return json.loads((folder / EVALUATION).read_bytes())


def read_groups(folder: Path) -> Iterator[Group]:
    episodes: list[Episode] = []
    with (folder / EPISODES).open("rb") as file:
        for record in map(json.loads, file):
            if record.pop("rollout") == 0 and episodes:
                yield Group(episodes[0].task_id, tuple(episodes))
                episodes = []
            episodes.append(Episode(**record | {"steps": tuple(Step(**step) for step in record["steps"])}))
    yield Group(episodes[0].task_id, tuple(episodes))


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


def _holds_run(folder: Path) -> bool:
    # A Hugging Face model has a config.json too, but no metrics.
    return (
        (folder / CONFIG).is_file()
        and (folder / METRICS).is_file()
        and b'"format_version"' in (folder / CONFIG).read_bytes()
    )


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, default=_as_json) + "\n", encoding="utf-8")


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
