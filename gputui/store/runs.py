"""Every query about runs: their steps, executions, results and pairs."""

import json
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gputui.core import hostlist
from gputui.core.check_results import (
    PROBE_STEP,
    BlamedPart,
    CheckResult,
    DatedResult,
    Execution,
    Measurement,
    Pair,
    Run,
    RunPlan,
    RunRecord,
    StepProgress,
)
from gputui.core.errors import GputuiError, InputError
from gputui.core.telemetry import GpuIdentity
from gputui.store import run_locks
from gputui.store.connection import Connection

_LIVE = "state IN ('waiting', 'running')"
_KIND = "coalesce(json_extract(plan, '$.kind'), 'burn-in')"
_OUTPUTS_SHOWN = 50
_SET_AT_START = ("state", "target", "suite", "suite_text", "fleet", "operator", "started_at")
_decode_result = msgspec.json.Decoder(CheckResult).decode
_decode_gpus = msgspec.json.Decoder(tuple[GpuIdentity, ...]).decode


class RunStatus(NamedTuple):
    """What a run's process needs in order to start or resume."""

    plan: RunPlan
    attempt: int
    cancelling: bool


class ExecutionKey(NamedTuple):
    run: int
    step: str
    node: str
    attempt: int
    key: str


class RunStore:
    def __init__(self, connection: Connection) -> None:
        self._sql = connection

    def create(self, run: Run, plan: RunPlan) -> int:
        with self._sql.writing():
            self.refuse_shared_nodes(run.nodes)
            columns = {name: getattr(run, name) for name in _SET_AT_START}
            run_id = self._sql.insert("runs", columns | {"plan": _json(plan)})
            self._sql.table("run_nodes").insert_all(
                {"run": run_id, "position": position, "node": node}
                for position, node in enumerate(run.nodes)
            )
            self._insert_steps(run_id, run.steps)
        return run_id

    def restart_suite(
        self, run_id: int, name: str, text: str, steps: Sequence[StepProgress]
    ) -> None:
        """A new attempt, for more of the run's nodes. A step's stored results are kept."""
        with self._sql.writing() as db:
            db.execute(
                "UPDATE runs SET attempt = attempt + 1, suite = ?, suite_text = ? WHERE id = ?",
                [name, text, run_id],
            )
            self._sql.table("run_steps").delete_where("run = ?", [run_id])
            self._insert_steps(run_id, steps)

    def _insert_steps(self, run_id: int, steps: Sequence[StepProgress]) -> None:
        self._sql.table("run_steps").insert_all(
            {
                "run": run_id,
                "position": position,
                "step": step.name,
                "check_name": step.check,
                "expected_s": step.expected_s,
            }
            for position, step in enumerate(steps)
        )

    def add_finished(
        self,
        run: Run,
        plan: RunPlan,
        results: Sequence[CheckResult],
        gpus: Mapping[str, tuple[GpuIdentity, ...]],
        ended_at: float,
    ) -> None:
        """Stores a finished run of one step, with its original times."""
        run_id, step = self.create(run, plan), run.steps[0].name
        self.set_gpus(run_id, gpus)
        self.add_results(run_id, step, results, ends_step=True)
        self.update_step(run_id, step, started_at=run.started_at, ended_at=ended_at)
        with self._sql.writing() as db:
            db.execute("UPDATE results SET at = ? WHERE run = ?", [ended_at, run_id])
            self._sql.update("runs", {"ended_at": ended_at}, id=run_id)

    def reopen(self, run_id: int, *, retry: bool) -> None:
        """Sets a run to waiting. With `retry`, whatever did not pass will run again."""
        nodes = self.get(run_id).nodes
        with self._sql.writing() as db:
            self.refuse_shared_nodes(nodes, but_for=run_id)
            if retry:
                self._forget_what_did_not_pass(run_id, len(nodes))
            # An ended run has no processes left to reattach to, so this is a new attempt.
            if db.execute(
                f"UPDATE runs SET attempt = attempt + 1 WHERE id = ? AND NOT {_LIVE}", [run_id]
            ).rowcount:
                db.execute(
                    "UPDATE run_steps SET started_at = NULL, fraction = NULL"
                    " WHERE run = ? AND ended_at IS NULL",
                    [run_id],
                )
            self._sql.update(
                "runs",
                {"state": "waiting", "note": "", "cancelling": False, "ended_at": None},
                id=run_id,
            )

    def update(self, run_id: int, **columns: object) -> None:
        with self._sql.writing():
            self._sql.update("runs", columns, id=run_id)

    def update_step(self, run_id: int, step: str, **columns: object) -> None:
        with self._sql.writing():
            self._sql.update("run_steps", columns, run=run_id, step=step)

    def update_nodes(self, run_id: int, nodes: Collection[str], **columns: object) -> None:
        with self._sql.writing():
            rows = ({"run": run_id, "node": node, **columns} for node in nodes)
            self._sql.table("run_nodes").upsert_all(rows)

    def set_gpus(self, run_id: int, gpus: Mapping[str, tuple[GpuIdentity, ...]]) -> None:
        with self._sql.writing() as db:
            db.executemany(
                "UPDATE run_nodes SET gpus = ? WHERE run = ? AND node = ?",
                [(_json(identities), run_id, node) for node, identities in gpus.items()],
            )

    def add_results(
        self, run_id: int, step: str, results: Sequence[CheckResult], *, ends_step: bool
    ) -> None:
        with self._sql.writing():
            self._sql.table("results").upsert_all(
                {
                    "run": run_id,
                    "step": step,
                    "node": result.node,
                    "check_name": result.check,
                    "verdict": result.verdict,
                    "at": time.time(),
                    "result": _json(result),
                }
                for result in results
            )
            column = "ended_at" if ends_step else "started_at"
            self._sql.update("run_steps", {column: time.time()}, run=run_id, step=step)

    def add_pairs(self, run_id: int, step: str, pairs: Sequence[Pair]) -> None:
        with self._sql.writing() as db:
            db.executemany(
                "INSERT OR REPLACE INTO pairs (run, step, first, second, busbw_gbs)"
                " VALUES (?, ?, ?, ?, ?)",
                [(run_id, step, *sorted((p.first, p.second)), p.busbw_gbs) for p in pairs],
            )

    def add_execution(self, key: ExecutionKey, execution: Execution) -> None:
        packed = zlib.compress(msgspec.json.encode(execution))
        with self._sql.writing() as db:
            db.execute(
                "INSERT OR IGNORE INTO executions (run, step, node, attempt, key, ok, execution)"
                " VALUES (:run, :step, :node, :attempt, :key, :ok, :execution)",
                key._asdict() | {"ok": execution.ok, "execution": packed},
            )

    def execution(self, key: ExecutionKey) -> Execution | None:
        where = "run = :run AND step = :step AND node = :node AND attempt = :attempt AND key = :key"
        rows = self._sql.rows("executions", where, key._asdict())
        return _unpacked(rows[0]["execution"]) if rows else None

    def hardware_faults(self, run_id: int, step: str, attempt: int) -> dict[str, list[BlamedPart]]:
        """The parts of each node that a step's executions have blamed so far."""
        rows = self._sql.query(
            "SELECT node, execution FROM executions WHERE run = ? AND step = ? AND attempt = ?"
            " ORDER BY id",
            [run_id, step, attempt],
        )
        parts: defaultdict[str, dict[object, BlamedPart]] = defaultdict(dict)
        for node, packed in rows:
            for fault in _unpacked(packed).faults:
                parts[node].setdefault((fault.component, fault.gpu, fault.device), fault)
        return {node: list(faults.values()) for node, faults in parts.items()}

    def failed_since(self, at: float) -> set[str]:
        """The nodes that have failed a check since then, and not passed it again."""
        rows = self._sql.query(
            "SELECT node FROM incidents"
            " WHERE ended_at IS NULL AND rule LIKE 'check-%' AND last_seen_at > ?",
            [at],
        )
        return {node for (node,) in rows}

    def failed_checks(self, nodes: Collection[str]) -> dict[str, list[str]]:
        """Of these nodes, those with a failed check, and the names of the checks.

        A failure counts until the node passes that same check, or until somebody undrains the node
        or dismisses the fault. A run's own undrain does not end it.
        """
        return failed_checks(self._sql, nodes)

    def status(self, run_id: int) -> RunStatus:
        [row] = self._sql.rows("runs", "id = ?", [run_id], columns=RunStatus._fields)
        plan = msgspec.json.decode(row["plan"], type=RunPlan)
        return RunStatus(plan, row["attempt"], bool(row["cancelling"]))

    def is_cancelling(self, run_id: int) -> bool:
        return bool(self._sql.query("SELECT cancelling FROM runs WHERE id = ?", [run_id])[0][0])

    def taken_from_service(self, run_id: int) -> set[str]:
        rows = self._sql.query(
            "SELECT node FROM run_nodes WHERE run = ? AND was_in_service", [run_id]
        )
        return {node for (node,) in rows}

    def unfinished(self) -> list[Run]:
        """Those that are active or interrupted."""
        return [
            self.get(run_id) for (run_id,) in self._sql.query(f"SELECT id FROM runs WHERE {_LIVE}")
        ]

    def last_of_kind(self, kind: str) -> Run | None:
        rows = self._sql.query(
            f"SELECT id FROM runs WHERE {_KIND} = ? ORDER BY id DESC LIMIT 1", [kind]
        )
        return self.get(rows[0][0]) if rows else None

    def last_tested_at(self) -> dict[str, float]:
        """When each node last finished a suite. A single check holds no node, and is not one."""
        rows = self._sql.query(
            "SELECT node, max(ended_at) FROM runs JOIN results ON results.run = id"
            f" WHERE state = 'finished' AND (json_extract(plan, '$.hold') OR {_KIND} = 'recovery')"
            " GROUP BY node"
        )
        return dict(rows)

    def recent(self, limit: int) -> list[Run]:
        rows = self._sql.query("SELECT id FROM runs ORDER BY id DESC LIMIT ?", [limit])
        return [self.get(run_id) for (run_id,) in rows]

    def get(self, run_id: int) -> Run:
        # Check the lock first: a process writes its last state and then unlocks.
        alive = 0 < run_id < 2**62 and run_locks.is_held(self._sql.path, run_id)
        columns = (*_SET_AT_START, "note", "ended_at", f"{_KIND} AS kind")
        rows = self._sql.rows("runs", "id = ?", [min(run_id, 2**62)], columns=columns)
        if not rows:
            raise InputError(f"There is no run {run_id}. `gputui burnin list` shows the runs.")
        [row] = rows
        if row["state"] in ("waiting", "running") and not alive:
            row["state"] = "interrupted"
        nodes = self._sql.query(
            "SELECT node, held FROM run_nodes WHERE run = ? ORDER BY position", [run_id]
        )
        steps = self._sql.select(
            'SELECT step AS name, check_name AS "check", expected_s, started_at, ended_at, fraction'
            " FROM run_steps WHERE run = ? ORDER BY position",
            [run_id],
        )
        return Run(
            id=run_id,
            nodes=tuple(node for node, _ in nodes),
            held=tuple(node for node, held in nodes if held),
            steps=tuple(StepProgress(**step) for step in steps),
            **row,
        )

    def results(self, run_id: int) -> list[CheckResult]:
        rows = self._sql.query(
            "SELECT result FROM results JOIN run_steps USING (run, step)"
            " JOIN run_nodes USING (run, node) WHERE run = ?"
            " ORDER BY run_steps.position, run_nodes.position",
            [run_id],
        )
        return [_decode_result(result) for (result,) in rows]

    def results_on(self, nodes: Collection[str]) -> list[DatedResult]:
        """From every run, oldest first."""
        rows = self._sql.rows(
            "results",
            "node IN (SELECT value FROM json_each(?))",
            [json.dumps(list(nodes))],
            order_by="at",
        )
        return [DatedResult(row["run"], row["at"], _decode_result(row["result"])) for row in rows]

    def latest(self, checks: Collection[str]) -> list[Measurement]:
        """Each node's last pass or fail in each of these checks, oldest first."""
        rows = self._sql.select(
            "SELECT run, max(at) AS at, result, gpus FROM results JOIN run_nodes USING (run, node)"
            " WHERE check_name IN (SELECT value FROM json_each(?)) AND verdict IN ('pass', 'fail')"
            " GROUP BY node, check_name ORDER BY 2",
            [json.dumps(list(checks))],
        )
        return [
            Measurement(
                row["run"], row["at"], _decode_result(row["result"]), _decode_gpus(row["gpus"])
            )
            for row in rows
        ]

    def pairs(self, run_id: int) -> dict[str, list[Pair]]:
        pairs = defaultdict(list)
        rows = self._sql.query(
            "SELECT step, first, second, busbw_gbs FROM pairs WHERE run = ?", [run_id]
        )
        for step, *pair in rows:
            pairs[step].append(Pair(*pair))
        return dict(pairs)

    def record(self, run_id: int) -> RunRecord:
        run = self.get(run_id)
        rows = self._sql.query("SELECT node, gpus FROM run_nodes WHERE run = ?", [run_id])
        gpus = {node: _decode_gpus(text) for node, text in rows}
        probes = self._sql.query(
            "SELECT node, execution FROM executions WHERE run = ? AND step = ? AND ok ORDER BY id",
            [run_id, PROBE_STEP],
        )
        hardware = {node: found for node, packed in probes if (found := _unpacked(packed).hardware)}
        return RunRecord(run, self.results(run_id), self.pairs(run_id), gpus, hardware)

    def output(self, run_id: int, step: str, node: str) -> str:
        """What the step's commands printed on a node. If there are very many, failures go first."""
        rows = self._sql.rows(
            "executions",
            "run = ? AND step = ? AND node = ?",
            [run_id, step, node],
            order_by="attempt DESC, ok, id DESC",
            limit=_OUTPUTS_SHOWN,
        )
        return "\n".join(
            _transcript(row["attempt"], row["key"], _unpacked(row["execution"]))
            for row in sorted(rows, key=lambda row: row["id"])
        )

    def _forget_what_did_not_pass(self, run_id: int, nodes: int) -> None:
        for statement in (
            # Otherwise cancelling the retry would put a node that failed back in service.
            "UPDATE run_nodes SET was_in_service = 0 WHERE run = :run"
            " AND node IN (SELECT node FROM results WHERE run = :run AND verdict = 'fail')",
            "DELETE FROM results WHERE run = :run AND verdict != 'pass'",
            "UPDATE run_steps SET ended_at = NULL WHERE run = :run AND :nodes >"
            " (SELECT count(*) FROM results WHERE run = :run AND results.step = run_steps.step)",
        ):
            self._sql.db.execute(statement, {"run": run_id, "nodes": nodes})

    def refuse_shared_nodes(self, nodes: Collection[str], but_for: int = 0) -> None:
        rows = self._sql.query(
            f"SELECT run, node FROM run_nodes JOIN runs ON runs.id = run WHERE {_LIVE}"
            " AND run != ? AND node IN (SELECT value FROM json_each(?)) ORDER BY run",
            [but_for, json.dumps(list(nodes))],
        )
        if rows:
            other = rows[0][0]
            shared = hostlist.compress(node for run, node in rows if run == other)
            raise GputuiError(
                f"Run {other} has {shared} already. Let it finish, or end it with "
                f"`gputui burnin cancel {other}`."
            )

    # Released names.
    witnessed = hardware_faults
    standing = status
    note_gpus = set_gpus


