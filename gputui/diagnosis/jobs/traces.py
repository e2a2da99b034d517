"""The last few minutes of step time and stalls, for charts."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gputui.core.telemetry import RankTimings
from gputui.diagnosis.jobs.footprint import known_mean
from gputui.diagnosis.jobs.model import Trace
from gputui.diagnosis.jobs.ranks import RankReport, step_s_of
from gputui.diagnosis.renumbering import Renumbering
from gputui.diagnosis.window import Floats

DEPTH = 300
# A larger fleet keeps fewer points. They are 9 s apart there, so the least still span 15 minutes.
_BUDGET_POINTS, _LEAST_DEPTH = 400_000, 100
UNKNOWN_POINT = (math.nan,) * len(Trace)


def point_of(readings: Sequence[RankReport]) -> Sequence[float]:
    """What the ranks of a job on one node did just now. A checkpoint on one stalls them all."""
    points = [_point(r.told) for r in readings if r.told.state == "running"]
    if not points:
        return UNKNOWN_POINT
    steps_s, loading, copying, saving = zip(*points, strict=True)
    most_saving = max(itertools.filterfalse(math.isnan, saving), default=math.nan)
    return _mean(steps_s), _mean(loading), _mean(copying), most_saving


def _mean(values: Sequence[float]) -> float:
    """Of those that are known."""
    if math.isnan(total := sum(values)):
        values = list(itertools.filterfalse(math.isnan, values))
        total = sum(values)
    return total / len(values) if values else math.nan


def combined(points: Sequence[Sequence[float]]) -> Floats:
    rows = np.array(points, dtype=np.float32).reshape(-1, len(Trace))
    point = known_mean(rows)
    point[Trace.CHECKPOINT_PCT] = np.fmax.reduce(rows[:, Trace.CHECKPOINT_PCT], initial=np.nan)
    return point


def _point(timings: RankTimings) -> Sequence[float]:
    if (span := timings.latest) is None or (step_s := step_s_of(span)) <= 0:
        return UNKNOWN_POINT
    # Totals move only when a step ends. A long stall shows while it lasts, not after it.
    if timings.quiet_s > 3.0 and timings.quiet_s > 2 * step_s:
        phases = ("dataloader", "pcie", "checkpoint")
        return math.nan, *(100.0 * (timings.phase == phase) for phase in phases)
    wall_s = span.wall_s
    return (
        step_s,
        _pct(span.dataloader_s, wall_s),
        _pct(span.pcie_s, wall_s),
        _pct(span.checkpoint_s, wall_s),
    )


def _pct(stall_s: float | None, wall_s: float) -> float:
    if stall_s is None:
        return math.nan
    return 100 * stall_s / wall_s if stall_s < wall_s else 100.0


class Traces:
    """A ring buffer of points for each of `count` jobs or nodes."""

    def __init__(self, count: int) -> None:
        self._room = min(DEPTH, max(_LEAST_DEPTH, _BUDGET_POINTS // max(1, count)))
        self._points = np.full((self._room, count, len(Trace)), np.nan, dtype=np.float32)
        self._first = self._added = 0

    def add(self, points: Floats) -> None:
        self._points[self._added % self._room] = points
        self._added += 1

    def add_earlier(self, points: Floats) -> None:
        """Before the oldest, if there is room."""
        if self._added - self._first < self._room:
            self._first -= 1
            self._points[self._first % self._room] = points

    @property
    def depth(self) -> int:
        return min(self._room, self._added - self._first)

    def newest_first(self) -> list[Floats]:
        return [self._points[(self._added - 1 - age) % self._room] for age in range(self.depth)]

    def renumber(self, moves: Renumbering) -> None:
        self._points = moves.array(self._points, np.nan, axis=1)

    def of(self, index: int) -> Floats:
        """[time, Trace], oldest first."""
        rows = np.arange(self._added - self.depth, self._added) % self._room
        return np.take(self._points[:, index], rows, axis=0)
