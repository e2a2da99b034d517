"""Burn-in: the tranches and the runs, above the grid of the run under the cursor."""

import time
from typing import TYPE_CHECKING, ClassVar, cast

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputui.core import hostlist
from gputui.core.check_results import Run
from gputui.core.config import Tranche
from gputui.monitoring.monitor import Monitor
from gputui.ui.burnin import recovery_lines, run_lines
from gputui.ui.burnin.base import RUN_BINDINGS, RunBaseScreen
from gputui.ui.burnin.recovery_screen import RecoveryScreen
from gputui.ui.burnin.run_grid import RunGrid
from gputui.ui.burnin.run_loader import RunLoader
from gputui.ui.burnin.run_screen import RunScreen
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, Viewport, on_paper, padded, wrapped

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp

_LIST_SHARE = 0.4


class BurninScreen(RunBaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("b", "test('suite')", "burn in", tooltip="Burn in: run a suite on these nodes"),
        Binding("c", "test('check')", "check", tooltip="Run one check on these nodes"),
        Binding("enter", "open", "open", tooltip="Open the run: results, plots and raw output"),
        Binding("down,j", "move(1)", show=False, key_display="↓ j", tooltip="Next row"),
        Binding("up,k", "move(-1)", show=False, key_display="↑ k", tooltip="Previous row"),
        Binding("pagedown", "move(10)", show=False),
        Binding("pageup", "move(-10)", show=False),
        Binding("end,G", "move(1000000)", show=False),
        Binding("home,g", "move(-1000000)", show=False),
        *RUN_BINDINGS,
        Binding("escape", "app.pop_screen", "back", tooltip="Back to the fleet"),
    ]

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor, RunLoader(monitor.site))
        self._tranches = monitor.site.config.tranches
        #: A tranche's name or a run's id, so that a new run does not shift the cursor.
        self._followed: str | int | None = None
        self._rows = Viewport()
        self._grid = RunGrid()
        self._preview = Canvas(self._draw_preview, id="preview")

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield Canvas(self.trouble, id="trouble")
        yield Canvas(self._draw_list, id="list")
        yield self._preview
        yield self.bottom()

    @property
    def run_id(self) -> int | None:
        return run.id if (run := self._run) else None

    def repaint(self) -> None:
        self._preview.retitle(run_lines.title(run) if (run := self._run) else "Burn-in")
        super().repaint()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "open":
            return self.run_id is not None
        return super().check_action(action, parameters)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def action_move(self, rows: int) -> None:
        if entries := self._entries:
            self._followed = _key(entries[max(0, min(self._cursor + rows, len(entries) - 1))])
            self.redraw()

    def action_open(self) -> None:
        if self.is_active and (run := self._run):
            screen = RecoveryScreen if run.kind == "recovery" else RunScreen
            self.app.push_screen(screen(self.monitor, self.runs, run.id))

    def action_test(self, action: str) -> None:
        if self.is_active and (entry := self._entry):
            target = entry.name if isinstance(entry, Tranche) else hostlist.compress(entry.nodes)
            getattr(cast("GputuiApp", self.app).burn_in, action)(target)

    @property
    def _entries(self) -> list[Tranche | Run]:
        return [*self._tranches, *(self.runs.runs or ())]

    @property
    def _cursor(self) -> int:
        keys = [_key(entry) for entry in self._entries]
        return keys.index(self._followed) if self._followed in keys else 0

    @property
    def _entry(self) -> Tranche | Run | None:
        return entries[self._cursor] if (entries := self._entries) else None

    @property
    def _run(self) -> Run | None:
        entry = self._entry
        return self._latest(entry) if isinstance(entry, Tranche) else entry

    def _latest(self, tranche: Tranche) -> Run | None:
        return next((run for run in self.runs.runs or () if run.target == tranche.name), None)

    def _draw_list(self, width: int, height: int) -> list[Line]:
        runs, entry = self.runs.runs, self._entry
        rows: list[Tranche | Run | Line] = []
        if self._tranches:
            rows += [run_lines.TRANCHE_HEADING, *self._tranches]
        if runs:
            rows += [*[[]] * bool(rows), run_lines.RUN_HEADING, *runs]
        place = next((y for y, row in enumerate(rows) if row is entry), 0)
        room = max(3, int(self.app.size.height * _LIST_SHARE))
        # The heading comes back into view with the first row.
        shown = self._rows.around(place if place > 1 else 0, len(rows), room)
        return [[*self._row(rows[y], y == place, width - 1), self._rows.thumb(y)] for y in shown]

    def _row(self, row: Tranche | Run | Line, chosen: bool, width: int) -> Line:
        if isinstance(row, Tranche):
            row = run_lines.tranche_row(row, self._latest(row))
        elif isinstance(row, Run):
            row = run_lines.run_row(row, time.time())
        line = padded([("❯ " if chosen else "  ", "accent"), *row], width)
        return on_paper(line, "cursor") if chosen else line

    def _draw_preview(self, width: int, height: int) -> list[Line]:
        if (digest := self.digest) and digest.recoveries:
            rows = recovery_lines.node_rows(
                digest, range(min(height, len(digest.recoveries))), width
            )
            return [recovery_lines.tally(digest), *rows]
        if digest:
            grid = self._grid.draw(digest, None, width, height - 1)
            return [run_lines.progress_line(digest, time.time(), width), *grid]
        return wrapped(self._hint(), "muted", width)

    def _hint(self) -> str:
        entry = self._entry
        if self.runs.runs is None or self._run:
            return "Reading…"
        if not isinstance(entry, Tranche):
            hint = "There is no run yet, and the config has no [[tranches]]."
            keys = " Press 1 for the fleet, mark nodes with space, and press b."
        elif entry.nodes:
            hint = f"{entry.name} has no recent run."
            keys = " Press b to choose a suite: nothing starts until you confirm it."
        else:
            return f"{entry.name} names no nodes yet. Give it `nodes` in the config."
        return hint if self.monitor.site.read_only else hint + keys


def _key(entry: Tranche | Run) -> str | int:
    return entry.name if isinstance(entry, Tranche) else entry.id
