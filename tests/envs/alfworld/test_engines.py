"""Transcripts worked out by hand, which both engines must follow."""

import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

from alfworld_differential import WORDINGS, compare
from households import ALFWORLD, ENGINES, GAMES, game, needs_stock_engine, write
from tjpo_gym.envs.alfworld import textworld_engine

TOUR = """
look > You are in the middle of a room. Looking quickly around you, you see nothing.
inventory > You are not carrying anything.
go to drawer 1 > You arrive at drawer 1. The drawer 1 is closed.
go to countertop 1 > Nothing happens.
take knife 1 from drawer 1 > Nothing happens.
examine countertop 1 > On the countertop 1, you see a apple 1, and a mug 1.
examine apple 1 > Nothing happens.
open drawer 1 > You open the drawer 1. The drawer 1 is open. In it, you see a knife 1.
take knife 1 from drawer 1 > You pick up the knife 1 from the drawer 1.
take apple 1 from countertop 1 > Nothing happens.
examine knife 1 > There's nothing special about knife 1.
slice apple 1 with knife 1 > You sliced the apple 1 with the knife 1.
put knife 1 in/on countertop 1 > Nothing happens.
move knife 1 to countertop 1 > You move the knife 1 to the countertop 1.
look > You are facing the countertop 1, and drawer 1. Next to it, you see a knife 1.
close drawer 1 > You close the drawer 1.
take apple 1 from countertop 1 > You pick up the apple 1 from the countertop 1.
inventory > You are carrying: a apple 1.
examine apple 1 > This is a sliced apple 1.
go to microwave 1 > You arrive at microwave 1. The microwave 1 is closed.
move apple 1 to microwave 1 > Nothing happens.
heat apple 1 with microwave 1 > You heat the apple 1 using the microwave 1.
examine apple 1 > This is a hot sliced apple 1.
go to fridge 1 > You arrive at fridge 1. The fridge 1 is closed.
cool apple 1 with fridge 1 > You cool the apple 1 using the fridge 1.
examine apple 1 > This is a cool sliced apple 1.
go to sinkbasin 1 > You arrive at sinkbasin 1. On the sinkbasin 1, you see a mug 1.
clean apple 1 with sinkbasin 1 > You clean the apple 1 using the sinkbasin 1.
examine apple 1 > This is a cool and clean sliced apple 1.
move apple 1 to sinkbasin 1 > You move the apple 1 to the sinkbasin 1.
take mug 1 from sinkbasin 1 > You pick up the mug 1 from the sinkbasin 1.
examine mug 1 > This is a normal mug 1. In it, you see a pen 1.
go to countertop 1 > You arrive at countertop 1. On the countertop 1, you see a knife 1, and a mug 1.
go to desk 1 > You arrive at desk 1. On the desk 1, you see a desklamp 1, and a pen 1.
use desklamp 1 > You turn on the desklamp 1.
use desklamp 1 > You turn on the desklamp 1.
LOOK > Nothing happens.
"""
OLD_WORDING = """
help > Nothing happens.
go to cabinet 2 > You arrive at loc 6. The cabinet 2 is closed.
open cabinet 2 > You open the cabinet 2. The cabinet 2 is open. In it, you see a apple 2.
take apple 2 from cabinet 2 > You pick up the apple 2 from the cabinet 2.
examine cabinet 2 > The cabinet 2 is open. In it, you see nothing.
go to fridge 1 > You arrive at loc 4. The fridge 1 is closed.
cool apple 2 with fridge 1 > You cool the apple 2 using the fridge 1.
examine apple 2 > This is a cold apple 2.
go to desk 1 > You arrive at loc 1. On the desk 1, you see a desklamp 1, and a pen 1.
put apple 2 in/on desk 1 > Nothing happens.
go to sinkbasin 1 > You arrive at loc 2. On the sinkbasin 1, you see a mug 1.
move apple 2 to sinkbasin 1 > Nothing happens.
put apple 2 in/on sinkbasin 1 > You put the apple 2 in/on the sinkbasin 1.
"""
APPLE = "go to countertop 1, take apple 1 from countertop 1"
# Each one passes through states that nearly win.
WINS = {
    "pick_and_place_simple": "go to desk 1, take pen 1 from desk 1, go to drawer 1, move pen 1 to countertop 1, "
    "take pen 1 from countertop 1, open drawer 1, move pen 1 to drawer 1",
    "look_at_obj_in_light": "go to desk 1, take pen 1 from desk 1, go to countertop 1, move pen 1 to countertop 1, "
    "go to desk 1, use desklamp 1, go to countertop 1, take pen 1 from countertop 1, go to desk 1",
    "pick_clean_then_place_in_recep": "go to drawer 1, open drawer 1, take knife 1 from drawer 1, go to sinkbasin 1, "
    "clean knife 1 with sinkbasin 1, go to drawer 1, move knife 1 to drawer 1",
    "pick_heat_then_place_in_recep": f"{APPLE}, go to microwave 1, heat apple 1 with microwave 1, go to fridge 1, "
    "cool apple 1 with fridge 1, open fridge 1, move apple 1 to fridge 1, take apple 1 from fridge 1, "
    "go to microwave 1, heat apple 1 with microwave 1, go to fridge 1, move apple 1 to fridge 1",
    "pick_cool_then_place_in_recep": f"{APPLE}, go to fridge 1, cool apple 1 with fridge 1, go to cabinet 1, "
    "open cabinet 1, move apple 1 to cabinet 1",
    "pick_two_obj_and_place": f"{APPLE}, go to fridge 1, open fridge 1, move apple 1 to fridge 1, go to cabinet 2, "
    "open cabinet 2, take apple 2 from cabinet 2, go to fridge 1, move apple 2 to fridge 1",
}


