"""Between the monitor and the store: gathers what was seen, and writes it off the event loop."""

import asyncio
from collections.abc import Collection, Sequence

from gputui.core.config import Config
from gputui.core.errors import GputuiError
from gputui.core.model import Finding, KernelEvent
from gputui.core.usage_records import Observed
from gputui.diagnosis.kernel_lines import kind_of
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import Renumbering
from gputui.diagnosis.window import Window
from gputui.monitoring.finding_changes import SETTLED_AFTER_S, Change, FindingChange, FindingTracker
from gputui.monitoring.writers.backfill import missed
from gputui.monitoring.writers.coverage import CoverageWriter
from gputui.monitoring.writers.job_records import JobRecordWriter, jobs_hit
from gputui.monitoring.writers.jobs import JobWriter
from gputui.monitoring.writers.telemetry import Named, TelemetryWriter
from gputui.monitoring.writers.usage import UsageWriter
from gputui.node.thinning import thin
from gputui.store.records import FaultKey, Observations, ObservedFault, OperatorState
from gputui.store.store import Store
from gputui.store.telemetry import Retention

_CONFIRM_EVERY_S = 30
_MAX_PENDING_EVENTS = 50_000
_MAX_EARLY_EVENTS = 2000
_CHECK_IS_RECENT_FOR_S = 60


