"""The capacity calculators' evidence, from the store, the plan and the live fleet."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from gputui.actions.site import Site
from gputui.core.model import State
from gputui.core.plan_records import PlanRecord
from gputui.core.text import DAY_S, counted
from gputui.diagnosis.node import Node
from gputui.node.wire import GpuMetric
from gputui.planner import stored_plan
from gputui.planner.assembly import NoPlanError, assemble
from gputui.planner.capacity import evidence, fields
from gputui.planner.capacity.evidence import Evidence
from gputui.planner.capacity.inputs import Value
from gputui.planner.capacity.placement import UNWATCHED, Host, headroom_under_load
from gputui.planner.measures import enough_failures
from gputui.planner.plan import Plan
from gputui.planner.projection import Projection
from gputui.store.frames.frames import LEAST, MEAN, Resolution

if TYPE_CHECKING:
    from gputui.monitoring.monitor import Monitor

_STRESS_VALID_S, _TELEMETRY_VALID_S = 30 * DAY_S, DAY_S
_LIVE_S = 30


def on_record(site: Site, drained: Collection[str] | None, now: float) -> Evidence:
    """It blocks on the store, and makes no database where there is none."""
    stored = site.database_path.exists()
    record = stored_plan.read_plan_record(site, now) if stored else PlanRecord()
    results = site.store.runs.latest(evidence.CHECKS) if stored else []
    models = record.models
    if fleet := site.config.fleet.nodes:
        wanted = set(fleet)
        results = [each for each in results if each.result.node in wanted]
        models = {node: model for node, model in models.items() if node in wanted}
    found = evidence.from_checks(results, models).knowing(dict(_of_jobs(site, record)))
    try:
        plan = assemble(site.config, record, drained, now)
    except NoPlanError:
        plan = None
    found = evidence.with_config(_with_plan(found, plan) if plan else found, site.config)
    if not stored:
        return found
    stressed = evidence.stress_headrooms([m for m in results if now - m.at < _STRESS_VALID_S])
    barred = dict.fromkeys(site.store.runs.failed_since(0), "failed a check") | _not_accepted(plan)
    model_of = {node: pool.name for pool in found.pools for node in pool.nodes}
    rack_of = site.rack_by_node()
    hosts = [
        Host(
            node,
            rack_of.get(node),
            model_of.get(node),
            _least(stressed.get(node), _recorded_headroom(site, node, now)),
            barred.get(node, UNWATCHED),
        )
        for node in fleet or {*site.config.rack_by_node(), *model_of, *barred}
    ]
    return found._replace(hosts=hosts)


def with_live(found: Evidence, monitor: "Monitor") -> Evidence:
    """The monitor's nodes as they are now. Headroom is the least that any source shows."""
    before, window = {host.name: host for host in found.hosts}, monitor.window
    rows, gpus = np.indices((len(monitor.nodes), window.width)).reshape(2, -1)
    since = float(window.sampled_at.max(initial=0)) - _LIVE_S
    util, margin = (
        window.history(rows, gpus, metric, since).reshape(-1, len(monitor.nodes), window.width)
        for metric in (GpuMetric.UTIL_PCT, GpuMetric.THERMAL_MARGIN_C)
    )
    hosts = []
    for node in monitor.nodes:
        was = before.get(node.name, Host(node.name))
        live_c = headroom_under_load(util[:, node.index], margin[:, node.index])
        barred = "" if was.obstacle == UNWATCHED else was.obstacle
        obstacle = _obstacle(node, scheduled=monitor.site.scheduler is not None) or barred
        busy = node.scheduled.busy if node.scheduled else live_c is not None
        headroom_c = _least(was.headroom_c, live_c)
        hosts.append(Host(node.name, node.rack, node.model, headroom_c, obstacle, busy))
    memory = {
        fields.of_pool(gpu.model, fields.POOL_MEMORY).key: evidence.whole_memory(mib)
        for node in monitor.nodes
        for gpu in node.gpus[:1]
        if gpu.model and (mib := gpu.memory_total_mib)
    }
    # What has only just been seen is not on record yet.
    models = {host.name: host.model for host in hosts if host.model}
    pools = found.pools or evidence.from_checks([], models).pools
    return found._replace(known=memory | dict(found.known), pools=pools, hosts=hosts, watched=True)


def _obstacle(node: Node, *, scheduled: bool) -> str:
    if node.scheduled and not node.scheduled.in_service:
        return "out of service"
    if node.pause or node.repair:
        return "paused" if node.pause else "in repair"
    if node.undelivered:
        return "undelivered"
    if node.state is not State.OK:
        return node.state
    if scheduled and node.scheduled is None:
        return "not in the scheduler"
    return "" if node.gpus else "without GPUs"


def _of_jobs(site: Site, record: PlanRecord) -> Iterator[tuple[str, Value]]:
    if record.stall_s:
        source = f"jobs named {site.config.plan.job}"
        yield fields.STALL.key, Value(record.stall_s, "measured", source)
    if failures := enough_failures(record):
        source = f"{counted(failures.incidents, 'incident')} in {failures.node_days:,.0f} node-days"
        rate = 1000 * failures.incidents / failures.node_days
        yield fields.FAILURES.key, Value(rate, "measured", source)


def _with_plan(found: Evidence, plan: Plan) -> Evidence:
    projection = Projection(plan)
    reserved = [
        (each.tranche.gpus, max(0.0, each.delivered or 0))
        for each in projection.tranches
        if each.tranche.terms == "reserved"
    ]
    source = "the plan's reserved tranches"
    start = min((week for _, week in reserved), default=0)
    nodes = max(1, sum(tranche.gpus for tranche in plan.tranches) // plan.gpus_per_node)
    known = {
        fields.NODES.key: Value(nodes, "given", "the plan's tranches"),
        fields.GPUS.key: Value(sum(gpus for gpus, _ in reserved), "given", source),
        fields.CONTRACT_START.key: Value(start, "given", source),
        fields.FINISH.key: Value(fields.FINISH.most, "assumed", "the plan never finishes")
        if projection.finish is None
        else Value(
            projection.finish, "measured" if plan.live else "given", "the plan's projection"
        ),
    }
    return found.knowing(known)._replace(reserved=reserved)


def _not_accepted(plan: Plan | None) -> dict[str, str]:
    if plan is None:
        return {}
    waiting = (node for each in plan.tranches if not plan.counts(each) for node in each.nodes)
    return dict.fromkeys(waiting, "awaiting burn-in") | {
        node: outage.cause
        for outage in plan.outages
        if outage.cause != "drained"
        for node in outage.nodes
    }


def _recorded_headroom(site: Site, node: str, now: float) -> float | None:
    frame = site.store.telemetry.nearest(node, Resolution.MINUTE, now, -1)
    if frame is None or now - frame.ended_at > _TELEMETRY_VALID_S:
        return None
    return headroom_under_load(
        frame.gpus[MEAN, :, GpuMetric.UTIL_PCT], frame.gpus[LEAST, :, GpuMetric.THERMAL_MARGIN_C]
    )


def _least(*readings: float | None) -> float | None:
    return min((each for each in readings if each is not None), default=None)
