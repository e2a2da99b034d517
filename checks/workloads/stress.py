"""The same two matrix products over and over, each compared bit for bit with the first."""

from __future__ import annotations

import hashlib
import re
import time
from pathlib import Path
from typing import Any

import torch

from .per_gpu import large_matrix_size, random_tensors, report_each

_CPU_SIZE = 256
# The counts stay on the GPU, so that it always has work queued, except between batches.
_ROUNDS_PER_BATCH = 8


class Products:
    """Two products take turns in one buffer, so one that is not written cannot pass as right."""

    def __init__(self, device: torch.device, size: int) -> None:
        random = random_tensors(device)
        left, right = random(size, size), random(size, size)
        self._operands = ((left, right), (right, left))
        self._result = torch.empty_like(left)
        self.firsts = [torch.mm(*pair, out=self._result).clone() for pair in self._operands]
        self.count = self.wrong = self.nonfinite = 0

    def repeat_until(self, deadline: float) -> float:
        """Runs at least one batch, and returns the products a second."""
        started, before = time.perf_counter(), self.count
        self._run_batch()
        while time.perf_counter() < deadline:
            self._run_batch()
        return (self.count - before) / (time.perf_counter() - started)

    def _run_batch(self) -> None:
        differs, sums = [], []
        for _ in range(_ROUNDS_PER_BATCH):
            for pair, first in zip(self._operands, self.firsts):
                torch.mm(*pair, out=self._result)
                differs.append((self._result.view(torch.int64) != first.view(torch.int64)).any())
                sums.append(self._result.sum(dtype=torch.float32))  # one NaN spoils it
        self.count += len(differs)
        self.wrong += int(torch.stack(differs).sum())
        self.nonfinite += int((~torch.stack(sums).isfinite()).sum())


def measure(device: torch.device, seconds: float) -> dict[str, Any]:
    size = large_matrix_size(device) if device.type == "cuda" else _CPU_SIZE
    products = Products(device, size)
    started = time.perf_counter()
    products.repeat_until(started + seconds / 2)  # a cold GPU is faster than it will stay
    per_second = products.repeat_until(started + seconds)
    return {
        "tflops": per_second * 2 * size**3 / 1e12,
        "products": products.count,
        "wrong_products": products.wrong,
        "nonfinite_products": products.nonfinite,
        "digest": _digest(products.firsts),
        "platform": f"{_model(device)}, torch {torch.__version__}, size {size}",
    }


def _digest(matrices: list[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for matrix in matrices:
        raw = bytearray(matrix.numel() * matrix.element_size())  # a node may have no numpy
        torch.frombuffer(raw, dtype=torch.uint8).copy_(matrix.view(torch.uint8).flatten())
        digest.update(raw)
    return digest.hexdigest()


def _model(device: torch.device) -> str:
    """All about the device that decides which kernel runs, and so the order of its sums."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            kind = f"{gpu.name}, {gpu.gcnArchName}"
            return f"{kind}, {gpu.multi_processor_count} CUs, HIP {torch.version.hip}"
        return f"{gpu.name}, {gpu.multi_processor_count} SMs, CUDA {torch.version.cuda}"
    names = re.findall(
        r"^(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M
    )
    return ", ".join([*names[:1], torch.backends.cpu.get_cpu_capability()])


if __name__ == "__main__":
    if torch.version.hip:  # or rocBLAS may add with atomics, in an order that varies
        torch.use_deterministic_algorithms(True)
    report_each(measure, at_once=True)
