"""The two ways to reach a node, behind one protocol."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from gputui.fleet.messages import SshSettings
from gputui.fleet.ssh.automatic import AutomaticSsh
from gputui.fleet.ssh.builtin import BuiltInSsh, Listener, Write
from gputui.fleet.ssh.config import Routes
from gputui.fleet.ssh.openssh import SystemSsh


class Transport(Protocol):
    """Each method raises LinkError for a host that it cannot reach."""

    routes: Routes

    def launch(
        self, host: str, python: str | None, listener: Listener, role: str
    ) -> AbstractAsyncContextManager[Write]:
        """Runs the loader on the host, for as long as the context lasts."""

    async def visit(self, host: str) -> None:
        """Logs in and out again."""

    def forget(self, host: str) -> None:
        """Drops any open connection to a host that has stopped answering."""

    def close(self) -> None: ...


def transport_for(settings: SshSettings) -> Transport:
    if settings.transport == "auto":
        return AutomaticSsh(settings)
    return SystemSsh(settings) if settings.transport == "ssh" else BuiltInSsh(settings)
