"""Drains a run's nodes in the scheduler, and undrains them when they are released."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence

from gputui.actions.drain import Hold
from gputui.actions.drain_policy import held_by, hold_reason
from gputui.actions.site import Site
from gputui.actions.undrain import EndRoutineCheck, Undrain
from gputui.core import hostlist
from gputui.core.check_results import CheckResult, CheckVerdict, Run, node_verdicts, releasable
from gputui.core.errors import GputuiError
from gputui.core.model import Outcome, Result, SchedulerNode
from gputui.core.repair_state import steps_after_failed_checks
from gputui.fleet.schedulers.protocol import Evictor, Scheduler, SchedulerError

_POLL_S = 5


def has_job(node: SchedulerNode) -> bool:
    """Whether a job is running there. A dead node can list a job for ever."""
    return node.busy and _is_alive(node)


def _is_alive(node: SchedulerNode) -> bool:
    return node.state != "down" and "not_responding" not in node.flags


async def _with_paused_jobs(scheduler: Scheduler, listed: Mapping[str, SchedulerNode]) -> set[str]:
    """A suspended job keeps its GPUs' memory and may resume, yet its node reads as idle."""
    if isinstance(scheduler, Evictor):  # a pod cannot be suspended
        return set()
    paused = (job for job in await scheduler.jobs() if job.state in ("suspended", "stopped"))
    return {n for job in paused for n in job.nodes if n in listed and _is_alive(listed[n])}


def hold_status(
    node: str,
    verdict: CheckVerdict,
    results: Collection[CheckResult],
    failed_checks: Sequence[str] = (),
) -> str:
    """The text after "burn-in N" in a held node's drain reason."""
    if failed_checks and verdict is not CheckVerdict.FAIL:
        return f"failed: {', '.join(failed_checks)}: in another run, and not passed since"
    if verdict is CheckVerdict.PASS:
        return "passed, awaiting release"
    relevant = next((r for r in results if r.node == node and r.verdict is verdict), None)
    word = "failed" if verdict is CheckVerdict.FAIL else "incomplete"
    return f"{word}: {relevant.step}: {relevant.summary}" if relevant else word


class Holds:
    def __init__(self, site: Site, run_id: int) -> None:
        self._scheduler = site.scheduler
        self._site = site
        self._runs = site.store.runs
        self._run_id = run_id
        self._poll_s = min(_POLL_S, site.config.scheduler.poll_s)

    async def drain(self, nodes: Collection[str]) -> None:
        if self._scheduler is None:
            return
        listed = await self._scheduler.nodes()
        serving = [name for name in nodes if name in listed and not listed[name].taken_out]
        self._runs.update_nodes(self._run_id, serving, was_in_service=True)
        await self._hold(dict.fromkeys(nodes, "in progress"))

    take = drain  # its released name

    async def still_held(self) -> set[str]:
        listed = await self._scheduler.nodes() if self._scheduler else {}
        return {name for name, node in listed.items() if held_by(node) == self._run_id}

    async def wait_for_jobs(self, nodes: Collection[str]) -> None:
        while self._scheduler is not None:
            try:
                listed = await self._scheduler.nodes()
                busy = [name for name in nodes if name in listed and has_job(listed[name])]
                if not busy:  # the job list is costly, so it is read last
                    busy = sorted(await _with_paused_jobs(self._scheduler, listed) & set(nodes))
                if not busy:
                    return
                note = f"waiting for the jobs on {hostlist.compress(busy)} to end"
            except SchedulerError as error:
                note = f"waiting: {error.cause}"
            self._runs.update(self._run_id, note=note)
            await asyncio.sleep(self._poll_s)

    async def with_jobs(self) -> list[str]:
        if self._scheduler is None:
            return []
        busy: set[str] = set()
        with contextlib.suppress(SchedulerError):  # each step still looks for GPU processes itself
            listed = await self._scheduler.nodes()
            busy = {name for name, node in listed.items() if has_job(node)}
            busy |= await _with_paused_jobs(self._scheduler, listed)
        return sorted(busy)

    async def write_verdicts(
        self, run: Run, *, undoing: Collection[str], routine: bool = False
    ) -> None:
        """Writes each held node's verdict as its drain reason.

        Nodes in `undoing` are undrained instead, if they were in service before and have not
        failed. `routine` is for a check that nobody asked for.
        """
        results = self._runs.results(run.id)
        verdicts = node_verdicts(run, results)
        not_failed = {node for node in undoing if verdicts[node] is not CheckVerdict.FAIL}
        undone = not_failed & set(run.held) & self._runs.taken_from_service(run.id)
        await self._undrain(undone, "ended" if routine else "cancelled", routine=routine)
        if held := self._runs.get(run.id).held:
            assert self._scheduler is not None
            listed = await self._scheduler.nodes()
            # A node that an operator undrained meanwhile is drained again only if it failed.
            ours = [
                n
                for n in held
                if verdicts[n] is CheckVerdict.FAIL
                or (n in listed and held_by(listed[n]) == run.id)
            ]
            self._runs.update_nodes(run.id, set(held) - set(ours), held=False)
            failed = self._runs.failed_checks(ours)
            await self._hold(
                {n: hold_status(n, verdicts[n], results, failed.get(n, ())) for n in ours}
            )

    settle = write_verdicts  # its released name

    async def release(self, run: Run) -> list[Result]:
        passed = releasable(run, self._runs.results(run.id))
        failed = self._runs.failed_checks(passed)
        refusals = [
            Result(node, Outcome.REFUSED, steps_after_failed_checks(node, checks))
            for node, checks in failed.items()
        ]
        return [*await self._undrain([n for n in passed if n not in failed], "passed"), *refusals]

    async def _hold(self, statuses: Mapping[str, str]) -> None:
        reasons = {node: hold_reason(self._run_id, words) for node, words in statuses.items()}
        results = await Hold(self._site, reasons).apply()
        for held in (True, False):
            names = [r.name for r in results if (r.outcome is not Outcome.UNCHANGED) == held]
            self._runs.update_nodes(self._run_id, names, held=held)
        for result in results:
            if result.outcome not in (Outcome.DRAINED, Outcome.UNCHANGED):
                raise GputuiError(f"Cannot keep jobs off {result.name}: {result.detail}")

    async def _undrain(
        self, nodes: Collection[str], why: str, *, routine: bool = False
    ) -> list[Result]:
        if not nodes or self._scheduler is None:
            return []
        listed = await self._scheduler.nodes()
        ours = [name for name in nodes if name in listed and held_by(listed[name]) == self._run_id]
        reason = hold_reason(self._run_id, why)
        undrain = (EndRoutineCheck if routine else Undrain)(self._site, ours, reason=reason)
        undrain.shown = listed
        results = await undrain.apply()
        results += [
            Result(name, Outcome.UNCHANGED, "this run no longer holds it")
            for name in nodes
            if name not in ours
        ]
        freed = [r.name for r in results if r.outcome in (Outcome.UNDRAINED, Outcome.UNCHANGED)]
        self._runs.update_nodes(self._run_id, [*freed, *undrain.still_out], held=False)
        return results


# Released names.
standing_of = hold_status
