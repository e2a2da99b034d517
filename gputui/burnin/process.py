"""The process of one run. It holds the run's lock, and keeps all its state in the store.

Run as `python -m gputui.burnin.process DATABASE RUN_ID`, with the lock's descriptor inherited.
"""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from gputui.actions.site import AUTO, Site, user_name
from gputui.burnin.holds import Holds
from gputui.burnin.remote_steps import RemoteSteps
from gputui.burnin.runner import Runner
from gputui.burnin.suites import Suite, parse_suite
from gputui.core import hostlist
from gputui.core.check_results import CheckVerdict, Run, RunPlan, node_verdicts
from gputui.core.config import Config
from gputui.core.errors import GputuiError
from gputui.fleet.collector import raise_open_files_limit
from gputui.store import run_locks
from gputui.store.database import DatabaseGoneError
from gputui.store.store import Store

_CANCEL_POLL_S = 0.3


class RunProcess:
    def __init__(self, site: Site, run_id: int, plan: RunPlan | None = None) -> None:
        """`plan` replaces the stored one."""
        self._site = site
        self._runs = site.store.runs
        self._run_id = run_id
        #: True if this process was started only to cancel a run whose own process died.
        stored, _, self._inherited = self._runs.status(run_id)
        self._plan = plan or stored
        self._lock_identity = run_locks.identity(site.database_path)
        self._holds = Holds(site, run_id)
        self._remote_steps = RemoteSteps(self._plan, site.config, site.ssh)

    async def run_to_end(self) -> None:
        with contextlib.closing(self._remote_steps):
            cancelled = self._inherited or await self._work_until_cancelled()
            unclean = await self._clean_nodes()
        notes = [_unclean_note(unclean)] if unclean else []
        if cancelled:
            self._runner().save_hardware_faults(self._suite)
        try:
            await self._conclude(cancelled, set(unclean))
        except GputuiError as error:
            notes.append(f"The held nodes' reasons were not updated. {error}")
        state = "cancelled" if cancelled else "finished"
        self._runs.update(self._run_id, state=state, note=" ".join(notes), ended_at=time.time())

    async def _conclude(self, cancelled: bool, unclean: set[str]) -> None:
        # A node that may still be under load is not undrained.
        undoing = set(self._run.nodes) - unclean if cancelled else ()
        await self._holds.write_verdicts(self._run, undoing=undoing)
        if self._plan.release and not cancelled:
            await self._holds.release(self._run)

    def _used_nodes(self) -> list[str]:
        """Those on which a step may have left files or processes."""
        return list(self._run.nodes)

    @property
    def _run(self) -> Run:
        return self._runs.get(self._run_id)

    @property
    def _suite(self) -> Suite:
        return parse_suite(self._run.suite, self._run.suite_text, self._site.config)

    async def _work_until_cancelled(self) -> bool:
        work = asyncio.create_task(self._work())
        while not (await asyncio.wait([work], timeout=_CANCEL_POLL_S))[0]:
            database = self._site.database_path
            has_lost_lock = run_locks.identity(database) != self._lock_identity
            # With its database gone, nobody could read this run's results or cancel it.
            is_cancelled = not database.exists() or self._runs.is_cancelling(self._run_id)
            if is_cancelled or has_lost_lock:
                work.cancel()
                await asyncio.wait([work])
                if is_cancelled:
                    return True
                # The run reads as interrupted now, so another process may resume it.
                raise GputuiError("Its lock file, beside the database, was deleted.")
        try:
            work.result()
        except DatabaseGoneError:  # a write noticed first, and the nodes still need cleaning
            return True
        return False

    async def _work(self) -> None:
        run, suite = self._run, self._suite
        nodes = list(run.nodes)
        if self._plan.hold:
            # A node that passed may be in service again, or drained by someone else. Leave it
            # alone.
            verdicts, held = (
                node_verdicts(run, self._runs.results(run.id)),
                await self._holds.still_held(),
            )
            nodes = [
                node for node in nodes if node in held or verdicts[node] is not CheckVerdict.PASS
            ]
            await self._holds.drain(nodes)
            if not self._plan.on_busy:
                await self._holds.wait_for_jobs(nodes)
        self._runs.update(run.id, state="running", note="")
        await self._runner().run_steps(suite, nodes)

    def _runner(self) -> Runner:
        site = self._site
        return Runner(self._run_id, site.store, site.config, self._remote_steps, self._occupied)

    async def _occupied(self) -> dict[str, str]:
        busy = [] if self._plan.on_busy else await self._holds.with_jobs()
        return dict.fromkeys(busy, "a job is running there; --on-busy runs it anyway")

    async def _clean_nodes(self) -> dict[str, str]:
        """Cleans up every node, and returns the error of each on which that failed."""
        nodes = self._used_nodes()
        owner = other_owner(self._run) if self._inherited else ""
        problems = await asyncio.gather(*(self._remote_steps.clean(n, owner) for n in nodes))
        return {node: why for node, why in zip(nodes, problems, strict=True) if why}

    carry_out = run_to_end  # its released name


def other_owner(run: Run) -> str:
    """The user whose account the run's steps use. Empty if that is this user."""
    owner = run.operator.removesuffix(AUTO)
    return "" if owner == user_name() else owner


def _unclean_note(unclean: dict[str, str]) -> str:
    names, why = hostlist.compress(unclean), next(iter(unclean.values()))
    return f"Not cleaned up: {names} ({why}). Any step there ends at its deadline."


def site_of_run(store: Store, run_id: int) -> Site:
    config = Config.model_validate(store.runs.status(run_id).plan.config, strict=False)
    ssh_config = config.fleet.ssh_config
    if ssh_config and not os.access(ssh_config, os.R_OK) and other_owner(store.runs.get(run_id)):
        # It is in the owner's home. A colleague reaches the nodes by their own ~/.ssh/config.
        fleet = config.fleet.model_copy(update={"ssh_config": None})
        config = config.model_copy(update={"fleet": fleet})
    return site_with(config, store.path)


def site_with(config: Config, database: Path) -> Site:
    store = config.store.model_copy(update={"path": database})
    return Site(config.model_copy(update={"store": store}))


@contextlib.contextmanager
def note_failure(store: Store, run_id: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        # Its lock ends with this process, and the run then reads as interrupted.
        store.runs.update(
            run_id, note=str(error) if isinstance(error, GputuiError) else repr(error)
        )


def main(database: Path, run_id: int) -> None:
    raise_open_files_limit()
    store = Store(database)
    with note_failure(store, run_id):
        asyncio.run(RunProcess(site_of_run(store, run_id), run_id).run_to_end())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
