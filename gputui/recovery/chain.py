"""Which steps a node's recovery takes, and how it ends. Pure decisions."""

from collections.abc import Sequence
from typing import NamedTuple

from gputui.core.model import Component, Finding, Remedy
from gputui.core.recovery_records import (
    NodeRecovery,
    RecoveryCase,
    RecoveryOutcome,
    StepName,
    StepState,
)
from gputui.core.text import WEEK_S, duration
from gputui.diagnosis.node import Node

#: A fault that is back within this time of a recovery is not recovered again.
RETURNS_WITHIN_S = WEEK_S
_MOST_RECOVERIES = 2
_GRAVEST_FIRST = (Remedy.REPAIR, Remedy.REBOOT, Remedy.RESET, Remedy.DRAIN, Remedy.RESET_WHEN_IDLE)
_ENDINGS = {
    StepState.REFUSED: RecoveryOutcome.REFUSED,
    StepState.FAILED: RecoveryOutcome.FAILED,
    StepState.FAULTY: RecoveryOutcome.NEEDS_REPAIR,
    StepState.UNKNOWN: RecoveryOutcome.UNKNOWN,
}


class Ending(NamedTuple):
    outcome: RecoveryOutcome
    detail: str


def faults_to_fix(findings: Sequence[Finding]) -> list[Finding]:
    """The gravest remedy first. Of two alike, what the driver says now outranks a log line."""
    faults = [f for f in findings if f.is_fault and f.remedy in _GRAVEST_FIRST]
    # A GPU that falls off the bus makes its neighbours log errors, which the reboot clears.
    if any(f.certain and f.remedy is Remedy.REBOOT for f in faults):
        faults = [f for f in faults if f.certain or f.remedy is not Remedy.REPAIR]
    return sorted(faults, key=lambda f: (_GRAVEST_FIRST.index(f.remedy), not f.certain))


def case_of(
    node: Node, faults: Sequence[Finding], recovered: Sequence[NodeRecovery], now: float
) -> RecoveryCase:
    """`faults` have the gravest first. `recovered` are its recoveries that returned it lately."""
    boot_id = node.inventory.boot_id if node.inventory else None
    if not faults:
        return RecoveryCase(boot_id=boot_id)
    gpus = {fault.gpu for fault in faults if fault.remedy.resets}
    takes_all = None in gpus or (gpus and node.vendor.reset.every_gpu)
    return RecoveryCase(
        fault=faults[0],
        gpus=None if takes_all else tuple(sorted(gpu for gpu in gpus if gpu is not None)),
        beyond_recovery=_why_beyond_recovery(faults, recovered, now),
        boot_id=boot_id,
    )


def _why_beyond_recovery(
    faults: Sequence[Finding], recovered: Sequence[NodeRecovery], now: float
) -> str:
    lead = faults[0]
    if lead.remedy is Remedy.REPAIR:
        return f"{lead.summary}, which no reset or reboot fixes"
    for earlier in reversed(recovered):
        for fault in faults:
            if earlier.case.fault and _is_same_fault(earlier.case.fault, fault):
                ago = duration(now - (earlier.ended_at or now))
                return f"{fault.summary}, again {ago} after recovery {earlier.run}"
    if len(recovered) >= _MOST_RECOVERIES:
        return f"{lead.summary}, after {len(recovered)} recoveries in a week"
    return ""


def _is_same_fault(earlier: Finding, later: Finding) -> bool:
    same_gpu = earlier.gpu is not None and earlier.gpu == later.gpu
    return earlier.rule == later.rule or (same_gpu and later.component is not Component.SOFTWARE)


def first_fix(case: RecoveryCase) -> StepName | None:
    """A fault with no known fix gets a reboot."""
    if case.fault is None or case.beyond_recovery:
        return None
    return StepName.RESET if case.fault.remedy.resets else StepName.REBOOT


def planned_steps(case: RecoveryCase, requeue: bool) -> list[StepName]:
    """If all goes well."""
    start = [StepName.DRAIN, StepName.COLLECT]
    if case.beyond_recovery:
        return start + [StepName.JOBS] * requeue
    fix = list(filter(None, [first_fix(case)]))
    return [*start, StepName.JOBS, *fix, StepName.VERIFY, StepName.CHECK, StepName.UNDRAIN]


def steps_to_come(recovery: NodeRecovery, requeue: bool) -> list[StepName]:
    """After the last one that has begun, if all goes well."""
    planned = planned_steps(recovery.case, requeue)
    if recovery.outcome is not None or not recovery.steps:
        return [] if recovery.outcome else planned
    last = recovery.steps[-1].name
    after = StepName.RESET if last not in planned else last  # a reboot after a reset
    return planned[planned.index(after) + 1 :] if after in planned else []


def next_step(recovery: NodeRecovery, requeue: bool) -> StepName | Ending:
    """A step that was cut short is the next one. No step but `verify` is taken twice."""
    if not recovery.steps:
        return StepName.DRAIN
    last, taken = recovery.steps[-1], {step.name for step in recovery.steps}
    if last.state is StepState.RUNNING:
        return last.name
    # Evidence is worth trying for, but a node does not stay out for the lack of it.
    is_optional = last.name is StepName.COLLECT and last.state is not StepState.REFUSED
    if last.state in _ENDINGS and not is_optional:
        reset_did_not_help = (last.name, last.state) in (
            (StepName.RESET, StepState.FAILED),
            (StepName.VERIFY, StepState.FAULTY),
        )
        if reset_did_not_help and StepName.RESET in taken and StepName.REBOOT not in taken:
            return StepName.REBOOT
        return Ending(_ENDINGS[last.state], last.detail)
    if to_come := steps_to_come(recovery, requeue):
        return to_come[0]
    if recovery.case.beyond_recovery:
        return Ending(RecoveryOutcome.NEEDS_REPAIR, recovery.case.beyond_recovery)
    return Ending(RecoveryOutcome.RECOVERED, last.detail)
