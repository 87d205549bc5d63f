"""Whatever a tool does, the model gets a result and the episode goes on."""

import asyncio
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from desk import call, make, started
from tjpo_gym import GroupRunner, Reply
from tjpo_gym.wrappers import ParseAction

ENDLESS_QUERY = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x FROM c) SELECT count(*) FROM c"


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


def run(code: str):
    """Run Python code, and give its `result`."""
    names = dict(globals())
    exec(f"import re, sys, threading\n{code}", names)
    return names.get("result")


async def run_later(code: str):
    value = run(code)
    return await value if asyncio.iscoroutine(value) else value


def results_of(tool, code, *, in_thread, **options):
    """Call a tool with this code, and then once more with harmless code."""

    def play():
        env = started(tools=[tool], **options)
        steps = [env.step(call(tool.__name__, code=text)) for text in (code, "result = 'fine'")]
        return [(observation, info["action_valid"]) for observation, *_, info in steps]

    if not in_thread:
        return play()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(play).result()


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("tool", [run, run_later])
@pytest.mark.parametrize(
    "code",
    [
        "sys.exit(0)",
        "raise KeyboardInterrupt",
        "raise GeneratorExit",
        "raise asyncio.CancelledError",
        "raise Unprintable",
        "result = Unprintable()",
        "result = []; result.append(result)",
        "result = 10 ** 5000",
        "result = iter(int, 1)",
    ],
)
def test_any_failure_is_an_error_for_the_model(tool, code, in_thread):
    (text, valid), after = results_of(tool, code, in_thread=in_thread)
    assert (text.startswith("Error: "), valid, after) == (True, False, ("fine", True))


@pytest.mark.parametrize(
    ("code", "text"),
    [("result = {(1, 2): 3}", "{(1, 2): 3}"), ("pass", "null"), ("result = [b'a', {1}]", '["b\'a\'", "{1}"]')],
)
def test_a_value_that_json_lacks_is_still_a_result(code, text):
    assert results_of(run, code, in_thread=False)[0] == (text, True)


@pytest.mark.parametrize(
    ("tool", "code", "in_thread"),
    [
        (run, "threading.Event().wait()", False),
        (run, "threading.Event().wait()", True),
        (run, "while True: pass", False),
        (run, "while True: pass", True),
        (run, "re.match('(a+)+b', 'a' * 99)", False),
        (run, "try: time.sleep(999)\nexcept BaseException: time.sleep(999)", False),
        (run, "while True:\n  try: time.sleep(999)\n  except: pass", False),
        (run, "sqlite3.connect(':memory:').execute(ENDLESS_QUERY)", False),
        (run_later, "result = asyncio.sleep(999)", False),
        (run_later, "threading.Event().wait()", False),
    ],
)
def test_a_tool_that_hangs_gives_an_error(tool, code, in_thread):
    env_results = results_of(tool, code, in_thread=in_thread, tool_timeout=1)
    assert env_results == [(f"Error: TimeoutError: {tool.__name__} did not answer in time.", False), ("fine", True)]


def test_the_calls_of_one_reply_share_the_time():
    env = ParseAction(make(tools=[run], tool_timeout=0.1), reply_format="tool-calls")
    env.reset(seed=0)
    reply = "".join(f"<tool_call>{call('run', code=code)}</tool_call>" for code in ("time.sleep(99)", "pass"))
    assert env.step(reply)[0].endswith("the calls before this one took all the time.")


def test_a_tool_runs_in_the_thread_of_its_connection():
    connection = sqlite3.connect(":memory:")

    def ask(query: str) -> list:
        return connection.execute(query).fetchall()

    assert started(tools=[ask]).step(call("ask", query="SELECT 7"))[0] == "[[7]]"
    connection.close()


def test_ctrl_c_during_a_call_still_stops_the_program():
    def wait() -> None:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(99)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        started(tools=[wait]).step(call("wait"))
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_forked_worker_runs_asynchronous_tools_after_its_parent_has():
    for workers in (0, 1):
        with GroupRunner(lambda: make(tools=[run_later], max_steps=1), group_size=1, workers=workers) as runner:
            (group,) = runner.collect(lambda turns: [Reply(call("run_later", code="result = 7"))], [0])
        assert group.episodes[0].steps[0].observation == "7"
