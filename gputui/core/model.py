"""The values that gputui's parts hand to each other. Times are seconds since the epoch."""

from enum import StrEnum
from typing import Any, Literal, Self

from msgspec import Struct, structs


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"
    INFO = "info"

    @property
    def rank(self) -> int:
        """The worst ranks lowest."""
        return list(Severity).index(self)


class State(StrEnum):
    """A node's verdict, worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    UNKNOWN = "unknown"
    OK = "ok"


class Component(StrEnum):
    GPU = "gpu"
    HBM = "hbm"
    NVLINK = "nvlink"
    NVSWITCH = "nvswitch"
    XGMI = "xgmi"
    PCIE = "pcie"
    NIC = "nic"
    CABLE = "cable"
    POWER = "power"
    COOLING = "cooling"
    CPU = "cpu"
    RAM = "ram"
    DISK = "disk"
    DRIVER = "driver"
    SOFTWARE = "software"
    CONNECTION = "connection"
    OTHER = "other"


class Remedy(StrEnum):
    """What a finding or a job's verdict calls for. Decisions use this, never a message's text."""

    NONE = "none"
    WATCH = "watch"
    #: The job caused it.
    TELL_OWNER = "tell-owner"
    #: The data centre, the fabric or the node's set-up caused it.
    TELL_SITE = "tell-site"
    CHECK = "check"
    RESET_WHEN_IDLE = "reset-when-idle"
    DRAIN = "drain"
    RESET = "reset"
    REBOOT = "reboot"
    #: It needs a technician, or a new part.
    REPAIR = "repair"

    @property
    def drains(self) -> bool:
        return self in (Remedy.DRAIN, Remedy.RESET, Remedy.REBOOT, Remedy.REPAIR)

    @property
    def resets(self) -> bool:
        return self in (Remedy.RESET, Remedy.RESET_WHEN_IDLE)

    @property
    def advice(self) -> str:
        """The default advice, for a rule that gives none of its own."""
        return _ADVICE[self]

    @classmethod
    def unstated(cls, action: str) -> "Remedy":
        """For programs that build a rule or a verdict as version 0.1.0 did, with no remedy.

        They advised a drain by starting the action with "Drain". gputui's own rules state a remedy.
        """
        return cls.DRAIN if action.startswith("Drain") else cls.NONE


_ADVICE = {
    Remedy.NONE: "Nothing to do.",
    Remedy.WATCH: "Do not drain yet. Watch whether it comes again.",
    Remedy.TELL_OWNER: "Do not drain: the job did this. Tell its owner.",
    Remedy.TELL_SITE: "Do not drain: the node's hardware is not at fault. Tell its administrators.",
    Remedy.CHECK: "Do not drain yet. Test it with `gputui check` when it is next free.",
    Remedy.RESET_WHEN_IDLE: "Run `gputui reset` when it is next idle; this alone needs no drain.",
    Remedy.DRAIN: "Drain it, and find the cause.",
    Remedy.RESET: "Drain it, and reset the GPU with `gputui reset`.",
    Remedy.REBOOT: "Drain it, then `gputui reboot`. If it recurs, have it inspected.",
    Remedy.REPAIR: "Drain it, and have the hardware inspected.",
}


class Finding(Struct, frozen=True, kw_only=True):
    """What a rule says of a node now."""

    rule: str
    severity: Severity
    component: Component
    summary: str
    action: str
    since: float
    evidence: tuple[str, ...] = ()
    gpu: int | None = None
    device: str | None = None
    #: It follows from the remedy. Given alone, as in findings stored by 0.1.0, it means `drain`.
    advises_drain: bool = False
    #: The finding is that something cannot be seen, which makes its node unknown.
    blind: bool = False
    remedy: Remedy = Remedy.NONE
    #: The hardware or its driver reports the problem now. False if inferred, or only logged.
    certain: bool = False

    def __post_init__(self) -> None:
        if self.advises_drain and self.remedy is Remedy.NONE:
            structs.force_setattr(self, "remedy", Remedy.DRAIN)
        structs.force_setattr(self, "advises_drain", self.remedy.drains)

    @property
    def part(self) -> str:
        return (self.device or "") if self.gpu is None else f"gpu{self.gpu}"

    @property
    def key(self) -> tuple[str, str]:
        """A finding keeps its key while its wording and figures change."""
        return self.part, self.rule

    @property
    def is_fault(self) -> bool:
        """Whether it is stored as a fault: it is above info, and not just a lack of data."""
        return self.severity is not Severity.INFO and not self.blind

    def but(self, **changes: Any) -> Self:
        if "remedy" in changes:
            changes["advises_drain"] = changes["remedy"].drains
        elif changes.get("advises_drain", self.advises_drain) != self.advises_drain:
            changes["remedy"] = Remedy.WATCH if self.advises_drain else Remedy.DRAIN
        return structs.replace(self, **changes)


#: The log and NVML both report an Xid. Reports of one code that are this close are one event.
ECHO_WITHIN_S = 3

EventKind = Literal[
    "xid",
    "sxid",
    "off-bus",
    "driver",
    "aer",
    "nic",
    "mce",
    "edac",
    "nvme",
    "oom",
    "firmware",
    "panic",
    "lockup",
    "filesystem",
    "raid",
    "gpu",
]


class KernelMessage(Struct, frozen=True):
    """What one message in the kernel log says."""

    kind: EventKind
    code: int | str | None
    pci: str | None
    text: str


class KernelEvent(Struct, frozen=True):
    """A kernel message at a time. With its node, the first three fields are its identity."""

    boot_id: str
    source: Literal["kmsg", "journal", "nvml", "file"]
    sequence: int
    at: float
    message: KernelMessage
    #: As read from the store: how many lines like it, from before it, were counted and left out.
    omitted: int = 0

    @property
    def shown(self) -> str:
        """Its text, after the count of the lines that it stands for."""
        note = f"[{self.omitted:,} more like this left out] " if self.omitted else ""
        return note + self.message.text


class GpuBaseline(Struct, frozen=True, omit_defaults=True, gc=False):
    """The best that one GPU's links have been, and how warm it runs. None if never seen."""

    pcie_width: int | None = None
    pcie_gen: int | None = None
    links_up: int | None = None
    #: Its core and its memory over the mean of its node's GPUs, in °C a kilowatt.
    heat: tuple[float | None, float | None] = (None, None)
    #: For how long under load that has been measured.
    heat_s: float = 0.0


