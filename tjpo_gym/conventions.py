"""The optional items that an environment may offer, and what stands in for each one that it lacks."""

from typing import Any

import gymnasium

from tjpo_gym.errors import InputError
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Info

ACTION_START, ACTION_END = "<action>", "</action>"


def format_reply(command: str) -> str:
    """The shortest reply from which `ParseAction` takes `command`."""
    return f"{ACTION_START}{command}{ACTION_END}"


def command_in(reply: str) -> str:
    """The last complete action outside of thoughts, or nothing."""
    # Plain splitting takes linear time on any reply, which a lazy regular expression does not.
    *with_thoughts, rest = reply.split("</think>")
    if with_thoughts and "<think>" not in with_thoughts[0]:  # A chat template may open the thought for the model.
        del with_thoughts[0]
    spoken = "".join(part.partition("<think>")[0] for part in [*with_thoughts, rest])
    _, opened, command = spoken.rpartition(ACTION_END)[0].rpartition(ACTION_START)
    return command.partition(ACTION_END)[0].strip() if opened else ""


def optional_attribute(env: gymnasium.Env, name: str, default: Any = None) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else default


def raw_observation(observation: Any, info: Info) -> Any:
    """The environment's own observation, also where `HistoryPrompt` has made a prompt of it."""
    return info.get("raw_observation", observation)


def state_of(observation: Any, info: Info) -> str:
    return info["state_key"] if "state_key" in info else _as_text(raw_observation(observation, info))


def task_of(first_observation: Any, info: Info) -> str:
    return str(info["task_id"]) if "task_id" in info else _as_text(raw_observation(first_observation, info))


def is_success(reward: float, terminated: bool, truncated: bool, info: Info) -> bool:
    return bool(info.get("is_success", terminated and not truncated and reward > 0))


def admissible_actions(info: Info) -> tuple[str, ...]:
    commands = tuple(info.get("admissible_actions", ()))
    if not commands:
        raise InputError(
            'this policy chooses among info["admissible_actions"], and the environment gave none; '
            "put a tuple of the legal commands there in reset() and step()."
        )
    return commands


def _as_text(observation: Any) -> str:
    return observation if isinstance(observation, str) else fingerprint(observation)
