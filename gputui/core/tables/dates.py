"""Dates and times as people spell them. Nothing is guessed: not a missing part, nor an order."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

from gputui.core.tables.cells import CellError, number_of
from gputui.core.text import DAY_S

Order = Literal["day-first", "month-first", "year-first"]

_LATEST = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
_EXCEL_EPOCH = datetime(1899, 12, 30)
_EXCEL_DAYS = (25_569, 73_051)  # 1970 to 2100
_LIKELY_YEARS = 10
_MONTHS = "january february march april may june july august september october november december"
MONTH_OF = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in range(3, len(name) + 1)
}
_OTHER_MONTHS = (
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
)
_MONTH_IN_ANY_LANGUAGE = {
    name[:length]: number
    for names in _OTHER_MONTHS
    for number, name in enumerate(names.split(), 1)
    for length in range(3, len(name) + 1)
    if name[:length] != "jui"  # June or July
} | MONTH_OF
# CST, IST and BST each name several zones, so they are read only as those of --timezone.
_HOURS_OF = {
    "Z": 0,
    "UT": 0,
    "UTC": 0,
    "GMT": 0,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "EST": -5,
    "EDT": -4,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
    "SGT": 8,
    "HKT": 8,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
}
_ZONE = (
    rf"(?:UTC|GMT) ?[-+]\d[\d:]*|{'|'.join(name for name in _HOURS_OF if len(name) > 2)}|[CIB]ST"
    r"|(?:Africa|America|Asia|Australia|Europe|Pacific|US)/\w+"
)
#: As in `Time (CET)` or `start_utc`.
ZONE_IN_HEADER = re.compile(
    rf"(?<=.)(?:(?<![a-z])|(?-i:(?=UTC)))(?!(?-i:[Ee]st))({_ZONE})\W*$", re.IGNORECASE
)
_ORDER_IN_HEADER: dict[Order, str] = {
    "day-first": r"\b(?:dd?.mm?|tt.mm|jj.mm).[yja]{2}",
    "month-first": r"\bmm?.dd?.yy",
    "year-first": r"\byy.mm.dd",
}
_OFFSET = re.compile(r"(?:UTC|GMT)?([-+])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE)
_CLOCK = re.compile(
    r"(?:T|\bat |(?<=/\d{4}):|(?<![\d:]))(?P<hour>\d\d?)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m\b))"
    r"(?: ?(?P<half>[ap])\.?m\b\.?)?"
    r"(?: ?(?P<zone>(?:UTC|GMT)?[-+]\d[\d:]*(?: [A-Z]{3,4}$)?|[A-Z][\w/]*(?=$| \d{4}$)))?",
    re.IGNORECASE,
)
_WEEKDAY = re.compile(
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?|w/c|week of) ", re.IGNORECASE
)
_DATE = re.compile(
    r"(\d{1,4}|[a-zäéû]+)(?:st|nd|rd|th|er)?(?: of| de)?[-/., 年]+"
    r"(\d\d?|[a-zäéû]+)(?:st|nd|rd|th)?(?: de)?[-/., 月]+"
    r"(\d{1,4})[.日]?"
)
_ISO_START = re.compile(r"\d{4}[-W]|\d{8}[T ]")
_COMPACT = re.compile(r"((?:19|20)\d{6})(?:[T_ -]?(\d{6}Z?))?")
_YEAR_LAST = re.compile(r"(?<![\d:/.-])(\d\d?)[-/.] ?(\d\d?)[-/.] ?\d\d")
_ALL_SHORT = re.compile(r"(?<![\d:/.-])(\d\d)[-/.](\d\d)[-/.](\d\d)(?![\d/.-])")
_NO_TIME = "is not a date. Write it as 2026-10-05 or 2026-10-05 03:00."


def zone_named(name: str) -> tzinfo | None:
    """From Europe/Paris, CEST or +02:00."""
    if name.upper() in _HOURS_OF:
        return timezone(timedelta(hours=_HOURS_OF[name.upper()]))
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups("0")
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None


def order_in(header: str) -> Order | None:
    """From `Date (dd/mm/yyyy)`."""
    return next(
        (o for o, form in _ORDER_IN_HEADER.items() if re.search(form, header.lower())), None
    )


class Dates:
    """Reads the dates of one file. `all_cells` is read only if a date's order has to be settled."""

    def __init__(
        self,
        zone: tzinfo = UTC,
        order: Order | None = None,
        all_cells: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.zone, self.order, self._all_cells = zone, order, all_cells
        self._year_is_last = order in ("day-first", "month-first")

    def read(self, cell: str) -> float:
        """In seconds since the epoch."""
        return max(0.0, self._moment(cell).timestamp())

    def day(self, cell: str) -> date:
        """As it is written, whatever its zone."""
        return self._moment(cell).date()

    def _moment(self, cell: str) -> datetime:
        if not cell:
            raise CellError(cell, "Give a date, or remove the row.")
        try:
            when = _iso(cell) or self._spelled(cell)
        except (ValueError, OverflowError, OSError):
            raise CellError(cell, _NO_TIME) from None
        if not 1970 <= when.year < 2200:
            raise CellError(cell, "is not between 1970 and 2200. Fix its year.")
        return when if when.tzinfo else when.replace(tzinfo=self.zone)

    def _spelled(self, cell: str) -> datetime:
        if compact := _COMPACT.fullmatch(cell):
            return datetime.fromisoformat("T".join(filter(None, compact.groups())))
        if (number := number_of(cell)) is not None:
            return _from_number(number, cell)
        text = _WEEKDAY.sub("", " ".join(unicodedata.normalize("NFKC", cell).split()))
        if (clock := _CLOCK.search(text)) is None:
            return self._day(text, cell)
        when = self._day(f"{text[: clock.start()]} {text[clock.end() :]}", cell) + _time(clock)
        if not clock["zone"] or clock["zone"] == self.zone.tzname(when):
            return when
        if (zone := zone_named(clock["zone"].split()[0])) is None:
            raise CellError(
                cell,
                "has an unknown or ambiguous time zone. Name it, as in --timezone Asia/Shanghai.",
            )
        return when.replace(tzinfo=zone)

    def _day(self, text: str, cell: str) -> datetime:
        if (parts := _DATE.fullmatch(text.strip(" ,@-").lower())) is None:
            raise CellError(cell, _NO_TIME)
        first, second, year = parts.groups()
        if first.isalpha():
            month, day = first, second
        elif len(first) == 4 or (len(year) <= 2 and self._year_is_first(text, cell)):
            year, month, day = first, second, year
        elif second.isalpha() or self._day_is_first(int(first), int(second), cell):
            day, month = first, second
        else:
            month, day = first, second
        if len(year) == 2:
            year = str(datetime.strptime(year, "%y").year)
        return datetime(int(year), _MONTH_IN_ANY_LANGUAGE.get(month) or int(month), int(day))

    def _year_is_first(self, text: str, cell: str) -> bool:
        """26-10-05 and 26-11-16 are six weeks apart, or eleven years."""
        if self.order == "year-first" or self._year_is_last or not _ALL_SHORT.search(text):
            return self.order == "year-first"
        found = filter(None, map(_ALL_SHORT.search, self._all_cells()))
        triples = {(int(each[1]), int(each[2]), int(each[3])) for each in found}
        with contextlib.suppress(ValueError):
            days = [date(2000 + year, month, day) for year, month, day in triples]
            years, this_year = [2000 + last for *_, last in triples], datetime.now(UTC).year
            if all(abs(day.year - this_year) <= _LIKELY_YEARS for day in days) and (
                max(years) - min(years) > max(days).year - min(days).year + 1
                or any(abs(year - this_year) > _LIKELY_YEARS for year in years)
            ):
                raise CellError(
                    cell,
                    "could begin or end with its year. "
                    "Give --year-first, --day-first or --month-first.",
                )
        self._year_is_last = True
        return False

    def _day_is_first(self, first: int, second: int, cell: str) -> bool:
        if first == second or min(first, second) > 12:
            return True
        own = _order_of(first, second)
        self.order = self.order or own or self._settled()
        if self.order is None:
            raise CellError(
                cell,
                "could be day-first or month-first, and no other date settles it. "
                "Give --day-first or --month-first.",
            )
        if own not in (None, self.order):
            raise CellError(
                cell, f"is {own}, but the dates are read as {self.order}. Write all in one order."
            )
        return self.order == "day-first"

    def _settled(self) -> Order | None:
        dates = filter(None, map(_YEAR_LAST.search, self._all_cells()))
        return next(filter(None, (_order_of(int(each[1]), int(each[2])) for each in dates)), None)


def _iso(cell: str) -> datetime | None:
    try:
        return datetime.fromisoformat(cell) if _ISO_START.match(cell) else None
    except ValueError:
        return None


def _order_of(first: int, second: int) -> Order | None:
    return "day-first" if first > 12 else "month-first" if second > 12 else None


def _time(clock: re.Match[str]) -> timedelta:
    hour, minute = int(clock["hour"]), int(clock["minute"] or 0)
    second = float((clock["second"] or "0").replace(",", "."))
    if hour > (12 if clock["half"] else 24) or minute > 59 or second >= 61:
        raise ValueError
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] in "pP")
    return timedelta(hours=hour, minutes=minute, seconds=second)


def _from_number(number: float, cell: str) -> datetime:
    """Excel's days, or the time since 1970 in any unit from seconds to nanoseconds."""
    if _EXCEL_DAYS[0] <= number < _EXCEL_DAYS[1]:
        return _EXCEL_EPOCH + timedelta(seconds=round(number * DAY_S))
    if re.search(r"^\d\.\d{1,7}E", cell, re.IGNORECASE):
        raise CellError(cell, "was rounded by a spreadsheet. Export that column as text.")
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e8 <= number / per_second < _LATEST:
            return datetime.fromtimestamp(number / per_second, UTC)
    raise CellError(cell, _NO_TIME)
