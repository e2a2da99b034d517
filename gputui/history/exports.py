"""The history as JSON and CSV. Times are ISO, in UTC."""

import csv
import math
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from gputui.core.history_records import Fault, Incident, ServicePeriod
from gputui.core.text import as_cell, timestamp
from gputui.history.analysis import Analysis
from gputui.history.batch_or_site import ERROR_RATE, Suspect
from gputui.history.claims import Claim, conclusion, criteria_met, gaps
from gputui.history.groups import Group
from gputui.history.parts import PartHistory
from gputui.history.statistics import Rate, Ratio
from gputui.history.wording import statements

Json = dict[str, Any]

_FAULT_COLUMNS = ("time", "end", "node", "component", "serial", "batch", "rack", "detail")


def review_json(review: Analysis, groups: Sequence[Group]) -> Json:
    since, until = review.period or (None, None)
    return {
        "total": review.incidents,
        "faults": review.faults,
        "merge_within_s": review.merge_within_s,
        "since": _time(since),
        "until": _time(until),
        "exposure_unit": f"{review.unit}-days"
        if review.incident_rate or review.shortfall
        else None,
        "not_enough_data": review.shortfall and review.shortfall._asdict(),
        "incident_rate": _rate(review.incident_rate),
        "fault_rate": _rate(review.fault_rate),
        "groups": [
            {"key": g.key or None, "failures": g.failures, "trend": g.trend, "rate": _rate(g.rate)}
            for g in groups
        ],
        "over_time": {
            "since": _time(review.calendar.starts_at),
            "step_s": review.calendar.step_s,
            "failures": review.over_time,
        },
        "repeat_offenders": [offender._asdict() for offender in review.offenders],
        "cause": review.blame.cause,
        "error_rate": ERROR_RATE,
        "batches": [_suspect(batch) for batch in review.blame.batches],
        "racks": [_suspect(rack) for rack in review.blame.racks],
        "by_age": [band._asdict() | {"rate": _rate(band.rate)} for band in review.by_age],
        "repairs": review.repairs and review.repairs._asdict(),
        "shared_events": [
            event._asdict()
            | {"started_at": _time(event.started_at), "ended_at": _time(event.ended_at)}
            for event in review.shared_events
        ],
        "statements": [statement._asdict() for statement in statements(review)],
    }


def incident_json(incident: Incident) -> Json:
    lead = incident.lead
    return {
        "id": lead.id,
        "node": lead.node,
        "component": lead.component,
        "serial": lead.serial or None,
        "batch": incident.batch or None,
        "rack": incident.rack or None,
        "summary": lead.summary,
        "started_at": _time(incident.started_at),
        "ended_at": _time(incident.ended_at),
        "open": incident.open,
        "dismissed": lead.dismissed,
        "jobs": [{"id": job.id, "user": job.user, "name": job.name} for job in incident.jobs],
        "faults": [_fault(fault) for fault in incident.faults],
        "notes": [
            {"at": _time(note.at), "operator": note.operator, "text": note.text}
            for note in incident.notes
        ],
    }


def part_json(part: PartHistory) -> Json:
    return {
        "serial": part.serial,
        "points_to": part.points_to,
        "verdict": part.verdict,
        "stays": [_service_period(period) for period in part.stays],
        "swaps": [swap._asdict() | {"at": _time(swap.at)} for swap in part.swaps],
        "incidents": [incident_json(incident) for incident in part.incidents],
        "others_in_its_slots": [incident_json(other) for other in part.others_in_its_slots],
    }


def claim_json(claim: Claim) -> Json:
    batch, criteria = claim.batch, criteria_met(claim)
    return {
        "kind": claim.kind,
        "subject": claim.subject,
        "simulated": claim.simulated,
        "incidents": len(claim.incidents),
        "serials": sorted({period.serial for period in claim.stays} - {""}),
        "rma_candidate": bool(criteria),
        "conclusion": conclusion(claim),
        "criteria": [met._asdict() for met in criteria],
        "missing": [gap._asdict() for gap in gaps(claim)],
        "parts": [
            {"serial": part.serial, "points_to": part.points_to, "verdict": part.verdict}
            for part in claim.parts
        ],
        "batch": _suspect(batch.suspect) | {"stratified": batch.stratified}
        if batch and batch.suspect
        else None,
    }


def write_groups(out: TextIO, by: str, groups: Iterable[Group]) -> None:
    header = (by, "failures", "trend", "exposure_days", "per_1000_days", "low", "high")
    rows = (
        (g.key, g.failures, g.trend, g.exposure_days, *(g.rate or (None,) * 5)[2:]) for g in groups
    )
    _write(out, header, rows)


def write_faults(out: TextIO, incidents: Iterable[Incident]) -> None:
    """A row for each fault, in the columns that `history import` reads."""
    header = (*_FAULT_COLUMNS, "incident", "source", "rule", "severity", "evidence", "notes")
    rows = (
        (
            *(_time(fault.started_at), _time(fault.ended_at), fault.node, fault.component),
            *(fault.serial, incident.batch, incident.rack, fault.summary, incident.lead.id),
            *(fault.source, fault.rule, fault.severity, " | ".join(fault.evidence)),
            " | ".join(f"{note.operator}: {note.text}" for note in fault.notes),
        )
        for incident in incidents
        for fault in incident.faults
    )
    _write(out, header, rows)


def _write(out: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(as_cell, row) for row in rows)


def _time(at: float | None) -> str | None:
    return None if at is None else timestamp(at)


def _rate(rate: Rate | None) -> Json | None:
    return rate._asdict() if rate else None


def _ratio(ratio: Ratio | None) -> Json | None:
    """JSON has no infinity."""
    if ratio is None:
        return None
    return ratio._asdict() | {"value": ratio.value if math.isfinite(ratio.value) else None}


def _suspect(suspect: Suspect) -> Json:
    return suspect._asdict() | {
        "against_rest": _ratio(suspect.against_rest),
        "against_best": _ratio(suspect.against_best),
    }


def _fault(fault: Fault) -> Json:
    names = ("id", "source", "part", "rule", "component", "severity", "serial", "summary")
    return {name: getattr(fault, name) or None for name in names} | {
        "started_at": _time(fault.started_at),
        "ended_at": _time(fault.ended_at),
        "evidence": fault.evidence,
    }


def _service_period(period: ServicePeriod) -> Json:
    return {
        name: _time(value) if name.endswith("_at") else value if value != "" else None
        for name, value in period._asdict().items()
    }
