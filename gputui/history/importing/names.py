"""Names of nodes, parts, batches and racks, each spelled one way."""

import re
from collections.abc import Iterable

from gputui.core.tables.cells import CellError, is_blank, text_of

MAX_NAME = 253
_MOST_REMEMBERED = 200_000
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
# pandas writes a column of whole numbers so if one of its cells is empty.
_WHOLE_AS_FLOAT = re.compile(r"(\d+)[.,]0")
_LIKE_AN_OPTION = re.compile(r"(?:^|,)\s*-")


class Spellings:
    """GPU001 is gpu001. The spelling that is on record wins, or else the file's first."""

    def __init__(self, known: Iterable[str]) -> None:
        self._of = {name.lower(): name for name in known}

    def read(self, cell: str) -> str:
        if known := self._of.get(cell.lower()):
            return known
        name = text_of(cell)
        if whole := _WHOLE_AS_FLOAT.fullmatch(name):
            name = whole[1]
        if is_blank(name):
            return ""
        if len(name) > MAX_NAME:
            raise CellError(cell, f"has over {MAX_NAME} characters. Check the row's quotes.")
        if _ROUNDED.fullmatch(name):
            raise CellError(cell, "was rounded by a spreadsheet. Export that column as text.")
        if len(self._of) < _MOST_REMEMBERED:
            return self._of.setdefault(name.lower(), name)
        return self._of.get(name.lower(), name)


class NodeSpellings(Spellings):
    def read(self, cell: str) -> str:
        name = super().read(cell)
        if "-" in name and _LIKE_AN_OPTION.search(name):
            raise CellError(
                cell, "has a name that starts with '-', which no node's name may. Correct it."
            )
        return name
