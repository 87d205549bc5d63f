"""Runs the TJPO paper's experiments with the presets for a CPU, and writes their tables and plots.

It takes hours. Stop it at any time: what has finished is not run again, and a run goes on from its checkpoint.
"""

import io
import json
import re
import shlex
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from experiments import BASELINE, SUITES, WARM, Setting, Suite, Tuned
from reproduce_tables import write_tables
from tjpo_gym.scripts import compare, settings
from tjpo_gym.scripts.main import main as tjpo

MAX_SUCCESS_LOST = 0.03


@dataclass(frozen=True)
class Options:
    suites: tuple[str, ...] = tuple(SUITES)
    seeds: int = 3
    out: Path = Path("runs/reproduce")
    docs: Path = Path("docs")
    """The folder of results.md, whose marked sections are replaced."""
    sweeps: Path = Path(__file__).parent / "sweeps"
    """The folder for the sweeps from which the weights are chosen."""
    jobs: int | None = None
    """Runs at once. Each has one thread, so that results do not depend on this."""
    flags: str = ""
    """Added to every training command, to scale the experiments down."""


class Experiment:
    """The runs of one suite, in folders named SETTING/seed-N. Those of a seed start from one warm start."""

    def __init__(self, suite: Suite, options: Options) -> None:
        self.suite = suite
        self.options = options
        self.out = options.out / suite.name
        preset, _, flags = suite.command.partition(" ")
        self.given = settings_in(f"{flags} {options.flags} --device cpu")
        self.given |= {"preset": preset, "out": self.out}
        self.folders: dict[str, list[Path]] = {}

    def run_all(self) -> dict[str, list[Path]]:
        suite = self.suite
        seeds = self.options.seeds
        self.warm_up(WARM)

        sweep = {(name, w): suite.credit(name, "pairwise", w) for name in suite.descriptors for w in suite.weights}
        rates = {f"GiGPO, learning rate {rate:g}": f" --learning-rate {rate:g}" for rate in suite.learning_rates}
        rates = rates or {BASELINE[0]: ""}
        tried = self.try_out({name: BASELINE[1] + flag for name, flag in rates.items()} | dict(sweep.values()))
        self.baseline = max(rates, key=lambda name: figures_in(tried[name])["success"])
        self.rate = rates[self.baseline]
        baselines = [(self.baseline, BASELINE[1]), *suite.other_baselines]
        trained = {name: flags + self.rate for name, flags in baselines}
        if suite.has_coverage:
            trained[f"TJPO, coverage `{suite.descriptors[0]}`"] = "--functional coverage"
        for name in suite.descriptors if suite.weights else ():
            by_weight = {weight: figures_in(tried[sweep[name, weight][0]]) for weight in suite.weights}
            weight = choose_weight(by_weight, figures_in(tried[self.baseline]), suite, name)
            trained |= dict(suite.credit(name, functional, weight) for functional in suite.functionals)

        replayed: dict[str, tuple[str, str]] = {}  # By name: a trained setting, and the flags with which it is played.
        for variant in suite.tuned:
            name, flags = self.tune(variant, tried)
            if variant.at_inference:
                replayed[name] = self.baseline, flags
            else:
                trained[name] = flags

        self.train(trained, seeds)
        evaluations = {f"GiGPO, {name}": (self.baseline, flags) for name, flags in suite.at_inference} | replayed
        cases = suite.case_flags + (f" --tasks {suite.cases}" if suite.cases else "")
        for kind in suite.interventions:
            for name, (setting, flags) in ({name: (name, "") for name in trained} | replayed).items():
                evaluations[f"{name}, {kind}"] = setting, f"{flags} --intervention {kind} {cases}"
        folders = {name: self.folders[name] for name in [WARM, *trained]}
        for name, (setting, flags) in evaluations.items():
            folders[name] = [self.evaluate(name, run, flags) for run in self.folders[setting]]
        return folders | {f"{name}, on training tasks": [folder] for name, folder in tried.items()}

    def warm_up(self, name: str) -> None:
        """Train the warm starts, from which all later runs start."""
        self.train({name: "--iterations 0"}, self.options.seeds)
        self.given |= {"model": str(self.out / plain(name) / "seed-{seed}" / "model"), "warm_start_steps": 0}

    def try_out(self, flags_by_name: dict[str, str], *, at_inference: bool = False) -> dict[str, Path]:
        """The first seed's evaluations on training tasks, which are all that the choice of a weight may see."""
        if not at_inference:
            self.train(flags_by_name, seeds=1)
        tried = {}
        for name, flags in flags_by_name.items():
            setting, played = (self.baseline, flags) if at_inference else (name, "")
            tried[name] = self.evaluate(f"{name}, train", self.folders[setting][0], f"{played} --split train")
        return tried

    def tune(self, variant: Tuned, tried: dict[str, Path]) -> Setting:
        """Choose a baseline's value, and add its sweep to `tried`."""
        variant = variant if variant.at_inference else variant._replace(flags=variant.flags + self.rate)
        tried |= self.try_out(dict(map(variant.setting, variant.values)), at_inference=variant.at_inference)
        by_value = {value: figures_in(tried[variant.setting(value)[0]]) for value in variant.values}
        baseline = figures_in(tried[self.baseline])
        return variant.setting(choose_weight(by_value, baseline, self.suite, self.suite.descriptors[0]))

    def train(self, flags_by_name: dict[str, str], seeds: int) -> None:
        variants = {plain(name): settings_in(flags) for name, flags in flags_by_name.items()}
        runs = compare.run_seeds(self.given, variants, seeds, jobs=self.options.jobs)
        self.folders |= zip(flags_by_name, runs.values(), strict=True)

    def evaluate(self, name: str, run: Path, flags: str) -> Path:
        folder = self.out / plain(name) / run.name
        figures = folder / "eval.json"
        if not figures.exists() or figures.stat().st_mtime < (run / "eval.json").stat().st_mtime:
            print(folder, flush=True)
            with redirect_stdout(io.StringIO()):
                failed = tjpo(
                    ["eval", str(run), "--device", "cpu", *shlex.split(flags), "--out", str(folder), "--overwrite"]
                )
            if failed:
                raise SystemExit(failed)
        return folder


def settings_in(flags: str) -> dict[str, Any]:
    return settings.parse("compare", flags.split(), compare.Options, compare.SETTINGS)[1]


def plain(name: str) -> str:
    return re.sub("[,`]", "", name).replace(" ", "-")


def choose_weight(tried: dict[float, dict[str, Any]], baseline: dict[str, Any], suite: Suite, descriptor: str) -> float:
    """The most diverse of those that keep the success and the length; if none does, the smallest."""
    kept = [
        weight
        for weight, figures in tried.items()
        if figures["success"] >= max(baseline["success"] - MAX_SUCCESS_LOST, suite.min_success)
        and figures["mean_length"] <= baseline["mean_length"] * suite.max_length
    ]
    return max(kept, key=lambda weight: suite.aim(tried[weight], descriptor) or 0, default=min(tried))


def figures_in(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "eval.json").read_bytes())


def main(options: Options) -> None:
    if unknown := set(options.suites) - set(SUITES):
        raise SystemExit(f"the suites are {', '.join(SUITES)}; got {', '.join(unknown)}.")
    torch.set_num_threads(1)  # As in training, so that the figures do not depend on the number of cores.
    for name in options.suites:
        write_tables(SUITES[name], Experiment(SUITES[name], options).run_all(), options.docs, options.sweeps)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
