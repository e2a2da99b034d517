"""The monitor's state in the forms that both the screens and the commands show."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from gputui.core.errors import ExitCode
from gputui.core.model import Ack, Finding, Remedy, Severity, State
from gputui.core.recovery_records import NodeRecovery, RecoveryOutcome
from gputui.core.repair_state import RepairStatus, described, next_command
from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.core.text import duration, minute, timestamp
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules.reachability import NO_ANSWER, STALE, UNREACHABLE
from gputui.diagnosis.window import Window, known
from gputui.node.wire import GpuMetric, HostMetric, ThrottleReason

SYMBOLS = {"critical": "✖", "warning": "▲", "unknown": "?", "ok": "✔", "info": "·"}
_STATE_RANKS = {state: rank for rank, state in enumerate(State)}
_HEALTHY = True, 2 * _STATE_RANKS[State.OK], 0.0, True
XID = re.compile(r"S?Xid \d+(?:, \d+\b(?! ))*")
_FIRST_CLAUSE = re.compile(r"(?:[^ (]+ ){2,}?[^ (]+?(?=[,:] )")
_UNITS = {"s": "s", "m": "min", "h": "h", "d": "days"}
# The rules that report something that happened, besides Xids and PCIe errors. All others report
# a condition that still holds.
_PAST_EVENTS = frozenset(
    """
    cable-error client-mismatch cpu-stall disk-error disk-lost earlier-boot-error ecc-corrected
    ecc-uncorrected filesystem-stopped firmware-error firmware-fatal firmware-note gpu-init-failed
    gpu-lost hard-lockup host-oom job-oom kernel-panic machine-check nic-dead nvlink-errors
    pcie-contained pcie-replays peer-memory port-errors port-flapping port-left-down port-retries
    raid-degraded raid-failed ram-corrected ram-note ram-uncorrected remap-failed garbled
    bad-page-limit ecc-deferred gpu-corrected gpu-fatal-error gpu-firmware-silent gpu-reset
    gpu-reset-failed job-oversubscribed job-page-fault ring-timeout xgmi-errors xgmi-uncorrected
    """.split()  # noqa: SIM905
)


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]
    identity: GpuIdentity
    #: None while the node or its driver cannot be seen.
    health: GpuHealth | None
    values: list[float | None]

    @property
    def state(self) -> str:
        return self.health.state if self.health else "unknown"

    @property
    def throttle_reasons(self) -> list[str] | None:
        bits = self.values[GpuMetric.HOLDBACK]
        return (
            None if bits is None else [str(f.name).lower() for f in ThrottleReason if int(bits) & f]
        )

    @property
    def holdbacks(self) -> list[str] | None:  # its released name
        return self.throttle_reasons


class Tally(NamedTuple):
    states: Counter[State]
    gpus_answering: int
    gpus: int


def gpus_of(node: Node, window: Window) -> list[Gpu]:
    healths = node.health.gpus if node.health and node.live else ()
    rows = window.gpus[node.index].tolist()
    blank = [None] * len(GpuMetric)
    return [
        Gpu(
            index,
            identity,
            healths[index] if index < len(healths) else None,
            [known(value) for value in rows[index]] if index < len(rows) else list(blank),
        )
        for index, identity in enumerate(node.gpus)
    ]


def tally(nodes: Sequence[Node], window: Window) -> Tally:
    lacking_first = window.gpus[np.isnan(window.gpus[..., 0])]  # they may have other metrics
    answering = len(window.gpus) * window.width - int(np.isnan(lacking_first).all(axis=1).sum())
    return Tally(Counter(node.state for node in nodes), answering, sum(n.gpu_count for n in nodes))


def urgency(node: Node) -> tuple[bool, int, float, bool]:
    """A sort key: what needs action comes first, and what has been dealt with comes after it.

    A drain has not dealt with a node while a job still suffers on it. A recovery under way has.
    """
    is_plain = not (node.findings or node.recovery or (node.scheduled and node.scheduled.flags))
    if is_plain and node.state is State.OK and not (node.job_cost or node.undelivered):
        return _HEALTHY  # as nearly every node of a large fleet is
    aside = (node.set_aside and not node.job_cost) or node.acknowledged is not None
    needs_action = node.state is not State.OK and not aside and node.pause is None
    if recovery := node.recovery and open_recovery(node):
        # It stays in view, even while it shows no fault.
        rank = 2 * _STATE_RANKS[State.CRITICAL] - 1
        return recovery.under_way or not (needs_action or recovery.interrupted), rank, 0, False
    advised = any(finding.advises_drain for finding in node.findings)
    return not needs_action, 2 * _STATE_RANKS[node.state] - aside, -node.job_cost, not advised


def gravest_first(node: Node) -> list[Finding]:
    """Critical faults lead, and late samples come after every finding that asks for action."""

    def place(finding: Finding) -> int:
        if finding.rule == STALE.id:
            return 2
        if finding.is_fault and finding.severity is Severity.CRITICAL:
            return 0
        return 1 if finding.blind or finding.is_fault else 3

    return sorted(node.findings, key=place)


def can_be_drained(node: Node) -> bool:
    return node.scheduled is not None and not node.scheduled.drained


def open_recovery(node: Node) -> NodeRecovery | None:
    """The one that has not ended, or that left the node out of service, where it still is."""
    recovery, scheduled = node.recovery, node.scheduled
    is_past = recovery and recovery.outcome and scheduled and not scheduled.taken_out
    return None if is_past else recovery


def recovery_fits(node: Node) -> bool:
    """Whether a reset or a reboot is the remedy for it, and nobody has begun with that."""
    remedies = {finding.remedy for finding in node.findings if finding.is_fault}
    is_taken = open_recovery(node) or node.pause or (node.repair and node.repair.unproven)
    fixable = Remedy.REBOOT in remedies or any(remedy.resets for remedy in remedies)
    return fixable and node.scheduled is not None and not is_taken


def recovery_in_brief(recovery: NodeRecovery) -> str:
    if recovery.outcome is RecoveryOutcome.NEEDS_REPAIR:
        return f"needs repair: {recovery.detail}"
    if recovery.outcome is RecoveryOutcome.RECOVERED:
        return recovery.detail
    if recovery.outcome:
        return f"not recovered: {recovery.detail}"
    if not recovery.steps:
        return "recovering"
    step = recovery.steps[-1]
    if recovery.interrupted:
        return f"recovery interrupted at {step.name}"
    return f"recovering ({step.name})" + f": {step.detail}" * bool(step.detail)


def dated(finding: Finding, now: float) -> str:
    """The summary, with how long it has held, or how long ago it happened."""
    span = duration(now - finding.since)
    summary, age = finding.summary, f"{span[:-1]} {_UNITS[span[-1]]}"
    if finding.rule in _PAST_EVENTS or finding.rule.startswith(("xid-", "sxid", "aer-")):
        return f"{summary}, {age} ago"
    if finding.rule == UNREACHABLE.id and NO_ANSWER in summary:
        return summary.replace(NO_ANSWER, f"{NO_ANSWER} for {age}", 1)
    # After the first clause, where a narrow row still shows it. "GPU 3:" is no clause.
    clause = _FIRST_CLAUSE.match(summary)
    end = clause.end() if clause else len(summary)
    return f"{summary[:end]} for {age}{summary[end:]}"


def acknowledgement(ack: Ack) -> str:
    done = "Silenced" if ack.silence else "Acknowledged"
    why = f": {ack.reason}" if ack.reason else ""
    return f"{done} by {ack.operator} until {minute(ack.until)} UTC{why}"


def ack_in_brief(ack: Ack, now: float) -> str:
    done = "silenced" if ack.silence else "acked"
    day, time = minute(ack.until).split()
    return f"{done} by {ack.operator} until {f'{time} UTC' if ack.until - now < 86_400 else day}"


def headline(node: Node, now: float) -> str:
    """What the node's row says."""
    if recovery := open_recovery(node):
        return recovery_in_brief(recovery)
    scheduled, findings = node.scheduled, gravest_first(node)
    serious = [f for f in findings if f.blind or f.severity is not Severity.INFO]
    if (repair := node.repair) is not None and (repair.unproven or not serious):
        return described(repair, now) + (f": {serious[0].summary}" if serious else "")
    if not serious and scheduled is not None and scheduled.reason:
        return scheduled.reason
    if not node.findings:
        return ""
    if ack := node.acknowledged:
        return f"{ack_in_brief(ack, now)}: {serious[0].summary}{_more(serious[0], serious)}"
    lead = next((finding for finding in serious if node.ack_of(finding) is None), findings[0])
    return dated(lead, now) + _more(lead, serious)


