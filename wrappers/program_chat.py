"""Makes the observation the chat that a program has sent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium

from tjpo_gym.chat.history import prompt_of_request
from tjpo_gym.errors import InputError
from tjpo_gym.records import Info, Message
from tjpo_gym.spaces import String
from tjpo_gym.wrappers.base import Wrapper


class ProgramChat(Wrapper):
    """Goes outside `ParseAction` in place of `Conversation`, whose arguments it has.

    A call that a wrapper answers, as under an outage, never reaches the program. The model still reads that turn, for
    as long as the program keeps the message that came before it. A constraint is added to the task.
    """

    def __init__(
        self, env: gymnasium.Env, *, system_prompt: str | None = None, fits: Callable[[str], bool] | None = None
    ) -> None:
        super().__init__(env)
        self.observation_space = String()
        self._system_prompt = system_prompt
        self._fits = fits or (lambda chat: True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        if "chat_request" not in info:
            raise InputError("a stored episode lacks its program's requests; give the warm start chats in its place.")
        self._withheld: dict[Message, list[Message]] = {}  # By the message that they follow.
        return self._observe(observation, info)

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reply: Message = info["reply_message"]
        if info["requests_answered"] == self._answered and reply.tool_calls:
            calls = tuple(replace(call, id=f"withheld {at}") for at, call in enumerate(reply.tool_calls))
            turns = self._withheld.setdefault(info["chat_request"].messages[-1], [])
            turns.append(replace(reply, tool_calls=calls))
            for call, result in zip(calls, info["tool_results"], strict=False):
                turns.append(Message("tool", str(result.observation), tool_call_id=call.id))
        chat, info = self._observe(observation, info)
        return chat, reward, terminated, truncated, info

    def _observe(self, observation: Any, info: Info) -> tuple[str, Info]:
        self._answered = info["requests_answered"]
        request = info["chat_request"]
        withheld = dict(self._withheld)
        messages = [one for message in request.messages for one in (message, *withheld.pop(message, ()))]
        options: dict[str, Any] = {"system_prompt": self._system_prompt, "remark": info.get("task", "")}
        chat, lost = prompt_of_request(messages, request.tools, self._fits, **options)
        return chat, info | {"raw_observation": observation, "prompt_cut": lost}
