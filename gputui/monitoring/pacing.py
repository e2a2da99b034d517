"""How often to sample: as configured, and less often while this host cannot keep up."""

import math
import statistics
from collections import deque

from gputui.core.model import Finding
from gputui.diagnosis.rules.notices import SAMPLING_SLOWED

_LONGEST_S = 10.0
# A load is the share of a tick for which the busier of gputui's two processes had work.
_OVERLOADED, _OVERLOADED_TICKS = 0.85, 10
# Halving the interval doubles the load, which must still leave room.
_LIGHT_LOAD, _LIGHT_LOAD_S = 0.3, 60


def stale_after_s(interval_s: float) -> float:
    """The age at which a sample no longer stands for the present."""
    return 3 * interval_s + 1.5


class CollectorTime:
    """The collector's busy time, tick by tick. A starved one reports many ticks' worth at once."""

    def __init__(self) -> None:
        self._reported_s = self._longest_s = 0.0

    def add(self, busy_s: float) -> None:
        self._reported_s += busy_s
        self._longest_s = max(self._longest_s, busy_s)

    def take(self, interval_s: float) -> float:
        busy_s = max(self._reported_s, self._longest_s)
        self._reported_s, self._longest_s = 0.0, max(0.0, self._longest_s - interval_s)
        return busy_s


class Pacer:
    def __init__(self, configured_s: float) -> None:
        self._configured_s = configured_s
        self._set_interval(configured_s)

    def note(self, busy_s: float) -> None:
        """Once a tick. Medians, so that one stall, such as a suspended UI, changes nothing."""
        loads = self._loads
        loads.append(busy_s / self.interval_s)
        if len(loads) < _OVERLOADED_TICKS:
            return
        if statistics.median(list(loads)[-_OVERLOADED_TICKS:]) > _OVERLOADED:
            if 2 * self.interval_s <= _LONGEST_S:
                self._set_interval(2 * self.interval_s)
        elif self.slowed and len(loads) == loads.maxlen and statistics.median(loads) < _LIGHT_LOAD:
            self._set_interval(self.interval_s / 2)

    @property
    def slowed(self) -> bool:
        return self.interval_s > self._configured_s

    def notices(self, now: float) -> list[Finding]:
        summary = (
            f"this host cannot keep up: sampling every {self.interval_s:g} s, "
            f"not {self._configured_s:g}"
        )
        return [SAMPLING_SLOWED.finding(summary, now)] if self.slowed else []

    def _set_interval(self, interval_s: float) -> None:
        self.interval_s = interval_s
        ticks = max(_OVERLOADED_TICKS, math.ceil(_LIGHT_LOAD_S / interval_s))
        self._loads: deque[float] = deque(maxlen=ticks)
