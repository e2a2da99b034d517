"""Samples into minutes, for a whole fleet at once, and a node's minutes into an hour."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gputui.node.wire import GpuMetric
from gputui.store.frames.frames import (
    BANDED,
    LEAST,
    MEAN,
    MOST,
    Floats,
    Frame,
    Resolution,
    runs,
    stacked,
)

_MIN_PEERS = 3


class _RunningStats:
    """The mean, minimum and maximum of each value, over the times that it was known."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._sums = np.zeros(shape)
        self._counts = np.zeros(shape, dtype=np.uint16)
        self._least, self._most = np.full((2, *shape), np.nan, dtype=np.float32)

    def add(self, values: Floats) -> None:
        known = ~np.isnan(values)
        np.add(self._sums, values, out=self._sums, where=known)
        self._counts += known
        np.fmin(self._least, values, out=self._least)
        np.fmax(self._most, values, out=self._most)

    def result(self) -> Floats:
        """[node, MEAN, LEAST or MOST, …]"""
        means = _divided(self._sums, self._counts)
        return np.stack([means, self._least, self._most], axis=1)


class Minute:
    """The fleet's minute in progress. Its size does not depend on how many samples it takes."""

    def __init__(self, began_at: float, hosts: Floats, gpus: Floats) -> None:
        self.began_at = self.ended_at = began_at
        self.shape = gpus.shape
        self._hosts, self._gpus = _RunningStats(hosts.shape), _RunningStats(gpus.shape)
        self._samples = np.zeros(len(hosts), dtype=np.intp)
        self._throttle_reasons = np.zeros(gpus.shape[:2], dtype=np.int32)

    def add(self, until: float, hosts: Floats, gpus: Floats, live: NDArray[np.bool_]) -> None:
        self.ended_at = until
        self._hosts.add(hosts)
        self._gpus.add(gpus)
        self._samples += live
        self._throttle_reasons |= _bits(gpus[..., GpuMetric.HOLDBACK])

    def frames(self, groups: NDArray[np.intp], conditions: Sequence[bytes]) -> list[Frame]:
        """One for each node. GPUs are peers if they share a non-negative number in `groups`."""
        hosts, gpus = self._hosts.result(), self._gpus.result()
        _set_throttle_reasons(gpus[..., GpuMetric.HOLDBACK], self._throttle_reasons[:, None])
        # A node with more GPUs may first answer between the grouping and the sample.
        unplaced = max(0, self.shape[1] - groups.shape[1])
        groups = np.pad(groups, ((0, 0), (0, unplaced)), constant_values=-1)[:, : self.shape[1]]
        bands = np.stack([_band(gpus[:, MEAN, :, metric], groups) for metric in BANDED], axis=-1)
        return [
            Frame(Resolution.MINUTE, self.began_at, self.ended_at, *each)
            for each in zip(self._samples.tolist(), hosts, gpus, bands, conditions, strict=True)
        ]


def thinned(minutes: Sequence[Frame]) -> list[Frame]:
    """An hour's minutes as one frame, or one for each part between gaps."""
    return [_joined(run) for run in runs(minutes)]


def _joined(frames: Sequence[Frame]) -> Frame:
    weights = np.array([frame.samples for frame in frames])
    each = stacked([frame.gpus for frame in frames])
    gpus = _summary(each, weights)
    throttle_reasons = np.bitwise_or.reduce(_bits(each[:, MOST, :, GpuMetric.HOLDBACK]))
    _set_throttle_reasons(gpus[..., GpuMetric.HOLDBACK], throttle_reasons)
    return Frame(
        Resolution.HOUR,
        frames[0].began_at,
        frames[-1].ended_at,
        int(weights.sum()),
        _summary(np.stack([frame.hosts for frame in frames]), weights),
        gpus,
        _mean(stacked([frame.bands for frame in frames]), weights),
        frames[-1].condition,
    )


def _summary(stack: Floats, weights: NDArray[np.intp]) -> Floats:
    least, most = np.fmin.reduce(stack[:, LEAST]), np.fmax.reduce(stack[:, MOST])
    return np.stack([_mean(stack[:, MEAN], weights), least, most])


def _mean(stack: Floats, weights: NDArray[np.intp]) -> Floats:
    sums = np.tensordot(weights, np.nan_to_num(stack), axes=1)
    return _divided(sums, np.tensordot(weights, ~np.isnan(stack), axes=1))


def _divided(sums: NDArray[np.number], counts: NDArray[np.number]) -> Floats:
    means = np.full(sums.shape, np.nan, dtype=np.float32)
    np.divide(sums, counts, out=means, where=counts > 0)
    return means


def _bits(values: Floats) -> NDArray[np.int32]:
    bits: NDArray[np.int32] = np.fmax(values, 0).astype(np.int32)
    return bits


def _set_throttle_reasons(values: Floats, bits: NDArray[np.int32]) -> None:
    """Flags cannot be averaged, so each statistic gets every flag that was seen."""
    np.copyto(values, bits, where=~np.isnan(values))


def _band(values: Floats, groups: NDArray[np.intp]) -> Floats:
    """[node, low or high, GPU]: the 10th and 90th percentile of each GPU's group."""
    counted = ~np.isnan(values) & (groups >= 0)
    ids, readings = groups[counted], values[counted]
    ordered = readings[np.lexsort((readings, ids))]
    # The last place is left empty, for the GPUs that have no group.
    sizes = np.bincount(ids, minlength=groups.max(initial=0) + 2)
    large = np.flatnonzero(sizes >= _MIN_PEERS)
    starts = (np.cumsum(sizes) - sizes)[large]
    edges = np.full((2, len(sizes)), np.nan, dtype=np.float32)
    for edge, share in zip(edges, (0.1, 0.9), strict=True):
        edge[large] = ordered[starts + np.rint(share * (sizes[large] - 1)).astype(int)]
    return edges[:, groups].swapaxes(0, 1)
