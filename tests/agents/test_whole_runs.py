import json
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from support import SOKOBAN, THREE_WAYS, Walk, play
from tjpo_gym import Group, GroupRunner
from tjpo_gym.advantages import gigpo, grpo, tjpo
from tjpo_gym.agents import TrainConfig, train
from tjpo_gym.agents.agent import load_agent
from tjpo_gym.credits import DiversityCredit
from tjpo_gym.descriptors import describe_all
from tjpo_gym.diversity import Determinantal, Pairwise
from tjpo_gym.envs.sokoban.descriptors import Direction
from tjpo_gym.metrics import summarize
from tjpo_gym.store.evaluations import read_episodes

SMALL = TrainConfig(
    device="cpu",  # Where runs repeat bit for bit.
    env=SOKOBAN,
    env_kwargs={"num_levels": 12, "max_steps": 6},
    eval_split="test",
    prompt="{history}{observation}",
    history=0,
    tiny_layers=1,
    tiny_width=16,
    warm_start_steps=3,
    warm_start_tasks=12,
    iterations=2,
    groups=6,
    eval_rollouts=4,
    functional="pairwise",
)


class Choices(Walk):
    def info(self):
        return {"admissible_actions": ("forward", "back")}


def weights(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def read_groups(folder):
    return [group for group, _ in read_episodes(folder).values()]


def evaluation(folder):
    return json.loads((folder / "eval.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def start(advantage=None, make_env=None, **changes):
        config = replace(SMALL, **{"out": tmp_path_factory.mktemp("run")} | changes)
        return train(config, advantage=advantage, make_env=make_env)

    return start


@pytest.fixture(scope="module")
def baseline(run):
    return run()


def test_the_run_folder(baseline):
    config = json.loads((baseline / "config.json").read_text())
    assert (config.pop("format_version"), config.pop("method")) == (3, "TJPO on GiGPO")
    chosen = {"descriptor": "direction", "context": "prompt", "reply_format": "tags", "think": True}
    chosen["show_rejected"] = False
    assert TrainConfig(**config) == replace(SMALL, **chosen)
    assert [line["iteration"] for line in metrics(baseline)] == [0, 1]
    assert all(metrics(baseline)[0][f"{term}_advantage"] > 0 for term in ("episode", "step", "diversity"))
    figures = evaluation(baseline)
    assert (figures["tasks"], figures["episodes"], figures["split"], figures["held_out"]) == (12, 48, "test", True)


def test_the_stored_episodes_are_the_test_levels_and_give_the_stored_figures(baseline):
    env = gymnasium.make(SOKOBAN, split="test", num_levels=12).unwrapped
    groups = list(read_groups(baseline))
    assert tuple(group.task_id for group in groups) == env.task_ids
    assert summarize(groups, env.descriptors, categories=env.categories).items() <= evaluation(baseline).items()


@pytest.mark.parametrize("changes", [{}, {"workers": 2}])
def test_the_same_seed_gives_the_same_run(run, baseline, changes):
    again = run(**changes)
    assert (weights(again), metrics(again)) == (weights(baseline), metrics(baseline))
    assert (again / "episodes.jsonl").read_bytes() == (baseline / "episodes.jsonl").read_bytes()


def test_the_saved_model_plays_as_the_trained_one(run, baseline):
    loaded = run(model=str(baseline / "model"), warm_start_steps=0, iterations=0)
    assert (loaded / "episodes.jsonl").read_bytes() == (baseline / "episodes.jsonl").read_bytes()


def first_line(folder):
    return metrics(folder)[0]


def warm_start_lines(folder):
    return [json.loads(line) for line in (folder / "warm_start.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("changes", "name", "factor"),
    [
        ({"step_weight": 3.0}, "step_advantage", 3),
        ({"diversity_weight": 2.0}, "diversity_advantage", 4),
        ({"learning_rate": 3e-3}, "learning_rate", 10),
        ({"updates": 2}, "updates", 2),
        ({"epochs": 3}, "updates", 3),
    ],
    ids=str,
)
def test_an_option_scales_its_own_metric_and_leaves_the_first_rollouts(run, baseline, changes, name, factor):
    line, usual = first_line(run(**changes)), first_line(baseline)
    assert line[name] == pytest.approx(factor * usual[name])
    assert [line[key] for key in ("steps", "episode_advantage")] == [usual["steps"], usual["episode_advantage"]]


def test_the_options_of_size_give_that_size(run):
    sizes = {"tiny_layers": 2, "tiny_width": 32, "groups": 3, "group_size": 5, "minibatch_size": 4}
    folder = run(env_kwargs={"max_steps": 1}, eval_tasks=1, replies="free", max_reply_tokens=1, **sizes)
    shape = json.loads((folder / "model" / "config.json").read_bytes())
    assert (shape["num_hidden_layers"], shape["hidden_size"]) == (2, 32)
    assert [first_line(folder)[key] for key in ("steps", "updates", "reply_tokens")] == [3 * 5, 4, 1]


def test_the_schedules_and_the_warm_starts_rate_are_the_given_ones(run, baseline):
    folder = run(schedule="constant", warm_start_learning_rate=2e-4, warm_start_steps=3)
    assert [line["learning_rate"] for line in metrics(folder)] == [3e-4, 3e-4]
    assert [line["learning_rate"] for line in metrics(baseline)] == pytest.approx([3e-4, 1.5e-4])
    assert [line["learning_rate"] for line in warm_start_lines(folder)] == pytest.approx([2e-4, 4e-4 / 3, 2e-4 / 3])


def test_a_high_temperature_plays_the_four_moves_alike(run):
    assert first_line(run(temperature=1e6))["entropy"] == pytest.approx(np.log(4), abs=1e-4)


def test_the_entropy_bonus_and_the_kl_penalty_are_terms_of_the_loss(run, baseline):
    bonus = first_line(baseline)["loss"] - first_line(run(entropy_weight=0.5))["loss"]
    assert bonus == pytest.approx(0.5 * first_line(baseline)["entropy"], rel=0.1)
    penalized = metrics(run(kl_weight=50.0, learning_rate=1e-2))[1]
    assert penalized["loss"] - metrics(run(learning_rate=1e-2))[1]["loss"] == pytest.approx(
        50 * penalized["kl"], rel=0.02
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1},
        {"warm_start_tasks": 30},
        {"warm_start_batch_size": 8},
        {"max_grad_norm": 1e-3},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_an_option_with_no_metric_of_its_own_reaches_the_weights(run, baseline, changes):
    assert weights(run(**changes)) != weights(baseline)


def test_clipping_acts_from_the_second_update(run):
    assert weights(run(updates=2, clip=1e-5)) != weights(run(updates=2))


def test_the_dual_clip_acts_from_the_second_update(run):
    assert weights(run(updates=2, dual_clip=1.00001)) != weights(run(updates=2))


@pytest.mark.slow
def test_the_anchor_is_the_state_or_the_observation(run):
    class Dark(Choices):
        def text(self):
            return "dark"

        def info(self):
            return super().info() | {"state_key": str(self.place)}

    common = {"make_env": lambda: TimeLimit(Dark(), 4), "warm_start_steps": 0, "diversity_weight": 0.0}
    assert weights(run(anchor="observation", **common)) != weights(run(**common))


@pytest.mark.parametrize("changes", [{"workers": 2}, {"model": True}, {}], ids=str)
@pytest.mark.slow
def test_a_prompt_budget_leaves_out_history(run, baseline, changes):
    changes = {"model": str(baseline / "model")} if "model" in changes else changes
    one_step, cut = run(history=1, **changes), run(history=5, max_prompt_tokens=90, **changes)
    assert 36 < metrics(cut)[0]["prompt_tokens"] < 90
    assert metrics(run(history=5, **changes))[0]["prompt_tokens"] > 90
    if "model" in changes:  # A tiny model's tokenizer depends on the text that it was made from.
        assert weights(cut) == weights(one_step)


def test_periodic_evaluations_are_in_the_metrics_and_change_nothing(run, baseline):
    folder = run(eval_every=2)
    assert "eval_success" not in metrics(folder)[0]
    assert metrics(folder)[1]["eval_success"] == evaluation(baseline)["success"]
    assert (folder / "episodes.jsonl").read_bytes() == (baseline / "episodes.jsonl").read_bytes()
    assert weights(folder) == weights(baseline)


@pytest.mark.parametrize("penalty", [{"eval_presence_penalty": 5.0}, {"eval_repetition_penalty": 5.0}], ids=str)
def test_penalties_act_in_the_evaluation_alone(run, penalty):
    plain, penalized = (run(replies="free", max_reply_tokens=8, eval_tasks=2, **more) for more in ({}, penalty))
    assert weights(penalized) == weights(plain)
    assert (penalized / "episodes.jsonl").read_bytes() != (plain / "episodes.jsonl").read_bytes()


def test_the_shares_of_warm_start_and_rl_are_recorded_apart(run, baseline):
    further = evaluation(run(model=str(baseline / "model"), warm_start_learning_rate=0.05))
    assert further["before_warm_start"].items() <= evaluation(baseline).items()
    assert further["before_rl"] != further["before_warm_start"]


@pytest.mark.slow
def test_free_text_learns_an_environment_that_has_only_an_expert(run):
    class Guided(Walk):
        def expert_action(self):
            return "forward"

    folder = run(
        make_env=lambda: TimeLimit(Guided(), 4),
        replies="free",
        max_reply_tokens=12,
        diversity_weight=0.0,
        tiny_width=32,
        warm_start_steps=10,
        warm_start_learning_rate=1e-2,
        iterations=25,
        learning_rate=1e-2,
        eval_tasks=30,
    )
    assert evaluation(folder)["before_rl"]["invalid_rate"] > 0.3
    assert evaluation(folder)["success"] > 0.9


def test_the_evaluation_has_its_own_temperature_and_size(run, baseline):
    cold = run(eval_temperature=1e-6, eval_tasks=5, eval_split=None, eval_env_kwargs={"max_steps": 1})
    assert weights(cold) == weights(baseline)
    assert (evaluation(cold)["tasks"], evaluation(cold)["held_out"], evaluation(cold)["mean_length"]) == (5, False, 1)
    assert all(episode == group.episodes[0] for group in read_groups(cold) for episode in group.episodes)


@pytest.mark.parametrize(
    ("changes", "estimator"),
    [
        ({}, tjpo),
        ({"functional": "determinantal"}, partial(tjpo, functional=Determinantal())),
        ({"gamma": 0.5, "normalize": "mean", "descriptor": "spatial"}, partial(tjpo, gamma=0.5, normalize="mean")),
        ({"diversity_weight": 0.0}, lambda rewards, anchors, _, **more: gigpo(rewards, anchors, **more)),
        ({"diversity_weight": 0.0, "base_advantage": "grpo"}, lambda rewards, *_, **more: grpo(rewards, **more)),
    ],
)
def test_the_trainers_advantage_is_the_public_estimators_with_penalties_too(run, changes, estimator):
    class Bumping(gymnasium.Wrapper):
        """Rejects the second move if it is to the left."""

        def reset(self, **arguments):
            self.moves = 0
            return super().reset(**arguments)

        def step(self, action):
            self.moves += 1
            *result, info = super().step(action)
            return *result, info | {"action_valid": (self.moves, action) != (2, "left"), "paid": result[1]}

    descriptor = gymnasium.make(SOKOBAN).get_wrapper_attr("descriptors")[changes.get("descriptor", "direction")]

    def advantage(group):
        episodes = group.episodes
        rewards = [[step.info["paid"] for step in episode.steps] for episode in episodes]
        penalties = [[0.0 if step.valid else 0.1 for step in episode.steps] for episode in episodes]
        boards = [[e.initial_observation] + [step.observation for step in e.steps[:-1]] for e in episodes]
        return estimator(rewards, boards, [descriptor(episode) for episode in episodes], penalties=penalties)

    changes = changes | {"make_env": lambda: Bumping(gymnasium.make(SOKOBAN, **SMALL.env_kwargs)), "eval_tasks": 1}
    folder = run(**changes)
    assert first_line(folder)["invalid_rate"] > 0
    assert weights(folder) == weights(run(advantage=advantage, **changes))


def credits_of(plays, *, on_routes, among_successes):
    group = Group(THREE_WAYS, [play(THREE_WAYS, commands) for commands in plays])
    describe = partial(describe_all, "direction", Direction())
    credit = DiversityCredit(
        functional=Pairwise(), among_successes=among_successes, describe_routes=describe if on_routes else None
    )
    return credit.score(group, describe(group.episodes))


@pytest.mark.parametrize(("on_routes", "among_successes"), [(True, False), (False, True), (True, True)])
def test_the_credit_on_routes_and_among_successes(on_routes, among_successes):
    usual, bump, other, lost = "left left up up", "down left left up up", "up left left up", "right right"
    credits = credits_of([usual, usual, bump, other, lost], on_routes=on_routes, among_successes=among_successes)
    assert (credits[2] == pytest.approx(credits[0])) == on_routes
    assert (credits[4] == 0) == among_successes
    if on_routes and among_successes:  # One outlier among four stands 1.5 deviations out, and the others -0.5.
        assert credits == pytest.approx([-0.5, -0.5, -0.5, 1.5, 0], abs=1e-4)


def test_an_episode_whose_route_has_no_valid_step_earns_no_credit():
    usual, other, stuck = "left left up up", "up left left up", "up down jump"
    credits = credits_of([usual, usual, usual, other, stuck], on_routes=True, among_successes=False)
    assert credits == pytest.approx([-0.5, -0.5, -0.5, 1.5, 0], abs=1e-4)


def test_the_evaluation_uses_the_descriptors_of_its_own_environment(run):
    folder = run(descriptor="spatial", eval_env_kwargs={"size": 8, "max_steps": 15}, iterations=0)
    assert len(evaluation(folder)["descriptors"]["spatial"]["labels"]) == 11 * 11


def test_an_episode_with_no_valid_step_earns_no_credit(run):
    class FirstCopyRejectsAll(Choices):
        made = 0
        descriptors = {"steps": lambda episode: [float(any(step.valid for step in episode.steps))]}  # noqa: RUF012
        descriptors["steps"].labels = ("any valid",)

        def reset(self, **kwargs):
            FirstCopyRejectsAll.made += 1
            self.rejects = self.made % 8 == 0
            return super().reset(**kwargs)

        def step(self, action):
            return self.text(), 0.0, False, False, self.info() | {"action_valid": not self.rejects}

    line = metrics(run(make_env=lambda: TimeLimit(FirstCopyRejectsAll(), 2), warm_start_steps=0, invalid_penalty=4.0))[
        0
    ]
    assert (line["invalid_rate"], line["mean_return"], line["diversity_advantage"]) == (1 / 8, -1, 0)


def test_rl_alone_learns_an_environment_that_offers_only_admissible_actions(run):
    folder = run(
        make_env=lambda: TimeLimit(Choices(), 4),
        warm_start_steps=0,
        diversity_weight=0.0,
        iterations=25,
        learning_rate=1e-2,
        eval_tasks=50,
    )
    assert evaluation(folder)["before_rl"]["success"] < 0.6
    assert evaluation(folder)["success"] > 0.95


@pytest.mark.slow
def test_the_warm_start_alone_learns_its_levels(run):
    folder = run(
        env_kwargs={"num_levels": 12},
        eval_split=None,
        tiny_layers=2,
        tiny_width=32,
        warm_start_tasks=60,
        warm_start_steps=200,
        warm_start_learning_rate=5e-3,
        iterations=0,
    )
    assert evaluation(folder)["success"] > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_env": Choices, "diversity_weight": 0.0}, r"needs the environment's expert_action\(\)"),
        ({"make_env": Walk, "diversity_weight": 0.0, "warm_start_steps": 0}, "admissible_actions"),
        ({"advantage": lambda group: [np.zeros(1)]}, "one finite number for each step"),
    ],
)
def test_a_feature_that_lacks_its_item_says_so(run, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(**arguments)


@pytest.mark.parametrize("changes", [{}, {"base_advantage": "grpo"}, {"no_action_cost": 0.1}], ids=str)
def test_a_group_of_unparsed_replies_has_no_advantage(run, changes):
    (line,) = metrics(
        run(replies="free", max_reply_tokens=1, warm_start_steps=0, iterations=1, eval_tasks=1, **changes)
    )
    assert (line["invalid_rate"], line["episode_advantage"], line.get("step_advantage", 0)) == (1, 0, 0)


def test_one_rejected_command_leaves_the_other_steps_of_a_lost_group_near_zero(run):
    class Fussy(Choices):
        def step(self, action):
            self.place += 1
            return self.text(), 0.0, False, False, self.info() | {"action_valid": self.place != 9 or action == "back"}

    changes = {"warm_start_steps": 0, "diversity_weight": 0.0, "normalize": "mean", "invalid_penalty": 1.0}
    (line,) = metrics(run(make_env=lambda: TimeLimit(Fussy(), 10), iterations=1, groups=1, eval_tasks=1, **changes))
    share = line["invalid_rate"]  # Of all steps, and ten times that of the ninth ones.
    assert 0 < share < 0.1
    assert line["episode_advantage"] == pytest.approx(2 * share * (1 - share))
    assert line["step_advantage"] == pytest.approx(2 * share * (1 - 10 * share))


def test_tasks_from_make_env_are_not_held_out_by_a_split_that_cannot_act(run, caplog):
    figures = evaluation(run(make_env=lambda: TimeLimit(Choices(), 2), warm_start_steps=0, iterations=0, eval_tasks=1))
    assert (figures["held_out"], figures["split"]) == (False, None)
    assert "eval_split and eval_env_kwargs do not act" in caplog.text


@pytest.mark.parametrize("part", ["", "model", "checkpoints/iteration-000002"])
def test_one_call_loads_a_runs_policy_with_its_prompt_and_decoding(run, part):
    folder = run(eval_temperature=0.3, history=1, max_prompt_tokens=60)
    agent, stored = load_agent(str(folder / part)), read_groups(folder)
    make_env = partial(gymnasium.make, SOKOBAN, split="test", **SMALL.env_kwargs)
    with GroupRunner(lambda: agent.wrap(make_env()), group_size=4) as runner:
        played = runner.collect(agent, [group.task_id for group in stored])
    ours, theirs = ([[s.action for s in e.steps] for g in groups for e in g.episodes] for groups in (played, stored))
    assert ours == theirs
