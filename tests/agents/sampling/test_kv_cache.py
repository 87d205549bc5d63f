"""Replies whose shared prefix is held once have the stock model's log-probabilities, however they come and go."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from plain import random_model, settings, watch_passes
from tjpo_gym.agents.agent import make_policy
from tjpo_gym.agents.model import attention, packed_model
from tjpo_gym.agents.model.packed_model import TREE_MODELS
from tjpo_gym.agents.sampling import kv_cache
from tjpo_gym.agents.sampling.engine import Decoding, Request
from tjpo_gym.agents.sampling.local_engine import LocalEngine

SYSTEM = tuple(range(20, 32))


@pytest.fixture
def held_once(monkeypatch):
    """The lengths of the prefixes that attention has read once for all rows, in a block that is outgrown often."""
    monkeypatch.setattr(packed_model, "_WEIGHTS_WORTH_JOINING", 0)
    monkeypatch.setattr(kv_cache, "_MIN_COLUMNS_SAVED", 10)
    monkeypatch.setattr(kv_cache, "_COLUMNS_AT_ONCE", 4)
    lengths, attend = [], attention._after_prefix

    def noting(*arguments, prefix, **options):
        lengths.append(prefix.shape[2])
        return attend(*arguments, prefix=prefix, **options)

    monkeypatch.setattr(attention, "_after_prefix", noting)
    return lengths


def engine_and_stock_model(family, **changes):
    model, tokenizer = random_model(family)
    stock = deepcopy(model.cpu()).eval()
    policy = make_policy(model, tokenizer, settings(replies="free", device="cpu", **changes))
    return LocalEngine(policy.packed, tokenizer, batch_size=6), stock


@torch.no_grad()
def assert_sampled_by(stock, jobs, tolerance=2e-4):
    for job in jobs:
        prompt = job.request.prompt
        logits = stock(torch.tensor([prompt + job.tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        exact = logits.log_softmax(dim=1)[range(len(job.tokens)), job.tokens]
        assert job.logprobs == pytest.approx(exact.tolist(), abs=tolerance)


def join_one_by_one(engine, prompts):
    jobs = []
    for seed, prompt in enumerate(prompts):
        jobs.append(engine.submit(Request(prompt, seed << 90, Decoding(), 14)))
        engine.advance()
        engine.advance()
    while engine.is_busy:
        engine.advance()
    return jobs


@pytest.mark.parametrize("family", sorted(TREE_MODELS))
def test_the_prefix_leaves_the_rows_as_they_grow_many_and_returns_as_prompts_share_less(family, held_once):
    engine, stock = engine_and_stock_model(family)
    jobs = join_one_by_one(engine, [(*SYSTEM, 5), (*SYSTEM, 6, 7), (*SYSTEM[:7], 8, 9), (10, 11)])
    assert_sampled_by(stock, jobs)
    assert list(dict.fromkeys(held_once)) == ([] if family in ("gemma2", "gpt_oss", "stablelm") else [12, 7])


def test_a_prefix_that_a_running_reply_lacks_stays_in_the_rows(held_once):
    engine, stock = engine_and_stock_model("qwen2")
    assert_sampled_by(stock, join_one_by_one(engine, [(5,), (*SYSTEM, 5), (*SYSTEM, 6)]))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-4), ("bf16", 0.4)])
@pytest.mark.parametrize("seed", range(4))
def test_conversations_go_on_from_turns_that_were_kept_without_their_prefix(seed, precision, tolerance, held_once):
    engine, stock = engine_and_stock_model("qwen2", context="messages", precision=precision)
    rng, jobs = np.random.default_rng(seed), []

    def ask(prompt):
        prompt += tuple(rng.integers(5, 9, size=rng.integers(1, 4)).tolist())
        jobs.append(engine.submit(Request(prompt, len(jobs) << 90, Decoding(), int(rng.integers(1, 9)))))

    for _ in range(5):
        ask(SYSTEM)
    while engine.is_busy:
        for job in engine.advance():
            if job.is_done and len(jobs) < 24:
                # Now and then, a prompt goes back to before the end of the shared prefix.
                ask(SYSTEM[: 14 - len(jobs) // 3] if len(jobs) % 6 == 0 else job.request.prompt + job.tokens)
    assert_sampled_by(stock, jobs, tolerance)
    assert len(set(held_once)) > 2


@pytest.mark.parametrize(("short_row", "rows"), [(256, [4]), (10, [2, 2]), (4, [1, 1, 1, 1])])
def test_next_turns_share_a_pass_unless_their_scores_over_the_prefix_are_many(short_row, rows, held_once, monkeypatch):
    monkeypatch.setattr(attention, "SHORT_ROW", short_row)
    engine, stock = engine_and_stock_model("qwen2", context="messages", token_budget=100)
    first = [Request((*SYSTEM * 5, 5 + number, 9), 0, Decoding(), 1) for number in range(4)]
    engine.complete(first)
    jobs = [engine.submit(Request((*one.prompt, *[one.prompt[-2]] * 6), 0, Decoding(), 1)) for one in first]
    passes = watch_passes(engine._packed.model)
    engine.advance()
    assert_sampled_by(stock, jobs)
    assert [count for count, _ in passes] == rows


def test_an_engine_gives_back_the_memory_of_a_burst():
    engine, stock = engine_and_stock_model("qwen2")
    sizes = []
    for prompts in ([(5,)], [SYSTEM * 100, (6,), (7,), (8,), (9,)], [(5,)]):
        assert_sampled_by(stock, join_one_by_one(engine, prompts))
        sizes.append(engine._shared._block.untyped_storage().nbytes())
    before, _, after = sizes
    assert after <= 8 * before
