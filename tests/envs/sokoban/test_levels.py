import itertools

import gymnasium
import numpy as np
import pytest

from support import SOKOBAN, full_stack
from tjpo_gym import GroupRunner
from tjpo_gym.envs.sokoban import levels
from tjpo_gym.envs.sokoban.drawing import level_from_id
from tjpo_gym.hashing import fingerprint
from tjpo_gym.rollout.players import random_player


def task_ids(**kwargs):
    return gymnasium.make(SOKOBAN, **kwargs).get_wrapper_attr("task_ids")


def look_alikes(task_id):
    board = np.array([list(row) for row in task_id.split("|")])
    inside = board != "#"
    board = board[inside.any(axis=1)][:, inside.any(axis=0)]
    return {str(np.rot90(side, turns).tolist()) for side in (board, board.T) for turns in range(4)}


def test_the_test_split_is_a_fixed_list_of_distinct_levels():
    ids = task_ids(split="test")
    assert len(set(ids)) == len(ids) == 512
    assert task_ids(split="test", num_levels=10) == ids[:10]
    # Stored results are comparable only while this list stays as it is.
    assert fingerprint(ids) == "740d236a4b833497"


def test_no_training_level_is_a_test_level_even_turned_mirrored_or_shifted():
    held_out = set().union(*map(look_alikes, task_ids(split="test")))
    env = gymnasium.make(SOKOBAN)
    assert not any(look_alikes(env.reset(seed=seed)[1]["task_id"]) & held_out for seed in range(1000))


def test_a_level_of_the_other_split_is_refused():
    with pytest.raises(ValueError, match="is not a train level"):
        gymnasium.make(SOKOBAN).reset(options={"task_id": task_ids(split="test", num_levels=1)[0]})


def test_only_a_finite_split_has_task_ids_and_draws_from_them():
    assert not gymnasium.make(SOKOBAN).has_wrapper_attr("task_ids")
    env = gymnasium.make(SOKOBAN, num_levels=3)
    assert {env.reset(seed=seed)[1]["task_id"] for seed in range(30)} == set(task_ids(num_levels=3))


@pytest.mark.parametrize(
    ("kwargs", "key", "values"),
    [
        ({"min_solution_length": 4, "max_solution_length": 5}, "solution_length", {4, 5}),
        ({"min_solutions": 2, "max_solutions": 2}, "shortest_solutions", {2}),
    ],
)
def test_filters(kwargs, key, values):
    env = gymnasium.make(SOKOBAN, **kwargs)
    assert {env.reset(seed=seed)[1][key] for seed in range(12)} == values


@pytest.mark.parametrize("kwargs", [{"boxes": 7}, {"min_solution_length": 99, "split": "test"}])
def test_an_impossible_request_ends_with_a_message(kwargs, monkeypatch):
    monkeypatch.setattr(levels, "MAX_TRIES", 100)
    with pytest.raises(ValueError, match=r"found no \w+ level of size 6 x 6"):
        gymnasium.make(SOKOBAN, **kwargs).reset(seed=0)


def test_a_board_with_few_levels_lists_what_there_is(monkeypatch):
    monkeypatch.setattr(levels, "MAX_TRIES", 300)
    # In a corridor of three cells the level is `@$.` or its mirror image, which share a split.
    split = levels.split_of(level_from_id("#####|#@$.#|#####"))
    assert set(task_ids(size=(3, 5), split=split, num_levels=9)) == {"#####|#@$.#|#####", "#####|#.$@#|#####"}


def test_a_level_is_generated_once_for_its_group():
    levels.draw_level.cache_clear()
    with GroupRunner(full_stack) as runner:
        runner.collect(random_player, range(5))
    assert levels.draw_level.cache_info().misses == 5


@pytest.mark.parametrize(("seconds_a_call", "reports"), [(0, []), (20, ["Found 2 of 3 train levels so far."])])
def test_a_slow_listing_reports_its_progress(seconds_a_call, reports, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # A slow list is kept there, and would not be searched again.
    clock = itertools.count(step=seconds_a_call)
    monkeypatch.setattr(levels, "monotonic", lambda: next(clock))
    levels.list_levels.cache_clear()
    assert len(task_ids(num_levels=3)) == 3
    assert caplog.messages == reports
