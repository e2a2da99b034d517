"""What each GPU's peers read: the median and spread of its cohort, for a whole fleet at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputui.diagnosis.window import Floats

MIN_COHORT = 5
BUSY_UTIL_PCT = 80
_MAD_TO_SIGMA = 1.4826
# Far above any metric, so that one sort of cohort * this + value orders by both.
_COHORT_STRIDE = 2.0**32


class Peers(NamedTuple):
    """Shaped like the values that were compared. NaN where a cohort is too small."""

    median: Floats
    sigma: Floats


def compare(values: Floats, cohorts: NDArray[np.intp]) -> Peers:
    """`cohorts` holds a small number for each value; a negative one has no peers."""
    counted = ~np.isnan(values) & (cohorts >= 0)
    ids, readings = cohorts[counted], values[counted].astype(np.float64)
    sizes = np.bincount(ids)
    medians = _medians(readings, ids, sizes)
    deviations = _medians(np.abs(readings - medians[ids]), ids, sizes)
    peers = Peers(np.full_like(values, np.nan), np.full_like(values, np.nan))
    peers.median[counted] = medians[ids]
    peers.sigma[counted] = deviations[ids] * _MAD_TO_SIGMA
    return peers


def band(history: Floats) -> tuple[Floats, Floats]:
    """The 10th and 90th percentile of [tick, peer] at each tick; NaN where too few are known."""
    ordered = np.sort(history, axis=1)  # NaN sorts last
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)
    low, high = np.full((2, len(history)), np.nan, dtype=np.float32)
    ticks = np.flatnonzero(counts >= 2)
    low[ticks] = ordered[ticks, np.rint(0.1 * (counts[ticks] - 1)).astype(int)]
    high[ticks] = ordered[ticks, np.rint(0.9 * (counts[ticks] - 1)).astype(int)]
    return low, high


def _medians(
    values: NDArray[np.float64], ids: NDArray[np.intp], sizes: NDArray[np.intp]
) -> NDArray[np.float64]:
    ordered = np.sort(ids * _COHORT_STRIDE + np.nan_to_num(values))
    large = np.flatnonzero(sizes >= MIN_COHORT)
    starts = (np.cumsum(sizes) - sizes)[large]
    middles = ordered[starts + (sizes[large] - 1) // 2] + ordered[starts + sizes[large] // 2]
    medians = np.full(len(sizes), np.nan)
    medians[large] = middles / 2 - large * _COHORT_STRIDE
    return medians
