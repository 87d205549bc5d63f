"""TRL's GRPOTrainer with and without the coverage credit, on a task that has many right answers.

A tiny model learns to name two digits with a given sum. Plain GRPO ends with about one pair for each sum.

python trl_grpo.py
"""

import tempfile
from dataclasses import dataclass
from statistics import fmean

import torch
import tyro
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from tjpo_gym.integrations.trl import coverage_reward

SUMS = range(6, 13)
PROMPTS = [f"sum {total} =" for total in SUMS]


@dataclass(frozen=True)
class Options:
    seeds: tuple[int, ...] = (0, 1, 2)
    steps: int = 400


def is_right(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    pairs = [[int(word) for word in completion.split() if word in set("0123456789")] for completion in completions]
    return [
        float(len(pair) == 2 and sum(pair) == int(one.split()[1])) for one, pair in zip(prompts, pairs, strict=True)
    ]


def make_trainer(reward, seed: int, steps: int, out: str, **changes) -> GRPOTrainer:
    words = ["<end>", "sum", "=", *map(str, range(13))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    set_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), initializer_range=0.06, **shape))
    settings = {"num_generations": 16, "per_device_train_batch_size": 16 * len(SUMS), "max_completion_length": 2}
    settings |= {"learning_rate": 1e-3, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    config = GRPOConfig(output_dir=out, seed=seed, max_steps=steps, **settings | changes)
    data = Dataset.from_dict({"prompt": PROMPTS * 100})
    trainer = GRPOTrainer(model, reward, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def evaluate(trainer: GRPOTrainer) -> dict[str, float]:
    """Means over 32 groups of 8 samples for each sum."""
    tokenizer = trainer.processing_class
    prompts = [prompt for prompt in PROMPTS for _ in range(32 * 8)]
    inputs = tokenizer(prompts, return_tensors="pt", return_token_type_ids=False)
    tokens = trainer.model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=2)[:, 3:]
    replies = tokenizer.batch_decode(tokens)
    wins = [reply if right else None for reply, right in zip(replies, is_right(prompts, replies), strict=True)]
    strategies = [len(set(wins[at : at + 8]) - {None}) for at in range(0, len(wins), 8)]
    return {"success": fmean(map(bool, wins)), "strategies": fmean(strategies)}


def main(options: Options) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    means = {}
    for name, reward in {"GRPO": is_right, "with the credit": coverage_reward(is_right)}.items():
        runs = []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as out:
                trainer = make_trainer(reward, seed, options.steps, out)
                trainer.train()
            runs.append(evaluate(trainer))
        means[name] = {key: fmean(run[key] for run in runs) for key in runs[0]}
        for label, figures in [*zip(options.seeds, runs, strict=True), ("mean", means[name])]:
            print(f"{name}, seed {label}:", *(f"{key} {value:.3f}" for key, value in figures.items()))
    return means


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
