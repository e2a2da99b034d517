"""When each operator last looked, and what has been recorded since."""

from typing import NamedTuple

from gputui.core.model import Outcome
from gputui.store.connection import Connection

#: The action of the audit entries that are handover notes.
NOTE_ACTION = "handover"


class LastSeen(NamedTuple):
    at: float
    #: The id of the newest fault then. One that is stored later is new, even if it began earlier.
    incident: int | None


class FaultSummary(NamedTuple):
    id: int
    node: str
    severity: str
    summary: str
    started_at: float
    ended_at: float | None


class DrainEvent(NamedTuple):
    at: float
    operator: str
    outcome: str
    node: str
    reason: str


class FinishedRun(NamedTuple):
    id: int
    ended_at: float
    target: str
    suite: str
    nodes: int
    passed: int
    failed: int


class HandoverNote(NamedTuple):
    at: float
    operator: str
    text: str


class LastSeenStore:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def last(self, operator: str) -> LastSeen | None:
        rows = self._sql.rows("looks", "operator = ?", [operator], columns=LastSeen._fields)
        return LastSeen(**rows[0]) if rows else None

    def as_of(self, now: float) -> LastSeen:
        return LastSeen(now, self._sql.query("SELECT coalesce(max(id), 0) FROM incidents")[0][0])

    def save(self, operator: str, look: LastSeen) -> None:
        with self._sql.writing():
            self._sql.table("looks").upsert({"operator": operator, **look._asdict()})

    def faults(self, last: LastSeen, until: float) -> tuple[list[FaultSummary], list[FaultSummary]]:
        """The new faults, and the older ones that have ended. Imported ones are left out."""
        rows = self._sql.select(
            "SELECT id, node, severity, summary, started_at, ended_at,"
            " coalesce(id > :incident, started_at >= :at) AS new"
            " FROM incidents INDEXED BY witnessed_ends WHERE source != 'import' AND NOT dismissed"
            " AND started_at < :until AND (new OR ended_at BETWEEN :at AND :until)"
            " ORDER BY started_at",
            last._asdict() | {"until": until},
        )
        new: list[FaultSummary] = []
        ended: list[FaultSummary] = []
        for row in rows:
            (new if row.pop("new") else ended).append(FaultSummary(**row))
        return new, ended

    def drain_events(self, but_by: str, since: float, until: float) -> list[DrainEvent]:
        """Drains and undrains, except those by the operator `but_by`."""
        rows = self._sql.rows(
            "audit",
            "outcome IN (?, ?) AND operator != ? AND at BETWEEN ? AND ?",
            [Outcome.DRAINED, Outcome.UNDRAINED, but_by, since, until],
            columns=DrainEvent._fields,
            order_by="id",
        )
        return [DrainEvent(**row) for row in rows]

    def notes(self, since: float) -> list[HandoverNote]:
        """Oldest first."""
        rows = self._sql.query(
            "SELECT at, operator, reason FROM audit"
            " WHERE outcome = ? AND node = '' AND at >= ? AND action = ? ORDER BY id",
            [Outcome.RECORDED, since, NOTE_ACTION],
        )
        return [HandoverNote(*row) for row in rows]

    def finished_runs(self, since: float, until: float) -> list[FinishedRun]:
        rows = self._sql.select(
            "WITH chosen AS (SELECT id, ended_at, target, suite,"
            "   (SELECT count(*) FROM run_steps WHERE run = runs.id) AS steps"
            "   FROM runs WHERE state = 'finished' AND ended_at BETWEEN ? AND ?),"
            " judged AS (SELECT id, ended_at, target, suite,"
            "   total(verdict = 'pass') = steps AS passed, total(verdict = 'fail') > 0 AS failed"
            "   FROM chosen JOIN run_nodes ON run = id LEFT JOIN results USING (run, node)"
            "   GROUP BY id, node)"
            " SELECT id, ended_at, target, suite, count(*) AS nodes,"
            " sum(passed) AS passed, sum(failed) AS failed FROM judged"
            " GROUP BY id ORDER BY ended_at",
            [since, until],
        )
        return [FinishedRun(**row) for row in rows]

    # Released names.
    note = save
    incidents = faults
    moves = drain_events


# Released names.
Looks = LastSeenStore
Look = LastSeen
Happening = FaultSummary
Move = DrainEvent
