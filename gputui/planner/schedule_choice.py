"""Which of a schedule's columns to read. Where two could be, and they differ, it asks."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from gputui.core.errors import InputError
from gputui.core.tables import headers
from gputui.core.tables.cells import is_blank, number_of
from gputui.core.tables.headers import NO_HEADER, map_flag, which_of
from gputui.core.text import clean
from gputui.planner import schedule_cells, schedule_columns
from gputui.planner.schedule_columns import COLUMNS, COUNTS, LATER_STAGES, WHEN

#: A week from the start, a day, or None for a cell that gives neither.
When = float | date | None

_MOST_GPUS_A_NODE = 16
_LEAST_PRICE = 1000
_MOST_LIKELY_SPEED = 20
_MOST_WEEKS_AFTER_DELIVERY = 26
_NOT_ONE_GPU = re.compile(
    rf"\b(?:{schedule_cells.NODE_WORDS}|nvl\d+|[48] ?(?:x|-?gpus?)"
    r"|switch(?:es)?|cables?|optics?)\b",
    re.IGNORECASE,
)


class Choice(NamedTuple):
    #: Of all the columns that are read, by their names in COLUMNS.
    places: dict[str, int]
    #: A row's week or date is in the first of these that it fills.
    when: list[int]
    #: The name of the column that gives the count.
    counted: str
    #: A row's count is in the first of these that it fills.
    counts: list[int]


class Chooser:
    def __init__(
        self,
        name: str,
        header: Sequence[str],
        rows: Sequence[Sequence[str]],
        mapped: Mapping[str, str],
    ) -> None:
        headers.check_names(mapped, COLUMNS)
        self._name, self._header, self._rows = name, header, rows
        self._mapped = {
            column: self._named(column, wanted)
            for column, wanted in mapped.items()
            if wanted.lower() != NO_HEADER
        }
        taken = {at for places in self._mapped.values() for at in places}
        self._could_be: defaultdict[str, list[int]] = defaultdict(list, self._mapped)
        for at, cell in enumerate(header):
            found = None if at in taken else schedule_columns.role(cell, self._column(at))
            if found and found not in mapped:
                self._could_be[found].append(at)

    def could_be(self, *columns: str) -> list[int]:
        return [at for column in columns for at in self._could_be[column]]

    def choose(self, when_in: Callable[[int], list[When]], start: date, per_node: bool) -> Choice:
        """`when_in` reads a column. `per_node` says that a flag gives a node's GPUs."""
        when = self._when(when_in, start)
        count, at = self._count(per_node)
        kind = next(column for column in WHEN if when[0] in self._could_be[column])
        places = {kind: when[0], count: at}
        for column in (*COLUMNS, "cancelled"):
            if column not in (*WHEN, *COUNTS) and (found := self._could_be[column]):
                places[column] = self._one(column, found)
        if not any(map(schedule_columns.names_weeks, (self._header[at] for at in when))):
            places.pop("year", None)
        for stage in places.keys() & LATER_STAGES - self._mapped.keys():
            self._check_stage(stage, places[stage], when_in(when[0]))
        if "speed" in places and "speed" not in self._mapped:
            self._check_speed(places["speed"])
        return Choice(places, when, count, self._mapped.get(count, [at]))

    def _named(self, column: str, wanted: str) -> list[int]:
        whole = column not in (*WHEN, *COUNTS) or wanted in self._header
        parts = [wanted] if whole else [part.strip() for part in wanted.split(",")]
        return [headers.place_of(self._header, column, part) for part in parts]

    def _column(self, at: int) -> list[str]:
        return [row[at] for row in self._rows]

    def _numbers(self, at: int) -> list[int]:
        return [schedule_cells.rough_count(cell)[0] for cell in self._column(at)]

    def _has_units(self, at: int) -> bool:
        return all(unit or not n for n, unit in map(schedule_cells.rough_count, self._column(at)))

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._name}: {message}")

    def _candidates(self, columns: Sequence[str]) -> list[tuple[str, int]]:
        names = [column for column in columns if column in self._mapped] or columns
        found = [(column, at) for column in names for at in self._could_be[column]]
        if not found:
            raise InputError(
                f"{self._name} has no column for {' or '.join(columns[:2])}. "
                f"{headers.listed(self._header)} Say which it is with --map {columns[0]}=HEADER."
            )
        filled = [each for each in found if not all(map(is_blank, self._column(each[1])))]
        return filled or found[:1]

    def _when(self, when_in: Callable[[int], list[When]], start: date) -> list[int]:
        found = self._candidates(WHEN)
        if self._mapped.keys().isdisjoint(WHEN):
            found = [each for each in found if not self._numbers_the_rows(*each)] or found
        places = [at for _, at in found]
        if not found[1:] or not self._mapped.keys().isdisjoint(WHEN):
            return places
        try:
            columns = [when_in(at) for at in places]
        except InputError:
            raise self._which_date(found) from None
        rows = [[each for each in row if each is not None] for row in zip(*columns, strict=True)]
        if all(_agree(row[0], other, start) for row in rows for other in row[1:]):
            undecided = schedule_cells.UNDECIDED.fullmatch
            dated = (cells for cells, row in zip(self._rows, rows, strict=True) if row)
            if not any(undecided(cells[at]) for cells in dated for at in places):
                return places
        if all(_is_its_calendar_week(row) for row in rows):
            return [at for column, at in found if column == "date"]
        raise self._which_date(found)

    def _numbers_the_rows(self, column: str, at: int) -> bool:
        """As under "Delivery": 1, 2, 3."""
        return column == "date" and self._column(at) == [str(n + 1) for n in range(len(self._rows))]

    def _which_date(self, found: list[tuple[str, int]]) -> InputError:
        more = ""
        if any(is_blank(cell) for _, at in found for cell in self._column(at)):
            flag = map_flag("date", self._header, *(at for _, at in reversed(found)))
            more = f" To take the first that a row fills, give {flag}."
        return self._error(which_of("the date", self._header, found, more))

    def _count(self, per_node: bool) -> tuple[str, int]:
        found = self._candidates(COUNTS)
        if not self._mapped.keys().isdisjoint(COUNTS):
            return found[0]
        nodes = [each for each in found if each[0] == "nodes"]
        (column, at), *others = [each for each in found if each not in nodes] or nodes
        if not all(self._same_counts(at, o) or self._is_a_price(at, o[1]) for o in others):
            raise self._error(which_of("the count", self._header, [*found]))
        if column == "nodes":
            return column, at
        if nodes:
            return self._beside_nodes(column, at, nodes[0][1], per_node)
        if not schedule_columns.names_gpus(self._header[at]) and not self._has_units(at):
            self._check_unit(column, at, per_node)
        return column, at

    def _is_a_price(self, at: int, other: int) -> bool:
        pairs = zip(self._numbers(at), self._numbers(other), strict=True)
        is_total = headers.folded(self._header[other]) == "total"
        return is_total and all(theirs >= _LEAST_PRICE * count for count, theirs in pairs)

    def _same_counts(self, at: int, other: tuple[str, int]) -> bool:
        counts, theirs = self._numbers(at), self._numbers(other[1])
        if other[0] != "cumulative" and counts == theirs:
            return True
        steps = [now - before for before, now in zip([0, *theirs], theirs, strict=False)]
        return other[0] != "gpus" and counts == steps

    def _beside_nodes(self, column: str, at: int, nodes_at: int, per_node: bool) -> tuple[str, int]:
        counts, nodes = self._numbers(at), self._numbers(nodes_at)
        if max(counts, default=0) <= _MOST_GPUS_A_NODE and max(nodes, default=0) > 1:
            header = self._header
            raise self._error(
                f"{clean(header[at], 40)!r} could be the GPUs of a delivery or of one node. Say "
                f"which with {map_flag('gpus', header, at)}, or with "
                f"{map_flag('gpus_per_node', header, at)}."
            )
        ratios = {count / each for count, each in zip(counts, nodes, strict=True) if each}
        if ratios == {1} and not per_node:
            self._refuse_unit(column, at)
        if ratios == {1}:
            return "nodes", nodes_at
        # The same GPUs in each node show that a total is that of the row.
        return "gpus" if column == "total" and len(ratios) == 1 else column, at

    def _check_unit(self, column: str, at: int, per_node: bool) -> None:
        """A bare quantity is of whatever the row describes."""
        described = (cell for row in self._rows for cell in row if not cell[:1].isdigit())
        places = self.could_be("region", "owner", "name")
        elsewhere = {row[place] for row in self._rows for place in places}
        if (
            per_node
            or self._could_be["gpus_per_node"]
            or any(_NOT_ONE_GPU.search(cell) for cell in described if cell not in elsewhere)
        ):
            self._refuse_unit(column, at)

    def _refuse_unit(self, column: str, at: int) -> None:
        header = self._header
        each = "" if self._could_be["gpus_per_node"] else " --gpus-per-node 8"
        raise self._error(
            f"{clean(header[at], 40)!r} could count GPUs, nodes or other parts. Say which with "
            f"{map_flag(column, header, at)}, or with {map_flag('nodes', header, at)}{each}. "
            "--skip-row leaves out a row of other parts."
        )

    def _one(self, column: str, found: list[int]) -> int:
        matters = column in (*LATER_STAGES, "speed", "gpus_per_node")
        if matters and any(self._column(at) != self._column(found[0]) for at in found[1:]):
            raise self._error(which_of(column, self._header, [(column, at) for at in found]))
        return found[0]

    def _check_stage(self, stage: str, at: int, deliveries: list[When]) -> None:
        """A bare number under Power or HBM may be kilowatts or gigabytes."""
        if schedule_columns.names_weeks(self._header[at]):
            return
        for cell, delivery in zip(self._column(at), deliveries, strict=True):
            number = schedule_cells.week_of(cell) if number_of(cell) else None
            if number is not None and (
                isinstance(delivery, date) or number > (delivery or 0) + _MOST_WEEKS_AFTER_DELIVERY
            ):
                raise self._either(stage, at, f"has {cell}, which may not be a week")

    def _check_speed(self, at: int) -> None:
        may_be_kilograms = headers.folded(self._header[at]) == "weight"
        cells = (cell if may_be_kilograms else cell.replace(",", ".") for cell in self._column(at))
        if any((number_of(cell) or 0) > _MOST_LIKELY_SPEED for cell in cells):
            raise self._either("speed", at, "may not be its GPUs' relative speed")

    def _either(self, column: str, at: int, doubt: str) -> InputError:
        return self._error(
            f"{clean(self._header[at], 40)!r} {doubt}. Use it with "
            f"{map_flag(column, self._header, at)}, or leave it out with --map {column}=none."
        )


def _agree(one: float | date, other: float | date, start: date) -> bool:
    if isinstance(one, date) or not isinstance(other, date):
        return one == other
    return timedelta(0) <= other - (start + timedelta(weeks=one)) < timedelta(weeks=1)


def _is_its_calendar_week(row: Sequence[float | date]) -> bool:
    days = {each for each in row if isinstance(each, date)}
    weeks = {each for each in row if not isinstance(each, date)}
    return not row or (len(days) == 1 and weeks == {min(days).isocalendar().week})
