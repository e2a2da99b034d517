"""A cell as a name or a number."""

import re

from gputui.core.errors import InputError
from gputui.core.text import clean

_BLANKS = frozenset(
    ["", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none"]
)
_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'(\s*[-=+@].*|\d+)""", re.DOTALL)
_PLAIN = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+", re.ASCII)


class CellError(Exception):
    """What is wrong with a cell, and the fix. The caller adds the row and column."""

    def __init__(self, cell: str, why: str) -> None:
        # `why` reads "is not a count. Write a number." An empty cell needs only the fix.
        fix = why.split(". ", 1)[-1] if why[0].islower() else why
        super().__init__(f"{clean(cell, 60)!r} {why}" if cell else f"it is empty. {fix}")


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS


def text_of(cell: str) -> str:
    """One printable line, without the marks that keep a spreadsheet from computing it."""
    if cell.startswith(("'", "=")) and (marked := _KEPT_AS_TEXT.fullmatch(cell)):
        cell = marked[1] or marked[2] or ""
    return cell if cell.isprintable() else clean(cell.replace("\0", ""), len(cell)).strip()


def number_of(cell: str) -> float | None:
    """A lone comma before three digits groups thousands, as in 1,024. A lone point never does."""
    if _PLAIN.fullmatch(cell):
        return float(cell)
    if grouped := _GROUPED.fullmatch(cell):
        return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    return float(cell.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(cell) else None


def finite_number(text: str, field: str) -> float:
    """As typed in a flag or a form. An error names the `field`."""
    number = number_of(text.strip().replace("_", ""))
    if number is None or abs(number) == float("inf"):
        raise InputError(f"{field} is {clean(text, 40)!r}, but should be a finite number.")
    return int(number) if number.is_integer() else number
