"""A header and the rows under it, whatever the format."""

import contextlib
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from functools import partial

from gputui.core.errors import InputError
from gputui.core.tables import delimited, fixed_width, json_rows, workbook
from gputui.core.tables.headers import HEADER_WITHIN_ROWS, Header, Row, find_header, label
from gputui.core.tables.reading import LeftOut, Reading, some
from gputui.core.tables.source import Source
from gputui.core.text import clean

TOTAL_WORDS = r"(?:grand |sub-? ?)?totals?|sum|gesamt(?:summe)?|(?:zwischen)?summe|合计|总计|合計"
_TOTAL = re.compile(rf"(?:{TOTAL_WORDS}|count)\b[\s:(]*(?:\d.*)?", re.IGNORECASE)
_RULED = re.compile(r"[-=+:| ]{3,}|```\w*|\x1a|sep=.?")
_REMARK = re.compile(
    r"[#*†].*|\(\d+ rows?\)|[^\W\d]+:? [^\W\d].*|[^\W\d]+:(?: .*)?|(?i:notes?)"
    r"|\d+ (?:rows|records)\b.*|\(?\d[.)] [^\W\d]+ .*",
    re.DOTALL,
)
_QUOTED_ROWS = 3
_MOST_COLUMNS_NAMED = 40


class Table:
    def __init__(self, name: str, header: Header, read: Callable[[], Iterator[Row]]) -> None:
        self.name, self.header = name, header.cells
        self._header, self._read = header, read
        #: The rows under the header that were found to be totals or remarks.
        self.passed_over: set[int] = set()
        #: The cells of the last row that is labelled as a total.
        self.last_total: Row | None = None
        #: What the file holds beside its cells that a reader should know, in sentences.
        self.notes: list[str] = []
        self.struck_out: Container[int] = ()
        self._left_out: dict[str, dict[int, str]] = {}
        self._filled_without_header: set[int] = set()

    def rows(self) -> Iterator[Row]:
        """Each is as wide as the header. They can be read again, even while they are being read."""
        width, header = len(self.header), self._header
        unheaded = [at for at, cell in enumerate(self.header) if not cell]
        for number, cells in self._read():
            first = next(filter(None, cells), None)
            if first is None or cells == self.header or cells in header.lines:
                continue
            if _RULED.fullmatch(first) and _RULED.fullmatch("".join(cells)):
                continue
            alone = len(cells) - cells.count("") == 1
            if number <= header.row:
                self.leave_out(number, cells, "above the header")
            elif (total := _TOTAL.fullmatch(first)) or (alone and _REMARK.fullmatch(first)):
                self.passed_over.add(number)
                self.last_total = (number, cells) if total else self.last_total
                self.leave_out(number, cells, "totals or remarks")
            elif number in self.struck_out:
                self.leave_out(number, cells, "struck out")
            elif any(cells[width:]):
                raise InputError(
                    f"{self.name}, row {number}: it has {len(cells)} cells, and the header "
                    f"{width}. Put quotes round a cell that holds the separator."
                )
            else:
                if len(cells) != width:
                    cells = (cells + [""] * width)[:width]
                if unheaded:
                    self._filled_without_header.update(at for at in unheaded if cells[at])
                yield number, cells

    def leave_out(self, row: int, cells: list[str], reason: str) -> None:
        rows = self._left_out.setdefault(reason, {})
        if row not in rows:
            quoted = len(rows) < _QUOTED_ROWS
            rows[row] = clean(", ".join(filter(None, cells)), 70) if quoted else ""

    def reading(self, places: Mapping[str, int], fate: str = "Not read") -> Reading:
        """Once its rows are read. `fate` is what became of the other columns that have a header."""
        others = [at for at in range(len(self.header)) if at not in places.values()]
        headed = [label(self.header, at) for at in others if self.header[at]]
        unheaded = [label(self.header, at) for at in others if at in self._filled_without_header]
        left_out = [
            LeftOut(reason, sorted(rows), [rows[row] for row in sorted(rows) if rows[row]])
            for reason, rows in self._left_out.items()
        ]
        notes = [
            f"{what}: {some((clean(name, 40) for name in names), _MOST_COLUMNS_NAMED)}."
            for what, names in ((fate, headed), ("Not read, having no header", unheaded))
            if names
        ]
        return Reading(
            {name: self.header[at] or label(self.header, at) for name, at in places.items()},
            [*headed, *unheaded],
            left_out,
            [*notes, *(each.sentence() for each in left_out), *self.notes],
        )

    def fault(self, row: int, column: int, why: object) -> InputError:
        header = self.header[column] or label(self.header, column)
        return InputError(f"{self.name}, row {row}, column {clean(header, 40)!r}: {why}")


def read_table(
    source: Source,
    words: Collection[str],
    sheet: str | None = None,
    resembles: Callable[[str], bool] | None = None,
) -> Table | None:
    """`words` are the headers to look for, folded. None if it is text with no such header.

    `resembles` knows further headers by the words in them.
    """
    find = partial(find_header, words=words, resembles=resembles, name=source.name)
    if workbook.is_workbook(source):
        return _from_workbook(source, find, sheet)
    if json_rows.is_json(source):
        keys = json_rows.keys_of(source, sheet)
        return Table(source.name, Header(0, 0, keys), partial(json_rows.rows, source, sheet, keys))
    readers = [partial(delimited.rows, source, separator) for separator in delimited.SEPARATORS]
    if starts := fixed_width.column_starts(source):
        readers.append(partial(fixed_width.rows, source, starts))
    found = [(header, read) for read in readers if (header := find(_until_broken(read())))]
    return Table(source.name, *max(found, key=lambda each: each[0].known)) if found else None


def _until_broken(rows: Iterator[Row]) -> Iterator[Row]:
    """Stops at the first broken row, which may only mean that the separator is wrong."""
    with contextlib.suppress(InputError):
        yield from rows


def _from_workbook(
    source: Source, find: Callable[[Iterator[Row]], Header | None], sheet: str | None
) -> Table:
    sheets = workbook.sheets(source)
    chosen = [each for each in sheets if sheet is None or each.name.casefold() == sheet.casefold()]
    found = [(h, each) for each in chosen if (h := find(workbook.rows(source, each.name)))]
    found = [(header, each) for header, each in found if not each.hidden] or found
    if found[1:] or not chosen:
        names = clean(", ".join(each.label for each in sheets), 200)
        raise InputError(f"{source.name} has the sheets {names}. Name one with --sheet.")
    if not found:
        raise InputError(
            f"{source.name} has no known header in its first {HEADER_WITHIN_ROWS} rows. "
            "Say which header is which column with --map COLUMN=HEADER."
        )
    header, used = found[0]
    layout = workbook.layout(source, used.name)
    read = partial(workbook.rows, source, used.name, layout, header.row)
    table = Table(source.name, header, read)
    table.struck_out = layout.struck_out
    if others := [each.label for each in sheets if each is not used]:
        table.notes.append(
            f"Read the sheet {clean(used.label, 40)}, and not {clean(some(others), 200)}. "
            "Name another with --sheet."
        )
    if hidden := [row for row in layout.hidden_rows if row > header.row]:
        table.notes.append(f"Hidden rows were read like the others: {some(map(str, hidden))}.")
    return table
