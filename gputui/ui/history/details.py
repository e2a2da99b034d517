"""Drilling down: some incidents and their parts, then one part, then one incident's raw lines."""

from typing import ClassVar, NamedTuple

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll

from gputui.core.history_records import Incident, Scope
from gputui.core.model import KernelEvent
from gputui.core.text import counted
from gputui.history import wording
from gputui.history.groups import Group
from gputui.history.parts import PartHistory, part_history
from gputui.monitoring.monitor import Monitor
from gputui.ui.history import forms, sentences, tables
from gputui.ui.history.base import AMEND_BINDINGS, LAST_BINDINGS, ReadingScreen
from gputui.ui.history.loader import Extract, HistoryLoader, dismissed, extract
from gputui.ui.history.pane import Pane
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line
from gputui.ui.widgets.table import Moved, Opened

_FIRST_READ = 300
_MOST_READ = 20_000
_SIDE_BY_SIDE_FROM = 140


def _incident_pane(empty: str) -> Pane[Incident]:
    return Pane("incidents", "Incidents", lambda each: each.lead.id, tables.incidents, empty)


class IncidentsScreen(ReadingScreen[Extract]):
    """The incidents in a scope. With no scope, the dismissed ones."""

    AUTO_FOCUS = "#incidents Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", tooltip="Open the part or the incident"),
        Binding("tab,shift+tab,left,right", "pane", "pane", tooltip="Parts or incidents"),
        *AMEND_BINDINGS,
        *LAST_BINDINGS,
    ]

    def __init__(
        self,
        monitor: Monitor,
        reader: HistoryLoader,
        trail: str,
        scope: Scope | None,
        *,
        parts_first: bool = False,
    ) -> None:
        super().__init__(monitor, reader, trail)
        self._scope, self._parts_first, self._most = scope, parts_first, _FIRST_READ
        self._parts: Pane[Group] = Pane("parts", "Parts", lambda part: part.key, self._part_sheet)
        self._incidents = _incident_pane("No incident is on record.")
        self._parts.display = self._incidents.visible = False

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield self.title_line()
        yield Container(self._parts, self._incidents, id="extract")
        yield self.bottom()

    def read(self) -> Extract:
        if self._scope is not None:
            return extract(self.reader, self._scope, self._most)
        return dismissed(self.reader, self._most)

    def show(self, found: Extract) -> None:
        self._parts.display, self._incidents.visible = bool(found.parts), True
        self._parts.show(list(found.parts))
        self._incidents.show(found.incidents)
        cut = f": the newest {len(found.incidents):,}" * (found.total > len(found.incidents))
        self._incidents.retitle(f"Incidents{cut}")
        if self._parts_first and found.parts:
            self.set_focus(self._parts.table)
        elif not (found.parts and self.focused):
            self.set_focus(self._incidents.table)
        self._parts_first = False

    def tally(self, found: Extract) -> str:
        total = counted(found.total, "incident")
        if found.rate is None:
            return total
        return f"{total} · {wording.interval(found.rate)} per 1,000 {found.unit}-days"

    def incident(self) -> Incident | None:
        return None if self.focused is self._parts.table else self._incidents.listing.current

    def place(self) -> tuple[str, str]:
        nodes = self._scope.nodes if self._scope else None
        return min(nodes) if nodes and len(nodes) == 1 else "", ""

    def subject(self) -> forms.Subject | None:
        part = self._parts.listing.current if self.focused is self._parts.table else None
        return forms.Subject(part.key) if part else super().subject()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._parts.display if action == "pane" else super().check_action(action, parameters)

    def on_resize(self) -> None:
        self.set_class(self.app.size.width >= _SIDE_BY_SIDE_FROM, "-wide")

    def action_pane(self) -> None:
        self.focus_next()
        self.redraw()

    @on(Opened)
    def action_open(self) -> None:
        monitor, reader, trail = self.monitor, self.reader, self.trail
        if self.focused is self._parts.table:
            if part := self._parts.listing.hold():
                self.descend(lambda: PartScreen(monitor, reader, trail, part.key))
        elif incident := self._incidents.listing.hold():
            self.descend(lambda: IncidentScreen(monitor, reader, trail, incident))

    @on(Moved)
    def _read_on_at_the_end(self) -> None:
        read = len(self._incidents.listing.rows)
        at_the_end = self._incidents.listing.cursor == read - 1
        if at_the_end and read == self._most < _MOST_READ:
            self._most = min(_MOST_READ, 4 * read)
            self.reread()

    def _part_sheet(self, rows: list[Group], width: int) -> tables.Sheet:
        assert self.found is not None  # the rows came from it
        return tables.parts(rows, self.found.calendar, width)


