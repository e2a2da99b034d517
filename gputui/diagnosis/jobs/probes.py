"""What the agents find out about jobs from outside: NCCL's RAS, and the loaders' workers."""

import functools
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gputui.core.telemetry import GpuLoader, Loaders, Ras, RasAnswer
from gputui.diagnosis.jobs.model import Culprit, JobKey
from gputui.diagnosis.jobs.wording import ranks
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import Renumbering

if TYPE_CHECKING:
    from gputui.diagnosis.jobs.footprint import JobAllocation
    from gputui.diagnosis.jobs.ras import RasRank, RasReading, RasStatus

_ANSWERS_KEPT = 6
#: Each node's answer covers the whole job, and a large one takes milliseconds to read.
_NODES_READ = 3
_AWAITED_LISTED = 4
_PROBLEMS = {
    "timeout": "did not answer in time",
    "refused": "refused or dropped the connection",
    "too-long": "gave an answer that is too long",
}
_ABSENCES = {"dead": "is dead", "unresponsive": "does not answer", "behind": "is behind"}

#: The nodes that have each of a job's processes, by its pid and GPU.
_Places = dict[tuple[int | None, int | None], list[str]]


class AwaitedRank(NamedTuple):
    number: int | None
    #: None if its pid is on none of the job's watched nodes, or on several.
    node: str | None
    gpu: int | None


class RasEvidence(NamedTuple):
    lines: tuple[str, ...]
    #: None if RAS does not show whether collectives go on.
    progressing: bool | None = None
    awaited: tuple[AwaitedRank, ...] = ()
    #: The awaited ranks are dead or do not answer. One that is only behind may be saving.
    has_lost_ranks: bool = False

    @property
    def culprit(self) -> Culprit | None:
        """It is never explained by a finding, so it never leads to a drain."""
        for rank in self.awaited:
            if rank.number is not None and rank.node:
                return Culprit(rank.number, rank.node, rank.gpu, "absent")
        return None

    @property
    def waiting_for(self) -> str:
        """The end of a summary, such as ", waiting for rank 3"."""
        numbers = [rank.number for rank in self.awaited if rank.number is not None]
        return f", waiting for {ranks(numbers)}" if numbers else ""


class LoaderUse(NamedTuple):
    """Of the job's GPUs that are mostly idle and have workers: how many, and a typical one."""

    gpus: int
    workers: int
    busy_pct: float


@dataclass
class _Answer:
    given: RasAnswer

    @functools.cached_property
    def status(self) -> "RasStatus | None":
        from gputui.diagnosis.jobs import ras  # only a hung job needs it

        return ras.unpack(self.given.packed)


