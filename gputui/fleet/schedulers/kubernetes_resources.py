"""Which of Kubernetes' extended resources are GPUs, and how many physical GPUs they stand for."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from gputui.fleet.schedulers.partitions import WholeGpus, mode_in, whole_gpus

_NVIDIA, _SHARED = "nvidia.com/gpu", ".shared"
_PROFILE = r"(?:([0-9]{1,2})c\.)?([0-9]{1,2})g\.[0-9]+gb"
# Whole names: HAMi's `nvidia.com/gpumem` and `nvidia.com/gpucores` are amounts of one GPU.
_GPU_RESOURCE = re.compile(
    rf"nvidia\.com/gpu(\.shared)?|nvidia\.com/mig-{_PROFILE}([.-][\w.-]+)?"
    r"|amd\.com/(gpu|[sdtqc]px_nps[0-9])"
)
# No GPU has more, so a count made from this is never too high, and no GPU reads as missing.
_SLICES_PER_GPU = 7
_HAMI_DEVICES = "hami.io/node-nvidia-register"
_AMD = "amd.com/"
# AMD's node labeller writes the first, and its manual names the second.
_AMD_MODE_LABELS = ("amd.com/gpu.compute-memory-partition", "amd.com/compute-memory-partition")
_HEALTH_LABEL = re.compile(r"metricsexporter\.amd\.com\.gpu\.[0-9]{1,3}\.state")


def gpu_amounts(resources: Mapping[str, str]) -> dict[str, int]:
    """Of a capacity or a container's limits, the GPUs, their shares and their partitions."""
    return {name: _count(n) for name, n in resources.items() if _GPU_RESOURCE.fullmatch(name)}


def physical_gpus(
    capacity: Mapping[str, int],
    allocatable: Mapping[str, int],
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
) -> WholeGpus:
    if any(amount for name, amount in capacity.items() if name.startswith(_AMD)):
        return whole_gpus(_by_mode(capacity, labels), _by_mode(allocatable, labels))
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
    return WholeGpus(gpus, min(gpus, math.ceil(withheld)), from_partitions=False)


def unhealthy_labels(labels: Mapping[str, str]) -> tuple[str, ...]:
    """Those by which AMD's metrics exporter marks a GPU, or a partition."""
    marked = (key for key, value in labels.items() if value == "unhealthy")
    return tuple(sorted(filter(_HEALTH_LABEL.fullmatch, marked)))


def _by_mode(amounts: Mapping[str, int], labels: Mapping[str, str]) -> Counter[str]:
    """Under the device plugin's "single" strategy, partitions go by the name of a GPU."""
    labelled = mode_in(" ".join(labels.get(label, "") for label in _AMD_MODE_LABELS))
    # A label that still says SPX beside 64 devices is out of date.
    unnamed = "" if labelled == "spx" else labelled
    counts = Counter[str]()
    for name, amount in amounts.items():
        if name.startswith(_AMD):
            counts[mode_in(name) or unnamed] += amount
    return counts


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
