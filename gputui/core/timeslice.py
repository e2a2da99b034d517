"""Cuts long work on the event loop into slices, so that a key press never waits long."""

import asyncio
import time
from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

SLICE_S = 0.003


async def in_slices(work: Iterable[None], spent_s: float = 0.0) -> float:
    """`work` yields wherever it may be interrupted.

    It returns how much of its last slice it has used. A caller whose next work may follow with no
    wait passes that on as `spent_s`.
    """
    slice_began = time.monotonic() - spent_s
    for _ in work:
        if time.monotonic() - slice_began > SLICE_S:
            await asyncio.sleep(SLICE_S)
            slice_began = time.monotonic()
    return time.monotonic() - slice_began


def at_once(work: Generator[None, None, T]) -> T:
    """Its result, for a caller that has no keys to let in."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result
