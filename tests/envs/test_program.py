"""A program as an environment, with scripted replies in place of a model."""

import asyncio
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import gymnasium
import openai
import pytest

import programs
from desk import call
from programs import ROWS, TOOLS, client, one_request
from tjpo_gym import GroupRunner, InputError, InterventionCase, Reply
from tjpo_gym.agents import TrainConfig
from tjpo_gym.agents.agent import Avoiding
from tjpo_gym.agents.wrapping import wrap
from tjpo_gym.errors import WorkerError
from tjpo_gym.metrics import reward_metrics
from tjpo_gym.probing.dry_run import DryRun
from tjpo_gym.strategies import label_groups
from tjpo_gym.wrappers.interventions import Constraint, Disruption

CONFIG = TrainConfig(context="messages", reply_format="tool-calls", replies="free")
LOCATE, PHONE = (call(tool, name="Ada") for tool in ("locate", "phone"))
NO_LOCATE = InterventionCase(
    task_id="row 1", blocked="locate", request="Do not use locate.", commands=frozenset(["locate"]), plan=()
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(program=programs.bare, around=lambda env: env, config=CONFIG, **arguments):
    arguments = {"data": ROWS[:1], "split": "all", "reward": programs.correct} | arguments
    return wrap(around(gymnasium.make("tjpo_gym/Dataset-v0", program=program, **arguments)), config, None)


def play(scripts, *arguments, **options):
    """Play one group, in which each episode gives the replies of its script."""
    left = {}
    unused = iter(scripts)

    def policy(turns):
        return [Reply(next(left.get(t.rng) or left.setdefault(t.rng, iter(next(unused))))) for t in turns]

    with GroupRunner(lambda: make(*arguments, **options), group_size=len(scripts)) as runner:
        return runner.collect(policy, [0])[0]


def contents(chat):
    return [message.content or [one.name for one in message.tool_calls] for message in chat.messages]


def tools_run():
    return Path("notes.txt").read_text().split() if Path("notes.txt").exists() else []


def test_calls_results_rewards_and_strategies_are_read_from_the_messages():
    wrong = call("locate", name="Zed")
    group = play([[LOCATE, "Lima"], [wrong, PHONE, "Lima"], [LOCATE, "Oslo"]])
    assert [episode.success for episode in group.episodes] == [True, True, False]
    steps = group.episodes[1].steps
    assert [(step.valid, step.info["raw_observation"]) for step in steps[:2]] == [
        (False, "Error: no such customer"),
        (True, "Lima"),
    ]
    assert [step.reward for step in steps] == [-0.1, 0, 1]
    assert [label.won_by for label in label_groups([group])[0]] == ["locate", "phone", None]


def test_two_episodes_that_say_the_same_have_one_prompt_although_their_ids_differ():
    first, second = (episode.steps[0] for episode in play([[LOCATE, "Lima"]] * 2).episodes)
    ids = [step.info["chat_request"].messages[1].tool_calls[0].id for step in (first, second)]
    assert ids[0] != ids[1]
    assert first.observation == second.observation
    assert first.info["anchor"] == second.info["anchor"]


def test_several_calls_of_one_reply_each_get_their_result():
    both = "".join(f"<tool_call>{one}</tool_call>" for one in (call("locate", name="Zed"), PHONE))
    (episode,) = play([[both, "Lima"]]).episodes
    assert [(one.observation, one.valid) for one in episode.steps[0].results] == [
        ("Error: no such customer", False),
        ("Lima", True),
    ]


def test_a_program_may_print_the_time_rewrite_its_history_and_ask_in_parallel():
    def program(task, base_url, api_key):
        with ThreadPoolExecutor(3) as pool:
            drafts = list(pool.map(lambda _: one_request(task, base_url, api_key), range(3)))
        summary = " ".join(sorted(one.choices[0].message.content for one in drafts))
        return one_request({"prompt": summary}, base_url, api_key).choices[0].message.content

    for episode in play([["c", "a", "b", "Lima"]] * 2, program).episodes:
        assert episode.success
        assert contents(episode.steps[2].observation)[0].startswith("a b c It is")


def test_each_of_n_choices_is_a_step():
    def program(task, base_url, api_key):
        return max(one.message.content for one in one_request(task, base_url, api_key, n=3).choices)

    (episode,) = play([["Bern", "Lima", "Cork"]], program).episodes
    assert (len(episode.steps), episode.success) == (3, True)


def test_an_asynchronous_program_returns_its_own_reward_and_needs_no_prompt_column():
    async def program(task, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as api:
            said = await api.chat.completions.create(model="x", messages=[{"role": "user", "content": "Guess."}])
        return {"right": task["size"], "unknown": None}.get(said.choices[0].message.content, False)

    group = play([["right"], ["wrong"], ["unknown"]], program, reward=None, data=[{"size": 2}])
    assert [(episode.steps[-1].reward, episode.success) for episode in group.episodes] == [(2, True), (0, False)]
    assert group.unscored == 1


def test_a_program_that_never_stops_asking_is_cut_and_gains_nothing_by_it():
    def program(task, base_url, api_key):
        while one_request(task, base_url, api_key).choices[0].message.content != "stop":
            pass
        return -5.0

    group = play([["stop"], ["more"] * 3], program, reward=None, max_steps=3)
    assert [(len(episode.steps), episode.steps[-1].reward) for episode in group.episodes] == [(1, -5), (3, -5)]


@pytest.mark.parametrize("tries", [None, 1])
def test_a_call_that_is_down_never_reaches_the_program_and_the_model_remembers_it(tries):
    both = "".join(f"<tool_call>{one}</tool_call>" for one in (PHONE, LOCATE))
    down = lambda env: Disruption(env, cases=[NO_LOCATE], refusal="Down.", tries=tries)  # noqa: E731
    (episode,) = play([[both, PHONE, "Lima"]], around=down).episodes
    assert tools_run() == ["phone"]
    assert contents(episode.steps[1].observation) == [
        *(ROWS[0]["prompt"], ["phone", "locate"], "Not run, since another call failed.", "Down."),
        *(["phone"], "Lima"),
    ]
    assert episode.success


def test_a_constraint_is_in_each_prompt_and_decides_the_success():
    group = play([[PHONE, "Lima"], [LOCATE, "Lima"]], around=lambda env: Constraint(env, cases=[NO_LOCATE]))
    assert [episode.success for episode in group.episodes] == [True, False]
    assert contents(group.episodes[0].steps[0].observation)[0] == f"{ROWS[0]['prompt']} Do not use locate."


def test_no_tool_runs_in_a_dry_run_or_beside_one_that_is_avoided():
    both = "".join(f"<tool_call>{one}</tool_call>" for one in (PHONE, LOCATE))
    play([[LOCATE, PHONE, "Lima"]], around=DryRun)
    with gymnasium.make("tjpo_gym/Dataset-v0", program=programs.bare, data=ROWS[:1], split="all", reward=len_of) as env:
        wrapped = wrap(Avoiding(env, "locate"), CONFIG, None)
        wrapped.reset(seed=0)
        assert wrapped.step(both)[3]
    assert tools_run() == []


def len_of(completions):
    return list(map(len, completions))


def test_a_crash_that_the_reply_caused_loses_the_episode_and_any_other_is_an_error():
    def program(task, base_url, api_key):
        (made,) = one_request(task, base_url, api_key, tools=TOOLS).choices[0].message.tool_calls
        return {"locate": programs.locate}[made.function.name](**json.loads(made.function.arguments))

    group = play([[LOCATE], [call("guess")], [call("locate", name="Ada", age=3)]], program)
    assert [episode.success for episode in group.episodes] == [True, False, False]
    assert [episode.steps[-1].info.get("program_error", "")[:8] for episode in group.episodes] == [
        "",
        "KeyError",
        "TypeErro",
    ]
    assert reward_metrics([group])["program_error_rate"] == pytest.approx(2 / 3)
    with pytest.raises(KeyError, match="The program program raised this on task 'row 1'"):
        play([[PHONE]], program)


def spin(*arguments):
    while True:
        pass


async def sleep(*arguments):
    await asyncio.sleep(600)


@pytest.mark.parametrize(
    ("program", "kind", "text"),
    [
        (lambda *_: "Lima", InputError, "returned for task 'row 1' without calling the model"),
        (lambda *_: sys.exit(0), WorkerError, r"on task 'row 1', ended by SystemExit\(0\)"),
        (spin, WorkerError, "spin ran for 0.3 seconds on task 'row 1' without calling the model"),
        (sleep, WorkerError, "sleep ran for 0.3 seconds on task 'row 1'"),
        (lambda task: "", InputError, r"must take \(task, base_url, api_key\)"),
    ],
)
def test_a_program_that_fails_is_named_with_its_task_and_leaves_no_thread(program, kind, text):
    before = set(threading.enumerate())
    with pytest.raises(kind, match=text):
        play([["Lima"]], program, tool_timeout=0.3 if program in (spin, sleep) else 60)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_an_answer_needs_a_reward_function():
    with pytest.raises(InputError, match="returned 'Lima'; return the reward as a finite number, or score"):
        play([["Lima"]], reward=None)


def test_a_leaked_thread_is_named_and_counted(caplog):
    release = threading.Event()

    def leaking(task, base_url, api_key):
        threading.Thread(target=release.wait, name="poller").start()
        return programs.bare(task, base_url, api_key)

    try:
        group = play([["Lima"]] * 2, leaking)
    finally:
        release.set()
    assert [episode.steps[-1].info["leaked_threads"] for episode in group.episodes] == [1, 1]
    assert caplog.text.count("the program leaking, on task 'row 1', left the thread 'poller' running") == 1


def test_each_episode_has_a_key_that_ends_with_it_and_the_port_closes():
    given = []

    def program(task, base_url, api_key):
        given.append((base_url, api_key))
        return programs.bare(task, base_url, api_key)

    with make(program) as env:
        env.reset(seed=0)
        env.step("Lima")
        env.reset(seed=0)
        (url, old), (_, new) = given
        assert old != new
        assert url.startswith("http://127.0.0.1:")
        assert [model.id for model in client(url, new).models.list()] == ["agent"]
        with pytest.raises(openai.AuthenticationError):
            one_request(ROWS[0], url, old)
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(url.split(":")[2].removesuffix("/v1"))))


