"""Takes one node through its steps. Each is stored before it starts, so that it can resume."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from gputui.actions.boot import Boot, read_boot
from gputui.actions.drain import Drain
from gputui.actions.drain_policy import MAX_REASON, Overrides, same_drain
from gputui.actions.evict import evict_pods
from gputui.actions.evidence import collect
from gputui.actions.occupancy import ENDING_STATES, Occupancy, read_occupancy
from gputui.actions.reboot import Reboot, wait_for_boot
from gputui.actions.requeue import Requeue
from gputui.actions.reset import Reset, lift_reset_pause
from gputui.actions.reset_policy import gpus_named
from gputui.actions.site import Site, is_unattended, operator_name
from gputui.actions.undrain import Undrain
from gputui.core.errors import GputuiError
from gputui.core.model import AuditEntry, Job, Outcome, Result, SchedulerNode
from gputui.core.recovery_records import (
    AutoAct,
    AutoAction,
    NodeRecovery,
    RecoveryOutcome,
    RecoveryStep,
    StepName,
    StepState,
)
from gputui.core.text import duration
from gputui.fleet.schedulers.protocol import Evictor, Requeuer, SchedulerError
from gputui.recovery import announcing, chain, wording
from gputui.recovery.verify import verify
from gputui.store.database import LockHeldError, file_lock

StepResult = tuple[StepState, str]

_POLL_S = 5
# A job that has ended takes a moment to leave, so the first polls come sooner.
_FIRST_POLL_S = 0.5
# Jobs that stay are asked again, at first soon and then this often.
_MOVE_EVERY_S = 60
_STATES = {
    Outcome.REFUSED: StepState.REFUSED,
    Outcome.FAILED: StepState.FAILED,
    Outcome.UNKNOWN: StepState.UNKNOWN,
}
_ONE_AT_A_TIME = (StepName.RESET, StepName.REBOOT, StepName.VERIFY, StepName.CHECK)
_AUDITED_HERE = (StepName.VERIFY, StepName.CHECK)


class _StopError(Exception):
    """The node is no longer this recovery's to change."""


