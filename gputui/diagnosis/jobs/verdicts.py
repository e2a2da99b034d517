"""What limits a job's speed, whether a node or the job is to blame, and what to do."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from gputui.core import hostlist
from gputui.core.model import Finding, Remedy
from gputui.core.text import counted, figure, number
from gputui.diagnosis.jobs import advice, blame, stages
from gputui.diagnosis.jobs.model import (
    Bottleneck,
    Culprit,
    JobCounters,
    JobDiagnosis,
    LoaderStats,
    Rank,
    Roofline,
)
from gputui.diagnosis.jobs.ranks import RankReport, pace_of
from gputui.diagnosis.jobs.step_breakdown import NOTABLE_SHARE, Late, StepBreakdown, feeding_of
from gputui.diagnosis.jobs.wording import percent, place, ranks, seconds

HOW_TO_TIME = "Start it with `gputui run -- COMMAND` to see where its steps go."

UNREACHABLE = JobDiagnosis(
    bound=Bottleneck.UNATTRIBUTED,
    summary="None of its nodes answers.",
    action="Run `gputui doctor`.",
    remedy=Remedy.NONE,
)

_BUSY_UTIL_PCT = 80
# How much of the time in which kernels run the memory controller must be busy too.
_MEMORY_BOUND_RATIO = 0.65
# GPM's shares of the peak. Work that needs no tensor core shows in the SMs alone.
_DRAM_BOUND_PCT, _TENSOR_BOUND_PCT, _SM_BOUND_PCT = 50, 30, 60
_MUCH_WAITING = 0.30
# Of the ranks that are about as late as the latest, one whose node explains it is named.
_ABOUT_AS_LATE = 0.8
# A rank whose newest steps keep less than this of its lateness is on time again.
_CAUGHT_UP = 0.25
_MOSTLY_PAUSES = 0.75  # of a rank's lateness
_FINDINGS_LISTED = 3


class JobContext(NamedTuple):
    """What is known of a job besides its timings."""

    nodes: Sequence[str]
    counters: JobCounters
    faults: blame.Faults
    roofline: Roofline | None = None


def of_timed(
    anatomy: StepBreakdown, readings: Sequence[RankReport], setting: JobContext
) -> JobDiagnosis:
    if all(reading.is_stale for reading in readings):
        return _stale(readings)
    shares = anatomy.shares
    held = shares.straggler or 0
    # Slow loaders on several nodes are the job's problem, unless another rank is slower still.
    starved = [late for late in anatomy.late if late.cause == "dataloader"]
    starved_nodes = {late.reading.rank.node for late in starved}
    loads_for_all = any(late.reading.told.shared_loader for late in starved)
    widely_starved = (len(starved_nodes) > 1 or loads_for_all) and starved[0] is anatomy.late[0]
    candidates = [
        _dataloader_bound(anatomy, starved[0] if widely_starved else None, setting),
        _copy_bound(anatomy, readings, setting),
        _checkpoint_bound(anatomy, setting),
        _late(anatomy, readings, held, setting) if anatomy.late and not widely_starved else None,
    ]
    worst = max(filter(None, candidates), key=lambda verdict: verdict.lost or 0, default=None)
    waits_much = (shares.collective or 0) >= _MUCH_WAITING
    if worst is not None:
        besides = f"besides, it waits in collectives {percent(shares.collective)} of the time"
        return structs.replace(worst, evidence=(*worst.evidence, *[besides] * waits_much))
    if waits_much and (stage_count := stages.stage_count(readings)) > 1:
        return JobDiagnosis(
            bound=Bottleneck.IMBALANCE,
            summary=f"its {stage_count} pipeline stages wait for each other "
            f"{percent(shares.collective)} of the time",
            action="Do not drain. More micro-batches a step would shrink this bubble.",
            remedy=Remedy.TELL_OWNER,
            lost=shares.collective,
        )
    if waits_much:
        return JobDiagnosis(
            bound=Bottleneck.UNATTRIBUTED,
            summary=f"waits in collectives {percent(shares.collective)} of the time, "
            "and no rank is late",
            action="Do not drain. In a pipeline this is the usual bubble. Otherwise test its "
            "fabric with `gputui check nccl` once it stops.",
            remedy=Remedy.CHECK,
            evidence=_node_findings(setting),
            lost=shares.collective,
        )
    return _not_slowed(anatomy, readings, setting)


def _not_slowed(
    breakdown: StepBreakdown, readings: Sequence[RankReport], context: JobContext
) -> JobDiagnosis:
    """It rules out only what was measured."""
    shares = breakdown.shares
    cleared, unknown = advice.causes_by_measurement(shares, len(readings))
    suggestion = _for_shared_fault(readings, context)
    remedy = Remedy.CHECK if suggestion else Remedy.NONE
    next_step = (
        'The hook does not see its loader: wrap the wait in `timings.phase("dataloader")`.'
        if shares.dataloader is None
        else "If it is slower than it should be, profile its step."
    )
    verdict = _on_roofline(context, suggestion, remedy) or JobDiagnosis(
        bound=Bottleneck.UNATTRIBUTED,
        summary=f"not slowed by {_any_of(cleared)}" if cleared else "only its steps are timed",
        action=suggestion or f"Do not drain. {next_step}",
        remedy=remedy,
        evidence=(*_activity(context.counters), *_node_findings(context)),
    )
    notes = []
    if (shares.evaluation or 0) >= NOTABLE_SHARE:
        notes.append(f"it evaluates {percent(shares.evaluation)} of the time")
    if unknown:
        notes.append(f"not measured: waits for {_any_of(unknown)}; see `timings.phase`")
    return structs.replace(verdict, evidence=(*notes, *verdict.evidence))


def _any_of(causes: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(causes[:-1]), causes[-1])))


def _stale(readings: Sequence[RankReport]) -> JobDiagnosis:
    since_s = min(reading.told.since_step_s or 0 for reading in readings)
    return JobDiagnosis(
        bound=Bottleneck.UNATTRIBUTED,
        summary=f"still working, but no step seen for {seconds(since_s)}, so its timings are old",
        action="Do not drain. If it is training, call `timings.step()` after each step.",
        remedy=Remedy.NONE,
    )


def _pausing(late: Late, lost: float) -> JobDiagnosis:
    rank = late.reading.rank
    return JobDiagnosis(
        bound=Bottleneck.UNATTRIBUTED,
        summary=f"waits {percent(lost)} of the time while rank {rank.number} on "
        f"{place(rank.node, rank.gpu)} pauses",
        action="Do not drain. If it evaluates or saves then, mark that with `timings.phase`.",
        remedy=Remedy.TELL_OWNER,
        evidence=("the time is lost in a few long steps, and a slow GPU would slow them all",),
        lost=lost,
    )


def of_untimed(setting: JobContext) -> JobDiagnosis:
    counters = setting.counters
    if busy := _on_roofline(setting, then=HOW_TO_TIME):
        return busy
    idle = None if counters.util_pct is None else max(0.0, 1 - counters.util_pct / 100)
    what = "" if idle is None else f"; its GPUs are idle {percent(idle)} of the time"
    if counters.sm_active_pct is not None and (counters.util_pct or 0) >= _BUSY_UTIL_PCT:
        what = f"; kernels run, but on only {number(counters.sm_active_pct, '%')} of its SMs"
    return JobDiagnosis(
        bound=Bottleneck.UNATTRIBUTED,
        summary=f"no timings{what}",
        action=HOW_TO_TIME,
        remedy=Remedy.NONE,
        evidence=(*_activity(counters), *_host_load(counters), *_node_findings(setting)),
        lost=idle,
    )


def without_steps(why: str) -> JobDiagnosis:
    return JobDiagnosis(
        bound=Bottleneck.UNATTRIBUTED, summary=why, action=Remedy.NONE.advice, remedy=Remedy.NONE
    )


def _dataloader_bound(
    breakdown: StepBreakdown, worst: Late | None, context: JobContext
) -> JobDiagnosis | None:
    lost = (breakdown.shares.dataloader or 0) + ((breakdown.shares.straggler or 0) if worst else 0)
    if lost < NOTABLE_SHARE:
        return None
    waiting_s = (worst.pace if worst else breakdown.typical).dataloader_s
    loader = feeding_of(worst.reading) if worst else breakdown.feeding
    fix = advice.for_dataloader(
        loader, waiting_s, max(0.0, breakdown.step_s - waiting_s), context.counters
    )
    if worst and worst.reading.told.shared_loader:
        fix = advice.FOR_SHARED_LOADER
    return JobDiagnosis(
        bound=Bottleneck.DATALOADER,
        summary=f"starved by its dataloader {percent(lost)} of the time",
        action=f"Do not drain. {fix}",
        remedy=Remedy.TELL_OWNER,
        evidence=(
            f"{'its slowest ranks wait' if worst else 'a rank waits'} {seconds(waiting_s)} "
            f"for data in a step of {seconds(breakdown.step_s)}",
            *_host_load(context.counters),
        ),
        lost=lost,
    )


def _copy_bound(
    breakdown: StepBreakdown, readings: Sequence[RankReport], context: JobContext
) -> JobDiagnosis | None:
    lost = breakdown.shares.pcie or 0
    if lost < NOTABLE_SHARE:
        return None
    copies = (
        f"copies take {seconds(breakdown.typical.pcie_s)} of a {seconds(breakdown.step_s)} step"
    )
    evidence = (copies, *_copy_facts(breakdown.feeding))
    narrow = [
        Culprit(rank.number, rank.node, rank.gpu, "pcie", fault)
        for rank in (reading.rank for reading in readings)
        if (fault := blame.slowing(rank, "pcie", context.faults))
    ]
    # One narrow link among many would have made its rank late. It cannot slow the typical one.
    if 2 * len(narrow) > len(readings) and (fault := narrow[0].explained_by):
        return JobDiagnosis(
            bound=Bottleneck.PCIE,
            summary=f"copies take {percent(lost)} of the time: {fault.summary}",
            action=_for_node(narrow[0].node, fault),
            remedy=fault.remedy,
            evidence=evidence,
            lost=lost,
            culprit=narrow[0],
        )
    pageable = (breakdown.feeding.pageable or 0) >= 0.5
    return JobDiagnosis(
        bound=Bottleneck.PCIE,
        summary=f"copies{' from pageable memory' * pageable} take {percent(lost)} of the time",
        action=f"Do not drain. {advice.for_copies(breakdown.feeding)}",
        remedy=Remedy.TELL_OWNER,
        evidence=evidence,
        lost=lost,
    )


def _checkpoint_bound(breakdown: StepBreakdown, context: JobContext) -> JobDiagnosis | None:
    lost, checkpoint = breakdown.shares.checkpoint or 0, breakdown.checkpoint
    if lost < NOTABLE_SHARE:
        return None
    evidence = []
    if checkpoint is not None:
        options = advice.checkpoint_options(checkpoint, lost, len(context.nodes))
        evidence = [advice.checkpoint_facts(checkpoint), *options]
    return JobDiagnosis(
        bound=Bottleneck.CHECKPOINT,
        summary=f"stalled by checkpoints {percent(lost)} of the time",
        action=f"Do not drain. {advice.for_checkpoints(checkpoint)}",
        remedy=Remedy.TELL_OWNER,
        evidence=tuple(evidence),
        lost=lost,
    )


def _late(
    breakdown: StepBreakdown, reports: Sequence[RankReport], lost: float, context: JobContext
) -> JobDiagnosis:
    latest = breakdown.late[0]
    if latest.pace.pause_s - breakdown.typical.pause_s >= _MOSTLY_PAUSES * latest.by_s:
        return _pausing(latest, lost)
    stage = stages.heavy_stage(breakdown, reports)
    slowed = (
        [r for r in stage.reports if blame.slowing(r.rank, "compute", context.faults)]
        if stage
        else []
    )
    if stage is None or 2 * len(slowed) > len(stage.reports):
        return _straggling(breakdown, lost, context)
    who = ranks(report.rank.number for report in stage.reports)
    return JobDiagnosis(
        bound=Bottleneck.IMBALANCE,
        summary=f"waits {percent(lost)} of the time for a stage with more work: {who}",
        action="Do not drain. Move layers off that stage, or even out the sequence lengths.",
        remedy=Remedy.TELL_OWNER,
        evidence=(
            f"that stage computes for {seconds(stage.compute_s)} a step, the others for "
            f"{seconds(breakdown.typical.compute_s)}",
            "the job reports its pipeline stages"
            if stage.is_reported
            else "this is inferred: a whole run of ranks is late by the same amount",
        ),
        lost=lost,
    )


def _straggling(breakdown: StepBreakdown, lost: float, context: JobContext) -> JobDiagnosis:
    suspects = [
        (late, blame.slowing(late.reading.rank, late.cause, context.faults))
        for late in breakdown.late
        if late.by_s >= _ABOUT_AS_LATE * breakdown.late[0].by_s
    ]
    late, fault = next((suspect for suspect in suspects if suspect[1]), suspects[0])
    rank, typical = late.reading.rank, breakdown.typical
    who = f"rank {rank.number} on {place(rank.node, rank.gpu)}"
    verb = {"compute": "computes", "dataloader": "waits for data", "pcie": "copies"}[late.cause]
    its_s, others_s = late.pace.spent_s(late.cause), typical.spent_s(late.cause)
    evidence = [f"it {verb} for {seconds(its_s)} a step, the others for {seconds(others_s)}"]
    newest = pace_of(late.reading.told.latest)
    if newest and newest.spent_s(late.cause) - others_s < _CAUGHT_UP * late.by_s:
        evidence.append(
            "that is an average; its latest steps are on time, so it may have paused once"
        )
    if late.cause == "pcie":
        evidence += _copy_facts(feeding_of(late.reading))
    if others := [each.reading.rank.number for each in breakdown.late if each is not late]:
        evidence.append(f"also late: {ranks(others)}")
    if fault is not None:
        evidence += [f"{rank.node}: {fault.summary}", *fault.evidence]
        action = _for_node(rank.node, fault)
    elif late.cause == "dataloader":
        action = "Do not drain. Look at that rank's shard of the data, its workers and its cores."
    else:
        evidence += _unexplained(rank, context)
        action = "Do not drain on this alone. Look for uneven work, or another process on its GPU."
    trouble = {"compute": "", "dataloader": "the slow loader of ", "pcie": "the slow copies of "}
    return JobDiagnosis(
        bound=Bottleneck.PCIE if late.cause == "pcie" and fault else Bottleneck.STRAGGLER,
        summary=f"waits {percent(lost)} of the time for {trouble[late.cause]}{who}",
        action=action,
        remedy=fault.remedy if fault else Remedy.TELL_OWNER,
        evidence=tuple(evidence),
        lost=lost,
        culprit=Culprit(rank.number, rank.node, rank.gpu, late.cause, fault),
    )


def _unexplained(rank: Rank, context: JobContext) -> list[str]:
    if rank.gpu is None and (faults := blame.slowing_any([rank.node], context.faults)):
        return [f"its GPU is not known, so this may be another job's: {faults[0]}"]
    return [f"nothing in {rank.node}'s telemetry explains it"]


def _on_roofline(
    context: JobContext, then: str = "", remedy: Remedy = Remedy.NONE
) -> JobDiagnosis | None:
    counters = context.counters
    if (bound := _bound_by(counters)) is None:
        return None
    on_memory = bound is Bottleneck.MEMORY
    evidence = [*_activity(counters)]
    measured = counters.dram_active_pct is not None
    memory = (counters.dram_active_pct if measured else counters.memory_util_pct) or 0
    if roof := context.roofline:
        side = "left of" if on_memory else "right of"
        evidence.append(
            f"on {roof.node}'s measured roofline: about {figure(memory / 100 * roof.bandwidth_gbs)}"
            f" of {figure(roof.bandwidth_gbs)} GB/s, {side} the ridge at "
            f"{figure(roof.ridge_flops_per_byte)} FLOP/byte ({figure(roof.peak_tflops)} TFLOP/s)"
        )
    if not measured:
        evidence.append("this is an estimate: these GPUs do not report core or DRAM activity (GPM)")
    fix = (
        "Larger batches, fused kernels or lower precision would speed it up."
        if on_memory
        else Remedy.NONE.advice
    )
    return JobDiagnosis(
        bound=bound,
        summary="busy, and bound by HBM bandwidth" if on_memory else "busy, and bound by compute",
        action=then or fix,
        remedy=remedy,
        evidence=(*evidence, *_node_findings(context)),
    )


def _bound_by(counters: JobCounters) -> Bottleneck | None:
    """Utilisation only says that some kernel runs, as one that waits in a collective does."""
    util, sm, dram = counters.util_pct, counters.sm_active_pct, counters.dram_active_pct
    if util is None or util < _BUSY_UTIL_PCT:
        return None
    if sm is None or dram is None:
        if counters.memory_util_pct is None:
            return None
        on_memory = counters.memory_util_pct / util >= _MEMORY_BOUND_RATIO
        return Bottleneck.MEMORY if on_memory else Bottleneck.COMPUTE
    tensor = counters.tensor_active_pct or 0
    if dram >= _DRAM_BOUND_PCT and dram > tensor:
        return Bottleneck.MEMORY
    return Bottleneck.COMPUTE if sm >= _SM_BOUND_PCT or tensor >= _TENSOR_BOUND_PCT else None


def _for_shared_fault(readings: Sequence[RankReport], context: JobContext) -> str:
    """When a finding slows most ranks, or the only one, no rank stands out as late."""
    slowed = [r.rank for r in readings if blame.slowing(r.rank, "compute", context.faults)]
    if 2 * len(slowed) <= len(readings):
        return ""
    nodes = hostlist.compress({rank.node for rank in slowed})
    return f"See the findings of {nodes}: they may slow all of its ranks alike."


def _for_node(node: str, fault: Finding) -> str:
    return f"Drain {node}, then `gputui requeue` the job." if fault.advises_drain else fault.action


def _copy_facts(loader: LoaderStats) -> list[str]:
    if loader.copy_gbs is None:
        return []
    pageable = "" if loader.pageable is None else f", {percent(loader.pageable)} of it pageable"
    return [f"they run at {figure(loader.copy_gbs)} GB/s{pageable}"]


def _activity(counters: JobCounters) -> list[str]:
    if counters.util_pct is None:
        return []
    lines = [
        f"GPU util {number(counters.util_pct, '%')}, memory controller "
        f"{number(counters.memory_util_pct, '%')}, PCIe in {number(counters.pcie_rx_mbs, ' MB/s')}"
    ]
    if counters.sm_active_pct is not None:
        shares = counters.sm_active_pct, counters.tensor_active_pct, counters.dram_active_pct
        sm, tensor, dram = (number(share, "%") for share in shares)
        lines.append(f"inside the GPU: cores (SMs) {sm} busy, tensor cores {tensor}, DRAM {dram}")
    return lines


def _host_load(counters: JobCounters) -> list[str]:
    if counters.cpu_pct is None:
        return []
    return [
        f"host CPUs {number(counters.cpu_pct, '%')} busy, iowait {number(counters.iowait_pct, '%')}"
        f", disks read {number(counters.disk_read_mbs, ' MB/s')}"
    ]


def _node_findings(context: JobContext) -> tuple[str, ...]:
    faults = blame.slowing_any(context.nodes, context.faults)
    more = len(faults) - _FINDINGS_LISTED
    return (*faults[:_FINDINGS_LISTED], *[f"and {counted(more, 'more finding')}"] * (more > 0))


# Released names.
Setting = JobContext
