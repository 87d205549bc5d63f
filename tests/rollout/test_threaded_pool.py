import concurrent.futures
import threading
from dataclasses import astuple
from types import SimpleNamespace

import pytest
from gymnasium.wrappers import TimeLimit

from support import Walk
from tjpo_gym import GroupRunner, Reply
from tjpo_gym.errors import WorkerError
from tjpo_gym.rollout import threaded_pool


def wander(turns):
    return [Reply(str(turn.rng.choice(["forward", "back"]))) for turn in turns]


def collect(make_env, **options):
    with GroupRunner(lambda: TimeLimit(make_env(), 3), group_size=8, **options) as runner:
        return [[astuple(episode) for episode in group.episodes] for group in runner.collect(wander, range(4))]


class Cliff(Walk):
    """Fails two steps back."""

    def step(self, action):
        result = super().step(action)
        if self.place == -2:
            self.fail()
        return result

    def fail(self):
        raise ConnectionError("lost")


def survivors():
    return [[e for e in group if not any("at -2" in step[0] for step in e[3])] for group in collect(Walk)]


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 5}, {"threads": 16, "workers": 2}])
def test_threads_change_no_episode(options):
    assert collect(Walk, **options) == collect(Walk)


def test_environments_are_reset_at_once_and_each_stays_in_its_thread():
    barrier, threads = threading.Barrier(32, timeout=60), []

    class Meeting(Walk):
        def __init__(self):
            threads.append(seen := {threading.get_ident()})
            self.note = lambda: seen.add(threading.get_ident())

        def reset(self, **kwargs):
            barrier.wait()
            return super().reset(**kwargs)

        def text(self):
            self.note()
            return super().text()

        def close(self):
            self.note()

    collect(Meeting, threads=32)
    assert list(map(len, threads)) == [1] * 32


@pytest.mark.parametrize("options", [{}, {"threads": 8}, {"workers": 1}])
def test_a_failed_episode_is_dropped_and_the_others_are_as_they_were(options, caplog):
    expected = survivors()
    assert 16 < sum(map(len, expected)) < 32
    assert collect(Cliff, max_error_rate=0.5, **options) == expected
    assert caplog.text.count("an episode was dropped after ConnectionError('lost') This happened at step 2") == 1


def test_past_the_rate_the_error_is_raised():
    failed = 32 - sum(map(len, survivors()))
    collect(Cliff, max_error_rate=failed / 32)
    with pytest.raises(ConnectionError, match=f"{failed} of 32 episodes have failed"):
        collect(Cliff, max_error_rate=(failed - 1) / 32)
    with pytest.raises(ConnectionError, match="This happened at step 2"):
        collect(Cliff, threads=4)


def test_an_environment_that_hangs_is_left_behind(monkeypatch):
    clock = SimpleNamespace(now=0.0, hanging=[])
    release = threading.Event()

    def wait(futures, seconds, *how):
        """Let time pass only once every healthy call has ended, however busy the machine is."""
        while not (result := concurrent.futures.wait(futures, 0.01, *how)).done:
            if not how:  # The pool is closing.
                break
            if len(futures) <= len(clock.hanging):
                clock.now += 600
                clock.hanging.clear()
                break
        return result

    class Hanging(Cliff):
        def fail(self):
            clock.hanging.append(self)
            release.wait(600)

    monkeypatch.setattr(threaded_pool, "wait", wait)
    monkeypatch.setattr(threaded_pool, "time", SimpleNamespace(monotonic=lambda: clock.now))
    try:
        assert collect(Hanging, threads=32, max_error_rate=0.5) == survivors()
        with pytest.raises(WorkerError, match="hung for 600 seconds at step 2"):
            collect(Hanging, threads=32)
    finally:
        release.set()
