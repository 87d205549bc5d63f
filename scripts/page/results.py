"""Stored runs and evaluations, with those that differ only in their seed pooled."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.special import stdtrit

from tjpo_gym.agents.config import FREE_TO_CHANGE, TrainConfig
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import fingerprint
from tjpo_gym.store import run_folder
from tjpo_gym.store.evaluations import read_evaluation
from tjpo_gym.store.logs import read_metrics
from tjpo_gym.store.sharing import shareable
from tjpo_gym.strategies import NOTHING_COUNTED

# Settings that change no result, or that the method's name already tells.
_NOT_IN_LABELS = FREE_TO_CHANGE | {"seed", "preset", "eval_every", "format_version", "base_advantage"}
_NOT_IN_LABELS |= {"credit_on_routes", "credit_among_successes", "way_names"}
_OF_THE_CREDIT = ("diversity_weight", "descriptor", "functional", "credit", "max_success_drop")
_CONDITIONS: tuple[str, ...] = ("env", "env_kwargs", "split", "tasks", "rollouts", "replies", "temperature")
_CONDITIONS += ("presence_penalty", "repetition_penalty", "max_reply_tokens", "endpoint", "outage")
# The shares of episodes that are in no other figure.
LEFT_OUT = {"env_error_rate": "dropped after an error", "unscored_rate": "left out for a reward of None"}
MAX_STRATEGIES = 12  # In a table.
COMPARED = ("success", "mean_return", "distinct_strategies", "mean_length", "wasted_steps")
_SHARES = ("success", "pass_at_all", "invalid_rate", "determinantal", *LEFT_OUT)


class Estimate(NamedTuple):
    mean: float
    interval: Sequence[float] | None
    margin: float | None = None  # Over seeds: half of the interval before it was cut to the metric's range.


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: dict[str, Any]  # Empty for a run that has not finished.
    iterations: list[dict[str, Any]]
    settings: dict[str, Any]
    seed: int | None  # Of the training, if there was any.


@dataclass(frozen=True)
class SeedGroup:
    label: str
    results: list[Result]

    @property
    def folders(self) -> str:
        """Name the folders without the paths that lead to them on this machine."""
        return ", ".join(map(_short_name, (result.folder for result in self.results)))

    @property
    def evaluated(self) -> list[dict[str, Any]]:
        return [result.metrics for result in self.results if result.metrics]

    def estimate(self, *path: str, interval: Sequence[str] = ()) -> Estimate | None:
        """Average the metric at `path` over seeds, with a 95% t interval. One seed has the `interval` at that path."""
        values = [found for metrics in self.evaluated if (found := _look_up(metrics, path)) is not None]
        if not values:
            return None
        if len(values) == 1:
            is_alone = interval and len(self.evaluated) == 1
            return Estimate(values[0], _look_up(self.evaluated[0], interval) if is_alone else None)
        margin = _margin(values)
        mean = fmean(values)
        may_be_negative = path[0] == "mean_return" or path[0].startswith("rewards/")
        low = mean - margin if may_be_negative else max(mean - margin, 0.0)
        high = min(mean + margin, 1.0) if path[-1] in _SHARES else mean + margin
        return Estimate(mean, (low, high), margin)

    def success(self) -> Estimate | None:
        return self.estimate("success", interval=["success_ci"])

    def diversity(self, descriptor: str, score: str = "pairwise") -> Estimate | None:
        return self.estimate("diversity", descriptor, score, interval=[f"{score}_ci", descriptor])


def paired_differences(pools: Sequence[SeedGroup]) -> Iterator[tuple[SeedGroup, dict[str, Estimate]]]:
    """Yield each pool that has seeds in common with the first, and its mean lead over that one in those seeds."""
    first = {result.seed: result.metrics for result in pools[0].results if result.metrics} if pools else {}
    for one in pools[1:]:
        pairs = [(result.metrics, first[result.seed]) for result in one.results if result.seed in first]
        found = {}
        for key in COMPARED:
            leads = [ours[key] - base[key] for ours, base in pairs if None not in (ours.get(key), base.get(key))]
            if leads:
                mean = fmean(leads)
                found[key] = Estimate(mean, (mean - _margin(leads), mean + _margin(leads)) if leads[1:] else None)
        if found:
            yield one, found


def _margin(values: Sequence[float]) -> float:
    """Return half of the 95% t interval of a mean."""
    return float(stdtrit(len(values) - 1, 0.975) * stdev(values) / len(values) ** 0.5)


def _short_name(folder: Path) -> str:
    if folder.is_absolute() and folder.parent.is_relative_to(Path.cwd()) and Path.cwd() != Path(folder.anchor):
        return str(folder.relative_to(Path.cwd()))
    return folder.name if folder.is_absolute() or ".." in folder.parts else str(folder)


def _look_up(metrics: Any, path: Sequence[str]) -> Any:
    return reduce(lambda part, key: (part or {}).get(key), path, metrics)


def reward_means(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the mean of each of a dataset's reward functions, by its name."""
    names = ((re.fullmatch("rewards/(.*)/mean", key), value) for key, value in metrics.items())
    return {name[1]: value for name, value in names if name and value is not None}


def under_intervention(metrics: Mapping[str, Any]) -> str:
    passes = f" that passes after try {metrics['outage_tries']}" if metrics.get("outage_tries") else ""
    return f", under a {metrics['intervention']}{passes}" if metrics.get("intervention") else ""


