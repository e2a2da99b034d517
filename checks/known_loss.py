"""A small seeded transformer follows its known loss curve on every GPU, and across the set.

Each GPU trains alone first, so that one which computes wrongly is blamed before it can spoil the
others' gradients. The nodes that pass then train together.
"""

import asyncio
import statistics
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from gputui.burnin.check import Check, Lab, Limit, Probe, Settings
from gputui.burnin.judging import NoVerdictError, records_of, require_all_ok
from gputui.core import hostlist
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import counted

from ._training import (
    Losses,
    Seed,
    Tolerance,
    by_backend,
    deviations,
    device_count,
    first_deviation,
    loss_text,
    points,
)

_DEADLINE_S = 600
_MUST_FALL_TO = 0.75
_MIN_VOTERS = 3
# Halving a group of this size leaves a node by itself, where its network is not tested.
_SMALLEST_GROUP = 3


class KnownLossSettings(Settings):
    # Fewer steps leave the loss no time to fall; over more, rounding errors add up.
    steps: int = Field(default=40, ge=30, le=100, description="How many steps to train for")
    seed: Seed = 0
    tolerance: Tolerance = 1e-4


class Curve(Struct, frozen=True, kw_only=True):
    """One training run. Alone, a node reports its reference and then a curve for each device.

    Together, each rank reports the curve of the whole job.
    """

    losses: list[float | None]
    #: None on the CPU.
    gpu: int | None = None
    #: Whether it is the CPU's run in double precision.
    reference: bool = False


async def run(lab: Lab, settings: KnownLossSettings) -> list[CheckResult]:
    command = lab.workload("known_loss", _options(settings, together=False), _DEADLINE_S)
    executions = await lab.execute("alone", dict.fromkeys(lab.nodes, command))
    results, curves = {}, {}
    for node, execution in executions.items():
        try:
            reported = _curves(execution, 1 + device_count(lab, node), settings)
            curves[node] = _by_gpu(reported, lab.probes[node])
        except NoVerdictError as error:
            results[node] = error.result(node, lab.probes[node].device)
    # With enough nodes, use the median curve, so that a bad CPU does not get its good GPUs blamed.
    references = {node: found[0].losses for node, found in curves.items()}
    voted = _median(list(references.values())) if len(references) >= _MIN_VOTERS else None
    for node, found in curves.items():
        known = voted or references[node]
        result = judge_alone(node, lab.probes[node].device, found, known, settings.tolerance)
        most = Limit.setting(settings, "tolerance")
        results[node] = result.judged_by(
            *(
                most.ceiling("deviation_share", max(deviations(curve.losses, known)), curve.gpu)
                for curve in found
                if not curve.reference
            )
        )

    healthy = [node for node in lab.nodes if results[node].verdict is CheckVerdict.PASS]
    for group in by_backend(lab, healthy):
        so_far = [results[node] for node in group]
        together = await _together(lab, "together", so_far, voted or references[group[0]], settings)
        results |= {result.node: result for result in together}
    return [results[node] for node in lab.nodes]


def judge_alone(
    node: str, device: str, curves: Sequence[Curve], known: Losses, tolerance: float
) -> CheckResult:
    own = [curve for curve in curves if not curve.reference]
    worst = max(own, key=lambda curve: max(deviations(curve.losses, known)))
    where = "the CPU" if worst.gpu is None else counted(len({c.gpu for c in own}), "GPU")
    # A GPU's worst partition comes last, and so stands for it.
    ranked = sorted(own, key=lambda curve: max(deviations(curve.losses, known)))
    by_gpu = {c.gpu: _metrics(c.losses, known) for c in ranked if c.gpu is not None}
    fall = f"from {loss_text(known[0])} to {loss_text(known[-1])}"
    result = CheckResult(
        node=node,
        device=device,
        verdict=CheckVerdict.PASS,
        summary=f"the loss follows its curve {fall} on {where}",
        metrics=_metrics(worst.losses, known),
        gpu_metrics=dict(sorted(by_gpu.items())),
        curves={"loss against step": points(worst.losses)},
    )
    first, last = known[0], known[-1]
    if first is None or last is None or last > first * _MUST_FALL_TO:
        return result.failing(
            BlamedPart(Component.SOFTWARE, f"the loss does not fall: it goes {fall}")
        )
    return result.failing(*_faults_alone(curves, known, tolerance))


