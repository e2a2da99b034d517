"""How long weights take from storage to RAM to GPU, and whether they arrive intact."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace
from pydantic import Field

from gputui.burnin.check import Check, Command, Lab, Limit, Obstacle, PeerRule, Settings, Setup
from gputui.burnin.judging import NoVerdictError, records_of
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import figure

from ._shared_dir import unusable_shared_dir

_GPU_NODE_MB = 4096
_CPU_NODE_MB = 64

Rate = Annotated[float, Meta(gt=0)]


class ColdstartSettings(Settings):
    size_mb: int | None = Field(
        None, ge=4, le=1 << 18, description="MiB to load; unset, 4096, or 64 on CPU"
    )
    weights_gb: float = Field(
        26, gt=0, description="Size of the model whose start time is estimated"
    )
    max_start_s: float | None = Field(None, gt=0, description="The longest start that passes")
    timeout_s: float = Field(1800, ge=1, le=86400, description="The time allowed")


class Copy(Struct, frozen=True):
    #: None on CPU, where this leg is a copy within RAM.
    gpu: int | None
    gbs: Rate
    intact: bool


class Record(Struct, frozen=True):
    read_gbs: Rate
    intact: bool
    copies: Annotated[list[Copy], Meta(min_length=1)]


async def run(lab: Lab, settings: ColdstartSettings) -> list[CheckResult]:
    folder = lab.config.checks.shared_dir

    def command(node: str) -> Command:
        default_mb = _GPU_NODE_MB if lab.probes[node].cuda_devices else _CPU_NODE_MB
        given = {"folder": folder or ".", "size_bytes": (settings.size_mb or default_mb) << 20}
        return lab.workload("coldstart", given, settings.timeout_s)

    executions = await lab.execute("load", {node: command(node) for node in lab.nodes})
    return [
        judge(node, executions[node], folder, settings, lab.probes[node].gpu_of).but(
            device=lab.probes[node].device
        )
        for node in lab.nodes
    ]


def judge(
    node: str,
    execution: Execution,
    folder: str | None,
    settings: ColdstartSettings,
    gpu_of: Callable[[int], int] = int,
) -> CheckResult:
    """`gpu_of` gives the GPU of one of torch's devices."""
    try:
        record = records_of(execution, Record)[0]
    except NoVerdictError as error:
        return error.result(node)
    copies = [c if c.gpu is None else replace(c, gpu=gpu_of(c.gpu)) for c in record.copies]
    record = replace(record, copies=copies)
    slowest = min(record.copies, key=lambda copy: copy.gbs)
    to_ram_s, to_device_s = (settings.weights_gb / gbs for gbs in (record.read_gbs, slowest.gbs))
    start_s = to_ram_s + to_device_s
    summary = (
        f"{figure(settings.weights_gb)} GB would start in {figure(start_s)} s: "
        f"{figure(to_ram_s)} from {folder or 'the step folder (shared_dir is unset)'} to RAM, "
        f"{figure(to_device_s)} {'to copy in RAM' if slowest.gpu is None else 'to the GPU'}"
    )
    faults = list(_damage(record, folder))
    if settings.max_start_s is not None and start_s > settings.max_start_s:
        late = f"{summary}; the limit is {figure(settings.max_start_s)} s"
        in_storage = BlamedPart(Component.DISK, late, device=folder)
        faults.append(in_storage if to_ram_s >= to_device_s else _in_copy(slowest, late))
    result = CheckResult(
        node=node,
        verdict=CheckVerdict.PASS,
        summary=summary + "; no floor is set" * (settings.max_start_s is None),
        metrics={
            "to_ram_gbs": record.read_gbs,
            "to_ram_s": to_ram_s,
            "to_device_s": to_device_s,
            "start_s": start_s,
        },
        gpu_metrics={gpu: {"to_gpu_gbs": gbs} for gpu, gbs in _slowest_by_gpu(copies).items()},
    )
    if settings.max_start_s is not None:
        result = result.judged_by(
            Limit.setting(settings, "max_start_s").ceiling("start_s", start_s)
        )
    return result.failing(*faults)


def _slowest_by_gpu(copies: Iterable[Copy]) -> dict[int, float]:
    rates = sorted((copy.gpu, -copy.gbs) for copy in copies if copy.gpu is not None)
    return {gpu: -gbs for gpu, gbs in rates}


def _damage(record: Record, folder: str | None) -> Iterator[BlamedPart]:
    if not record.intact:
        yield BlamedPart(Component.DISK, "weights read from storage were damaged", device=folder)
    for copy in record.copies:
        if not copy.intact:
            place = "within RAM" if copy.gpu is None else f"to GPU {copy.gpu}"
            yield _in_copy(copy, f"weights copied {place} were damaged")


def _in_copy(copy: Copy, summary: str) -> BlamedPart:
    return BlamedPart(Component.RAM if copy.gpu is None else Component.PCIE, summary, copy.gpu)


def _obstacles(setup: Setup, settings: ColdstartSettings) -> Iterator[Obstacle]:
    if setup.config.checks.shared_dir is None:
        cause = "it reads from a local folder, as [checks] has no shared_dir"
        yield Obstacle(list(setup.probes), cause, stops=False)
    yield unusable_shared_dir(setup)


CHECK = Check(
    name="coldstart",
    summary="Weights get from storage to RAM to GPU intact, and the time that each leg takes",
    settings=ColdstartSettings,
    run=run,
    expected_s=lambda settings, nodes: (
        20 + (settings.size_mb or _GPU_NODE_MB) / 1000 * (4 + nodes / 20)
    ),
    # A GPU on the other socket from the weights is slower, and is healthy.
    peer_rules=(PeerRule("to_gpu_gbs", "GB/s from RAM", Component.PCIE, 0.6),),
    obstacles=_obstacles,
)
