"""A saved kernel log as faults. A storm of repeated lines is one fault, with them as evidence."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from gputui.core.errors import InputError
from gputui.core.history_records import MERGE_WITHIN_S, NewFault
from gputui.core.model import Finding, KernelEvent
from gputui.core.tables.cells import CellError
from gputui.core.tables.dates import MONTH_OF, Dates
from gputui.core.tables.source import Source
from gputui.core.text import DAY_S, clean, timestamp
from gputui.diagnosis.kernel_lines import LogEntry
from gputui.diagnosis.log_prefixes import Line
from gputui.diagnosis.rules.kernel_events import judge
from gputui.diagnosis.saved_log import Logged, SavedLog, Unread
from gputui.history.importing.journal import Journal, is_journal
from gputui.history.importing.names import Spellings
from gputui.history.importing.table_reader import Hints

MAX_STORMS = 50_000
_EVIDENCE_LINES = 20
_MAX_LINE = 2000
_HEAD_LINES = 2000
_ONE_CAUSE_WITHIN_S = 60
_KERNELS = re.compile(
    r"\bkernel:|^\[ *\d+\.\d+\] |^\[\w{3} \w{3} |NVRM: |Linux version \d|:\d\d,\d{6}"
)
_HOW_TO_SAVE = "Save it with `journalctl -k -o short-iso` or `dmesg -T`."


def is_kernel_log(source: Source) -> bool:
    return any(map(_KERNELS.search, itertools.islice(source.lines(), _HEAD_LINES)))


@dataclass
class _Storm:
    node: str
    #: The first of its most severe lines.
    first: KernelEvent
    finding: Finding
    started_at: float
    last_at: float
    count: int = 0
    lines: list[str] = field(default_factory=list)

    def evidence(self) -> list[str]:
        more = f"{self.count:,} such lines, the last at {timestamp(self.last_at)}"
        return [*self.lines, more] if self.count > len(self.lines) else self.lines


class KernelLogImport:
    def __init__(self, source: Source, hints: Hints, nodes: Spellings) -> None:
        self._source, self._hints, self._nodes = source, hints, nodes
        self._dates = Dates(hints.zone)
        self.journal = Journal(source) if is_journal(source) else None
        #: The lines at which the months begin again.
        self._new_years: list[int] = []
        #: The years that lines without one were given, from when the file was saved.
        self.assumed_years: set[int] = set()

    def faults(self) -> Iterator[NewFault]:
        together: list[_Storm] = []
        for storm in sorted(self._storms(), key=lambda storm: (storm.node, storm.started_at)):
            if together and (
                storm.node != together[0].node
                or storm.started_at - together[0].started_at > _ONE_CAUSE_WITHIN_S
            ):
                yield from _causes(together)
                together = []
            together.append(storm)
        yield from _causes(together)

    def _storms(self) -> list[_Storm]:
        storms: list[_Storm] = []
        latest: dict[tuple[str, str, str], _Storm] = {}
        for (line, _, message), first in self._entries():
            findings = _judged([KernelEvent("", "file", line, 0.0, message)])
            if not (findings and findings[0].is_fault):
                continue
            node, at = self._node_and_time(line, first)
            event = KernelEvent("", "file", line, at, message)
            key = node, *findings[0].key
            storm = latest.get(key)
            if storm is None or max(at - storm.last_at, storm.started_at - at) > MERGE_WITHIN_S:
                storms.append(storm := _Storm(node, event, findings[0], at, at))
                latest[key] = storm
            if len(storms) > MAX_STORMS:
                raise InputError(f"{self._source.name} has over {MAX_STORMS:,} faults. Split it.")
            storm.started_at, storm.last_at = min(at, storm.started_at), max(at, storm.last_at)
            storm.count += 1
            if findings[0].severity.rank < storm.finding.severity.rank:
                storm.first, storm.finding = event, findings[0]
                storm.lines = [message.text, *storm.lines][:_EVIDENCE_LINES]
            elif len(storm.lines) < _EVIDENCE_LINES:
                storm.lines.append(message.text)
        return storms

    def _entries(self) -> Iterator[tuple[LogEntry, Line]]:
        """A line with an unknown prefix has no date, so a fault in it is refused."""
        log = SavedLog()
        for number, text in enumerate(self._lines(), 1):
            for found in log.add(number, text):
                if isinstance(found, Logged):
                    yield found
                elif isinstance(found, Unread):
                    yield found.entry, Line(text)
        yield from log.finish()

    def _lines(self) -> Iterator[str]:
        last_month = 0
        for number, line in enumerate((self.journal or self._source).lines(), 1):
            # A crash leaves NULs in a log, right ahead of the lines that matter most.
            line = clean(line.strip("\0\n"), _MAX_LINE)
            month = MONTH_OF.get(line[:3].lower(), last_month)
            if last_month - month > 6:
                self._new_years.append(number)
            last_month = month
            yield line

    def _node_and_time(self, line: int, first: Line) -> tuple[str, float]:
        where = f"{self._source.name}, line {line}"
        if (date := first.date) is None:
            raise InputError(f"{where}: it reports a fault, but has no date. {_HOW_TO_SAVE}")
        if not (node := self._hints.node or first.node):
            raise InputError(f"{where}: it names no node. Say whose log it is with --node NAME.")
        try:
            at = self._in_year(date, line) if first.lacks_year else self._dates.read(date)
            return self._nodes.read(node), at
        except CellError as error:
            raise InputError(f"{where}: {error}") from None

    def _in_year(self, date: str, line: int) -> float:
        if self._hints.year is not None:
            year = self._hints.year + bisect.bisect_right(self._new_years, line)
            return self._dates.read(f"{date} {year}")
        saved_at = self._source.saved_at
        year = datetime.fromtimestamp(saved_at + DAY_S, self._hints.zone).year
        with contextlib.suppress(CellError):  # 29 February
            if (at := self._dates.read(f"{date} {year}")) <= saved_at + DAY_S:
                self.assumed_years.add(year)
                return at
        self.assumed_years.add(year - 1)
        return self._dates.read(f"{date} {year - 1}")


def _judged(events: list[KernelEvent]) -> list[Finding]:
    return judge(events, lambda pci: None, now=0.0)


def _causes(storms: list[_Storm]) -> Iterator[NewFault]:
    """The faults of storms that began together. An effect becomes evidence of its cause."""
    keys = {finding.key for finding in _judged([storm.first for storm in storms])}
    effects = [line for s in storms if s.finding.key not in keys for line in s.evidence()]
    for storm in sorted(storms, key=lambda storm: storm.finding.severity.rank):
        if (finding := storm.finding).key in keys:
            yield NewFault(
                storm.node,
                finding.component,
                storm.started_at,
                summary=finding.summary,
                evidence=(*storm.evidence(), *effects),
                rule=finding.rule,
                part=finding.part,
                severity=finding.severity,
            )
            effects = []


# Released names.
KernelLog = KernelLogImport
