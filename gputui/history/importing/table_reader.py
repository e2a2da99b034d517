"""What the readers of each kind of file have in common."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Literal, TypeVar

from gputui.core import hostlist
from gputui.core.errors import InputError
from gputui.core.model import Component
from gputui.core.tables.cells import CellError, is_blank
from gputui.core.tables.dates import ZONE_IN_HEADER, Dates, Order, order_in, zone_named
from gputui.core.tables.headers import Synonyms, folded, listed, which_of
from gputui.core.tables.table import Table
from gputui.core.text import DAY_S, clean
from gputui.history.importing.names import Spellings

T = TypeVar("T")
Kind = Literal["failures", "inventory", "kernel-log"]

NODE = (
    *("host", "hostname", "node name", "node id", "host id", "server", "server name", "machine"),
    *("nodes", "knoten", "rechner", "nœud", "noeud", "serveur", "nodo", "servidor"),
    *("节点", "主机", "主机名", "ノード", "노드"),
)
SERIAL = (
    *("serial number", "serial no", "serial num", "sn", "gpu serial", "gpu serial number"),
    *("gpu sn", "part serial", "component serial", "seriennummer", "numéro de série"),
    *("número de serie", "序列号", "シリアル番号"),
)
BATCH = (
    "lot",
    "batch id",
    "batch number",
    "batch no",
    "lot number",
    "lot no",
    "tranche",
    "shipment",
    "charge",
    "lote",
    "批次",
)
RACK = ("rack id", "rack name", "rack no", "cabinet", "cage", "hall", "site", "location")
_BETWEEN_NODES = re.compile(r" and | ?[;/&+] ?| ")
#: As in "gpu01 gpu02". The names must begin alike, unlike those in "rack1/u12".
_SEVERAL = re.compile(rf"([^\W\d]+-?)\d+(?:(?:{_BETWEEN_NODES.pattern})\1\d+)+")
# Asset databases write the last day of 9999 for "no end".
_NOT_YET = re.compile(
    r"open|ongoing|present|current|now|tbd|unknown|9999-12-31.*|(?:31.12|12.31).9999.*", re.I
)


@dataclass(frozen=True)
class Hints:
    """The flags that say how to read a file."""

    kind: Kind | None = None
    mapped: Mapping[str, str] = field(default_factory=dict)
    order: Order | None = None
    zone: tzinfo = UTC
    sheet: str | None = None
    node: str | None = None
    year: int | None = None
    encoding: str | None = None
    component: Component | None = None


def mapping_of(pairs: Sequence[str]) -> dict[str, str]:
    """From each --map."""
    mapped: dict[str, str] = {}
    for pair in pairs:
        column, _, header = (part.strip() for part in pair.partition("="))
        if not (column and header):
            raise InputError(f"--map is {clean(pair, 40)!r}. Write COLUMN=HEADER, as node=Asset.")
        if mapped.setdefault(column.lower(), header) != header:
            raise InputError(f"--map names {clean(column, 40)!r} twice. Give it one header.")
    return mapped


class TableReader:
    """Reads a table row by row, and names the row and column of whatever is wrong."""

    def __init__(
        self,
        table: Table,
        places: dict[str, int],
        date_columns: Sequence[str],
        hints: Hints,
        spellings: Mapping[str, Spellings],
    ) -> None:
        self.table, self.places, self._spellings = table, places, spellings
        dated = [places[name] for name in date_columns if name in places]
        self._given_order = hints.order or next(
            filter(None, (order_in(table.header[at]) for at in dated)), None
        )
        self.dates = Dates(
            hints.zone,
            self._given_order,
            lambda: (row[at] for _, row in table.rows() for at in dated),
        )
        self._zone, self._mapped = hints.zone, hints.mapped
        self._zones = {name: self._zone_of(places[name]) for name in date_columns if name in places}
        self.row = 0
        self.cells: list[str] = []

    def _zone_of(self, at: int) -> tzinfo:
        """`Time (CET)` gives its column a zone. A name of several zones needs --timezone."""
        header = self.table.header[at]
        if (named := ZONE_IN_HEADER.search(header)) is None:
            return self._zone
        name = named[1].replace(" ", "")
        seasons = (datetime(2026, month, 1) for month in (1, 7))
        if name.upper() in map(self._zone.tzname, seasons):
            return self._zone
        if (zone := zone_named(name)) is None:
            raise InputError(
                f"{self.table.name}: {clean(header, 40)!r} has an unknown or ambiguous time zone. "
                "Name it, as in --timezone Asia/Shanghai."
            )
        return zone

    def refuse_rivals(self, column: str, synonyms: Synonyms, *alike: str) -> None:
        """Asks if another header could be this column too, and its cells differ."""
        header, at = self.table.header, self.places.get(column)
        if at is None or column in self._mapped or folded(header[at]) == column:
            return
        words = {folded(word) for name in (column, *alike) for word in (name, *synonyms[name])}
        unused = set(range(len(header))) - set(self.places.values())
        rivals = [other for other in sorted(unused) if folded(header[other]) in words]
        for _, cells in self.table.rows() if rivals else ():
            if any(
                cells[other] != cells[at] and re.search(r"\d", cells[other]) for other in rivals
            ):
                choices = [(column, place) for place in sorted([at, *rivals])]
                raise InputError(f"{self.table.name}: {which_of(f'the {column}', header, choices)}")

    def leave_out(self, reason: str) -> None:
        self.table.leave_out(self.row, self.cells, reason)

    def date_notes(self) -> list[str]:
        if self.dates.order and not self._given_order:
            return [f"Dates were read as {self.dates.order}, because some fit no other order."]
        return []

    def date(self, column: str, reader: Callable[[str], float] | None = None) -> float:
        """In the zone of its row or its header, unless the cell has its own."""
        self.dates.zone = self._zones.get(column, self._zone)
        if "timezone" in self.places and not is_blank(name := self.cell("timezone")):
            if (zone := zone_named(name)) is None:
                raise self.fault(
                    "timezone",
                    "is an unknown or ambiguous time zone. Write it as Asia/Shanghai, or give "
                    "--map timezone=none and --timezone.",
                )
            self.dates.zone = zone
        return self.read(column, reader or self.dates.read)

    def require(self, *names: str, otherwise: str = "") -> None:
        """Any one of these columns."""
        if self.places.keys().isdisjoint(names):
            raise InputError(
                f"{self.table.name} has no column for {' or '.join(names)}. "
                f"{listed(self.table.header)} Say which it is with "
                f"--map {names[0]}=HEADER{otherwise}."
            )

    def each_row(self) -> Iterator[None]:
        for self.row, self.cells in self.table.rows():  # noqa: B020
            yield

    def cell(self, column: str) -> str:
        return self.cells[self.places[column]] if column in self.places else ""

    def read(self, column: str, reader: Callable[[str], T]) -> T:
        try:
            return reader(self.cell(column))
        except CellError as error:
            raise self.table.fault(self.row, self.places[column], error) from None

    def fault(self, column: str, why: str) -> InputError:
        return self.table.fault(self.row, self.places[column], CellError(self.cell(column), why))

    def name(self, column: str) -> str:
        return self.read(column, self._spellings[column].read) if column in self.places else ""

    def nodes(self, column: str = "node") -> list[str]:
        """A range such as gpu[01-04] is each of its nodes."""
        node = self.read(column, self._spellings["node"].read) if column in self.places else ""
        if not node.isalnum() and _SEVERAL.fullmatch(node):
            node = _BETWEEN_NODES.sub(",", node)
        if "[" in node or "," in node:
            with contextlib.suppress(InputError):
                return [self._spellings["node"].read(name) for name in hostlist.expand(node)]
        return [node]

    def date_if_any(self, column: str) -> float | None:
        cell = self.cell(column)
        if is_blank(cell) or _NOT_YET.fullmatch(cell):
            return None
        return self.date(column)

    def end(self, started_at: float) -> float | None:
        ended_at = self.date_if_any("end")
        if ended_at is None or ended_at >= started_at:
            return ended_at
        if ended_at + DAY_S > started_at and ":" not in self.cell("end").removesuffix("00:00:00"):
            return started_at  # a bare date, and the same day
        raise self.fault("end", "is before the row's start. Check both dates.")
