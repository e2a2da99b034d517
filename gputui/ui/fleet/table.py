"""The fleet table."""

import time
from collections.abc import Callable

from gputui.diagnosis.node import Node
from gputui.monitoring.monitor import Monitor
from gputui.ui.fleet import rows
from gputui.ui.fleet.listing import Listing
from gputui.ui.widgets.lines import Line
from gputui.ui.widgets.table import Table


class FleetTable(Table[Node]):
    def __init__(self, monitor: Monitor, listing: Listing) -> None:
        super().__init__(listing, "node")
        self._monitor = monitor
        self._marks = listing.marks
        self.fit_names()

    def fit_names(self) -> None:
        self._name_width = max(len(node.name) for node in self._monitor.nodes)
        self._rack_width = max(len(node.rack or "") for node in self._monitor.nodes)

    def layout_for(self, width: int) -> tuple[Line, Callable[[Node], Line]]:
        window, scheduler = self._monitor.window, self._monitor.site.scheduler
        layout = rows.Layout.fitting(
            width, self._name_width, self._rack_width, window.width, scheduler is not None
        )
        return layout.heading(), lambda node: rows.row(
            node, window, layout, time.time(), marked=node in self._marks
        )
