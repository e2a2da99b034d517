"""Which nodes the fleet table lists, in what order, and which of them the operator means."""

import contextlib
from collections.abc import Callable

import numpy as np

from gputui import hostlist, views
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Window
from gputui.errors import InputError
from gputui.node.wire import GpuMetric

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


def matcher(query: str) -> Callable[[Node], bool]:
    """Every word must match, as text or as a host range; a word that starts with ! must not."""
    terms = []
    for word in query.lower().split():
        wanted, text, names = not word.startswith("!"), word.removeprefix("!"), set()
        if "[" in text or "," in text:
            with contextlib.suppress(InputError):  # it may be half typed
                names = set(hostlist.expand(text))
        if text:
            terms.append((wanted, text, names))

    def matches(node: Node) -> bool:
        described = _described(node)
        return all(
            (text in described or node.name.lower() in names) == wanted
            for wanted, text, names in terms
        )

    return matches


def _described(node: Node) -> str:
    words = [node.name, node.state, node.rack, node.model]
    if node.scheduled:
        words += [node.scheduled.label, node.scheduled.reason]
    words += [word for job in node.jobs for word in (job.id, job.user, job.name)]
    words += [word for finding in node.findings for word in (finding.summary, finding.component)]
    return " ".join(filter(None, words)).lower()


class Listing:
    def __init__(self, nodes: list[Node], window: Window) -> None:
        self._by_name = sorted(nodes, key=lambda node: hostlist.natural_key(node.name))
        self._window = window
        self._matches: Callable[[Node], bool] | None = None
        self._followed: Node | None = None
        self.query = ""
        self.order = next(iter(ORDERS))
        self.marks: set[Node] = set()
        self.rows: list[Node] = []
        self.cursor = 0
        self.arrange()

    @property
    def current(self) -> Node | None:
        return self.rows[self.cursor] if self.rows else None

    @property
    def targets(self) -> list[Node]:
        """The marked nodes, or else the one under the cursor."""
        if self.marks:
            return [node for node in self._by_name if node in self.marks]
        return [self.current] if self.current else []

    def arrange(self) -> None:
        rows = list(filter(self._matches, self._by_name))
        if self.order == "worst first":
            rows.sort(key=views.urgency)
        elif measure := ORDERS[self.order]:
            values = np.nan_to_num(measure(self._window), nan=-np.inf).tolist()
            rows.sort(key=lambda node: -values[node.index])
        self.rows = rows
        if self._followed is None:
            self.cursor = 0
        elif self._followed in rows:
            self.cursor = rows.index(self._followed)
        else:
            self.move_to(self.cursor)

    def move_to(self, row: int) -> None:
        """From here on the cursor follows this node, not this row."""
        self.cursor = max(0, min(row, len(self.rows) - 1))
        self._followed = self.current

    def return_to_top(self) -> None:
        self._followed, self.cursor = None, 0

    def filter(self, query: str) -> None:
        self.query, self._matches = query.strip(), matcher(query) if query.strip() else None
        self.return_to_top()
        self.arrange()

    def next_order(self) -> None:
        orders = list(ORDERS)
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        self.return_to_top()
        self.arrange()
