"""The optional items that an environment may offer, and what stands in for each one that it lacks."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from tjpo_gym.errors import InputError, require_integer
from tjpo_gym.hashing import fingerprint
from tjpo_gym.records import Episode, Info, Step

DATASET_ENV = "tjpo_gym/Dataset-v0"
DEFAULT_MAX_STEPS = 50
# The keys of `info` that the wrappers add, and that can be made again.
WRAPPERS_KEYS = {"features", "descriptors", "anchor", "raw_observation", "prompt_cut"}
WRAPPERS_KEYS |= {"env_reward", "action_penalty", "reply_thought", "reply_message", "chat_request", "reply_rules"}

_CHANGEABLE = (list, dict, set, np.ndarray)


def optional_attribute(env: gymnasium.Env, name: str, default: Any = None) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else default


def system_prompt_of(env: gymnasium.Env) -> str:
    text = optional_attribute(env, "system_prompt")
    return text if isinstance(text, str) else ""


def tools_of(env: gymnasium.Env) -> list[dict[str, Any]] | None:
    """Return the schemas of the tools. An attribute of that name may also be something else, such as a dict."""
    tools = optional_attribute(env, "tools")
    return list(tools) if isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools) else None


def has_real_tools(env: gymnasium.Env) -> bool:
    """Say whether a call may act on the world, so that only a model may make one. Ask after a reset."""
    tools = optional_attribute(env, "tools")
    return isinstance(tools, list | tuple) and bool(tools) and not optional_attribute(env, "simulated_tools")


def is_dataset(env: gymnasium.Env) -> bool:
    """Say whether the user's reward functions judge the environment's replies, as for `tjpo_gym/Dataset-v0`."""
    return bool(optional_attribute(env, "has_reward_functions"))


def is_program(env: gymnasium.Env) -> bool:
    """Say whether the user's program makes the prompts, and gets each reply whole."""
    return bool(optional_attribute(env, "runs_a_program"))


def max_steps_of(env: gymnasium.Env) -> int:
    # An inner TimeLimit keeps its limit under this name, whether it came from the registry or from a factory.
    steps = optional_attribute(env, "max_steps") or optional_attribute(env, "_max_episode_steps", DEFAULT_MAX_STEPS)
    require_integer("the environment's max_steps", steps, 1)
    return int(steps)


class StepLimit(TimeLimit):
    """Cuts episodes at the environment's `max_steps`, which may differ from task to task."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env, max_steps_of(env))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        start = super().reset(seed=seed, options=options)
        self._max_episode_steps = max_steps_of(self.env)
        return start


def snapshot(info: Info) -> Info:
    """Copy `info`, so that it stays as it is when the environment refills its dict, or a list or an array in it."""
    return {
        key: deepcopy(value) if isinstance(value, _CHANGEABLE) and key not in WRAPPERS_KEYS else value
        for key, value in info.items()
    }


def sketch_of(sketch: Callable[[Episode], Any], episode: Episode) -> dict[str, Any]:
    drawing = sketch(episode)
    if not isinstance(drawing, dict):
        raise InputError(
            f'sketch() must give a dict, such as {{"chain": [...]}}; for task {episode.task_id!r} it gave {drawing!r}.'
        )
    return drawing


def raw_observation(observation: Any, info: Info) -> Any:
    """Return the environment's own observation, also where `HistoryPrompt` has made a prompt of it."""
    return info.get("raw_observation", observation)


def state_of(observation: Any, info: Info) -> str:
    return as_text(info["state_key"] if "state_key" in info else raw_observation(observation, info))


def task_of(first_observation: Any, info: Info) -> str:
    return str(info["task_id"]) if "task_id" in info else as_text(raw_observation(first_observation, info))


def identity_of_task(episode: Episode) -> tuple[str, ...]:
    """Return what is equal for two episodes of the same task, also where seeds or ids differ."""
    if "task_key" in episode.initial_info:
        return (as_text(episode.initial_info["task_key"]),)
    return episode.task_id, state_of(episode.initial_observation, episode.initial_info)


def is_hindered(episode: Episode) -> bool:
    """Say whether an episode was played with something forbidden or down."""
    return str(episode.initial_info.get("intervention")) in ("constraint", "disruption")


def require_task(task_id: str, first_observation: Any, info: Info) -> None:
    started = task_of(first_observation, info)
    if started != task_id:
        raise InputError(
            f"task {task_id!r} was asked for and the environment started {started!r}; "
            'make reset() follow options["task_id"] and report it in info["task_id"].'
        )


def is_success(reward: float, terminated: bool, info: Info) -> bool:
    """Say whether a step wins: by `info["is_success"]`, or else by ending the episode with a positive reward."""
    return as_flag('info["is_success"]', info.get("is_success"), default=terminated and reward > 0)


def is_valid(info: Info) -> bool:
    """Say whether the environment accepted the last command."""
    return as_flag('info["action_valid"]', info.get("action_valid"), default=True)


def as_flag(name: str, value: Any, *, default: bool = False) -> bool:
    """Read true, false, 1 or 0, and None as the `default`. NaN and "false" are refused, as they would count as true."""
    if type(value) is not bool and value is not None and not (np.size(value) == 1 and value in (0, 1)):
        raise InputError(f"{name} must be True, False, 1 or 0; the environment gave {value!r}.")
    return bool(default if value is None else value)


def listed_actions(info: Info) -> tuple[str, ...]:
    """Return the admissible actions, or none where the environment lists none, as it may when an episode ends."""
    commands = info.get("admissible_actions")
    return () if commands is None else tuple(commands)


def admissible_actions(info: Info) -> tuple[str, ...]:
    commands = listed_actions(info)
    if not commands:
        raise InputError(
            'this policy chooses among info["admissible_actions"], and the environment gave none; put a tuple of the '
            "legal commands there in reset() and step(), and end the episode in a state that has none; or use "
            "--replies free."
        )
    return commands


def as_text(value: Any) -> str:
    """Turn a value into text that tells it from others, and that can be read if it is text or a whole number."""
    if type(value) is str:
        return value
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
    return str(value) if isinstance(value, str | int) else fingerprint(value)


def without_wrappers(episode: Episode) -> Episode:
    """Put the environment's own observations and commands in place of prompts and replies, and drop unparsed ones."""
    steps = []
    for step in episode.steps:
        if not (step.valid or as_text(step.command)):
            continue
        said = {"reply": step.reply, "thought": step.thought}
        if len(step.results) == 1:
            observation = raw_observation(step.observation, step.info)
            steps.append(Step(observation, step.command, step.reward, step.info, **said))
            continue
        for result in step.results:  # The environment took them in turn.
            info = step.info | {"action": result.command, "action_valid": result.valid, "tool_results": ()}
            steps.append(Step(result.observation, result.command, result.reward, info, **said))
            said = {}
    first = raw_observation(episode.initial_observation, episode.initial_info)
    return Episode(episode.task_id, first, episode.initial_info, steps, episode.success)
