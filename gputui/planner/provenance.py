"""Each figure behind a plan, with whether it was measured or assumed."""

from collections.abc import Collection, Iterator

from gputui.core import config
from gputui.core.plan_records import PlanRecord
from gputui.core.text import counted, figure
from gputui.planner.measures import LEAST_NODE_DAYS, enough_failures, throughputs, unit_model
from gputui.planner.plan import (
    Input,
    Plan,
)


def inputs_of(
    plan: Plan, settings: config.Config, standing: PlanRecord, drained: Collection[str] | None
) -> Iterator[Input]:
    wanted, measured = settings.plan, plan.measured
    if wanted.start is None:
        yield Input("start", str(plan.start), False, "not set in the config")
    if not plan.live:
        yield Input("past dates", "met", False, "no tranche is accepted and no work is on record")
    if plan.progress:
        sources = [f"{wanted.done.gpu_hours:,.0f} by {wanted.done.by}"] if wanted.done else []
        sources += [f"jobs named {wanted.job}, times the efficiency"] if standing.work else []
        sources += [] if wanted.job else ["as scheduled"]
        done = f"{plan.progress[-1][1]:,.0f} GPU-hours"
        yield Input("work done", done, bool(standing.work), ", then ".join(sources))
    else:
        why = f"no job named {wanted.job} has been seen" if wanted.job else "[plan] names no job"
        yield Input("work done", "as scheduled", False, why)
    yield Input("efficiency", f"{plan.efficiency:g}", False, "at the assumed failures and stall")
    enough = enough_failures(standing)
    yield Input(
        "failures",
        f"{figure(measured.failures_per_node_day * 1000)} per 1,000 node-days",
        bool(enough),
        f"{counted(enough.incidents, 'incident')} in {enough.node_days:,.0f} node-days"
        if enough
        else f"not enough yet: needs 7 days and {LEAST_NODE_DAYS:,} node-days",
    )
    repaired = bool(enough and enough.mean_repair_s is not None)
    source = "the mean of recent repairs" if repaired else "too few repairs are on record"
    yield Input("repair", f"{figure(measured.repair_days)} days", repaired, source)
    source = f"jobs named {wanted.job}" if standing.stall_s else "no checkpoint has been timed"
    yield Input("checkpoint stall", f"{figure(measured.stall_s)} s", bool(standing.stall_s), source)
    yield Input("restart", f"{figure(measured.restart_s)} s", False, "restart_s under [plan]")
    out = counted(sum(len(o.nodes) for o in plan.outages if o.cause == "drained"), "node")
    known = drained is not None
    yield Input("drained", out, known, "the scheduler" if known else "the scheduler was not asked")
    tflops = throughputs(list(plan.tranches), standing)
    unit = unit_model(plan.tranches, settings)
    for model, speed in {t.model: t.speed for t in plan.tranches if t.model != unit}.items():
        both = model in tflops and unit in tflops
        if model or speed != 1:
            source = "roofline checks" if both else "the tranche's speed"
            worth = f"{speed:.3g}× {unit or ''}".strip()
            yield Input(model or "other GPUs", worth, both, source)
