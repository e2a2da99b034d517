"""A saved kernel log, as dmesg, journalctl or syslog printed it, of one host or of many."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from gputui.core import hostlist
from gputui.core.check_results import CheckVerdict
from gputui.core.errors import InputError
from gputui.core.model import Component, Finding, KernelEvent, Remedy, Severity
from gputui.core.text import DAY_S, counted
from gputui.core.vendors import vendor_in_log
from gputui.diagnosis import log_prefixes
from gputui.diagnosis.engine import merged
from gputui.diagnosis.kernel_lines import LogEntry, kind_of, slot_of
from gputui.diagnosis.readers._base import (
    Cause,
    Diagnosis,
    Line,
    LocatedFinding,
    Reader,
    located,
    verdict_of,
)
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rules.gpu_events import RING_TIMEOUT
from gputui.diagnosis.rules.kernel_events import stated_findings
from gputui.diagnosis.rules.link_drops import flapping, left_down
from gputui.diagnosis.rules.repeated_xids import (
    following_one_gpu,
    in_place_of_job_blame,
    job_faults,
)
from gputui.diagnosis.saved_log import Booted, Logged, SavedLog, Unread
from gputui.node.kernel_messages import LINK_LOST, NETWORK_SETS_UP_FOR_S
from gputui.node.thinning import Kind, LineSeverity, thin

MAX_EVENTS = 5000
_MAX_FINDINGS = 10_000
_UNREAD_SHOWN = 3
_YEAR_S = 366 * DAY_S
# Used as the current time, so that nothing in a log is too old to count.
_EVER = -math.inf
# A program that faults on more GPUs than this, over all hosts, is at fault itself.
_FEW_GPUS = 2

UNREAD = Rule(
    "unread-lines",
    Severity.WARNING,
    Component.OTHER,
    "Remove the prefix before each message, or save the log with `dmesg` or `journalctl -k`.",
    blind=True,
    remedy=Remedy.NONE,
)
_REBOOTED_SINCE = "It has been rebooted since. Test it with `gputui check` before you trust it."


@dataclass(frozen=True)
class KernelLog:
    entries: list[LogEntry]
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> CheckVerdict:
        return verdict_of(self.findings)


@dataclass(slots=True)
class _Kept:
    """An event, or with no entry a boot."""

    number: int
    line: log_prefixes.Line
    kind: Kind
    entry: LogEntry | None = None
    is_start_of_boot: bool = False
    #: How many of its kind were left out before it.
    stands_for: int = 0


class KernelLogReader(Reader):
    kind = "kernel-log"
    reads = "a kernel log (dmesg, journalctl -k, syslog)"

    def __init__(self) -> None:
        self._log = SavedLog()
        self._kept: list[_Kept] = []
        self._events = 0
        self._unread: list[LogEntry] = []
        self._unread_count = 0

    def feed(self, line: Line) -> None:
        # A line of `journalctl -o json` may be longer than any other.
        for found in self._log.add(line.number, line.raw if line.raw[:2] == '{"' else line.text):
            self._take(found)

    def finish(self) -> Diagnosis | None:
        for found in self._log.finish():
            self._take(found)
        if not (self._log.is_recognised or self._unread):
            return None
        self._thin()
        kept = sorted(self._kept, key=lambda each: each.number)
        entries = [each.entry for each in kept if each.entry]
        findings = sorted(_findings(kept), key=lambda f: (f.severity.rank, not f.advises_drain))
        findings = [*findings[:_MAX_FINDINGS], *self._unread_finding()]
        faults = [finding for finding in findings if finding.is_fault]
        left_out = self._events - len(entries)
        note = f"{counted(left_out, 'event')} left out: repeats first, and then the mildest."
        events = [
            {
                "line": line,
                "last_line": last_line,
                "node": each.line.node,
                **structs.asdict(message),
            }
            for each in kept
            if each.entry
            for line, last_line, message in [each.entry]
        ]
        return Diagnosis.of(
            self.kind,
            f"{counted(self._events, 'hardware event')}, {counted(len(faults), 'fault')}",
            findings,
            cause=_cause(faults),
            notes=(note,) if left_out else (),
            details={"events": events, "events_left_out": left_out},
            incidental=not (entries or self._unread),
            parsed=KernelLog(entries, tuple(findings)),
        )

    def _take(self, found: Logged | Unread | Booted) -> None:
        if isinstance(found, Unread):
            if found.entry.message.kind == "xid" or _is_fault(found.entry):
                self._unread_count += 1
                self._unread = [*self._unread, found.entry][:_UNREAD_SHOWN]
            return
        if isinstance(found, Booted):
            kind = Kind(LineSeverity.WARNING, "boot", found.line.origin)
            kept = _Kept(found.number, found.line, kind, is_start_of_boot=found.is_start)
        else:
            self._events += 1
            kind = kind_of(found.entry.message).on(found.first.origin)
            kept = _Kept(found.entry.line, found.first, kind, found.entry)
        self._kept.append(kept)
        if len(self._kept) >= 3 * MAX_EVENTS:
            self._thin()

    def _thin(self) -> None:
        lines: Counter[Kind] = Counter()
        for each in self._kept:
            lines[each.kind] += 1 + each.stands_for
        self._kept = thin(self._kept, lambda each: each.kind, MAX_EVENTS)
        lines.subtract(each.kind for each in self._kept)
        for each in self._kept:
            each.stands_for = lines.pop(each.kind, 0)

    def _unread_finding(self) -> Iterator[LocatedFinding]:
        if self._unread:
            summary = f"{counted(self._unread_count, 'line')} not counted: the prefix is not known"
            evidence = (f"line {entry.line}: {entry.message.text}" for entry in self._unread)
            yield located(UNREAD.finding(summary, 0.0, *evidence))


def _cause(faults: Sequence[Finding]) -> Cause | None:
    """None if it follows from the worst fault's part, as it does for any other text."""
    # A driver that must be reset has failed, and was not merely set up wrongly.
    if faults and faults[0].component is Component.DRIVER and faults[0].advises_drain:
        return Cause.HARDWARE
    # A job can cause these as well as a GPU can.
    return Cause.UNKNOWN if {fault.rule for fault in faults} == {RING_TIMEOUT.id} else None


