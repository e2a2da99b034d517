"""Failure rates by age, repair times, and the nodes that fail more than chance explains."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from gputui.core.fault_columns import Floats
from gputui.core.text import DAY_S
from gputui.history.batch_or_site import ERROR_RATE
from gputui.history.incident_index import Selection
from gputui.history.statistics import Rate, chance_of_at_least, holm, rate
from gputui.history.sufficiency import LEAST_PERIOD_DAYS

_AGE_BANDS_DAYS = (0, 30, 90, 365, 730, 1095, 1460, math.inf)


class AgeBand(NamedTuple):
    from_days: float
    to_days: float | None
    rate: Rate


class RepairTimes(NamedTuple):
    """Of the faults that took a node out, and whose end is known."""

    faults: int
    median_s: float
    mean_s: float
    p90_s: float


class RepeatFailer(NamedTuple):
    node: str
    incidents: int
    expected: float
    days_in_service: float
    #: After Holm's correction for every node in service.
    p: float


def hazard_by_age(selection: Selection) -> list[AgeBand]:
    """Parts that survived, or left healthy, add time and no failure."""
    born_at, exposed = selection.service.born_at, selection.exposed
    entered, left = ((at - born_at) / DAY_S for at in (selection.stay_since, selection.stay_until))
    periods = selection.stay[exposed]
    ages = np.minimum((selection.times[exposed] - born_at[periods]) / DAY_S, left[periods])
    bands = np.searchsorted(_AGE_BANDS_DAYS[1:], ages)
    failures = np.bincount(bands, minlength=len(_AGE_BANDS_DAYS))
    rated = []
    for (young, old), count in zip(itertools.pairwise(_AGE_BANDS_DAYS), failures, strict=False):
        since, until = np.clip(entered, young, old), np.clip(left, young, old)
        inside = until > since
        reached_days = until[inside].max() - since[inside].min() if inside.any() else 0
        if reached_days >= LEAST_PERIOD_DAYS and (found := rate(count, (until - since).sum())):
            rated.append(AgeBand(young, old if math.isfinite(old) else None, found))
    return rated


def repairs(selection: Selection) -> RepairTimes | None:
    times = np.sort(selection.repairs_s)
    if len(times) == 0:
        return None
    median, p90 = (_quantile(times, level) for level in (0.5, 0.9))
    return RepairTimes(len(times), median, float(times.mean()), p90)


def _quantile(ordered: Floats, level: float) -> float:
    """As np.quantile, which takes a tenth of a second to load."""
    below, rest = divmod(level * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[math.ceil(below + rest)]
    return float(low + rest * (high - low))


def repeat_offenders(selection: Selection) -> list[RepeatFailer]:
    """Nodes with more incidents than the fleet's rate explains over their days in service."""
    exposed, calendar_days = selection.exposed, selection.host_days
    hosts = selection.service.host.take(selection.stay[exposed])
    counts = hosts.sums()
    down_days = hosts.sums(selection.ledger.merged.down_s[selection.rows[exposed]]) / DAY_S
    # A node that was down throughout was still there to fail.
    days = np.maximum(calendar_days - down_days, np.minimum(calendar_days, 1))
    served = np.flatnonzero(days > 0)
    if len(served) == 0:
        return []
    expected = days * counts.sum() / days.sum()
    chances = holm(chance_of_at_least(counts[served], expected[served]))
    offenders = [
        RepeatFailer(hosts.names[at], int(counts[at]), float(expected[at]), float(days[at]), p)
        for at, p in zip(served.tolist(), chances.tolist(), strict=True)
        if p <= ERROR_RATE and counts[at] > 1
    ]
    return sorted(offenders, key=lambda offender: (offender.p, offender.node))


# Released names.
Repairs = RepairTimes
Offender = RepeatFailer
