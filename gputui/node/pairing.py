"""Sends two ticks in one packet. In a large fleet, packets are most of the bastion's work."""

from .wire import PACKED

#: Only at this interval. At a longer one, the first of a pair would come too late.
PAIRED_AT_S = 1.0
_MAY_WAIT = (PACKED, b'{"type":"timings"')


class Pairing:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._held = b""

    def to_send(self, tick: bytes, interval_s: float) -> bytes:
        """A tick with anything that could be a fault is never held."""
        held, self._held = self._held, b""
        may_hold = self._is_on and not held and interval_s == PAIRED_AT_S
        if may_hold and all(line.startswith(_MAY_WAIT) for line in tick.splitlines()):
            self._held = tick
            return b""
        return held + tick
