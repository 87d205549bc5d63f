import re
from itertools import groupby

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import SOKOBAN, tjpo
from tjpo_gym.envs.sokoban.level_files import MAX_FILE_BYTES, parse_levels
from tjpo_gym.errors import InputError

CORRIDOR = ["#####", "#@$.#", "#####"]
RAGGED = ["  ####", "###  #", "# *$ ###", "#  + * #", "####   #", "   #####"]
BOARDS = [CORRIDOR, RAGGED, CORRIDOR]
PROSE = [
    *("", "; 12", "Title: dh5#01", "'A title'", "#12", "# 3.", "# Made by Ada #", "## Notes", "Level #4", "7", "(#1)"),
    *("-----", "***", "\n##########\n", "Solution: 3r(2u)LLdr", "Solution\nrrRRdd\n2(ul)", "Author: me@example.org"),
    *("Café, 5 $", ":: Wall...: #  # :...Wall ::", "Comment:\n#####\n#.$@#\n#####\nComment-End:", "; #@$.#"),
]


def boards_in(path, **kwargs):
    env = gymnasium.make(SOKOBAN, levels=path, render_mode="ansi", **kwargs)
    drawn = [(env.reset(options={"task_id": task}), env.render())[1] for task in env.get_wrapper_attr("task_ids")]
    return [[row.rstrip() for row in board.split("\n")] for board in drawn]


def run_length(row):
    return "".join(
        f"{n if (n := len(list(run))) > 1 else ''}{symbol}" for symbol, run in groupby(row.replace(" ", "-"))
    )


STYLES = [
    "\n".join,
    lambda rows: "\n".join("    " + row + "  " for row in rows),
    lambda rows: "\n".join("\t" + row for row in rows),
    lambda rows: "\n".join(row.ljust(9).replace(" ", "-") for row in rows),
    lambda rows: "\n".join(row.replace(" ", "_") + " ; note" for row in rows),
    lambda rows: "\n".join(rows).replace(" ", "\xa0"),
    lambda rows: "\n".join(rows).translate(str.maketrans("@+$*", "pPbB")),
    lambda rows: "\n".join(run_length(row.ljust(12)) for row in rows),
    lambda rows: "|".join(map(run_length, rows)),
    lambda rows: "|\n".join(map(run_length, rows)) + "|",
]


