"""Whose a node's GPUs are now: jobs', nobody's, or out of service."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gputui.core.model import REASON_PREFIX, SchedulerNode
from gputui.core.usage_records import Entry, Label, Use
from gputui.diagnosis.node import Node

_NOBODY = Label()
_UNKNOWN_USER = Label("unknown")
_CAUSE_LENGTH = 60


class Holder(NamedTuple):
    label: Label
    gpus: float
    #: Of those, how many have a process of its job.
    in_use: int


class Holding(NamedTuple):
    gpus: int
    holders: tuple[Holder, ...]
    #: What the GPUs that no job holds count as, but for those that are withheld.
    rest: Use
    cause: str = ""
    withheld: int = 0

    @property
    def allocated(self) -> float:
        return sum(holder.gpus for holder in self.holders)


def holding_of(node: Node, has_scheduler: bool, known_cause: str = "") -> Holding:
    """`known_cause` is why it was out of service a moment ago, if it was."""
    gpus, scheduled = max(node.expected_gpus[0], len(node.gpus)), node.scheduled
    if scheduled is None:
        if has_scheduler or not (node.live and node.health and node.health.driver == "ok"):
            return Holding(gpus, (), Use.UNRECORDED, known_cause)
        users = Counter(gpu.processes[0].user for gpu in node.health.gpus if gpu.processes)
        own = (Holder(Label(user) if user else _UNKNOWN_USER, n, n) for user, n in users.items())
        return Holding(gpus, tuple(own), Use.FREE)
    offers_none = scheduled.had_gpus and not (scheduled.gpus or scheduled.busy)
    withheld = gpus if offers_none else min(gpus, scheduled.gpus_withheld)
    holders = _holders(node, _allocated(scheduled, gpus - withheld))
    if not scheduled.in_service:
        return Holding(gpus, holders, Use.OUT_OF_SERVICE, _cause(node, scheduled, known_cause))
    return Holding(gpus, holders, Use.FREE, "withheld as unhealthy" * bool(withheld), withheld)


def entries_of(
    name: str, holding: Holding, seconds: float, busy_s: float, unread_s: float
) -> Iterator[Entry]:
    """`busy_s` and `unread_s` are GPU-seconds of the allocated GPUs."""
    left_s = [holder.gpus * seconds for holder in holding.holders]
    # A GPU with no process is not busy, so those that have one are filled first.
    in_use_s = [min(holder.in_use, holder.gpus) * seconds for holder in holding.holders]
    busy = _spread(busy_s, in_use_s)
    more = _spread(busy_s - sum(busy), [a - b for a, b in zip(left_s, busy, strict=True)])
    busy = [a + b for a, b in zip(busy, more, strict=True)]
    left_s = [a - b for a, b in zip(left_s, busy, strict=True)]
    parts = []
    for holder, used, unread, left in zip(
        holding.holders, busy, _spread(unread_s, left_s), left_s, strict=True
    ):
        parts += [
            (holder.label, Use.BUSY, used),
            (holder.label, Use.UNRECORDED, unread),
            (holder.label, Use.ALLOCATED_IDLE, left - unread),
        ]
    out, rest = Label(cause=holding.cause), holding.gpus - holding.allocated - holding.withheld
    parts += [
        (out, Use.OUT_OF_SERVICE, holding.withheld * seconds),
        (out if holding.rest is Use.OUT_OF_SERVICE else _NOBODY, holding.rest, rest * seconds),
    ]
    return (Entry(name, *part) for part in parts if part[2] > 1e-9)


def _spread(amount: float, room: list[float]) -> list[float]:
    """In proportion to the room that each has, and never past it."""
    share = min(1.0, max(0.0, amount) / sum(room)) if sum(room) > 0 else 0.0
    return [each * share for each in room]


def _allocated(scheduled: SchedulerNode, gpus: int) -> float:
    """With every CPU taken, no other job can have a node's GPUs, so they are all allocated."""
    if not scheduled.busy:
        return 0
    # A job that is completing has given its GPUs back, but no other starts until it has gone.
    is_blocked = scheduled.state == "idle" and scheduled.in_service
    if scheduled.state == "allocated" or is_blocked or scheduled.allocated_share is None:
        return gpus
    return gpus * scheduled.allocated_share


def _holders(node: Node, allocated: float) -> tuple[Holder, ...]:
    jobs = [job for job in node.jobs if job.state != "suspended"]
    if not allocated:
        return ()
    if len(jobs) < 2:
        label = Label(jobs[0].user, jobs[0].account) if jobs else _UNKNOWN_USER
        return (Holder(label, allocated, 0),)
    running = Counter(
        job_id
        for gpu in (node.health.gpus if node.health else ())
        for job_id in {process.job for process in gpu.processes}
    )
    weights = [max(job.gpus_per_node, running[job.id]) for job in jobs]
    # GPUs that no job asked for go to the jobs that asked for none, and took the CPUs.
    spare = max(0.0, allocated - sum(weights)) / max(1, weights.count(0))
    weights = [weight or spare for weight in weights]
    return tuple(
        Holder(Label(job.user, job.account), allocated * weight / sum(weights), running[job.id])
        for job, weight in zip(jobs, weights, strict=True)
    )


def _cause(node: Node, scheduled: SchedulerNode, known: str) -> str:
    """A fault stays the cause after a reboot has cleared its finding."""
    if fault := next((each for each in node.findings if each.advises_drain), None):
        return f"{fault.component} fault"
    if known.endswith(" fault"):
        return known
    if scheduled.reason:
        return scheduled.reason.removeprefix(REASON_PREFIX).strip()[:_CAUSE_LENGTH]
    if scheduled.in_maintenance:
        return "maintenance"
    if scheduled.reboot_pending:
        return "reboot"
    if scheduled.in_no_partition:
        return "in no partition"
    return "not responding" if scheduled.not_responding else scheduled.label
