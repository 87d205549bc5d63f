from collections import Counter

import gymnasium
import pytest

from support import SOKOBAN, THREE_WAYS
from tjpo_gym.envs.sokoban.drawing import level_from_id
from tjpo_gym.envs.sokoban.solver import solve


def brute_force(level):
    """Follows every sequence of moves, with no pruning and no memory of where it has been."""
    room, start = level
    sequences_to = Counter([start])
    for length in range(1, 40):
        longer = Counter()
        for position, count in sequences_to.items():
            for move in ("up", "down", "left", "right"):
                longer[room.move(position, move)] += count
        sequences_to = longer
        if wins := sum(count for position, count in longer.items() if position.boxes == room.targets):
            return length, wins


@pytest.mark.parametrize(("boxes", "levels"), [(1, 100), (2, 25)])
def test_length_and_count_match_brute_force(boxes, levels):
    counts = set()
    for task_id in gymnasium.make(SOKOBAN, boxes=boxes, num_levels=levels).get_wrapper_attr("task_ids"):
        found = solve(level_from_id(task_id))
        assert (found.length, found.count) == brute_force(level_from_id(task_id))
        counts.add(found.count)
    assert max(counts) > 1


def test_a_lost_level_has_no_solution():
    assert solve(level_from_id("#####|#$@.#|#####")) is None


def test_the_search_is_bounded():
    assert solve(level_from_id(THREE_WAYS), 3) is None
