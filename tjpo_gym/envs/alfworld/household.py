"""What a game's problem says about its room and its goal, under the names that a player sees."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

from tjpo_gym.envs.alfworld.pddl import Expression, Fact, MalformedError, Problem, UnknownError, show, typed_names

# The predicates whose effect on the game we know, with the types of their arguments.
FIXED = {
    "receptacleatlocation": ("receptacle", "location"),
    "receptacletype": ("receptacle", "rtype"),
    "objecttype": ("object", "otype"),
    "cancontain": ("rtype", "otype"),
    "inreceptacleobject": ("object", "object"),
    "openable": ("receptacle",),
} | dict.fromkeys(
    ["isreceptacleobject", "pickupable", "moveable", "cleanable", "heatable", "coolable", "toggleable", "sliceable"],
    ("object",),
)
CHANGING = {
    "atlocation": ("agent", "location"),
    "objectatlocation": ("object", "location"),
    "inreceptacle": ("object", "receptacle"),
    "holds": ("agent", "object"),
    "opened": ("receptacle",),
} | dict.fromkeys(["isclean", "ishot", "iscool", "istoggled", "issliced"], ("object",))
SIGNATURES = FIXED | CHANGING

_NUMBERED_TYPES = ("object", "receptacle", "location")
_NUMBERED_ID = re.compile(r"[a-z]+_bar_")
MAX_WAYS = 100_000  # Real goals can be met in up to 152 ways.

Binding = dict[str, str]


class Household:
    """The fixed facts of a game and its starting state. All lists are in the order in which the game prints them."""

    def __init__(self, problem: Problem) -> None:
        facts = _checked_facts(problem)
        ids = sorted({argument for fact in facts for argument in fact[1:]})
        for id_ in ids:
            if (problem.types[id_] in _NUMBERED_TYPES) != bool(_NUMBERED_ID.match(id_)):
                raise UnknownError(f"{id_} is not named as ALFWorld names a {problem.types[id_]}")
        self.names = player_names(ids)
        self.of_type: dict[str, list[str]] = defaultdict(list)
        for id_ in ids:
            self.of_type[problem.types[id_]].append(self.names[id_])

        self.arguments: dict[str, list[Fact]] = defaultdict(list)  # Of the facts at the start, by predicate.
        for predicate, *arguments in sorted(facts):
            self.arguments[predicate].append(tuple(map(self.names.__getitem__, arguments)))
        self.fixed, self.start = (
            frozenset((predicate, *arguments) for predicate in predicates for arguments in self.arguments[predicate])
            for predicates in (FIXED, CHANGING)
        )
        if len(self.arguments["atlocation"]) != 1 or list(problem.types.values()).count("agent") != 1:
            raise UnknownError("it does not have one agent at one location")
        if self.arguments["holds"]:
            raise UnknownError("its agent starts with something in hand")
        [(self.agent, self.entrance)] = self.arguments["atlocation"]
        self.location_of = self._one_each("receptacleatlocation")
        self.type_of = self._one_each("receptacletype") | self._one_each("objecttype")

    def _one_each(self, predicate: str) -> dict[str, str]:
        values = {arguments[0]: arguments[1] for arguments in self.arguments[predicate]}
        if len(values) != len(self.arguments[predicate]):
            raise UnknownError(f"something in it has more than one {predicate}")
        return values


def player_names(sorted_ids: Iterable[str]) -> dict[str, str]:
    """Give each id the name that a player sees. ALFWorld counts down, so the last id of a kind is number 1."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for id_ in reversed(list(sorted_ids)):
        kind, numbered, _ = id_.partition("_bar_")
        kind += "basin" if "basin" in id_ else ""
        counts[kind] += bool(numbered)
        names[id_] = f"{kind} {counts[kind]}" if numbered else id_
    return names


def _checked_facts(problem: Problem) -> set[Fact]:
    facts = set()
    for fact in problem.init:
        if isinstance(fact, str) or not fact:
            raise MalformedError(f"its :init has {show(fact)} in place of a fact")
        try:
            fits = SIGNATURES.get(fact[0]) == tuple(map(problem.types.get, fact[1:]))
        except TypeError:  # A nested expression.
            fits = False
        if fits:
            facts.add(tuple(fact))
        elif fact[0] != "=":  # Distances and costs matter only to a planner.
            raise UnknownError(f"it has the unknown fact {show(fact)}")
    return facts


