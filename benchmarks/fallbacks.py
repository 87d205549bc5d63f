"""Trains agents with and without outages, and tests them on faults that training never showed.

It shares its folders with reproduce.py, and like that can be stopped at any time.
"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import tyro

from experiments import BASELINE, SUITES, WARM, Setting
from reproduce import Experiment
from reproduce import Options as ReproduceOptions
from reproduce_tables import cell, table, write_block
from tjpo_gym.scripts.page.results import SeedGroup, read_result
from tjpo_gym.store.run_folder import read_config

COVERAGE = "--functional coverage"


class Study(NamedTuple):
    held_out: str  # It is never down in training. In both studies it is what agents rely on most.
    fallback_prompt: str  # The flags with which plain GiGPO is told of its fallbacks.
    learning_rate: float | None = None  # For every row, where the preset's would wear away what the warm start taught.


STUDIES = {
    "helpdesk": Study(
        "search",
        "--system-prompt "
        + shlex.quote(
            "search, bank and calls each find the order, as does mail and then read. If one fails, use another."
        ),
    ),
    # The tiny model cannot read a sentence that is new to it, so its prompt leaves only the fallbacks in the notes.
    "fixed": Study("countertop", "--show-rejected", 2e-4),
}


@dataclass(frozen=True)
class Options(ReproduceOptions):
    suites: tuple[str, ...] = tuple(STUDIES)


def run_study(name: str, options: Options) -> dict[str, dict[str, list[Path]]]:
    """Return the folders of each row: of its ordinary evaluation, and of each intervention."""
    suite = SUITES[name]
    study = STUDIES[name]
    gigpo, as_gigpo = _at_rate(BASELINE, study.learning_rate or suite.learning_rates[0])
    coverage, as_coverage = _at_rate((f"TJPO, coverage `{suite.descriptors[0]}`", COVERAGE), study.learning_rate)

    faults = f"--outage-rate 0.25 --request-rate 0.25 --held-out-outages {study.held_out}"
    hindered = Experiment(suite, replace(options, flags=f"{faults} {options.flags}"))
    hindered.warm_up(f"{WARM} with outages")
    hindered.train({"Coverage with outages": as_coverage, "GiGPO with outages": as_gigpo}, options.seeds)
    plain = Experiment(suite, options)
    plain.warm_up(WARM)
    plain.train({gigpo: as_gigpo, coverage: as_coverage}, options.seeds)

    runs = plain.folders | hindered.folders
    rows = {
        "GiGPO": (gigpo, ""),
        "GiGPO, told of the fallbacks": (gigpo, study.fallback_prompt),
        "Coverage alone": (coverage, ""),
        "GiGPO with outages": ("GiGPO with outages", ""),
        "Coverage with outages": ("Coverage with outages", ""),
    }
    cases = suite.case_flags + (f" --tasks {suite.cases}" if suite.cases else "")
    found = {}
    for row, (setting, flags) in rows.items():
        stem = row if flags else setting
        found[row] = {"plain": [plain.evaluate(stem, run, flags) if flags else run for run in runs[setting]]}
        has_requests = read_config(runs[setting][0])["request_rate"]
        for kind in ("disruption", "constraint") if has_requests else ("disruption",):
            how = f"{flags} --intervention {kind} {cases}"
            found[row][kind] = [plain.evaluate(f"{stem}, {kind}", run, how) for run in runs[setting]]
    return found


def _at_rate(setting: Setting, rate: float | None) -> Setting:
    name, flags = setting
    return (f"{name}, learning rate {rate:g}", f"{flags} --learning-rate {rate:g}") if rate else setting


def study_table(name: str, rows: dict[str, dict[str, list[Path]]]) -> str:
    held_out = STUDIES[name].held_out
    has_worst = bool(SUITES[name].cases)  # ALFWorld has places with a single case.
    lines = []
    for row, folders in rows.items():
        pools = {kind: SeedGroup(row, list(map(read_result, seeds))) for kind, seeds in folders.items()}
        down = pools["disruption"]
        for figures in down.evaluated:
            success = {blocked: part["success"] for blocked, part in figures["by_category"]["blocked"].items()}
            figures |= {"worst": min(success.values()), "held_out": success.get(held_out)}
        estimates = [pools["plain"].success(), down.success(), down.estimate("held_out")]
        estimates += [down.estimate("worst")] * has_worst
        lines.append([row, *map(cell, [*estimates, pools["constraint"].success() if "constraint" in pools else None])])
    headings = [
        "Setting",
        "Success",
        "One down",
        f"`{held_out}` down",
        *["The worst down"] * has_worst,
        "One forbidden",
    ]
    return table(headings, lines)


def main(options: Options) -> None:
    if unknown := set(options.suites) - set(STUDIES):
        raise SystemExit(f"the suites are {', '.join(STUDIES)}; got {', '.join(unknown)}.")
    torch.set_num_threads(1)
    for name in options.suites:
        write_block(options.docs, f"{name} fallbacks", "fallbacks.py", [study_table(name, run_study(name, options))])


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