@given(
    st.lists(st.tuples(st.sampled_from(STYLES), st.lists(st.sampled_from(PROSE), min_size=1)), min_size=3, max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_file_gives_the_same_levels_however_it_was_saved(tmp_path_factory, looks, line_end, encoding):
    parts = [
        "\n".join([style(board), *prose[:1], "", *prose[1:]])
        for board, (style, prose) in zip(BOARDS, looks, strict=True)
    ]
    path = tmp_path_factory.mktemp("levels") / "mine.sok"
    path.write_bytes("\n".join(parts).replace("\n", line_end).encode(encoding))
    assert boards_in(path) == BOARDS


@pytest.mark.parametrize(
    "between",
    [
        *("2", "#2", "-----", "*****", "\f", "#\n# Mine\n#", "Two\n### 2 ###", "Two\n#====#", "\n#****#\n"),
        *("\n#######\n# A1 #\n#######\n", "\n#####\n# 1 #\n#####\n", "# me@example.org #", "Comment:"),
        "Comment: like this\n#####\n#.$@#\n#####\nComment-End:",
    ],
)
def test_what_stands_between_two_boards_changes_neither(between):
    text = "\n".join([*CORRIDOR, between, *CORRIDOR, "Comment: nice", "Comment-End:", "\x1a"])
    assert list(parse_levels(text, "a")) == ["#####|#@$.#|#####", "#####|#@$.#|##### (2)"]


def test_run_length_levels_may_stand_one_on_each_line():
    assert list(parse_levels("5#|#@$.#|5#\n5#|#.$@#|5#", "a")) == ["#####|#@$.#|#####", "#####|#.$@#|#####"]


def test_brackets_repeat_and_a_title_may_be_in_another_encoding(tmp_path):
    (tmp_path / "a").write_bytes("Café\n7#|#@2(-$)#|2(#2-.2-#|)7#".encode("latin-1"))
    assert boards_in(tmp_path / "a") == [["#######", "#@ $ $#", "#  .  #", "#  .  #", "#######"]]


@pytest.mark.parametrize(
    ("board", "message"),
    [
        ("######\n#@$$.#\n######", "line 6: level 2 has 2 boxes and 1 target; it needs as many of each"),
        ("#####\n# $.#\n#####", "line 6: level 2 has 0 players"),
        ("#####\n#   #\n#####", "line 6: level 2 has 0 players"),
        ("#####\n#@$.#\n#####\n#####\n#@$.#\n#####", "line 6: level 2 has 2 players"),
        ("#####\n#@$.#\n\n#####", "line 7: level 2 is not closed"),
        ("#####\n#@$.\n#####", "line 7: level 2 is not closed"),
        ("@$.", "line 6: level 2 is not closed"),
        ("######\n#@$x.#\n######", "line 7: level 2 has the character 'x'"),
        ("#######\n#P X O#\n#######", "line 7: level 2 has the character 'X'"),
        ("#####\n#PXO#\n#####", "line 7: level 2 has the character 'X'"),
        ("#####\n#@$.#\n#\t#\n#####", "line 8: level 2 has the character '\\t'; use spaces"),
        ("######\n#@ $.#  <- start\n######", "line 7: level 2 has the character '<'"),
        ("######\n#@oo.#\n######", "line 7: level 2 has the character 'o'"),
        ("#####\n#@$.#\n# x #\n#####", "line 8: level 2 has the character 'x'"),
        ("#####\nx@$.#\n#####", "line 7: level 2 has the character 'x'"),
        ("#####\n#@$.x\n#####", "line 7: level 2 has the character 'x'"),
        ("> #####\n> #@$.#\n> #####", "line 7: level 2 has the character '>'"),
        ("Level 2: 6#|#@-$.#|6#", "line 6: level 2 has the character 'L'"),
        ("6#|#@-$,#|6#", "line 6: level 2 has the character ','"),
        ("#######\n#@$.*\n#######", "line 7: level 2 is not closed"),
        ("######\n#@$#.#\n######", "line 7: level 2 has a box or a target that walls cut off"),
        ("5#|#@$.#|5", "line 6: level 2 has the count 5"),
        ("5#|#@$.#|(5#", "line 6: level 2 opens a bracket"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_level_is_reported_with_file_line_and_cause(board, message):
    with pytest.raises(InputError, match=re.escape(f"mine.xsb, {message}")):
        parse_levels("\n".join([*CORRIDOR, "", "Second", board]), "mine.xsb")


@pytest.mark.parametrize(
    ("board", "cause"),
    [
        ("####\n#@*#\n####", "is already solved"),
        ("101#|#@$.#|5#", "has the count 101"),
        ("9" * 5000 + "#|#@$.#", "has the count 999999999999;"),
        ("99(99(99(99(99#))))|#@$.#", "is larger than 100 x 100"),
        ("(" * 5000 + "@#", "is larger than 100 x 100"),
        ("#" * 101 + "\n#@$.#\n#####", "has more than 100 columns"),
        ("#####\n#@$.#\n" + "#####\n" * 99, "has more than 100 rows"),
    ],
    ids=lambda text: text[:30],
)
def test_a_level_that_cannot_be_played_is_named_and_left_out(board, cause, caplog):
    levels = parse_levels("\n".join([*CORRIDOR, "", "Second", board, "", *RAGGED]), "mine.xsb")
    assert list(levels) == list(parse_levels("\n".join([*CORRIDOR, "", *RAGGED]), "clean"))
    assert f"mine.xsb, line 6: level 2 {cause}" in caplog.text
    with pytest.raises(InputError, match=f"level 1 {cause}.*no level that can be played"):
        parse_levels(board, "mine.xsb")


@pytest.mark.parametrize("style", [*STYLES[:6], STYLES[7]])
@pytest.mark.parametrize(
    "board",
    [
        ["  #", " # #", "#@$.#", " # #", "  #"],
        ["  *", " # #", "*@$.*", " # #", "  *"],
        ["***", "# ###", "#@$.#", "#####"],
        ["#", "#####", "#@$.#", "#####", "* *", "  #"],
        ["*****", "#####", "#@$.#", "#####"],
        ["# # #", " # #", "# # #", "-", "#####", "#@$.#", "#####", "-", "-", "  *"],
    ],
    ids=["wall tips", "box tips", "boxes as a wall", "decoration", "a row of boxes", "rows of floor"],
)
def test_a_row_may_be_one_wall_or_only_boxes_or_only_floor(tmp_path, board, style):
    (tmp_path / "a").write_text(f"; 1\n{style(board)}\n\n; 2\n{style(board)}\n")
    assert boards_in(tmp_path / "a") == [[row.strip("-") for row in board]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Only a title", "holds no level"),
        ("\n".join(CORRIDOR).encode("utf-16"), "is not UTF-8"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than 10,000,000 bytes"),
        (None, "cannot be read: No such file"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=message):
        boards_in(tmp_path / "a")


@given(st.integers(0, len("\n".join(RAGGED)) - 1), st.sampled_from(["", *"#@$.* \n\tx7(|;"]), st.booleans())
def test_one_slip_of_the_keyboard_never_drops_a_level(place, typed, replaces):
    text = "\n".join(RAGGED)
    slipped = text[:place] + typed + text[place + replaces :]
    try:
        outcome = len(parse_levels("\n".join([*CORRIDOR, "", slipped, "", *CORRIDOR]), "a"))
    except InputError as error:
        outcome = re.match(r"a, line \d+: level ([23]) ", str(error)) and 3
    assert outcome == 3


@given(st.text("#@+$*. -_|()12\n\r;px\t"))
def test_any_text_gives_playable_levels_or_a_clear_error(text):
    try:
        levels = parse_levels(text + "\n\n" + "\n".join(CORRIDOR), "a").values()
    except InputError as error:
        levels = None if str(error).startswith("a, line ") else []
    assert levels is None or {len(room.targets) == len(position.boxes) > 0 for room, position in levels} == {True}


@pytest.mark.parametrize(
    ("name", "count"), [("boxoban_unfiltered_test_000.txt", 1000), ("SokEvo.sok", 107), ("dh5.sok", 20)]
)
def test_real_collections_are_read_whole_and_play(reference_data, name, count):
    path = reference_data / "sokoban" / name
    env = gymnasium.make(SOKOBAN, levels=path)
    task_ids = env.get_wrapper_attr("task_ids")
    rows = re.findall(r"^[-_]*#[-_#@+$*. ]*$", path.read_text(), re.MULTILINE)
    assert len(task_ids) == count
    assert [row.strip("-") for task in task_ids for row in task.split("|")] == [
        re.sub("[_ ]", "-", row).strip("-") for row in rows
    ]
    _, info = env.reset(options={"task_id": task_ids[-1]})
    assert any(env.step(move)[4]["player"] != info["player"] for move in ("up", "left", "down", "right"))


def test_a_level_that_is_too_hard_for_the_solver_still_plays(tmp_path, monkeypatch):
    monkeypatch.setattr("tjpo_gym.envs.sokoban.env.MAX_POSITIONS", 100)
    (tmp_path / "a").write_text("14#|#@11-#|#-10$-#|5(#12-#|)#-10.-#|14#")
    env = gymnasium.make(SOKOBAN, levels=tmp_path / "a")
    assert env.reset(seed=0)[1]["solution_length"] == -1
    assert all(env.step(env.unwrapped.expert_action())[4]["action_valid"] for _ in range(20))


def test_the_command_trains_on_a_file_and_does_not_call_it_held_out(tmp_path, capsys):
    (tmp_path / "a.xsb").write_text("\n\n".join(map("\n".join, BOARDS)))
    small = "--warm-start-steps 1 --warm-start-tasks 8 --iterations 1 --groups 2 --tiny-layers 1"
    game = f"--env-kwargs levels={tmp_path / 'a.xsb'} max_steps=5"
    assert tjpo(f"train sokoban-tiny {game} {small} --out {tmp_path / 'run'}") == 0
    assert "24 episodes of 3 tasks (not held out)" in capsys.readouterr().out
