import io

import pytest

from support import SOKOBAN, THREE_WAYS, tjpo
from tjpo_gym.envs.sokoban.drawing import level_from_id
from tjpo_gym.envs.sokoban.levels import split_of


@pytest.fixture
def played(monkeypatch, capsys):
    def play(typed):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        split = split_of(level_from_id(THREE_WAYS))
        assert tjpo(f"play {SOKOBAN} --task-id {THREE_WAYS} --env-kwargs split={split}") == 0
        return capsys.readouterr().out

    return play


def test_commands_and_their_numbers_play_a_level_and_move_the_descriptors(played):
    printed = played("left\n\n3\njump\n up \n1\n")
    assert "[1] up  [2] down  [3] left  [4] right" in printed
    assert "Reward -0.1 (invalid)" in printed
    assert "direction: left>up 0.50*  left>left 0.50\n" in printed
    assert printed.endswith("Solved after 5 steps, with a return of 10.5.\n")


def test_the_end_of_the_input_leaves_quietly(played):
    assert "olved" not in played("left\n")


def test_a_task_id_that_the_environment_ignores_is_refused(capsys):
    assert tjpo("play mine:Doors-v0 --task-id attic") == 2
    assert "task 'attic' was asked for and the environment started 'house" in capsys.readouterr().err
