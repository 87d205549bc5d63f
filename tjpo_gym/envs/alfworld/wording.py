"""Recognises the domains and grammars that the fast engine plays exactly."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from tjpo_gym.envs.alfworld.pddl import UnknownError, parse
from tjpo_gym.hashing import fingerprint


class Phrases(NamedTuple):
    """Where the grammars differ."""

    arrival: str
    put_command: str
    put_feedback: str


class Wording(NamedTuple):
    task: str
    phrases: Phrases
    washing_types: tuple[str, ...]  # The receptacle types at which things are cleaned.
    help: str | None


# By fingerprint, without comments, layout, the task sentence and the help action. Old data first, then today's.
KNOWN_DOMAINS = {
    "0d8505540e09f1cb": ("sinktype", "sinkbasintype"),
    "4e0aaf32db86d74e": ("sinkbasintype",),
}
KNOWN_GRAMMARS = {
    "76c956164d5ef5a1": Phrases("{location}", "put {thing} in/on {place}", "You put the {thing} in/on the {place}."),
    "f87ac2d2372d4a18": Phrases("{place}", "move {thing} to {place}", "You move the {thing} to the {place}."),
}

_HELP_ACTION = parse("(:action help :parameters (?a - agent) :precondition () :effect (and (checked ?a)))")
_STRING_BODY = r'(?:[^"\\\n]|\\.)*'
_TASK = re.compile(rf'(?<="Your task is to: ){_STRING_BODY}')
_HELP = re.compile(rf'("help\.feedback":\s*\[\s*\{{\s*"rhs":\s*")({_STRING_BODY})')
_WORDS = re.compile(rf'"""|"{_STRING_BODY}"|\w+|\S')
# TextWorld's grammar gives these a meaning, so text with one of them is not printed as it stands.
_MARKUP = re.compile(r'[;|"<>\[\]#{}\\\t]')


def recognize(domain: str, grammar: str) -> Wording:
    task = _TASK.search(grammar)
    if task is None:
        raise UnknownError("its grammar has no task sentence")
    return Wording(_plain_text(task[0]), *_recognize_rules(domain, grammar[: task.start()] + grammar[task.end() :]))


@lru_cache(maxsize=8)  # The games of a download all have the same rules.
def _recognize_rules(domain: str, grammar: str) -> tuple[Phrases, tuple[str, ...], str | None]:
    sections, help_rule = parse(domain), _HELP.search(grammar)
    washing_types = KNOWN_DOMAINS.get(fingerprint([section for section in sections if section != _HELP_ACTION]))
    phrases = KNOWN_GRAMMARS.get(fingerprint(_WORDS.findall(_HELP.sub(r"\1", grammar, count=1))))
    if washing_types is None:
        raise UnknownError("its domain is not one of ALFWorld's own")
    if phrases is None:
        raise UnknownError("its grammar is not one of ALFWorld's own")
    if _HELP_ACTION not in sections:
        return phrases, washing_types, None
    if help_rule is None:
        raise UnknownError("its domain has a help action and its grammar has none")
    return phrases, washing_types, _plain_text(help_rule[2]).lstrip()


def _plain_text(escaped: str) -> str:
    try:
        text = json.loads(f'"{escaped}"')
    except json.JSONDecodeError as error:
        raise UnknownError(f"its grammar has the broken text {escaped!r}") from error
    if _MARKUP.search(text):
        raise UnknownError(f"its grammar has markup in the text {text!r}")
    return text
