"""What is stored of recoveries, and of what the recorder does by itself."""

from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from gputui.core.model import Finding


class StepName(StrEnum):
    DRAIN = "drain"
    COLLECT = "collect"
    #: The node's jobs end, or are requeued.
    JOBS = "jobs"
    RESET = "reset"
    REBOOT = "reboot"
    #: Whether the fault has gone.
    VERIFY = "verify"
    #: The suite.
    CHECK = "check"
    UNDRAIN = "undrain"


class StepState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    SKIPPED = "skipped"
    #: A guard stopped it, or someone else has changed the node.
    REFUSED = "refused"
    #: gputui or a command could not do it.
    FAILED = "failed"
    #: The node's fault is still there, or it has another.
    FAULTY = "faulty"
    #: The node could not be seen or tested.
    UNKNOWN = "unknown"


class RecoveryOutcome(StrEnum):
    RECOVERED = "recovered"
    NEEDS_REPAIR = "needs-repair"
    REFUSED = "refused"
    FAILED = "failed"
    UNKNOWN = "unknown"


class RecoveryStep(Struct, frozen=True):
    name: StepName
    state: StepState
    #: What it is waiting for, or what came of it.
    detail: str
    started_at: float
    ended_at: float | None = None


class RecoveryCase(Struct, frozen=True, kw_only=True):
    """What a recovery knew of a node when it began."""

    #: None for a node that is drained, and shows no fault any more.
    fault: Finding | None = None
    #: The GPUs to reset. None is all of them.
    gpus: tuple[int, ...] | None = None
    #: Why no reset or reboot is tried, if none is.
    beyond_recovery: str = ""
    #: The scheduler's whole reason. If it changes, someone else has taken the node.
    drain_reason: str = ""
    boot_id: str | None = None


class NodeRecovery(Struct, frozen=True, kw_only=True):
    #: None for a node that was refused before the run began.
    run: int | None
    node: str
    case: RecoveryCase = RecoveryCase()
    steps: tuple[RecoveryStep, ...] = ()
    #: None until it ends.
    outcome: RecoveryOutcome | None = None
    detail: str = ""
    ended_at: float | None = None
    #: Its run's process has died. It is not stored, and only `Recoveries.open` sets it.
    interrupted: bool = False

    @property
    def under_way(self) -> bool:
        return self.outcome is None and not self.interrupted

    @property
    def may_start_again(self) -> bool:
        return self.outcome not in (None, RecoveryOutcome.NEEDS_REPAIR)


#: `leave` is no act: it notes that a person has the node, so that their undrain stands.
AutoAction = Literal["drain", "requeue", "reset", "reboot", "leave"]


class AutoAct(Struct, frozen=True):
    at: float
    node: str
    part: str
    rule: str
    action: AutoAction
    dry_run: bool = False


class BreakerTrip(Struct, frozen=True):
    at: float
    reason: str
    reset_at: float | None = None


class AutoState(NamedTuple):
    #: The furthest that any running recorder may go. None if no recorder runs.
    mode: str | None = None
    last_trip: BreakerTrip | None = None

    @property
    def trip(self) -> BreakerTrip | None:
        """The trip that is in force."""
        return self.last_trip if self.last_trip and self.last_trip.reset_at is None else None

    @property
    def reset_at(self) -> float:
        return (self.last_trip and self.last_trip.reset_at) or 0.0