def failed_checks(
    sql: Connection, nodes: Collection[str], before: float = float("inf")
) -> dict[str, list[str]]:
    rows = sql.query(
        "SELECT DISTINCT node, rule FROM incidents"
        " WHERE ended_at IS NULL AND rule LIKE 'check-%' AND source = 'live' AND NOT dismissed"
        " AND node IN (SELECT value FROM json_each(?)) AND started_at < ?"
        " AND NOT EXISTS (SELECT 1 FROM audit WHERE audit.node = incidents.node"
        "   AND action = 'undrain' AND outcome IN ('undrained', 'unchanged')"
        "   AND at > last_seen_at AND reason NOT GLOB 'burn-in [0-9]* cancelled')"
        " ORDER BY rule",
        [json.dumps(list(nodes)), before],
    )
    checks = defaultdict(list)
    for node, rule in rows:
        checks[node].append(rule.removeprefix("check-"))
    return dict(checks)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _unpacked(packed: bytes) -> Execution:
    return msgspec.json.decode(zlib.decompress(packed), type=Execution)


def _transcript(attempt: int, key: str, execution: Execution) -> str:
    ending = f"status {execution.status}" if execution.ended == "exited" else execution.detail
    heading = f"── {key}, attempt {attempt}: {ending}, {execution.seconds:.0f} s"
    return "\n".join(
        filter(None, [heading, execution.output.rstrip(), *map(_json, execution.records)])
    )


# Released names.
Standing = RunStatus
