"""The process of a recovery or of an idle node's check.

Run as `python -m gputui.recovery.process DATABASE RUN_ID`, with the run's lock inherited. Its
config comes on stdin from whoever starts it. The database says where a run has got to, and never
what to run.
"""

import asyncio
import json
import sys
from pathlib import Path

from msgspec.structs import replace

from gputui.actions.reset import lift_reset_pause
from gputui.actions.site import Site, is_unattended
from gputui.burnin.process import RunProcess, note_failure, site_with
from gputui.burnin.suites import load_suite
from gputui.core.check_results import CheckVerdict, RunPlan, node_verdicts
from gputui.core.config import Config
from gputui.core.errors import GputuiError
from gputui.core.recovery_records import NodeRecovery, RecoveryOutcome, StepName, StepState
from gputui.fleet.collector import raise_open_files_limit
from gputui.recovery.chain import Ending
from gputui.recovery.idle_run import IdleCheckProcess
from gputui.recovery.steps import NodeSteps, StepResult


class RecoveryProcess(RunProcess):
    def __init__(self, site: Site, run_id: int, plan: RunPlan) -> None:
        super().__init__(site, run_id, replace(plan, hold=False, release=False))
        self._awaiting_suite: set[str] = set()
        self._suite_lock = asyncio.Lock()

    async def _work(self) -> None:
        self._runs.update(self._run_id, state="running", note="")
        async with asyncio.TaskGroup() as tasks:
            for recovery in self._unfinished():
                tasks.create_task(self._steps_of(recovery).run_to_end())

    async def _conclude(self, cancelled: bool, unclean: set[str]) -> None:
        for recovery in self._unfinished():
            await lift_reset_pause(self._site, [recovery.node])
            ending = Ending(RecoveryOutcome.FAILED, "it was cancelled, and stays drained")
            await self._steps_of(recovery).end(ending)

    def _used_nodes(self) -> list[str]:
        recoveries = self._site.store.recoveries.of_run(self._run_id)
        return [r.node for r in recoveries if any(s.name is StepName.CHECK for s in r.steps)]

    def _unfinished(self) -> list[NodeRecovery]:
        recoveries = self._site.store.recoveries.of_run(self._run_id)
        return [r for r in recoveries if r.outcome is None and r.node in self._plan.hosts]

    def _steps_of(self, recovery: NodeRecovery) -> NodeSteps:
        host = self._plan.hosts[recovery.node]
        return NodeSteps(self._site, recovery, host, self._plan.requeue, self._run_suite)

    async def _run_suite(self, node: str) -> StepResult:
        """The nodes that are ready go through it together, so none waits for another's jobs."""
        suite = load_suite(self._site.config.recovery.suite, self._site.config)
        self._awaiting_suite.add(node)
        async with self._suite_lock:
            if node in self._awaiting_suite:
                batch, self._awaiting_suite = sorted(self._awaiting_suite), set()
                await asyncio.gather(*map(self._remote_steps.clean, batch))  # after a kill -9
                steps = suite.progress(len(batch))
                self._runs.restart_suite(self._run_id, suite.name, suite.text, steps)
                await self._runner().run_steps(suite, batch)
            results = [r for r in self._runs.results(self._run_id) if r.node == node]
            verdict = node_verdicts(self._run, results)[node]
        if verdict is CheckVerdict.PASS:
            return StepState.DONE, f"passed {suite.name}"
        why = next((f"{r.step}: {r.summary}" for r in results if r.verdict is verdict), "")
        if verdict is CheckVerdict.FAIL:
            return StepState.FAULTY, f"failed {suite.name}: {why}"
        again = f"`gputui recover {node}` tests it again."
        return StepState.UNKNOWN, f"{suite.name} could not test it: {why.rstrip('.')}. {again}"


async def _run(site: Site, run_id: int) -> None:
    plan = site.store.runs.status(run_id).plan
    if is_unattended.get():
        fleet, nodes = await site.hosts(), site.store.runs.get(run_id).nodes
        if strangers := [node for node in nodes if node not in fleet]:
            raise GputuiError(f"{strangers[0]} is not in the recorder's fleet. Cancel this run.")
        plan = replace(plan, hosts={n: fleet[n] for n in nodes}, requeue=site.config.auto.requeue)
    process = RecoveryProcess if plan.kind == "recovery" else IdleCheckProcess
    await process(site, run_id, replace(plan, on_busy=False)).run_to_end()


def main(database: Path, run_id: int) -> None:
    raise_open_files_limit()
    given = json.load(sys.stdin)
    is_unattended.set(given["unattended"])
    site = site_with(Config.model_validate(given["config"], strict=False), database)
    with note_failure(site.store, run_id):
        asyncio.run(_run(site, run_id))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
