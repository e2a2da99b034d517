"""A node's stage between repair and full service. A pure function of stored facts."""

import shlex
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from gputui.core import hostlist
from gputui.core.text import WEEK_S, duration

SUITE = "after-repair"
PROBATION_S = WEEK_S


class RepairStage(StrEnum):
    IN_REPAIR = "in-repair"
    BACK = "back"
    BURN_IN = "burn-in"
    FAILED = "failed"
    PASSED = "passed"
    PROBATION = "probation"
    IN_SERVICE = "in-service"


class BurnInAfterRepair(Struct, frozen=True):
    """The node's latest `after-repair` run since it came back."""

    run: int
    verdict: Literal["running", "pass", "fail", "incomplete"]
    #: The time of its last result.
    at: float
    #: Without a scheduler there is no undrain to wait for.
    under_scheduler: bool = True
    #: Given a pass, the checks that the node failed earlier, and has not passed since.
    failed_checks: tuple[str, ...] = ()


class Repair(Struct, frozen=True, kw_only=True):
    id: int
    node: str
    ticket: str
    started_at: float
    back_at: float | None = None
    note: str = ""
    trial: BurnInAfterRepair | None = None
    #: The first undrain since the repair began.
    undrained_at: float | None = None
    #: Each hardware fault since the repair began, oldest first: its start time, and whether it was
    #: critical.
    faults: tuple[tuple[float, bool], ...] = ()
    #: The recovery that it stands for, if gputui fixed the node by itself. It has no ticket.
    recovery: int | None = None


class RepairStatus(Struct, frozen=True):
    repair: Repair
    stage: RepairStage
    probation_ends_at: float | None = None
    #: How many faults have restarted the probation's clock.
    restarts: int = 0

    @property
    def unproven(self) -> bool:
        """True if it has not passed a burn-in since the repair, and so must not be undrained."""
        return self.stage in (
            RepairStage.IN_REPAIR,
            RepairStage.BACK,
            RepairStage.BURN_IN,
            RepairStage.FAILED,
        )

    @property
    def needs_burn_in(self) -> bool:
        return self.stage in (RepairStage.BACK, RepairStage.FAILED) and not self.failed_checks

    @property
    def failed_checks(self) -> tuple[str, ...]:
        """The checks that it has yet to pass, since its burn-in lacks them."""
        burn_in = self.repair.trial
        return burn_in.failed_checks if burn_in and self.stage is RepairStage.FAILED else ()


def repair_status(repair: Repair, now: float) -> RepairStatus:
    burn_in, probation_from = repair.trial, repair.undrained_at
    if (
        probation_from is None
        and burn_in
        and burn_in.verdict == "pass"
        and not (burn_in.under_scheduler or burn_in.failed_checks)
    ):
        probation_from = burn_in.at
    if probation_from is None:
        return RepairStatus(repair, _stage_before_service(repair))
    restarts = 0
    for began, _ in repair.faults:
        if probation_from < began < probation_from + PROBATION_S:
            probation_from, restarts = began, restarts + 1
    ends_at = probation_from + PROBATION_S
    return RepairStatus(
        repair,
        RepairStage.PROBATION if now < ends_at else RepairStage.IN_SERVICE,
        ends_at,
        restarts,
    )


def _stage_before_service(repair: Repair) -> RepairStage:
    if repair.back_at is None:
        return RepairStage.IN_REPAIR
    if (burn_in := repair.trial) is None or burn_in.verdict == "incomplete":
        return RepairStage.BACK
    if burn_in.verdict == "running":
        return RepairStage.BURN_IN
    if burn_in.failed_checks:
        return RepairStage.FAILED
    failed_again = any(critical and began > burn_in.at for began, critical in repair.faults)
    return RepairStage.FAILED if burn_in.verdict == "fail" or failed_again else RepairStage.PASSED


def described(standing: RepairStatus, now: float) -> str:
    repair = standing.repair
    burn_in = repair.trial
    ticket = f"(recovery {repair.recovery})" if repair.recovery else f"(ticket {repair.ticket})"
    if standing.probation_ends_at is not None:
        words = f"in service after repair {ticket}"
        if standing.stage is RepairStage.PROBATION:
            words = f"on probation for {duration(standing.probation_ends_at - now)} more {ticket}"
        unproven = burn_in is None or burn_in.verdict != "pass"
        return (
            words
            + ", restarted by a fault" * (standing.restarts > 0)
            + ", with no burn-in passed" * unproven
        )
    if repair.back_at is None:
        return f"in repair for {duration(now - repair.started_at)} {ticket}"
    if burn_in is None:
        return f"back from repair, not burnt in {ticket}"
    outcome = {
        "running": "is running",
        "incomplete": "is incomplete",
        "fail": "failed",
        "pass": "passed"
        if standing.stage is RepairStage.PASSED
        else "passed, but it has failed since",
    }[burn_in.verdict]
    if standing.failed_checks:
        outcome = f"passed, but lacks {', '.join(standing.failed_checks)}, which it failed"
    return f"back from repair; burn-in {burn_in.run} {outcome} {ticket}"


def burn_in_command(nodes: Iterable[str]) -> str:
    names = hostlist.compress(nodes)
    return f"gputui burnin start {repr(names) if '[' in names else names} --suite {SUITE}"


def check_command(node: str, check: str) -> str:
    return shlex.join(["gputui", "check", check, "-w", node])


def steps_after_failed_checks(node: str, checks: Sequence[str]) -> str:
    commands = ", then ".join(f"`{check_command(node, check)}`" for check in checks)
    return f"it failed {', '.join(checks)}, and has not passed that since: run {commands}"


def next_command(standing: RepairStatus) -> str | None:
    node, burn_in = standing.repair.node, standing.repair.trial
    if standing.failed_checks:
        return check_command(node, standing.failed_checks[0])
    if standing.needs_burn_in:
        return burn_in_command([node])
    return {
        RepairStage.IN_REPAIR: f"gputui repair back {node}",
        RepairStage.BURN_IN: f"gputui burnin show {burn_in and burn_in.run}",
        RepairStage.PASSED: f"gputui undrain {node}",
    }.get(standing.stage)


def why_not_undrain(standing: RepairStatus) -> str:
    return f"{steps_before_undrain(standing)}. Pass --force to skip that."


def steps_before_undrain(standing: RepairStatus) -> str:
    if standing.failed_checks:
        return steps_after_failed_checks(standing.repair.node, standing.failed_checks)
    steps = [next_command(standing)]
    if standing.stage is RepairStage.IN_REPAIR:
        steps.append(burn_in_command([standing.repair.node]))
    commands = ", then ".join(f"`{step}`" for step in steps)
    return (
        f"it has passed no burn-in since its repair (ticket {standing.repair.ticket}): "
        f"run {commands}"
    )


# Released names.
Standing = RepairStatus
Stage = RepairStage
Trial = BurnInAfterRepair
standing = repair_status