class PartScreen(ReadingScreen[PartHistory]):
    AUTO_FOCUS = "Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", tooltip="Open the incident"),
        *AMEND_BINDINGS,
        *LAST_BINDINGS,
    ]

    def __init__(self, monitor: Monitor, reader: HistoryLoader, trail: str, serial: str) -> None:
        super().__init__(monitor, reader, f"{trail} › {serial}")
        self._serial = serial
        self._incidents = _incident_pane("No incident is on record.")

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield self.title_line()
        yield Canvas(self._draw_verdict, id="points-to", title="Is the part or its host to blame?")
        yield Canvas(self._draw_locations, id="travels", title="Where it was installed")
        yield self._incidents
        yield self.bottom()

    def read(self) -> PartHistory:
        queries = self.reader.archive()
        if self._serial not in queries.serials():  # its last incident has just been reassigned
            return part_history(self._serial, [], [])
        return queries.part(self._serial)

    def show(self, found: PartHistory) -> None:
        listed = [*found.incidents, *found.others_in_its_slots]
        self._incidents.show(sorted(listed, key=lambda incident: -incident.started_at))
        others = len(found.others_in_its_slots)
        beside = f", with {others} of other parts in its slot" if others else ""
        self._incidents.retitle(f"Incidents{beside}")

    def tally(self, found: PartHistory) -> str:
        return counted(len(found.incidents), "incident")

    def incident(self) -> Incident | None:
        return self._incidents.listing.current

    def place(self) -> tuple[str, str]:
        periods = self.found.stays if self.found else []
        return periods[-1].node if periods else "", self._serial

    def subject(self) -> forms.Subject:
        return forms.Subject(self._serial)

    @on(Opened)
    def action_open(self) -> None:
        if incident := self._incidents.listing.hold():
            self.descend(lambda: IncidentScreen(self.monitor, self.reader, self.trail, incident))

    def _draw_verdict(self, width: int, height: int) -> list[Line]:
        return sentences.part_verdict(self.found, width) if self.found else []

    def _draw_locations(self, width: int, height: int) -> list[Line]:
        most = max(2, self.app.size.height // 4)
        return sentences.travels(self.found, width, most) if self.found else []


class _Detail(NamedTuple):
    incident: Incident
    kernel_lines: list[KernelEvent]


class IncidentScreen(ReadingScreen[_Detail]):
    AUTO_FOCUS = "VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "replay", "replay", tooltip="Replay the node as it was then"),
        Binding("H,p", "part", "part history", tooltip="History of the part"),
        *AMEND_BINDINGS,
        *LAST_BINDINGS,
        Binding("j", "scroll(1)", show=False),
        Binding("k", "scroll(-1)", show=False),
    ]

    def __init__(
        self, monitor: Monitor, reader: HistoryLoader, trail: str, incident: Incident
    ) -> None:
        super().__init__(monitor, reader, f"{trail} › incident {incident.lead.id}")
        self._detail = _Detail(incident, [])

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield self.title_line()
        yield Canvas(lambda width, _: sentences.incident_facts(self.incident(), width), id="facts")
        with VerticalScroll(id="evidence", classes="pane") as scroll:
            scroll.border_title = "Evidence"
            yield Canvas(lambda width, _: sentences.evidence(*self._detail, width), id="raw")
        yield self.bottom()

    def read(self) -> _Detail:
        queries = self.reader.archive()
        incident = queries.incident(self.incident().lead.id)
        return _Detail(incident, queries.kernel_lines(incident))

    def show(self, found: _Detail) -> None:
        self._detail = found

    def tally(self, found: _Detail) -> str:
        return counted(len(found.incident.faults), "fault")

    def incident(self) -> Incident:
        return self._detail.incident

    def place(self) -> tuple[str, str]:
        return self.incident().lead.node, self.incident().lead.serial

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "part":
            return bool(self.incident().lead.serial)
        return super().check_action(action, parameters)

    def action_scroll(self, rows: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=rows, animate=False)

    def action_replay(self) -> None:
        from gputui.ui.node.replay_screen import ReplayScreen

        lead = self.incident().lead
        self.descend(lambda: ReplayScreen(self.monitor.site, lead.node, lead.started_at))

    def action_part(self) -> None:
        serial = self.incident().lead.serial
        self.descend(lambda: PartScreen(self.monitor, self.reader, "History", serial))


def node_history(monitor: Monitor, node: str) -> IncidentsScreen:
    scope = Scope(nodes=frozenset([node]))
    return IncidentsScreen(monitor, HistoryLoader(monitor.site), f"History › {node}", scope)
