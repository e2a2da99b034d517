"""The demo's scenario, scaled to a fleet of any size."""

import functools
import importlib.resources
import math
import tomllib
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")

GPUS = 8
DELIVERED = "t1"

FaultKind = Literal[
    "unreachable",
    "old-ecc-counts",
    "slow-clock",
    "hot-hbm",
    "job-xid",
    "off-the-bus",
    "bad-cable",
    "hot-rack",
    "narrow-link",
    "double-bit-error",
    "stuck-loader",
    "wrong-results",
    "weak-cable",
    "fatal-error",
]


class Load(Struct, frozen=True):
    """What a job's GPUs and hosts read."""

    power_w: int
    util_pct: int = 96
    memory_util_pct: int = 48
    cpu_pct: int = 38

    @property
    def is_stalled(self) -> bool:
        """Its GPUs spin in a collective, or are idle."""
        return self.memory_util_pct == 0


class Saves(Struct, frozen=True):
    every_steps: int
    stall_s: float
    gb: int


class Loop(Struct, frozen=True):
    """A training step, on healthy nodes."""

    compute_s: float
    dataloader_s: float = 0.004
    collective_s: float = 0.02
    copied_mb: int = 64
    pinned: bool = True
    workers: int = 8
    saves: Saves | None = None
    first_step_s: float = 48
    #: The step time yesterday.
    yesterday_s: float | None = None
    #: The work of the last of four pipeline stages, as a multiple of the others'.
    last_stage: float = 1

    @property
    def copy_s(self) -> float:
        return self.copied_mb / (50_000 if self.pinned else 8_000)


class Job(Struct, frozen=True):
    id: str
    user: str
    name: str
    first: int
    last: int
    load: Load
    #: None if it is not timed.
    loop: Loop | None = None
    ended_at_s: float = math.inf


class Drain(Struct, frozen=True):
    node: int
    by: str
    reason: str


class ScriptedFault(Struct, frozen=True):
    node: int
    kind: FaultKind
    at_s: float
    gpu: int = 0


class AmdTranche(Struct, frozen=True):
    """Its nodes are numbered from 1, and do not scale."""

    name: str
    region: str
    delivered_days_ago: int
    accepted_days_ago: int
    jobs: list[Job]
    faults: list[ScriptedFault]


class _Scenario(Struct, frozen=True):
    nodes: int
    nodes_per_rack: int
    new_from: int
    jobs: list[Job]
    drained: list[Drain]
    faults: list[ScriptedFault]
    amd: AmdTranche


class Placement(Struct, frozen=True):
    """A node's part in a job."""

    job: Job
    first_rank: int
    world: int
    #: The faults of all the job's nodes.
    faults: tuple[ScriptedFault, ...]

    def work_of(self, gpu: int) -> float:
        is_last_stage = 4 * (self.first_rank + gpu) >= 3 * self.world
        return self.job.loop.last_stage if self.job.loop and is_last_stage else 1


class NodePlan(Struct):
    name: str
    rack: str
    tranche: str
    place: Placement | None = None
    drain: Drain | None = None
    faults: list[ScriptedFault] = []
    reboots: int = 0
    vendor: str = "nvidia"

    @property
    def boot_id(self) -> str:
        return f"simulated-{self.name}" + f"-{self.reboots}" * bool(self.reboots)

    @property
    def job(self) -> Job | None:
        """The job that is still running here."""
        return self.place.job if self.place and self.place.job.ended_at_s > 0 else None


def read_scenario(shape: type[T]) -> T:
    return msgspec.convert(_scenario(), shape)


@functools.cache
def _scenario() -> dict[str, object]:
    file = importlib.resources.files("gputui.fixtures") / "demo.toml"
    return tomllib.loads(file.read_text("utf-8"))


def numbered(fleet: list[NodePlan], number: int, told_for: int) -> NodePlan:
    """The node that corresponds to node `number` in a scenario written for `told_for` nodes."""
    return fleet[min(len(fleet) - 1, -((1 - number) * len(fleet) // told_for))]


def plan_fleet(size: int) -> list[NodePlan]:
    scenario = read_scenario(_Scenario)

    def number_at(index: int) -> int:
        return index * scenario.nodes // size + 1

    fleet = [
        NodePlan(
            name=f"gpu{index + 1:0{max(3, len(str(size)))}}",
            rack=f"r{index // scenario.nodes_per_rack + 1:0{max(2, len(str(size // 4)))}}",
            tranche=DELIVERED if number_at(index) < scenario.new_from else "t2",
        )
        for index in range(size)
    ]

    for drain in scenario.drained:
        numbered(fleet, drain.node, scenario.nodes).drain = drain
    for fault in scenario.faults:
        target = numbered(fleet, fault.node, scenario.nodes)
        for node in fleet:
            if node is target or (fault.kind == "hot-rack" and node.rack == target.rack):
                node.faults.append(fault)
    for job in scenario.jobs:
        place(job, [node for n, node in enumerate(fleet) if job.first <= number_at(n) <= job.last])
    return fleet


def amd_tranche() -> AmdTranche:
    return read_scenario(_Scenario).amd


def plan_amd_nodes(count: int) -> list[NodePlan]:
    scenario = read_scenario(_Scenario)
    nodes = [
        NodePlan(
            name=f"mi{index + 1:02}",
            rack=f"m{index // scenario.nodes_per_rack + 1:02}",
            tranche=scenario.amd.name,
            faults=[fault for fault in scenario.amd.faults if fault.node == index + 1],
            vendor="amd",
        )
        for index in range(count)
    ]
    for job in scenario.amd.jobs:
        place(job, nodes[job.first - 1 : job.last])
    return nodes


def place(job: Job, nodes: list[NodePlan]) -> None:
    faults = tuple(fault for node in nodes for fault in node.faults)
    for index, node in enumerate(nodes):
        node.place = Placement(job, index * GPUS, len(nodes) * GPUS, faults)


# Released names.
Fault = ScriptedFault
read_story = read_scenario
