"""What reproduce.py runs, and the figures that the paper gives for it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Setting = tuple[str, str]  # A name, and its flags.

WARM = "Warm start"
BASELINE: Setting = ("GiGPO", "--diversity-weight 0")
_EXPLORING = (
    ("GiGPO, trained at temperature 1.5", "--diversity-weight 0 --temperature 1.5"),
    ("GiGPO, entropy bonus 0.1", "--diversity-weight 0 --entropy-weight 0.1"),
)
_AT_INFERENCE = (
    ("presence penalty 1", "--presence-penalty 1"),
    ("repetition penalty 1.2", "--repetition-penalty 1.2"),
    ("played at temperature 1.5", "--temperature 1.5"),
)


class Tuned(NamedTuple):
    """A variant of GiGPO with a value that is chosen as TJPO's weight is. Its name and flags have a `{}` for it."""

    name: str
    flags: str
    values: tuple[float, ...]
    at_inference: bool = False

    def setting(self, value: float) -> Setting:
        return self.name.format(value), self.flags.format(value)


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    command: str
    descriptors: tuple[str, ...]
    weights: tuple[float, ...]
    functionals: tuple[str, ...] = ("pairwise", "determinantal")
    has_coverage: bool = False  # It has no weight to choose.
    other_baselines: tuple[Setting, ...] = _EXPLORING
    at_inference: tuple[Setting, ...] = _AT_INFERENCE
    tuned: tuple[Tuned, ...] = ()
    learning_rates: tuple[float, ...] = ()  # GiGPO takes the most successful, and the other baselines take GiGPO's.
    interventions: tuple[str, ...] = ()
    cases: int | None = None  # Of each intervention. With a number, the tables also give the worst thing to block.
    case_flags: str = ""
    on_routes: bool = False  # The aim is distinct routes, not the descriptor's score.
    draws_rollouts: bool = False  # Of one task with the median seed, with all tools and with one down.
    min_success: float = 0.0
    max_length: float = math.inf  # As a multiple of GiGPO's.
    paper: dict[tuple[str, str], float] = field(default_factory=dict)  # TJPO's score over GiGPO's.

    def credit(self, descriptor: str, functional: str, weight: float) -> Setting:
        flags = f"--descriptor {descriptor} --functional {functional} --diversity-weight {weight}"
        return f"TJPO, {functional} `{descriptor}`, weight {weight:g}", flags

    def aim(self, figures: dict[str, Any], descriptor: str, score: str = "pairwise") -> float | None:
        return figures["distinct_routes"] if self.on_routes else figures["diversity"][descriptor][score]


SUITES = {
    suite.name: suite
    for suite in (
        Suite(
            name="sokoban",
            command="sokoban-tiny",
            descriptors=("direction", "spatial"),
            weights=(1, 2, 3),
            paper={("direction", "pairwise"): 4.6, ("spatial", "pairwise"): 5.6},
        ),
        Suite(
            name="routes",
            command="sokoban-routes",
            descriptors=("spatial",),
            weights=(4, 6),
            functionals=("pairwise",),
            other_baselines=(),
            at_inference=(),
            on_routes=True,
            max_length=1.05,
        ),
        Suite(
            name="alfworld",
            command="alfworld-tiny",
            descriptors=("location", "action"),
            weights=(2, 4, 8),
            other_baselines=(),
            interventions=("constraint", "disruption"),
            paper={("location", "pairwise"): 1.6, ("location", "determinantal"): 3.2, ("action", "determinantal"): 2.2},
        ),
        Suite(
            name="fixed",
            command="alfworld-fixed --eval-tasks 134",
            descriptors=("location",),
            weights=(2, 4),
            functionals=("pairwise",),
            other_baselines=(),
            at_inference=(),
            interventions=("constraint", "disruption"),
            case_flags="--split valid",
            paper={("location", "pairwise"): 1.6},
        ),
        Suite(
            name="helpdesk",
            command="helpdesk-smol --no-eval-before --eval-tasks 64 --max-envs 128 --decode-batch-size 128",
            descriptors=("tools",),
            # A run takes half an hour, so each value is given, as it was chosen on training tasks with seed 0: the
            # weight from 0.5 and 0.7, the baselines' rate from this and twice this, the temperature from 1.25 and 1.5.
            weights=(0.5,),
            has_coverage=True,
            learning_rates=(7.5e-5,),
            functionals=("pairwise",),
            other_baselines=(("GRPO", "--diversity-weight 0 --base-advantage grpo"),),
            at_inference=(),
            tuned=(Tuned("GiGPO, played at temperature {}", "--temperature {}", (1.25,), at_inference=True),),
            interventions=("disruption",),
            cases=56,
            draws_rollouts=True,
            on_routes=True,
        ),
    )
}
