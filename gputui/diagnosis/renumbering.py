"""When nodes join or leave, everything that is kept by a node's index moves to its new one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
A = TypeVar("A", bound=NDArray[Any])

#: The old index of a node that has joined, and the new index of one that has left.
ABSENT = -1


class Renumbering:
    def __init__(self, old_indices: Sequence[int]) -> None:
        """`old_indices` has one for each node of the new fleet."""
        self._old = np.array(old_indices, dtype=np.intp)
        self.new_index = {old: new for new, old in enumerate(old_indices) if old != ABSENT}

    def array(self, values: A, fill: float, axis: int = 0) -> A:
        moved: Any = np.take(values, self._old, axis=axis)
        np.moveaxis(moved, axis, 0)[self._old == ABSENT] = fill
        return moved  # type: ignore[no-any-return]

    def items(self, values: Sequence[T], make: Callable[[], T]) -> list[T]:
        return [make() if old == ABSENT else values[old] for old in self._old.tolist()]

    def keys(self, values: Mapping[int, T]) -> dict[int, T]:
        return {self.new_index[old]: each for old, each in values.items() if old in self.new_index}
