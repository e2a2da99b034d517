"""What jobs did, ten minutes to a row, and the rooflines that their nodes have measured."""

import json
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

from gputui.core.text import DAY_S
from gputui.core.usage_records import TimedHours
from gputui.store.connection import Connection
from gputui.store.records import JobInterval

_BUCKET_S = 600
BUCKETS_A_DAY = 144
_EARLIER_BY_S = 2 * _BUCKET_S


class JobTimings:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def add(self, stints: Iterable[JobInterval]) -> None:
        with self._sql.writing():
            self.insert(stints)

    def insert(self, stints: Iterable[JobInterval]) -> None:
        """Inside a write. Monitors of the same job extend the same row, so nothing counts twice."""
        means = "".join(
            f", {name} = coalesce(({name} * looks + :{name}) / (looks + 1), {name}, :{name})"
            for name in ("step_s", "dataloader", "pcie", "checkpoint", "checkpoint_stall_s")
        )
        for interval in stints:
            for bucket in range(
                int(interval.began_at // _BUCKET_S), int(interval.ended_at // _BUCKET_S) + 1
            ):
                part = interval._replace(
                    began_at=max(interval.began_at, bucket * _BUCKET_S),
                    ended_at=min(interval.ended_at, (bucket + 1) * _BUCKET_S),
                )
                self._sql.db.execute(
                    f"INSERT INTO job_timings (bucket, {', '.join(JobInterval._fields)})"
                    f" VALUES (:bucket, :{', :'.join(JobInterval._fields)})"
                    " ON CONFLICT DO UPDATE SET began_at = min(began_at, :began_at),"
                    " ended_at = max(ended_at, :ended_at), gpus = max(gpus, :gpus),"
                    f" verdict = :verdict, looks = looks + 1{means}",
                    part._asdict() | {"bucket": bucket},
                )

    def during(self, job_ids: Sequence[str], since: float, until: float) -> list[JobInterval]:
        """Each job's last row that overlaps this period."""
        rows = self._sql.select(
            f"SELECT {', '.join(JobInterval._fields)} FROM (SELECT *, max(bucket) FROM job_timings"
            " WHERE job_id IN (SELECT value FROM json_each(?)) AND bucket BETWEEN ? AND ?"
            " AND ended_at >= ? AND began_at < ? GROUP BY job_id, name)",
            [json.dumps(job_ids), since // _BUCKET_S, until // _BUCKET_S, since, until],
        )
        return [JobInterval(**row) for row in rows]

    def timed_hours(self, since: float, until: float) -> TimedHours:
        """Only of jobs whose loader the hook saw, since an unknown stall is not none."""
        # Over months, a scan is several times quicker than the index on `bucket`.
        [row] = self._sql.query(
            "SELECT total(h), total(h * dataloader), total(h * pcie), total(h * checkpoint) FROM"
            " (SELECT *, gpus * (min(ended_at, ?2) - max(began_at, ?1)) / 3600.0 AS h"
            "  FROM job_timings WHERE ended_at > ?1 AND began_at < ?2 AND dataloader >= 0)",
            [since, until],
        )
        return TimedHours(*row)

    def former_step_s(
        self, name: str, user: str, gpus: int, now: float
    ) -> tuple[Literal["yesterday", "earlier"], float] | None:
        """The median step time of such a job about a day ago, or else when it was last seen."""
        periods: list[tuple[Literal["yesterday", "earlier"], float, float]] = [
            ("yesterday", now - 1.5 * DAY_S, now - 0.5 * DAY_S),
            ("earlier", 0, now - _EARLIER_BY_S),
        ]
        for when, since, until in periods:
            rows = self._sql.query(
                "SELECT step_s FROM job_timings WHERE name = ? AND user = ? AND gpus = ?"
                " AND bucket BETWEEN ? AND ? AND step_s > 0 ORDER BY bucket DESC LIMIT ?",
                [name, user, gpus, since // _BUCKET_S, until // _BUCKET_S, DAY_S // _BUCKET_S],
            )
            if rows:
                return when, statistics.median(step_s for (step_s,) in rows)
        return None

    def rooflines(self) -> list[tuple[str, float, float]]:
        """Each node's latest passing measurement: its name, TFLOP/s and GB/s."""
        rows = self._sql.select(
            "SELECT node, json_extract(result, '$.metrics.peak_tflops') AS peak,"
            " json_extract(result, '$.metrics.bandwidth_gbs') AS bandwidth, max(at) FROM results"
            " WHERE check_name = 'roofline' AND verdict = 'pass' AND peak > 0 AND bandwidth > 0"
            " GROUP BY node"
        )
        return [(row["node"], row["peak"], row["bandwidth"]) for row in rows]