class Baseline(Struct, frozen=True):
    """A node's own past, which begins anew when an operator returns it to service."""

    since: float = 0.0
    #: By UUID.
    gpus: dict[str, GpuBaseline] = {}


class HostKeyOffer(Struct, frozen=True):
    """A key that a host presented, and that no known_hosts file lists yet."""

    host: str
    fingerprint: str
    known_hosts_line: str
    known_hosts_file: str


class LinkProblem(Struct, frozen=True):
    """Why a node's agent cannot be reached."""

    stage: Literal["ssh-config", "network", "host-key", "login", "python", "stream"]
    cause: str
    #: How to fix it. The field keeps its released name; `fix` reads it.
    mend: str
    offer: HostKeyOffer | None = None
    #: The jump host that has the problem, if it is not the node's own.
    jump_host: str | None = None

    @property
    def fix(self) -> str:
        return self.mend


#: How each drain reason that gputui writes begins.
REASON_PREFIX = "gputui: "


class SchedulerNode(Struct, frozen=True, kw_only=True):
    name: str
    state: str
    flags: frozenset[str] = frozenset()
    gpus: int = 0
    #: Of those, how many it gives to no job, since it takes them for unhealthy.
    gpus_withheld: int = 0
    #: It is a GPU node, even if it counts none now.
    had_gpus: bool = False
    hostname: str | None = None
    address: str | None = None
    reason: str | None = None
    reason_by: str | None = None
    #: The share of its GPUs that jobs hold, if the scheduler says.
    allocated_share: float | None = None
    #: It counts the partitions of divided GPUs, and `gpus` was worked out from their number.
    counts_partitions: bool = False
    #: The keys of its labels that call a GPU unhealthy.
    unhealthy_labels: tuple[str, ...] = ()

    @property
    def drained(self) -> bool:
        return "drain" in self.flags

    @property
    def busy(self) -> bool:
        return self.state in ("allocated", "mixed") or "completing" in self.flags

    @property
    def powered_down(self) -> bool:
        return not self.flags.isdisjoint({"powered_down", "powering_down"})

    @property
    def reboot_issued(self) -> bool:
        return "reboot_issued" in self.flags

    @property
    def reboot_pending(self) -> bool:
        """A reboot has been requested or issued, and the node has not come back from it."""
        return "reboot_requested" in self.flags or self.reboot_issued

    @property
    def reboot_lifts_drain(self) -> bool:
        """Its pending reboot sets its next state, which ends any drain."""
        return self.reboot_pending and "reboot_lifts_drain" in self.flags

    @property
    def drain_ends_jobs(self) -> bool:
        """Slurm fails the jobs of a node that is drained while it powers up for them."""
        return self.busy and "powering_up" in self.flags

    @property
    def in_no_partition(self) -> bool:
        return "no_partition" in self.flags

    @property
    def in_maintenance(self) -> bool:
        return "maintenance" in self.flags

    @property
    def tainted(self) -> bool:
        """A health taint keeps pods off it. gputui never sets or removes one."""
        return "tainted" in self.flags

    @property
    def not_responding(self) -> bool:
        """The scheduler cannot reach it, and it is neither powered down nor powering up."""
        silent = "not_responding" in self.flags
        return silent and not self.powered_down and "powering_up" not in self.flags

    @property
    def has_our_reason(self) -> bool:
        return (self.reason or "").startswith(REASON_PREFIX)

    @property
    def taken_out(self) -> bool:
        """It is out of service until somebody returns it."""
        is_held = self.drained or "fail" in self.flags or self.tainted
        return is_held or self.state in ("down", "future")

    @property
    def in_service(self) -> bool:
        """The scheduler would start an ordinary job there."""
        if not self.flags:
            return not self.taken_out
        return not (
            self.taken_out
            or self.not_responding
            or self.in_maintenance
            or self.reboot_pending
            or self.in_no_partition
        )

    @property
    def label(self) -> str:
        """One word for a narrow column."""
        if self.reboot_issued:
            return "reboot"
        if self.state == "down":
            return "down"
        if self.drained:
            return "draining" if self.busy else "drained"
        if self.tainted:
            return "tainted"
        if self.powered_down:
            return "off"
        if self.not_responding:
            return "no-resp"
        if self.reboot_pending:
            return "reboot"
        for flag, word in (("fail", "fail"), ("maintenance", "maint"), ("reserved", "reserved")):
            if flag in self.flags:
                return word
        return "alloc" if self.state == "allocated" else self.state


