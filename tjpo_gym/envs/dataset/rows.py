"""Finds each row's prompt, and divides the rows into training and test rows that share no question."""

import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tjpo_gym.chat.logs import text_of
from tjpo_gym.envs.dataset.sources import Part, load_parts, purpose_of, version_of
from tjpo_gym.errors import InputError, require_choice, warn
from tjpo_gym.files import ending_of
from tjpo_gym.hashing import derive_seed

_ONE_TEST_ROW_IN = 5
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?")
_OTHER_PROMPT_COLUMNS = ("messages", "question", "problem")
_MIN_PROMPTS_OF_AN_INSTRUCTION = 20


class Row(NamedTuple):
    """A row's columns as they were written, with the name of the one that has its prompt."""

    columns: Mapping[str, Any]
    prompt_column: str
    question: str  # The user's last message, with each run of white space as one space.
    origin: str

    @property
    def prompt(self) -> Any:
        """The prompt as TRL passes it on. Of a whole chat, that is the messages up to the user's last one."""
        prompt = self.columns[self.prompt_column] if self.prompt_column else self.question
        return prompt if isinstance(prompt, str) else prompt[: _last_of_user(prompt) + 1]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The prompt as messages whose content is text."""
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return [
            {key: value for key, value in message.items() if value is not None} | {"content": text_of(message)}
            for message in self.prompt
        ]


@dataclass(frozen=True)
class Rows:
    """The rows of one split by task id. All environments of a process share them."""

    by_id: dict[str, Row]

    @cached_property
    def task_ids(self) -> tuple[str, ...]:
        return tuple(self.by_id)

    @cached_property
    def questions(self) -> set[str]:
        return _questions_of(self.by_id)

    @cached_property
    def columns(self) -> dict[str, str | None]:
        """Each column's name, with the first row that lacks it if there is one."""
        first_of_layout = {tuple(row.columns): row.origin for row in reversed(self.by_id.values())}
        layouts = dict.fromkeys(tuple(row.columns) for row in self.by_id.values())
        return {
            name: next((first_of_layout[other] for other in layouts if name not in other), None)
            for layout in layouts
            for name in layout
        }


class _Loaded(NamedTuple):
    version: Any
    sources: Any  # Kept, so that no other object gets their ids.
    splits: "Splits"


_RECENT: deque[_Loaded] = deque(maxlen=4)


def load_splits(data: Any, test_data: Any, **options: Any) -> "Splits":
    """Return the splits of a source. They are prepared once, since a runner makes hundreds of environments."""
    sources = {"data": data, "test_data": test_data}
    version = (options, version_of(sources))
    for loaded in list(_RECENT):
        with suppress(ValueError):  # Two arrays cannot say whether they are equal.
            if loaded.version == version:
                return loaded.splits
    splits = Splits(data, test_data, **options)
    _RECENT.appendleft(_Loaded((options, version_of(sources, copy=True)), sources, splits))
    return splits


