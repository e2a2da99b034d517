"""Shared by the workloads that measure each GPU alone."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from . import common

#: Odd, with well-mixed bits: its multiples, which wrap, differ in every part of a word.
SCRAMBLER = 0x1E3779B97F4A7C15

_TIMED_ROUNDS = 5
_ROUND_S = 0.04


def report_each(measure: Callable[..., dict[str, Any]], *, at_once: bool) -> None:
    """Reports `measure(device, **settings)` for every device. One's failure stops no other."""
    # Threads that compete for cores make a CPU's rates erratic, and may reorder its sums.
    torch.set_num_threads(1)
    settings, devices = common.settings(), common.devices()

    def report(device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.no_grad():
            common.report(gpu=device.index or 0, **measure(device, **settings))

    with ThreadPoolExecutor(len(devices) if at_once else 1) as pool:
        # Starting CUDA on one GPU stalls the others, so that comes first. An error will recur.
        wait([pool.submit(torch.zeros, [1], device=device) for device in devices])
        outcomes = [pool.submit(report, device) for device in devices]
    for device, outcome in zip(devices, outcomes):
        if error := outcome.exception():
            # CUDA's messages seldom say which GPU they are about.
            where = common.name_of(device)
            named = RuntimeError(f"on {where}, {type(error).__name__}: {error}")
            raise named.with_traceback(error.__traceback__)


def matrix_dtype(device: torch.device) -> torch.dtype:
    """The type that the device is built to multiply, and that its datasheet quotes."""
    if device.type == "cpu":
        return torch.float32
    # On ROCm this is the architecture's major number: 9 for every Instinct.
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def large_matrix_size(gpu: torch.device) -> int:
    """Far beyond the caches, and the same for all GPUs of a model, whatever is free now."""
    return 16384 if torch.cuda.get_device_properties(gpu).total_memory > 12e9 else 8192


def random_tensors(device: torch.device) -> Callable[..., torch.Tensor]:
    """Makes tensors of the given shapes. Each maker gives the same ones in the same order."""
    generator, dtype = torch.Generator(device).manual_seed(0), matrix_dtype(device)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def claim(device: torch.device, block_bytes: int, count: int) -> list[torch.Tensor]:
    """Allocates `count` blocks of 64-bit words, or as many as fit."""
    blocks = []
    for _ in range(count):
        try:
            blocks.append(torch.empty(block_bytes // 8, dtype=torch.int64, device=device))
        except torch.cuda.OutOfMemoryError:
            break
    return blocks


def timed(device: torch.device, work: Callable[[], object], times: int = 1) -> float:
    """Seconds for each call. A GPU only queues what it is given, so this waits for it."""
    common.synchronize(device)
    started = time.perf_counter()
    for _ in range(times):
        work()
    common.synchronize(device)
    return (time.perf_counter() - started) / times


def best_seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The best of several rounds, since whatever else the host does can only add time."""
    work()  # the first call loads kernels and claims memory
    times = math.ceil(_ROUND_S / timed(device, work))
    return min(timed(device, work, times) for _ in range(_TIMED_ROUNDS))
