"""Counts what each GPU is used for, tick by tick, for `gputui report`."""

from collections.abc import Iterator, Sequence

import numpy as np

from gputui.core.usage_records import Entry, Observed
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import ABSENT
from gputui.diagnosis.window import Window
from gputui.node.wire import GpuMetric
from gputui.usage.holdings import Holding, entries_of, holding_of

#: A sample of a GPU is busy from this utilisation on.
BUSY_FROM_PCT = 5
# A slice is longer in a larger fleet, where it costs more.
_SHORTEST_S, _LONGEST_S, _NODES_A_SECOND = 5, 60, 32
# With no tick for longer, the recorder was stopped or its clock has jumped.
_LONGEST_TICK_S = 30
_MOST_PENDING = 60


class UsageWriter:
    def __init__(self, nodes: Sequence[Node], window: Window, has_scheduler: bool) -> None:
        self._nodes, self._window, self._has_scheduler = nodes, window, has_scheduler
        self._members: list[Node] = []
        self._holdings: dict[str, Holding] = {}
        self._pending: list[Observed] = []
        self._began_at = self._ticked_at = 0.0
        self._is_outdated = True
        #: By node: its GPUs, those allocated, and their busy and unread seconds in this slice.
        self._gpus = self._allocated = self._busy_s = self._unread_s = np.zeros(0)

    def outdate(self) -> None:
        """The fleet has changed or the scheduler was read, so the next tick begins a slice."""
        self._is_outdated = True

    def see_tick(self, now: float) -> Iterator[None]:
        """Once the window has advanced. It yields wherever it may be interrupted."""
        step_s = now - self._ticked_at
        is_gap = not 0 <= step_s <= _LONGEST_TICK_S
        if not is_gap:
            self._count(step_s)
            self._ticked_at = now
        length_s = min(_LONGEST_S, max(_SHORTEST_S, len(self._nodes) / _NODES_A_SECOND))
        if is_gap or self._is_outdated or now - self._began_at >= length_s:
            yield from self._end_slice()
            self._began_at = self._ticked_at = now
            yield from self._begin_slice()

    def take(self, *, last: bool) -> list[Observed]:
        if last:
            for _ in self._end_slice():
                pass
        taken, self._pending = self._pending, []
        return taken

    def put_back(self, observed: list[Observed]) -> None:
        self._pending = (observed + self._pending)[-_MOST_PENDING:]

    def _count(self, step_s: float) -> None:
        rows = np.array([node.index for node in self._members], np.intp)
        util_pct = self._window.latest()[1][rows, :, GpuMetric.UTIL_PCT]
        util_pct[rows == ABSENT] = np.nan
        busy = np.minimum(self._allocated, np.count_nonzero(util_pct >= BUSY_FROM_PCT, axis=1))
        unread = np.maximum(0, self._gpus - np.count_nonzero(~np.isnan(util_pct), axis=1))
        self._busy_s = self._busy_s + busy * step_s
        self._unread_s = self._unread_s + np.minimum(self._allocated - busy, unread) * step_s

    def _begin_slice(self) -> Iterator[None]:
        self._is_outdated, holdings = False, {}
        members = [node for node in self._nodes if node.live or not node.undelivered]
        for node in members:
            yield
            before = self._holdings.get(node.name)
            cause = before.cause if before else ""
            holdings[node.name] = holding_of(node, self._has_scheduler, cause)
        self._members, self._holdings = members, holdings
        self._gpus = np.array([holding.gpus for holding in holdings.values()])
        self._allocated = np.array([holding.allocated for holding in holdings.values()])
        self._busy_s = self._unread_s = np.zeros(len(holdings))

    def _end_slice(self) -> Iterator[None]:
        began_at, ended_at, entries = self._began_at, self._ticked_at, list[Entry]()
        self._began_at = ended_at
        if ended_at <= began_at:
            return
        for (name, holding), busy_s, unread_s in zip(
            self._holdings.items(), self._busy_s.tolist(), self._unread_s.tolist(), strict=True
        ):
            yield
            entries += entries_of(name, holding, ended_at - began_at, busy_s, unread_s)
        if entries:
            gpus = {name: each.gpus for name, each in self._holdings.items()}
            self._pending.append(Observed(began_at, ended_at, gpus, entries))
