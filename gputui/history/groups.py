"""Incidents counted by component, node, part, batch or rack, and over time."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputui.core.fault_columns import Floats, Labels
from gputui.core.text import DAY_S, WEEK_S
from gputui.history import sufficiency
from gputui.history.incident_index import Selection
from gputui.history.statistics import Arms, Rate, chance_of_excess, rate

_FIRST_MONDAY = 4 * DAY_S
_MOST_STEPS = 156
# A trend compares the last quarter of the period with the rest. Each direction gets half of 5%.
_RECENT_SHARE = 0.25
_TREND_P = 0.025

By = Literal["component", "node", "serial", "batch", "rack"]
Trend = Literal["rising", "steady", "falling"]


class Calendar(NamedTuple):
    """Whole weeks from a Monday, in UTC. Past three years a step is several weeks."""

    starts_at: float
    step_s: float
    steps: int

    @classmethod
    def of(cls, selection: Selection) -> "Calendar":
        since, until = selection.period or (selection.ledger.now,) * 2
        monday = since - (since - _FIRST_MONDAY) % WEEK_S
        step_s = WEEK_S * math.ceil((until - monday + 1) / WEEK_S / _MOST_STEPS)
        return cls(monday, step_s, int((until - monday) // step_s) + 1)

    def counts(self, times: Floats, rows: NDArray[np.integer], height: int) -> NDArray[np.intp]:
        """[row, step]"""
        cells = rows * self.steps + ((times - self.starts_at) / self.step_s).astype(np.intp)
        return np.bincount(cells, minlength=height * self.steps).reshape(height, self.steps)


class Group(NamedTuple):
    key: str
    failures: int
    #: Over node-days for a component or a node, and else over its own parts' days.
    rate: Rate | None
    #: For each step of the calendar.
    over_time: list[int]
    #: None if there is too little data to tell.
    trend: Trend | None
    #: Known even where it is too little for a rate.
    exposure_days: float | None = None


def groups(selection: Selection, by: By, most: int | None = None) -> list[Group]:
    """Most failures first. A batch or a rack that is in service is listed even with none."""
    labels, calendar = selection.labels(by), Calendar.of(selection)
    failures, exposed = labels.sums(), labels.take(selection.exposed).sums()
    since, until = selection.period or (0.0, 0.0)
    lately = until - _RECENT_SHARE * (until - since)
    days = _exposure(selection, by, labels, selection.stay_since)
    days_lately = _exposure(
        selection, by, labels, np.clip(lately, selection.stay_since, selection.stay_until)
    )
    rated, recent = (days > 0) & selection.rated, selection.times >= lately
    # A trend in a rate can count only the incidents whose time in service is known.
    trending = np.where(rated, exposed, failures)
    trending_lately = np.where(
        rated, labels.take(recent & selection.exposed).sums(), labels.take(recent).sums()
    )
    period_days = np.where(rated, _period_days(selection, by, labels), (until - since) / DAY_S)
    enough = (period_days >= sufficiency.LEAST_PERIOD_DAYS) & (
        days >= sufficiency.LEAST_SERVICE_DAYS
    )
    enough &= rated & (sufficiency.shortfall(selection) is None)

    listed = np.flatnonzero((failures > 0) | ((days > 0) & (by in ("batch", "rack"))))
    codes = sorted(listed.tolist(), key=lambda code: (-failures[code], labels.names[code]))[:most]
    row_of = np.full(len(labels.names), len(codes))
    row_of[codes] = np.arange(len(codes))
    over_time = calendar.counts(selection.times, row_of[labels.codes], len(codes) + 1)
    return [
        Group(
            key=labels.names[code],
            failures=int(failures[code]),
            rate=rate(exposed[code], days[code]) if enough[code] else None,
            over_time=over_time[row].tolist(),
            trend=_trend(
                trending_lately[code],
                trending[code],
                days_lately[code] / days[code] if rated[code] else _RECENT_SHARE,
            )
            if period_days[code] >= sufficiency.LEAST_TREND_DAYS
            else None,
            exposure_days=float(days[code]) if rated[code] else None,
        )
        for row, code in enumerate(codes)
    ]


def _exposure(selection: Selection, by: By, labels: Labels, since: Floats) -> Floats:
    """In days from `since`, for each of the labels' names."""
    service, until = selection.service, selection.stay_until
    if by == "component":
        return np.full(len(labels.names), service.host_days(since, until).sum())
    if by == "node":
        listed, days = service.host, service.host_days(since, until)
    else:
        listed = getattr(service, by)
        days = listed.sums((until - since) / DAY_S)
    days_of = dict(zip(listed.names, days.tolist(), strict=True))
    return np.array([days_of.get(name, 0.0) for name in labels.names])


def _period_days(selection: Selection, by: By, labels: Labels) -> Floats:
    """For each of the labels' names, from its first day in service to its last."""
    service = selection.service
    if by == "component":
        whole = Labels(np.zeros_like(service.host.codes), [""])
        return np.full(len(labels.names), sufficiency.period_days(selection, whole)[0])
    listed = service.host if by == "node" else getattr(service, by)
    days = sufficiency.period_days(selection, listed).tolist()
    days_of = dict(zip(listed.names, days, strict=True))
    return np.array([days_of.get(name, 0.0) for name in labels.names])


def _trend(lately: float, in_all: float, share: float) -> Trend | None:
    recent, earlier = (lately, share), (in_all - lately, 1 - share)
    ways: dict[Trend, tuple[float, ...]] = {"rising": recent + earlier, "falling": earlier + recent}
    for trend, arms in ways.items():
        above_its_share = arms[0] > in_all * arms[1]
        if above_its_share and chance_of_excess(Arms(*np.array(arms)[:, None])) <= _TREND_P:
            return trend
    return "steady" if in_all >= sufficiency.LEAST_FOR_STEADY else None
