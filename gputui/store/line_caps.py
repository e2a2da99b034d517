"""The cap on stored kernel lines. Each kind has its own, so a flood costs no other line its place.

Lines count against their node's incident, or outside any incident against the day. A kind keeps its
first lines, then one an hour, and always its newest. A line that replaces the newest takes over its
count. All of that is in the database, so it holds across restarts and between monitors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from gputui.core.model import KernelEvent
from gputui.core.text import DAY_S
from gputui.node.kernel_messages import kind_of
from gputui.store.connection import Connection
from gputui.store.frames.frames import HOUR_S
from gputui.store.telemetry import LINES_AFTER_S, LINES_BEFORE_S

FIRST_LINES, HOURLY_LINES = 100, 200
# A flood over more devices or programs than this shares one cap, and so does one of more codes.
_MOST_SUBJECTS, _MOST_FAMILIES = 32, 64
_OTHERS = "*"
_LINE = "node = :node AND boot_id = :boot_id AND source = :source AND sequence = :sequence"
_KEY = "node = :node AND period = :period AND class = :class AND family = :family"


class _Cap(NamedTuple):
    """A row of `line_caps`, less its key. All but the first field are of its newest line."""

    stored: int
    boot_id: str
    source: str
    sequence: int
    at: float


class LineCaps:
    """For the length of one write."""

    def __init__(self, connection: Connection) -> None:
        self._db = connection.db
        self._periods: dict[tuple[str, float], str] = {}

    def admit(self, node: str, event: KernelEvent, insert: Callable[[], bool]) -> None:
        """Calls `insert` unless the line was counted before. It returns False for a duplicate."""
        key, cap = self._cap_of(node, event)
        is_full = cap is not None and cap.stored >= FIRST_LINES
        if (cap and is_full and not _follows(event, cap)) or not insert():
            return
        stored = cap.stored + 1 if cap else 1
        line = _identity(node, event)
        if cap and cap.stored > FIRST_LINES:
            is_new_hour = event.at // HOUR_S != cap.at // HOUR_S
            is_kept = is_new_hour and cap.stored <= FIRST_LINES + HOURLY_LINES
            if not is_kept or not self._is_stored(node, cap):
                self._replace(_identity(node, cap), line)
                stored = cap.stored
        newest = cap if cap and not _follows(event, cap) else event
        self._db.execute(
            "INSERT OR REPLACE INTO line_caps"
            " (node, period, class, family, subject, stored, boot_id, source, sequence, at)"
            " VALUES (:node, :period, :class, :family, :subject, :stored, :boot_id, :source,"
            " :sequence, :at)",
            key | _identity(node, newest) | {"stored": stored, "at": newest.at},
        )

    def _is_stored(self, node: str, cap: _Cap) -> bool:
        found = self._db.execute(f"SELECT 1 FROM kernel_events WHERE {_LINE}", _identity(node, cap))
        return found.fetchone() is not None

    def _replace(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        # NVML's report of an Xid is gone already if this is the log's line for the same one.
        omitted = self._db.execute(f"DELETE FROM kernel_events WHERE {_LINE}", old).rowcount
        for (before,) in self._db.execute(f"SELECT omitted FROM omitted_lines WHERE {_LINE}", old):
            omitted += before
        self._db.execute(f"DELETE FROM omitted_lines WHERE {_LINE}", old)
        self._db.execute(
            "INSERT OR REPLACE INTO omitted_lines (node, boot_id, source, sequence, omitted)"
            " VALUES (:node, :boot_id, :source, :sequence, :omitted)",
            new | {"omitted": omitted},
        )

    def _cap_of(self, node: str, event: KernelEvent) -> tuple[dict[str, Any], _Cap | None]:
        kind = kind_of(*msgspec.structs.astuple(event.message))
        key = {
            "node": node,
            "period": self._period(node, event.at),
            "class": f"{event.message.kind} {int(kind.gravity)}",
            "family": repr(kind.family),
            "subject": repr(kind.subject),
        }
        if cap := self._read(key):
            return key, cap
        subjects, families = self._db.execute(
            "SELECT total(family = :family), count(DISTINCT family) FROM line_caps"
            " WHERE node = :node AND period = :period AND class = :class",
            key,
        ).fetchone()
        if subjects >= _MOST_SUBJECTS:
            key |= {"subject": _OTHERS}
        elif not subjects and families >= _MOST_FAMILIES:
            key |= {"family": _OTHERS, "subject": _OTHERS}
        else:
            return key, None
        return key, self._read(key)

    def _read(self, key: dict[str, Any]) -> _Cap | None:
        sql = f"SELECT {', '.join(_Cap._fields)} FROM line_caps WHERE {_KEY} AND subject = :subject"
        row = self._db.execute(sql, key).fetchone()
        return _Cap(*row) if row else None

    def _period(self, node: str, at: float) -> str:
        """The oldest of the faults whose lines include this time, or else the day."""
        if (known := (node, at // 1)) not in self._periods:
            (fault,) = self._db.execute(
                "SELECT min(id) FROM incidents WHERE node = ? AND source != 'import'"
                " AND started_at <= ? AND coalesce(ended_at, ?) >= ?",
                [node, at + LINES_BEFORE_S, at, at - LINES_AFTER_S],
            ).fetchone()
            self._periods[known] = f"fault {fault}" if fault else f"day {at // DAY_S:.0f}"
        return self._periods[known]


def _follows(event: KernelEvent, cap: _Cap) -> bool:
    """False for a line that another monitor, or an earlier connection, may have counted."""
    if (event.boot_id, event.source) == (cap.boot_id, cap.source):
        return event.sequence > cap.sequence
    return event.at > cap.at or (cap.source == "nvml" and event.boot_id == cap.boot_id)


def _identity(node: str, line: KernelEvent | _Cap) -> dict[str, Any]:
    return {"node": node, "boot_id": line.boot_id, "source": line.source, "sequence": line.sequence}
