"""Which nodes the fleet table lists, in what order, and which of them a key acts on."""

from collections.abc import Callable

import numpy as np

from gputui.core import hostlist
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Window
from gputui.monitoring import fleet_status
from gputui.node.wire import GpuMetric
from gputui.ui.widgets.cursor import CursorList

#: After the first two, each order puts the highest value first.
ORDERS: dict[str, Callable[[Window], np.ndarray] | None] = {
    "worst first": None,
    "by name": None,
    "hottest first": lambda window: np.fmax.reduce(
        window.gpus[..., GpuMetric.TEMPERATURE_C], axis=1
    ),
    "least busy first": lambda window: (
        -np.fmin.reduce(window.gpus[..., GpuMetric.UTIL_PCT], axis=1)
    ),
    "most power first": lambda window: np.nansum(window.gpus[..., GpuMetric.POWER_W], axis=1),
}


def _described(node: Node) -> list[str | None]:
    words = [node.state, node.rack, node.model]
    if node.scheduled:
        words += [node.scheduled.label, node.scheduled.reason]
    if recovery := fleet_status.open_recovery(node):
        words.append(fleet_status.recovery_in_brief(recovery))
    words += [word for job in node.jobs for word in (job.id, job.user, job.name)]
    words += [word for finding in node.findings for word in (finding.summary, finding.component)]
    return words


class Listing(CursorList[Node]):
    def __init__(self, nodes: list[Node], window: Window) -> None:
        super().__init__(key=lambda node: node.name)
        self._window = window
        self.order = next(iter(ORDERS))
        self.marks: set[Node] = set()
        self.set_nodes(nodes)

    def set_nodes(self, nodes: list[Node]) -> None:
        self._by_name = sorted(nodes, key=lambda node: hostlist.natural_key(node.name))
        self.marks.intersection_update(nodes)
        self.arrange()

    @property
    def targets(self) -> list[Node]:
        """The marked nodes, or else the one under the cursor."""
        if self.marks:
            return [node for node in self._by_name if node in self.marks]
        return [self.current] if self.current else []

    def listed(self) -> list[Node]:
        rows = list(self._by_name)
        if self.query.text:
            rows = [node for node in rows if self.query.matches(_described(node), [node.name])]
        if self.order == "worst first":
            rows.sort(key=fleet_status.urgency)
        elif measure := ORDERS[self.order]:
            values = np.nan_to_num(measure(self._window), nan=-np.inf).tolist()
            rows.sort(key=lambda node: -values[node.index])
        return rows

    def next_order(self) -> None:
        orders = list(ORDERS)
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        self.return_to_top()
        self.arrange()
