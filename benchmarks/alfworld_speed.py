"""Times the two ALFWorld engines side by side, and watches the fast one's memory over many episodes."""

import random
import resource
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import gymnasium
import tyro
from tqdm import trange

from tjpo_gym.envs.alfworld.fast_engine import load_game

ENV = "tjpo_gym/ALFWorld-v0"
STEPS = 50


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def time_episode(env: gymnasium.Env, task_id: str) -> tuple[float, float, list[str]]:
    """The seconds to start a game and to play it with random commands, and what the game said."""
    rng, transcript = random.Random(task_id), []
    began = perf_counter()
    _, info = env.reset(options={"task_id": task_id})
    started = perf_counter()
    for _ in range(STEPS):
        observation, *_, info = env.step(rng.choice(info["admissible_actions"]))
        transcript.append(observation)
    return started - began, perf_counter() - started, [] if info["is_success"] else transcript


def compare_engines(fast: gymnasium.Env, stock: gymnasium.Env, games: int) -> None:
    first, *task_ids = random.Random(0).sample(fast.get_wrapper_attr("task_ids"), games + 1)
    time_episode(stock, first)  # Its imports are not part of an episode.
    rows = []
    for task_id in task_ids:
        load_game.cache_clear()  # Both engines read and parse the file.
        (*ours, our_text), (*theirs, their_text) = time_episode(fast, task_id), time_episode(stock, task_id)
        if our_text != their_text:
            raise SystemExit(f"the engines played {task_id} differently.")
        if our_text:  # A chance win ends the episode early.
            rows.append((ours, theirs))
    for column, name in enumerate(("fast", "textworld")):
        start, play = (median(row[column][phase] for row in rows) * 1000 for phase in (0, 1))
        episode = median(sum(row[column]) for row in rows) * 1000
        print(f"{name:10} start {start:8.2f} ms, step {play / STEPS:7.3f} ms, episode {episode:8.1f} ms")
    ratios = [sum(theirs) / sum(ours) for ours, theirs in rows]
    print(f"{len(rows)} games: {median(ratios):.0f} times faster (median; {min(ratios):.0f} to {max(ratios):.0f})")


def watch_memory(env: gymnasium.Env, episodes: int) -> None:
    """Groups of 8 episodes on random games, played by the expert, as in a warm start."""
    for episode in trange(episodes, disable=None, leave=False):
        env.reset(seed=episode // 8)
        while not any(env.step(env.get_wrapper_attr("expert_action")())[2:4]):
            pass
        if episode + 1 in (episodes // 10, episodes // 2, episodes):
            print(f"peak memory after {episode + 1:,} episodes: {peak_megabytes():.1f} MB")


def main(games: int = 20, episodes: int = 100_000, data_dir: Path | None = None) -> None:
    """Play `episodes` episodes for the memory figures, then time both engines on `games` training games."""
    began = perf_counter()
    fast = gymnasium.make(ENV, data_dir=data_dir)
    print(f"making the environment on {len(fast.get_wrapper_attr('task_ids'))} games: {perf_counter() - began:.2f} s")
    watch_memory(fast, episodes)
    compare_engines(fast, gymnasium.make(ENV, data_dir=data_dir, engine="textworld"), games)


if __name__ == "__main__":
    tyro.cli(main)
