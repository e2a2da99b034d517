"""What GPUs were used for, as the recorder stores it."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Use(enum.IntEnum):
    """Each second of a GPU is one of these. The numbers are stored, so never change them."""

    BUSY = 0
    ALLOCATED_IDLE = 1
    FREE = 2
    OUT_OF_SERVICE = 3
    UNRECORDED = 4

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def label(self) -> str:
        return "allocated but idle" if self is Use.ALLOCATED_IDLE else self.key.replace("_", " ")


class Label(NamedTuple):
    """Who held the GPUs, or else why they were out of service."""

    user: str = ""
    account: str = ""
    cause: str = ""


class Entry(NamedTuple):
    node: str
    label: Label
    use: Use
    gpu_s: float


class Observed(NamedTuple):
    """A few seconds of the fleet. Each node's entries add up to its GPUs for all of that time."""

    began_at: float
    ended_at: float
    #: 0 for a node that is in the fleet, but whose GPUs are not known yet.
    gpus: dict[str, int]
    entries: Sequence[Entry]


#: Entries as they are stored, with ids for the node and the label.
ENTRIES = np.dtype([("node", "<u4"), ("label", "<u4"), ("use", "u1"), ("gpu_s", "<f4")])


class Slice(NamedTuple):
    """No two slices hold the same node at the same time."""

    began_at: float
    ended_at: float
    entries: NDArray[np.void]


class Member(NamedTuple):
    """A node, and when it was in the fleet. Either end may be infinite."""

    id: int
    name: str
    gpus: int
    since: float
    until: float


class TimedHours(NamedTuple):
    """The GPU-hours of jobs with the timing hook, and those of them that each stall took."""

    total: float
    dataloader: float
    pcie: float
    checkpoint: float

    @property
    def goodput(self) -> float | None:
        stalled = self.dataloader + self.pcie + self.checkpoint
        return max(0.0, 1 - stalled / self.total) if self.total else None
