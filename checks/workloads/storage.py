"""Writes files as a checkpoint does, one for each stream, and reads them back."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from io import FileIO
from typing import Any

import torch
import torch.distributed as dist

from . import blocks, common

_ARRIVAL = timedelta(seconds=60)


class Gate:
    """Starts the nodes at once. Unlike a barrier, it opens for the rest when one is missing."""

    def __init__(self, meeting: dict[str, Any] | None) -> None:
        self._store = None
        self._nodes = 1
        if meeting is not None:
            self._nodes = meeting["nodes"]
            with contextlib.suppress(RuntimeError):
                self._store = dist.TCPStore(  # type: ignore[attr-defined]
                    meeting["host"],
                    meeting["port"],
                    is_master=meeting["hosting"],
                    timeout=_ARRIVAL,
                    wait_for_workers=False,
                )

    @property
    def connected(self) -> bool:
        return self._store is not None

    def wait(self, name: str, timeout: timedelta) -> None:
        if self._store is None:
            return
        with contextlib.suppress(RuntimeError):  # its host has finished, or is gone
            if self._store.add(name, 1) < self._nodes:
                with contextlib.suppress(RuntimeError):
                    self._store.wait([f"{name}-open"], timeout)
            self._store.set(f"{name}-open", "")
            self._nodes = self._store.add(name, 0)  # the next gate waits only for those that came


def measure(given: dict[str, Any]) -> dict[str, Any]:
    count = max(1, given["size_bytes"] // blocks.BLOCK_BYTES)
    streams = min(given["streams"], count)
    numbers = [range(stream, count, streams) for stream in range(streams)]
    data, gate = blocks.Blocks(), Gate(given["meeting"])
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(streams))
        try:
            try:
                blocks.require_room(given["folder"], given["room_bytes"])
                files = [
                    stack.enter_context(blocks.nameless_file(given["folder"])) for _ in numbers
                ]
            finally:  # even a node that cannot go on lets the others do so
                gate.wait("write", _ARRIVAL)
            start = time.perf_counter()
            list(pool.map(data.write, files, numbers))
            write_s = time.perf_counter() - start
            list(pool.map(blocks.rewind_uncached, files))
        finally:
            gate.wait("read", timedelta(seconds=given["timeout_s"] / 2))
        start = time.perf_counter()
        damaged = sum(pool.map(_count_damaged, [data] * streams, files, numbers))
        read_s = time.perf_counter() - start
    return {
        "size_bytes": count * blocks.BLOCK_BYTES,
        "write_s": write_s,
        "read_s": read_s,
        "damaged_blocks": damaged,
        "in_step": gate.connected,
    }


def _count_damaged(data: blocks.Blocks, file: FileIO, numbers: range) -> int:
    buffer = bytearray(blocks.BLOCK_BYTES)
    words = torch.frombuffer(buffer, dtype=torch.int64)
    damaged = 0
    for number in numbers:
        blocks.read_into(file, buffer)
        damaged += not data.holds(number, words)
    return damaged


if __name__ == "__main__":
    torch.set_num_threads(1)  # the streams are the threads
    common.report(**measure(common.settings()))
