"""The GPUs that a job holds, and their counters from NVML and the hosts."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gputui.core.timeslice import at_once
from gputui.diagnosis.jobs.model import JobKey
from gputui.diagnosis.jobs.ranks import RankReport
from gputui.diagnosis.jobs.untimed import JobGpus
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Floats, Window
from gputui.node.wire import GpuMetric, HostMetric

# In the order of `JobCounters`.
_GPU_METRICS = [
    GpuMetric.UTIL_PCT,
    GpuMetric.MEMORY_UTIL_PCT,
    GpuMetric.POWER_W,
    GpuMetric.PCIE_RX_MBS,
]
_HOST_METRICS = [
    HostMetric.CPU_PCT,
    HostMetric.IOWAIT_PCT,
    HostMetric.DISK_READ_MBS,
    HostMetric.DISK_WRITE_MBS,
]
_ACTIVITY_METRICS = [
    GpuMetric.SM_ACTIVE_PCT,
    GpuMetric.TENSOR_ACTIVE_PCT,
    GpuMetric.DRAM_ACTIVE_PCT,
]


@dataclass
class JobAllocation:
    #: Each GPU, as its node's index and its own.
    gpus: list[tuple[int, int]] = field(default_factory=list)
    nodes: set[int] = field(default_factory=set)

    def gpus_now(self, nodes: Sequence[Node], window: Window) -> JobGpus:
        values = np.full((len(self.gpus), len(GpuMetric)), np.nan, dtype=np.float32)
        places = self._places()
        sampled = places[:, 1] < window.width
        values[sampled] = window.gpus[places[sampled, 0], places[sampled, 1]]
        limits = {i: nodes[i].gpus[0].power_limit_w if nodes[i].gpus else None for i in self.nodes}
        return JobGpus(
            [(nodes[index].name, gpu) for index, gpu in self.gpus],
            values,
            np.array([limits[index] for index, _ in self.gpus], dtype=np.float32),
        )

    def counters(self, window: Window) -> Floats:
        places = self._places()
        nodes, gpus = places[places[:, 1] < window.width].T
        of_gpus = known_mean(window.gpus[nodes, gpus])
        of_hosts = known_mean(window.hosts[sorted(self.nodes)][:, _HOST_METRICS])
        return np.concatenate([of_gpus[_GPU_METRICS], of_hosts, of_gpus[_ACTIVITY_METRICS]])

    def _places(self) -> NDArray[np.intp]:
        return np.fromiter(itertools.chain.from_iterable(self.gpus), np.intp).reshape(-1, 2)


def known_mean(rows: Floats) -> Floats:
    """Down each column. NaN where no row is known."""
    counts = np.count_nonzero(~np.isnan(rows), axis=0)
    means = np.nansum(rows, axis=0) / np.maximum(counts, 1)
    return np.where(counts > 0, means, np.nan).astype(np.float32)


def of_ranks(readings: Sequence[RankReport]) -> JobAllocation:
    return JobAllocation(
        [(r.node_index, r.rank.gpu) for r in readings if r.rank.gpu is not None],
        {reading.node_index for reading in readings},
    )


def of_untimed(
    nodes: Iterable[Node], timed_ids: Collection[str], readings: Sequence[Sequence[RankReport]]
) -> dict[JobKey, JobAllocation]:
    return at_once(untimed_in_steps(nodes, timed_ids, readings))


def untimed_in_steps(
    nodes: Iterable[Node], timed_ids: Collection[str], readings: Sequence[Sequence[RankReport]]
) -> Generator[None, None, dict[JobKey, JobAllocation]]:
    """`readings` are by node. A job is what the scheduler lists, or else a user's program."""
    allocations: defaultdict[JobKey, JobAllocation] = defaultdict(JobAllocation)
    for node in nodes:
        if node.jobs and all(job.id in timed_ids for job in node.jobs):
            continue
        yield
        timed = [reading for reading in readings[node.index] if reading.running]
        timed_gpus = {reading.rank.gpu for reading in timed}
        # A rank that names neither its job's id nor its GPU can only be identified by its user.
        unplaced = {r.key.user for r in timed if r.rank.gpu is None and not r.key.scheduler_id}
        for key, gpu in _jobs_by_gpu(node):
            if key.id not in timed_ids and gpu not in timed_gpus and key.user not in unplaced:
                allocations[key].gpus.append((node.index, gpu))
                allocations[key].nodes.add(node.index)
    return allocations


def _jobs_by_gpu(node: Node) -> Iterator[tuple[JobKey, int]]:
    listed = {job.id: JobKey(job.id, job.name, job.user) for job in node.jobs}
    only = next(iter(listed.values())) if len(listed) == 1 else None
    gpus = node.health.gpus if node.health and node.live else ()
    if only is not None and not any(gpu.processes for gpu in gpus):
        yield from ((only, index) for index in range(node.gpu_count))
    elif not node.live:
        last = ((listed.get(node.last_job_on(gpu) or ""), gpu) for gpu in range(node.gpu_count))
        yield from ((key, gpu) for key, gpu in last if key)
    elif node.findings:
        # A GPU's fault often ends its process, and a lost GPU lists none.
        vacant = {index for index, gpu in enumerate(gpus) if not gpu.processes}
        faulty = vacant & {finding.gpu for finding in node.findings if finding.is_fault}
        for index in sorted(faulty):
            holder = listed.get(node.last_job_on(index) or "")
            if holder := holder or (only if faulty == vacant else None):
                yield holder, index
    for index, gpu in enumerate(gpus):
        keys = {
            listed.get(process.job or "")
            or only
            or JobKey(process.job or "", "" if process.job else name, process.user or "")
            for process in gpu.processes
            if (name := process.name or "unknown")
        }
        yield from ((key, index) for key in keys)


# Released names.
Footprint = JobAllocation
