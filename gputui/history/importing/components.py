"""What sites call each component."""

import functools
import re

from gputui.core.model import Component

# The first component with a word in the name wins, so "GPU fan" is cooling and "NIC cable" a cable.
_WORDS = {
    Component.OTHER: "other",
    Component.DRIVER: "drivers?|cuda",
    Component.COOLING: "cooling|fans?|thermal|overheat(?:ing)?|temperature|cdu|coolant|cold ?plate"
    "|heat ?sink|leak|pump",
    Component.POWER: "power|psus?|pdu|vrm|ups",
    Component.CABLE: "cables?|cabling|optics?|optical|transceivers?"
    "|fib(?:er|re)|[oq]?sfp\\d*|aoc|dac",
    Component.NVSWITCH: "nv ?switch\\d*|sxid",
    Component.NVLINK: "nv ?link\\d*",
    Component.XGMI: "xgmi\\d*|infinity fabric",
    Component.RAM: "ram|dimms?|ddr\\d?|edac|(?:host|system|cpu|main) (?:memory|dram|ecc)|^memory$",
    Component.HBM: "hbm\\w*|(?:gpu|device|video) (?:mem|memory|dram)|vram|sram|ecc|[ds]be"
    "|double bit|row remap\\w*",
    Component.PCIE: "pcie?|aer|riser|retimer|otb|off (?:the )?bus|xid 79",
    Component.NIC: "nics?|hca|infiniband|ib|roce|ethernet|network|connectx|mlx5",
    Component.DISK: "disks?|ssd|hdd|nvme|drive|raid|storage",
    Component.CPU: "cpu\\d*|processor|mce",
    Component.SOFTWARE: "software|sw|os|operating system|kernel|nccl|application|file ?system|oom",
    Component.GPU: "gpu\\d*|gpus|graphics|accelerator|xid|gsp|[abhv][12]00|mi[123]\\d\\d[ax]?|oam",
    Component.CONNECTION: "connection|ssh|unreachable",
}
_PATTERNS = {component: re.compile(rf"\b(?:{words})\b") for component, words in _WORDS.items()}


@functools.lru_cache(4096)
def component_called(name: str) -> Component | None:
    words = " ".join(re.findall(r"[^\W_]+", name.lower()))
    return next((each for each, pattern in _PATTERNS.items() if pattern.search(words)), None)
