"""When the fleet was monitored, and which recorders are running now."""

from typing import NamedTuple

from gputui.core.coverage import SHORTEST_GAP_S, Gap, WatchedPeriod, gaps
from gputui.store.connection import Connection


class RecorderProcess(NamedTuple):
    host: str
    pid: int
    operator: str
    began_at: float


class Coverage:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def extend(self, stretch_id: int | None, stretch: WatchedPeriod) -> int:
        """Adds the period, or replaces the one that has this id. Returns its id."""
        with self._sql.writing():
            row = {"id": stretch_id, **stretch._asdict()}
            return self._sql.table("coverage").insert(row, replace=True).last_rowid or 0

    def covers(self, at: float, slack_s: float) -> bool:
        """Whether any monitor was recording at about this time."""
        where = "began_at <= ? AND ended_at >= ?"
        return bool(self._sql.rows("coverage", where, [at + slack_s, at - slack_s], limit=1))

    def gaps(self, since: float, until: float) -> list[Gap]:
        rows = self._sql.rows("coverage", columns=WatchedPeriod._fields)
        return gaps((WatchedPeriod(**row) for row in rows), since, until)

    def unrecorded(self, since: float, until: float) -> list[Gap]:
        """As `gaps`, with the time before the first recording too."""
        rows = self._sql.rows("coverage", columns=WatchedPeriod._fields)
        beginning = WatchedPeriod(0, 0, 0, unattended=True)
        return gaps([beginning, *(WatchedPeriod(**row) for row in rows)], since, until)

    def heartbeat(self, process: RecorderProcess, now: float, leaving: bool) -> None:
        with self._sql.writing():
            table = self._sql.table("recorders")
            table.delete_where(
                "seen_at < ? OR (host = ? AND pid = ?)",
                [now - SHORTEST_GAP_S, process.host, process.pid],
            )
            if not leaving:
                table.insert(process._asdict() | {"seen_at": now})

    def recorders(self, now: float) -> dict[RecorderProcess, float]:
        """The recorders that are running, and the time of each one's last heartbeat."""
        rows = self._sql.rows(
            "recorders", "seen_at >= ?", [now - SHORTEST_GAP_S], order_by="seen_at DESC"
        )
        return {
            RecorderProcess(row["host"], row["pid"], row["operator"], row["began_at"]): row[
                "seen_at"
            ]
            for row in rows
        }

    report_in = heartbeat  # its released name
