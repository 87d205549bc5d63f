from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from plain import ARCHITECTURES, COMMANDS, PROMPTS, random_model, take_gradient, token_scores
from tjpo_gym import Turn
from tjpo_gym.agents.policy import Choice, LanguagePolicy
from tjpo_gym.agents.trie import Trie


def turns(prompt, count=1, commands=COMMANDS):
    return [Turn(prompt, {"admissible_actions": commands}, np.random.default_rng(seed)) for seed in range(count)]


def watch_passes(model):
    shapes = []
    model.register_forward_pre_hook(lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True)
    return shapes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_and_gradients_equal_the_plain_ones(architecture):
    policy = LanguagePolicy(*random_model(architecture), temperature=0.7)
    cases = [(p, commands, r) for p in PROMPTS for commands in (COMMANDS, COMMANDS[2:]) for r in range(len(commands))]
    (scores,) = policy.score([Choice(policy.encode(p), policy.trie(commands), r) for p, commands, r in cases])
    scores.log_probs.sum().backward()
    gradient = take_gradient(policy.model)

    ordered = [cases[index] for index in scores.indices]
    plain = [
        s for p, commands, r in ordered for s in token_scores(policy, p, commands, f"<action>{commands[r]}</action>")
    ]
    log_probs, entropies = map(torch.stack, zip(*plain, strict=True))
    log_probs.sum().backward()
    assert sorted(scores.indices) == list(range(len(cases)))
    torch.testing.assert_close(scores.log_probs, log_probs, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropies, entropies, atol=1e-4, rtol=0)
    assert (gradient - take_gradient(policy.model)).norm() < 1e-4 * gradient.norm()


def test_replies_are_drawn_with_their_plain_probabilities():
    policy = LanguagePolicy(*random_model(), temperature=2.5)
    replies = policy.sampler()(turns(PROMPTS[0], 5000))
    counts = Counter(reply.text for reply in replies)
    assert set(counts) == {f"<action>{command}</action>" for command in COMMANDS}
    plain = {text: [s.item() for s, _ in token_scores(policy, PROMPTS[0], COMMANDS, text)] for text in counts}
    probabilities = np.exp([sum(plain[text]) for text in counts])
    assert probabilities.sum() == pytest.approx(1)
    assert chisquare(list(counts.values()), 5000 * probabilities / probabilities.sum()).pvalue > 0.001
    for reply in replies[:50]:
        assert reply.extra.log_probs == pytest.approx(plain[reply.text], abs=1e-5)


def test_a_reply_does_not_depend_on_the_rest_of_the_batch():
    policy = LanguagePolicy(*random_model(), temperature=2.5)
    alone = policy.sampler()(turns(PROMPTS[0], 20))
    together = policy.sampler()(turns(PROMPTS[1], 3) + turns(PROMPTS[0], 20))[3:]
    assert [reply.text for reply in alone] == [reply.text for reply in together]


def test_each_distinct_prompt_is_run_once():
    policy = LanguagePolicy(*random_model())
    shapes, sampler = watch_passes(policy.model), policy.sampler()
    sampler(turns(PROMPTS[0], 8) + turns(PROMPTS[1], 8))
    sampler(turns(PROMPTS[1], 8) + turns(PROMPTS[2], 8))
    assert [rows for rows, _ in shapes] == [2, 1]


def test_a_lone_command_needs_no_model():
    policy = LanguagePolicy(*random_model())
    shapes = watch_passes(policy.model)
    (reply,) = policy.sampler()(turns(PROMPTS[0], commands=("look", "look")))
    assert (reply.text, reply.extra.log_probs, shapes) == ("<action>look</action>", (), [])


def test_passes_keep_to_the_token_budget():
    policy = LanguagePolicy(*random_model(), token_budget=60)
    shapes = watch_passes(policy.model)
    policy.sampler()([turn for count in range(1, 12) for turn in turns("desk" + " desk" * count)])
    assert sum(rows for rows, _ in shapes) == 11
    assert max(rows * width for rows, width in shapes) <= 60


@pytest.mark.parametrize("tokens", [{"a": (1, 2), "b": (1, 2)}, {"a": (1,), "b": (1, 2)}])
def test_replies_that_tokens_cannot_tell_apart_are_refused(tokens):
    with pytest.raises(ValueError, match="cannot tell"):
        Trie(tokens)


@pytest.mark.parametrize(
    ("batch", "message"),
    [(turns("Hm", commands=()), "admissible_actions"), (turns(""), "empty"), (turns(" desk" * 3000), "lower history")],
)
def test_a_turn_that_cannot_be_played_is_named(batch, message):
    with pytest.raises(ValueError, match=message):
        LanguagePolicy(*random_model()).sampler()(batch)


def test_a_broken_model_is_not_sampled():
    policy = LanguagePolicy(*random_model())
    policy.model.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(FloatingPointError):
        policy.sampler()(turns("Hm"))
