"""A vendor's delivery schedule as tranches."""

import contextlib
import itertools
import re
import time
from collections.abc import Collection, Mapping
from datetime import date
from typing import Any, NamedTuple

from gputui.core import config
from gputui.core.errors import InputError
from gputui.core.tables.cells import CellError, is_blank, text_of
from gputui.core.tables.headers import Row, folded, label, map_flag, vocabulary
from gputui.core.tables.reading import Reading, some
from gputui.core.tables.source import Source
from gputui.core.tables.table import TOTAL_WORDS, Table, read_table
from gputui.core.text import clean
from gputui.core.times import day_of
from gputui.history.importing.table_reader import Hints, TableReader
from gputui.planner import schedule_cells, schedule_columns
from gputui.planner.plan import DELIVERY
from gputui.planner.schedule_cells import CANCELLED, MOST_GPUS, MOST_WEEKS, UNDECIDED
from gputui.planner.schedule_choice import Chooser, When
from gputui.planner.schedule_columns import COLUMNS, COUNTS, LATER_STAGES, WHEN

MAX_TRANCHES = 2000
_LATE_FIRST_WEEK, _HALF_A_YEAR_OF_WEEKS, _WEEKS_A_YEAR = 20, 26, 53
_TOTAL = re.compile(rf"\b(?:{TOTAL_WORDS})\b", re.IGNORECASE)
_SAYS_CANCELLED = re.compile(rf"\W*(?:{CANCELLED})(?:\W*| *[-–:,(].*| (?:by|on) .*)", re.I)
_NAMED_CANCELLED = re.compile(rf".* [-–(] ?(?:{CANCELLED})\)?", re.IGNORECASE)
_IN_DOUBT = re.compile(
    rf"\b(?:{CANCELLED}|hold|tentative|option(?:al)?|unconfirmed|delayed|slip(?:s|ped)?|postponed"
    r"|moved|replace[sd]|returned|at risk|late|spares?|duplicate|totals?)\b",
    re.IGNORECASE,
)
_REMARK_WITH_DATE = re.compile(
    r"\b(?:now|to|until|expected|eta|revised)\b.*(?:20\d\d|\d/\d|week \d)", re.IGNORECASE
)
_GOING_AHEAD = re.compile(
    r"ok|open|on (?:track|time|order)|in (?:transit|production|progress)|confirmed|committed|firm"
    r"|planned|scheduled|ordered|shipped|delivered|received|accepted|installed|done|completed?",
    re.IGNORECASE,
)
_TICKED = re.compile(r"y|yes|x|true|1|ja|oui|✓|✔", re.IGNORECASE)


class Schedule(NamedTuple):
    tranches: list[config.Tranche]
    reading: Reading


class ScheduleHints(NamedTuple):
    """The flags that only a schedule has."""

    #: The first day of week 0, if it is set.
    start: date | None = None
    gpus_per_node: int | None = None
    decimal_comma: bool = False
    skipped_rows: Collection[int] = ()


def read_schedule(source: Source, hints: Hints) -> list[config.Tranche]:
    return schedule_of(source, hints, ScheduleHints()).tranches


def schedule_of(source: Source, hints: Hints, own: ScheduleHints) -> Schedule:
    words = vocabulary(COLUMNS, mapped=hints.mapped.values())
    table = read_table(source, words, hints.sheet, schedule_columns.resembles)
    if table is None:
        raise InputError(
            f"{source.name} has no header that names a week or a date, and GPUs. Add the line "
            "`week,gpus`, or say which header is which with --map week=HEADER --map gpus=HEADER."
        )
    return _ScheduleReader(table, hints, own).schedule()


