"""Turns an episode into a chat, with system, user, assistant and tool messages."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium

from tjpo_gym.chat.history import History, call_id
from tjpo_gym.chat.logs import read_message
from tjpo_gym.contract.conventions import listed_actions, optional_attribute, system_prompt_of, tools_of
from tjpo_gym.errors import InputError
from tjpo_gym.records import Info, Message
from tjpo_gym.replies import ToolCalls
from tjpo_gym.spaces import String
from tjpo_gym.text import paragraphs
from tjpo_gym.wrappers.base import Wrapper, reply_format_of


class Conversation(Wrapper):
    """Makes the observation the `Chat` so far. As a string, that is JSON with `messages` and `tools`.

    It goes outside `ParseAction`, in place of `HistoryPrompt`. The system message has `system_prompt`, and the
    environment's `system_prompt` and `rules`. The first user message has `info["task"]`, the first observation and the
    format instruction, which with `think` asks for a thought. While `fits(observation)` is false, the oldest later
    turn is left out, and then the middle of the longest message. `info["prompt_cut"]` tells either.

    >>> from tjpo_gym.wrappers import ParseAction
    >>> env = Conversation(ParseAction(gymnasium.make("tjpo_gym/Sokoban-v0")))
    >>> _ = env.reset(seed=0)
    >>> [message.role for message in env.step("<action>up</action>")[0].messages]
    ['system', 'user', 'assistant', 'user']
    """

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        system_prompt: str | None = None,
        think: bool = False,
        fits: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(env)
        reply_format = reply_format_of(env)
        if reply_format is None:
            raise InputError("Conversation needs a ParseAction inside it.")
        self.observation_space = String()
        self._system_prompt = system_prompt
        self._fits = fits or (lambda chat: True)
        self._instruction = reply_format.sentence(think=think)
        self._lists_actions = not isinstance(reply_format, ToolCalls)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._calls = 0
        self._action_lists: set[str] = set()
        system = paragraphs(self._system_prompt, system_prompt_of(self.env), optional_attribute(self.env, "rules"))
        opening = [Message("system", system)] if system else []
        opening += map(read_message, optional_attribute(self.env, "earlier_messages", ()))
        task = info.get("task") if str(info.get("task")) not in str(observation) else None
        opening.append(Message("user", paragraphs(task, self._with_actions(observation, info), self._instruction)))
        self._history = History(opening, tools_of(self.env) or [], self._fits)
        return self._observe(observation, info)

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reply: Message = info["reply_message"]
        if reply.tool_calls:
            turn = self._with_results(reply, info)
        elif info["action"]:
            turn = [reply, Message("user", self._with_actions(observation, info))]
        else:
            turn = [reply, Message("user", paragraphs("That reply could not be read.", self._instruction))]
        self._history.add(turn)
        chat, info = self._observe(observation, info)
        return chat, reward, terminated, truncated, info

    def _with_results(self, reply: Message, info: Info) -> list[Message]:
        calls = []
        results = []
        for call, result in zip(reply.tool_calls, info["tool_results"], strict=False):  # A call may end the episode.
            calls.append(replace(call, id=call_id(self._calls)))
            results.append(Message("tool", str(result.observation), name=call.name, tool_call_id=calls[-1].id))
            self._calls += 1
        return [replace(reply, tool_calls=tuple(calls)), *results]

    def _with_actions(self, observation: Any, info: Info) -> str:
        actions = ", ".join(listed_actions(info)) if self._lists_actions else ""
        # Once the list has changed, every turn repeats it, since the turn that changed it may be dropped.
        is_unchanged = self._action_lists == {actions}
        self._action_lists.add(actions)
        return paragraphs(observation, actions and not is_unchanged and f"Admissible actions: {actions}")

    def _observe(self, observation: Any, info: Info) -> tuple[str, Info]:
        chat, lost = self._history.prompt()
        return chat, info | {"raw_observation": observation, "prompt_cut": lost}
