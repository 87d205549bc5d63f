"""Plays an environment at random, and says what would go wrong in training."""

import inspect
import pickle
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple, SupportsFloat

import gymnasium
import numpy as np

from tjpo_gym.contract.conventions import (
    StepLimit,
    has_real_tools,
    listed_actions,
    max_steps_of,
    optional_attribute,
    sketch_of,
    state_of,
    task_of,
)
from tjpo_gym.credits import is_eligible
from tjpo_gym.descriptors import Descriptor, describe_all
from tjpo_gym.errors import InputError
from tjpo_gym.metrics import is_tied, summarize, total_reward
from tjpo_gym.probing import probe
from tjpo_gym.probing.descriptor_names import find_descriptors, own_descriptors
from tjpo_gym.probing.dry_run import DryRun
from tjpo_gym.records import Episode, Group, Info, Reply, decision_points
from tjpo_gym.replies import require_writable
from tjpo_gym.rollout.local_pool import EnvFactory, LocalEnvPool, StepContext
from tjpo_gym.rollout.players import ExpertActions
from tjpo_gym.rollout.runner import GroupRunner
from tjpo_gym.rollout.scoring import TRANSCRIPT
from tjpo_gym.routes import erase_loops

# For each optional item: what happens without it.
_INFO_ITEMS = {
    "admissible_actions": "only free-text replies can train",
    "is_success": "success is termination with a positive last reward",
    "task": "the prompt names no goal",
    "task_id": "the first observation names the task",
    "action_valid": "every command counts as valid",
    "state_key": "the observation stands for the state",
}
_ATTRIBUTES = {
    "task_ids": "the evaluation plays seeds",
    "expert_action": "a warm start needs --warm-start-data or --warm-start-from random",
    "descriptors": "a template is used",
}
_TOOLS_FIX = "pass --call-tools if they may run with random arguments, or set simulated_tools = True if they always may"
_SEED_FIX = "call super().reset(seed=seed) first, draw only from self.np_random, and set all state anew in reset()"


class Finding(NamedTuple):
    level: Literal["ok", "note", "WARN", "FAIL"]
    text: str
    fix: str = ""


def check(make_env: EnvFactory, descriptor: str | None = None, *, call_tools: bool = False) -> Iterator[Finding]:
    """Check an environment and a descriptor. An exception in either passes through, with its task and step.

    Tools that may act on the world are called only with `call_tools`.
    """
    for precondition in (partial(_interface, call_tools=call_tools), _first_observations):
        finding = precondition(make_env)
        yield finding
        if finding.level == "FAIL":
            return  # Nothing else can be played.
    if not call_tools:
        make_env = partial(_dry, make_env)
    played = probe.random_groups(make_env, dry=False)
    groups = [group for group in played if group.episodes]
    episodes = [episode for group in groups for episode in group.episodes]
    if not episodes:
        yield Finding("WARN", "every random episode's reward is None", "give a wrong answer a number")
        return
    with make_env() as env:
        yield from _optional_items(env, episodes)
        yield from _commands(episodes)
        yield from _listed_tasks(env, make_env)
        env.reset(seed=0)
        if has_real_tools(env) and not call_tools:
            yield Finding("note", "no tool was called, so steps, anchors and descriptors are unchecked", _TOOLS_FIX)
            return
        yield from _expert(env, make_env)
        yield _replay(make_env, played)
        yield _batching(episodes)
        yield _anchors(groups)
        yield _signal(groups, max_steps_of(env))
        chosen, descriptors = find_descriptors(own_descriptors(env), lambda: groups, descriptor)
        yield _descriptor(chosen, descriptors[chosen], groups)
        yield from _silent_faults(chosen, descriptors[chosen], groups)
        _evaluate(env, groups, descriptors)


def _dry(make_env: EnvFactory) -> gymnasium.Env:
    return DryRun(make_env(), scores=True)


