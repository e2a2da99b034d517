"""Where the GPU-hours went, in the last day, week, month or quarter."""

import asyncio
import time
from typing import TYPE_CHECKING, ClassVar, cast, get_args

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content

from gputui.core import hostlist
from gputui.core.errors import GputuiError, explained
from gputui.core.text import DAY_S
from gputui.core.times import day_of
from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import BaseScreen
from gputui.ui.node_actions.keys import complain
from gputui.ui.report.lines import report_lines
from gputui.ui.save_file import PATH_SHOWN_S, write_new
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, wrapped
from gputui.usage import exports
from gputui.usage.report import Report, read_report
from gputui.usage.totals import By

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp


class ReportScreen(BaseScreen):
    SECTION = "report"
    AUTO_FOCUS = "VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("z", "period", "zoom", tooltip="Zoom: the last day, 7 days, 30 days or 90 days"),
        Binding("tab", "view", "by", tooltip="Split the hours by user, account or node"),
        Binding("w", "export", "write HTML", tooltip="Write the report as one page of HTML"),
        Binding("b", "burn_in", "burn in", tooltip="Burn in the lemon nodes"),
        Binding("j", "scroll(1)", show=False),
        Binding("k", "scroll(-1)", show=False),
        Binding("escape", "app.pop_screen", "back", tooltip="Back to the fleet"),
    ]

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        #: The first of each is the one shown.
        self._days, self._by = [7, 30, 90, 1], list[By](get_args(By))
        self._report: Report | None = None
        self._message = ("Reading…", "muted")
        self._drawn: dict[tuple[int, int], list[Line]] = {}
        self._pane = VerticalScroll(id="evidence", classes="pane")

    def compose(self) -> ComposeResult:
        yield from self.top()
        with self._pane:
            yield Canvas(self._draw, id="report")
        yield self.bottom()

    def on_mount(self) -> None:
        self.run_worker(self._read(), exclusive=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "burn_in":
            return bool(self._report and self._report.lemons) and not self.monitor.site.read_only
        return action != "export" or self._report is not None

    def action_period(self) -> None:
        self._days.append(self._days.pop(0))
        self.run_worker(self._read(), exclusive=True)

    def action_view(self) -> None:
        self._by.append(self._by.pop(0))
        self._show()

    def action_scroll(self, rows: int) -> None:
        self._pane.scroll_relative(y=rows, animate=False)

    def action_burn_in(self) -> None:
        if self.is_active and self._report:
            nodes = hostlist.compress(sorted(lemon.node for lemon in self._report.lemons))
            cast("GputuiApp", self.app).burn_in.suite(nodes)

    def action_export(self) -> None:
        if self._report is None:
            return
        page = exports.as_html(self._report, "node" if self._by[0] == "node" else None)
        try:
            path = write_new(
                f"gpu-use-{day_of(self._report.until)}", "html", page, "report --format html"
            )
        except GputuiError as error:
            complain(self.app, error)
        else:
            self.notify(f"Wrote {path}", markup=False, timeout=PATH_SHOWN_S)

    async def _read(self) -> None:
        days, now, nodes = self._days[0], time.time(), self.monitor.nodes
        period = "day" if days == 1 else f"{days} days"
        self._pane.border_title = Content(f"GPU use in the last {period}")
        self._report, self._message = None, ("Reading…", "muted")
        self._show()
        listed = [node.scheduled for node in nodes if node.scheduled]
        drained = {each.name for each in listed if not each.in_service} if listed else None
        try:
            self._report = await asyncio.to_thread(
                read_report, self.monitor.site, now - days * DAY_S, now, now, drained
            )
        except Exception as error:  # it must not end the monitor
            self._message = (explained(error), "warning")
        self._show()

    def _show(self) -> None:
        self._drawn.clear()
        self.refresh_bindings()
        self.redraw()

    def _draw(self, width: int, height: int) -> list[Line]:
        if self._report is None:
            return wrapped(*self._message, width)
        if (size := (width, max(4, self.app.size.height // 4))) not in self._drawn:
            self._drawn = {size: report_lines(self._report, self._by[0], *size)}
        return self._drawn[size]
