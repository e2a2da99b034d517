"""Requeue: stop a batch job and put it back in the queue. It never cancels one."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from gputui.actions import audit
from gputui.actions.action import Action, HowTo, Note, Preview
from gputui.actions.occupancy import ENDING_STATES
from gputui.actions.requeue_preview import loss_note, room_notes
from gputui.actions.site import Site
from gputui.core.errors import GputuiError, InputError
from gputui.core.model import Job, Outcome, Result, SchedulerNode, Severity
from gputui.core.text import clean, counted
from gputui.fleet.schedulers.protocol import Evictor, NoAnswerError, Requeuer, SchedulerError

if TYPE_CHECKING:
    from gputui.diagnosis.jobs.model import JobReport

_AUDITED_NODES = 4
_TASKS_NAMED = 4
#: What monitors recorded this recently still holds.
_RECORDED_WITHIN_S = 600


def requeuer_of(site: Site) -> Requeuer:
    if isinstance(site.scheduler, Requeuer):
        return site.scheduler
    if isinstance(site.scheduler, Evictor):
        raise InputError(
            "Kubernetes has no requeue. Evict the node's pods with `gputui drain NODE --evict`."
        )
    raise InputError("Only Slurm's jobs can be requeued. Move the job with your own commands.")


def choose(wanted: str | Job, listed: Sequence[Job]) -> Job | Result:
    """The job to requeue, or why there is none. A `Job` stands for that one start of it."""
    if isinstance(wanted, Job):
        job = next((job for job in listed if job.id == wanted.id), None)
        if job is None or _has_restarted(wanted, job):
            return Result(wanted.id, Outcome.UNCHANGED, "it has ended or restarted meanwhile")
    else:
        tasks = [job for job in listed if job.queue_id.startswith(f"{wanted}_")]
        if len(tasks) > 1:
            names = ", ".join(task.queue_id for task in tasks[:_TASKS_NAMED])
            more = " and more" * (len(tasks) > _TASKS_NAMED)
            why = f"it is an array with {len(tasks):,} tasks running. Name one: {names}{more}."
            return Result(wanted, Outcome.REFUSED, why)
        job = next((job for job in (*tasks, *listed) if _is_named(job, wanted)), None)
        if job is None:
            why = "the scheduler lists no running job with that id. See `squeue`."
            return Result(clean(wanted, 64), Outcome.REFUSED, why)
    if job.state in ENDING_STATES:
        return Result(job.id, Outcome.UNCHANGED, "it is ending already")
    if not job.can_requeue:
        why = (
            "it is interactive, or may not be requeued (--no-requeue, or JobRequeue=0). "
            f"gputui cancels no job: ask {job.user} to stop it."
        )
        return Result(job.id, Outcome.REFUSED, why)
    return job


def _is_named(job: Job, name: str) -> bool:
    return name in (job.id, job.queue_id) or job.queue_id.startswith(f"{name}_")


def _has_restarted(before: Job, now: Job) -> bool:
    return now.restarts > before.restarts


class Requeue(Action):
    """Its results, and the changes in its preview, are named by job."""

    verb = "requeue"

    def __init__(
        self,
        site: Site,
        jobs: Sequence[str | Job],
        *,
        for_node: str | None = None,
        reason: str = "",
        faulty: Collection[str] | None = None,
        reports: Sequence["JobReport"] = (),
    ) -> None:
        """`for_node` is the node that the jobs must leave.

        `faulty` and `reports` are what a monitor sees now. Without one, the database is read.
        """
        wanted = {job if isinstance(job, str) else job.queue_id or job.id: job for job in jobs}
        super().__init__(site, list(wanted))
        self._requeuer = requeuer_of(site)
        self._jobs = list(wanted.values())
        self._for_node, self._reason, self._reports = for_node, reason, reports
        self._faulty = faulty
        #: What `read` found: each job, or why it is left alone.
        self._shown: list[Job | Result] | None = None
        self._blocks: list[list[Note]] = []

    def question(self, nodes: Sequence[str]) -> str:
        return f"Requeue job{'s' * (len(nodes) > 1)} {', '.join(nodes)}?"

    async def read(self) -> None:
        scheduler = self.site.require_scheduler()
        nodes, listed = await scheduler.nodes(), await scheduler.jobs()
        shown = _each_once([choose(wanted, listed) for wanted in self._jobs])
        jobs = [job for job in shown if isinstance(job, Job)]
        self._blocks = await asyncio.to_thread(self._describe, jobs, nodes)
        self._shown = shown

    def preview(self, how_to: HowTo) -> Preview:
        if self._shown is None:
            return Preview([], self.nodes)
        left = [
            Note(
                f"Job {r.name}: {r.detail}", "critical" if r.outcome is Outcome.REFUSED else "muted"
            )
            for r in self._shown
            if isinstance(r, Result)
        ]
        changes = [job.queue_id or job.id for job in self._shown if isinstance(job, Job)]
        return Preview([left, *self._blocks], changes, is_refused=not changes)

    async def apply(self) -> list[Result]:
        scheduler, wanted = self.site.require_scheduler(), self._shown or self._jobs
        store = await asyncio.to_thread(lambda: self.site.store)  # it may still be opening
        with contextlib.ExitStack() as lock:  # or two operators could each restart the job
            await asyncio.to_thread(lock.enter_context, store.exclusively())
            try:
                nodes, listed = await scheduler.nodes(), await scheduler.jobs()
                chosen = [w if isinstance(w, Result) else choose(w, listed) for w in wanted]
            except SchedulerError as error:
                nodes, listed = {}, []
                chosen = [Result(_id_of(each), Outcome.FAILED, str(error)) for each in wanted]
            return [await self._commit(each, nodes, listed) for each in _each_once(chosen)]

    async def _commit(
        self, chosen: Job | Result, nodes: Mapping[str, SchedulerNode], listed: Sequence[Job]
    ) -> Result:
        store, job_id = self.site.store, _id_of(chosen)
        job = next((job for job in listed if job.id == job_id), None)
        # A job may have hundreds of nodes. Those that are out of service are the ones asked about.
        names = sorted(job.nodes if job else [""], key=lambda n: n in nodes and nodes[n].in_service)
        names = [self._for_node] if self._for_node else names[:_AUDITED_NODES] or [""]
        subject = f"job {job.queue_id or job.id} of {job.user}" if job else f"job {job_id}"
        reasons = dict.fromkeys(names, f"{subject}: {self._reason}" if self._reason else subject)
        pending = Result(job_id, Outcome.UNKNOWN, "not read back")
        result = chosen if isinstance(chosen, Result) else pending
        entries = [Result(name, result.outcome, result.detail) for name in names]
        ids = await audit.begin(store, self.verb, entries, reasons)
        if isinstance(chosen, Result):
            return chosen
        return (await audit.finish(store, ids, [await self._requeue(chosen)] * len(ids)))[0]

    async def _requeue(self, job: Job) -> Result:
        error = None
        try:
            await self._requeuer.requeue(job)
        except SchedulerError as raised:
            error = raised
        if error is not None and not isinstance(error, NoAnswerError):
            return Result(job.id, Outcome.FAILED, str(error))
        try:
            listed = await self.site.require_scheduler().jobs()
        except SchedulerError as silence:
            why = f"It could not be read back, and may still take effect. {silence}"
            return Result(job.id, Outcome.UNKNOWN, why)
        after = next((each for each in listed if each.id == job.id), None)
        has_stopped = after is None or after.state in ENDING_STATES
        if (after and _has_restarted(job, after)) or (has_stopped and error is None):
            is_task = job.queue_id not in ("", job.id)
            return Result(job.id, Outcome.REQUEUED, f"task {job.queue_id} alone" * is_task)
        if error is not None:
            return Result(job.id, Outcome.UNKNOWN, f"It may still take effect. {error}")
        return Result(job.id, Outcome.FAILED, "The command succeeded, but the job still runs.")

    def _describe(
        self, jobs: Sequence[Job], nodes: Mapping[str, SchedulerNode]
    ) -> list[list[Note]]:
        now, blocks = time.time(), []
        faulty = self._recorded_faulty(now) if self._faulty is None else self._faulty
        for job in jobs:
            size = counted(len(job.nodes), "node")
            what = f"Stops job {job.queue_id or job.id} “{job.name}” of {job.user}, on {size}"
            blocks.append(
                [
                    Note(f"{what}, and queues it again.", "accent"),
                    *room_notes(job, nodes, faulty),
                    loss_note(job, *self._measured(job, now), now),
                ]
            )
        return blocks

    def _recorded_faulty(self, now: float) -> set[str]:
        severities = self.site.store.open_severities(now - _RECORDED_WITHIN_S)
        return {key.node for key, severity in severities.items() if severity is Severity.CRITICAL}

    def _measured(self, job: Job, now: float) -> tuple[int, float | None]:
        """Its GPUs, and the time between its checkpoints. Only its owner's timings count."""
        for report in self._reports:
            if (report.key.id, report.key.user) == (job.id, job.user):
                return report.gpus, report.checkpoint.every_s if report.checkpoint else None
        since = max(now - _RECORDED_WITHIN_S, job.started_at or 0)
        with contextlib.suppress(GputuiError):
            for row in self.site.store.jobs.during([job.id], since, now):
                if row.user == job.user:
                    stall_s, share = row.checkpoint_stall_s, row.checkpoint
                    return row.gpus, stall_s / share if stall_s and share else None
        return 0, None


def _id_of(job: str | Job | Result) -> str:
    if isinstance(job, str):
        return clean(job, 64)
    return job.id if isinstance(job, Job) else job.name


def _each_once(chosen: Sequence[Job | Result]) -> list[Job | Result]:
    """An array's task has two names."""
    return list(dict.fromkeys(chosen))
