"""Pinned copies to and from each GPU, and the state of its link under that load."""

from collections.abc import Iterator, Mapping
from functools import partial

from pydantic import Field

from gputui.burnin.check import Check, Lab, PeerRule, Settings
from gputui.burnin.datasheet import PINNED_COPY_GBS
from gputui.model import Component
from gputui.results import CheckResult, Fault, Verdict
from gputui.telemetry import Count
from gputui.text import figure

from ._per_gpu import START_UP_S, Gpu, GpuRecord, Judgement, Rate, judge_node

# Half of the lanes, or one generation less, gives half of the rate.
_HEALTHY_FLOOR = 0.6
# The GPUs of a node differ in how far they sit from the host's memory.
_PEER_TOLERANCE = 0.25
_TO_GPU, _FROM_GPU = "GB/s to the GPU", "GB/s from the GPU"


class PcieSettings(Settings):
    # NVML is read about once a second, and must see each link while it is busy.
    seconds: float = Field(2, ge=1, le=3600, description="How long to copy, each way and GPU.")
    min_gbs: float | None = Field(
        None, ge=0, description="The floor; unset, it follows from the link."
    )


class PcieRecord(GpuRecord, frozen=True):
    to_gpu_gbs: Rate
    from_gpu_gbs: Rate
    #: Both ways together.
    copies: Count
    wrong_copies: Count


async def run(lab: Lab, settings: PcieSettings) -> list[CheckResult]:
    commands = {
        node: lab.workload(
            "pcie",
            {"seconds": settings.seconds},
            START_UP_S + gpus * (2 * settings.seconds + 10),
            with_hardware=True,
        )
        for node in lab.nodes
        if (gpus := len(lab.probes[node].cuda_devices))
    }
    executions = await lab.execute("pcie", commands) if commands else {}
    return [
        judge_node(
            node,
            lab.probes[node],
            executions[node],
            PcieRecord,
            partial(_judge_gpu, settings),
            _summarise,
            less_is_better=("wrong_copies",),
        )
        if node in commands
        else _without_a_gpu(node)
        for node in lab.nodes
    ]


def _without_a_gpu(node: str) -> CheckResult:
    summary = "it has no GPU, so there is no link to test"
    return CheckResult(node=node, verdict=Verdict.INCOMPLETE, summary=summary, device="cpu")


def _judge_gpu(settings: PcieSettings, gpu: Gpu, record: PcieRecord) -> Judgement:
    metrics: dict[str, float | None] = {
        "to_gpu_gbs": record.to_gpu_gbs,
        "from_gpu_gbs": record.from_gpu_gbs,
        "wrong_copies": record.wrong_copies,
    }
    faults = []
    if record.wrong_copies:
        text = f"{record.wrong_copies:,} of {record.copies:,} copies arrived damaged"
        faults.append(gpu.fault(Component.PCIE, text))
    if gpu.identity.shares_host_memory:
        return Judgement(metrics, faults)  # its copies do not go over PCIe
    gen, width = gpu.load.max_pcie_gen, gpu.health.pcie_width if gpu.health else None
    # A degraded link explains a low rate, so it is told alone.
    faults += [*_degraded_link(gpu, gen, width)] or [*_slow_copies(gpu, record, settings.min_gbs)]
    seen = gen and width and gpu.identity.max_pcie_gen and gpu.identity.max_pcie_width
    gap = None if seen else "NVML did not show its link's generation and width"
    return Judgement(metrics | {"link_gen": gen, "link_lanes": width}, faults, gap)


def _degraded_link(gpu: Gpu, gen: float | None, width: int | None) -> Iterator[Fault]:
    """NVML's maxima allow for the slot, so a Gen5 card in a Gen4 host is not to blame."""
    full_gen, full_width = gpu.identity.max_pcie_gen, gpu.identity.max_pcie_width
    if width and full_width and width < full_width:
        yield gpu.fault(Component.PCIE, f"PCIe link is x{width}, not x{full_width}")
    if gen and full_gen and gen < full_gen:
        text = f"PCIe link is Gen{gen:.0f} under load, not Gen{full_gen}"
        yield gpu.fault(Component.PCIE, text)


def _slow_copies(gpu: Gpu, record: PcieRecord, min_gbs: float | None) -> Iterator[Fault]:
    gen, width = gpu.identity.max_pcie_gen, gpu.identity.max_pcie_width
    rate, unit = min((record.to_gpu_gbs, _TO_GPU), (record.from_gpu_gbs, _FROM_GPU))
    if min_gbs is not None:
        if rate < min_gbs:
            yield gpu.fault(Component.PCIE, f"{figure(rate)} {unit}, under min_gbs of {min_gbs:g}")
    elif gen and width and gen in PINNED_COPY_GBS:
        healthy = PINNED_COPY_GBS[gen] * width / 16
        yield from gpu.shortfall(Component.PCIE, rate, unit, healthy, _HEALTHY_FLOOR)


def _summarise(metrics: Mapping[str, float]) -> str:
    rates = f"{figure(metrics['to_gpu_gbs'])} {_TO_GPU}, {figure(metrics['from_gpu_gbs'])} back"
    if "link_gen" not in metrics:
        return rates
    return f"{rates}, Gen{metrics['link_gen']:.0f} x{metrics['link_lanes']:.0f}"


CHECK = Check(
    name="pcie",
    summary="Pinned copies both ways for each GPU, and the link's state under load",
    settings=PcieSettings,
    run=run,
    expected_s=lambda settings, nodes: 15 + 8 * (2 * settings.seconds + 1),
    peer_rules=(
        PeerRule("to_gpu_gbs", _TO_GPU, Component.PCIE, _PEER_TOLERANCE),
        PeerRule("from_gpu_gbs", _FROM_GPU, Component.PCIE, _PEER_TOLERANCE),
    ),
)
