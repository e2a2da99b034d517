"""Each node's part in a recovery: its steps and its outcome. The run itself is in `runs`."""

import json
from collections.abc import Collection

import msgspec

from gputui.core.model import Outcome
from gputui.core.recovery_records import NodeRecovery, RecoveryCase, RecoveryOutcome, RecoveryStep
from gputui.store import run_locks
from gputui.store.connection import Connection, Parameters

_NOT_DEALT_WITH = f"""
    run = (SELECT max(run) FROM recoveries AS later WHERE later.node = recoveries.node)
    AND NOT EXISTS (SELECT 1 FROM audit WHERE audit.outcome = '{Outcome.UNDRAINED}'
        AND audit.node = recoveries.node AND at > recoveries.ended_at)
    AND NOT EXISTS (SELECT 1 FROM repairs
        WHERE repairs.node = recoveries.node AND started_at > recoveries.ended_at)"""


class Recoveries:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def save(self, recovery: NodeRecovery) -> None:
        key = {"run": recovery.run, "node": recovery.node}
        with self._sql.writing():
            self._sql.table("recoveries").upsert(
                key
                | {name: getattr(recovery, name) for name in ("outcome", "detail", "ended_at")}
                | {"facts": msgspec.json.encode(recovery.case).decode()}
            )
            self._sql.table("recovery_steps").upsert_all(
                key | {"position": position, "step": msgspec.json.encode(step).decode()}
                for position, step in enumerate(recovery.steps)
            )

    def begin_probation(self, recovery: NodeRecovery, note: str, now: float) -> None:
        """Puts it on record as a repair that has passed. The undrain then starts the clock."""
        key = {"run": recovery.run, "node": recovery.node}
        with self._sql.writing():
            if self._sql.rows("recoveries", "run = :run AND node = :node AND repair IS NULL", key):
                repair = {"node": recovery.node, "ticket": "", "note": note}
                repair_id = self._sql.insert(
                    "repairs", repair | {"started_at": now, "back_at": now}
                )
                self._sql.update("recoveries", {"repair": repair_id}, **key)

    def of_run(self, run_id: int) -> list[NodeRecovery]:
        return self._read("run = ?", [run_id])

    def recovered_since(self, nodes: Collection[str], since: float) -> list[NodeRecovery]:
        """Oldest first."""
        return self._read(
            "outcome = ? AND ended_at > ? AND node IN (SELECT value FROM json_each(?))",
            [RecoveryOutcome.RECOVERED, since, json.dumps(list(nodes))],
        )

    def began_since(self, node: str, since: float) -> bool:
        sql = "SELECT 1 FROM recoveries JOIN runs ON id = run WHERE node = ? AND started_at >= ?"
        return bool(self._sql.query(sql, [node, since]))

    def open(self) -> dict[str, NodeRecovery]:
        """Those under way, and those that left a node out which nobody has seen to since."""
        found = self._read(
            f"ended_at IS NULL OR (outcome NOT IN (?, ?) AND {_NOT_DEALT_WITH})",
            [RecoveryOutcome.RECOVERED, RecoveryOutcome.REFUSED],
        )
        unfinished = {each.run for each in found if each.run and each.outcome is None}
        dead = {run for run in unfinished if not run_locks.is_held(self._sql.path, run)}
        return {
            each.node: msgspec.structs.replace(
                each, interrupted=each.run in dead and not each.outcome
            )
            for each in found
        }

    def _read(self, where: str, parameters: Parameters) -> list[NodeRecovery]:
        return [
            NodeRecovery(
                run=row["run"],
                node=row["node"],
                case=msgspec.json.decode(row["facts"], type=RecoveryCase),
                steps=self._steps(row["run"], row["node"]),
                outcome=row["outcome"] and RecoveryOutcome(row["outcome"]),
                detail=row["detail"],
                ended_at=row["ended_at"],
            )
            for row in self._sql.rows("recoveries", where, parameters, order_by="run, rowid")
        ]

    def _steps(self, run_id: int, node: str) -> tuple[RecoveryStep, ...]:
        rows = self._sql.query(
            "SELECT step FROM recovery_steps WHERE run = ? AND node = ? ORDER BY position",
            [run_id, node],
        )
        return tuple(msgspec.json.decode(step, type=RecoveryStep) for (step,) in rows)
