"""Single checks that were run on the delivered nodes, as data for the Capacity screen."""

import random
from collections.abc import Callable, Collection

from gputui.burnin.judging import PeerRule, against_peers
from gputui.core import hostlist
from gputui.core.check_results import CheckResult, CheckVerdict, Run, RunPlan, StepProgress
from gputui.core.config import CapacitySettings, PoolSettings
from gputui.core.model import Component
from gputui.core.telemetry import GpuIdentity
from gputui.core.text import DAY_S
from gputui.demo.builds import BUILDS, Build
from gputui.demo.hardware import MODEL
from gputui.demo.measurements import DECODE_SHARE
from gputui.demo.scenario import DELIVERED, GPUS, NodePlan
from gputui.store.store import Store

#: Invented, as are the prices. The demo's own nodes are the only pools that are measured.
CAPACITY = CapacitySettings(
    pools={
        MODEL: PoolSettings(price=3.0),
        "Simulated H200": PoolSettings(price=3.9, bandwidth_tbs=3.9, memory_gb=143),
        "Simulated A100": PoolSettings(price=1.8, bandwidth_tbs=1.6, memory_gb=80),
    }
)

AMD_POOLS = {BUILDS["amd"].model: PoolSettings(price=3.4)}

# A large fleet is sampled, to keep the demo's start quick.
_MOST_NODES = 64
_DAYS_AGO, _RUN_S = 3, 90
_STORAGE_GBS = 38.0
_OF_GPUS = ("roofline", "serving", "stress")

_PEER_RULES = (
    PeerRule("tflops", "TFLOP/s", Component.GPU),
    PeerRule("peak_tflops", "TFLOP/s", Component.GPU),
    PeerRule("bandwidth_gbs", "GB/s", Component.HBM),
)

Metrics = dict[str, float]


def record_checks(store: Store, fleet: list[NodePlan], now: float) -> None:
    _record_checks(store, [node for node in fleet if node.tranche == DELIVERED][:_MOST_NODES], now)


def record_gpu_checks(store: Store, nodes: list[NodePlan], now: float) -> None:
    _record_checks(store, nodes, now, _OF_GPUS)


def _record_checks(
    store: Store, nodes: list[NodePlan], now: float, only: Collection[str] = ()
) -> None:
    """The nodes are of one build."""
    if not nodes:
        return
    chance, build = random.Random(0), BUILDS[nodes[0].vendor]
    tflops, gbs = build.tflops, build.memory_gbs
    offset_c = {node.rack: chance.uniform(0, 9) for node in nodes}
    total_gbs = min(_STORAGE_GBS, 6.0 * len(nodes))

    def about(value: float) -> float:
        return value * chance.gauss(1, 0.012)

    def stress(node: NodePlan) -> Metrics:
        core_c = round(about(build.core_limit_c - 23 + offset_c[node.rack]))
        return {"max_temperature_c": core_c, "max_memory_temperature_c": core_c + 7}

    checks: dict[str, Callable[[NodePlan], Metrics]] = {
        "roofline": lambda _: {"peak_tflops": about(tflops), "bandwidth_gbs": about(gbs)},
        "serving": lambda _: {
            "decode_gbs": about(DECODE_SHARE * gbs),
            "cache_limit_gb": 0.95 * build.memory_bytes / 1e9,
        },
        "stress": lambda node: {"tflops": about(tflops), **stress(node)},
        "storage": lambda _: {"alone_write_gbs": 6.0, "total_write_gbs": total_gbs},
        "dataloader": lambda _: {"samples_per_core_s": about(300), "cores_per_gpu": 14},
        "coldstart": lambda _: {"to_ram_gbs": about(5.5), "to_gpu_gbs": about(54)},
    }
    for turn, check in enumerate(only or checks):
        passed = [_passed(check, node, checks[check](node)) for node in nodes]
        results = against_peers(passed, (), _PEER_RULES)
        _record(store, build, check, results, now - _DAYS_AGO * DAY_S + turn * _RUN_S)


def _passed(check: str, node: NodePlan, metrics: Metrics) -> CheckResult:
    return CheckResult(
        node=node.name,
        verdict=CheckVerdict.PASS,
        summary="simulated: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()),
        device="cpu" if check == "storage" else BUILDS[node.vendor].model,
        metrics=metrics,
        gpu_metrics=dict.fromkeys(range(GPUS), metrics) if check == "stress" else {},
        check=check,
        step=check,
        thresholds=(),
    )


def _record(store: Store, build: Build, check: str, results: list[CheckResult], at: float) -> None:
    """A suite that is named after its one check does not count as a burn-in."""
    names = tuple(result.node for result in results)
    run = Run(
        id=0,
        state="finished",
        target=hostlist.compress(names),
        nodes=names,
        suite=check,
        suite_text=f'[[steps]]\ncheck = "{check}"\n',
        fleet="SIMULATED",
        operator="demo",
        started_at=at,
        steps=(StepProgress(check, check, _RUN_S),),
    )
    plan = RunPlan(token="simulated", hosts={}, config={}, hold=False, on_busy=False)
    gpu = GpuIdentity(
        model=build.model,
        temperature_limit_c=build.core_limit_c,
        memory_temperature_limit_c=build.memory_limit_c,
    )
    store.runs.add_finished(run, plan, results, dict.fromkeys(names, (gpu,) * GPUS), at + _RUN_S)
