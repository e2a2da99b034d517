"""The stored runs, read and summarised in a thread, so that drawing them costs little."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gputui.actions.site import Site
from gputui.burnin.reports.curves import plots
from gputui.burnin.reports.distributions import distributions
from gputui.burnin.reports.matrix import matrices
from gputui.core.check_results import (
    CheckResult,
    CheckVerdict,
    Run,
    RunRecord,
    node_verdicts,
    possible_changes,
    releasable,
)
from gputui.core.errors import GputuiError
from gputui.core.recovery_records import NodeRecovery

_RUNS_LISTED = 50
# A large live run is read less often than each tick: it may take this share of the time.
_READING_SHARE = 0.1


class Digest:
    def __init__(
        self,
        record: RunRecord,
        failed_before: Collection[str] = (),
        recoveries: Sequence[NodeRecovery] = (),
        requeue: bool = False,
    ) -> None:
        """`failed_before` are nodes that failed a check in another run, and have not passed it."""
        #: For a recovery: each node's steps, and whether it requeues their jobs.
        self.recoveries, self.requeue = recoveries, requeue
        self.record = record
        self.run = record.run
        self.results = {(result.node, result.step): result for result in record.results}
        self.verdicts = node_verdicts(record.run, record.results)
        self.releasable = [
            n for n in releasable(record.run, record.results) if n not in failed_before
        ]
        self.possible_changes = possible_changes(record.run, record.results)
        self.tally = Counter(self.verdicts.values())
        #: The earliest of its worst results so far, for each node that has any.
        self.worst: dict[str, CheckResult] = {}
        for result in sorted(record.results, key=lambda result: result.verdict.rank):
            self.worst.setdefault(result.node, result)
        self.nodes = sorted(record.run.nodes, key=self._urgency)
        self.matrices = matrices(record)
        self.plots = plots(record.results)
        self.distributions = sorted(
            distributions(record.results), key=lambda each: (not each.outliers, not each.varies)
        )

    @property
    def not_passed(self) -> list[str]:
        return [node for node, verdict in self.verdicts.items() if verdict is not CheckVerdict.PASS]

    def _urgency(self, node: str) -> int:
        return (self.worst[node].verdict if node in self.worst else CheckVerdict.PASS).rank


class RunLoader:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._digest: Digest | None = None
        self._reread_at = 0.0
        self.runs: list[Run] | None = None
        self.error = ""

    def digest(self, run_id: int | None) -> Digest | None:
        return self._digest if self._digest and self._digest.run.id == run_id else None

    async def refresh(self, run_id: int | None) -> None:
        try:
            self.runs, self._digest = await asyncio.to_thread(self._read, run_id)
            self.error = ""
        except GputuiError as error:
            self.error = str(error)

    def _read(self, run_id: int | None) -> tuple[list[Run], Digest | None]:
        store = self._site.store.runs
        runs, digest = store.recent(_RUNS_LISTED), self.digest(run_id)
        if run_id is not None and (digest is None or self._outdated(digest, store.get(run_id))):
            began = time.monotonic()
            digest = self._read_digest(run_id)
            self._reread_at = began + (time.monotonic() - began) / _READING_SHARE
        return runs, digest

    def _read_digest(self, run_id: int) -> Digest:
        store = self._site.store
        record = store.runs.record(run_id)
        if record.run.kind != "recovery":
            return Digest(record, store.runs.failed_checks(record.run.held))
        interrupted = record.run.state == "interrupted"
        recoveries = [
            replace(each, interrupted=interrupted and each.outcome is None)
            for each in store.recoveries.of_run(run_id)
        ]
        return Digest(record, (), recoveries, store.runs.status(run_id).plan.requeue)

    def _outdated(self, digest: Digest, run: Run) -> bool:
        if run.active and digest.run.active:
            return time.monotonic() >= self._reread_at
        if run != digest.run:
            return True
        # Another run may have passed or failed a check since.
        passed = releasable(run, digest.record.results)
        failed = self._site.store.runs.failed_checks(passed) if passed else {}
        return digest.releasable != [node for node in passed if node not in failed]


# Released names.
RunWatch = RunLoader
