"""The fleet's jobs: takes their ranks' timings, and keeps a report and a short history of each."""

from collections import defaultdict, deque
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from gputui.core.model import Finding
from gputui.core.telemetry import Timings
from gputui.diagnosis.jobs import assessment, footprint, ranks, suspects, traces, untimed
from gputui.diagnosis.jobs.blame import Faults
from gputui.diagnosis.jobs.footprint import JobAllocation
from gputui.diagnosis.jobs.model import JobCounters, JobHistory, JobKey, JobReport, Suspect, Trace
from gputui.diagnosis.jobs.probes import JobProbes
from gputui.diagnosis.jobs.ranks import RankReport
from gputui.diagnosis.jobs.verdicts import JobContext
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import Renumbering
from gputui.diagnosis.window import Floats, Window, known

_NODES_PER_TICK = 50
# With its review, a verdict is then never 10 ticks old.
_MOST_TICKS = 9
_COUNTERS_AVERAGED = 15
_LATE_REPORTS, _LATE_SLACK_S = 3, 3.0
_SILENT_KEPT_S = 15 * 60


@dataclass
class _RecentValues:
    counters: deque[Floats] = field(default_factory=lambda: deque(maxlen=_COUNTERS_AVERAGED))
    trace: traces.Traces | None = None
    activity: untimed.Activity = field(default_factory=untimed.Activity)