def test_a_client_that_times_out_and_asks_again_gets_the_reply_that_is_trained():
    timed_out = threading.Event()

    def impatient(task, base_url, api_key):
        ask = {"model": "x", "messages": [{"role": "user", "content": "Where?"}]}
        try:
            client(base_url, api_key, timeout=2, max_retries=0).chat.completions.create(**ask)
        except openai.APITimeoutError:
            timed_out.set()
        return client(base_url, api_key).chat.completions.create(**ask).choices[0].message.content

    with make(impatient) as env:
        env.reset(seed=0)
        assert timed_out.wait(60)
        while not env.unwrapped._pending.is_over:
            time.sleep(0.01)
        assert env.step("Lima")[1:3] == (1, True)


def test_no_episode_waits_for_anothers_slow_tool():
    """One program's tool returns only when the other has finished, for which that one needs two more replies."""
    finished = threading.Event()

    def program(task, base_url, api_key):
        if one_request(task, base_url, api_key).choices[0].message.content == "slow":
            return float(finished.wait(60))
        one_request(task, base_url, api_key)
        one_request(task, base_url, api_key)
        finished.set()
        return 1.0

    replies = iter(["slow", "quick", "on", "on"])
    with GroupRunner(lambda: make(program, reward=None), group_size=2, threads=2) as runner:
        (group,) = runner.collect(lambda turns: [Reply(next(replies)) for _ in turns], [0])
    assert [episode.success for episode in group.episodes] == [True, True]


def test_a_bad_reply_among_several_is_blamed_and_another_requests_text_is_no_result():
    def program(task, base_url, api_key):
        asked = [one_request({"prompt": "Error: full."}, base_url, api_key, tools=TOOLS) for _ in range(2)]
        calls = [one.choices[0].message.tool_calls[0] for one in asked]
        return [programs.locate(**json.loads(one.function.arguments)) for one in calls][-1]

    good, bad = play([[LOCATE, LOCATE], [call("locate", city="Lima"), LOCATE]], program).episodes
    assert [step.reward for step in good.steps] == [0, 1]
    assert bad.steps[-1].info["program_error"].startswith("TypeError")


def test_a_refusal_that_the_program_swallows_is_named():
    def careless(task, base_url, api_key):
        with suppress(openai.OpenAIError):
            one_request(task, base_url, api_key, response_format={"type": "json_object"})

    with pytest.raises(InputError, match="its request was refused: This server cannot honour `response_format`"):
        play([["Lima"]], careless)