class Conditions(NamedTuple):
    """A goal of the form: there are values of the `variables` for which all `facts` hold and each pair differs."""

    variables: dict[str, str]  # With their types.
    facts: list[Fact]
    different: list[tuple[str, str]]


def read_conditions(problem: Problem) -> Conditions:
    conditions = Conditions({}, [], [])

    def add(formula: Expression | str, scope: dict[str, str]) -> None:
        match formula:
            case ["and", *parts]:
                for part in parts:
                    add(part, scope)
            case ["exists", list(declarations), body]:
                # Two quantifiers may use one name for different variables.
                types = typed_names(declarations)
                unique = {name: f"{name} {len(conditions.variables)}" for name in types}
                conditions.variables.update({unique[name]: kind for name, kind in types.items()})
                add(body, scope | unique)
            case ["not", ["=", str(first), str(second)]] if first in scope and second in scope:
                conditions.different.append((scope[first], scope[second]))
            case [str(predicate), *words] if predicate in SIGNATURES and all(isinstance(word, str) for word in words):
                arguments: list[Any] = [scope.get(word, word) for word in words]
                types_given = tuple(conditions.variables.get(word) or problem.types.get(word) for word in arguments)
                if types_given != SIGNATURES[predicate]:
                    raise UnknownError(f"its goal has arguments of unknown types in {show(formula)}")
                conditions.facts.append((predicate, *arguments))
            case _:
                raise UnknownError(f"its goal has the unknown condition {show(formula)}")

    add(problem.goal, {})
    if set(conditions.variables) - {word for fact in conditions.facts for word in fact}:
        raise UnknownError("its goal has a variable that is in no fact")
    return conditions


class Goal:
    """Works out once, from the fixed facts, every set of changing facts that wins. A check is then a few lookups."""

    def __init__(self, conditions: Conditions, household: Household) -> None:
        bindings = [{word: household.names.get(word, word) for word in _constants(conditions)}]
        # Facts with fewer variables first, since they leave fewer bindings.
        fixed = [fact for fact in conditions.facts if fact[0] in FIXED]
        for fact in sorted(fixed, key=lambda fact: (-len(set(fact) - set(conditions.variables)), len(fact))):
            bindings = _extended(bindings, fact[1:], household.arguments[fact[0]])
        for variable, kind in conditions.variables.items():
            if bindings and variable not in bindings[0]:
                bindings = _extended(bindings, (variable,), [(name,) for name in household.of_type[kind]])
        self._ways = {
            frozenset(
                (fact[0], *map(binding.__getitem__, fact[1:])) for fact in conditions.facts if fact[0] in CHANGING
            )
            for binding in bindings
            if all(binding[first] != binding[second] for first, second in conditions.different)
        }

    def is_met(self, state: Set[Fact]) -> bool:
        return any(map(state.__ge__, self._ways))


def _constants(conditions: Conditions) -> set[str]:
    return {word for fact in conditions.facts for word in fact[1:]} - set(conditions.variables)


def _extended(bindings: list[Binding], words: Fact, candidates: Iterable[Fact]) -> list[Binding]:
    """Extend each binding by each of the candidate values for `words` that agrees with it."""
    if not bindings:
        return []
    bound = [word for word in words if word in bindings[0]]
    by_bound_values: dict[Fact, list[Binding]] = {}
    for values in candidates:
        addition = dict(zip(words, values, strict=True))
        if tuple(map(addition.get, words)) == values:  # A word may stand twice.
            by_bound_values.setdefault(tuple(addition[word] for word in bound), []).append(addition)
    additions = [by_bound_values.get(tuple(binding[word] for word in bound), []) for binding in bindings]
    if sum(map(len, additions)) > MAX_WAYS:
        raise UnknownError(f"its goal can be met in more than {MAX_WAYS:,} ways")
    return [binding | addition for binding, options in zip(bindings, additions, strict=True) for addition in options]
