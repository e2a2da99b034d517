"""Where a job's time goes, from its ranks' timings."""

import operator
import statistics
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from gputui.core.telemetry import Checkpoint, Span
from gputui.core.timeslice import at_once
from gputui.diagnosis.jobs.model import LoaderStats, Shares, Work
from gputui.diagnosis.jobs.ranks import RANK_NUMBER, Pace, RankReport

#: A smaller loss is not worth an operator's time, and is within the noise of a shared host.
NOTABLE_SHARE = 0.10
_MIN_LATENESS_S = 0.002
# Above 1, since ranks' spans do not begin and end at quite the same step.
_OUT_OF_STEP = 1.5
# With fewer in a span, the latest one stands for them all.
_CHECKPOINTS_TO_AVERAGE = 3
_REGULAR_WITHIN_SAVES = 1.1
_MAX_CHECKPOINT_SHARE = 0.99
_PACE, _SPAN = operator.attrgetter("pace"), operator.attrgetter("told.recent")


class Late(NamedTuple):
    reading: RankReport
    pace: Pace
    by_s: float
    cause: Work


class StepBreakdown(NamedTuple):
    #: Without checkpoints and evaluations.
    step_s: float
    shares: Shares
    #: The pace of the rank in the middle.
    typical: Pace
    #: The ranks that the others wait for, the latest first.
    late: list[Late]
    feeding: LoaderStats
    checkpoint: Checkpoint | None


def breakdown_of(readings: Sequence[RankReport]) -> StepBreakdown | None:
    return at_once(breakdown_in_steps(readings))


def breakdown_in_steps(
    readings: Sequence[RankReport],
) -> Generator[None, None, StepBreakdown | None]:
    """It yields between its passes over the ranks."""
    paced = [reading for reading in readings if reading.pace and reading.told.recent]
    if not paced:
        return None
    paces: list[Pace] = list(map(_PACE, paced))
    spans: list[Span] = list(map(_SPAN, paced))
    yield
    waits_known = all(span.collective_s is not None for span in spans)
    # Ranks that wait for each other keep one pace. A rank that seems slower has been waiting
    # for another's checkpoint or evaluation.
    steps_s = [pace.step_s for pace in paces]
    step_s = min(steps_s) if waits_known else statistics.median_low(steps_s)
    yield
    work_s = [pace.own_s if waits_known else pace.dataloader_s + pace.pcie_s for pace in paces]
    order = np.argsort(work_s, kind="stable").tolist()
    middle = order[(len(order) - 1) // 2]
    typical = paces[middle]
    yield

    late = []
    least_s = max(_MIN_LATENESS_S, NOTABLE_SHARE * step_s)
    waiting_s = typical.step_s - work_s[middle]
    for place in reversed(order):
        # Nobody is held back for longer than they wait, or by a rank that they outrun.
        if (by_s := min(work_s[place] - work_s[middle], waiting_s)) < least_s:
            break
        if work_s[place] <= _OUT_OF_STEP * typical.step_s:
            pace = paces[place]
            late.append(Late(paced[place], pace, by_s, _cause(pace, typical, by_s)))
    if late and len(set(map(RANK_NUMBER, readings))) < len(readings):  # several jobs
        late = []

    yield
    spans = [spans[place] for place in order]
    # Not every rank loads data: a pipeline's middle stages do not.
    loads = any(span.dataloader_s is not None for span in spans)
    copies = any(span.pcie_s is not None for span in spans)
    checkpoint = _checkpoint_of(readings)
    yield
    saving = _checkpoint_share(spans, checkpoint)
    yield
    held_s = late[0].by_s if late else 0.0
    compute_s = typical.compute_s if waits_known else max(0.0, typical.compute_s - held_s)
    busy_s = compute_s + typical.dataloader_s + typical.pcie_s + held_s
    evaluating = _evaluation_share(spans, saving)
    between_steps = (saving or 0) + (evaluating or 0)
    scale = (1 - between_steps) / max(step_s, busy_s)
    shares = Shares(
        compute=compute_s * scale
        if waits_known
        else _rest(busy_s - compute_s, scale, between_steps),
        dataloader=typical.dataloader_s * scale if loads else None,
        pcie=typical.pcie_s * scale if copies else None,
        checkpoint=saving,
        collective=max(0.0, step_s - busy_s) * scale if waits_known else None,
        straggler=held_s * scale if waits_known or late else None,
        evaluation=evaluating,
    )
    return StepBreakdown(step_s, shares, typical, late, feeding_of(paced[middle]), checkpoint)


def feeding_of(reading: RankReport) -> LoaderStats:
    timings, span = reading.told, reading.told.recent
    if span is None or not span.pcie_bytes:
        return LoaderStats(timings.workers, timings.cores)
    return LoaderStats(
        timings.workers,
        timings.cores,
        span.pcie_bytes / span.pcie_s / 1e9 if span.pcie_s else None,
        None if span.pageable_bytes is None else min(1.0, span.pageable_bytes / span.pcie_bytes),
    )


def _rest(named_s: float, scale: float, between_steps: float) -> float:
    return max(0.0, 1 - between_steps - named_s * scale)


def _evaluation_share(spans: Sequence[Span], saving: float | None) -> float | None:
    """The worst rank's, as the others wait for it."""
    shares = [span.evaluation_s / span.wall_s for span in spans if span.evaluation_s is not None]
    return min(max(shares), _MAX_CHECKPOINT_SHARE - (saving or 0)) if shares else None


def _cause(pace: Pace, typical: Pace, by_s: float) -> Work:
    if pace.dataloader_s - typical.dataloader_s >= by_s / 2:
        return "dataloader"
    return "pcie" if pace.pcie_s - typical.pcie_s >= by_s / 2 else "compute"


def _checkpoint_of(readings: Iterable[RankReport]) -> Checkpoint | None:
    saves = [reading.told.checkpoint for reading in readings if reading.told.checkpoint]
    if not saves:
        return None
    longest = max(saves, key=operator.attrgetter("stall_s"))
    written = sum([save.bytes for save in saves if save.bytes])
    return structs.replace(longest, bytes=written or None)


def _checkpoint_share(spans: Sequence[Span], checkpoint: Checkpoint | None) -> float | None:
    """The worst rank's, as the others wait for it."""
    timed = [span for span in spans if span.checkpoint_s is not None]
    shares = [(span.checkpoint_s or 0.0) / span.wall_s for span in timed]
    worst = timed[shares.index(max(shares))] if timed else None
    saves = (worst.checkpoints or 0) if worst else 0
    every_s = checkpoint.every_s if checkpoint else 0
    if checkpoint and every_s and saves < _CHECKPOINTS_TO_AVERAGE:
        return min(_MAX_CHECKPOINT_SHARE, checkpoint.stall_s / every_s)
    if worst is None:
        return None
    stalled_s = worst.checkpoint_s or 0
    if every_s and abs(worst.wall_s / every_s - saves) <= _REGULAR_WITHIN_SAVES:
        # The span is no whole number of intervals, so it may hold one save too many or too few.
        return min(_MAX_CHECKPOINT_SHARE, stalled_s / saves / every_s)
    return min(_MAX_CHECKPOINT_SHARE, stalled_s / worst.wall_s)


# Released names.
Anatomy = StepBreakdown
anatomy_of = breakdown_of
