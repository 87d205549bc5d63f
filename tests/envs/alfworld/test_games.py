"""Data that is missing, damaged or unknown."""

import json
import os
import re

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alfworld_differential import compare
from households import ALFWORLD, ENGINES, GAMES, game, needs_stock_engine, placed, problem, write
from tjpo_gym.envs.alfworld.household import Goal, Household, read_conditions
from tjpo_gym.envs.alfworld.pddl import MalformedError, UnknownError, parse, parse_problem, show
from tjpo_gym.errors import InputError


def start(data_dir, **kwargs):
    with gymnasium.make(ALFWORLD, data_dir=data_dir, **kwargs) as env:
        return env.reset(seed=0)


def edited(part, old, new):
    content = game()
    assert old in content[part]
    return content | {part: content[part].replace(old, new, 1)}


def test_missing_data_names_the_path_and_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "nowhere"))
    with pytest.raises(InputError, match=r"nowhere/json_2\.1\.1/train; .*alfworld-download"):
        gymnasium.make(ALFWORLD)


def test_the_folder_is_the_argument_then_the_variable_then_alfworlds_default(tmp_path, monkeypatch):
    for name in ("argument", "variable", ".cache/alfworld"):
        write(tmp_path / name, game(), f"{name[-8:]}/trial")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "variable"))
    assert start("~/argument")[1]["task_id"] == start("~/argument/json_2.1.1")[1]["task_id"] == "argument/trial"
    assert start(None)[1]["task_id"] == "variable/trial"
    monkeypatch.delenv("ALFWORLD_DATA")
    assert start(None)[1]["task_id"] == "alfworld/trial"


def test_an_empty_split_says_what_was_skipped(tmp_path):
    write(tmp_path, game() | {"solvable": False})
    with pytest.raises(
        InputError, match=r"train holds no playable game, skipped 1 \(1 not_solvable.*alfworld-download"
    ):
        gymnasium.make(ALFWORLD, data_dir=tmp_path)


