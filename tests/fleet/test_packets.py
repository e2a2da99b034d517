"""The savings that rest on asyncssh's internals, which an upgrade could silently undo."""

import contextlib

import asyncssh
import pytest
from asyncssh.constants import MSG_IGNORE
from asyncssh.logging import SSHLogger
from asyncssh.packet import SSHPacketLogger

from gputui.fleet.ssh.packets import log_no_packets, send_no_empty_packets


@contextlib.asynccontextmanager
async def connected(client, received):
    """To a server that adds the type of each packet to `received`, and ends commands with 7."""

    class Server(asyncssh.SSHServer):
        def connection_made(self, conn):
            conn.log_received_packet = lambda kind, *_: received.append(kind)

        def begin_auth(self, username):
            return False

    key = asyncssh.generate_private_key("ssh-ed25519")
    async with (
        asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[key],
            config=None,
            process_factory=lambda process: process.exit(7),
        ) as server,
        asyncssh.connect(
            "127.0.0.1",
            server.get_port(),
            client_factory=client,
            known_hosts=([key.convert_to_public()], [], []),
            config=None,
            client_keys=None,
            agent_path=None,
        ) as connection,
    ):
        yield connection


@pytest.mark.parametrize("is_spared", [False, True])
async def test_empty_packets_are_left_out(is_spared):
    class Client(asyncssh.SSHClient):
        def connection_made(self, conn):
            if is_spared:
                send_no_empty_packets(conn)

    async with connected(Client, received := []) as connection:
        assert (await connection.run("anything")).exit_status == 7
    assert (MSG_IGNORE in received) is not is_spared


async def test_with_no_packets_logged_an_error_still_reaches_the_caller(monkeypatch):
    class Client(asyncssh.SSHClient):
        def auth_completed(self):
            raise OSError("the real cause")

    for logger in (SSHLogger, SSHPacketLogger):
        for name, method in list(vars(logger).items()):
            if name.startswith(("debug", "log_")):
                monkeypatch.setattr(logger, name, method)  # to be put back afterwards
    log_no_packets()
    with pytest.raises(OSError, match="the real cause"):
        async with connected(Client, []):
            pass
