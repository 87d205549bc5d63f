"""The benchmark is fair only if its sides do the same job. Nothing here is timed."""

import json
from dataclasses import replace

import gpu
import pytest

import throughput
from baselines import PlainLoop, Trl
from replay import Ours


@pytest.mark.parametrize("key", ["sokoban_vs_plain", "alfworld_vs_plain", "vs_trl", "tools_vs_trl", "long_vs_trl"])
@pytest.mark.slow
def test_both_sides_play_the_same_valid_episodes_and_get_the_same_gradient(key, homes, monkeypatch):
    if is_trl := key.endswith("trl"):
        pytest.importorskip("trl")
    monkeypatch.setenv("ALFWORLD_DATA", str(homes))
    config = throughput.workloads(throughput.Options(quick=True, device="cpu", model="random-small"))[key]
    config = replace(config, eval_split=None, learning_rate=1e-3, minibatch_size=None if is_trl else 12)
    config = replace(config, max_reply_tokens=min(config.max_reply_tokens, 170))
    ours, theirs = (side(*throughput.load(config), config) for side in (Ours, Trl if is_trl else PlainLoop))

    for start in (0, config.groups):
        tasks = range(start, start + config.groups)
        (our_groups, our_norm), (their_groups, their_norm) = ours.iterate(tasks), theirs.iterate(tasks)
        ours_said, theirs_said = (
            [step.action for group in groups for episode in group.episodes for step in episode.steps]
            for groups in (our_groups, their_groups)
        )
        assert ours_said == theirs_said
        assert all(step.command for group in our_groups for episode in group.episodes for step in episode.steps)
        assert our_norm == pytest.approx(their_norm, rel=5e-3)
        assert our_norm > 0.01


@pytest.mark.slow
def test_the_gpu_benchmark_passes_its_checks_small_on_a_cpu(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    gpu.main(gpu.Options(device="cpu"))
    results = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert results["preset"] == "sokoban-llm"
    assert 0 < results["sampler_gap"] < 0.05
    assert results["whole_seconds"] > results["rollout_seconds"] > 0


def test_the_share_of_distinct_tokens():
    from tjpo_gym.agents.policy.free_text import FreeTextReply

    choices = [
        FreeTextReply((1, 2), (3,)),
        FreeTextReply((1, 2), (4,)),
        FreeTextReply((1, 2), (3,)),
        FreeTextReply((2,), (2, 3)),
    ]
    assert throughput.distinct_share(choices) == 7 / 12
