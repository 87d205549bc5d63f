"""The Gymnasium environment `tjpo_gym/Dataset-v0`: prompts, a reward function, and Python functions as tools."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium

from tjpo_gym.contract.conventions import as_the_environment_saw
from tjpo_gym.contract.replies import as_call, split_thought
from tjpo_gym.envs.dataset.tools import Reward, Tool, find_functions
from tjpo_gym.envs.dataset.rows import Row, load_rows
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
        if data is None or not reward:
            raise InputError(
                "a dataset needs both its data and a reward function: --dataset FILE --reward module:name."
            )
        require_choice("split", split, ("train", "test", "all"))
        self._rewards = list(map(Reward, find_functions("reward", reward)))
        offered = list(map(Tool, find_functions("tools", tools or ())))
        self._tools, self.tools = {tool.name: tool for tool in offered}, [tool.schema for tool in offered]
        if len(self._tools) < len(offered):
            raise InputError(f"each tool needs a name of its own; got {', '.join(tool.name for tool in offered)}.")
        self._rows, lacking = load_rows(data, split)
        self.task_ids = tuple(self._rows)
        self.split, self._success_reward = split, success_reward
        self.max_steps = (8 if self._tools else 1) if max_steps is None else max_steps
        require_integer("max_steps", self.max_steps, 1)
        require_number("success_reward", success_reward, -math.inf)
        # For `completion_ids`. A run puts its tokenizer here, in place of bytes.
        self._encode_completion: Callable[[str], Sequence[int]] = lambda text: encodable(text).encode()
        columns = self._columns(self._rows[self.task_ids[0]], [{"content": ""}])
        for function, name in ((one, name) for one in self._rewards for name in one.required):
            needs = f"the reward function {function.name} needs the column {name!r}"
            if name not in columns:
                raise InputError(f"{needs}, which the data lacks; its arguments can be {', '.join(columns)}.")
            if name in lacking and len(self._rewards) == 1:  # Of several functions, each may be for some rows only.
                raise InputError(f"{lacking[name]}: {needs}.")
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
            columns = self._columns(self._rows[self._task_id], self._completion)
            reward = sum(function(columns, may_abstain=len(self._rewards) > 1) for function in self._rewards)
            return "", reward, True, False, self._info(is_success=reward >= self._success_reward)
        try:
            require_choice("the tool", call["name"], self._tools)
            value, valid = self._tools[call["name"]](call["arguments"]), True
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
