"""Gives the peak memory of a run on a CPU after 10 iterations and after 100. The last line is JSON."""

import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro

from tjpo_gym.agents import TrainConfig, train
from tjpo_gym.agents.run.run import Run


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main(preset: str = "helpdesk-smol", groups: int = 3) -> None:
    peaks = []
    end_iteration = Run.end_iteration

    def measuring(*args: Any, **kwargs: Any) -> None:
        end_iteration(*args, **kwargs)
        peaks.append(round(peak_gb(), 2))

    settings: dict[str, Any] = {"iterations": 100, "groups": groups, "eval_before": False, "eval_tasks": 1}
    with tempfile.TemporaryDirectory() as folder, patch.object(Run, "end_iteration", measuring):
        train(TrainConfig(preset=preset, device="cpu", out=Path(folder, "run"), **settings))
    print(json.dumps({"after_10": peaks[9], "after_100": peaks[99], "growth": round(peaks[99] / peaks[9] - 1, 3)}))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