def _faults_alone(curves: Sequence[Curve], known: Losses, tolerance: float) -> Iterator[BlamedPart]:
    deviating = {
        curve.gpu: words
        for curve in curves
        if (words := first_deviation(curve.losses, known, tolerance))
    }
    if on_cpu := deviating.pop(None, None):
        yield BlamedPart(Component.CPU, f"CPU: {on_cpu}")
    gpus = [curve.losses for curve in curves if curve.gpu is not None]
    if len(deviating) > 1 and all(losses == gpus[0] for losses in gpus):
        # GPUs do not all break in the same way.
        words = next(iter(deviating.values()))
        yield BlamedPart(Component.SOFTWARE, f"all GPUs agree, but not with the CPU: {words}")
    else:
        yield from (
            BlamedPart(Component.GPU, f"GPU {g}: {words}", g) for g, words in deviating.items()
        )


async def _together(
    lab: Lab, key: str, passed: list[CheckResult], known: Losses, settings: KnownLossSettings
) -> list[CheckResult]:
    """Trains with DDP on nodes that passed alone.

    A group that deviates is halved to find the cause.
    """
    ranks = {result.node: device_count(lab, result.node) for result in passed}
    world = sum(ranks.values())
    if world == 1:
        return passed
    options = _options(settings, together=True)
    executions = await lab.distributed(key, ranks, "known_loss", options, _DEADLINE_S)
    across = f"across {world:,} ranks on {counted(len(ranks), 'node')}"
    try:
        require_all_ok(executions)
        curves = [c for node in ranks for c in _curves(executions[node], ranks[node], settings)]
    except NoVerdictError as error:
        return [r.but(verdict=error.verdict, summary=f"{across}: {error}") for r in passed]
    worst = max((curve.losses for curve in curves), key=lambda c: max(deviations(c, known)))
    words = first_deviation(worst, known, settings.tolerance)
    metric, deviation = "together_deviation_share", max(deviations(worst, known))
    threshold = Limit.setting(settings, "tolerance").ceiling(metric, deviation)
    judged = [result.judged_by(threshold) for result in passed]
    if words is None:
        return [
            r.but(summary=f"{r.summary}, and {across}", metrics=r.metrics | {metric: deviation})
            for r in judged
        ]
    if len(passed) == 1:
        links = lab.probes[passed[0].node].vendor.link_component
        return [judged[0].failing(BlamedPart(links, f"correct alone, but {across} {words}"))]

    middle = len(passed) // 2
    first, second = await asyncio.gather(
        _together(lab, f"{key}a", passed[:middle], known, settings),
        _together(lab, f"{key}b", passed[middle:], known, settings),
    )
    if any(result.verdict is CheckVerdict.FAIL for result in first + second):
        return first + second
    summary = (
        f"correct separately, but across {hostlist.compress(ranks)} {words}; run the nccl check"
    )
    if len(passed) > _SMALLEST_GROUP:
        return [result.but(verdict=CheckVerdict.INCOMPLETE, summary=summary) for result in judged]
    return [result.failing(BlamedPart(Component.NIC, summary)) for result in judged]


def _options(settings: KnownLossSettings, *, together: bool) -> dict[str, int]:
    return {"together": together, "seed": settings.seed, "steps": settings.steps}


def _curves(execution: Execution, count: int, settings: KnownLossSettings) -> list[Curve]:
    curves = records_of(execution, Curve, at_least=count)
    if any(len(curve.losses) != settings.steps for curve in curves):
        raise NoVerdictError(CheckVerdict.ERROR, "its output is cut off: a curve lacks steps")
    return curves


def _by_gpu(curves: Sequence[Curve], probe: Probe) -> list[Curve]:
    """The same curves, each with its GPU's index in place of its device's."""
    return [c if c.gpu is None else replace(c, gpu=probe.gpu_of(c.gpu)) for c in curves]


def _median(curves: Sequence[Losses]) -> Losses:
    steps = [[loss for loss in step if loss is not None] for step in zip(*curves, strict=True)]
    return [statistics.median_low(losses) if losses else None for losses in steps]


def _metrics(losses: Losses, known: Losses) -> dict[str, float]:
    final = losses[-1]
    if final is None or None in losses or not all(known):
        return {}
    return {"final_loss": final, "deviation_share": max(deviations(losses, known))}


CHECK = Check(
    name="known-loss",
    summary="A seeded transformer follows its known loss curve on every GPU, and across the set",
    settings=KnownLossSettings,
    run=run,
    expected_s=lambda settings, nodes: 45,
)
