"""Finds which of a monitor's findings need an alert, and how long each node has given data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gputui.core.model import Finding, Severity
from gputui.diagnosis.jobs.model import JobReport
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules import reachability
from gputui.monitoring.alerts.model import UNREACHABLE, AffectedJob, Alert, ObservedAlert
from gputui.monitoring.finding_changes import Change, FindingChange
from gputui.monitoring.monitor import Monitor
from gputui.store.records import FLEET

# Rules report missing data at once. Its alert waits this long, to ride out a brief gap.
BLIND_FOR_S = 60
# Shorter than an alert takes to recover, or one that has recovered could be raised again.
_RECENT_S = 60


class AlertSnapshot(NamedTuple):
    """What one recorder sees at one moment. Any thread may read it."""

    now: float
    began_at: float
    #: The alerts observed now, by key.
    sightings: Mapping[str, ObservedAlert]
    #: Since when each node has answered, or has not been expected to.
    answering: Mapping[str, float]
    #: Since when each node has been readable, though single GPUs may not be.
    in_sight: Mapping[str, float]
    #: As (node, GPU).
    hidden_gpus: frozenset[tuple[str, int | None]]
    #: The alerts that began in the last minute, by key. They may have ended between two scans.
    recent: Mapping[str, Alert] = {}

    def watched_s(self, alert: Alert) -> float:
        """For how long this recorder would have seen it, had it been there."""
        if not alert.node and not alert.witnesses:
            return self.now - self.began_at
        if (alert.node, alert.finding.gpu) in self.hidden_gpus:
            return 0.0
        since = self.answering if alert.finding.rule == UNREACHABLE else self.in_sight
        return self.now - min(since.get(n, self.now) for n in alert.witnesses or [alert.node])


class AlertScanner:
    def __init__(self, monitor: Monitor, now: float) -> None:
        self._monitor = monitor
        self._snapshot = AlertSnapshot(now, now, {}, {}, {}, frozenset())
        self._recent: dict[str, tuple[Alert, float]] = {}
        monitor.change_listeners.append(self._note_changes)

    def _note_changes(self, changes: Iterable[FindingChange]) -> None:
        for change, name, finding, at in changes:
            is_link = finding.rule in (reachability.STALE.id, UNREACHABLE)
            node = self._monitor.by_name.get(name)
            if node and change is not Change.ENDED and _matters(finding) and not is_link:
                alert = Alert(finding, name, node.rack)
                self._recent[alert.key] = alert, at

    def scan(self, now: float) -> AlertSnapshot:
        before, nodes = self._snapshot, self._monitor.nodes
        observed = {each.alert.key: each for each in self._alerts(now)}
        blind = {(node.name, f.gpu) for node in nodes for f in node.findings if f.blind}
        self._recent = {k: v for k, v in self._recent.items() if abs(now - v[1]) < _RECENT_S}
        hidden = {name for name, gpu in blind if gpu is None}
        self._snapshot = AlertSnapshot(
            now,
            before.began_at,
            observed,
            {n.name: before.answering.get(n.name, now) for n in nodes if _answers_or_is_excused(n)},
            {n.name: before.in_sight.get(n.name, now) for n in nodes if n.name not in hidden},
            frozenset(place for place in blind if place[1] is not None),
            {key: alert for key, (alert, _) in self._recent.items()},
        )
        return self._snapshot

    look = scan  # its released name

    def _alerts(self, now: float) -> Iterator[ObservedAlert]:
        reports = [report for report in self._monitor.jobs.reports if not report.ended_at]
        reports_on: defaultdict[str, list[JobReport]] = defaultdict(list)
        for report in reports:
            for name in {*report.nodes, *report.unseen_nodes}:
                reports_on[name].append(report)
        for node in self._monitor.nodes:
            for finding in filter(_matters, node.findings):
                # A drained node is rebooted and taken apart routinely.
                expected = finding.blind and node.set_aside
                raises = not expected and self._has_lasted(node.name, finding, now)
                if finding.rule == reachability.STALE.id:
                    finding = finding.but(rule=UNREACHABLE)
                own = None if finding.gpu is None else node.job_on(finding.gpu)
                there = reports_on[node.name]
                jobs = _affected([report for report in there if report.key.id == own] or there)
                yield ObservedAlert(Alert(finding, node.name, node.rack, jobs=jobs), raises)
        for notice in filter(_matters, self._monitor.notices):
            hung = [report for report in reports if report.hang and report.hang.key == notice.key]
            nodes = hung[0].nodes if hung else self._monitor.racks.get(notice.part, ())
            alert = Alert(notice, witnesses=tuple(nodes), jobs=_affected(hung))
            yield ObservedAlert(alert, self._has_lasted(FLEET, notice, now))

    def _has_lasted(self, node: str, finding: Finding, now: float) -> bool:
        first_seen_at = self._monitor.tracker.first_seen_at(node, finding) or now
        return not finding.blind or now - first_seen_at >= BLIND_FOR_S


def _affected(reports: Iterable[JobReport]) -> tuple[AffectedJob, ...]:
    jobs = (AffectedJob(*report.key, report.gpus) for report in reports)
    return tuple(sorted(jobs, key=lambda job: -job.gpus))


def _matters(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO


def _answers_or_is_excused(node: Node) -> bool:
    return node.live or any(
        finding.rule == reachability.NOT_EXPECTED.id for finding in node.findings
    )


# Released names.
Lookout = AlertScanner
View = AlertSnapshot