def _is_fault(entry: LogEntry) -> bool:
    event = KernelEvent("", "file", entry.line, 0.0, entry.message)
    return any(finding.is_fault for finding in stated_findings([event], _no_index, _EVER))


def _no_index(pci: str | None) -> None:
    """Always None: a log gives a GPU's address, but not its index."""


def _findings(kept: Sequence[_Kept]) -> Iterator[LocatedFinding]:
    by_origin: defaultdict[tuple[str | None, str | None], list[_Kept]] = defaultdict(list)
    for each in kept:
        by_origin[each.line.origin].append(each)
    hosts = {origin: _boots(lines) for origin, lines in by_origin.items()}
    gpus: defaultdict[str, set[object]] = defaultdict(set)
    for origin, boots in hosts.items():
        for program, event in job_faults(itertools.chain(*boots)):
            gpus[program].add((origin, slot_of(event.message.pci)))
    widespread = {program for program, faulted_on in gpus.items() if len(faulted_on) > _FEW_GPUS}
    left_out = {each.number: each.stands_for for each in kept}
    for (node, _), boots in hosts.items():
        followed = following_one_gpu([*itertools.chain(*boots)], _no_index, _EVER, widespread)
        found = merged(in_place_of_job_blame(_over_boots(boots, left_out), list(followed)))
        of_gpus = (e.message.text for e in itertools.chain(*boots) if e.message.kind == "gpu")
        if vendor := next(filter(None, map(vendor_in_log, of_gpus)), None):
            found = tuple(vendor.applied(found))
        names = _names(node, most=_MAX_FINDINGS // len(hosts) // max(1, len(found)))
        yield from (located(finding, name) for name in names for finding in found)


def _over_boots(boots: list[list[KernelEvent]], left_out: dict[int, int]) -> list[Finding]:
    """Judges each boot. A fault from before a reboot does not ask for another reboot or reset."""
    found: dict[tuple[str, str], Finding] = {}
    for events in reversed(boots):
        stated = stated_findings(events, _no_index, _EVER, left_out=left_out)
        for finding in (*stated, *flapping(events, _EVER)):
            if events is not boots[-1] and finding.remedy in (Remedy.RESET, Remedy.REBOOT):
                finding = finding.but(remedy=Remedy.CHECK, action=_REBOOTED_SINCE)
            later = found.get(finding.key)
            if later is None or finding.severity.rank < later.severity.rank:
                found[finding.key] = finding
    parts = {finding.part for finding in found.values() if finding.component is Component.CABLE}
    return [*found.values(), *(f for f in left_down(boots[-1]) if f.part not in parts)]


def _boots(lines: Sequence[_Kept]) -> list[list[KernelEvent]]:
    """One host's events, boot by boot and oldest first."""
    boots: list[list[KernelEvent]] = [[]]
    started_at = _EVER
    for at, each in _timed(lines):
        if each.entry is None:
            boots.append([])
            started_at = at if each.is_start_of_boot and each.line.date else started_at
            continue
        uptime_s = at - started_at if each.line.uptime_s is None else each.line.uptime_s
        if not (each.entry.message.code in LINK_LOST and 0 <= uptime_s < NETWORK_SETS_UP_FOR_S):
            boots[-1].append(KernelEvent("", "file", each.number, at, each.entry.message))
    return boots


def _timed(lines: Sequence[_Kept]) -> list[tuple[float, _Kept]]:
    """By date if all have one, since rotated files and `journalctl -r` put newer lines first."""
    timed, at, all_dated = [], 0.0, True
    for each in lines:
        line = each.line
        if (dated := log_prefixes.seconds_of(line.date) if line.date else None) is None:
            at, all_dated = at if line.uptime_s is None else line.uptime_s, False
        elif line.lacks_year and 0 < (years := round((at - dated) / _YEAR_S)) < 20:
            at = dated + years * _YEAR_S  # the months have begun again
        else:
            at = dated
        timed.append((at, each))
    return sorted(timed, key=lambda pair: pair[0]) if all_dated else timed


def _names(node: str | None, most: int) -> Sequence[str | None]:
    """Expands a host range: dshbak and `clush -b` print identical output once for several hosts."""
    try:
        names = hostlist.expand(node) if node and not hostlist.is_name(node) else []
    except InputError:
        names = []
    return names if 0 < len(names) <= most else [node]


READER = KernelLogReader
