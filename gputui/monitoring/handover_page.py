"""A handover as one page of plain text for a chat, however much has happened. No I/O."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gputui.actions.site import AUTO
from gputui.core import hostlist
from gputui.core.check_results import Run
from gputui.core.model import AuditEntry, Outcome, State
from gputui.core.repair_state import described
from gputui.core.text import clean, counted, duration, minute
from gputui.monitoring import fleet_status, since_last_look
from gputui.monitoring.handover import Handover, NodeOut, OpenFinding

#: The rows of all the lists together. With the headings, they fill one printed page.
MOST_ROWS = 36
_MOST_NOTES = 3
_RANGE_WIDTH = 70
_TEXT_WIDTH = 160
# What starts a mention, a tag, a link or emphasis, but only with no space after it.
_OPENS_MARKUP = re.compile(r"[@<*~](?=\S)|(?<![^\W_])_(?=\S)|\|(?=\|)|\](?=\()")
_NUMBER = re.compile(r"\d+")


class Item(NamedTuple):
    #: Empty for the whole fleet.
    node: str
    text: str
    #: Items of one kind may share a row when the page is full.
    kind: Hashable
    at: float | None = None
    #: When rows are left out, those with the lowest rank and the most nodes stay.
    rank: tuple[int, ...] = ()


class Section(NamedTuple):
    heading: str
    items: Sequence[Item]
    #: What follows the heading. Left out, it is a count of the nodes, or "none".
    summary: str = ""


def page(handover: Handover) -> list[str]:
    events, sections = handover.events, _sections(handover)
    period = f"{minute(events.since)} to {minute(events.until)} UTC"
    fleet = f" of {handover.fleet}" if handover.fleet else ""
    lines = [f"Handover{fleet} by {handover.operator}, {period}", _fleet_line(handover)]
    lines += [f"Unknown: {_cut(sentence, 2 * _TEXT_WIDTH)}" for sentence in handover.unknown]
    if events.notes:
        earlier = len(events.notes) - _MOST_NOTES
        lines += ["", "Notes" + f" ({earlier:,} earlier left out)" * (earlier > 0)]
        for note in reversed(events.notes[-_MOST_NOTES:]):
            text = note.text if note is events.notes[-1] else _cut(note.text, 2 * _TEXT_WIDTH)
            lines.append(f"- {_time(note.at, events.until)} {note.operator}: {text}")
    for section, rows in zip(sections, _fitted(sections, events.until), strict=True):
        nodes = len({item.node for item in section.items if item.node})
        count = counted(nodes, "node") if nodes else f"{len(section.items) or 'none'}"
        lines += ["", f"{section.heading}: {section.summary or count}"]
        lines += [f"- {row}" for row in rows]
    return list(map(inert, lines))


def inert(text: str) -> str:
    """One line in which a chat finds no mention and no markup. It adds only ASCII."""
    return _OPENS_MARKUP.sub(r"\g<0> ", clean(text, len(text)).replace("`", "'"))


def _fleet_line(handover: Handover) -> str:
    if (states := handover.states) is None:
        return "Nodes: unknown"
    counts = ", ".join(f"{states[state]:,} {state}" for state in State if states[state])
    return f"{counted(states.total(), 'node')}: {counts}"


def _sections(handover: Handover) -> list[Section]:
    now, why = handover.events.until, handover.out_unknown
    out = counted(len(handover.out), "node")
    return [
        Section(
            "Open now",
            [_finding(each, now) for each in handover.open or ()],
            "unknown" if handover.open is None else "",
        ),
        Section(
            "Out of service",
            list(map(_node_out, handover.out)),
            f"{f'{out}, and the rest ' * bool(handover.out)}unknown, as {why}" if why else "",
        ),
        Section("Repairs and recoveries", list(_repairs(handover))),
        Section("Acknowledged or paused", list(_acks_and_pauses(handover))),
        Section(
            "Runs under way",
            [item for run in handover.runs for item in _run(run, now)],
            counted(len(handover.runs), "run") if handover.runs else "",
        ),
        Section("Automation", _automatic_acts(handover), _mode(handover)),
        Section(f"Done by {handover.operator}", list(map(_entry, reversed(handover.own_entries)))),
        Section("Also in this period", list(_other_events(handover)), _event_counts(handover)),
    ]


def _finding(each: OpenFinding, now: float) -> Item:
    finding = each.finding
    status = "acknowledged" if each.ack else "out of service" if each.set_aside else ""
    level = "unknown" if finding.blind else finding.severity
    text = f"{level}{f' ({status})' * bool(status)}, {fleet_status.dated(finding, now)}"
    text += ". Drain advised" * (finding.advises_drain and not status)
    rank = bool(status), finding.severity.rank
    return Item(each.node, text, (finding.rule, level, status), rank=rank)


def _node_out(each: NodeOut) -> Item:
    lead = each.state + f" by {each.by}" * bool(each.by) + ", on record" * (not each.confirmed)
    reason = each.reason or "no reason given"
    return Item(each.node, f"{lead}: {reason}", (lead, _NUMBER.sub("", reason)))


def _repairs(handover: Handover) -> Iterator[Item]:
    for name, recovery in handover.recoveries.items():
        text = f"{fleet_status.recovery_in_brief(recovery)} (run {recovery.run})"
        yield Item(name, text, ("recovery", recovery.outcome, recovery.interrupted))
    for name, status in sorted(handover.repairs.items(), key=lambda each: not each[1].unproven):
        note = f": {status.repair.note}" if status.repair.note else ""
        yield Item(name, described(status, handover.events.until) + note, status.stage)


def _acks_and_pauses(handover: Handover) -> Iterator[Item]:
    """The acknowledgement that ends first comes first."""
    for key, ack in sorted(handover.acks.items(), key=lambda each: each[1].until):
        said = fleet_status.acknowledgement(ack)
        rule = f"{key.rule} {key.part}" if key.part and not key.node else key.rule
        yield Item(key.node, f"{rule} {said[0].lower()}{said[1:]}", (key.rule, ack.silence))
    for name, pause in handover.pauses.items():
        why = f": {pause.reason}" if pause.reason else ""
        yield Item(name, f"paused by {pause.operator}{why}", "pause", pause.at)


def _run(run: Run, now: float) -> list[Item]:
    what = f"burn-in {run.suite}" if run.kind == "burn-in" else run.kind
    state: str = run.state
    if run.state == "interrupted":
        state += f", continue it with: gputui burnin resume {run.id}"
    elif run.note:
        state += f", {run.note}"
    elif left_s := run.seconds_left(now) if run.kind != "recovery" else 0:
        state += f", about {duration(left_s)} left"
    text = f"run {run.id}, {what}, by {run.operator}: {state}"
    return [Item(node, text, (run.kind, run.state)) for node in run.nodes]


def _mode(handover: Handover) -> str:
    state = handover.automation
    mode = state.mode or handover.configured_mode
    words = f"mode {mode}" + ", but no recorder is running" * (not state.mode and mode != "off")
    if trip := state.trip:
        words += f"; stopped by its breaker at {minute(trip.at)}: {_cut(trip.reason, _TEXT_WIDTH)}"
    return words + "; it did nothing" * (not handover.auto_acts and not handover.auto_entries)


def _automatic_acts(handover: Handover) -> list[Item]:
    """Newest first. Where the audit log has an act, it has its outcome too."""
    audited = {(entry.node, entry.action) for entry in handover.auto_entries}
    items = list(map(_entry, handover.auto_entries))
    for act in handover.auto_acts:
        if act.dry_run or (act.node, act.action) not in audited:
            text = f"{act.action} for {act.rule}" + " (dry run, not done)" * act.dry_run
            items.append(Item(act.node, text, (act.action, act.dry_run), act.at))
    return sorted(items, key=lambda item: item.at or 0, reverse=True)


def _entry(entry: AuditEntry) -> Item:
    words: str = entry.outcome
    went_wrong = entry.outcome in (Outcome.REFUSED, Outcome.FAILED, Outcome.UNKNOWN)
    if entry.outcome is Outcome.RECORDED:
        words = entry.action
    elif went_wrong or (
        entry.outcome in (Outcome.STARTED, Outcome.UNCHANGED) and entry.action != "start"
    ):
        words = f"{entry.action} ({entry.outcome})"
    why = entry.detail if went_wrong and entry.detail else entry.reason
    text = " ".join((words, *entry.overrides)) + f": {why}" * bool(why)
    return Item(entry.node, text, words, entry.at)


def _event_counts(handover: Handover) -> str:
    events = handover.events._replace(notes=(), changes=[], gaps=[])
    if events.eventful:
        return since_last_look.summary(events)
    return "no incident on record" if handover.events.gaps else "no incident"


def _other_events(handover: Handover) -> Iterator[Item]:
    """What is over, and so is in no other list."""
    events = handover.events
    for each in reversed([*events.ended_incidents, *events.new_incidents]):
        if each.ended_at is not None:
            kind = _NUMBER.sub("", each.summary)
            yield Item(each.node, f"ended: {each.summary}", kind, each.ended_at)
    for run in reversed(events.burn_ins):
        yield Item("", since_last_look.run_result(run), "burn-in", run.ended_at)
    for change in reversed(events.changes):
        if AUTO not in change.operator:
            lead = f"{change.outcome} by {change.operator}"
            text = lead + f": {change.reason}" * bool(change.reason)
            yield Item(change.node, text, lead, change.at)


def _fitted(sections: Sequence[Section], now: float) -> list[list[str]]:
    """Each section's rows. Those that merging frees go to the other sections."""
    wanted = [len({item.text for item in section.items}) for section in sections]
    for _ in range(2):
        shares = _shares(wanted, MOST_ROWS)
        rows = [_rows(each.items, most, now) for each, most in zip(sections, shares, strict=True)]
        wanted = [
            len(its) if len(its) < most else all_rows
            for its, most, all_rows in zip(rows, shares, wanted, strict=True)
        ]
    return rows


