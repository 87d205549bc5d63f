"""The records that environments, policies, the runner and the trainer exchange."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Info = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Step:
    """An action, and the observation, reward and `info` that followed it. `extra` is that of the policy's reply.

    Under `ParseAction`, `reply` is the whole reply that the action came in, and `thought` its reasoning.
    """

    observation: Any
    action: Any
    reward: float
    info: Info
    reply: str = field(default="", kw_only=True)
    thought: str = field(default="", kw_only=True)
    extra: Any = field(default=None, repr=False, compare=False, kw_only=True)

    @property
    def command(self) -> Any:
        """What the environment was given: `action`, or the command that `ParseAction` took out of it."""
        return self.info.get("action", self.action)

    @property
    def valid(self) -> bool:
        """False if the reply did not parse or the environment rejected the command."""
        return (valid := self.info.get("action_valid")) is None or bool(valid)


@dataclass(frozen=True, slots=True)
class Episode:
    """One attempt at a task."""

    task_id: str
    initial_observation: Any
    initial_info: Info
    steps: Sequence[Step]
    success: bool


@dataclass(frozen=True, slots=True)
class Group:
    """Several attempts at the same task. `unscored` more were played, and left out because their reward was None."""

    task_id: str
    episodes: Sequence[Episode]
    unscored: int = field(default=0, kw_only=True)


@dataclass(frozen=True, slots=True)
class Turn:
    """What a policy has when it acts. `rng` is the episode's own random stream."""

    observation: Any
    info: Info
    rng: np.random.Generator


@dataclass(frozen=True, slots=True)
class Reply:
    """A policy's action, and anything that it wants kept with the step. `tokens` are the ids that it sampled."""

    text: str
    extra: Any = None
    tokens: Sequence[int] | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class PendingReply:
    """Stands for a reply that an engine is still sampling. `to_reply` makes it of the future's result."""

    future: Future[Any]
    to_reply: Callable[[Any], Reply]


@dataclass(frozen=True, slots=True, kw_only=True)
class InterventionCase:
    """A task in which one of the ways to solve it is forbidden or blocked."""

    task_id: str
    blocked: str  # A name for that way.
    request: str  # A sentence that asks the agent to do without it.
    commands: frozenset[str]  # Those that take it. A tool's name stands for all calls to it.
    plan: tuple[str, ...]  # Commands that win without them.


class Unscored(NamedTuple):
    """An episode that waits for its reward: the environment's own account of it, and each step's sampled tokens."""

    transcript: Any
    tokens: Sequence[Sequence[int] | None]


class Score(NamedTuple):
    """An episode's reward, and what to add to the `info` of its last step."""

    reward: float
    info: Info


@dataclass
class TrainerState:
    """How far training has come, in iterations, under the names by which a reward function reads it in TRL."""

    global_step: int = 0
    max_steps: int = 1


Policy = Callable[[Sequence[Turn]], Sequence[Reply]]
Estimator = Callable[[Group], Sequence[Sequence[float] | np.ndarray]]  # Step advantages for each episode.


def decision_points(episode: Episode) -> list[tuple[Any, Info]]:
    """List, for each step, the observation and `info` that came before its action."""
    seen = [(episode.initial_observation, episode.initial_info), *((s.observation, s.info) for s in episode.steps)]
    return seen[:-1]
