"""Pinned copies to and from each GPU, and the state of its link under that load."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace
from pydantic import Field

from gputui.burnin.check import NONE_ALLOWED, Check, Lab, Limit, Obstacle, PeerRule, Settings, Setup
from gputui.burnin.judging import NoVerdictError
from gputui.burnin.live_rules import live_findings
from gputui.core.check_results import (
    CheckResult,
    CheckVerdict,
    Execution,
    Hardware,
    Threshold,
)
from gputui.core.datasheet import PINNED_COPY_GBS
from gputui.core.model import Component, Finding
from gputui.core.telemetry import Count
from gputui.core.text import figure
from gputui.diagnosis.rules.links import NARROW_LINK
from gputui.diagnosis.rules.pcie_speed import SLOW_PCIE
from gputui.node.wire import GpuMetric

from ._per_gpu import START_UP_S, Gpu, GpuRecord, Judgement, Rate, judge_node, records_by_gpu

# Half of the lanes, or one generation less, gives half of the rate.
_HEALTHY_FLOOR = 0.6
# An uplink of Gen4 x8 gives a Gen5 GPU a quarter. No host is built to give less than this.
_ANY_BUILD_FLOOR = 0.1
# The GPUs of a node differ in how far they sit from the host's memory.
_PEER_TOLERANCE = 0.25
_TO_GPU, _FROM_GPU = "GB/s to the GPU", "GB/s from the GPU"
_NO_GPU = "it has no GPU, so there is no link to test"


class PcieSettings(Settings):
    # The driver is read about once a second, and must see each link while it is busy.
    seconds: float = Field(2, ge=1, le=3600, description="How long to copy, each way and GPU.")
    min_gbs: float | None = Field(
        None, ge=0, description="The floor; unset, it follows from the link."
    )
    width: int | None = Field(
        None, ge=1, le=32, description="The fewest PCIe lanes. Left out: [fleet] pcie_width."
    )


class PcieRecord(GpuRecord, frozen=True):
    to_gpu_gbs: Rate
    from_gpu_gbs: Rate
    #: Both ways together.
    copies: Count
    wrong_copies: Count

    @property
    def slower(self) -> tuple[float, str]:
        return min((self.to_gpu_gbs, _TO_GPU), (self.from_gpu_gbs, _FROM_GPU))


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
    links = _link_findings(lab, executions, settings.width or lab.config.fleet.pcie_width)
    rates = _rates_by_model(lab, executions)
    return [
        judge_node(
            node,
            lab.probes[node],
            executions[node],
            PcieRecord,
            partial(_judge_gpu, settings, links[node], rates[lab.probes[node].device]),
            partial(_summarise, settings),
            less_is_better=("wrong_copies",),
        )
        if node in commands
        else _without_a_gpu(node)
        for node in lab.nodes
    ]


def _link_findings(
    lab: Lab, executions: Mapping[str, Execution], width: int | None
) -> dict[str, list[Finding]]:
    """The live rules' findings on each link, as it was under the load."""
    probes = {node: lab.probes[node] for node in lab.spares} | {
        node: replace(lab.probes[node], hardware=execution.hardware or Hardware())
        for node, execution in executions.items()
    }
    busy = {
        node: [
            {GpuMetric.UTIL_PCT: 100, GpuMetric.PCIE_GEN: g.max_pcie_gen} for g in execution.load
        ]
        for node, execution in executions.items()
    }
    return {
        node: [f for f in findings if f.rule in (NARROW_LINK.id, SLOW_PCIE.id) and f.is_fault]
        for node, findings in live_findings(probes, width, busy, lab.config.rules).items()
    }


def _rates_by_model(lab: Lab, executions: Mapping[str, Execution]) -> dict[str, list[float]]:
    rates: defaultdict[str, list[float]] = defaultdict(list)
    for node, execution in executions.items():
        with contextlib.suppress(NoVerdictError):
            records = records_by_gpu(lab.probes[node], execution, PcieRecord)
            rates[lab.probes[node].device] += [record.slower[0] for record in records]
    return rates


def _without_a_gpu(node: str) -> CheckResult:
    return CheckResult(node=node, verdict=CheckVerdict.INCOMPLETE, summary=_NO_GPU, device="cpu")


def _obstacles(setup: Setup, settings: PcieSettings) -> Iterator[Obstacle]:
    yield Obstacle([n for n, probe in setup.probes.items() if not probe.cuda_devices], _NO_GPU)