def _evaluate(env: gymnasium.Env, groups: Sequence[Group], descriptors: Mapping[str, Descriptor]) -> None:
    """Raise what would otherwise show only at the end of a run."""
    for name, descriptor in descriptors.items():
        describe_all(name, descriptor, groups[0].episodes)
    summarize(groups, {}, categories=optional_attribute(env, "categories", ()))
    if sketch := optional_attribute(env, "sketch"):
        sketch_of(sketch, groups[0].episodes[0])


def _interface(make_env: EnvFactory, *, call_tools: bool) -> Finding:
    with make_env() as env:
        context = StepContext({"seed": 0})
        with context:
            start: Any = env.reset(seed=0) if _takes_options(env) else None
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
            fix = "write reset(self, *, seed=None, options=None), and return the observation and a dict"
            return Finding("FAIL", "reset() is not as in Gymnasium", fix)
        context.start = observation, info = start
        action = probe.random_command(env.action_space, info, np.random.default_rng(0))
        context.advance(action)
        if not isinstance(observation, str) or not isinstance(action, str):
            kinds = f"observations are {type(observation).__name__} and actions are {type(action).__name__}"
            return Finding("FAIL", kinds, "make both strings, since a language model reads and writes them")
        if has_real_tools(env) and not call_tools:
            return Finding("ok", "reset() is as in Gymnasium, with strings")
        with context:
            step: Any = env.step(action)
    is_whole = isinstance(step, tuple) and len(step) == 5
    if not (is_whole and isinstance(step[1], SupportsFloat) and isinstance(step[4], dict)):
        fix = "return the observation, a number, terminated, truncated and a dict"
        return Finding("FAIL", f"step() is not as in Gymnasium: it gave {reprlib.repr(step)}", fix)
    return Finding("ok", "reset() and step() are as in Gymnasium, with strings")


def _takes_options(env: gymnasium.Env) -> bool:
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0, options=None)
    except TypeError:
        return False
    return True


def _first_observations(make_env: EnvFactory) -> Finding:
    def start(pool: LocalEnvPool, copy: int, seed: int) -> tuple[str, ...]:
        first = pool.reset(copy, {"seed": seed})
        return first[0], task_of(*first), state_of(*first)

    with closing(LocalEnvPool(make_env)) as pool:
        starts = [start(pool, 0, seed) for seed in probe.SEEDS]
        again = [start(pool, 1, seed) for seed in reversed(probe.SEEDS)][::-1]
    for seed, one, other in zip(probe.SEEDS, starts, again, strict=True):
        for ours, theirs in zip(one, other, strict=True):
            if ours != theirs:
                text = f"equal seeds give different tasks: seed {seed} gave {ours!r} and {theirs!r}"
                return Finding("FAIL", text, _SEED_FIX)
    return Finding("ok", f"equal seeds give equal tasks; {len(starts)} seeds gave {len(set(starts))} different ones")


def _optional_items(env: gymnasium.Env, episodes: Sequence[Episode]) -> Iterator[Finding]:
    keys = {key for info in _infos(episodes) for key in info}
    items = [(f'info["{key}"]', key in keys, without) for key, without in _INFO_ITEMS.items()]
    items += [(name, env.has_wrapper_attr(name), without) for name, without in _ATTRIBUTES.items()]
    items.append(("tools", "offered_tools" in keys, "each step has one prompt, and commands stand in action tags"))
    tools = optional_attribute(env, "tools")
    if isinstance(tools, list | tuple) and any(map(callable, tools)):
        yield Finding("WARN", "`tools` holds functions, so none is offered", "list their JSON schemas instead")
    for name, present, without in items:
        yield Finding("ok", f"has {name}") if present else Finding("note", f"no {name}: {without}")
    for key in sorted(keys & {"admissible_actions", "state_key"}):
        if not all(key in info for episode in episodes for _, info in decision_points(episode)):
            yield Finding("FAIL", f'info["{key}"] is missing at some steps', "give it in reset() and in every step()")


