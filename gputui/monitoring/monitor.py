"""The live fleet: takes in the agents' reports, the scheduler and the store, and runs the rules."""

import asyncio
import contextlib
import datetime
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.core.model import Ack, Baseline, Finding, KernelEvent, State
from gputui.core.recovery_records import AutoState
from gputui.core.telemetry import (
    Health,
    Inventory,
    KernelLines,
    Loaders,
    Ras,
    Report,
    Timings,
    Xids,
)
from gputui.core.timeslice import SLICE_S, in_slices
from gputui.diagnosis.counters import Counters
from gputui.diagnosis.engine import RuleEngine, merged
from gputui.diagnosis.jobs.board import JobBoard
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import ABSENT, Renumbering
from gputui.diagnosis.rules import gpus, mounts, reachability
from gputui.diagnosis.rules.kernel_events import HOLD_S
from gputui.diagnosis.rules.notices import (
    BREAKER_TRIPPED,
    NO_SCHEDULER,
    SCHEDULER_DOWN,
    STORE_FAILING,
)
from gputui.diagnosis.window import Window
from gputui.fleet.feed import Feed
from gputui.fleet.messages import Batch, Garbled, LinkDown, LinkUp, Reported, Start, Undecoded
from gputui.fleet.schedulers.protocol import Scheduler
from gputui.fleet.schedulers.racks import nodes_by_rack
from gputui.monitoring.finding_changes import FindingChange, FindingTracker
from gputui.monitoring.operator_view import OperatorView
from gputui.monitoring.pacing import CollectorTime, Pacer, stale_after_s
from gputui.monitoring.scheduler_reader import SchedulerReader, SchedulerReading
from gputui.node.driver import STARTS_WITHIN_S
from gputui.store.records import FLEET, FaultKey, OperatorState

if TYPE_CHECKING:
    from gputui.monitoring.sharing.mirror import Mirror

# Agents sample on the clock's tick. Judge a little later, once their samples are in.
_TICK_PHASE = 0.6
_STORED_EVENTS_PER_NODE = 200
_FAULT_CONTINUES_WITHIN_S = 600
_UNDECIDED = {
    rule.id for rule in (reachability.CONNECTING, reachability.STARTING, gpus.SLOW, mounts.SLOW)
}
_ANSWER_WITHIN_S = 25


def _gives_readings(node: Node) -> bool:
    return node.live and node.health is not None and node.health.driver == "ok"


class _Stored(NamedTuple):
    """What the store knows of some nodes."""

    baselines: Mapping[str, Baseline] = {}
    events: Mapping[str, list[KernelEvent]] = {}