def _judge_gpu(
    settings: PcieSettings,
    links: Sequence[Finding],
    peers_gbs: Sequence[float],
    gpu: Gpu,
    record: PcieRecord,
) -> Judgement:
    metrics: dict[str, float | None] = {
        "to_gpu_gbs": record.to_gpu_gbs,
        "from_gpu_gbs": record.from_gpu_gbs,
        "wrong_copies": record.wrong_copies,
    }
    faults = []
    if record.wrong_copies:
        text = f"{record.wrong_copies:,} of {record.copies:,} copies arrived damaged"
        faults.append(gpu.fault(Component.PCIE, text))
    rate, unit = record.slower
    slow, gap = [], None
    least = None if settings.min_gbs is None else Limit.setting(settings, "min_gbs")
    if settings.min_gbs is not None and rate < settings.min_gbs:
        text = f"{figure(rate)} {unit}, under min_gbs of {settings.min_gbs:g}"
        slow = [gpu.fault(Component.PCIE, text)]
    if not gpu.identity.copies_over_pcie:
        if settings.min_gbs is None:  # its own link is faster than any PCIe link
            slow += gpu.shortfall(Component.PCIE, rate, unit, PINNED_COPY_GBS[5], _ANY_BUILD_FLOOR)
            least = Limit.share_of(_ANY_BUILD_FLOOR, PINNED_COPY_GBS[5], "check", "PCIe Gen5 x16")
        return Judgement(metrics, [*faults, *slow], thresholds=_thresholds(record, least))
    gen, width = gpu.load.max_pcie_gen, gpu.health.pcie_width if gpu.health else None
    if not (gen and width and gpu.identity.max_pcie_gen):
        gap = "the driver did not show its link's generation and width"
    elif settings.min_gbs is None and (full_gbs := PINNED_COPY_GBS.get(gpu.identity.max_pcie_gen)):
        metrics["link_gbs"] = link_gbs = full_gbs * width / 16
        share, gap = _share_of_link(record, link_gbs, peers_gbs)
        slow = list(gpu.shortfall(Component.PCIE, rate, unit, link_gbs, share))
        link = f"PCIe Gen{gpu.identity.max_pcie_gen} x{width}"
        least = Limit.share_of(share, link_gbs, "link", link)
    degraded = [
        gpu.fault(Component.PCIE, finding.summary.removeprefix(f"GPU {gpu.index} "))
        for finding in links
        if finding.gpu == gpu.index
    ]
    # A degraded link explains a low rate, so only the link is reported.
    faults += degraded or slow
    metrics |= {"link_gen": gen, "link_lanes": width}
    return Judgement(metrics, faults, gap, thresholds=_thresholds(record, least))


def _thresholds(record: PcieRecord, least: Limit | None) -> list[Threshold]:
    rates = {"to_gpu_gbs": record.to_gpu_gbs, "from_gpu_gbs": record.from_gpu_gbs}
    floors = [least.floor(metric, rate) for metric, rate in rates.items()] if least else []
    return [*floors, NONE_ALLOWED.ceiling("wrong_copies", record.wrong_copies)]


def _share_of_link(
    record: PcieRecord, link_gbs: float, peers_gbs: Sequence[float]
) -> tuple[float, str | None]:
    """The share of its link's rate that a GPU must reach, and what cannot be decided.

    No driver shows the uplink, so a low rate that its peers share counts as by design.
    """
    rate, unit = record.slower
    as_its_peers = rate >= (1 - _PEER_TOLERANCE) * statistics.median_high(peers_gbs or [rate])
    by_design = as_its_peers and rate < _HEALTHY_FLOOR * link_gbs
    floor = _ANY_BUILD_FLOOR if by_design else _HEALTHY_FLOOR
    gap = None
    if len(peers_gbs) < 2 and rate < _HEALTHY_FLOOR * link_gbs:
        gap = (
            f"{figure(rate)} {unit} where its link carries {figure(link_gbs)}, and no peer shows "
            "whether that is by design; set min_gbs to settle it"
        )
    return floor, gap


def _summarise(settings: PcieSettings, metrics: Mapping[str, float]) -> str:
    to_gbs, from_gbs = metrics["to_gpu_gbs"], metrics["from_gpu_gbs"]
    summary = f"{figure(to_gbs)} {_TO_GPU}, {figure(from_gbs)} back"
    if "link_gen" in metrics:
        summary += f", Gen{metrics['link_gen']:.0f} x{metrics['link_lanes']:.0f}"
    if "link_gbs" not in metrics:
        return summary + "; no floor is known for this link" * (settings.min_gbs is None)
    if min(to_gbs, from_gbs) < _HEALTHY_FLOOR * metrics["link_gbs"]:
        return f"{summary}; far under the link's {figure(metrics['link_gbs'])}, as its peers are"
    return summary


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
    obstacles=_obstacles,
)
