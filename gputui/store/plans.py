"""Operators' changes to the plan, and the burn-ins and job timings that the plan uses."""

import datetime
import statistics

from gputui.core.plan_records import BurnIn, StageChange, Work
from gputui.store.connection import Connection
from gputui.store.job_timings import BUCKETS_A_DAY


class Plans:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def amend(self, each: StageChange) -> None:
        """Inside a write."""
        self._sql.insert("stage_changes", each._asdict())

    def set_minimum(self, gpus: int) -> None:
        """Inside a write."""
        self._sql.insert("minimum_changes", {"min_gpus": gpus})

    def amendments(self) -> tuple[StageChange, ...]:
        day = datetime.date.fromisoformat
        return tuple(
            StageChange(
                tranche=row["tranche"],
                stage=row["stage"],
                date=day(row["date"]),
                done=bool(row["done"]),
                promised=row["promised"] and day(row["promised"]),
            )
            for row in self._sql.rows("stage_changes", order_by="id")
        )

    def minimum(self) -> int | None:
        rows = self._sql.rows("minimum_changes", order_by="id DESC", limit=1)
        return rows[0]["min_gpus"] if rows else None

    def burn_ins(self) -> dict[str, BurnIn]:
        """Each node's latest pass or fail in a suite. A single check does not count."""
        rows = self._sql.select(
            "SELECT node, max(at) AS ended,"
            " max(verdict = 'fail') AS failed, sum(verdict = 'pass') = steps AS passed"
            " FROM results JOIN ("
            "   SELECT run, count(*) AS steps FROM run_steps JOIN runs ON runs.id = run"
            "   GROUP BY run HAVING steps > 1 OR check_name != suite) USING (run)"
            " GROUP BY run, node ORDER BY ended"
        )
        found: dict[str, BurnIn] = {}
        for row in rows:
            node, at = row["node"], row["ended"]
            first = found[node].first_passed_at if node in found else None
            if row["failed"]:
                found[node] = BurnIn("fail", at, first)
            elif row["passed"]:
                found[node] = BurnIn("pass", at, first or at)
        return found

    def work(self, pattern: str, since: float) -> tuple[Work, ...]:
        """The GPU-hours of the jobs whose names match, by day. `since` is a midnight, in UTC."""
        rows = self._sql.select(
            "SELECT max(ended_at) AS until, sum(gpu_s) / 3600 AS gpu_hours FROM ("
            "   SELECT name, day, began_at, ended_at, gpu_s FROM job_days UNION ALL"
            "   SELECT name, bucket / ?, began_at, ended_at, gpus * (ended_at - began_at)"
            "   FROM job_timings)"
            " WHERE name GLOB ? AND began_at >= ? GROUP BY day ORDER BY until",
            [BUCKETS_A_DAY, pattern, since],
        )
        return tuple(Work(**row) for row in rows)

    def stall_s(self, pattern: str) -> float | None:
        """The median checkpoint stall in the last day of those jobs' timings."""
        rows = self._sql.query(
            "SELECT checkpoint_stall_s FROM job_timings WHERE name GLOB ?"
            " AND checkpoint_stall_s > 0 ORDER BY bucket DESC LIMIT ?",
            [pattern, BUCKETS_A_DAY],
        )
        return statistics.median(stall_s for (stall_s,) in rows) if rows else None
