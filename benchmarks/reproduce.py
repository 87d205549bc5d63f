"""Runs the TJPO paper's experiments with the tiny presets, and writes their tables and plots.

It takes hours. Stop it at any time: what has finished is not run again.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from experiments import BASELINE, SUITES, Suite
from reproduce_tables import write_tables

MOST_SUCCESS_LOST = 0.03


@dataclass(frozen=True)
class Options:
    suites: tuple[str, ...] = tuple(SUITES)
    seeds: int = 3
    out: Path = Path("runs/reproduce")
    docs: Path = Path("docs")
    """The folder of results.md, whose marked sections are replaced."""
    jobs: int = os.cpu_count() or 1
    """Runs at once. Each has one thread, so that results do not depend on this."""
    flags: str = ""
    """Added to every training command, to scale the experiments down."""


class Lab:
    """The runs of one suite, in folders named SETTING/SEED."""

    def __init__(self, suite: Suite, options: Options) -> None:
        self.suite, self.options, self.root = suite, options, options.out / suite.name

    def run_all(self) -> dict[str, list[Path]]:
        suite, seeds = self.suite, range(self.options.seeds)
        self.together([partial(self.warm_start, seed) for seed in seeds])

        sweep = {
            (name, weight): suite.credit(name, "pairwise", weight)
            for name in suite.descriptors
            for weight in suite.weights
        }
        self.together([partial(self.try_out, *setting) for setting in (BASELINE, *sweep.values())])
        settings = dict([BASELINE, *suite.other_baselines])
        for name in suite.descriptors:
            weight = choose_weight(
                {w: self.try_out(*sweep[name, w]) for w in suite.weights}, self.try_out(*BASELINE), suite, name
            )
            settings |= dict(suite.credit(name, functional, weight) for functional in suite.functionals)

        self.together([partial(self.train, *setting, seed) for seed in seeds for setting in settings.items()])
        evaluations = {f"{BASELINE[0]}, {name}": (BASELINE[0], flags) for name, flags in suite.at_inference}
        evaluations |= {f"{s}, {name}": (s, f"--intervention {name}") for name in suite.interventions for s in settings}
        self.together([partial(self.evaluate, name, *how, seed) for name, how in evaluations.items() for seed in seeds])

        tried = {
            f"{name}, on training tasks": [self.folder(f"{name}, train", 0)] for name, _ in (BASELINE, *sweep.values())
        }
        return {
            name: [self.folder(name, seed) for seed in seeds] for name in ["Warm start", *settings, *evaluations]
        } | tried

    def together(self, jobs: Sequence[Any]) -> None:
        with ThreadPoolExecutor(self.options.jobs) as pool:
            list(pool.map(lambda job: job(), jobs))

    def folder(self, setting: str, seed: int) -> Path:
        return self.root / setting.replace(",", "").replace("`", "").replace(" ", "-") / str(seed)

    def warm_start(self, seed: int) -> None:
        tjpo(self.folder("Warm start", seed), *self.training(seed), "--iterations", "0")

    def train(self, setting: str, flags: str, seed: int) -> None:
        start = ["--model", str(self.folder("Warm start", seed) / "model"), "--warm-start-steps", "0"]
        tjpo(self.folder(setting, seed), *self.training(seed), *start, *flags.split())

    def evaluate(self, name: str, setting: str, flags: str, seed: int) -> dict[str, Any]:
        return tjpo(self.folder(name, seed), "eval", str(self.folder(setting, seed)), "--device", "cpu", *flags.split())

    def try_out(self, setting: str, flags: str) -> dict[str, Any]:
        """The first seed's figures on training tasks, which are all that the choice of a weight may see."""
        self.train(setting, flags, 0)
        return self.evaluate(f"{setting}, train", setting, "--split train", 0)

    def training(self, seed: int) -> list[str]:
        return [
            "train",
            *self.suite.command.split(),
            *self.options.flags.split(),
            "--device",
            "cpu",
            "--seed",
            str(seed),
        ]


def choose_weight(tried: dict[float, dict[str, Any]], baseline: dict[str, Any], suite: Suite, descriptor: str) -> float:
    """The most diverse of those that keep the success and the length; if none does, the smallest."""
    kept = [
        weight
        for weight, figures in tried.items()
        if figures["success"] >= baseline["success"] - MOST_SUCCESS_LOST
        and figures["mean_length"] <= baseline["mean_length"] * suite.most_length
    ]
    return max(kept, key=lambda weight: suite.aim(tried[weight], descriptor) or 0, default=min(tried))


def tjpo(folder: Path, *arguments: str) -> dict[str, Any]:
    done = folder / "command.json"
    if not done.exists() or json.loads(done.read_bytes()) != list(arguments):
        print(folder, flush=True)
        command = [str(Path(sys.executable).with_name("tjpo")), *arguments, "--out", str(folder), "--overwrite"]
        finished = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
        if finished.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{finished.stderr}")
        done.write_text(json.dumps(arguments))
    return json.loads((folder / "eval.json").read_bytes())


def main(options: Options) -> None:
    if unknown := set(options.suites) - set(SUITES):
        raise SystemExit(f"the suites are {', '.join(SUITES)}; got {', '.join(unknown)}.")
    for name in options.suites:
        write_tables(SUITES[name], Lab(SUITES[name], options).run_all(), options.docs)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
