"""The records that environments, policies, the runner and the trainer exchange."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Info = dict[str, Any]
Tools = Sequence[dict[str, Any]]  # JSON schemas, as chat templates take them.


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's call of a tool. A result names its call by `id`."""

    name: str
    arguments: dict[str, Any] = field(hash=False)
    id: str = ""

    @classmethod
    def from_json(cls, value: Any) -> "ToolCall":
        """Read `{"name": ..., "arguments": ...}`, or raise ValueError. The arguments may be JSON text, or absent."""
        match value:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
                return cls(name, given)
            case {"name": str(name), "arguments": str(text)}:
                return cls.from_json({"name": name, "arguments": json.loads(text or "{}")})
            case {"name": str(name), **rest} if rest.keys() <= {"id"}:
                return cls(name, {})
        raise ValueError(f"{value!r:.100} is no tool call")

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}

    @property
    def command(self) -> str:
        """The call as an environment gets it, in the one spelling that all equal calls have."""
        return json.dumps(self.as_json(), sort_keys=True, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a chat. A tool's result has the `name` of the tool and the id of its call."""

    role: str
    content: str = ""
    thought: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    name: str = ""
    tool_call_id: str = ""

    def as_json(self) -> dict[str, Any]:
        """Write the message as chat templates take it."""
        calls = [
            {"type": "function", "function": call.as_json()} | ({"id": call.id} if call.id else {})
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.thought, "tool_calls": calls}
        optional |= {"name": self.name, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": self.content} | {key: value for key, value in optional.items() if value}


class ReplyRules(NamedTuple):
    """What a chat request asks of its reply. A policy finds them in `info["reply_rules"]`."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    call: str | None = None  # The tool that the reply must call. The empty string stands for any.


class CountedText(str):
    """The text of a reply under `ReplyRules`, with what the answer to its request says of it."""

    prompt_tokens = 0
    reply_tokens = 0
    is_cut = False


class Result(NamedTuple):
    """What came of one command of a reply."""

    command: str
    observation: Any
    reward: float
    valid: bool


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
        valid = self.info.get("action_valid")
        return valid is None or bool(valid)

    @property
    def results(self) -> Sequence[Result]:
        """The step's commands with what came of each. Only a reply with several tool calls has more than one."""
        return self.info.get("tool_results") or (Result(self.command, self.observation, self.reward, self.valid),)

    @property
    def env_reward(self) -> float:
        """The reward before `ParseAction` took the `penalty` off."""
        return self.info.get("env_reward", self.reward)

    @property
    def penalty(self) -> float:
        return self.info.get("action_penalty", 0.0)


@dataclass(frozen=True, slots=True)
class Episode:
    """One attempt at a task. In an evaluation, a good one has its `strategy` and its number of `wasted_steps`."""

    task_id: str
    initial_observation: Any
    initial_info: Info
    steps: Sequence[Step]
    success: bool
    strategy: str | None = field(default=None, compare=False, kw_only=True)
    wasted_steps: int = field(default=0, compare=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Group:
    """Several attempts at the same task. `unscored` more were played, and left out because their reward was None."""

    task_id: str
    episodes: Sequence[Episode]
    unscored: int = field(default=0, kw_only=True)


class ScoredGroup(NamedTuple):
    """A group as the trainer has scored it. The steps of all its episodes are end to end."""

    group: Group
    descriptors: np.ndarray  # (episodes, axes)
    advantages: np.ndarray  # (steps,)
    terms: dict[str, np.ndarray]  # The weighted parts of the advantages, for the metrics.
    strategies: Sequence[str | None] = ()  # Of each good episode, if the credit has found them.

    @property
    def teaches(self) -> bool:
        return bool(self.advantages.any())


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
    advance: Callable[[], None] | None = None  # For an engine without a thread of its own: samples until one is done.


@dataclass(frozen=True, slots=True, kw_only=True)
class InterventionCase:
    """A task in which one strategy is forbidden or blocked."""

    task_id: str
    blocked: str  # A name for that strategy.
    request: str  # A sentence that asks the agent to do without it.
    commands: frozenset[str]  # Those that take it. A tool's name stands for all its calls, and `go ...` for a verb.
    plan: tuple[str, ...]  # Commands that win without them.
    seed: int | None = None  # That of the reset, for a task that has no id of its own.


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
