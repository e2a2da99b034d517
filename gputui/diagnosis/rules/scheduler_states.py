"""What the scheduler says of a node. These rules also judge a node that gputui cannot reach."""

from collections.abc import Iterator, Sequence

from gputui.core.model import AuditEntry, Component, Finding, Remedy, SchedulerNode, Severity
from gputui.core.text import DAY_S, minute
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule

#: Slurm marks a node as not responding for a moment after each undrain, and after its own restart.
NOT_RESPONDING_AFTER_S = 20
VANISHED_FOR_S = DAY_S

#: The scheduler has marked the node down, and it is not drained, rebooting, powered down, in
#: maintenance, in repair or undelivered.
DOWN = Rule(
    "node-down",
    Severity.CRITICAL,
    Component.CONNECTION,
    "Find why it went down, and then return it to service in the scheduler. In Slurm, that is "
    "`scontrol update NodeName=NODE State=RESUME`.",
    remedy=Remedy.TELL_SITE,
)
#: Likewise, but the scheduler has had no answer from it for 20 s, and has not marked it down yet.
NOT_RESPONDING = Rule(
    "node-not-responding",
    Severity.WARNING,
    Component.CONNECTION,
    "Check slurmd and the network there. Slurm ends its jobs after SlurmdTimeout.",
    remedy=Remedy.TELL_SITE,
)
#: The node is in maintenance, or is down or not responding for a known reason. It reads as unknown
#: rather than ok, and raises no alert.
UNAVAILABLE = Rule("node-unavailable", Severity.INFO, Component.CONNECTION, remedy=Remedy.NONE)
#: gputui drained the node and has not undrained it, yet the scheduler shows no drain. It is info
#: unless another finding advises a drain. It ends with a drain, with `gputui undrain`, or a day
#: after the drain was last seen.
DRAIN_VANISHED = Rule(
    "drain-vanished",
    Severity.WARNING,
    Component.SOFTWARE,
    "Find who returned it to service. Then drain it again, or accept that with `gputui undrain`.",
    remedy=Remedy.TELL_SITE,
)

RULE_IDS = frozenset(rule.id for rule in (DOWN, NOT_RESPONDING, UNAVAILABLE, DRAIN_VANISHED))


def scheduler_findings(node: Node, others: Sequence[Finding], now: float) -> Iterator[Finding]:
    """`others` are the node's findings from every other rule."""
    if (scheduled := node.scheduled) is None:
        if node.scheduler_is_silent:  # which does not say that anything was fixed
            yield from (finding for finding in node.findings if finding.rule in RULE_IDS)
        return
    if finding := _state_finding(node, scheduled, now):
        yield finding
    if node.vanished_drain is not None:
        yield _vanished(node.vanished_drain, others, now)


def _state_finding(node: Node, scheduled: SchedulerNode, now: float) -> Finding | None:
    is_down = scheduled.state == "down"
    if not (is_down or scheduled.not_responding or scheduled.in_maintenance):
        return None
    summary = "down in the scheduler" if is_down else "not responding to the scheduler"
    if scheduled.reboot_issued:
        summary = "being rebooted by the scheduler"
    elif scheduled.in_maintenance:
        summary = "in a maintenance reservation"
    in_repair = node.repair is not None and node.repair.unproven
    is_expected = node.set_aside or node.undelivered or in_repair or scheduled.has_our_reason
    if is_expected or not (is_down or node.stopped_responding):
        return UNAVAILABLE.finding(summary, now)
    if not is_down:
        return NOT_RESPONDING.finding(summary, now - NOT_RESPONDING_AFTER_S)
    by = [f"marked down by {scheduled.reason_by}"] if scheduled.reason_by else []
    return DOWN.finding(f"{summary}: {scheduled.reason}" if scheduled.reason else summary, now, *by)


def _vanished(drain: AuditEntry, others: Sequence[Finding], now: float) -> Finding:
    evidence = f"{drain.operator} drained it at {minute(drain.at)} UTC: {drain.reason}"
    finding = DRAIN_VANISHED.finding("its drain was lifted outside gputui", now, evidence)
    if any(other.advises_drain for other in others):
        return finding
    return finding.but(severity=Severity.INFO)
