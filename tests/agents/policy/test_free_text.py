import json
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from plain import (
    ALIKE,
    ARCHITECTURES,
    DEVICE,
    PROMPTS,
    next_logits,
    random_model,
    random_policy,
    settings,
    take_gradient,
    token_scores,
    watch_passes,
)
from support import Walk
from tjpo_gym import GroupRunner, Turn
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.policy.free_text import FreeTextReply
from tjpo_gym.agents.sampling.engine import Decoding, Request, seed_of
from tjpo_gym.agents.sampling.local_engine import LocalEngine
from tjpo_gym.replies import TAGS


def turns(prompts, count=1):
    return [Turn(prompt, {}, np.random.default_rng(seed)) for prompt in prompts for seed in range(count)]


def engine_of(policy, batch_size=64):
    return LocalEngine(policy.packed, policy.tokenizer, batch_size=batch_size)


def reciting(policy, tokens):
    """A sampler whose engine says these tokens for as long as it is let."""
    policy = make_policy(policy.model, policy.tokenizer, settings(replies="free", max_reply_tokens=len(tokens)))
    engine = engine_of(policy)
    left = iter(tokens)
    engine.draw = lambda logprobs, _: torch.tensor([next(left)], device=logprobs.device)
    return policy.sampler(engine)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_replies_of_all_lengths_are_those_of_a_plain_loop(architecture, joining):
    decoding = Decoding(temperature=1.3, presence_penalty=0.8, repetition_penalty=1.7)
    policy = random_policy(architecture, decoding, replies="free", token_budget=40)
    engine = engine_of(policy, batch_size=5)
    for prompts in (ALIKE[:1], ALIKE, PROMPTS):  # What they have in common shrinks to nothing.
        cases = [(prompt, seed, 1 + (5 * seed + len(prompt)) % 7) for prompt in prompts for seed in range(3)]
        requests = [
            Request(policy.renderer.encode_prompt(prompt), seed_of(np.random.default_rng(seed)), decoding, length)
            for prompt, seed, length in cases
        ]
        for (prompt, seed, length), (tokens, logprobs) in zip(cases, engine.complete(requests), strict=True):
            rng = np.random.default_rng(seed)
            assert len(tokens) == length
            for index, token in enumerate(tokens):
                plain = next_logits(policy, prompt, tokens[:index]).detach().log_softmax(dim=0)
                assert logprobs[index] == pytest.approx(plain[token].item(), abs=1e-4)
                assert plain[:token].exp().sum() - 1e-4 < 1 - rng.random() < plain[: token + 1].exp().sum() + 1e-4


def test_replies_that_join_leave_and_outgrow_a_running_batch_are_those_sampled_alone(monkeypatch, joining):
    monkeypatch.setattr("tjpo_gym.agents.sampling.kv_cache._COLUMNS_AT_ONCE", 1)
    policy = random_policy(replies="free", context="messages")
    prompts = [policy.renderer.encode_text(prompt) for prompt in [*ALIKE, *PROMPTS] * 2]
    requests = [Request(one, seed, Decoding(1 + seed % 2), 3 + 7 * seed % 20) for seed, one in enumerate(prompts)]
    engine = engine_of(policy, batch_size=4)
    jobs = []
    for request in requests:
        jobs.append(engine.submit(request))
        engine.advance()
    engine.cancel(jobs[-2])
    while engine.is_busy:
        engine.advance()
    assert not jobs.pop(-2).is_done
    for job in jobs:
        (alone,) = engine_of(policy).complete([job.request])
        assert job.tokens == alone.tokens
        assert job.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


class Chatter(Walk):
    def step(self, action):
        self.place += 1
        return f"{self.text()} desk", 0.0, False, self.place == 6, {}


def test_an_episode_that_need_not_wait_for_the_longest_reply_is_the_same_in_fewer_passes():
    policy = random_policy(replies="free", max_reply_tokens=400)
    policy.renderer.stop_tokens = (7, 8, 9, 10, 11, 12)
    played, passes = [], []
    shapes = watch_passes(policy.model)
    for sampler in (policy.sampler(), policy.streaming_sampler()):
        shapes.clear()
        (group,) = GroupRunner(Chatter, group_size=8).collect(sampler, [0])
        played.append([[step.extra.reply for step in episode.steps] for episode in group.episodes])
        passes.append(len(shapes))
    assert played[0] == played[1]
    assert passes[1] < 0.8 * passes[0]