class JobProbes:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._loaders: dict[int, dict[int, GpuLoader]] = {}
        self._rounds: dict[int, Ras] = {}
        self._answers: dict[int, deque[_Answer]] = {}
        self._evidence: dict[JobKey, RasEvidence | None] = {}

    def take(self, node: Node, report: Ras | Loaders) -> None:
        if isinstance(report, Loaders):
            self._loaders[node.index] = {loader.gpu: loader for loader in report.gpus}
            return
        self._evidence.clear()
        if report.answers is None:
            self._rounds.pop(node.index, None)
            self._answers.pop(node.index, None)
        else:
            self._rounds[node.index] = report
            kept = self._answers.setdefault(node.index, deque(maxlen=_ANSWERS_KEPT))
            kept.extendleft(map(_Answer, report.answers))

    def renumber(self, moves: Renumbering) -> None:
        self._loaders, self._rounds = moves.keys(self._loaders), moves.keys(self._rounds)
        self._answers = moves.keys(self._answers)
        self._evidence.clear()

    def forget(self, node: Node) -> None:
        """Its agent has gone, and the next one will not withdraw what this one reported."""
        self._loaders.pop(node.index, None)
        self.take(node, Ras())

    def loaders_of(self, allocation: "JobAllocation") -> LoaderUse | None:
        if allocation.nodes.isdisjoint(self._loaders):
            return None
        found = (self._loaders.get(node, {}).get(gpu) for node, gpu in allocation.gpus)
        if not (loaders := [loader for loader in found if loader]):
            return None
        workers = statistics.median_low(loader.workers for loader in loaders)
        return LoaderUse(len(loaders), workers, statistics.median(x.busy_pct for x in loaders))

    def ras_of(self, key: JobKey, allocation: "JobAllocation") -> RasEvidence | None:
        """None unless one of its nodes has looked for RAS."""
        if allocation.nodes.isdisjoint(self._rounds):
            return None
        if key not in self._evidence:
            self._evidence[key] = self._read(key, allocation)
        return self._evidence[key]

    def _read(self, key: JobKey, allocation: "JobAllocation") -> RasEvidence:
        from gputui.diagnosis.jobs import ras

        asked = [index for index in sorted(allocation.nodes) if self._answers.get(index)]
        if not asked:
            return RasEvidence(("NCCL's RAS is missing: nothing listens on its port",))
        places = self._places(key, allocation)
        asked.sort(key=lambda index: self._answers[index][0].given.problem is not None)
        for index in asked[:_NODES_READ]:
            answers = self._answers[index]
            own = (a.status for a in answers if a.status and _lists_one_of(a.status, places))
            # An answer that was good says nothing of the present once the port fails.
            if answers[0].status and (latest := next(own, None)):
                return _evidence(ras.reading_of(latest, next(own, None)), places)
        answer = self._answers[asked[0]][0]
        why = _PROBLEMS.get(answer.given.problem or "") or (
            "named none of this job's processes" if answer.status else "gave an unreadable answer"
        )
        where = f"port {answer.given.port} of {self._nodes[asked[0]].name}"
        return RasEvidence((f"NCCL's RAS is missing: {where} {why}",))

    def _places(self, key: JobKey, allocation: "JobAllocation") -> _Places:
        places: _Places = defaultdict(list)
        for index, gpu in allocation.gpus:
            node = self._nodes[index]
            for health in node.health.gpus[gpu : gpu + 1] if node.health else ():
                for process in health.processes:
                    if not key.scheduler_id or process.job in (None, key.id):
                        places[process.pid, gpu].append(node.name)
                        places[process.pid, None].append(node.name)
        for index in allocation.nodes & self._rounds.keys():
            for gpu, pid, job in self._rounds[index].exited:
                if job == key.id:
                    places[pid, gpu].append(self._nodes[index].name)
        return dict(places)


def _lists_one_of(status: "RasStatus", places: _Places) -> bool:
    return any((rank.pid, rank.gpu) in places for rank in status.processes.values())


def _evidence(reading: "RasReading", places: _Places) -> RasEvidence:
    if reading.progressing:
        return RasEvidence(("NCCL's RAS: its counts of collectives grow",), True)
    awaited = tuple(_placed(rank, places) for rank in reading.awaited)
    lines = [
        f"NCCL's RAS: {_named(rank, placed.node)} {_ABSENCES[reading.absence or 'behind']}"
        for rank, placed in zip(reading.awaited[:_AWAITED_LISTED], awaited, strict=False)
    ]
    if reading.mismatch:
        behind, ahead = reading.mismatch
        lines.append(
            f"NCCL's RAS: the counts stand still, with {behind.size:,} at collective"
            f" {behind.launched:,} and {ahead.size:,} at {ahead.launched:,}"
        )
    elif reading.progressing is False:
        lines.append("NCCL's RAS: the counts of collectives stand still")
    elif not lines:
        lines.append("NCCL's RAS: every rank answers; whether its counts grow is not known yet")
    is_lost = reading.absence in ("dead", "unresponsive")
    return RasEvidence(tuple(lines), reading.progressing, awaited, is_lost)


def _placed(rank: "RasRank", places: _Places) -> AwaitedRank:
    nodes = set(places.get((rank.pid, rank.gpu), ()))
    return AwaitedRank(rank.number, nodes.pop() if len(nodes) == 1 else None, rank.gpu)


def _named(rank: "RasRank", node: str | None) -> str:
    name = "a rank" if rank.number is None else f"rank {rank.number}"
    if rank.pid is None:
        return name
    gpu = "" if rank.gpu is None else f", GPU {rank.gpu}"
    return f"{name} (pid {rank.pid} on {node or rank.host}{gpu})"
