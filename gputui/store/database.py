"""Opens the file: checks that it is gputui's, picks a safe journal mode and migrates it."""

import contextlib
import os
import re
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

from gputui.core.errors import GputuiError, InputError
from gputui.store.locks import LockHeldError as LockHeldError
from gputui.store.locks import pauses_until_locked, signed
from gputui.store.schema import APPLICATION_ID, MIGRATIONS

_BUSY_TIMEOUT_S = 10
_LOCK_TIMEOUT_S = 120
_TEAM_MODE = 0o660
_NETWORK_FILESYSTEMS = re.compile(r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|weka|panfs|fuse\.|9p")
_USE_ANOTHER_FILE = "Name another file with --db."


class StoreError(GputuiError):
    def __init__(self, path: Path, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) else str(error)
        fixes = {
            "full": "Free some space there, or name another file with --db.",
            "I/O": "Check that disk's free space, your quota and the kernel log.",
            "locked": "Find the process that holds it (`fuser`), and try again.",
            "readonly": "Ask to be added to the group that owns it and its folder.",
            "malformed": "Restore it from a backup, or name another file with --db.",
        }
        fix = next((fix for word, fix in fixes.items() if word in str(cause)), _USE_ANOTHER_FILE)
        super().__init__(f"Cannot use the database {path}: {cause}. {fix}")


class DatabaseGoneError(StoreError):
    """The open file is no longer the one at its path, so nobody else would see a write."""

    def __init__(self, path: Path) -> None:
        GputuiError.__init__(
            self,
            f"The database {path} was deleted or replaced after this gputui opened it, so nothing "
            "is stored and no action is taken. Restore it and restart gputui. A new file has no "
            "audit log, pauses or tripped breaker.",
        )


class UnavailableError(InputError):
    """The file cannot be opened now, though it may be later."""


def open_database(path: Path) -> sqlite3.Connection:
    try:
        _create_if_absent(path)
        _refuse_if_foreign(path)
        db = sqlite3.connect(
            path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        try:
            _prepare(db, path)
        except BaseException:
            db.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise UnavailableError(str(StoreError(path, error))) from None
    except StoreError as error:
        raise UnavailableError(str(error)) from None
    return db


def lock_path(database: Path, purpose: str) -> Path:
    return database.with_name(f"{database.name}.{purpose}.lock")


def lock_file(database: Path, purpose: str) -> Path:
    """`lock_path`, with the file created for the whole team if it is not there."""
    path = lock_path(database, purpose)
    _create_if_absent(path)
    return path


def open_lock_file(database: Path, purpose: str) -> BinaryIO:
    try:
        return lock_file(database, purpose).open("r+b")
    except OSError as error:
        raise StoreError(database, error) from None


@contextlib.contextmanager
def file_lock(database: Path, purpose: str, *, wait_s: float | None = None) -> Iterator[None]:
    """Locks out every other gputui that uses this database. The kernel unlocks it if we die.

    Raises `LockHeldError` after `wait_s`, or at once if the holder is stopped. A task waits with
    `async_file_lock`: a thread that waits here cannot be cancelled, and delays the process's exit.
    """
    with open_lock_file(database, purpose) as file:
        for pause_s in _pauses_until_locked(file, database, wait_s):
            time.sleep(pause_s)
        with signed(file.fileno()):
            yield


@contextlib.asynccontextmanager
async def async_file_lock(
    database: Path, purpose: str, *, wait_s: float | None = None
) -> AsyncIterator[None]:
    """The same lock as `file_lock`. It waits on the event loop, so the wait can be cancelled."""
    import asyncio  # most commands that read the database need none

    with open_lock_file(database, purpose) as file:
        for pause_s in _pauses_until_locked(file, database, wait_s):
            await asyncio.sleep(pause_s)
        with signed(file.fileno()):
            yield


def _pauses_until_locked(file: BinaryIO, database: Path, wait_s: float | None) -> Iterator[float]:
    try:
        yield from pauses_until_locked(
            file.fileno(), Path(file.name), _LOCK_TIMEOUT_S if wait_s is None else wait_s
        )
    except OSError as error:  # such as NFS without its lock service
        raise StoreError(database, error) from None


def file_identity(path: Path) -> tuple[int, int] | None:
    """None if there is no such file. No other file can take the identity of one that is open."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreError(path, error) from None
    return status.st_dev, status.st_ino


def filesystem_of(path: Path, mounts: str) -> str:
    """The type of the filesystem that holds `path`, given the text of /proc/mounts."""
    rows = [line.split() for line in mounts.splitlines()]
    types = {Path(row[1].replace("\\040", " ")): row[2] for row in rows if len(row) > 2}
    return next((types[folder] for folder in path.parents if folder in types), "")


def journal_mode_for(filesystem: str) -> str:
    """WAL needs memory that all its users share, which a network filesystem cannot give."""
    return "delete" if _NETWORK_FILESYSTEMS.match(filesystem) else "wal"


def _create_if_absent(path: Path) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _TEAM_MODE)
        os.fchmod(descriptor, _TEAM_MODE)  # whatever the umask
        os.close(descriptor)


def _refuse_if_foreign(path: Path) -> None:
    """Reads only the header, because SQLite may write to a file when it opens it."""
    if not path.is_file():
        raise InputError(f"The database {path} is not a regular file. {_USE_ANOTHER_FILE}")
    if path.stat().st_size and _application_id(path) != APPLICATION_ID:
        raise InputError(
            f"{path} is not a gputui database, and was left untouched. {_USE_ANOTHER_FILE}"
        )


def _application_id(path: Path) -> int | None:
    # Not by open(): closing that would drop the locks of this process's other connections.
    with contextlib.closing(
        sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
    ) as db:
        try:
            # In a checkpoint the header counts pages that are not in the file yet. SQLite calls
            # that malformed unless this is on. An immutable file is still never written.
            db.execute("PRAGMA writable_schema = ON")
            return int(db.execute("PRAGMA application_id").fetchone()[0])
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            return None


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    from gputui.store import migrate  # slow to import

    applied = migrate.applied(db)
    if applied - MIGRATIONS.keys():
        raise InputError(
            f"{path} was written by a newer gputui, and was left untouched. Upgrade gputui."
        )
    mounts = Path("/proc/mounts")
    mode = journal_mode_for(
        filesystem_of(path.resolve(), mounts.read_text()) if mounts.exists() else ""
    )
    if applied and not os.access(path, os.W_OK, effective_ids=True):
        migrate.create_temporary_tables(db)
    elif MIGRATIONS.keys() - applied:
        with file_lock(path, "migrate"):
            # Before WAL is on, so that the id reaches the file's header at once.
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            # Before the migrations, since this branch never runs again once they are applied.
            db.execute(f"PRAGMA journal_mode = {mode}")
            migrate.apply_pending(db)
    elif mode == "delete" and db.execute("PRAGMA journal_mode").fetchone() == ("wal",):
        db.execute("PRAGMA journal_mode = delete")  # the file was moved onto a network filesystem
