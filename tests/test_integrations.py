import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage

import trl_grpo
from tjpo_gym import InputError
from tjpo_gym.integrations import coverage_credit, episode_from_chat
from tjpo_gym.integrations.rllm import coverage_advantages
from tjpo_gym.integrations.trl import coverage_reward


def chat(*tools, fails=()):
    messages = [{"role": "user", "content": "Go."}]
    for number, tool in enumerate(tools):
        call = {"id": str(number), "type": "function", "function": {"name": tool, "arguments": "{}"}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append(
            {"role": "tool", "tool_call_id": str(number), "content": "Error: no" if tool in fails else "OK"}
        )
    return [*messages, {"role": "assistant", "content": f"Done after {len(tools)}."}]


def test_each_strategy_of_a_group_gets_the_same_total_in_units_of_the_reward():
    chats = [chat("map")] * 3 + [chat("ask", "walk"), chat("fly")]
    assert coverage_credit(chats, [10, 10, 10, 10, 0]) == pytest.approx([20 / 3] * 3 + [20, 0])


def test_padding_and_failed_calls_make_no_new_strategy_and_lower_the_credit():
    chats = [chat("map"), chat("map"), chat("wait", "map"), chat("ask", "map", fails=["ask"])]
    assert coverage_credit(chats, [1] * 4) == pytest.approx([1, 1, 0.75, 0.75])


def test_a_rare_strategy_that_pays_less_earns_nothing():
    assert coverage_credit([chat("map"), chat("map"), chat("guess")], [1, 1, 0.5]).tolist() == [1, 1, 0]
    assert coverage_credit([chat("map"), chat("map"), chat("guess")], [-1, -1, -5]).tolist() == [5, 5, 0]


def test_failures_and_missing_rewards_get_zero():
    assert coverage_credit([chat("a"), chat("b")], [0, 0]).tolist() == [0, 0]
    assert coverage_credit([chat("a"), chat("b"), chat("c")], [None, float("nan"), 1]).tolist() == [0, 0, 1]
    assert coverage_credit([], []).shape == (0,)


@pytest.mark.parametrize(("chats", "rewards"), [([chat("a")], []), (["text"], [1]), ([chat("a")], [float("inf")])])
def test_bad_input_is_named(chats, rewards):
    with pytest.raises(InputError):
        coverage_credit(chats, rewards)


def test_an_episode_has_a_step_for_each_reply():
    episode = episode_from_chat(chat("ask", "map", fails=["ask"]), 1.0)
    assert [(step.valid, step.reward) for step in episode.steps] == [(False, 0), (True, 0), (True, 1)]


def test_the_trl_reward_groups_by_prompt_and_takes_an_asynchronous_function():
    async def right(completions, **_):
        return [None if one == "?" else float(one != "no") for one in completions]

    paid = coverage_reward(right)(prompts=[*"pppp", *"qq"], completions=["a", "a", "b", "no", "a", "?"])
    assert paid == [1.75, 1.75, 2.5, 0, 2, None]


def test_the_rllm_estimator_reads_whole_and_rewritten_histories():
    def trajectory(*chats):
        return SimpleNamespace(steps=[SimpleNamespace(chat_completions=one) for one in chats])

    whole = chat("map")
    rewritten = [{"role": "system", "content": "Sum up."}, *whole[1:]]
    group = SimpleNamespace(
        trajectories=[trajectory(whole[:2], whole), trajectory(whole[:2], rewritten), trajectory(chat("ask"))]
    )
    config = SimpleNamespace(norm_adv_by_std_in_grpo=False)
    (advantages,), _ = coverage_advantages(rewards=[np.ones(3)], algorithm_config=config, traj_groups=[group])
    assert advantages == pytest.approx([-0.25, -0.25, 0.5])


SPREAD = """
import json, os, sys, trl_grpo
from tjpo_gym.integrations.trl import coverage_reward

def short(completions, **_):
    return [float(len(one) < 2) for one in completions]

credited = coverage_reward(short)

def recorded(prompts, completions, **more):
    paid = credited(prompts=prompts, completions=completions, **more)
    with open(f"rank-{os.environ['RANK']}.json", "w") as file:
        json.dump(list(zip(prompts, completions, paid)), file)
    return paid

half = {"num_generations": 32, "per_device_train_batch_size": 16, "max_completion_length": 1}
trl_grpo.make_trainer(recorded, 0, 1, "out", **half).train()
"""


@pytest.mark.slow
def test_a_group_that_a_real_trainer_spreads_over_two_processes_is_credited_as_one(tmp_path, monkeypatch):
    (tmp_path / "spread.py").write_text(SPREAD)
    monkeypatch.setenv("PYTHONPATH", str(Path(trl_grpo.__file__).parent))
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", "spread.py"], cwd=tmp_path, check=True)
    rows = [row for rank in (0, 1) for row in json.loads((tmp_path / f"rank-{rank}.json").read_bytes())]
    assert (len(rows), len({prompt for prompt, _, _ in rows})) == (32, 1)
    won = [reply for _, reply, _ in rows if len(reply) < 2]
    assert len(set(won)) < len(won)
    expected = [1 + len(won) / len(set(won)) / won.count(reply) if reply in won else 0 for _, reply, _ in rows]
    assert [paid for *_, paid in rows] == pytest.approx(expected)


@pytest.mark.slow
def test_the_credit_keeps_more_answers_than_plain_grpo():
    means = trl_grpo.main(trl_grpo.Options(seeds=(0,), steps=200))
    assert means["with the credit"]["strategies"] > 1.5 * means["GRPO"]["strategies"] > 1


def test_where_the_best_reward_is_zero_the_credit_goes_to_it():
    assert coverage_credit(list(map(chat, "abccd")), [0, 0, -1, -1, -1]).tolist() == [1, 1, 0, 0, 0]


def test_calls_in_the_prompt_are_no_part_of_a_strategy_and_the_clients_messages_are_read():
    prompt = [*chat("example"), {"role": "user", "content": "Again."}]
    chats = [[*prompt, ChatCompletionMessage(role="assistant", content=text)] for text in "aab"]
    assert coverage_credit(chats, [1, 1, 1]).tolist() == [0.75, 0.75, 1.5]
