"""Lemons: nodes on which jobs die more often than their share of the work explains."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputui.core.fault_columns import Floats, Mask
from gputui.core.job_records import JobRecord, JobStatus
from gputui.history.batch_or_site import ERROR_RATE
from gputui.history.statistics import chance_of_at_least, holm

Indices = NDArray[np.intp]

_DIED = (JobStatus.FAILED, JobStatus.NODE_FAILURE)
_MOST_ROUNDS = 20


class LemonNode(NamedTuple):
    node: str
    jobs: int
    died: int
    expected: float
    #: After Holm's correction for every node that ran a job.
    p: float


class _Jobs(NamedTuple):
    died: Mask
    hours: Floats
    #: Larger jobs die more, so each is compared with those of its size: 1 node, 2 to 3, 4 to 7…
    size: Indices
    #: The same for jobs of one user and one name.
    script: Indices


def find_lemons(records: Sequence[JobRecord]) -> list[LemonNode]:
    """The clearest first. A fleet with no lemon has one named at most ERROR_RATE of the time."""
    records = [each for each in records if each.nodes and each.status is not JobStatus.ENDED]
    if not records:
        return []
    widths = np.array([len(each.nodes) for each in records])
    jobs = _Jobs(
        np.array([each.status in _DIED for each in records]),
        np.array([_hours(each) for each in records]),
        np.log2(widths).astype(np.intp),
        _coded((each.user, each.name) for each in records)[1],
    )
    names, node = _coded(itertools.chain.from_iterable(each.nodes for each in records))
    job = np.repeat(np.arange(len(records)), widths)
    groups, group = np.unique(jobs.script[job] * len(names) + node, return_inverse=True)
    counted, lemons = np.ones(len(records), bool), list[LemonNode]()
    # A lemon's jobs die on their other nodes too. So they are left out, and the rest tested again.
    for _ in range(_MOST_ROUNDS):
        runs, died, expected = _by_node(jobs, counted, job, group, groups, len(names))
        p = holm(chance_of_at_least(died, expected))
        if p.min() > ERROR_RATE:
            break
        # Several are the clearest if they ran the same jobs, and then none can be ruled out.
        worst = np.flatnonzero(p <= p.min() * (1 + 1e-6))
        lemons += [
            LemonNode(str(names[n]), int(runs[n]), int(died[n]), float(expected[n]), float(p[n]))
            for n in worst
        ]
        counted[job[np.isin(node, worst)]] = False
    return lemons


def _by_node(
    jobs: _Jobs, counted: Mask, job: Indices, group: Indices, groups: Indices, nodes: int
) -> tuple[Floats, Floats, Floats]:
    """Jobs, deaths and expected deaths. A group is one script's runs on one node."""
    died, hours = jobs.died & counted, jobs.hours * counted
    deaths = np.bincount(jobs.size, died)
    by_hours = (deaths / np.maximum(1e-9, np.bincount(jobs.size, hours)))[jobs.size] * hours
    # Many jobs die as they start, so a node of short jobs is also allowed its share by count.
    by_count = (deaths / np.maximum(1, np.bincount(jobs.size, counted)))[jobs.size] * counted
    script, node = np.divmod(groups, nodes)
    runs, lost = (np.bincount(group, each[job]) for each in (counted, died))
    # A script that died on a node, and is no better elsewhere, explains its further deaths there.
    runs_elsewhere = np.bincount(jobs.script, counted)[script] - runs
    lost_elsewhere = np.bincount(jobs.script, died)[script] - lost
    repeats = np.where(lost > 1, (runs - 1) * (lost_elsewhere + 1) / (runs_elsewhere + 1), 0)
    shares = (
        np.bincount(node, np.maximum(np.bincount(group, each[job]), repeats), nodes)
        for each in (by_hours, by_count)
    )
    return (
        np.bincount(node, runs, nodes).astype(float),
        np.bincount(node, lost, nodes).astype(float),
        np.maximum(*shares),
    )


def _hours(job: JobRecord) -> float:
    return max(0.0, job.ended_at - job.started_at) / 3600 if job.started_at and job.ended_at else 0


def _coded(values: Iterable[Hashable]) -> tuple[list[Hashable], Indices]:
    codes: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)
    found = np.fromiter(map(codes.__getitem__, values), np.intp)
    return list(codes), found
