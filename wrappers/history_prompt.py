"""Makes a prompt of each observation."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import gymnasium

from tjpo_gym.contract.conventions import is_valid, listed_actions, optional_attribute, system_prompt_of, tools_of
from tjpo_gym.errors import InputError, require_integer
from tjpo_gym.records import Info
from tjpo_gym.replies import TAGS, ToolCalls, describe_tools
from tjpo_gym.spaces import String
from tjpo_gym.text import cut_middle, paragraphs
from tjpo_gym.wrappers.base import Wrapper, reply_format_of

_HEADINGS = {
    "rules": "",
    "task": "Task: ",
    "history": "Recent steps:\n",
    "observation": "Current observation:\n",
    "actions": "Admissible actions: ",
    "request": "",
}
_MAX_REJECTED = 4
_MAX_WORDS_OF_A_NAME = 4
_MARK = "-"
_INFO_FIELD = re.compile(r"\{info\[[^{}]+\}")


class HistoryPrompt(Wrapper):
    """Makes the observation a prompt, and keeps the environment's own in `info["raw_observation"]`.

    The default prompt has the environment's `rules`, `info["task"]`, the last `history` steps, the observation and
    `info["admissible_actions"]`, as far as there are any. A `template` replaces it: a format string with any of
    the fields `{rules}`, `{task}`, `{history}`, `{observation}`, `{actions}`, `{request}` and `{info[KEY]}`.
    `{request}` is the format instruction. The rules begin with the environment's `system_prompt`. Where it has neither
    rules nor a task, its first observation may hold them, so the default prompt keeps that in their place. Stored runs
    that had neither of these are opened with `keep_rules=False`. With `lists_rejected`, a last line has the latest
    commands that were rejected, and what they name is struck out of the rest, but for the task.

    With `think`, the default prompt asks for a thought before the action. While `fits(prompt)` is false, the oldest
    step of the history is left out. If that is not enough, the middle of the observation is cut out, or else the
    middle of the whole prompt. `info["prompt_cut"]` is then "history", "observation" or "prompt", and else empty.

    >>> env = HistoryPrompt(gymnasium.make("tjpo_gym/Sokoban-v0"), template="{task} Choose from {actions}.")
    >>> env.reset(seed=0)[0]
    'Push every box onto a target. Choose from up, down, left, right.'
    """

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        history: int = 2,
        template: str | None = None,
        think: bool = False,
        keep_rules: bool = True,
        lists_rejected: bool = False,
        fits: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(env)
        require_integer("history", history, 0)
        try:
            # What `info` holds shows only at the first reset.
            _INFO_FIELD.sub("", template or "").format_map(dict.fromkeys(_HEADINGS, ""))
        except (LookupError, ValueError, AttributeError, TypeError):
            fields = ", ".join(f"{{{name}}}" for name in _HEADINGS)
            raise InputError(
                f"a prompt template may use the fields {fields} and {{info[KEY]}}, "
                f"and must double other braces; got {template!r}."
            ) from None
        self.observation_space = String()
        self._template = template
        self._fits = fits
        self._reply_format = reply_format_of(env) or TAGS
        self._think = think
        self._keep_rules = keep_rules
        self._rejected: deque[str] = deque(maxlen=_MAX_REJECTED if lists_rejected else 0)
        self._rules = optional_attribute(env, "rules") or ""
        if callable(self._rules):
            raise InputError("the environment's `rules` must be a string, not a method.")
        self._recent: deque[str] = deque(maxlen=history)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, Info]:
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._task = ""
        self._steps = 0
        self._preamble = self._first = ""
        if self._keep_rules:
            earlier = [
                f"{one['role']}: {one['content']}" for one in optional_attribute(self.env, "earlier_messages", ())
            ]
            self._preamble = paragraphs(system_prompt_of(self.env), *earlier)
            if self._template is None and not self._rules and not info.get("task"):
                self._first = str(self._observation)
        self._instruction = self._reply_format.sentence(think=self._think)
        if isinstance(self._reply_format, ToolCalls):
            self._instruction = describe_tools(tools_of(self.env) or ())
        self._recent.clear()
        self._rejected.clear()
        return self._with_prompt(info)

    def step(self, action: Any) -> tuple[str, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        remark = "" if is_valid(info) else " (invalid)"
        self._recent.append(f"{self._observation}\nAction: {info.get('action', action)}".rstrip() + remark)
        command = str(info.get("action", action))
        if remark and command and command not in self._rejected:
            self._rejected.append(command)
        elif not remark and command in self._rejected:
            self._rejected.remove(command)
        self._observation = observation
        self._steps = self._steps + 1
        prompt, info = self._with_prompt(info)
        return prompt, reward, terminated, truncated, info

    def _with_prompt(self, info: Info) -> tuple[str, Info]:
        self._task = info.get("task", self._task)
        prompt, cut = self._fitted(info, str(self._observation))
        return prompt, info | {"raw_observation": self._observation, "prompt_cut": cut}

    def _fitted(self, info: Info, observation: str) -> tuple[str, str]:
        recent = list(self._recent)
        fits = self._fits or (lambda prompt: True)
        for oldest in range(len(recent) + 1):
            prompt = self._fill(info, recent[oldest:], observation)
            if fits(prompt):
                return prompt, "history" if oldest else ""
        if shorter := cut_middle(observation, lambda text: fits(self._fill(info, (), text))):
            return self._fill(info, (), shorter), "observation"
        shorter = cut_middle(prompt, fits)
        return (shorter, "prompt") if shorter else (prompt, "")

    def _fill(self, info: Info, recent: Sequence[str], observation: str) -> str:
        has_left = len(recent) < self._steps  # The first observation is no longer in the history.
        fields = {
            "rules": paragraphs(self._preamble, self._rules, has_left and self._first),
            "task": self._task,
            "history": "\n".join(recent),
            "observation": observation,
            "actions": ", ".join(listed_actions(info)),
            "request": self._instruction,
        }
        if self._template is None:
            return self._with_rejected("\n\n".join(_HEADINGS[name] + text for name, text in fields.items() if text))
        try:
            return self._with_rejected(self._template.format(**fields, info=info))
        except KeyError as error:
            raise InputError(f"the prompt template uses info[{error}]; the environment gives {list(info)}.") from None
        except (IndexError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"the prompt template {self._template!r} does not fit info: {error}.") from None

    def _with_rejected(self, prompt: str) -> str:
        """A small model cannot match the words of two lines that it has not met together, but it sees what is gone."""
        if not self._rejected:
            return prompt
        parts = prompt.split(str(self._task)) if self._task else [prompt]
        for command in self._rejected:
            words = command.split()[-_MAX_WORDS_OF_A_NAME:]
            ends = (" ".join(words[start:]) for start in range(len(words)) if words[start][0].isalpha())
            names = (re.compile(rf"(?<!\S){re.escape(end)}(?!\w)") for end in ends)
            if name := next((name for name in names if any(map(name.search, parts))), None):
                parts = [name.sub(_MARK, part) for part in parts]
        return f"{str(self._task).join(parts)}\nRejected: {', '.join(self._rejected)}"
