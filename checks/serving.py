"""One transformer block as a server runs it: prefill, decode from a KV cache, and what fits."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from pydantic import Field

from gputui.burnin.check import Check, Lab, Limit, PeerRule, Probe, Settings
from gputui.core.check_results import BlamedPart, CheckResult, Execution
from gputui.core.model import Component
from gputui.core.telemetry import Count
from gputui.core.text import figure

from ._floors import compute_floor, memory_floor
from ._per_gpu import START_UP_S, Gpu, GpuRecord, Judgement, Rate, judge_node

# Eager torch is far from a tuned server, so these catch only a gross fault. Peers catch the rest.
_PREFILL_FLOOR, _DECODE_FLOOR = 0.2, 0.15
# The host's speed at launching kernels is part of each rate.
_PEER_TOLERANCE = 0.2
# Rounding to BF16 accounts for about a tenth of this.
_MAX_DECODE_ERROR = 0.05
_DEADLINE_PER_GPU_S = 300
_PREFILL, _DECODE = "tokens/s in prefill", "tokens/s in decode"


class Traffic(NamedTuple):
    batch: int
    prompt_tokens: int
    new_tokens: int


_ON_GPUS, _ON_A_CPU = Traffic(64, 2048, 32), Traffic(4, 64, 8)


class ServingSettings(Settings):
    batch: int | None = Field(
        None, ge=1, le=4096, description="Sequences decoded together: 64 on GPUs, 4 on a CPU."
    )
    prompt_tokens: int | None = Field(
        None, ge=2, le=2**20, description="Each prompt's length: 2,048 on GPUs, 64 on a CPU."
    )
    new_tokens: int | None = Field(
        None, ge=1, le=4096, description="Tokens decoded for each: 32 on GPUs, 8 on a CPU."
    )

    def traffic(self, probe: Probe) -> Traffic:
        default = _ON_GPUS if probe.cuda_devices else _ON_A_CPU
        return default._replace(**self.model_dump(exclude_none=True))


class ServingRecord(GpuRecord, frozen=True):
    prefill_tokens_per_s: Rate
    prefill_tflops: Rate
    decode_tokens_per_s: Rate
    #: The weights and the cache, which each step must read.
    decode_gbs: Rate
    #: How far a token decoded from the cache is from the same token in prefill. None is NaN.
    decode_error: float | None
    #: What could be allocated beside the block's weights. It is not tried on a CPU.
    cache_limit_bytes: Count | None
    cache_bytes_per_token: Rate


async def run(lab: Lab, settings: ServingSettings) -> list[CheckResult]:
    commands = {
        node: lab.workload(
            "serving",
            settings.traffic(lab.probes[node])._asdict(),
            START_UP_S + len(lab.probes[node].cuda_devices) * _DEADLINE_PER_GPU_S,
        )
        for node in lab.nodes
    }
    executions = await lab.execute("serving", commands)
    return [_judge(node, lab.probes[node], executions[node], settings) for node in lab.nodes]


def _judge(node: str, probe: Probe, execution: Execution, settings: ServingSettings) -> CheckResult:
    # With less traffic a GPU waits for its host, and its datasheet says nothing of that.
    traffic = settings.traffic(probe)
    saturated = traffic.batch >= _ON_GPUS.batch and traffic.prompt_tokens >= _ON_GPUS.prompt_tokens
    judge_gpu = partial(_judge_gpu, saturated=saturated)
    summarise = partial(_summarise, saturated=saturated)
    return judge_node(node, probe, execution, ServingRecord, judge_gpu, summarise)


def _judge_gpu(gpu: Gpu, record: ServingRecord, *, saturated: bool) -> Judgement:
    metrics = {
        "prefill_tokens_per_s": record.prefill_tokens_per_s,
        "prefill_tflops": record.prefill_tflops,
        "decode_tokens_per_s": record.decode_tokens_per_s,
        "decode_gbs": record.decode_gbs,
    }
    if record.cache_limit_bytes is not None:
        metrics["cache_limit_gb"] = record.cache_limit_bytes / 1e9
        metrics["cache_limit_tokens"] = record.cache_limit_bytes // record.cache_bytes_per_token
    faults: list[BlamedPart] = []
    if record.decode_error is None:
        faults.append(gpu.fault(Component.GPU, "NaN or infinity in the block's output"))
    elif record.decode_error > _MAX_DECODE_ERROR:
        text = f"wrong results: decode differs from prefill by {record.decode_error:.0%}"
        faults.append(gpu.fault(Component.GPU, text))
    floors = [
        compute_floor(gpu.sheet, "prefill_tflops", _PREFILL_FLOOR, " in prefill"),
        memory_floor(gpu.sheet, "decode_gbs", _DECODE_FLOOR, " in decode"),
    ]
    error = math.nan if record.decode_error is None else record.decode_error
    thresholds = [Limit(_MAX_DECODE_ERROR, "check").ceiling("decode_error_share", error)]
    return Judgement(metrics, faults, floors=floors if saturated else (), thresholds=thresholds)


def _summarise(metrics: Mapping[str, float], *, saturated: bool) -> str:
    prefill, decode = metrics["prefill_tokens_per_s"], metrics["decode_tokens_per_s"]
    limit = metrics.get("cache_limit_gb")
    room = "" if limit is None else f", {figure(limit)} GB for its cache"
    light = "" if saturated else "; no floor at so little traffic"
    return f"one block: {figure(prefill)} {_PREFILL}, {figure(decode)} in decode{room}{light}"


CHECK = Check(
    name="serving",
    summary="Prefill and decode rates with a KV cache, and the memory limit",
    settings=ServingSettings,
    run=run,
    expected_s=lambda settings, nodes: 50,
    peer_rules=(
        PeerRule("prefill_tokens_per_s", _PREFILL, Component.GPU, _PEER_TOLERANCE),
        PeerRule("decode_tokens_per_s", _DECODE, Component.HBM, _PEER_TOLERANCE),
    ),
)
