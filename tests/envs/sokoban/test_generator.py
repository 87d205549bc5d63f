import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from support import SOKOBAN
from tjpo_gym.envs.sokoban import generator
from tjpo_gym.envs.sokoban.drawing import xsb_rows


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("height", "width", "boxes", "seeds"), [(6, 6, 1, 300), (5, 8, 2, 40), (8, 8, 2, 6), (7, 7, 3, 6), (5, 5, 4, 20)]
)
def test_a_seed_gives_the_level_that_gym_sokoban_gives(height, width, boxes, seeds):
    from gym_sokoban.envs import SokobanEnv
    from gym_sokoban.envs.room_utils import generate_room

    walk = SokobanEnv(dim_room=(height, width), reset=False).num_gen_steps
    for seed in range(seeds):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            _, state, _ = generate_room((height, width), num_steps=walk, num_boxes=boxes, tries=1)
            expected = tuple("".join("# .*$@"[code] for code in row) for row in state)
        except (RuntimeError, RuntimeWarning):
            expected = None
        board, _ = generator.generate(height, width, boxes, seed)
        assert (board and xsb_rows(board.level(height))) == expected


def test_the_callers_generators_are_untouched():
    def states():
        return random.getstate(), repr(np.random.get_state())  # noqa: NPY002

    before = states()
    gymnasium.make(SOKOBAN).reset(seed=987654)
    assert states() == before


def test_a_seed_gives_the_same_level_in_another_process():
    script = f"import gymnasium, tjpo_gym; print(gymnasium.make({SOKOBAN!r}, boxes=2).reset(seed=11)[0])"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == gymnasium.make(SOKOBAN, boxes=2).reset(seed=11)[0]
