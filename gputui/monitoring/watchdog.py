"""Tells systemd that the recorder is alive, so that `WatchdogSec=` restarts one that hangs."""

import contextlib
import os
import socket

from gputui.monitoring.monitor import Monitor


def report_alive() -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address or "WATCHDOG_USEC" not in os.environ:
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.setblocking(False)
        link.sendto(b"WATCHDOG=1", f"\0{address[1:]}" if address[0] == "@" else address)


async def report_each_tick(monitor: Monitor) -> None:
    """Until it is cancelled."""
    while True:
        report_alive()
        await monitor.next_tick()
