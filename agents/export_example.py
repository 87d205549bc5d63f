"""Makes an export's example of a prompt, which shows the layout and no task."""

import logging
from typing import Any

import gymnasium
import numpy as np

from tjpo_gym.agents.agent import Agent
from tjpo_gym.contract.conventions import listed_actions, max_steps_of, optional_attribute, system_prompt_of, tools_of
from tjpo_gym.errors import InputError
from tjpo_gym.probing.probe import example_call
from tjpo_gym.records import Info, Turn

_TASKS_COMPARED = 16


def example_of(agent: Agent, env: str | None, env_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Lay out a second turn, which shows how earlier ones look, with a placeholder for all that is a task's own."""
    try:
        with agent.make_env(env, **env_kwargs) as bare:
            blank = _Blank(bare)
            wrapped = agent.wrap(blank, way=0 if agent.config.ways else None)
            observation, info = wrapped.reset(seed=0)
            writer = agent.policy.reply_format.write
            if writer and max_steps_of(bare) > 1:
                observation, *_, info = wrapped.step(writer(blank.first_command))
    except InputError as error:
        if env or env_kwargs:
            raise
        logging.getLogger(__name__).warning("Warning: the export has no example of a prompt, since %s", error)
        return None
    (reply,) = agent([Turn(observation, info, np.random.default_rng(0))])
    encode = agent.policy.encode
    chat = {"chat": found} if (found := encode.chat_of(observation)) else {}
    return {"prompt": encode.decode(encode(observation)), "reply": reply.text} | chat


class _Blank(gymnasium.Wrapper):
    """Has an environment's rules and tools, and placeholders for its tasks. The environment takes no step."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        system_prompts, rules, offers = set(), set(), set()
        for task_seed in range(_TASKS_COMPARED):
            _, info = self.env.reset(seed=task_seed)
            system_prompts.add(system_prompt_of(self.env))
            rules.add(str(optional_attribute(self.env, "rules") or ""))
            offers.add(listed_actions(info))
        # What all tasks share is part of the prompt's layout.
        if len(optional_attribute(self.env, "task_ids") or ()) == 1 and any(system_prompts):  # It may be the task's.
            system_prompts.clear()
        self.system_prompt = system_prompts.pop() if len(system_prompts) == 1 else "<system prompt>"
        self.rules = rules.pop() if len(rules) == 1 else "<rules>"
        self.earlier_messages = ()
        self._info = {key: _placeholder(key, value) for key, value in info.items()}
        self._info |= {"is_success": False, "action_valid": True}
        if "admissible_actions" in info:
            self._info["admissible_actions"] = offers.pop() if len(offers) == 1 else ("<command>",)
        self.first_command = next(iter(listed_actions(self._info)), "<command>")
        if tools := tools_of(self.env):
            self.first_command = example_call(tools[0], (), np.random.default_rng(0))
        return "<first observation>", self._info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        return "<next observation>", 0.0, False, False, self._info


def _placeholder(name: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _placeholder(key, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_placeholder(name, part) for part in value]
    return type(value)() if isinstance(value, int | float | np.number) else f"<{name}>"
