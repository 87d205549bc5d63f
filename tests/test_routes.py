import pytest
from hypothesis import given
from hypothesis import strategies as st

from tjpo_gym import Episode, Step
from tjpo_gym.routes import erase_loops


def route_of(states):
    episode = Episode("task", states[0], {}, tuple(Step(state, "go", 0.0, {}) for state in states[1:]), True)
    return states[0] + "".join(step.observation for step in erase_loops(episode).steps)


@pytest.mark.parametrize(
    ("states", "route"),
    [("abcd", "abcd"), ("aabbc", "abc"), ("abcbd", "abd"), ("abcacd", "acd"), ("aba", "aba"), ("a", "a")],
)
def test_loops_go_and_the_last_step_stays(states, route):
    assert route_of(states) == route


@given(st.text("abcd", min_size=1, max_size=20))
def test_a_route_leaves_each_state_by_its_last_exit(states):
    expected, rest = "", states
    while rest:
        expected, rest = expected + rest[0], rest[rest.rindex(rest[0]) + 1 :]
    assert route_of(states + "z") == expected + "z"