class Job(Struct, frozen=True):
    id: str
    user: str
    name: str
    state: str
    nodes: tuple[str, ...]
    #: The id by which to requeue it, such as 8_2 for a task of an array, whose `id` may name the
    #: whole array. It is never a user's text. Empty if the scheduler does not requeue.
    queue_id: str = ""
    #: False for an interactive job, and for one submitted with --no-requeue.
    can_requeue: bool = True
    started_at: float | None = None
    restarts: int = 0
    #: Slurm's other id for it, which names its cgroup from 26.05.
    sluid: str = ""
    account: str = ""
    #: 0 if it has none, or the scheduler does not say.
    gpus_per_node: float = 0


#: Follows the operator's name on a pause that a reset makes, and lifts again.
BY_RESET = "/reset"
#: With an index, one for each GPU among the flags of a reset's audit entry. None means every GPU.
GPU_FLAG = "--gpu="


class Pause(Struct, frozen=True):
    operator: str
    at: float
    reason: str

    @property
    def is_for_reset(self) -> bool:
        return self.operator.endswith(BY_RESET)


class Ack(Struct, frozen=True):
    """An acknowledgement: for a while, nobody else needs to act on a finding."""

    #: The finding's severity when it was acknowledged.
    severity: Severity
    operator: str
    at: float
    until: float
    reason: str
    #: It lasts even if the finding ends and comes back.
    silence: bool

    def covers(self, severity: Severity, now: float) -> bool:
        return now < self.until and self.holds_for(severity)

    def holds_for(self, severity: Severity) -> bool:
        return severity.rank >= self.severity.rank


class Outcome(StrEnum):
    DRAINED = "drained"
    UNDRAINED = "undrained"
    EVICTED = "evicted"
    REQUEUED = "requeued"
    RESET = "reset"
    REBOOTED = "rebooted"
    PAUSED = "paused"
    UNPAUSED = "unpaused"
    TRUSTED = "trusted"
    #: It changed the database alone.
    RECORDED = "recorded"
    #: A run's process has been told to do it.
    STARTED = "started"
    #: It was already in the state that was asked for.
    UNCHANGED = "unchanged"
    REFUSED = "refused"
    FAILED = "failed"
    #: The write may or may not have taken effect.
    UNKNOWN = "unknown"


class Result(Struct, frozen=True):
    """What an action did to one node."""

    name: str
    outcome: Outcome
    detail: str = ""


class Announcement(Struct, frozen=True):
    """Something that automation or a recovery did, for the recorder's log and its webhooks."""

    at: float
    #: Empty for the whole fleet.
    node: str
    #: Such as drain, collect, requeue, reset, reboot, check, undrain or recover.
    action: str
    #: A sentence that follows the node's name, such as "rebooted, and back after 4 min".
    text: str
    #: It went wrong, or ends with the node out of service, so a person must look.
    needs_attention: bool = False


class AuditEntry(Struct, frozen=True):
    at: float
    operator: str
    action: str
    node: str
    reason: str
    outcome: Outcome
    detail: str = ""
    overrides: tuple[str, ...] = ()