class Splits:
    """A source's rows by split. The arguments are those of `DatasetEnv`."""

    def __init__(
        self,
        data: Any,
        test_data: Any,
        *,
        prompt_column: str | None,
        config: str | None,
        revision: str | None,
        as_in_format_1: bool,
        needs_prompts: bool = True,
    ) -> None:
        parts = load_parts(data, config, revision)
        if as_in_format_1 and isinstance(data, str | Path) and ending_of(data) in (".csv", ".tsv"):
            _type_as_in_format_1(parts[""].rows)
        self._origin = ", ".join(part.origin for part in parts.values())
        numbered = partial(_numbered, prompt_column=prompt_column, needs_prompts=needs_prompts)
        self._own = numbered(parts)
        self._test_parts = {}
        if test_data is not None:
            self._test_parts = numbered(parts if test_data is data else load_parts(test_data), prefix="test ")
        _look_past_instructions([*self._own.values(), *self._test_parts.values()])
        self._is_format_1 = as_in_format_1
        self._chosen: dict[str, Rows] = {}

    def rows(self, split: str) -> Rows:
        if split not in self._chosen:
            require_choice("split", split, dict.fromkeys(["train", "test", "all", *filter(None, self._own)]))
            by_id = self._choose(split)
            if not by_id:
                raise InputError(
                    f'{self._origin} has no row in the split "{split}"; add rows with other questions or, to hold '
                    "nothing out, pass --env-kwargs split=all --eval-split all."
                )
            self._chosen[split] = Rows(by_id)
        return self._chosen[split]

    @cached_property
    def held_out_questions(self) -> set[str]:
        """The questions of the source's own test and validation splits."""
        return _questions_of(_joined(self._own, filter(_is_held_out, self._own)))

    def _choose(self, split: str) -> dict[str, Row]:
        if split == "all":
            return _joined(self._own, self._own)
        if split not in ("train", "test"):
            return self._own[split]
        train, test = self._as_in_format_1() if self._is_format_1 else self._divided()
        if split == "test":
            return test
        held_out = self.held_out_questions | _questions_of(test)
        kept = train if self._is_format_1 else _without_questions(train, held_out)
        if len(kept) < len(train):
            warn(f"{len(train) - len(kept)} training rows of {self._origin} ask a held-out question, and are left out.")
        return kept

    def _divided(self) -> tuple[dict[str, Row], dict[str, Row]]:
        others = [name for name in self._own if not _is_held_out(name)]
        train = _joined(self._own, [name for name in others if purpose_of(name) == "train"] or others)
        if self._test_parts:
            return train, self._separate_test()
        if names := _test_names(self._own):
            return train, _joined(self._own, names)
        test = {task_id: row for task_id, row in train.items() if is_test(row.question)}
        return {task_id: row for task_id, row in train.items() if task_id not in test}, test

    def _separate_test(self) -> dict[str, Row]:
        return _joined(self._test_parts, _test_names(self._test_parts) or self._test_parts)

    def _as_in_format_1(self) -> tuple[dict[str, Row], dict[str, Row]]:
        """Give a stored run of format 1 the rows that it has trained on, and hold out only questions that they lack."""
        if {"train", "test"} <= self._own.keys():
            train, test = self._own["train"], self._own["test"]
        else:
            train = {}
            test = {}
            for number, row in enumerate(_joined(self._own, self._own).values(), start=1):
                side = test if is_test("\n".join(message["content"] for message in row.messages)) else train
                side[f"row {number}"] = row
        return train, _without_questions(self._separate_test() or test, _questions_of(train))


def is_test(text: str) -> bool:
    """Say whether a question is held out. That goes by its words, so that a repeated one is always on one side."""
    return derive_seed(text.split()) % _ONE_TEST_ROW_IN == 0


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Find a column by its name or, as a header may have it, in other letter case or with spaces for underscores."""
    if name in columns:
        return name
    found = [column for column in columns if _words_of(str(column)) == _words_of(name)]
    if len(found) > 1:
        raise InputError(f"both {found[0]!r} and {found[1]!r} could be the column {name!r}; rename one.")
    return found[0] if found else None


def _words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _is_held_out(split: str) -> bool:
    return purpose_of(split) in ("test", "validation")


def _test_names(splits: Collection[str]) -> list[str]:
    if "test" in splits:
        return ["test"]
    return [name for name in splits if purpose_of(name) == "test"] or list(filter(_is_held_out, splits))


def _joined(parts: Mapping[str, dict[str, Row]], names: Iterable[str]) -> dict[str, Row]:
    return {task_id: row for name in names for task_id, row in parts[name].items()}


def _questions_of(rows: dict[str, Row]) -> set[str]:
    return {row.question for row in rows.values()}


def _look_past_instructions(parts: list[dict[str, Row]]) -> None:
    """Where a last message such as "Summarize it." ends many chats, take the one before it as the question."""
    chats = [(part, task_id, row) for part in parts for task_id, row in part.items() if not isinstance(row.prompt, str)]
    counts = Counter(row.question for *_, row in chats)
    for part, task_id, row in chats:
        count = counts[row.question]
        if count == len(chats) > 2 or count >= max(_MIN_PROMPTS_OF_AN_INSTRUCTION, len(chats) / _ONE_TEST_ROW_IN):
            earlier = [message["content"] for message in row.messages[:-1] if message["role"] != "assistant"]
            part[task_id] = row._replace(question=" ".join("".join(earlier[-1:]).split()) or row.question)


def _type_as_in_format_1(rows: list[dict[str, Any]]) -> None:
    """Make numbers of a table's columns of numbers, and None of empty cells, as its reward function expects."""
    for name in {name for row in rows for name in row} - {"prompt"}:
        is_numeric = all(_NUMBER.fullmatch(row[name]) for row in rows if row.get(name))
        for row in rows:
            cell = row.get(name) or None
            row[name] = json.loads(cell) if cell and is_numeric else cell


