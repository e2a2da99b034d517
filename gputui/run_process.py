"""The process of one run. It holds the run's lock, and keeps all its state in the store.

Run as `run_process.py DATABASE RUN_ID`, with the lock's descriptor inherited.
"""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

from gputui import hostlist
from gputui.burnin.runner import Runner
from gputui.burnin.stations import Stations
from gputui.burnin.suites import parse_suite
from gputui.config import Config, StoreSettings
from gputui.errors import GputuiError
from gputui.fleet.collector import raise_open_files_limit
from gputui.holds import Holds
from gputui.results import Run, Verdict, node_verdicts
from gputui.site import Site
from gputui.store.store import Store

_CANCEL_POLL_S = 0.3


class RunProcess:
    def __init__(self, site: Site, run_id: int) -> None:
        self._site = site
        self._runs = site.store.runs
        self._run_id = run_id
        self._plan = self._runs.standing(run_id).plan
        self._holds = Holds(site, run_id)
        self._stations = Stations(self._plan, site.config, site.ssh)

    async def carry_out(self) -> None:
        with contextlib.closing(self._stations):
            cancelled = self._runs.is_cancelling(self._run_id) or await self._work_until_cancelled()
            notes = await self._clean_nodes()
        try:
            await self._holds.settle(self._run, cancelled=cancelled)
            if self._plan.release and not cancelled:
                await self._holds.release(self._run)
        except GputuiError as error:
            notes.append(f"The held nodes' reasons were not updated. {error}")
        state = "cancelled" if cancelled else "finished"
        self._runs.update(self._run_id, state=state, note=" ".join(notes), ended_at=time.time())

    @property
    def _run(self) -> Run:
        return self._runs.get(self._run_id)

    async def _work_until_cancelled(self) -> bool:
        work = asyncio.create_task(self._work())
        while not (await asyncio.wait([work], timeout=_CANCEL_POLL_S))[0]:
            # With its database gone, nobody could read this run's results or cancel it.
            if not self._site.database_path.exists() or self._runs.is_cancelling(self._run_id):
                work.cancel()
                await asyncio.wait([work])
                return True
        work.result()
        return False

    async def _work(self) -> None:
        run, site = self._run, self._site
        suite = parse_suite(run.suite, run.suite_text, site.config)
        verdicts = node_verdicts(run, self._runs.results(run.id))
        # On a retry, a node that passed and was released is back at work, and is left alone.
        released = self._runs.taken_from_service(run.id) - set(run.held)
        nodes = [n for n in run.nodes if not (n in released and verdicts[n] is Verdict.PASS)]
        if self._plan.hold:
            await self._holds.take(nodes)
            if not self._plan.on_busy:
                await self._holds.wait_for_jobs(nodes)
        self._runs.update(run.id, state="running", note="")
        runner = Runner(run.id, site.store, site.config, self._stations, self._occupied)
        await runner.take(suite, nodes)

    async def _occupied(self) -> dict[str, str]:
        busy = [] if self._plan.on_busy else await self._holds.with_jobs()
        return dict.fromkeys(busy, "a job is running there; --on-busy runs it all the same")

    async def _clean_nodes(self) -> list[str]:
        nodes = self._run.nodes
        problems = await asyncio.gather(*map(self._stations.clean, nodes))
        if unclean := [node for node, problem in zip(nodes, problems, strict=True) if problem]:
            names, why = hostlist.compress(unclean), next(filter(None, problems))
            return [f"Not cleaned up: {names} ({why}). Any step there ends at its deadline."]
        return []


def site_of_run(store: Store, run_id: int) -> Site:
    config = Config.model_validate(store.runs.standing(run_id).plan.config, strict=False)
    return Site(config.model_copy(update={"store": StoreSettings(path=store.path)}))


def main(database: Path, run_id: int) -> None:
    raise_open_files_limit()
    store = Store(database)
    try:
        asyncio.run(RunProcess(site_of_run(store, run_id), run_id).carry_out())
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        # Its lock ends with this process, and the run then reads as interrupted.
        store.runs.update(
            run_id, note=str(error) if isinstance(error, GputuiError) else repr(error)
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
