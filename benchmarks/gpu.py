"""Checks the numerics in bf16, and times the recipe's iteration beside the plain loop, on one GPU of 80 GB.

It needs no network: the weights are random, in the shape of Qwen2.5-1.5B. The sides run one after the other. On a CPU,
it runs a small model on a small batch, which shows only that it works. The last line is JSON.
"""

import gc
import json
from dataclasses import dataclass, replace

import torch
import tyro

from throughput import load, measure
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model.devices import choose_device
from tjpo_gym.agents.policy.free_text import FreeTextReply
from tjpo_gym.agents.sampling.engine import Decoding, Request
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.errors import InputError

MAX_GAP = 0.05
MIN_COSINE = 0.98


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    steps: int = 3
    """Of each episode, beside the plain loop. Ours then plays whole episodes at random, as `counts.py` does."""


def recipe(device: str) -> tuple[str, TrainConfig]:
    """Take ALFWorld's recipe where its games are installed, and Sokoban's otherwise."""
    name = "alfworld-llm"
    try:
        Environments(TrainConfig(preset=name), None, None)
    except InputError:
        name = "sokoban-llm"
    config = replace(TrainConfig(preset=name), model="random-qwen", device=device, precision="bf16")
    if choose_device(config).type == "cpu":
        config = replace(config, model="random-small", groups=1, max_reply_tokens=24, minibatch_size=8)
    return name, config


def check_numerics(config: TrainConfig) -> dict[str, float]:
    """Sample in bf16. Compare the log-probabilities, and the gradient of their packed scores, with stock fp32 calls."""
    model, tokenizer = load(config)
    policy = make_policy(model, tokenizer, config)
    prompts = [(*range(5, 205), *range(300 + 7 * row, 340 + 20 * row)) for row in range(3)]
    requests = [Request(prompts[seed % 3], seed << 90, Decoding(), 8 + 32 * seed) for seed in range(12)]
    samples = LocalEngine(policy.packed, tokenizer, batch_size=12).complete(requests)
    replies = [FreeTextReply(request.prompt, sample.tokens) for request, sample in zip(requests, samples, strict=True)]
    for scores in policy.score(replies):
        scores.logprobs.sum().backward()
    rounded = [weight.grad for weight in model.parameters()]
    model.zero_grad()

    gaps = []
    for (prompt, tokens), sample in zip(replies, samples, strict=True):
        logits = model(torch.tensor([prompt + tokens], device=model.device), use_cache=False).logits
        exact = logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)[range(len(tokens)), tokens]
        exact.sum().backward()
        gaps.append((exact.detach().cpu() - torch.tensor(sample.logprobs)).abs())
    pairs = [(ours, weight.grad) for ours, weight in zip(rounded, model.parameters(), strict=True)]
    dot, ours, theirs = (sum((pair[a] * pair[b]).sum().item() for pair in pairs) for a, b in ((0, 1), (0, 0), (1, 1)))
    return {"sampler_gap": torch.cat(gaps).mean().item(), "gradient_cosine": dot / (ours * theirs) ** 0.5}


def main(options: Options) -> None:
    name, config = recipe(options.device)
    print(json.dumps(numerics := check_numerics(config)), flush=True)
    gc.collect()  # The model's layers refer to themselves, so its weights are still there.
    torch.cuda.empty_cache()

    print(f"{name}: {config.groups} groups, the first {options.steps} steps", flush=True)
    shortened = replace(config, env_kwargs={"max_steps": options.steps})
    (ours,), (plain,) = (measure(shortened, [side], 1)[side] for side in ("ours", "plain"))
    print("Whole episodes of random play", flush=True)
    (whole,) = measure(config, ["random"], 1)["random"]

    results = {"preset": name, "model": config.model, **numerics}
    results |= {"seconds": round(ours.seconds, 1), "vs_plain": round(plain.seconds / ours.seconds, 2)}
    results |= {"memory_vs_plain": round(ours.peak_gb / plain.peak_gb, 2), "whole_seconds": round(whole.seconds, 1)}
    print(
        json.dumps(results | {"rollout_seconds": round(whole.rollout_seconds, 1), "peak_gb": round(whole.peak_gb, 1)})
    )
    checks = {
        "the sampler's log-probabilities": numerics["sampler_gap"] < MAX_GAP,
        "the gradient in bf16": numerics["gradient_cosine"] > MIN_COSINE,
        "the two sides' episodes": ours.episodes == plain.episodes,
        "the two sides' gradient norms": abs(ours.grad_norm / plain.grad_norm - 1) < 0.1,
    }
    if failed := [check for check, holds in checks.items() if not holds]:
        raise SystemExit(f"These checks failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
