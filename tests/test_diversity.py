import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from scipy.stats import zscore

from tjpo_gym.diversity import Determinantal, Pairwise

# Few values, so that equal rows and zero rows are common, as they are in real groups.
matrices = st.lists(st.lists(st.sampled_from([0, 0.25, 0.5, 1]), min_size=3, max_size=3), min_size=3, max_size=9)


def cosine_distance(a, b):
    return cosine(a, b) if any(a) and any(b) else float(any(a) != any(b))


def mean_over_pairs(rows, distance):
    return np.mean([distance(a, b) for a, b in combinations(rows, 2)])


def log_determinant(rows, bandwidth, eps):
    kernel = [[math.exp(-(math.dist(a, b) ** 2) / (2 * bandwidth**2)) for b in rows] for a in rows]
    return np.log(np.linalg.eigvalsh(kernel) + eps).sum()


def leave_one_out(score, rows):
    return np.array([score(rows) - score(rows[:i] + rows[i + 1 :]) for i in range(len(rows))])


@pytest.mark.parametrize(("name", "distance"), [("euclidean", math.dist), ("cosine", cosine_distance)])
@given(rows=matrices)
def test_pairwise_matches_brute_force(name, distance, rows):
    functional = Pairwise(distance=name)
    assert functional.score(rows) == pytest.approx(mean_over_pairs(rows, distance), abs=1e-12)
    change = leave_one_out(lambda part: mean_over_pairs(part, distance), rows)
    if np.ptp(change) > 1e-9:
        assert zscore(functional.credit(rows)) == pytest.approx(zscore(change), abs=1e-8)
    else:
        assert np.ptp(functional.credit(rows)) < 1e-8


@given(rows=matrices, bandwidth=st.sampled_from([0.3, 1.0]), eps=st.sampled_from([1e-6, 1e-2]))
def test_determinantal_matches_brute_force(rows, bandwidth, eps):
    functional = Determinantal(bandwidth=bandwidth, eps=eps)
    assert functional.score(rows) == pytest.approx(log_determinant(rows, bandwidth, eps), abs=1e-6)
    expected = leave_one_out(lambda part: log_determinant(part, bandwidth, eps), rows)
    assert functional.credit(rows) == pytest.approx(expected, abs=1e-6)


def test_cosine_distance_of_zero_vectors():
    assert Pairwise(distance="cosine").credit([[0, 0], [0, 0], [3, 4]]).tolist() == [0.5, 0.5, 1.0]


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("count", [0, 1, 8])
def test_equal_rows_have_a_pairwise_score_of_exactly_zero(distance, count):
    assert Pairwise(distance=distance).score(np.tile([0.1, 0.7, 0.2], (count, 1))) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pairwise(distance="manhattan"), "distance must be one of 'euclidean', 'cosine'"),
        (lambda: Determinantal(bandwidth=0), "bandwidth must be"),
        (lambda: Determinantal(eps=float("nan")), "eps must be"),
        (lambda: Pairwise().score([1, 2, 3]), r"shape \(episodes, axes\)"),
        (lambda: Determinantal().credit([[1], [float("nan")]]), "finite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
