"""The config, and what is on record, made into a plan."""

import datetime
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from msgspec import structs

from gputui import config
from gputui.errors import InputError
from gputui.planner.band import fitted_shape
from gputui.planner.outlook import Outlook
from gputui.planner.plan import (
    BURN_IN,
    DELIVERY,
    STAGES,
    VENDOR_STAGES,
    Input,
    Outage,
    OutageCause,
    Plan,
    Reliability,
    Stage,
    Tranche,
)
from gputui.planner.readiness import BURN_IN_WEEKS
from gputui.planner.standing import Amendment, Standing
from gputui.text import counted, figure

_WEEK_S = 7 * 86_400
_A_DAY = 1 / 7
LEAST_NODE_DAYS = 1000
_LEAST_WEEKS = 8
_LEAST_INCIDENTS_FOR_SHAPE = 20


class NoPlanError(InputError):
    """The config does not describe a run."""


def assemble(
    settings: config.Config, standing: Standing, drained: Collection[str] | None, now: float
) -> Plan:
    """`drained` is None if no scheduler could be asked."""
    wanted = settings.plan
    if wanted.gpu_hours is None:
        raise NoPlanError(
            "Say what the run needs: gpu_hours under [plan] in the config, with its [[tranches]], "
            "or `gputui plan --gpu-hours 1500000 --tranche 4:128 --tranche 10:256`."
        )
    today = datetime.datetime.fromtimestamp(now, datetime.UTC).date()
    assumed = Reliability(
        failures_per_node_day=wanted.failures_per_1000_node_days / 1000,
        stall_s=wanted.checkpoint_stall_s,
        restart_s=wanted.restart_s,
        repair_days=wanted.repair_days,
    )
    plan = Plan(
        gpu_hours=wanted.gpu_hours,
        tranches=(),
        start=wanted.start or min([today, *_dates(settings)]),
        min_gpus=standing.min_gpus or wanted.min_gpus,
        promised_min_gpus=wanted.min_gpus,
        efficiency=wanted.efficiency,
        assumed=assumed,
        measured=_measured(assumed, standing),
        gpus_per_node=settings.fleet.gpus_per_node or 8,
    )
    tranches = [_tranche(each, plan, standing) for each in settings.tranches]
    plan = plan.but(tranches=_weighted(tranches, settings, standing), today=_week_at(now, plan))
    plan = plan.but(progress=_progress(plan, wanted, standing))
    plan = plan.but(live=bool(plan.progress) or any(each.accepted for each in plan.tranches))
    outages = (o for t in plan.tranches for o in _outages(t, plan, standing, drained or ()))
    plan = plan.but(outages=tuple(outages))
    return plan.but(inputs=tuple(_inputs(plan, settings, standing, drained)))


def on_paper(settings: config.Config, now: float) -> Plan:
    """Outside time: nothing on record bears on it, and no date is overdue."""
    wanted = settings.plan.model_copy(update={"done": None})
    plan = assemble(settings.model_copy(update={"plan": wanted}), Standing(), None, now)
    behind_the_band = ("start", "efficiency", "failures", "checkpoint stall", "restart")
    inputs = (structs.replace(i, source="") for i in plan.inputs if i.name in behind_the_band)
    return plan.but(today=None, inputs=tuple(inputs))


def _dates(settings: config.Config) -> Iterator[datetime.date]:
    for tranche in settings.tranches:
        yield from filter(None, (tranche.due, *(stage.due for stage in tranche.stages.values())))


def _week_at(at: float, plan: Plan) -> float:
    midnight = datetime.datetime.combine(plan.start, datetime.time(), datetime.UTC)
    return (at - midnight.timestamp()) / _WEEK_S


