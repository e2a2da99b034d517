"""One recovery, live: its nodes, and the steps of the node under the cursor."""

import time
from typing import TYPE_CHECKING, ClassVar, cast

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputui.core.recovery_records import NodeRecovery, RecoveryOutcome
from gputui.core.text import clean
from gputui.diagnosis.node import Node
from gputui.monitoring import fleet_status
from gputui.monitoring.monitor import Monitor
from gputui.ui import findings_panel
from gputui.ui.burnin import recovery_lines
from gputui.ui.burnin.base import RunBaseScreen
from gputui.ui.burnin.run_loader import RunLoader
from gputui.ui.burnin.run_screen import RunScreen
from gputui.ui.node import panels
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, Viewport, clipped, on_paper, padded, spread, width_of

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp

_LIST_SHARE = 0.2


class RecoveryScreen(RunBaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "act('repair')", "repair", tooltip="Repair: take the next step of its repair"),
        Binding("v", "act('recover')", "recover", tooltip="Recover the node again"),
        Binding("R", "on_run('resume')", "resume", tooltip="Resume the recovery where it stopped"),
        Binding("x", "on_run('cancel')", "cancel", tooltip="Cancel the recovery"),
        Binding("enter", "open", "results", tooltip="Open the suite's results and raw output"),
        Binding("down,j", "move(1)", show=False, key_display="↓ j", tooltip="Next node"),
        Binding("up,k", "move(-1)", show=False, key_display="↑ k", tooltip="Previous node"),
        Binding("pagedown", "move(10)", show=False),
        Binding("pageup", "move(-10)", show=False),
        Binding("end,G", "move(1000000)", show=False),
        Binding("home,g", "move(-1000000)", show=False),
        Binding("escape", "app.pop_screen", "back", tooltip="Back"),
    ]

    def __init__(self, monitor: Monitor, loader: RunLoader, run_id: int, node: str = "") -> None:
        super().__init__(monitor, loader)
        self._run_id, self._followed = run_id, node
        self._rows = Viewport()
        self._steps = Canvas(self._draw_steps, id="preview")

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield Canvas(self.trouble, id="trouble")
        yield Canvas(self._draw_nodes, id="recoveries")
        yield self._steps
        yield Canvas(self._draw_node_now, id="node-now", title="The node now")
        yield self.bottom()

    @property
    def run_id(self) -> int:
        return self._run_id

    def repaint(self) -> None:
        self._steps.retitle(self._recovery.node if self._recovery else "")
        super().repaint()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "open":
            return bool(self.digest and self.digest.results)
        if action != "act":
            return super().check_action(action, parameters)
        if self.monitor.site.read_only or not self._node or not (recovery := self._recovery):
            return False
        if recovery.outcome in (None, RecoveryOutcome.RECOVERED):
            return False
        return parameters == ("repair",) or recovery.may_start_again

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.height >= 40, "-tall")

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def action_move(self, rows: int) -> None:
        if names := self._names:
            self._followed = names[max(0, min(self._cursor + rows, len(names) - 1))]
            self.repaint()

    def action_open(self) -> None:
        if self.is_active:
            self.app.push_screen(RunScreen(self.monitor, self.runs, self._run_id))

    def action_act(self, action: str) -> None:
        actions = cast("GputuiApp", self.app).actions
        if actions is not None and self.is_active and (node := self._node):
            getattr(actions, action)([node], lambda: None)

    @property
    def _names(self) -> list[str]:
        return [each.node for each in self.digest.recoveries] if self.digest else []

    @property
    def _cursor(self) -> int:
        return names.index(self._followed) if self._followed in (names := self._names) else 0

    @property
    def _recovery(self) -> NodeRecovery | None:
        recoveries = self.digest.recoveries if self.digest else ()
        return recoveries[self._cursor] if recoveries else None

    @property
    def _node(self) -> Node | None:
        """None if this monitor does not watch it."""
        return self.monitor.by_name.get(self._recovery.node) if self._recovery else None

    def _draw_nodes(self, width: int, height: int) -> list[Line]:
        title: Line = [(f" Recovery {self._run_id}", "text bold")]
        if (digest := self.digest) is None:
            return [title]
        tally = recovery_lines.tally(digest)
        title.append((clean(f"  {digest.run.target}, by {digest.run.operator}"), "muted"))
        lines = [spread(clipped(title, width - width_of(tally) - 2), tally, width - 1)]
        if len(digest.recoveries) < 2:
            return lines
        cursor, room = self._cursor, max(2, int(self.app.size.height * _LIST_SHARE))
        shown = self._rows.around(cursor, len(digest.recoveries), room)
        for y, row in zip(shown, recovery_lines.node_rows(digest, shown, width - 3), strict=True):
            line = padded([("❯ " if y == cursor else "  ", "accent"), *row], width - 1)
            lines.append(
                [*(on_paper(line, "cursor") if y == cursor else line), self._rows.thumb(y)]
            )
        return lines

    def _draw_steps(self, width: int, height: int) -> list[Line]:
        if (digest := self.digest) is None or (recovery := self._recovery) is None:
            return [[("It stopped before its first step." if digest else "Reading…", "muted")]]
        can_act = not self.monitor.site.read_only
        return recovery_lines.steps(digest, recovery, time.time(), width, height, can_act=can_act)

    def _draw_node_now(self, width: int, height: int) -> list[Line]:
        if (node := self._node) is None:
            return []
        findings = fleet_status.gravest_first(node)
        words = fleet_status.dated(findings[0], time.time()) if findings else "No findings."
        return [
            clipped([(f"{fleet_status.SYMBOLS[node.state]} ", node.state), (words, "")], width),
            clipped(findings_panel.identity(node), width),
            [],
            *panels.gpu_table(node, self.monitor.window, -1, width),
        ]
