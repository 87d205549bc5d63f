import math

import numpy as np
import pytest

from tjpo_gym.tuning import HIGHEST, LOWEST, TunedWeight


def test_one_step_by_hand():
    tuned = TunedWeight(2.0, drop=0.01).after(0.03, allowed=0.03, iterations=100)
    assert (tuned.drop, tuned.weight) == pytest.approx((0.012, 2 * math.exp(0.1 * (1 - 0.012 / 0.015))))


@pytest.mark.parametrize(("cost", "expected"), [(0.0, HIGHEST), (0.005, 3), (0.05, 0.3), (10, LOWEST)])
def test_the_weight_settles_where_it_costs_half_of_what_is_allowed(cost, expected):
    tuned, rng, weights = TunedWeight(1.0), np.random.default_rng(0), []
    for _ in range(200):
        tuned = tuned.after(cost * tuned.weight + rng.normal(0, 0.01), allowed=0.03, iterations=200)
        weights.append(tuned.weight)
    assert np.mean(weights[-50:]) == pytest.approx(expected, rel=0.3)
