import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategy_suite import BonusAlone, ReplayAlone
from test_strategies import groups_of

from tjpo_gym import Episode, Group, Step, archive
from tjpo_gym.attempts import AttemptReader
from tjpo_gym.coverage import Coverage, weights_within
from tjpo_gym.templates import Commands

EARLY, MIDDLE, LATE = 0.0, 0.5, 0.9


def coverage(**options):
    return Coverage(AttemptReader(Commands()), **{"max_drop": 0.03, "penalty": 0.1} | options)


def bonuses(shaped):
    return [steps[-1] for steps in shaped.bonuses]


def replayed(credit, groups, progress):
    credit.shape(groups, progress)
    return Counter(replay.decision.command for replay in credit.replay(groups, seed=0))


def starting(group, infos, observation=""):
    pairs = zip(group.episodes, infos, strict=True)
    changed = [
        replace(one, initial_observation=observation, initial_info=one.initial_info | info) for one, info in pairs
    ]
    return Group(group.task_id, changed)


@pytest.mark.parametrize("prize", [1.0, 100.0])
def test_the_bonus_is_in_inverse_proportion_to_the_count_whatever_the_rewards_unit(prize):
    plays = [("a", prize), ("a", prize), ("rest=, a", prize), ("b", prize), ("c!, quit", 0.0)]
    (shaped,) = coverage().shape(groups_of(plays), EARLY)
    # Four good episodes of two strategies, under a barrier of 2. One of them wastes a step.
    assert bonuses(shaped) == pytest.approx(np.array([2 / 3, 2 / 3, 2 / 3 * 0.75, 2, 0]) * 2 / 3)
    assert [steps.sum() for steps in shaped.rewards] == pytest.approx([1 / 3] * 4 + [0])
    assert [steps.tolist() for steps in shaped.penalties] == [[0], [0], [0.1, 0], [0], [0.1, 0.1]]


@pytest.mark.parametrize(
    ("kind", "rare_over_common", "replays"), [(Coverage, 9, True), (BonusAlone, 9, False), (ReplayAlone, 1, True)]
)
def test_each_of_the_suites_ablations_lacks_its_part_and_no_other(kind, rare_over_common, replays):
    credit = kind(AttemptReader(Commands()), max_drop=0.03, penalty=0.1)
    groups = groups_of(["a"] * 9 + ["b"])
    (shaped,) = credit.shape(groups, EARLY)
    assert bonuses(shaped)[-1] / bonuses(shaped)[0] == pytest.approx(rare_over_common)
    assert bool(credit.replay(groups, seed=0)) == replays


def test_an_unreliable_strategy_is_practised_and_then_fades_unless_the_drop_pays_for_it():
    def ratio(progress, **options):
        groups = groups_of(*(["key", ("pick", float(number % 10 >= 3))] for number in range(60)))
        key, pick = bonuses(coverage(**options).shape(groups, progress)[-1])
        return pick / key

    assert (ratio(MIDDLE), ratio(LATE, max_drop=0.3)) == (1, 1)
    assert ratio(0.65) == ratio(LATE) < 0.1


def test_a_strategy_whose_failures_could_be_avoided_is_practised_for_longer():
    groups = groups_of(*[["key", "note, type red", ("note, type blue", 0.0)]] * 30)
    ratios = [np.divide(*bonuses(coverage().shape(groups, progress)[0])[1::-1]) for progress in (0.65, LATE)]
    assert ratios[0] == 1 > 0.1 > ratios[1]


@given(st.lists(st.floats(0, 1), max_size=8), st.floats(0.01, 0.5))
def test_the_weights_cost_at_most_the_drop_and_are_even_if_that_allows(gaps, drop):
    gaps = [0.0, *gaps]
    weights = weights_within(gaps, drop)
    assert np.average(gaps, weights=weights) <= drop
    assert (weights == 1).all() or np.mean(gaps) > drop - 1e-6


def test_a_vanished_strategy_is_replayed_without_its_waste_long_after_its_last_win():
    credit = coverage()
    assert replayed(credit, groups_of(["a", "b, rest=, c"]), MIDDLE) == {}
    for _ in range(10):
        found = replayed(credit, groups_of(*[["a"] * 2] * 16), MIDDLE)
    assert found == {"b": 2, "c": 2}


def test_the_best_of_a_poor_group_is_not_replayed_once_most_groups_do_better():
    credit = coverage()
    credit.shape(groups_of([("sloppy", 70.0), ("worse", 40.0)]), MIDDLE)
    assert replayed(credit, groups_of(*[[("careful", 100.0)] * 2] * 16), MIDDLE) == {}


def test_levels_with_solutions_of_their_own_are_not_replayed():
    credit = coverage()
    for start in (0, 40):
        found = replayed(credit, groups_of(*([f"move{start + n}"] * 2 for n in range(40))), MIDDLE)
    assert found == {}


@pytest.mark.parametrize(("progress", "expected"), [(EARLY, {"mail": 2}), (MIDDLE, {})])
def test_a_step_of_a_failure_that_no_strategy_has_is_kept_alive_early_on(progress, expected):
    groups = groups_of(["search, refund", ("mail, quit", 0.0)], *[["search, refund"] * 2] * 15)
    assert replayed(coverage(), groups, progress) == expected


@pytest.mark.parametrize(("progress", "expected"), [(EARLY, {"stairs": 1}), (MIDDLE, {})])
def test_an_admissible_command_that_is_never_taken_is_taught_early_on(progress, expected):
    (group,) = groups_of(["lift"] * 4)
    assert (
        replayed(coverage(), [starting(group, [{"admissible_actions": ("lift", "stairs")}] * 4)], progress) == expected
    )


