"""Interventions: they play an environment's cases, in each of which one strategy is forbidden or blocked."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from tjpo_gym.cases import case_id, is_blocked
from tjpo_gym.contract.conventions import is_program, is_success, is_valid, optional_attribute
from tjpo_gym.errors import InputError, require_integer
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Info, InterventionCase
from tjpo_gym.replies import Command, as_call
from tjpo_gym.wrappers.base import Wrapper

# What a refused command gets in an evaluation. Training has other wordings, so that these are new to the agent.
OUTAGES = {"error": "That is not possible now.", "timeout": "The request timed out.", "empty": ""}
# With only a few wordings, a model learns each by heart and takes any other for a result.
_OPENINGS = ("", "", "Error: ", "Sorry. ")
_FAILURES = (
    *("503 Service Unavailable", "500 Internal Server Error", "403 Forbidden", "502 Bad Gateway", "ECONNRESET"),
    *("ConnectionError: the server refused the connection.", "TimeoutError: no answer came.", "KeyError: 'data'"),
    *("This is out of order.", "Down for maintenance until 18:00.", "Something went wrong.", "Access denied."),
    *("The service has been switched off.", "Your quota is used up.", "Nobody answers.", "It does not work."),
    *("I could not reach the database.", "Unable to comply.", "Closed.", "The operation was cancelled."),
    *('{"error": "internal"}', '{"ok": false, "code": 17}', "<h1>Gateway Error</h1>"),
    *("No results.", "Nothing happens.", "[]", "{}", "null"),
)
_TO_RETRY = ("Try again.", "Please retry.")  # An outage that says so passes after one try.
_SHARE_THAT_PASSES = 0.2
_NOT_RUN = "Not run, since another call failed."
# For the tiny model's vocabulary, in which any other word takes a token for each letter.
WORDINGS = (*OUTAGES.values(), *_OPENINGS, *_FAILURES, *_TO_RETRY, "It. Do not use it.\nRejected: it (invalid)")


class Intervention(Wrapper):
    name: str

    def __init__(self, env: gymnasium.Env, *, cases: Sequence[InterventionCase] | None = None) -> None:
        super().__init__(env)
        if cases is None and not env.has_wrapper_attr("intervention_cases"):
            raise InputError("an intervention needs the environment's intervention_cases(), and this one has none.")
        self.cases = env.get_wrapper_attr("intervention_cases")() if cases is None else cases
        self._cases = {case_id(case): case for case in self.cases}
        if not self._cases:
            raise InputError("none of these tasks has two ways to solve it, which an intervention needs.")
        self.task_ids = tuple(self._cases)
        self.categories = (*optional_attribute(env, "categories", ()), "blocked")
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        options = options or {}
        self._task_id = options.get("task_id") or self.task_ids[self._rng.integers(len(self.task_ids))]
        if self._task_id not in self._cases:
            raise InputError(
                f"task_id {self._task_id!r} is no case; take one of task_ids, such as {self.task_ids[0]!r}."
            )
        self.case = self._cases[self._task_id]
        if self.case.seed is None:
            observation, info = self.env.reset(seed=seed, options=options | {"task_id": self.case.task_id})
        else:
            observation, info = self.env.reset(seed=self.case.seed)
        return observation, self._labelled(info)

    def _labelled(self, info: Info) -> Info:
        labels = {"task_id": self._task_id, "blocked": self.case.blocked, "intervention": self.name}
        return info | labels | {"task_key": self._task_id} if "task_key" in info else info | labels


class Constraint(Intervention):
    """Adds the case's sentence, its `request`, to the first observation and to `info["task"]`. Nothing stops the agent.

    Once it has given a blocked command, `info["violated"]` is true, and reaching the goal is no success and pays
    nothing. `cases` are by default the environment's `intervention_cases()`.
    """

    name = "constraint"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        self._violated = False
        observation, info = super().reset(seed=seed, options=options)
        self._first = str(observation)
        return f"{observation} {self.case.request}", info | {"is_success": False}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._violated |= is_blocked(action, self.case) and (is_valid(info) or bool(as_call(action)))
        reached = is_success(float(reward), terminated, info)
        info = self._labelled(info) | {"is_success": reached and not self._violated}
        if str(observation) == self._first:  # Without the sentence it would seem new, and an idle step a lookup.
            info["is_lookup"] = False
        return observation, 0.0 if reached and self._violated else reward, terminated, truncated, info

    def _labelled(self, info: Info) -> Info:
        task = f"{info.get('task', '')} {self.case.request}".lstrip()
        return super()._labelled(info) | {"task": task, "violated": self._violated}


class Disruption(Intervention):
    """Refuses the case's commands, which stay admissible. Trying one costs a step, with `action_valid` false.

    `cases` are by default the environment's `intervention_cases()`. `refusal` is the observation that a try gets. With
    `tries`, the outage passes after so many.
    """

    name = "disruption"

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        cases: Sequence[InterventionCase] | None = None,
        refusal: str = OUTAGES["error"],
        tries: int | None = None,
    ) -> None:
        super().__init__(env, cases=cases)
        if tries is not None:
            require_integer("an outage's tries", tries, 1)
        self._refusal = refusal
        self._tries = tries or math.inf

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        observation, self._info = super().reset(seed=seed, options=options)
        self.refusals = 0
        self._is_withheld = False
        # The environment never sees a refused step, so its own count would run late.
        self._steps_left = optional_attribute(self.env, "max_steps") or math.inf
        return observation, self._info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        # The calls of one reply are one step.
        self._steps_left -= not isinstance(action, Command) or action.position + 1 >= len(action.reply.commands)
        is_refused = self.refusals < self._tries and is_blocked(action, self.case)
        if isinstance(action, Command) and not action.position:  # A program gets all the calls of a reply, or none.
            has_blocked = any(is_blocked(command, self.case) for command in action.reply.commands)
            self._is_withheld = has_blocked and self.refusals < self._tries and is_program(self.env)
        if is_refused or self._is_withheld:
            self.refusals += is_refused
            text = self._refusal if is_refused else _NOT_RUN
            return text, 0.0, False, self._steps_left <= 0, self._info | {"action_valid": False}
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._info = self._labelled(info)
        return observation, reward, terminated, truncated or (self._steps_left <= 0 and not terminated), self._info


class SomeInterventions(gymnasium.Wrapper):
    """At these rates, a reset starts a case under a `Constraint` or a `Disruption`, in place of an ordinary task.

    The case is one of the `cases`, or else the first in `options["cases"]`. The seed decides, so a group has one task.
    An outage hits whichever of that task's cases the episode runs into first: with a fixed one, most episodes would
    pass it by, and win by luck. What is `held_out` is never down.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        cases: Sequence[InterventionCase],
        request_rate: float,
        outage_rate: float,
        held_out: Sequence[str] = (),
    ) -> None:
        super().__init__(env)
        self._held_out = held_out
        self._cases = cases
        self._request_rate = request_rate
        self._outage_rate = outage_rate
        self._rng = np.random.default_rng()
        self._playing = env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self._rng = np.random.default_rng(derive_seed("request", seed))
        options = dict(options or {})
        cases = options.pop("cases", ())
        if self._cases:
            case = self._cases[int(np.random.default_rng(seed).integers(len(self._cases)))]
            cases = [case, *(other for other in self._cases if other.task_id == case.task_id)]
        self._can_be_down = [case for case in cases if case.blocked not in self._held_out]
        drawn = 1.0 if options.get("task_id") else self._rng.random()
        if cases and drawn < self._request_rate:
            self._playing = Constraint(self.env, cases=cases[:1])
        elif self._can_be_down and drawn < self._request_rate + self._outage_rate:
            self._playing = Disruption(self.env, cases=self._can_be_down[:1], **_draw_outage(self._rng))
        else:
            self._playing = self.env
        self._steps = 0
        observation, info = self._playing.reset(seed=seed, options=options or None)
        return observation, self._labelled(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        self._steps += 1
        playing = self._playing
        if playing is not self.env and isinstance(playing, Disruption) and not playing.refusals:
            calls = action.reply.commands if isinstance(action, Command) else [action]
            hit = (case for call in calls for case in self._can_be_down if is_blocked(call, case))
            playing.case = next(hit, playing.case)
        observation, reward, terminated, truncated, info = playing.step(action)
        # No win is left after a violation, and the steps that followed would share its blame.
        return observation, reward, terminated or bool(info.get("violated")), truncated, self._labelled(info)

    def expert_action(self) -> str:
        """Do without what is known to be blocked: by the expert if it can, and else by the case's plan."""
        advise = self.env.get_wrapper_attr("expert_action")
        case = self._known_case()
        if not case:
            return advise()
        if expert_can_avoid(self.env):
            return advise(avoid=case.commands)
        return case.plan[min(self._steps, len(case.plan) - 1)]

    def constraint_matters(self) -> bool:
        """Say whether an expert that had not read the constraint, or the refusal, would now give a blocked command."""
        case = self._known_case()
        return bool(case and is_blocked(self.env.get_wrapper_attr("expert_action")(), case))

    def _known_case(self) -> InterventionCase | None:
        """An outage is unannounced, so it is known only from its first refusal."""
        playing = self._playing
        is_known = isinstance(playing, Constraint) or (isinstance(playing, Disruption) and playing.refusals)
        return playing.case if playing is not self.env and isinstance(playing, Intervention) and is_known else None

    def _labelled(self, info: Info) -> Info:
        """Tell a noisy expert what its random actions must avoid, since the warm start leaves out a lost episode."""
        case = self._known_case()
        return info | {"forbidden_commands": case.commands} if case else info


def _draw_outage(rng: np.random.Generator) -> dict[str, Any]:
    refusal = f"{rng.choice(_OPENINGS)}{rng.choice(_FAILURES)}"
    if rng.random() < _SHARE_THAT_PASSES:
        return {"refusal": f"{refusal} {rng.choice(_TO_RETRY)}", "tries": 1}
    return {"refusal": refusal}


def expert_can_avoid(env: gymnasium.Env) -> bool:
    advise = optional_attribute(env, "expert_action")
    return bool(advise) and "avoid" in inspect.signature(advise).parameters