class JobBoard:
    def __init__(self, nodes: Sequence[Node], window: Window, interval_s: float) -> None:
        #: A large fleet's ranks are read and diagnosed less often.
        self.every_ticks = _every_ticks(len(nodes))
        self.set_interval(interval_s)
        #: Hung jobs first, then those on a node to drain, then by waste. Ended ones come last.
        self.reports: tuple[JobReport, ...] = ()
        #: By node, the timings files in which no line is valid.
        self.invalid_files: dict[str, Sequence[str]] = {}
        self.probes = JobProbes(nodes)
        self._nodes = nodes
        self._by_name = {node.name: node for node in nodes}
        self._costly: Collection[str] = ()
        self._window = window
        self._rank_reports: list[Sequence[RankReport]] = [() for _ in nodes]
        self._points: list[dict[JobKey, Sequence[float]]] = [{} for _ in nodes]
        self._node_points = np.full((len(nodes), len(Trace)), np.nan, dtype=np.float32)
        self.node_traces = traces.Traces(len(nodes))
        #: The jobs that another monitor diagnoses, each with its trace.
        self.mirrored: dict[JobKey, tuple[JobReport, Floats]] = {}
        self._recent: defaultdict[JobKey, _RecentValues] = defaultdict(_RecentValues)

    def set_interval(self, interval_s: float) -> None:
        self._interval_s, self.trace_interval_s = interval_s, self.every_ticks * interval_s

    def renumber(self, moves: Renumbering) -> None:
        """After the nodes have changed."""
        # It never shrinks, since the agents that run already go on reporting at their own pace.
        self.every_ticks = max(self.every_ticks, _every_ticks(len(self._nodes)))
        self.set_interval(self._interval_s)
        self._by_name = {node.name: node for node in self._nodes}
        self.invalid_files = {n: f for n, f in self.invalid_files.items() if n in self._by_name}
        self._rank_reports = [
            [structs.replace(each, node_index=index) for each in readings]
            if readings and readings[0].node_index != index
            else readings
            for index, readings in enumerate(moves.items(self._rank_reports, tuple))
        ]
        self._points = moves.items(self._points, dict)
        self._node_points = moves.array(self._node_points, np.nan)
        self.node_traces.renumber(moves)
        self.probes.renumber(moves)

    def forget(self, node: Node) -> None:
        """Its ranks are another monitor's to follow from here on, or were until now."""
        self._rank_reports[node.index], self._points[node.index] = (), {}
        self._node_points[node.index] = np.nan
        self.probes.forget(node)

    def take_points(self, nodes: NDArray[np.intp], points: Floats) -> None:
        """Another monitor's latest point of each of these nodes."""
        self._node_points[nodes] = points

    def show_mirrored(self) -> None:
        """In place of a review, while another monitor diagnoses every job."""
        self.node_traces.add(self._node_points)
        self._recent.clear()
        self._show(())

    @property
    def hangs(self) -> list[Finding]:
        return [report.hang for report in self.reports if report.hang]

    def get(self, key: JobKey) -> JobReport | None:
        return next((report for report in self.reports if report.key == key), None)

    def on_node(self, name: str) -> list[JobReport]:
        return [report for report in self.reports if name in report.nodes]

    def job_trace(self, key: JobKey) -> Floats:
        if key in self.mirrored:
            return self.mirrored[key][1]
        trace = self._recent[key].trace if key in self._recent else None
        return trace.of(0) if trace else np.empty((0, len(Trace)), dtype=np.float32)

    def node_trace(self, index: int) -> Floats:
        return self.node_traces.of(index)

    def take(self, node: Node, timings: Timings, at: float) -> None:
        self.invalid_files[node.name] = timings.invalid_files
        readings = ranks.readings_of(timings.ranks, node, at)
        points = {key: traces.point_of(each) for key, each in ranks.by_job(readings).items()}
        self._rank_reports[node.index], self._points[node.index] = readings, points
        self._node_points[node.index] = (
            next(iter(points.values())) if len(points) == 1 else traces.point_of(readings)
        )

    def review(self, now: float, recalled: JobHistory) -> Iterator[None]:
        """Yields often, so that the caller may let other work in."""
        fresh = self._fresh_nodes(now)
        self.node_traces.add(np.where(np.array(fresh)[:, None], self._node_points, np.nan))
        faults = {
            node.name: [finding for finding in node.findings if finding.is_fault]
            for node in self._nodes
            if node.findings
        }
        reports: dict[JobKey, JobReport] = {}
        yield
        for key, readings in self._readings_by_job().items():
            yield
            current = ranks.current(readings)
            yield
            reports[key] = yield from self._of_timed(key, current, fresh, faults, recalled)
        yield
        timed_ids = {key.id for key, report in reports.items() if key.id and not report.ended_at}
        timed_ids |= {key.id for key in self.mirrored if key.id}
        others = yield from footprint.untimed_in_steps(self._nodes, timed_ids, self._rank_reports)
        for key, allocation in others.items():
            yield
            if key not in reports:
                reports[key] = self._of_untimed(key, allocation, faults, recalled, now)
        for key in self._recent.keys() - reports.keys():
            del self._recent[key]
        yield
        self._show(report for key, report in reports.items() if key not in self.mirrored)

    def _readings_by_job(self) -> dict[JobKey, list[RankReport]]:
        jobs: defaultdict[JobKey, list[RankReport]] = defaultdict(list)
        for readings, keys in zip(self._rank_reports, self._points, strict=True):
            if len(keys) == 1 and readings:  # as on most nodes, which spares a look at each rank
                jobs[next(iter(keys))] += readings
            elif readings:
                for key, its_readings in ranks.by_job(readings).items():
                    jobs[key] += its_readings
        return jobs

    def _show(self, own: Iterable[JobReport]) -> None:
        mirrored = (report for report, _ in self.mirrored.values())
        self.reports = tuple(sorted((*own, *mirrored), key=_precedence))
        costs = suspects.cost_by_node(self.reports)
        for name in {*self._costly, *costs} & self._by_name.keys():
            self._by_name[name].job_cost = costs.get(name, 0.0)
        self._costly = costs.keys()

    def _fresh_nodes(self, now: float) -> list[bool]:
        """Whether each node's ranks are fresh. Those that have been silent for long are dropped."""
        timeout_s = _LATE_REPORTS * self.trace_interval_s + _LATE_SLACK_S
        fresh = []
        for node, readings in zip(self._nodes, self._rank_reports, strict=True):
            age_s = now - readings[0].heard_at if readings else 0.0
            fresh.append(node.live and age_s < timeout_s)
            if age_s > _SILENT_KEPT_S:
                self._rank_reports[node.index] = ()
        return fresh

    def _of_timed(
        self,
        key: JobKey,
        readings: list[RankReport],
        fresh: Sequence[bool],
        faults: Faults,
        history: JobHistory,
    ) -> Generator[None, None, JobReport]:
        allocation, recent = footprint.of_ranks(readings), self._recent[key]
        yield
        reporting, unreachable = readings, []
        if not all(fresh[index] for index in allocation.nodes):
            reporting = [r for r in readings if fresh[r.node_index] or not r.running]
            unreachable = [r for r in readings if not fresh[r.node_index] and r.running]
            yield
        running = any(reading.running for reading in readings)
        if running:
            points = [self._points[i].get(key) for i in allocation.nodes if fresh[i]]
            recent.trace = recent.trace or traces.Traces(1)
            recent.trace.add(traces.combined([point for point in points if point]))
        context = self._context(key, allocation, faults, history, running)
        yield
        ras = self.probes.ras_of(key, allocation) if running else None
        report = yield from assessment.of_timed(key, reporting, unreachable, context, ras)
        yield
        report = structs.replace(report, baseline=history.baselines.get(report.likeness))
        if not running:  # its nodes' present findings say nothing about it
            return report
        nodes = self._all_nodes(key, allocation)
        unplaced = set()
        if len(allocation.gpus) < len(readings):
            unplaced = {reading.node_index for reading in readings if reading.rank.gpu is None}
        found = self._suspects(key, nodes, allocation, faults, allocation.nodes - unplaced)
        report = suspects.with_suspects(report, found)
        report = suspects.with_unseen(report, self._unseen(nodes), len(nodes))
        return suspects.with_unseen_gpus(report, len(readings), report.world or 0, "rank")

    def _of_untimed(
        self,
        key: JobKey,
        allocation: JobAllocation,
        faults: Faults,
        history: JobHistory,
        now: float,
    ) -> JobReport:
        nodes, gpus = (
            self._all_nodes(key, allocation),
            allocation.gpus_now(self._nodes, self._window),
        )
        found, unseen = self._suspects(key, nodes, allocation, faults), self._unseen(nodes)
        activity = self._recent[key].activity
        gpus = activity.without_gaps(gpus)
        ras, loaders = self.probes.ras_of(key, allocation), self.probes.loaders_of(allocation)
        activity.update(gpus, now)
        job = untimed.UntimedJob(key, gpus, activity, found, bool(unseen), now, ras, loaders)
        context = self._context(key, allocation, faults, history)
        report = assessment.of_watched(job, len(unseen) < len(nodes), context)
        report = suspects.with_unseen(suspects.with_suspects(report, found), unseen, len(nodes))
        return suspects.with_unseen_gpus(report, int(gpus.seen.sum()), report.gpus, "GPU")

    def _all_nodes(self, key: JobKey, allocation: JobAllocation) -> list[str]:
        """Those on which it is seen, and those that the scheduler gave it."""
        seen = [self._nodes[index] for index in sorted(allocation.nodes)]
        listed = next((j.nodes for node in seen for j in node.jobs if j.id == key.id), ())
        return list(dict.fromkeys([*(node.name for node in seen), *listed]))

    def _unseen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._by_name or not self._by_name[name].live]

    def _suspects(
        self,
        key: JobKey,
        names: Sequence[str],
        allocation: JobAllocation,
        faults: Faults,
        all_known: Collection[int] = (),
    ) -> tuple[Suspect, ...]:
        """`all_known` are the nodes on which each of its ranks names its GPU."""
        sick = {self._by_name[name].index: set[int]() for name in names if faults.get(name)}
        for index, gpu in allocation.gpus if sick else ():
            if index in sick:
                sick[index].add(gpu)
        return suspects.gravest_first(
            suspect
            for index, gpus in sick.items()
            for suspect in suspects.on_node(
                self._nodes[index], key.scheduler_id, gpus, all_known=index in all_known
            )
        )

    def _context(
        self,
        key: JobKey,
        allocation: JobAllocation,
        faults: Faults,
        history: JobHistory,
        running: bool = True,
    ) -> JobContext:
        names = [self._nodes[index].name for index in sorted(allocation.nodes)]
        counters = self._recent[key].counters
        if running:  # else its GPUs may be another job's by now
            counters.append(allocation.counters(self._window))
        means = footprint.known_mean(np.array(counters)) if counters else ()
        roofline = next(filter(None, map(history.rooflines.get, names)), None)
        return JobContext(names, JobCounters(*map(known, means)), faults, roofline)


def _every_ticks(nodes: int) -> int:
    return min(_MOST_TICKS, max(1, nodes // _NODES_PER_TICK))


def _precedence(report: JobReport) -> tuple[bool, bool, bool, float, JobKey]:
    weight = report.ended_at or report.gpu_hours_lost_per_day or 0
    ended = report.ended_at is not None
    return report.state != "hung", ended, not report.needs_action, -weight, report.key
