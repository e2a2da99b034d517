"""What every workload needs: its settings, its devices, and a way to report."""

from __future__ import annotations

import contextlib
import datetime
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

# DDP must not hold the last reference to a group. It would tear gloo's threads down without
# releasing the GIL, which one of them may be waiting for, and the rank would never end.
_GROUPS: list[object] = []


def settings() -> dict[str, Any]:
    given: dict[str, Any] = json.loads(sys.argv[1])
    return given


def report(**fields: Any) -> None:
    """Adds one record to the execution. NaN and infinity arrive as null."""
    line = json.dumps(_finite(fields)) + "\n"
    # One append of one line, so that the ranks of a node do not garble each other's.
    descriptor = os.open(os.environ["GPUTUI_RECORDS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def devices() -> list[torch.device]:
    """Every GPU or partition of one, in torch's order, or else the CPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus or [torch.device("cpu")]


def name_of(device: torch.device) -> str:
    """For a message. A record gives torch's own index, and the check finds its GPU."""
    if device.type == "cpu":
        return "the CPU"
    gpus = os.environ.get("GPUTUI_DEVICE_GPUS", "").split(",")
    return f"GPU {dict(enumerate(gpus)).get(device.index) or device.index}"


def showing_only(indices: list[int]) -> dict[str, str]:
    """The environment in which a child sees only these of this process's devices."""
    # HIP reads its own variable first. Either counts among what ROCR_VISIBLE_DEVICES leaves.
    names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]
    visible = next(filter(None, map(os.environ.get, names)), None)
    chosen = [visible.split(",")[index] if visible else str(index) for index in indices]
    return dict.fromkeys(names, ",".join(chosen))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def process_group(timeout_s: float = 120, *, also_gloo: bool = False) -> Iterator[torch.device]:
    """Joins torchrun's job, by NCCL on GPUs and by gloo without. It yields this rank's device.

    Beside NCCL, gloo is started only on request. It listens on the address of the host's name,
    which is often 127.0.1.1, and so cannot connect nodes between which NCCL works.
    """
    local = devices()
    device = local[int(os.environ["LOCAL_RANK"]) % len(local)]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    on_gpus = "cpu:gloo,cuda:nccl" if also_gloo else "nccl"
    dist.init_process_group(
        on_gpus if device.type == "cuda" else "gloo",
        timeout=datetime.timedelta(seconds=timeout_s),
    )
    _GROUPS.append(dist.group.WORLD)
    yield device
    dist.destroy_process_group()  # not after a failure, when it could wait for ranks that are gone


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
