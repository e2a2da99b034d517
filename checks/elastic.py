"""Under `torchrun --nnodes=MIN:MAX` a node leaves and one joins, and training goes on unchanged."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from pydantic import Field

from gputui.burnin.check import Check, Lab, Limit, Obstacle, Settings, Setup
from gputui.burnin.judging import NoVerdictError, records_of, require_all_ok
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict
from gputui.core.model import Component

from ._training import (
    Losses,
    Seed,
    Tolerance,
    by_backend,
    deviations,
    device_count,
    first_deviation,
    points,
)

_PHASES = ("before any node left", "after a node left", "after a node joined")
_WAIT_S = 300
# The workload waits five times, and its own timeouts give better messages than the deadline.
_DEADLINE_S = 6 * _WAIT_S
_GROUP_SIZE = 3
_ONE_GPU = "NCCL cannot put two ranks on this node's one GPU: check it with a second node"

#: For each node, its agents by role, and the devices that each of them takes.
Roles = dict[str, dict[str, list[int]]]


class ElasticSettings(Settings):
    steps: int = Field(default=10, ge=2, le=30, description="Steps in each of the three phases")
    seed: Seed = 0
    tolerance: Tolerance = 1e-4


class RankPhase(Struct, frozen=True, kw_only=True):
    """One rank's part in one phase. With no phase, it is the CPU's uninterrupted reference."""

    losses: list[float | None]
    phase: int | None = None
    world: int = 1
    #: The global batch of each step, as summed over the ranks.
    samples: list[float | None] = []


async def run(lab: Lab, settings: ElasticSettings) -> list[CheckResult]:
    groups = [group for pool in by_backend(lab, lab.nodes) for group in groups_of(pool)]
    done = await asyncio.gather(*(_run_group(lab, group, settings) for group in groups))
    results = {result.node: result for group in done for result in group}
    return [results[node].but(device=lab.probes[node].device) for node in lab.nodes]


def groups_of(nodes: Sequence[str]) -> list[Sequence[str]]:
    """Groups of three or two, so that each node has a role and a bad one fails one small job."""
    count = -(-len(nodes) // _GROUP_SIZE)
    return [nodes[len(nodes) * n // count : len(nodes) * (n + 1) // count] for n in range(count)]


def assign_roles(devices: Mapping[str, list[int]]) -> Roles:
    first, *others = devices
    if not others:
        middle = len(devices[first]) // 2
        kept, lent = devices[first][:middle], devices[first][middle:]
        return {first: {"stays": kept, "leaves": lent, "joins": lent}}
    roles: Roles = {node: {} for node in devices}
    for role, node in (("stays", first), ("leaves", others[0]), ("joins", others[-1])):
        roles[node][role] = devices[node]
    return roles


async def _run_group(
    lab: Lab, group: Sequence[str], settings: ElasticSettings
) -> list[CheckResult]:
    first = group[0]
    devices = {node: list(range(device_count(lab, node))) for node in group}
    if len(group) > 1:
        scenario = f"{group[1]} left and {group[-1]} joined {first}"
    elif len(lab.probes[first].cuda_devices) == 1:
        return [CheckResult(node=first, verdict=CheckVerdict.INCOMPLETE, summary=_ONE_GPU)]
    else:
        scenario = "agents on this one node simulate nodes: one left and one joined"
        devices[first] = devices[first] if lab.probes[first].cuda_devices else [0, 1]

    endpoints = {node: await lab.endpoint(f"meet-{node}", node) for node in group}
    addresses = {node: endpoints[node][0] if len(group) > 1 else "127.0.0.1" for node in group}
    host, port = addresses[first], endpoints[first][1]
    options = {"host": host, "port": port, "nodes": len(group), "patience_s": _WAIT_S}
    options |= {"seed": settings.seed, "steps": settings.steps}
    commands = {
        node: lab.workload(
            "elastic", options | {"roles": roles, "address": addresses[node]}, _DEADLINE_S
        )
        for node, roles in assign_roles(devices).items()
    }
    executions = await lab.execute(f"job-{first}", commands, together=True)
    try:
        require_all_ok(executions)
        records = [record for node in group for record in records_of(executions[node], RankPhase)]
        return [judge(node, scenario, records, settings) for node in group]
    except NoVerdictError as error:
        return [error.result(node) for node in group]


def judge(
    node: str, story: str, stints: Sequence[RankPhase], settings: ElasticSettings
) -> CheckResult:
    steps = settings.steps
    whole = steps * len(_PHASES)
    known = next((s.losses for s in stints if s.phase is None and len(s.losses) == whole), None)
    phases = [
        [s for s in stints if s.phase == phase and len(s.losses) == len(s.samples) == steps]
        for phase in range(len(_PHASES))
    ]
    if known is None or not all(ranks and len(ranks) >= ranks[0].world for ranks in phases):
        raise NoVerdictError(CheckVerdict.ERROR, "its output is cut off: a rank did not report")

    losses = [loss for ranks in phases for loss in ranks[0].losses]
    batch = round(phases[0][0].samples[0] or 0)
    worlds = ", ".join(str(ranks[0].world) for ranks in phases)
    result = CheckResult(
        node=node,
        verdict=CheckVerdict.PASS,
        summary=f"{story}; with {worlds} ranks the global batch stays {batch}, and the curve holds",
        metrics={"global_batch_samples": batch},
        curves={"loss against step": points(losses)},
    )
    worst = max(
        deviation
        for phase, ranks in enumerate(phases)
        for rank in ranks
        for deviation in deviations(rank.losses, known[phase * steps : (phase + 1) * steps])
    )
    result = result.judged_by(
        Limit.setting(settings, "tolerance").ceiling("deviation_share", worst)
    )
    # Only the first counts: once the curve is lost, all that follows is wrong too.
    if wrong := next(_breaks(phases, known, batch, settings), None):
        return result.failing(BlamedPart(Component.SOFTWARE, f"{wrong} ({story})"))
    return result.but(metrics=result.metrics | {"deviation_share": max(deviations(losses, known))})


def _breaks(
    phases: Sequence[Sequence[RankPhase]], known: Losses, batch: int, settings: ElasticSettings
) -> Iterator[str]:
    for phase, (when, ranks) in enumerate(zip(_PHASES, phases, strict=True)):
        first = phase * settings.steps
        expected = known[first : first + settings.steps]
        for record in ranks:
            for other in {round(samples or 0) for samples in record.samples} - {batch}:
                yield f"{when}, the global batch is {other}, not {batch}"
            if words := first_deviation(record.losses, expected, settings.tolerance, first):
                yield f"{when}, {words}"


def _obstacles(setup: Setup, settings: ElasticSettings) -> Iterator[Obstacle]:
    for pool in by_backend(setup, setup.probes):
        if len(pool) == 1 and len(setup.probes[pool[0]].cuda_devices) == 1:
            yield Obstacle(pool, _ONE_GPU)


CHECK = Check(
    name="elastic",
    summary="Under torchrun a node leaves and one joins, and the batch and the loss curve hold",
    settings=ElasticSettings,
    run=run,
    expected_s=lambda settings, nodes: 90,
    obstacles=_obstacles,
)


# Released names.
Stint = RankPhase
Cast = Roles
cast_of = assign_roles
