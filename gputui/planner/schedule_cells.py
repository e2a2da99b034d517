"""A schedule's cells as counts, weeks and states."""

import contextlib
import re
import unicodedata
from datetime import date

from gputui.core.tables.cells import CellError, number_of

MOST_WEEKS, MOST_GPUS, _MOST_SPEED = 5200, 10**9, 1000
GPU_MODEL = r"(?:nvidia |amd )?(?:g?[abhlv]\d00|(?:instinct )?mi\d{3}[ax]?|l40s?)"
NODE_WORDS = (
    r"nodes?|servers?|systems?|hosts?|machines?|chassis|trays?|racks?|[dh]gx|knoten|serveurs?"
)
UNDECIDED = re.compile(
    r"t\.?b\.?[acd]\.?|\?+|unknown|pending|on hold|to be (?:confirmed|decided|determined)", re.I
)
CANCELLED = (
    r"cancell?ed|void(?:ed)?|withdrawn|superseded|dropped|deleted|rejected|obsolete"
    r"|storniert|annul[ée]e?|cancelad[oa]|已?取消|キャンセル"
)
_NUMBER = r"\d(?:[\d,.' ]{0,15}\d)?"
_COUNT = re.compile(
    rf"(?:~|≈|ca\.? |approx\.? )? ?(?P<count>{_NUMBER}) ?(?P<nodes>{NODE_WORDS})?"
    rf"(?: ?[x×*] ?(?P<each>{_NUMBER}))?(?: ?[x×])?(?: ?{GPU_MODEL}s?)?"
    r"(?: ?(?:gpus?|pcs|units?|ea|stk\.?|stück))?",
    re.IGNORECASE,
)
_WEEK_WORD = re.compile(r"^(?:week|wk|w|woche|semaine|semana)\.? ?", re.IGNORECASE)
_CALENDAR = r"(?:cw|kw|ww|week|wk|w)\.? ?"
_CALENDAR_WEEK = (
    re.compile(r"(?:cw|kw|ww)\.? ?(?P<week>\d\d?)(?P<year>)", re.IGNORECASE),
    re.compile(rf"{_CALENDAR}(?P<week>\d\d?)[-/,. ]+(?P<year>20\d\d)", re.IGNORECASE),
    re.compile(rf"(?P<year>20\d\d)[-/ ]*{_CALENDAR}(?P<week>\d\d?)", re.IGNORECASE),
)


def plain(cell: str) -> str:
    """With ordinary digits and spaces, and no footnote mark."""
    return unicodedata.normalize("NFKC", cell.rstrip("*†¹²³")).strip()


def is_count(cell: str) -> bool:
    return _COUNT.fullmatch(plain(cell)) is not None or number_of(plain(cell)) is not None


def count_of(cell: str, decimal_comma: bool = False) -> tuple[int, str | None]:
    """The number, and its unit if the cell gives one: "gpus" or "nodes". 16 x 8 is 128 GPUs."""
    text = plain(cell)
    if (found := _COUNT.fullmatch(text)) is None:
        return _whole(text, cell, decimal_comma), None
    count = _whole(found["count"], cell, decimal_comma)
    if found["each"]:
        return count * _whole(found["each"], cell, decimal_comma), "gpus"
    if found["nodes"]:
        return count, "nodes"
    return count, "gpus" if re.search(rf"gpu|{GPU_MODEL}", text, re.IGNORECASE) else None


def _whole(text: str, cell: str, decimal_comma: bool) -> int:
    if not decimal_comma and re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise CellError(
            cell,
            "could be thousands or a fraction. "
            f"If it is {text.replace('.', '')}, give --decimal-comma.",
        )
    if decimal_comma:
        text = re.sub(r"\.(?=\d{3}(?!\d))", "", text).replace(",", ".")
    count = number_of(text)
    if count is None or not 0 <= count <= MOST_GPUS or count % 1:
        raise CellError(cell, "is not a count of GPUs. Write a whole number, 1 or more.")
    return int(count)


def rough_count(cell: str) -> tuple[int, str | None]:
    """Near enough to compare columns by. What is no count is 0."""
    for decimal_comma in (False, True):
        with contextlib.suppress(CellError):
            return count_of(cell, decimal_comma)
    return 0, None


def speed_of(cell: str) -> float:
    speed = number_of(plain(cell).rstrip("x× ").replace(",", "."))
    if speed is None or not 0 < speed <= _MOST_SPEED:
        raise CellError(cell, "is not a speed. Write its GPUs' relative speed, such as 2.2.")
    return speed


def week_of(cell: str) -> float | None:
    """From 4 or W4. A larger number than any week may be Excel's day."""
    week = number_of(_WEEK_WORD.sub("", plain(cell)))
    return None if week is None or week > MOST_WEEKS else week


def calendar_week_of(cell: str) -> tuple[int | None, int] | None:
    """The year, if it has one, and the week: from CW41, KW 41/2026 or 2026-W41."""
    found = next(filter(None, (form.fullmatch(plain(cell)) for form in _CALENDAR_WEEK)), None)
    return found and (int(found["year"]) if found["year"] else None, int(found["week"]))


def monday_of(year: int, week: float, cell: str) -> date:
    try:
        return date.fromisocalendar(year, int(week), 1)
    except ValueError:
        raise CellError(cell, f"is not a week of {year}. Correct it.") from None
