"""One connection, which any thread may use, and whose errors are fit for an operator to read."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from gputui.store.database import StoreError, open_database


class Connection:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = open_database(path)
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            self.db.close()

    def query(self, sql: str, parameters: Sequence[Any] | dict[str, Any] = ()) -> list[Any]:
        with self._lock, self._explaining_errors():
            return self.db.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Database]:
        # IMMEDIATE waits its turn for the write lock. A deferred one could only fail later.
        with self._lock, self._explaining_errors(), self.db.conn:
            self.db.execute("BEGIN IMMEDIATE")
            yield self.db

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Database]:
        """For writes to temporary tables alone, which need no lock on the file."""
        with self._lock, self._explaining_errors(), self.db.conn:
            self.db.execute("BEGIN")
            yield self.db

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(self.path, error) from None
