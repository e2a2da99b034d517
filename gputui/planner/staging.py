"""A tranche's stages: as the config has them, and as operators and burn-ins have changed them."""

from collections import Counter

from msgspec import structs

from gputui import config
from gputui.errors import InputError
from gputui.planner.plan import (
    BURN_IN,
    STAGES,
    VENDOR_STAGES,
    Plan,
    Stage,
    Tranche,
)
from gputui.planner.standing import Amendment, Standing


def tranche_of(given: config.Tranche, plan: Plan, standing: Standing) -> Tranche:
    gpus = given.gpus or len(given.nodes) * plan.gpus_per_node
    if not gpus:
        raise InputError(f"Tranche {given.name} has no size. Give it gpus or nodes in the config.")
    stages = {name: _stage(name, stage, plan) for name, stage in given.all_stages().items()}
    said = [each for each in standing.amendments if each.tranche == given.name]
    stages |= _amended(stages, said, plan)
    passes = [
        plan.week_at(run.first_passed_at)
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
