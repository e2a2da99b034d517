"""One connection, which any thread may use, and whose errors are written for an operator."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputui.store.database import DatabaseGoneError, StoreError, file_identity, open_database

if TYPE_CHECKING:
    from sqlite_utils.db import Table

Row = dict[str, Any]
Parameters = Sequence[Any] | dict[str, Any]


class Connection:
    """Read with `rows` and `select`. Write inside `writing()`, with `table` or with SQL on `db`."""

    def __init__(self, path: Path) -> None:
        from gputui.store import tables  # slow to import

        self.path = path
        self.db = open_database(path)
        self._absolute_path = path.absolute()
        self._identity = file_identity(path)
        self._database = tables.SharedDatabase(self.db)
        self._table_type = tables.ExistingTable
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            self.db.close()

    def require_same_file(self) -> None:
        """SQLite goes on writing to a file that was deleted, where nobody can read it."""
        if file_identity(self._absolute_path) != self._identity:
            raise DatabaseGoneError(self.path)

    def rows(
        self,
        table: str,
        where: str | None = None,
        parameters: Parameters = (),
        *,
        columns: Sequence[str] = ("*",),
        order_by: str | None = None,
        limit: int | None = None,
    ) -> list[Row]:
        """Rows of one table, by column name."""
        with self._locked():
            select = ", ".join(columns)
            return list(self.table(table).rows_where(where, parameters, order_by, select, limit))

    def select(self, sql: str, parameters: Parameters = ()) -> list[Row]:
        """Rows of a join or an aggregate, by column name."""
        with self._locked():
            return list(self._database.query(sql, parameters))

    def query(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """Rows as tuples: for one or two columns, and for bulk reads, where names cost time."""
        with self._locked():
            return self.db.execute(sql, parameters).fetchall()

    def table(self, name: str) -> "Table":
        """Inside a write."""
        return self._table_type(self._database, name)

    def insert(self, table: str, columns: Mapping[str, object]) -> int:
        """Inside a write. Returns the row's id."""
        return self.table(table).insert(dict(columns)).last_rowid or 0

    def update(self, table: str, columns: Mapping[str, object], **key: object) -> None:
        """Inside a write. Changes the rows that match `key`, if there are any."""
        target, where = self.table(table), " AND ".join(f"{name} = :{name}" for name in key)
        for primary_key, _ in list(target.pks_and_rows_where(where, key)):
            target.update(primary_key, dict(columns))

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction. Inside it, sqlite-utils sets savepoints and never commits."""
        # IMMEDIATE waits for the write lock. sqlite-utils' `atomic()` is deferred, and would fail
        # at once if another process wrote between our read and our write.
        with self._locked(), self.db:
            self.db.execute("BEGIN IMMEDIATE")
            self.require_same_file()  # after the wait for the lock, which can be long
            yield self.db

    @contextlib.contextmanager
    def scratch(self) -> Iterator[sqlite3.Connection]:
        """A transaction that writes only temporary tables, and so needs no lock on the file."""
        with self._locked(), self._database.atomic():
            yield self.db

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps other threads out, and turns SQLite's errors into `StoreError`."""
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise StoreError(self.path, error) from None
