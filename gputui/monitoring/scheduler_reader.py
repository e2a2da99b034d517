"""Reads the scheduler for a monitor, and puts what it says on the nodes."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.core.model import AuditEntry, Job, SchedulerNode
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules.scheduler_states import NOT_RESPONDING_AFTER_S, VANISHED_FOR_S
from gputui.fleet.schedulers.protocol import (
    CostlyJobList,
    RackSource,
    Scheduler,
    SchedulerError,
    gpu_nodes,
)

# A suspended job leaves its node idle, so even an idle fleet's jobs are listed this often.
_LIST_JOBS_EVERY_S = 300
_FIRST_RECHECK_S = 2

Listing = Mapping[str, SchedulerNode]


class SchedulerReading(Struct, frozen=True, tag=True):
    """All that one read of the scheduler gave."""

    began_at: float
    nodes: dict[str, SchedulerNode]
    jobs: list[Job]
    is_silent: bool
    vanished_drains: dict[str, AuditEntry]
    #: Each node's rack. None if the config gives the racks, or the scheduler has not said.
    racks: dict[str, str] | None = None


class SchedulerReader:
    def __init__(self, site: Site, nodes: Sequence[Node]) -> None:
        self._site, self._nodes = site, nodes
        #: Why the last read failed.
        self.error: SchedulerError | None = None
        self.latest: SchedulerReading | None = None
        self._jobs: dict[Job, Job] = {}
        self._jobs_listed_at: float | None = None
        self._not_responding_since: dict[str, float] = {}
        self._last_seen_out: dict[str, float] = {}
        self._vanished: dict[str, AuditEntry] = {}
        self._racks: dict[str, str] | None = None
        self._stored_racks: dict[str, str | None] | None = None

    async def read(self, scheduler: Scheduler, now: float) -> list[Job] | None:
        """Returns the jobs, if they were listed."""
        listed: dict[str, SchedulerNode] = {}
        jobs, drains = None, await self._open_drains()
        try:
            listed = await scheduler.nodes()
            if not isinstance(scheduler, CostlyJobList) or self._may_have_jobs(listed, now):
                self._jobs_listed_at = None
                jobs = await scheduler.jobs()
                self._jobs_listed_at = now
            self.error = None
        except SchedulerError as error:
            self.error = error  # and what it said before is unknown now
        if listed:
            self._follow_responses(listed, now)
            await self._follow_drains(drains, listed, now)
            await self._follow_racks(scheduler, listed)
        is_silent = self.error is not None and not listed
        self.latest = SchedulerReading(
            now, listed, jobs or [], is_silent, self._vanished, self._racks
        )
        self.update_nodes()
        return jobs

    def take(self, reading: SchedulerReading) -> None:
        """Another monitor's, in place of a read."""
        self.latest, self.error, self._vanished = reading, None, reading.vanished_drains
        if reading.nodes:
            self._follow_responses(reading.nodes, reading.began_at)
        self.update_nodes()

    def wait_s(self) -> float:
        """Until the next read. It comes early while a node has only just stopped responding."""
        now = time.time()
        ages = (now - since for since in self._not_responding_since.values())
        early = [max(_FIRST_RECHECK_S, age) for age in ages if age < NOT_RESPONDING_AFTER_S]
        return min([self._site.config.scheduler.poll_s, *early])

    def _may_have_jobs(self, listed: Listing, now: float) -> bool:
        if self._jobs_listed_at is None or abs(now - self._jobs_listed_at) >= _LIST_JOBS_EVERY_S:
            return True
        return any(n.jobs or (n.name in listed and listed[n.name].busy) for n in self._nodes)

    def _follow_responses(self, listed: Listing, now: float) -> None:
        self._not_responding_since = {
            node.name: self._not_responding_since.get(node.name, now)
            for node in self._nodes
            if (each := listed.get(node.name)) and each.not_responding and not each.taken_out
        }

    async def _follow_drains(
        self, before: Mapping[str, AuditEntry] | None, listed: Listing, now: float
    ) -> None:
        """A drain has vanished only if the audit log had it both before and after the listing."""
        if before is None:
            return
        self._last_seen_out = {
            name: now if listed[name].taken_out else self._last_seen_out.get(name, 0.0)
            for name in before.keys() & listed.keys()
        }
        lifted = [
            name
            for name, seen_at in self._last_seen_out.items()
            if not listed[name].taken_out and now - max(seen_at, before[name].at) < VANISHED_FOR_S
        ]
        if (after := await self._open_drains() if lifted else {}) is not None:
            self._vanished = {n: before[n] for n in lifted if after.get(n) == before[n]}

    async def _follow_racks(self, scheduler: Scheduler, listed: Listing) -> None:
        """After a failure the racks stay as they were, and only `doctor` says why."""
        if self._site.config.racks or self.error or not isinstance(scheduler, RackSource):
            return
        with contextlib.suppress(GputuiError):  # the store has a notice of its own
            found = (await scheduler.racks(listed)).by_node
            names = [*gpu_nodes(listed), *(node.name for node in self._nodes)]
            wanted = {name: found.get(name) for name in names if name in listed}
            self._racks = racks = {name: rack for name, rack in wanted.items() if rack}
            if wanted != self._stored_racks:
                await asyncio.to_thread(lambda: self._site.store.racks.save(wanted, racks))
                self._stored_racks = wanted

    async def _open_drains(self) -> dict[str, AuditEntry] | None:
        try:
            return await asyncio.to_thread(lambda: self._site.store.open_drains())
        except GputuiError:
            return None  # the store has a notice of its own

    def update_nodes(self) -> None:
        if self.latest is None:
            return
        listed, jobs, now = self.latest.nodes, self.latest.jobs, self.latest.began_at
        jobs_on: defaultdict[str, list[Job]] = defaultdict(list)
        # An unchanged job stays the same object, or each of its nodes would compare all its names.
        self._jobs = {job: self._jobs.get(job, job) for job in jobs}
        for job in self._jobs.values():
            for name in job.nodes:
                jobs_on[name].append(job)
        is_silent = self.latest.is_silent
        for node in self._nodes:
            current = listed.get(node.name), tuple(jobs_on.get(node.name, ()))
            quiet_s = now - self._not_responding_since.get(node.name, now)
            signs = is_silent, quiet_s >= NOT_RESPONDING_AFTER_S, self._vanished.get(node.name)
            node.needs_review |= current != (node.scheduled, node.jobs) or signs != (
                node.scheduler_is_silent,
                node.stopped_responding,
                node.vanished_drain,
            )
            node.scheduled, node.jobs = current
            node.scheduler_is_silent, node.stopped_responding, node.vanished_drain = signs
