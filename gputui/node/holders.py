"""The processes that have the node's GPUs open, as far as this user can see."""

import contextlib
import os
import re
from typing import Any, Collection, Dict, List, Type

from .backend import Backend
from .backends import backend_of
from .files import Files
from .processes import describe_processes

Holder = Dict[str, Any]


def find_holders(files: Files, listed_by_nvml: Collection[int] = ()) -> List[Holder]:
    """Each has a `pid`, a `name`, a `user`, a `job`, and `is_monitor` if it is gputui's sampler."""
    backend = backend_of(files)
    pids = [int(name) for name in files.names("/proc") if name.isdigit()]
    monitors = {pid for pid in pids if _is_sampler(files, pid)}
    holding = {pid for pid in pids if pid in monitors or _holds(files, backend, f"/proc/{pid}/")}
    listed = {*listed_by_nvml, *backend.other_holders(files, pids)}
    described = describe_processes(files, sorted(holding | listed))
    return [
        dict(description, pid=pid, is_monitor=pid in monitors)
        for pid, description in described.items()
        if description["name"] not in backend.part_of_the_driver
        # With no name it has just ended, or is outside this container.
        and (description["name"] or pid in listed_by_nvml or (pid in listed and pid not in pids))
    ]


def _is_sampler(files: Files, pid: int) -> bool:
    """Anyone may read a command line, so this finds other users' monitors too."""
    return files.text(f"/proc/{pid}/cmdline").endswith("\0gputui-sampler\0")


def _holds(files: Files, backend: Type[Backend], folder: str) -> bool:
    descriptors = files.names(folder + "fd")
    if not descriptors:
        return files.text(folder + "comm") in backend.known_holders
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            target = os.readlink(files.root + folder + "fd/" + descriptor)
            if re.fullmatch(backend.device_files, target):
                return True
    return False
