"""What the environment needs from an engine."""

from collections.abc import Set
from typing import NamedTuple, Protocol

from tjpo_gym.envs.alfworld.games import GameFile
from tjpo_gym.envs.alfworld.pddl import Fact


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
