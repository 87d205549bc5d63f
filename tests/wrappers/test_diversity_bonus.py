import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit

from support import SOKOBAN, Walk
from tjpo_gym.templates import Commands, EpisodeFunction, Visits
from tjpo_gym.wrappers import DescriptorFeatures, DiversityBonus

LENGTH = EpisodeFunction(lambda episode: len(episode.steps))
WIN, BUMP_AND_WIN, DROWN = "221112", "0221112", "21"  # On the lake, 0 is left, 1 down and 2 right.


def lake(**options):
    return DiversityBonus(gymnasium.make("FrozenLake-v1", is_slippery=False), LENGTH, 0.5, **options)


def bonuses(env, *episodes):
    paid = []
    for moves in episodes:
        env.reset(seed=0)
        *before, (_, reward, _, _, info) = [env.step(int(move)) for move in moves]
        assert not any(step[1] for step in before)
        assert (info["is_success"], reward) == (moves != DROWN, info["is_success"] + info["diversity_bonus"])
        paid.append(info["diversity_bonus"])
    return paid


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0.5 * 4, 0.5 * (1 + 1 + 5) / 3]),
        ({"recent": 1}, [0, 0, 0.5 * 4, 0.5 * 5]),
        ({"among_successes": True}, [0, 0, 0, 0.5]),
        ({"among_successes": True, "on_routes": True}, [0, 0, 0, 0]),
    ],
)
def test_the_bonus_is_the_weighted_mean_distance_to_recent_episodes(options, expected):
    assert bonuses(lake(**options), WIN, WIN, DROWN, BUMP_AND_WIN) == pytest.approx(expected)


@pytest.mark.parametrize(("max_tasks", "expected"), [(2, 2.0), (1, 0.0)])
def test_each_task_has_its_own_memory_until_it_is_forgotten(max_tasks, expected):
    def bonus(seed, detour):
        env.reset(seed=seed)
        return [env.step(move) for move in ["back"] * detour + ["forward"] * (detour + env.unwrapped.goal)][-1][1] - 1

    env = DiversityBonus(Walk(), LENGTH, 1.0, max_tasks=max_tasks)
    assert env.reset(seed=0)[0] != env.reset(seed=1)[0]
    assert [bonus(0, 0), bonus(1, 3), bonus(0, 1)] == [0, 0, expected]


def test_a_descriptor_is_found_by_name_and_the_stack_passes_gymnasiums_checks():
    inner = DescriptorFeatures(gymnasium.make("FrozenLake-v1", is_slippery=False), {"length": LENGTH})
    assert bonuses(DiversityBonus(inner, "length", 1), WIN, DROWN) == [0, 4]
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(DiversityBonus(gymnasium.make(SOKOBAN), "direction", 1), skip_render_check=True)
    with pytest.raises(ValueError, match=r"one of \['length'\]"):
        DiversityBonus(inner, "width", 1)


def test_an_environments_own_action_key_is_not_taken_for_the_command():
    class Counting(Walk):
        def info(self):
            return {"action": len(self.received)}

    env = DiversityBonus(TimeLimit(Counting(), 1), Commands(["back", "wait"]), 1.0)
    assert [(env.reset(seed=0), env.step(move)[1])[1] for move in ("back", "wait")] == [0, pytest.approx(2**0.5)]


def test_with_no_weight_a_win_earns_an_even_share_over_that_of_its_route():
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    env = DiversityBonus(lake, Visits(range(16)))
    bonuses = []
    for route in ("112122", "112122", "21", "221112", "0112122"):  # The third falls, and the last wastes a move.
        env.reset()
        bonuses.append([env.step(int(move)) for move in route][-1][4]["diversity_bonus"])
    assert bonuses == pytest.approx([1, 1, 0, 3 / 2, 4 / 2 / 3 * 0.75])
