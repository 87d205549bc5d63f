import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from tjpo_gym.text import cut_middle, printable


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "Lo"])))
def test_printable_text_has_no_control_character_but_tab_and_line_feed(text):
    kinds = {unicodedata.category(character) for character in printable(text) if character not in "\t\n"}
    assert not kinds & {"Cc", "Cs", "Zl", "Zp"}


def test_printable_leaves_ordinary_text_alone():
    assert printable("右へ ✅\tC:\\new\r\n\x07") == "右へ ✅\tC:\\new\n\\x07"


@given(st.integers(0, 300), st.integers(0, 200))
def test_cut_middle_keeps_as_much_of_both_ends_as_fits(length, limit):
    text = "".join(chr(0x4E00 + index) for index in range(length))
    every = [f"{text[:n]} [... {length - 2 * n} characters cut ...] {text[length - n :]}" for n in range(length // 2)]
    fitting = [candidate for candidate in every if len(candidate) <= limit]
    assert cut_middle(text, lambda candidate: len(candidate) <= limit) == (fitting[-1] if fitting else None)