def _commands(episodes: Sequence[Episode]) -> Iterator[Finding]:
    offers = [info.get("admissible_actions") for episode in episodes for _, info in decision_points(episode)]
    for commands in (commands for commands in offers if commands is not None):
        if not isinstance(commands, tuple | list | np.ndarray) or not len(commands):
            fix = "give a tuple of at least one command, until the episode has ended"
            yield Finding("FAIL", f'info["admissible_actions"] is {reprlib.repr(commands)}', fix)
            return
        try:
            require_writable(commands)
        except InputError as error:
            yield Finding("FAIL", *str(error).rstrip(".").rsplit("; ", 1))
            return


def _listed_tasks(env: gymnasium.Env, make_env: EnvFactory) -> Iterator[Finding]:
    with closing(LocalEnvPool(make_env)) as pool:
        for task in list(optional_attribute(env, "task_ids", ()))[: probe.TASKS]:
            started = task_of(*pool.reset(0, {"seed": 0, "options": {"task_id": task}}))
            if started != task:
                fix = 'list strings in task_ids, follow options["task_id"] in reset(), and report it in info["task_id"]'
                yield Finding("FAIL", f"task {task!r} was asked for, and {started!r} started", fix)
                return


def _expert(env: gymnasium.Env, make_env: EnvFactory) -> Iterator[Finding]:
    if env.has_wrapper_attr("expert_action"):
        with GroupRunner(lambda: ExpertActions(StepLimit(make_env())), group_size=1) as runner:
            groups = runner.collect(lambda turns: [Reply(turn.info["expert_action"]) for turn in turns], probe.SEEDS)
        won = sum(group.episodes[0].success for group in groups)
        text = f"the expert wins {won} of {len(groups)} tasks"
        yield Finding("ok", text) if won else Finding("WARN", text, "mend expert_action() for a warm start")


def _replay(make_env: EnvFactory, groups: Sequence[Group]) -> Finding:
    """Play the episodes again, one by one on a single copy, which shows state that is shared or stale."""
    with closing(LocalEnvPool(lambda: StepLimit(make_env()))) as pool:
        starts = [(seed, one) for seed, group in zip(probe.SEEDS, groups, strict=True) for one in group.episodes]
        for seed, episode in starts:
            pool.reset(0, {"seed": seed})
            for number, step in enumerate(episode.steps, start=1):
                observation, reward, terminated, truncated, info = pool.step(0, step.action)
                if TRANSCRIPT in info:  # Its reward came later, and may depend on the group.
                    reward = step.reward
                first = step.observation, step.reward, number == len(episode.steps)
                again = (observation, reward, bool(terminated or truncated))
                if first != again:
                    text = f"equal seeds and commands give {first} and then {again} as observation, reward and end"
                    fix = f"{_SEED_FIX}; share nothing between copies"
                    return Finding("FAIL", f"{text}, at step {number} of seed {seed}", fix)
    return Finding("ok", "equal seeds and commands give equal steps")


def _batching(episodes: Sequence[Episode]) -> Finding:
    forms: dict[str, str] = {}
    for name, value in (item for info in _infos(episodes) for item in _leaves(info, "info")):
        form = _form(value)
        if forms.setdefault(name, form) != form:
            fix = "give it one type and shape at every step, reset included: 0.0 in place of 0, a tuple if it is ragged"
            return Finding("FAIL", f"info cannot be batched: {name} is {forms[name]}, then {form}", fix)
        try:
            pickle.dumps(value)
        except Exception:
            return Finding("FAIL", f"info cannot be batched: {name} has no pickle", "keep only plain data in info")
    return Finding("ok", "info can be batched")


