"""The rack heat map, with room for every rack."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll

from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import BaseScreen
from gputui.ui.fleet.rack_map import RackMap
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, wrapped


class RackScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,m", "app.pop_screen", "back", tooltip="Back to the fleet"),
    ]

    def __init__(self, monitor: Monitor, rack_map: RackMap) -> None:
        super().__init__(monitor)
        self._rack_map = rack_map

    def compose(self) -> ComposeResult:
        yield from self.top()
        with VerticalScroll():
            yield Canvas(
                self._draw,
                id="all-racks",
                title="Racks",
            )
        yield self.bottom()

    def _draw(self, width: int, height: int) -> list[Line]:
        key = "Each cell is a node's hottest GPU. The number is the row's median in °C."
        if not self._rack_map.has_racks:
            key += " No racks are known, so each row is 8 nodes, named after the first."
        return [*self._rack_map.draw(width, height), *wrapped(key, "muted", width)]
