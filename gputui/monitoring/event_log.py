"""A recorder's log: one entry when a finding begins, worsens or ends."""

import time
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from gputui.core.model import Announcement, Finding
from gputui.core.text import clean
from gputui.diagnosis.node import Node
from gputui.monitoring.finding_changes import FindingChange, FindingTracker
from gputui.store.records import FLEET


class LogEntry(NamedTuple):
    at: float
    event: str
    text: str
    node: str | None = None
    severity: str | None = None
    rule: str | None = None


class EventLog:
    def __init__(self, write: Callable[[LogEntry], None]) -> None:
        self._write = write
        self.tracker = FindingTracker()
        self._failing: dict[str, str] = {}

    def note(self, event: str, text: str) -> None:
        self._write(LogEntry(time.time(), event, text))

    def note_act(self, act: Announcement) -> None:
        text = clean(f"{act.node or 'fleet'}: {act.text}", 1000)
        severity = "warning" if act.needs_attention else "info"
        self._write(LogEntry(act.at, "act", text, act.node or None, severity))

    def note_part(self, part: str, failure: str = "") -> None:
        """Whether a part of the recorder worked this time. Only a change is logged."""
        if failure != self._failing.get(part, ""):
            self._failing[part] = failure
            self.note(*(("failing", f"{part}: {failure}") if failure else ("mended", part)))

    def note_changes(self, changes: Iterable[FindingChange]) -> None:
        for change, node, finding, at in changes:
            self._write(
                LogEntry(at, change, finding.summary, node or None, finding.severity, finding.rule)
            )

    def start_over(self, nodes: Container[str], now: float) -> None:
        self.tracker.hand_over(nodes, now)

    def review(self, nodes: Sequence[Node], notices: Sequence[Finding], now: float) -> None:
        """For a released caller that has findings, and no monitor to report their changes."""
        for name, findings in (*((n.name, n.findings) for n in nodes), (FLEET, notices)):
            self.note_changes(self.tracker.update(name, findings, now))


# Released names.
Logbook = EventLog
Entry = LogEntry
