"""Schedulers count each partition of a divided AMD GPU as a GPU. This counts whole ones."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from gputui.core.vendors import AMD

# By compute mode. An MI300A has 6 in CPX, so its count comes out low, and no GPU reads as missing.
_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_MODE = re.compile(rf"(?<![a-z])({'|'.join(_PARTITIONS)})(?![a-z])", re.IGNORECASE)


class WholeGpus(NamedTuple):
    gpus: int
    #: Of those, how many are withheld in whole or in part.
    withheld: int
    from_partitions: bool


def mode_in(name: str) -> str:
    """The compute mode in a name such as cpx_nps4, or "" if it has none."""
    found = _MODE.search(name)
    return found[1].lower() if found else ""


def whole_gpus(devices: Mapping[str, int], offered: Mapping[str, int] | None = None) -> WholeGpus:
    """Both count by compute mode, with "" for one that is not stated."""
    offered = devices if offered is None else offered
    board = AMD.most_gpus or 0
    # With no mode stated, more devices than a board has GPUs are a whole board's partitions.
    per_gpu = _PARTITIONS | {"": Fraction(max(devices.get("", 0), board), board)}

    def gpus(counts: Mapping[str, int]) -> Fraction:
        # For minutes after a change of mode, Kubernetes lists the partitions of both modes.
        return Fraction(min(board, sum(Fraction(n) / per_gpu[mode] for mode, n in counts.items())))

    count = math.ceil(gpus(devices))
    withheld = max(0, math.ceil(gpus(devices) - gpus(offered)))
    return WholeGpus(count, withheld, count < sum(devices.values()))
