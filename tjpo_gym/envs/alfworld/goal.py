"""A game's goal, from its PDDL."""

from collections.abc import Iterable, Set
from typing import Any, NamedTuple

from tjpo_gym.envs.alfworld.household import CHANGING, FIXED, SIGNATURES, Household
from tjpo_gym.envs.alfworld.pddl import Expression, Fact, Problem, UnknownError, show, typed_names

MAX_WAYS = 100_000  # Real goals can be met in up to 152 ways.

Binding = dict[str, str]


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
