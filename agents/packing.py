"""Runs a prompt once for all of its continuations."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from tjpo_gym.agents.trie import Tokens
from tjpo_gym.errors import InputError

# Tested to follow a 4D mask and position ids. Others may not (ALiBi, recurrent layers), so they get a row a branch.
_PACKING_MODELS = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_PACKING_ATTENTION = ("eager", "sdpa")


class Query(NamedTuple):
    """Asks for the logits of the token after `prompt + prefix`, for each of the distinct `prefixes`."""

    prompt: Tokens
    prefixes: Sequence[Tokens]


class Row:
    """One sequence of a batch: a prompt, followed by the tree of some of its continuations."""

    def __init__(self, prompt: Tokens, prefixes: Sequence[Tokens]) -> None:
        self.prompt, self.prefixes = prompt, prefixes
        nodes = sorted({prefix[:length] for prefix in prefixes for length in range(1, len(prefix) + 1)})
        self.tokens = prompt + tuple(node[-1] for node in nodes)
        self.column = {node: len(prompt) - 1 + index for index, node in enumerate([(), *nodes])}
        self.branches = len(nodes) > max(map(len, prefixes))


def passes(model: PreTrainedModel, queries: Sequence[Query], token_budget: int) -> Iterator[list[Row]]:
    """The rows of each forward pass: of like length, within the budget, and with no query split between passes."""
    config = model.config
    longest = max((len(prompt) + len(prefix) for prompt, prefixes in queries for prefix in prefixes), default=0)
    if longest > (getattr(config, "max_position_embeddings", None) or longest):
        raise InputError(
            f"a prompt and its reply take {longest} tokens and the model holds {config.max_position_embeddings}; "
            "lower history or use a shorter prompt."
        )
    can_pack = (
        config.model_type in _PACKING_MODELS
        and config._attn_implementation in _PACKING_ATTENTION
        # Our mask would override the window, for every row of a pass.
        and longest <= (getattr(config, "sliding_window", None) or longest)
    )
    layouts = [[Row(*query)] if can_pack else _row_for_each_branch(query) for query in queries]
    batch: list[Row] = []
    for rows in sorted(layouts, key=_width):
        if batch and (len(batch) + len(rows)) * _width(rows) > token_budget:
            yield batch
            batch = []
        batch += rows
    if batch:
        yield batch


def next_token_logits(model: PreTrainedModel, rows: Sequence[Row]) -> torch.Tensor:
    """A row of logits for each prefix of each row, in that order."""
    width = _width(rows)
    # Padding goes on the right, where no real token of a causal model can see it.
    inputs = {"input_ids": torch.from_numpy(np.array([row.tokens + (0,) * (width - len(row.tokens)) for row in rows]))}
    if any(row.branches for row in rows):
        inputs |= _tree_inputs(rows, width, model.dtype)
    wanted = torch.tensor([(i, row.column[prefix]) for i, row in enumerate(rows) for prefix in row.prefixes])

    def keep_wanted(head: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (arguments[0][wanted[:, 0], wanted[:, 1]][None], *arguments[1:])

    # `logits_to_keep` cannot pick other columns in each row, and calling the head ourselves would skip what some
    # models do after it, such as capping or scaling.
    with model.get_output_embeddings().register_forward_pre_hook(keep_wanted):
        return model(**{name: value.to(model.device) for name, value in inputs.items()}, use_cache=False).logits[0]


def _row_for_each_branch(query: Query) -> list[Row]:
    chains: list[list[Tokens]] = []
    for prefix in sorted(query.prefixes):
        if chains and prefix[: len(chains[-1][-1])] == chains[-1][-1]:
            chains[-1].append(prefix)
        else:
            chains.append([prefix])
    return [Row(query.prompt, chain) for chain in chains]


def _tree_inputs(rows: Sequence[Row], width: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """A mask and positions under which each token of a tree sees the prompt and its own ancestors only."""
    visible = np.tile(np.tri(width, dtype=bool), (len(rows), 1, 1))
    positions = np.zeros((len(rows), width), dtype=np.int64)
    for index, row in enumerate(rows):
        positions[index, : len(row.prompt)] = range(len(row.prompt))
        for node, column in row.column.items():
            if node:
                parent = row.column[node[:-1]]
                visible[index, column] = visible[index, parent]
                visible[index, column, column] = True
                positions[index, column] = positions[index, parent] + 1
    # Additive, because eager attention would silently add a boolean mask as zeros and ones.
    mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(torch.from_numpy(~visible), torch.finfo(dtype).min)
    return {"attention_mask": mask[:, None], "position_ids": torch.from_numpy(positions)}


def _width(rows: Sequence[Row]) -> int:
    return max(len(row.tokens) for row in rows)
