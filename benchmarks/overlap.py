"""Trains against a real vLLM server and a slow environment, with and without overlap. The last line is JSON.

First run `overlap.py FOLDER`, which makes a small model there. Serve FOLDER/warm/model as docs/scale.md says, and then
add --engine-url. Overlap hides the shorter of rollout and update, so the gain depends on --wait and --epochs.
"""

import json
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import torch
import tyro
from transformers import LlamaForCausalLM

from tjpo_gym.agents import TrainConfig, train
from tjpo_gym.agents.model.pretrained import load_pretrained, save_pretrained
from tjpo_gym.store.disk import read_json
from tjpo_gym.store.logs import read_metrics

SETTINGS = TrainConfig(
    preset="sokoban-tiny",
    replies="free",
    max_reply_tokens=4,
    env_kwargs={"max_steps": 6, "min_solution_length": 1},
    tiny_width=512,
    groups=8,
    warm_start_steps=120,
    warm_start_learning_rate=5e-4,
    learning_rate=5e-6,
    kl_weight=0.01,
    eval_tasks=64,
    eval_rollouts=4,
    eval_before=False,
    overwrite=True,
)
_HEAD_WIDTH = 64  # vLLM has no kernels for the tiny model's own.


@dataclass(frozen=True)
class Options:
    folder: tyro.conf.Positional[Path]
    engine_url: str | None = None
    wait: float = 0.2
    """Seconds that each step of the environment takes."""
    epochs: int = 10
    """With these, the update takes about as long as the rollouts on two cores."""
    iterations: int = 20
    seeds: int = 3


class Slow(gymnasium.Wrapper):
    def __init__(self, seconds: float) -> None:
        super().__init__(gymnasium.make(SETTINGS.env, **SETTINGS.env_kwargs))
        self._seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return self.env.step(action)


def make_model(folder: Path) -> None:
    untrained = train(replace(SETTINGS, out=folder / "tiny", warm_start_steps=0, iterations=0, eval_tasks=1))
    tiny, tokenizer = load_pretrained(str(untrained / "model"))
    heads = SETTINGS.tiny_width // _HEAD_WIDTH
    tiny.config.update({"head_dim": _HEAD_WIDTH, "num_attention_heads": heads, "num_key_value_heads": heads})
    torch.manual_seed(0)
    save_pretrained(LlamaForCausalLM(tiny.config), tokenizer, folder / "base")
    train(replace(SETTINGS, out=folder / "warm", model=str(folder / "base"), iterations=0))


def main(options: Options) -> None:
    if not options.engine_url:
        return make_model(options.folder)
    config = replace(SETTINGS, model=str(options.folder / "warm/model"), warm_start_steps=0, env_threads=64)
    config = replace(config, engine="vllm", engine_url=options.engine_url)
    config = replace(config, iterations=options.iterations, epochs=options.epochs)
    held_out = partial(gymnasium.make, config.env, split="test", **config.env_kwargs)
    results: dict[str, Any] = {"success_before": read_json(options.folder / "warm/eval.json")["success"]}
    for seed in range(options.seeds):
        for name, overlap in {"in_turn": False, "overlap": True}.items():
            own = replace(config, seed=seed, overlap=overlap, out=options.folder / f"{name}-{seed}")
            run = train(own, make_env=partial(Slow, options.wait), make_eval_env=held_out)
            lines = read_metrics(run)
            figures = {
                key: fmean(line[key] for line in lines) for key in ("seconds", "rollout_seconds", "update_seconds")
            }
            for key, value in (figures | {"success": read_json(run / "eval.json")["success"]}).items():
                results.setdefault(name, {}).setdefault(key, []).append(round(value, 3))
    results["times_as_fast"] = round(fmean(results["in_turn"]["seconds"]) / fmean(results["overlap"]["seconds"]), 2)
    print(json.dumps(results))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
