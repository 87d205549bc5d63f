"""Times each command and each Python entry point as a user calls it, on a small and a large input.

Each runs in a new process, so its start counts. With --other, another installation takes turns with this one. A peer
is the stock library's way to do the same. `throughput.py` and `serving.py` have the peers of training and serving.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from shlex import split
from time import perf_counter
from typing import NamedTuple

import numpy as np
import tyro

from reproduce_tables import table

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BRIEF = "--warm-start-tasks 100 --no-eval-before --overwrite"
_TINY = f"tiny --env tjpo_gym/Sokoban-v0 --env-kwargs boxes=2 size=7 --iterations 5 --eval-tasks 16 {_BRIEF}"

_COLLECT = """
import gymnasium, tjpo_gym
def play(turns): return [tjpo_gym.Reply(turn.info["admissible_actions"][turn.rng.integers(4)]) for turn in turns]
tjpo_gym.GroupRunner(lambda: gymnasium.make("tjpo_gym/Sokoban-v0")).collect(play, range({groups}))
"""
_VECTOR = """
import gymnasium, numpy, tjpo_gym
envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("tjpo_gym/Sokoban-v0")] * 8)
rng = numpy.random.default_rng(0)
for task in range({groups}):
    steps, ended = [envs.reset(seed=[task] * 8)], numpy.zeros(8, bool)
    while not ended.all():
        steps.append(envs.step([moves[rng.integers(4)] for moves in steps[-1][-1]["admissible_actions"]]))
        ended |= steps[-1][2] | steps[-1][3]
"""
_ADVANTAGES = """
import numpy; from tjpo_gym.advantages import gigpo
rng = numpy.random.default_rng(0)
for _ in range({groups}): gigpo(rng.random((8, 50)).tolist(), rng.integers(100, size=(8, 50)).tolist())
"""
_LOAD = "from tjpo_gym.agents import load; load('{run}')"
_STOCK_LOAD = """
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained('{run}/model'); AutoTokenizer.from_pretrained('{run}/model')
"""
_STOCK_EXPORT = """
from peft import AutoPeftModelForCausalLM; from transformers import AutoTokenizer
AutoPeftModelForCausalLM.from_pretrained('large/model').merge_and_unload().save_pretrained('merged')
AutoTokenizer.from_pretrained('large/model').save_pretrained('merged')
"""


class Call(NamedTuple):
    name: str
    text: str  # What follows `tjpo`, or a Python program.
    peer: str = ""


# Later ones read the folders that earlier ones have written.
CALLS = (
    Call("`--help`", "--help"),
    Call("`play`", "play tjpo_gym/Sokoban-v0"),
    Call("`check`", "check tjpo_gym/Sokoban-v0"),
    Call("`check`, SmolLM2", f"check tjpo_gym/Helpdesk-v0 --model {SMOL} --max-reply-tokens 32"),
    Call("`train`, tiny", f"train {_TINY} --out small"),
    Call(
        "`train`, SmolLM2",
        f"train helpdesk-smol --iterations 1 --warm-start-steps 16 --eval-tasks 2 {_BRIEF} --out large",
    ),
    Call("`compare`, tiny", f"compare {_TINY.removesuffix(' --overwrite')} --seeds 1 --out compared"),
    Call("`eval`, tiny", "eval small --tasks 128 --out small-eval"),
    Call("`eval`, SmolLM2", "eval large --tasks 8 --out large-eval"),
    Call("`solve`, tiny", "solve small"),
    Call("`solve`, SmolLM2", "solve large"),
    Call("`export`, tiny", "export small --out small-export"),
    Call("`export`, SmolLM2", "export large --out large-export", _STOCK_EXPORT),
    Call("`report`, 1 folder", "report small"),
    Call("`report`, 4 folders", "report small large small-eval large-eval"),
    Call("`audit`, 200 chats", "audit 200.jsonl --out small-audit"),
    Call("`audit`, 20,000 chats", "audit 20000.jsonl --out large-audit"),
    Call("`load()`, tiny", _LOAD.format(run="small"), _STOCK_LOAD.format(run="small")),
    Call("`load()`, SmolLM2", _LOAD.format(run="large"), _STOCK_LOAD.format(run="large")),
    *(Call(f"`collect()`, {n:,} groups", _COLLECT.format(groups=n), _VECTOR.format(groups=n)) for n in (8, 2000)),
    *(Call(f"`gigpo()`, {n:,} groups", _ADVANTAGES.format(groups=n)) for n in (8, 2000)),
)


@dataclass(frozen=True)
class Options:
    other: Path | None = None
    """The Python of an environment that has another version of tjpo-gym."""
    only: tuple[str, ...] = ()
    """Run only the calls whose names contain one of these."""


def write_log(path: Path, chats: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(chats):
            messages = [{"role": "user", "content": f"Find order {number // 4}."}]
            for at, tool in enumerate(rng.integers(8, size=6)):
                function = {"name": f"tool_{tool}", "arguments": json.dumps({"order": number // 4})}
                messages.append({"role": "assistant", "tool_calls": [{"id": str(at), "function": function}]})
                messages.append({"role": "tool", "tool_call_id": str(at), "content": f"Result {tool}. " * 20})
            row = {"task_id": number // 4, "reward": int(rng.integers(2)), "messages": messages}
            print(json.dumps(row), file=file)


def seconds_of(python: Path | str, text: str, folder: Path) -> float | None:
    """Time a call, or give None if that installation cannot run it."""
    main = "import sys; from tjpo_gym.scripts.main import main; sys.exit(main())"
    arguments = [text] if "import " in text else [main, *split(text)]
    started = perf_counter()
    done = subprocess.run([python, "-c", *arguments], cwd=folder, input="", capture_output=True, text=True, check=False)
    seconds = perf_counter() - started
    if done.returncode and "No try won" not in done.stdout:
        print(f"{python} failed at {text}: {done.stderr[-300:]}", file=sys.stderr)
        return None
    return seconds


def main(options: Options) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as others:
        for folder in (ours, others):
            for chats in (200, 20000):
                write_log(Path(folder, f"{chats}.jsonl"), chats)
        for name, text, peer in CALLS:
            if options.only and not any(part in name for part in options.only):
                continue
            own = seconds_of(sys.executable, text, Path(ours))
            if own is None:
                raise SystemExit(f"{name} failed.")
            other = options.other and seconds_of(options.other, text, Path(others))
            stock = peer and seconds_of(sys.executable, peer, Path(ours))
            lines.append([name, f"{own:.1f}", *(f"{one / own:.1f}" if one else "-" for one in (other, stock))])
            print(*lines[-1], file=sys.stderr, flush=True)
    print(table(["Call", "Seconds", "Times as fast as the other version", "As the peer"], lines))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
