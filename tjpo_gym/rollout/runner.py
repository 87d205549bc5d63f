"""Plays groups of episodes side by side."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from tjpo_gym.contract.conventions import is_success, require_task, state_of, task_of
from tjpo_gym.errors import InputError, WorkerError, require_integer, require_number, require_positive, warn
from tjpo_gym.hashing import derive_seed
from tjpo_gym.records import Episode, Group, Info, PendingReply, Policy, Reply, Step, TrainerState, Turn, Unscored
from tjpo_gym.rollout.local_pool import EnvFactory, StepContext
from tjpo_gym.rollout.scoring import TRANSCRIPT, is_scored, with_score
from tjpo_gym.rollout.vector import VectorEnv
from tjpo_gym.text import printable

Task = int | str  # A seed for `reset`, or a task id.
Result = TypeVar("Result")

MAX_GROUPS_BY_DEFAULT = 64
_MIN_EPISODES_FOR_A_RATE = 32  # Among fewer, one unlucky error would be a large share.
_PATIENCE = 0.25  # Seconds that the policy waits for environments in threads, before it goes on without the slow ones.
_PATIENCE_WITH_PENDING_REPLIES = 0.01
_MAX_LEFT_BEHIND = 64  # Threads that hung or were leaked. New workers are rid of them.


class _Played(NamedTuple):
    episode: Episode
    unscored: Unscored | None  # If its reward is still to come.


class GroupRunner:
    """Plays each task `group_size` times, and asks the policy for all unfinished episodes' actions at once.

    Args:
        make_env: Returns a new environment, with its wrappers. Its episodes must end.
        group_size: Episodes for each task.
        workers: Processes that share the environments. With 0 they run in this one. The results are the same.
        timeout: Seconds after which a worker that is still in one reset or step counts as hung.
        max_envs: The most environments that are open at once, by default 64 groups. A group may be played in parts.
        threads: The most environments that a process steps at once, for those that wait. A slow one then holds up no
            other, so the policy's batches can vary from run to run.
        max_error_rate: An episode whose environment raises or times out is dropped from its group, until more than this
            share of all episodes so far, or of 32, has been. Then the error is raised.
    """

    def __init__(
        self,
        make_env: EnvFactory,
        *,
        group_size: int = 8,
        workers: int = 0,
        timeout: float = 600.0,
        max_envs: int | None = None,
        threads: int = 0,
        max_error_rate: float = 0.0,
    ) -> None:
        if not callable(make_env):
            raise InputError(f"make_env must be a function that makes a new environment; got {make_env!r}.")
        require_integer("group_size", group_size, 1)
        require_integer("workers", workers, 0)
        require_positive("timeout", timeout)
        if max_envs is not None:
            require_integer("max_envs", max_envs, 1)
        require_integer("threads", threads, 0)
        require_number("max_error_rate", max_error_rate, 0, 1)
        options: dict[str, Any] = {"workers": workers, "threads": threads, "returns_errors": max_error_rate > 0}
        self._make_envs = partial(VectorEnv, make_env, group_size=group_size, timeout=timeout, **options)
        self._max_error_rate = max_error_rate
        self._played = 0
        self._dropped = 0
        self._left_behind = 0
        self._group_size = group_size
        max_envs = max_envs or MAX_GROUPS_BY_DEFAULT * group_size
        self._num_envs = max_envs // group_size * group_size or max_envs  # Whole groups, if one fits.
        self._envs: VectorEnv | None = None
        self.trainer_state = TrainerState()  # For a dataset's reward functions.
        self.reset_options: dict[Task, dict[str, Any]] = {}  # For the tasks that are seeds.
        # For a display of progress: it is told how many steps were just taken, and how many episodes they ended.
        self.on_steps: Callable[[int, int], object] = lambda steps, ended: None

    def collect(self, policy: Policy, tasks: Iterable[Task], *, seed: int = 0) -> list[Group]:
        """Play a group for each task, in order. A task is a seed for `reset` (an integer) or a task id (a string).

        An episode's random stream depends only on `seed`, the task and the rollout's number.
        """
        if isinstance(tasks, str):
            raise InputError(f"tasks must be a list of seeds or task ids; got the single string {tasks!r}.")
        size = self._group_size
        queue = [(task, rollout) for task in map(_checked, tasks) for rollout in range(size)]
        played: list[_Played | None] = []
        self._played += len(queue)
        first_starts: dict[Task, tuple[str, str]] = {}
        try:
            for start in range(0, len(queue), self._num_envs):
                played += self._play(policy, queue[start : start + self._num_envs], seed, first_starts)
            by_task = [(queue[at][0], list(filter(None, played[at : at + size]))) for at in range(0, len(queue), size)]
            at_once = max(self._num_envs // size, 1)
            groups = []
            for start in range(0, len(by_task), at_once):
                groups += self._scored(by_task[start : start + at_once])
            if self._left_behind >= _MAX_LEFT_BEHIND:
                self.close()
            return groups
        except BaseException:
            self.close()  # Workers may hold unread answers, which the next call would take for its own.
            raise

    def close(self) -> None:
        """Close the environments and stop the workers. A later `collect` starts new ones."""
        envs = self._envs
        self._envs = None
        self._left_behind = 0
        if envs is not None:
            envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _play(
        self, policy: Policy, rollouts: Sequence[tuple[Task, int]], seed: int, first_starts: dict[Task, tuple[str, str]]
    ) -> list[_Played | None]:
        envs = self._envs = self._envs or self._make_envs()
        resets = {i: reset_arguments(task, seed) for i, (task, _) in enumerate(rollouts)}
        for i, (task, _) in enumerate(rollouts):
            resets[i] |= {"options": self.reset_options[task]} if task in self.reset_options else {}
        rngs = [np.random.default_rng([derive_seed("policy", seed, task), rollout]) for task, rollout in rollouts]
        calls = {i: resets[i] | {"rollout": rollout} for i, (_, rollout) in enumerate(rollouts)}

        starts: dict[int, tuple[Any, Info]] = {}
        steps: list[list[Step]] = [[] for _ in rollouts]
        tokens: list[list[Sequence[int] | None]] = [[] for _ in rollouts]
        played: dict[int, _Played] = {}
        asked: dict[int, Reply | PendingReply] = {}
        running: dict[int, Reply | None] = dict.fromkeys(calls)  # What each busy environment got, or None for a reset.
        results = envs.call("reset", calls, _PATIENCE)
        while True:
            given = {i: running.pop(i) for i in results}
            turns = {}
            for i, result in sorted(self._without_errors(results).items()):
                reply = given[i]
                if reply is None:
                    task = rollouts[i][0]
                    _check_start(task, result, first_starts.setdefault(task, (task_of(*result), state_of(*result))))
                    starts[i] = result
                    turns[i] = Turn(result[0], result[1], rngs[i])
                    continue
                observation, reward, terminated, truncated, info = result
                said = {"reply": reply.text, "thought": info["reply_thought"]} if "reply_thought" in info else {}
                steps[i].append(Step(observation, reply.text, float(reward), info, extra=reply.extra, **said))
                tokens[i].append(reply.tokens)
                if terminated or truncated:
                    success = is_success(float(reward), terminated, info)
                    episode = Episode(task_of(*starts[i]), starts[i][0], starts[i][1], tuple(steps[i]), success)
                    transcript = info.pop(TRANSCRIPT, None)
                    played[i] = _Played(episode, transcript and Unscored(transcript, tokens[i]))
                    self._left_behind += info.get("leaked_threads", 0)
                else:
                    turns[i] = Turn(observation, info, rngs[i])
            self.on_steps(sum(map(bool, given.values())), len(given) - len(turns))
            if not (turns or asked or running):
                return [played.get(i) for i in resets]

            started = time.monotonic()
            asked |= _ask(policy, turns, lambda i: StepContext(resets[i], starts[i], len(steps[i]) + 1))
            arrived = _take_arrived(asked, waits=not running)
            # A slow policy gains much from a full batch, so it is worth a longer wait.
            patience = max(_PATIENCE, (time.monotonic() - started) / 4)
            running |= arrived
            actions = {i: reply.text for i, reply in arrived.items()}
            results = envs.call("step", actions, _PATIENCE_WITH_PENDING_REPLIES if asked else patience)

    def _scored(self, by_task: Sequence[tuple[Task, list[_Played]]]) -> list[Group]:
        """Make the groups. Episodes that wait for their reward get it, from one environment for each group."""
        indices = range(0, len(by_task) * self._group_size, self._group_size)
        calls = {}
        for index, (_, played) in zip(indices, by_task, strict=True):
            if waiting := [one.unscored for one in played if one.unscored]:
                calls[index] = (played[0].episode.task_id, waiting, self.trainer_state)
        results = self._envs.call("score", calls) if self._envs and calls else {}
        scores_of = self._without_errors(results, episodes={index: len(call[1]) for index, call in calls.items()})
        groups = []
        for index, (task, played) in zip(indices, by_task, strict=True):
            if index in calls and index not in scores_of:
                played = [one for one in played if not one.unscored]
            scores = iter(scores_of.get(index, ()))
            episodes = [with_score(one.episode, next(scores)) if one.unscored else one.episode for one in played]
            kept = tuple(filter(is_scored, episodes))
            task_id = played[0].episode.task_id if played else str(task)
            groups.append(Group(task_id, kept, unscored=len(played) - len(kept)))
        return groups

    def _without_errors(self, results: dict[int, Any], episodes: dict[int, int] | None = None) -> dict[int, Any]:
        """Count and drop the errors. Each costs one episode, or as many as `episodes` says."""
        for index, error in results.items():
            if not isinstance(error, Exception):
                continue
            is_first = not self._dropped
            self._left_behind += _MAX_LEFT_BEHIND * isinstance(error, WorkerError)  # One that hangs may hold a core.
            self._dropped += episodes[index] if episodes else 1
            if self._dropped > self._max_error_rate * max(self._played, _MIN_EPISODES_FOR_A_RATE):
                error.add_note(
                    f"{self._dropped} of {self._played} episodes have failed, which is more than the allowed share of "
                    f"{self._max_error_rate:g}."
                )
                raise error
            if is_first:
                text = printable(" ".join([repr(error), *getattr(error, "__notes__", ())[:1]]))
                warn(f"an episode was dropped after {text}")
        return {i: result for i, result in results.items() if not isinstance(result, Exception)}


def map_turns(function: Callable[[Turn], Result], turns: Sequence[Turn]) -> list[Result]:
    """Apply `function` to each turn. An error is marked with its turn, so that the runner can name the task."""
    results = []
    for turn in turns:
        try:
            results.append(function(turn))
        except Exception as error:
            vars(error)["turn"] = turn
            raise
    return results


def _checked(task: object) -> Task:
    if isinstance(task, str):
        return task
    if isinstance(task, Integral) and int(task) >= 0:
        return int(task)
    raise InputError(f"a task must be a seed (a whole number of at least 0) or a task id (a string); got {task!r}.")


def _ask(policy: Policy, turns: dict[int, Turn], context_of: Callable[[int], StepContext]) -> dict[int, Reply]:
    if not turns:
        return {}
    try:
        replies = policy(list(turns.values()))
    except Exception as error:
        culprit = vars(error).pop("turn", None)
        context = context_of(next((i for i, turn in turns.items() if turn is culprit), min(turns)))
        if culprit is None:
            error.add_note(f"The policy was given {len(turns)} turns, the first of them {context}.")
            raise
        with context:
            raise
    if len(replies) != len(turns):
        raise InputError(f"the policy must give one reply for each of {len(turns)} turns; got {len(replies)}.")
    if not isinstance(replies[0], Reply | PendingReply):
        raise InputError(f"the policy must give each action as a Reply(text); got {replies[0]!r}.")
    return dict(zip(turns, replies, strict=True))


def _take_arrived(asked: dict[int, Reply | PendingReply], *, waits: bool) -> dict[int, Reply]:
    """Take out all the replies that there are. With `waits`, that is at least one."""
    pending = [one for one in asked.values() if isinstance(one, PendingReply) and not one.future.done()]
    if pending and len(pending) == len(asked):
        if pending[0].advance:
            pending[0].advance()
        elif waits:
            wait([one.future for one in pending], return_when=FIRST_COMPLETED)
    arrived = {i: asked.pop(i) for i, one in list(asked.items()) if isinstance(one, Reply) or one.future.done()}
    return {i: one if isinstance(one, Reply) else one.to_reply(one.future.result()) for i, one in arrived.items()}


def reset_arguments(task: Task, seed: int) -> dict[str, Any]:
    if isinstance(task, int):
        return {"seed": task}
    return {"seed": derive_seed("environment", seed, task), "options": {"task_id": task}}


def _check_start(task: Task, start: tuple[Any, Info], first_start: tuple[str, str]) -> None:
    """Refuse a group whose episodes begin differently, since advantages compare them."""
    if (task_of(*start), state_of(*start)) != first_start:
        raise InputError(
            f"the copies of the environment started differently for task {task!r}; "
            "make reset() call super().reset(seed=seed) and draw only from self.np_random."
        )
    if isinstance(task, str):
        require_task(task, *start)