def _leaves(info: Mapping[str, Any], name: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        path = f'{name}["{key}"]'
        yield path, value
        if isinstance(value, dict):
            yield from _leaves(value, path)


def _form(value: Any) -> str:
    """Name a value's type and shape, which Gymnasium's vector environments force on all later ones."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} and shape {value.shape}"
    if isinstance(value, Real | np.bool_):
        return f"a {np.asarray(value).dtype}"
    return "a dict" if isinstance(value, dict) else "an object"


def _anchors(groups: Sequence[Group]) -> Finding:
    # A group's first steps always share their anchor, which would hide that no other does.
    later = [Counter(state_of(*point) for e in group.episodes for point in decision_points(e)[1:]) for group in groups]
    steps = sum(anchors.total() for anchors in later)
    if not steps:
        return Finding("note", "every episode has one step, so anchors play no part")
    repeats = sum(count for anchors in later for count in anchors.values() if count > 1)
    text = f"anchors repeat in {repeats / steps:.0%} of the steps after the first"
    fix = 'give the true state, and nothing such as a clock or a counter, in info["state_key"]'
    if all(len({state_of(*p) for e in group.episodes for p in decision_points(e)}) == 1 for group in groups):
        return Finding("WARN", f"{text}: the state never changes, so every episode looks like one loop", fix)
    return Finding("ok", text) if repeats else Finding("WARN", f"{text}, so GiGPO adds little to GRPO", fix)


def _signal(groups: Sequence[Group], max_steps: int) -> Finding:
    episodes = [episode for group in groups for episode in group.episodes]
    won = sum(episode.success for episode in episodes)
    text = f"a random player wins {won} of {len(episodes)} episodes of at most {max_steps} steps"
    if won or not all(map(is_tied, groups)):
        return Finding("ok", text)
    fix = "if training does not start, add easier tasks, rewards on the way, or expert_action() and a warm start"
    return Finding("WARN", f"{text}, and its returns are all tied", fix)


def _descriptor(name: str, descriptor: Descriptor, groups: Sequence[Group]) -> Finding:
    varied = sum(len(np.unique(describe_all(name, descriptor, g.episodes), axis=0)) > 1 for g in groups)
    text = f"descriptor {name!r} varies within {varied} of {len(groups)} tasks"
    if varied:
        return Finding("ok", text)
    if "admissible_actions" not in groups[0].episodes[0].initial_info:
        return Finding("WARN", f"{text}, on commands from action_space", 'give info["admissible_actions"] to test it')
    return Finding("FAIL", text, "choose a --descriptor that tells the ways apart, or the credit is always 0")


def _silent_faults(name: str, descriptor: Descriptor, groups: Sequence[Group]) -> Iterator[Finding]:
    """Warn of what lets a run go on without any error, and learn nothing or the wrong thing."""
    episodes = [episode for group in groups for episode in group.episodes]
    legal = [
        step.valid
        for episode in episodes
        for (_, info), step in zip(decision_points(episode), episode.steps, strict=True)
        if step.action in listed_actions(info)
    ]
    if not all(legal):
        text = f"{legal.count(False)} of {len(legal)} admissible commands were reported invalid"
        yield Finding("WARN", text, 'give info["action_valid"] false only for a rejection, as no descriptor counts it')
    last_rewards = [episode.steps[-1].reward for episode in episodes if episode.success]
    lost = [episode for episode in episodes if not episode.success and episode.steps[-1].info["has_terminated"]]
    if not lost and len(set(last_rewards)) > 1 and "is_success" not in episodes[0].steps[-1].info:
        text = f"every ending counts as a win, with last rewards from {min(last_rewards):g} to {max(last_rewards):g}"
        yield Finding("WARN", text, 'if a loss can earn partial credit, give info["is_success"]')
    returns = set(map(total_reward, episodes))
    if (
        len(lost) == len(episodes)
        and len(returns) > 1
        and max(returns) <= 0
        and "is_success" not in lost[0].steps[-1].info
    ):
        text = "every ending has a cost, so success will read 0, and only the coverage credit can tell good from bad"
        yield Finding("WARN", text, 'to count successes, give info["is_success"]')
    won = [[erase_loops(e) for e in group.episodes if is_eligible(e, among_successes=True)] for group in groups]
    enough = [routes for routes in won if len(routes) >= 3]
    if enough and all(len(np.unique(describe_all(name, descriptor, routes), axis=0)) == 1 for routes in enough):
        text = f"descriptor {name!r} is the same on all routes that win a task, so a credit on routes could never act"
        yield Finding("WARN", text, "check action_valid and state_key, or choose another --descriptor")


def _infos(episodes: Iterable[Episode]) -> Iterator[Info]:
    for episode in episodes:
        yield episode.initial_info
        yield from (step.info for step in episode.steps)