def _tranche(given: config.Tranche, plan: Plan, standing: Standing) -> Tranche:
    gpus = given.gpus or len(given.nodes) * plan.gpus_per_node
    if not gpus:
        raise InputError(f"Tranche {given.name} has no size. Give it gpus or nodes in the config.")
    stages = {name: _stage(name, stage, plan) for name, stage in given.all_stages().items()}
    said = [each for each in standing.amendments if each.tranche == given.name]
    stages |= _amended(stages, said, plan)
    passes = [
        _week_at(run.first_passed_at, plan)
        for node in given.nodes
        if (run := standing.burn_ins.get(node)) and run.first_passed_at
    ]
    signed_off = stages[BURN_IN].week if BURN_IN in stages and stages[BURN_IN].done else None
    if signed_off is not None:
        stages |= {name: _done_by(stage, signed_off) for name, stage in stages.items()}
    elif passes:  # which says that the nodes are here, and nothing of optics or data
        stages.setdefault(BURN_IN, Stage(BURN_IN, None, 0))
        stages |= {n: _done_by(s, min(passes)) for n, s in stages.items() if n in VENDOR_STAGES}
        stages[BURN_IN] = structs.replace(stages[BURN_IN], week=min(passes), done=True)
    order = [*list(STAGES)[:-1], *sorted(stages.keys() - STAGES.keys()), BURN_IN]
    models = Counter(standing.models[node] for node in given.nodes if node in standing.models)
    return Tranche(
        name=given.name,
        gpus=gpus,
        stages=tuple(stages[name] for name in order if name in stages),
        model=given.model or max(models, key=models.__getitem__, default=None),
        terms=given.terms,
        region=given.region,
        nodes=tuple(given.nodes),
        accepted=signed_off is not None or bool(passes),
    )


def _stage(name: str, given: config.Stage, plan: Plan) -> Stage:
    week = plan.week_of(given.due) if given.due else given.week
    return Stage(name, week, week, given.owner)


def _amended(stages: dict[str, Stage], said: list[Amendment], plan: Plan) -> dict[str, Stage]:
    amended: dict[str, Stage] = {}
    for each in said:
        # A stage that nobody had listed was promised to be no obstacle.
        stage = amended.get(each.stage) or stages.get(each.stage) or Stage(each.stage, None, 0)
        if each.stage not in amended and stage.promised != 0:
            stage = structs.replace(stage, promised=plan.week_of(each.promised or each.date))
        amended[each.stage] = structs.replace(stage, week=plan.week_of(each.date), done=each.done)
    return amended


def _done_by(stage: Stage, week: float) -> Stage:
    if stage.done:
        return stage
    latest = week if stage.week is None else min(stage.week, week)
    return structs.replace(stage, week=latest, done=True)


def _throughputs(tranches: list[Tranche], standing: Standing) -> dict[str | None, float]:
    """The median of each GPU model's nodes."""
    measured = defaultdict[str | None, list[float]](list)
    for tranche in tranches:
        measured[tranche.model] += filter(None, map(standing.tflops.get, tranche.nodes))
    return {model: statistics.median(found) for model, found in measured.items() if found and model}


def _weighted(
    tranches: list[Tranche], settings: config.Config, standing: Standing
) -> tuple[Tranche, ...]:
    tflops = _throughputs(tranches, standing)
    unit = tflops.get(_unit_model(tranches, settings))
    return tuple(
        structs.replace(
            tranche,
            speed=tflops[tranche.model] / unit if unit and tranche.model in tflops else given.speed,
        )
        for tranche, given in zip(tranches, settings.tranches, strict=True)
    )


def _unit_model(tranches: Collection[Tranche], settings: config.Config) -> str | None:
    """The GPU that the need is counted in: the one named, or the first to arrive."""

    def arrival(tranche: Tranche) -> tuple[float, str]:
        week = next((s.promised for s in tranche.stages if s.name == DELIVERY), None)
        return float("inf") if week is None else week, tranche.name

    return settings.plan.model or (min(tranches, key=arrival).model if tranches else None)


def _measured(assumed: Reliability, standing: Standing) -> Reliability:
    measured = structs.replace(assumed, stall_s=standing.stall_s or assumed.stall_s)
    failures = standing.failures
    if failures is None or failures.node_days < LEAST_NODE_DAYS:
        return measured
    fits = len(failures.weekly) >= _LEAST_WEEKS and failures.incidents >= _LEAST_INCIDENTS_FOR_SHAPE
    repair_s = failures.mean_repair_s
    return structs.replace(
        measured,
        failures_per_node_day=failures.incidents / failures.node_days,
        shape=fitted_shape(failures.weekly) if fits else assumed.shape,
        repair_days=assumed.repair_days if repair_s is None else repair_s / 86_400,
    )


