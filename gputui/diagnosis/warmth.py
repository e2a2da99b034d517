"""A node's heat, set against the power that it has been drawing."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputui.diagnosis.latch import Bools
from gputui.diagnosis.peers import compare
from gputui.diagnosis.rules.trends import NOMINAL_INLET_C, Snapshot
from gputui.diagnosis.window import Floats
from gputui.node.wire import GpuMetric

_HEATSINK_LAG_S = 45
_SETTLED_WITHIN = 0.15
# The inlet is a guess, whose error grows with the distance in power that is bridged.
_MAX_POWER_RATIO = 1.5


class Load(NamedTuple):
    """For each node. A heatsink lags, so heat tells of the recent load and not of the present."""

    recent_w: Floats
    #: Its heat has caught up with its load.
    settled: Bools

    @classmethod
    def unknown(cls, nodes: int) -> "Load":
        return cls(np.full(nodes, np.nan, dtype=np.float32), np.zeros(nodes, dtype=bool))

    def after(self, gpus: Floats, step_s: float) -> "Load":
        power_w = _node_means(gpus[..., GpuMetric.POWER_W])
        moved_w = power_w + (self.recent_w - power_w) * math.exp(-step_s / _HEATSINK_LAG_S)
        # A node that is out of sight keeps its past, and a new one is taken as it is.
        recent_w = np.where(np.isnan(moved_w), np.fmax(power_w, self.recent_w), moved_w)
        return Load(recent_w, ~(np.abs(power_w - recent_w) > _SETTLED_WITHIN * recent_w))


def warmer_by(fleet: Snapshot, load: Load, models: NDArray[np.intp]) -> Floats:
    """How much warmer each busy, settled node is than its GPU model runs at the same power.

    A job's peers cannot tell this: a job often fills just one rack, and then shares all its heat.
    """
    cohorts = np.where(load.settled & fleet.busy.any(axis=1), models, -1)
    usual_w = compare(load.recent_w, cohorts).median
    alike = (load.recent_w < _MAX_POWER_RATIO * usual_w) & (
        _MAX_POWER_RATIO * load.recent_w > usual_w
    )
    rise_c = _node_means(fleet[GpuMetric.TEMPERATURE_C]) - NOMINAL_INLET_C
    per_watt: Floats = np.divide(rise_c, np.where(alike, load.recent_w, np.float32("nan")))
    excess_c: Floats = rise_c - compare(per_watt, cohorts).median * load.recent_w
    return excess_c


def _node_means(values: Floats) -> Floats:
    known = ~np.isnan(values)
    counts = known.sum(axis=1, dtype=np.float32)
    sums = np.where(known, values, 0).sum(axis=1)
    means: Floats = np.divide(sums, np.where(counts, counts, np.float32("nan")))
    return means