def test_skipped_games_are_counted_and_reported(tmp_path, caplog):
    data_dir = tmp_path / "removable"
    write(data_dir, game(), "b/good")
    write(data_dir, game() | {"walkthrough": ["look"]}, "a/good")
    write(data_dir, game() | {"solvable": False}, "c/unsolvable")
    write(data_dir, {key: value for key, value in game().items() if key != "solvable"}, "c/unmarked")
    write(data_dir, game(), "pick_and_place_with_movable_recep-Pen/trial")
    write(data_dir, game(), "pick_and_place_simple-AppleSliced/trial")
    write(data_dir, game(), "d/only_traj_data").unlink()
    write(data_dir, b"litter", "a/.ipynb_checkpoints")
    (data_dir / "json_2.1.1" / "train" / "a" / "notes.txt").touch()
    env = gymnasium.make(ALFWORLD, data_dir=data_dir).unwrapped
    assert env.task_ids == ("a/good", "b/good")
    assert env.skipped == {"not_solvable": 2, "no_game_file": 1, "movable_or_sliced": 2}
    assert "2 playable games, skipped 5 (2 not_solvable" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{"pddl_domain": "(define', "not JSON"),
        (b'{"grammar": "\xff"}', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"9" * 5000, "not JSON"),
        (b"[]", "no text under 'pddl_domain'"),
        (b'{"pddl_domain": "x", "grammar": "x", "pddl_problem": null}', "no text under 'pddl_problem'"),
        (b" " * 10_000_001, "larger than 10,000,000 bytes"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_damaged_file_fails_when_the_environment_is_made(tmp_path, content, cause):
    path = write(tmp_path, content)
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is damaged: .*{cause}.*alfworld-download --force"):
        gymnasium.make(ALFWORLD, data_dir=tmp_path)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("change", [("(:goal", "((:goal"), ("(:init", ")))(:init"), ("(:goal", "(" * 5000)], ids=repr)
def test_damaged_pddl_fails_with_the_path(tmp_path, engine, change):
    path = write(tmp_path, edited("pddl_problem", *change))
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is damaged"):
        start(tmp_path, engine=engine)


@pytest.mark.parametrize(
    ("part", "old", "new", "cause"),
    [
        ("pddl_domain", "(domain alfred)", "(domain alfred) (:action fly)", "its domain is not"),
        ("pddl_domain", "help", "shout", "its domain is not"),
        ("grammar", "action ", "action X", "has the action gotolocation and its grammar does not"),
        ("grammar", '"help"', '"hint"', "commands that are not"),
        ("grammar", "Available", "{a.name}", "markup"),
        ("grammar", "You move the {o.name}", "You move the {o.id}", "markup"),
        ("grammar", '"intro"', '"outro"', "missing or broken rule"),
        ("grammar", "Your task", "#intro# Your task", "missing or broken rule"),
        ("grammar", '"rhs"', "rhs", "no JSON object"),
        ("grammar", "template ::", "template", "cannot be read from 'template"),
        ("grammar", "put a pen", "put a #look.feedback#", "markup"),
        ("pddl_problem", "(:init", "(:init (full Desk_bar_8)", r"unknown fact \(full desk_bar_8\)"),
        ("pddl_problem", "(:init", "(:init (openable Pen_bar_8)", "unknown fact"),
        ("pddl_problem", "(:init", "(:init (holds agent1 Pen_bar_8)", "in hand"),
        ("pddl_problem", "(:init", "(:init (atLocation agent1 loc_bar_1)", "one agent at one location"),
        ("pddl_problem", "(:init", "(:init (receptacleAtLocation Desk_bar_8 loc_bar_1)", "more than one"),
        ("pddl_problem", "(and (inR", "(or (inR", "unknown condition"),
        ("pddl_problem", "(and (inR", "(and (isOn ?o) (inR", "unknown condition"),
        ("pddl_problem", "(?o - object)", "(?o - location)", "unknown types"),
        ("pddl_problem", "(?o - object)", "(?o ?idle - object)", "in no fact"),
    ],
)
def test_the_fast_engine_refuses_what_it_does_not_know(tmp_path, part, old, new, cause):
    path = write(tmp_path, edited(part, old, new))
    with pytest.raises(InputError, match=f'{re.escape(str(path))}: .*{cause}.*engine="textworld"'):
        start(tmp_path)


@needs_stock_engine
@pytest.mark.parametrize(
    "changes",
    [
        {"examineReceptacle.feedback": "contents", "list_appliances": "furniture"},
        {'"#CloseObject.feedback#"': '"You close the {r.name}."'},
        {"action look {": "# A remark.\naction LOOK{", " & ": "&", "template :: ": "template::"},
        {'"TODO"': '"Never said."', "put {o} into {outero}": "stow {o}"},
        {"move {o} to {r}": "put {o} in/on {r}", "You move the": "Down goes the", "You arrive at {r": "Here is {lend"},
        {"Available commands:": "  What to type, and a \\n:\r"},
    ],
    ids=["renamed rules", "inlined rule", "layout", "unreachable rules", "other phrases", "other help"],
)
def test_a_grammar_that_is_spelled_differently_plays_as_on_the_stock_engine(tmp_path, changes):
    content = game()
    for old, new in changes.items():
        assert old in content["grammar"]
        content["grammar"] = content["grammar"].replace(old, new)
    tally, difference = compare(write(tmp_path, content), "downloaded", steps=40, seed=0)
    assert difference is None
    assert min(tally["help"], tally["go"], tally["put"] + tally["move"]) > 0


@pytest.mark.parametrize("engine", ENGINES)
def test_valid_train_is_a_split(tmp_path, engine):
    write(tmp_path, game(), "seen/trial", split="valid_train")
    assert start(tmp_path, split="valid_train", engine=engine)[1]["task_id"] == "seen/trial"


@needs_stock_engine
def test_the_stock_engine_plays_a_game_that_the_fast_one_refuses(tmp_path):
    write(tmp_path, edited("grammar", "Welcome to", "Greetings from"))
    assert start(tmp_path, engine="textworld")[0].startswith("-= Greetings from TextWorld")
    with pytest.raises(InputError, match="its grammar is not"):
        start(tmp_path)


@needs_stock_engine
def test_a_game_that_the_stock_engine_cannot_start_is_named(tmp_path):
    path = write(tmp_path, edited("grammar", '"intro"', '"outro"'))
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is damaged: TextWorld cannot start it"):
        start(tmp_path, engine="textworld")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_planners_metric_changes_nothing(tmp_path, engine):
    content = edited("pddl_problem", "(:init", "(:init (= (total-cost) 0)")
    write(
        tmp_path / "metric",
        content | {"pddl_problem": content["pddl_problem"][:-1] + "(:metric minimize (total-cost)))"},
    )
    write(tmp_path / "plain", game())
    assert start(tmp_path / "metric", engine=engine) == start(tmp_path / "plain")


def test_a_goal_with_too_many_ways_is_refused(tmp_path):
    variables = [f"?v{index}" for index in range(12)]
    goal = f"(exists ({' '.join(variables)} - object) (and {''.join(f'(isHot {name})' for name in variables)}))"
    write(tmp_path, game() | {"pddl_problem": problem(goal)})
    with pytest.raises(InputError, match="more than 100,000 ways"):
        start(tmp_path)


def test_a_goal_may_name_one_thing(tmp_path):
    write(tmp_path, game() | {"pddl_problem": problem(placed("pen", "desk", "(opened Cabinet_bar_7)"))})
    with gymnasium.make(ALFWORLD, data_dir=tmp_path) as env:
        env.reset(seed=0)
        commands = ["go to cabinet 1", "open cabinet 1", "go to cabinet 2", "open cabinet 2"]
        assert [env.step(command)[1] for command in commands] == [0, 0, 0, 10]


@pytest.mark.parametrize("engine", ENGINES)
def test_games_that_are_added_or_changed_are_read_again(tmp_path, engine):
    path = write(tmp_path, game())
    with gymnasium.make(ALFWORLD, data_dir=tmp_path, engine=engine) as env:
        env.reset(seed=0)
        path.write_text(json.dumps(game("pick_two_obj_and_place")))
        write(tmp_path, game(), "another/trial")
        for changed in (path, path.parents[2]):
            os.utime(changed, (1, 1))  # The clock may not have ticked.
        assert env.reset(seed=0)[1]["task"] == "put two apple in fridge."
        assert len(gymnasium.make(ALFWORLD, data_dir=tmp_path).unwrapped.task_ids) == 2
        path.unlink()
        with pytest.raises(InputError, match="cannot be read"):
            env.reset(seed=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_plays_the_same(tmp_path, encoding):
    content = game()
    write(tmp_path / "clean", content)
    for part in ("pddl_domain", "grammar", "pddl_problem"):
        content[part] = content[part].replace("\n", "  \r\n")
    content["pddl_problem"] = content["pddl_problem"].upper().replace("(:INIT", "(:INIT (= (total-cost) 0) ; (\n")
    write(tmp_path / "saved", json.dumps(content, indent=2, sort_keys=True).replace("\n", "\r\n").encode(encoding))
    assert start(tmp_path / "saved") == start(tmp_path / "clean")


@given(st.lists(st.recursive(st.text("abz?:=-", min_size=1), st.lists, max_leaves=12)))
def test_parsing_undoes_showing(expression):
    assert parse(show(expression)) == expression


WORDS = re.findall(r"[()]|[^\s()]+", problem(GAMES["pick_two_obj_and_place"][1]).partition("\n")[2])


@given(st.integers(0, len(WORDS)), st.integers(0, 3), st.sampled_from(["", "()", "(())", "-", "?o", "(not x)", "and"]))
def test_a_mangled_problem_is_refused_or_understood(position, cut, insert):
    for place in (position, len(WORDS) - position % 60):  # Anywhere, and within the goal.
        try:
            mangled = parse_problem(" ".join([*WORDS[:place], insert, *WORDS[place + cut :]]))
            goal = Goal(read_conditions(mangled), Household(mangled))
        except (MalformedError, UnknownError):
            continue
        assert not goal.is_met(set())


def test_the_split_valid_joins_seen_and_unseen(tmp_path):
    for split in ("valid_seen", "valid_unseen"):
        write(tmp_path, game(), split=split)
    env = gymnasium.make(ALFWORLD, data_dir=tmp_path, split="valid")
    task_ids = env.get_wrapper_attr("task_ids")
    assert task_ids == tuple(f"valid_{part}/pick_and_place_simple-Pen/trial_1" for part in ("seen", "unseen"))
    assert env.reset(options={"task_id": task_ids[1]})[1]["task_type"] == "pick_and_place_simple"
