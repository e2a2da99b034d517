"""The demo's two builds of node, by vendor. Their figures are invented."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gputui.demo import amd_node, hardware
from gputui.demo.hardware import SimulatedNode
from gputui.demo.scenario import NodePlan


class Build(NamedTuple):
    node: Callable[[NodePlan, Path], SimulatedNode]
    model: str
    #: Its GPUs' type in Slurm.
    gres: str
    tflops: float
    memory_gbs: float
    memory_bytes: int
    #: Of an all-reduce inside the node.
    busbw_gbs: float
    core_limit_c: int
    memory_limit_c: int


BUILDS = {
    "nvidia": Build(
        node=SimulatedNode,
        model=hardware.MODEL,
        gres="h100",
        tflops=660,
        memory_gbs=2600,
        memory_bytes=85_000_000_000,
        busbw_gbs=472,
        core_limit_c=87,
        memory_limit_c=hardware.HBM_LIMIT_C,
    ),
    "amd": Build(
        node=amd_node.SimulatedAmdNode,
        model=amd_node.MODEL,
        gres="mi300x",
        tflops=620,
        memory_gbs=3900,
        memory_bytes=205_800_000_000,
        busbw_gbs=316,
        core_limit_c=amd_node.HOTSPOT_LIMIT_C,
        memory_limit_c=amd_node.HBM_LIMIT_C,
    ),
}


def simulated_node(plan: NodePlan, root: Path) -> SimulatedNode:
    return BUILDS[plan.vendor].node(plan, root)
