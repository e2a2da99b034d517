"""Recover: drains nodes, and starts the run that takes them from there back into service."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gputui.actions.action import Action, HowTo, Note, Option, Preview
from gputui.actions.boot import Boot, is_own_host
from gputui.actions.drain import Drain, reason_for
from gputui.actions.drain_policy import BEYOND_LIMIT, FORCE, is_ours
from gputui.actions.reboot import why_no_reboot
from gputui.actions.scheduler_write import left_out_notes
from gputui.actions.site import Site, operator_name
from gputui.burnin.control import RunControl
from gputui.burnin.suites import load_suite
from gputui.core import hostlist
from gputui.core.check_results import Run
from gputui.core.model import Finding, Outcome, Result, SchedulerNode
from gputui.core.recovery_records import (
    NodeRecovery,
    RecoveryCase,
    RecoveryOutcome,
    RecoveryStep,
    StepName,
    StepState,
)
from gputui.diagnosis.node import Node
from gputui.fleet.schedulers.protocol import lists_every_job
from gputui.recovery import chain, wording

REQUEUE = Option("--requeue", "j", "requeue the jobs")
_NOT_DRAINED = {
    Outcome.REFUSED: RecoveryOutcome.REFUSED,
    Outcome.FAILED: RecoveryOutcome.FAILED,
    Outcome.UNKNOWN: RecoveryOutcome.UNKNOWN,
}


class Recover(Action):
    verb = "recover"

    def __init__(
        self,
        site: Site,
        nodes: Sequence[Node],
        hosts: Mapping[str, str],
        options: Sequence[Option] = (),
        faults: Mapping[str, Sequence[Finding]] | None = None,
    ) -> None:
        """`nodes` are as a monitor sees them. `faults` narrows which of their findings count."""
        super().__init__(site, [node.name for node in nodes])
        site.require_scheduler()
        self.chosen = set(options)
        #: Once it is applied: the run, unless every node was refused.
        self.run_id: int | None = None
        #: Once it is applied: the nodes that are in no run, and why.
        self.left_out: list[NodeRecovery] = []
        self._watched, self._hosts = {node.name: node for node in nodes}, hosts
        self._faults = {
            node.name: chain.faults_to_fix(faults[node.name] if faults else node.findings)
            for node in nodes
        }
        self._suite = load_suite(site.config.recovery.suite, site.config)
        self._cases: dict[str, RecoveryCase] = {}
        self._refusals: dict[str, str] = {}
        self._resumed: Run | None = None
        self._drain: Drain | None = None

    async def read(self) -> None:
        store, now = self.site.store, time.time()
        runs = await asyncio.to_thread(store.runs.unfinished)
        self._resumed = next((run for run in runs if self._resumes(run)), None)
        earlier = await asyncio.to_thread(
            store.recoveries.recovered_since, self.nodes, now - chain.RETURNS_WITHIN_S
        )
        obstacles = await self._obstacles()
        for name, node in self._watched.items():
            own = [recovery for recovery in earlier if recovery.node == name]
            case = chain.case_of(node, self._faults[name], own, now)
            if why := self._why_refused(node, case, runs, obstacles):
                self._refusals[name] = why
            else:
                self._cases[name] = case
        drain = Drain(self.site, {name: reason_for(self._watched[name]) for name in self._cases})
        await drain.read()
        self._drain = drain

    def preview(self, how_to: HowTo) -> Preview:
        if run := self._resumed:
            text = f"Recovery {run.id} was interrupted. It goes on from the step that it was at."
            return Preview([[Note(text)]], run.nodes)
        if self._drain is None or (snapshot := self._drain.snapshot) is None:
            return Preview([], self.nodes)
        self._drain.chosen = self.chosen - {REQUEUE}
        plan, requeues = self._drain.plan(snapshot.nodes), REQUEUE in self.chosen
        taken = plan.drained_after
        refusals = [Note(f"{name}: {why}", "critical") for name, why in self._refusals.items()]
        jobs = snapshot.jobs and [j for j in snapshot.jobs if not set(taken).isdisjoint(j.nodes)]
        is_tried = any(not self._cases[name].beyond_recovery for name in taken)
        effect = wording.effect_on_jobs(
            jobs, snapshot.can_evict, requeues, how_to(REQUEUE), is_tried
        )
        blocks = [
            refusals + left_out_notes(plan, how_to, but=taken),
            *wording.plans({name: self._cases[name] for name in taken}, self._suite, requeues),
            effect if taken else [],
            wording.need_of_torch(self._suite, self.site.config) if is_tried else [],
        ]
        offered = {
            REQUEUE: bool(taken) and jobs != [],
            FORCE: plan.meets_foreign_reason,
            BEYOND_LIMIT: plan.passes_limit,
        }
        return Preview(blocks, taken, not taken, [each for each, fits in offered.items() if fits])

    async def apply(self) -> list[Result]:
        if self._drain is None:
            await self.read()
        control = RunControl(self.site)
        if run := self._resumed:
            await control.resume(run.id)
            self.run_id = run.id
            return [
                Result(name, Outcome.STARTED, f"recovery {run.id} goes on") for name in run.nodes
            ]
        results = {name: Result(name, Outcome.REFUSED, why) for name, why in self._refusals.items()}
        drained = await self._drain_all(results)
        self.left_out = [
            NodeRecovery(run=None, node=r.name, outcome=_NOT_DRAINED[r.outcome], detail=r.detail)
            for r in results.values()
        ]
        if drained:
            proposal = await control.propose(hostlist.compress(drained), self._suite, hold=False)
            self.run_id = await control.create(proposal, "recovery", requeue=REQUEUE in self.chosen)
            for name, recovery in drained.items():
                await asyncio.to_thread(
                    self.site.store.recoveries.save, replace(recovery, run=self.run_id)
                )
                results[name] = Result(name, Outcome.STARTED, f"recovery {self.run_id}")
            await control.launch(self.run_id, self.verb)
        return [results[name] for name in self.nodes]

    async def _drain_all(self, results: dict[str, Result]) -> dict[str, NodeRecovery]:
        """Returns the nodes that are under our drain now, and adds the others to `results`."""
        assert self._drain is not None
        assert self._drain.snapshot is not None
        self._drain.chosen, began = self.chosen - {REQUEUE}, time.time()
        plan = self._drain.plan(self._drain.snapshot.nodes)
        drains = await self._drain.apply() if plan.writes or plan.refuses_some else plan.settled
        listed, drained = await self.site.require_scheduler().nodes(), {}
        for result in drains:
            name = result.name
            if result.outcome in _NOT_DRAINED:
                results[name] = result
            elif name not in listed or not is_ours(listed[name]):
                results[name] = Result(name, Outcome.REFUSED, "someone has changed it meanwhile")
            else:
                was_drained = result.outcome is Outcome.UNCHANGED
                detail = "it was drained already" if was_drained else "drained"
                drained[name] = NodeRecovery(
                    run=None,
                    node=name,
                    case=replace(self._cases[name], drain_reason=_as_signed(listed[name])),
                    steps=(
                        RecoveryStep(StepName.DRAIN, StepState.DONE, detail, began, time.time()),
                    ),
                )
        return drained

    def _resumes(self, run: Run) -> bool:
        is_own = (run.kind, run.state, run.operator) == ("recovery", "interrupted", operator_name())
        return is_own and set(self.nodes) <= set(run.nodes)

    def _why_refused(
        self, node: Node, case: RecoveryCase, runs: Sequence[Run], obstacles: Mapping[StepName, str]
    ) -> str:
        name, fix = node.name, chain.first_fix(case)
        if run := next((run for run in runs if name in run.nodes), None):
            return f"run {run.id} has it; `gputui burnin cancel {run.id}` ends that"
        if node.pause:
            return f"it is paused, so its GPUs cannot be read; run `gputui unpause {name}`"
        if node.repair and node.repair.unproven:
            return "it is in repair; `gputui repair list` gives its next step"
        is_drained = node.scheduled is not None and is_ours(node.scheduled)
        if case.fault is None and not node.live:
            drain = f"`gputui drain {name}` and " * (not is_drained)
            return f"it does not answer; if it has hung, run {drain}`gputui reboot {name}` first"
        if case.fault is None and not is_drained:
            return "gputui sees no fault on it that a reset or a reboot would fix"
        if fix and is_own_host(
            self._hosts[name], Boot(case.boot_id, None) if case.boot_id else None
        ):
            return "gputui runs on this host, and never resets or reboots its own"
        return obstacles.get(fix, "") if fix else ""

    async def _obstacles(self) -> dict[StepName, str]:
        """Why this site could not take a step, on any node."""
        if not await lists_every_job(self.site.require_scheduler()):
            why = "the scheduler hides some jobs from you, so it can never be known to be empty"
            return dict.fromkeys((StepName.RESET, StepName.REBOOT), why)
        return {StepName.REBOOT: await why_no_reboot(self.site)}


def _as_signed(node: SchedulerNode) -> str:
    """Its reason, up to the operator's name. Slurm adds and removes notes after that."""
    reason = node.reason or ""
    return reason[: reason.rfind(")") + 1] or reason
