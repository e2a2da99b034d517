"""The audit log: who did what to which node, and with what outcome."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from gputui.core.model import GPU_FLAG, AuditEntry, Outcome
from gputui.store.connection import Connection


class AuditLog:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def insert(self, entries: Sequence[AuditEntry]) -> list[int]:
        """Inside a write. Returns their ids."""
        return [self._sql.insert("audit", msgspec.structs.asdict(entry)) for entry in entries]

    def set_outcomes(self, outcomes: Mapping[int, tuple[Outcome, str]]) -> None:
        """Inside a write. Takes an outcome and its detail for each entry's id."""
        self._sql.db.executemany(
            "UPDATE audit SET outcome = ?, detail = ? WHERE id = ?",
            [(outcome, detail, entry_id) for entry_id, (outcome, detail) in outcomes.items()],
        )

    def newest(self, nodes: Collection[str] | None, limit: int) -> list[AuditEntry]:
        """The newest entries, oldest first."""
        rows = self._sql.rows(
            "audit",
            ":nodes IS NULL OR node IN (SELECT value FROM json_each(:nodes))",
            {"nodes": None if nodes is None else json.dumps(list(nodes))},
            order_by="id DESC",
            limit=limit,
        )
        return [_entry(row) for row in reversed(rows)]

    def between(self, since: float, until: float) -> list[AuditEntry]:
        """Oldest first."""
        rows = self._sql.rows("audit", "at BETWEEN ? AND ?", [since, until], order_by="id")
        return list(map(_entry, rows))

    def pending(self, action: str, node: str) -> dict[int, AuditEntry]:
        rows = self._sql.select(
            "SELECT * FROM audit WHERE outcome IN (?, ?) AND node = ? AND action = ? ORDER BY id",
            [Outcome.STARTED, Outcome.UNKNOWN, node, action],
        )
        return {row["id"]: _entry(row) for row in rows}

    def reset_at(self) -> dict[str, dict[int | None, float]]:
        """By node, when each GPU was last reset. The key None stands for every GPU."""
        times: dict[str, dict[int | None, float]] = {}
        for node, flags, at in self._sql.query(
            "SELECT node, overrides, max(at) FROM audit WHERE outcome = ? GROUP BY 1, 2 ORDER BY 3",
            [Outcome.RESET],
        ):
            gpus = [int(f.removeprefix(GPU_FLAG)) for f in json.loads(flags) if GPU_FLAG in f]
            for gpu in gpus or (None,):
                times.setdefault(node, {})[gpu] = at
        return times

    def open_drains(self) -> dict[str, AuditEntry]:
        """Each node's last drain, unless an undrain has followed it, or may have."""
        rows = self._sql.rows(
            "audit",
            "outcome = 'drained' AND id IN (SELECT max(id) FROM audit"
            " WHERE outcome IN ('drained', 'undrained', 'unchanged', 'unknown')"
            " AND (outcome = 'drained' OR action = 'undrain') GROUP BY node)",
            [],
        )
        return {row["node"]: _entry(row) for row in rows}

    def undrained_at(self) -> dict[str, float]:
        """When each node was last returned to service. The end of an idle check accepts nothing."""
        sql = "SELECT node, max(at) FROM audit WHERE outcome = ? AND action = 'undrain' GROUP BY 1"
        return dict(self._sql.query(sql, [Outcome.UNDRAINED]))

    def count_drains_and_undrains(self) -> int:
        sql = "SELECT count(*) FROM audit WHERE outcome IN (?, ?)"
        return int(self._sql.query(sql, [Outcome.DRAINED, Outcome.UNDRAINED])[0][0])


def _entry(row: dict[str, Any]) -> AuditEntry:
    return msgspec.convert(row | {"overrides": json.loads(row["overrides"])}, AuditEntry)
