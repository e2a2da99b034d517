"""Which of Kubernetes' extended resources are GPUs, and how many physical GPUs they stand for."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

_NVIDIA, _SHARED = "nvidia.com/gpu", ".shared"
_PROFILE = r"(?:([0-9]{1,2})c\.)?([0-9]{1,2})g\.[0-9]+gb"
# Whole names: HAMi's `nvidia.com/gpumem` and `nvidia.com/gpucores` are amounts of one GPU.
_GPU_RESOURCE = re.compile(
    rf"nvidia\.com/gpu(\.shared)?|nvidia\.com/mig-{_PROFILE}([.-][\w.-]+)?|amd\.com/gpu"
)
# No GPU has more, so a count made from this is never too high, and no GPU reads as missing.
_SLICES_PER_GPU = 7
_HAMI_DEVICES = "hami.io/node-nvidia-register"


def gpu_amounts(resources: Mapping[str, str]) -> dict[str, int]:
    """Of a capacity or a container's limits, the GPUs, their shares and their MIG slices."""
    return {name: _count(n) for name, n in resources.items() if _GPU_RESOURCE.fullmatch(name)}


def physical_gpus(
    capacity: Mapping[str, int],
    allocatable: Mapping[str, int],
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
) -> tuple[int, int]:
    """How many GPUs a node has at least, and how many of them it withholds in whole or in part."""
    hami_gpus = len(set(re.findall(r"GPU-[0-9a-f-]{8,}", annotations.get(_HAMI_DEVICES, ""))))
    whole, slices, withheld = 0, 0, Fraction(0)
    for name, amount in capacity.items():
        replicas = _replicas(name, capacity, labels)
        if name == _NVIDIA and hami_gpus:
            replicas = max(replicas, -(amount // -hami_gpus))
        if size := _slices_in(name, labels):
            slices += size * (amount // replicas)
        else:
            whole += amount // replicas
        share = Fraction(size or _SLICES_PER_GPU, _SLICES_PER_GPU * replicas)
        withheld += share * max(0, amount - allocatable.get(name, 0))
    gpus = whole + math.ceil(slices / _SLICES_PER_GPU)
    return gpus, min(gpus, math.ceil(withheld))


def _replicas(name: str, capacity: Mapping[str, int], labels: Mapping[str, str]) -> int:
    """How many times each device is offered, under time-slicing or MPS."""
    if capacity.get(name + _SHARED):  # the shared ones have their own name
        return 1
    return _count(labels.get(f"{name.removesuffix(_SHARED)}.replicas", "")) or 1


def _slices_in(name: str, labels: Mapping[str, str]) -> int:
    """The compute slices in one MIG instance of this resource, or 0 for a whole GPU."""
    # Under MIG's "single" strategy, instances go by the name of a GPU, and only this label tells.
    text = labels.get(f"{_NVIDIA}.product", "") if name.startswith(_NVIDIA) else name
    found = re.search(rf"(?i)mig-{_PROFILE}", text)
    return int(found[1] or found[2]) if found else 0


def _count(quantity: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9})(k?)", quantity)
    return int(found[1]) * (1000 if found[2] else 1) if found else 0
