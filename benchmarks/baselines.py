"""What the throughput benchmark compares us with: the usual loop on stock transformers calls, and TRL."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import pairwise
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import torch

from replay import Side, reward_of
from tjpo_gym import Group, Reply, Turn
from tjpo_gym.agents import TrainConfig
from tjpo_gym.contract.replies import format_reply


class Step(NamedTuple):
    prompt: list[int]
    reply: list[int]
    options: list[list[int]] | None  # For each token of a constrained reply, those that were allowed.

    @property
    def num_scored_tokens(self) -> int:
        return sum(len(options) > 1 for options in self.options) if self.options else len(self.reply)


def following(script: list[list[int]], prompt_width: int, end: int) -> Any:
    """A `prefix_allowed_tokens_fn` that holds each row of `generate` to its script."""
    return lambda row, tokens: script[row][len(tokens) - prompt_width :][:1] or [end]


class PlainLoop(Side):
    """Stock `generate` on every row, a pass for the old log-probabilities, padded batches and full logits."""

    def __init__(self, model: Any, tokenizer: Any, config: TrainConfig, pass_tokens: int) -> None:
        super().__init__(model.eval(), tokenizer, config)
        self.pass_tokens = pass_tokens
        self.reference = deepcopy(model).requires_grad_(False) if config.kl_weight else None
        self.adam = torch.optim.Adam(model.parameters(), lr=config.learning_rate, betas=(0.9, 0.99), fused=True)
        self.autocast = partial(torch.autocast, model.device.type, torch.bfloat16, enabled=config.precision == "bf16")

    def iterate(self, tasks: Sequence[int]) -> tuple[list[Group], float]:
        config, groups = self.config, self.runner.collect(self._play, tasks)
        steps = self.steps_of(groups)
        count = math.ceil(len(steps) / (config.minibatch_size or len(steps)))
        cuts = pairwise(len(steps) * cut // count for cut in range(count + 1))
        batches = [list(self._passes(steps[start:end])) for start, end in cuts]
        with torch.no_grad():
            old = [[self._score(self.model, part)[0] for part, _ in batch] for batch in batches]
        return groups, fmean(map(self._update, batches, old))

    def _play(self, turns: Sequence[Turn]) -> list[Reply]:
        tokenizer, script = self.tokenizer, self.script(turns)
        messages = [[{"role": "user", "content": turn.observation}] for turn in turns]
        prompts = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(self.model.device)
        with self.autocast():
            self.model.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                max_new_tokens=max(map(len, script)),
                prefix_allowed_tokens_fn=following(script, inputs["input_ids"].shape[1], tokenizer.eos_token_id),
                pad_token_id=tokenizer.pad_token_id,
            )
        return [
            Reply(tokenizer.decode(reply), Step(prompt, reply, self._options(turn, reply)))
            for turn, prompt, reply in zip(turns, prompts, script, strict=True)
        ]

    def _options(self, turn: Turn, reply: list[int]) -> list[list[int]] | None:
        if self.config.replies == "free":
            return None
        allowed = [self.encode(format_reply(command)) for command in turn.info["admissible_actions"]]
        return [list({other[n] for other in allowed if other[:n] == reply[:n]}) for n in range(len(reply))]

    def _passes(self, steps: Sequence[tuple[Step, float]]) -> Iterator[tuple[Sequence[Step], Sequence[float]]]:
        rows = max(1, self.pass_tokens // max(len(step.prompt) + len(step.reply) for step, _ in steps))
        for start in range(0, len(steps), rows):
            part, advantages = zip(*steps[start : start + rows], strict=True)
            yield part, advantages

    def _update(self, batch: list[tuple[Sequence[Step], Sequence[float]]], old: list[torch.Tensor]) -> float:
        config = self.config
        tokens = sum(step.num_scored_tokens for part, _ in batch for step in part)
        for (part, advantages), old_logprobs in zip(batch, old, strict=True):
            logprobs, entropies = self._score(self.model, part)
            weights = logprobs.new_tensor([a for step, a in zip(part, advantages, strict=True) for _ in step.reply])
            ratios = (logprobs - old_logprobs).exp()
            gains = torch.minimum(ratios * weights, ratios.clamp(1 - config.clip, 1 + config.clip) * weights)
            if config.dual_clip:
                gains = torch.where(weights < 0, torch.maximum(gains, config.dual_clip * weights), gains)
            if self.reference is not None:
                with torch.no_grad():
                    at_start = self._score(self.reference, part)[0]
                gains = gains - config.kl_weight * ((at_start - logprobs).exp() - (at_start - logprobs) - 1).clamp(
                    max=10
                )
            (-(gains + config.entropy_weight * entropies).sum() / tokens).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.max_grad_norm)
        self.adam.step()
        self.adam.zero_grad()
        return norm.item()

    def _score(self, model: Any, steps: Sequence[Step]) -> tuple[torch.Tensor, Any]:
        sequences = {"input_ids": [step.prompt + step.reply for step in steps]}
        inputs = self.tokenizer.pad(sequences, padding_side="right", return_tensors="pt").to(model.device)
        with self.autocast():
            logits = model(**inputs, use_cache=False).logits
        places = [(row, len(step.prompt) - 1 + n) for row, step in enumerate(steps) for n in range(len(step.reply))]
        logits = logits[tuple(zip(*places, strict=True))].float()
        if self.config.replies == "constrained":
            mask = torch.full_like(logits, -1e9)
            for row, options in enumerate(options for step in steps for options in step.options or ()):
                mask[row, options] = 0
            logits = logits + mask
        logprobs = logits.log_softmax(dim=1)
        needs_entropy = self.config.entropy_weight and torch.is_grad_enabled()
        entropies = -(logprobs.exp() * logprobs).sum(dim=1) if needs_entropy else 0
        return logprobs[range(len(places)), [token for step in steps for token in step.reply]], entropies


class Trl(Side):
    """GRPOTrainer, without its default bf16 and gradient checkpointing, as on our side. Only its step is timed."""

    def __init__(self, model: Any, tokenizer: Any, config: TrainConfig) -> None:
        from datasets import Dataset
        from transformers import PrinterCallback, TrainerCallback
        from trl import GRPOConfig, GRPOTrainer

        super().__init__(model, tokenizer, config)
        self._dataset, self._generate, self._folder = Dataset.from_dict, model.generate, tempfile.TemporaryDirectory()
        self.marks: list[float] = []
        clock = TrainerCallback()
        clock.on_step_begin = clock.on_step_end = lambda *_, **__: self.marks.append(perf_counter())
        settings = GRPOConfig(
            output_dir=self._folder.name,
            use_cpu=model.device.type == "cpu",
            bf16=config.precision == "bf16",
            activation_checkpointing=config.gradient_checkpointing,
            num_generations=config.group_size,
            per_device_train_batch_size=config.group_size,
            gradient_accumulation_steps=config.groups,
            max_completion_length=config.max_reply_tokens,
            learning_rate=config.learning_rate,
            lr_scheduler_type="constant",
            adam_beta2=0.99,
            max_steps=1,
            logging_steps=1,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        self.trainer = GRPOTrainer(
            model,
            lambda completion_ids, **_: [reward_of(tokenizer.decode(tokens)) for tokens in completion_ids],
            args=settings,
            train_dataset=self._dataset({"prompt": [""]}),
            processing_class=tokenizer,
            callbacks=[clock],
        )
        self.trainer.remove_callback(PrinterCallback)

    def iterate(self, tasks: Sequence[int]) -> tuple[list[Group], float]:
        def play(turns: Sequence[Turn]) -> list[Reply]:
            return [Reply(self.tokenizer.decode(tokens), tokens) for tokens in self.script(turns)]

        def generate(**inputs: Any) -> Any:
            follow = following(script, inputs["input_ids"].shape[1], self.tokenizer.eos_token_id)
            return self._generate(**inputs, prefix_allowed_tokens_fn=follow)

        groups = self.runner.collect(play, tasks)
        script = [episode.steps[0].extra for group in groups for episode in group.episodes]
        prompts = [[{"role": "user", "content": group.episodes[0].initial_observation}] for group in groups]
        self.model.generate, self.trainer.train_dataset = generate, self._dataset({"prompt": prompts})
        self.trainer.train()
        return groups, self.trainer.state.log_history[0]["grad_norm"]
