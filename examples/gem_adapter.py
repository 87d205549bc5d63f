"""GEM's games as Gymnasium environments. Other Gym-like text environments need much the same.

pip install gem-llm
tjpo check gem_adapter:GuessTheNumber-v0
tjpo train tiny --env gem_adapter:GuessTheNumber-v0
tjpo train llm --env gem_adapter:Gem-v0 --env-kwargs game=game:Wordle-v0-easy
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import Any

import gem
import gymnasium
import numpy as np
from gem.utils.constants import LanguageGameReward

from tjpo_gym.spaces import String

_REJECTED = (LanguageGameReward.invalid_action_reward, LanguageGameReward.format_error_reward)
_LONGEST_GAME = 200


class GemGame(gymnasium.Env[str, str]):
    """A command is what GEM wants inside its box. With a list of `commands`, decoding can be constrained."""

    rules = r"Where the game asks for \boxed{...}, give only what goes inside the box."

    def __init__(self, game: str, commands: Sequence[str] = (), **game_kwargs: Any) -> None:
        self.observation_space, self.action_space = String(), String(examples=commands or ("",))
        self._offer = {"admissible_actions": tuple(commands)} if commands else {}
        self._generators = random.getstate(), np.random.get_state()  # noqa: NPY002
        with self._own_generators():
            self._game = gem.make(game, **game_kwargs)
        self.max_steps = _LONGEST_GAME  # GEM's games count their own turns.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        game_seed = int(self.np_random.integers(2**32))  # GEM takes neither NumPy's integers nor options.
        with self._own_generators():
            text, info = self._game.reset(seed=game_seed)
        # A game's secret is not in its first observation, so only the seed can name the task.
        self._task = {"task_id": f"game {game_seed}"}
        return _with_board(text, info), self._task | self._offer | {"is_success": False, "action_valid": True}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        with self._own_generators():
            text, reward, terminated, truncated, info = self._game.step(rf"\boxed{{{action}}}")
        # GEM ends a time-out with both flags, and may pay for how near the player came.
        terminated = terminated and not truncated
        won = terminated and reward >= LanguageGameReward.success_reward
        outcome = {"is_success": won, "action_valid": reward not in _REJECTED}
        return _with_board(text, info), float(reward), terminated, truncated, self._task | self._offer | outcome

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """GEM seeds and draws from the global generators, so copies played in turn would disturb each other."""
        self._swap_generators()
        try:
            yield
        finally:
            self._swap_generators()

    def _swap_generators(self) -> None:
        (of_python, of_numpy), self._generators = self._generators, (random.getstate(), np.random.get_state())  # noqa: NPY002
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002


def _with_board(text: str, info: dict[str, Any]) -> str:
    return f"{text.strip()}\n{info.get('suffix', '')}".strip()


gymnasium.register("Gem-v0", GemGame)
gymnasium.register(
    "GuessTheNumber-v0",
    GemGame,
    kwargs={"game": "game:GuessTheNumber-v0-easy", "commands": [str(number) for number in range(1, 11)]},
)
gymnasium.register(
    "TowerOfHanoi-v0",
    GemGame,
    kwargs={"game": "game:TowerofHanoi-v0-easy", "commands": [" ".join(pair) for pair in permutations("ABC", 2)]},
)
