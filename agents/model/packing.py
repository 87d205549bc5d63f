"""Sequence packing: lays sequences out as trees of tokens, so that a shared prefix is computed once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Tokens = tuple[int, ...]

_OPEN = 2**31


class Query(NamedTuple):
    """A prompt and distinct continuations of it, which must be computed in the same pass."""

    prompt: Tokens
    branches: Sequence[Tokens]


class Row:
    """One sequence of a batch: a tree of tokens, in depth-first order.

    The token in column `c` is seen by the columns from `c` up to `ends[c]`, which are its descendants.
    `paths[prompt, branch]` lists the columns that spell `prompt + branch`. All of them start with `cached`, which is
    not run again.
    """

    def __init__(self, queries: Iterable[Query] = (), cached: Tokens = ()) -> None:
        self.cached = cached
        self.queries: list[Query] = []
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.paths: dict[tuple[Tokens, Tokens], list[int]] = {}
        self._last: Tokens = ()
        self._path: list[int] = []
        for query in queries:
            self.add(query)

    @property
    def is_chain(self) -> bool:
        return len(self._path) == len(self.tokens)

    def add(self, query: Query) -> int:
        """Append a query, and return how many of its tokens the row already held."""
        held: list[int] = []
        for branch in sorted(query.branches):
            sequence = query.prompt + branch
            width = len(self.tokens)
            shared = common_length(self._last, sequence, len(query.prompt) if held else 0)
            for column in self._path[shared:]:
                self.ends[column] = width
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.ends += [_OPEN] * (len(sequence) - shared)
            self._last = sequence
            self._path = [*self._path[:shared], *range(width, len(self.tokens))]
            self.paths[query.prompt, branch] = self._path
            held.append(shared)
        self.queries.append(query)
        return held[0]


Room = Callable[[Sequence[Row]], float]


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Decides which queries share a row, and which rows a micro-batch. Costs are in tokens."""

    token_budget: int
    attention_width: float  # In a row this wide, attention costs as much as the rest of the model.
    pass_cost: float  # What one more pass costs, in reading the weights or launching kernels.
    join_prompts: bool
    row_cost: float = 0.0  # What one more row costs, in padding or in a pass of its own.

    def as_trees(
        self,
        queries: Sequence[Query],
        cached_prefix: Callable[[Tokens], Tokens] = lambda prompt: (),
        room: Room | None = None,
    ) -> Iterator[list[Row]]:
        """Yield the rows of each micro-batch.

        The start of a prompt that `cached_prefix` gives is not run. `room` says how much of the budget each row of a
        pass takes, if not the greatest width.
        """
        if not self.join_prompts and len({query.prompt for query in queries}) == len(queries):
            return self._passes([[Row([query])] for query in queries])
        by_prefix = defaultdict(list)
        for query in sorted(queries):
            by_prefix[cached_prefix(query.prompt)].append(query)
        rows = [[Row(cut, start)] for start, some in by_prefix.items() for cut in self._cheapest_cuts(some, len(start))]
        # The widest go first, so that the rest fit in the memory they free.
        return reversed(list(self._passes(rows, room)))

    def as_chains(self, queries: Sequence[Query]) -> Iterator[list[Row]]:
        """Yield micro-batches of rows that do not branch, for a model that cannot take a tree's mask."""
        return self._passes([_row_for_each_branch(query) for query in queries])

    def _cheapest_cuts(self, queries: list[Query], cached: int) -> list[list[Query]]:
        """Split sorted queries into rows. A cut repeats shared tokens, but attention is quadratic in a row's width."""
        tree = Row()
        shared, widths = np.array([(tree.add(query), len(tree.tokens)) for query in queries]).reshape(-1, 2).T
        left_out = np.concatenate([[0], widths[:-1]]) - shared  # Of the tree, by a row that starts at each query.
        best = np.zeros(len(queries) + 1)
        starts = []
        for end, tree_width in enumerate(widths, start=1):
            width = tree_width - left_out[:end]
            costs = best[:end] + self.row_cost + (width - cached) * (1 + width / self.attention_width)
            costs[:-1][width[:-1] > self.token_budget] = np.inf
            starts.append(int(costs.argmin()))
            best[end] = costs.min()
        bins = []
        end = len(queries)
        while end:
            bins.append(queries[starts[end - 1] : end])
            end = starts[end - 1]
        return bins

    def _passes(self, inseparable: list[list[Row]], room: Room | None = None) -> Iterator[list[Row]]:
        batch: list[Row] = []
        for rows in sorted(inseparable, key=uncached_width):
            padding = sum(uncached_width(rows) - uncached_width([row]) for row in batch) if self.join_prompts else 0
            size = (len(batch) + len(rows)) * (room or width_of)([*batch, *rows] if rows[0].cached else rows)
            if batch and (size > self.token_budget or padding > self.pass_cost):
                yield batch
                batch = []
            batch += rows
        if batch:
            yield batch


def common_length(first: Sequence[object], second: Sequence[object], known: int = 0) -> int:
    """Return the length of the common prefix, of which `known` tokens need no checking."""
    limit = min(len(first), len(second))
    return next((index for index in range(known, limit) if first[index] != second[index]), limit)


def width_of(rows: Sequence[Row]) -> int:
    return max(len(row.tokens) for row in rows)


def uncached_width(rows: Sequence[Row]) -> int:
    return max(len(row.tokens) - len(row.cached) for row in rows)


def _row_for_each_branch(query: Query) -> list[Row]:
    chains: list[list[Tokens]] = []
    for branch in sorted(query.branches):
        if chains and branch[: len(chains[-1][-1])] == chains[-1][-1]:
            chains[-1].append(branch)
        else:
            chains.append([branch])
    return [Row([Query(query.prompt, chain)]) for chain in chains]
