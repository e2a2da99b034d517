"""A warranty claim as the vendor reads it: one report, and the same tables as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator

from gputui.burnin.reports.markdown import escaped, tabulated
from gputui.burnin.reports.run_summary import Table, outcome_of
from gputui.core.repair_state import described, repair_status
from gputui.core.text import DAY_S, as_cell, counted, figure, timestamp
from gputui.history import claims, wording
from gputui.history.claims import BatchFigures, Claim
from gputui.history.statistics import rate

SIMULATED = "SIMULATED: no figure, serial or log here comes from real hardware."

_MOST_ROWS = 100
_GPU_FIELDS = ("Product Name", "Board Part Number", "VBIOS Version", "Driver Version")


def render(claim: Claim) -> str:
    blocks = [
        f"# Warranty evidence: {claim.kind} {escaped(claim.subject)}",
        *[f"> **{SIMULATED}**"] * claim.simulated,
        f"**{escaped(claims.conclusion(claim))}**",
        escaped(summary(claim)),
        *map(escaped, batch_lines(claim.batch) if claim.batch else ()),
        f"Written by gputui at {timestamp(claim.made_at)}. Times are UTC. The contract decides "
        "what is covered. Raw lines are under `kernel/`, "
        "and files from the nodes under `collected/`.",
    ]
    for name, table in _tables(claim).items():
        if table.rows:
            blocks.append(tabulated(Table(table.title, table.heading, table.rows[:_MOST_ROWS])))
        if more := table.rows[_MOST_ROWS:]:
            blocks.append(f"And {len(more):,} more, in `{name}.csv`.")
    return "\n\n".join(blocks) + "\n"


def spreadsheets(claim: Claim) -> Iterator[tuple[str, str]]:
    """All but the incidents', which has the columns of the history's own export."""
    for name, table in _tables(claim).items():
        if table.rows and name != "incidents":
            out = io.StringIO()
            rows = (map(as_cell, row) for row in (table.heading, *table.rows))
            csv.writer(out, lineterminator="\n").writerows(rows)
            yield f"{name}.csv", out.getvalue()


def summary(claim: Claim) -> str:
    lasted = [
        (claim.made_at if incident.open else incident.ended_at or incident.started_at)
        - incident.started_at
        for incident in claim.incidents
    ]
    known = f", known to have lasted {wording.span(sum(lasted))} in all" if any(lasted) else ""
    return (
        f"{counted(len(claim.incidents), 'incident')}{known}; "
        f"{counted(len(claim.repairs), 'repair')} and {counted(len(claim.swaps), 'swap')}."
    )


def batch_lines(batch: BatchFigures) -> list[str]:
    if (suspect := batch.suspect) is None:
        return [
            "Its time in service is unknown or not enough yet, so it has no failure rate. "
            f"That needs {wording.needed('part')}."
        ]
    lines = [
        f"{counted(suspect.failures, 'failure')} in {figure(suspect.exposure_days)} part-days is "
        f"{wording.interval(rate(suspect.failures, suspect.exposure_days))} per 1,000 (exact, 95%)."
        " That leaves out software, and incidents outside the inventory's dates."
    ]
    if suspect.against_rest:
        how = "rack by rack (Mantel-Haenszel, 95%)" if batch.stratified else "NOT stratified"
        lines.append(
            f"Against the other batches, {how}: {wording.times(suspect.against_rest)}, "
            f"p = {suspect.p:.2g}. It {'fails' if suspect.blamed else 'does not fail'} more than "
            "chance explains."
        )
    return [*lines, f"The fleet as a whole: {batch.fleet_verdict}"]


def _tables(claim: Claim) -> dict[str, Table]:
    now, warranty = claim.made_at, claim.vendor.warranty
    gpu_fields = (*_GPU_FIELDS, *warranty.fields, "Bus Id")
    return {
        "criteria": _table(
            "The vendor's criteria that are met",
            "Part,Criterion,Evidence",
            claims.criteria_met(claim),
        ),
        "missing": _table(
            "Still missing",
            "Item,Why",
            ((gap.item, gap.why.replace("`", "")) for gap in claims.gaps(claim)),
        ),
        "verdicts": _table(
            "Part or host",
            "Serial,Points to,Why",
            (
                (part.serial, part.points_to, part.verdict)
                for part in sorted(claim.parts, key=lambda part: part.points_to == "undecided")
            ),
        ),
        "incidents": _table(
            "Incidents",
            "Id,Began,Lasted,Node,Component,Serial,What,Evidence",
            (
                (
                    *(i.lead.id, timestamp(i.started_at), wording.lasted(i), i.lead.node),
                    *(
                        i.lead.component,
                        i.lead.serial,
                        i.lead.summary,
                        "; ".join(i.lead.evidence[:3]),
                    ),
                )
                for i in claim.incidents
            ),
        ),
        "telemetry": _table(
            "Temperature and power at the time (the highest in that minute or hour)",
            "Incident,Time,Resolution,Node,GPU,Serial,GPU °C,HBM °C,Power W",
            (
                (
                    *(v.incident, timestamp(v.at), v.resolution, v.node, v.gpu, v.serial),
                    *map(_whole, (v.temperature_c, v.memory_temperature_c, v.power_w)),
                )
                for v in claim.vitals
            ),
        ),
        "parts": _table(
            "Parts",
            "Serial,Failures,Days in service,Model,Part number,Batch,Delivered,Warranty ends",
            _parts(claim),
        ),
        "placements": _table(
            "Placements",
            "Serial,Node,Slot,Rack,From,To",
            (
                (s.serial, s.node, s.slot, s.rack, timestamp(s.started_at), _time(s.ended_at))
                for s in claim.stays
            ),
        ),
        "swaps": _table(
            "Swaps",
            "Time,Node,Slot,Removed,Fitted",
            ((timestamp(swap.at), *swap[1:]) for swap in claim.swaps),
        ),
        "repairs": _table(
            "Repairs",
            "Node,Ticket,Began,Back,What was done,Last stage",
            (
                (
                    *(r.node, r.ticket, timestamp(r.started_at), _time(r.back_at), r.note),
                    described(repair_status(r, now), now),
                )
                for r in claim.repairs
            ),
        ),
        "checks": _table(
            "Check results",
            "Time,Run,Node,Check,Verdict,Summary",
            (
                (timestamp(c.at), c.run, r.node, r.check, outcome_of(r), r.summary)
                for c in claim.checks
                for r in [c.result]
            ),
        ),
        "gpus": _table(
            f"As {warranty.query_source} last showed them",
            f"Serial,Time,{','.join(gpu_fields)}",
            (
                (read.serial or name, timestamp(read.at), *map(read.fields.get, gpu_fields))
                for name, read in claim.readings.items()
            ),
        ),
        "collected": _table(
            "Collected from the nodes",
            "Time,Node,Item,State,Bytes,From,Problem",
            (
                (timestamp(e.at), e.node, e.item, e.state, e.size, e.origin, e.problem)
                for e in claim.exhibits
            ),
        ),
    }


def _parts(claim: Claim) -> list[tuple[object, ...]]:
    """Most failures first. A whole node that has no serial is listed by its name."""
    serials = {period.serial for period in claim.stays} - {""}
    leads = (incident.lead for incident in claim.incidents)
    failures = Counter(lead.serial if lead.serial in serials else lead.node for lead in leads)
    days: dict[str, float] = {}
    listed: dict[str, tuple[str, ...]] = {}
    for period in claim.stays:
        name = period.serial or period.node
        served_s = max(0.0, min(period.until, claim.made_at) - period.started_at)
        days[name] = days.get(name, 0.0) + served_s / DAY_S
        dates = (_time(at)[:10] for at in (period.delivered_at, period.warranty_ends_at))
        imported = period.model, period.part_number, period.batch, *dates
        listed[name] = tuple(
            new or old for new, old in zip(imported, listed.get(name, imported), strict=True)
        )
    names = sorted(days, key=lambda name: (-failures[name], name))
    return [(name, failures[name], f"{days[name]:.1f}", *listed[name]) for name in names]


def _table(title: str, heading: str, rows: Iterable[Iterable[object]]) -> Table:
    cells = [tuple("" if cell is None else str(cell) for cell in row) for row in rows]
    return Table(title, tuple(heading.split(",")), cells)


def _whole(reading: float | None) -> int | None:
    return None if reading is None else round(reading)


def _time(at: float | None) -> str:
    return "" if at is None else timestamp(at)
