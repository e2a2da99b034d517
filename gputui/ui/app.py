"""The application: runs the monitor, and redraws the screen in view when anything changes."""

import asyncio
import functools
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, cast

import uvloop
from textual import events
from textual.app import App
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.notifications import SeverityLevel
from textual.timer import Timer
from textual.worker import WorkType

from gputui.core import hostlist
from gputui.core.errors import GputuiError
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import OPERATIONS_GROUP, BaseScreen, KeyedScreen
from gputui.ui.command_palette import Commands, Palette
from gputui.ui.event_loop import UiLoop
from gputui.ui.fleet.screen import FleetScreen
from gputui.ui.fleet.since import Since
from gputui.ui.help_screen import HelpScreen
from gputui.ui.key_queue import KeyQueue
from gputui.ui.sections import SECTIONS, section_bindings
from gputui.ui.widgets.messages import StatusMessage
from gputui.ui.widgets.themes import DARK, LIGHT, PALETTES, AsciiFilter

if TYPE_CHECKING:
    from gputui.ui.burnin.actions import BurninActions
    from gputui.ui.node_actions.keys import Actions


_QUIT_KEYS = ("ctrl+c", "ctrl+q")
GENERAL_BINDINGS = [
    Binding("T", "switch_theme", show=False, tooltip="Switch between the dark and light themes"),
    Binding("ctrl+p", "command_palette", show=False, tooltip="Find a command or a node"),
    Binding("question_mark", "help", "help", tooltip="Help"),
    Binding("q", "quit", "quit", tooltip="Quit"),
    Binding(",".join(_QUIT_KEYS), "quit", show=False, priority=True),
]


class ThemedApp(App[int], inherit_bindings=False):
    TITLE = "gputui"
    CSS_PATH = "app.tcss"

    def __init__(self, theme: str, *, ascii_only: bool) -> None:
        self._extra_filters: list[LineFilter] = [AsciiFilter()] * ascii_only
        super().__init__()
        self.key_queue = KeyQueue(self, super().on_event)
        #: The messages above the key bar, oldest first, each with the timer that removes it.
        self.messages: dict[StatusMessage, Timer] = {}
        self.animation_level = "none"
        for palette in PALETTES.values():
            self.register_theme(palette.theme)
        self.theme = f"gputui-{theme}"
        self._styled_for = self.theme
        self.stylesheet.set_variables(self.get_css_variables())

    def refresh_css(self, animate: bool = True) -> None:
        """Textual would parse every style a second time before the first paint."""
        if self.theme != self._styled_for:
            self._styled_for = self.theme
            super().refresh_css(animate)

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._extra_filters]

    def on_ready(self) -> None:
        self.run_worker(cast("WorkType[None]", self.key_queue.run), group="keys")

    async def on_event(self, event: events.Event) -> None:
        quits = isinstance(event, events.Key) and event.key in _QUIT_KEYS
        if quits or not isinstance(event, events.Key | events.Paste):
            await super().on_event(event)
        elif not event.is_forwarded:
            self.key_queue.add(event)
        elif self.screen.is_mounted:  # or the key was typed for the screen before it
            await super().on_event(event)

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """Shows plain text above the key bar, in place of Textual's toast."""
        shown = StatusMessage(f"{title}. {message}" if title else message, severity)
        self.call_later(self._show_message, shown, timeout or self.NOTIFICATION_TIMEOUT)

    def clear_notifications(self) -> None:
        self.messages.clear()
        self._redraw_messages()

    def _show_message(self, message: StatusMessage, seconds: float) -> None:
        def expire() -> None:
            if self.messages.get(message) is not timer:  # it was cleared, or shown anew
                return
            if self.screen.is_modal:  # it may be hidden behind the dialog, and still unread
                self._show_message(message, seconds)
            else:
                del self.messages[message]
                self._redraw_messages()

        self.messages.pop(message, None)
        timer = self.messages[message] = self.set_timer(seconds, expire)
        self._redraw_messages()

    def _redraw_messages(self) -> None:
        for screen in self.screen_stack:
            if isinstance(screen, KeyedScreen):
                screen.redraw_bottom()

    def action_switch_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).theme.name

    def action_help(self) -> None:
        if isinstance(self.screen, KeyedScreen):
            self.push_screen(HelpScreen(self.screen.offered_bindings))


