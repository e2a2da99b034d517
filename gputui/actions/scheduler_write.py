"""How every write to the scheduler is made: under a lock, audited first, and read back."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from gputui.actions import audit
from gputui.actions.action import Action, HowTo, Note
from gputui.actions.drain_policy import (
    BEYOND_LIMIT,
    FORCE,
    DrainPlan,
    Overrides,
    refuse_changed_nodes,
)
from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.model import Job, Outcome, Result, SchedulerNode
from gputui.core.repair_state import RepairStatus
from gputui.fleet.schedulers.protocol import (
    Evictor,
    NoAnswerError,
    PerNodeError,
    Scheduler,
    SchedulerError,
    lists_every_job,
)

Nodes = Mapping[str, SchedulerNode]


@dataclass(frozen=True)
class SchedulerSnapshot:
    """The scheduler's current state, which the operator sees before confirming."""

    nodes: Nodes
    #: None when the jobs could not be listed, or when some may be hidden.
    jobs: list[Job] | None
    requeue_command: str | None
    repairs: Mapping[str, RepairStatus]
    can_evict: bool = False


@dataclass(frozen=True)
class SchedulerWrite:
    #: Its name in the audit log.
    action: str
    done: Outcome
    #: By node.
    reasons: Mapping[str, str]
    plan: Callable[[Nodes], DrainPlan]
    write: Callable[[Nodes, str], Awaitable[None]]
    took_effect: Callable[[SchedulerNode], bool]


class SchedulerAction(Action):
    def __init__(self, site: Site, nodes: Sequence[str], allow: Overrides) -> None:
        super().__init__(site, nodes)
        self.chosen = set(allow.options)
        #: What `read` found.
        self.snapshot: SchedulerSnapshot | None = None
        #: The nodes as the operator saw them. One that has changed since is refused.
        self.shown: Nodes | None = None
        #: The nodes as `apply` last read them.
        self.last_read: Nodes = {}

    @property
    def allow(self) -> Overrides:
        return Overrides(FORCE in self.chosen, BEYOND_LIMIT in self.chosen)

    async def read(self) -> None:
        self.snapshot = await read_snapshot(self.site, self.nodes)
        self.shown = self.snapshot.nodes

    async def _commit(self, change: SchedulerWrite) -> list[Result]:
        scheduler = self.site.require_scheduler()
        store = await asyncio.to_thread(lambda: self.site.store)  # it may still be opening
        async with store.drain_lock():
            try:
                before = self.last_read = await scheduler.nodes()
                plan = refuse_changed_nodes(change.plan(before), self.shown or before, before)
            except SchedulerError as error:
                failed = [Result(name, Outcome.FAILED, str(error)) for name in change.reasons]
                plan = DrainPlan(settled=failed)
            # Audited first, so that a write is on record even if we die before its answer.
            pending = [Result(name, Outcome.UNKNOWN, "not read back") for name in plan.writes]
            entries = [*pending, *plan.settled]
            ids = await audit.begin(store, change.action, entries, change.reasons, self.allow.flags)
            written: list[Result] = []
            if plan.writes:
                written, self.last_read = await _write(scheduler, change, plan.writes, before)
            written = await audit.finish(store, ids, written)
        results = {result.name: result for result in (*written, *plan.settled)}
        return [results[name] for name in change.reasons]


async def read_snapshot(site: Site, targets: Sequence[str]) -> SchedulerSnapshot:
    scheduler, wanted = site.require_scheduler(), set(targets)
    nodes, repairs = await scheduler.nodes(), await read_repairs(site)
    try:
        jobs = [job for job in await scheduler.jobs() if not wanted.isdisjoint(job.nodes)]
    except SchedulerError:
        return SchedulerSnapshot(nodes, None, None, repairs)
    unexplained = not jobs and any(nodes[name].busy for name in wanted & nodes.keys())
    if unexplained or not await lists_every_job(scheduler):
        return SchedulerSnapshot(nodes, None, None, repairs)
    requeue = scheduler.requeue_command(jobs) if jobs else None
    return SchedulerSnapshot(nodes, jobs, requeue, repairs, isinstance(scheduler, Evictor))


async def read_repairs(site: Site) -> dict[str, RepairStatus]:
    return await asyncio.to_thread(lambda: site.store.repairs.in_progress(time.time()))


def left_out_notes(plan: DrainPlan, how_to: HowTo, but: Collection[str] = ()) -> list[Note]:
    """Why each node that is not written to is left out, with one line for each reason."""
    alike: defaultdict[Note, list[str]] = defaultdict(list)
    for result in plan.settled:
        if result.name not in but:
            refusal = plan.refusals.get(result.name)
            text = refusal.text(how_to) if refusal else result.detail
            refused = result.outcome is Outcome.REFUSED
            alike[Note(text, "critical" if refused else "muted")].append(result.name)
    return [Note(f"{hostlist.compress(names)}: {n.text}", n.tone) for n, names in alike.items()]


async def _write(
    scheduler: Scheduler, change: SchedulerWrite, names: list[str], before: Nodes
) -> tuple[list[Result], Nodes]:
    """Returns the results, and the nodes as they were read back."""
    by_reason = defaultdict(list)
    for name in names:
        by_reason[change.reasons[name]].append(name)
    errors: dict[str, SchedulerError] = {}
    for reason, group in by_reason.items():
        try:
            await change.write({name: before[name] for name in group}, reason)
        except PerNodeError as error:
            errors |= error.errors
        except SchedulerError as error:
            errors |= dict.fromkeys(group, error)
    try:
        after = await scheduler.nodes()
    except SchedulerError as error:
        why = f"It could not be read back, and may still take effect. {error}"
        return [Result(name, Outcome.UNKNOWN, why) for name in names], {}
    return [_read_back(change, before[n], after.get(n), errors.get(n)) for n in names], after


def _read_back(
    change: SchedulerWrite,
    before: SchedulerNode,
    after: SchedulerNode | None,
    error: SchedulerError | None,
) -> Result:
    if after is not None and change.took_effect(after):
        notes = [f"its reason was: {before.reason}"] if before.reason else []
        notes += ["it is still down"] if after.state == "down" else []
        return Result(before.name, change.done, "; ".join(notes))
    if isinstance(error, NoAnswerError):
        return Result(before.name, Outcome.UNKNOWN, f"It may still take effect. {error}")
    reads = f"it reads {after.label} ({after.reason or 'no reason'})" if after else "it has gone"
    return Result(before.name, Outcome.FAILED, str(error or f"The command succeeded, but {reads}."))
