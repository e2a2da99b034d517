"""The device that this rank trains on: what it is, and how its memory is measured."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .plan import PlanError


class Cpu:
    name = "the CPU"
    capability = (0, 0)
    architecture = None
    place = torch.device("cpu")
    gpu_indices: tuple[int, ...] = ()

    def free_bytes(self) -> int:
        """This rank's share of the host's free memory."""
        free: int = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with contextlib.suppress(OSError, IndexError):
            meminfo = Path("/proc/meminfo").read_text()
            free = 1024 * int(meminfo.split("MemAvailable:")[1].split()[0])
        return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def peak_bytes(self, work: Callable[[], object]) -> int:
        tensors = LiveTensors()
        with tensors:
            work()
        return tensors.peak

    def release(self) -> None:
        """The CPU's allocator keeps no cache."""


class Gpu:
    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)  # or NCCL would send every rank's answer from GPU 0
        found = torch.cuda.get_device_properties(index)
        self.name: str = found.name
        self.capability: tuple[int, int] = (found.major, found.minor)
        # As in gfx942:sramecc+:xnack-. A build for CUDA has the GPU's name there.
        self.architecture = found.gcnArchName.partition(":")[0] if torch.version.hip else None
        self.place = torch.device("cuda", index)
        self.gpu_indices = (index,)
        self._index = index

    def free_bytes(self) -> int:
        self.release()
        free, _ = torch.cuda.mem_get_info(self._index)
        return free

    def peak_bytes(self, work: Callable[[], object]) -> int:
        before = torch.cuda.memory_allocated(self._index)
        torch.cuda.reset_peak_memory_stats(self._index)
        work()
        torch.cuda.synchronize(self._index)  # so that a kernel's failure is raised here
        return torch.cuda.max_memory_allocated(self._index) - before

    def release(self) -> None:
        torch.cuda.empty_cache()


def find(model: torch.nn.Module, asked: torch.device | str | None) -> Cpu | Gpu:
    """The device asked for, or the model's GPU, or the local rank's GPU, or the CPU."""
    has_gpu = torch.cuda.is_available()
    if asked is None:
        on_gpus = (weights.device for weights in model.parameters() if weights.is_cuda)
        asked = next(on_gpus, "cuda" if has_gpu else "cpu")
    place = torch.device(asked)
    if place.type == "cpu":
        return Cpu()
    if place.type != "cuda" or not has_gpu:
        raise PlanError(
            f"Cannot plan for {place}: use the CPU, or a CUDA or ROCm GPU that torch sees."
        )
    if place.index is not None:
        return Gpu(place.index)
    local_rank = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    return Gpu(local_rank % torch.cuda.device_count())  # a task may be shown its own GPU alone


def ran_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, and the libraries of CUDA and ROCm, raise a plain RuntimeError."""
    signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "StatusAllocFailed")
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def storages(values: object) -> Iterator[torch.UntypedStorage]:
    """The storages of the tensors in nested lists and dicts."""
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                yield from storages([value._indices(), value._values()])
            elif value.layout == torch.strided:
                yield value.untyped_storage()


class LiveTensors(TorchDispatchMode):
    """Counts the bytes that operators allocate, until they are freed. Torch has no CPU counter."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # torch.tensor() fills its storage first, and only then shows it here.
        given = () if func is torch.ops.aten.lift_fresh.default else (args, kwargs)
        for storage in set(storages(result)) - set(storages(given)):
            self.live += storage.nbytes()
            weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _freed(self, count: int) -> None:
        self.live -= count
