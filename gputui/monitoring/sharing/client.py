"""Connects to the recorder's socket, and makes sure that it is one to trust and to mirror."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import msgspec

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.fleet.messages import read_frame
from gputui.monitoring.sharing import access, frames, identity

ANSWER_WITHIN_S = 3.0
NO_ANSWER = "the recorder does not answer"
GONE = "the recorder has gone, or is on another host"
UNREADABLE = "the recorder sends what this gputui cannot read"
_BUFFER_BYTES = 4 << 20


class NotAttachedError(GputuiError):
    """Its text says why."""


@contextlib.asynccontextmanager
async def connected(site: Site, ours: frames.Hello) -> AsyncIterator[asyncio.StreamReader]:
    """The stream of frames after the `Hello`. A recorder that hangs is waited for."""
    path = access.socket_path(site.database_path)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            connection.connect(str(path))
            peer, database = access.peer_of(connection), site.database_path.stat()
        except (FileNotFoundError, ConnectionRefusedError):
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
        stream, writer = await asyncio.open_unix_connection(
            sock=connection.dup(), limit=_BUFFER_BYTES
        )
        try:
            if (body := await read_frame(stream)) is None:
                raise NotAttachedError(GONE)
            if reason := identity.difference(ours, frames.decode_hello(body)):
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
