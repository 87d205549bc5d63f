"""The Gymnasium environment `tjpo_gym/Dataset-v0`: prompts, a reward function, and Python functions as tools."""

import asyncio
import inspect
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from numbers import Real
from typing import Any

import gymnasium
from pydantic import PydanticUserError, TypeAdapter

from tjpo_gym.contract.conventions import as_the_environment_saw
from tjpo_gym.contract.descriptor_names import import_attribute
from tjpo_gym.contract.replies import as_call, split_thought
from tjpo_gym.envs.dataset_rows import Row, load_rows
from tjpo_gym.errors import InputError, require_choice, require_integer, require_number
from tjpo_gym.records import Episode, Info
from tjpo_gym.spaces import String
from tjpo_gym.text import encodable


class DatasetEnv(gymnasium.Env[str, str]):
    """Poses a row's prompt. A tool call gets its result, and any other text is the answer, which ends the episode.

    Args:
        data: A JSONL, JSON, CSV, TSV or Parquet file, a name on the Hugging Face hub, or a sequence of dicts. Each row
            has a `prompt`, which is a string or a list of messages that ends with the user's.
        reward: A function as TRL takes them, `f(prompts, completions, **columns)`, or several, which are added up.
        tools: Python functions with type annotations. Both may also be given as `module:attribute`.
        split: "train", "test" or "all". One prompt in five is a test prompt, unless the hub's set has both splits.
        success_reward: The least reward that counts as a success.
        max_steps: The replies after which an episode is truncated, with no reward. By default 8, or 1 with no tools.
    """

    def __init__(
        self,
        *,
        data: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None = None,
        reward: Any = None,
        tools: Any = (),
        split: str = "train",
        success_reward: float = 1.0,
        max_steps: int | None = None,
    ) -> None:
        if data is None or reward is None:
            raise InputError(
                "a dataset needs both its data and a reward function: --dataset FILE --reward module:name."
            )
        require_choice("split", split, ("train", "test", "all"))
        self._rewards, self._tools = _functions("reward", reward), {_name(f): f for f in _functions("tools", tools)}
        self.tools = [_schema(function) for function in self._tools.values()]
        self._rows, lacking = load_rows(data, split)
        self.task_ids = tuple(self._rows)
        self.split, self._success_reward = split, success_reward
        self.max_steps = (8 if self._tools else 1) if max_steps is None else max_steps
        require_integer("max_steps", self.max_steps, 1)
        require_number("success_reward", success_reward, -math.inf)
        # For `completion_ids`. A run puts its tokenizer here, in place of bytes.
        self._encode_completion: Callable[[str], Sequence[int]] = lambda text: encodable(text).encode()
        for function in self._rewards:
            _arguments_for(function, self._columns(self._rows[self.task_ids[0]], [{"content": ""}]))
            # Of several functions, each may be for some rows only, and gets None for the others.
            for name in lacking.keys() & _required(function) if len(self._rewards) == 1 else ():
                raise InputError(f"{lacking[name]}: the reward function {_name(function)} needs the column {name!r}.")
        self.observation_space, self.action_space = String(), String(examples=("I do not know.",))
        self.last_reply = ("", "")  # The whole reply and its thought, which `ParseAction` sets.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        super().reset(seed=seed)
        self._task_id = (options or {}).get("task_id") or self.task_ids[self.np_random.integers(len(self.task_ids))]
        if self._task_id not in self._rows:
            raise InputError(f"task_id {self._task_id!r} is no row of the split {self.split}; take one from task_ids.")
        prompt = self._rows[self._task_id]["prompt"]
        *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self.system_prompt = "\n\n".join(one["content"] for one in earlier if one["role"] == "system")
        self.earlier_messages = [one for one in earlier if one["role"] != "system"]
        self._completion: list[dict[str, Any]] = []
        self.last_reply = ("", "")
        return last["content"], self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        if not self._tools or (call := as_call(action)) is None:
            # As in TRL, the reward function sees the thought before the answer too.
            reply = self.last_reply[0] if split_thought(self.last_reply[0])[1].strip() == action else action
            self._completion.append({"role": "assistant", "content": reply})
            reward = self._score()
            return "", reward, True, False, self._info(is_success=reward >= self._success_reward)
        try:
            require_choice("the tool", call["name"], self._tools)
            value, valid = _awaited(_adapter(self._tools[call["name"]]).validate_python(call["arguments"])), True
        except Exception as error:  # The model is told, and may try again.
            value, valid = f"Error: {type(error).__name__}: {error}", False
        result = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        self._completion += [
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "name": call["name"], "content": result},
        ]
        return result, 0.0, False, False, self._info(action_valid=valid)

    @staticmethod
    def sketch(episode: Episode) -> dict[str, Any]:
        """List, for the report, the tools that were called."""
        calls = (as_call(step.command) for step in as_the_environment_saw(episode).steps)
        return {"chain": [*(call["name"] for call in calls if call), "answer"]}

    def _info(self, *, is_success: bool = False, action_valid: bool = True) -> Info:
        return {"task_id": self._task_id, "is_success": is_success, "action_valid": action_valid}

    def _columns(self, row: Row, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """Return what TRL gives a reward function, for a batch of one completion."""
        answer = messages[-1]["content"]
        given = {"prompts": row["prompt"], "completions": answer if isinstance(row["prompt"], str) else messages}
        given |= {"completion_ids": list(self._encode_completion(answer))}
        given |= {name: value for name, value in row.items() if name not in ("prompt", *given)}
        loggers = dict.fromkeys(("log_metric", "log_extra"), lambda *arguments, **options: None)
        return {name: [deepcopy(value)] for name, value in given.items()} | loggers

    def _score(self) -> float:
        columns, rewards = self._columns(self._rows[self._task_id], self._completion), []
        for function in self._rewards:
            given = _awaited(function(**_arguments_for(function, columns)))
            match given.tolist() if hasattr(given, "tolist") else given:
                case [Real() as value] if math.isfinite(value):
                    rewards.append(float(value))
                case [None] if len(self._rewards) > 1:  # In TRL, that says that this function does not apply.
                    pass
                case _:
                    raise InputError(
                        f"the reward function {_name(function)} must give a list with a finite number for each "
                        f"completion; for one completion it gave {given!r}."
                    )
        return sum(rewards)


def _name(function: Callable) -> str:
    return getattr(function, "__name__", repr(function))


def _awaited(value: Any) -> Any:
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def _functions(name: str, given: Any) -> list[Callable]:
    found = import_attribute(name, given) if isinstance(given, str) else given
    if isinstance(found, list | tuple):
        return [function for one in found for function in _functions(name, one)]
    if not callable(found):
        raise InputError(f"{name} must be a function or a list of functions; got {found!r}.")
    return [found]


def _required(function: Callable) -> list[str]:
    named = (one for one in inspect.signature(function).parameters.values() if "VAR" not in one.kind.name)
    return [one.name for one in named if one.default is one.empty]


def _arguments_for(function: Callable, offered: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [name for name in _required(function) if name not in offered]:
        raise InputError(
            f"the reward function {_name(function)} needs the column {missing[0]!r}, which the data lacks; "
            f"its arguments can be {', '.join(offered)}."
        )
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


@lru_cache(maxsize=256)
def _adapter(function: Any) -> TypeAdapter:
    """Return what checks a call's arguments against the function's annotations, and then calls it."""
    return TypeAdapter(function)


def _schema(function: Callable) -> dict[str, Any]:
    """Describe a tool as transformers does, or by its annotations alone if its docstring leaves an argument out."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    with suppress(DocstringParsingException, TypeHintParsingException):
        return get_json_schema(function)
    try:
        parameters = _adapter(function).json_schema()
    except PydanticUserError as error:
        raise InputError(f"the tool {_name(function)} has arguments that JSON cannot hold: {error.message}") from error
    parameters.pop("additionalProperties", None)
    for one in parameters.get("properties", {}).values():
        one.pop("title", None)
    described = {"name": _name(function), "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}
