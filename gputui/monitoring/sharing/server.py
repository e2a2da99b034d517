"""The recorder's end of the socket. It only sends, and never waits for a client."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections import deque
from typing import TYPE_CHECKING

from gputui.core.errors import explained
from gputui.core.timeslice import in_slices
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.sharing import access, identity
from gputui.monitoring.sharing.frames import Frame, Hello, encoded
from gputui.monitoring.sharing.publisher import Publisher
from gputui.store.database import lock_file
from gputui.store.locks import try_to_lock

if TYPE_CHECKING:
    from gputui.monitoring.monitor import Monitor

_MAX_UNSENT_BYTES = 64 << 20
# A large fleet gets more: one tick can carry every node's health and ranks.
_UNSENT_BYTES_A_NODE = 16 << 10
_MAX_UNREAD_S = 30
_MAX_CLIENTS = 128
_TRY_LOCK_EVERY_S = 1
_RETRY_S = 30
_RESOLVED_AT_ONCE = 64
_PART = "the socket"


class _Client:
    def __init__(self, peer: access.Peer) -> None:
        self.peer = peer
        #: Every client holds the same objects, so a slow one adds no copy.
        self.unsent: deque[bytes] = deque()
        self.unsent_bytes = 0
        self.has_unsent = asyncio.Event()
        #: When the frame that it has not taken yet was offered.
        self.offered_at: float | None = None

    async def send(self, connection: socket.socket, data: bytes) -> None:
        self.offered_at = time.monotonic()
        await asyncio.get_running_loop().sock_sendall(connection, data)
        self.offered_at = None

    @property
    def unread_s(self) -> float:
        return 0.0 if self.offered_at is None else time.monotonic() - self.offered_at


async def share(monitor: "Monitor", log: EventLog) -> None:
    """Until it is cancelled. Of several recorders, the one that holds the lock serves."""
    database = monitor.site.database_path
    path = access.socket_path(database)
    while True:
        try:
            with lock_file(path.with_suffix(""), "socket").open("r+b") as lock:
                while not try_to_lock(lock.fileno()):  # noqa: ASYNC110
                    await asyncio.sleep(_TRY_LOCK_EVERY_S)
                await Server(monitor, log).run()
        except OSError as error:
            cause = error.strerror or str(error)
            log.note_part(_PART, f"cannot serve {path}: {cause}. Each UI connects by itself.")
        except Exception as error:  # not even a bug may end the recording
            cause = explained(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
            log.note_part(_PART, cause)
        await asyncio.sleep(_RETRY_S)


class Server:
    def __init__(self, monitor: "Monitor", log: EventLog) -> None:
        self._monitor, self._log = monitor, log
        self._destinations = identity.Destinations(monitor.site)
        self._clients: dict[_Client, asyncio.Task[None]] = {}
        #: None while there is no client, so that an unwatched recorder encodes nothing.
        self._publisher: Publisher | None = None
        self._changed = asyncio.Event()
        #: Held while a tick's frames are queued, so that a client gets all of them or none.
        self._publishing = asyncio.Lock()

    async def run(self) -> None:
        monitor, database = self._monitor, self._monitor.site.database_path
        await monitor.next_tick()
        hello = await identity.hello_of(monitor.site)
        await self._destinations.resolve(list(monitor.hosts.values())[:_RESOLVED_AT_ONCE])
        with access.listen(database) as listener:
            self._log.note_part(_PART)
            monitor.listeners.append(self._changed.set)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._keep_publishing())
                    tasks.create_task(self._keep_resolving())
                    while True:
                        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                        tasks.create_task(self._serve(connection, hello))
            finally:
                monitor.listeners.remove(self._changed.set)
                with contextlib.suppress(OSError):
                    access.socket_path(database).unlink()

    async def _keep_resolving(self) -> None:
        resolved = None
        while True:
            if (hosts := self._monitor.hosts) is not resolved:
                remaining = iter(hosts.values())
                while some := list(itertools.islice(remaining, _RESOLVED_AT_ONCE)):
                    await self._destinations.resolve(some)
            resolved = hosts
            await self._monitor.next_tick()

    async def _keep_publishing(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            async with self._publishing:
                if not self._clients:
                    self._publisher = None
                elif self._publisher is not None:
                    await in_slices(map(self._broadcast, self._publisher.changes()))

    def _broadcast(self, frame: Frame) -> None:
        data = encoded(frame)
        limit = max(_MAX_UNSENT_BYTES, _UNSENT_BYTES_A_NODE * len(self._monitor.nodes))
        for client, task in list(self._clients.items()):
            client.unsent.append(data)
            client.unsent_bytes += len(data)
            client.has_unsent.set()
            if client.unsent_bytes > limit or client.unread_s > _MAX_UNREAD_S:
                del self._clients[client]
                task.cancel()
                self._log.note("dropped", f"process {client.peer.pid}, which stopped reading")

    async def _serve(self, connection: socket.socket, hello: Hello) -> None:
        send = asyncio.get_running_loop().sock_sendall
        with connection, contextlib.suppress(OSError):  # the client has gone
            client = _Client(access.peer_of(connection))
            if not access.is_of_team(client.peer, self._monitor.site.database_path.stat()):
                await send(connection, encoded(Hello("", 0, refused=True)))
            elif len(self._clients) < _MAX_CLIENTS:
                await send(connection, encoded(hello))
                try:
                    await self._feed(client, connection)
                finally:
                    self._clients.pop(client, None)

    async def _feed(self, client: _Client, connection: socket.socket) -> None:
        send, task = client.send, asyncio.current_task()
        assert task is not None
        async with self._publishing:
            if self._publisher is None:
                self._publisher = Publisher(self._monitor, self._destinations.known)
            self._clients[client] = task
            snapshot = self._publisher.snapshot()
            history = self._publisher.history(self._monitor.hosts)
        for frame in snapshot:
            await send(connection, encoded(frame))
            await asyncio.sleep(0)
        while True:
            client.has_unsent.clear()
            if client.unsent:
                data = client.unsent.popleft()
                client.unsent_bytes -= len(data)
                await send(connection, data)
            elif (earlier := next(history, None)) is not None:
                await send(connection, encoded(earlier))
                await asyncio.sleep(0)
            else:
                await client.has_unsent.wait()
