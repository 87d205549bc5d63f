import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from support import THREE_WAYS, Walk, sokoban_at
from tjpo_gym.wrappers import AnchorState


def anchor_of(value):
    return AnchorState(Walk(), key=lambda observation, info: value).reset(seed=0)[1]["anchor"]


@pytest.mark.parametrize("key", ["observation", "state", lambda observation, info: info["player"]])
def test_anchors_are_equal_where_states_are(key):
    env = AnchorState(sokoban_at(THREE_WAYS)[0], key=key)
    anchors = [env.reset(options={"task_id": THREE_WAYS})[1]["anchor"]]
    anchors += [env.step(move)[4]["anchor"] for move in ("down", "up", "left", "right", "down")]
    assert [anchors.index(anchor) for anchor in anchors] == [0, 0, 2, 3, 2, 0]


def test_anchors_go_by_content():
    large, changed = np.zeros(5000), np.zeros(5000)
    changed[2500] = 1e-12  # Where a printed array has only dots.
    assert anchor_of(large) == anchor_of(large.copy()) != anchor_of(changed)
    assert anchor_of({"a": np.int64(1), "b": 2}) == anchor_of({"b": 2, "a": 1})
    assert anchor_of(("ab", "c")) != anchor_of(("a", "bc"))


def test_anchors_are_the_same_in_another_process():
    script = "from tjpo_gym.hashing import fingerprint; print(fingerprint(['text', set('abcdefgh')]))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == anchor_of(["text", set("abcdefgh")])


def test_an_object_that_has_only_an_address_is_refused():
    with pytest.raises(TypeError, match="cannot hash a object"):
        anchor_of(object())


def test_a_missing_state_key_or_an_unknown_key_is_named():
    with pytest.raises(ValueError, match=r'needs info\["state_key"\]'):
        AnchorState(gymnasium.make("CartPole-v1"), key="state").reset()
    with pytest.raises(ValueError, match="'observation', 'state'; got 'board'"):
        AnchorState(Walk(), key="board")
