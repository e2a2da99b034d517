"""The fleet table. It draws only the rows in view, so a fleet's size costs it nothing."""

import time
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from gputui.monitor import Monitor
from gputui.ui import fleet_rows
from gputui.ui.canvas import Canvas
from gputui.ui.lines import Line, Viewport, on_paper
from gputui.ui.listing import Listing


class FleetTable(Canvas, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", show=False, key_display="↓ j", tooltip="Next node"),
        Binding("up,k", "move(-1)", show=False, key_display="↑ k", tooltip="Previous node"),
        Binding("pagedown", "page(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("end,G", "move(1000000)", show=False),
        Binding("home,g", "top", show=False, key_display="g", tooltip="Stay on the top row again"),
    ]

    class Moved(Message):
        def can_replace(self, message: Message) -> bool:
            return isinstance(message, FleetTable.Moved)

    class Opened(Message):
        pass

    def __init__(self, monitor: Monitor, listing: Listing) -> None:
        super().__init__(self._draw_rows, id="table")
        self._monitor = monitor
        self._listing = listing
        self._name_width = max(len(node.name) for node in monitor.nodes)
        self._rack_width = max(len(node.rack or "") for node in monitor.nodes)
        self._viewport = Viewport()
        self._shown = range(0)
        #: Rows as drawn since the last news, so that moving the cursor draws only what is new.
        self._rows: dict[tuple[int, bool, int], Line] = {}

    def redraw(self) -> None:
        self._rows.clear()
        super().redraw()

    def on_click(self, event: events.Click) -> None:
        row = self._shown.start + event.y - 1
        if event.y > 0 and row < len(self._listing.rows):
            self.action_move(row - self._listing.cursor)
            if event.chain == 2:
                self.post_message(self.Opened())

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def action_move(self, rows: int) -> None:
        self._listing.move_to(self._listing.cursor + rows)
        self._show_move()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 2))

    def action_top(self) -> None:
        self._listing.return_to_top()
        self._show_move()

    def _show_move(self) -> None:
        super().redraw()
        self.post_message(self.Moved())

    def _draw_rows(self, width: int, height: int) -> list[Line]:
        listing, room = self._listing, max(1, height - 1)
        layout = fleet_rows.Layout.fitting(
            max(1, width - 1),
            self._name_width,
            self._rack_width,
            self._monitor.window.width,
            self._monitor.site.scheduler is not None,
        )
        total = len(listing.rows)
        if total == 0:
            hint = f"    No node matches “{listing.query}”. Press esc to see them all."
            return [layout.heading(), [(hint, "muted")]]
        self._shown = self._viewport.around(listing.cursor, total, room)
        return [
            layout.heading(),
            *([*self._row(row, layout), self._viewport.thumb(row)] for row in self._shown),
        ]

    def _row(self, row: int, layout: fleet_rows.Layout) -> Line:
        node, cursor = self._listing.rows[row], row == self._listing.cursor
        key = row, cursor, layout.width
        if key not in self._rows:
            marked = node in self._listing.marks
            line = fleet_rows.row(
                node, self._monitor.window, layout, time.time(), cursor=cursor, marked=marked
            )
            self._rows[key] = on_paper(line, "cursor") if cursor else line
        return self._rows[key]
