"""Asks the scheduler what `gputui init` can write into a new config."""

from gputui.actions.site import Site
from gputui.core.starter_config import Cluster
from gputui.fleet.schedulers.protocol import RackSource, SchedulerError, gpu_nodes
from gputui.fleet.schedulers.racks import FoundRacks, nodes_by_rack


async def survey(site: Site) -> Cluster | None:
    """None with no scheduler. Raises SchedulerError if it does not list its nodes."""
    if (scheduler := site.scheduler) is None:
        return None
    listed = await scheduler.nodes()
    nodes = gpu_nodes(listed)
    found = FoundRacks({}, "this scheduler has none")
    if site.config.racks:
        found = FoundRacks({}, "the site's config has them")
    elif isinstance(scheduler, RackSource):
        try:
            found = await scheduler.racks(listed)
        except SchedulerError as error:
            found = FoundRacks({}, error.cause)
    fleet = site.config.fleet.nodes or nodes
    counts = {listed[name].gpus for name in fleet if name in listed}
    return Cluster(
        scheduler=scheduler.name,
        nodes=nodes,
        gpus_per_node=(counts.pop() or None) if len(counts) == 1 else None,
        racks=nodes_by_rack({n: found.by_node[n] for n in fleet if n in found.by_node}),
        rack_source=found.source,
    )
