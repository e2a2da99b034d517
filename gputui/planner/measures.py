"""The fleet's measured reliability and speeds, where there is enough data."""

import statistics
from collections import defaultdict
from collections.abc import Collection

from msgspec import structs

from gputui.core import config
from gputui.core.plan_records import Failures, PlanRecord
from gputui.core.text import DAY_S
from gputui.planner.plan import (
    DELIVERY,
    Reliability,
    Tranche,
)
from gputui.planner.uncertainty import fitted_shape

LEAST_NODE_DAYS = 1000
_LEAST_WEEKS = 8
_LEAST_INCIDENTS_FOR_SHAPE = 20


def enough_failures(record: PlanRecord) -> Failures | None:
    """A large fleet has the node-days within hours, so a whole week is needed too."""
    failures = record.failures
    enough = failures and failures.node_days >= LEAST_NODE_DAYS and failures.weekly
    return failures if enough else None


def reliability(assumed: Reliability, standing: PlanRecord) -> Reliability:
    measured = structs.replace(assumed, stall_s=standing.stall_s or assumed.stall_s)
    if (failures := enough_failures(standing)) is None:
        return measured
    fits = len(failures.weekly) >= _LEAST_WEEKS and failures.incidents >= _LEAST_INCIDENTS_FOR_SHAPE
    repair_s = failures.mean_repair_s
    return structs.replace(
        measured,
        failures_per_node_day=failures.incidents / failures.node_days,
        shape=fitted_shape(failures.weekly) if fits else assumed.shape,
        repair_days=assumed.repair_days if repair_s is None else repair_s / DAY_S,
    )


def weighted(
    tranches: list[Tranche], settings: config.Config, standing: PlanRecord
) -> tuple[Tranche, ...]:
    tflops = throughputs(tranches, standing)
    unit = tflops.get(unit_model(tranches, settings))
    return tuple(
        structs.replace(
            tranche,
            speed=tflops[tranche.model] / unit if unit and tranche.model in tflops else given.speed,
        )
        for tranche, given in zip(tranches, settings.tranches, strict=True)
    )


def throughputs(tranches: list[Tranche], standing: PlanRecord) -> dict[str | None, float]:
    """The median of each GPU model's nodes."""
    measured = defaultdict[str | None, list[float]](list)
    for tranche in tranches:
        measured[tranche.model] += filter(None, map(standing.tflops.get, tranche.nodes))
    return {model: statistics.median(found) for model, found in measured.items() if found and model}


def unit_model(tranches: Collection[Tranche], settings: config.Config) -> str | None:
    """The GPU that the need is counted in: the one named, or the first to arrive."""

    def arrival(tranche: Tranche) -> tuple[float, str]:
        week = next((s.promised for s in tranche.stages if s.name == DELIVERY), None)
        return float("inf") if week is None else week, tranche.name

    return settings.plan.model or (min(tranches, key=arrival).model if tranches else None)