def _more(lead: Finding, serious: Sequence[Finding]) -> str:
    """Counts the other findings, and names an Xid among them if the first has none."""
    if len(serious) < 2:
        return ""
    xid = None if XID.search(lead.summary) else XID.search(" ".join(f.summary for f in serious))
    return f" (+{len(serious) - 1} more{f', {xid[0]}' if xid else ''})"


def drain_reason(node: Node) -> str:
    """The released name of `actions.drain.reason_for`."""
    from gputui.actions.drain import reason_for

    return reason_for(node)


def exit_code(nodes: Iterable[Node], notices: Sequence[Finding]) -> ExitCode:
    states = {node.state for node in nodes}
    if states & {State.CRITICAL, State.WARNING} or any(notice.is_fault for notice in notices):
        return ExitCode.FAILED
    unknown = State.UNKNOWN in states or any(notice.blind for notice in notices)
    return ExitCode.UNKNOWN if unknown else ExitCode.OK


def finding_json(finding: Finding, ack: Ack | None = None) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(finding)
    return fields | {"since": timestamp(finding.since), "ack": ack and ack_json(ack)}


def ack_json(ack: Ack) -> dict[str, Any]:
    return msgspec.structs.asdict(ack) | {"at": timestamp(ack.at), "until": timestamp(ack.until)}