@pytest.mark.parametrize(("progress", "expected"), [(MIDDLE, ["task 2"]), (LATE, [])])
def test_a_strategy_is_taught_in_the_tasks_where_it_is_never_tried_while_the_run_practises(progress, expected):
    groups = groups_of(["bus, in", "walk, in"], ["bus, in", "walk, in"], ["bus, in", "bus, in"])
    offer = [{"admissible_actions": ("bus", "walk")}] * 2
    groups = [starting(group, offer, f"task {group.task_id}") for group in groups]
    credit = coverage()
    credit.shape(groups, progress)
    assert [(one.decision.prompt, one.decision.command) for one in credit.replay(groups, 0)] == [
        (task, "walk") for task in expected
    ]


def test_each_way_is_paid_for_one_strategy_and_taught_it_under_its_own_tag():
    credit = coverage(ways=2)
    (group,) = groups_of(["a", "a", "b", "a"])
    groups = [starting(group, [{"way": number % 2} for number in range(4)])]
    (shaped,) = credit.shape(groups, MIDDLE)
    assert credit.state_dict()["strategy_of_way"] == ["a", "b"]
    assert np.sign(bonuses(shaped)).tolist() == [1, 0, 0, 0]
    assert {(one.decision.command, one.ways[1], one.advantage) for one in credit.replay(groups, 0)} == {
        ("a", 0, 0.5),
        ("b", 1, 1),
    }


def test_where_its_own_strategy_never_wins_a_way_is_paid_for_one_that_no_way_has():
    credit = coverage(ways=2)
    ways = [{"way": number % 2} for number in range(4)]
    credit.shape(
        [starting(group, ways) for group in groups_of(*[["a", "b", "a", "b"]] * 4, ["c", "b", "a", "a"])], MIDDLE
    )
    assert set(credit.state_dict()["strategy_of_way"]) == {"a", "b"}
    own, other = credit.state_dict()["strategy_of_way"]
    open_, closed = credit.shape(
        [starting(one, ways) for one in groups_of([own, other, "c", own], ["c", other, other, other])], MIDDLE
    )
    assert bonuses(open_) == pytest.approx(np.array([1, 1, 0, 0]) * 2 / 3)
    assert bonuses(closed) == pytest.approx(np.array([0.5, 1, 0, 1]) * 2 / 3)


def test_the_memory_is_bounded_and_goes_through_json(monkeypatch):
    monkeypatch.setattr(archive, "_MAX_CHARACTERS", 5000)

    def batch(number):
        groups = groups_of(*([f"a, say {number} {n}"] * 3 + ["b"] * (n == 0) for n in range(16)))
        return [starting(group, [{}] * len(group.episodes), "\ud800" + "x" * 499) for group in groups]

    credit, sizes = coverage(), []
    for number in range(100, 130):
        credit.shape(batch(number), MIDDLE)
        sizes.append(len(json.dumps(credit.state_dict())))
    assert max(sizes[15:]) <= max(sizes[:15])
    assert len(credit.state_dict()["kept"]) == 10

    restored = coverage()
    restored.load_state_dict(json.loads(json.dumps(credit.state_dict())))
    groups = batch(200)
    assert bonuses(restored.shape(groups, LATE)[0]) == bonuses(credit.shape(groups, LATE)[0])
    assert restored.replay(groups, 1) == credit.replay(groups, 1) != []


def outage(route, *down):
    """`!` marks a rejected command, and `>` one that finds the order."""
    info, steps = {"state_key": "start", "intervention": "disruption"}, []
    first = info
    for word in route.split():
        command = word.strip("!>")
        info = info | {"action_valid": "!" not in word} | ({"state_key": "found"} if ">" in word else {})
        info |= {"forbidden_commands": frozenset(down)} if command in down else {}
        steps.append(Step(f"after {word}", command, float(word == "refund"), info))
    return Episode("task", "request", first, steps, route.endswith("refund"))


def corrected(*episodes):
    taught = archive.corrections(Group("task", episodes), 1.0, np.random.default_rng(0))
    return [(one.decision.prompt, one.decision.command) for one in taught]


def test_a_misstep_after_an_outage_is_paired_with_a_way_on_that_is_neither_blocked_nor_tried():
    wins = [outage("bank! calls search> refund", "bank"), outage("search! bank> refund", "search")]
    losses = [outage("mail! refund! calls refund!", "mail", "bank"), outage("search! bank> track!", "search")]
    assert corrected(*wins, *losses) == [
        ("after mail!", "search"),
        ("after calls", "search"),
        ("after bank>", "refund"),
    ]


def test_giving_up_at_an_outage_is_a_misstep():
    assert corrected(outage("mail! sorry", "mail"), outage("bank! search> refund", "bank")) == [
        ("after mail!", "search")
    ]


def test_a_group_that_only_gives_up_or_retries_is_taught_the_tries_of_its_other_episodes():
    stuck = [outage("mail! sorry", "mail"), outage("bank! bank! sorry", "bank")]
    assert corrected(*stuck) == [("after mail!", "bank"), ("after bank!", "mail"), ("after bank!", "mail")]
    # Where an episode does try another command, RL has something to go on, and nothing unproven is taught.
    for turning in ("calls! search! sorry", "calls! search!"):
        assert corrected(*stuck, outage(turning, "calls")) == []


def test_without_state_keys_a_fact_that_only_a_win_has_found_is_not_taught_after_an_equal_observation():
    def episode(*commands):
        steps = [Step("No.", one, 0.0, {"action_valid": one != "hm"}) for one in commands]
        return Episode("task", "request", {}, steps, "refund F54" in commands)

    group = Group("task", [episode("search", "hm", "refund F54"), episode("hm", "hm")])
    taught = archive.corrections(group, 1.0, np.random.default_rng(0))
    assert [one.decision.command for one in taught] == ["refund F54", "search", "search"]
