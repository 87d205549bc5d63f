"""Stored runs and evaluations, with those that differ only in their seed pooled."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.stats import t as student

from tjpo_gym.agents.config import FREE_TO_CHANGE
from tjpo_gym.agents.run import run_folder
from tjpo_gym.agents.run.monitor import read_metrics
from tjpo_gym.agents.run.stored_evaluation import read_evaluation
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import fingerprint

# Settings that change no result, or that the method's name already tells.
_UNTOLD = FREE_TO_CHANGE | {"seed", "preset", "eval_every", "format_version", "base_advantage"}
_UNTOLD |= {"credit_on_routes", "credit_among_successes", "env_kwargs_in_python"}
_OF_THE_CREDIT = ("diversity_weight", "descriptor", "functional")
_CONDITIONS: tuple[str, ...] = ("env", "env_kwargs", "split", "tasks", "rollouts", "replies", "temperature")
_CONDITIONS += ("presence_penalty", "repetition_penalty")


class Estimate(NamedTuple):
    mean: float
    interval: Sequence[float] | None


@dataclass(frozen=True)
class Result:
    folder: Path
    figures: dict[str, Any]  # Empty for a run that has not finished.
    metrics: list[dict[str, Any]]
    settings: dict[str, Any]
    seed: int | None  # Of the training, if there was any.


@dataclass(frozen=True)
class Pool:
    label: str
    results: list[Result]

    @property
    def evaluated(self) -> list[dict[str, Any]]:
        return [result.figures for result in self.results if result.figures]

    def estimate(self, *path: str, interval: Sequence[str] = ()) -> Estimate | None:
        """Average the figure at `path` over seeds, with a 95% t interval. One seed has the `interval` at that path."""
        values = [found for figures in self.evaluated if (found := _look_up(figures, path)) is not None]
        if not values:
            return None
        if len(values) == 1:
            is_alone = interval and len(self.evaluated) == 1
            return Estimate(values[0], _look_up(self.evaluated[0], interval) if is_alone else None)
        margin = student.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5
        return Estimate(fmean(values), (fmean(values) - margin, fmean(values) + margin))

    def success(self) -> Estimate | None:
        return self.estimate("success", interval=["success_ci"])

    def diversity(self, descriptor: str, score: str = "pairwise") -> Estimate | None:
        return self.estimate("diversity", descriptor, score, interval=[f"{score}_ci", descriptor])


def _look_up(figures: Any, path: Sequence[str]) -> Any:
    return reduce(lambda part, key: (part or {}).get(key), path, figures)


def read_result(folder: Path) -> Result:
    is_run, is_evaluated = run_folder.holds_run(folder), (folder / run_folder.EVALUATION).is_file()
    if not is_run and not is_evaluated:
        raise InputError(f"{folder} is no folder from `tjpo train` or `tjpo eval`.")
    figures = read_evaluation(folder) if is_evaluated else {}
    if figures.get("pass_at_k"):
        figures["pass_at_all"] = max(figures["pass_at_k"].values())
    training = run_folder.read_config(folder) if is_run else figures.get("training") or {}
    settings = {name: value for name, value in training.items() if name not in _UNTOLD and not name.startswith("eval_")}
    if not settings.get("diversity_weight"):
        settings = {name: value for name, value in settings.items() if name not in _OF_THE_CREDIT}
    under = f", under a {figures['intervention']}" if figures.get("intervention") else ""
    settings |= {"method": (figures.get("method") or training["method"]) + under}
    settings |= {f"eval {name}": figures[name] for name in _CONDITIONS if name in figures}
    metrics = read_metrics(folder) if is_run else []
    return Result(folder, figures, metrics, settings, training.get("seed", figures.get("seed")))


def pool(results: Sequence[Result]) -> list[Pool]:
    """Pool the results over seeds. A label has the method, and the settings that differ from the first pool's."""
    members: dict[tuple[str, int], list[Result]] = {}
    repeats: Counter[tuple[str, int | None]] = Counter()
    for result in results:
        # Each seed may start from its own model, such as a shared warm start.
        key = json.dumps(result.settings | {"model": _model_family(result)}, sort_keys=True)
        # A run that was evaluated twice is not two seeds.
        repeats[key, result.seed] += 1
        members.setdefault((key, repeats[key, result.seed]), []).append(result)
    usual: dict[str, Any] = {}
    pools: list[Pool] = []
    for (key, _), same in members.items():
        settings = json.loads(key)
        changes = [f"{name} {value}" for name, value in settings.items() if usual.setdefault(name, value) != value]
        changes = [change for change in changes if not change.startswith("method ")]
        label = settings["method"] + (f" ({', '.join(changes)})" if changes else "")
        taken = sum(other.label.startswith(label) for other in pools)
        pools.append(Pool(f"{label} #{taken + 1}" if any(other.label == label for other in pools) else label, same))
    return pools


def _model_family(result: Result) -> str | None:
    model = result.settings.get("model")
    if model and Path(model).name == run_folder.MODEL and run_folder.holds_run(source := Path(model).parent):
        settings = {name: value for name, value in run_folder.read_config(source).items() if name not in _UNTOLD}
        return f"from a run {fingerprint(json.dumps(settings, sort_keys=True))[:4]}"
    return model
