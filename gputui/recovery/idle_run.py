"""The run that checks idle nodes. It gives way to any job."""

import asyncio
import time

from msgspec.structs import replace

from gputui.actions.site import Site
from gputui.burnin.process import RunProcess
from gputui.core.check_results import CheckVerdict, RunPlan, node_verdicts
from gputui.core.recovery_records import AutoAct
from gputui.recovery import announcing
from gputui.recovery.idle_checks import RULE, idle_suite, is_idle, jobs_are_waiting

_POLL_S = 2


class IdleCheckProcess(RunProcess):
    def __init__(self, site: Site, run_id: int, plan: RunPlan) -> None:
        super().__init__(site, run_id, replace(plan, hold=True, release=False))

    async def _work(self) -> None:
        nodes, suite = list(self._run.nodes), idle_suite(self._site.config)
        self._runs.restart_suite(self._run_id, suite.name, suite.text, suite.progress(len(nodes)))
        listed = await self._site.require_scheduler().nodes()
        nodes = [name for name in nodes if is_idle(listed.get(name))]
        await self._holds.drain(nodes)
        nodes = sorted(await self._holds.still_held())
        self._runs.update(self._run_id, state="running", note="")
        async with asyncio.TaskGroup() as tasks:
            giving_way = tasks.create_task(self._give_way(nodes))
            await self._runner().run_steps(suite, nodes)
            giving_way.cancel()

    async def _give_way(self, nodes: list[str]) -> None:
        """A job may also have started on one of them just before it was held."""
        has_job = not set(nodes).isdisjoint(await self._holds.with_jobs())
        while not (has_job or await jobs_are_waiting(self._site)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._runs.update(self._run_id, cancelling=True)

    async def _conclude(self, cancelled: bool, unclean: set[str]) -> None:
        """Only a failure keeps a node out: it was in service, and nobody asked for this test."""
        run, store = self._run, self._site.store
        results = self._runs.results(run.id)
        await self._holds.write_verdicts(run, undoing=set(run.nodes) - unclean, routine=True)
        for node, verdict in node_verdicts(run, results).items():
            worst = next((r for r in results if (r.node, r.verdict) == (node, verdict)), None)
            why = f"{worst.step}: {worst.summary}" if worst else "it was not tested"
            if verdict is CheckVerdict.FAIL:
                store.automation.add(AutoAct(time.time(), node, "", RULE, "drain"))
                text = f"failed {run.suite} while idle, and stays drained: {why}"
            elif node in unclean and node in run.held:
                text = f"stays drained: run {run.id} could not be cleaned up there"
            elif cancelled:
                text = f"back in service: run {run.id} gave way before its end"
            elif verdict is CheckVerdict.PASS:
                text = f"passed {run.suite} while idle, and is back in service"
            else:
                text = f"back in service, though {run.suite} could not test it: {why}"
            stays = verdict is CheckVerdict.FAIL or (node in unclean and node in run.held)
            announcing.record(store, node, "check", text, attention=stays)
