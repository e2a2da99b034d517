"""Keeps on record that this monitor is watching."""

import os
import socket
import time

from gputui.actions.site import operator_name
from gputui.core.coverage import SHORTEST_GAP_S, WatchedPeriod
from gputui.store.coverage import Coverage, RecorderProcess

_REPORT_EVERY_S = SHORTEST_GAP_S / 3
_BEGAN_AT = time.time()


def is_known_dead(process: RecorderProcess) -> bool:
    """Only on its own host can one tell, before its reports lapse."""
    if process.host != socket.gethostname():
        return False
    try:
        os.kill(process.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class CoverageWriter:
    def __init__(self, coverage: Coverage, nodes: int, unattended: bool) -> None:
        self._coverage = coverage
        self._period = WatchedPeriod(0.0, 0.0, nodes, unattended)
        self._nodes = nodes
        self._period_id: int | None = None
        self._process = RecorderProcess(
            socket.gethostname(), os.getpid(), operator_name(), _BEGAN_AT
        )
        self._reported_at = 0.0

    def set_nodes(self, nodes: int) -> None:
        """A period has one count of nodes, so the next write begins another."""
        self._nodes = nodes

    def write(self, now: float, hearing: bool, last: bool) -> None:
        """Called after each write. Time with no node answering, or with no write, is a gap."""
        after_gap = abs(now - self._period.ended_at) >= SHORTEST_GAP_S
        nodes = self._nodes
        if hearing and nodes != self._period.nodes:
            if not after_gap:
                self._coverage.extend(self._period_id, self._period._replace(ended_at=now))
            self._period, after_gap = self._period._replace(nodes=nodes, ended_at=0.0), True
        if not (last or (hearing and after_gap) or abs(now - self._reported_at) >= _REPORT_EVERY_S):
            return
        if hearing:
            period = self._period._replace(began_at=now) if after_gap else self._period
            period = period._replace(ended_at=now)
            self._period_id = self._coverage.extend(None if after_gap else self._period_id, period)
            self._period = period
        if self._period.unattended:
            self._coverage.heartbeat(self._process, now, leaving=last)
        self._reported_at = now


# Released names.
CoverageRecorder = CoverageWriter
