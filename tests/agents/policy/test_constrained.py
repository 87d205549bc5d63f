from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from plain import ALIKE, ARCHITECTURES, COMMANDS, PROMPTS, random_policy, take_gradient, token_scores, watch_passes
from tjpo_gym import Turn
from tjpo_gym.agents.policy.constrained import Trie
from tjpo_gym.agents.sampling.engine import Decoding


def turns(prompt, count=1, commands=COMMANDS):
    return [Turn(prompt, {"admissible_actions": commands}, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_and_gradients_equal_the_plain_ones(architecture, joining):
    policy = random_policy(architecture, temperature=0.7)
    cases = [
        (p, commands, r)
        for p in (PROMPTS[2], *ALIKE[:3])
        for commands in (COMMANDS, COMMANDS[2:])
        for r in range(len(commands))
    ]
    (scores,) = policy.score(
        [policy.tokenize_reply(p, commands, commands[r]) for p, commands, r in cases], entropy=True
    )
    scores.logprobs.sum().backward()
    gradient = take_gradient(policy.model)

    ordered = [cases[index] for index in scores.indices]
    plain = [
        s for p, commands, r in ordered for s in token_scores(policy, p, commands, f"<action>{commands[r]}</action>")
    ]
    logprobs, entropies = map(torch.stack, zip(*plain, strict=True))
    logprobs.sum().backward()
    assert sorted(scores.indices) == list(range(len(cases)))
    torch.testing.assert_close(scores.logprobs, logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropies, entropies, atol=1e-4, rtol=0)
    assert (gradient - take_gradient(policy.model)).norm() < 1e-4 * gradient.norm()


def test_replies_are_drawn_with_their_plain_probabilities():
    policy = random_policy(temperature=2.5)
    replies = policy.sampler()(turns(PROMPTS[0], 5000))
    counts = Counter(reply.text for reply in replies)
    assert set(counts) == {f"<action>{command}</action>" for command in COMMANDS}
    plain = {text: [s.item() for s, _ in token_scores(policy, PROMPTS[0], COMMANDS, text)] for text in counts}
    probabilities = np.exp([sum(plain[text]) for text in counts])
    assert probabilities.sum() == pytest.approx(1)
    assert chisquare(list(counts.values()), 5000 * probabilities / probabilities.sum()).pvalue > 0.001
    for reply in replies[:50]:
        assert reply.extra.logprobs == pytest.approx(plain[reply.text], abs=1e-5)


def test_a_reply_does_not_depend_on_the_rest_of_the_batch():
    policy = random_policy(temperature=2.5)
    alone = policy.sampler()(turns(PROMPTS[0], 20))
    together = policy.sampler()(turns(PROMPTS[1], 3) + turns(PROMPTS[0], 20))[3:]
    assert [reply.text for reply in alone] == [reply.text for reply in together]


def test_each_distinct_prompt_is_run_once():
    policy = random_policy()
    shapes, sampler = watch_passes(policy.model), policy.sampler()
    sampler(turns(PROMPTS[0], 8) + turns(PROMPTS[1], 8))
    sampler(turns(PROMPTS[1], 8) + turns(PROMPTS[2], 8))
    assert [rows for rows, _ in shapes] == [2, 1]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampling_with_penalties_behind_a_shared_start_equals_the_plain_loop(architecture, joining):
    policy = random_policy(architecture, Decoding(temperature=3, presence_penalty=0.8, repetition_penalty=1.7))
    commands, sampler = (*COMMANDS, "go to go", "take the the"), policy.sampler()
    for prompts in (ALIKE[:1], ALIKE, PROMPTS[:2], PROMPTS):  # What they have in common shrinks to nothing.
        batch = [turn for prompt in prompts for turn in turns(prompt, 3, commands)]
        for turn, reply in zip(batch, sampler(batch), strict=True):
            plain = [s.item() for s, _ in token_scores(policy, turn.observation, commands, reply.text)]
            assert reply.extra.logprobs == pytest.approx(plain, abs=1e-4)


def test_the_start_of_all_prompts_is_run_once(joining):
    policy = random_policy()
    sampler, start = policy.sampler(), " desk" * 50
    for word in (" red", " cup", " pen"):
        sampler(turns(start + word, commands=("look", "go")))
    # Each prompt has one word of its own, and "<action>" behind it.
    assert policy.packed.tokens_run == (50 if joining else 150) + 3 * 2


def test_a_lone_command_needs_no_model():
    policy = random_policy()
    shapes = watch_passes(policy.model)
    (reply,) = policy.sampler()(turns(PROMPTS[0], commands=("look", "look")))
    assert (reply.text, reply.extra.logprobs, shapes) == ("<action>look</action>", (), [])


def test_passes_keep_to_the_token_budget():
    policy = random_policy(token_budget=60)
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
    [
        (turns("Hm", commands=()), "admissible_actions"),
        (turns(""), "empty"),
        (turns(" desk" * 3000), "max_prompt_tokens"),
    ],
)
def test_a_turn_that_cannot_be_played_is_named(batch, message):
    with pytest.raises(ValueError, match=message):
        random_policy().sampler()(batch)


def test_a_broken_model_is_not_sampled():
    policy = random_policy()
    policy.model.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(FloatingPointError):
        policy.sampler()(turns("Hm"))
