"""What a run reports as it goes: metrics.jsonl, the trackers and transcripts.txt."""

import json
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from textwrap import indent
from typing import Any

import numpy as np

from tjpo_gym import metrics
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.attempts import is_counting
from tjpo_gym.descriptors import Descriptor
from tjpo_gym.diversity import Pairwise
from tjpo_gym.errors import InputError, warn
from tjpo_gym.records import Episode, Group, ScoredGroup, decision_points
from tjpo_gym.store.logs import append, read_metrics, write_metrics
from tjpo_gym.store.run_folder import METRICS, TENSORBOARD, TRANSCRIPTS, WARM_START, secrets_of, shareable_settings
from tjpo_gym.store.sharing import without_secrets
from tjpo_gym.strategies import label_groups
from tjpo_gym.text import printable

MAX_ENGINE_GAP = 0.15  # As a mean over tokens. It leaves room for rounding to bf16.
_IDLE_ITERATIONS = 5
_MAX_GROUPS_LABELLED = 16  # For the metrics alone. More would slow a tiny model's run.
_MAX_STRATEGIES = 12  # In a line of the metrics.
_MAX_CUT_SHARE = 0.25  # Of an iteration's replies, before a warning.


def check_trackers(config: TrainConfig) -> None:
    for name in config.trackers:
        if find_spec(name) is None:
            raise InputError(f"the tracker {name} is not installed; run `pip install {name}`.")


