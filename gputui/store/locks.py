"""A lock that a team shares. Its holder writes its name in the file, for whoever has to wait."""

import contextlib
import fcntl
import os
import pwd
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

import msgspec

from gputui.core.errors import GputuiError
from gputui.core.text import clean, timestamp

_POLL_S = 0.05
# A healthy holder is mostly done by then. A process under a debugger stops for less.
_NAME_AFTER_S = 0.5

#: Called once, with a sentence that names the holder, when this task has to wait for a lock.
on_lock_wait: ContextVar[Callable[[str], None] | None] = ContextVar("on_lock_wait", default=None)


class LockHeldError(GputuiError):
    """Another process holds the lock, and waiting has not helped or would not."""


class Holder(msgspec.Struct, frozen=True):
    user: str
    pid: int
    host: str
    command: str
    since: int

    def __str__(self) -> str:
        return clean(
            f"{self.user}'s `{self.command}` (process {self.pid} on {self.host}), "
            f"since {timestamp(min(max(self.since, 0), 2**33))}",
            400,
        )

    def state(self) -> Literal["stopped", "gone", "unknown"]:
        if self.host != socket.gethostname() or not 0 < self.pid < 2**31:
            return "unknown"
        try:
            with contextlib.suppress(PermissionError):
                os.kill(self.pid, 0)
            status = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2]
        except OSError as error:
            return "gone" if isinstance(error, ProcessLookupError) else "unknown"
        return "stopped" if status[:1] in (b"T", b"t") else "unknown"


def pauses_until_locked(descriptor: int, path: Path, wait_s: float) -> Iterator[float]:
    """Takes the lock. Between tries it yields the time to sleep, so that any caller can wait."""
    began = running_at = time.monotonic()
    named: list[Holder | None] = []
    while not try_to_lock(descriptor):
        now, holder = time.monotonic(), _holder(descriptor)
        stopped = holder is not None and holder.state() == "stopped"
        running_at = running_at if stopped else now
        if now - began >= wait_s or now - running_at >= _NAME_AFTER_S:
            raise LockHeldError(_refusal(path, holder, stopped))
        is_news = not stopped and holder not in named and (holder or not named)
        if is_news and now - began >= _NAME_AFTER_S and (listener := on_lock_wait.get()):
            named.append(holder)
            who = holder or "another gputui"
            listener(f"Waiting up to {wait_s:.0f} s for {path.name}, which is held by {who}.")
        yield _POLL_S


@contextlib.contextmanager
def signed(descriptor: int) -> Iterator[None]:
    """Names this process in a lock that it holds. On a full disk the lock works without a name."""
    command = " ".join(["gputui", *sys.argv[1:]])[:120]
    holder = Holder(_user(), os.getpid(), socket.gethostname(), clean(command), int(time.time()))
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, msgspec.json.encode(holder), 0)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)


def try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder(descriptor: int) -> Holder | None:
    try:
        holder = msgspec.json.decode(os.pread(descriptor, 4096, 0), type=Holder)
    except (OSError, ValueError):
        return None
    return None if holder.state() == "gone" else holder  # it was killed, and left its name


def _refusal(path: Path, holder: Holder | None, stopped: bool) -> str:
    if holder is None:
        return f"Another gputui holds {path}. Find it with `fuser`, and try again."
    fix = (
        f"That process is stopped. Continue it (`kill -CONT {holder.pid}`) or end it "
        f"(`kill -9 {holder.pid}`), and try again."
        if stopped
        else "Try again when it is done, or end it if it is stopped or stuck."
    )
    return f"{path.name} is held by {holder}. {fix}"


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid{os.getuid()}"
