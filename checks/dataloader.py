"""How many samples a core decodes in a second, and so how many cores a GPU needs."""

from typing import Annotated

from msgspec import Meta, Struct
from pydantic import Field

from gputui.burnin.check import Check, Command, Lab, Limit, PeerRule, Probe, Settings
from gputui.burnin.judging import NoVerdictError, against_peers, records_of
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import figure

_CPU_NODE_S = 2
# With more workers, the one process that receives the batches becomes the bottleneck.
_MAX_WORKERS = 16
_START_S = 300
_PEER_RULES = (PeerRule("samples_per_core_s", "samples/s a core", Component.CPU, 0.3),)


class DataloaderSettings(Settings):
    seconds: float = Field(20, gt=0, le=3600, description="How long to load; 2 at most with no GPU")
    workers: int = Field(0, ge=0, le=256, description="0 is one GPU's share of the cores, up to 16")
    samples_per_gpu_s: float = Field(2800, gt=0, description="What one GPU consumes in training")
    min_samples_per_core_s: float = Field(0, ge=0, description="The least rate that passes")


class Record(Struct, frozen=True):
    samples: Annotated[int, Meta(gt=0)]
    seconds: Annotated[float, Meta(gt=0)]
    workers: Annotated[int, Meta(gt=0)]


async def run(lab: Lab, settings: DataloaderSettings) -> list[CheckResult]:
    commands = {node: _command(lab, lab.probes[node], settings) for node in lab.nodes}
    executions = await lab.execute("load", commands)
    results = [judge(node, executions[node], lab.probes[node], settings) for node in lab.nodes]
    # Nodes with the same GPU model are built alike, so the tolerance is tighter than for other
    # CPUs.
    return [result.but(device="cpu") for result in against_peers(results, (), _PEER_RULES)]


def _command(lab: Lab, probe: Probe, settings: DataloaderSettings) -> Command:
    gpus = _gpus(probe)
    workers = settings.workers or (min(_MAX_WORKERS, max(1, probe.cores // gpus)) if gpus else 1)
    seconds = settings.seconds if gpus else min(settings.seconds, _CPU_NODE_S)
    return lab.workload("dataloader", {"workers": workers, "seconds": seconds}, seconds + _START_S)


def _gpus(probe: Probe) -> int:
    return len(probe.hardware.gpus or probe.cuda_devices)


def judge(
    node: str, execution: Execution, probe: Probe, settings: DataloaderSettings
) -> CheckResult:
    try:
        record = records_of(execution, Record)[0]
    except NoVerdictError as error:
        return error.result(node)
    per_core = record.samples / record.seconds / min(record.workers, probe.cores)
    needed = settings.samples_per_gpu_s / per_core
    metrics = {"samples_per_core_s": per_core, "cores_needed_per_gpu": needed}
    rate = f"{figure(per_core)} samples/s a core"
    summary = f"{rate}; a GPU at {figure(settings.samples_per_gpu_s)} needs {figure(needed)} cores"
    if gpus := _gpus(probe):
        # Too few cores is how the node was ordered, and is not a fault.
        metrics["cores_per_gpu"] = probe.cores / gpus
        metrics["fed_share"] = min(1.0, probe.cores / gpus / needed)
        summary += f" and has {figure(probe.cores / gpus)}"
        if metrics["fed_share"] < 1:
            summary += f", which feed it {metrics['fed_share']:.0%}"
    least = settings.min_samples_per_core_s
    result = CheckResult(
        node=node,
        verdict=CheckVerdict.PASS,
        summary=summary if least else f"{summary}; no floor is set",
        device=probe.device,
        metrics=metrics,
        floors={"samples_per_core_s": least} if least else {},
    )
    if least:
        limit = Limit.setting(settings, "min_samples_per_core_s")
        result = result.judged_by(limit.floor("samples_per_core_s", per_core))
    if per_core < least:
        return result.failing(
            BlamedPart(Component.CPU, f"{rate}, and should reach {figure(least)}")
        )
    return result


CHECK = Check(
    name="dataloader",
    summary="The samples that a core decodes in a second, and the cores that a GPU needs",
    settings=DataloaderSettings,
    run=run,
    expected_s=lambda settings, nodes: settings.seconds + 10,
    peer_rules=_PEER_RULES,
    needs_gpus=False,
)
