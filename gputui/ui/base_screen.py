"""What the screens share: the frame, and the keys that act on nodes."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

from textual import events
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widget import Widget

from gputui.core import hostlist
from gputui.diagnosis.jobs import wording
from gputui.diagnosis.node import Node
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor
from gputui.ui import chrome, findings_panel
from gputui.ui.widgets import bars
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line
from gputui.ui.widgets.messages import message_lines

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp, ThemedApp

#: The group of the workers that write. Quitting waits for them.
OPERATIONS_GROUP = "operations"
_WAYS_OUT = ("app.pop_screen", "back", "help", "quit")
# A narrow key bar gives these up first.
_SELDOM_USED = (
    "act('recover')",
    "acknowledge",
    "test('check')",
    "act('pause')",
    "act('shell')",
    "act('repair')",
)


class KeyedScreen(Screen[None], inherit_bindings=False):
    """Canvases above the status messages and the key bar."""

    @property
    def offered_bindings(self) -> list[Binding]:
        """The keys that work here now, each action once, with this screen's own first."""
        by_action: dict[str, Binding] = {}
        for active in self.active_bindings.values():
            if active.binding.tooltip:
                by_action.setdefault(active.binding.action, active.binding)
        return list(by_action.values())

    def bottom(self) -> Widget:
        return Canvas(self._draw_keys, id="keys", paper="bar")

    def redraw(self) -> None:
        for canvas in self.query(Canvas):
            canvas.redraw()

    def redraw_bottom(self) -> None:
        for canvas in self.query("#keys").results(Canvas):
            canvas.redraw()

    def on_screen_resume(self) -> None:
        self.redraw()

    def _draw_keys(self, width: int, height: int) -> list[Line]:
        shown = [binding for binding in self.offered_bindings if binding.show]
        shown.sort(key=lambda b: (b.action in _WAYS_OUT, b.action in _SELDOM_USED))
        keys = [(bars.key_name(binding), binding.description) for binding in shown]
        messages = list(cast("ThemedApp", self.app).messages)
        return [
            *message_lines(messages, width, self.app.size.height // 3),
            bars.key_bar(keys, width, sum(b.action in _WAYS_OUT for b in shown)),
        ]


class BaseScreen(KeyedScreen):
    """A screen of the live fleet."""

    #: The tab that it belongs under. With None, that of the screen from which it was opened.
    SECTION: ClassVar[str | None] = None

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self.monitor = monitor
        self.section = "fleet"

    @property
    def forecast(self) -> Forecast:
        return cast("GputuiApp", self.app).forecast

    def top(self) -> Iterator[Widget]:
        for screen in self.app.screen_stack:
            if isinstance(screen, BaseScreen):
                self.section = screen.SECTION or self.section
        yield Canvas(self._draw_header, id="header", paper="bar")
        yield Canvas(lambda width, _: chrome.notices(self.monitor, width), id="notices")

    def on_click(self, event: events.Click) -> None:
        on_tabs = event.screen_y == 1
        if on_tabs and (name := chrome.section_at(event.screen_x, self.section, self.size.width)):
            self.app.call_later(cast("GputuiApp", self.app).action_go, name)

    def _draw_header(self, width: int, height: int) -> list[Line]:
        return chrome.header_lines(self.monitor, self.forecast, self.section, width)


class ActingScreen(BaseScreen):
    """A screen with nodes to act on."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d", "act('drain')", "drain", tooltip="Drain: keep new jobs off the node"),
        Binding("u", "act('undrain')", "undrain", tooltip="Undrain: return the node to service"),
        Binding(
            "v",
            "act('recover')",
            "recover",
            tooltip="Recover: fix, test and return the node, or show its recovery",
        ),
        Binding("a", "acknowledge", "ack", tooltip="Acknowledge or silence a finding or a notice"),
        Binding("b", "test('suite')", "burn in", tooltip="Burn in: run a suite of checks"),
        Binding("c", "test('check')", "check", tooltip="Run one check"),
        Binding(
            "p", "act('pause')", "pause", tooltip="Pause or resume watching, to allow a GPU reset"
        ),
        Binding("s", "act('shell')", "shell", tooltip="Open a shell on the node"),
        Binding("r", "act('repair')", "repair", tooltip="Repair: take the next step of its repair"),
        Binding("e", "act('collect')", show=False, tooltip="Collect evidence for a warranty claim"),
        Binding("Q", "act('requeue')", show=False, tooltip="Requeue the node's jobs"),
        Binding("Z", "act('reset')", show=False, tooltip="Reset the GPUs that need it, or all"),
        Binding("B", "act('reboot')", show=False, tooltip="Reboot the drained, empty node"),
        Binding("t", "act('trust')", show=False, tooltip="Trust the unknown host keys"),
        Binding(
            "R", "reset_breaker", "reset breaker", tooltip="Reset automation's tripped breaker"
        ),
    ]

    def targets(self, action: str) -> Sequence[Node]:
        raise NotImplementedError

    def acted(self) -> None:
        """Called once an action on the targets is confirmed."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "reset_breaker":
            return self.monitor.automation.trip is not None and not self.monitor.site.read_only
        return action not in ("act", "acknowledge", "test") or not self.monitor.site.read_only

    def action_act(self, action: str) -> None:
        actions = cast("GputuiApp", self.app).actions
        if actions is not None and self.is_active and (nodes := self.targets(action)):
            getattr(actions, action)(nodes, self.acted)

    def action_acknowledge(self) -> None:
        """Works on an empty list too, since there may be a notice to acknowledge."""
        if self.is_active and (actions := cast("GputuiApp", self.app).actions):
            actions.acknowledge(self.targets("acknowledge"), self.acted)

    def action_reset_breaker(self) -> None:
        if self.is_active and (actions := cast("GputuiApp", self.app).actions):
            actions.reset_breaker()

    def action_test(self, action: str) -> None:
        if self.is_active and (nodes := self.targets(action)):
            target = hostlist.compress(node.name for node in nodes)
            getattr(cast("GputuiApp", self.app).burn_in, action)(target, self.acted)

    def verdict(self, node: Node, width: int, height: int) -> list[Line]:
        can_act = not self.monitor.site.read_only
        cost = wording.holds_back(self.monitor.jobs.reports, node.name)
        return findings_panel.verdict(node, cost, time.time(), width, height, can_act=can_act)
