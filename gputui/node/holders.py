"""The processes that have the node's GPUs open, as far as this user can see."""

import contextlib
import os
import re
from typing import Any, Collection, Dict, List

from .files import Files
from .processes import describe_processes

Holder = Dict[str, Any]

# The kernel cuts a process's name to 15 characters.
# A reset works with these running, and on Ampere's NVSwitch systems it needs Fabric Manager.
_PART_OF_THE_DRIVER = ("nvidia-persiste", "nv-fabricmanage")
# These keep every GPU open. They often run as root, whose open files we cannot read.
_KNOWN_HOLDERS = ("nv-hostengine", "dcgm-exporter", "nvidia-smi", "nvtop", "nvitop")
_DEVICE = re.compile(r"/dev/nvidia\d+$")
_LIBRARY = re.compile(r"/lib(?:nvidia-ml|cuda)\.so")


def find_holders(files: Files, listed_by_nvml: Collection[int] = ()) -> List[Holder]:
    """Each has a `pid`, a `name`, a `user`, a `job`, and `is_monitor` if it is gputui's sampler."""
    pids = [int(name) for name in files.names("/proc") if name.isdigit()]
    monitors = {pid for pid in pids if _is_sampler(files, pid)}
    holding = {pid for pid in pids if pid in monitors or _holds(files, f"/proc/{pid}/")}
    described = describe_processes(files, sorted(holding.union(listed_by_nvml)))
    return [
        dict(description, pid=pid, is_monitor=pid in monitors)
        for pid, description in described.items()
        if description["name"] not in _PART_OF_THE_DRIVER
        and (description["name"] or pid in listed_by_nvml)  # or it has just ended
    ]


def _is_sampler(files: Files, pid: int) -> bool:
    """Anyone may read a command line, so this finds other users' monitors too."""
    return files.text(f"/proc/{pid}/cmdline").endswith("\0gputui-sampler\0")


def _holds(files: Files, folder: str) -> bool:
    descriptors = files.names(folder + "fd")
    if not descriptors:
        return files.text(folder + "comm") in _KNOWN_HOLDERS
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if _DEVICE.match(os.readlink(files.root + folder + "fd/" + descriptor)):
                return True
    # Where there are device files, they decide: a daemon may keep NVML mapped after closing it.
    return not files.exists("/dev/nvidiactl") and bool(_LIBRARY.search(files.text(folder + "maps")))