class GputuiApp(ThemedApp):
    COMMANDS: ClassVar = {Commands}
    BINDINGS: ClassVar[list[BindingType]] = [
        *section_bindings(),
        *GENERAL_BINDINGS,
    ]

    def __init__(self, monitor: Monitor, *, ascii_only: bool = False) -> None:
        super().__init__(monitor.site.config.ui.theme, ascii_only=ascii_only)
        self.monitor = monitor
        self.forecast = Forecast(monitor)
        self.since = Since(lambda: monitor.site.store)
        #: Why the database could not be opened, which ends the app.
        self.failure: GputuiError | None = None

    # These two are loaded on first use: their imports would hold up the first paint.

    @functools.cached_property
    def actions(self) -> "Actions | None":
        from gputui.ui.node_actions.keys import Actions

        return None if self.monitor.site.read_only else Actions(self, self.monitor)

    @functools.cached_property
    def burn_in(self) -> "BurninActions":
        from gputui.ui.burnin.actions import BurninActions

        return BurninActions(self, self.monitor)

    def get_default_screen(self) -> FleetScreen:
        return FleetScreen(self.monitor, since=self.since)

    def on_mount(self) -> None:
        self.monitor.listeners.append(self._redraw)
        self.monitor.fleet_listeners.append(self._follow_fleet)
        self.monitor.rack_listeners.append(self._follow_racks)
        self.forecast.listeners.append(self._redraw)
        self.call_after_refresh(self.run_worker, self._start, group="monitor")

    async def _start(self) -> None:
        """After the first paint, which does not wait for the database or its library."""
        try:
            await self.monitor.open_store()
        except GputuiError as error:
            self.failure = error
            self.exit(error.exit_code)
            return
        notes = self.since.follow_notes(self.monitor, self._show_note)
        for work in (self.monitor.run(), self.forecast.run(), self._watch_recent_events(), notes):
            self.run_worker(work, group="monitor")

    async def on_unmount(self) -> None:
        self.monitor.listeners.remove(self._redraw)
        self.monitor.fleet_listeners.remove(self._follow_fleet)
        self.monitor.rack_listeners.remove(self._follow_racks)
        self.forecast.listeners.remove(self._redraw)
        await self.since.note_look()

    def action_go(self, section: str) -> None:
        while len(self.screen_stack) > 1:
            self.pop_screen()
        if make_screen := SECTIONS[section].screen:
            self.push_screen(make_screen(self.monitor))

    def action_command_palette(self) -> None:
        if not self.screen.is_modal:
            self.push_screen(Palette(placeholder="Type a command or a node's name…"))

    def open_node_history(self, node: str) -> None:
        from gputui.ui.history.details import node_history

        self.push_screen(node_history(self.monitor, node))

    async def action_quit(self) -> None:
        self.run_worker(self._quit_when_done())

    async def _quit_when_done(self) -> None:
        if writing := [worker for worker in self.workers if worker.group == OPERATIONS_GROUP]:
            self.notify("Quitting once the scheduler has answered…")
            await self.workers.wait_for_complete(writing)
        self.workers.cancel_node(self.screen)  # the palette's search fails if its list goes first
        self.exit(0)

    async def _watch_recent_events(self) -> None:
        await self.since.run(self._redraw)

    def _show_note(self, is_new: bool) -> None:
        if is_new and len(self.screen_stack) > 1:
            self.notify("There is a new handover note. Press 1 to read it.")
        self._redraw()

    def _follow_racks(self) -> None:
        for screen in self.screen_stack:
            if isinstance(screen, FleetScreen):
                screen.follow_racks()

    def _follow_fleet(self, joined: list[str], left: list[str]) -> None:
        for screen in self.screen_stack:
            if isinstance(screen, FleetScreen):
                screen.follow_fleet()
        for names, what in ((joined, "joined"), (left, "left")):
            if names:
                self.notify(f"{hostlist.compress(names)} {what} the fleet.")

    def _redraw(self) -> None:
        """The screen beneath a dialog stays live too."""
        if screens := [screen for screen in self.screen_stack if isinstance(screen, BaseScreen)]:
            screens[-1].redraw()


def run(monitor: Monitor, *, ascii_only: bool) -> int:
    app = GputuiApp(monitor, ascii_only=ascii_only)
    monitor.listeners.append(_hang_up_without_terminal)

    async def main() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, app.exit)
        await app.run_async()

    # What is loaded by now stays for good. Sweeping it for garbage makes keys stutter.
    gc.freeze()
    gc.set_threshold(2000, 3, 200)  # and so does a long sweep of what is new
    # The threads that read keys and write frames each wait this long for their turn.
    sys.setswitchinterval(0.001)
    uvloop.run(main(), loop_factory=UiLoop)
    if app.failure:
        raise app.failure
    return app.return_code or 0


def _hang_up_without_terminal() -> None:
    """Under nohup, or behind some wrappers, no signal comes when the login drops."""
    if not os.isatty(0):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGHUP)
