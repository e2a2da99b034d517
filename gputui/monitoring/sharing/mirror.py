"""Keeps a monitor's nodes as the recorder has them, for as long as the recorder keeps up."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from gputui.core import hostlist
from gputui.core.errors import GputuiError
from gputui.core.model import Finding
from gputui.core.timeslice import SLICE_S
from gputui.diagnosis.counters import Counters
from gputui.diagnosis.event_log import KernelEventBuffer
from gputui.diagnosis.jobs.model import JobKey, JobReport, Trace
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules import notices, reachability
from gputui.diagnosis.window import Floats
from gputui.fleet.messages import read_frame
from gputui.monitoring.pacing import stale_after_s
from gputui.monitoring.scheduler_reader import SchedulerReading
from gputui.monitoring.sharing import access, client, frames, identity
from gputui.monitoring.sharing.frames import NodeFields
from gputui.monitoring.writers.coverage import is_known_dead

if TYPE_CHECKING:
    from gputui.monitoring.monitor import Monitor

_RETRY_S = 2.0
#: So many destinations are compared before anything is shown, and the rest straight after.
_COMPARED_FIRST = 16
_COMPARED_AT_ONCE = 64
_ABOUT_NODES = {
    rule.id
    for rule in (
        notices.UNKNOWN_KEYS,
        notices.NO_XIDS,
        notices.NO_KERNEL_LOG,
        notices.NO_INFINIBAND,
    )
}
_UNDECIDED = {reachability.CONNECTING.id, reachability.STARTING.id}
_TRUST_AS_RECORDER = "Run `gputui trust` as the recorder's user, and check the fingerprints."


class Mirror:
    def __init__(self, monitor: "Monitor") -> None:
        self._monitor = monitor
        self._path = access.socket_path(monitor.site.database_path)
        self._destinations = identity.Destinations(monitor.site)
        #: The rows of the mirrored nodes, here and in the recorder's arrays.
        self._rows = self._their_rows = np.empty(0, dtype=np.intp)
        self._assigned_for: object = None
        self._why_not = ""
        self._elsewhere: list[str] = []
        #: Since when it has waited for the recorder. None while it has work of its own.
        self._waiting_since: float | None = None
        self._has_tried, self._comparison_due = asyncio.Event(), asyncio.Event()
        self._forget_recorder()

    def _forget_recorder(self) -> None:
        self._fleet: Mapping[str, str | None] = {}
        self._next_fleet = self._fleet
        #: Every node of the recorder's, since any of them may yet join this monitor's fleet.
        self._fields: dict[str, NodeFields] = {}
        self._tick: frames.Tick | None = None
        self._reading: SchedulerReading | None = None
        self._jobs: dict[JobKey, tuple[JobReport, Floats]] = {}
        self._has_jobs = self._has_compared_all = False
        #: The monitor had no traces of its own yet, so the recorder's can go before them.
        self._is_first_attachment = False

    @property
    def is_settled(self) -> bool:
        """It has all that the recorder knows now, and no destination is left to compare."""
        return not self._monitor.mirrored or (self._has_jobs and self._has_compared_all)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_comparing())
            ours = None
            while True:
                if await asyncio.to_thread(self._is_served):
                    ours = ours or await identity.hello_of(self._monitor.site)
                    self._waiting_since, was_cut_off = time.monotonic(), False
                    try:
                        async with client.connected(self._monitor.site, ours) as stream:
                            await self._read(stream)
                        self._why_not, was_cut_off = client.GONE, self._tick is not None
                    except client.NotAttachedError as error:
                        self._why_not = str(error)
                    self._forget_recorder()
                    self.assign(time.time())
                    if was_cut_off:  # if it was only dropped, it is back before any login
                        continue
                elif ours is None:
                    is_recorded = await asyncio.to_thread(self._is_recorded)
                    self._why_not = client.NO_SOCKET if is_recorded else ""
                else:
                    self._why_not = client.GONE
                self._has_tried.set()
                await asyncio.sleep(_RETRY_S)

    def _is_served(self) -> bool:
        with contextlib.suppress(OSError):
            return self._path.is_socket()
        return False

    def _is_recorded(self) -> bool:
        with contextlib.suppress(GputuiError):  # the store has a notice of its own
            running = self._monitor.site.store.coverage.recorders(time.time())
            return not all(map(is_known_dead, running))
        return False

    async def first_try(self) -> None:
        """Returns once it has attached, or knows that it cannot now."""
        while not self._has_tried.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(client.ANSWER_WITHIN_S / 6):
                    await self._has_tried.wait()
            since = self._waiting_since
            if since is not None and time.monotonic() - since > client.ANSWER_WITHIN_S:
                self._why_not = self._why_not or client.NO_ANSWER * (not self._has_tried.is_set())
                return

    def assign(self, now: float) -> None:
        """Decides which nodes are mirrored."""
        monitor, tick = self._monitor, self._tick
        is_fresh = tick is not None and abs(now - tick.at) < stale_after_s(tick.interval_s)
        if tick is not None:
            self._why_not = "" if is_fresh else client.NO_ANSWER
        fleet = self._fleet if is_fresh else {}
        known = self._destinations.known
        # Both mappings are replaced and never edited, so this is a comparison of identities.
        if (basis := (monitor.hosts, fleet, len(known))) == self._assigned_for:
            return
        self._assigned_for = basis
        shared = [name for name in monitor.hosts if name in fleet]
        same = {
            name: known[monitor.hosts[name]] == fleet[name]
            for name in shared
            if fleet[name] and monitor.hosts[name] in known
        }
        self._elsewhere = [name for name, is_same in same.items() if not is_same]
        self._has_compared_all = len(same) == len(shared)
        self._comparison_due.set()
        names = [name for name in shared if same.get(name, not self._elsewhere)]
        if any(map(self._knows_better, names)):
            names = [name for name in names if name in monitor.mirrored]
            self._why_not, self._assigned_for = client.STILL_CONNECTING, None
        row_of = {name: row for row, name in enumerate(fleet)}
        self._rows = np.array([monitor.by_name[name].index for name in names], dtype=np.intp)
        self._their_rows = np.array([row_of[name] for name in names], dtype=np.intp)
        before = monitor.mirrored
        # A node that leaves at the next tick is not worth connecting to.
        leaving = monitor.no_longer_listed(before.difference(names)) if names else frozenset()
        if leaving:
            self._assigned_for = None
        monitor.set_mirrored(leaving.union(names), now)
        for name in monitor.mirrored - before:
            monitor.by_name[name].events = KernelEventBuffer()
            _apply(monitor.by_name[name], self._fields[name], {})
        if not names:
            monitor.jobs.mirrored = {}

    def _knows_better(self, name: str) -> bool:
        """It has readings of its own, which a recorder that has only just started lacks."""
        node = self._monitor.by_name[name]
        return (
            node.live
            and name not in self._monitor.mirrored
            and _is_undecided(self._fields[name]["findings"])
            and not _is_undecided(node.findings)
        )

    def put_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of the mirrored nodes, and whether each is live."""
        monitor, tick, theirs = self._monitor, self._tick, self._their_rows
        assert tick is not None
        monitor.window.put_arrays(self._rows, tick.hosts.rows(theirs), tick.gpus.rows(theirs))
        monitor.window.sampled_at[self._rows] = tick.sampled_at.rows(theirs)
        if monitor.is_all_mirrored:
            monitor.interval_s = tick.interval_s
        return self._rows, tick.live.rows(theirs)

    def groups(self) -> np.ndarray:
        assert self._tick is not None
        groups = np.full((len(self._monitor.nodes), self._tick.groups.shape[1]), -1)
        groups[self._rows] = self._tick.groups.rows(self._their_rows)
        return groups

    def notices(self, now: float) -> list[Finding]:
        """Why it is not attached, and those of the recorder's that concern the mirrored nodes."""
        monitor, why_not = self._monitor, self._why_not
        if self._elsewhere:
            why_not = f"ssh takes the recorder elsewhere for {hostlist.compress(self._elsewhere)}"
        found = [notices.NOT_ATTACHED.finding(f"connecting directly: {why_not}", now)] * bool(
            why_not
        )
        if self._tick is None or not monitor.mirrored:
            return found
        is_whole = monitor.is_all_mirrored and len(self._fleet) == len(monitor.nodes)
        if monitor.is_all_mirrored and not is_whole:
            found += notices.source_notices(monitor.nodes, now)
        for notice in self._tick.notices:
            if notice.rule == notices.HOT_RACK.id:
                members = monitor.racks.get(notice.part, ())
                found += [notice] * (not monitor.mirrored.isdisjoint(members))
            elif notice.rule == notices.UNKNOWN_KEYS.id:
                found += [notice.but(action=_TRUST_AS_RECORDER)] * is_whole
            elif notice.rule != notices.JOB_HUNG.id:  # the jobs' reports bring those
                found += [notice] * (is_whole or notice.rule not in _ABOUT_NODES)
        return found

    async def _keep_comparing(self) -> None:
        while await self._comparison_due.wait():
            self._comparison_due.clear()
            while hosts := self._unresolved(self._fleet)[:_COMPARED_AT_ONCE]:
                await self._destinations.resolve(hosts)
                await asyncio.sleep(SLICE_S)

    def _unresolved(self, names: Iterable[str]) -> list[str]:
        hosts, known = self._monitor.hosts, self._destinations.known
        return [hosts[name] for name in names if name in hosts and hosts[name] not in known]

    async def _read(self, stream: asyncio.StreamReader) -> None:
        slice_began = self._waiting_since = time.monotonic()
        while (body := await read_frame(stream)) is not None:
            frame, self._waiting_since = frames.decode(body), None
            if isinstance(frame, frames.Fleet) and self._tick is None:
                await self._destinations.resolve(self._unresolved(frame.nodes)[:_COMPARED_FIRST])
            self.take(frame, time.time())
            self._waiting_since = time.monotonic()
            if self._waiting_since - slice_began > SLICE_S:
                await asyncio.sleep(0)
                slice_began = time.monotonic()

    def take(self, frame: frames.Frame, now: float) -> None:
        monitor = self._monitor
        match frame:
            case frames.Fleet():
                self._next_fleet = frame.nodes
            case frames.Updates():
                self._take_updates(frame)
            case SchedulerReading():
                self._reading = frame
                monitor.take_scheduler_reading(frame)
            case frames.Tick():
                self._take_tick(frame, now)
            case frames.JobUpdate(report, trace):
                self._jobs[report.key] = report, trace.rows(np.arange(trace.shape[0]))
            case frames.JobsDone():
                self._take_jobs(frame)
            case frames.EarlierTick(at, hosts, gpus) if monitor.mirrored:
                theirs = self._their_rows
                monitor.window.put_earlier(self._rows, hosts.rows(theirs), gpus.rows(theirs), at)
            case frames.EarlierPoints(points) if monitor.mirrored and self._is_first_attachment:
                earlier = np.full((len(monitor.nodes), len(Trace)), np.nan, dtype=np.float32)
                earlier[self._rows] = points.rows(self._their_rows)
                monitor.jobs.node_traces.add_earlier(earlier)

    def _take_updates(self, updates: frames.Updates) -> None:
        monitor = self._monitor
        for name, fields in updates.nodes.items():
            before = self._fields.setdefault(name, {})
            if name in monitor.mirrored:
                _apply(monitor.by_name[name], fields, before)
            before.update(fields)

    def _take_tick(self, tick: frames.Tick, now: float) -> None:
        if self._tick is None:
            self._is_first_attachment = not self._monitor.ticked_at
        if self._next_fleet is not self._fleet:
            self._fleet, self._assigned_for = self._next_fleet, None
            self._fields = {name: self._fields[name] for name in self._fleet}
        self._tick = tick
        self.assign(now)
        if self._monitor.mirrored:
            self.put_samples()
        if self._reading is not None:
            self._monitor.take_scheduler_reading(self._reading)
        self._has_tried.set()
        self._monitor.recorder_ticked.set()

    def _take_jobs(self, done: frames.JobsDone) -> None:
        monitor, board = self._monitor, self._monitor.jobs
        jobs, self._jobs, self._has_jobs = self._jobs, {}, True
        mirrored = monitor.mirrored
        board.mirrored = {
            key: each for key, each in jobs.items() if not mirrored.isdisjoint(each[0].nodes)
        }
        own = {name: files for name, files in board.invalid_files.items() if name not in mirrored}
        board.invalid_files = own | {n: f for n, f in done.invalid_files.items() if n in mirrored}
        if done.node_points is not None:
            board.take_points(self._rows, done.node_points.rows(self._their_rows))
        if monitor.is_all_mirrored:
            board.trace_interval_s = done.trace_interval_s
            board.show_mirrored()


def _is_undecided(findings: Iterable[Finding]) -> bool:
    return any(finding.rule in _UNDECIDED for finding in findings)


def _apply(node: Node, changed: NodeFields, before: NodeFields) -> None:
    fields: dict[str, Any] = dict(changed)
    events, growth = fields.pop("events", None), fields.pop("growth", None)
    if (problem := fields.get("problem")) and problem.offer:
        # The key is for the recorder's known_hosts, which is not this user's to write.
        fields["problem"] = replace(problem, offer=None)
    for key, value in fields.items():
        setattr(node, key, value.copy() if type(value) in (dict, set) else value)
    if growth is not None:
        node.counters = Counters.resumed(None, growth)
    if events is not None:
        seen = set(before.get("events", ()))
        if seen and seen.isdisjoint(events):  # as after a reboot
            node.events = KernelEventBuffer()
        for event in events:
            if event not in seen:
                node.events.add(event)
    node.needs_review = True
