"""Starting the agent's Python: on a node over SSH, or on this host with no SSH at all."""

import asyncio
import contextlib
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Protocol

import asyncssh

from gputui.fleet import payload, problems
from gputui.fleet.messages import SshSettings
from gputui.fleet.ssh.connector import CONNECT_WITHIN_S, Connection, Connector
from gputui.node import bootstrap

Write = Callable[[bytes], None]


class Listener(Protocol):
    def output_received(self, data: bytes) -> None: ...

    def errors_received(self, data: bytes) -> None: ...

    def ended(self, status: int | None) -> None:
        """`status` is None when the connection ended before the program did."""


class _SshSession(asyncssh.SSHClientSession[bytes]):
    """Callbacks, not stream readers: a task switch for each sample would double the cost."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._status: int | None = None

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if datatype is None:
            self._listener.output_received(data)
        else:
            self._listener.errors_received(data)

    def exit_status_received(self, status: int) -> None:
        self._status = status

    def exit_signal_received(self, signal: str, core_dumped: bool, msg: str, lang: str) -> None:
        self._status = -1

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.ended(self._status)


class BuiltInSsh:
    """asyncssh, with one connection per host that all sessions share."""

    def __init__(self, settings: SshSettings) -> None:
        self._connector = Connector(settings)
        self.routes = self._connector.routes
        self._connections: dict[str, Connection] = {}
        self._connecting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def launch(
        self, host: str, python: str | None, listener: Listener, role: str
    ) -> AsyncIterator[Write]:
        connection = await self._connection(host)
        if role == "agent":  # its samples show that it is alive, and each would reset a timer
            connection.set_keepalive(0)
        async with _in_session(connection, python, listener, role) as write:
            yield write

    async def visit(self, host: str) -> None:
        (await self._connect(host)).close()

    def forget(self, host: str) -> None:
        if connection := self._connections.pop(host, None):
            connection.abort()

    def close(self) -> None:
        for connection in self._connections.values():
            connection.abort()
        self._connector.close()

    async def _connection(self, host: str) -> Connection:
        async with self._connecting[host]:
            if host not in self._connections or self._connections[host].is_closed():
                self._connections[host] = await self._connect(host)
            return self._connections[host]

    async def _connect(self, host: str) -> Connection:
        try:
            return await self._connector.connect(await self.routes.to(host))
        except problems.LinkError as error:
            if not problems.is_at_jump_host(error.problem):
                self.routes.doubt(host)
            raise


@contextlib.asynccontextmanager
async def _in_session(
    connection: Connection, python: str | None, listener: Listener, role: str
) -> AsyncIterator[Write]:
    try:
        async with asyncio.timeout(CONNECT_WITHIN_S):
            channel, _ = await connection.create_session(
                lambda: _SshSession(listener),
                payload.remote_command(python, role),
                request_pty=False,
                encoding=None,
            )
    except (OSError, asyncssh.Error) as error:
        raise problems.LinkError(problems.connection_problem(error)) from None

    def write(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # `ended` reports it
            channel.write(data)

    try:
        yield write
    finally:
        channel.abort()


class _LocalProcess(asyncio.SubprocessProtocol):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._transport: asyncio.SubprocessTransport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self._listener.output_received if fd == 1 else self._listener.errors_received)(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.ended(self._transport.get_returncode() if self._transport else None)


@contextlib.asynccontextmanager
async def locally(
    python: str | None, listener: Listener, role: str = "agent"
) -> AsyncIterator[Write]:
    program = str(Path(python).expanduser()) if python else sys.executable  # noqa: ASYNC240
    try:
        process, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: _LocalProcess(listener), program, *bootstrap.python_arguments(role)
        )
    except OSError:
        raise problems.LinkError(problems.launch_problem(python, 127, b"")) from None
    stdin: asyncio.WriteTransport = process.get_pipe_transport(0)  # type: ignore[assignment]
    try:
        yield lambda data: None if stdin.is_closing() else stdin.write(data)
    finally:
        process.close()
