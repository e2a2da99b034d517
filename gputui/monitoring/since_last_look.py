"""What has happened since an operator last looked, for the screen and the command alike."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gputui.core import hostlist
from gputui.core.coverage import Gap
from gputui.core.model import Severity
from gputui.core.text import counted, duration, minute, timestamp
from gputui.store.last_seen import DrainEvent, FaultSummary, FinishedRun, HandoverNote, LastSeen

if TYPE_CHECKING:
    from gputui.store.store import Store

Row = tuple[str, ...]


class RecentEvents(NamedTuple):
    since: float
    until: float
    new_incidents: list[FaultSummary]
    ended_incidents: list[FaultSummary]
    changes: list[DrainEvent]
    burn_ins: list[FinishedRun]
    gaps: list[Gap]
    notes: Sequence[HandoverNote] = ()

    @property
    def eventful(self) -> bool:
        return any(self[2:])


def gather(store: "Store", operator: str, last: LastSeen, until: float) -> RecentEvents:
    return RecentEvents(
        last.at,
        until,
        *_incidents(store, *store.last_seen.faults(last, until), until),
        store.last_seen.drain_events(operator, last.at, until),
        store.last_seen.finished_runs(last.at, until),
        store.coverage.gaps(last.at, until),
        store.last_seen.notes(last.at),
    )


def _incidents(
    store: "Store", new: list[FaultSummary], ended: list[FaultSummary], now: float
) -> tuple[list[FaultSummary], list[FaultSummary]]:
    """The faults merged into incidents as the history merges them, so that both count alike.

    An incident that has gained a fault is new, and one has ended when all its faults have.
    """
    if not new and not ended:
        return [], []
    from gputui.history.incident_index import IncidentIndex  # it would hold up the first paint

    index, new_ids = IncidentIndex(store.faults.columns(), (), now), {fault.id for fault in new}
    numbers = index.incidents_with([fault.id for fault in (*new, *ended)])
    by_incident: defaultdict[int, list[FaultSummary]] = defaultdict(list)
    for fault in (*new, *ended):
        if fault.id in numbers:  # unless it was dismissed just now
            by_incident[numbers[fault.id]].append(fault)
    found: tuple[list[FaultSummary], list[FaultSummary]] = [], []
    for number, faults in by_incident.items():
        fresh = [fault for fault in faults if fault.id in new_ids]
        shown, lead_id = fresh or faults, index.lead_id(number)
        lead = min(shown, key=lambda fault: (fault.id != lead_id, Severity(fault.severity).rank))
        ends = [fault.ended_at for fault in faults if fault.ended_at is not None]
        is_open = len(ends) < len(faults) or index.merged.down_until[number] >= now > max(ends)
        incident = lead._replace(
            started_at=shown[0].started_at, ended_at=None if is_open else max(ends)
        )
        if fresh or not is_open:
            found[0 if fresh else 1].append(incident)
    return found


def title(news: RecentEvents) -> str:
    return f"Since you last looked, {duration(news.until - news.since)} ago"


def summary(news: RecentEvents) -> str:
    new, drains = news.new_incidents, sum(event.outcome == "drained" for event in news.changes)
    still_open = sum(incident.ended_at is None for incident in new)
    unrecorded_s = sum(gap.ended_at - gap.began_at for gap in news.gaps)
    parts = (
        (new, f"{counted(len(new), 'new incident')} ({still_open:,} open)"),
        (news.ended_incidents, f"{counted(len(news.ended_incidents), 'incident')} ended"),
        (drains, counted(drains, "drain")),
        (len(news.changes) - drains, counted(len(news.changes) - drains, "undrain")),
        (news.burn_ins, f"{counted(len(news.burn_ins), 'burn-in')} finished"),
        (news.notes, counted(len(news.notes), "handover note")),
        (news.gaps, f"{duration(unrecorded_s)} not recorded"),
    )
    return ", ".join(text for some, text in parts if some) or "nothing has happened"


def sections(news: RecentEvents) -> list[tuple[str, list[Row]]]:
    found: list[tuple[str, list[Row]]] = [
        ("Handover notes (UTC)", [(minute(n.at), f"{n.operator}: {n.text}") for n in news.notes]),
        ("Not recorded", [(str(gap),) for gap in news.gaps]),
        (
            "New incidents (UTC)",
            [
                (minute(i.started_at), i.node, i.severity, i.summary + _ended_suffix(i))
                for i in news.new_incidents
            ],
        ),
        (
            "Ended (UTC)",
            [(minute(i.ended_at or 0), i.node, i.summary) for i in news.ended_incidents],
        ),
        ("Drains and undrains by others (UTC)", _drain_rows(news.changes)),
        (
            "Burn-ins finished (UTC)",
            [(minute(run.ended_at), run_result(run)) for run in news.burn_ins],
        ),
    ]
    return [(heading, rows) for heading, rows in found if rows]


def as_json(news: RecentEvents) -> dict[str, Any]:
    def dated(fields: dict[str, Any]) -> dict[str, Any]:
        times = {k: timestamp(v) for k, v in fields.items() if k.endswith("at") and v is not None}
        return fields | times

    lists = list(news._asdict().items())[2:]
    return {"since": timestamp(news.since), "until": timestamp(news.until)} | {
        name: [dated(each._asdict()) for each in items] for name, items in lists
    }


def _ended_suffix(incident: FaultSummary) -> str:
    return "" if incident.ended_at is None else " (ended)"


def _drain_rows(events: list[DrainEvent]) -> list[Row]:
    """One row for the nodes of one operation."""
    alike = itertools.groupby(events, key=lambda event: event._replace(node=""))
    return [
        (
            minute(event.at),
            f"{event.operator} {event.outcome} {hostlist.compress(each.node for each in group)}"
            + (event.reason and f": {event.reason}"),
        )
        for event, group in alike
    ]


def run_result(run: FinishedRun) -> str:
    failed = f", {run.failed:,} failed" if run.failed else ""
    passed = f"{run.passed:,} of {counted(run.nodes, 'node')} passed{failed}"
    return f"run {run.id}, {run.suite} on {run.target}: {passed}"


# Released names.
News = RecentEvents
gist = summary
