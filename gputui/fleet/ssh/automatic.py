"""The default transport: the built-in client, and the system's ssh for each host that needs it."""

import asyncio
import contextlib
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from gputui.core.model import LinkProblem
from gputui.fleet import problems
from gputui.fleet.messages import SshSettings
from gputui.fleet.problems import LinkError
from gputui.fleet.ssh.builtin import BuiltInSsh, Listener, Write
from gputui.fleet.ssh.config import Route
from gputui.fleet.ssh.grouping import file_version
from gputui.fleet.ssh.openssh import SystemSsh
from gputui.fleet.ssh.support import unsupported_option

_Result = TypeVar("_Result")
_TICKET_CHECK_S = 5.0


class AutomaticSsh:
    def __init__(self, settings: SshSettings) -> None:
        self._built_in = BuiltInSsh(settings)
        self.routes = self._built_in.routes
        self._system = SystemSsh(settings, self.routes)
        #: The hosts that the system's ssh has logged in to, and why it was used.
        self.reasons: dict[str, str] = {}
        self._ticket_check: tuple[float, asyncio.Future[bool]] | None = None

    @contextlib.asynccontextmanager
    async def launch(
        self, host: str, python: str | None, listener: Listener, role: str
    ) -> AsyncIterator[Write]:
        async with contextlib.AsyncExitStack() as stack:
            yield await self._by_either(
                host,
                lambda ssh: stack.enter_async_context(ssh.launch(host, python, listener, role)),
            )

    async def visit(self, host: str) -> None:
        await self._by_either(host, lambda ssh: ssh.visit(host))

    def forget(self, host: str) -> None:
        self._built_in.forget(host)

    def close(self) -> None:
        self._built_in.close()
        self._system.close()

    async def other_login(self, hops: Sequence[Route]) -> str | None:
        """A way to log in that the system's ssh has now, and the built-in client lacks."""
        for hop in hops:
            if hop.has_control_socket:
                return f"your ControlMaster to {hop.name}"
            if hop.policy.other_login:
                return hop.policy.other_login
            if any(file.endswith("_sk") and file_version(file) for file in hop.identity_files):
                return "a security key"
            if hop.policy.trusts_dns:
                return "VerifyHostKeyDNS"
            if hop.policy.uses_kerberos and await self._has_ticket():
                return "Kerberos"
        return None

    async def _by_either(
        self, host: str, log_in: Callable[[BuiltInSsh | SystemSsh], Awaitable[_Result]]
    ) -> _Result:
        hops = await self.routes.hops_to(host)
        reason = self.reasons.get(host) or reason_in_config(hops)
        if reason is None:
            try:
                return await log_in(self._built_in)
            except LinkError as error:
                if (reason := await self._reason_to_try_ssh(hops, error.problem)) is None:
                    raise
        self.reasons.pop(host, None)  # after a failure, the choice is made anew
        result = await log_in(self._system)
        self.reasons[host] = reason
        return result

    async def _reason_to_try_ssh(self, hops: Sequence[Route], problem: LinkProblem) -> str | None:
        """Only if ssh could do better: a site may ban a host for each further refused login."""
        if problem.mend == problems.NO_COMMON_ALGORITHM.mend:
            return "the built-in client has no algorithm in common with the server"
        # A master and DNS stand in for known_hosts too.
        vouched = any(hop.has_control_socket or hop.policy.trusts_dns for hop in hops)
        may_help = problem.stage == "login" or (vouched and problem.offer is not None)
        means = await self.other_login(hops) if may_help else None
        return means and f"the login needs {means}"

    async def _has_ticket(self) -> bool:
        if self._ticket_check is None or time.monotonic() > self._ticket_check[0]:
            check = asyncio.get_running_loop().run_in_executor(None, _has_kerberos_ticket)
            self._ticket_check = time.monotonic() + _TICKET_CHECK_S, check
        return await asyncio.shield(self._ticket_check[1])


def reason_in_config(hops: Sequence[Route]) -> str | None:
    """Why the built-in client must not be tried for the last of `hops`."""
    for hop in hops:
        if option := unsupported_option(hop):
            where = "" if hop is hops[-1] else f", for jump host {hop.name}"
            return f"the built-in client cannot honour {option}{where}"
    return None


def _has_kerberos_ticket() -> bool:
    try:
        klist = subprocess.run(["klist", "-s"], capture_output=True, timeout=_TICKET_CHECK_S)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return klist.returncode == 0
