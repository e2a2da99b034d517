"""What the fleet's GPUs were used for, in slices of time that are joined as they age."""

import json
import math
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gputui.core.text import DAY_S
from gputui.core.usage_records import ENTRIES, Label, Member, Observed, Slice
from gputui.store.connection import Connection

#: Slices are joined into minutes, hours and days, once they are this old.
_JOINED_AFTER_S = {60: 600, 3600: DAY_S, DAY_S: 100 * DAY_S}
# A slice is joined by when it began, so it may end a little after its day does.
_LONGEST_S = 2 * DAY_S
_READ_AT_ONCE = 200
_OVERLAPS = f"ended_at > :since AND began_at < :until AND began_at > :since - {_LONGEST_S}"


class Usage:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def add(self, observed: Iterable[Observed], now: float) -> None:
        """Time that another recorder has stored for a node is left out."""
        with self._sql.writing() as db:
            for each in observed:
                stored = list(self.slices(each.began_at, each.ended_at))
                for part in _not_in(self._with_ids(db, each), stored):
                    self.insert(part)
            for finer_s, grain_s in zip((0, *_JOINED_AFTER_S), _JOINED_AFTER_S, strict=False):
                self._join_oldest(db, finer_s, grain_s, now - _JOINED_AFTER_S[grain_s])

    def insert(self, part: Slice, grain_s: int = 0) -> None:
        """Inside a write."""
        self._sql.db.execute(
            "INSERT INTO usage (grain_s, began_at, ended_at, entries) VALUES (?, ?, ?, ?)",
            [grain_s, part.began_at, part.ended_at, _packed(part.entries)],
        )

    def slices(self, since: float, until: float) -> Iterator[Slice]:
        """Those that overlap the period, oldest first, read as they are needed."""
        values = {"since": since, "until": until, "at": since - _LONGEST_S, "id": 0}
        while rows := self._sql.query(
            "SELECT id, began_at, ended_at, entries FROM usage WHERE (began_at, id) > (:at, :id)"
            " AND began_at < :until AND ended_at > :since"
            f" ORDER BY began_at, id LIMIT {_READ_AT_ONCE}",
            values,
        ):
            yield from _readable(row[1:] for row in rows)
            values["id"], values["at"] = rows[-1][:2]

    def has_any(self, since: float, until: float) -> bool:
        period = {"since": since, "until": until}
        return bool(self._sql.query(f"SELECT 1 FROM usage WHERE {_OVERLAPS} LIMIT 1", period))

    def first_at(self) -> float | None:
        first: float | None = self._sql.query("SELECT min(began_at) FROM usage")[0][0]
        return first

    def members(self) -> list[Member]:
        """A node is in the fleet from the end of the last recording that lacked it, to the next."""
        rows = self._sql.query("SELECT id, name, gpus, first_at, last_at FROM usage_nodes")
        since = {at: self._last_recorded_before(at) for at in {row[3] for row in rows}}
        until = {at: self._first_recorded_after(at) for at in {row[4] for row in rows}}
        return [Member(key, name, gpus, since[a], until[b]) for key, name, gpus, a, b in rows]

    def labels(self) -> dict[int, Label]:
        rows = self._sql.query("SELECT id, user, account, cause FROM usage_labels")
        return {key: Label(*fields) for key, *fields in rows}

    def _last_recorded_before(self, at: float) -> float:
        [[found]] = self._sql.query(
            "SELECT max(ended_at) FROM usage WHERE began_at < :at AND began_at >"
            f" (SELECT max(began_at) FROM usage WHERE began_at < :at) - {_LONGEST_S}",
            {"at": at},
        )
        return -math.inf if found is None else min(at, float(found))

    def _first_recorded_after(self, at: float) -> float:
        [[found]] = self._sql.query(
            f"SELECT min(began_at) FROM usage WHERE {_OVERLAPS}", {"since": at, "until": math.inf}
        )
        return math.inf if found is None else max(at, float(found))

    def _with_ids(self, db: sqlite3.Connection, observed: Observed) -> Slice:
        db.execute(
            "INSERT INTO usage_nodes (name, gpus, first_at, last_at)"
            " SELECT key, value, ?2, ?3 FROM json_each(?1) WHERE true"
            " ON CONFLICT (name) DO UPDATE SET gpus = coalesce(nullif(excluded.gpus, 0), gpus),"
            " first_at = min(first_at, ?2), last_at = max(last_at, ?3)",
            [json.dumps(observed.gpus), observed.began_at, observed.ended_at],
        )
        nodes, labels = dict(db.execute("SELECT name, id FROM usage_nodes")), {}
        for label in {entry.label for entry in observed.entries}:
            db.execute(
                "INSERT OR IGNORE INTO usage_labels (user, account, cause) VALUES (?, ?, ?)", label
            )
            [[labels[label]]] = db.execute(
                "SELECT id FROM usage_labels WHERE (user, account, cause) = (?, ?, ?)", label
            )
        rows = [(nodes[e.node], labels[e.label], e.use, e.gpu_s) for e in observed.entries]
        return Slice(observed.began_at, observed.ended_at, np.array(rows, ENTRIES))

    def _join_oldest(self, db: sqlite3.Connection, finer_s: int, grain_s: int, by: float) -> None:
        """One minute, hour or day, if it had ended `by` then."""
        [[oldest]] = db.execute("SELECT min(began_at) FROM usage WHERE grain_s = ?", [finer_s])
        if oldest is None or (end := (oldest // grain_s + 1) * grain_s) > by:
            return
        those, values = "FROM usage WHERE grain_s = ? AND began_at < ?", [finer_s, end]
        rows = db.execute(f"SELECT began_at, ended_at, entries {those} ORDER BY began_at", values)
        parts = list(_readable(rows))
        db.execute(f"DELETE {those}", values)
        for part in _joined(parts):
            self.insert(part, grain_s)


def _not_in(new: Slice, stored: Sequence[Slice]) -> Iterator[Slice]:
    """For each node, the part of `new` that comes after all that is stored of it."""
    starts = np.full(len(new.entries), new.began_at)
    for each in stored:
        holds = np.isin(new.entries["node"], each.entries["node"])
        starts[holds] = np.maximum(starts[holds], each.ended_at)
    for start in np.unique(starts[starts < new.ended_at]).tolist():
        entries = new.entries[starts == start]
        entries["gpu_s"] *= (new.ended_at - start) / (new.ended_at - new.began_at)
        yield Slice(start, new.ended_at, entries)


def _joined(parts: Sequence[Slice]) -> Iterator[Slice]:
    """Joins only slices of the same nodes with no gap between them, so gaps stay exact."""
    runs: defaultdict[bytes, list[list[Slice]]] = defaultdict(list)
    for part in parts:
        alike = runs[np.unique(part.entries["node"]).tobytes()]
        if alike and alike[-1][-1].ended_at == part.began_at:
            alike[-1].append(part)
        else:
            alike.append([part])
    for run in (run for alike in runs.values() for run in alike):
        entries = np.concatenate([part.entries for part in run])
        keys = entries["node"].astype(np.int64) << 35 | entries["label"].astype(np.int64) << 3
        _, first, places = np.unique(keys | entries["use"], return_index=True, return_inverse=True)
        sums = entries[first]
        sums["gpu_s"] = np.bincount(places, entries["gpu_s"])
        yield Slice(run[0].began_at, run[-1].ended_at, sums)


def _packed(entries: NDArray[np.void]) -> bytes:
    """With the bytes grouped by their place in an entry, which compresses far better."""
    table = np.frombuffer(entries.tobytes(), np.uint8).reshape(-1, ENTRIES.itemsize)
    return zlib.compress(table.tobytes(order="F"))


def _readable(rows: Iterable[tuple[float, float, bytes]]) -> Iterator[Slice]:
    """A damaged row is left out, so its time is unrecorded."""
    for began_at, ended_at, packed in rows:
        try:
            entries = _unpacked(packed)
        except (zlib.error, TypeError, ValueError):
            continue
        yield Slice(began_at, ended_at, entries)


def _unpacked(packed: bytes) -> NDArray[np.void]:
    table = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(ENTRIES.itemsize, -1)
    return np.frombuffer(table.tobytes(order="F"), ENTRIES)
