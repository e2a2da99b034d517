"""The demo's training plan: its tranches, operators' changes to them, and the work done so far."""

import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from gputui.core import config
from gputui.core.plan_records import StageChange
from gputui.core.text import DAY_S
from gputui.core.times import day_of
from gputui.demo.scenario import GPUS, NodePlan, amd_tranche, read_scenario
from gputui.diagnosis.jobs.model import Bottleneck
from gputui.planner.plan import Terms
from gputui.store.records import JobInterval
from gputui.store.store import Store


class _Stage(Struct, frozen=True):
    due: int
    owner: str | None = None
    done: int | None = None
    moved_to: int | None = None


class _Tranche(Struct, frozen=True):
    name: str
    first: int
    last: int
    region: str
    stages: dict[str, _Stage]
    terms: Terms = "owned"


class _Recorded(Struct, frozen=True):
    id: str
    name: str
    user: str
    since: int
    until: int
    stall_s: float


class _Plan(Struct, frozen=True):
    start: int
    job: str
    gpu_hours_a_node: float
    unrecorded_a_node: float
    min_nodes: int
    recorded: _Recorded
    tranches: list[_Tranche]


class _Scenario(Struct, frozen=True):
    nodes: int
    plan: _Plan


class SimulatedPlan(NamedTuple):
    settings: config.PlanSettings
    tranches: list[config.Tranche]
    amendments: list[StageChange]
    work: JobInterval

    def record(self, store: Store) -> None:
        with store.audited([]):
            store.jobs.insert([self.work])
            for change in self.amendments:
                store.plans.amend(change)


def _amd_tranche() -> _Tranche:
    amd = amd_tranche()
    delivered, accepted = -amd.delivered_days_ago, -amd.accepted_days_ago
    stages = {
        "gpus": _Stage(delivered, "vendor", delivered),
        "burnin": _Stage(accepted, "on-call", accepted),
    }
    return _Tranche(amd.name, 0, 0, amd.region, stages)


def simulated_plan(
    fleet: list[NodePlan], now: float, amd: Sequence[NodePlan] = ()
) -> SimulatedPlan:
    scenario, size = read_scenario(_Scenario), len(fleet)
    plan, recorded = scenario.plan, scenario.plan.recorded
    today, midnight = day_of(now), now - now % DAY_S

    def day(number: int) -> datetime.date:
        return today + datetime.timedelta(days=number)

    def nodes_up_to(number: int) -> int:
        return -(-number * size // scenario.nodes)

    def changes_of(tranche: _Tranche) -> Iterator[StageChange]:
        for name, stage in tranche.stages.items():
            if (when := stage.moved_to if stage.done is None else stage.done) is not None:
                done = stage.done is not None
                yield StageChange(tranche.name, name, day(when), done, day(stage.due))

    parts = []
    for each in plan.tranches:
        indexes = range(nodes_up_to(each.first - 1), nodes_up_to(each.last))
        parts.append((each, len(indexes), fleet[indexes.start : indexes.stop]))
    parts.append((_amd_tranche(), len(amd), list(amd)))
    tranches, changes, serving = [], list[StageChange](), 0
    for each, count, nodes in parts:
        if not count:
            continue
        stages = {n: config.Stage(due=day(s.due), owner=s.owner) for n, s in each.stages.items()}
        tranches.append(
            config.Tranche(
                name=each.name,
                gpus=count * GPUS,
                stages=stages,
                terms=each.terms,
                region=each.region,
                order=f"SIMULATED-{each.name}",
                vendor="Simulated Systems",
            ).model_copy(update={"nodes": [node.name for node in nodes]})
        )
        changes += changes_of(each)
        serving += count * all(stage.done is not None for stage in each.stages.values())
    settings = config.PlanSettings(
        start=day(plan.start),
        gpu_hours=plan.gpu_hours_a_node * size,
        min_gpus=nodes_up_to(plan.min_nodes) * GPUS,
        job=plan.job,
        done=config.WorkDone(gpu_hours=plan.unrecorded_a_node * size, by=day(recorded.since - 1)),
    )
    work = JobInterval(
        recorded.id,
        recorded.name,
        recorded.user,
        began_at=midnight + recorded.since * DAY_S,
        ended_at=midnight + recorded.until * DAY_S,
        gpus=serving * GPUS,
        verdict=Bottleneck.COMPUTE,
        checkpoint_stall_s=recorded.stall_s,
    )
    return SimulatedPlan(settings, tranches, changes, work)
