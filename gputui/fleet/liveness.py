"""Whether the monitor still runs. One that is suspended or blocked must hold no node.

A UI blocks when its terminal is not read: Textual's writer thread waits in `write`, its queue of
30 writes fills, and the event loop then waits to add to it.
"""

import asyncio
from collections.abc import Callable
from typing import Literal

MonitorState = Literal["running", "stalled", "gone"]

#: With a lease of 60 s: a heartbeat every 2 s, and stalled after 10 s without one.
BEATS_PER_LEASE = 30
_STALLED_AFTER_BEATS = 5


class Liveness:
    def __init__(self, changed: Callable[[MonitorState], None]) -> None:
        self._changed = changed
        self._state: MonitorState = "running"
        self._timer: asyncio.TimerHandle | None = None

    def beat(self, lease_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._missed(0, lease_s / BEATS_PER_LEASE)

    def _missed(self, beats: int, every_s: float) -> None:
        """Counts beats, not seconds: if this process runs late, heartbeats may be unread."""
        state: MonitorState = "gone"
        if beats < BEATS_PER_LEASE:
            state = "running" if beats < _STALLED_AFTER_BEATS else "stalled"
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(every_s, self._missed, beats + 1, every_s)
        if state != self._state:
            self._state = state
            self._changed(state)
