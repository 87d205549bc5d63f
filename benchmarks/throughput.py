"""Times whole iterations, rollout and update, against the plain loop and against TRL.

Each side has a process of its own, and they take turns. Without ALFWorld's games, that
comparison is left out, and its ratio is null. The last line is JSON.
"""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np
import shop
import torch
import tyro
from transformers import Qwen2Config, Qwen2ForCausalLM
from transformers.utils import logging

from baselines import PlainLoop, Trl
from memory import peak_gb
from replay import WORDS, Ours, RandomPlay
from tjpo_gym.agents import TrainConfig, sft
from tjpo_gym.agents.environments import Environments
from tjpo_gym.agents.model.attention import Blocks
from tjpo_gym.agents.model.devices import choose_device
from tjpo_gym.agents.model.packing import Query, Row
from tjpo_gym.agents.model.precision import uses_bf16
from tjpo_gym.agents.model.pretrained import load_pretrained
from tjpo_gym.agents.model.tiny import train_tokenizer
from tjpo_gym.agents.run.resources import reusing_memory
from tjpo_gym.agents.sft import gather_demonstrations
from tjpo_gym.errors import InputError
from tjpo_gym.hashing import fingerprint

SIDES: dict[str, Any] = {"ours": Ours, "random": RandomPlay, "plain": PlainLoop, "trl": Trl}
_QWEN = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_SMALL = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
SHAPES = {"random-qwen": _QWEN, "random-small": _QWEN | _SMALL | {"num_attention_heads": 4, "initializer_range": 0.1}}


@dataclass(frozen=True)
class Options:
    quick: bool = False
    """One repeat of smaller iterations. Short episodes have more in common, which favours us on ALFWorld."""
    recipe: bool = False
    """Instead, time our side alone on one iteration of sokoban-llm and of alfworld-llm, at full size."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A name or folder; or random-qwen, which has Qwen2.5-1.5B's shape and needs no download."""
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of both sides. By default, bf16 where the device has it."""
    repeats: int = 3
    only: tuple[str, ...] = ()
    """Keys of the comparisons to run. By default, all."""


class Timing(NamedTuple):
    seconds: float
    flops: float
    peak_gb: float
    grad_norm: float
    episodes: str  # A fingerprint.
    steps: int
    distinct_tokens: float | None
    rollout_seconds: float | None


def workloads(options: Options) -> dict[str, TrainConfig]:
    """The presets' own prompts and loss settings, at a size that the plain loop gets through on a CPU."""
    smol, sokoban, alfworld = (TrainConfig(preset=name) for name in ("sokoban-smol", "sokoban-llm", "alfworld-llm"))
    common: dict[str, Any] = {"model": options.model, "device": options.device, "schedule": "constant"}
    if options.recipe:
        return {"sokoban": replace(sokoban, **common), "alfworld": replace(alfworld, **common)}
    on_cpu = choose_device(replace(smol, **common)).type == "cpu"
    is_bf16 = uses_bf16(replace(smol, **common, precision=options.precision)) if on_cpu else options.precision != "fp32"
    common |= {"precision": "bf16" if is_bf16 else "fp32", "token_budget": 2048 if on_cpu else 8192}
    common |= {"gradient_checkpointing": False, "max_reply_tokens": 32}
    grpo: dict[str, Any] = {"base_advantage": "grpo", "kl_weight": 0.0, "entropy_weight": 0.0, "dual_clip": None}
    grpo |= {"groups": 2 if options.quick else 4, "minibatch_size": None}
    one_turn = replace(sokoban, env_kwargs={"max_steps": 1}, **common | grpo)
    tools: dict[str, Any] = {"dataset": shop.ROWS, "reward": shop.score, "tools": shop.TOOLS, "max_reply_tokens": 48}
    return {
        "sokoban_vs_plain": replace(smol, groups=2 if options.quick else 4, **common),
        "alfworld_vs_plain": replace(
            alfworld, groups=1, env_kwargs={"max_steps": 3} if options.quick else {}, **common
        ),
        "vs_trl": one_turn,
        "tools_vs_trl": TrainConfig(context="messages", reply_format="tool-calls", **common | grpo | tools),
        "long_vs_trl": replace(one_turn, groups=1 if options.quick else 2, max_reply_tokens=512, reply_format="raw"),
    }


