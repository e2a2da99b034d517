"""Which runs have a live process. Each locks one byte of a shared file, at its id's offset.

These locks belong to an open file, not a process, so a parent can take one and pass it to a child.
"""

import fcntl
import os
import struct
from pathlib import Path

from gputui.store.database import StoreError, file_identity, lock_path, open_lock_file

_PURPOSE = "runs"
_FLOCK = struct.Struct("hhqqi4x")


def acquire(database: Path, run_id: int) -> int | None:
    """A descriptor that holds the lock until it is closed everywhere, or None if it is taken."""
    with open_lock_file(database, _PURPOSE) as file:
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _byte(run_id))
        except (BlockingIOError, PermissionError):
            return None
        except OSError as error:
            raise StoreError(database, error) from None
        return os.dup(file.fileno())


def is_held(database: Path, run_id: int) -> bool:
    """Creates nothing, so a reader needs no right to write, and brings no deleted folder back."""
    try:
        with lock_path(database, _PURPOSE).open("rb") as file:
            kind, *_ = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _byte(run_id)))
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StoreError(database, error) from None
    return bool(kind != fcntl.F_UNLCK)


def identity(database: Path) -> tuple[int, int] | None:
    """Changes when the file is deleted. A lock in the old one then keeps nobody out."""
    return file_identity(lock_path(database, _PURPOSE))


def _byte(run_id: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, run_id, 1, 0)
