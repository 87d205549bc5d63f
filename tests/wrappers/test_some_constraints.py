import pytest

import desk
import households
from tjpo_gym import GroupRunner
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.sft import gather_demonstrations
from tjpo_gym.rollout.players import Expert, ExpertActions

HELPDESK = {"env": "tjpo_gym/Helpdesk-v0", "prompt": "{observation}", "request_rate": 0.25}


def expert_episodes(count, noise=0.0, **settings):
    environments = Environments(TrainConfig(**settings), None, None)
    with GroupRunner(lambda: environments.for_warm_start(ExpertActions), group_size=1) as runner:
        return [group.episodes[0] for group in runner.collect(Expert(noise=noise), range(count))]


def test_that_share_of_tasks_has_a_request_and_the_cases_plan_obeys_it():
    episodes = expert_episodes(200, **HELPDESK)
    asked = [episode for episode in episodes if "Do not use" in episode.initial_observation]
    assert 35 < len(asked) < 65
    assert all(episode.success for episode in episodes)
    assert not any(
        f'"{episode.initial_info["blocked"]}"' in step.command for episode in asked for step in episode.steps
    )


def apple_on_the_desk_and_in_a_cabinet(folder, expert):
    kind = "pick_heat_then_place_in_recep"
    game = households.game(kind, moved={"apple 1": ["desk 1"], "apple 2": ["cabinet 2"]})
    households.write(folder, game, f"{kind}-Home/trial_1")
    return {"data_dir": str(folder), "expert": expert}


@pytest.mark.parametrize("expert", ["random", "fixed"])
def test_alfworlds_expert_searches_around_the_forbidden_places(tmp_path, expert):
    arguments = apple_on_the_desk_and_in_a_cabinet(tmp_path, expert)
    episodes = expert_episodes(30, env=households.ALFWORLD, env_kwargs=arguments, request_rate=1)
    played = {(e.initial_info["blocked"], " ".join(step.command for step in e.steps)) for e in episodes}
    assert all(episode.success for episode in episodes)
    assert not any(f"go to {blocked}" in commands for blocked, commands in played)
    assert (len(played) == 2) == (expert == "fixed")

    noisy = expert_episodes(30, noise=0.5, env=households.ALFWORLD, env_kwargs=arguments, request_rate=1)
    assert sum(len(episode.steps) for episode in noisy) > 1.5 * sum(len(episode.steps) for episode in episodes)
    assert not any(episode.steps[-1].info["violated"] for episode in noisy)


def test_the_warm_start_repeats_just_the_turns_that_a_request_changes(tmp_path):
    settings = {"env": households.ALFWORLD, "env_kwargs": apple_on_the_desk_and_in_a_cabinet(tmp_path, "fixed")}
    settings |= {"prompt": "{info[notes]}", "warm_start_steps": 1, "warm_start_tasks": 20, "warm_start_noise": 0}
    (unasked,) = expert_episodes(1, **settings)
    assert [step.command for step in unasked.steps[5:7]] == ["open microwave 1", "go to cabinet 2"]

    config = TrainConfig(**settings, request_rate=1)
    environments = Environments(config, None, None)
    examples = gather_demonstrations(config, environments).examples
    repeated = {(one.prompt.splitlines()[-1], one.target) for one in examples if one.repeats > 1}
    assert repeated == {("Here microwave 1", "go to desk 1")}


@pytest.mark.parametrize("in_rl", [True, False])
def test_rl_may_do_without_them_and_the_evaluation_never_has_them(in_rl):
    config = TrainConfig(**HELPDESK, requests_in_rl=in_rl, warm_start_steps=1, warm_start_tasks=30, ways=3)
    environments = Environments(config, None, None)
    envs = environments.for_training(), environments.for_evaluation()
    assert [any("Do not" in env.reset(seed=seed)[0] for seed in range(30)) for env in envs] == [in_rl, False]
    prompts = [example.prompt for example in gather_demonstrations(config, environments).examples]
    assert any("Do not" in prompt for prompt in prompts)
    assert {prompt.splitlines()[-1][:5] for prompt in prompts} == {"Way 0", "Way 1", "Way 2"}


def test_alfworlds_expert_meets_an_outage_once_and_the_prompt_then_shows_it(tmp_path):
    settings = {"env": households.ALFWORLD, "env_kwargs": apple_on_the_desk_and_in_a_cabinet(tmp_path, "fixed")}
    episodes = expert_episodes(20, **settings, prompt="{info[notes]}", outage_rate=1)
    refused = [[step for step in episode.steps if not step.valid] for episode in episodes]
    assert all(episode.success for episode in episodes)
    assert set(map(len, refused)) == {1}
    assert all(step.observation.endswith(f"Rejected: {step.command}") for steps in refused for step in steps)


def test_a_dataset_without_tools_has_nothing_to_forbid():
    with pytest.raises(ValueError, match="this dataset has none"):
        Environments(TrainConfig(request_rate=0.5, dataset=desk.ROWS, reward=desk.score), None, None)
