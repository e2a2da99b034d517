"""The fleet: worst first, with the verdict on the node under the cursor."""

from collections.abc import Sequence
from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from gputui.core.text import counted
from gputui.diagnosis.node import Node
from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import ActingScreen
from gputui.ui.fleet.listing import ORDERS, Listing
from gputui.ui.fleet.rack_map import RackMap
from gputui.ui.fleet.rack_screen import RackScreen
from gputui.ui.fleet.since import Since, SinceScreen
from gputui.ui.fleet.table import FleetTable
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, joined
from gputui.ui.widgets.table import FilterBox, Moved, Opened


class FleetScreen(ActingScreen):
    AUTO_FOCUS = "FleetTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", tooltip="Open the node: charts, events and jobs"),
        Binding(
            "slash", "filter", "filter", tooltip="Filter by word or host range; !word excludes"
        ),
        Binding("space", "mark", "mark", tooltip="Mark the node. Keys then act on all marked"),
        Binding("ctrl+a", "mark_all", show=False, tooltip="Mark every node that is listed"),
        Binding("o", "order", "sort", tooltip="Change the sort order"),
        Binding("m", "racks", "map", tooltip="Show the rack heat map"),
        Binding("i,w", "news", show=False, tooltip="List what happened since you last looked"),
        Binding("escape", "clear", show=False, tooltip="Clear the filter, then the marks"),
    ]

    def __init__(
        self, monitor: Monitor, nodes: list[Node] | None = None, since: Since | None = None
    ) -> None:
        super().__init__(monitor)
        self._since = since
        self._hosts, self._chosen = monitor.hosts, nodes
        self.listing = Listing(monitor.nodes if nodes is None else nodes, monitor.window)
        self._rack_map = RackMap(monitor.nodes, monitor.window)
        self._table = FleetTable(monitor, self.listing)
        self._detail = Canvas(self._draw_detail, id="detail")
        self._filter = FilterBox(
            self._table, "name, range, state, rack, job or finding", self.redraw
        )

    def compose(self) -> ComposeResult:
        yield from self.top()
        if self._since is not None:
            yield Canvas(self._since.banner, id="since")
        yield self._table
        yield Canvas(self._draw_view, id="view")
        with Horizontal(id="lower"):
            yield self._detail
            yield Canvas(self._rack_map.draw, id="racks", title="Racks: hottest GPU of each node")
        yield self._filter
        yield self.bottom()

    def targets(self, action: str) -> Sequence[Node]:
        listing = self.listing
        listing.hold()
        if action == "shell":
            return listing.rows[listing.cursor : listing.cursor + 1]
        return listing.rows if action == "trust" and not listing.marks else listing.targets

    def acted(self) -> None:
        self.listing.marks.clear()

    def follow_fleet(self) -> None:
        monitor = self.monitor
        if monitor.hosts is self._hosts:
            return
        self._hosts, chosen = monitor.hosts, self._chosen
        names = monitor.hosts if chosen is None else (node.name for node in chosen)
        self.listing.set_nodes([monitor.by_name[name] for name in names if name in monitor.hosts])
        self.follow_racks()

    def follow_racks(self) -> None:
        self._rack_map.set_nodes(self.monitor.nodes)
        self._table.fit_names()

    def redraw(self) -> None:
        self.listing.arrange()
        self._retitle_detail()
        super().redraw()

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width < 120, "-narrow")
        self.set_class(event.size.height >= 36, "-tall")
        self.set_class(event.size.height < 16, "-short")

    @on(Moved)
    def _follow_cursor(self) -> None:
        self._retitle_detail()
        self._detail.redraw()

    @on(Opened)
    def action_open(self) -> None:
        if self.is_active and (node := self.listing.hold()):
            from gputui.ui.node.screen import NodeScreen  # not needed for the first paint

            self.app.push_screen(NodeScreen(self.monitor, node))

    def action_news(self) -> None:
        if self._since is not None and (listing := self._since.listing()) is not None:
            self._since.dismiss()
            self.app.push_screen(SinceScreen(listing))
        else:
            self.notify("Nothing has happened since you last looked.")

    def action_racks(self) -> None:
        self.app.push_screen(RackScreen(self.monitor, self._rack_map))

    def action_mark(self) -> None:
        if node := self.listing.current:
            self.listing.marks ^= {node}
            self._table.action_move(1)
            self.redraw()

    def action_mark_all(self) -> None:
        self.listing.marks.update(self.listing.rows)
        self.redraw()

    def action_order(self) -> None:
        self.listing.next_order()
        self.redraw()

    def action_filter(self) -> None:
        self._filter.open()

    def action_clear(self) -> None:
        if self._filter.in_use:
            self._filter.drop()
        else:
            if self._since is not None:
                self._since.dismiss()
            self.listing.marks.clear()
            self.redraw()

    def notes(self) -> list[str]:
        """How the list differs from the usual one, if it does."""
        listing, query = self.listing, self.listing.query.text
        share = f"{len(listing.rows)} of {counted(len(self.monitor.nodes), 'node')}"
        return [
            f"“{query}”: {share}" if query else "",
            f"{len(listing.marks)} marked" if listing.marks else "",
            listing.order if listing.order != next(iter(ORDERS)) else "",
        ]

    def _retitle_detail(self) -> None:
        self._detail.retitle(self.listing.current.name if self.listing.current else "")

    def _draw_detail(self, width: int, height: int) -> list[Line]:
        return self.verdict(node, width, height) if (node := self.listing.current) else []

    def _draw_view(self, width: int, height: int) -> list[Line]:
        line = joined([(note, "accent") for note in self.notes()])
        return [[("    ", ""), *line]] if line else []


class SomeNodesScreen(FleetScreen):
    """The fleet screen for some of its nodes, opened from elsewhere."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "back", tooltip="Clear the filter, then the marks, then go back"),
    ]

    def __init__(self, monitor: Monitor, nodes: list[Node], whose: str) -> None:
        super().__init__(monitor, nodes)
        self._caption = f"{counted(len(nodes), 'node')} of {whose}"

    def notes(self) -> list[str]:
        return [self._caption, *super().notes()]

    def action_back(self) -> None:
        if self._filter.in_use or self.listing.marks:
            self.action_clear()
        else:
            self.app.pop_screen()
