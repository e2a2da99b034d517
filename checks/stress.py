"""Matrix products on all GPUs at once: the sustained rate, heat, and silently wrong results."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pydantic import Field

from gputui.burnin.check import NONE_ALLOWED, Check, Lab, Limit, PeerRule, Probe, Settings
from gputui.burnin.judging import NoVerdictError
from gputui.core.check_results import BlamedPart, CheckResult, Execution
from gputui.core.model import Component
from gputui.core.telemetry import Count
from gputui.core.text import counted, figure, number

from ._floors import compute_floor
from ._per_gpu import START_UP_S, Gpu, GpuRecord, Judgement, Rate, judge_node, records_by_gpu

_GPU_SECONDS, _CPU_SECONDS = 60, 2
# A long run is limited by power: healthy GPUs reach a half to three quarters.
_DATASHEET_FLOOR = 0.4
_LESS_IS_BETTER = (
    "wrong_products",
    "nonfinite_products",
    "max_temperature_c",
    "max_memory_temperature_c",
    "max_power_w",
    "throttled_share",
)


class StressSettings(Settings):
    seconds: float | None = Field(
        None,
        gt=0,
        le=7 * 86400,
        description=f"How long the load lasts: {_GPU_SECONDS} on GPUs, {_CPU_SECONDS} on a CPU.",
    )
    max_throttled_share: float = Field(
        0.1, ge=0, le=1, description="The share of the time that a GPU may be throttled."
    )


class StressRecord(GpuRecord, frozen=True):
    #: Over the second half of the run, when the GPU is hot.
    tflops: Rate
    products: Count
    #: Those that differ in any bit from the first product of the same matrices.
    wrong_products: Count
    nonfinite_products: Count
    #: A hash of the first products. Healthy devices of one `platform` give the same hash.
    digest: str
    #: The model, the libraries' versions and the matrices' size.
    platform: str


class Mismatch(NamedTuple):
    """A device whose products differ from those of others that should give the same."""

    text: str
    #: If false, the vote cannot tell which hardware is wrong, if any is.
    outvoted: bool


#: A node, and the index of one of its devices.
Voter = tuple[str, int]


async def run(lab: Lab, settings: StressSettings) -> list[CheckResult]:
    commands = {}
    for node in lab.nodes:
        default = _GPU_SECONDS if lab.probes[node].cuda_devices else _CPU_SECONDS
        seconds = settings.seconds or default
        commands[node] = lab.workload("stress", {"seconds": seconds}, seconds + START_UP_S)
    executions = await lab.execute("stress", commands)
    mismatches = {
        voter: mismatch
        for digests in _digest_groups(lab.probes, executions)
        for voter, mismatch in _vote(digests)
    }
    return [
        judge_node(
            node,
            lab.probes[node],
            executions[node],
            StressRecord,
            partial(_judge_gpu, settings, mismatches, node),
            _summarise,
            _LESS_IS_BETTER,
        )
        for node in lab.nodes
    ]


def _digest_groups(
    probes: Mapping[str, Probe], executions: Mapping[str, Execution]
) -> list[dict[Voter, str]]:
    """The groups of digests that should be equal.

    A device that disagrees with itself has no vote.
    """
    groups: dict[tuple[str, str | None], dict[Voter, str]] = defaultdict(dict)
    for node, execution in executions.items():
        driver = probes[node].hardware.driver_version
        with suppress(NoVerdictError):
            for record in records_by_gpu(probes[node], execution, StressRecord):
                if not record.wrong_products and not record.nonfinite_products:
                    groups[record.platform, driver][node, record.gpu] = record.digest
    return list(groups.values())


def _vote(digests: Mapping[Voter, str]) -> Iterator[tuple[Voter, Mismatch]]:
    winner, votes = Counter(digests.values()).most_common(1)[0]
    has_majority = votes * 2 > len(digests)
    on_node = Counter((node, digest) for (node, _), digest in digests.items())
    for (node, gpu), digest in digests.items():
        if has_majority and digest == winner:
            continue
        # Two faults do not give the same wrong bits, but two builds of a BLAS may well differ.
        matches_neighbour = on_node[node, digest] > 1
        if matches_neighbour:
            text = "its products match a neighbour's, but not all peers': compare their libraries"
        elif has_majority:
            text = f"wrong results: its products differ from those on which {votes:,} peers agree"
        else:
            text = f"{len(digests):,} identical devices disagree on the products, with no majority"
        yield (node, gpu), Mismatch(text, outvoted=has_majority and not matches_neighbour)


def _judge_gpu(
    settings: StressSettings,
    mismatches: Mapping[Voter, Mismatch],
    node: str,
    gpu: Gpu,
    record: StressRecord,
) -> Judgement:
    metrics = {
        "tflops": record.tflops,
        "wrong_products": record.wrong_products,
        "nonfinite_products": record.nonfinite_products,
        "max_temperature_c": gpu.load.max_temperature_c,
        "max_memory_temperature_c": gpu.load.max_memory_temperature_c,
        "max_power_w": gpu.load.max_power_w,
        "throttled_share": gpu.load.throttled_share,
    }
    mismatch = mismatches.get((node, record.gpu))
    faults = [*_wrong_results(gpu, record, mismatch), *_throttling(gpu, settings)]
    floors = [compute_floor(gpu.sheet, "tflops", _DATASHEET_FLOOR)]
    thresholds = [
        NONE_ALLOWED.ceiling("wrong_products", record.wrong_products),
        NONE_ALLOWED.ceiling("nonfinite_products", record.nonfinite_products),
    ]
    if (share := gpu.load.throttled_share) is not None:
        most = Limit.setting(settings, "max_throttled_share")
        thresholds.append(most.ceiling("throttled_share", share))
    if mismatch:
        return Judgement(metrics, faults, mismatch.text, floors, thresholds)
    unwatched = gpu.index is not None and gpu.load.throttled_share is None
    gap = "the driver did not show its throttling" if unwatched else None
    return Judgement(metrics, faults, gap, floors, thresholds)


def _wrong_results(
    gpu: Gpu, record: StressRecord, mismatch: Mismatch | None
) -> Iterator[BlamedPart]:
    of_all = f"of {counted(record.products, 'product')}"
    if record.nonfinite_products:
        yield gpu.fault(Component.GPU, f"NaN or infinity in {record.nonfinite_products:,} {of_all}")
    elif record.wrong_products:
        text = f"wrong results: {record.wrong_products:,} {of_all} differed from the first"
        yield gpu.fault(Component.GPU, text)
    elif mismatch and mismatch.outvoted:
        yield gpu.fault(Component.GPU, mismatch.text)


def _throttling(gpu: Gpu, settings: StressSettings) -> Iterator[BlamedPart]:
    share = gpu.load.throttled_share
    if share is not None and share > settings.max_throttled_share:
        heat = number(gpu.load.max_temperature_c, " °C")
        memory_heat = number(gpu.load.max_memory_temperature_c, " °C")
        text = f"throttled {share:.0%} of the time, at up to {heat} (HBM {memory_heat})"
        yield gpu.fault(Component.COOLING, text)


def _summarise(metrics: Mapping[str, float]) -> str:
    hottest = metrics.get("max_temperature_c")
    heat = "" if hottest is None else f" at up to {hottest:.0f} °C"
    return f"{figure(metrics['tflops'])} TFLOP/s{heat}, no wrong result"


CHECK = Check(
    name="stress",
    summary="Matrix products on all GPUs at once: rate, heat, throttling and wrong results",
    settings=StressSettings,
    run=run,
    expected_s=lambda settings, nodes: (settings.seconds or _GPU_SECONDS) + 20,
    peer_rules=(PeerRule("tflops", "TFLOP/s", Component.GPU),),
)


# Released names.
Dissent = Mismatch