class _ScheduleReader(TableReader):
    def __init__(self, table: Table, hints: Hints, own: ScheduleHints) -> None:
        self._hints, self._own = hints, own
        rows = list(itertools.islice(table.rows(), MAX_TRANCHES + 1))
        if len(rows) > MAX_TRANCHES:
            raise InputError(f"{table.name} has over {MAX_TRANCHES:,} rows. Merge some.")
        if not rows:
            raise InputError(f"{table.name} has no row under its header. Check the file.")
        if unknown := set(own.skipped_rows) - {number for number, _ in rows}:
            raise InputError(
                f"{table.name} has no delivery in row {min(unknown)}. Check --skip-row."
            )
        first_look = Chooser(table.name, table.header, [cells for _, cells in rows], hints.mapped)
        dated = first_look.could_be(*WHEN, *LATER_STAGES)
        super().__init__(table, {str(at): at for at in dated}, list(map(str, dated)), hints, {})
        self._rows = [row for row in rows if self._is_delivery(row, first_look)]
        if not self._rows:
            raise self._nothing_left()
        chooser = Chooser(
            table.name, table.header, [cells for _, cells in self._rows], hints.mapped
        )
        self._year_at = next(iter(chooser.could_be("year")), None)
        self._dates_only = chooser.could_be("date")
        start = own.start or day_of(time.time())
        self.places, self._when, self._count, self._counts = chooser.choose(
            self._when_in, start, own.gpus_per_node is not None
        )

    def _is_delivery(self, row: Row, columns: Chooser) -> bool:
        number, cells = row
        when = [cells[at] for at in columns.could_be(*WHEN)]
        counts = [cells[at] for at in columns.could_be(*COUNTS)]
        if number in self._own.skipped_rows:
            reason = "--skip-row"
        elif any(_TICKED.fullmatch(cells[at]) for at in columns.could_be("cancelled")) or any(
            _SAYS_CANCELLED.fullmatch(cell) or _NAMED_CANCELLED.fullmatch(cell) for cell in cells
        ):
            reason = "cancelled"
        elif any(map(_TOTAL.search, [*when, next(filter(None, cells))] if any(when) else cells)):
            reason = "totals or remarks"
            if not any(re.search(r"\d|sub", c, re.I) for c in cells if _TOTAL.search(c)):
                self.table.last_total = max(row, self.table.last_total or row)
        elif when and counts and not any(counts) and not any(when):
            reason = "no date and no count"
        else:
            return True
        self.table.leave_out(number, cells, reason)
        return False

    def _nothing_left(self) -> InputError:
        why = " ".join(each.sentence() for each in self.table.reading({}).rows_left_out)
        return InputError(f"{self.table.name} has no delivery. {why}")

    def schedule(self) -> Schedule:
        whens = list(zip(*map(self._when_in, self._when), strict=True))
        stages = {
            name: self._when_in(at) for name, at in self.places.items() if name in LATER_STAGES
        }
        found: dict[str, config.Tranche] = {}
        counts: list[int] = []
        for index, (self.row, self.cells) in enumerate(self._rows):  # noqa: B020
            so_far = sum(tranche.gpus or 0 for tranche in found.values())
            filled = [
                when
                for at, when in zip(self._when, whens[index], strict=True)
                if when is not None or UNDECIDED.fullmatch(self.cells[at])
            ]
            counts_at = (at for at in self._counts if not is_blank(self.cells[at]))
            self.places[self._count] = next(counts_at, self._counts[0])
            if UNDECIDED.fullmatch(self.cell(self._count)):
                self.leave_out("no count yet")
                continue
            count = self._gpus()
            if not filled and found and count == so_far:
                self.leave_out("totals or remarks")
                continue
            gpus = count - so_far * (self._count == "cumulative" and count > 0)
            if gpus < 0:
                raise self.fault(self._count, "is below the previous row's total. Sort the rows.")
            if gpus == 0:
                self.leave_out("no GPUs")
                continue
            if not filled:
                raise self._undated()
            counts.append(count)
            later = {
                name: column[index]
                for name, column in stages.items()
                if column[index] is not None or UNDECIDED.fullmatch(self.cell(name))
            }
            tranche = self._tranche(gpus, {DELIVERY: filled[0], **later}, found)
            found[tranche.name] = tranche
        if not found:
            raise self.fault(
                self._count, "is not a count of GPUs. Write a whole number, 1 or more."
            )
        self._check_total(counts)
        weeks = [when for row in whens for when in row if isinstance(when, float)]
        if weeks and min(weeks) >= _LATE_FIRST_WEEK and max(weeks) <= _WEEKS_A_YEAR:
            self.table.notes.append(
                "Weeks were counted from the plan's start. For weeks of the calendar, give --year."
            )
        return Schedule(list(found.values()), self._reading())

    def _reading(self) -> Reading:
        if self._count != "nodes":
            self.places.pop("gpus_per_node", None)
        header = self.table.header
        used = {name: [at] for name, at in self.places.items()}
        used |= {next(iter(used)): self._when, self._count: self._counts}
        reading = self.table.reading({str(at): at for places in used.values() for at in places})
        reading.columns = {
            name: ", else ".join(header[at] or label(header, at) for at in places)
            for name, places in used.items()
        }
        reading.notes += self.date_notes()
        return reading

    def _undated(self) -> InputError:
        why = f"Give a week or a date, write TBD, or give --skip-row {self.row}."
        if not self._hints.mapped.keys().isdisjoint(WHEN):
            why += " --map date=HEADER,OTHER takes the first that a row fills."
        return self.table.fault(self.row, self._when[0], f"it is empty. {why}")

    def _gpus(self) -> int:
        def count(cell: str) -> tuple[int, str | None]:
            return schedule_cells.count_of(cell, self._own.decimal_comma)

        if self.cell(self._count) in ("-", "–", "—"):
            return 0
        self._refuse_split_number()
        number, unit = self.read(self._count, count)
        if unit == "gpus" or (unit is None and self._count != "nodes"):
            gpus = number
        elif self.cell("gpus_per_node"):
            gpus = number * self.read("gpus_per_node", count)[0]
        elif self._own.gpus_per_node:
            gpus = number * self._own.gpus_per_node
        else:
            why = "counts nodes. Say how many GPUs each has, as in --gpus-per-node 8."
            raise self.fault(self._count, why)
        if gpus > MOST_GPUS:
            raise self.fault(self._count, f"makes over {MOST_GPUS:,} GPUs. Correct it.")
        return gpus

    def _refuse_split_number(self) -> None:
        """1,024 with no quotes is two cells, which a blank column after it has room for."""
        at = self.places[self._count]
        both = ",".join(self.cells[at : at + 2])
        if re.fullmatch(r"\d\d?,\d{3}", both) and self._count not in self._hints.mapped:
            others = [cells[at + 1] for number, cells in self._rows if number != self.row]
            if both[-3] == "0" or (others and not any(map(schedule_cells.is_count, others))):
                flag = map_flag(self._count, self.table.header, at)
                why = f"and the next cell could be {both}. Put quotes round that, or give {flag}."
                raise self.fault(self._count, why)

    def _check_total(self, counts: list[int]) -> None:
        at, header = self.places[self._count], self.table.header
        stated, row = None, 0
        if self.table.last_total and self._count in ("gpus", "total"):
            row, cells = self.table.last_total
            with contextlib.suppress(CellError):
                stated, _ = schedule_cells.count_of("".join(cells[at : at + 1]), True)
        rising = len(counts) > 1 and counts == sorted(counts) and counts[0] < counts[-1]
        unsure = stated == counts[-1] or (self._count == "total" and stated != sum(counts))
        if rising and unsure and self._hints.mapped.keys().isdisjoint(("gpus", "cumulative")):
            raise InputError(
                f"{self.table.name}: {clean(header[at], 40)!r} could be each delivery or a running "
                f"total. Say which with {map_flag('gpus', header, at)} or "
                f"{map_flag('cumulative', header, at)}."
            )
        if stated is not None and stated != sum(counts):
            self.table.notes.append(
                f"Row {row} gives a total of {stated:,}, but the rows that were read add up to "
                f"{sum(counts):,}."
            )

    def _tranche(
        self, gpus: int, stages: Mapping[str, When], taken: Mapping[str, config.Tranche]
    ) -> config.Tranche:
        name = self._text("name") or f"t{len(taken) + 1}"
        if name in taken and taken[name].gpus == gpus and self._names_one_delivery():
            why = (
                "is in an earlier row too, with the same count. If it is one delivery, give "
                "--skip-row with the row to leave out. If it is two, give --map name=none."
            )
            raise self.fault("name", why)
        self._note_doubts(name in taken, [stage for stage in stages if stages[stage] is None])
        keys: dict[str, dict[str, Any]] = {
            stage: {"due": when} if isinstance(when, date) else {"week": when}
            for stage, when in stages.items()
        }
        keys[DELIVERY]["owner"] = self._text("owner")
        return config.Tranche(
            name=f"{name} (row {self.row})" if name in taken else name,
            gpus=gpus,
            stages={stage: config.Stage(**due) for stage, due in keys.items()},
            model=self._text("model"),
            region=self._text("region"),
            speed=self.read("speed", schedule_cells.speed_of) if self._text("speed") else 1.0,
        )

    def _names_one_delivery(self) -> bool:
        """A phase may well have two deliveries of one size."""
        if not self._text("name"):
            return False
        return folded(self.table.header[self.places["name"]]) not in ("phase", "wave")

    def _note_doubts(self, same_name: bool, undated: list[str]) -> None:
        status = self._text("status")
        doubts = [
            f"says {clean(cell, 60)!r}"
            for cell in self.cells
            if _IN_DOUBT.search(cell)
            or _REMARK_WITH_DATE.search(cell)
            or (cell == status and not _GOING_AHEAD.fullmatch(cell))
        ]
        if same_name or any(row < self.row and cells == self.cells for row, cells in self._rows):
            doubts.append("repeats an earlier row or its name")
        if undated:
            self.table.notes.append(
                f"Row {self.row} has no date yet for {some(undated)}, so the finish leaves it out."
            )
        elif doubts:
            self.table.notes.append(
                f"Row {self.row} was counted, though it {' and '.join(doubts)}. "
                f"--skip-row {self.row} leaves it out."
            )

    def _text(self, column: str) -> str | None:
        cell = self.cell(column)
        return None if is_blank(cell) else text_of(cell) or None

    def _when_in(self, at: int) -> list[When]:
        """Any of the columns may hold weeks or dates."""
        found: list[When] = []
        year, last_week = self._hints.year, 0.0
        for row, cells in self._rows:
            cell = schedule_cells.plain(cells[at])
            own_year, week = schedule_cells.calendar_week_of(cell) or (None, None)
            is_calendar = week is not None
            number = week if is_calendar else schedule_cells.week_of(cell)
            if number is None:
                found.append(self._day(row, at, cell))
                continue
            new_year = last_week - number > _HALF_A_YEAR_OF_WEEKS and last_week <= _WEEKS_A_YEAR
            year, last_week = year and year + new_year, number
            if self._year_at is not None and re.fullmatch(r"20\d\d", cells[self._year_at]):
                year = int(cells[self._year_at])
            try:
                found.append(
                    self._week(at, cell, number, own_year or year, is_calendar or new_year)
                )
            except CellError as error:
                raise self.table.fault(row, at, error) from None
        return found

    def _week(self, at: int, cell: str, week: float, year: int | None, is_calendar: bool) -> When:
        header = self.table.header
        as_weeks = map_flag("week", header, at)
        if week < 0:
            raise CellError(cell, "is negative. Week 0 is the first.")
        if (
            at in self._dates_only
            and cell[0].isdigit()
            and not is_calendar
            and not self._hints.year
        ):
            raise CellError(
                cell, f"could be a week or a part of a date. For a week, give {as_weeks}."
            )
        if year:
            return schedule_cells.monday_of(year, week, cell)
        is_calendar |= schedule_columns.names_calendar_weeks(header[at])
        if is_calendar and "week" not in self._hints.mapped:
            raise CellError(
                cell,
                "could be a week of the calendar or of the plan. Give the first row's year, as in "
                f"--year 2026, or count from --start with {as_weeks}.",
            )
        return float(week)

    def _day(self, row: int, at: int, cell: str) -> date | None:
        if is_blank(cell) or UNDECIDED.fullmatch(cell):
            return None
        try:
            if schedule_columns.names_weeks(self.table.header[at]) and not re.search(
                r"\d\D+\d|\d{5}|\D{3}.*\d{4}", cell
            ):
                raise CellError(cell, f"is not a week. Write a number from 0 to {MOST_WEEKS}.")
            return self.dates.day(cell)
        except CellError as error:
            raise self.table.fault(row, at, error) from None
