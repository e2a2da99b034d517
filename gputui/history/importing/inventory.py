"""An inventory's rows as service periods."""

import itertools
import re
from collections.abc import Iterable, Mapping

from gputui.core.errors import InputError
from gputui.core.history_records import ServicePeriod
from gputui.core.tables.cells import is_blank, text_of
from gputui.core.tables.headers import Synonyms, folded, locate
from gputui.core.tables.table import Table
from gputui.core.text import DAY_S
from gputui.history.importing.names import Spellings
from gputui.history.importing.table_reader import BATCH, NODE, RACK, SERIAL, Hints, TableReader

MAX_SERVICE_PERIODS = 250_000
_GONE = re.compile(r"retired|removed|returned|rma|scrapped|decommissioned|failed|spare", re.I)


def _dated(*words: str) -> tuple[str, ...]:
    forms = ("{}", "{} date", "{} at", "{} on", "{} time", "date {}")
    return tuple(form.format(word) for word in words for form in forms)


COLUMNS: Synonyms = {
    "serial": SERIAL,
    "node": NODE,
    "start": _dated(
        *("in service", "in service from", "in service since", "in service start", "service start"),
        *("start", "started", "from", "since", "installed", "install", "installation", "insert"),
        *("commissioned", "deployed", "inserted", "valid from", "first seen", "begin"),
        *("service from", "service since", "entered service", "inbetriebnahme", "einbau"),
        *("mise en service", "上线时间", "上线日期"),
    ),
    "end": _dated(
        *("out of service", "in service until", "in service to", "in service end", "service end"),
        *("end", "ended", "until", "to", "removed", "remove", "removal", "retired", "out service"),
        *("decommissioned", "valid to", "valid until", "last seen", "service to"),
        *("service until", "left service", "ausbau", "下线时间", "下线日期"),
    ),
    "batch": BATCH,
    "rack": RACK,
    "slot": ("gpu slot", "gpu index", "position", "bay", "socket"),
    "model": ("gpu model", "product", "product name"),
    "part_number": ("part no", "pn", "mpn", "sku"),
    "delivered": _dated("delivered", "delivery", "received"),
    "warranty_end": _dated(
        *("warranty end", "warranty ends", "warranty until", "warranty expiry"),
        *("warranty expires", "warranty expiration"),
    ),
}


class InventoryList(TableReader):
    def __init__(self, table: Table, hints: Hints, spellings: Mapping[str, Spellings]) -> None:
        places = locate(table.header, COLUMNS, hints.mapped)
        dated = ("start", "end", "delivered", "warranty_end")
        super().__init__(table, places, dated, hints, spellings)
        self.require("serial", "node")
        self.require("start")
        self.refuse_rivals("start", COLUMNS)
        self.refuse_rivals("end", COLUMNS)
        self.repeated = 0
        #: The rows that call a part retired or the like, and give no end.
        self.gone_without_end: set[int] = set()
        self._statuses = [
            at for at, h in enumerate(table.header) if folded(h) in ("status", "state")
        ]

    def stays(self) -> list[ServicePeriod]:
        """Without duplicates."""
        found: dict[tuple[str, str, float], tuple[int, ServicePeriod]] = {}
        for period in (self._period(node) for _ in self.each_row() for node in self.nodes()):
            row, first = found.setdefault(period[:3], (self.row, period))
            if first != period:
                raise self.fault(
                    "serial" if period.serial else "node",
                    f"is also in row {row}, with the same start but other details. "
                    "Keep one row, or give each part its serial.",
                )
            self.repeated += first is not period
            if len(found) > MAX_SERVICE_PERIODS:
                raise InputError(
                    f"{self.table.name} has over {MAX_SERVICE_PERIODS:,} rows. Split it."
                )
        return [period for _, period in found.values()]

    def _period(self, node: str) -> ServicePeriod:
        serial = self.name("serial")
        if not (serial or node):
            column = "serial" if "serial" in self.places else "node"
            raise self.fault(column, "Name the part or the node, or remove the row.")
        started_at = self.date("start")
        ended_at = self.end(started_at)
        if ended_at is None and any(_GONE.match(self.cells[at]) for at in self._statuses):
            self.gone_without_end.add(self.row)
        return ServicePeriod(
            serial,
            node,
            started_at,
            ended_at,
            self.name("batch"),
            self.name("rack"),
            self._text("slot"),
            self._text("model"),
            self._text("part_number"),
            self.date_if_any("delivered"),
            self.date_if_any("warranty_end"),
        )

    def _text(self, column: str) -> str:
        cell = self.cell(column)
        return "" if is_blank(cell) else text_of(cell)


def in_two_places(stays: Iterable[ServicePeriod]) -> list[str]:
    """The serials whose service periods overlap by more than a day's rounding."""
    ordered = sorted(
        (period for period in stays if period.serial), key=lambda s: (s.serial, s.started_at)
    )
    return sorted(
        {
            old.serial
            for old, new in itertools.pairwise(ordered)
            if old.serial == new.serial and old.until - new.started_at > DAY_S
        }
    )


# Released names.
MAX_STAYS = MAX_SERVICE_PERIODS
