"""CSV, with any usual separator."""

import contextlib
import csv
import re
from collections.abc import Iterator

from gputui.core.errors import InputError
from gputui.core.tables.headers import Row
from gputui.core.tables.source import Source

SEPARATORS = ",;\t|"


def rows(source: Source, separator: str) -> Iterator[Row]:
    """A row's number is that of its first line."""
    ended = False
    spanned: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal ended
        for line in source.lines():
            spanned.append(line)
            yield line
        ended = True

    reader, number = csv.reader(lines(), delimiter=separator, skipinitialspace=True), 1
    with contextlib.suppress(csv.Error):  # a cell past the module's limit
        for cells in reader:
            if ended:
                break  # only an open quote makes the reader look past the last line
            if len(spanned) > 1 and _swallows_rows(spanned, len(cells), separator):
                raise InputError(
                    f"{source.name}, row {number}: a quote is not closed until row "
                    f"{reader.line_num}, so those rows would be read as one. Close it, or "
                    'remove it. A quote inside a quoted cell is written "".'
                )
            spanned.clear()
            yield number, list(map(str.strip, cells))
            number = reader.line_num + 1
        else:
            return
    raise InputError(
        f"{source.name}, row {number}: a quote is never closed, or a cell has over "
        f"{csv.field_size_limit():,} characters. Fix that row."
    )


def _swallows_rows(lines: list[str], width: int, separator: str) -> bool:
    """Whether a row of several lines comes of a stray quote, and not of a cell with line breaks."""
    try:
        list(
            csv.reader(
                map(str.rstrip, lines), delimiter=separator, skipinitialspace=True, strict=True
            )
        )
    except csv.Error:
        return True
    first, *others = (line.split(separator) for line in lines)
    return width > 1 and any(
        len(cells) >= width and _shape(cells[0]) == _shape(first[0]) for cells in others
    )


def _shape(cell: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))
