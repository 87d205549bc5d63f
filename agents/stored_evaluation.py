"""An evaluation on disk: its figures in eval.json, and its episodes in episodes.jsonl."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tjpo_gym.agents.files import as_json, atomically, read_json, reading, write_json
from tjpo_gym.agents.run_folder import EPISODES, EVALUATION
from tjpo_gym.conventions import WRAPPERS_KEYS, raw_observation, sketch_of
from tjpo_gym.records import Episode, Group, Info, Step


def write_evaluation(
    folder: Path, summary: Mapping[str, Any], groups: Sequence[Group], sketch: Callable[[Episode], Any] | None = None
) -> None:
    (folder / EVALUATION).unlink(missing_ok=True)  # It is written last, so it never stands beside others' episodes.
    with atomically(folder / EPISODES) as partial, partial.open("w", encoding="utf-8") as file:
        for group in groups:
            for rollout, episode in enumerate(group.episodes):
                record = _episode_record(episode, rollout) | ({"sketch": sketch_of(sketch, episode)} if sketch else {})
                print(as_json(record), file=file)
    write_json(folder / EVALUATION, summary)


def read_evaluation(folder: Path) -> dict[str, Any]:
    return read_json(folder / EVALUATION)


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


def _episode_record(episode: Episode, rollout: int) -> dict[str, Any]:
    """The episode with the environment's own observations, of which the prompts can be made again."""

    def kept(info: Info) -> Info:
        return {key: value for key, value in info.items() if key not in WRAPPERS_KEYS}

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
