"""What an operator is told before confirming a drain, in a dialog or at a prompt."""

from gputui.drain_policy import Plan, capacity
from gputui.operations import Situation
from gputui.text import counted

_JOBS_LISTED = 4


def capacity_left(situation: Situation, plan: Plan, limit_pct: float) -> str:
    left = capacity(situation.nodes, limit_pct, without=plan.writes)
    gpus = f" ({left.gpus_in_service:,} of {left.gpus:,} GPUs)" if left.gpus else ""
    return (
        f"Leaves {left.nodes_in_service:,} of {counted(left.nodes, 'node')} in service{gpus}. "
        f"gputui's drains: {left.drained_by_gputui} of at most {left.limit}."
    )


def jobs_left_running(situation: Situation) -> list[str]:
    jobs = situation.jobs
    if jobs is None:
        return ["The jobs could not be listed. Any that are there keep running."]
    if not jobs:
        return ["No job is running there."]
    lines = [
        f"  job {job.id} “{job.name}” of {job.user}, on {counted(len(job.nodes), 'node')}"
        for job in jobs[:_JOBS_LISTED]
    ]
    if len(jobs) > _JOBS_LISTED:
        owners = ", ".join(sorted({job.user for job in jobs[_JOBS_LISTED:]}))
        lines.append(f"  and {len(jobs) - _JOBS_LISTED} more, of {owners}")
    return [
        "These keep running; a drain only stops new jobs:",
        *lines,
        f"To move them, run this yourself: {situation.requeue_command}",
    ]
