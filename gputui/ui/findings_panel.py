"""A node's verdict in words: each finding, its evidence, what to do and the key for it."""

from collections.abc import Sequence

from gputui.core.model import Finding
from gputui.core.repair_state import RepairStage, described
from gputui.core.text import counted
from gputui.diagnosis.node import Node
from gputui.monitoring import fleet_status
from gputui.ui.widgets.lines import Line, clipped, joined, spread, width_of, wrapped

_NEXT_KEYS = {
    RepairStage.IN_REPAIR: "press r when it is back",
    RepairStage.BACK: "press r to burn it in",
    RepairStage.BURN_IN: "press 3 to watch the run",
    RepairStage.FAILED: "press r to send it to repair again",
    RepairStage.PASSED: "press r to undrain it",
}


def identity(node: Node) -> Line:
    model = f"{len(node.gpus)} × {node.model}" if node.model else ""
    jobs = [(f"job {job.id} {job.name} ({job.user})", "muted") for job in node.jobs[:2]]
    return joined([(model, "muted"), (f"rack {node.rack}" if node.rack else "", "muted"), *jobs])


def verdict(
    node: Node, cost: str, now: float, width: int, height: int, *, can_act: bool
) -> list[Line]:
    """`cost` is the effect on a job. To fit `height`, evidence is cut, then later findings."""
    status = wrapped(cost, "warning", width, ("  ", "")) if cost else []
    recovery = _recovery_lines(node, width, can_act, brief=bool(height))
    status += [
        line
        for text, ink in _status_notes(node, now, can_act)
        for line in wrapped(text, ink, width)
    ]
    if not node.findings:
        healthy = [("✔ ", "ok"), ("No findings.", "")]
        return [*recovery, healthy, *status, clipped(identity(node), width)]
    offer_drain = can_act and fleet_status.can_be_drained(node)
    lines = list(recovery)
    for place, finding in enumerate(fleet_status.gravest_first(node)):
        title, evidence, action = _finding(finding, now, width, offer_drain, brief=bool(height))
        if not place and can_act and fleet_status.recovery_fits(node):
            action.append(_recovery_offer(width))
        later = len(node.findings) - place - 1
        room = height - len(status) - len(lines) - len(title) - len(action) - bool(later)
        if height and room < 0 and place:
            lines.append(
                [(f"  and {counted(later + 1, 'more finding')}: press enter to see all", "muted")]
            )
            break
        lines += [*title, *(evidence[: max(0, room)] if height else evidence), *action]
    return lines + status


def _recovery_offer(width: int) -> Line:
    key: Line = [(" v ", "accent bold reverse"), (" recover", "accent")]
    offer: Line = [("  → ", "accent"), ("Or have it fixed, tested and returned to service.", "")]
    return spread(offer, key, width) if width_of(offer + key) < width else [("  ", ""), *key]


def _recovery_lines(node: Node, width: int, can_act: bool, *, brief: bool) -> list[Line]:
    if (recovery := fleet_status.open_recovery(node)) is None:
        return []
    words = fleet_status.recovery_in_brief(recovery)
    ink = "accent" if recovery.under_way else "warning"
    label = " recover" if recovery.may_start_again else " steps"
    key: Line = [(" v ", "accent bold reverse"), (label, "accent")] * can_act
    room, words = width - width_of(key) - 1, words[0].upper() + words[1:]
    if brief:
        return [spread(clipped([("● ", ink), (words, ink)], room), key, width)]
    first, *others = wrapped(words, ink, room, ("● ", ink))
    return [spread(first, key, width), *others]


def _status_notes(node: Node, now: float, can_act: bool) -> list[tuple[str, str]]:
    notes = []
    if (scheduled := node.scheduled) is not None and scheduled.reason:
        is_taken = node.repair or (node.recovery and node.recovery.outcome is None)
        key = " (u undrains, r repairs)" if can_act and scheduled.drained and not is_taken else ""
        notes.append((f"{scheduled.label.capitalize()}{key}: {scheduled.reason}", "accent"))
    if (repair := node.repair) is not None:
        words, key = described(repair, now), _NEXT_KEYS.get(repair.stage, "") * can_act
        notes.append((words[0].upper() + words[1:] + (key and f": {key}"), "accent"))
    if node.pause is not None:
        key = " (p resumes)" if can_act else ""
        notes.append((f"Paused by {node.pause.operator}{key}", "accent"))
    for ack in dict.fromkeys(
        fleet_status.acknowledgement(a) for a in map(node.ack_of, node.findings) if a
    ):
        notes.append((ack, "accent"))
    return notes


def _finding(
    finding: Finding, now: float, width: int, offer_drain: bool, *, brief: bool
) -> tuple[list[Line], list[Line], list[Line]]:
    ink = "unknown" if finding.blind else finding.severity
    title = wrapped(
        fleet_status.dated(finding, now), "text bold", width, (fleet_status.SYMBOLS[ink] + " ", ink)
    )
    title[-1] = spread(title[-1], [(finding.component, "muted")], width)
    offer_drain &= finding.advises_drain
    evidence = evidence_lines(finding.evidence, width, brief=brief)
    return title, evidence, action_lines(finding.action, width, offer_drain=offer_drain)


def evidence_lines(evidence: Sequence[str], width: int, *, brief: bool) -> list[Line]:
    if brief:
        return [clipped([("  ", ""), (line, "muted")], width) for line in evidence]
    return [row for line in evidence for row in wrapped(line, "muted", width, ("  ", ""))]


def action_lines(action: str, width: int, *, offer_drain: bool) -> list[Line]:
    lines = wrapped(action, "", width, ("  → ", "accent"))
    if offer_drain:
        key: Line = [(" d ", "accent bold reverse"), (" drain", "accent")]
        fits = width_of(lines[-1] + key) < width
        lines[-1] = spread(lines[-1], key if fits else key[:1], width)
    return lines
