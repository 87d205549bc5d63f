import json
import os

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import households
from households import ALFWORLD, ENGINES
from support import SOKOBAN
from tjpo_gym import user_cache
from tjpo_gym.envs.alfworld import interventions
from tjpo_gym.wrappers import Constraint, Disruption

TASK = "pick_heat_then_place_in_recep-Home/trial_1"
APART = {"apple 1": ["desk 1"], "apple 2": ["cabinet 2"]}
FINISH = ["go to microwave 1", "heat {} with microwave 1", "go to fridge 1", "open fridge 1", "move {} to fridge 1"]
FROM_DESK = ["go to desk 1", "take apple 1 from desk 1", *(command.format("apple 1") for command in FINISH)]
FROM_CABINET = [
    *("go to cabinet 2", "open cabinet 2", "take apple 2 from cabinet 2"),
    *(command.format("apple 2") for command in FINISH),
]


def home(folder, moved=APART, task_type="pick_heat_then_place_in_recep", **options):
    households.write(folder, households.game(task_type, moved=moved), f"{task_type}-Home/trial_1")
    return gymnasium.make(ALFWORLD, data_dir=folder, disable_env_checker=True, **options)


def last_step(env, blocked, commands):
    env.reset(seed=0, options={"task_id": f"{TASK} without {blocked}"})
    return [env.step(command) for command in commands][-1]


def test_each_type_is_blocked_in_turn_with_the_plan_around_it(tmp_path):
    cases = {case.blocked: case for case in home(tmp_path).get_wrapper_attr("intervention_cases")()}
    assert {kind: list(case.plan) for kind, case in cases.items()} == {"cabinet": FROM_DESK, "desk": FROM_CABINET}
    assert cases["cabinet"].commands == {"go to cabinet 1", "go to cabinet 2"}


def test_a_later_start_reads_the_cases_from_the_cache_until_a_game_changes(tmp_path, monkeypatch):
    def cases(env):
        interventions.list_cases.cache_clear()
        return env.get_wrapper_attr("intervention_cases")()

    searched = []
    find = interventions._ways_around
    monkeypatch.setattr(interventions, "_ways_around", lambda file: searched.append(file) or find(file))
    monkeypatch.setattr(user_cache, "_SECONDS_WORTH_KEEPING", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    env = home(tmp_path)
    first = cases(env)
    assert (len(first), cases(env), len(searched)) == (2, first, 1)
    game = households.game("pick_heat_then_place_in_recep", moved={"apple 1": ["cabinet 1"]})
    searched[0].path.write_text(json.dumps(game))
    os.utime(searched[0].path, ns=(0, searched[0].modified + 10**10))  # A file system's clock may be coarse.
    assert cases(env) == []


@pytest.mark.parametrize(
    ("moved", "task_type"),
    [
        pytest.param({"apple 1": ["cabinet 1"]}, "pick_heat_then_place_in_recep", id="one type"),
        pytest.param({"apple 1": ["countertop 1"]}, "pick_heat_then_place_in_recep", id="shares a location"),
        pytest.param({"apple 1": ["microwave 1"]}, "pick_heat_then_place_in_recep", id="needed for the treatment"),
        pytest.param({"apple 1": ["fridge 1"]}, "pick_heat_then_place_in_recep", id="needed as the destination"),
        pytest.param({"pen 2": ["cabinet 1"]}, "look_at_obj_in_light", id="needed for its lamp"),
        pytest.param({"pen 1": ["desk 1", "cabinet 1"]}, "pick_and_place_simple", id="the same instance"),
        pytest.param(APART, "pick_two_obj_and_place", id="both are needed"),
    ],
)
def test_a_game_without_two_independent_ways_is_left_out(tmp_path, moved, task_type):
    with pytest.raises(ValueError, match="none of these tasks has two ways"):
        Constraint(home(tmp_path, moved, task_type))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_constraint_is_announced_and_not_enforced(tmp_path, engine):
    env = Constraint(home(tmp_path, engine=engine))
    observation, info = env.reset(options={"task_id": f"{TASK} without desk"})
    assert observation.endswith(info["task"])
    assert info["task"] == "put a hot apple in fridge. Do not go to any desk."
    for commands, reward in [(FROM_DESK, 0), (["go to desk 1", *FROM_CABINET], 0), (FROM_CABINET, 10)]:
        _, paid, terminated, _, info = last_step(env, "desk", commands)
        assert (paid, terminated, info["is_success"], info["violated"]) == (reward, True, bool(reward), not reward)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_disruption_is_enforced_and_not_announced(tmp_path, engine):
    env = Disruption(home(tmp_path, engine=engine, max_steps=9))
    observation, start = env.reset(options={"task_id": f"{TASK} without desk"})
    assert observation == env.env.reset(options={"task_id": TASK})[0]
    refusal, reward, _, _, info = last_step(env, "desk", [" go to desk 1"])
    assert (refusal, reward, info) == ("That is not possible now.", 0, start | {"action_valid": False})
    assert "go to desk 1" in info["admissible_actions"]
    assert last_step(env, "desk", ["go to desk 1", *FROM_CABINET])[1:4] == (10, True, False)
    assert last_step(env, "desk", ["go to desk 1"] * 2 + FROM_CABINET[:-1])[1:4] == (0, False, True)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("wrapper", [Constraint, Disruption])
def test_the_wrappers_are_gymnasium_wrappers_and_name_what_they_lack(tmp_path, wrapper):
    env = wrapper(home(tmp_path))
    check_env(env)
    assert {env.reset(seed=seed)[1]["task_id"] for seed in range(9)} == set(env.task_ids)
    with pytest.raises(ValueError, match="is no case"):
        env.reset(options={"task_id": TASK})
    with pytest.raises(ValueError, match=r"needs the environment's intervention_cases\(\)"):
        wrapper(gymnasium.make(SOKOBAN))