def repair_json(standing: RepairStatus, now: float) -> dict[str, Any]:
    repair, trial = standing.repair, standing.repair.trial
    times = {
        "started_at": repair.started_at,
        "back_at": repair.back_at,
        "undrained_at": repair.undrained_at,
        "probation_ends_at": standing.probation_ends_at,
    }
    return {
        "node": repair.node,
        "stage": standing.stage,
        "ticket": repair.ticket,
        "note": repair.note or None,
        **{name: at and timestamp(at) for name, at in times.items()},
        "restarts": standing.restarts,
        "burn_in": trial and {"id": trial.run, "verdict": trial.verdict},
        "summary": described(standing, now),
        "next": next_command(standing),
    }


def recovery_json(recovery: NodeRecovery) -> dict[str, Any]:
    return {
        "id": recovery.run,
        "state": recovery.outcome or ("interrupted" if recovery.interrupted else "running"),
        "step": recovery.steps[-1].name if recovery.steps else None,
        "summary": recovery_in_brief(recovery),
    }


def node_json(node: Node, window: Window, now: float) -> dict[str, Any]:
    scheduled, health = node.scheduled, node.health if node.live else None
    sampled_at = float(window.sampled_at[node.index])
    return {
        "name": node.name,
        "state": node.state,
        "rack": node.rack,
        "sample_age_s": round(max(0.0, now - sampled_at), 1) if sampled_at else None,
        "findings": [finding_json(finding, node.ack_of(finding)) for finding in node.findings],
        "acknowledged": node.acknowledged is not None,
        "scheduler": scheduled
        and {"state": scheduled.label, "drained": scheduled.drained, "reason": scheduled.reason},
        "jobs": [{"id": job.id, "user": job.user, "name": job.name} for job in node.jobs],
        "paused": node.pause is not None,
        "repair": node.repair and repair_json(node.repair, now),
        "recovery": (recovery := open_recovery(node)) and recovery_json(recovery),
        "driver": health and health.driver,
        "driver_version": node.inventory and node.inventory.driver_version,
        "kernel_log": node.inventory and node.inventory.kernel_log,
        "host": {m.name.lower(): known(window.hosts[node.index, m]) for m in HostMetric},
        "gpus": [_gpu_json(gpu) for gpu in gpus_of(node, window)],
        "ports": msgspec.to_builtins(health and health.ports),
        "services": msgspec.to_builtins(health and health.services),
        "mounts": msgspec.to_builtins(health and health.mounts),
        "events": [
            {"at": timestamp(event.at), **msgspec.structs.asdict(event.message)}
            for event in node.events
        ],
    }


def _gpu_json(gpu: Gpu) -> dict[str, Any]:
    """The same keys for every GPU, lost or not."""
    return {
        "index": gpu.index,
        **msgspec.structs.asdict(gpu.identity),
        **{metric.name.lower(): gpu.values[metric] for metric in GpuMetric},
        "holdback": gpu.throttle_reasons,
        **msgspec.to_builtins(gpu.health or GpuHealth("unreadable")),
        "state": gpu.state,
    }