class Monitor:
    def __init__(
        self,
        site: Site,
        hosts: Mapping[str, str],
        unattended: bool = False,
        *,
        tracker: FindingTracker | None = None,
        defer_store: bool = False,
        follow_fleet: bool = False,
        attach: bool = False,
    ) -> None:
        """With `defer_store`, the database stays closed until `open_store` or `run`.

        With `follow_fleet`, nodes join and leave as the scheduler lists them. With `attach`, it
        mirrors the nodes that a recorder watches, and connects only to the others.
        """
        config, now = site.config, time.time()
        self._began_at, self._today = now, datetime.date.fromtimestamp(now)
        self.site = site
        #: Replaced when the fleet changes. `nodes` and `by_name` change in place.
        self.hosts = hosts
        self.interval_s = config.fleet.interval_s
        #: Each rack's nodes, from the config or else from the scheduler.
        self.racks: Mapping[str, Sequence[str]] = config.racks
        self._rack_of: Mapping[str, str] = config.rack_by_node()
        self._next_racks: Mapping[str, str] | None = None
        self.nodes = self._new_nodes(hosts, now)
        self.by_name = {node.name: node for node in self.nodes}
        self.window = Window(len(self.nodes))
        self.rule_engine = RuleEngine(self.nodes, self.window, site.rule_settings)
        self.jobs = JobBoard(self.nodes, self.window, self.interval_s)
        self.notices: tuple[Finding, ...] = ()
        #: Called after each tick, and after each reading of the scheduler.
        self.listeners: list[Callable[[], None]] = []
        self.tracker = tracker or FindingTracker()
        #: Called when findings begin, worsen or end.
        self.change_listeners: list[Callable[[list[FindingChange]], None]] = []
        #: Called with the names of the nodes that have joined, and of those that have left.
        self.fleet_listeners: list[Callable[[list[str], list[str]], None]] = []
        #: Called when a node's rack has changed.
        self.rack_listeners: list[Callable[[], None]] = []
        #: The nodes that it neither connects to, judges nor stores, since a recorder does.
        self.mirrored: frozenset[str] = frozenset()
        self.recorder_ticked = asyncio.Event()
        #: For a recorder to share: the time of the last tick, the nodes that were reviewed since
        #: the set was cleared, how often the jobs were, and the reading that gave this fleet.
        self.ticked_at = 0.0
        self.reviewed: set[str] = set()
        self.job_reviews = 0
        self.scheduler_reading: SchedulerReading | None = None

        self._attaches = attach
        self._mirror: Mirror | None = None
        self._refresh_due = False
        self._follows_fleet = follow_fleet
        self._next_fleet: tuple[Mapping[str, str], _Stored] | None = None
        self._pacer = Pacer(self.interval_s)
        self._collector_time = CollectorTime()
        self._untried = self.nodes
        self._ticks = 0
        self._has_stalled = False
        self._ticked = asyncio.Event()
        self._unattended = unattended
        self._has_read_store = False
        self._exchange_due = asyncio.Event()
        self._exchanging = asyncio.Lock()
        self._scheduler_due = asyncio.Event()
        self._scheduler_reader = SchedulerReader(site, self.nodes)
        self._scheduler_was_read = site.scheduler is None
        self._stored_events: dict[str, list[KernelEvent]] = {}
        self._open_faults: dict[FaultKey, float] = {}
        self._operator_view = OperatorView(self.by_name)
        self._feed = Feed(
            Start(
                hosts=list(hosts.values()),
                paused=frozenset(),
                ssh=site.ssh,
                python=config.fleet.python,
                interval_s=self.interval_s,
                ignored_adapters=config.fleet.ignore_adapters,
                timings_dir=config.fleet.timings_dir,
                timings_every=self.jobs.every_ticks,
            ),
            self.receive,
        )
        if not defer_store:
            self._read_store()

    diagnostician = property(lambda self: self.rule_engine)  # its released name

    @property
    def revision(self) -> Hashable:
        """It changes when any operator does something that is audited, and when a run ends."""
        return self._operator_view.state.changes, self._operator_view.state.latest

    @property
    def acks(self) -> dict[FaultKey, Ack]:
        """The active acknowledgements. A notice's node is empty."""
        return self._operator_view.acks

    @property
    def automation(self) -> AutoState:
        return self._operator_view.state.automation

    @property
    def is_all_mirrored(self) -> bool:
        return len(self.mirrored) == len(self.nodes)

    async def open_store(self) -> None:
        if not self._has_read_store:
            await asyncio.to_thread(lambda: self.site.store)  # it may wait long for a lock
            self._read_store()

    async def run(self) -> None:
        """Until it is cancelled. What it has seen by then is stored."""
        await self.open_store()
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._attaches:
                    from gputui.monitoring.sharing.mirror import Mirror  # after the first paint

                    self._mirror = Mirror(self)
                    tasks.create_task(self._mirror.run())
                    await self._mirror.first_try()
                tasks.create_task(self._feed.run())
                tasks.create_task(self._keep_ticking())
                tasks.create_task(self._keep_recording())
                if self.site.scheduler is not None:
                    tasks.create_task(self._follow_scheduler(self.site.scheduler))
        finally:
            async with self._exchanging:
                await self._writer.exchange(self.nodes, time.time(), last=True)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Monitor"]:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(self.run())
            yield self
            task.cancel()

    async def next_tick(self) -> None:
        await self._ticked.wait()

    async def watch(self, window_s: float) -> None:
        """Waits for each node to give readings or fail, and then watches for `window_s`."""
        # Connecting to a large fleet takes a while even when all is well.
        give_up_at = time.monotonic() + _ANSWER_WITHIN_S + len(self.nodes) / 20
        end_at = 0.0
        last_undecided: list[Node] = self.nodes
        while True:
            await self.next_tick()
            now = time.monotonic()
            undecided = [n for n in self.nodes if any(f.rule in _UNDECIDED for f in n.findings)]
            # A node's window opens with its first readings. One that gives none needs no window.
            if any(_gives_readings(node) for node in last_undecided):
                end_at = now + window_s - self.interval_s / 2
            # A node that answers has the time that its driver may need on top of that.
            last_undecided = [n for n in undecided if now < give_up_at + STARTS_WITHIN_S * n.live]
            has_all = self._scheduler_was_read and (self._mirror is None or self._mirror.is_settled)
            has_all = has_all and self._next_racks is None
            waiting = last_undecided or (not has_all and now < give_up_at)
            if not waiting and now >= end_at:
                return

    def ack_of_notice(self, notice: Finding) -> Ack | None:
        ack = self.acks.get(FaultKey(FLEET, *notice.key))
        return ack if ack is not None and ack.holds_for(notice.severity) else None

    def refresh(self) -> None:
        """After an action: asks the scheduler and the store now, and retries dead links."""
        self._refresh_due = True
        self._scheduler_due.set()
        self._exchange_due.set()
        self._feed.retry_now()

    def receive(self, batch: Batch) -> None:
        self._collector_time.add(batch.busy_s)
        for samples in batch.samples:
            self.window.put(samples.nodes, samples.gpus, samples.rows, batch.at)
        for event in batch.events:
            node = self.nodes[event.node]
            if isinstance(event, Reported) and self._took_without_review(
                node, event.report, batch.at
            ):
                continue
            if isinstance(event, LinkUp | LinkDown):
                self.jobs.probes.forget(node)
            node.needs_review = True
            match event:
                case Reported(report=report):
                    self._take(node, report, batch.at)
                case LinkUp(login_noise=noise):
                    node.problem, node.login_noise, node.garbled_lines = None, noise, 0
                case LinkDown(problem=problem):
                    node.problem = problem
                case Garbled(lines=lines):
                    node.garbled_lines = max(lines, node.garbled_lines)
                case Undecoded():
                    node.garbled_lines += 1

    async def set_fleet(self, hosts: Mapping[str, str]) -> None:
        """It takes effect at the next tick. The nodes that stay keep their links and their past."""
        joining, stored = hosts.keys() - self.hosts.keys(), _Stored()
        if joining:
            with contextlib.suppress(GputuiError):  # the store has a notice of its own
                stored = await asyncio.to_thread(self._stored, list(joining), time.time())
        self._next_fleet = (hosts, stored) if hosts and hosts != self.hosts else None

    def set_mirrored(self, names: frozenset[str], now: float) -> None:
        """Ends its links to these nodes, and takes over those that were mirrored until now."""
        if names == self.mirrored:
            return
        taken = [self.by_name[name] for name in self.mirrored - names]
        for name in names ^ self.mirrored:
            self.jobs.forget(self.by_name[name])
            self.tracker.forget(name)
        self.mirrored = names
        self._untried = [node for node in self._untried if node.name not in names] + taken
        self._link_own_nodes(now)
        if taken:
            self._take_over(taken, now)

    def no_longer_listed(self, names: frozenset[str]) -> frozenset[str]:
        """Those of them that are about to leave the fleet."""
        reading = self._scheduler_reader.latest
        if names and self._follows_fleet and reading and reading.nodes:
            return names.difference(self.site.hosts_in(reading.nodes))
        return frozenset()

    def take_scheduler_reading(self, reading: SchedulerReading) -> None:
        """The recorder's. After an action, this monitor may have a newer one of its own."""
        latest = self._scheduler_reader.latest
        if self.is_all_mirrored and (latest is None or reading.began_at > latest.began_at):
            self._scheduler_reader.take(reading)
            self._note_racks(reading.racks)
            self._scheduler_was_read = True
            self._scheduler_due.set()

    async def tick(self, now: float) -> None:
        if self._next_racks is not None:
            self._change_racks(self._next_racks)
        if self._next_fleet is not None:  # here, no slice of work is part of the way through
            self._change_fleet(*self._next_fleet, now)
        self._expire_startup_state(now)
        mirror = self._mirror
        if mirror is not None:
            mirror.assign(now)
        mirrored_rows, mirrored_live = (
            mirror.put_samples() if mirror and self.mirrored else ([], [])
        )
        sampled_at = self.window.sampled_at
        fresh = self._has_new_sample(now) & np.array([not n.problem for n in self.nodes])
        fresh[mirrored_rows] = mirrored_live
        self.window.advance(fresh, now)
        for node, live, at in zip(self.nodes, fresh.tolist(), sampled_at.tolist(), strict=True):
            node.needs_review |= live != node.live
            node.live, node.heard_at = live, at or node.heard_at
            if node.awaits_first_sample and at and (live or not self._has_stalled):
                node.awaits_first_sample, node.needs_review = False, True
        if mirror is not None and self.is_all_mirrored:
            self.rule_engine.show_groups(mirror.groups())
        else:
            await in_slices(self._review_nodes(now))
            await in_slices(self._writer.telemetry.see_tick(now, fresh, self.rule_engine.groups))
            if self._writer.usage:
                await in_slices(self._writer.usage.see_tick(now))
            if self._ticks % self.jobs.every_ticks == 0:
                await self._review_jobs(now)
            self._ticks += 1
        self._operator_view.update_acks(now)
        notices = [*self._own_notices(now), *self.rule_engine.notices, *self.jobs.hangs]
        notices += mirror.notices(now) if mirror else ()
        self.notices = merged(self.site.rule_settings.applied(notices), self.notices)
        self.ticked_at = now
        self._track(FLEET, self.notices, now)
        await asyncio.sleep(SLICE_S)
        self._exchange_due.set()
        self._ticked.set()
        self._ticked.clear()
        self._notify_listeners()

    def keep_pace(self, tick_took_s: float) -> None:
        """Samples less often while the ticks or the collector fill the interval."""
        if self.is_all_mirrored:  # the recorder sets the pace
            return
        busy_s = max(tick_took_s, self._collector_time.take(self.interval_s))
        # The first handshakes take all the time there is, and then they are over.
        self._untried = [
            node
            for node in self._untried
            if any(finding.rule == reachability.CONNECTING.id for finding in node.findings)
        ]
        if not self._untried:
            self._pacer.note(busy_s)
        if self._pacer.interval_s != self.interval_s:
            self.interval_s = self._pacer.interval_s
            for follower in (self._feed, self.jobs, self._writer.telemetry):
                follower.set_interval(self.interval_s)

    async def settle_jobs(self, now: float) -> None:
        """Brings the jobs' reports up to this moment, with what the store knows of their past."""
        if self.is_all_mirrored:
            return
        await self._review_jobs(now)
        await self._exchange(now)
        await self._review_jobs(now)

    def _new_nodes(self, names: Iterable[str], now: float) -> list[Node]:
        config = self.site.config
        rack_of, undelivered = self._rack_of, config.undelivered(self._today)
        connecting = (reachability.CONNECTING.finding("connecting", now),)
        return [
            Node(
                name,
                index,
                rack_of.get(name),
                name in undelivered,
                config.fleet.gpus_per_node,
                heard_at=now,
                findings=connecting,
                awaits_first_sample=True,
                configured_pcie_width=config.fleet.pcie_width,
            )
            for index, name in enumerate(names)
        ]

    def _note_racks(self, rack_of: Mapping[str, str] | None) -> None:
        """The scheduler's. They take effect at the next tick, unless the config has its own."""
        if rack_of is not None and not self.site.config.racks:
            self._next_racks = None if rack_of == self._rack_of else rack_of

    def _change_racks(self, rack_of: Mapping[str, str]) -> None:
        self._rack_of, self.racks, self._next_racks = rack_of, nodes_by_rack(rack_of), None
        if moved := [node for node in self.nodes if node.rack != rack_of.get(node.name)]:
            for node in moved:
                node.rack, node.needs_review = rack_of.get(node.name), True
            self.rule_engine.regroup_racks()
            for listener in self.rack_listeners:
                listener()

    def _change_fleet(self, hosts: Mapping[str, str], stored: _Stored, now: float) -> None:
        by_name = self.by_name
        joined = [name for name in hosts if name not in by_name]
        left = [node for node in self.nodes if node.name not in hosts]
        moves = Renumbering([by_name[name].index if name in by_name else ABSENT for name in hosts])
        self._writer.telemetry.end_minute({node.index for node in left}, now)
        for node in left:
            node.index, node.live = ABSENT, False
            del by_name[node.name]
            self.tracker.forget(node.name)
            self._stored_events.pop(node.name, None)
        by_name |= {node.name: node for node in self._new_nodes(joined, now)}
        self.hosts, self._next_fleet = hosts, None
        self.mirrored = self.mirrored.intersection(hosts)
        self.scheduler_reading = self._scheduler_reader.latest
        self.nodes[:] = [by_name[name] for name in hosts]
        for index, node in enumerate(self.nodes):
            node.index = index
        self._untried = [n for n in self._untried if n.index != ABSENT]
        self._untried += [by_name[name] for name in joined]
        for follower in (self.window, self.rule_engine, self.jobs, self._writer):
            follower.renumber(moves)
        self._feed.renumber(moves.new_index)
        self._take_stored(stored)
        self._scheduler_reader.update_nodes()
        self._operator_view.update_nodes()
        if self._mirror is not None:
            self._mirror.assign(now)
        self._link_own_nodes(now)
        for listener in self.fleet_listeners:
            listener(joined, [node.name for node in left])
        self._notify_listeners()

    def _link_own_nodes(self, now: float) -> None:
        self._writer.set_mirrored(self.mirrored, now)
        hosts = {n.index: self.hosts[n.name] for n in self.nodes if n.name not in self.mirrored}
        self._feed.set_nodes(hosts, self._paused(), self.jobs.every_ticks)

    def _take_over(self, nodes: list[Node], now: float) -> None:
        """They have no readings until their new agents answer, and keep their faults meanwhile."""
        rows, window = [node.index for node in nodes], self.window
        window.sampled_at[rows], window.hosts[rows], window.gpus[rows] = 0, np.nan, np.nan
        for node in nodes:
            node.live, node.problem, node.awaits_first_sample = False, None, True
            node.state = node.state if node.state is State.CRITICAL else State.UNKNOWN
            node.counters = Counters.resumed(node.health, node.counters.history())
            self.tracker.update(node.name, node.findings, now)
        for node in self.nodes:
            node.needs_review = True
        self.rule_engine.take_over(nodes, self.notices)
        self.jobs.set_interval(self.interval_s)
        self._ticks = 0  # so that the next tick reviews the jobs
        self._scheduler_due.set()
        self.recorder_ticked.set()

    def _paused(self) -> frozenset[int]:
        return frozenset(node.index for node in self.nodes if node.pause)

    def _stored(self, names: list[str], now: float) -> _Stored:
        store, since = self.site.store, now - max(HOLD_S.values())
        events = store.kernel_events(names, since, _STORED_EVENTS_PER_NODE)
        return _Stored(store.baselines.of(names), events)

    def _take_stored(self, stored: _Stored) -> None:
        for name, baseline in stored.baselines.items():
            self.by_name[name].baseline = baseline
        self._stored_events |= stored.events

    def _read_store(self) -> None:
        from gputui.monitoring.writers.faults import FaultWriter  # like the store, it loads late

        store, now = self.site.store, self._began_at
        self._take_stored(self._stored(list(self.hosts), now))
        self._note_racks(store.racks.by_node())  # until the scheduler answers
        self._open_faults = store.open_faults(now - _FAULT_CONTINUES_WITHIN_S)
        config = self.site.config
        self._writer = FaultWriter(
            store,
            config,
            self.nodes,
            self.window,
            self._unattended,
            self.site.scheduler is not None,
        )
        self._apply_operator_state(store.operator_state())
        self._has_read_store = True

    async def _review_jobs(self, now: float) -> None:
        await in_slices(self.jobs.review(now, self._writer.jobs.recalled))
        self.job_reviews += 1
        own = [report for report in self.jobs.reports if report.key not in self.jobs.mirrored]
        self._writer.jobs.saw(own, now)
        self._writer.job_records.saw_reports(own, now)

    def _expire_startup_state(self, now: float) -> None:
        """A monitor runs for months, so what it read at start-up goes out of date."""
        if now - self._began_at > _FAULT_CONTINUES_WITHIN_S:
            self._open_faults.clear()
        if (today := datetime.date.fromtimestamp(now)) != self._today:
            self._today, undelivered = today, self.site.config.undelivered(today)
            for node in self.nodes:
                node.needs_review |= node.undelivered
                node.undelivered = node.name in undelivered

    def _notify_listeners(self) -> None:
        for listener in self.listeners:
            listener()

    def _review_nodes(self, now: float) -> Iterator[None]:
        for name in self.tracker.overdue(now) & self.by_name.keys():
            self.by_name[name].needs_review = True
        yield from self.rule_engine.survey_in_steps(now, self.interval_s)
        for node in self.rule_engine.due_a_review():
            yield
            self._review(node, now)

    def _review(self, node: Node, now: float) -> None:
        if node.name in self.mirrored:
            self.rule_engine.count_as_peer(node)
            return
        self.rule_engine.review(node, now)
        self.reviewed.add(node.name)
        if self._open_faults and node.findings:
            node.findings = tuple(self._backdated(node, finding) for finding in node.findings)
        self._writer.saw_changes(node, self._track(node.name, node.findings, now), now)

    def _track(self, node: str, findings: Iterable[Finding], now: float) -> list[FindingChange]:
        changes = self.tracker.update(node, findings, now)
        for listener in self.change_listeners if changes else ():
            listener(changes)
        return changes

    def _backdated(self, node: Node, finding: Finding) -> Finding:
        """If another monitor already recorded it as a fault, dates it from that fault's start."""
        began = self._open_faults.pop(FaultKey(node.name, *finding.key), finding.since)
        return finding.but(since=min(began, finding.since))

    def _took_without_review(self, node: Node, report: Report, at: float) -> bool:
        """False for a report that could change the node's findings."""
        match report:
            case Timings():
                self.jobs.take(node, report, at)
            case Ras() | Loaders():
                self.jobs.probes.take(node, report)
            case Health() if node.health and report.only_memory_differs(node.health):
                node.health = report
                self.reviewed.add(node.name)
            case _:
                return False
        return True

    def _take(self, node: Node, report: Report, at: float) -> None:
        match report:
            case Inventory():
                node.take_inventory(report)
                node.take_events(self._stored_events.pop(node.name, ()))
                self._writer.saw_gpus(node)
            case Health():
                node.take_health(report, at)
            case KernelLines():
                self._writer.saw_events(node, node.take_kernel_lines(report, at), at)
            case Xids():
                self._writer.saw_events(node, node.take_xids(report, at), at)

    def _own_notices(self, now: float) -> list[Finding]:
        notices = self._pacer.notices(now)
        if error := self._scheduler_reader.error:
            rule = NO_SCHEDULER if self.site.scheduler_is_unconfigured(error) else SCHEDULER_DOWN
            notices.append(replace(rule, action=error.fix).finding(error.cause, now))
        if trip := self.automation.trip:
            notices.append(BREAKER_TRIPPED.finding(f"automation stopped: {trip.reason}", trip.at))
        if failure := self._writer.error:
            notices.append(
                replace(STORE_FAILING, action=str(failure)).finding("not recording", now)
            )
        return notices

    def _has_new_sample(self, now: float) -> NDArray[np.bool_]:
        """By node. A sample from the future is an old one too: this host's clock was set back."""
        return np.abs(now - self.window.sampled_at) < stale_after_s(self.interval_s)

    def _resume_after_stall(self, now: float) -> None:
        """This process was suspended or blocked, so old samples say nothing against the nodes.

        Those with a new sample are left alone: reviewing a whole large fleet is a stall itself.
        """
        self._has_stalled = True
        for node, is_new in zip(self.nodes, self._has_new_sample(now).tolist(), strict=True):
            if not is_new:
                node.awaits_first_sample = node.needs_review = True

    async def _keep_ticking(self) -> None:
        began = time.monotonic()
        while True:
            await self._until_next_tick()
            before, began = began, time.monotonic()
            if began - before > stale_after_s(self.interval_s) - self.interval_s:
                self._resume_after_stall(time.time())
            await self.tick(time.time())
            self.keep_pace(time.monotonic() - began)

    async def _until_next_tick(self) -> None:
        if self.is_all_mirrored:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1.5 * self.interval_s):
                    await self.recorder_ticked.wait()
            self.recorder_ticked.clear()
        else:
            await asyncio.sleep(
                (_TICK_PHASE * self.interval_s - time.time()) % self.interval_s + 0.002
            )

    async def _keep_recording(self) -> None:
        while await self._exchange_due.wait():
            self._exchange_due.clear()
            await self._exchange(time.time())

    async def _exchange(self, now: float) -> None:
        async def in_turn() -> None:
            async with self._exchanging:  # or an older reading could replace a newer one
                if state := await self._writer.exchange(self.nodes, now):
                    self._apply_operator_state(state)

        await asyncio.shield(in_turn())  # a cancelled write would lose what it had taken

    def _apply_operator_state(self, state: OperatorState) -> None:
        if state == self._operator_view.state:
            return
        if state.changes != self._operator_view.state.changes:
            self._scheduler_due.set()
        self._operator_view.take(state, time.time())
        self._feed.set_paused(self._paused())

    async def _follow_scheduler(self, scheduler: Scheduler) -> None:
        while True:
            self._scheduler_due.clear()
            if self._refresh_due or not self.is_all_mirrored:
                self._refresh_due = False
                await self._read_scheduler(scheduler)
                self._scheduler_was_read = True
            await self._follow_listing()
            self._notify_listeners()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._scheduler_reader.wait_s()):
                    await self._scheduler_due.wait()

    async def _read_scheduler(self, scheduler: Scheduler) -> None:
        jobs = await self._scheduler_reader.read(scheduler, time.time())
        if reading := self._scheduler_reader.latest:
            self._note_racks(reading.racks)
        if self._writer.usage:
            self._writer.usage.outdate()
        if jobs is not None:
            nodes = reading.nodes if reading else None
            await self._writer.job_records.saw_listing(scheduler, jobs, time.time(), nodes)

    async def _follow_listing(self) -> None:
        """A listing that failed, or is empty, removes nobody."""
        if self._follows_fleet and (reading := self._scheduler_reader.latest) and reading.nodes:
            await self.set_fleet(self.site.hosts_in(reading.nodes))
        if self._next_fleet is None:
            self.scheduler_reading = self._scheduler_reader.latest
