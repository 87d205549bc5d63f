import math

import pytest

from support import THREE_WAYS, play
from tjpo_gym import Group
from tjpo_gym.envs.sokoban.descriptors import Direction
from tjpo_gym.metrics import summarize

LOW, HIGH, BUMP, LOST = "left left up up", "up left left up", "down left left up up", "right"


def summary(*tasks):
    groups = [Group(THREE_WAYS, [play(THREE_WAYS, commands) for commands in task]) for task in tasks]
    return summarize(groups, {"direction": Direction()})


def test_figures_by_hand():
    result = summary([LOW, HIGH, LOST], [LOW, LOST, LOST])
    assert (result["tasks"], result["episodes"], result["success"]) == (2, 6, 0.5)
    assert (result["mean_length"], result["diversity_tasks"], result["distinct_routes"]) == (2.5, 1, 2)
    assert result["success_ci"] == pytest.approx([1 / 3, 2 / 3])
    # The two routes share two of their three pairs of moves.
    distance = math.sqrt(2) / 3
    volume, floor = (math.sqrt((1 + 1e-6) ** 2 - k**2) for k in (math.exp(-(distance**2) / 2), 1))
    expected = {"pairwise": distance, "routes": distance, "determinantal": (volume - floor) / (1 - floor)}
    assert result["diversity"]["direction"] == pytest.approx(expected)


def test_a_wasted_move_is_diversity_but_no_new_route():
    result = summary([LOW, BUMP])
    assert result["diversity"]["direction"]["pairwise"] == pytest.approx(math.sqrt(3 / 144 + 1 / 16))
    assert (result["diversity"]["direction"]["routes"], result["distinct_routes"]) == (0, 1)


def test_equal_successes_score_zero():
    assert summary([LOW, LOW])["diversity"]["direction"] == {"pairwise": 0, "determinantal": 0, "routes": 0}


def test_without_two_successes_diversity_is_null():
    result = summary([LOW, LOST])
    assert (result["diversity_tasks"], result["distinct_routes"]) == (0, None)
    assert set(result["diversity"]["direction"].values()) == {None}
