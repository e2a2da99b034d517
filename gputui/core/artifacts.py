"""The files that `gputui collect` fetches from a node, and parsers for them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gputui.core.text import clean
from gputui.core.vendors import Vendor

#: Those of an NVIDIA node.
BUG_REPORT, GPU_QUERY, CHASSIS_SERIAL, GPU_SLOTS = ITEMS = (
    "nvidia-bug-report",
    "nvidia-smi",
    "chassis-serial",
    "gpu-slots",
)


class Artifact(NamedTuple):
    """One collected item. Its content is loaded separately, since it may be megabytes."""

    node: str
    at: float
    item: str
    simulated: bool
    origin: str
    #: Why it is missing or incomplete.
    problem: str
    size: int

    @property
    def state(self) -> str:
        return "missing" if not self.size else "partial" if self.problem else "stored"


def items_of(vendor: Vendor) -> dict[str, str]:
    """What is collected from a node with this vendor's GPUs, each with its title."""
    return {
        **vendor.warranty.items,
        CHASSIS_SERIAL: "The chassis serial",
        GPU_SLOTS: "The GPU slots",
    }


def file_name(item: str, content: bytes) -> str:
    """The bug report is compressed only if the node has gzip."""
    if item == BUG_REPORT:
        return f"{item}.log{'.gz' * content.startswith(bytes((0x1F, 0x8B)))}"
    return f"{item}.txt"


def gpus_in_query(output: bytes) -> dict[str, dict[str, str]]:
    """Each GPU's known fields in a vendor's query, with the driver's, by its serial or UUID.

    The two GPUs of a GB200 share a serial, so each of those is under its serial and its address.
    """
    text = output.decode(errors="replace")
    head, *parts = re.split(r"(?m)^GPU ([0-9A-Fa-f:.]+)\s*$", text)
    gpus = [
        _fields(head) | {"Bus Id": clean(address, 100)} | _fields(section)
        for address, section in zip(parts[::2], parts[1::2], strict=True)
    ]
    named = [(serial_in(gpu), gpu) for gpu in gpus]
    counts = Counter(serial for serial, _ in named)
    return {f"{s} {gpu['Bus Id']}" if s and counts[s] > 1 else s: gpu for s, gpu in named}


def serial_in(fields: Mapping[str, str]) -> str:
    return fields.get("Serial Number") or fields.get("GPU UUID", "")


def _fields(section: str) -> dict[str, str]:
    lines = (line.partition(" : ") for line in section.splitlines())
    return {
        name.strip(): clean(value.strip(), 100)
        for name, _, value in lines
        if value.strip() not in ("", "N/A", "Unknown Error", "GPU is lost")
    }


# Released names.
Exhibit = Artifact
