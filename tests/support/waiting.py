"""Tests wait for a condition, never for a length of time. The deadline only ends a failing test."""

import asyncio
import time

DEADLINE_S = 60


def until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


async def eventually(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.05)
    return value
