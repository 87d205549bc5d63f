import gymnasium
from hypothesis import given
from hypothesis import strategies as st

from support import SOKOBAN
from tjpo_gym.agents.model.tiny import train_tokenizer

BOARDS = [gymnasium.make(SOKOBAN).reset(seed=seed)[0] for seed in range(20)]
TOKENIZER = train_tokenizer([*BOARDS, "<action>up</action>"])


def test_a_cell_is_a_token_and_so_is_a_move():
    assert {len(TOKENIZER.encode(board)) for board in BOARDS} == {36}
    assert TOKENIZER.tokenize("<action>up</action>") == ["<action>", "up", "</action>"]


@given(st.text())
def test_the_tiny_tokenizer_loses_nothing_of_text_that_it_never_saw(text):
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == text


@given(st.lists(st.text(" \t\naAé1_<>/", max_size=4) | st.text(max_size=6), unique=True, max_size=20))
def test_different_texts_never_share_their_tokens(texts):
    tokenizer = train_tokenizer(texts[::2])
    assert len({tuple(tokenizer.encode(text)) for text in texts}) == len(texts)