def _progress(
    plan: Plan, wanted: config.PlanSettings, standing: Standing
) -> tuple[tuple[float, float], ...]:
    if plan.today is None or not (wanted.done or standing.work):
        return ()
    first_day = min([plan.today, *(_week_at(w.until, plan) - _A_DAY for w in standing.work[:1])])
    points = [(first_day, 0.0)]
    if wanted.done:
        week = min(plan.today, plan.week_of(wanted.done.by) + _A_DAY)
        began = Outlook(plan).first_trains
        points = [(min(week, began or 0), 0.0), (week, wanted.done.gpu_hours)]
    counting = [tranche for tranche in plan.tranches if tranche.accepted] or plan.tranches
    speeds, gpus = [t.speed for t in counting], [t.gpus for t in counting]
    speed = statistics.fmean(speeds, gpus) if counting else 1
    for work in standing.work:
        kept = work.gpu_hours * speed * plan.efficiency
        points.append((min(plan.today, _week_at(work.until, plan)), points[-1][1] + kept))
    return (*points, (plan.today, points[-1][1]))


def _outages(
    tranche: Tranche, plan: Plan, standing: Standing, drained: Collection[str]
) -> Iterator[Outage]:
    today = max(0.0, plan.today or 0)
    said = (each for each in reversed(standing.amendments) if each[:2] == (tranche.name, BURN_IN))
    signed_off = next((each.done for each in said), False)
    out: defaultdict[OutageCause, list[str]] = defaultdict(list)
    for node in tranche.nodes:
        run = standing.burn_ins.get(node)
        if run and run.verdict == "fail" and standing.returned_at.get(node, 0) < run.at:
            out["failed burn-in"].append(node)
        elif tranche.accepted and not (run or signed_off):
            out["awaiting burn-in"].append(node)
        elif node in drained and plan.counts(tranche):
            out["drained"].append(node)
    for cause, nodes in out.items():
        weeks = BURN_IN_WEEKS if cause == "awaiting burn-in" else plan.measured.repair_days / 7
        gpus = tranche.gpus * len(nodes) // len(tranche.nodes)
        yield Outage(tranche.name, cause, tuple(nodes), gpus, today + weeks)


def _inputs(
    plan: Plan, settings: config.Config, standing: Standing, drained: Collection[str] | None
) -> Iterator[Input]:
    wanted, measured, failures = settings.plan, plan.measured, standing.failures
    if wanted.start is None:
        yield Input("start", str(plan.start), False, "the config gives none")
    if not plan.live:
        yield Input("past dates", "met", False, "no tranche is accepted and no work is on record")
    if plan.progress:
        sources = [f"{wanted.done.gpu_hours:,.0f} by {wanted.done.by}"] if wanted.done else []
        sources += [f"jobs named {wanted.job}, times the efficiency"] if standing.work else []
        done = f"{plan.progress[-1][1]:,.0f} GPU-hours"
        yield Input("work done", done, bool(standing.work), ", then ".join(sources))
    else:
        why = f"no job named {wanted.job} has been seen" if wanted.job else "[plan] names no job"
        yield Input("work done", "as scheduled", False, why)
    yield Input("efficiency", f"{plan.efficiency:g}", False, "at the assumed failures and stall")
    enough = failures if failures and failures.node_days >= LEAST_NODE_DAYS else None
    yield Input(
        "failures",
        f"{figure(measured.failures_per_node_day * 1000)} per 1,000 node-days",
        bool(enough),
        f"{counted(enough.incidents, 'incident')} in {enough.node_days:,.0f} node-days"
        if enough
        else f"under {LEAST_NODE_DAYS:,} node-days are on record",
    )
    repaired = bool(enough and enough.mean_repair_s is not None)
    source = "the mean of recent repairs" if repaired else "too few repairs are on record"
    yield Input("repair", f"{figure(measured.repair_days)} days", repaired, source)
    source = f"jobs named {wanted.job}" if standing.stall_s else "no checkpoint has been timed"
    yield Input("checkpoint stall", f"{figure(measured.stall_s)} s", bool(standing.stall_s), source)
    yield Input("restart", f"{figure(measured.restart_s)} s", False, "restart_s under [plan]")
    out = counted(sum(len(o.nodes) for o in plan.outages if o.cause == "drained"), "node")
    known = drained is not None
    yield Input("drained", out, known, "the scheduler" if known else "no scheduler was asked")
    tflops = _throughputs(list(plan.tranches), standing)
    unit = _unit_model(plan.tranches, settings)
    for model, speed in {t.model: t.speed for t in plan.tranches if t.model != unit}.items():
        both = model in tflops and unit in tflops
        if model or speed != 1:
            source = "roofline checks" if both else "the tranche's speed"
            worth = f"{speed:.3g}× {unit or ''}".strip()
            yield Input(model or "other GPUs", worth, both, source)
