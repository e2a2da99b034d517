"""The fleet table. It draws only the rows in view, so a fleet's size costs it nothing."""

import time
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from gputui.monitor import Monitor
from gputui.ui import fleet_rows
from gputui.ui.lines import Span
from gputui.ui.listing import Listing
from gputui.ui.palette import DARK, PALETTES, paint


class FleetTable(ScrollView, can_focus=True, inherit_bindings=False):
    ALLOW_SELECT = False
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
        super().__init__()
        self._monitor = monitor
        self._listing = listing
        self._name_width = max(len(node.name) for node in monitor.nodes)
        self._rack_width = max(len(node.rack or "") for node in monitor.nodes)
        self._layout = self._fitted_layout()
        self._cursor_shown = 0
        self._lines: dict[tuple[int, bool], tuple[Span, ...]] = {}

    def redraw(self) -> None:
        """After the listing or the fleet has changed."""
        self._lines.clear()
        self._layout = self._fitted_layout()
        self.virtual_size = Size(0, len(self._listing.rows) + 1)
        if self._listing.cursor != self._cursor_shown:
            self._reveal_cursor()
        self.refresh()

    def on_resize(self) -> None:
        self.redraw()
        self._reveal_cursor()

    def on_click(self, event: events.Click) -> None:
        row = event.y - 1 + self.scroll_offset.y
        if event.y > 0 and row < len(self._listing.rows):
            self.action_move(row - self._listing.cursor)
            if event.chain == 2:
                self.post_message(self.Opened())

    def action_move(self, rows: int) -> None:
        self._listing.move_to(self._listing.cursor + rows)
        self._reveal_cursor()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 2))

    def action_top(self) -> None:
        self._listing.return_to_top()
        self._reveal_cursor()

    def render_line(self, y: int) -> Strip:
        palette, width = PALETTES.get(self.app.theme, DARK), self.scrollable_content_region.width
        row, listing = y - 1 + self.scroll_offset.y, self._listing
        if y == 0:
            return paint(palette, tuple(self._layout.heading()), width)
        if row >= len(listing.rows):
            hint = f"    No node matches “{listing.query}”. Press esc to see them all."
            return paint(palette, ((hint, "muted"),) if row == 0 else (), width)
        node, on_cursor = listing.rows[row], row == listing.cursor
        if (row, on_cursor) not in self._lines:
            self._lines[row, on_cursor] = tuple(
                fleet_rows.row(
                    node,
                    self._monitor.window,
                    self._layout,
                    time.time(),
                    cursor=on_cursor,
                    marked=node in listing.marks,
                )
            )
        return paint(
            palette, self._lines[row, on_cursor], width, "cursor" if on_cursor else "paper"
        )

    def _fitted_layout(self) -> fleet_rows.Layout:
        return fleet_rows.Layout.fitting(
            max(1, self.size.width - 1),  # the scrollbar's column
            self._name_width,
            self._rack_width,
            self._monitor.window.width,
            self._monitor.site.scheduler is not None,
        )

    def _reveal_cursor(self) -> None:
        cursor, top, visible = (
            self._listing.cursor,
            self.scroll_offset.y,
            max(1, self.size.height - 1),
        )
        if not top <= cursor < top + visible:
            self.scroll_to(y=cursor if cursor < top else cursor - visible + 1, animate=False)
        for row in (self._cursor_shown, cursor):
            self.refresh(Region(0, row + 1 - top, self.size.width, 1))
        self._cursor_shown = cursor
        self.post_message(self.Moved())
