"""The values that gputui's parts hand to each other. Times are seconds since the epoch."""

from enum import StrEnum
from typing import Literal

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


class Finding(Struct, frozen=True, kw_only=True):
    rule: str
    severity: Severity
    component: Component
    summary: str
    action: str
    since: float
    evidence: tuple[str, ...] = ()
    gpu: int | None = None
    device: str | None = None
    advises_drain: bool = False
    #: The finding is that something cannot be seen, which makes its node unknown.
    blind: bool = False

    @property
    def part(self) -> str:
        return (self.device or "") if self.gpu is None else f"gpu{self.gpu}"

    @property
    def key(self) -> tuple[str, str]:
        """The same fault keeps its key while its wording and figures change."""
        return self.part, self.rule

    @property
    def is_fault(self) -> bool:
        return self.severity is not Severity.INFO and not self.blind

    def but(self, **changes: object) -> "Finding":
        return structs.replace(self, **changes)


#: The log and NVML both tell of an Xid. Reports of one code that are this close are one event.
ECHO_WITHIN_S = 3

EventKind = Literal["xid", "sxid", "off-bus", "driver", "aer", "nic", "mce", "edac", "nvme", "oom"]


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


class HostKeyOffer(Struct, frozen=True):
    """A key that a host presented, and that no known_hosts file lists yet."""

    host: str
    fingerprint: str
    known_hosts_line: str
    known_hosts_file: str


class LinkProblem(Struct, frozen=True):
    """Why a node's agent cannot be heard."""

    stage: Literal["ssh-config", "network", "host-key", "login", "python", "stream"]
    cause: str
    mend: str
    offer: HostKeyOffer | None = None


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
    def in_service(self) -> bool:
        return not (self.drained or "fail" in self.flags or self.state in ("down", "future"))

    @property
    def label(self) -> str:
        """One word for a narrow column."""
        if self.state == "down":
            return "down"
        if self.drained:
            return "draining" if self.busy else "drained"
        if self.powered_down:
            return "off"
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


class Pause(Struct, frozen=True):
    operator: str
    at: float
    reason: str


class Ack(Struct, frozen=True):
    """An operator's word that a finding needs nobody else, for a while."""

    #: The finding's, at the time.
    severity: Severity
    operator: str
    at: float
    until: float
    reason: str
    #: It holds also if the finding ends and comes back.
    silence: bool

    def covers(self, severity: Severity, now: float) -> bool:
        return now < self.until and self.holds_for(severity)

    def holds_for(self, severity: Severity) -> bool:
        return severity.rank >= self.severity.rank


class Outcome(StrEnum):
    DRAINED = "drained"
    UNDRAINED = "undrained"
    EVICTED = "evicted"
    PAUSED = "paused"
    UNPAUSED = "unpaused"
    TRUSTED = "trusted"
    #: It changed the database alone.
    RECORDED = "recorded"
    #: A run's process has been told to do it.
    STARTED = "started"
    #: It was as asked already.
    UNCHANGED = "unchanged"
    REFUSED = "refused"
    FAILED = "failed"
    #: The write may or may not have landed.
    UNKNOWN = "unknown"


class Result(Struct, frozen=True):
    """What became of one node in an operation."""

    name: str
    outcome: Outcome
    detail: str = ""


class AuditEntry(Struct, frozen=True):
    at: float
    operator: str
    action: str
    node: str
    reason: str
    outcome: Outcome
    detail: str = ""
    overrides: tuple[str, ...] = ()
