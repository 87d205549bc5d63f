"""The benchmark is fair only if its sides do the same job. Nothing here is timed."""

from dataclasses import replace

import pytest

import throughput
from baselines import PlainLoop, Trl
from plain import LLAMA_SHAPE
from replay import Ours


@pytest.mark.parametrize("key", ["sokoban_vs_plain", "alfworld_vs_plain", "vs_trl"])
@pytest.mark.slow
def test_both_sides_play_the_same_valid_episodes_and_get_the_same_gradient(key, homes, monkeypatch):
    if key == "vs_trl":
        pytest.importorskip("trl")
    monkeypatch.setenv("ALFWORLD_DATA", str(homes))
    monkeypatch.setattr(throughput, "QWEN_SHAPE", LLAMA_SHAPE | {"vocab_size": 900})
    config = throughput.workloads(throughput.Options(quick=True, device="cpu"))[key]
    config = replace(config, eval_split=None, learning_rate=1e-3, minibatch_size=None if key == "vs_trl" else 12)
    ours = Ours(*throughput.random_qwen(config), config)
    arguments = (*throughput.random_qwen(config), config)
    theirs = Trl(*arguments) if key == "vs_trl" else PlainLoop(*arguments, pass_tokens=600)

    for start in (0, config.groups):
        tasks = range(start, start + config.groups)
        (our_groups, our_norm), (their_groups, their_norm) = ours.iterate(tasks), theirs.iterate(tasks)
        ours_said, theirs_said = (
            [step.action for group in groups for episode in group.episodes for step in episode.steps]
            for groups in (our_groups, their_groups)
        )
        assert ours_said == theirs_said
        assert all(reply.endswith("</action>") for reply in ours_said)
        assert our_norm == pytest.approx(their_norm, rel=5e-3)
        assert our_norm > 0.01


def test_the_share_of_distinct_tokens():
    from tjpo_gym.agents.policy.free_text import FreeTextReply

    choices = [
        FreeTextReply((1, 2), (3,)),
        FreeTextReply((1, 2), (4,)),
        FreeTextReply((1, 2), (3,)),
        FreeTextReply((2,), (2, 3)),
    ]
    assert throughput.distinct_share(choices) == 7 / 12
