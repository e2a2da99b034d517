"""Which row is the header, and which of its cells is which column."""

import itertools
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gputui.core.errors import InputError, did_you_mean
from gputui.core.tables.cells import is_blank
from gputui.core.tables.dates import ZONE_IN_HEADER
from gputui.core.text import clean

HEADER_WITHIN_ROWS = 50
#: `--map power=none` says that no header is that column.
NO_HEADER = "none"
_LEAST_KNOWN = 2
_NOISE = re.compile(r"\((?:s|[dmy/. -]{6,}|local(?: time)?)\)|[\W_]")
_UNIT = re.compile(r"[(\[].*[)\]]|[dmyhs/.: -]{6,}|pcs|ea|text|x|[#%]", re.IGNORECASE)
_NOT_A_HEADER = re.compile(r"\W*\d.*|\w{1,4} ?\d+|\w+\.? \d\d?,? \d{4}.*|tb[acd]", re.IGNORECASE)
_GPU_MODEL = re.compile(r"g?[abhlv]\d00|mi\d{3}", re.IGNORECASE)

#: Its number, as an editor or a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]
#: For each column, the headers that mean it, best first. Its own name comes before them all.
Synonyms = Mapping[str, Sequence[str]]


class Header(NamedTuple):
    known: int
    #: The last of its rows.
    row: int
    cells: list[str]
    #: The rows that it was put together from, if it has several.
    lines: Sequence[list[str]] = ()


def folded(header: str) -> str:
    """`Start time (UTC)`, `start_time` and `StartTime` are one."""
    plain = ZONE_IN_HEADER.sub("", unicodedata.normalize("NFKC", header))
    return _NOISE.sub("", plain.casefold())


def vocabulary(*synonyms: Synonyms, mapped: Iterable[str] = ()) -> set[str]:
    words = (word for each in synonyms for name in each for word in (name, *each[name]))
    named = (part for header in mapped for part in (header, *header.split(",")))
    return {folded(word) for word in (*words, *named)} - {"", NO_HEADER}


def find_header(
    rows: Iterable[Row],
    words: Collection[str],
    resembles: Callable[[str], bool] | None = None,
    name: str = "The file",
) -> Header | None:
    """The row near the top that has the most of these words, with any second row of the header."""

    def score(cells: list[str]) -> tuple[int, int]:
        exact = [cell for cell in cells if folded(cell) in words]
        alike = list(filter(resembles, cells)) if resembles and _is_labels(cells) else []
        return len(set(map(folded, exact + alike))), len(set(map(folded, exact)))

    top = list(itertools.islice(rows, HEADER_WITHIN_ROWS))
    scores = [score(cells) for _, cells in top]
    if max(scores, default=(0, 0))[0] < _LEAST_KNOWN:
        return None
    at = scores.index(max(scores))
    (number, cells), known = top[at], scores[at][0]
    for (row, earlier), (_, under), (count, _) in zip(top[:at], top[1:at], scores, strict=False):
        wide = sum(map(bool, under)) >= sum(map(bool, earlier)) - 1 >= 1
        if count >= _LEAST_KNOWN and _is_labels(earlier) and wide and not _is_labels(under):
            raise InputError(
                f"{name} has two tables, with headers in rows {row} and {number}. "
                "Put them under one header, or save each in a file of its own."
            )
    if top[at + 1 :] and _continues(cells, below := top[at + 1][1], words):
        return Header(known, top[at + 1][0], _over(cells, below, words), (cells, below))
    if at and (joined := _under(above := top[at - 1][1], cells, words)) != cells:
        return Header(known, number, joined, (above, cells))
    return Header(known, number, cells)


def _is_labels(cells: list[str]) -> bool:
    return not any(_NOT_A_HEADER.fullmatch(c) and not _GPU_MODEL.fullmatch(c) for c in cells)


def _is_unit(cell: str) -> bool:
    return is_blank(cell) or _UNIT.fullmatch(cell) is not None


def _continues(header: list[str], below: list[str], words: Collection[str]) -> bool:
    """Whether the next row holds the header's second half, or its units."""
    if below == header:
        return False
    if not any(below) or not _is_labels(below) or all(set(cell) <= set("-=+: ") for cell in below):
        return below.count("-") > 0 and set(below) <= {"", "-"}
    divides = any(sub and not top for top, sub in zip(header[1:], below[1:], strict=False))
    return (
        divides
        or any(below[len(header) :])
        or all(_is_unit(c) or folded(c) in words for c in below)
    )


