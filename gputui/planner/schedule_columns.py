"""What each column of a schedule could be, by its header's words and by what it holds."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from gputui.core.tables.cells import CellError, is_blank, number_of
from gputui.core.tables.dates import Dates
from gputui.core.tables.headers import Synonyms, folded, vocabulary
from gputui.planner import schedule_cells
from gputui.planner.plan import DELIVERY, STAGES
from gputui.planner.schedule_cells import GPU_MODEL, NODE_WORDS

_WHEN = ("delivery", "arrival", "due", "ship", "available", "expected", "planned", "start")
LATER_STAGES = [name for name in STAGES if name != DELIVERY]
_QUANTITY = ("count", "quantity", "qty", "units")

COLUMNS: Synonyms = {
    "week": ("wk", "weeks", "week no", "week number", *(f"{word} week" for word in _WHEN)),
    "date": (
        *(f"{word} date" for word in _WHEN),
        *_WHEN,
        *("eta", "when", "week of", "day", "datum", "liefertermin", "lieferdatum", "termin"),
        *("livraison", "fecha", "日期", "交付日期", "到货日期", "交货日期", "日付", "納期", "납기"),
    ),
    "year": ("jahr", "année", "año"),
    "gpus": (
        *("gpu", "gpu count", "num gpus", "number of gpus", "no of gpus", "n gpus", "gpu qty"),
        *("gpu quantity", "gpus delivered", "new gpus", *_QUANTITY, "anzahl", "menge"),
        *("stückzahl", "quantité", "cantidad", "数量", "gpu数量", "gpu数", "수량"),
    ),
    "cumulative": (
        *("cumulative gpus", "gpus cumulative", "running total", "gpus to date", "累计", "累計"),
        *(f"cumulative {word}" for word in _QUANTITY),
    ),
    "total": ("total gpus", "gpus total"),
    "nodes": (
        *("servers", "systems", "台数", "节点数"),
        *(f"{unit} {word}" for unit in ("nodes", "servers", "racks") for word in _QUANTITY),
    ),
    "gpus_per_node": ("gpus/node", "gpus per server"),
    "name": ("tranche", "tranche name", "batch", "shipment", "phase", "lot", "wave", "批次"),
    "status": ("state", "order status", "delivery status", "statut", "estado", "状态"),
    "model": ("gpu model", "gpu type", "sku"),
    "speed": ("weight", "relative speed"),
    "region": ("site", "location"),
    "owner": ("vendor", "supplier"),
    **{name: (f"{name} date", f"{name} week", f"{name} due") for name in LATER_STAGES},
}
WHEN = ("week", "date")
COUNTS = ("gpus", "cumulative", "total", "nodes")
_NAMED = {word: name for name in COLUMNS for word in vocabulary({name: COLUMNS[name]})}


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{words})\b")


_WEEK = _any_of("weeks?|wk|cw|kw|ww|(?:kalender|liefer)?woche|semaine|semana")
_CALENDAR_WEEK = _any_of("cw|kw|ww|calendar|iso|kalenderwoche|work week")
_VERSION = "promised|revised|actual|original|confirmed|committed|forecast|planned|latest|current"
_DATE = _any_of(f"dates?|ready|eta|etd|datum|fecha|{'|'.join(_WHEN)}|{_VERSION}")
_GPUS = _any_of(f"gpus?|accelerators?|cards?|{GPU_MODEL}s?")
_AMOUNT = _any_of(
    f"{'|'.join(_QUANTITY)}|anzahl|menge|quantité|cantidad|ordered|delivered|shipped|received"
    f"|remaining|outstanding|accepted|{_VERSION}"
)
_NODES = _any_of(NODE_WORDS)
_PER_NODE = _any_of(f"(?:per|pro|par|je) (?:{NODE_WORDS}|unit)")
_PER_WEEK = _any_of("per week|power kw|load kw")
_CUMULATIVE = _any_of("cumulative|cum|cumul\\w*|kumul\\w*|acumulad[oa]s?|running|to date|ytd")
_TOTAL = _any_of("total|gesamt|online|available|installed|capacity|fleet|in service")
_NO_COUNT = _any_of(
    "price|cost|usd|eur|value|memory|mem|gb|tb|kw|watts?|power|tdp|hours?|util\\w*|id|index"
    "|type|model|serial|k|thousands?|000s|spares?"
)
_NO_ARRIVAL = _any_of(
    "order|ordered|po|purchase|invoiced?|paid|payment|quote|signed|created|updated|modified"
    "|as of|warranty|end|expiry|expires|lead|delay|slip|late|duration|bestelldatum"
)
_STAGES = {
    "optics": _any_of("optics?|transceivers?"),
    "network": _any_of("network(?:ing)?|fabric|switch(?:es)?|infiniband"),
    "power": _any_of("power|cooling|energi[sz]ed"),
    "burnin": _any_of("burn ?in"),
    **{name: _any_of(name) for name in ("die", "hbm", "packaging", "integration", "images")},
}
_VAGUE_DATE = re.compile(
    r"20\d\d|\d[-/.]\d|\b(?:[qh][1-4]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?![-\d])",
    re.IGNORECASE,
)
_PERIOD = _any_of("month|quarter")
_EXCEL_DAYS = (43_831, 54_789)  # 2020 to 2050
_CANCELLED = re.compile(schedule_cells.CANCELLED)


def _words(header: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", header))  # kW: k W
    return " ".join(re.findall(r"[^\W_]+", spaced.replace("/", " per ").casefold()))


def resembles(header: str) -> bool:
    """Whether this could head a schedule's dates or counts."""
    words = _words(header)
    kinds = (_WEEK, _DATE, _GPUS, _AMOUNT, _NODES, _CUMULATIVE, _TOTAL, _PERIOD)
    return words.count(" ") < 6 and any(kind.search(words) for kind in kinds)


