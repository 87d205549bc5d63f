"""The coverage credit for TRL's `GRPOTrainer`."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from tjpo_gym.calling import name_of, start
from tjpo_gym.descriptors import Descriptor
from tjpo_gym.errors import InputError
from tjpo_gym.integrations.chats import coverage_credit


def coverage_reward(reward: Callable[..., Any], *, descriptor: Descriptor | None = None) -> Callable[..., Any]:
    """Wrap a reward function, so that it adds `coverage_credit` among the completions of each prompt.

    A group may be spread over processes, so each of them must call the result, as TRL does.
    """
    if not callable(reward) or hasattr(reward, "parameters"):
        raise InputError(f"coverage_reward wraps a reward function, and no model or list; got {reward!r:.100}.")

    def with_credit(prompts: Sequence[Any], completions: Sequence[Any], **more: Any) -> list[float | None]:
        from accelerate import PartialState  # It imports torch.
        from accelerate.utils import gather_object

        values = reward(prompts=prompts, completions=completions, **more)
        values = start(values).result() if inspect.iscoroutine(values) else values
        values = [None if value is None else float(value) for value in values]
        if len(values) != len(completions):
            raise InputError(f"{name_of(reward)} gave {len(values)} rewards for {len(completions)} completions.")
        chats = [[{"role": "assistant", "content": one}] if isinstance(one, str) else one for one in completions]
        everyones = gather_object(list(zip(map(repr, prompts), chats, values, strict=True)))
        groups = defaultdict(list)
        for at, (task, _, _) in enumerate(everyones):
            groups[task].append(at)
        credits: dict[int, float] = {}
        for group in groups.values():
            _, of_group, paid = zip(*(everyones[at] for at in group), strict=True)
            credits |= dict(zip(group, coverage_credit(of_group, paid, descriptor=descriptor).tolist(), strict=True))
        first = PartialState().process_index * len(values)  # TRL gives each process as many.
        if "log_metric" in more:
            more["log_metric"](
                f"rewards/{name_of(reward)}/without_credit", fmean([v for v in values if v is not None] or [0])
            )
        return [None if value is None else value + credits[first + at] for at, value in enumerate(values)]

    with_credit.__name__ = name_of(reward)
    return with_credit