class Monitor:
    """Writes each iteration's metrics and transcripts, and sends the metrics to the trackers."""

    def __init__(self, config: TrainConfig, folder: Path, start: int, decode: Callable[[Any], str]) -> None:
        self._config = config
        self._folder = folder
        self._start_at = start
        self._decode = decode
        self._warn_once = cache(warn)
        self._idle_credit = 0  # Iterations in a row without any credit.
        self._alike = 0  # And those in which each task's successes were alike.
        self._had_variety = False
        self._trackers = [self._start(name) for name in dict.fromkeys(config.trackers)]

    def record(self, line: Mapping[str, Any], group: Group) -> None:
        iteration = line["iteration"]
        every = self._config.transcript_every
        append(self._folder / METRICS, without_secrets(json.dumps(line), secrets_of(vars(self._config))))
        self._track(iteration, line)
        self._warn(line)
        if not sys.stderr.isatty():  # There is no progress bar then.
            shown = ("success", "mean_return", "invalid_rate", "distinct_strategies", "diversity", "seconds")
            summary = ", ".join(f"{name} {line[name]:.3g}" for name in shown if line.get(name) is not None)
            print(f"Iteration {iteration + 1} of {self._config.iterations}: {summary}", file=sys.stderr, flush=True)
        if every and iteration % every == 0:
            ranked = sorted(group.episodes, key=metrics.total_reward)
            for rank, episode in (("best", ranked[-1]), ("worst", ranked[0])):
                title = f"Iteration {iteration}, {rank} of its group"
                append_transcript(self._folder, title, episode, self._decode, secrets_of(vars(self._config)))

    def record_sft(self, line: Mapping[str, Any]) -> None:
        append(self._folder / WARM_START, json.dumps(line))
        done = line["step"] + 1
        total = self._config.warm_start_steps
        if not sys.stderr.isatty() and done % math.ceil(total / 10) == 0:
            print(f"Warm start {done} of {total}: loss {line['loss']:.3g}", file=sys.stderr, flush=True)

    def record_evaluation(self, iteration: int, summary: Mapping[str, Any], seconds: float) -> None:
        line = {
            f"eval_{name}": summary[name] for name in ("success", "mean_length", "invalid_rate", "distinct_strategies")
        }
        line |= {"eval_diversity": summary["diversity"][self._config.descriptor]["pairwise"], "eval_seconds": seconds}
        lines = read_metrics(self._folder)
        write_metrics(self._folder, [old | line if old["iteration"] == iteration else old for old in lines])
        self._track(iteration, line)

    def lacks_evaluation(self) -> bool:
        return not any("eval_success" in line for line in read_metrics(self._folder)[-1:])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()

    def _warn(self, line: Mapping[str, Any]) -> None:
        """Say, once for each kind, what keeps the run from learning or a feature from acting."""
        self._idle_credit = self._idle_credit + 1 if line.get("diversity_advantage") == 0 else 0
        self._alike = self._alike + 1 if "diversity_advantage" in line and line["diversity"] == 0 else 0
        if line["cut_prompts"]:
            self._warn_once("prompts were too long, and lost history or their middle; cut_prompts counts them.")
        if line["invalid_rate"] == 1:
            self._warn_once(
                "every reply of an iteration was invalid, so there is nothing to learn from. Teach the format by "
                "--warm-start-from random --warm-start-steps 100, or read transcripts.txt and check --max-reply-tokens."
            )
        if line["cut_replies"] > _MAX_CUT_SHARE * line["steps"]:
            self._warn_once(
                "many replies were cut off; read transcripts.txt, and raise --max-reply-tokens if they need it."
            )
        self._had_variety |= bool(line["diversity"])
        is_the_papers = not (self._config.credit or self._config.has_coverage)
        if is_the_papers and self._alike >= _IDLE_ITERATIONS and (self._had_variety or not self._idle_credit):
            self._warn_once(
                f"each task's successes have been alike for {_IDLE_ITERATIONS} iterations; if the tasks have other "
                "solutions, the run has given them up, so try --functional coverage or a higher --diversity-weight."
            )
        elif is_the_papers and self._idle_credit >= _IDLE_ITERATIONS and not self._had_variety:
            self._warn_once(
                f"the diversity credit has been 0 for {_IDLE_ITERATIONS} iterations; it needs three eligible episodes "
                "of a task whose descriptors differ, which `tjpo check` tries."
            )
        if (line["sampler_gap"] or 0) > MAX_ENGINE_GAP:
            self._warn_once(
                f"the sampler's log-probabilities are over {MAX_ENGINE_GAP} from the trainer's; check that the engine "
                "has this run's weights, and that nothing else sends it any. If it has, try --no-overlap."
            )

    def _track(self, iteration: int, values: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log(
                {name: value for name, value in values.items() if isinstance(value, int | float)}, step=iteration
            )

    def _start(self, name: str) -> Any:
        from accelerate.tracking import TensorBoardTracker, WandBTracker  # Slow to import, and most runs do without.

        if name == "tensorboard":
            # It hides what a resumed run had logged after its checkpoint.
            tracker = TensorBoardTracker(TENSORBOARD, self._folder, purge_step=self._start_at)
            tracker.start()
            return tracker
        from wandb import Settings
        from wandb.errors import Error

        project = os.environ.get("WANDB_PROJECT", "tjpo-gym")
        options = {"name": self._folder.name, "dir": self._folder, "config": shareable_settings(self._config.stored())}
        # Left to itself, W&B also sends the command line, the machine's paths, the git remote and all that is printed.
        options["settings"] = Settings(x_disable_meta=True, disable_git=True, disable_code=True, console="off")
        # W&B names its folders [offline-]run-TIME-ID.
        earlier = sorted(path.name.partition("run-")[2] for path in self._folder.glob("wandb/*run-*-*"))
        if self._config.resume and earlier:
            options |= {"id": earlier[-1].partition("-")[2], "resume": "allow"}
        tracker = WandBTracker(project, **options)
        try:
            tracker.start()
        except Error as error:
            raise InputError(f"wandb cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        return tracker


def rollout_metrics(scored: Sequence[ScoredGroup], config: TrainConfig) -> dict[str, Any]:
    groups = [one.group for one in scored]
    samples = [step.extra for group in groups for episode in group.episodes for step in episode.steps]
    successes = (one.descriptors[[episode.success for episode in one.group.episodes]] for one in scored)
    terms = {name: np.concatenate([one.terms[name] for one in scored]) for name in scored[0].terms}
    scores = [Pairwise().score(points) for points in successes if len(points) >= 2]
    return {
        **metrics.outcomes(groups),
        **metrics.reward_metrics(groups),
        **{f"{name}_advantage": float(np.abs(term).mean()) for name, term in terms.items()},
        "diversity": metrics.mean_or_none(scores),
        "entropy": metrics.mean_or_none(-logprob for sample in samples for logprob in sample.logprobs),
        "tied_groups": fmean(map(metrics.is_tied, groups)),
        **count_cut(groups, config),
        "steps": len(samples),
        "distinct_prompts": len({sample.reply.prompt for sample in samples}),
        "prompt_tokens": fmean(len(sample.reply.prompt) for sample in samples),
        "reply_tokens": fmean(len(sample.reply.tokens) for sample in samples),
    }


def strategy_metrics(scored: Sequence[ScoredGroup], descriptor: Descriptor) -> dict[str, Any]:
    """Count the strategies of an iteration, and give the share of all episodes that each of the commonest won."""
    names = [one.strategies for one in scored]
    if not any(names):
        if not is_counting(descriptor):  # Its clusters would be numbered anew in each iteration.
            return {}
        groups = [one.group for one in scored[:_MAX_GROUPS_LABELLED]]
        names = [[label.won_by for label in own] for own in label_groups(groups, descriptor)]
    counts = Counter(name for own in names for name in own if name)
    return {
        "distinct_strategies": fmean(len(set(own) - {None}) for own in names),
        "strategies": {name: count / sum(map(len, names)) for name, count in counts.most_common(_MAX_STRATEGIES)},
    }


def count_cut(groups: Sequence[Group], config: TrainConfig) -> dict[str, int]:
    """Count the prompts that were shortened, and the free replies that reached their limit."""
    episodes = [episode for group in groups for episode in group.episodes]
    samples = (step.extra for episode in episodes for step in episode.steps if step.extra and config.replies == "free")
    return {
        "cut_prompts": sum(bool(info["prompt_cut"]) for episode in episodes for _, info in decision_points(episode)),
        "cut_replies": sum(len(sample.reply.tokens) >= config.max_reply_tokens for sample in samples),
    }


def update_metrics(updates: Sequence[Mapping[str, float]], config: TrainConfig) -> dict[str, Any]:
    """Turn the trainer's sums for each mini-batch into means."""
    tokens = sum(update["tokens"] for update in updates) or 1
    shares = {"clip_fraction": "clipped"} | ({"kl": "kl"} if config.kl_weight else {})
    if any("importance_weight" in update for update in updates):
        shares["importance_weight"] = "importance_weight"
    return {
        **{name: fmean(u[name] for u in updates) for name in ("loss", "merged_rows", "grad_norm", "learning_rate")},
        **{name: sum(update[key] for update in updates) / tokens for name, key in shares.items()},
        "updates": len(updates),
        "sampler_gap": next((u["sampler_gap"] / u["tokens"] for u in updates if u["tokens"]), None),
    }


def work_metrics(line: Mapping[str, Any], tokens_run: float, config: TrainConfig) -> dict[str, float]:
    tokens = line["steps"] * (line["prompt_tokens"] + line["reply_tokens"])
    passes = 3 if config.kl_weight else 2  # To sample, to learn, and for the reference.
    return {"tokens_per_second": tokens / line["seconds"], "work_saved": 1 - tokens_run / (passes * tokens)}


def append_transcript(
    folder: Path, title: str, episode: Episode, decode: Callable[[Any], str], secrets: Collection[str] = ()
) -> None:
    """Add an episode to transcripts.txt, with each prompt exactly as the model read it."""
    task = " ".join(episode.task_id.splitlines())
    lines = [f"===== {title}, task {task}: {'success' if episode.success else 'failure'} ====="]
    for number, step in enumerate(episode.steps, start=1):
        outcome = f"reward {step.reward:g}" + ("" if step.valid else ", invalid")
        # Indented, so that no prompt or reply can pass for a heading.
        lines += [f"Prompt {number}", indent(decode(step.extra.reply.prompt), "    ")]
        lines += [f"Reply {number} ({outcome})", indent(step.action, "    ")]
    append(folder / TRANSCRIPTS, *(printable(without_secrets(line, secrets)) for line in lines), "")
