"""A projection in words."""

import math
from collections.abc import Sequence

from gputui.core.text import counted, figure
from gputui.planner.plan import BURN_IN, Plan, Stage
from gputui.planner.progress_curve import period_of
from gputui.planner.projection import Improvement, Projection
from gputui.planner.readiness import Readiness


def length(weeks: float) -> str:
    hours = abs(weeks) * 168
    if hours < 1 / 60:
        return f"{hours * 3600:.0f} s"
    if hours < 1:
        return f"{hours * 60:.0f} min"
    return f"{hours:.1f} h" if hours < 48 else f"{hours / 24:,.1f} days"


def shift(weeks: float | None) -> str:
    """How far the finish moves. None is a move to or from never finishing."""
    if weeks is None:
        return "decides if it runs"
    return f"{length(weeks)} {'later' if weeks >= 0 else 'sooner'}"


def when(week: float | None, plan: Plan) -> str:
    return "no date" if week is None else f"week {math.floor(week + 1e-6)} ({plan.date_of(week)})"


def headline(outlook: Projection) -> str:
    if outlook.finish is None:
        return f"The run can never start: {_obstacle(outlook)}."
    plan, date = outlook.plan, outlook.plan.last_day(outlook.finish)
    met = plan.progress and plan.progress[-1][1] >= plan.gpu_hours
    line = f"{'Finished' if met else 'Finishes'} in week {outlook.finish_week:,}"
    return f"{line}, on {date:%a} {date}." if date else f"{line}."


def spread(outlook: Projection) -> str:
    """Empty if there is no finish, or failures cannot move it."""
    if outlook.band is None or outlook.band[0] == outlook.band[1]:
        return ""
    low, high = outlook.band
    return f"Failures alone could make it {low:,.1f} to {high:,.1f} weeks from the start (P10–P90)."


def against_promise(outlook: Projection) -> str:
    if outlook.promised is None:
        return "As first promised, it would never have started."
    promised = f"week {period_of(outlook.promised):,}"
    if outlook.finish is None:
        return f"It was promised for {promised}."
    if not outlook.causes:
        return "That is as promised."
    late = outlook.finish - outlook.promised
    if outlook.finish_week == period_of(outlook.promised):
        direction = "later" if late > 0 else "sooner"
        return f"That is {length(late)} {direction} than promised, in the same week."
    return f"That is {length(late)} {'after' if late > 0 else 'before'} the promised {promised}."


def status(each: Readiness, outlook: Projection) -> str:
    """What the tranche is doing, or waiting for."""
    plan, tranche = outlook.plan, each.tranche
    if each.usable is None:
        return f"no date for {owned(each.binding)}"
    outages = [outage for outage in plan.outages if outage.tranche == tranche.name]
    out = "".join(f", {counted(len(o.nodes), 'node')} {o.cause}" for o in outages)
    if plan.live and each.overdue and plan.today is not None:
        stage = min(each.overdue, key=lambda stage: stage.week or 0)
        days = int(7 * (plan.today - (stage.week or 0)))
        return f"overdue: {owned((stage,))} by {counted(days, 'day')}{out}"
    if plan.today is not None and each.usable <= plan.today:
        usable = tranche.gpus - sum(outage.gpus for outage in outages)
        state = "in service" if tranche.accepted else "assumed in service"
        return f"{state} {usable:,}/{tranche.gpus:,}{out}"
    if each.binding[0].name == BURN_IN and each.binding[0].week != each.usable:
        return f"awaits burn-in{out}"
    late = each.usable - (each.usable if each.promised is None else each.promised)
    slip = f", {counted(round(7 * late), 'day')} late" if late > 0.01 else ""
    waits = f": {owned(each.binding)}" if len(tranche.stages) > 1 or each.binding[0].owner else ""
    return f"usable in week {int(each.usable + 1e-6)}{waits}{slip}{out}"


def owned(stages: tuple[Stage, ...]) -> str:
    return " and ".join(f"{s.title} ({s.owner})" if s.owner else s.title for s in stages)


def improvement_line(lever: Improvement) -> str:
    sooner = "a week" if lever.pulled_weeks > 0.999 else length(lever.pulled_weeks)
    return f"get {lever.tranche}'s {owned(lever.stages)} {sooner} early"


def stranded_line(outlook: Projection) -> str:
    """Empty if no delivered GPU has to wait."""
    stages, minimum = outlook.stranded or (0, 0)
    parts = [f"{figure(stages)} waiting for setup"] * (stages >= 1)
    parts += [f"{figure(minimum)} waiting for {outlook.plan.min_gpus:,} GPUs"] * (minimum >= 1)
    return f"Idle GPU-hours: {', '.join(parts)}." if parts else ""


def drain_cost(outlook: Projection, nodes: Sequence[str]) -> str:
    """Empty if there is no finish to move."""
    if (weeks := outlook.cost_of_draining(nodes)) is None or outlook.finish is None:
        return ""
    if weeks < 1e-9:
        return f"The run's finish, in week {outlook.finish_week}, does not move."
    repair, week = length(outlook.plan.measured.repair_days / 7), period_of(outlook.finish + weeks)
    lands = f"{'still in' if week == outlook.finish_week else 'into'} week {week}"
    return f"Delays the run's finish by {length(weeks)}, {lands}, if the repair takes {repair}."


def _obstacle(projection: Projection) -> str:
    undated = [each.tranche.name for each in projection.tranches if each.usable is None]
    short = f"it is {counted(projection.gpus_short, 'GPU')} short of {projection.plan.min_gpus:,}"
    if not projection.gpus_short:
        return "failures would leave it no time to train"
    return f"{short}, while {', '.join(undated[:3])} has no date" if undated else short


# Released names.
lever_line = improvement_line
