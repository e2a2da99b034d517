"""JSON as a table: a list of objects, such a list under a key, or an object on each line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gputui.core.errors import InputError
from gputui.core.tables.headers import Row
from gputui.core.tables.source import MAX_LINE, Source
from gputui.core.text import clean

MAX_KEYS = 200
_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*(?:\{|\]\s*$))')
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_SPACE = re.compile(r"\s*")
# Numbers stay as they were written, as in any other table.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def is_json(source: Source) -> bool:
    with source.text() as text:
        return _START.match(text.read(4096)) is not None


def keys_of(source: Source, key: str | None) -> list[str]:
    """Of all its objects, since each may leave some out."""
    keys: dict[str, str] = {}
    for record in records(source, key):
        keys |= record
        if len(keys) > MAX_KEYS:
            raise InputError(
                f"{source.name} has over {MAX_KEYS} keys. Give an object for each row."
            )
    return list(keys)


def rows(source: Source, key: str | None, keys: list[str]) -> Iterator[Row]:
    for number, record in enumerate(records(source, key), 1):
        yield number, [record.get(name, "") for name in keys]


def records(source: Source, key: str | None = None) -> Iterator[dict[str, str]]:
    with source.text() as text:
        cursor = _Cursor(text, source.name)
        for number, value in enumerate(_values(cursor, key), 1):
            if not isinstance(value, dict):
                raise InputError(
                    f"{source.name}, row {number}, is not an object. Give one for each row."
                )
            yield _flat(value)


def _values(cursor: "_Cursor", key: str | None) -> Iterator[Any]:
    if cursor.peek() == "{" and cursor.is_wrapper():
        yield from _wrapped(cursor, key)
    while cursor.peek():
        yield from cursor.items() if cursor.peek() == "[" else [cursor.value()]


def _wrapped(cursor: "_Cursor", key: str | None) -> Iterator[Any]:
    lists = []
    for _ in cursor.members("{", "}"):
        name = str(cursor.value())
        cursor.take(":")
        if not cursor.at_list_of_objects():
            cursor.value()
            continue
        lists.append(name)
        yield from (item for item in cursor.items() if key in (None, name))
    if key not in lists if key else lists[1:]:
        raise InputError(
            f"{cursor.name} has the lists {clean(', '.join(lists), 200)}. Name one with --sheet."
        )


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, str]:
    cells: dict[str, str] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            cells |= _flat(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            cells[prefix + name] = value.strip()
        else:
            cells[prefix + name] = "" if value in (None, []) else json.dumps(value)
    return cells


class _Cursor:
    """Walks a document of any size, and decodes one small value of it at a time."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self.name, self._stream = name, stream
        self._text, self._at, self._lines_before, self._ended = "", 0, 0, False

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._at = self._past_space(self._at)
            if self._ended or len(self._text) - self._at >= MAX_LINE:
                return self._text[self._at : self._at + 1]
            more = self._stream.read(MAX_LINE)
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._error(self._at, f"Expecting {mark!r}")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            raise self._error(error.pos, error.msg) from None
        except RecursionError:
            raise self._error(self._at, "Nested too deeply") from None
        return value

    def members(self, opening: str, closing: str) -> Iterator[None]:
        self.take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.take(",")
        self.take(closing)

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self.members("[", "]"))

    def at_list_of_objects(self) -> bool:
        self.peek()
        return _LIST_OF_OBJECTS.match(self._text, self._at) is not None

    def is_wrapper(self) -> bool:
        """Whether the object here holds the rows, and is not the first of them."""
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except (json.JSONDecodeError, RecursionError):
            return True  # too long for a row; or broken, which the walk will explain
        lists = (each for each in value.values() if isinstance(each, list))
        alone = self._past_space(end) == len(self._text)
        return alone and any(not each or isinstance(each[0], dict) for each in lists)

    def _past_space(self, at: int) -> int:
        space = _SPACE.match(self._text, at)
        return space.end() if space else at

    def _error(self, at: int, why: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return InputError(f"{self.name}, line {line}, is broken JSON ({why}). Export it again.")
