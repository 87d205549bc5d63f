"""What a game's problem says about its room, under the names that a player sees."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from tjpo_gym.envs.alfworld.pddl import Fact, MalformedError, Problem, UnknownError, show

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
