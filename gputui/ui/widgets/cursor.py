"""A list that reorders beneath its cursor, and the words that filter it."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from gputui.core import hostlist
from gputui.core.errors import InputError

T = TypeVar("T")


class Query:
    """Every word must match, as text or as a host range; a word that starts with ! must not."""

    def __init__(self, text: str = "") -> None:
        self.text = text.strip()
        self._terms = [
            (not word.startswith("!"), term, _hosts_in(term))
            for word in text.lower().split()
            if (term := word.removeprefix("!"))
        ]

    def matches(self, words: Iterable[str | None], hosts: Iterable[str]) -> bool:
        names = [host.lower() for host in hosts]
        described = " ".join([*names, *filter(None, words)]).lower()
        return all(
            (term in described or not named.isdisjoint(names)) == wanted
            for wanted, term, named in self._terms
        )


def _hosts_in(term: str) -> set[str]:
    if "[" in term or "," in term:
        with contextlib.suppress(InputError):  # it may be half typed
            return set(hostlist.expand(term))
    return set()


class CursorList(Generic[T]):
    """The cursor stays on the top row until it is moved. It then follows that row's key."""

    def __init__(self, key: Callable[[T], Hashable]) -> None:
        self._key = key
        self._followed: Hashable | None = None
        self.query = Query()
        self.rows: list[T] = []
        self.cursor = 0

    def listed(self) -> list[T]:
        """The rows that match the query now, in order."""
        raise NotImplementedError

    @property
    def current(self) -> T | None:
        return self.rows[self.cursor] if self.rows else None

    def arrange(self) -> None:
        self.rows = self.listed()
        if self._followed is None:
            self.cursor = 0
        elif self.cursor >= len(self.rows) or self._key(self.rows[self.cursor]) != self._followed:
            keys = [self._key(row) for row in self.rows]
            self.move_to(keys.index(self._followed) if self._followed in keys else self.cursor)

    def move_to(self, row: int) -> None:
        self.cursor = max(0, min(row, len(self.rows) - 1))
        self._followed = self._key(self.rows[self.cursor]) if self.rows else None

    def hold(self) -> T | None:
        """The row that the operator acts on, which the cursor follows from here on."""
        self.move_to(self.cursor)
        return self.current

    def return_to_top(self) -> None:
        self._followed, self.cursor = None, 0

    def filter(self, query: str) -> None:
        self.query = Query(query)
        self.return_to_top()
        self.arrange()
