"""All that is known of one node, kept up to date from its agent's reports."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gputui.core.model import (
    Ack,
    AuditEntry,
    Baseline,
    Finding,
    GpuBaseline,
    Job,
    KernelEvent,
    KernelMessage,
    LinkProblem,
    Pause,
    SchedulerNode,
    Severity,
    State,
)
from gputui.core.recovery_records import NodeRecovery
from gputui.core.repair_state import RepairStatus
from gputui.core.telemetry import GpuHealth, GpuIdentity, Health, Inventory, KernelLines, Port, Xids
from gputui.core.vendors import Vendor, vendor_named
from gputui.diagnosis.counters import Counters
from gputui.diagnosis.event_log import KernelEventBuffer
from gputui.diagnosis.kernel_lines import parse_bare_message, slot_of
from gputui.diagnosis.rule_settings import DEFAULT_SETTINGS, RuleSettings
from gputui.diagnosis.xid import OFF_THE_BUS
from gputui.node.kernel_log import Record, joined

_NO_BASELINE = GpuBaseline()
_NO_ERRORS: dict[str, int] = {}


@dataclass(slots=True, eq=False)
class Node:
    name: str
    #: Its row in the telemetry window.
    index: int
    rack: str | None = None
    undelivered: bool = False
    configured_gpus: int | None = None

    problem: LinkProblem | None = None
    #: When its last sample came, or else when it was first tried.
    heard_at: float = 0.0
    live: bool = False
    login_noise: str = ""
    garbled_lines: int = 0
    dropped_kernel_lines: int = 0

    inventory: Inventory | None = None
    health: Health | None = None
    counters: Counters = field(default_factory=Counters)
    events: KernelEventBuffer = field(default_factory=KernelEventBuffer)
    most_gpus_seen: int = 0
    ports_seen_active: set[str] = field(default_factory=set)
    awaiting_recovery: set[int] = field(default_factory=set)
    #: When the driver last withdrew its call for a GPU's recovery.
    recovered_at: dict[int, float] = field(default_factory=dict)

    scheduled: SchedulerNode | None = None
    jobs: tuple[Job, ...] = ()
    pause: Pause | None = None
    repair: RepairStatus | None = None
    #: The active acknowledgements, by their findings' keys.
    acks: dict[tuple[str, str], Ack] = field(default_factory=dict)
    #: When an operator last returned it to service.
    returned_at: float = 0.0

    findings: tuple[Finding, ...] = ()
    state: State = State.UNKNOWN
    #: Including any that are missing.
    gpu_count: int = 0
    #: Something has changed since `findings` were last worked out.
    needs_review: bool = True

    configured_pcie_width: int | None = None
    #: Replaced whenever it changes, and never edited.
    baseline: Baseline = field(default_factory=Baseline)
    #: Each port that has been active since the boot, at its fastest.
    ports_at_best: dict[str, Port] = field(default_factory=dict)
    #: When each permanent shared mount was last seen.
    mounted_at: dict[str, float] = field(default_factory=dict)
    rule_settings: RuleSettings = DEFAULT_SETTINGS
    #: The GPU-hours a day that its findings cost the jobs on it.
    job_cost: float = 0.0
    #: By GPU, the job that last had a process on it.
    last_job_ids: dict[int, str] = field(default_factory=dict)
    #: Its first reports can arrive ahead of the tick that counts its first sample.
    awaits_first_sample: bool = False
    #: When gputui last reset each GPU. The key None stands for every GPU.
    reset_at: Mapping[int | None, float] = field(default_factory=dict)
    #: The scheduler did not answer when it was last asked.
    scheduler_is_silent: bool = False
    #: The scheduler has listed it as not responding for more than a moment.
    stopped_responding: bool = False
    #: Our drain of it, if that has left the scheduler with no undrain on record.
    vanished_drain: AuditEntry | None = None
    #: One that is under way, or that left it out of service.
    recovery: NodeRecovery | None = None

    @property
    def gpus(self) -> tuple[GpuIdentity, ...]:
        return self.inventory.gpus if self.inventory else ()

    @property
    def vendor(self) -> Vendor:
        return vendor_named(self.inventory.vendor if self.inventory else None)

    @property
    def model(self) -> str | None:
        return next((gpu.model for gpu in self.gpus if gpu.model), None)

    @property
    def expected_gpus(self) -> tuple[int, str]:
        """How many GPUs it should have, and who says so."""
        if self.configured_gpus is not None:
            return self.configured_gpus, "the config's gpus_per_node is"
        counts = [
            (self.most_gpus_seen, "earlier it showed"),
            (self._listed_gpus, "the scheduler lists"),
            (self.inventory.gpus_on_bus if self.inventory else 0, "the PCI bus shows"),
        ]
        return max(counts, key=lambda count: count[0])

    @property
    def _listed_gpus(self) -> int:
        """0 if the scheduler counts partitions, as it may even after the GPUs are whole again."""
        if (scheduled := self.scheduled) is None or any(gpu.partitioned for gpu in self.gpus):
            return 0
        most = self.vendor.most_gpus or scheduled.gpus
        is_unsure = scheduled.counts_partitions or scheduled.gpus > most
        is_seen = self.inventory is not None and (self.inventory.gpus_on_bus or self.gpus)
        return 0 if is_unsure and is_seen else scheduled.gpus

    @property
    def set_aside(self) -> bool:
        """Out of service already, or not expected to answer: it needs no action now."""
        scheduled = self.scheduled
        if self.undelivered and not self.live:
            return True
        return scheduled is not None and (
            scheduled.drained
            or scheduled.powered_down
            or scheduled.in_maintenance
            or scheduled.reboot_issued
        )

    @property
    def acknowledged(self) -> Ack | None:
        """The acknowledgement that expires first, if every finding above info has one."""
        if not self.acks:
            return None
        acks = [self.ack_of(f) for f in self.findings if f.severity is not Severity.INFO]
        if None in acks:
            return None
        return min(filter(None, acks), key=lambda ack: ack.until, default=None)

    @property
    def awaits_gpus(self) -> bool:
        """The driver has not listed the GPUs yet, so the kernel log's addresses match none."""
        return not self.gpus and (self.health is None or self.health.driver == "starting")

    @property
    def answering_gpus(self) -> list[tuple[int, GpuIdentity, GpuHealth]]:
        pairs = zip(self.gpus, self.health.gpus if self.health else (), strict=False)
        return [(index, gpu, now) for index, (gpu, now) in enumerate(pairs) if now.state == "ok"]

    def baseline_of(self, gpu: GpuIdentity) -> GpuBaseline:
        return self.baseline.gpus.get(gpu.uuid or "", _NO_BASELINE)

    def set_baselines(self, gpus: Mapping[str, GpuBaseline]) -> None:
        """By UUID. Those of GPUs that have left the node are dropped."""
        if any(self.baseline.gpus.get(uuid) != each for uuid, each in gpus.items()):
            kept = {gpu.uuid: self.baseline_of(gpu) for gpu in self.gpus if gpu.uuid}
            self.baseline = Baseline(self.baseline.since, kept | dict(gpus))

    def ack_of(self, finding: Finding) -> Ack | None:
        ack = self.acks.get(finding.key)
        return ack if ack is not None and ack.holds_for(finding.severity) else None

    def last_reset_of(self, gpu: int | None) -> float:
        """0 if gputui has never reset it. Only a reset of all covers a GPU that is not known."""
        return max(self.reset_at.get(gpu, 0.0), self.reset_at.get(None, 0.0))

    def job_on(self, gpu: int) -> str | None:
        """The job of that GPU's processes, or else its last one, or else the node's only job."""
        gpus = self.health.gpus if self.health else ()
        for process in gpus[gpu].processes if gpu < len(gpus) else ():
            if process.job:
                return process.job
        return self.last_job_on(gpu) or (self.jobs[0].id if len(self.jobs) == 1 else None)

    def last_job_on(self, gpu: int) -> str | None:
        """If it is still on the node. A GPU's fault often ends the process that showed its job."""
        job_id = self.last_job_ids.get(gpu)
        return job_id if any(job.id == job_id for job in self.jobs) else None

    def gpu_at(self, pci: str | None) -> int | None:
        if (slot := slot_of(pci)) is None:
            return None
        slots = [slot_of(gpu.pci) for gpu in self.gpus]
        if slot in slots:
            return slots.index(slot)
        # A GPU that was lost before gputui saw it gives no address. The kernel's line does, and
        # NVML numbers GPUs in the order of their addresses.
        gpus = self.health.gpus if self.health else ()
        lost = [
            i
            for i, (at, gpu) in enumerate(zip(slots, gpus, strict=False))
            if at is None and gpu.state == "lost"
        ]
        if not lost:
            return None
        messages = (event.message for event in self.events)
        fallen = {
            at for message in messages if _fell_off_bus(message) and (at := slot_of(message.pci))
        }
        unmatched = sorted(fallen.difference(slots))
        return (
            lost[unmatched.index(slot)]
            if slot in unmatched and len(unmatched) == len(lost)
            else None
        )

    def take_inventory(self, inventory: Inventory) -> None:
        if self.inventory is not None and inventory.boot_id != self.inventory.boot_id:
            # Its events and counters ended with that boot, and its GPUs may be numbered anew.
            self.events, self.counters, self.findings = KernelEventBuffer(), Counters(), ()
            self.ports_seen_active.clear()
            self.ports_at_best.clear()
            self.last_job_ids.clear()
        else:
            gpus = _with_identities_kept(inventory.gpus, self.gpus)
            inventory = replace(inventory, gpus=gpus)
        self.inventory = inventory

    def take_health(self, health: Health, now: float) -> None:
        if job_ids := {job.sluid: job.id for job in self.jobs if job.sluid}:
            health = _with_job_ids(health, job_ids)
        before = self.health.gpus if self.health else ()
        for index, gpu in enumerate(health.gpus):
            for process in gpu.processes:
                if process.job:
                    self.last_job_ids[index] = process.job
            if gpu.recovery in ("reset", "reboot"):
                self.awaiting_recovery.add(index)
            elif gpu.recovery == "none" and index in self.awaiting_recovery:
                self.awaiting_recovery.remove(index)
                self.recovered_at[index] = now
        if health.gpus and before and len(health.gpus) != len(before):
            self.counters, self.last_job_ids = Counters(), {}  # each index may be another GPU now
        self.counters.update(health, now)
        self.most_gpus_seen = max(self.most_gpus_seen, len(health.gpus))
        for port in (port for port in health.ports or () if port.state == "active"):
            self.ports_seen_active.add(port.name)
            best = self.ports_at_best.get(port.name)
            if best is None or (port.rate_gbps or 0) > (best.rate_gbps or 0):
                self.ports_at_best[port.name] = replace(port, errors=_NO_ERRORS)
        mounts = (*((self.health and self.health.mounts) or ()), *(health.mounts or ()))
        self.mounted_at |= {mount.path: now for mount in mounts if not mount.transient}
        self.health = health
        self._note_links()

    def _note_links(self) -> None:
        better = {}
        for _, gpu, now in self.answering_gpus:
            best = self.baseline_of(gpu)
            width = max(now.pcie_width or 0, best.pcie_width or 0) or None
            links_up = max(now.gpu_links_up or 0, best.links_up or 0) or None
            if gpu.uuid and (width, links_up) != (best.pcie_width, best.links_up):
                better[gpu.uuid] = replace(best, pcie_width=width, links_up=links_up)
        self.set_baselines(better)

    def return_to_service(self, at: float) -> None:
        """The operator has accepted it as it is now, so its past no longer counts against it."""
        self.returned_at, self.most_gpus_seen = at, 0
        self.ports_seen_active.clear()
        self.ports_at_best.clear()
        self.mounted_at.clear()
        if at > self.baseline.since:
            self.baseline = Baseline(at)
        if self.health is not None:
            self.take_health(self.health, at)

    def take_kernel_lines(self, report: KernelLines, now: float) -> list[KernelEvent]:
        """The events that are new."""
        self.dropped_kernel_lines += report.dropped
        records = (Record(line.sequence, -line.age_s, line.text) for line in report.lines)
        return self.take_events(
            KernelEvent(self._boot_id, report.source, sequence, now + from_now_s, message)
            for sequence, from_now_s, text in joined(records)
            if (message := parse_bare_message(text))
        )

    def take_xids(self, report: Xids, now: float) -> list[KernelEvent]:
        def event(place: int, gpu: int, code: int) -> KernelEvent:
            pci = self.gpus[gpu].pci if gpu < len(self.gpus) else None
            text = f"NVML reports Xid {code} on GPU {gpu}"
            message = KernelMessage("xid", code, pci and pci.partition(".")[0], text)
            # NVML's events have no sequence number, so use the microsecond of arrival.
            return KernelEvent(self._boot_id, "nvml", int(now * 1e6) + place, now, message)

        # A lost GPU has its own finding. With no address, its Xid would add one for "a GPU".
        healths = self.health.gpus if self.health else ()
        unnamed_and_lost = {
            (index, OFF_THE_BUS)
            for index, (gpu, health) in enumerate(zip(self.gpus, healths, strict=False))
            if gpu.pci is None and health.state == "lost"
        }
        xids = (xid for xid in report.events if xid not in unnamed_and_lost)
        return self.take_events(event(place, *xid) for place, xid in enumerate(xids))

    def take_events(self, events: Iterable[KernelEvent]) -> list[KernelEvent]:
        return [e for e in events if e.boot_id == self._boot_id and self.events.add(e)]

    @property
    def _boot_id(self) -> str:
        return self.inventory.boot_id if self.inventory else ""


def _fell_off_bus(message: KernelMessage) -> bool:
    return message.kind == "off-bus" or (message.kind, message.code) == ("xid", OFF_THE_BUS)


def _with_job_ids(health: Health, by_sluid: dict[str, str]) -> Health:
    """A process's cgroup may name its job by SLUID. Everything else knows a job by its id."""
    if not any(process.job in by_sluid for gpu in health.gpus for process in gpu.processes):
        return health
    gpus = []
    for gpu in health.gpus:
        processes = (replace(p, job=by_sluid.get(p.job or "", p.job)) for p in gpu.processes)
        gpus.append(replace(gpu, processes=tuple(processes)))
    return replace(health, gpus=tuple(gpus))


def _with_identities_kept(
    now: tuple[GpuIdentity, ...], before: tuple[GpuIdentity, ...]
) -> tuple[GpuIdentity, ...]:
    """A GPU that is lost, or does not answer for a while, keeps its last known identity."""
    if not now:
        return before
    if len(now) != len(before):
        return now
    return tuple(new if new.uuid else old for new, old in zip(now, before, strict=True))
