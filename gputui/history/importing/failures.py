"""A failure log's rows as faults."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gputui.core.errors import InputError
from gputui.core.history_records import NewFault
from gputui.core.model import Component, Severity
from gputui.core.tables.cells import CellError, is_blank, text_of
from gputui.core.tables.headers import Synonyms, folded, locate, which_of
from gputui.core.tables.table import Table
from gputui.core.text import DAY_S
from gputui.history.importing.components import component_called
from gputui.history.importing.names import Spellings
from gputui.history.importing.table_reader import BATCH, NODE, RACK, SERIAL, Hints, TableReader

_BEGAN = ("failed", "occurred", "detected", "reported", "opened", "created", "logged")
_ENDED = ("resolved", "repaired", "fixed", "closed")

COLUMNS: Synonyms = {
    "time": (
        *("timestamp", "datetime", "start", "start time", "started", "started at", "failed at"),
        *("failure time", "fault time", "event time", "occurred", "occurred at", "detected"),
        *("detected at", "opened", "opened at", "created", "created at", "reported", "when", "ts"),
        *("reported at", "time reported", "time of failure", "failed", "logged", "down since"),
        *("zeit", "uhrzeit", "zeitpunkt", "beginn", "heure", "début", "hora", "时间", "故障时间"),
        *("日時", "発生日時"),
    ),
    "date": (
        *("failure date", "fault date", "event date", "start date", "failed on", "day"),
        *("incident date", "date of failure", "report date", "datum", "fecha", "日期", "日付"),
        *(form.format(word) for word in _BEGAN for form in ("date {}", "{} date", "{} on")),
    ),
    "timezone": ("tz",),
    "node": NODE,
    "component": (
        *("component type", "failed component", "failed part", "part", "part type", "subsystem"),
        *("category", "class", "failure type", "fault type", "type", "device", "hardware"),
        *("components", "komponente", "bauteil", "composant", "componente", "部件", "组件", "部品"),
    ),
    "end": (
        *("end time", "end date", "ended", "ended at", "resolved", "resolved at", "repaired"),
        *("repaired at", "fixed", "fixed at", "closed", "closed at", "recovered", "until"),
        *(form.format(word) for word in _ENDED for form in ("date {}", "{} date", "{} on")),
        *(form.format(word) for word in _ENDED for form in ("time {}", "{} time")),
        *("ende", "behoben", "fin", "结束时间", "恢复时间"),
    ),
    "serial": SERIAL,
    "batch": BATCH,
    "rack": RACK,
    "detail": (
        *("details", "description", "desc", "summary", "message", "msg", "error", "symptom"),
        *("reason", "cause", "notes", "note", "comment", "comments"),
        *("beschreibung", "fehler", "descripción", "描述", "内容"),
    ),
}
# The columns by which `history list --csv` and `history list --json` are known.
_OUR_CSV = {"incident", "source", "rule", "severity", "evidence", "notes"}
_OUR_JSON = {"id", "started_at", "open", "dismissed", "faults", "notes"}
_CLOCK_ALONE = re.compile(r"\d\d?(?::\d\d(?!.*\d{4}$)| ?[ap]\.?m\b)", re.IGNORECASE)
_STATUS = ("status", "state", "resolution")
_NO_FAILURE = re.compile(
    r"cancell?ed|void|duplicate|invalid|false (?:alarm|positive)|storniert", re.IGNORECASE
)
_MOST_UNKNOWN_WORDS = 1000


def _has_clocks(table: Table, at: int | None) -> bool:
    """Whether this column holds times of day, which need a date column."""
    cells = () if at is None else (row[at] for _, row in table.rows())
    return _CLOCK_ALONE.match(next(filter(None, cells), "")) is not None


def _split_end(table: Table, places: Mapping[str, int], is_mapped: bool) -> dict[str, int]:
    """The places of `end` and `end date`, where one column has the time of day and one the date."""
    if "end" not in places:
        return {}
    words = {folded(word) for word in ("end", *COLUMNS["end"])}
    others = [
        at
        for at, header in enumerate(table.header)
        if folded(header) in words and at not in places.values()
    ]
    clocks = [at for at in (places["end"], *others) if _has_clocks(table, at)]
    if len(others) != 1 or len(clocks) != 1 or (is_mapped and clocks != [places["end"]]):
        return {}
    [date] = {places["end"], *others} - set(clocks)
    return {"end": clocks[0], "end date": date}


class FailureLog(TableReader):
    def __init__(self, table: Table, hints: Hints, spellings: Mapping[str, Spellings]) -> None:
        places = locate(table.header, COLUMNS, hints.mapped)
        is_whole = not _has_clocks(table, places.get("time"))
        if "time" in hints.mapped and "date" not in hints.mapped and is_whole:
            places.pop("date", None)
        if hints.component:
            places.pop("component", None)
        if "date" in hints.mapped and "time" not in hints.mapped and is_whole:
            places.pop("time", None)
        if "time" not in places and "date" in places:
            places = {"time": places.pop("date"), **places}
        places |= _split_end(table, places, "end" in hints.mapped)
        super().__init__(table, places, ("time", "date", "end", "end date"), hints, spellings)
        self.require("time")
        self.require("node")
        if not hints.component:
            self.require("component", otherwise=", or give all rows one with --component NAME")
        if "date" not in hints.mapped:
            self.refuse_rivals("time", COLUMNS, "date")
        self.refuse_rivals("end", COLUMNS)
        self._component = hints.component
        self._statuses = [at for at, header in enumerate(table.header) if folded(header) in _STATUS]
        headers = set(table.header)
        self._our_csv, self._our_json = headers >= _OUR_CSV, headers >= _OUR_JSON
        self.is_our_export = self._our_csv or self._our_json
        self.unknown_components: Counter[str] = Counter()
        self._others = [
            (at, text_of(header))
            for at, header in enumerate(table.header)
            if header and at not in places.values()
        ]

    def faults(self) -> Iterator[NewFault]:
        for _ in self.each_row():
            if self._statuses and any(
                _NO_FAILURE.fullmatch(self.cells[at]) for at in self._statuses
            ):
                self.leave_out("cancelled, duplicates or false alarms")
                continue
            nodes = self.nodes()
            fault = self._fault(nodes[0])
            if self._our_json:
                yield from self._exported_faults(fault)
                continue
            yield self._as_exported(fault) if self._our_csv else fault
            for node in nodes[1:]:
                yield fault._replace(node=node)

    def _fault(self, node: str) -> NewFault:
        if not node:
            raise self.fault("node", "Name the node, or remove the row.")
        started_at = self.date("time", self._time)
        word, detail = text_of(self.cell("component")), text_of(self.cell("detail"))
        if not (word or self._component):
            raise self.fault("component", "Say what failed, or write other.")
        if is_blank(detail):
            detail = ""
        if (component := self._component or component_called(word)) is None:
            component, detail = Component.OTHER, f"{word}: {detail}" if detail else word
            if (
                word in self.unknown_components
                or len(self.unknown_components) < _MOST_UNKNOWN_WORDS
            ):
                self.unknown_components[word] += 1
        cells = self.cells
        return NewFault(
            node,
            component,
            started_at,
            self.end(started_at),
            self.name("serial"),
            self.name("batch"),
            self.name("rack"),
            detail,
            tuple([f"{header}: {text_of(cells[at])}" for at, header in self._others if cells[at]]),
        )

    def _time(self, cell: str) -> float:
        if "date" in self.places and (not cell or _CLOCK_ALONE.match(cell)):
            cell = f"{self.cell('date').removesuffix('T00:00:00')} {cell}".strip()
        elif "date" in self.places and "time" not in self._mapped:
            self._refuse_another_day(at := self.dates.read(cell))
            return at
        return self.dates.read(cell)

    def date_if_any(self, column: str) -> float | None:
        """An end that is a time of day is on its `end date`, or else on the day of the start."""
        if column != "end":
            return super().date_if_any(column)
        if "end date" in self.places and is_blank(self.cell("end")):
            return super().date_if_any("end date")
        if not _CLOCK_ALONE.match(self.cell("end")):
            return super().date_if_any("end")
        day = (self.cell("end date") or self.cell("date")).removesuffix("T00:00:00")
        return self.date("end", lambda clock: self.dates.read(f"{day} {clock}".strip()))

    def _refuse_another_day(self, at: float) -> None:
        day = self.date_if_any("date")
        if day is not None and not -DAY_S / 2 <= at - day < DAY_S * 1.5:
            choices = [("time", self.places[column]) for column in ("date", "time")]
            question = which_of("the time", self.table.header, choices)
            raise InputError(f"{self.table.name}, row {self.row}: {question}")

    def _as_exported(self, fault: NewFault) -> NewFault:
        row = dict(zip(self.table.header, map(text_of, self.cells), strict=True))
        lines = (*row["evidence"].split(" | "), *row["notes"].split(" | "))
        return fault._replace(
            rule=row["rule"],
            severity=Severity.WARNING if row["severity"] == "warning" else Severity.CRITICAL,
            evidence=tuple(filter(None, lines)),
        )

    def _exported_faults(self, incident: NewFault) -> list[NewFault]:
        def fault(each: dict[str, Any]) -> NewFault:
            names = ("serial", "summary", "rule", "part")
            serial, summary, rule, part = (text_of(each[name] or "") for name in names)
            return incident._replace(
                component=Component(each["component"]),
                severity=Severity(each["severity"]),
                started_at=self.dates.read(each["started_at"]),
                ended_at=self.dates.read(each["ended_at"]) if each["ended_at"] else None,
                evidence=tuple(map(text_of, each["evidence"])),
                serial=serial,
                summary=summary,
                rule=rule,
                part=part,
            )

        column = self.table.header.index("faults")
        try:
            return [fault(each) for each in json.loads(self.cells[column])]
        except (ValueError, LookupError, TypeError, AttributeError, CellError):
            why = "it is not as gputui wrote it. Export it again."
            raise self.table.fault(self.row, column, why) from None
