"""Columns of fixed width, marked by a line of dashes under the header, as Slurm prints them."""

import itertools
import re
from collections.abc import Iterator

from gputui.core.errors import InputError
from gputui.core.tables.headers import HEADER_WITHIN_ROWS, Row
from gputui.core.tables.source import Source

_DASHES = re.compile(r" *-{2,}(?: +-+)+\s*")


def column_starts(source: Source) -> list[int]:
    """Empty if it has no line of dashes."""
    lines = itertools.islice(source.lines(), HEADER_WITHIN_ROWS)
    dashes = next(filter(_DASHES.fullmatch, lines), "")
    return [run.start() for run in re.finditer("-+", dashes)]


def rows(source: Source, starts: list[int]) -> Iterator[Row]:
    under_the_dashes = False
    for number, line in enumerate(source.lines(), 1):
        under_the_dashes |= _DASHES.fullmatch(line) is not None
        # C pads to a width in bytes, and most other languages in characters.
        cells = _cut(line.encode().decode("latin-1"), starts, "latin-1") or _cut(line, starts)
        if cells is None and under_the_dashes and "  " in line.strip():
            raise InputError(
                f"{source.name}, row {number}: its cells do not line up with the dashes under the "
                "header. Export it with separators: Slurm's commands take -P."
            )
        yield number, cells or [line.strip()]


def _cut(line: str, starts: list[int], encoding: str = "utf-8") -> list[str] | None:
    if any(line[start - 1 : start].strip(" \n") for start in starts[1:]):
        return None
    cells = (line[start:end] for start, end in itertools.pairwise([0, *starts[1:], len(line)]))
    return [cell.encode(encoding).decode(errors="replace").strip() for cell in cells]
