"""Which boot the node is on, and whose GPUs it has.

It leaves their driver alone, so a paused or hung node answers too.
"""

from typing import Any, Dict

from .backends import backend_of
from .files import Files

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def read_boot(request: Dict[str, Any]) -> Dict[str, Any]:
    files = Files.of_this_host()
    uptime_s = files.text("/proc/uptime").partition(" ")[0]
    return {
        "id": files.text(BOOT_ID),
        "uptime_s": float(uptime_s) if uptime_s else None,
        "vendor": backend_of(files).vendor,
    }
