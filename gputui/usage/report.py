"""Gathers a period's report from the store."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gputui.actions.site import Site
from gputui.core.errors import InputError
from gputui.core.history_records import Scope
from gputui.core.text import DAY_S, WEEK_S, minute
from gputui.core.times import moment
from gputui.core.usage_records import Member, TimedHours
from gputui.history.lemons import LemonNode, find_lemons
from gputui.history.lifetimes import repairs
from gputui.history.queries import HistoryQueries
from gputui.planner.assembly import assemble
from gputui.planner.projection import Projection
from gputui.planner.stored_plan import read_plan_record
from gputui.store.store import Store
from gputui.usage.totals import Totals, totals

#: Lemons are looked for over at least this long, since a week holds too few deaths.
LEMON_DAYS = 30


class Failures(NamedTuple):
    incidents: int
    repairs: int
    median_repair_s: float | None


class Report(NamedTuple):
    fleet: str
    since: float
    until: float
    totals: Totals
    timed: TimedHours
    #: None for a period with no recording and no imported failure.
    failures: Failures | None
    failures_before: Failures | None
    lemons: list[LemonNode]
    jobs_ended: int
    projection: Projection | None
    recording_began_at: float | None


def period(store: Store, since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """By default the last week, or as much of it as has passed since recording began."""
    end = moment(until, now, "--until") if until else now
    if since:
        start = moment(since, now, "--since")
    else:
        first_at = store.usage.first_at()
        start = first_at if first_at and end - WEEK_S < first_at < end else end - WEEK_S
    if start >= now:
        raise InputError(f"The period starts in the future, at {minute(start)} UTC. Try 7d.")
    if end == start:
        raise InputError("The period is empty: a day means its midnight. Give a later --until.")
    if end < start:
        raise InputError(
            f"The period ends ({minute(end)} UTC) before it starts ({minute(start)}). "
            "Swap --since and --until."
        )
    return start, min(end, now)


def read_report(
    site: Site, since: float, until: float, now: float, drained: Collection[str] | None = None
) -> Report:
    """It blocks. `drained` are the nodes that are out of service now, for the projected finish."""
    store, queries = site.store, HistoryQueries(site)
    members = store.usage.members() or _installed(site)
    jobs = store.job_records.hit_by_no_fault(min(since, until - LEMON_DAYS * DAY_S), until)
    projection = None
    if site.config.plan.gpu_hours is not None:
        projection = Projection(assemble(site.config, read_plan_record(site, now), drained, now))
    return Report(
        site.config.fleet.name or "",
        since,
        until,
        totals(store.usage.slices(since, until), members, store.usage.labels(), since, until),
        store.jobs.timed_hours(since, until),
        _failures(store, queries, since, until),
        _failures(store, queries, 2 * since - until, since),
        find_lemons(jobs),
        len(jobs),
        projection,
        store.usage.first_at(),
    )


def _installed(site: Site) -> list[Member]:
    """Until a recorder has run, the fleet is the GPUs that monitors have seen, or the config's."""
    fleet = site.config.fleet
    seen = Counter(each.node for each in site.store.inventory.seen() if each.ended_at is None)
    gpus = dict.fromkeys(fleet.nodes or (), fleet.gpus_per_node or 0) | seen
    return [
        Member(n, name, count, -math.inf, math.inf) for n, (name, count) in enumerate(gpus.items())
    ]


def _failures(store: Store, queries: HistoryQueries, since: float, until: float) -> Failures | None:
    selection = queries.select(Scope(since=since, until=until))
    if not (len(selection) or store.usage.has_any(since, until)):
        return None
    times = repairs(selection)
    return Failures(len(selection), times.faults if times else 0, times.median_s if times else None)
