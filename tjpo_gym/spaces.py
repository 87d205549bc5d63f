"""A Gymnasium space for any string.

`gymnasium.spaces.Text` will not do: it has a fixed alphabet, and `AsyncVectorEnv` reads its shared memory only
once, before anything is written, so that every observation comes back as "000...".
"""

import multiprocessing
from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.vector import utils as vector_utils

from tjpo_gym.errors import InputError

__all__ = ["String"]

SHARED_BYTES = 2**18
_HEADER_BYTES = 4


class String(Space[str]):
    """Contains every string. `sample` draws one of `examples`."""

    def __init__(self, *, examples: Sequence[str] = ("",)) -> None:
        super().__init__()
        self.examples = tuple(examples)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: None = None, probability: None = None) -> str:
        return self.examples[self.np_random.integers(len(self.examples))]

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, String) and self.examples == other.examples

    def __repr__(self) -> str:
        return "String()"


class _SharedStrings(Sequence[str]):
    """A live view of the workers' buffers. The copy that `AsyncVectorEnv` hands out is a plain tuple."""

    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = buffers

    def __len__(self) -> int:
        return len(self._buffers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        buffer = self._buffers[index]
        length = int.from_bytes(buffer[:_HEADER_BYTES])
        return buffer[_HEADER_BYTES : _HEADER_BYTES + length].decode(errors="surrogatepass")

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[str, ...]:
        return tuple(self)


@vector_utils.create_shared_memory.register(String)
def _create_buffers(space: String, n: int = 1, ctx: Any = multiprocessing) -> list[Any]:
    return [ctx.RawArray("c", _HEADER_BYTES + SHARED_BYTES) for _ in range(n)]


@vector_utils.read_from_shared_memory.register(String)
def _view_buffers(space: String, shared_memory: list[Any], n: int = 1) -> _SharedStrings:
    return _SharedStrings(shared_memory)


@vector_utils.write_to_shared_memory.register(String)
def _write_buffer(space: String, index: int, value: str, shared_memory: list[Any]) -> None:
    data = value.encode(errors="surrogatepass")
    if len(data) > SHARED_BYTES:
        raise InputError(
            f"an observation of {len(data)} bytes exceeds the {SHARED_BYTES} that shared memory holds; "
            "pass shared_memory=False to AsyncVectorEnv."
        )
    shared_memory[index][: _HEADER_BYTES + len(data)] = len(data).to_bytes(_HEADER_BYTES) + data
