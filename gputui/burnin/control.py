"""Starts, resumes, cancels and releases runs, for both the UI and the commands."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gputui.actions.drain_policy import plan_hold
from gputui.actions.site import Site, is_unattended, operator_name
from gputui.burnin.holds import Holds, has_job
from gputui.burnin.process import other_owner, site_of_run
from gputui.burnin.readiness import Answers, Problem, ask_nodes, problems
from gputui.burnin.suites import Suite, estimate
from gputui.core import hostlist
from gputui.core.check_results import (
    CheckVerdict,
    Run,
    RunKind,
    RunPlan,
    StepProgress,
    node_verdicts,
)
from gputui.core.config import Config
from gputui.core.errors import GputuiError, InputError, did_you_mean
from gputui.core.model import AuditEntry, Outcome, Result, SchedulerNode
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.store import run_locks

_EXIT_WITHIN_S = 30
_POLL_S = 0.2
# The time to probe the nodes, before the first step.
_PROBE_S = 10


@dataclass(frozen=True)
class Proposal:
    """A run that could start, for the operator to confirm."""

    target: str
    hosts: dict[str, str]
    suite: Suite
    steps: tuple[StepProgress, ...]
    notes: list[str]
    hold: bool
    on_busy: bool
    #: The nodes on which the scheduler has a job.
    with_jobs: frozenset[str] = frozenset()

    @property
    def nodes(self) -> list[str]:
        return list(self.hosts)

    @property
    def expected_s(self) -> float:
        return _PROBE_S + sum(step.expected_s for step in self.steps)

    @property
    def takes(self) -> str:
        return estimate(self.expected_s)


class RunControl:
    def __init__(self, site: Site) -> None:
        site.refuse_if_read_only()
        self._operator = operator_name()
        self._site = site
        self._runs = site.store.runs

    async def propose(
        self, target: str, suite: Suite, hold: bool = True, on_busy: bool = False
    ) -> Proposal:
        """Validates the request, before any node is touched."""
        config = self._site.config
        nodes = config.nodes_named(target)
        listed = await self._listed(needed=hold)
        self._refuse_mistyped_tranche(target, listed)
        _ = self._site.ssh  # this raises if ssh_config cannot be read
        self._runs.refuse_shared_nodes(nodes)
        if paused := sorted(self._site.store.operator_state().pauses.keys() & set(nodes)):
            names = hostlist.compress(paused)
            raise GputuiError(
                f"{names}: paused, so its GPUs cannot be read. Run `gputui unpause {names}`."
            )
        by = config.fleet.connect_by
        return Proposal(
            target=target,
            hosts={name: getattr(listed.get(name), by, None) or name for name in nodes},
            suite=suite,
            steps=suite.progress(len(nodes)),
            notes=_notes(nodes, listed, hold, on_busy, any(s.check.loads for s in suite.steps)),
            hold=hold and bool(listed),
            on_busy=on_busy,
            with_jobs=frozenset(n for n in nodes if n in listed and has_job(listed[n])),
        )

    async def ask_nodes(self, proposal: Proposal, *, for_any_suite: bool = False) -> Answers:
        """The pre-flight's probe. It changes nothing, and may run beside a job."""
        site = self._site
        torch = for_any_suite or any(step.check.needs_torch for step in proposal.suite.steps)
        return await ask_nodes(
            proposal.hosts, proposal.with_jobs, site.config, site.ssh, torch=torch
        )

    def problems(self, proposal: Proposal, answers: Answers) -> list[Problem]:
        return problems(proposal.suite, answers, self._site.config)

    async def start(self, proposal: Proposal, *, release: bool = False) -> int:
        """The run's id. With `release`, the nodes that pass are undrained when it ends."""
        run_id = await self.create(proposal, release=release)
        await self.launch(run_id)
        return run_id

    async def create(
        self,
        proposal: Proposal,
        kind: RunKind = "burn-in",
        *,
        release: bool = False,
        requeue: bool = False,
    ) -> int:
        """Stores a run, which takes its nodes from other runs. `launch` starts it."""
        config, suite = self._site.config, proposal.suite
        run = Run(
            id=0,
            state="waiting",
            target=proposal.target,
            nodes=tuple(proposal.nodes),
            suite=suite.name,
            suite_text=suite.text,
            fleet=config.fleet.name,
            operator=self._operator,
            started_at=time.time(),
            steps=proposal.steps,
        )
        plan = RunPlan(
            token=secrets.token_hex(6),
            hosts=proposal.hosts,
            config=_dumped(config),
            hold=proposal.hold,
            on_busy=proposal.on_busy,
            release=release,
            kind=kind,
            requeue=requeue,
        )
        return await asyncio.to_thread(self._runs.create, run, plan)

    async def launch(self, run_id: int, action: str = "start") -> None:
        await asyncio.to_thread(self._launch, run_id, self._lock(run_id), action)

    async def resume(self, run_id: int, retry_failed: bool = False) -> None:
        run = await self._wait_for_exit(run_id)
        if run.operator != self._operator and run.state == "interrupted":
            raise GputuiError(
                f"Run {run_id} belongs to {run.operator}, and its steps run under their "
                "account. Have them resume it, or cancel it first."
            )
        if run.kind != "burn-in" and run.state in ("finished", "cancelled"):
            raise GputuiError(f"Run {run_id} has ended, and its kind is never run again.")
        if retry_failed and run.state == "interrupted":
            raise GputuiError(
                f"Run {run_id} may still have steps running. Resume or cancel it first."
            )
        verdicts = set(node_verdicts(run, self._runs.results(run_id)).values())
        if run.state == "finished" and (verdicts == {CheckVerdict.PASS} or not retry_failed):
            fix = (
                ""
                if verdicts == {CheckVerdict.PASS}
                else " --retry-failed reruns what did not pass."
            )
            raise GputuiError(f"Run {run_id} has finished, and nothing is left to do.{fix}")
        lock = self._lock(run_id)
        try:
            await asyncio.to_thread(self._runs.reopen, run_id, retry=retry_failed)
        except BaseException:
            os.close(lock)
            raise
        await asyncio.to_thread(self._launch, run_id, lock, "retry" if retry_failed else "resume")

    async def cancel(self, run_id: int) -> str:
        """Returns once the run's processes on the nodes have ended, with what is left there."""
        run = await self._wait_for_exit(run_id)
        if run.state == "finished" or (run.state == "cancelled" and not run.note):
            raise GputuiError(f"Run {run_id} is {run.state} already.")
        if run.state == "cancelled":  # its note lists the clean-up that failed, so try that again
            await asyncio.to_thread(self._runs.reopen, run_id, retry=False)
        await asyncio.to_thread(self._runs.update, run_id, cancelling=True)
        # A live run process cleans up after itself. If it has died, a new process does it.
        lock = run_locks.acquire(self._site.database_path, run_id)
        await asyncio.to_thread(self._launch, run_id, lock, "cancel")
        while (run := self._runs.get(run_id)).active:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if run.state == "interrupted" or (run.state == "cancelled" and run.note):
            raise GputuiError(f"Run {run_id} is not fully cleaned up. {run.note} Cancel it again.")
        if lock is None or not (owner := other_owner(run)):
            return ""
        plan = self._runs.status(run_id).plan
        return (
            f"No step of {owner} is running now. Only they can remove the run's files on the "
            f"nodes: gputui-*/{plan.token}-* under `work_dir` of [checks]."
        )

    async def release(self, run_id: int) -> list[Result]:
        """Undrains the nodes that this run drained and that passed every step."""
        run = self._runs.get(run_id)
        if run.state not in ("finished", "cancelled"):
            raise GputuiError(f"Run {run_id} is {run.state}. Release its nodes when it has ended.")
        site = site_of_run(self._site.store, run_id)
        try:
            return await Holds(site, run_id).release(run)
        finally:
            site.close()

    async def _listed(self, *, needed: bool) -> dict[str, SchedulerNode]:
        try:
            return await self._site.scheduler.nodes() if self._site.scheduler else {}
        except SchedulerError as error:
            if needed and not self._site.scheduler_is_unconfigured(error):
                raise
            return {}

    def _refuse_mistyped_tranche(self, target: str, listed: Mapping[str, SchedulerNode]) -> None:
        """A single word may be a new node, so it is refused only if it resembles a tranche."""
        config = self._site.config
        tranches = {tranche.name: tranche.nodes for tranche in config.tranches}
        if tranches.get(target) == []:
            raise InputError(
                f"The tranche {target} has no nodes yet. Give it `nodes` in the config."
            )
        known = {
            *tranches,
            *listed,
            *(config.fleet.nodes or ()),
            *(n for t in tranches.values() for n in t),
        }
        if (
            hostlist.is_name(target)
            and target not in known
            and (hint := did_you_mean(target, tranches, 0.5))
        ):
            raise InputError(f"There is no tranche or node {target!r}.{hint}")

    async def _wait_for_exit(self, run_id: int) -> Run:
        """Waits for an ended run's process to exit, since it holds the run's lock until then."""
        give_up_at = time.monotonic() + _EXIT_WITHIN_S
        while (run := self._runs.get(run_id)).state in ("finished", "cancelled"):
            held = run_locks.is_held(self._site.database_path, run_id)
            if not held or time.monotonic() > give_up_at:
                break
            await asyncio.sleep(_POLL_S)
        return run

    def _lock(self, run_id: int) -> int:
        lock = run_locks.acquire(self._site.database_path, run_id)
        if lock is None:
            raise GputuiError(f"Run {run_id} is running. `gputui burnin show {run_id}` shows it.")
        return lock

    def _launch(self, run_id: int, lock: int | None, action: str) -> None:
        """Audits the action. If `lock` is given, starts the run's process and passes it on."""
        try:
            run = self._runs.get(run_id)
            now, why = (
                time.time(),
                f"run {run_id}: {run.suite if run.kind == 'burn-in' else run.kind}",
            )
            self._site.store.add_audit(
                [
                    AuditEntry(now, self._operator, action, n, why, Outcome.STARTED)
                    for n in run.nodes
                ]
            )
            if lock is not None:
                self._spawn(run, lock)
        finally:
            if lock is not None:
                os.close(lock)

    def _spawn(self, run: Run, lock: int) -> None:
        """Any operator can write to the database, so the recorder runs nothing that it names."""
        own_config = run.kind != "burn-in" or is_unattended.get()
        module = "gputui.recovery.process" if own_config else "gputui.burnin.process"
        given = {"config": _dumped(self._site.config), "unattended": is_unattended.get()}
        with tempfile.TemporaryFile("w+") as stdin:
            json.dump(given, stdin)
            stdin.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, self._site.database_path, str(run.id)],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()  # or it stays a zombie


def _dumped(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_defaults=True, exclude={"tranches"})


def _notes(
    nodes: list[str], listed: Mapping[str, SchedulerNode], hold: bool, on_busy: bool, loads: bool
) -> list[str]:
    notes = []
    if hold and not listed:
        notes.append("There is no scheduler here, so nothing keeps new jobs off these nodes.")
    elif hold:
        plan = plan_hold(nodes, listed)
        if plan.writes:
            notes.append(
                f"Drains {hostlist.compress(plan.writes)} until they pass and you release them."
            )
        if plan.settled:
            names = hostlist.compress(result.name for result in plan.settled)
            notes.append(
                f"Tests {names} as they are: out of service already, or not in the scheduler."
            )
    if busy := hostlist.compress(n for n in nodes if n in listed and has_job(listed[n])):
        if on_busy:
            notes.append(f"Loads {busy} although jobs are running there.")
        elif hold:
            notes.append(f"Waits first for the jobs on {busy} to end.")
        elif loads:
            notes.append(f"Leaves out {busy}, where jobs are running.")
    return notes


# Released names.
Acceptance = RunControl
