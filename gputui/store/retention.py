"""Deletes the old rows that are no record of anything, and sums old job timings by day."""

from typing import NamedTuple

from gputui.core.text import DAY_S
from gputui.store.connection import Connection
from gputui.store.job_timings import BUCKETS_A_DAY

_AT_ONCE = 2000
# A recorder has no row in `recorders` before its first heartbeat, or while it is stalled.
_SPARE_MODES = 100


class Retention(NamedTuple):
    samples_days: float
    minutes_days: float
    hours_days: float
    events_days: float
    timings_days: float = 90
    routine_days: float = 90


#: By table: its key, and the rows that have expired.
_EXPIRED = {
    "line_caps": ("node, period, class, family, subject", "at < :events"),
    "omitted_lines": (
        "node, boot_id, source, sequence",
        "NOT EXISTS (SELECT 1 FROM kernel_events AS e WHERE e.node = omitted_lines.node"
        " AND e.boot_id = omitted_lines.boot_id AND e.source = omitted_lines.source"
        " AND e.sequence = omitted_lines.sequence)",
    ),
    # The newest stays, or ids would begin again below those that webhooks were sent.
    "announcements": ("id", "at < :routine AND id < (SELECT max(id) FROM announcements)"),
    "auto_acts": ("id", "dry_run AND at < :routine"),
    "auto_modes": (
        "rowid",
        f"rowid <= (SELECT max(rowid) FROM auto_modes) - {_SPARE_MODES}"
        " AND (host, pid) NOT IN (SELECT host, pid FROM recorders)",
    ),
    # Raw output of idle checks, unless the node has a verdict other than a pass in that run.
    "executions": (
        "id",
        "run IN (SELECT id FROM runs WHERE state IN ('finished', 'cancelled')"
        "   AND ended_at < :routine AND json_extract(plan, '$.kind') = 'idle-check')"
        " AND NOT EXISTS (SELECT 1 FROM results WHERE results.run = executions.run"
        "   AND results.node = executions.node AND verdict != 'pass')",
    ),
}
_OLD_TIMINGS = (
    "FROM job_timings WHERE (name, user, bucket, job_id) IN (SELECT name, user, bucket, job_id"
    " FROM job_timings WHERE bucket < :bucket ORDER BY bucket, name, user, job_id LIMIT :most)"
)


def expire(sql: Connection, keep: Retention, now: float) -> bool:
    """One batch of each table. True if more may remain."""
    values = {
        "events": now - keep.events_days * DAY_S,
        "routine": now - keep.routine_days * DAY_S,
        "bucket": (now - keep.timings_days * DAY_S) // DAY_S * BUCKETS_A_DAY,
        "most": _AT_ONCE,
    }
    deleted = [_sum_old_timings(sql, values)]
    for table, (key, where) in _EXPIRED.items():
        batch = f"SELECT {key} FROM {table} WHERE {where} LIMIT :most"
        if sql.query(batch, values):  # which takes no write lock
            with sql.writing() as db:
                gone = db.execute(f"DELETE FROM {table} WHERE ({key}) IN ({batch})", values)
                deleted.append(gone.rowcount)
    return _AT_ONCE in deleted


def _sum_old_timings(sql: Connection, values: dict[str, float]) -> int:
    """In one write, so that the planner counts each GPU-hour once, whoever else does this."""
    if not sql.query("SELECT 1 FROM job_timings WHERE bucket < :bucket LIMIT 1", values):
        return 0
    with sql.writing() as db:
        db.execute(
            "INSERT INTO job_days (name, day, began_at, ended_at, gpu_s)"
            f" SELECT name, bucket / {BUCKETS_A_DAY}, min(began_at), max(ended_at),"
            f" sum(gpus * (ended_at - began_at)) {_OLD_TIMINGS} GROUP BY 1, 2"
            " ON CONFLICT DO UPDATE SET gpu_s = gpu_s + excluded.gpu_s,"
            " began_at = min(began_at, excluded.began_at),"
            " ended_at = max(ended_at, excluded.ended_at)",
            values,
        )
        return db.execute(f"DELETE {_OLD_TIMINGS}", values).rowcount
