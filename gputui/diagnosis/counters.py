"""Counters are judged by their growth: a lifetime total says nothing about today."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputui.core.telemetry import Health, Port

_REMEMBER_S = 3600
_GPU_COUNTERS = (
    "ecc_corrected",
    "ecc_uncorrected",
    "ecc_deferred",
    "pcie_replays",
    "gpu_link_errors",
    "gpu_link_uncorrected",
    "gpu_link_recoveries",
)
_DROPS = ("link_downed", "carrier_down_count")

#: A GPU's index, a port's name, or None for the host.
Owner = int | str | None


def subject_of(owner: Owner, ports: Sequence[Port] = ()) -> str:
    if isinstance(owner, str):
        return next((port for port in ports if port.name == owner), Port(owner)).title
    return "RAM" if owner is None else f"GPU {owner}"


class Growth(NamedTuple):
    at: float
    amount: int


GrowthHistory = list[tuple[str, Owner, list[Growth]]]


class Counters:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, Owner], int] = {}
        self._growth: dict[tuple[str, Owner], list[Growth]] = {}

    @classmethod
    def resumed(cls, health: Health | None, history: "GrowthHistory") -> "Counters":
        """As another monitor's were, when it had that report."""
        counters = cls()
        counters._totals = dict(_totals_in(health)) if health else {}
        counters._growth = {(name, owner): steps for name, owner, steps in history}
        return counters

    def history(self) -> "GrowthHistory":
        return [(name, owner, steps) for (name, owner), steps in self._growth.items()]

    def update(self, health: Health, now: float) -> None:
        totals = dict(_totals_in(health))
        # A smaller total means that the counter was reset, and becomes the new baseline.
        grown = [key for key, total in totals.items() if total > self._totals.get(key, total)]
        for key in grown:
            name, owner = key
            # A link drop causes errors too. Skip those, since drops have their own rule.
            if name in _DROPS or not any((drops, owner) in grown for drops in _DROPS):
                recent = [g for g in self._growth.get(key, ()) if g.at > now - _REMEMBER_S]
                self._growth[key] = [*recent, Growth(now, totals[key] - self._totals[key])]
        self._totals |= totals

    def growth(self, counter: str, since: float) -> Iterator[tuple[Owner, Growth]]:
        """For each owner whose counter grew after `since`: when it first did, and by how much."""
        for (name, owner), steps in self._growth.items():
            if name == counter and (recent := [step for step in steps if step.at > since]):
                yield owner, Growth(recent[0].at, sum(step.amount for step in recent))


@functools.lru_cache(maxsize=4096)
def _key(counter: str, owner: Owner) -> tuple[str, Owner]:
    """A fleet's nodes have the same counters, and so share these."""
    return counter, owner


def _totals_in(health: Health) -> Iterator[tuple[tuple[str, Owner], int]]:
    for index, gpu in enumerate(health.gpus):
        for name in _GPU_COUNTERS:
            if (total := getattr(gpu, name)) is not None:
                yield _key(name, index), total
    for port in health.ports or ():
        for name, total in port.errors.items():
            yield _key(name, port.name), total
    for name in ("ram_corrected", "ram_uncorrected"):
        if (total := getattr(health, name)) is not None:
            yield (name, None), total
