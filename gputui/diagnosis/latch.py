"""Persistence with hysteresis: a condition must last to be raised, and stay away to be cleared."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputui.diagnosis.renumbering import Renumbering

Bools = NDArray[np.bool_]

CLEAR_AFTER_S = 20.0
# While a rule cannot judge, as on an idle GPU, the level falls slowly.
FORGET_AFTER_S = 180.0
# A level drains this much slower than it fills, so being bad over 1/4 of the time raises it.
_FLICKER = 3


class Verdicts(NamedTuple):
    bad: Bools
    judged: Bools
    #: A bad sample here counts for a second at most, however far apart the samples are.
    momentary: Bools | bool = False


class Latch(NamedTuple):
    #: From 0 to 1. It is raised on reaching 1, and cleared on reaching 0.
    level: NDArray[np.float64]
    raised: Bools
    since: NDArray[np.float64]

    @classmethod
    def clear(cls, shape: tuple[int, ...]) -> "Latch":
        return cls(np.zeros(shape), np.zeros(shape, dtype=bool), np.zeros(shape))

    def widened(self, extra: int) -> "Latch":
        """With room for more GPUs a node, if it has a place for each GPU."""
        if self.level.ndim == 1:
            return self
        room = ((0, 0), (0, extra))
        return Latch(np.pad(self.level, room), np.pad(self.raised, room), np.pad(self.since, room))

    def renumbered(self, moves: Renumbering) -> "Latch":
        level, raised, since = self
        return Latch(moves.array(level, 0), moves.array(raised, False), moves.array(since, 0))

    def set_raised(self, place: tuple[int, ...], since: float) -> None:
        self.level[place], self.raised[place], self.since[place] = 1, True, since

    def after(self, verdicts: Verdicts, now: float, step_s: float, raise_after_s: float) -> "Latch":
        if not (verdicts.bad.any() or self.level.any()):
            return self
        drain_s = np.where(self.raised, CLEAR_AFTER_S, raise_after_s * _FLICKER)
        fill_s = np.where(verdicts.momentary, raise_after_s * max(1, step_s), raise_after_s)
        seconds = np.where(
            verdicts.bad, fill_s, -np.where(verdicts.judged, drain_s, FORGET_AFTER_S)
        )
        level = np.clip(np.round(self.level + step_s / seconds, 6), 0, 1)
        raised = (level >= 0.9999) | (self.raised & (level > 0.0001))
        return Latch(level, raised, np.where(self.level == 0, now, self.since))