class NodeSteps:
    def __init__(
        self,
        site: Site,
        recovery: NodeRecovery,
        host: str,
        requeue: bool,
        run_suite: Callable[[str], Awaitable[StepResult]],
    ) -> None:
        self._site, self._store = site, site.store
        self._recovery, self._case = recovery, recovery.case
        self._name, self._host = recovery.node, host
        self._requeue, self._run_suite = requeue, run_suite
        self._poll_s = min(_POLL_S, site.config.scheduler.poll_s)
        self._has_turn = not is_unattended.get()
        #: What was requeued or evicted, in words. And by job, each requeue that was refused.
        self._moved: list[str] = []
        self._refused: dict[str, Result] = {}

    async def run_to_end(self) -> None:
        await lift_reset_pause(self._site, [self._name])
        with contextlib.ExitStack() as turn:
            while isinstance(step := chain.next_step(self._recovery, self._requeue), StepName):
                self._begin(step)
                if step in _ONE_AT_A_TIME:
                    await self._wait_for_turn(turn)
                try:
                    state, detail = await self._take(step)
                except _StopError as error:
                    state, detail = StepState.REFUSED, str(error)
                self._finish(state, detail)
            await self.end(step)

    async def end(self, ending: chain.Ending) -> None:
        outcome, detail = ending
        if outcome is RecoveryOutcome.NEEDS_REPAIR:
            await self._rewrite_reason(f"needs repair: {detail}")
            detail += f". For a claim, run `gputui history warranty {self._name}`"
        now, steps = time.time(), self._recovery.steps
        if steps and steps[-1].state is StepState.RUNNING:
            steps = (*steps[:-1], replace(steps[-1], state=StepState.SKIPPED, ended_at=now))
        self._save(steps=steps, outcome=outcome, detail=detail, ended_at=now)
        text = f"recovery {self._recovery.run} ended, {outcome}: {detail}"
        attention = outcome is not RecoveryOutcome.RECOVERED
        announcing.record(self._store, self._name, "recover", text, attention=attention)

    async def _take(self, step: StepName) -> StepResult:
        await self._require_our_drain(unless_undrained=step is StepName.UNDRAIN)
        match step:
            case StepName.COLLECT:
                return await self._collect()
            case StepName.JOBS:
                return await self._jobs()
            case StepName.RESET:
                return await self._reset()
            case StepName.REBOOT:
                return await self._reboot()
            case StepName.VERIFY:
                return await self._verify()
            case StepName.CHECK:
                return await self._run_suite(self._name)
            case StepName.UNDRAIN:
                return await self._undrain()
        raise _StopError("its drain is not on record")

    async def _collect(self) -> StepResult:
        try:
            [(result, items)] = await collect(self._site, {self._name: self._host})
        except GputuiError as error:
            return StepState.FAILED, f"no evidence was stored: {error}"
        stored = result.outcome is not Outcome.FAILED
        text = wording.evidence(self._name, items) if items else result.detail
        if stored:
            return StepState.DONE, f"evidence stored: {text}"
        return StepState.FAILED, f"no evidence was stored: {text}"

    async def _jobs(self) -> StepResult:
        if self._case.beyond_recovery:
            await self._move(jobs := (await self._occupancy()).jobs)
            if jobs and not self._moved:
                return StepState.SKIPPED, f"{wording.jobs_named(jobs)} could not be moved"
        else:
            jobs = await self._wait_until_empty()
        if self._moved:
            return StepState.DONE, "; ".join(self._moved)
        return (StepState.DONE, "its jobs have ended") if jobs else (StepState.SKIPPED, "no job")

    async def _move(self, jobs: Sequence[Job]) -> str:
        """Requeues or evicts them. Returns why one stays, if one does."""
        scheduler, results = self._site.require_scheduler(), list[Result]()
        # One that is completing has ended or been requeued already, and must not run again.
        running = [job for job in jobs if job.state not in ENDING_STATES]
        if running and isinstance(scheduler, Evictor):
            drained = [Result(self._name, Outcome.DRAINED)]
            why = {self._name: f"recovery {self._recovery.run}"}
            results = await evict_pods(self._site, drained, why, None)
        elif isinstance(scheduler, Requeuer):
            # A refusal is final, so it is audited once.
            if asked := [job for job in running if job.id not in self._refused]:
                results = await Requeue(self._site, asked, for_node=self._name).apply()
                self._refused |= {r.name: r for r in results if r.outcome is Outcome.REFUSED}
            results += [self._refused[job.id] for job in running if job.id in self._refused]
        names = {job.id: f"job {job.queue_id or job.id} " for job in running}
        if moved := [
            f"{names.get(r.name, '')}requeued"
            if r.outcome is Outcome.REQUEUED
            else f"{r.detail} evicted"
            for r in results
            if r.outcome in (Outcome.REQUEUED, Outcome.EVICTED)
        ]:
            self._moved += moved
            self._note_act("requeue")
            announcing.announce(self._store, self._name, "requeue", "; ".join(moved))
        stays = next((result for result in results if result.outcome in _STATES), None)
        if stays and stays.name in names:
            return f"{names[stays.name]}was not requeued: {stays.detail}"
        return stays.detail if stays else ""

    async def _wait_until_empty(self) -> list[Job]:
        """For as long as it takes: gputui never cancels a job. Returns the jobs that it saw."""
        move_at, move_after_s, stays = 0.0, self._poll_s, ""
        pause_s, announced, seen = _FIRST_POLL_S, False, list[Job]()
        while (occupancy := await self._occupancy()).obstacle:
            seen = occupancy.jobs or seen
            # The scheduler may have failed, and a disruption budget frees a place in time.
            if self._requeue and occupancy.jobs and time.monotonic() >= move_at:
                stays = await self._move(occupancy.jobs)
                move_at = time.monotonic() + move_after_s
                move_after_s = min(_MOVE_EVERY_S, 2 * move_after_s)
            if occupancy.jobs:
                why = f": {stays}" * bool(stays)
                self._waiting(f"waiting for {wording.jobs_named(occupancy.jobs)} to end{why}")
            else:
                self._waiting(f"waiting: {occupancy.obstacle}")
            if not announced and (stays or pause_s >= self._poll_s or not self._requeue):
                announcing.announce(self._store, self._name, "jobs", self._step.detail)
                announced = True
            await asyncio.sleep(pause_s)
            pause_s = min(self._poll_s, 1.5 * pause_s)
        return seen

    async def _occupancy(self) -> Occupancy:
        await self._require_our_drain()
        return await read_occupancy(self._site, self._name)

    async def _reset(self) -> StepResult:
        if entry := self._audited("reset"):
            if entry.outcome is Outcome.UNKNOWN:  # if it did not help, a reboot follows
                return StepState.SKIPPED, "the reset was cut short, and is not made again"
            return self._after_reset(Result(self._name, entry.outcome, entry.detail))
        await self._wait_until_empty()
        if self._has_rebooted(await read_boot(self._site, self._host)):
            return StepState.SKIPPED, "someone else has rebooted it"
        self._waiting(f"resetting {gpus_named(self._case.gpus)}")
        [result] = await Reset(self._site, {self._name: self._host}, self._case.gpus).apply()
        return self._after_reset(result)

    def _after_reset(self, result: Result) -> StepResult:
        gpus = gpus_named(self._case.gpus)
        if result.outcome in _STATES:
            state = StepState.REFUSED if result.outcome is Outcome.REFUSED else StepState.FAILED
            return state, f"{gpus} could not be reset: {result.detail}"
        self._note_act("reset")
        return StepState.DONE, f"{gpus} reset"

    async def _reboot(self) -> StepResult:
        before = Boot(self._case.boot_id, None) if self._case.boot_id else None
        if entry := self._audited("reboot"):
            if entry.outcome is Outcome.REFUSED:
                return StepState.REFUSED, f"it was not rebooted: {entry.detail}"
            requested_at = entry.at  # the step may have waited for hours before that
        else:
            await self._wait_until_empty()
            boot = await read_boot(self._site, self._host)
            if self._has_rebooted(boot):
                return StepState.SKIPPED, "someone else has rebooted it"
            before, requested_at = boot or before, time.time()
            if not (await self._require_our_drain()).reboot_pending:
                [result] = await Reboot(self._site, {self._name: self._host}).request()
                if result.outcome in (Outcome.REFUSED, Outcome.FAILED):
                    return _STATES[result.outcome], f"it was not rebooted: {result.detail}"
                self._note_act("reboot")
        self._waiting("waiting for it to boot")
        reboot = await wait_for_boot(self._site, self._name, self._host, before, requested_at)
        if reboot.result.outcome is Outcome.REBOOTED:
            return (
                StepState.DONE,
                f"rebooted, and back after {duration(time.time() - requested_at)}",
            )
        is_dead = reboot.went_down and not reboot.came_back
        if entry and entry.outcome is Outcome.UNKNOWN and not reboot.went_down:
            return StepState.FAILED, (
                "it is on its old boot: the recovery was killed as it asked for the reboot, and "
                f"never asks twice. Run `gputui recover {self._name}` again."
            )
        if entry and entry.outcome is Outcome.FAILED and not reboot.went_down:
            return StepState.FAILED, f"it was not rebooted: {entry.detail}"
        return StepState.FAULTY if is_dead else StepState.FAILED, reboot.result.detail

    async def _verify(self) -> StepResult:
        return await verify(self._site, self._name, self._host, self._case.fault, self._waiting)

    async def _undrain(self) -> StepResult:
        if not self._audited("undrain"):
            if failed := self._store.runs.failed_checks([self._name]).get(self._name):
                return StepState.FAULTY, f"it has not passed {', '.join(failed)} since failing it"
            self._waiting("a last look, after the load")
            state, detail = await self._verify()
            if state is not StepState.DONE:
                return state, detail
        node = await self._require_our_drain(unless_undrained=True)
        if node.taken_out:
            note = self._case.fault.summary if self._case.fault else ""
            self._store.recoveries.begin_probation(self._recovery, note, time.time())
            undrain = Undrain(self._site, [self._name], reason=f"recovery {self._recovery.run}")
            undrain.shown = {self._name: node}
            [result] = await undrain.apply()
            if result.outcome in _STATES:
                what = "takes no jobs" if undrain.still_out else "was not undrained"
                return _STATES[result.outcome], f"it passed, but {what}: {result.detail}"
        return StepState.DONE, "back in service, on probation"

    async def _require_our_drain(self, *, unless_undrained: bool = False) -> SchedulerNode:
        """Waits for a silent scheduler. `unless_undrained` accepts an undrain by this step."""
        while True:
            try:
                node = (await self._site.require_scheduler().nodes()).get(self._name)
                break
            except SchedulerError as error:
                self._waiting(f"waiting: {error.cause}")
                await asyncio.sleep(self._poll_s)
        if node is None:
            raise _StopError("the scheduler no longer lists it")
        if not node.taken_out and not (unless_undrained and self._audited("undrain")):
            raise _StopError("someone returned it to service meanwhile")
        if node.taken_out and not self._is_ours(node):
            raise _StopError(f"someone else has taken it meanwhile: {node.reason or node.label}")
        return node

    def _is_ours(self, node: SchedulerNode) -> bool:
        """The recorder also asks for its own signature, which the database cannot forge."""
        reason = self._case.drain_reason
        is_signed = not is_unattended.get() or f"({operator_name()})" in reason
        return is_signed and same_drain(node, reason)

    async def _rewrite_reason(self, reason: str) -> None:
        with contextlib.suppress(GputuiError):  # it stays drained under the old one
            drain = Drain(self._site, {self._name: reason[:MAX_REASON]}, Overrides(force=True))
            await drain.read()
            if drain.shown and self._name in drain.shown and self._is_ours(drain.shown[self._name]):
                await drain.apply()

    async def _wait_for_turn(self, turn: contextlib.ExitStack) -> None:
        while not self._has_turn:
            try:
                turn.enter_context(file_lock(self._site.database_path, "recover", wait_s=0))
                self._has_turn = True
            except LockHeldError:
                self._waiting("waiting for another node's recovery to end")
                await asyncio.sleep(_FIRST_POLL_S)

    def _has_rebooted(self, boot: Boot | None) -> bool:
        return bool(boot and self._case.boot_id and boot.id != self._case.boot_id)

    def _audited(self, action: str) -> AuditEntry | None:
        """An action is audited before it is made, so one that is not on record was not made."""
        wanted, since = (action, operator_name()), self._step.started_at
        entries = reversed(self._store.audit([self._name], 50))
        return next(
            (e for e in entries if (e.action, e.operator) == wanted and e.at >= since), None
        )

    def _note_act(self, action: AutoAction) -> None:
        if is_unattended.get() and self._case.fault:
            act = AutoAct(time.time(), self._name, *self._case.fault.key, action)
            self._store.automation.add(act)

    @property
    def _step(self) -> RecoveryStep:
        return self._recovery.steps[-1]

    def _begin(self, name: StepName) -> None:
        steps = self._recovery.steps
        if not steps or steps[-1].state is not StepState.RUNNING:
            self._save(steps=(*steps, RecoveryStep(name, StepState.RUNNING, "", time.time())))

    def _waiting(self, detail: str) -> None:
        if detail != self._step.detail:
            self._save(steps=(*self._recovery.steps[:-1], replace(self._step, detail=detail)))

    def _finish(self, state: StepState, detail: str) -> None:
        step = replace(self._step, state=state, detail=detail, ended_at=time.time())
        self._save(steps=(*self._recovery.steps[:-1], step))
        goes_on = isinstance(chain.next_step(self._recovery, self._requeue), StepName)
        if step.name in _AUDITED_HERE:
            announcing.record(self._store, self._name, step.name, detail)
        elif step.name is not StepName.JOBS and (goes_on or state is StepState.DONE):
            announcing.announce(self._store, self._name, step.name, detail)

    def _save(self, **changes: object) -> None:
        self._recovery = replace(self._recovery, **changes)
        self._store.recoveries.save(self._recovery)
