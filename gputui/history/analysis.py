"""Every statistic for a selection of incidents."""

from typing import NamedTuple

import numpy as np

from gputui.core.fault_columns import Mask
from gputui.core.model import Component
from gputui.history import sufficiency
from gputui.history.batch_or_site import BatchOrSite, blame
from gputui.history.groups import Calendar
from gputui.history.incident_index import Selection
from gputui.history.lifetimes import (
    AgeBand,
    RepairTimes,
    RepeatFailer,
    hazard_by_age,
    repairs,
    repeat_offenders,
)
from gputui.history.merging import SharedEvent, shared_events
from gputui.history.statistics import Rate, rate

_MOST_SHARED_EVENTS = 10


class Lemon(NamedTuple):
    """One node that has most of a blamed batch's or rack's incidents."""

    node: str
    incidents: int
    suspect: str


class Analysis(NamedTuple):
    incidents: int
    faults: int
    merge_within_s: float
    period: tuple[float, float] | None
    first_incident_at: float | None
    last_incident_at: float | None
    exposure_days: float
    #: The unit of the rates: node, or part if the inventory names no node.
    unit: str
    incident_rate: Rate | None
    fault_rate: Rate | None
    calendar: Calendar
    over_time: list[int]
    repairs: RepairTimes | None
    by_age: list[AgeBand]
    offenders: list[RepeatFailer]
    blame: BatchOrSite
    lemons: list[Lemon]
    shared_events: list[SharedEvent]
    #: Set if there is too little data. Then there is no rate, and nothing is blamed.
    shortfall: sufficiency.Shortfall | None = None
    #: How many repairs have a known length, even if too few for `repairs`.
    timed_repairs: int = 0
    #: The batches and racks, as "batch b2", that are too new to be compared.
    too_new: tuple[str, ...] = ()


def review(selection: Selection) -> Analysis:
    index, exposed, times = selection.ledger, selection.exposed, selection.times
    faults = np.diff(index.merged.bounds)[selection.rows]
    days, calendar = float(selection.host_days.sum()), Calendar.of(selection)
    shortfall, timed = sufficiency.shortfall(selection), selection.onset_known
    verdict = BatchOrSite("no-evidence", [], []) if shortfall else _blame(selection)
    timed_repairs = len(selection.repairs_s)
    rated_days = days if selection.rated and not shortfall else 0
    return Analysis(
        incidents=len(selection),
        faults=int(faults.sum()),
        merge_within_s=index.merge_within_s,
        period=selection.period,
        first_incident_at=float(times.min()) if len(times) else None,
        last_incident_at=float(times.max()) if len(times) else None,
        exposure_days=days,
        unit="node" if selection.service.names_nodes else "part",
        incident_rate=rate(exposed.sum(), rated_days),
        fault_rate=rate(faults[exposed].sum(), rated_days),
        calendar=calendar,
        over_time=calendar.counts(times, np.zeros(len(times), np.intp), 1)[0].tolist(),
        repairs=repairs(selection) if timed_repairs >= sufficiency.LEAST_REPAIRS else None,
        by_age=hazard_by_age(selection) if rated_days else [],
        offenders=[] if shortfall else repeat_offenders(selection),
        blame=verdict,
        lemons=_lemons(selection, verdict),
        shared_events=shared_events(
            times[timed],
            selection.labels("node").take(timed),
            selection.labels("component").take(timed),
            _MOST_SHARED_EVENTS,
        ),
        shortfall=shortfall,
        timed_repairs=timed_repairs,
        too_new=_too_new(selection),
    )


def _too_new(selection: Selection) -> tuple[str, ...]:
    found: list[str] = []
    for kind, labels in (("batch", selection.service.batch), ("rack", selection.service.rack)):
        new = (labels.sums(selection.stay_days) > 0) & ~sufficiency.comparable(selection, labels)
        found += [f"{kind} {labels.names[at]}" for at in np.flatnonzero(new) if labels.names[at]]
    return tuple(found)


def _comparable(selection: Selection) -> Mask:
    """The incidents that count when batches and racks are compared.

    One with no service period still counts if the inventory lacks its node, since the fault may
    name its own batch and rack. Software faults never count.
    """
    unlisted = selection.labels("node").coded_as(selection.service.host) == 0
    unlisted &= selection.labels("serial").coded_as(selection.service.serial) == 0
    software = selection.labels("component").among([Component.SOFTWARE])
    comparable: Mask = (selection.exposed | unlisted) & ~software
    return comparable


def _blame(selection: Selection) -> BatchOrSite:
    service, comparable = selection.service, _comparable(selection)
    batch, rack = (
        selection.labels("batch").take(comparable),
        selection.labels("rack").take(comparable),
    )
    listed = (batch.codes < len(service.batch.names)) & (rack.codes < len(service.rack.names))
    shape = len(service.batch.names), len(service.rack.names)
    cells = batch.codes[listed].astype(np.intp) * shape[1] + rack.codes[listed]
    period_cells = service.batch.codes.astype(np.intp) * shape[1] + service.rack.codes
    failures = np.bincount(cells, minlength=shape[0] * shape[1]).astype(float)
    exposure = np.bincount(period_cells, selection.stay_days, shape[0] * shape[1]).astype(float)
    old_enough = np.outer(
        *(sufficiency.comparable(selection, labels) for labels in (service.batch, service.rack))
    )
    return blame(
        service.batch.names,
        service.rack.names,
        failures.reshape(shape),
        exposure.reshape(shape) * old_enough,
    )


def _lemons(selection: Selection, verdict: BatchOrSite) -> list[Lemon]:
    lemons = []
    for by, suspects in (("batch", verdict.batches), ("rack", verdict.racks)):
        if suspects and suspects[0].blamed:
            name = suspects[0].name
            nodes = selection.labels("node").take(selection.labels(by).among([name]))
            counts = nodes.sums()
            if counts.max() > counts.sum() / 2:
                node = nodes.names[counts.argmax()]
                lemons.append(Lemon(node, int(counts.max()), f"{by} {name}"))
    return lemons


# Released names.
Review = Analysis
