"""The history in words: its statements, where a part was installed, and one incident in full."""

from collections.abc import Sequence

from gputui.core.history_records import Fault, Incident, ServicePeriod
from gputui.core.model import KernelEvent
from gputui.core.text import UNKNOWN, clean, minute, timestamp
from gputui.history import wording
from gputui.history.parts import PartHistory
from gputui.history.wording import Statement
from gputui.monitoring import fleet_status
from gputui.ui.widgets.lines import Line, Span, clipped, fit, joined, wrapped

_TOPIC_WIDTH = 10
_LONGEST_LINE = 4000
_MOST_FAULTS = 200
_POINTS: dict[str, Span] = {
    "part": ("▲ The part: ", "warning bold"),
    "host": ("▲ The host: ", "warning bold"),
    "both": ("▲ Both: ", "warning bold"),
    "undecided": ("? Undecided: ", "unknown bold"),
}
_SOURCES = {
    "live": "seen live",
    "check": "a failed check",
    "import": "imported",
    "operator": "entered by an operator",
}


def verdict(statement: Statement, width: int) -> list[Line]:
    sign = ("▲ ", "warning") if statement.alarming else ("· ", "muted")
    return _wrapped(statement.sentence, "text bold", width, sign) + _action(statement, 2, width)


def findings(statements: Sequence[Statement], width: int) -> list[Line]:
    lines: list[Line] = []
    for each in statements:
        topic = fit(each.topic, _TOPIC_WIDTH), "warning bold" if each.alarming else "muted bold"
        lines += _wrapped(each.sentence, "", width, topic) + _action(each, _TOPIC_WIDTH, width)
    return lines


def how_to_begin(width: int, *, can_add: bool) -> list[Line]:
    paragraphs: list[Span] = [
        ("No incident is on record.", "text bold"),
        ("", ""),
        ("While gputui runs, each fault that it finds and each failed check is kept here.", ""),
        ("", ""),
        ("To see rates, and whether a batch or a rack is to blame, import your records:", ""),
        ("", ""),
        ("gputui history import inventory.csv", "accent"),
        ("gputui history import failures.xlsx", "accent"),
        ("", ""),
        ("Press n to add an incident yourself." * can_add, "muted"),
    ]
    return [line for text, ink in paragraphs for line in wrapped(text, ink, width)]


def not_enough_for_ages(unit: str, width: int) -> list[Line]:
    return wrapped(f"Not enough data yet: rates need {wording.needed(unit)}.", "muted", width)


def part_verdict(part: PartHistory, width: int) -> list[Line]:
    lines = _wrapped(part.verdict, "", width, _POINTS[part.points_to])
    for period in part.stays[-1:]:
        warranty = period.warranty_ends_at and f"warranty to {wording.day(period.warranty_ends_at)}"
        facts = (
            period.model,
            period.part_number,
            period.batch and f"batch {period.batch}",
            warranty,
        )
        lines.append(clipped(joined([(clean(fact or ""), "muted") for fact in facts]), width))
    return lines


def travels(part: PartHistory, width: int, most: int) -> list[Line]:
    """Its service periods and the swaps between them, oldest first."""
    steps = [(period.started_at, 1, _service_period(period)) for period in part.stays]
    for swap in part.swaps:
        what = f"replaced by {swap.fitted}"
        if swap.fitted == part.serial:
            what = f"replaced {swap.removed}"
        line = [(f"{wording.day(swap.at):25}", "muted"), (f"swap: {clean(what)}", "gold")]
        steps.append((swap.at, 0 if swap.fitted == part.serial else -1, line))
    lines = [line for *_, line in sorted(steps)]
    if len(lines) > most:
        lines = [[(f"… {len(lines) - most + 1} earlier", "muted")], *lines[1 - most :]]
    return [clipped(line, width) for line in lines] or [[("It is in no inventory.", "muted")]]


def incident_facts(incident: Incident, width: int) -> list[Line]:
    lead = incident.lead
    sign = f"{fleet_status.SYMBOLS[lead.severity]} ", lead.severity
    places = {"serial": lead.serial, "batch": incident.batch, "rack": incident.rack}
    where = [(clean(lead.node), "text bold"), (lead.component.value, "accent")]
    where += [(f"{name} {clean(value)}", "") for name, value in places.items() if value]
    lasted = wording.lasted(incident)
    when = [
        (f"{minute(incident.started_at)} UTC", ""),
        {"open": ("still open", "critical"), UNKNOWN: ("end unknown", "muted")}.get(
            lasted, (f"lasted {lasted}", "")
        ),
        ("dismissed: left out of the statistics" * lead.dismissed, "warning bold"),
    ]
    return [
        *_wrapped(lead.summary or "No detail was given", "text bold", width, sign)[:3],
        *(clipped([("  ", ""), *joined(facts)], width) for facts in (where, when)),
        *(_wrapped(hit, "", width, ("  ", ""))[:3] if (hit := wording.jobs_hit(incident)) else ()),
    ]


def evidence(incident: Incident, events: Sequence[KernelEvent], width: int) -> list[Line]:
    """Raw lines are wrapped and never cut."""
    lines: list[Line] = []
    for note in incident.notes:
        lead = f"* {minute(note.at)} {clean(note.operator)}: ", "gold"
        lines += _wrapped(note.text, "", width, lead)
    for fault in incident.faults[:_MOST_FAULTS]:
        lines += [[]] * bool(lines) + _fault(fault, width)
    if more := len(incident.faults[_MOST_FAULTS:]):
        whole = f"… and {more:,} more: `gputui history show {incident.lead.id}` prints all."
        lines += [[], *wrapped(whole, "muted", width)]
    if events:
        lines += [[], [("The node's kernel log around it", "muted bold")]]
    for event in events:
        lines += _wrapped(event.shown, "", width, (f"{timestamp(event.at)} ", "muted"))
    return lines


def _fault(fault: Fault, width: int) -> list[Line]:
    facts = (fault.component.value, fault.part, fault.rule, _SOURCES[fault.source])
    title = joined([(timestamp(fault.started_at), "muted bold"), *((f, "muted") for f in facts)])
    lines = [clipped(title, width), *_wrapped(fault.summary, "text bold", width)]
    for raw in fault.evidence:
        lines += _wrapped(raw, "", width, ("  › ", "faint"))
    return lines


def _service_period(period: ServicePeriod) -> Line:
    until = "now" if period.ended_at is None else wording.day(period.ended_at)
    facts = (
        period.slot,
        period.rack and f"rack {period.rack}",
        "seen" if period.seen else "inventory",
    )
    return [
        (f"{wording.day(period.started_at)} → {until:10}  ", ""),
        *joined([(clean(period.node), "text bold"), *((clean(f), "muted") for f in facts)]),
    ]


def _action(statement: Statement, indent: int, width: int) -> list[Line]:
    arrow = "→ ".rjust(indent), "accent"
    return _wrapped(statement.action, "accent", width, arrow) if statement.action else []


def _wrapped(text: str, ink: str, width: int, lead: Span = ("", "")) -> list[Line]:
    return wrapped(clean(text, _LONGEST_LINE), ink, width, lead)
