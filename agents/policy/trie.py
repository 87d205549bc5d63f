"""The token trie of the replies that a model may give."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tjpo_gym.errors import InputError

Tokens = tuple[int, ...]


class Fork(NamedTuple):
    """A point at which the replies differ: the tokens so far, and those that may come next."""

    prefix: Tokens
    options: Tokens


class Trie:
    """Holds only the forks, since a token with no alternative has probability 1 and needs no model.

    `paths[r]` spells `replies[r]`, as the index of each fork on its way and of the option that it takes there.
    """

    def __init__(self, tokens_by_reply: Mapping[str, Tokens]) -> None:
        options: dict[Tokens, set[int]] = defaultdict(set)
        for tokens in tokens_by_reply.values():
            for length, token in enumerate(tokens):
                options[tokens[:length]].add(token)
        spelled: dict[Tokens, str] = {}
        for reply, tokens in tokens_by_reply.items():
            if spelled.setdefault(tokens, reply) != reply or tokens in options:
                raise InputError(f"the model's tokenizer cannot tell {reply!r} from another admissible reply.")

        self.replies, self.spellings = tuple(tokens_by_reply), tuple(tokens_by_reply.values())
        self._hash = hash(self.spellings)
        self.forks = [Fork(prefix, tuple(sorted(tokens))) for prefix, tokens in options.items() if len(tokens) > 1]
        fork_at = {fork.prefix: index for index, fork in enumerate(self.forks)}
        self.paths = [
            [
                (fork, self.forks[fork].options.index(token))
                for length, token in enumerate(tokens)
                if (fork := fork_at.get(tokens[:length])) is not None
            ]
            for tokens in tokens_by_reply.values()
        ]

    # By value, so that the tries of different processes merge.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trie) and self.spellings == other.spellings

    def __hash__(self) -> int:
        return self._hash
