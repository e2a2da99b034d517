"""What one shift tells the next: the fleet now, and what was done during the shift."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gputui.actions.site import AUTO, Site
from gputui.core import coverage, hostlist
from gputui.core.check_results import Run
from gputui.core.errors import GputuiError
from gputui.core.model import Ack, AuditEntry, Finding, Pause, Severity, State
from gputui.core.recovery_records import AutoAct, AutoState, NodeRecovery
from gputui.core.repair_state import RepairStatus
from gputui.core.text import counted, timestamp
from gputui.diagnosis.node import Node
from gputui.monitoring import fleet_status, since_last_look
from gputui.monitoring.monitor import Monitor
from gputui.monitoring.since_last_look import RecentEvents
from gputui.store.last_seen import NOTE_ACTION, LastSeen
from gputui.store.records import FLEET, FaultKey


class OpenFinding(NamedTuple):
    #: Empty for a notice about the fleet.
    node: str
    finding: Finding
    ack: Ack | None
    #: The node is out of service already, or not expected to answer.
    set_aside: bool = False


class NodeOut(NamedTuple):
    node: str
    state: str
    reason: str | None
    #: Who took it out, as the scheduler has it. gputui's own reasons name the operator.
    by: str | None
    #: False if the scheduler gave no answer, and this is gputui's last drain of the node.
    confirmed: bool = True


class Handover(NamedTuple):
    fleet: str | None
    operator: str
    #: These two are None if the fleet could not be watched.
    states: Counter[State] | None
    open: list[OpenFinding] | None
    out: list[NodeOut]
    #: Why `out` may be incomplete, if it may.
    out_unknown: str | None
    #: A sentence for each thing that could not be seen.
    unknown: list[str]
    repairs: Mapping[str, RepairStatus]
    recoveries: Mapping[str, NodeRecovery]
    acks: Mapping[FaultKey, Ack]
    pauses: Mapping[str, Pause]
    runs: list[Run]
    configured_mode: str
    automation: AutoState
    auto_acts: list[AutoAct]
    auto_entries: list[AuditEntry]
    own_entries: list[AuditEntry]
    #: Its gaps include the time before the first recording.
    events: RecentEvents


def gather(
    site: Site, live: Monitor | GputuiError, operator: str, since: float, now: float
) -> Handover:
    """`live` has watched the fleet, or is the reason why nothing could."""
    store = site.store
    state = store.operator_state()
    events = since_last_look.gather(store, operator, LastSeen(since, None), now)
    events = events._replace(gaps=store.coverage.unrecorded(since, now))
    entries = [e for e in store.audit_between(since, now) if e.action != NOTE_ACTION]
    monitor = live if isinstance(live, Monitor) else None
    nodes = monitor.nodes if monitor else []
    out_unknown = _why_out_is_unknown(site, nodes)
    unknown = [] if monitor else [f"The fleet could not be watched: {live}"]
    if events.gaps:
        unknown.append(f"Incidents may be missing: {coverage.summary(events.gaps)}.")
    if not store.coverage.recorders(now):
        unknown.append("No recorder is running: nothing is recorded while no UI is open.")
    return Handover(
        fleet=site.config.fleet.name,
        operator=operator,
        states=Counter(node.state for node in nodes) if monitor else None,
        open=_open_findings(monitor) if monitor else None,
        out=_nodes_out(nodes, store.open_drains() if out_unknown and site.scheduler else {}),
        out_unknown=out_unknown,
        unknown=unknown,
        repairs=state.repairs,
        recoveries=state.recoveries,
        acks=state.acks,
        pauses=state.pauses,
        runs=store.runs.unfinished(),
        configured_mode=site.config.auto.mode,
        automation=state.automation,
        auto_acts=[act for act in store.automation.acts_since(since) if act.action != "leave"],
        auto_entries=[entry for entry in entries if AUTO in entry.operator],
        own_entries=[
            entry
            for entry in entries
            if entry.operator.partition("/")[0] == operator and AUTO not in entry.operator
        ],
        events=events,
    )


def _open_findings(monitor: Monitor) -> list[OpenFinding]:
    """What needs action comes first."""
    found = [OpenFinding(FLEET, each, monitor.ack_of_notice(each)) for each in monitor.notices]
    for node in sorted(monitor.nodes, key=fleet_status.urgency):
        found += [OpenFinding(node.name, f, node.ack_of(f), node.set_aside) for f in node.findings]
    serious = [o for o in found if o.finding.blind or o.finding.severity is not Severity.INFO]
    return sorted(serious, key=lambda o: (bool(o.ack or o.set_aside), o.finding.severity.rank))


def _why_out_is_unknown(site: Site, nodes: Sequence[Node]) -> str | None:
    if site.scheduler is None:
        return "there is no scheduler to ask"
    if not any(node.scheduled for node in nodes):
        silent = not nodes or any(node.scheduler_is_silent for node in nodes)
        return "the scheduler gave no answer" if silent else "the scheduler gave none of the nodes"
    unlisted = [node.name for node in nodes if node.scheduled is None and not node.undelivered]
    if unlisted:
        names = hostlist.abridged(unlisted, 60)
        return f"the scheduler does not list {counted(len(unlisted), 'node')}: {names}"
    return None


def _nodes_out(nodes: Sequence[Node], our_drains: Mapping[str, AuditEntry]) -> list[NodeOut]:
    listed = {node.name: node.scheduled for node in nodes if node.scheduled}
    out = [
        NodeOut(
            name,
            "in no partition" if each.in_no_partition and not each.taken_out else each.label,
            each.reason,
            None if each.has_our_reason else each.reason_by,
        )
        for name, each in listed.items()
        if not each.in_service
    ]
    return out + [
        NodeOut(name, "drained", entry.reason, entry.operator, confirmed=False)
        for name, entry in our_drains.items()
        if name not in listed
    ]


def as_json(handover: Handover) -> dict[str, Any]:
    events, automation = since_last_look.as_json(handover.events), handover.automation
    now, states = handover.events.until, handover.states
    return {
        "fleet": handover.fleet,
        "operator": handover.operator,
        **{key: events.pop(key) for key in ("since", "until", "notes")},
        "unknown": handover.unknown,
        "states": None if states is None else {state: states[state] for state in State},
        "open": handover.open
        and [
            {"node": each.node or None, **fleet_status.finding_json(each.finding, each.ack)}
            for each in handover.open
        ],
        "out_of_service": {
            "unknown": handover.out_unknown,
            "nodes": [each._asdict() for each in handover.out],
        },
        "repairs": [fleet_status.repair_json(each, now) for each in handover.repairs.values()],
        "recoveries": [
            {"node": name, **fleet_status.recovery_json(each)}
            for name, each in handover.recoveries.items()
        ],
        "acks": [
            key._asdict() | {"node": key.node or None} | fleet_status.ack_json(ack)
            for key, ack in handover.acks.items()
        ],
        "pauses": [{"node": name, **_dated(each)} for name, each in handover.pauses.items()],
        "runs": [_run_json(run, now) for run in handover.runs],
        "automation": {
            "mode": automation.mode or handover.configured_mode,
            "recorder_running": automation.mode is not None,
            "trip": automation.trip and _dated(automation.trip),
            "actions": list(map(_dated, handover.auto_acts)),
            "entries": list(map(_dated, handover.auto_entries)),
        },
        "own_entries": list(map(_dated, handover.own_entries)),
        **events,
    }


def _run_json(run: Run, now: float) -> dict[str, Any]:
    names = ("id", "kind", "state", "note", "suite", "operator", "nodes")
    return {name: getattr(run, name) for name in names} | {
        "started_at": timestamp(run.started_at),
        "seconds_left": round(run.seconds_left(now)) if run.state == "running" else None,
    }


def _dated(record: msgspec.Struct) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(record)
    return fields | {"at": timestamp(fields["at"])}
