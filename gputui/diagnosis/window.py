"""The fleet's recent samples, in ring buffers of a fixed size. NaN is unknown."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gputui.diagnosis.renumbering import Renumbering
from gputui.node.wire import GpuMetric, HostMetric

Floats = NDArray[np.float32]

_BUDGET_BYTES = 64 << 20
_MIN_DEPTH, _MAX_DEPTH = 30, 600


def _unknown(*shape: int) -> Floats:
    return np.full(shape, np.nan, dtype=np.float32)


def known(value: float | np.floating) -> float | None:
    return None if math.isnan(value) else round(float(value), 2)


class Window:
    """A larger fleet gets a shorter history, so that memory does not grow with it."""

    def __init__(self, nodes: int) -> None:
        self.sampled_at = np.zeros(nodes)
        #: [node, metric]
        self.hosts = _unknown(nodes, len(HostMetric))
        #: [node, GPU, metric]
        self.gpus = _unknown(nodes, 1, len(GpuMetric))
        self._past = _unknown(0, *self.gpus.shape)
        self._past_hosts = _unknown(0, *self.hosts.shape)
        self._times = np.zeros(0)
        #: The history has the ticks from `_first` up to `_ticks`, as far as they fit.
        self._first = self._ticks = 0
        self._make_room(1)

    @property
    def width(self) -> int:
        """The most GPUs that any node has."""
        return int(self.gpus.shape[1])

    def put(self, nodes: Sequence[int], gpus: int, rows: bytes, at: float) -> None:
        if gpus > self.width:
            self._make_room(gpus)
        table = np.frombuffer(rows, dtype=np.float32).reshape(len(nodes), -1)
        table = np.where(np.abs(table) < 1e9, table, np.float32("nan"))
        self.hosts[nodes] = table[:, : len(HostMetric)]
        self.gpus[nodes, :gpus] = table[:, len(HostMetric) :].reshape(
            len(nodes), gpus, len(GpuMetric)
        )
        self.gpus[nodes, gpus:] = np.nan
        self.sampled_at[nodes] = at

    def put_arrays(self, nodes: NDArray[np.intp], hosts: Floats, gpus: Floats) -> None:
        """Samples that another monitor has taken in."""
        if (width := gpus.shape[1]) > self.width:
            self._make_room(width)
        self.hosts[nodes], self.gpus[nodes, :width], self.gpus[nodes, width:] = hosts, gpus, np.nan

    def put_earlier(self, nodes: NDArray[np.intp], hosts: Floats, gpus: Floats, at: float) -> None:
        """Adds a tick before the oldest, if it is older and there is room."""
        depth = len(self._past)
        is_full = self._ticks - self._first >= depth or gpus.shape[1] > self.width
        if is_full or (self._ticks > self._first and at >= self._times[self._first % depth]):
            return
        self._first -= 1
        row = self._first % depth
        self._past[row], self._past_hosts[row], self._times[row] = np.nan, np.nan, at
        self._past[row, nodes, : gpus.shape[1]], self._past_hosts[row, nodes] = gpus, hosts

    def newest_first(self) -> Iterator[tuple[float, Floats, Floats]]:
        """Each tick's time, hosts and GPUs. It ends at a tick that was overwritten meanwhile."""
        past, hosts, times, rows = self._past, self._past_hosts, self._times, self._rows()[::-1]
        for row, at in zip(rows.tolist(), times[rows].tolist(), strict=True):
            if times[row] != at:
                return
            yield at, hosts[row], past[row]

    def renumber(self, moves: Renumbering) -> None:
        self.sampled_at = moves.array(self.sampled_at, 0)
        self.hosts, self.gpus = moves.array(self.hosts, np.nan), moves.array(self.gpus, np.nan)
        self._make_room(self.width, lambda values: moves.array(values, np.nan))

    def advance(self, fresh: NDArray[np.bool_], now: float) -> None:
        """Blanks the nodes that are not fresh, and adds the current values to the history."""
        self.hosts[~fresh] = np.nan
        self.gpus[~fresh] = np.nan
        row = self._ticks % len(self._past)
        self._past[row], self._past_hosts[row], self._times[row] = self.gpus, self.hosts, now
        self._ticks += 1

    def latest(self) -> tuple[Floats, Floats]:
        """The hosts and the GPUs as the last tick found them."""
        row = (self._ticks - 1) % len(self._past)
        return self._past_hosts[row], self._past[row]

    def since(self, moment: float, node: int) -> tuple[list[float], Floats, Floats]:
        """The times of the ticks after `moment`, and a copy of one node's host and GPUs at each."""
        rows = self._rows(moment)
        return self._times[rows].tolist(), self._past_hosts[rows, node], self._past[rows, node]

    def history(
        self, nodes: ArrayLike, gpus: ArrayLike, metric: GpuMetric, since: float = -math.inf
    ) -> Floats:
        """[tick, n] for the n GPUs that `nodes` and `gpus` name pairwise, oldest first."""
        rows = self._rows(since)[:, None]
        values: Floats = self._past[rows, np.asarray(nodes), np.asarray(gpus), metric]
        return values

    def _rows(self, since: float = -math.inf) -> NDArray[np.intp]:
        depth = len(self._past)
        rows = np.arange(max(self._first, self._ticks - depth), self._ticks) % depth
        return rows[self._times[rows] > since]

    def _make_room(self, gpus: int, moved: Callable[[Floats], Floats] = lambda rows: rows) -> None:
        nodes, width, metrics = self.gpus.shape
        wider = _unknown(nodes, gpus, metrics)
        wider[:, :width] = self.gpus
        per_tick = max(1, wider.nbytes + self.hosts.nbytes)
        depth = min(_MAX_DEPTH, max(_MIN_DEPTH, _BUDGET_BYTES // per_tick))
        # Each row is written before it is read, and until then it takes no memory.
        past = np.empty((depth, *wider.shape), dtype=np.float32)
        past_hosts, times = np.empty((depth, *self.hosts.shape), dtype=np.float32), np.zeros(depth)
        kept = self._rows()[-depth:]
        for row, old in enumerate(kept):
            past[row, :, :width], past[row, :, width:] = moved(self._past[old]), np.nan
            past_hosts[row], times[row] = moved(self._past_hosts[old]), self._times[old]
        self._first, self._ticks = 0, len(kept)
        self.gpus, self._past, self._past_hosts, self._times = wider, past, past_hosts, times
