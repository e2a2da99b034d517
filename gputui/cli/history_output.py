"""The history as text."""

import shutil
import textwrap
from collections.abc import Sequence

from gputui.cli.output import aligned, say
from gputui.core.coverage import Gap, summary
from gputui.core.history_records import Incident
from gputui.core.model import KernelEvent
from gputui.core.text import UNKNOWN, figure, minute, timestamp
from gputui.history.analysis import Analysis
from gputui.history.batch_or_site import Suspect
from gputui.history.groups import Group
from gputui.history.parts import PartHistory, Swap
from gputui.history.wording import (
    TOO_LITTLE_DATA,
    ages,
    day,
    interval,
    jobs_hit,
    lasted,
    statements,
    times,
)

_TOPIC_WIDTH = 11
_SUSPECTS = 5
_OFFENDERS = 10


def print_review(review: Analysis, by: str, groups: Sequence[Group], most: int) -> None:
    for statement in statements(review):
        tone = "warning" if statement.alarming else ""
        _wrapped(statement.topic, statement.sentence, tone)
        _wrapped("", statement.action and f"→ {statement.action}")
    if review.incidents == 0:
        return
    unit = review.unit if by in ("component", "node") else "part"
    _table(
        (by.upper(), "INCIDENTS", f"PER 1,000 {unit.upper()}-DAYS", "TREND"),
        [
            (g.key or UNKNOWN, f"{g.failures:,}", interval(g.rate), g.trend or UNKNOWN)
            for g in groups[:most]
        ],
    )
    if any(g.trend is None or (g.exposure_days and not g.rate) for g in groups[:most]):
        _wrapped("", TOO_LITTLE_DATA, indent=0)
    if groups[most:]:
        say("… and more. --csv and --json list them all.")
    _table(
        ("REPEAT OFFENDER", "INCIDENTS", "EXPECTED", "DAYS IN SERVICE", "P-VALUE"),
        [
            (
                o.node,
                f"{o.incidents:,}",
                figure(o.expected),
                figure(o.days_in_service),
                f"{o.p:.2g}",
            )
            for o in review.offenders[:_OFFENDERS]
        ],
    )
    _suspects("BATCH", review.blame.batches)
    _suspects("RACK", review.blame.racks)
    if len(review.by_age) > 1:
        _table(
            ("AGE", "INCIDENTS", "PER 1,000 PART-DAYS"),
            [(ages(band), f"{band.rate.events:,}", interval(band.rate)) for band in review.by_age],
        )


def print_gaps(gaps: Sequence[Gap]) -> None:
    if gaps:
        text = summary(gaps)
        say()
        _wrapped("Gaps", f"{text[0].upper()}{text[1:]}. Counts may be too low.", "unknown")


def print_incidents(incidents: Sequence[Incident]) -> None:
    if not incidents:
        say("No incident matches.")
        return
    rows = [
        (
            *(str(each.lead.id), minute(each.started_at), lasted(each), each.lead.node),
            *(each.lead.component, each.lead.serial or UNKNOWN),
            "; ".join(filter(None, (each.lead.summary, jobs_hit(each, most=2)))),
        )
        for each in incidents
    ]
    for line in aligned([("ID", "UTC", "LASTED", "NODE", "COMPONENT", "SERIAL", "WHAT"), *rows]):
        say(line)


def print_incident(incident: Incident, events: Sequence[KernelEvent]) -> None:
    lead = incident.lead
    places = {"serial": lead.serial, "batch": incident.batch, "rack": incident.rack}
    say(
        f"Incident {lead.id}{' (dismissed)' if lead.dismissed else ''}  {lead.node}  "
        f"{lead.component}"
        + "".join(f"  {name} {value}" for name, value in places.items() if value)
    )
    length = "still open" if incident.open else f"lasted {lasted(incident)}"
    say(f"  from {timestamp(incident.started_at)}, {length}")
    if incident.jobs:
        say(f"  {jobs_hit(incident)}")
    for fault in incident.faults:
        say(
            f"  {timestamp(fault.started_at)}  {fault.source}  {fault.component}  {fault.summary}",
            tone=fault.severity,
        )
        for line in fault.evidence:
            say(f"      {line}")
    for note in incident.notes:
        say(f"  {timestamp(note.at)}  {note.operator}: {note.text}")
    if events:
        say("Kernel log")
    for event in events:
        say(f"  {timestamp(event.at)}  {event.shown}")


def print_part(part: PartHistory) -> None:
    _wrapped("", f"{part.serial}: {part.verdict}", indent=0)
    _table(
        ("FROM", "TO", "NODE", "SLOT", "RACK", "BATCH", "SOURCE"),
        [
            (
                day(period.started_at),
                "now" if period.ended_at is None else day(period.ended_at),
                *(
                    name or UNKNOWN
                    for name in (period.node, period.slot, period.rack, period.batch)
                ),
                "gputui" if period.seen else "inventory",
            )
            for period in part.stays
        ],
    )
    if part.swaps:
        say()
        print_swaps(part.swaps)
    if incidents := [*part.incidents, *part.others_in_its_slots]:
        say()
        print_incidents(sorted(incidents, key=lambda incident: -incident.started_at))


def print_swaps(swaps: Sequence[Swap]) -> None:
    if not swaps:
        say("No part has been swapped.")
        return
    rows = [(minute(s.at), s.node, s.slot or UNKNOWN, s.removed, s.fitted) for s in swaps]
    for line in aligned([("SWAPPED (UTC)", "NODE", "SLOT", "OUT", "IN"), *rows]):
        say(line)


def _suspects(kind: str, suspects: Sequence[Suspect]) -> None:
    if len(suspects) > 1:
        _table(
            (kind, "INCIDENTS", "PART-DAYS", "RATE VS OTHERS", "P-VALUE", ""),
            [
                (
                    *(each.name, f"{each.failures:,}", figure(each.exposure_days)),
                    times(each.against_rest),
                    f"{each.p:.2g}" if each.p >= 1e-6 else "<1e-06",
                    "high" if each.blamed else "",
                )
                for each in suspects[:_SUSPECTS]
            ],
        )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for line in ["", *aligned([header, *rows])] if rows else []:
        say(line)


def _wrapped(topic: str, text: str, tone: str = "", indent: int = _TOPIC_WIDTH) -> None:
    width = max(40, min(shutil.get_terminal_size().columns, 120) - indent)
    for line in textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False):
        say(f"{topic:{indent}}{line}" if indent else line, tone=tone)
        topic = ""
