"""What the monitor writes to the store, and what it reads back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gputui.core.job_records import HitJob, JobRecord
from gputui.core.model import Ack, Baseline, Finding, KernelEvent, Pause
from gputui.core.recovery_records import AutoState, NodeRecovery
from gputui.core.repair_state import RepairStatus
from gputui.core.telemetry import GpuIdentity

#: The node of a notice, which concerns the whole fleet.
FLEET = ""


class FaultKey(NamedTuple):
    node: str
    part: str
    rule: str


class ObservedFault(NamedTuple):
    node: str
    rack: str | None
    finding: Finding
    jobs: tuple[HitJob, ...] = ()

    @property
    def key(self) -> FaultKey:
        return FaultKey(self.node, *self.finding.key)


class MissedFault(NamedTuple):
    """A fault that ended before any monitor saw it, found later in the kernel log."""

    sighting: ObservedFault
    events: list[KernelEvent]


class JobInterval(NamedTuple):
    """A period in which a job ran."""

    job_id: str
    name: str
    user: str
    began_at: float
    ended_at: float
    gpus: int
    verdict: str
    step_s: float | None = None
    #: Shares of wall time.
    dataloader: float | None = None
    pcie: float | None = None
    checkpoint: float | None = None
    checkpoint_stall_s: float | None = None


@dataclass
class Observations:
    """What a monitor has seen since its last write."""

    gpus: dict[str, tuple[GpuIdentity, ...]] = field(default_factory=dict)
    events: list[tuple[str, KernelEvent]] = field(default_factory=list)
    missed: list[MissedFault] = field(default_factory=list)
    faults: dict[FaultKey, ObservedFault] = field(default_factory=dict)
    recovered: set[FaultKey] = field(default_factory=set)
    #: Nodes monitored for long enough that any fault missing from `faults` has ended.
    settled: set[str] = field(default_factory=set)
    stints: list[JobInterval] = field(default_factory=list)
    baselines: dict[str, Baseline] = field(default_factory=dict)
    jobs: list[JobRecord] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def clear(self) -> None:
        for each in vars(self).values():
            each.clear()


class OperatorState(NamedTuple):
    """What operators have decided, which every monitor applies."""

    pauses: dict[str, Pause]
    #: When each node was last returned to service. Its earlier events count as dealt with.
    returned_at: dict[str, float]
    #: The number of drains and undrains. When it grows, the scheduler is read again.
    changes: int
    repairs: dict[str, RepairStatus]
    #: The newest audit entry, and when a run last ended.
    latest: tuple[int | None, float | None] = (None, None)
    acks: Mapping[FaultKey, Ack] = {}
    #: By node, when each GPU was last reset. The key None stands for every GPU.
    reset_at: Mapping[str, Mapping[int | None, float]] = {}
    #: Those under way, and those that left their node out of service.
    recoveries: Mapping[str, NodeRecovery] = {}
    automation: AutoState = AutoState()


# Released names.
Stint = JobInterval
Directives = OperatorState
IncidentKey = FaultKey
Sighting = ObservedFault
Missed = MissedFault
