from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tjpo_gym.agents.model.packing import Packer, Query, Row


def sequences(shortest):
    return st.lists(st.integers(0, 1), min_size=shortest, max_size=6).map(tuple)


QUERIES = st.lists(
    st.builds(Query, sequences(1), st.lists(sequences(0), min_size=1, max_size=3, unique=True)), min_size=1, max_size=6
)


def packer(**changes):
    return Packer(**{"token_budget": 100, "attention_width": 10, "pass_cost": 100, "join_prompts": True} | changes)


@given(QUERIES)
def test_each_token_sees_its_own_sequence_and_nothing_else(queries):
    row = Row(queries)
    for prompt, branches in queries:
        for branch in branches:
            for position, column in enumerate(row.paths[prompt, branch]):
                seen = [row.tokens[other] for other in range(column + 1) if column < row.ends[other]]
                assert (tuple(seen), row.positions[column]) == ((prompt + branch)[: position + 1], position)


@given(st.sets(sequences(1), min_size=1))
def test_sorted_sequences_take_a_column_for_each_distinct_prefix(prompts):
    prefixes = {prompt[:length] for prompt in prompts for length in range(1, len(prompt) + 1)}
    assert len(Row(Query(prompt, [()]) for prompt in sorted(prompts)).tokens) == len(prefixes)


@given(QUERIES, st.integers(1, 20), st.sampled_from([0, 3]))
def test_the_rows_are_the_cheapest_of_all_cuts_within_the_budget(queries, budget, row_cost):
    def cost(rows):
        if any(len(row.tokens) > budget and len(row.queries) > 1 for row in rows):
            return float("inf")
        return sum(row_cost + len(row.tokens) * (1 + len(row.tokens) / 10) for row in rows)

    ordered, count = sorted(queries), len(queries)
    cuts = [(0, *inner, count) for size in range(count) for inner in combinations(range(1, count), size)]
    cheapest = min(cost([Row(ordered[start:end]) for start, end in pairwise(cut)]) for cut in cuts)
    rows = [row for batch in packer(token_budget=budget, row_cost=row_cost).as_trees(queries) for row in batch]
    assert sorted(query for row in rows for query in row.queries) == ordered
    assert cost(rows) == pytest.approx(cheapest)


def test_rows_go_into_separate_passes_where_padding_would_cost_more_and_the_widest_goes_first():
    queries = [Query((token,) * length, [()]) for token, length in enumerate((10, 11, 40))]
    passes = packer(token_budget=1000, pass_cost=20).as_trees(queries)
    assert [[len(row.tokens) for row in rows] for rows in passes] == [[40], [10, 11]]
