"""The other transport: one process of the system's ssh for each program that runs on a node."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import IO

import asyncssh

from gputui.core.model import LinkProblem
from gputui.fleet import payload, problems
from gputui.fleet.messages import SshSettings
from gputui.fleet.problems import LinkError
from gputui.fleet.ssh import command, errors
from gputui.fleet.ssh.builtin import Listener, Write
from gputui.fleet.ssh.config import Route, Routes
from gputui.fleet.ssh.connector import (
    HANDSHAKES_PER_SERVER,
    LOGIN_WITHIN_S,
    JumpFailure,
    jump_failure,
)
from gputui.fleet.ssh.host_keys import KnownHosts
from gputui.fleet.ssh.limiter import LoginLimiter
from gputui.fleet.ssh.reaper import ProcessReaper

_SSH_FAILED = 255
_STARTS = 16
_START_SLOT_S = 0.5
_JUMP_SLOT_S = 2.0
# A helper that has left ssh's process group may hold its stderr open for ever.
_STDERR_GRACE_S = 1.0


class _Ssh(asyncio.SubprocessProtocol):
    """One process. Its first output shows that the login worked."""

    transport: asyncio.SubprocessTransport

    def __init__(self, listener: Listener | None, reaper: ProcessReaper) -> None:
        self._listener = listener
        self._reaper = reaper
        self.errors = b""
        self.logged_in = False
        self.settled = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        self._group = self.transport.get_pid()
        self._reaper.track(self._group)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1 and not self.logged_in:
            self.logged_in = True
            self.settled.set()
        if fd == 2 and not self.logged_in:
            self.errors = (self.errors + data)[-4096:]
        if self._listener is not None:
            (self._listener.output_received if fd == 1 else self._listener.errors_received)(data)

    def process_exited(self) -> None:
        self._reaper.end(self._group)
        asyncio.get_running_loop().call_later(_STDERR_GRACE_S, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.settled.set()
        listener, self._listener = self._listener, None
        if listener is not None and self.status is not None:
            listener.ended(self.status)
        elif listener is not None and self.logged_in:
            listener.ended(None)

    @property
    def status(self) -> int | None:
        """The remote program's exit status. None if ssh itself failed or was killed."""
        status = self.transport.get_returncode()
        return status if status is not None and 0 <= status < _SSH_FAILED else None

    def write(self, data: bytes) -> None:
        stdin: asyncio.WriteTransport = self.transport.get_pipe_transport(0)  # type: ignore[assignment]
        if stdin is not None and not stdin.is_closing():
            stdin.write(data)

    def end(self) -> None:
        self._listener = None
        self._reaper.end(self._group)
        self.transport.close()


class _HopError(Exception):
    def __init__(self, index: int, problem: LinkProblem) -> None:
        self.index = index
        self.problem = problem


