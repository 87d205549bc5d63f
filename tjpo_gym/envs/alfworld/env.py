"""The Gymnasium environment `tjpo_gym/ALFWorld-v0`."""

import os
from collections.abc import Callable, Sequence, Set
from typing import Any

import gymnasium

from tjpo_gym.envs.alfworld import games
from tjpo_gym.envs.alfworld.descriptors import ActionTypes, Locations
from tjpo_gym.envs.alfworld.expert import Expert, read_errand
from tjpo_gym.envs.alfworld.fast_engine import FastEngine
from tjpo_gym.envs.alfworld.games import Engine
from tjpo_gym.envs.alfworld.interventions import list_cases
from tjpo_gym.envs.alfworld.notebook import Notebook
from tjpo_gym.envs.alfworld.textworld_engine import TextWorldEngine
from tjpo_gym.errors import InputError, require_choice, require_integer
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Episode, Info, InterventionCase
from tjpo_gym.spaces import String

_WIN_REWARD = 10.0
_ENGINES: dict[str, Callable[[], Engine]] = {"fast": FastEngine, "textworld": TextWorldEngine}


class ALFWorldEnv(gymnasium.Env[str, str]):
    """Household tasks, played by text commands.

    Args:
        split: "train", "valid_train", "valid_seen", "valid_unseen", or "valid" for the last two together.
        data_dir: The folder that holds `json_2.1.1`. By default `$ALFWORLD_DATA`, then `~/.cache/alfworld`.
        engine: "fast", or "textworld" for the stock one. They play alike.
        task_types: Play only games of this type or these types, named as their folders begin.
        max_steps: The commands after which an episode is truncated.
        expert: "random" searches in a random order. "fixed" plays each task in one way.
        render_mode: "ansi" for the last observation.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012
    rules = "You are doing a task in a household, by text commands. You can carry one thing at a time."
    categories = ("task_type",)

    def __init__(
        self,
        *,
        split: str = "train",
        data_dir: str | os.PathLike[str] | None = None,
        engine: str = "fast",
        task_types: str | Sequence[str] | None = None,
        max_steps: int = 50,
        expert: str = "random",
        render_mode: str | None = None,
    ) -> None:
        require_choice("split", split, games.SPLITS)
        require_choice("engine", engine, _ENGINES)
        require_integer("max_steps", max_steps, 1)
        require_choice("render_mode", render_mode, (None, *self.metadata["render_modes"]))
        require_choice("expert", expert, ("random", "fixed"))
        self._engine = _ENGINES[engine]()
        self._is_expert_fixed = expert == "fixed"
        self._folder, self.task_ids, self.skipped = games.find_games(data_dir, split, _checked_types(task_types))
        self.split = split
        self.max_steps = max_steps
        self.render_mode = render_mode
        self.observation_space = String()
        self.action_space = String(examples=("look", "inventory"))
        self.descriptors = {"action": ActionTypes(), "location": Locations()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        super().reset(seed=seed)
        task_id = (options or {}).get("task_id")
        if task_id is None:
            task_id = self.task_ids[self.np_random.integers(len(self.task_ids))]
        elif task_id not in self.task_ids:
            raise InputError(
                f"task_id {task_id!r} is not a playable game in {self._folder} with these settings; "
                f"take one from task_ids, such as {self.task_ids[0]!r}."
            )
        self._task_id = task_id
        self._file = games.game_file(self._folder, task_id)
        self._view = self._engine.start(self._file)
        self._notes = Notebook(self._view.observation, self._view.commands)
        self._steps = 0
        self._won = False
        return self._view.observation, self._info(action_valid=True)

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        command = action.strip() if isinstance(action, str) else ""
        valid = command in self._view.commands
        reward = 0.0
        # A finished episode stands still, where the stock engine would pay for the win again.
        if not self._won and self._steps < self.max_steps:
            self._view = self._engine.step(command)
            if valid:
                self._notes.record(command, self._view.observation, self._view.commands)
            self._steps = self._steps + 1
            self._won = self._view.won
            reward = _WIN_REWARD * self._won
        truncated = not self._won and self._steps >= self.max_steps
        return self._view.observation, reward, self._won, truncated, self._info(action_valid=valid)

    def expert_action(self, avoid: Set[str] = frozenset()) -> str:
        """Return the next command of a player who searches the likely places, and gives no command in `avoid`."""
        notes = self._notes.without({command.removeprefix("go to ") for command in avoid}) if avoid else self._notes
        commands = [command for command in self._view.commands if command not in avoid]
        rng = None if self._is_expert_fixed else self.np_random
        return Expert(read_errand(self._file), notes, commands, rng).command()

    def intervention_cases(self) -> list[InterventionCase]:
        """List two cases for each game whose target is in two types of receptacle: one without each type."""
        return list(list_cases(tuple((task, games.game_file(self._folder, task)) for task in self.task_ids)))

    @staticmethod
    def sketch(episode: Episode) -> dict[str, Any]:
        """List, for the report, the places that were gone to, each with what was done there."""
        stops: list[list[str]] = []
        for step in episode.steps:
            verb = step.command.partition(" ")[0]
            if step.valid and verb == "go":
                stops.append([step.command.removeprefix("go to ")])
            elif step.valid and stops:
                stops[-1].append(verb)
        return {"chain": [f"{place}: {', '.join(verbs)}" if verbs else place for place, *verbs in stops]}

    def render(self) -> Any:
        return self._view.observation if self.render_mode else None

    def close(self) -> None:
        self._engine.close()

    def _info(self, *, action_valid: bool) -> Info:
        return {
            "task": self._notes.task,
            "task_id": self._task_id,
            "task_type": games.task_type_of(self._task_id),
            "is_success": self._won,
            "action_valid": action_valid,
            "admissible_actions": self._view.commands,
            "state_key": fingerprint([self._task_id, sorted(self._view.changes)]),
            "is_lookup": False,  # Looking and examining show nothing that going there has not shown.
            "notes": str(self._notes),
        }


def _checked_types(task_types: Any) -> tuple[str, ...] | None:
    if task_types is None:
        return None
    names = tuple(task_types) if isinstance(task_types, list | tuple) and task_types else (task_types,)
    for name in names:
        require_choice("each of task_types", name, games.TASK_TYPES)
    return names
