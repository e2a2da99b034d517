"""One job's report, from all that is known of it."""

from collections.abc import Generator, Sequence

from msgspec import structs

from gputui.diagnosis.jobs import untimed, verdicts
from gputui.diagnosis.jobs.hangs import hang_of, with_casualties, with_ras
from gputui.diagnosis.jobs.model import Bottleneck, JobKey, JobReport, JobState
from gputui.diagnosis.jobs.probes import RasEvidence
from gputui.diagnosis.jobs.ranks import RankReport
from gputui.diagnosis.jobs.step_breakdown import breakdown_in_steps
from gputui.diagnosis.jobs.verdicts import JobContext

_WITHOUT_STEPS = {
    "starting": "starting: it has not timed a step yet",
    "ended": "it ended before it had timed a step",
    "failed": "it failed before it had timed a step",
}


def of_timed(
    key: JobKey,
    heard: Sequence[RankReport],
    unheard: Sequence[RankReport],
    setting: JobContext,
    ras: RasEvidence | None = None,
) -> Generator[None, None, JobReport]:
    """`heard` are the current reports. `unheard` were running on nodes that no longer answer.

    It yields between its passes over the ranks, since thousands of them would stall the UI.
    """
    running = [r for r in heard if r.told.state == "running"]
    over = not running and not unheard
    breakdown = yield from breakdown_in_steps(heard if over else running)
    yield
    hang = hang_of(key, heard, unheard, setting.faults)
    if hang and ras:
        hang = with_ras(hang, ras)
    yield
    state = "hung" if hang else _state(heard, unheard, stepping=breakdown is not None)
    if hang is not None:
        verdict = hang.verdict
    elif state == "unknown" and breakdown is None:
        verdict = verdicts.UNREACHABLE
    elif breakdown is None:
        verdict = verdicts.without_steps(_WITHOUT_STEPS[state])
    else:
        # Its nodes' present findings say nothing about a job that has ended.
        setting = setting._replace(faults={}) if over else setting
        verdict = verdicts.of_timed(breakdown, running or heard, setting)
    yield
    if hang is None:
        verdict = with_casualties(verdict, heard, over)
    everyone = [*heard, *unheard]
    first_steps_s = [r.told.first_step_s for r in everyone if r.told.first_step_s is not None]
    report = JobReport(
        key=key,
        state=state,
        nodes=tuple(setting.nodes),
        gpus=len(everyone),
        verdict=verdict,
        counters=setting.counters,
        ranks=tuple([rank_report.rank for rank_report in heard]),
        world=max({r.told.world or 0 for r in everyone}) or None,
        first_step_s=max(first_steps_s, default=None),
        hang=hang and hang.finding,
        ended_at=max(rank_report.quiet_since for rank_report in heard) if over else None,
    )
    if breakdown is None:
        return report
    return structs.replace(
        report,
        shares=breakdown.shares,
        step_s=breakdown.step_s,
        feeding=breakdown.feeding,
        checkpoint=breakdown.checkpoint,
    )


def of_untimed(key: JobKey, gpus: int, in_sight: bool, setting: JobContext) -> JobReport:
    return JobReport(
        key=key,
        state="running" if in_sight else "unknown",
        nodes=tuple(setting.nodes),
        gpus=gpus,
        verdict=verdicts.of_untimed(setting) if in_sight else verdicts.UNREACHABLE,
        counters=setting.counters,
    )


def of_watched(job: untimed.UntimedJob, in_sight: bool, context: JobContext) -> JobReport:
    """As `of_untimed`, with what its GPUs have done over time and its nodes' findings."""
    gpus = len(job.gpus.places)
    if not in_sight:
        return of_untimed(job.key, gpus, in_sight, context)
    verdict, hang = untimed.judge(job, context)
    return JobReport(
        key=job.key,
        state="hung" if hang else "running",
        nodes=tuple(context.nodes),
        gpus=gpus,
        verdict=verdict,
        counters=context.counters,
        hang=hang,
        idle_since=job.activity.idle_since if verdict.bound is Bottleneck.IDLE else None,
    )


def _state(
    reporting: Sequence[RankReport], unreachable: Sequence[RankReport], stepping: bool
) -> JobState:
    if any(rank_report.running for rank_report in reporting):
        return "running" if stepping else "starting"
    if unreachable:
        return "unknown"
    return (
        "ended" if all(rank_report.told.state == "ended" for rank_report in reporting) else "failed"
    )