def _without_questions(rows: dict[str, Row], questions: set[str]) -> dict[str, Row]:
    return {task_id: row for task_id, row in rows.items() if row.question not in questions}


def _numbered(
    parts: Mapping[str, Part], prompt_column: str | None, needs_prompts: bool, prefix: str = ""
) -> dict[str, dict[str, Row]]:
    """Check each part's rows, and give each its task id."""
    numbered: dict[str, dict[str, Row]] = {}
    for split, part in parts.items():
        if not part.rows and len(parts) > 1:
            continue
        column = _prompt_column(part, prompt_column, needs_prompts)
        name = f"{prefix}row" if len(parts) == 1 else f"{prefix}{split} row"
        numbered[split] = {
            f"{name} {number}": _row(columns, column, f"{part.origin}, row {number}")
            for number, columns in enumerate(part.rows, start=1)
        }
        last = numbered[split][f"{name} {len(part.rows)}"]
        if last.question.lower().rstrip(":") in ("total", "totals", "grand total"):
            raise InputError(
                f"{last.origin} looks like a spreadsheet's total; delete it, or move it up if it is a task."
            )
    return numbered


def _prompt_column(part: Part, named: str | None, is_needed: bool) -> str:
    columns = dict.fromkeys(name for row in part.rows if isinstance(row, Mapping) for name in row)
    if column := find_column(named or "prompt", columns):
        return column
    if not columns:
        raise InputError(f"{part.origin} has no row with named columns.")
    found = [] if named else [one for name in _OTHER_PROMPT_COLUMNS if (one := find_column(name, columns))]
    if len(found) == 1:
        return found[0]
    if not (named or found or is_needed):
        return ""
    fault = f"no column {named or 'prompt'!r}" + (f", and {' or '.join(found)} could be meant" if found else "")
    raise InputError(
        f"{part.origin} has {fault}; name the prompt's column with --prompt-column. Its columns, which a table names "
        f"in its first line, are {list(columns)!r:.300}."
    )


def _row(columns: Any, prompt_column: str, origin: str) -> Row:
    prompt = columns.get(prompt_column) if isinstance(columns, Mapping) else None
    question = prompt if isinstance(prompt, str) else ""
    if not prompt_column and isinstance(columns, Mapping):  # A program's task is its whole row.
        question = json.dumps(dict(columns), ensure_ascii=False, default=str)
    if isinstance(prompt, list):
        try:
            texts = list(map(text_of, prompt))
        except TypeError as error:
            raise InputError(f"{origin}: in `{prompt_column}`, {error}.") from None
        last = _last_of_user(prompt)
        # A whole chat may go on with its answer. In a `prompt`, that would be a start for the model to continue.
        if last == len(prompt) - 1 >= 0 or (last >= 0 and prompt_column.lower() != "prompt"):
            question = texts[last]
    if not question.strip():
        raise InputError(
            f"{origin}: a row needs a `{prompt_column}`, which is a text or a list of messages that ends with the "
            f"user's; this one is {columns!r:.200}."
        )
    return Row(dict(columns), prompt_column, " ".join(question.split()), origin)


def _last_of_user(messages: list[Any]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
