"""Training under outages and constraints that are derived from the agent's own wins."""

import json
from collections import Counter
from itertools import permutations
from pathlib import Path
from statistics import fmean

import pytest
import worlds  # noqa: F401

from desk import call
from support import figures_in, tjpo
from tjpo_gym import Episode, Group, Step
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.cases import KnownCases, derive_cases, is_blocked
from tjpo_gym.envs.helpdesk import make_task
from tjpo_gym.store.logs import read_metrics
from tjpo_gym.templates import Commands, Tools, Verbs
from tjpo_gym.wrappers.interventions import OUTAGES


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wins(*routes, write=call):
    def episode(route):
        commands = route.split(", ")
        steps = [Step(str(at), write(one), float(at == len(commands)), {}) for at, one in enumerate(commands, start=1)]
        return Episode("task", "0", {}, steps, True)

    return Group("task", list(map(episode, routes)))


def offered(known):
    return {(case.blocked, case.seed) for offer in known.offers(range(200)).values() for case in offer["cases"]}


def test_only_what_a_win_of_that_kind_has_done_without_is_taken_down():
    known = KnownCases(Tools(), {})
    known.learn({1: wins("search, refund"), 2: wins("bank, cancel"), 3: wins("guess", "guess, check")})
    assert known.offers(range(9)) == {}
    known.learn({4: wins("search, refund", "bank, refund")})
    assert offered(known) == {("search", 4), ("bank", 4)}
    known.learn({5: wins("search, refund"), 6: wins("search, print")})  # Nothing shows that 6 can do without it.
    assert offered(known) == {("search", 4), ("search", 5), ("bank", 4)}
    assert offered(KnownCases(Tools(), json.loads(json.dumps(known.state_dict())))) == offered(known)


def test_a_command_with_a_tasks_fact_and_a_verb_of_free_text_are_blocked_in_every_wording():
    played = {
        seed: wins(f"go north, ring {bell}", f"go east, ring {bell}", write=str) for seed, bell in enumerate("ab")
    }
    cases = {case.blocked: case for case in derive_cases(played, Commands())}
    assert sorted(cases) == ["go east", "go north", "ring ..."]
    assert [is_blocked(one, cases["go east"]) for one in ("go east", "go north")] == [True, False]
    assert [is_blocked(one, cases["ring ..."]) for one in ("ring c", "ringing")] == [True, False]
    by_verb = {case.blocked: case for case in derive_cases(played, Verbs())}
    assert (is_blocked("Go  EAST!", by_verb["go"]), by_verb["go"].request) == (True, "Do not use go.")


def test_a_group_has_one_outage_in_a_wording_that_the_evaluation_lacks_and_the_prompt_shows_it():
    config = TrainConfig(
        env="tjpo_gym/Helpdesk-v0", prompt="{observation}", history=0, outage_rate=0.5, reply_format="raw"
    )
    copies = [Environments(config, None, None).for_training() for _ in range(2)]
    refusals = Counter()
    for seed in range(120):
        (prompt, info), other = (env.reset(seed=seed) for env in copies)
        assert (prompt, info.get("blocked")) == (other[0], other[1].get("blocked"))
        assert "Do not" not in prompt
        if "blocked" in info:
            command = call(info["blocked"])
            first, second = (copies[0].step(command) for _ in range(2))
            refusal = first[4]["raw_observation"]
            assert first[0] == f"{refusal}\nRejected: {command}" == copies[1].step(command)[0]
            refusals[refusal, second[4]["raw_observation"] == refusal] += 1
    assert 45 < refusals.total() < 75
    assert ({lasts for _, lasts in refusals}, {text for text, _ in refusals} & {*OUTAGES.values()}) == (
        {True, False},
        set(),
    )


def test_an_outage_hits_the_tool_that_is_tried_first_unless_it_is_held_out_and_leaves_the_others():
    config = TrainConfig(env="tjpo_gym/Helpdesk-v0", outage_rate=1, held_out_outages=("search",), reply_format="raw")
    env = Environments(config, None, None).for_training()
    for seed in range(12):
        task = make_task(env.reset(seed=seed)[1]["task_id"].partition(" without ")[0])
        for first, second in permutations(task.plans().values(), 2):
            env.reset(seed=seed)
            is_down = not env.step(first[0])[4]["action_valid"]
            assert is_down == ("search" not in first[0])
            assert not is_down or [env.step(command) for command in second][-1][4]["is_success"]


@pytest.mark.slow
def test_a_stopped_run_goes_on_with_the_cases_that_it_had():
    small = (
        "--env worlds:Six-v0 --tiny-width 16 --warm-start-tasks 20 --eval-tasks 2 --no-eval-before --schedule constant"
    )
    command = f"train tiny {small} --diversity-weight 0 --outage-rate 0.3 --request-rate 0.2"
    assert tjpo(f"{command} --iterations 8 --out whole") == 0
    assert tjpo(f"{command} --iterations 5 --out parts") == 0
    assert tjpo("train --resume --out parts --iterations 8") == 0
    rates = [[line["hindered_rate"] for line in read_metrics(Path(name))] for name in ("whole", "parts")]
    assert (rates[0][0], rates[0][5] > 0.2, rates[0]) == (0, True, rates[1])
    assert Path("whole/episodes.jsonl").read_bytes() == Path("parts/episodes.jsonl").read_bytes()


@pytest.mark.slow
def test_an_agent_learns_to_turn_to_a_fallback_and_to_obey():
    command = "train tiny --env worlds:Six-v0 --eval-split test --no-eval-before --eval-tasks 32"
    assert tjpo(f"{command} --outage-rate 0.25 --request-rate 0.25 --out run") == 0
    for kind in ("disruption", "constraint"):
        assert tjpo(f"eval run --intervention {kind} --tasks 96 --out {kind}") == 0
        blocked = figures_in(kind)["by_category"]["blocked"]
        assert not blocked.pop("knock ...")["has_alternative"]
        assert (len(blocked), fmean(part["success"] for part in blocked.values()) > 0.9) == (9, True)
