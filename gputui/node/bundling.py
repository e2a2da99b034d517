"""Sends several ticks in one packet. In a large fleet, packets are most of the bastion's work."""

from typing import List

from .wire import PACKED

#: Only at this interval. At a longer one, the first of a bundle would come too late.
BUNDLED_AT_S = 1.0
_NODES_PER_TICK, _MOST_TICKS = 1000, 3


def bundled_ticks(nodes: int) -> int:
    """Each further tick in a bundle makes every reading a tick older."""
    return min(_MOST_TICKS, max(1, nodes // _NODES_PER_TICK))


class Bundler:
    def __init__(self, ticks: int) -> None:
        self._ticks = ticks
        self._held: List[bytes] = []

    def to_send(self, tick: bytes, interval_s: float) -> bytes:
        """Only a tick that is a bare sample waits. Any report, which comes first, goes at once."""
        self._held.append(tick)
        may_wait = tick.startswith(PACKED) and interval_s == BUNDLED_AT_S
        if may_wait and len(self._held) < self._ticks:
            return b""
        bundle, self._held = b"".join(self._held), []
        return bundle
