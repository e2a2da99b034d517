"""The jobs that monitors have seen, timed or not, and how they ended."""

from collections.abc import Iterable

import msgspec

from gputui.core import hostlist
from gputui.core.job_records import JobRecord, JobStatus
from gputui.core.text import DAY_S
from gputui.store.connection import Connection

_KEPT_S = 90 * DAY_S
_decode = msgspec.json.Decoder(JobRecord).decode


class JobRecords:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def insert(self, records: Iterable[JobRecord], now: float) -> None:
        """Inside a write. A monitor that did not learn how a job ended keeps another's answer."""
        for record in records:
            self._sql.db.execute(
                "INSERT INTO jobs (id, user, nodes, status, seen_at, record)"
                " VALUES (:id, :user, :nodes, :status, :seen_at, :record)"
                " ON CONFLICT DO UPDATE SET status = :status, seen_at = :seen_at,"
                " record = CASE WHEN status = 'running' AND :status IN ('running', 'ended')"
                "   THEN json_set(:record, '$.started_at', json_extract(record, '$.started_at'))"
                "   ELSE :record END"
                " WHERE :status != 'ended' OR status = 'running'",
                {
                    "id": record.id,
                    "user": record.user,
                    "nodes": hostlist.compress(sorted(record.nodes)),
                    "status": record.status,
                    "seen_at": record.ended_at or now,
                    "record": msgspec.json.encode(record).decode(),
                },
            )
            if record.status.has_ended:
                self._sql.db.execute("DELETE FROM jobs WHERE seen_at < ?", [now - _KEPT_S])

    def last_run(self, job_id: str) -> JobRecord | None:
        """For a job that no longer runs. If nobody saw it end, its end time is unknown."""
        found = self._newest("id = ?1 OR json_extract(record, '$.alias') = ?1", [job_id], 1)
        if found and not found[0].status.has_ended:
            return msgspec.structs.replace(found[0], status=JobStatus.ENDED)
        return found[0] if found else None

    def ended(self, most: int) -> list[JobRecord]:
        """Newest first."""
        return self._newest("status != ?", [JobStatus.RUNNING], most)

    def hit_by_no_fault(self, since: float, until: float) -> list[JobRecord]:
        """The jobs that ended in this period in a known way, and under which no rule fired."""
        rows = self._sql.query(
            "SELECT record FROM jobs WHERE status NOT IN ('running', 'ended')"
            " AND seen_at >= ? AND seen_at < ?"
            " AND (id, user) NOT IN (SELECT job_id, user FROM fault_jobs)",
            [since, until],
        )
        return [_decode(record) for (record,) in rows]

    def _newest(self, where: str, parameters: list[str], most: int) -> list[JobRecord]:
        rows = self._sql.rows("jobs", where, parameters, order_by="seen_at DESC", limit=most)
        return [_decode(row["record"]) for row in rows]