def test_where_a_gpus_memory_is_short_fewer_replies_run_and_fewer_are_kept(monkeypatch):
    policy = random_policy(replies="free", context="messages")
    requests = [Request((5, 6, 7, start), start << 100, Decoding(), 6) for start in range(8, 24)]
    expected = engine_of(policy).complete(requests)
    of_a_token = 2 * policy.packed.config.num_hidden_layers * 16 * 4  # One head of 16 features, in fp32.
    monkeypatch.setattr("tjpo_gym.agents.sampling.local_engine.free_memory", lambda _: 5 * 35 * of_a_token)
    engine, shapes = engine_of(policy), watch_passes(policy.model)
    assert [one.tokens for one in engine.complete(requests)] == [one.tokens for one in expected]
    assert max(rows for rows, _ in shapes) == 3  # Each may come to 10 of the 35 tokens.
    assert 0 < sum(map(len, engine._prefix_cache._kept)) <= 35


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("changes", [{}, {"token_budget": 16, "gradient_checkpointing": True}], ids=["whole", "cut"])
def test_log_probabilities_and_gradients_equal_the_plain_ones(architecture, changes, monkeypatch):
    if changes:
        for device in ("CPU", "GPU"):
            monkeypatch.setattr(f"tjpo_gym.agents.model.logprobs._{device}_LOGITS_AT_ONCE", 700)
    policy = random_policy(architecture, replies="free", temperature=0.7, **changes)
    replies = [(5,), (6,), (5, 6, 7), (5, 6, 8), (5, 9, 7, 7), (5, 6, 7)]
    cases = [(prompt, tokens) for prompt in (PROMPTS[2], *ALIKE[:2]) for tokens in replies]
    indices, found = [], []
    for scores in policy.score(
        [FreeTextReply(policy.renderer.encode_prompt(prompt), tokens) for prompt, tokens in cases], entropy=True
    ):
        (scores.logprobs + scores.entropies).sum().backward()
        indices += scores.indices
        found.append(torch.stack(scores[1:], dim=1))
    gradient = take_gradient(policy.model)

    policy = random_policy(architecture, replies="free", temperature=0.7)
    plain = torch.stack([torch.stack(s) for i in indices for s in token_scores(policy, cases[i][0], None, cases[i][1])])
    plain.sum().backward()
    assert sorted(indices) == list(range(len(cases)))
    torch.testing.assert_close(torch.cat(found), plain, atol=1e-4, rtol=0)
    assert (gradient - take_gradient(policy.model)).norm() < 1e-4 * gradient.norm()


def test_tokens_come_from_the_whole_distribution_whatever_the_checkpoint_prefers():
    model, tokenizer = random_model()
    model.generation_config.update(do_sample=True, top_k=5, temperature=0.1, repetition_penalty=3.0)
    policy = make_policy(model, tokenizer, settings(replies="free", max_reply_tokens=1, decode_batch_size=9000))
    policy = policy.decoded_with(Decoding(temperature=3))
    counts = Counter(reply.extra.reply.tokens[0] for reply in policy.sampler()(turns(["Hm"], 9000)))
    expected = next_logits(policy, "Hm", ()).detach().double().softmax(dim=0).cpu().numpy()
    assert len(counts) > 250
    assert chisquare([counts[token] for token in range(len(expected))], 9000 * expected).pvalue > 0.001


