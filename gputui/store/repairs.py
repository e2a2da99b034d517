"""Repairs, with the facts from which each one's stage follows."""

import json
from collections.abc import Collection

from gputui.core.model import Component, Outcome, Severity
from gputui.core.repair_state import (
    PROBATION_S,
    SUITE,
    BurnInAfterRepair,
    Repair,
    RepairStage,
    RepairStatus,
    repair_status,
)
from gputui.store import run_locks
from gputui.store.connection import Connection, Row
from gputui.store.runs import failed_checks

# An undrain that found the node in service already counts as a return to service too.
_REPAIRS = f"""
    SELECT id, node, ticket, started_at, back_at, note,
        (SELECT run FROM recoveries WHERE repair = repairs.id) AS recovery,
        (SELECT min(started_at) FROM repairs AS later
            WHERE later.node = repairs.node AND later.id > repairs.id) AS superseded_at,
        (SELECT min(at) FROM audit
            WHERE outcome IN ('{Outcome.UNDRAINED}', '{Outcome.UNCHANGED}') AND action = 'undrain'
            AND audit.node = repairs.node AND at >= repairs.started_at) AS undrained_at
    FROM repairs"""
_HARDWARE_FAULTS = (
    "incidents WHERE source != 'import' AND NOT dismissed"
    f" AND (component NOT IN ('{Component.SOFTWARE}', '{Component.CONNECTION}')"
    " OR rule = 'node-down')"
)
_NEVER = float("inf")


class Repairs:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def begin(self, node: str, ticket: str, at: float) -> None:
        """Inside a write."""
        self._sql.insert("repairs", {"node": node, "ticket": ticket, "started_at": at})

    def update(self, repair_id: int, **columns: object) -> None:
        """Inside a write."""
        self._sql.update("repairs", columns, id=repair_id)

    def in_progress(self, now: float) -> dict[str, RepairStatus]:
        """The nodes that are not yet in full service again. Read on every monitor tick."""
        repairs = self._read(
            "superseded_at IS NULL AND (undrained_at IS NULL OR undrained_at > :probation_began"
            f" OR EXISTS (SELECT 1 FROM {_HARDWARE_FAULTS}"
            "   AND incidents.node = repair.node AND incidents.started_at > :probation_began))",
            probation_began=now - PROBATION_S,
        )
        statuses = (repair_status(repair, now) for repair in repairs)
        return {s.repair.node: s for s in statuses if s.stage is not RepairStage.IN_SERVICE}

    def of(self, nodes: Collection[str] | None) -> list[Repair]:
        """Oldest first."""
        return self._read(
            ":nodes IS NULL OR node IN (SELECT value FROM json_each(:nodes))",
            nodes=None if nodes is None else json.dumps(list(nodes)),
        )

    def _read(self, where: str, **values: object) -> list[Repair]:
        rows = self._sql.select(
            f"SELECT * FROM ({_REPAIRS}) AS repair WHERE {where} ORDER BY id", values
        )
        return [self._repair(row) for row in rows]

    def _repair(self, row: Row) -> Repair:
        until = row.pop("superseded_at") or _NEVER
        if row["undrained_at"] is not None and row["undrained_at"] > until:
            row["undrained_at"] = None
        faults = self._faults(row["node"], row["started_at"], until)
        if row["recovery"]:  # its row is written once the node has passed
            passed = BurnInAfterRepair(row["recovery"], "pass", row["back_at"])
            return Repair(**row, trial=passed, faults=faults)
        return Repair(
            **row,
            trial=self._burn_in(
                row["node"], row["back_at"] or _NEVER, row["undrained_at"] or until
            ),
            faults=faults,
        )

    def _burn_in(self, node: str, since: float, until: float) -> BurnInAfterRepair | None:
        runs = self._sql.select(
            "SELECT id, started_at, state IN ('waiting', 'running') AS live,"
            " json_extract(plan, '$.hold') AS held,"
            " (SELECT count(*) FROM run_steps WHERE run = id) AS steps"
            " FROM run_nodes JOIN runs ON id = run"
            " WHERE node = ? AND suite = ? AND started_at BETWEEN ? AND ? ORDER BY id DESC LIMIT 1",
            [node, SUITE, since, until],
        )
        if not runs:
            return None
        [run] = runs
        [results] = self._sql.select(
            "SELECT total(verdict = 'pass') AS passed, total(verdict = 'fail') AS failed,"
            " coalesce(max(at), ?) AS at FROM results WHERE run = ? AND node = ?",
            [run["started_at"], run["id"], node],
        )
        run_id, at = run["id"], results["at"]
        if results["passed"] == run["steps"]:
            failed = failed_checks(self._sql, [node], before=run["started_at"]).get(node, ())
            return BurnInAfterRepair(run_id, "pass", at, bool(run["held"]), tuple(failed))
        if run["live"] and run_locks.is_held(self._sql.path, run_id):
            return BurnInAfterRepair(run_id, "running", at)
        return BurnInAfterRepair(run_id, "fail" if results["failed"] else "incomplete", at)

    def _faults(self, node: str, since: float, until: float) -> tuple[tuple[float, bool], ...]:
        rows = self._sql.query(
            f"SELECT started_at, severity FROM {_HARDWARE_FAULTS}"
            " AND node = ? AND started_at BETWEEN ? AND ? ORDER BY started_at",
            [node, since, until],
        )
        return tuple((began, severity == Severity.CRITICAL) for began, severity in rows)

    under_way = in_progress  # its released name
