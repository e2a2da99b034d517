"""The rack heat map: a cell for each node, whose height and colour show its hottest GPU."""

import math
from collections.abc import Sequence

import numpy as np

from gputui.core.model import State
from gputui.core.text import UNKNOWN, number
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Floats, Window
from gputui.monitoring import fleet_status
from gputui.node.wire import GpuMetric
from gputui.ui.widgets.lines import BARS, Line, Span, fit, level
from gputui.ui.widgets.themes import HEAT_LEVELS

_COOL_C, _HOT_C = 42, 90
_ROW_WITHOUT_RACKS = 8
_MAX_CELLS = 18
_MAX_LABEL = 12
_PREFERRED_ROWS = 6


class RackMap:
    def __init__(self, nodes: Sequence[Node], window: Window) -> None:
        self._window = window
        self.set_nodes(nodes)

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        racks: dict[str, list[Node]] = {}
        loose = [node for node in nodes if node.rack is None]
        for node in nodes:
            if node.rack is not None:
                racks.setdefault(node.rack, []).append(node)
        self.has_racks = bool(racks)
        self._rows = [
            (rack, members[start : start + _MAX_CELLS])
            for rack, members in racks.items()
            for start in range(0, len(members), _MAX_CELLS)
        ]
        for start in range(0, len(loose), _ROW_WITHOUT_RACKS):
            self._rows.append((loose[start].name, loose[start : start + _ROW_WITHOUT_RACKS]))
        self._label_width = min(_MAX_LABEL, max(len(label) for label, _ in self._rows))
        self._cells = max(len(members) for _, members in self._rows)
        #: [row, cell]: a node's index, or -1.
        self._places = np.full((len(self._rows), self._cells), -1)
        for places, (_, members) in zip(self._places, self._rows, strict=True):
            places[: len(members)] = [node.index for node in members]

    def draw(self, width: int, height: int) -> list[Line]:
        """With a `height` that cannot hold every rack, it shows the hottest."""
        hottest_c = np.fmax.reduce(self._window.gpus[..., GpuMetric.TEMPERATURE_C].T.copy())
        hottest = hottest_c.tolist()
        heats = _typical(np.append(hottest_c, np.nan)[self._places])
        columns = max(1, (width + 3) // (self._label_width + 2 * self._cells + 7))
        shown = list(range(len(self._rows)))
        if height and len(shown) > columns * (height - 1):
            shown = sorted(shown, key=lambda row: -(heats[row] or 0))[: columns * (height - 1)]
            shown.sort()
        depth = max(math.ceil(len(shown) / columns), min(len(shown), _PREFERRED_ROWS, height - 1))
        lines = [
            [span for row in shown[y::depth] for span in self._rack(row, hottest, heats[row])]
            for y in range(depth)
        ]
        note = (
            f"  hottest {len(shown)} of {len(self._rows)}" if len(shown) < len(self._rows) else ""
        )
        return [
            *lines,
            *[[]] * (max(1, height - 1 - depth) if depth + 1 != height else 0),
            _legend(note),
        ]

    def _rack(self, row: int, hottest: list[float], typical_c: float | None) -> Line:
        label, members = self._rows[row]
        return [
            (fit(label, self._label_width) + " ", "muted"),
            *(_cell(node, hottest[node.index]) for node in members),
            ("  " * (self._cells - len(members)), ""),
            (f"{number(typical_c):>3}   ", "muted"),
        ]


def _typical(temperatures: Floats) -> list[float | None]:
    """The median of each row's known values."""
    middles = np.count_nonzero(~np.isnan(temperatures), axis=1) // 2
    medians = np.sort(temperatures, axis=1)[np.arange(len(middles)), middles]  # NaN sorts last
    return [None if math.isnan(value) else value for value in medians.tolist()]


def _cell(node: Node, hottest_c: float) -> Span:
    if node.state is not State.OK:
        return fleet_status.SYMBOLS[node.state] + " ", f"{node.state} bold"
    if math.isnan(hottest_c):
        return UNKNOWN + " ", "muted"
    heat = level(hottest_c, _COOL_C, _HOT_C, HEAT_LEVELS)
    return BARS[min(heat, 6)] + " ", f"heat{heat}"


def _legend(note: str) -> Line:
    ramp = [(BARS[min(heat, 6)], f"heat{heat}") for heat in range(HEAT_LEVELS)]
    return [(f"{_COOL_C} ", "muted"), *ramp, (f" {_HOT_C} °C{note}", "muted")]
