"""Spares asyncssh work that it would do for each packet, which is most of what a stream costs."""

from typing import Any

import asyncssh
from asyncssh.constants import MSG_IGNORE
from asyncssh.logging import SSHLogger
from asyncssh.packet import SSHPacketLogger


def send_no_empty_packets(
    connection: asyncssh.SSHClientConnection | asyncssh.SSHServerConnection,
) -> None:
    """asyncssh sends one ahead of each real packet, which costs both ends. OpenSSH does not."""
    # It is private. Without it, a connection works as well and only costs more.
    if (send := getattr(connection, "_send_packet", None)) is None:
        return

    def send_packet(pkttype: int, *args: Any, **options: Any) -> None:
        if pkttype != MSG_IGNORE:
            send(pkttype, *args, **options)

    connection._send_packet = send_packet  # type: ignore[method-assign]


def log_no_packets() -> None:
    """For this whole process. asyncssh words a message for each, whether or not it is logged."""
    for name in ("log_sent_packet", "log_received_packet"):
        setattr(SSHPacketLogger, name, _log_nothing)
    for name in ("debug1", "debug2"):
        setattr(SSHLogger, name, _log_nothing)


def _log_nothing(*_: object, **__: object) -> None:
    pass
