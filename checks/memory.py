"""Patterns over most of each GPU's memory, and its copy bandwidth."""

from collections.abc import Mapping

from msgspec import Struct
from pydantic import Field

from gputui.burnin.check import NONE_ALLOWED, Check, Lab, Limit, PeerRule, Settings
from gputui.core.check_results import CheckResult
from gputui.core.model import Component
from gputui.core.telemetry import Count
from gputui.core.text import counted, figure

from ._floors import memory_floor
from ._per_gpu import START_UP_S, Gpu, GpuRecord, Judgement, Rate, judge_node

# A healthy copy reaches 75% or more, counting what is read and what is written.
_DATASHEET_FLOOR = 0.55
_PASS_S = 4
# A small card's context takes a fair part of its memory. Beyond that, something else holds it.
_LEAST_FREE_SHARE = 0.7


class MemorySettings(Settings):
    share: float = Field(0.9, gt=0, le=1, description="The share of free memory to test.")
    passes: int = Field(3, ge=1, le=100_000, description="How often to go through the patterns.")


class WrongWord(Struct, frozen=True):
    pattern: str
    #: Into what was tested. It is no physical address.
    offset_bytes: Count
    #: The bits that differ.
    mask: int


class MemoryRecord(GpuRecord, frozen=True):
    tested_bytes: Count
    #: Of the GPU; on a CPU, of the small part of RAM that stands in for it.
    total_bytes: Count
    #: Read plus written.
    copy_gbs: Rate
    wrong_words: Count
    first_wrong: WrongWord | None = None


async def run(lab: Lab, settings: MemorySettings) -> list[CheckResult]:
    deadline_s = START_UP_S + settings.passes * _PASS_S * 15
    command = lab.workload("memory", settings.model_dump(), deadline_s)
    executions = await lab.execute("memory", dict.fromkeys(lab.nodes, command))
    return [
        judge_node(
            node,
            lab.probes[node],
            executions[node],
            MemoryRecord,
            lambda gpu, record: _judge_gpu(gpu, record, settings),
            _summarise,
            less_is_better=("wrong_words",),
            contended=("copy_gbs",),
        )
        for node in lab.nodes
    ]


def _judge_gpu(gpu: Gpu, record: MemoryRecord, settings: MemorySettings) -> Judgement:
    tested_gb, total_gb = record.tested_bytes / 1e9, record.total_bytes / 1e9
    metrics = {
        "copy_gbs": record.copy_gbs,
        "tested_gb": tested_gb,
        "wrong_words": record.wrong_words,
    }
    faults = []
    if record.wrong_words:
        faults.append(gpu.fault(Component.HBM, _describe_wrong_words(record)))
    gap = None
    least = Limit.share_of(settings.share * _LEAST_FREE_SHARE, total_gb, "check", "all its memory")
    if tested_gb < least.amount:
        gap = (
            f"only {figure(tested_gb)} of {figure(total_gb)} GB could be tested: the rest is in use"
        )
    floors = [memory_floor(gpu.sheet, "copy_gbs", _DATASHEET_FLOOR)]
    thresholds = [
        NONE_ALLOWED.ceiling("wrong_words", record.wrong_words),
        least.floor("tested_gb", tested_gb),
    ]
    return Judgement(metrics, faults, gap, floors, thresholds)


def _describe_wrong_words(record: MemoryRecord) -> str:
    text = f"{counted(record.wrong_words, 'word')} read back wrong"
    if first := record.first_wrong:
        text += f", first bits {first.mask:#x} at byte {first.offset_bytes:#x} ({first.pattern})"
    return text


def _summarise(metrics: Mapping[str, float]) -> str:
    tested, rate = figure(metrics["tested_gb"]), figure(metrics["copy_gbs"])
    return f"{tested} GB passed every pattern, copies at {rate} GB/s"


CHECK = Check(
    name="memory",
    summary="Patterns over most of HBM, and copy bandwidth",
    settings=MemorySettings,
    run=run,
    expected_s=lambda settings, nodes: 20 + settings.passes * _PASS_S,
    peer_rules=(PeerRule("copy_gbs", "GB/s", Component.HBM),),
)
