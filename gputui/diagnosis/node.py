"""All that is known of one node, kept up to date from its agent's reports."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from gputui.diagnosis.counters import Counters
from gputui.diagnosis.event_log import EventLog
from gputui.diagnosis.kernel_lines import parse_message, slot_of
from gputui.model import (
    Ack,
    Finding,
    Job,
    KernelEvent,
    KernelMessage,
    LinkProblem,
    Pause,
    SchedulerNode,
    Severity,
    State,
)
from gputui.repair_loop import Standing
from gputui.telemetry import GpuIdentity, Health, Inventory, KernelLines, Xids


@dataclass(slots=True, eq=False)
class Node:
    name: str
    #: Its row in the telemetry window.
    index: int
    rack: str | None = None
    undelivered: bool = False
    configured_gpus: int | None = None

    problem: LinkProblem | None = None
    #: When it was last heard, or first tried.
    heard_at: float = 0.0
    live: bool = False
    login_noise: str = ""
    garbled_lines: int = 0
    dropped_kernel_lines: int = 0

    inventory: Inventory | None = None
    health: Health | None = None
    counters: Counters = field(default_factory=Counters)
    events: EventLog = field(default_factory=EventLog)
    most_gpus_seen: int = 0
    ports_seen_active: set[str] = field(default_factory=set)
    awaiting_recovery: set[int] = field(default_factory=set)
    #: When the driver last withdrew its call for a GPU's recovery.
    recovered_at: dict[int, float] = field(default_factory=dict)

    scheduled: SchedulerNode | None = None
    jobs: tuple[Job, ...] = ()
    pause: Pause | None = None
    repair: Standing | None = None
    #: Those in force, by their findings' keys.
    acks: dict[tuple[str, str], Ack] = field(default_factory=dict)
    #: When an operator last returned it to service.
    returned_at: float = 0.0

    findings: tuple[Finding, ...] = ()
    state: State = State.UNKNOWN
    #: With those that are missing.
    gpu_count: int = 0
    #: Something has changed since `findings` were drawn up.
    needs_review: bool = True

    @property
    def gpus(self) -> tuple[GpuIdentity, ...]:
        return self.inventory.gpus if self.inventory else ()

    @property
    def model(self) -> str | None:
        return next((gpu.model for gpu in self.gpus if gpu.model), None)

    @property
    def expected_gpus(self) -> tuple[int, str]:
        """How many GPUs it should have, and who says so."""
        if self.configured_gpus is not None:
            return self.configured_gpus, "the config's gpus_per_node is"
        # A scheduler counts the slices of a partitioned GPU.
        sliced = any(gpu.partitioned for gpu in self.gpus)
        claims = [
            (self.most_gpus_seen, "earlier it showed"),
            (self.scheduled.gpus if self.scheduled and not sliced else 0, "the scheduler lists"),
            (self.inventory.gpus_on_bus if self.inventory else 0, "the PCI bus shows"),
        ]
        return max(claims, key=lambda claim: claim[0])

    @property
    def set_aside(self) -> bool:
        """Out of service already, or not expected to answer: it needs no action now."""
        scheduled = self.scheduled
        if self.undelivered and not self.live:
            return True
        return scheduled is not None and (scheduled.drained or scheduled.powered_down)

    @property
    def acknowledged(self) -> Ack | None:
        """The one that expires first, if each finding that asks for attention has one."""
        if not self.acks:
            return None
        acks = [self.ack_of(f) for f in self.findings if f.severity is not Severity.INFO]
        if None in acks:
            return None
        return min(filter(None, acks), key=lambda ack: ack.until, default=None)

    @property
    def awaits_gpus(self) -> bool:
        """The kernel log answers ahead of NVML. Until then its addresses name no GPU."""
        return not self.gpus and (self.health is None or self.health.driver == "starting")

    def ack_of(self, finding: Finding) -> Ack | None:
        ack = self.acks.get(finding.key)
        return ack if ack is not None and ack.holds_for(finding.severity) else None

    def job_on(self, gpu: int) -> str | None:
        """As its processes tell, or else the node's only job."""
        gpus = self.health.gpus if self.health else ()
        for process in gpus[gpu].processes if gpu < len(gpus) else ():
            if process.job:
                return process.job
        return self.jobs[0].id if len(self.jobs) == 1 else None

    def gpu_at(self, pci: str | None) -> int | None:
        slot = slot_of(pci)
        return next(
            (i for i, gpu in enumerate(self.gpus) if slot and slot_of(gpu.pci) == slot), None
        )

    def take_inventory(self, inventory: Inventory) -> None:
        if self.inventory is not None and inventory.boot_id != self.inventory.boot_id:
            # Its events and counters ended with that boot, and its GPUs may be numbered anew.
            self.events, self.counters, self.findings = EventLog(), Counters(), ()
            self.ports_seen_active.clear()
        else:
            gpus = _with_identities_kept(inventory.gpus, self.gpus)
            inventory = msgspec.structs.replace(inventory, gpus=gpus)
        self.inventory = inventory

    def take_health(self, health: Health, now: float) -> None:
        before = self.health.gpus if self.health else ()
        for index, gpu in enumerate(health.gpus):
            if gpu.recovery not in (None, "none"):
                self.awaiting_recovery.add(index)
            elif gpu.recovery == "none" and index in self.awaiting_recovery:
                self.awaiting_recovery.remove(index)
                self.recovered_at[index] = now
        if health.gpus and before and len(health.gpus) != len(before):
            self.counters = Counters()  # each index may be another GPU now
        self.counters.update(health, now)
        self.most_gpus_seen = max(self.most_gpus_seen, len(health.gpus))
        self.ports_seen_active.update(p.name for p in health.ports or () if p.state == "active")
        self.health = health

    def return_to_service(self, at: float) -> None:
        """The operator has accepted it as it is now, so its past no longer counts against it."""
        self.returned_at, self.most_gpus_seen = at, 0
        self.ports_seen_active.clear()
        if self.health is not None:
            self.take_health(self.health, at)

    def take_kernel_lines(self, report: KernelLines, now: float) -> list[KernelEvent]:
        """The events that are new."""
        self.dropped_kernel_lines += report.dropped
        return self.take_events(
            KernelEvent(self._boot_id, report.source, line.sequence, now - line.age_s, message)
            for line in report.lines
            if (message := parse_message(line.text))
        )

    def take_xids(self, report: Xids, now: float) -> list[KernelEvent]:
        def event(place: int, gpu: int, code: int) -> KernelEvent:
            pci = self.gpus[gpu].pci if gpu < len(self.gpus) else None
            text = f"NVML reports Xid {code} on GPU {gpu}"
            message = KernelMessage("xid", code, pci and pci.partition(".")[0], text)
            # NVML numbers no events, so the microsecond of arrival stands in.
            return KernelEvent(self._boot_id, "nvml", int(now * 1e6) + place, now, message)

        return self.take_events(event(place, *xid) for place, xid in enumerate(report.events))

    def take_events(self, events: Iterable[KernelEvent]) -> list[KernelEvent]:
        return [e for e in events if e.boot_id == self._boot_id and self.events.add(e)]

    @property
    def _boot_id(self) -> str:
        return self.inventory.boot_id if self.inventory else ""


def _with_identities_kept(
    now: tuple[GpuIdentity, ...], before: tuple[GpuIdentity, ...]
) -> tuple[GpuIdentity, ...]:
    """A GPU that is lost, or out of sight for a while, is still the one that it was."""
    if not now:
        return before
    if len(now) != len(before):
        return now
    return tuple(new if new.uuid else old for new, old in zip(now, before, strict=True))