class Worker:
    """One side of a comparison, in its own process."""

    side: Any
    flops = 0.0
    contexts = ExitStack()  # They last as long as the process.

    @classmethod
    def start(cls, name: str, config: TrainConfig) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        model, tokenizer = load(config)
        cls.count_flops_of(model)
        # An untimed pass, which pages in the weights and the kernels.
        model(input_ids=torch.zeros((2, 64), dtype=torch.long, device=model.device)).logits.sum().backward()
        model.zero_grad()
        if issubclass(SIDES[name], Ours):  # As `train` does.
            cls.contexts.enter_context(reusing_memory(config, str(config.model)))
        cls.side = SIDES[name](model, tokenizer, config)

    @classmethod
    def count_flops_of(cls, model: Any) -> None:
        """Matrix products only, padding included. A backward pass counts as two forward ones."""
        head, shape, heads = model.get_output_embeddings(), model.config, model.config.num_attention_heads
        weights = sum(p.numel() for p in model.base_model.parameters()) - model.get_input_embeddings().weight.numel()
        last = model.base_model.layers[-1]
        late_weights = sum(p.numel() for part in (last.self_attn.o_proj, last.mlp) for p in part.parameters())

        def add(products: float) -> None:
            cls.flops += 2 * products * (3 if torch.is_grad_enabled() else 1)

        def count_layers(_: Any, arguments: Any, inputs: dict[str, Any]) -> None:
            tokens, mask = inputs["input_ids"], inputs.get("attention_mask")
            keys = (tokens if mask is None else mask).shape[-1]
            scores = tokens.numel() * keys
            if isinstance(blocks := inputs.get("blocks"), Blocks):
                scores = sum(one.mask.numel() for one in blocks.buckets) * blocks.queries.shape[1] / heads
            add(tokens.numel() * (weights - late_weights) + 2 * shape.num_hidden_layers * shape.hidden_size * scores)

        model.base_model.register_forward_pre_hook(count_layers, with_kwargs=True)
        # We run the end of the last layer on fewer tokens than the rest.
        last.mlp.register_forward_hook(lambda _, arguments, output: add(output.shape[:-1].numel() * late_weights))
        head.register_forward_hook(lambda _, arguments, logits: add(logits.numel() * shape.hidden_size))

    @classmethod
    def time(cls, tasks: range) -> Timing:
        side, cls.flops, started = cls.side, 0.0, perf_counter()
        groups, grad_norm = side.iterate(tasks)  # The norm has come from the device, so its work is done.
        seconds = side.marks[-1] - side.marks[-2] if isinstance(side, Trl) else perf_counter() - started
        steps = [step for group in groups for episode in group.episodes for step in episode.steps]
        if not all(step.command for step in steps):
            raise RuntimeError("a scripted reply did not parse")
        peak = torch.cuda.max_memory_allocated() / 1e9 if side.model.device.type == "cuda" else peak_gb()
        distinct = distinct_share([step.extra.reply for step in steps]) if isinstance(side, Ours) else None
        played = fingerprint(repr([(step.action, step.observation) for step in steps]))
        return Timing(seconds, cls.flops, peak, grad_norm, played, len(steps), distinct, side.rollout_seconds)


def distinct_share(choices: list[Any]) -> float:
    """Of all tokens, those that no earlier step has with the same tokens before them."""
    sequences = [choice.prompt + choice.tokens for choice in choices]
    return len(Row(Query(sequence, [()]) for sequence in sorted(set(sequences))).tokens) / sum(map(len, sequences))


def load(config: TrainConfig) -> tuple[Any, Any]:
    name = str(config.model)
    model, tokenizer = random_qwen(config, SHAPES[name]) if name in SHAPES else load_pretrained(name)
    if "tools" in config.env_kwargs:  # TRL reads calls only under the templates that it knows.
        from trl.chat_template_utils import qwen2_5_chat_template

        tokenizer.chat_template = qwen2_5_chat_template
    return model.to(choose_device(config)), tokenizer


def random_qwen(config: TrainConfig, shape: dict[str, Any]) -> tuple[Any, Any]:
    environments = Environments(config, None, None)
    examples = (
        [] if environments.tools else gather_demonstrations(replace(config, warm_start_tasks=50), environments).examples
    )
    calls = [line for seed in range(50) for line in shop.random_call(np.random.default_rng(seed)).splitlines()]
    texts = sft.texts_of(examples, environments.reply_format) if examples else calls
    tokenizer = train_tokenizer([*texts, " " + " ".join(WORDS), "<think></think>"])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"})
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.chat_template = "{{ messages[0].content }}"
    torch.manual_seed(0)
    with choose_device(config):
        return Qwen2ForCausalLM(Qwen2Config(**shape, eos_token_id=tokenizer.eos_token_id)), tokenizer


def measure(config: TrainConfig, sides: list[str], repeats: int) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {side: [] for side in sides}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in sides}
        for side, worker in workers.items():
            worker.submit(Worker.start, side, config).result()
        for repeat in range(repeats):
            for side, worker in workers.items():
                tasks = range(repeat * config.groups, (repeat + 1) * config.groups)
                timing = worker.submit(Worker.time, tasks).result()
                timings[side].append(timing)
                print(
                    f"  {side:5} {timing.steps:4} steps {timing.seconds:7.1f} s {timing.flops / 1e12:7.2f} TFLOP "
                    f"{timing.peak_gb:5.1f} GB, gradient norm {timing.grad_norm:.4f}",
                    flush=True,
                )
    return timings


def compare(ours: list[Timing], theirs: list[Timing]) -> float:
    pairs = list(zip(ours, theirs, strict=True))
    if any(our.episodes != their.episodes for our, their in pairs):
        raise RuntimeError("the two sides played different episodes")
    ratios = [their.seconds / our.seconds for our, their in pairs]
    predicted = [their.flops / our.flops for our, their in pairs]
    reached = median(ratio / count for ratio, count in zip(ratios, predicted, strict=True))
    print(
        f"  {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"the FLOPs predict {median(predicted):.2f}, of which {reached:.0%} is reached; "
        f"{ours[-1].peak_gb / theirs[-1].peak_gb:.2f} of the memory; "
        f"{median(timing.distinct_tokens or 0 for timing in ours):.0%} of the tokens are distinct"
    )
    return round(median(ratios), 2)


def main(options: Options) -> None:
    results: dict[str, float | None] = {}
    for key, config in workloads(options).items():
        results[key], baseline = None, "trl" if key.endswith("trl") else "plain"
        if options.only and key not in options.only:
            continue
        print(key, flush=True)
        try:
            Environments(config, None, None)
            if baseline == "trl" and not find_spec("trl"):
                raise InputError("TRL is not installed; it comes with the extra `trl`.")
        except InputError as error:
            print(f"  left out: {error}")
            continue
        if options.recipe:
            results[key] = round(measure(config, ["ours"], 1)["ours"][0].seconds, 1)
        else:
            results[key] = compare(
                *measure(config, ["ours", baseline], 1 if options.quick else options.repeats).values()
            )
    print(json.dumps(results))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