def blocked_rows(metrics: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each blocked tool or command, worst first, with its figures and what the agent turned to."""
    parts = metrics.get("by_category", {}).get("blocked", {})
    for name, part in sorted(parts.items(), key=lambda item: item[1]["success"]):
        if "has_alternative" in part:  # An earlier release did not say.
            missing = (
                "nothing, though some wins do without it"
                if part["has_alternative"]
                else "no alternative in any rollout"
            )
            yield name, part, (part["turned_to"] or missing).replace(NOTHING_COUNTED, "an answer with no tool")


def wins_in_words(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Say how far a logged agent's wins of one task really differ."""
    found = metrics.get("wins_compared")
    if not found:
        return
    if not found["tasks"]:
        yield "No task was won twice, so the log cannot show a second way to win."
        return
    yield f"Of the {found['tasks']} tasks that were won twice or more, the wins differ"
    yield f"  in {found['differ_in_sequence']} by their sequence of tools,"
    yield f"  in {found['differ_in_strategy']} by strategy, so that neither win's tools are among the other's,"
    changing = ", ".join(found["changing_tools"]) or "none"
    yield f"  in {found['differ_in_changes']} by the tools that, going by their names, may change something:"
    yield f"    {changing:.300}."


def read_result(folder: Path) -> Result:
    is_run = run_folder.holds_run(folder)
    is_evaluated = (folder / run_folder.EVALUATION).is_file()
    if not is_run and not is_evaluated:
        raise InputError(f"{folder} is no folder from `tjpo train` or `tjpo eval`.")
    metrics = read_evaluation(folder) if is_evaluated else {}
    if metrics.get("pass_at_k"):
        metrics["pass_at_all"] = list(metrics["pass_at_k"].values())[-1]
    if metrics.get("pass_hat_k"):
        metrics["pass_hat_all"] = list(metrics["pass_hat_k"].values())[-1]
    training = run_folder.read_config(folder) if is_run else metrics.get("training") or {}
    family = _model_family(training.get("model"))
    # A folder of format 1 may hold secrets, and the settings become labels.
    training = training and run_folder.shareable_settings(training | TrainConfig.from_stored(training).stored())
    settings = {
        name: value for name, value in training.items() if name not in _NOT_IN_LABELS and not name.startswith("eval_")
    }
    settings |= {"model": family} | settings.pop("functions", {})
    if not settings.get("diversity_weight"):
        settings = {name: value for name, value in settings.items() if name not in _OF_THE_CREDIT}
    elif settings.get("functional") == "coverage" and not settings.get("credit"):  # The method's name tells it.
        settings = {name: value for name, value in settings.items() if name not in ("diversity_weight", "functional")}
    method = shareable(metrics.get("method") or training["method"], "model")
    settings |= {"method": method + under_intervention(metrics)}
    settings |= {f"eval {name}": shareable(metrics[name]) for name in _CONDITIONS if name in metrics}
    settings |= {
        f"eval {name}": value
        for name, value in metrics.get("prompting", {}).items()
        if (value or None) != (training.get(name) or None)
    }
    if checkpoint := re.search(r"(iteration|warm-start)-\d+$", str(metrics.get("model"))):
        settings["checkpoint"] = checkpoint[0]
    has_functions = re.search("custom (advantage|loss)", method) or training.get("made_env_in_python")
    if has_functions and "functions" not in training:
        settings["run"] = folder.name  # Format 1 does not say which functions those were.
    iterations = read_metrics(folder) if is_run else []
    return Result(folder, metrics, iterations, settings, training.get("seed", metrics.get("seed")))


def pool(results: Sequence[Result]) -> list[SeedGroup]:
    """Pool the results over seeds. A label has the method, and the settings that differ from the first pool's."""
    members: dict[tuple[str, int], list[Result]] = {}
    repeats: Counter[tuple[str, int | None]] = Counter()
    for result in results:
        key = json.dumps(result.settings, sort_keys=True, default=str)
        # A run that was evaluated twice is not two seeds.
        repeats[key, result.seed] += 1
        members.setdefault((key, repeats[key, result.seed]), []).append(result)
    usual = json.loads(next(iter(members))[0]) if members else {}
    pools: list[SeedGroup] = []
    for (key, _), same in members.items():
        settings = json.loads(key)
        for name in settings.keys() - usual.keys() - {"checkpoint"}:  # Those of the credit, if the first has none.
            usual[name] = settings[name]
        changes = [f"{name} {value}" for name, value in settings.items() if usual.get(name) != value]
        changes = [change for change in changes if not change.startswith("method ")]
        label = settings["method"] + (f" ({', '.join(changes)})" if changes else "")
        taken = sum(other.label.startswith(label) for other in pools)
        is_repeated = any(other.label == label for other in pools)
        pools.append(SeedGroup(f"{label} #{taken + 1}" if is_repeated else label, same))
    return pools


def _model_family(model: str | None) -> str | None:
    """Name the model that a run starts from. Each seed may have its own, such as a shared warm start."""
    if model and Path(model).name == run_folder.MODEL and run_folder.holds_run(Path(model).parent):
        stored = run_folder.read_config(Path(model).parent)
        settings = {name: value for name, value in stored.items() if name not in _NOT_IN_LABELS}
        return f"from a run {fingerprint(json.dumps(settings, sort_keys=True))[:4]}"
    return shareable(model, "model")
