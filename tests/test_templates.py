from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from support import Walk
from tjpo_gym import Episode, GroupRunner, Reply, Step
from tjpo_gym.metrics import describe_all
from tjpo_gym.templates import Commands, Concatenation, EpisodeFunction, Patterns, Transitions, Verbs, Visits
from tjpo_gym.wrappers import DescriptorFeatures, HistoryPrompt, ParseAction

EPISODE = Episode(
    "errand",
    "hall",
    {"floor": 0},
    [
        Step("shop: 2 pens, 1 cup", "Go to shop", 0.0, {"floor": 1}),
        Step("what?", "dance", 0.0, {"floor": 1, "action_valid": False}),
        Step("done", "take(pen, pen)", 0.0, {"floor": 1}),
        Step("hall", "go home", 1.0, {"floor": 0}),
    ],
    True,
)


def by_label(descriptor, episode=EPISODE):
    return {label: value for label, value in zip(descriptor.labels, descriptor(episode), strict=True) if value}


@pytest.mark.parametrize(
    ("descriptor", "expected"),
    [
        (Verbs(["go", "Take", "dance"]), {"go": 2 / 3, "take": 1 / 3}),
        (Transitions(["go", "take", "dance"]), {"go>take": 0.5, "take>go": 0.5}),
        (Visits(["hall", "done", "shop: 2 pens, 1 cup"]), {"hall": 0.5, "done": 0.25, "shop: 2 pens, 1 cup": 0.25}),
        (Visits([0, 1], key="floor"), {"0": 0.5, "1": 0.5}),
        (Patterns({"pens": "pen", "walks": "(?i)^go", "dances": "dance"}), {"pens": 2, "walks": 2}),
        (Patterns({"numbers": r"\d"}, within="observation"), {"numbers": 2}),
        (EpisodeFunction(lambda episode: len(episode.steps), labels=["length"]), {"length": 4}),
        (EpisodeFunction(lambda episode: (1, episode.steps[-1].reward * 3), labels=["a", "b"]), {"a": 1, "b": 3}),
        (
            Concatenation({"v": Verbs(["go", "take"]), "p": Patterns({"pens": "pen"})}, weights={"v": 3}),
            {"v: go": 2, "v: take": 1, "p: pens": 2},
        ),
    ],
)
def test_each_template_gives_the_value_worked_out_by_hand(descriptor, expected):
    assert by_label(descriptor) == pytest.approx(expected)


def test_names_that_were_not_known_still_differ():
    shares = by_label(Commands(["go home"]))
    assert shares.pop("go home") == pytest.approx(1 / 3)
    assert [(label.split()[0], share) for label, share in shares.items()] == [("other", pytest.approx(1 / 3))] * 2


def test_a_function_is_never_given_an_episode_without_steps():
    assert EpisodeFunction(lambda episode: episode.steps[-1].reward)(replace(EPISODE, steps=[])).tolist() == [0]


def test_templates_work_on_a_stock_environment_with_numpy_actions():
    descriptors = {"cells": Visits(range(16)), "moves": Commands(range(4))}
    env = DescriptorFeatures(gymnasium.make("FrozenLake-v1", is_slippery=False), descriptors)
    env.reset(seed=0)
    values = [env.step(action)[4]["descriptors"] for action in (np.int64(2), np.int32(2), 0)][-1]
    assert (values["cells"][:4].tolist(), values["moves"][:4] * 3) == (
        [0.25, 0.5, 0.25, 0],
        pytest.approx([1, 0, 2, 0]),
    )


def test_a_descriptor_sees_the_same_episode_in_training_and_in_the_evaluation():
    def sizes(episode):
        return [sum(len(step.action) for step in episode.steps), sum(len(step.observation) for step in episode.steps)]

    sizes.labels = ("actions", "observations")

    def make():
        return HistoryPrompt(TimeLimit(ParseAction(DescriptorFeatures(Walk(), {"sizes": sizes})), 3))

    replies = iter(["<think>Hm.</think><action>back</action>", "babble", "<action>back</action>"])
    with GroupRunner(make, group_size=1) as runner:
        [episode] = runner.collect(lambda turns: [Reply(next(replies))], [0])[0].episodes
    assert episode.steps[-1].info["descriptors"]["sizes"].tolist() == [8, 20]
    assert describe_all("sizes", sizes, [episode]).tolist() == [[8, 20]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Verbs("go"), "must be a list"),
        (lambda: Patterns({"open": "("}), "is no regular expression"),
        (lambda: Patterns(["a"]), "must be a dict"),
        (lambda: Concatenation({"a": Verbs()}, weights={"b": 1}), "each key of weights"),
        (lambda: Concatenation({"a": len}), "EpisodeFunction"),
        (lambda: Visits(key="room")(EPISODE), r"info\['room'\], and the environment gives \['floor'\]"),
    ],
)
def test_a_mistake_is_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()
