"""How the tokens that are run grow with a conversation's turns, and what threads gain on environments that wait."""

import time
from dataclasses import astuple
from typing import Any

import gymnasium
import torch

from tjpo_gym import GroupRunner, Reply
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.agent import load_agent
from tjpo_gym.spaces import String

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Counter(gymnasium.Env):
    """Answers any command with a number, after a wait, until its turns are used up."""

    observation_space = action_space = String()
    system_prompt = "Comment on each number."

    def __init__(self, turns: int, wait: float = 0.0) -> None:
        self.max_steps, self._wait = turns, wait

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self._turn = 0
        return "Let us begin.", {}

    def step(self, action: str) -> tuple:
        time.sleep(self._wait)
        self._turn += 1
        return f"The number is {self.np_random.integers(100)}.", 0.0, False, self._turn == self.max_steps, {}


def tokens_run(turns: int) -> tuple[int, int, int]:
    """Count the tokens run to sample a group of 4 and to score it, and those in all of its prompts and replies."""
    agent = load_agent(MODEL, TrainConfig(context="messages", replies="free", reply_format="raw", max_reply_tokens=8))
    with GroupRunner(lambda: agent.wrap(Counter(turns)), group_size=4) as runner:
        (group,) = runner.collect(agent.policy.sampler(), [0])
    replies, sampling = [step.extra.reply for e in group.episodes for step in e.steps], agent.policy.packed.tokens_run
    with torch.no_grad():
        list(agent.policy.score(replies))
    return sampling, agent.policy.packed.tokens_run - sampling, sum(len(r.prompt) + len(r.tokens) for r in replies)


def play_waiting(threads: int) -> tuple[float, list[tuple]]:
    """Play 64 episodes of 5 steps of 50 ms, and return the seconds and the episodes."""
    started = time.perf_counter()
    with GroupRunner(lambda: Counter(5, wait=0.05), threads=threads) as runner:
        groups = runner.collect(lambda turns: [Reply(str(turn.rng.integers(9))) for turn in turns], range(8))
    return time.perf_counter() - started, [astuple(group) for group in groups]


if __name__ == "__main__":
    (serial, episodes), (threaded, again) = play_waiting(0), play_waiting(64)
    print(f"64 waiting environments: {serial:.1f} s in turn and {threaded:.2f} s in threads, ", end="")
    print(f"{serial / threaded:.0f} times as fast, with {'equal' if episodes == again else 'DIFFERENT'} episodes")
    for name, short, long in zip(("Sampling", "Update", "Without sharing"), *map(tokens_run, (10, 20)), strict=True):
        print(f"{name}: {short:,} tokens for 10 turns and {long:,} for 20, {long / short:.2f} times as many")
