"""One node: its findings, its GPUs against their peers, its kernel events and its jobs."""

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, cast

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll

from gputui.diagnosis.node import Node
from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import ActingScreen
from gputui.ui.node import panels
from gputui.ui.node.panels import CHARTS, Charted
from gputui.ui.node.timing_panels import TimingPanels
from gputui.ui.widgets import chart
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp


class NodeScreen(ActingScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "back", tooltip="Back"),
        Binding(
            "tab,right,l",
            "gpu(1)",
            "GPU",
            key_display="tab",
            tooltip="Chart the next GPU",
            priority=True,
        ),
        Binding("shift+tab,left,h", "gpu(-1)", show=False, priority=True),
        Binding("down,j", "scroll(3)", "scroll", key_display="↑↓", tooltip="Scroll", priority=True),
        Binding("up,k", "scroll(-3)", show=False, priority=True),
        Binding("H", "history", "history", tooltip="History of this node and its parts"),
    ]

    def __init__(self, monitor: Monitor, node: Node, gpu: int | None = None) -> None:
        super().__init__(monitor)
        self.node = node
        suspects = (gpu, *(finding.gpu for finding in node.findings))
        self.gpu = next((suspect for suspect in suspects if suspect is not None), 0)
        self._timings = TimingPanels(monitor)
        self._charts = {
            charted: Canvas(
                functools.partial(self._draw_chart, charted), id=charted.metric.name.lower()
            )
            for charted in CHARTS
        }

    def compose(self) -> ComposeResult:
        node, window = self.node, self.monitor.window
        yield from self.top()
        yield Canvas(self._draw_title, id="title")
        with VerticalScroll():
            yield Canvas(functools.partial(self.verdict, node), id="findings", title="Findings")
            yield Canvas(
                lambda width, _: panels.gpu_table(node, window, self.gpu, width),
                id="gpus",
                title="GPUs",
            )
            yield Container(*self._charts.values(), id="charts")
            yield self._timings
            with Container(id="details"):
                yield Canvas(
                    lambda width, _: panels.event_lines(node, time.time(), width),
                    id="events",
                    title="Kernel events",
                )
                yield Canvas(
                    lambda width, _: panels.job_lines(node, width), id="jobs", title="Jobs"
                )
                yield Canvas(
                    lambda width, _: panels.host_lines(node, window, width),
                    id="host",
                    title="Host",
                )
        yield self.bottom()

    def targets(self, action: str) -> Sequence[Node]:
        return [] if self._has_left else [self.node]

    @property
    def _has_left(self) -> bool:
        return self.monitor.by_name.get(self.node.name) is not self.node

    def _draw_title(self, width: int, height: int) -> list[Line]:
        if self._has_left:
            return [[(f" {self.node.name}", "text bold"), (" has left the fleet", "muted")]]
        return [panels.title(self.node, width)]

    def redraw(self) -> None:
        if self._has_left:
            self.query(VerticalScroll).set(visible=False)
        self._timings.show_node(self.node)
        super().redraw()

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width < 132, "-narrow")

    def action_gpu(self, step: int) -> None:
        self.gpu = (self.gpu + step) % max(1, len(self.node.gpus))
        self.redraw()

    def action_history(self) -> None:
        if self.is_active:
            cast("GputuiApp", self.app).open_node_history(self.node.name)

    def action_scroll(self, rows: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=rows, animate=False)

    def _draw_chart(self, charted: Charted, width: int, height: int) -> list[Line]:
        shown = panels.chart_for(self.node, charted)
        series = panels.series(self.monitor, self.node, self.gpu, shown)
        self._charts[charted].retitle(panels.chart_title(shown, series))
        return chart.draw(series, width, height, ink="accent", shade_band=self.app.no_color)
