"""Whether a node is known to be empty, as it must be for a reset or a reboot."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gputui.actions.site import Site
from gputui.core.model import Job, SchedulerNode
from gputui.fleet.schedulers.protocol import Evictor, SchedulerError, lists_every_job

_JOBS_NAMED = 3
#: A job in these states has been stopped, and waits only for its nodes to say so.
ENDING_STATES = ("completing", "terminating")


class Occupancy(NamedTuple):
    node: SchedulerNode | None
    jobs: list[Job]
    #: Why it may not be empty, in a sentence that follows its name. Empty if it is known to be.
    obstacle: str
    #: False if there is no scheduler, or it answers and has no such node.
    is_scheduled: bool = True


async def read_occupancy(site: Site, node: str) -> Occupancy:
    return (await read_occupancies(site, [node]))[node]


async def read_occupancies(site: Site, names: Sequence[str]) -> dict[str, Occupancy]:
    no_scheduler = Occupancy(None, [], "there is no scheduler to say that it is empty.", False)
    if (scheduler := site.scheduler) is None:
        return dict.fromkeys(names, no_scheduler)
    nodes: dict[str, SchedulerNode] = {}
    try:
        # In this order: once a node reads as drained, no job can start there unlisted.
        nodes = await scheduler.nodes()
        if isinstance(scheduler, Evictor):
            pods = await scheduler.pods()
            jobs, permanent = [pod.job for pod in pods], {p.job.id for p in pods if p.stays_as}
        else:
            jobs, permanent = await scheduler.jobs(), set()
        is_whole = await lists_every_job(scheduler)
    except SchedulerError as error:
        if site.scheduler_is_unconfigured(error):
            return dict.fromkeys(names, no_scheduler)
        why = f"the scheduler cannot say that it is empty. {error}"
        return {name: Occupancy(nodes.get(name), [], why) for name in names}
    on_node: dict[str, list[Job]] = {name: [] for name in names}
    for job in jobs:
        for name in on_node.keys() & job.nodes:
            on_node[name].append(job)
    return {n: occupancy_of(nodes.get(n), on_node[n], is_whole, permanent) for n in names}


def occupancy_of(
    node: SchedulerNode | None, listed: list[Job], is_whole: bool, permanent: Collection[str] = ()
) -> Occupancy:
    """`permanent` are the ids of pods that belong to the node itself, and never leave it."""
    if node is None:
        return Occupancy(None, [], "the scheduler lists no such node.", False)
    # A dead node never reports that a stopped job has gone, so that job is listed for ever.
    is_dead = node.state == "down" or node.not_responding
    jobs = [
        j for j in listed if j.id not in permanent and not (is_dead and j.state in ENDING_STATES)
    ]
    if jobs:
        return Occupancy(node, jobs, _why_not_empty(jobs))
    if not is_whole:
        why = (
            "the scheduler does not list every job for you, so one may be there. Use an account "
            "that Slurm's PrivateData lets see them all, or set jobs_command for a site scheduler."
        )
        return Occupancy(node, [], why)
    if node.busy and not listed:
        return Occupancy(node, [], "the scheduler calls it busy, though it lists no job there.")
    return Occupancy(node, [], "")


def _why_not_empty(jobs: Sequence[Job]) -> str:
    facts = [f"job {j.queue_id or j.id} of {j.user} is {j.state}" for j in jobs[:_JOBS_NAMED]]
    more = f", with {len(jobs) - _JOBS_NAMED} more" * (len(jobs) > _JOBS_NAMED)
    if all(job.state in ENDING_STATES for job in jobs):
        return f"{', '.join(facts)} there{more}. Wait until it has gone."
    return f"{', '.join(facts)} there{more}. Wait for that to end, or move it off the node."
