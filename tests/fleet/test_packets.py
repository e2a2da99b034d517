"""The savings that rest on asyncssh's internals, which an upgrade could silently undo."""

import asyncssh
import pytest
from asyncssh.constants import MSG_IGNORE

from gputui.fleet.ssh.packets import send_no_empty_packets


@pytest.mark.parametrize("is_spared", [False, True])
async def test_empty_packets_are_left_out(is_spared):
    received = []

    class Server(asyncssh.SSHServer):
        def connection_made(self, conn):
            conn.log_received_packet = lambda kind, *_: received.append(kind)

        def begin_auth(self, username):
            return False

    class Client(asyncssh.SSHClient):
        def connection_made(self, conn):
            if is_spared:
                send_no_empty_packets(conn)

    key = asyncssh.generate_private_key("ssh-ed25519")
    async with (
        asyncssh.listen(
            "127.0.0.1",
            server_factory=Server,
            server_host_keys=[key],
            config=None,
            process_factory=lambda process: process.exit(7),
        ) as server,
        asyncssh.connect(
            "127.0.0.1",
            server.get_port(),
            client_factory=Client,
            known_hosts=([key.convert_to_public()], [], []),
            config=None,
            client_keys=None,
            agent_path=None,
        ) as connection,
    ):
        assert (await connection.run("anything")).exit_status == 7
    assert (MSG_IGNORE in received) is not is_spared
