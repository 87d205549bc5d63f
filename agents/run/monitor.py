"""What a run tells about itself as it goes: metrics, trackers and transcripts."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from tjpo_gym import metrics
from tjpo_gym.agents.config import TrainConfig
from tjpo_gym.agents.estimators import Terms, descriptor_rows
from tjpo_gym.agents.policy.base import Sample
from tjpo_gym.agents.run import logs, run_folder
from tjpo_gym.diversity import Pairwise
from tjpo_gym.errors import InputError
from tjpo_gym.records import Group, decision_points


def check_trackers(config: TrainConfig) -> None:
    for name in config.trackers:
        if find_spec(name) is None:
            raise InputError(f"the tracker {name} is not installed; run `pip install {name}`.")


class Monitor:
    """Writes for the leading process."""

    def __init__(self, config: TrainConfig, folder: Path, start: int) -> None:
        self._config, self._folder, self._start_at = config, folder, start
        self._has_warned = False
        self._trackers = [self._start(name) for name in dict.fromkeys(config.trackers)]

    def record(self, line: Mapping[str, Any], groups: Sequence[Group]) -> None:
        iteration, every = line["iteration"], self._config.transcript_every
        logs.append_metrics(self._folder, line)
        self._track(iteration, line)
        if line["cut_prompts"] and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "Warning: %d prompts were too long, and lost their middle; the metrics count them as cut_prompts.",
                line["cut_prompts"],
            )
        if every and iteration % every == 0:
            ranked = sorted(groups[0].episodes, key=metrics.total_reward)
            for rank, episode in (("best", ranked[-1]), ("worst", ranked[0])):
                logs.append_transcript(self._folder, f"Iteration {iteration}, {rank} of its group", episode)

    def record_evaluation(self, iteration: int, figures: Mapping[str, Any]) -> None:
        logs.amend_metrics(self._folder, iteration, figures)
        self._track(iteration, figures)

    def lacks_evaluation(self) -> bool:
        return not any("eval_success" in line for line in logs.read_metrics(self._folder)[-1:])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()

    def _track(self, iteration: int, values: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log({name: value for name, value in values.items() if value is not None}, step=iteration)

    def _start(self, name: str) -> GeneralTracker:
        if name == "tensorboard":
            # It hides what a resumed run had logged after its checkpoint.
            tracker = TensorBoardTracker(run_folder.TENSORBOARD, self._folder, purge_step=self._start_at)
            tracker.start()
            return tracker
        from wandb.errors import Error

        project = os.environ.get("WANDB_PROJECT", "tjpo-gym")
        options = {"name": self._folder.name, "dir": self._folder, "config": asdict(self._config)}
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


def rollout_metrics(groups: Sequence[Group], descriptor: str) -> dict[str, Any]:
    samples: list[Sample] = [step.extra for group in groups for episode in group.episodes for step in episode.steps]
    surprise = metrics.mean_or_none(-logprob for sample in samples for logprob in sample.logprobs)
    solved = metrics.successes_by_task(groups)
    scores = [Pairwise().score(descriptor_rows(episodes, descriptor)) for episodes in solved]
    return {
        **metrics.outcomes(groups),
        "diversity": metrics.mean_or_none(scores),
        "entropy": surprise,
        "tied_groups": fmean(map(metrics.is_tied, groups)),
        "cut_prompts": count_cut_prompts(groups),
        "steps": len(samples),
        "distinct_prompts": len({sample.choice.prompt for sample in samples}),
        "prompt_tokens": fmean(len(sample.choice.prompt) for sample in samples),
        "reply_tokens": fmean(len(sample.choice.tokens) for sample in samples),
    }


def count_cut_prompts(groups: Sequence[Group]) -> int:
    episodes = (episode for group in groups for episode in group.episodes)
    return sum(bool(info["prompt_cut"]) for episode in episodes for _, info in decision_points(episode))


def advantage_sizes(terms: Sequence[Terms]) -> dict[str, float]:
    return {
        f"{name}_advantage": float(np.abs(np.concatenate([values for parts in terms for values in parts[name]])).mean())
        for name in terms[0]
    }


def timings(started: float, played: float, estimated: float, updated: float) -> dict[str, float]:
    return {
        "rollout_seconds": played - started,
        "advantage_seconds": estimated - played,
        "update_seconds": updated - estimated,
        "seconds": perf_counter() - started,
    }


def work_metrics(line: Mapping[str, Any], tokens_run: int, config: TrainConfig) -> dict[str, float]:
    tokens = line["steps"] * (line["prompt_tokens"] + line["reply_tokens"])
    passes = 3 if config.kl_weight else 2  # To sample, to learn, and for the reference.
    return {"tokens_per_second": tokens / line["seconds"], "work_saved": 1 - tokens_run / (passes * tokens)}


def evaluation_metrics(summary: Mapping[str, Any], descriptor: str, seconds: float) -> dict[str, Any]:
    line = {f"eval_{name}": summary[name] for name in ("success", "mean_length", "invalid_rate")}
    return line | {"eval_diversity": summary["diversity"][descriptor]["pairwise"], "eval_seconds": seconds}
