"""Checks that FSDP2 state saved at one world size loads at another, or verifies a user's
checkpoint.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from msgspec import Struct
from pydantic import Field, field_validator

from gputui.burnin.check import Check, Command, Lab, Limit, Obstacle, Settings, Setup
from gputui.burnin.judging import NoVerdictError, records_of, require_all_ok
from gputui.core import hostlist
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import counted, figure

from ._shared_dir import unusable_shared_dir
from ._training import Seed, by_backend, device_count, first_deviation, loss_text

_DEADLINE_S = 600
_CLEAN_UP_DEADLINE_S = 60
_CHECKPOINT_DEADLINE_S = 6 * 3600
_DEFAULT_CPU_WORLD = 3
_MAX_CPU_RANKS = 16
_LOSS_TOLERANCE = 1e-4
# Another world sums gradients in another order. A lost optimizer state is off by over 1e-3.
_WEIGHT_TOLERANCE = 1e-4


class ReshardSettings(Settings):
    save_world: int | None = Field(
        default=None, ge=1, description="The ranks that save; by default a node's GPUs, 3 on CPU"
    )
    load_world: int | None = Field(
        default=None, ge=1, description="The ranks that load; by default one fewer"
    )
    seed: Seed = 0
    checkpoint: str | None = Field(
        default=None, description="A checkpoint folder on the nodes, to verify read-only instead"
    )

    @field_validator("checkpoint")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        if path is not None and not path.startswith(("/", "~")):
            raise ValueError("give the folder's full path on the nodes")
        return path


class RankState(Struct, frozen=True, kw_only=True):
    """What one rank holds after a save or a load. None is NaN."""

    model_sha256: str = ""
    optimizer_sha256: str = ""
    loss: float | None = None
    #: After a load: the largest difference from the saver's weights, one step later.
    next_weights_difference: float | None = None
    #: If any rank finds some, nothing is loaded.
    damage: list[str] = []


class Folder(Struct, frozen=True, kw_only=True):
    files: int
    items: int
    size_bytes: int
    damage: list[str]
    unverified: list[str]


async def run(lab: Lab, settings: ReshardSettings) -> list[CheckResult]:
    if settings.checkpoint is not None:
        command = lab.workload(
            "dcp_folder", {"folder": settings.checkpoint}, _CHECKPOINT_DEADLINE_S
        )
        executions = await lab.execute("verify", dict.fromkeys(lab.nodes, command))
        return [judge_folder(node, settings.checkpoint, executions[node]) for node in lab.nodes]

    pools = _pools(lab, lab.nodes)
    done = await asyncio.gather(*(_run_pool(lab, pool, settings) for pool in pools))
    results = {result.node: result for pool in done for result in pool}
    return [results[node] for node in lab.nodes]


def _pools(lab: Lab | Setup, nodes: Sequence[str]) -> list[list[str]]:
    return by_backend(lab, nodes) if lab.config.checks.shared_dir else [[node] for node in nodes]


def _worlds(lab: Lab | Setup, pool: Sequence[str], settings: ReshardSettings) -> tuple[int, int]:
    """How many ranks save, and how many load."""
    most = max(device_count(lab, node) for node in pool)
    room = sum(_room(lab, node) for node in pool)
    save = settings.save_world or min(max(most, _DEFAULT_CPU_WORLD), room)
    return save, settings.load_world or max(1, save - 1)


def _obstacles(setup: Setup, settings: ReshardSettings) -> Iterator[Obstacle]:
    if settings.checkpoint is not None:
        return
    nodes = list(setup.probes)
    for pool in _pools(setup, nodes):
        room, world = {n: _room(setup, n) for n in pool}, max(_worlds(setup, pool, settings))
        if world > sum(room.values()):
            yield Obstacle(pool, _too_few(setup, room, world))
    if len(nodes) > 1:
        if not setup.config.checks.shared_dir:
            cause = "each node works alone, as [checks] has no shared_dir"
            yield Obstacle(nodes, cause, stops=False)
        yield unusable_shared_dir(setup)


async def _run_pool(lab: Lab, pool: list[str], settings: ReshardSettings) -> list[CheckResult]:
    """Tests nodes that can share a job. If there are more nodes than ranks, they work in groups."""
    save, load = _worlds(lab, pool, settings)
    size = min(len(pool), max(save, load))
    groups = [pool[start : start + size] for start in range(0, len(pool) - size + 1, size)]
    done = await asyncio.gather(*(_reshard(lab, g, save, load, settings.seed) for g in groups))
    results = [result for group in done for result in group]
    if left := pool[len(results) :]:
        # The remaining nodes borrow partners that are now idle, healthy ones first.
        partners = [r.node for r in sorted(results, key=lambda r: -r.verdict.rank)]
        group = [*left, *partners][:size]
        results += (await _reshard(lab, group, save, load, settings.seed))[: len(left)]
    return results


async def _reshard(
    lab: Lab, group: list[str], save: int, load: int, seed: int
) -> list[CheckResult]:
    shared_dir = lab.config.checks.shared_dir
    room = {node: _room(lab, node) for node in group}
    if max(save, load) > sum(room.values()):
        cause = NoVerdictError(CheckVerdict.INCOMPLETE, _too_few(lab, room, max(save, load)))
        return [cause.result(node, lab.probes[node].device) for node in group]

    name = f"reshard-{lab.token}-{group[0]}"
    folder = str(PurePosixPath(shared_dir if shared_dir and len(group) > 1 else "..", name))

    async def job(action: str, ranks: Mapping[str, int]) -> list[RankState]:
        options = {"action": action, "folder": folder, "seed": seed}
        key = f"{action}-{group[0]}"
        executions = await lab.distributed(key, ranks, "reshard", options, _DEADLINE_S)
        require_all_ok(executions)
        return [s for node in ranks for s in records_of(executions[node], RankState, ranks[node])]

    try:
        saved = await job("save", spread(save, room))
        # In the other order, so that shards are read by nodes that did not write them.
        loaded = await job("load", spread(load, dict(reversed(room.items()))))
    except NoVerdictError as error:
        results = [error.result(node) for node in group]
    else:
        place = f"across {hostlist.compress(group)}" if len(group) > 1 else "on this node alone"
        if not shared_dir and len(lab.nodes) > 1:
            place += ", as [checks] has no shared_dir"
        results = [judge(node, place, saved, loaded) for node in group]
    removal = Command(["rm", "-rf", "--", folder], _CLEAN_UP_DEADLINE_S)
    removed = await lab.execute(f"clean-{group[0]}", {group[0]: removal})
    note = "" if removed[group[0]].ok or len(group) == 1 else f"; {folder} may be left behind"
    return [r.but(device=lab.probes[r.node].device, summary=r.summary + note) for r in results]


def spread(world: int, room: Mapping[str, int]) -> dict[str, int]:
    """How many ranks each node gets, assigned round-robin."""
    slots = [node for turn in range(max(room.values())) for node in room if turn < room[node]]
    return dict(Counter(slots[:world]))


def _room(lab: Lab | Setup, node: str) -> int:
    return len(lab.probes[node].cuda_devices) or _MAX_CPU_RANKS


def _too_few(lab: Lab | Setup, room: Mapping[str, int], world: int) -> str:
    total = sum(room.values())
    on_gpus = lab.probes[next(iter(room))].cuda_devices
    limit = f"{counted(total, 'GPU')} can take part" if on_gpus else f"the CPU takes {total}"
    more = "add nodes" if lab.config.checks.shared_dir else "set [checks] shared_dir and add nodes"
    fix = f"set save_world and load_world to {total} or less, or {more}"
    return f"{world:,} ranks are asked for, but {limit}: {fix}"


def judge(
    node: str, place: str, saved: Sequence[RankState], loaded: Sequence[RankState]
) -> CheckResult:
    change = f"saved by {counted(len(saved), 'rank')} and loaded by {len(loaded):,} {place}"
    result = CheckResult(
        node=node,
        verdict=CheckVerdict.PASS,
        summary=f"{change}: model, optimizer, loss and next step agree",
        metrics={"save_world": len(saved), "load_world": len(loaded)},
    )
    if damage := dict.fromkeys(words for state in loaded for words in state.damage):
        return result.failing(BlamedPart(Component.DISK, f"{next(iter(damage))} ({change})"))
    differences = [state.next_weights_difference for state in loaded]
    drift = max(math.inf if difference is None else difference for difference in differences)
    most = Limit(_WEIGHT_TOLERANCE, "check")
    result = result.judged_by(most.ceiling("next_weights_difference", drift))
    if math.isfinite(drift):
        result = result.but(metrics=result.metrics | {"next_weights_difference": drift})
    if wrong := list(_disagreements([*saved, *loaded], drift)):
        return result.failing(BlamedPart(Component.SOFTWARE, f"{'; '.join(wrong)} ({change})"))
    return result


def _disagreements(states: Sequence[RankState], drift: float) -> Iterator[str]:
    if len({state.model_sha256 for state in states}) > 1:
        yield "the model's weights differ"
    if len({state.optimizer_sha256 for state in states}) > 1:
        yield "the optimizer's state differs"
    known = states[0].loss
    if off := [s.loss for s in states if first_deviation([s.loss], [known], _LOSS_TOLERANCE)]:
        yield f"the loss on a fixed batch is {loss_text(off[0])}, not {loss_text(known)}"
    if drift > _WEIGHT_TOLERANCE:
        yield f"the weights one step later are off by {drift:.2g}"


def judge_folder(node: str, path: str, execution: Execution) -> CheckResult:
    try:
        folder = records_of(execution, Folder)[0]
    except NoVerdictError as error:
        return error.result(node, "cpu")
    size_mb = folder.size_bytes / 1e6
    held = f"{counted(folder.items, 'item')} in {counted(folder.files, 'shard')}"
    result = CheckResult(
        node=node,
        device="cpu",
        verdict=CheckVerdict.PASS,
        summary=f"{path} is intact: {held}, {figure(size_mb)} MB, every CRC right",
        metrics={"shards": folder.files, "items": folder.items, "size_mb": size_mb},
    )
    if folder.unverified:
        result = result.but(verdict=CheckVerdict.INCOMPLETE, summary=folder.unverified[0])
    return result.failing(
        *(BlamedPart(Component.DISK, words, device=path) for words in folder.damage)
    )


CHECK = Check(
    name="reshard",
    summary="FSDP2 state saved at one world size loads at another, or your checkpoint is intact",
    settings=ReshardSettings,
    run=run,
    expected_s=lambda settings, nodes: 60,
    obstacles=_obstacles,
)