def _shares(wanted: Sequence[int], total: int) -> list[int]:
    """Equal shares, where what a short list does not need goes to the longer ones."""
    shares = [0] * len(wanted)
    for done, place in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[place] = min(wanted[place], total // (len(wanted) - done))
        total -= shares[place]
    return shares


def _rows(items: Sequence[Item], most: int, now: float) -> list[str]:
    """A row for each text. To fit, the most varied kinds get one row each, and then the last rows
    are only counted."""
    texts: dict[Hashable, set[str]] = {}
    for item in items:
        texts.setdefault(item.kind, set()).add(item.text)
    excess, merged = len({item.text for item in items}) - most, set()
    for kind in sorted(texts, key=lambda kind: -len(texts[kind])):
        if excess > 0 and len(texts[kind]) > 1:
            merged.add(kind)
            excess -= len(texts[kind]) - 1
    alike: dict[Hashable, list[Item]] = {}
    for item in items:
        alike.setdefault((item.kind,) if item.kind in merged else item.text, []).append(item)
    groups = list(alike.values())
    if len(groups) <= most:
        return [_row(group, now) for group in groups]
    groups.sort(key=lambda group: (group[0].rank, -len(group)))
    rest = [item for group in groups[most - 1 :] for item in group]
    left_out = f"{len({item.text for item in rest}):,} more (--json lists them) on {_nodes(rest)}"
    return [*(_row(group, now) for group in groups[: most - 1]), left_out]


def _row(group: Sequence[Item], now: float) -> str:
    first, times = group[0], [item.at for item in group if item.at is not None]
    when = (
        "-".join(dict.fromkeys(_time(at, now) for at in (min(times), max(times)))) if times else ""
    )
    text = _cut(first.text, _TEXT_WIDTH)
    if others := len({item.text for item in group}) - 1:
        text += f" (on {first.node or 'the fleet'}; {others:,} more like it)"
    return f"{when} {_nodes(group)}: {text}".lstrip()


def _nodes(items: Sequence[Item]) -> str:
    names = {item.node for item in items if item.node}
    if not names:
        return "the fleet"
    count = f" ({counted(len(names), 'node')})" * (len(names) > 2)
    return hostlist.abridged(names, _RANGE_WIDTH) + count


def _time(at: float, now: float) -> str:
    """With its day, unless that is today."""
    return minute(at).removeprefix(minute(now)[:11])


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
