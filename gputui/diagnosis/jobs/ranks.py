"""Ranks as nodes report them, and which of them make up a job now."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gputui.core.telemetry import RankTimings, Span
from gputui.diagnosis.jobs.model import JobKey, Rank, Work
from gputui.diagnosis.node import Node

_STALE_AFTER_S, _STALE_AFTER_STEPS = 60, 10
# A large job has thousands of ranks, and these pass over them several times quicker than a lambda.
RANK_NUMBER, _STATE = operator.attrgetter("told.rank"), operator.attrgetter("told.state")
# A job's ranks share one key, which is then compared by identity.
_key = functools.lru_cache(maxsize=4096)(JobKey)


class Pace(Struct, frozen=True, gc=False):
    """Seconds a step, without the rank's checkpoints and evaluations. What is not measured is 0."""

    step_s: float
    dataloader_s: float
    pcie_s: float
    #: All but its wait in collectives. The rank with the most of this sets the pace.
    own_s: float
    #: The part of its computing that lay in a few very long steps.
    pause_s: float = 0.0

    @property
    def compute_s(self) -> float:
        return max(0.0, self.own_s - self.dataloader_s - self.pcie_s)

    def spent_s(self, work: Work) -> float:
        if work == "compute":
            return self.compute_s
        return self.dataloader_s if work == "dataloader" else self.pcie_s


class RankReport(Struct, frozen=True, gc=False):
    key: JobKey
    node_index: int
    rank: Rank
    #: The timings as the rank reported them.
    told: RankTimings
    pace: Pace | None
    heard_at: float

    @property
    def running(self) -> bool:
        return self.told.state == "running"

    @property
    def is_stale(self) -> bool:
        """It goes on working, but the hook no longer sees its steps."""
        since_s = self.told.since_step_s or 0
        if since_s <= _STALE_AFTER_S or not (self.running and self.pace):
            return False
        return since_s > max(_STALE_AFTER_STEPS * self.pace.step_s, 2 * self.told.quiet_s)

    @property
    def started_at(self) -> float:
        return self.heard_at - self.told.started_s

    @property
    def quiet_since(self) -> float:
        return self.heard_at - self.told.quiet_s


def reading_of(told: RankTimings, node: Node, at: float) -> RankReport:
    return readings_of([told], node, at)[0]


def readings_of(ranks: Iterable[RankTimings], node: Node, at: float) -> list[RankReport]:
    readings, name, by_uuid = [], node.name, _gpus_by_uuid(node)
    for told in ranks:
        pace = pace_of(told.recent)
        shares = _own_shares(told.recent) if told.recent else ()
        gpu, step_s = _gpu_of(told, node, by_uuid), pace.step_s if pace else None
        rank = Rank(
            told.rank, name, gpu, told.state, told.phase, told.quiet_s, told.steps, step_s, *shares
        )
        key = _key(told.job_id, told.job, told.user)
        readings.append(RankReport(key, node.index, rank, told, pace, at))
    return readings


def step_s_of(span: Span) -> float:
    """Without checkpoints and evaluations. It is not above 0 if the span holds no step."""
    if span.steps < 1:
        return 0.0
    return (span.wall_s - (span.checkpoint_s or 0.0) - (span.evaluation_s or 0.0)) / span.steps


def pace_of(span: Span | None) -> Pace | None:
    if span is None or (step_s := step_s_of(span)) <= 0:
        return None
    # A fleet has tens of thousands of ranks, and comparing costs less than `min` and `max`.
    steps = span.steps
    if (loading_s := (span.dataloader_s or 0.0) / steps) > step_s:
        loading_s = step_s
    if (copying_s := (span.pcie_s or 0.0) / steps) > step_s - loading_s:
        copying_s = step_s - loading_s
    if (own_s := step_s - (span.collective_s or 0.0) / steps) < loading_s + copying_s:
        own_s = loading_s + copying_s
    return Pace(step_s, loading_s, copying_s, own_s, (span.pause_s or 0.0) / steps)


def _own_shares(span: Span) -> tuple[float | None, ...]:
    """Compute, dataloader, PCIe, checkpoint, collective and evaluation."""
    loading, copying, saving = span.dataloader_s, span.pcie_s, span.checkpoint_s
    waiting, evaluating = span.collective_s, span.evaluation_s
    blocked_s = (
        (loading or 0.0)
        + (copying or 0.0)
        + (saving or 0.0)
        + (waiting or 0.0)
        + (evaluating or 0.0)
    )
    wall_s = blocked_s if blocked_s > span.wall_s else span.wall_s
    # None and 0 stay as they are.
    return (
        1 - blocked_s / wall_s,
        loading and loading / wall_s,
        copying and copying / wall_s,
        saving and saving / wall_s,
        waiting and waiting / wall_s,
        evaluating and evaluating / wall_s,
    )


def _gpus_by_uuid(node: Node) -> dict[str, int]:
    listed = reversed(list(enumerate(node.gpus)))
    return {gpu.uuid.removeprefix("GPU-"): index for index, gpu in listed if gpu.uuid}


def _gpu_of(timings: RankTimings, node: Node, by_uuid: Mapping[str, int]) -> int | None:
    if isinstance(timings.gpu, int):
        return timings.gpu if timings.gpu < len(node.gpus) else None
    if timings.gpu:
        if (index := by_uuid.get(timings.gpu.removeprefix("GPU-"))) is not None:
            return index
        if (at_address := node.gpu_at(timings.gpu)) is not None:
            return at_address
    gpus = enumerate(node.health.gpus if node.health else ())
    used = [index for index, gpu in gpus if any(p.pid == timings.pid for p in gpu.processes)]
    return used[0] if len(used) == 1 else None


def by_job(readings: Iterable[RankReport]) -> dict[JobKey, list[RankReport]]:
    jobs: dict[JobKey, list[RankReport]] = defaultdict(list)
    for key, neighbours in itertools.groupby(readings, operator.attrgetter("key")):
        jobs[key].extend(neighbours)
    return jobs


def current(readings: list[RankReport]) -> list[RankReport]:
    """In order of rank, each once, and without those left from an earlier launch."""
    if set(map(_STATE, readings)) != {"running"} and readings:
        last_start = max(reading.started_at for reading in readings)
        readings = [
            r
            for r in readings
            if r.running or r.quiet_since >= last_start or r.started_at == last_start
        ]
    numbers = list(map(RANK_NUMBER, readings))
    if len(set(numbers)) == len(readings):
        return list(readings) if numbers == sorted(numbers) else sorted(readings, key=RANK_NUMBER)
    # On a shared file system every node sees every file. The rank runs on the one that it names.
    once: dict[object, RankReport] = {}
    for reading in readings:
        timings = reading.told
        source = (timings.file, timings.rank, timings.pid, timings.host or reading.rank.node)
        if once.setdefault(source, reading) is not reading and _runs_on_reporting_node(reading):
            once[source] = reading
    return sorted(once.values(), key=RANK_NUMBER)


def _runs_on_reporting_node(reading: RankReport) -> bool:
    return (reading.told.host or "").partition(".")[0] == reading.rank.node.partition(".")[0]


# Released names.
Reading = RankReport
