"""Small ALFWorld games of our own."""

import importlib.util
import json

import pytest

from alfworld_differential import rules
from tjpo_gym.envs.alfworld import grammar
from tjpo_gym.envs.alfworld.pddl import parse
from tjpo_gym.hashing import fingerprint

ALFWORLD = "tjpo_gym/ALFWorld-v0"
HAS_STOCK_ENGINE = importlib.util.find_spec("alfworld") is not None
needs_stock_engine = pytest.mark.skipif(not HAS_STOCK_ENGINE, reason="the alfworld extra is not installed")
ENGINES = ["fast", pytest.param("textworld", marks=needs_stock_engine)]

# Each place with its spot. The drawer and the countertop share one.
SPOTS = {
    "cabinet 1": 1,
    "cabinet 2": 2,
    "countertop 1": 3,
    "drawer 1": 3,
    "fridge 1": 4,
    "microwave 1": 5,
    "sinkbasin 1": 6,
    "desk 1": 7,
}
# The mug is in two places at once, as things in the real games can be.
THINGS = {
    "apple 1": ["countertop 1"],
    "apple 2": ["cabinet 2"],
    "knife 1": ["drawer 1"],
    "mug 1": ["sinkbasin 1", "countertop 1"],
    "pen 1": ["desk 1"],
    "desklamp 1": ["desk 1"],
}
TRAITS = {
    "apple": "pickupable cleanable heatable coolable sliceable",
    "knife": "pickupable cleanable",
    "mug": "pickupable cleanable isReceptacleObject",
    "pen": "pickupable",
    "desklamp": "toggleable",
}
HOLDS = {
    "cabinet": "apple mug",
    "countertop": "apple knife mug pen",
    "drawer": "knife pen",
    "fridge": "apple",
    "microwave": "apple",
    "sinkbasin": "apple knife mug",
    "desk": "pen mug",
}


def placed(thing, place, also=""):
    return (
        "(exists (?r - receptacle) (exists (?o - object) "
        f"(and (inReceptacle ?o ?r) (objectType ?o {thing}Type) (receptacleType ?r {place}Type) {also})))"
    )


TWO_APPLES = placed(
    "apple", "fridge", "(exists (?p - object) (and (not (= ?o ?p)) (objectType ?p AppleType) (inReceptacle ?p ?r)))"
)
PEN_IN_LIGHT = """(and
    (exists (?o - object ?r - receptacle ?a - agent ?l - location)
        (and (objectType ?o DeskLampType) (isToggled ?o)
             (inReceptacle ?o ?r) (receptacleAtLocation ?r ?l) (atLocation ?a ?l)))
    (exists (?o - object ?a - agent) (and (objectType ?o PenType) (holds ?a ?o))))"""
GAMES = {
    "pick_and_place_simple": ("put a pen in drawer.", placed("pen", "drawer")),
    "look_at_obj_in_light": ("look at pen under the desklamp.", PEN_IN_LIGHT),
    "pick_clean_then_place_in_recep": ("put a clean knife in drawer.", placed("knife", "drawer", "(isClean ?o)")),
    "pick_heat_then_place_in_recep": ("put a hot apple in fridge.", placed("apple", "fridge", "(isHot ?o)")),
    "pick_cool_then_place_in_recep": ("put a cool apple in cabinet.", placed("apple", "cabinet", "(isCool ?o)")),
    "pick_two_obj_and_place": ("put two apple in fridge.", TWO_APPLES),
}


def pddl_id(name):
    kind, number = name.split()
    suffix = f"_bar_{9 - int(number)}"  # The game numbers ids downwards.
    return f"Sink{suffix}_bar_SinkBasin" if kind == "sinkbasin" else kind.title() + suffix


def problem(goal, things=THINGS):
    facts = ["(atLocation agent1 loc_bar_0)", f"(inReceptacleObject {pddl_id('pen 1')} {pddl_id('mug 1')})"]
    for place, spot in SPOTS.items():
        kind, place_id = place.split()[0], pddl_id(place)
        facts += [f"(receptacleType {place_id} {kind}Type)", f"(receptacleAtLocation {place_id} loc_bar_{spot})"]
        facts += [f"(canContain {kind}Type {thing}Type)" for thing in HOLDS[kind].split()]
        facts += [f"(openable {place_id})"] * (kind in ("cabinet", "drawer", "fridge", "microwave"))
    for thing, places in things.items():
        kind, thing_id = thing.split()[0], pddl_id(thing)
        facts += [f"(objectType {thing_id} {kind}Type)", f"(objectAtLocation {thing_id} loc_bar_{SPOTS[places[0]]})"]
        facts += [f"({trait} {thing_id})" for trait in TRAITS[kind].split()]
        facts += [f"(inReceptacle {thing_id} {pddl_id(place)})" for place in places]
    return f"""; A kitchen with a desk.
        (define (problem kitchen) (:domain alfred)
        (:objects agent1 - agent
            {" ".join(map(pddl_id, things))} - object
            {" ".join(map(pddl_id, SPOTS))} - receptacle
            {" ".join(f"loc_bar_{spot}" for spot in range(8))} - location
            {" ".join(f"{kind}Type" for kind in TRAITS)} - otype
            {" ".join(f"{kind}Type" for kind in HOLDS)} - rtype)
        (:init {" ".join(facts)})
        (:goal {goal}))"""


def game(task_type="pick_and_place_simple", style="downloaded", moved=()):
    task, goal = GAMES[task_type]
    parts = rules(style, task) if HAS_STOCK_ENGINE else _stand_in_rules(style, task)
    return parts | {"pddl_problem": problem(goal, THINGS | dict(moved)), "solvable": True}


def write(data_dir, content, task_id="pick_and_place_simple-Pen/trial_1", split="train"):
    path = data_dir / "json_2.1.1" / split / task_id / "game.tw-pddl"
    path.parent.mkdir(parents=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def _stand_in_rules(style, task):
    """The real domain and grammar come with the extra. Without it, these are entered in the engine's tables."""
    at, verb, to = ("lend", "put", "in/on") if style == "old" else ("r", "move", "to")
    actions = {
        "gotolocation": ("go", f"You arrive at {{{at}.name}}. #place#"),
        "putobject": (f"{verb} {{o}} {to} {{r}}", f"You {verb} the {{o.name}} {to} the {{r.name}}."),
        "examinereceptacle": ("examine", "#place#"),
    }
    domain = f"(define (domain alfred) {''.join(f'(:action {name})' for name in actions)}"
    grammar.KNOWN_DOMAINS[fingerprint(parse(domain + ")"))] = ("sinkbasintype",)
    if style != "old":
        actions["help"] = ("help", "Available commands:")
        domain += "(:action help :parameters (?a - agent) :precondition () :effect (and (checked ?a)))"
    texts = dict.fromkeys(["list_empty", "list_separator", "list_last_separator", "place"], "...")
    texts["intro"] = "Your task is to: TASK"
    source = 'grammar :: """' + json.dumps({name: [{"rhs": text}] for name, text in texts.items()}) + '""";'
    source += "".join(f'action {name} {{ template :: "{a}"; feedback :: "{b}"; }}' for name, (a, b) in actions.items())
    grammar.KNOWN_TEXTS.add(fingerprint(grammar.read_texts(grammar.Grammar(source), list(actions))[1]))
    return {"pddl_domain": domain + ")", "grammar": source.replace("TASK", task)}