class SystemSsh:
    def __init__(self, settings: SshSettings, routes: Routes | None = None) -> None:
        self._settings = settings
        self.routes = routes or Routes(settings.config_file)
        self._known_hosts = KnownHosts(settings.own_known_hosts)
        self._reaper = ProcessReaper()
        self._starts = LoginLimiter(_STARTS, _START_SLOT_S)
        self._per_server: defaultdict[tuple[object, ...], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(HANDSHAKES_PER_SERVER)
        )
        self._per_jump_host: defaultdict[str, LoginLimiter] = defaultdict(
            lambda: LoginLimiter(HANDSHAKES_PER_SERVER, _JUMP_SLOT_S)
        )
        self._jump_failures: dict[tuple[Route, ...], JumpFailure] = {}
        self._working_jumps: set[tuple[Route, ...]] = {()}
        self._first_logins: defaultdict[tuple[Route, ...], LoginLimiter] = defaultdict(
            lambda: LoginLimiter(1, _JUMP_SLOT_S)
        )

    @contextlib.asynccontextmanager
    async def launch(
        self, host: str, python: str | None, listener: Listener, role: str
    ) -> AsyncIterator[Write]:
        remote = f"echo; exec {payload.remote_command(python, role)}"
        ssh = await self._log_in(await self.routes.hops_to(host), remote, listener)
        try:
            yield ssh.write
        finally:
            ssh.end()

    async def visit(self, host: str) -> None:
        (await self._log_in(await self.routes.hops_to(host), "echo", None)).end()

    def forget(self, host: str) -> None:
        """No connection is kept."""

    def close(self) -> None:
        self._reaper.close()

    async def _log_in(self, hops: Sequence[Route], remote: str, listener: Listener | None) -> _Ssh:
        *ahead, route = hops
        jumps = () if route.has_control_socket else tuple(ahead)
        async with (
            self._per_server[route.server],
            self._alone_at_first(jumps),
            self._per_jump_host[jumps[0].name].take() if jumps else contextlib.nullcontext(),
        ):
            self._limit_jump_host_retries(jumps)
            try:
                ssh = await self._start(hops, remote, listener)
            except _HopError as failed:
                error = LinkError(await self._explained(hops[: failed.index + 1], failed.problem))
                if failed.index == len(ahead):
                    self._got_past(jumps)
                    self.routes.doubt(route.name)
                    raise error from None
                error = error.at_jump_host(hops[failed.index].name)
                last = self._jump_failures.get(tuple(ahead))
                self._jump_failures[tuple(ahead)] = jump_failure(error.problem, last)
                self._working_jumps.discard(tuple(ahead))
                raise error from None
            self._got_past(jumps)
            return ssh

    @contextlib.asynccontextmanager
    async def _alone_at_first(self, jumps: tuple[Route, ...]) -> AsyncIterator[None]:
        """A few refused logins at once are enough for sshd to block this host."""
        async with contextlib.AsyncExitStack() as turn:
            if jumps not in self._working_jumps:
                await turn.enter_async_context(self._first_logins[jumps].take())
            if jumps in self._working_jumps:
                await turn.aclose()
            yield

    def _got_past(self, jumps: tuple[Route, ...]) -> None:
        self._jump_failures.pop(jumps, None)
        self._working_jumps.add(jumps)

    def _limit_jump_host_retries(self, jumps: tuple[Route, ...]) -> None:
        """Lets one node at a time retry a failing jump host: sites ban hosts that keep trying."""
        if last := self._jump_failures.get(jumps):
            if time.monotonic() < last.retry_at:
                raise LinkError(last.problem)
            self._jump_failures[jumps] = last._replace(retry_at=time.monotonic() + last.wait_s)

    async def _start(
        self,
        hops: Sequence[Route],
        remote: str,
        listener: Listener | None,
        overrides: Mapping[str, str] | None = None,
    ) -> _Ssh:
        ssh = _Ssh(listener, self._reaper)
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._starts.take())
            try:
                logs = [stack.enter_context(_unlinked_file()) for _ in hops]
                paths = list(map(_path_of, logs))
                await asyncio.get_running_loop().subprocess_exec(
                    lambda: ssh,
                    *command.command(hops, paths, self._settings, overrides),
                    remote,
                    # sh reads our ProxyCommand. No terminal and no askpass: no helper can prompt.
                    env=os.environ
                    | {"SSH_ASKPASS_REQUIRE": "never"}
                    | ({"SHELL": "/bin/sh"} if len(hops) > 1 else {}),
                    start_new_session=True,
                )
            except OSError as error:
                raise LinkError(problems.connection_problem(error)) from None
            on_failure = stack.enter_context(contextlib.ExitStack())
            on_failure.callback(ssh.end)
            try:
                async with asyncio.timeout(command.connect_timeout_s(hops) + LOGIN_WITHIN_S):
                    await ssh.settled.wait()
            except TimeoutError:
                raise _HopError(len(hops) - 1, problems.TIMED_OUT) from None
            if not ssh.logged_in and ssh.status is None:
                message = [log.read().decode(errors="replace") for log in logs]
                raise _HopError(*errors.failure(hops, message, ssh.errors))
            on_failure.pop_all()
            return ssh

    async def _explained(self, hops: Sequence[Route], problem: LinkProblem) -> LinkProblem:
        if problem is not errors.UNVERIFIED:
            return problem
        with _unlinked_file() as seen:
            with contextlib.suppress(_HopError):  # expected, since no credential is offered
                fetching = command.key_fetching(_path_of(seen))
                (await self._start(hops, "exit", None, fetching)).end()
            try:
                key = asyncssh.import_public_key(seen.readline().partition(b" ")[2])
            except ValueError:
                return problem
        await self._known_hosts.search(hops[-1])
        return self._known_hosts.problem_with(hops[-1], key)


def _unlinked_file() -> IO[bytes]:
    """An unlinked temporary file, which cannot be left behind."""
    return tempfile.TemporaryFile()


def _path_of(file: IO[bytes]) -> str:
    """ssh closes the descriptors that it inherits, so it needs a path."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
