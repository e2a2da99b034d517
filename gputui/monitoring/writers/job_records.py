"""Notices that jobs begin and end, so that `why` knows them after the scheduler forgets."""

import contextlib
from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from gputui.core.job_records import HitJob, JobRecord, JobStatus
from gputui.core.model import Finding, Job, SchedulerNode
from gputui.diagnosis.jobs.model import JobReport
from gputui.diagnosis.node import Node
from gputui.fleet.schedulers.protocol import JobRecordSource, Scheduler, SchedulerError


class JobRecordWriter:
    """It has something to store only when a job begins or ends."""

    def __init__(self, fleet: Container[str], has_scheduler: bool) -> None:
        self.fleet, self._has_scheduler = fleet, has_scheduler
        self._listed: dict[str, JobRecord] = {}
        self._completing: dict[str, JobRecord] = {}
        self._unlisted: dict[str, JobRecord] = {}
        self._reported: set[str] = set()
        self._pending: list[JobRecord] = []

    async def saw_listing(
        self,
        scheduler: Scheduler,
        jobs: Sequence[Job],
        now: float,
        nodes: Mapping[str, SchedulerNode] | None = None,
    ) -> None:
        """Asks the scheduler once about all the jobs that have left its list."""
        running = {
            job.id: job
            for job in jobs
            # A job that is completing has ended, and lists only the nodes that are not free yet.
            if job.state != "completing" and any(node in self.fleet for node in job.nodes)
        }
        ended = self._follow(self._listed, running, now)
        self._pending += ended.values()
        # The scheduler says how a job ended only when it is no longer completing.
        ended |= self._completing
        completing = {job.id for job in jobs if job.state == "completing"}
        self._completing = {key: ended.pop(key) for key in completing & ended.keys()}
        if ended and isinstance(scheduler, JobRecordSource):
            with contextlib.suppress(SchedulerError):
                for record in await scheduler.job_records(list(ended)):
                    if (seen := ended.get(record.id)) and record.status.has_ended:
                        self._pending.append(_with_what_was_seen(record, seen, nodes or {}))

    def saw_reports(self, reports: Sequence[JobReport], now: float) -> None:
        """Follows the jobs that no scheduler lists, by their timings or their GPUs' processes."""
        own = {
            report.key.id: report
            for report in reports
            if report.key.id and not (self._has_scheduler and report.key.scheduler_id)
        }
        running = {
            job_id: Job(job_id, report.key.user, report.key.name, report.state, report.nodes)
            for job_id, report in own.items()
            if not report.ended_at
        }
        ended = self._follow(self._unlisted, running, now)
        # Timings outlast their job, so it may have ended before this monitor began.
        for job_id in own.keys() - running.keys() - ended.keys() - self._reported:
            key, nodes = own[job_id].key, own[job_id].nodes
            ended[job_id] = JobRecord(job_id, key.user, key.name, nodes, JobStatus.ENDED)
        self._reported = set(own)
        for job_id, record in ended.items():
            report = own.get(job_id)
            status = JobStatus.FAILED if report and report.state == "failed" else JobStatus.ENDED
            ended_at = report.ended_at if report else now
            self._pending.append(replace(record, status=status, ended_at=ended_at))

    def take(self) -> list[JobRecord]:
        records, self._pending = self._pending, []
        return records

    def _follow(
        self, known: dict[str, JobRecord], running: Mapping[str, Job], now: float
    ) -> dict[str, JobRecord]:
        """Brings `known` up to date, and returns the jobs that have ended."""
        for job in running.values():
            seen = known.get(job.id)
            if seen is None or seen.nodes != job.nodes:
                known[job.id] = JobRecord.running(job, seen.started_at if seen else now)
                self._pending.append(known[job.id])
        return {
            job_id: replace(known.pop(job_id), status=JobStatus.ENDED, ended_at=now)
            for job_id in known.keys() - running.keys()
        }


def _with_what_was_seen(
    record: JobRecord, seen: JobRecord, nodes: Mapping[str, SchedulerNode]
) -> JobRecord:
    """A job that was requeued has lost its nodes, its times and why it stopped."""
    lost_a_node = record.status is JobStatus.REQUEUED and any(
        nodes[name].state == "down" for name in seen.nodes if name in nodes
    )
    return replace(
        record,
        status=JobStatus.NODE_FAILURE if lost_a_node else record.status,
        nodes=seen.nodes,
        started_at=record.started_at or seen.started_at,
        ended_at=record.ended_at or seen.ended_at,
    )


def jobs_hit(node: Node, finding: Finding) -> tuple[HitJob, ...]:
    """The jobs on the finding's GPU, or else those on its node."""
    listed = {job.id: HitJob(job.id, job.user, job.name) for job in node.jobs}
    on_node, on_gpu = dict(listed), {}
    for index, gpu in enumerate(node.health.gpus if node.health else ()):
        for process in gpu.processes:
            if process.job:
                job = on_node.setdefault(process.job, HitJob(process.job, process.user or "", ""))
                if index == finding.gpu:
                    on_gpu[job.id] = job._replace(on_gpu=True)
    if not on_gpu and finding.gpu is not None and (last := node.last_job_on(finding.gpu)):
        return (listed[last]._replace(on_gpu=True),)
    return tuple((on_gpu or listed or on_node).values())
