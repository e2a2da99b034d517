"""Excel's XLSX."""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time
from typing import Any, NamedTuple

from gputui.core.errors import InputError
from gputui.core.tables.headers import Row
from gputui.core.tables.source import MAX_BYTES, Source, too_large

# All of a workbook's text is held in memory, unlike its rows.
MAX_TEXT_BYTES = 64 << 20
_CHUNK, _LONGEST_TAG = 1 << 20, 500
_HIDDEN_ROW = re.compile(rb'''<(?:\w+:)?row (?=[^>]*\bhidden="(?:1|true)")[^>]*?\br="(\d+)"''')
_AN_AMOUNT = re.compile(r"\d[\d, ]*(?:[x×].*|gpus?|nodes?)?", re.IGNORECASE)
_MERGED = re.compile(rb'''<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"''')


class Sheet(NamedTuple):
    name: str
    hidden: bool

    @property
    def label(self) -> str:
        return self.name + " (hidden)" * self.hidden


class Layout(NamedTuple):
    hidden_rows: Sequence[int]
    #: For a row, the column and the last row of each merged cell that runs down from it.
    merged_down: Mapping[int, list[tuple[int, int]]]
    #: The rows that are struck through from end to end. `rows` adds each as it comes to it.
    struck_out: set[int]


def is_workbook(source: Source) -> bool:
    return source.head(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def sheet_names(source: Source) -> list[str]:
    return [sheet.name for sheet in sheets(source)]


def sheets(source: Source) -> list[Sheet]:
    with _workbook(source) as book:
        return [Sheet(sheet.title, sheet.sheet_state != "visible") for sheet in book.worksheets]


def layout(source: Source, name: str) -> Layout:
    """openpyxl gives these only if it holds the whole sheet in memory."""
    from openpyxl.utils import column_index_from_string

    hidden, merged, text = set[int](), set[tuple[bytes, bytes, bytes]](), b""
    with _workbook(source) as book, book[name]._get_source() as xml:
        while chunk := xml.read(_CHUNK):
            text = text[-_LONGEST_TAG:] + chunk
            hidden.update(map(int, _HIDDEN_ROW.findall(text)))
            merged.update(_MERGED.findall(text))
        down: dict[int, list[tuple[int, int]]] = {}
        for column, first, last in merged:
            at = column_index_from_string(column.decode()) - 1
            down.setdefault(int(first), []).append((at, int(last)))
    return Layout(sorted(hidden), down, set())


def rows(
    source: Source, name: str, layout: Layout | None = None, header_row: int = 0
) -> Iterator[Row]:
    """With a `layout`, a date or a name that is merged over several rows is in each of them."""
    running: dict[int, tuple[int, str]] = {}
    with _workbook(source) as book:
        sheet = book[name]
        sheet.reset_dimensions()  # many programs write wrong ones
        for number, cells in enumerate(sheet.iter_rows(), 1):
            texts = [_text(cell) for cell in cells]
            if layout is not None and number > header_row and any(texts):
                if all(cell.font.strike for cell in cells if cell.value is not None):
                    layout.struck_out.add(number)
                for at, (last, text) in running.items():
                    if number <= last:
                        texts += [""] * (at + 1 - len(texts))
                        texts[at] = text
                for at, last in layout.merged_down.get(number, ()):
                    # A merged count is that of its rows together.
                    if not _AN_AMOUNT.fullmatch(text := "".join(texts[at : at + 1])):
                        running[at] = last, text
            yield number, texts


@contextlib.contextmanager
def _workbook(source: Source) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and such that it drops
    try:
        with source.path.open("rb") as file:
            _refuse_if_too_large(source.name, zipfile.ZipFile(file).infolist())
            yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    except InputError:
        raise
    except Exception:  # openpyxl lets through whatever its parsers raise
        raise InputError(
            f"{source.name} is damaged, locked by a password, or not an XLSX workbook. "
            "Save it again as .xlsx or CSV."
        ) from None


def _refuse_if_too_large(name: str, parts: list[zipfile.ZipInfo]) -> None:
    if sum(part.file_size for part in parts) > MAX_BYTES:
        raise too_large(f"{name}, unpacked,")
    if (
        sum(part.file_size for part in parts if "/worksheets/" not in part.filename)
        > MAX_TEXT_BYTES
    ):
        raise too_large(f"What {name} holds beside its rows", MAX_TEXT_BYTES)


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, date | time):
        return value.isoformat()
    if type(value) in (int, float) and value % 1 == 0 and abs(value) < 1e15:
        # A format of 000000 is how a sheet shows a serial's leading zeros.
        padded = set(cell.number_format) == {"0"}
        return str(int(value)).zfill(len(cell.number_format) if padded else 0)
    return str(value).strip()
