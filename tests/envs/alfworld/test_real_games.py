import os

import gymnasium
import pytest

from alfworld_differential import WORDINGS, compare, rules, sample_games
from alfworld_expert import play_split
from households import ALFWORLD, needs_stock_engine
from tjpo_gym.envs.alfworld.games import read_game
from tjpo_gym.envs.alfworld.grammar import recognize
from tjpo_gym.wrappers import Constraint, Disruption

DATA = os.environ.get("TJPO_GYM_TEST_GAMES")
pytestmark = pytest.mark.skipif(not DATA, reason="TJPO_GYM_TEST_GAMES does not name a folder with the real games")


@pytest.mark.parametrize(("split", "count"), [("train", 3552), ("valid_seen", 140), ("valid_unseen", 134)])
@pytest.mark.slow
def test_the_expert_wins_the_playable_games(split, count):
    task_ids = gymnasium.make(ALFWORLD, data_dir=DATA, split=split).get_wrapper_attr("task_ids")
    assert len(task_ids) in (count, 3553)  # The official train split has one game more than some copies.
    played, won, _ = play_split(split, DATA, every=1 + count // 500)
    assert won >= 0.99 * played > 100


@pytest.mark.slow
@needs_stock_engine
@pytest.mark.parametrize("index", [0, 4, 8, 9, 13, 17])  # One game of each type, two from each split.
def test_the_engines_agree(index):
    tally, difference = compare(sample_games(DATA, 18, seed=1)[index], WORDINGS[index % 3], steps=30, seed=1)
    assert difference is None
    assert tally.total() > 3


@needs_stock_engine
def test_the_rules_that_the_tests_make_are_those_of_the_real_files():
    real = read_game(sample_games(DATA, 1, seed=0)[0])
    wording = recognize(real["pddl_domain"], real["grammar"])
    assert wording in [recognize(*rules(style, wording.task).values()) for style in WORDINGS]


@pytest.mark.parametrize("wrapper", [Constraint, Disruption])
@pytest.mark.parametrize(("split", "games"), [("valid_seen", 34), ("valid_unseen", 19)])
def test_under_an_intervention_the_way_around_wins_and_the_blocked_way_does_not(split, games, wrapper):
    env = wrapper(gymnasium.make(ALFWORLD, data_dir=DATA, split=split))
    assert len(env.cases) == 2 * games
    for index, task_id in enumerate(env.task_ids):
        for case, wins in ((env.cases[index], True), (env.cases[index ^ 1], False)):
            env.reset(options={"task_id": task_id})
            assert [env.step(command) for command in case.plan][-1][4]["is_success"] == wins
