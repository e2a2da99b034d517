"""Loads weights from storage to RAM, and from there to each device. Each leg is verified."""

from __future__ import annotations

import time
from typing import Any

import torch

from . import blocks, common

_BLOCK_WORDS = blocks.BLOCK_BYTES // 8


def measure(folder: str, size_bytes: int) -> dict[str, Any]:
    numbers = range(max(1, size_bytes // blocks.BLOCK_BYTES))
    data, buffer = blocks.Blocks(), bytearray(len(numbers) * blocks.BLOCK_BYTES)
    blocks.require_room(folder, len(buffer))
    with blocks.nameless_file(folder) as file:
        data.write(file, numbers)
        blocks.rewind_uncached(file)
        start = time.perf_counter()
        blocks.read_into(file, buffer)
        read_s = time.perf_counter() - start
    weights = torch.frombuffer(buffer, dtype=torch.int64)
    parts = torch.split(weights, _BLOCK_WORDS)
    return {
        "read_gbs": len(buffer) / read_s / 1e9,
        "intact": all(data.holds(number, part) for number, part in enumerate(parts)),
        "copies": [_copy(weights, device) for device in common.devices()],
    }


def _copy(weights: torch.Tensor, device: torch.device) -> dict[str, Any]:
    """From pageable memory, as loaders do."""
    if device.type == "cuda":
        weights = weights[: torch.cuda.mem_get_info(device)[0] // 2 // 8]
    loaded = torch.empty_like(weights, device=device)
    loaded[:_BLOCK_WORDS].copy_(weights[:_BLOCK_WORDS])  # the driver sets up its staging buffers
    common.synchronize(device)
    start = time.perf_counter()
    loaded.copy_(weights)
    common.synchronize(device)
    seconds = time.perf_counter() - start
    parts = zip(torch.split(loaded, _BLOCK_WORDS), torch.split(weights, _BLOCK_WORDS))
    return {
        "gpu": device.index,
        "gbs": len(weights) * 8 / seconds / 1e9,
        "intact": all(torch.equal(there.cpu(), here) for there, here in parts),
    }


if __name__ == "__main__":
    common.report(**measure(**common.settings()))
