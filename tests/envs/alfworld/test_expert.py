import random

import gymnasium
import pytest

from households import ALFWORLD, GAMES, game, needs_stock_engine, pddl_id, write


def expert_commands(env, seed, slips=0):
    """The commands with which the expert wins after some random ones, or None if it does not."""
    rng, commands = random.Random(seed), []
    _, info = env.reset(seed=seed)
    while True:
        slip = len(commands) < slips
        commands.append(rng.choice(info["admissible_actions"]) if slip else env.get_wrapper_attr("expert_action")())
        *_, terminated, truncated, info = env.step(commands[-1])
        assert info["action_valid"]
        if terminated or truncated:
            return tuple(commands) if terminated else None


@pytest.mark.parametrize("split", ["train", "valid_unseen"])
@pytest.mark.parametrize("task_type", GAMES)
def test_it_wins_by_several_routes_and_after_any_start(homes, split, task_type):
    env = gymnasium.make(ALFWORLD, data_dir=homes, split=split, task_types=task_type, max_steps=70)
    assert len({expert_commands(env, seed) for seed in range(20)}) > 1
    assert all(expert_commands(env, seed, slips=2 * seed) for seed in range(20))


def test_it_does_not_know_where_things_are(tmp_path):
    first_moves = []
    for place in ("desk 1", "countertop 1"):
        content, pen = game(), pddl_id("pen 1")
        hidden = content["pddl_problem"].replace(f"{pen} {pddl_id('desk 1')}", f"{pen} {pddl_id(place)}")
        write(tmp_path / place, content | {"pddl_problem": hidden})
        env = gymnasium.make(ALFWORLD, data_dir=tmp_path / place)
        games = [expert_commands(env, seed) for seed in range(20)]
        assert all(f"take pen 1 from {place}" in commands for commands in games)
        first_moves.append([commands[0] for commands in games])
    assert first_moves[0] == first_moves[1]


@needs_stock_engine
def test_it_plays_the_stock_engine_alike(homes):
    fast, stock = (gymnasium.make(ALFWORLD, data_dir=homes, engine=engine) for engine in ("fast", "textworld"))
    assert expert_commands(fast, 3) == expert_commands(stock, 3) is not None