def _spread(groups: list[str], width: int) -> list[str]:
    """A merged cell has its text in its first column alone."""
    spread = (groups + [""] * width)[:width]
    for at in range(1, width):
        spread[at] = spread[at] or spread[at - 1]
    return spread


def _over(header: list[str], below: list[str], words: Collection[str]) -> list[str]:
    """The header, made more exact by the row below it."""
    width = max(len(header), len(below))
    joined = []
    for at, group in enumerate(_spread(header, width)):
        own, sub = "".join(header[at : at + 1]), "".join(below[at : at + 1])
        both = f"{group} {sub}".strip()
        if is_blank(sub) or (_is_unit(sub) and folded(both) not in words and sub[0] not in "(["):
            joined.append(own)
        else:
            joined.append(both)
    return joined


def _under(above: list[str], header: list[str], words: Collection[str]) -> list[str]:
    """The header, with the name of a column's group where it needs that."""
    is_title = not any(above[1:]) and bool(above) and header[0] != ""
    if is_title or not any(above) or not _is_labels(above):
        return header
    names = [folded(cell) for cell in header]
    joined = []
    for at, (group, cell) in enumerate(zip(_spread(above, len(header)), header, strict=True)):
        both = f"{group} {cell}".strip()
        if not cell:
            joined.append("".join(above[at : at + 1]))
        else:
            joined.append(both if names.count(names[at]) > 1 or folded(both) in words else cell)
    return joined


def label(header: Sequence[str], at: int) -> str:
    """What --map calls a column: its header, or #3 if that is empty or not its own."""
    return header[at] if header[at] and header.count(header[at]) == 1 else f"#{at + 1}"


def map_flag(name: str, header: Sequence[str], *places: int) -> str:
    wanted = ",".join(clean(label(header, at), 60) for at in places)
    return f"--map {shlex.quote(f'{name}={wanted}')}"


def which_of(
    what: str, header: Sequence[str], choices: Sequence[tuple[str, int]], more: str = ""
) -> str:
    """The question to ask where each of `choices`, a column's name and a place, could be `what`."""
    *others, last = (repr(clean(header[at] or label(header, at), 60)) for _, at in choices)
    flags = " or ".join(map_flag(name, header, at) for name, at in choices)
    return f"{', '.join(others)} and {last} could each be {what}. Say which with {flags}.{more}"


def place_of(header: Sequence[str], name: str, wanted: str) -> int:
    """Of the header, or the #3, that --map gives for the column `name`."""
    if header.count(wanted) == 1:
        return header.index(wanted)
    if (number := re.fullmatch(r"#([0-9]{1,4})", wanted)) and 0 < int(number[1]) <= len(header):
        return int(number[1]) - 1
    places = [at for at, cell in enumerate(header) if cell and folded(cell) == folded(wanted)]
    if not places:
        raise InputError(f"No column is headed {clean(wanted, 40)!r}. {listed(header)}")
    return _only(header, name, places)


def _only(header: Sequence[str], name: str, places: list[int]) -> int:
    if places[1:]:
        flags = " or ".join(f"--map '{name}=#{at + 1}'" for at in places)
        raise InputError(
            f"Two columns are headed {clean(header[places[0]], 40)!r}. Say which with {flags}."
        )
    return places[0]


def check_names(mapped: Iterable[str], columns: Collection[str]) -> None:
    for name in mapped:
        if name not in columns:
            hint = did_you_mean(name, columns) or f" Use one of: {', '.join(columns)}."
            raise InputError(f"--map names {clean(name, 40)!r}, which is no column.{hint}")


def locate(header: Sequence[str], synonyms: Synonyms, mapped: Mapping[str, str]) -> dict[str, int]:
    """The place of each column that is there. `mapped` gives headers that the user named."""
    check_names(mapped, synonyms)
    words = [folded(cell) for cell in header]
    places = {
        name: place_of(header, name, wanted)
        for name, wanted in mapped.items()
        if wanted.lower() != NO_HEADER
    }
    own_names = [(name, name) for name in synonyms]
    other_names = [(name, word) for name in synonyms for word in synonyms[name]]
    for name, spelling in own_names + other_names:
        word = folded(spelling)
        free = [at for at, each in enumerate(words) if each == word and at not in places.values()]
        if free and name not in places and name not in mapped:
            places[name] = _only(header, name, free)
    return {name: places[name] for name in synonyms if name in places}


def listed(header: Sequence[str]) -> str:
    return f"The headers are: {clean(', '.join(filter(None, header)), 300)}."
