"""Finds the games whose target can be fetched from two types of receptacle, by playing a plan for each."""

from collections import defaultdict
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from tjpo_gym.envs.alfworld.expert import Expert, read_errand
from tjpo_gym.envs.alfworld.fast_engine import FastEngine, load_game
from tjpo_gym.envs.alfworld.games import GameFile
from tjpo_gym.envs.alfworld.household import Household
from tjpo_gym.envs.alfworld.notebook import Notebook, kind_of
from tjpo_gym.records import InterventionCase
from tjpo_gym.user_cache import kept_list

Plan = tuple[str, ...]

_MAX_PLAN_LENGTH = 20
_MAX_EXTRA_ACTIONS = 2
_LIST_VERSION = 1  # Raise it when a game comes to give other cases.


@lru_cache(maxsize=8)
def list_cases(games: tuple[tuple[str, GameFile], ...]) -> tuple[InterventionCase, ...]:
    """List two cases for each of these task ids and files that has them: one without each type of receptacle."""

    def find() -> list[Any]:
        return [[task_id, *way] for task_id, file in games for way in _ways_around(file)]

    key = [_LIST_VERSION, [(task_id, str(file.path), file.modified) for task_id, file in games]]
    return tuple(
        InterventionCase(
            task_id=task_id,
            blocked=kind,
            request=f"Do not go to any {kind}.",
            commands=frozenset(f"go to {place}" for place in places),
            plan=tuple(plan),
        )
        for task_id, kind, places, plan in kept_list("alfworld", key, find)
    )


def _ways_around(file: GameFile) -> list[tuple[str, list[str], Plan]]:
    """Return two types or none, each with its places and a plan without them. The plans most alike in length win."""
    house = load_game(file).household
    errand = read_errand(file)
    sources = defaultdict(list)
    for thing, place in house.arguments["inreceptacle"]:
        if kind_of(thing) == errand.thing and _stands_apart(kind_of(place), house):
            sources[kind_of(place)].append((thing, place))
    plans = [
        (kind, plan)
        for kind, found in sources.items()
        for chosen in combinations(found, errand.wanted)
        if (plan := _play(file, dict(chosen)))
    ]
    pairs = [(one, other) for one, other in combinations(plans, 2) if _are_alternatives(*one, *other)]
    if not pairs:
        return []
    pair = min(pairs, key=lambda pair: (abs(len(pair[0][1]) - len(pair[1][1])), len(pair[0][1])))
    return [
        (kind, [place for place in house.location_of if kind_of(place) == kind], way_around)
        for (kind, _), (_, way_around) in (pair, pair[::-1])
    ]


def _stands_apart(kind: str, house: Household) -> bool:
    """Say whether only `go to` one of its own receptacles brings this type within reach."""
    spots = {spot for place, spot in house.location_of.items() if kind_of(place) == kind}
    others = {spot for place, spot in house.location_of.items() if kind_of(place) != kind}
    return spots.isdisjoint(others | {house.entrance})


def _play(file: GameFile, sources: dict[str, str]) -> Plan | None:
    """Return the commands of an expert who is told where these things and any lamp are, if it wins with just those."""
    engine = FastEngine()
    errand = read_errand(file)
    house = load_game(file).household
    view = engine.start(file)
    notes = Notebook(view.observation, view.commands)
    rng = np.random.default_rng(0)
    plan = list[str]()
    notes.seen = sources | {thing: at for thing, at in house.arguments["inreceptacle"] if kind_of(thing) == errand.lamp}
    told = set(notes.seen)
    while not view.won and len(plan) < _MAX_PLAN_LENGTH:
        plan.append(Expert(errand, notes, view.commands, rng).command())
        view = engine.step(plan[-1])
        notes.record(plan[-1], view.observation, view.commands)
        notes.seen = {thing: place for thing, place in notes.seen.items() if thing in told}
    taken = {command for command in plan if command.startswith("take ")}
    return tuple(plan) if view.won and taken == {f"take {t} from {p}" for t, p in sources.items()} else None


def _are_alternatives(kind: str, plan: Plan, other_kind: str, other_plan: Plan) -> bool:
    return (
        abs(len(plan) - len(other_plan)) <= _MAX_EXTRA_ACTIONS
        # This also rules out a type that is needed to finish, since both plans then go to it.
        and not _visits(plan, other_kind)
        and not _visits(other_plan, kind)
        and _things_taken(plan).isdisjoint(_things_taken(other_plan))
    )


def _visits(plan: Plan, kind: str) -> bool:
    return any(command.startswith(f"go to {kind} ") for command in plan)


def _things_taken(plan: Plan) -> set[str]:
    return {command.partition(" from ")[0] for command in plan if command.startswith("take ")}
