"""TRL's GRPOTrainer on our Sokoban, with the diversity credit as a second reward.

pip install trl
python trl_grpo.py

Under `normalize_then_sum`, TRL standardises each reward within its group and adds them with the weights [1, weight],
which is TJPO on GRPO. It then standardises the sum over the batch, so the advantages are ours up to one scale. There
is no GiGPO step term, since TRL has one advantage for an episode.

TRL trains an episode as one sequence: each board, masked out of the loss, and the reply to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
import tyro
from datasets import Dataset
from gymnasium.wrappers import TimeLimit
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tjpo_gym import Episode, GroupRunner, Reply, Turn
from tjpo_gym.diversity import Pairwise
from tjpo_gym.wrappers import DescriptorFeatures, HistoryPrompt, ParseAction


@dataclass(frozen=True)
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    weight: float = 0.5
    """Of the diversity credit."""
    iterations: int = 10
    groups: int = 2
    group_size: int = 4
    max_steps: int = 4
    """Of an episode."""
    learning_rate: float = 1e-5
    out: str = "runs/trl"


def make_env(max_steps: int) -> gymnasium.Env:
    env = gymnasium.make("tjpo_gym/Sokoban-v0", outer_wall=False, max_solution_length=max_steps)
    env = DescriptorFeatures(env, {"direction": env.get_wrapper_attr("descriptors")["direction"]})
    env = TimeLimit(ParseAction(env), max_steps)
    return HistoryPrompt(env, template="\n{observation}\nPush X onto O with P. Of {actions}, the best move is")


class Rollouts:
    """TRL's `rollout_func`."""

    def __init__(self, runner: GroupRunner) -> None:
        self._runner = runner

    def __call__(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        self._model, self._tokenizer = trainer.model, trainer.processing_class
        self._sequences: dict[Any, list[int]] = {}
        # TRL has already repeated each prompt for its group. Here a prompt is a task's seed.
        tasks = [int(prompt) for prompt in prompts[:: trainer.num_generations]]
        self.groups = self._runner.collect(self._policy, tasks, seed=trainer.state.global_step)
        rows = [
            _row(episode) | {"credit": credit}
            for group in self.groups
            for episode, credit in zip(group.episodes, _credits(group.episodes), strict=True)
        ]
        return {key: [row[key] for row in rows] for key in rows[0]}

    @torch.no_grad()
    def _policy(self, turns: Sequence[Turn]) -> list[Reply]:
        """The model writes one token, drawn from its whole vocabulary, as TRL will score it."""
        replies = []
        for turn in turns:
            sequence = self._sequences.setdefault(turn.rng, [])  # The generator is the episode's own.
            sequence += (prompt := self._tokenizer.encode(turn.observation, add_special_tokens=False))
            logits = self._model(torch.tensor([sequence], device=self._model.device), logits_to_keep=1).logits
            log_probs = logits[0, -1].double().log_softmax(dim=0).cpu()
            sequence.append(token := int(turn.rng.choice(len(log_probs), p=log_probs.exp().numpy())))
            text = f"<action>{self._tokenizer.decode([token])}</action>"
            replies.append(Reply(text, extra=(prompt, token, log_probs[token].item())))
        return replies


def _credits(episodes: Sequence[Episode]) -> list[float | None]:
    """An episode with no valid step would be the outlier, so it gets None, which TRL leaves out."""
    eligible = [index for index, episode in enumerate(episodes) if any(step.valid for step in episode.steps)]
    points = [episodes[index].steps[-1].info["descriptors"]["direction"] for index in eligible]
    credits = dict(zip(eligible, Pairwise().credit(points).tolist(), strict=True)) if len(points) > 2 else {}
    return [credits.get(index) for index in range(len(episodes))]


def _row(episode: Episode) -> dict[str, Any]:
    tokens: list[tuple[int, float, int]] = []  # With the log-probability, and 1 if the model chose it.
    for prompt, token, log_prob in (step.extra for step in episode.steps):
        tokens += [*((given, 0.0, 0) for given in prompt), (token, log_prob, 1)]
    first_prompt = episode.steps[0].extra[0]
    ids, log_probs, mask = map(list, zip(*tokens[len(first_prompt) :], strict=True))
    total = sum(step.reward for step in episode.steps)
    return {"prompt_ids": first_prompt, "completion_ids": ids, "logprobs": log_probs, "env_mask": mask, "total": total}


def task_reward(total: list[float], **_: Any) -> list[float]:
    return total


def diversity_credit(credit: list[float | None], **_: Any) -> list[float | None]:
    return credit


def make_trainer(options: Options, runner: GroupRunner) -> GRPOTrainer:
    settings = GRPOConfig(
        output_dir=options.out,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        num_generations=options.group_size,
        per_device_train_batch_size=options.group_size,
        gradient_accumulation_steps=options.groups,
        max_steps=options.iterations,
        learning_rate=options.learning_rate,
        reward_weights=[1.0, options.weight],
        multi_objective_aggregation="normalize_then_sum",
        disable_dropout=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    return GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        [task_reward, diversity_credit],
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": [str(seed) for seed in range(10_000)]}),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        rollout_func=Rollouts(runner),
    )


def main(options: Options) -> None:
    with GroupRunner(lambda: make_env(options.max_steps), group_size=options.group_size) as runner:
        trainer = make_trainer(options, runner)
        trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(tyro.cli(Options))
