"""The Gymnasium environment `tjpo_gym/Sokoban-v0`."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from tjpo_gym.envs.sokoban import drawing
from tjpo_gym.envs.sokoban.descriptors import Direction, Spatial
from tjpo_gym.envs.sokoban.levels import LevelSource, draw_level, list_levels
from tjpo_gym.envs.sokoban.rules import MOVES, Level, read_move
from tjpo_gym.envs.sokoban.solver import solve
from tjpo_gym.errors import InputError, require_choice, require_integer
from tjpo_gym.records import Episode, Info
from tjpo_gym.spaces import String

_STEP_REWARD, _BOX_REWARD, _WIN_REWARD = -0.1, 1.0, 10.0
_TEST_LEVELS = 512
_COMMANDS = tuple(MOVES)


class SokobanEnv(gymnasium.Env[str, str]):
    """Push every box onto a target, with gym-sokoban's levels, rules and rewards.

    Args:
        size: The side of the board, or its height and width, walls included.
        boxes: The number of boxes.
        split: "train" or "test". No level is in both.
        num_levels: Play a fixed list of at most this many levels. By default "test" lists 512 and "train" is endless.
        max_steps: By default 3 x (longest side - 1) x boxes, which is 15 on the default board.
        min_solution_length, max_solution_length: Limits on the moves in a level's shortest solution.
        min_solutions, max_solutions: Limits on the number of its shortest solutions.
        outer_wall: Whether the observation shows the wall around the board: 20 of the default board's 36 cells.
        render_mode: "ansi" for XSB characters, or "rgb_array".
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    rules = (
        "You are playing Sokoban. Walk into a box to push it one cell. You cannot pull a box, push two at once, "
        f"or pass through a wall.\nSymbols: {drawing.LEGEND}."
    )
    categories = ("solution_length",)

    def __init__(
        self,
        *,
        size: int | Sequence[int] = 6,
        boxes: int = 1,
        split: str = "train",
        num_levels: int | None = None,
        max_steps: int | None = None,
        min_solution_length: int = 1,
        max_solution_length: int | None = None,
        min_solutions: int = 1,
        max_solutions: int | None = None,
        outer_wall: bool = True,
        render_mode: str | None = None,
    ) -> None:
        sides: Any = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        self._source = LevelSource(
            height=sides[0],
            width=sides[1],
            boxes=boxes,
            split=split,
            min_solution_length=min_solution_length,
            max_solution_length=max_solution_length,
            min_solutions=min_solutions,
            max_solutions=max_solutions,
        )
        for name, value in (("num_levels", num_levels), ("max_steps", max_steps)):
            if value is not None:
                require_integer(name, value, 1)
        require_choice("outer_wall", outer_wall, (True, False))
        require_choice("render_mode", render_mode, (None, *self.metadata["render_modes"]))
        self._num_levels = num_levels or (_TEST_LEVELS if split == "test" else None)
        self._outer_wall = outer_wall
        self.split = split
        self.max_steps = max_steps or 3 * (max(sides) - 1) * boxes
        self.render_mode = render_mode
        self.observation_space = String()
        self.action_space = String(examples=_COMMANDS)
        self.descriptors = {"direction": Direction(), "spatial": Spatial(*sides)}

    @property
    def task_ids(self) -> tuple[str, ...]:
        """The fixed list of levels. An id is the level itself, on one line."""
        if self._num_levels is None:
            raise AttributeError("the train split is endless and has no task_ids; pass num_levels to fix a list.")
        return tuple(list_levels(self._source, self._num_levels))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        super().reset(seed=seed)
        task_id = (options or {}).get("task_id")
        self._level = self._draw_level() if task_id is None else self._find_level(task_id)
        self._task_id = drawing.board_id(self._level)
        self._solutions = self._plan = solve(self._level)
        self._steps = 0
        return self._observe(action_valid=True)

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        room, before = self._level
        move = read_move(action) if isinstance(action, str) else None
        reward = 0.0
        # A finished episode stands still, so that a vector environment without autoreset cannot win it twice.
        if not room.is_solved(before) and self._steps < self.max_steps:
            after = room.move(before, move) if move else before
            placed = len(after.boxes & room.targets) - len(before.boxes & room.targets)
            reward = _STEP_REWARD + _BOX_REWARD * placed + _WIN_REWARD * room.is_solved(after)
            self._level = Level(room, after)
            self._steps += 1
        observation, info = self._observe(action_valid=move is not None)
        solved = info["is_success"]
        return observation, reward, solved, not solved and self._steps >= self.max_steps, info

    def expert_action(self) -> str:
        """A random one of the moves that begin a shortest solution; any move if the solver finds none."""
        position = self._level.position
        if self._plan is None or position not in self._plan.best_moves:
            self._plan = solve(self._level)
        moves = self._plan.best_moves.get(position, _COMMANDS) if self._plan else _COMMANDS
        return moves[self.np_random.integers(len(moves))]

    @staticmethod
    def sketch(episode: Episode) -> dict[str, Any]:
        """The board at the start, and the cells on which the player stood."""
        infos = [episode.initial_info, *(step.info for step in episode.steps)]
        grid = infos[0]["state_key"].translate(drawing.SKETCH_SYMBOLS).split("|")
        return {"grid": grid, "path": [info["player"] for info in infos]}

    def render(self) -> Any:
        if self.render_mode == "ansi":
            return "\n".join(drawing.xsb_rows(self._level))
        return drawing.picture(self._level) if self.render_mode == "rgb_array" else None

    def _draw_level(self) -> Level:
        if self._num_levels is None:
            return draw_level(self._source, int(self.np_random.integers(2**63)))
        task_ids = self.task_ids
        return self._find_level(task_ids[self.np_random.integers(len(task_ids))])

    def _find_level(self, task_id: str) -> Level:
        level = drawing.level_from_id(str(task_id))
        if level is None or not self._source.accepts(level):
            raise InputError(
                f"task_id {task_id!r} is not a {self.split} level with these settings; "
                'take one from task_ids or from info["task_id"].'
            )
        return level

    def _observe(self, *, action_valid: bool) -> tuple[str, Info]:
        room, position = self._level
        return drawing.observation_text(self._level, self._outer_wall), {
            "task": "Push every box onto a target.",
            "task_id": self._task_id,
            "is_success": room.is_solved(position),
            "action_valid": action_valid,
            "admissible_actions": _COMMANDS,
            "state_key": drawing.board_id(self._level),
            "player": position.player,
            "solution_length": self._solutions.length if self._solutions else -1,
            "shortest_solutions": self._solutions.count if self._solutions else -1,
        }
