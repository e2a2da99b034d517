"""What recorders share about automation: their acts, their modes and the breaker."""

import json
from collections.abc import Collection
from typing import get_args

import msgspec

from gputui.core.coverage import SHORTEST_GAP_S
from gputui.core.model import Outcome
from gputui.core.recovery_records import AutoAct, AutoState, BreakerTrip
from gputui.core.settings.recovery import AutoMode
from gputui.store.connection import Connection, Parameters


class AutomationStore:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def add(self, *acts: AutoAct) -> None:
        with self._sql.writing():
            for act in acts:
                self._sql.insert("auto_acts", msgspec.structs.asdict(act))

    def acts_since(self, since: float) -> list[AutoAct]:
        """Oldest first."""
        return self._acts("at >= ?", [since], None)

    def newest_acts(self, limit: int) -> list[AutoAct]:
        """Oldest first."""
        return self._acts("action != 'leave'", [], limit)

    def last_drained_or_undrained(self, nodes: Collection[str]) -> dict[str, float]:
        """By anyone. A burn-in's hold and an idle check's end are neither."""
        rows = self._sql.query(
            "SELECT node, max(at) FROM audit WHERE outcome IN (?, ?)"
            " AND action IN ('drain', 'undrain') AND node IN (SELECT value FROM json_each(?))"
            " GROUP BY node",
            [Outcome.DRAINED, Outcome.UNDRAINED, json.dumps(list(nodes))],
        )
        return dict(rows)

    def state(self, now: float) -> AutoState:
        running = self._sql.query(
            "SELECT mode FROM recorders JOIN auto_modes USING (host, pid) WHERE seen_at >= ?",
            [now - SHORTEST_GAP_S],
        )
        modes = [mode for mode in get_args(AutoMode) if (mode,) in running]
        trips = self._sql.query(
            "SELECT at, reason, reset_at FROM breaker_trips ORDER BY id DESC LIMIT 1"
        )
        return AutoState(modes[-1] if modes else None, BreakerTrip(*trips[0]) if trips else None)

    def set_mode(self, host: str, pid: int, mode: str) -> None:
        with self._sql.writing():
            self._sql.table("auto_modes").upsert({"host": host, "pid": pid, "mode": mode})

    def trip(self, reason: str, now: float) -> None:
        """Inside a write."""
        self._sql.insert("breaker_trips", {"at": now, "reason": reason})

    def reset(self, now: float) -> None:
        """Inside a write."""
        self._sql.db.execute("UPDATE breaker_trips SET reset_at = ? WHERE reset_at IS NULL", [now])

    def _acts(self, where: str, parameters: Parameters, limit: int | None) -> list[AutoAct]:
        rows = self._sql.rows("auto_acts", where, parameters, order_by="id DESC", limit=limit)
        return [msgspec.convert(row, AutoAct, strict=False) for row in reversed(rows)]
