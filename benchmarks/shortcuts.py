"""Times our side of the throughput benchmark with each of the CPU's shortcuts switched off in turn.

It prints a table of how much longer an iteration then takes, and how much more memory.
"""

import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import tyro

import throughput
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.model import attention, linear, packed_model
from tjpo_gym.agents.sampling import drafts, kv_cache

# For each shortcut, the attribute whose replacement switches it off.
SWITCHES: dict[str, tuple[Any, str, Any]] = {
    "Weights laid out for sampling": (linear, "_MAX_WEIGHTS", 0),
    "oneDNN in the update": (linear, "_is_mkl_slow", lambda: False),
    "Fewer activations": (packed_model, "keep_fewer_activations", lambda model: None),
    "Attention in blocks": (attention, "_MAX_KEYS", 0),
    "A prefix held once": (kv_cache, "_MIN_COLUMNS_SAVED", math.inf),
    "Drafts": (drafts, "_MAX_DRAFT_TOKENS", 0),
}


@dataclass(frozen=True)
class Options:
    workloads: tuple[str, ...] = ("sokoban_vs_plain", "vs_trl", "tools_vs_trl", "long_vs_trl")
    """Keys of throughput.py, which are run at the size of its --quick."""
    repeats: int = 2


def measure(without: str | None, config: TrainConfig, repeats: int) -> tuple[float, float]:
    """Return the seconds of so many iterations, and the peak memory."""
    if without:
        setattr(*SWITCHES[without])
    if without == "Attention in blocks":
        packed_model._BLOCK_SPEEDUP = 1  # Rows are cut to suit the attention.
    throughput.Worker.start("ours", config)
    timings = [throughput.Worker.time(range(n * config.groups, (n + 1) * config.groups)) for n in range(repeats)]
    return sum(timing.seconds for timing in timings), timings[-1].peak_gb


def main(options: Options) -> None:
    configs = throughput.workloads(throughput.Options(quick=True))
    cells: dict[str, list[str]] = {name: [] for name in SWITCHES}
    for key in options.workloads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            seconds, memory = pool.submit(measure, None, configs[key], options.repeats).result()
            for name in SWITCHES:
                slower, larger = pool.submit(measure, name, configs[key], options.repeats).result()
                cells[name].append(f"{slower / seconds:.2f}, {larger / memory:.2f}")
                print(f"{key}, {name}: {slower:.1f} s against {seconds:.1f}, {cells[name][-1]}", file=sys.stderr)
    print("| Without |", " | ".join(f"`{key}`" for key in options.workloads), "|")
    print("|---" * (1 + len(options.workloads)) + "|")
    for name, row in cells.items():
        print(f"| {name} |", " | ".join(row), "|")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
