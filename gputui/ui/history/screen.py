"""The History screen: the verdict, above the tables that support it."""

import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll
from textual.widget import Widget

from gputui.core.history_records import Scope
from gputui.core.text import counted, minute
from gputui.history import wording
from gputui.history.analysis import Analysis
from gputui.history.filters import Filters
from gputui.history.groups import Group
from gputui.history.merging import SharedEvent
from gputui.monitoring.monitor import Monitor
from gputui.ui.history import forms, plots, sentences, tables
from gputui.ui.history.base import LAST_BINDINGS, ReadingScreen
from gputui.ui.history.details import IncidentsScreen
from gputui.ui.history.loader import HistoryLoader, Overview, overview
from gputui.ui.history.pane import Pane
from gputui.ui.widgets import bars
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line
from gputui.ui.widgets.table import Opened

# From this size on, all panes show at once.
_ROOMY_WIDTH, _ROOMY_HEIGHT = 150, 42
_PERIODS = ("", "30d", "90d", "1y")
_KEY = operator.attrgetter("key")


class HistoryScreen(ReadingScreen[Overview]):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", tooltip="Open the row's parts and incidents"),
        Binding(
            "tab,right,l", "pane(1)", "pane", key_display="tab", tooltip="Next pane", priority=True
        ),
        Binding("shift+tab,left,h", "pane(-1)", show=False, priority=True),
        Binding("slash", "filter", "filter", tooltip="Filter by time, tranche, batch and rack"),
        Binding(
            "z,t", "period", "zoom", tooltip="Zoom: the last 30 days, 90 days, year, or all time"
        ),
        Binding("i", "incidents", "incidents", tooltip="List the incidents"),
        Binding("X", "dismissed", show=False, tooltip="List the dismissed incidents"),
        *LAST_BINDINGS,
    ]

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor, HistoryLoader(monitor.site), "History")
        self._filters = Filters()
        unknown = "None is known yet. Import an inventory, or name them in the config."
        self._components = self._groups("component", "Components", tables.components, "")
        self._racks = self._groups("rack", "Racks", self._heat_map, unknown)
        self._batches = self._groups("batch", "Batches", tables.batches, unknown)
        self._offenders = self._groups("node", "Nodes, repeat offenders first", tables.nodes, "")
        self._shared: Pane[SharedEvent] = Pane(
            "shared",
            "Events that hit many nodes",
            lambda event: event.started_at,
            lambda _, width: tables.shared(width),
            "No event has hit many nodes at once.",
        )
        self._findings = VerticalScroll(Canvas(self._draw_findings, id="said"), id="statements")
        self._findings.border_title = "Summary"
        self._panes: dict[str, Widget] = {
            "Components": self._components,
            "Racks": self._racks,
            "Nodes": self._offenders,
            "Batches": self._batches,
            "Shared": self._shared,
            "Time": Canvas(self._draw_time, id="over-time", title="Incidents over time"),
            "Age": Canvas(self._draw_ages, id="ages", title="Failures by age, per 1,000 part-days"),
            "Summary": self._findings.add_class("pane"),
        }
        self._pane = "Components"
        self._verdict = Canvas(self._draw_verdict, id="blame")
        self._tabs = Canvas(lambda *_: [self._draw_tabs()], id="tabs")
        order = ("Components", "Racks", "Time", "Nodes", "Batches", "Summary", "Age", "Shared")
        self._grid = Container(*(self._panes[name] for name in order), id="review")

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield from (self.title_line(), self._verdict, self._tabs, self._grid)
        yield self.bottom()

    def read(self) -> Overview:
        return overview(self.reader, self._filters)

    def show(self, found: Overview) -> None:
        self._components.show(found.components)
        self._racks.show(found.racks)
        self._batches.show(found.batches)
        self._offenders.show(found.nodes)
        self._shared.show(found.review.shared_events)
        self._verdict.retitle("Is a batch or the site to blame?" if found.review.incidents else "")
        self._lay_out()

    def tally(self, found: Overview) -> str:
        period = found.review.period
        dates = f" · {wording.day(period[0])} to {wording.day(period[1])}" if period else ""
        return counted(found.review.incidents, "incident") + dates

    def place(self) -> tuple[str, str]:
        node = self._offenders.listing.current if self._pane == "Nodes" else None
        return node.key if node else "", ""

    def subject(self) -> forms.Subject | None:
        """The batch or the node under the cursor, or else the batch that the verdict blames."""
        for pane in (self._batches, self._offenders):
            if pane is self._panes[self._pane] and (row := pane.listing.current):
                return forms.Subject(row.key, pane is self._batches)
        if self.found and self.found.review.blame.cause in ("batch", "both"):
            return forms.Subject(self.found.review.blame.batches[0].name, batch=True)
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("open", "pane", "incidents"):
            listed = action != "open" or isinstance(self._panes[self._pane], Pane)
            return listed and bool(self.found and self.found.review.incidents)
        return super().check_action(action, parameters)

    def on_resize(self) -> None:
        self._lay_out()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        """A click moves the focus too."""
        for name, pane in self._panes.items():
            if self._roomy and self.focused and pane in self.focused.ancestors_with_self:
                self._pane = name

    def action_pane(self, step: int) -> None:
        names = self._reachable()
        self._pane = names[(names.index(self._pane) + step) % len(names)]
        self._lay_out()

    def action_filter(self) -> None:
        if self.found and self.is_active:
            form = forms.filters(self.reader, self._filters, self.found)
            self.app.push_screen(form, self._apply)

    def action_period(self) -> None:
        since = self._filters.since
        place = _PERIODS.index(since) if since in _PERIODS else 0
        self._apply(self._filters._replace(since=_PERIODS[(place + 1) % len(_PERIODS)], until=""))

    def action_back(self) -> None:
        if any(self._filters):
            self._apply(Filters())
        else:
            super().action_back()

    def action_incidents(self) -> None:
        self._list("incidents")

    def action_dismissed(self) -> None:
        trail = "History › dismissed"
        self.descend(lambda: IncidentsScreen(self.monitor, self.reader, trail, None))

    @on(Opened)
    def action_open(self) -> None:
        pane = self._panes[self._pane]
        if pane is self._shared and (event := self._shared.listing.hold()):
            self._list(
                f"shared event, {minute(event.started_at)}",
                nodes=frozenset(event.nodes),
                since=event.started_at,
                until=event.ended_at + 1,
            )
        elif pane is self._offenders and (node := self._offenders.listing.hold()):
            self._list(node.key, nodes=frozenset([node.key]))
        elif isinstance(pane, Pane) and (group := pane.listing.hold()):
            self._list(f"{pane.id} {group.key}", parts_first=True, **{str(pane.id): group.key})

    @property
    def _roomy(self) -> bool:
        width, height = self.app.size
        return width >= _ROOMY_WIDTH and height >= _ROOMY_HEIGHT

    def _list(self, name: str, parts_first: bool = False, **narrowing: object) -> None:
        if self.found:
            scope: Scope = self.found.scope.but(**narrowing)
            trail = f"{self.trail} › {name}"
            self.descend(
                lambda: IncidentsScreen(
                    self.monitor, self.reader, trail, scope, parts_first=parts_first
                )
            )

    def _apply(self, filters: Filters | None) -> None:
        if filters is not None:
            self._filters = filters
            named = ", ".join(f"{name} {text}" for name, text in filters._asdict().items() if text)
            self.trail = f"History › {named}" if named else "History"
            self.redraw()
            self.reread()

    def _reachable(self) -> list[str]:
        """A chart that is in view already has nothing to move to."""
        panes = self._panes.items()
        return [name for name, pane in panes if not (self._roomy and isinstance(pane, Canvas))]

    def _lay_out(self) -> None:
        if self._pane not in self._reachable():
            self._pane = "Components"
        anything = bool(self.found and self.found.review.incidents)
        self.set_class(self._roomy, "-roomy")
        self.set_class(not anything, "-empty")
        self._grid.display, self._tabs.display = anything, anything and not self._roomy
        for name, pane in self._panes.items():
            pane.display = self._roomy or name == self._pane
        chosen = self._panes[self._pane]
        chosen = chosen.table if isinstance(chosen, Pane) else chosen
        self.set_focus(chosen if anything and chosen.can_focus else None)
        for canvas in self.query(Canvas):
            canvas.redraw()

    def _groups(
        self,
        id: str,
        title: str,
        sheet: Callable[[Sequence[Group], Analysis, int], tables.Sheet],
        empty: str,
    ) -> Pane[Group]:
        def layout(rows: list[Group], width: int) -> tables.Sheet:
            assert self.found is not None  # the rows came from it
            return sheet(rows, self.found.review, width)

        return Pane(id, title, _KEY, layout, empty)

    def _heat_map(self, rows: Sequence[Group], review: Analysis, width: int) -> tables.Sheet:
        sheet, legend = tables.racks(rows, review, width)
        self._racks.retitle(f"Racks: {legend}")
        return sheet

    def _draw_tabs(self) -> Line:
        return [(" ", ""), *bars.tabs(list(self._panes), self._pane)]

    def _draw_verdict(self, width: int, height: int) -> list[Line]:
        if self.found is None:
            return []
        first = self.found.statements[0]
        if self.found.review.incidents:
            return sentences.verdict(first, width)[: self.app.size.height // 3]
        in_service = self.found.review.exposure_days > 0
        if any(self._filters):
            action = "Press esc to clear the filters."
            sentence = first.sentence if in_service else "No incident matches."
            return sentences.verdict(first._replace(sentence=sentence, action=action), width)
        lines = sentences.how_to_begin(width, can_add=not self.monitor.site.read_only)
        if in_service:
            lines += [[], *sentences.verdict(first, width)]
        return lines

    def _draw_findings(self, width: int, height: int) -> list[Line]:
        return sentences.findings(self.found.statements[1:], width) if self.found else []

    def _draw_time(self, width: int, height: int) -> list[Line]:
        if self.found is None:
            return []
        review = self.found.review
        return plots.over_time(review.over_time, review.calendar, self.found.gaps, width, height)

    def _draw_ages(self, width: int, height: int) -> list[Line]:
        if self.found is None:
            return []
        if self.found.review.shortfall:
            return sentences.not_enough_for_ages(self.found.review.unit, width)
        return plots.by_age(self.found.review.by_age, width)