class FaultWriter:
    def __init__(
        self,
        store: Store,
        config: Config,
        nodes: Sequence[Node],
        window: Window,
        unattended: bool = False,
        has_scheduler: bool = False,
    ) -> None:
        self._store = store
        self._pending = Observations()
        self._readable_since: dict[str, float] = {}
        #: Events of nodes whose GPUs are not known yet.
        self._early: dict[str, list[KernelEvent]] = {}
        self._confirmed_at = 0.0
        #: The nodes that it writes: all but those that another monitor does.
        self._by_name = {node.name: node for node in nodes}
        self._nodes, self._has_scheduler = nodes, has_scheduler
        self._failed_checks: list[FaultKey] = []
        self._stored_baselines = {node.name: node.baseline for node in nodes}
        self._coverage = CoverageWriter(store.coverage, len(nodes), unattended)
        self.jobs = JobWriter(store.jobs)
        self.job_records = JobRecordWriter(self._by_name, has_scheduler)
        keep = Retention(**config.store.model_dump(include=set(Retention._fields)))
        self.telemetry = TelemetryWriter(
            store.telemetry, keep, nodes, window, config.fleet.interval_s
        )
        #: Only a recorder counts GPU-hours.
        self.usage = UsageWriter(nodes, window, has_scheduler) if unattended else None
        #: Why the last exchange failed. What it held is kept for the next.
        self.error: GputuiError | None = None

    def renumber(self, moves: Renumbering) -> None:
        self.telemetry.renumber(moves)
        if self.usage:
            self.usage.outdate()

    def set_mirrored(self, mirrored: Collection[str], now: float) -> None:
        """After a change of the fleet too. Another monitor writes what it sees of these nodes."""
        own = {node.name: node for node in self._nodes if node.name not in mirrored}
        stored = self._stored_baselines
        self._stored_baselines = {name: stored.get(name, n.baseline) for name, n in own.items()}
        self._readable_since = {n: at for n, at in self._readable_since.items() if n in own}
        for name in self._early.keys() - own.keys():
            self._pending.events += [(name, event) for event in self._early.pop(name)]
        self._by_name = self.job_records.fleet = own
        if not own:  # or it would take the jobs that it knew to have ended when it next looks
            self._pending.jobs += self.job_records.take()
            self.job_records = JobRecordWriter(own, self._has_scheduler)
            self.jobs.saw((), now)
        self._coverage.set_nodes(len(own))
        self.telemetry.set_mirrored(mirrored, now)

    def saw_gpus(self, node: Node) -> None:
        self._pending.gpus[node.name] = node.gpus

    def saw_events(self, node: Node, events: Sequence[KernelEvent], now: float) -> None:
        events = [*self._early.pop(node.name, ()), *events]
        if node.awaits_gpus:
            self._early[node.name] = thin(events, lambda e: kind_of(e.message), _MAX_EARLY_EVENTS)
            return
        self._pending.events += [(node.name, event) for event in events]
        self._pending.missed += missed(node, events, now)
        _cap(self._pending)

    def saw_findings(self, node: Node, before: Sequence[Finding], now: float) -> None:
        """For a released caller that has findings, and no monitor to report their changes."""
        tracker = FindingTracker()
        tracker.update(node.name, before, now)
        self.saw_changes(node, tracker.update(node.name, node.findings, now), now)

    def saw_changes(self, node: Node, changes: Sequence[FindingChange], now: float) -> None:
        """After each review of a node, whether or not anything changed."""
        if node.name in self._early:
            self.saw_events(node, (), now)
        faults = [each for each in changes if each.finding.is_fault]
        new = [each.finding for each in faults if each.change is not Change.ENDED]
        self._observe(node, new)
        self.telemetry.saw_review(node, new, now)
        # A reboot clears a node's findings. Its faults stay open until it can be seen again.
        if not any(finding.blind and finding.gpu is None for finding in node.findings):
            self._pending.recovered |= {each.key for each in faults if each.change is Change.ENDED}
        if any(finding.blind for finding in node.findings):
            self._readable_since.pop(node.name, None)
        else:
            self._readable_since.setdefault(node.name, now)

    async def exchange(
        self, nodes: Sequence[Node], now: float, last: bool = False
    ) -> OperatorState | None:
        """Writes what is pending and reads what operators have decided, if the store lets us."""
        if last or now - self._confirmed_at >= _CONFIRM_EVERY_S:
            self._confirm(nodes, now)
        while last and self._early:  # no GPU will be known now, but the lines are worth keeping
            name, events = self._early.popitem()
            self._pending.events += [(name, event) for event in events]
        self._pending.jobs += self.job_records.take()
        seen, self._pending = self._pending, Observations()
        frames = self.telemetry.take(now, last=last)
        usage = self.usage.take(last=last) if self.usage else []
        self.error, state = await asyncio.to_thread(self._exchange, seen, frames, usage, now, last)
        if self.error is not None:
            if self.usage:
                self.usage.put_back(usage)
            self._pending = _combined(seen, self._pending)
            self.telemetry.put_back(frames)
        for name, part, rule in self._failed_checks:
            if node := self._by_name.get(name):
                self.telemetry.saw_failed_check(node, (part, rule), now)
        return state

    def _exchange(
        self,
        seen: Observations,
        frames: Sequence[Named],
        usage: Sequence[Observed],
        now: float,
        last: bool,
    ) -> tuple[GputuiError | None, OperatorState | None]:
        state = None
        try:
            state = self._store.operator_state()  # first: a full disk must not hide a pause
            self.jobs.recall(now)
            self._failed_checks = self._store.failed_checks(now - _CHECK_IS_RECENT_FOR_S)
            if seen:
                self._store.record(seen, now)
                seen.clear()  # so that it is not recorded again if the frames fail
            self._coverage.write(now, any(node.live for node in self._by_name.values()), last)
            if usage:
                self._store.usage.add(usage, now)
            if frames or self._by_name:
                self.telemetry.write(frames, now)
        except GputuiError as error:
            return error, state
        return None, state

    def _observe(self, node: Node, faults: Sequence[Finding]) -> None:
        for fault in faults:
            observed = ObservedFault(node.name, node.rack, fault, jobs_hit(node, fault))
            self._pending.faults[observed.key] = observed
            self._pending.recovered.discard(observed.key)

    def _confirm(self, nodes: Sequence[Node], now: float) -> None:
        self._confirmed_at = now
        self._pending.stints += self.jobs.take_intervals()
        for node in nodes:
            if node.name not in self._by_name:
                continue
            if node.baseline is not self._stored_baselines[node.name]:
                self._stored_baselines[node.name] = node.baseline
                self._pending.baselines[node.name] = node.baseline
            if node.live and node.findings:
                self._observe(node, [finding for finding in node.findings if finding.is_fault])
        self._pending.settled = {
            name for name, at in self._readable_since.items() if now - at >= SETTLED_AFTER_S
        }


def _combined(older: Observations, newer: Observations) -> Observations:
    combined = Observations(
        gpus=older.gpus | newer.gpus,
        events=older.events + newer.events,
        missed=older.missed + newer.missed,
        faults=older.faults | newer.faults,
        recovered=(older.recovered - newer.faults.keys()) | newer.recovered,
        settled=newer.settled,
        baselines=older.baselines | newer.baselines,
        jobs=(older.jobs + newer.jobs)[-_MAX_PENDING_EVENTS:],
        stints=(older.stints + newer.stints)[-_MAX_PENDING_EVENTS:],
    )
    _cap(combined)
    return combined


def _cap(pending: Observations) -> None:
    """Past the limit, drops half, so that a flood is not sorted again for each of its lines."""
    half = _MAX_PENDING_EVENTS // 2
    if len(pending.events) > _MAX_PENDING_EVENTS:
        pending.events = thin(pending.events, lambda e: kind_of(e[1].message).on(e[0]), half)
    if len(pending.missed) > _MAX_PENDING_EVENTS:
        pending.missed.sort(key=lambda each: each.sighting.finding.severity.rank)
        del pending.missed[half:]


# Released names.
Recorder = FaultWriter
