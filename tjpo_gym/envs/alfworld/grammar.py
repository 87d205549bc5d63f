"""Reads a TextWorld grammar, which says how each action is typed and what the game answers."""

import json
import re
from functools import cache
from typing import Any, NamedTuple

from tjpo_gym.envs.alfworld.pddl import UnknownError

_MAX_TEXT = 100_000  # The longest real text has about 1,200 characters, with its rules written out.
_PART = re.compile(
    r'\s*(?:#[^\n]*|action\s+(?P<action>[\w/-]+)\s*\{|\}|(?P<field>\w+)\s*::\s*(?P<value>""".*?"""|"[^"]*")\s*;)',
    re.DOTALL,
)
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_SYMBOL = re.compile(r"#([^#]*)#")
_QUERY = re.compile(r"\|[^{}]*\}")


class Action(NamedTuple):
    template: str
    feedback: str


class Grammar:
    """Gives texts with their rules written out, so that the names, order and layout of the rules do not matter."""

    def __init__(self, source: str) -> None:
        self._actions: dict[str, dict[str, str]] = {}
        self._rules: dict[str, Any] = {}
        self._symbol = cache(self._expand_symbol)
        fields: dict[str, str] = {}
        position, end = 0, len(source.rstrip())
        while position < end:
            if not (part := _PART.match(source, position)):
                raise UnknownError(f"its grammar cannot be read from {source[position:].lstrip()[:40]!r} on")
            if part["action"]:
                fields = self._actions[part["action"].lower()] = {}
            elif part["field"] == "grammar":
                self._rules |= _read_rules(part["value"][3:-3])
            elif part["field"]:
                fields[part["field"]] = part["value"][1:-1]
            position = part.end()

    def action(self, name: str) -> Action:
        fields = self._actions.get(name, {})
        if not set(Action._fields) <= set(fields):
            raise UnknownError(f"its domain has the action {name} and its grammar does not")
        return Action(self.expand(fields["template"]), self.expand(fields["feedback"]))

    def expand(self, text: str) -> str:
        """Replace each `#symbol#` by its rule. TextWorld skips the white space at the start of a text."""
        text = _QUERY.sub(lambda query: "".join(query[0].split()), text.lstrip())
        try:
            expanded = _SYMBOL.sub(lambda symbol: self._symbol(symbol[1]), text)
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UnknownError(f"its grammar has a missing or broken rule in {text[:40]!r}") from error
        if len(expanded) > _MAX_TEXT:
            raise UnknownError(f"its grammar has a text of more than {_MAX_TEXT:,} characters")
        return expanded

    def _expand_symbol(self, name: str) -> str:
        """The first alternative that applies is taken, so none after an unconditional one counts."""
        text = ""
        for rule in self._rules[name]:
            if not (condition := "".join(rule.get("condition", "").split())):
                return f"<{text}{self.expand(rule['rhs'])}>" if text else self.expand(rule["rhs"])
            text += f"if {condition}: {self.expand(rule['rhs'])}; else "
        return f"<{text}>"


def _read_rules(block: str) -> dict[str, Any]:
    try:
        return {**json.loads(_COMMENT_LINE.sub("", block))}
    except (ValueError, TypeError, RecursionError) as error:
        raise UnknownError(f"its grammar has rules that are no JSON object ({error})") from error
