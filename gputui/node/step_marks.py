"""Lets any user of a node see that a step is running, though only its owner can read its folder.

The mark is a name in the abstract socket namespace. Nothing listens on it. The kernel lists it even
where /proc hides other users' processes, and removes it when its last process ends.
"""

import hashlib
import os
import re
import socket
import time
from typing import Optional


def mark_step(run: str, deadline_s: float) -> socket.socket:
    """The mark lasts until every process has closed the socket."""
    mark = socket.socket(socket.AF_UNIX)
    mark.bind(f"\0{_prefix(run)}-{os.getpid()}-{time.time() + deadline_s:.0f}")
    return mark


def seconds_left(run: str) -> Optional[float]:
    """Until the last deadline of the run's steps here. None if none is running."""
    with open("/proc/self/net/unix", errors="replace") as sockets:
        deadlines = re.findall(rf" @{_prefix(run)}-\d+-(\d+)$", sockets.read(), re.MULTILINE)
    return max(0.0, max(map(int, deadlines)) - time.time()) if deadlines else None


def _prefix(run: str) -> str:
    return "gputui-step-" + hashlib.sha256(run.encode()).hexdigest()[:16]
