"""What the recorder may do by itself, and when its breaker trips. Pure decisions."""

import bisect
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gputui.core import hostlist
from gputui.core.config import AutoSettings
from gputui.core.errors import InputError, did_you_mean
from gputui.core.model import Finding, SchedulerNode
from gputui.core.recovery_records import AutoAct
from gputui.core.text import counted
from gputui.diagnosis import catalogue
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rules import gpu_events, host_events, kernel_events, notices, repeated_xids

HOUR_S = 3600
#: This many nodes with one fault, begun this close together, have a cause that they share.
STORM_NODES, STORM_WITHIN_S = 5, 600
_FROM_LOGS = (gpu_events, host_events, kernel_events, repeated_xids)
_time_of = operator.itemgetter(0)


class Fault(NamedTuple):
    node: str
    finding: Finding
    #: From the fault's record, which outlasts a recorder and a brief pause in the finding.
    began_at: float


class Trip(NamedTuple):
    reason: str


def inferred_rules(settings: AutoSettings, site_rules: Collection[str]) -> frozenset[str]:
    """Checks `rules`, and returns those of them that are acted on without being certain."""
    known = catalogue.all_rules() if settings.rules else {}
    for name in settings.rules:
        rule = known.get(name) or catalogue.xid_rule(name)
        if rule is None and name not in site_rules:
            raise InputError(f"auto.rules: there is no rule {name!r}.{did_you_mean(name, known)}")
        if rule and not rule.certain and (problem := _why_never(rule)):
            raise InputError(f"auto.rules: {name} {problem}. Remove it.")
    return frozenset(name for name in settings.rules if not (name in known and known[name].certain))


def _why_never(rule: Rule) -> str:
    if rule.id.startswith("xid-") or any(rule in vars(each).values() for each in _FROM_LOGS):
        return "rests on the kernel log alone, in which a job can cause a line"
    if rule.blind or rule in vars(notices).values():
        return "is not a fault of one node"
    return ""


def faults_to_act_on(node: Node, inferred: Collection[str]) -> list[Finding]:
    """Those that ask for a drain, hold now, and that nobody has acknowledged."""
    if not node.live or node.pause:
        return []
    return [
        finding
        for finding in node.findings
        if finding.is_fault
        and finding.remedy.drains
        and (finding.certain or finding.rule in inferred)
        and node.vendor.is_proven_for(finding)
        and node.ack_of(finding) is None
    ]


def is_free_to_take(node: SchedulerNode) -> bool:
    return not (node.taken_out or node.reason or node.reboot_pending or "maintenance" in node.flags)


def is_settled(fault: Fault, acts: Iterable[AutoAct], touched_at: float, dry_run: bool) -> bool:
    """Whether it has been dealt with since it began. If its node is in service, that was meant.

    `touched_at` is when the node was last drained or undrained.
    """
    return touched_at >= fault.began_at or any(
        (act.node, act.part, act.rule) == (fault.node, *fault.finding.key)
        and act.at >= fault.began_at
        and (dry_run or not act.dry_run)
        for act in acts
    )


def may_go_on_to_recover(fault: Fault, node: Node, drained_at: float, now: float) -> bool:
    """Whether automation's own drain is for this fault, and its recovery is still to begin.

    After an hour a person may be at work on the node, and `max_per_hour` no longer counts it.
    """
    in_repair = node.repair is not None and node.repair.unproven
    is_recent = max(fault.began_at, now - HOUR_S) <= drained_at
    return is_recent and node.recovery is None and not in_repair


def choose(
    faults: Sequence[Fault],
    acts: Sequence[AutoAct],
    settings: AutoSettings,
    reset_at: float,
    now: float,
    resting: Collection[str] = (),
) -> Fault | Trip | None:
    """The one fault to act on next. `resting` nodes count, but are not tried again yet.

    A storm that began before the breaker's last reset is left to whoever reset it.
    """
    drains = recent_drains(acts, settings, reset_at, now)
    starts, alone = _starts_by_rule(faults, drains), []
    for fault in faults:
        alike = starts[fault.finding.rule]
        first = bisect.bisect_left(alike, fault.began_at - STORM_WITHIN_S, key=_time_of)
        end = bisect.bisect_right(alike, fault.began_at + STORM_WITHIN_S, key=_time_of)
        if end - first < STORM_NODES:
            alone.append(fault)
        elif fault.began_at > reset_at:
            names = hostlist.compress(sorted(node for _, node in alike[first:end]))[:200]
            return Trip(f"{end - first:,} nodes have {fault.finding.rule} at once ({names})")
    due = min((f for f in alone if f.node not in resting), key=lambda f: f.began_at, default=None)
    if due is not None and len(drains) >= settings.max_per_hour:
        limit = counted(settings.max_per_hour, "node")
        return Trip(f"{due.node} has {due.finding.rule}, past the limit of {limit} an hour")
    return due


def idle_check_trip(drains: Iterable[AutoAct], rule: str, settings: AutoSettings) -> Trip | None:
    """Many failures among nodes that seemed healthy say more of the suite than of the nodes."""
    failed = sum(act.rule == rule for act in drains)
    if failed < min(STORM_NODES, max(2, settings.max_per_hour)):
        return None
    return Trip(f"{failed} idle nodes failed their check within an hour")


def recent_drains(
    acts: Sequence[AutoAct], settings: AutoSettings, reset_at: float, now: float
) -> list[AutoAct]:
    """Those that count against `max_per_hour`."""
    since, dry_run = max(reset_at, now - HOUR_S), settings.mode == "dry-run"
    return [a for a in acts if a.action == "drain" and a.at > since and a.dry_run == dry_run]


def _starts_by_rule(
    faults: Iterable[Fault], drains: Iterable[AutoAct]
) -> dict[str, list[tuple[float, str]]]:
    """When each node's fault began, oldest first. A node counts once, by its newest fault."""
    began: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for act in drains:
        began[act.rule][act.node] = act.at
    for fault in sorted(faults, key=lambda fault: fault.began_at):
        began[fault.finding.rule][fault.node] = fault.began_at
    return {rule: sorted((at, node) for node, at in each.items()) for rule, each in began.items()}
