"""A descriptor of reasoning: the sentence embedding of an episode's thoughts, so that a paraphrase earns little credit.

tjpo train llm --dataset tasks.jsonl --reward my:score --descriptor embedding_descriptor:Meaning
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from tjpo_gym import Episode

MODEL, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 384


class Meaning:
    """Embeds the thoughts, or the replies where there are none, as a vector of length 1."""

    labels = tuple(f"meaning {axis}" for axis in range(WIDTH))

    def __call__(self, episode: Episode) -> np.ndarray:
        text = "\n".join(step.thought or step.reply or step.command for step in episode.steps)
        return embed(text) if text else np.zeros(WIDTH)


@cache
def encoder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)


@lru_cache(maxsize=4096)  # An episode is described as it is played, for the credit, and for the metrics.
@torch.no_grad()
def embed(text: str) -> np.ndarray:
    tokenizer, model = encoder()
    mean = model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
    return (mean / mean.norm()).numpy()
