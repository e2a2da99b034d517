"""Connects to the recorder's socket, and makes sure that it is one to trust and to mirror."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.fleet.messages import read_frame
from gputui.monitoring.sharing import access, frames, identity

ANSWER_WITHIN_S = 3.0
NO_ANSWER = "the recorder does not answer"
GONE = "the recorder has gone, or is on another host"
NO_SOCKET = "the recorder has no socket: it is an older release, or its log says why"
STILL_CONNECTING = "the recorder is still connecting"
UNREADABLE = "the recorder sends what this gputui cannot read"
_BUFFER_BYTES = 4 << 20


class NotAttachedError(GputuiError):
    """Its text says why."""


def _connect(connection: socket.socket, database_path: Path) -> None:
    path = access.socket_path(database_path)
    connection.setblocking(False)
    try:
        connection.connect(str(path))
        peer, database = access.peer_of(connection), database_path.stat()
        owner = path.stat().st_uid
    except FileNotFoundError:
        raise NotAttachedError(NO_SOCKET) from None
    except ConnectionRefusedError:
        raise NotAttachedError(GONE) from None
    except PermissionError:
        raise NotAttachedError("the recorder admits only the database's group") from None
    except BlockingIOError:
        raise NotAttachedError(NO_ANSWER) from None
    except OSError as error:
        raise NotAttachedError(f"cannot use {path}: {error.strerror or error}") from None
    if not access.is_of_team(peer, database):
        raise NotAttachedError(
            f"the socket is served by uid {peer.uid}, who is not in the database's group"
        )
    if owner not in (peer.uid, database.st_uid, 0):
        raise NotAttachedError(f"the socket belongs to uid {owner}, who does not serve it")


@contextlib.asynccontextmanager
async def connected(site: Site, ours: frames.Hello) -> AsyncIterator[asyncio.StreamReader]:
    """The stream of frames after the `Hello`. A recorder that hangs is waited for."""
    with socket.socket(socket.AF_UNIX) as connection:
        _connect(connection, site.database_path)
        stream, writer = await asyncio.open_unix_connection(
            sock=connection.dup(), limit=_BUFFER_BYTES
        )
        try:
            if (body := await read_frame(stream)) is None:
                raise NotAttachedError(GONE)
            theirs = frames.decode_hello(body)
            ours = await asyncio.to_thread(identity.with_same_racks, site, ours, theirs)
            if reason := identity.difference(ours, theirs):
                raise NotAttachedError(reason)
            yield stream
        except msgspec.DecodeError:
            raise NotAttachedError(UNREADABLE) from None
        finally:
            writer.close()


async def why_not(site: Site) -> str | None:
    """Why a monitor here would not attach, or None if it would."""
    ours = await identity.hello_of(site)
    try:
        async with asyncio.timeout(ANSWER_WITHIN_S), connected(site, ours):
            return None
    except TimeoutError:
        return NO_ANSWER
    except NotAttachedError as error:
        return str(error)
