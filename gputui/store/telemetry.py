"""Stored telemetry: packed frames, one row for each node and period, downsampled as they age."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gputui.core.text import DAY_S
from gputui.store.connection import Connection
from gputui.store.frames.frames import HOUR_S, MINUTE_S, Frame, Resolution, Span, distinct, runs
from gputui.store.frames.packing import pack_rows, unpack
from gputui.store.frames.rollup import thinned
from gputui.store.retention import Retention as Retention
from gputui.store.retention import expire
from gputui.store.sizes import Sizes

#: A fault's kernel lines are those from this long before it to this long after.
LINES_BEFORE_S, LINES_AFTER_S = 600, 300
# By then every monitor has written the hour's last minute.
_JOIN_AFTER_S = HOUR_S + 5 * MINUTE_S
_EXPIRED_AT_ONCE = 500
_EVENTS_AT_ONCE = 5000


class _Tier(NamedTuple):
    #: As stored in the `shelf` column.
    name: str
    resolution: Resolution
    #: A row holds the frames that began in one period of this length.
    row_s: int

    def row_of(self, at: float) -> int:
        return int(at // self.row_s) * self.row_s


_SAMPLES = _Tier("samples", Resolution.SAMPLE, MINUTE_S)
# A minute is written as it ends. Later its hour is joined into one row, which packs far smaller.
_FRESH = _Tier("fresh", Resolution.MINUTE, MINUTE_S)
_MINUTES = _Tier("minutes", Resolution.MINUTE, HOUR_S)
_HOURS = _Tier("hours", Resolution.HOUR, HOUR_S)
_TIERS = (_SAMPLES, _FRESH, _MINUTES, _HOURS)
#: A node, a tier, and the time at which the row begins.
_RowKey = tuple[str, _Tier, int]


class TelemetryStore:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection
        self._unpack = functools.lru_cache(maxsize=160)(unpack)
        self._events_checked_to = 0

    def add(self, frames: Iterable[tuple[str, Frame]]) -> None:
        """Frames with their nodes' names. A time that is stored already is not stored again."""
        rows: defaultdict[_RowKey, list[Frame]] = defaultdict(list)
        for node, frame in frames:
            tier = next(tier for tier in _TIERS if tier.resolution is frame.resolution)
            rows[node, tier, tier.row_of(frame.began_at)].append(frame)
        if rows:
            with self._sql.writing():
                self._merge(rows)

    def frames(self, node: str, resolution: Resolution, since: float, until: float) -> list[Frame]:
        """The frames that overlap this period, in order."""
        rows = self._rows("frames", node, resolution, since, until)
        stored = distinct(frame for packed in rows for frame in self._unpack(packed))
        return [frame for frame in stored if frame.ended_at > since and frame.began_at <= until]

    def spans(self, node: str, resolution: Resolution, since: float, until: float) -> list[Span]:
        """The recorded spans in this period. They may reach a little outside it."""
        rows = self._rows("spans", node, resolution, since, until)
        return sorted((began, ended) for spans in rows for began, ended in json.loads(spans))

    def nearest(self, node: str, resolution: Resolution, at: float, way: int) -> Frame | None:
        """The first frame that begins after `at`, or, with a negative `way`, the last before it."""
        beyond, order = (">=", "ASC") if way > 0 else ("<=", "DESC")
        found = [
            frame
            for tier in _TIERS
            if tier.resolution is resolution
            for (packed,) in self._sql.query(
                f"SELECT frames FROM telemetry WHERE node = ? AND shelf = ? AND at {beyond} ?"
                f" ORDER BY at {order} LIMIT 3",
                [node, tier.name, tier.row_of(at)],
            )
            for frame in self._unpack(packed)
        ]
        ahead = (frame for frame in distinct(found) if way * (frame.began_at - at) > 0)
        return min(ahead, key=lambda frame: way * frame.began_at, default=None)

    def nodes(self) -> set[str]:
        return {node for (node,) in self._sql.query("SELECT DISTINCT node FROM telemetry")}

    def compact(self, keep: Retention, now: float, most: int) -> bool:
        """Joins and downsamples up to `most` node-hours, and drops old rows. True if it did any."""
        downsample_before = now - keep.minutes_days * DAY_S - HOUR_S
        done = [
            self._move(_FRESH, _MINUTES, list, _MINUTES.row_of(now - _JOIN_AFTER_S + HOUR_S), most),
            self._move(_MINUTES, _HOURS, thinned, _HOURS.row_of(downsample_before + HOUR_S), most),
            self._expire(_SAMPLES, now - keep.samples_days * DAY_S),
            self._expire(_HOURS, now - keep.hours_days * DAY_S),
        ]
        return any(done)

    def expire_events(self, keep: Retention, now: float) -> bool:
        """Drops one batch of old kernel events that are near no fault. True if more remain."""
        batch = self._sql.query(
            "SELECT rowid, node, at, source FROM kernel_events WHERE rowid > ? ORDER BY 1 LIMIT ?",
            [self._events_checked_to, _EVENTS_AT_ONCE],
        )
        cutoff, more = now - keep.events_days * DAY_S, len(batch) == _EVENTS_AT_ONCE
        old = [
            (event, node, at)
            for event, node, at, source in batch
            if at < cutoff and source != "file"
        ]
        near = self._near_faults({node for _, node, _ in old}, now) if old else {}
        if far := [
            event
            for event, node, at in old
            if not any(since <= at <= until for since, until in near.get(node, ()))
        ]:
            with self._sql.writing() as db:
                db.execute(
                    "DELETE FROM kernel_events WHERE rowid IN (SELECT value FROM json_each(?))"
                    " AND at < ?",  # another monitor may have freed a rowid meanwhile
                    [json.dumps(far), cutoff],
                )
        self._events_checked_to = batch[-1][0] if more else 0
        return more

    def expire_the_rest(self, keep: Retention, now: float) -> bool:
        """Drops a batch of the other tables' old rows, and notes the size. True if more remain."""
        Sizes(self._sql).record(now)
        return expire(self._sql, keep, now)

    def _near_faults(self, nodes: Iterable[str], now: float) -> dict[str, list[Span]]:
        spans = defaultdict(list)
        for node, began, ended in self._sql.query(
            "SELECT node, started_at, coalesce(ended_at, ?) FROM incidents"
            " WHERE node IN (SELECT value FROM json_each(?))",
            [now, json.dumps(list(nodes))],
        ):
            spans[node].append((began - LINES_BEFORE_S, ended + LINES_AFTER_S))
        return spans

    def _rows(
        self, column: str, node: str, resolution: Resolution, since: float, until: float
    ) -> list[bytes]:
        return [
            value
            for tier in _TIERS
            if tier.resolution is resolution
            for (value,) in self._sql.query(
                f"SELECT {column} FROM telemetry WHERE node = ? AND shelf = ?"
                " AND at BETWEEN ? AND ?",
                # A frame may run a little past the end of its row.
                [node, tier.name, tier.row_of(since - MINUTE_S), until],
            )
        ]

    def _merge(self, rows: Mapping[_RowKey, Sequence[Frame]]) -> None:
        changed = {}
        for (node, tier, row), new in rows.items():
            stored = self._sql.query(
                "SELECT frames FROM telemetry WHERE node = ? AND shelf = ? AND at = ?",
                [node, tier.name, row],
            )
            old = [frame for (packed,) in stored for frame in unpack(packed)]
            frames = distinct([*old, *new])
            if list(map(id, frames)) != list(map(id, old)):
                spans = json.dumps([(run[0].began_at, run[-1].ended_at) for run in runs(frames)])
                changed[node, tier.name, row, spans] = frames
        for key, packed in zip(changed, pack_rows(list(changed.values())), strict=True):
            self._sql.db.execute(
                "INSERT OR REPLACE INTO telemetry (node, shelf, at, spans, frames)"
                " VALUES (?, ?, ?, ?, ?)",
                [*key, packed],
            )

    def _move(
        self,
        source: _Tier,
        target: _Tier,
        change: Callable[[Sequence[Frame]], list[Frame]],
        before: int,
        most: int,
    ) -> bool:
        due = self._sql.query(
            "SELECT node, at FROM telemetry WHERE shelf = ? AND at < ? ORDER BY at LIMIT ?",
            [source.name, before, most],
        )
        if not due:
            return False
        with self._sql.writing() as db:
            for node, row in {(node, target.row_of(at)) for node, at in due}:
                where = "FROM telemetry WHERE node = ? AND shelf = ? AND at >= ? AND at < ?"
                values = [node, source.name, row, row + target.row_s]
                rows = self._sql.query(f"SELECT frames {where}", values)
                frames = distinct(frame for (packed,) in rows for frame in unpack(packed))
                db.execute(f"DELETE {where}", values)
                self._merge({(node, target, row): change(frames)})
        return True

    def _expire(self, tier: _Tier, before: float) -> bool:
        where = "SELECT rowid FROM telemetry WHERE shelf = ? AND at <= ? LIMIT ?"
        values = [tier.name, before - tier.row_s, _EXPIRED_AT_ONCE]
        if not self._sql.query(where, values):
            return False
        with self._sql.writing() as db:
            db.execute(f"DELETE FROM telemetry WHERE rowid IN ({where})", values)
        return True

    # Released names.
    tidy = compact
    sweep_events = expire_events


# Released names.
Footage = TelemetryStore
