"""How much data a statistic needs. With less, it is not given."""

from typing import NamedTuple

import numpy as np

from gputui.core.fault_columns import Floats, Labels, Mask
from gputui.core.text import DAY_S
from gputui.history.incident_index import Selection

#: A rate or a comparison needs both. A large fleet has the days of service within an hour, when
#: most of its faults are old ones that were there to be found.
LEAST_PERIOD_DAYS = 7
LEAST_SERVICE_DAYS = 30
LEAST_TREND_DAYS = 28
#: Fewer could hardly show a change, so they do not show that there is none.
LEAST_FOR_STEADY = 10
LEAST_REPAIRS = 5


class Shortfall(NamedTuple):
    """What is on record, where that is too little for a rate."""

    period_days: float
    service_days: float
    period_days_needed: float = LEAST_PERIOD_DAYS
    service_days_needed: float = LEAST_SERVICE_DAYS


def shortfall(selection: Selection) -> Shortfall | None:
    """None if there is enough time in service, or none at all is known."""
    served = selection.stay_days > 0
    if not served.any():
        return None
    period_s = selection.stay_until[served].max() - selection.stay_since[served].min()
    found = Shortfall(float(period_s) / DAY_S, float(selection.host_days.sum()))
    enough = found.period_days >= LEAST_PERIOD_DAYS and found.service_days >= LEAST_SERVICE_DAYS
    return None if enough else found


def period_days(selection: Selection, labels: Labels) -> Floats:
    """For each name of the service periods' `labels`, from its first day in service to its last."""
    served = selection.stay_days > 0
    first, last = np.full(len(labels.names), np.inf), np.full(len(labels.names), -np.inf)
    np.minimum.at(first, labels.codes[served], selection.stay_since[served])
    np.maximum.at(last, labels.codes[served], selection.stay_until[served])
    days: Floats = np.maximum(0, last - first) / DAY_S
    return days


def comparable(selection: Selection, labels: Labels) -> Mask:
    """Which of the batches or racks have been in service for long enough."""
    enough: Mask = (period_days(selection, labels) >= LEAST_PERIOD_DAYS) & (
        labels.sums(selection.stay_days) >= LEAST_SERVICE_DAYS
    )
    return enough
