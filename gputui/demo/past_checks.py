"""Single checks that were run on the delivered nodes, as data for the Capacity screen."""

import random
from collections.abc import Callable

from gputui.burnin.judging import PeerRule, against_peers
from gputui.core import hostlist
from gputui.core.check_results import CheckResult, CheckVerdict, Run, RunPlan, StepProgress
from gputui.core.config import CapacitySettings, PoolSettings
from gputui.core.model import Component
from gputui.core.telemetry import GpuIdentity
from gputui.core.text import DAY_S
from gputui.demo.hardware import HBM_LIMIT_C, MODEL
from gputui.demo.scenario import DELIVERED, GPUS, NodePlan
from gputui.store.store import Store

#: Invented, as are the prices. The demo's own nodes are the only pool that is measured.
CAPACITY = CapacitySettings(
    pools={
        MODEL: PoolSettings(price=3.0),
        "Simulated H200": PoolSettings(price=3.9, bandwidth_tbs=3.9, memory_gb=143),
        "Simulated A100": PoolSettings(price=1.8, bandwidth_tbs=1.6, memory_gb=80),
    }
)

# A large fleet is sampled, to keep the demo's start quick.
_MOST_NODES = 64
_DAYS_AGO, _RUN_S = 3, 90
_CORE_LIMIT_C, _STORAGE_GBS = 87, 38.0
_GPU = GpuIdentity(
    model=MODEL, temperature_limit_c=_CORE_LIMIT_C, memory_temperature_limit_c=HBM_LIMIT_C
)

_PEER_RULES = (
    PeerRule("tflops", "TFLOP/s", Component.GPU),
    PeerRule("peak_tflops", "TFLOP/s", Component.GPU),
    PeerRule("bandwidth_gbs", "GB/s", Component.HBM),
)

Metrics = dict[str, float]


def record_checks(store: Store, fleet: list[NodePlan], now: float) -> None:
    nodes = [node for node in fleet if node.tranche == DELIVERED][:_MOST_NODES]
    chance = random.Random(0)
    offset_c = {node.rack: chance.uniform(0, 9) for node in nodes}
    total_gbs = min(_STORAGE_GBS, 6.0 * len(nodes))

    def about(value: float) -> float:
        return value * chance.gauss(1, 0.012)

    def stress(node: NodePlan) -> Metrics:
        core_c = round(about(64 + offset_c[node.rack]))
        return {"max_temperature_c": core_c, "max_memory_temperature_c": core_c + 7}

    checks: dict[str, Callable[[NodePlan], Metrics]] = {
        "roofline": lambda _: {"peak_tflops": about(660), "bandwidth_gbs": about(2600)},
        "serving": lambda _: {"decode_gbs": about(2300), "cache_limit_gb": 80.75},
        "stress": lambda node: {"tflops": about(660), **stress(node)},
        "storage": lambda _: {"alone_write_gbs": 6.0, "total_write_gbs": total_gbs},
        "dataloader": lambda _: {"samples_per_core_s": about(300), "cores_per_gpu": 14},
        "coldstart": lambda _: {"to_ram_gbs": about(5.5), "to_gpu_gbs": about(54)},
    }
    for turn, (check, measure) in enumerate(checks.items() if nodes else ()):
        passed = [_passed(check, node, measure(node)) for node in nodes]
        results = against_peers(passed, (), _PEER_RULES)
        _record(store, check, results, now - _DAYS_AGO * DAY_S + turn * _RUN_S)


def _passed(check: str, node: NodePlan, metrics: Metrics) -> CheckResult:
    return CheckResult(
        node=node.name,
        verdict=CheckVerdict.PASS,
        summary="simulated: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()),
        device="cpu" if check == "storage" else MODEL,
        metrics=metrics,
        gpu_metrics=dict.fromkeys(range(GPUS), metrics) if check == "stress" else {},
        check=check,
        step=check,
        thresholds=(),
    )


def _record(store: Store, check: str, results: list[CheckResult], at: float) -> None:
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
    store.runs.add_finished(run, plan, results, dict.fromkeys(names, (_GPU,) * GPUS), at + _RUN_S)
