"""For checks that measure each GPU alone: turns one record per GPU into a node's result."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from gputui.burnin.check import Probe
from gputui.burnin.judging import WITHOUT_A_GPU, NoVerdictError, records_of
from gputui.core.check_results import (
    BlamedPart,
    CheckResult,
    CheckVerdict,
    Execution,
    GpuLoad,
    Hardware,
    Threshold,
)
from gputui.core.datasheet import Datasheet, datasheet_of
from gputui.core.model import Component
from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.core.text import figure

from ._floors import Floor

#: Time allowed for importing torch from a cold disk, and for starting CUDA on every GPU.
START_UP_S = 300

Rate = Annotated[float, Meta(gt=0)]


class GpuRecord(Struct, frozen=True):
    #: Torch's index of the device. The CPU reports as 0.
    gpu: int


R = TypeVar("R", bound=GpuRecord)
T = TypeVar("T")


@dataclass(frozen=True)
class Gpu:
    """What is known of a device, apart from what the workload measured."""

    #: The index of its GPU, which the partitions of one share. None is the CPU.
    index: int | None
    sheet: Datasheet | None
    load: GpuLoad
    identity: GpuIdentity
    health: GpuHealth | None

    def says(self, text: str) -> str:
        return text if self.index is None else f"GPU {self.index}: {text}"

    def fault(self, component: Component, text: str) -> BlamedPart:
        if self.index is None:
            component = WITHOUT_A_GPU.get(component, component)
        return BlamedPart(component, self.says(text), self.index)

    def shortfall(
        self, component: Component, value: float, unit: str, rated: float, floor: float
    ) -> Iterator[BlamedPart]:
        """A fault if `value` is under that share of the rated figure."""
        if value < rated * floor:
            limit = f"under the floor of {figure(rated * floor)} ({floor:.0%} of {figure(rated)})"
            yield self.fault(component, f"{figure(value)} {unit}, {limit}")


class Judgement(NamedTuple):
    #: None is unknown, and is left out.
    metrics: Mapping[str, float | None]
    faults: Sequence[BlamedPart]
    #: What could not be tested. Without a fault, it makes the node incomplete.
    gap: str | None = None
    #: The floors that `judge_node` applies to the metrics that they name.
    floors: Sequence[Floor] = ()
    #: The other limits that the check applied. `judge_node` fills in their GPU.
    thresholds: Sequence[Threshold] = ()


def records_by_gpu(probe: Probe, execution: Execution, kind: type[R]) -> list[R]:
    """One record for each of the node's devices, in order, or NoVerdictError."""
    count = len(probe.cuda_devices) or 1
    records = sorted(records_of(execution, kind, at_least=count), key=lambda record: record.gpu)
    reported = [record.gpu for record in records]
    if reported != list(range(count)):
        cause = f"its output is garbled: results for GPUs {reported}, where there are {count}"
        raise NoVerdictError(CheckVerdict.ERROR, cause)
    return records


def judge_node(
    node: str,
    probe: Probe,
    execution: Execution,
    kind: type[R],
    judge_gpu: Callable[[Gpu, R], Judgement],
    summarise: Callable[[Mapping[str, float]], str],
    less_is_better: Collection[str] = (),
    contended: Collection[str] = (),
) -> CheckResult:
    """A node is as good as its worst GPU, and a GPU as its worst partition.

    `contended` are rates for which a GPU's partitions compete, so that only the best one counts.
    """
    try:
        records = records_by_gpu(probe, execution, kind)
    except NoVerdictError as error:
        return error.result(node, probe.device)
    gpus = [_gpu(record.gpu, probe, execution) for record in records]
    judged = [_apply_floors(g, judge_gpu(g, r)) for g, r in zip(gpus, records, strict=True)]
    by_gpu: dict[int, list[Mapping[str, float | None]]] = {}
    for gpu, each in zip(gpus, judged, strict=True):
        by_gpu.setdefault(gpu.index or 0, []).append(each.metrics)
    known = {i: _merged(by_gpu[i], (*less_is_better, *contended)) for i in sorted(by_gpu)}
    metrics = _merged(list(known.values()), less_is_better)
    gaps = [gpu.says(each.gap) for gpu, each in zip(gpus, judged, strict=True) if each.gap]
    scope = f" (worst of {len(known)} GPUs)" if len(known) > 1 else ""
    floors = [floor for each in judged for floor in each.floors]
    if without_floor := dict.fromkeys(floor.unit for floor in floors if floor.least is None):
        scope += f"; no floor is known for {' or '.join(without_floor)} on this {_kind(probe)}"
    thresholds = [
        replace(threshold, gpu=gpu.index)
        for gpu, each in zip(gpus, judged, strict=True)
        for threshold in each.thresholds
    ]
    result = CheckResult(
        node=node,
        verdict=CheckVerdict.INCOMPLETE if gaps else CheckVerdict.PASS,
        summary=gaps[0] if gaps else summarise(metrics) + scope,
        device=probe.device,
        metrics=metrics,
        gpu_metrics=known if probe.cuda_devices else {},
        floors={floor.metric: floor.least for floor in floors if floor.least},
    )
    # Each partition of a hot GPU gives the same fault.
    faults = dict.fromkeys(fault for each in judged for fault in each.faults)
    return result.judged_by(*thresholds).failing(*sorted(faults, key=lambda f: f.gpu or 0))


def _merged(
    readings: Sequence[Mapping[str, float | None]], highest: Collection[str]
) -> dict[str, float]:
    """Each metric's lowest known value, or for those named its highest."""
    known = [{name: value for name, value in m.items() if value is not None} for m in readings]
    return {
        name: (max if name in highest else min)(m[name] for m in known if name in m)
        for name in dict.fromkeys(name for m in known for name in m)
    }


def _kind(probe: Probe) -> str:
    return "model" if probe.cuda_devices else "CPU"


def _apply_floors(gpu: Gpu, judged: Judgement) -> Judgement:
    """Applies the floors, unless the GPU is blamed for cooling, which explains why it is slow."""
    if gpu.index is None or any(fault.component is Component.COOLING for fault in judged.faults):
        return judged
    faults, gap, thresholds = list(judged.faults), judged.gap, []
    for floor in judged.floors:
        value = judged.metrics[floor.metric] or 0.0
        faults += gpu.shortfall(floor.component, value, floor.unit, floor.rated or 0, floor.share)
        gap = gap or floor.doubt(value)
        if limit := floor.limit:
            thresholds.append(limit.floor(floor.metric, value))
    return judged._replace(faults=faults, gap=gap, thresholds=[*thresholds, *judged.thresholds])


def _gpu(device: int, probe: Probe, execution: Execution) -> Gpu:
    if not probe.cuda_devices:
        return Gpu(None, None, GpuLoad(), GpuIdentity(), None)
    hardware, index = execution.hardware or Hardware(), probe.gpu_of(device)
    return Gpu(
        index,
        datasheet_of(probe.cuda_devices[device]),
        _at(execution.load, index) or GpuLoad(),
        _at(hardware.gpus, index) or GpuIdentity(),
        _at(hardware.health, index),
    )


def _at(items: Sequence[T], index: int) -> T | None:
    return items[index] if index < len(items) else None
