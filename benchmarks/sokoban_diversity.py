"""Trains `sokoban-tiny` with and without the diversity credit, and prints the comparison as a Markdown table."""

import json
import os
import sys
from pathlib import Path
from statistics import fmean
from time import perf_counter

import tyro

METHODS = {"TJPO": [], "GiGPO": ["--diversity-weight", "0"]}
COLUMNS = ("Warm start", "Success", "Length", "`direction`", "on routes", "Seconds", "Peak MB")


def run(folder: Path, flags: list[str]) -> list[float]:
    """The figures of one run, in a process of its own. A run that has finished is not repeated."""
    cost_file = folder / "cost.json"
    if not cost_file.exists():
        command = [str(Path(sys.executable).with_name("tjpo")), "train", "sokoban-tiny", *flags]
        began = perf_counter()
        process = os.posix_spawn(command[0], [*command, "--out", folder, "--overwrite"], os.environ)
        _, status, usage = os.wait4(process, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed.")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        cost_file.write_text(json.dumps([perf_counter() - began, megabytes]))
    figures = json.loads((folder / "eval.json").read_bytes())
    direction = figures["diversity"]["direction"]
    return [
        *(figures["before_rl"]["success"], figures["success"], figures["mean_length"]),
        *(direction["pairwise"], direction["routes"], *json.loads(cost_file.read_bytes())),
    ]


def row(label: str, values: list[float]) -> str:
    return "| {} | {:.3f} | {:.3f} | {:.2f} | {:.3f} | {:.3f} | {:.0f} | {:.0f} |".format(label, *values)


def main(seeds: int = 3, out: Path = Path("runs/sokoban-diversity")) -> None:
    lines = [f"| Run | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|"]
    for method, flags in METHODS.items():
        runs = [run(out / f"{method}-{seed}", [*flags, "--seed", str(seed)]) for seed in range(seeds)]
        lines += [row(f"{method}, seed {seed}", values) for seed, values in enumerate(runs)]
        lines.append(row(f"**{method}, mean**", [fmean(column) for column in zip(*runs, strict=True)]))
    print("\n".join(lines))


if __name__ == "__main__":
    tyro.cli(main)
