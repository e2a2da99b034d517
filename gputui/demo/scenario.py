"""The demo's story, fitted to a fleet of any size."""

import importlib.resources
import tomllib
from typing import Literal

import msgspec
from msgspec import Struct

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
    "wrong-results",
    "weak-cable",
]


class Job(Struct, frozen=True):
    id: str
    user: str
    name: str
    first: int
    last: int
    power_w: int


class Drain(Struct, frozen=True):
    node: int
    by: str
    reason: str


class Fault(Struct, frozen=True):
    node: int
    kind: FaultKind
    at_s: float
    gpu: int = 0


class _Story(Struct, frozen=True):
    nodes: int
    nodes_per_rack: int
    new_from: int
    jobs: list[Job]
    drained: list[Drain]
    faults: list[Fault]


class NodePlan(Struct):
    name: str
    rack: str
    tranche: str
    job: Job | None
    drain: Drain | None = None
    faults: list[Fault] = []


def plan_fleet(size: int) -> list[NodePlan]:
    text = (importlib.resources.files("gputui.fixtures") / "demo.toml").read_text("utf-8")
    story = msgspec.convert(tomllib.loads(text), _Story)

    def number_at(index: int) -> int:
        return index * story.nodes // size + 1

    def job_at(index: int) -> Job | None:
        number = number_at(index)
        return next((job for job in story.jobs if job.first <= number <= job.last), None)

    fleet = [
        NodePlan(
            name=f"gpu{index + 1:0{max(3, len(str(size)))}}",
            rack=f"r{index // story.nodes_per_rack + 1:0{max(2, len(str(size // 4)))}}",
            tranche="t1" if number_at(index) < story.new_from else "t2",
            job=job_at(index),
        )
        for index in range(size)
    ]

    def node_numbered(number: int) -> NodePlan:
        return fleet[min(size - 1, -((1 - number) * size // story.nodes))]

    for drain in story.drained:
        node_numbered(drain.node).drain = drain
    for fault in story.faults:
        struck = node_numbered(fault.node)
        for node in fleet:
            if node is struck or (fault.kind == "hot-rack" and node.rack == struck.rack):
                node.faults.append(fault)
    return fleet
