"""Finds the games whose target can be fetched from two types of receptacle, by playing a plan for each."""

from collections import defaultdict
from functools import lru_cache
from itertools import combinations

import numpy as np

from tjpo_gym.envs.alfworld.expert import Expert, read_errand
from tjpo_gym.envs.alfworld.fast_engine import FastEngine, load_game
from tjpo_gym.envs.alfworld.games import GameFile
from tjpo_gym.envs.alfworld.household import Household
from tjpo_gym.envs.alfworld.notebook import Notebook, kind_of
from tjpo_gym.records import InterventionCase

Plan = tuple[str, ...]

_MAX_PLAN_LENGTH = 20
_MAX_EXTRA_ACTIONS = 2


@lru_cache(maxsize=4096)
def cases_of(task_id: str, file: GameFile) -> tuple[InterventionCase, ...]:
    """Return a game's two cases, or none. Of several pairs, the one whose plans are most alike in length is taken."""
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
        return ()
    pair = min(pairs, key=lambda pair: (abs(len(pair[0][1]) - len(pair[1][1])), len(pair[0][1])))
    return tuple(
        InterventionCase(
            task_id=task_id,
            blocked=kind,
            request=f"Do not go to any {kind}.",
            commands=frozenset(f"go to {place}" for place in house.location_of if kind_of(place) == kind),
            plan=way_around,
        )
        for (kind, _), (_, way_around) in (pair, pair[::-1])
    )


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