def names_calendar_weeks(header: str) -> bool:
    return _CALENDAR_WEEK.search(_words(header)) is not None


def names_weeks(header: str) -> bool:
    return _WEEK.search(_words(header)) is not None


def names_gpus(header: str) -> bool:
    return _GPUS.search(_words(header)) is not None


class _Contents(NamedTuple):
    """What a column holds."""

    #: Without the blanks, and those that are to be decided.
    filled: list[str]
    undecided: bool
    mostly_dates: bool
    mostly_counts: bool
    any_count: bool
    any_week_or_date: bool


def role(header: str, cells: Sequence[str]) -> str | None:
    """The name in COLUMNS that this column could have, or "cancelled" for a column of ticks."""
    named = _NAMED.get(folded(header))
    holds = _contents(_words(header), named, cells)
    is_misnamed = (named in COUNTS and holds.mostly_dates) or (
        named == "date" and holds.mostly_counts and not holds.any_week_or_date
    )
    if named and not is_misnamed:
        return _if_it_fits(named, holds) if holds.filled else named
    return _by_its_words(_words(header), holds) or named


def _contents(words: str, named: str | None, cells: Sequence[str]) -> _Contents:
    given = [cell for cell in cells if not is_blank(cell)]
    filled = [cell for cell in given if not schedule_cells.UNDECIDED.fullmatch(cell)]
    dates, counts = sum(map(_is_date, filled)), sum(map(schedule_cells.is_count, filled))
    may_be_excels = named in (*WHEN, *LATER_STAGES) or _DATE.search(words)
    if all(map(number_of, filled)) and not may_be_excels:
        dates *= not (named or _count(words) or _NO_COUNT.search(words))
    mostly_dates = dates * 2 > len(filled)
    return _Contents(
        filled,
        undecided=len(filled) < len(given),
        mostly_dates=mostly_dates,
        mostly_counts=not mostly_dates and counts * 2 > len(filled),
        any_count=counts > 0,
        any_week_or_date=dates > 0 or any(schedule_cells.week_of(c) is not None for c in filled),
    )


def _if_it_fits(named: str, holds: _Contents) -> str | None:
    """Network may hold "NDR", GPU "H100", and Delivery "by air"."""
    if named in (*LATER_STAGES, "date"):
        return named if holds.any_week_or_date or _has_vague_dates(holds) else None
    if named in COUNTS and not holds.any_count:
        if all(re.match(GPU_MODEL, cell, re.IGNORECASE) for cell in holds.filled):
            return "model"
        return named if named in ("gpus", "cumulative") else None
    return named


def _by_its_words(words: str, holds: _Contents) -> str | None:
    if _CANCELLED.fullmatch(words):
        return "cancelled"
    of_weeks = _WEEK.search(words) and not _PER_WEEK.search(words)
    if holds.mostly_dates or (holds.any_week_or_date and of_weeks):
        return _when(words, holds.mostly_dates)
    if holds.mostly_counts and not _NO_COUNT.search(words):
        return _count(words)
    if "status" in words.split():
        return "status"
    # Q1 2027 or TBD must not lose to another column unnoticed.
    unreadable = _has_vague_dates(holds) or (holds.undecided and not holds.filled)
    return _when(words, True) if unreadable and _DATE.search(words) else None


def _has_vague_dates(holds: _Contents) -> bool:
    return not holds.mostly_counts and any(map(_VAGUE_DATE.search, holds.filled))


def _when(words: str, dated: bool) -> str | None:
    if stage := next((name for name, kind in _STAGES.items() if kind.search(words)), None):
        return stage
    if _NO_ARRIVAL.search(words) and not re.search(r"deliver|arriv|\beta\b|week end", words):
        return None
    return "date" if dated else "week"


def _count(words: str) -> str | None:
    if _PER_NODE.search(words):
        return "gpus_per_node" if _GPUS.search(words) else None
    if any(kind.search(words) for kind in _STAGES.values()):
        return None
    if _NODES.search(words) and not re.search(r"\bgpus\b", words):
        return None if words in ("rack", "node") or _CUMULATIVE.search(words) else "nodes"
    if _CUMULATIVE.search(words):
        return "cumulative"
    if _GPUS.search(words) or _AMOUNT.search(words) or words == "capacity":
        return "total" if _TOTAL.search(words) else "gpus"
    return None


def _is_date(cell: str) -> bool:
    """A bare number may be Excel's day, which `role` weighs against the header."""
    text = schedule_cells.plain(cell)
    if (number := number_of(text)) is not None:
        return _EXCEL_DAYS[0] <= number < _EXCEL_DAYS[1] or bool(re.fullmatch(r"20\d{6}", text))
    for order in ("day-first", "month-first", "year-first"):
        with contextlib.suppress(CellError):
            Dates(order=order).read(text)
            return True
    return schedule_cells.calendar_week_of(cell) is not None
