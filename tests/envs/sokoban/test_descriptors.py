import pytest

from support import THREE_WAYS, play
from tjpo_gym.envs.sokoban.descriptors import Direction, Spatial


def nonzero(descriptor, episode):
    return {label: value for label, value in zip(descriptor.labels, descriptor(episode), strict=True) if value}


def test_the_default_board_has_16_and_49_axes():
    assert (len(set(Direction().labels)), len(set(Spatial(6, 6).labels))) == (16, 49)


def test_direction_counts_pairs_across_walls_and_skips_rejected_commands():
    episode = play(THREE_WAYS, "down down jump LEFT down down")
    assert nonzero(Direction(), episode) == {"down>down": 0.5, "down>left": 0.25, "left>down": 0.25}


def test_one_move_has_no_direction():
    assert nonzero(Direction(), play(THREE_WAYS, "up")) == {}


def test_spatial_counts_the_start_and_moves_into_walls_and_skips_rejected_commands():
    episode = play(THREE_WAYS, "down jump up left")
    assert nonzero(Spatial(6, 6), episode) == {"+0,+0": 0.5, "-1,+0": 0.25, "-1,-1": 0.25}


def test_the_window_reaches_the_far_corner_of_an_oblong_board():
    episode = play("#######|#@----#|#-$.--#|#######", "right right right right down")
    assert nonzero(Spatial(4, 7), episode)["+1,+4"] == pytest.approx(1 / 6)
    with pytest.raises(ValueError, match="outside this descriptor's window"):
        Spatial(6, 6)(episode)