@pytest.mark.parametrize("size", [5, 128, 1000])
def test_a_draw_is_the_token_at_its_quantile_and_never_an_impossible_one(size):
    rng, engine = np.random.default_rng(size), engine_of(random_policy(replies="free"))
    weights = rng.uniform(0.5, 1, size) * (rng.random(size) < 0.6)
    weights[[0, -1]], weights[size // 4 : size // 2], weights[-2] = 0, 0, 1
    possible, ends = weights.nonzero()[0], (weights / weights.sum()).cumsum()
    middles = ends[possible] - weights[possible] / weights.sum() / 2
    quantiles = torch.tensor([*middles, 1e-30, 1, *ends[possible]], dtype=torch.float, device=DEVICE)
    logprobs = torch.tensor(weights / weights.sum(), dtype=torch.float, device=DEVICE).log()
    drawn = engine.draw(logprobs.exp().expand(len(quantiles), -1), quantiles).tolist()
    assert drawn[: len(possible) + 2] == [*possible, possible[0], possible[-1]]
    assert set(drawn) == set(possible)


def test_a_prompt_is_run_once_and_equal_replies_too_and_finished_replies_are_dropped():
    policy = random_policy(replies="free")
    shapes, prompt = watch_passes(policy.model), policy.renderer.encode_prompt(PROMPTS[0])
    seeds = [seed_of(np.random.default_rng(seed)) for seed in (0, 1, 2, 0)]  # The first and the last say the same.
    engine_of(policy).complete(
        [Request(prompt, seed, Decoding(), n) for seed, n in zip(seeds, (2, 1, 4, 2), strict=True)]
    )
    assert shapes == [(1, len(prompt)), (2, 1), (1, 1), (1, 1)]


def test_replies_share_their_prompt_in_the_update_and_logits_are_made_only_for_them():
    policy = random_policy(replies="free")
    shapes, prompt, heads = watch_passes(policy.model), policy.renderer.encode_prompt(PROMPTS[1]), []
    policy.model.lm_head.register_forward_hook(lambda _, arguments, logits: heads.append(logits.shape[1]))
    list(policy.score([FreeTextReply(prompt, (token, 7, 8)) for token in range(4)]))
    assert (shapes, heads) == ([(1, len(prompt) + 4 * 2)], [1 + 4 * 2])


@pytest.mark.parametrize(
    ("prompt", "said", "rest"),
    [
        ("Hm", "<think>So.</think><action>look</action>", " and more"),
        ("Hm", "<think>Not <action>go</action>.</think><action>look</action>", "<action>go</action>"),
        ("Hm <think>\n", "Not <action>go</action>.</think><action>look</action>", " and more"),
        ("Hm", "</action> <action></action> never a command", ""),
    ],
)
def test_a_reply_ends_with_its_first_action_outside_a_thought(prompt, said, rest):
    policy = random_policy(replies="free")
    (reply,) = reciting(policy, policy.tokenizer.encode(said + rest))(turns([prompt]))
    assert reply.text == prompt.removeprefix("Hm").lstrip() + said


def test_a_thought_that_the_template_opened_must_be_closed_before_an_action_counts():
    policy = random_policy(replies="free")
    (reply,) = reciting(policy, policy.tokenizer.encode("Or <action>go</action>? No"))(turns(["Hm <think>"]))
    assert not TAGS.parse(reply.text).commands
    assert (
        policy.tokenizer.decode(policy.tokenize_reply("Hm <think>", (), "go").tokens) == "</think><action>go</action>"
    )


@pytest.mark.parametrize("end", ["<end>", "<stop>"])
def test_any_end_token_ends_a_reply_and_is_trained_but_not_said(end):
    model, tokenizer = random_model()
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<end>", "extra_special_tokens": ["<stop>"]})
    model.generation_config.eos_token_id = [tokenizer.convert_tokens_to_ids("<stop>")]
    policy = make_policy(model, tokenizer, settings(replies="free"))
    # Spelled letter by letter, which the tokenizer would not do.
    tokens = [*tokenizer.convert_tokens_to_ids([*"look"]), tokenizer.convert_tokens_to_ids(end)]
    (reply,) = reciting(policy, [*tokens, 5, 5])(turns(["Hm"]))
    assert (reply.text, reply.extra.reply.tokens) == ("look", tuple(tokens))


def test_a_broken_model_is_not_sampled():
    policy = random_policy(replies="free")
    policy.model.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(FloatingPointError):
        policy.sampler()(turns(["Hm"]))


def test_a_prompt_must_leave_room_for_the_reply():
    with pytest.raises(ValueError, match="lower max_reply_tokens"):
        random_policy("gpt2-eager", replies="free", max_reply_tokens=1024)
    with pytest.raises(ValueError, match="takes 25 tokens without any history, and only 24"):
        random_policy("gpt2-eager", replies="free", max_reply_tokens=1000).sampler()(turns([" desk" * 25]))


def test_requests_cross_as_json_and_an_episodes_turns_use_fresh_random_numbers():
    policy, rng = random_policy(replies="free"), np.random.default_rng(0)

    class Remote:
        def complete(self, requests):
            received = [
                Request(tuple(p), seed, Decoding(*d), *rest) for p, seed, d, *rest in json.loads(json.dumps(requests))
            ]
            return engine_of(policy).complete(received)

    replies = [policy.sampler(Remote())([Turn("Hm", {}, rng)])[0] for _ in range(2)]
    assert replies[0] == policy.sampler()(turns(["Hm"]))[0] != replies[1]
    used = sum(len(reply.extra.logprobs) for reply in replies)
    assert rng.random() == np.random.default_rng(0).random(used + 1)[-1]


@pytest.mark.parametrize("architecture", ["llama", "gpt2-eager"])
def test_drafts_save_passes_and_change_no_reply(architecture, monkeypatch):
    policy, decoding = random_policy(architecture, replies="free"), Decoding(temperature=0.15, presence_penalty=0.1)
    seeds = [seed_of(np.random.default_rng(seed)) for seed in range(3)] * 4
    requests = [
        Request(policy.renderer.encode_prompt(prompt), seed, decoding, 12) for prompt in PROMPTS[:2] for seed in seeds
    ]
    shapes, engine = watch_passes(policy.model), engine_of(policy)
    plain = engine.complete(requests)
    passes, drafted = len(shapes), engine.complete(requests)  # It has now seen how the replies go.
    assert len(shapes) - passes < passes
    monkeypatch.setattr("tjpo_gym.agents.sampling.drafts._MAX_DRAFT_TOKENS", 0)
    for without, *others in zip(engine_of(policy).complete(requests), plain, drafted, strict=True):
        assert [(without.tokens, pytest.approx(without.logprobs, abs=1e-3))] * 2 == others
    assert len({reply.tokens for reply in plain}) > 2


def test_an_engine_and_its_caches_are_freed_without_the_garbage_collector():
    policy = random_policy(replies="free")
    sampler = policy.sampler(engine := engine_of(policy))
    sampler(turns(PROMPTS))
    alive = weakref.ref(engine)
    del sampler, engine
    assert alive() is None
