"""What a drain would leave, and what becomes of the jobs, in words."""

from collections.abc import Iterator, Sequence

from gputui.actions.drain_policy import DrainPlan, capacity
from gputui.actions.scheduler_write import SchedulerSnapshot
from gputui.core.model import SchedulerNode
from gputui.core.text import counted

_JOBS_LISTED = 4


def capacity_left(situation: SchedulerSnapshot, plan: DrainPlan, limit_pct: float) -> str:
    left = capacity(situation.nodes, limit_pct, without=plan.writes)
    gpus = f" ({left.gpus_in_service:,} of {left.gpus:,} GPUs)" if left.gpus else ""
    return (
        f"Leaves {left.nodes_in_service:,} of {counted(left.nodes, 'node')} in service{gpus}. "
        f"gputui will have drained {left.drained_by_gputui}; its limit is {left.limit}."
    )


def side_effects(node: SchedulerNode) -> Iterator[str]:
    if node.reason and (node.drained or not node.tainted):
        yield f"Overwrites {node.name}'s reason: {node.reason}"
    if node.tainted:
        yield f"{node.name} keeps its health taint, and stays drained once that is removed."
    if "fail" in node.flags:
        yield f"Clears {node.name}'s FAIL state, on which your provider's recovery may rest."
    if node.in_maintenance:
        yield f"{node.name} stays drained after its maintenance reservation ends."
    if node.drain_ends_jobs:
        yield f"ENDS the jobs on {node.name} as NODE_FAIL, since it is still powering up for them."


def effect_on_jobs(
    situation: SchedulerSnapshot, nodes: Sequence[str], evict: bool, how_to_evict: str
) -> list[str]:
    ends_some = any(situation.nodes[name].drain_ends_jobs for name in nodes)
    if situation.jobs is None:
        return [
            "The jobs could not be listed." + " Any that are there keep running." * (not ends_some)
        ]
    wanted = set(nodes)
    if not (jobs := [job for job in situation.jobs if not wanted.isdisjoint(job.nodes)]):
        return ["No job is running there."]
    lines = [
        f"  job {job.id} “{job.name}” of {job.user}, on {counted(len(job.nodes), 'node')}"
        for job in jobs[:_JOBS_LISTED]
    ]
    if len(jobs) > _JOBS_LISTED:
        owners = ", ".join(sorted({job.user for job in jobs[_JOBS_LISTED:]}))
        lines.append(f"  and {len(jobs) - _JOBS_LISTED} more, of {owners}")
    if evict:
        return [
            "EVICTS these pods, which ends their work, unless a disruption budget keeps them:",
            *lines,
            "DaemonSet and mirror pods stay. A pod with no controller does not come back.",
        ]
    if situation.can_evict:
        lines.append(f"{how_to_evict} to evict them, within their disruption budgets.")
    elif situation.requeue_command:
        lines.append(f"To move them, use `gputui requeue`, or run: {situation.requeue_command}")
    if fixed := [job.id for job in jobs if not job.can_requeue]:
        ids = ", ".join(fixed[:_JOBS_LISTED]) + ", …" * (len(fixed) > _JOBS_LISTED)
        lines.append(f"Interactive or --no-requeue, so only their owners can move them: {ids}")
    if ends_some:
        return ["These end if they have a node that is powering up; the others go on:", *lines]
    return ["These keep running; a drain only stops new jobs:", *lines]


# Released names.
fate_of_jobs = effect_on_jobs
