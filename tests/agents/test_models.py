import os

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plain import COMMANDS, token_scores
from support import SOKOBAN, THREE_WAYS, sokoban_at
from tjpo_gym import Turn
from tjpo_gym.agents.models import load_pretrained, train_tokenizer
from tjpo_gym.agents.policy import LanguagePolicy

BOARDS = [gymnasium.make(SOKOBAN).reset(seed=seed)[0] for seed in range(20)]
TOKENIZER = train_tokenizer([*BOARDS, "<action>up</action>"])


def test_a_cell_is_a_token_and_so_is_a_move():
    assert {len(TOKENIZER.encode(board)) for board in BOARDS} == {36}
    assert TOKENIZER.tokenize("<action>up</action>") == ["<action>", "up", "</action>"]


@given(st.text())
def test_the_tiny_tokenizer_loses_nothing_of_text_that_it_never_saw(text):
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == text


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="is no causal language model"):
        load_pretrained(str(tmp_path))


@pytest.mark.skipif("TJPO_GYM_TEST_MODEL" not in os.environ, reason="TJPO_GYM_TEST_MODEL names no model to download")
def test_a_pretrained_model_reads_a_cell_as_a_token_and_scores_as_the_plain_loop():
    try:
        policy = LanguagePolicy(*load_pretrained(os.environ["TJPO_GYM_TEST_MODEL"]))
    except ValueError as error:
        if isinstance(error.__cause__, OSError):
            pytest.skip(f"the model could not be downloaded: {error}")
        raise
    board = sokoban_at(THREE_WAYS)[1]
    assert {len(policy.tokenizer.tokenize(row)) for row in board.splitlines()} == {6}
    assert policy.tokenizer.decode(policy.encode(board)).endswith("assistant\n")
    (reply,) = policy.sampler()([Turn(board, {"admissible_actions": COMMANDS}, np.random.default_rng(0))])
    expected = [log_prob.item() for log_prob, _ in token_scores(policy, board, COMMANDS, reply.text)]
    assert reply.extra.log_probs == pytest.approx(expected, abs=1e-3)
