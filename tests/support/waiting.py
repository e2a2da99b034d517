"""Tests wait for a condition, never for a length of time. The deadline only ends a failing test."""

import asyncio
import time

DEADLINE_S = 120


def until(condition, deadline_s=DEADLINE_S):
    deadline = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


async def eventually(condition, deadline_s=DEADLINE_S):
    deadline = time.monotonic() + deadline_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.05)
    return value