def make(homes, engine, task_type="pick_and_place_simple", **kwargs):
    return gymnasium.make(ALFWORLD, data_dir=homes, engine=engine, task_types=task_type, **kwargs)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_introduction_and_the_admissible_commands(homes, engine):
    with make(homes, engine) as env:
        observation, info = env.reset(seed=0)
        assert observation == (
            "-= Welcome to TextWorld, ALFRED! =-\n\nYou are in the middle of a room. Looking quickly around you, "
            "you see a cabinet 2, a cabinet 1, a countertop 1, a desk 1, a drawer 1, a fridge 1, a microwave 1, "
            "and a sinkbasin 1.\n\nYour task is to: put a pen in drawer."
        )
        assert info["task"] == "put a pen in drawer."
        assert env.step("help")[0].startswith("Available commands:")
        assert ", ".join(env.step(" go to drawer 1\n")[4]["admissible_actions"]) == (
            "examine countertop 1, examine drawer 1, go to cabinet 1, go to cabinet 2, go to desk 1, go to fridge 1, "
            "go to microwave 1, go to sinkbasin 1, help, inventory, look, open drawer 1, "
            "take apple 1 from countertop 1, take mug 1 from countertop 1"
        )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("split", "transcript"), [("train", TOUR), ("valid_unseen", OLD_WORDING)], ids=["new", "old"])
def test_every_kind_of_command(homes, engine, split, transcript):
    with make(homes, engine, split=split) as env:
        env.reset(seed=0)
        for command, expected in (line.split(" > ") for line in transcript.strip().splitlines()):
            observation, *_, info = env.step(command)
            assert (command, observation, info["action_valid"]) == (command, expected, expected != "Nothing happens.")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("task_type", GAMES)
def test_a_task_is_won_by_its_last_step_and_pays_once(homes, engine, task_type):
    commands = WINS[task_type].split(", ")
    with make(homes, engine, task_type, max_steps=len(commands)) as env:
        env.reset(seed=0)
        results = [env.step(command) for command in commands]
        assert all(result[4]["action_valid"] for result in results)
        assert [result[1:4] for result in results] == [(0, False, False)] * (len(commands) - 1) + [(10, True, False)]
        assert env.step("look")[1:4] == (0, True, False)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_goal_comes_from_the_pddl_and_not_from_the_folder(tmp_path, engine):
    write(tmp_path, game("pick_cool_then_place_in_recep"), "pick_and_place_simple-Apple-None-Fridge-1/trial_1")
    with make(tmp_path, engine) as env:
        env.reset(seed=0)
        assert [env.step(command)[1] for command in WINS["pick_cool_then_place_in_recep"].split(", ")][-2:] == [0, 10]


@needs_stock_engine
@pytest.mark.parametrize("wording", WORDINGS)
@pytest.mark.parametrize("task_type", GAMES)
def test_the_engines_agree_under_random_play(homes, task_type, wording):
    path = homes / "json_2.1.1" / "train" / f"{task_type}-Home" / "trial_1" / "game.tw-pddl"
    tally, difference = compare(path, wording, steps=60, seed=0)
    assert difference is None
    assert tally.total() > 4


@needs_stock_engine
def test_the_comparison_notices_a_difference(homes, monkeypatch):
    monkeypatch.setattr("tjpo_gym.envs.alfworld.fast_engine._listed", " and ".join)
    assert "stock: " in compare(next(homes.rglob("*.tw-pddl")), "new", steps=5, seed=0)[1]


@needs_stock_engine
def test_stock_engines_are_reused_and_leave_argv_alone(homes, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine"])
    with make(homes, "textworld") as env:
        env.reset(seed=0)
    monkeypatch.delattr(textworld_engine, "_new_stock_engine")
    with make(homes, "textworld", "pick_two_obj_and_place") as env:
        assert env.reset(seed=0)[1]["task"] == "put two apple in fridge."
    assert sys.argv == ["mine"]


@needs_stock_engine
def test_stock_engines_in_threads_do_not_disturb_each_other(homes):
    def reward(task_type):
        with make(homes, "textworld", task_type) as env:
            env.reset(seed=0)
            return sum(env.step(command)[1] for command in WINS[task_type].split(", "))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reward, list(GAMES)[:3])) == [10] * 3
