"""What `gputui collect` brings from a node, and what can be read from it."""

import re
from typing import NamedTuple

from gputui.text import clean

BUG_REPORT, GPU_QUERY, CHASSIS_SERIAL, GPU_SLOTS = ITEMS = (
    "nvidia-bug-report",
    "nvidia-smi",
    "chassis-serial",
    "gpu-slots",
)


class Exhibit(NamedTuple):
    """One item of a collection. Its content is read apart, since it may be megabytes."""

    node: str
    at: float
    item: str
    simulated: bool
    origin: str
    #: Why it is missing, or not whole.
    problem: str
    size: int

    @property
    def state(self) -> str:
        return "missing" if not self.size else "partial" if self.problem else "stored"


def file_name(item: str, content: bytes) -> str:
    """The bug report is packed only where the node has gzip."""
    if item == BUG_REPORT:
        return f"{item}.log{'.gz' * content.startswith(bytes((0x1F, 0x8B)))}"
    return f"{item}.txt"


def gpus_in_query(output: bytes) -> dict[str, dict[str, str]]:
    """Each GPU's known fields in `nvidia-smi -q`, with the driver's, by its serial or UUID."""
    head, *sections = re.split(r"(?m)^GPU [0-9A-Fa-f:.]+\s*$", output.decode(errors="replace"))
    gpus = (_fields(head) | _fields(section) for section in sections)
    return {gpu.get("Serial Number") or gpu.get("GPU UUID", ""): gpu for gpu in gpus}


def _fields(section: str) -> dict[str, str]:
    lines = (line.partition(" : ") for line in section.splitlines())
    return {
        name.strip(): clean(value.strip(), 100)
        for name, _, value in lines
        if value.strip() not in ("", "N/A", "Unknown Error", "GPU is lost")
    }
