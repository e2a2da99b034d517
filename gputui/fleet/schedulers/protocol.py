"""The interface that every scheduler implements, and its errors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from gputui.core.config import SchedulerSettings
from gputui.core.errors import GputuiError
from gputui.core.job_records import JobRecord
from gputui.core.model import Job, SchedulerNode
from gputui.fleet.schedulers.racks import FoundRacks


class SchedulerError(GputuiError):
    def __init__(self, cause: str, mend: str) -> None:
        super().__init__(f"{cause}. {mend}")
        self.cause = cause
        self.fix = self.mend = mend  # `mend` is its released name


class NotConfiguredError(SchedulerError):
    pass


class NoAnswerError(SchedulerError):
    """The scheduler did not answer. A write that ends this way may still take effect."""


class BudgetError(SchedulerError):
    """A disruption budget prevented a pod's eviction."""


class PerNodeError(SchedulerError):
    """A write to several nodes failed on some of them, each with its own error."""

    def __init__(self, errors: Mapping[str, SchedulerError]) -> None:
        first = next(iter(errors.values()))
        super().__init__(first.cause, first.fix)
        self.errors = errors


class Scheduler(Protocol):
    """Any call may raise SchedulerError. Only reading a node back shows what a write did.

    A write is given the nodes as the guards saw them. If it can, a scheduler skips a node that has
    changed since.
    """

    name: str

    async def nodes(self) -> dict[str, SchedulerNode]: ...

    async def jobs(self) -> list[Job]: ...

    async def drain(self, nodes: Mapping[str, SchedulerNode], reason: str) -> None: ...

    async def undrain(self, nodes: Mapping[str, SchedulerNode]) -> None: ...

    async def check_rights(self) -> None:
        """Raises if this user could not drain. It changes nothing."""

    def requeue_command(self, jobs: Sequence[Job]) -> str | None:
        """The command that would requeue these jobs, to show the operator."""


class SchedulerKind(NamedTuple):
    """What a scheduler's module exports as `SCHEDULER`."""

    create: Callable[[SchedulerSettings], Scheduler]
    #: Whether `kind = "auto"` should choose it. This runs at start-up, so it must be quick.
    detect: Callable[[SchedulerSettings], bool] = lambda settings: False
    #: Of several that are detected, the highest wins. One that the config points to should outrank
    #: one whose programs are only found on PATH.
    priority: int = 0


class Pod(NamedTuple):
    job: Job
    uid: str
    gpus: int
    #: Its kind, such as "a mirror pod", if pods of that kind are never evicted. Otherwise empty.
    stays_as: str

    @property
    def node(self) -> str:
        return self.job.nodes[0]

    @property
    def label(self) -> str:
        return f"{self.job.user}/{self.job.name}"


@runtime_checkable
class Evictor(Protocol):
    """A scheduler that can be asked to move a job off its node."""

    async def pods(self) -> list[Pod]: ...

    async def evict(self, pod: Pod) -> None: ...


@runtime_checkable
class JobRecordSource(Protocol):
    """A scheduler that can say how jobs ended."""

    async def job_records(self, ids: Sequence[str]) -> list[JobRecord]:
        """Leaves out the jobs that it has forgotten, and may leave out those that still run."""


@runtime_checkable
class Requeuer(Protocol):
    """A scheduler that can stop a job and put it back in its queue."""

    async def requeue(self, job: Job) -> None: ...


class RebootSettings(NamedTuple):
    #: What the scheduler runs to reboot a node. With none, it cannot reboot.
    program: str | None
    #: How long it waits for the node before it marks it down.
    resume_timeout_s: float | None
    #: The program runs on the controller, so it also works on a node that does not respond.
    from_controller: bool


@runtime_checkable
class Rebooter(Protocol):
    """A scheduler that can reboot a node."""

    async def reboot(self, node: str) -> None:
        """Asks for a reboot once the node is idle. A drain and its reason stay as they are."""

    async def cancel_reboot(self, node: str) -> None:
        """Raises if no reboot is requested, or if it has been issued already."""

    async def reboot_settings(self) -> RebootSettings: ...


@runtime_checkable
class Queue(Protocol):
    """A scheduler that can say whether jobs wait for nodes."""

    async def has_waiting_jobs(self) -> bool:
        """Whether more free nodes could help a pending job. Raises if it cannot tell."""


@runtime_checkable
class MayHideJobs(Protocol):
    """A scheduler whose `jobs` may leave some out."""

    async def lists_every_job(self) -> bool: ...


@runtime_checkable
class MayHaveBlindSpots(Protocol):
    """A scheduler that goes on without what it cannot read."""

    def blind_spots(self) -> list[SchedulerError]:
        """What the reads so far had to do without, each with its effect and its fix."""


@runtime_checkable
class RackSource(Protocol):
    async def racks(self, listed: Mapping[str, SchedulerNode]) -> FoundRacks:
        """It is called after each `nodes`, with what that gave. So it must seldom cost a call."""


@runtime_checkable
class CostlyJobList(Protocol):
    """A scheduler whose jobs a monitor seldom lists while every node that it watches is idle."""

    job_list_is_costly: Literal[True]


async def lists_every_job(scheduler: Scheduler) -> bool:
    """Whether a node for which `jobs` lists nothing has no job. False if that cannot be told."""
    try:
        return not isinstance(scheduler, MayHideJobs) or await scheduler.lists_every_job()
    except SchedulerError:
        return False


def gpu_nodes(nodes: Mapping[str, SchedulerNode]) -> list[str]:
    """The nodes that have or had GPUs, or every node if the scheduler tracks no GPUs."""
    return [name for name, node in nodes.items() if node.gpus or node.had_gpus] or list(nodes)
