"""Which nodes may be drained or undrained, and what that leaves. Pure decisions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gputui.actions.action import HowTo, Option
from gputui.core.errors import InputError, did_you_mean
from gputui.core.model import REASON_PREFIX, Job, Outcome, Result, SchedulerNode
from gputui.core.repair_state import RepairStatus, steps_before_undrain
from gputui.core.text import clean
from gputui.fleet.schedulers.protocol import Pod, gpu_nodes

_MIN_LIMIT = 2
MAX_REASON = 300
_ENDS_JOBS = "it is powering up for a job, which a drain would end as NODE_FAIL"

FORCE = Option("--force", "f", "force")
BEYOND_LIMIT = Option("--beyond-limit", "l", "override the limit")


@dataclass(frozen=True)
class Overrides:
    force: bool = False
    beyond_limit: bool = False

    @property
    def options(self) -> tuple[Option, ...]:
        return (FORCE,) * self.force + (BEYOND_LIMIT,) * self.beyond_limit

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(option.flag for option in self.options)


class Refusal(NamedTuple):
    """Why a node is refused, and the option that overrides that."""

    why: str
    option: Option
    #: As in "Pass --force to override."
    effect: str = "override"

    def text(self, how_to: HowTo) -> str:
        return f"{self.why}. {how_to(self.option)} to {self.effect}."


@dataclass
class DrainPlan:
    #: The nodes to write to.
    writes: list[str] = field(default_factory=list)
    #: The other nodes, each with why it is left out.
    settled: list[Result] = field(default_factory=list)
    #: The overrides that would matter, whether or not they were given.
    meets_foreign_reason: bool = False
    passes_limit: bool = False
    #: The repaired nodes that have not passed their burn-in, and so take --force to undrain.
    unproven: list[str] = field(default_factory=list)
    #: Of the refused nodes, those that an option would let through.
    refusals: dict[str, Refusal] = field(default_factory=dict)
    #: A node's reboot has not finished, so it takes --force to undrain.
    meets_reboot: bool = False
    #: A drain would end a node's jobs, so it takes --force.
    ends_jobs: bool = False

    def refuse(self, node: str, refusal: Refusal) -> None:
        self.refusals[node] = refusal
        self.settled.append(Result(node, Outcome.REFUSED, refusal.text(Option.by_flag)))

    @property
    def refuses_some(self) -> bool:
        return any(result.outcome is Outcome.REFUSED for result in self.settled)

    @property
    def drained_after(self) -> list[str]:
        """Of a drain's nodes, those that it writes to and those that are drained already."""
        return self.writes + [r.name for r in self.settled if r.outcome is Outcome.UNCHANGED]


@dataclass(frozen=True)
class Capacity:
    nodes: int
    nodes_in_service: int
    gpus: int
    gpus_in_service: int
    drained_by_gputui: int
    limit: int


def checked_reason(text: str) -> str:
    if len(text) > MAX_REASON:
        raise InputError(f"The reason has {len(text):,} characters. Cut it to {MAX_REASON}.")
    if not (reason := " ".join(clean(text).split())):
        raise InputError("The reason is empty. Say what is wrong, for whoever looks next.")
    return reason


def signed(reason: str, operator: str) -> str:
    """Adds our prefix and the operator: Slurm drops quotes at the ends, and logs sudo as root."""
    return f"{REASON_PREFIX}{reason} ({operator})"


def is_ours(node: SchedulerNode) -> bool:
    return node.has_our_reason


def same_drain(node: SchedulerNode, reason: str) -> bool:
    """Whether it is still out of service under this signed reason.

    Slurm appends its own notes, as in "fan (alice) : reboot issued", and may mark the node down.
    """
    return node.taken_out and f"{node.reason} : ".startswith(f"{reason} : ")


def hold_reason(run_id: int, standing: str) -> str:
    return f"burn-in {run_id} {standing}"[:MAX_REASON]


def held_by(node: SchedulerNode) -> int | None:
    """The run that wrote this node's reason, if one did."""
    found = re.match(rf"{REASON_PREFIX}burn-in (\d+) ", node.reason or "")
    return int(found[1]) if found and node.drained else None


def _is_our_drain(node: SchedulerNode) -> bool:
    """A burn-in's hold counts as a drain only once the node has failed."""
    failed = re.match(rf"{REASON_PREFIX}burn-in \d+ failed", node.reason or "")
    return node.drained and is_ours(node) and (held_by(node) is None or failed is not None)


def capacity(
    nodes: Mapping[str, SchedulerNode], limit_pct: float, *, without: Sequence[str] = ()
) -> Capacity:
    """The fleet as it would be with `without` drained by us."""
    fleet = [nodes[name] for name in gpu_nodes(nodes)]
    leaving = set(without)
    serving = [node for node in fleet if node.in_service and node.name not in leaving]
    return Capacity(
        nodes=len(fleet),
        nodes_in_service=len(serving),
        gpus=sum(node.gpus for node in fleet),
        gpus_in_service=sum(node.gpus for node in serving),
        drained_by_gputui=len(leaving | {n.name for n in nodes.values() if _is_our_drain(n)}),
        limit=max(_MIN_LIMIT, int(len(fleet) * limit_pct / 100)),
    )


def plan_drain(
    targets: Sequence[str], nodes: Mapping[str, SchedulerNode], limit_pct: float, allow: Overrides
) -> DrainPlan:
    plan = DrainPlan()
    for node in _listed(targets, nodes, plan):
        if node.reboot_lifts_drain:
            plan.settled.append(Result(node.name, Outcome.REFUSED, _why_no_drain_lasts(node)))
        elif _is_our_drain(node) and not allow.force:
            plan.settled.append(
                Result(node.name, Outcome.UNCHANGED, f"already drained: {node.reason}")
            )
        elif (
            _may_override_reason(node, plan, allow, "overwrite that")
            and _may_drain_in_maintenance(node, plan, allow)
            and _may_end_jobs(node, plan, allow)
        ):
            plan.writes.append(node.name)
    after = capacity(nodes, limit_pct, without=plan.writes)
    adds_drains = after.drained_by_gputui > capacity(nodes, limit_pct).drained_by_gputui
    plan.passes_limit = adds_drains and after.drained_by_gputui > after.limit
    if plan.passes_limit and not allow.beyond_limit:
        # All or none: which of them to leave in service is the operator's choice, not ours.
        why = (
            f"Drain limit reached ({after.limit} of {after.nodes} nodes; this would make "
            f"{after.drained_by_gputui})"
        )
        for name in plan.writes:
            plan.refuse(name, Refusal(why, BEYOND_LIMIT))
        plan.writes = []
    return plan


def plan_hold(targets: Sequence[str], nodes: Mapping[str, SchedulerNode]) -> DrainPlan:
    """A node that is out of service for another reason, or is not listed, is tested as it is."""
    plan = DrainPlan()
    for name in targets:
        node = nodes.get(name)
        if node is None:
            plan.settled.append(Result(name, Outcome.UNCHANGED, "the scheduler does not list it"))
        elif node.drain_ends_jobs and not node.taken_out:
            why = f"{_ENDS_JOBS}. Try again once it is up."
            plan.settled.append(Result(name, Outcome.REFUSED, why))
        elif held_by(node) is not None or not (node.taken_out or node.reason):
            plan.writes.append(name)
        else:
            plan.settled.append(Result(name, Outcome.UNCHANGED, _why_out(node)))
    return plan


def _why_out(node: SchedulerNode) -> str:
    return f"{node.label}: {node.reason}" if node.reason else node.label


def plan_evictions(
    pods: Sequence[Pod], shown: Sequence[Job] | None
) -> tuple[list[Pod], list[Result]]:
    """The pods to evict, and the others, each with why not."""
    to_evict, skipped = [], []
    for pod in pods:
        if pod.stays_as:
            why = f"{pod.label} stays: it is {pod.stays_as}"
            skipped.append(Result(pod.node, Outcome.UNCHANGED, why))
        elif pod.job.state == "terminating":
            skipped.append(Result(pod.node, Outcome.UNCHANGED, f"{pod.label} is ending already"))
        elif shown is not None and all(job.id != pod.job.id for job in shown):
            why = f"{pod.label} stays: it started after you confirmed"
            skipped.append(Result(pod.node, Outcome.REFUSED, why))
        else:
            to_evict.append(pod)
    return to_evict, skipped


def plan_undrain(
    targets: Sequence[str],
    nodes: Mapping[str, SchedulerNode],
    allow: Overrides,
    repairs: Mapping[str, RepairStatus],
) -> DrainPlan:
    plan = DrainPlan()
    for node in _listed(targets, nodes, plan):
        if node.drained or (node.state == "down" and is_ours(node)):
            if (
                _may_return(repairs.get(node.name), plan, allow)
                and _may_override_reason(node, plan, allow, "undrain it anyway")
                and _may_interrupt_reboot(node, plan, allow)
            ):
                plan.writes.append(node.name)
        elif node.taken_out:
            why = f"not drained, but {still_out(node)}"
            plan.settled.append(Result(node.name, Outcome.REFUSED, why))
        else:
            why = f"not drained; it is {node.label}"
            plan.settled.append(Result(node.name, Outcome.UNCHANGED, why))
    return plan


def still_out(node: SchedulerNode) -> str:
    """Why a node with no drain takes no jobs, and what would return it."""
    if node.reboot_pending:
        return "it takes no jobs until it has rebooted"
    if node.tainted and node.state != "down":
        return f"it still has the {node.reason}. Whatever set that must remove it"
    if node.taken_out:
        state = "down" if node.state == "down" else f"marked {node.label}"
        why = f" ({node.reason})" if node.reason else ""
        return f"it is still {state}{why}. Fix that, and return it to service in the scheduler"
    if node.not_responding:
        return "it does not respond to the scheduler. Check that slurmd runs there"
    if node.in_no_partition:
        return "it takes no jobs until it is in a partition"
    return "it takes no jobs until its maintenance reservation ends"


def refuse_changed_nodes(
    plan: DrainPlan, shown: Mapping[str, SchedulerNode], now: Mapping[str, SchedulerNode]
) -> DrainPlan:
    """Refuses each node whose drain state has changed since the operator confirmed."""

    def drain_state(node: SchedulerNode | None) -> tuple[bool, str | None] | None:
        return (node.drained, node.reason) if node else None

    changed = [
        name for name in plan.writes if drain_state(shown.get(name)) != drain_state(now[name])
    ]
    refusals = [
        Result(
            name, Outcome.REFUSED, f"it changed meanwhile: {now[name].reason or now[name].label}"
        )
        for name in changed
    ]
    return DrainPlan([name for name in plan.writes if name not in changed], plan.settled + refusals)


def _listed(
    targets: Sequence[str], nodes: Mapping[str, SchedulerNode], plan: DrainPlan
) -> list[SchedulerNode]:
    """Refuses names that the scheduler did not list: Slurm may read one as a set of nodes."""
    for name in targets:
        if name not in nodes:
            hint = did_you_mean(name, nodes) if len(targets) <= 10 else ""
            why = f"the scheduler lists no such node.{hint}".rstrip(".")
            plan.settled.append(Result(name, Outcome.REFUSED, why))
    return [nodes[name] for name in targets if name in nodes]


def _may_return(status: RepairStatus | None, plan: DrainPlan, allow: Overrides) -> bool:
    if status is None or not status.unproven:
        return True
    plan.unproven.append(status.repair.node)
    if not allow.force:
        plan.refuse(status.repair.node, Refusal(steps_before_undrain(status), FORCE, "skip that"))
    return allow.force


def _why_no_drain_lasts(node: SchedulerNode) -> str:
    why = "its pending reboot sets its next state, which would lift the drain."
    if node.reboot_issued:
        return f"{why} Drain it once it has booted."
    return f"{why} Run `scontrol cancel_reboot {node.name}`, and then drain it."


def _may_drain_in_maintenance(node: SchedulerNode, plan: DrainPlan, allow: Overrides) -> bool:
    if not node.in_maintenance or is_ours(node):
        return True
    plan.meets_foreign_reason = True
    if not allow.force:
        why = "someone holds it in a maintenance reservation"
        plan.refuse(node.name, Refusal(why, FORCE, "drain it anyway"))
    return allow.force


def _may_end_jobs(node: SchedulerNode, plan: DrainPlan, allow: Overrides) -> bool:
    if not node.drain_ends_jobs:
        return True
    plan.ends_jobs = True
    if not allow.force:
        plan.refuse(node.name, Refusal(_ENDS_JOBS, FORCE, "drain it anyway"))
    return allow.force


def _may_interrupt_reboot(node: SchedulerNode, plan: DrainPlan, allow: Overrides) -> bool:
    if not node.reboot_pending:
        return True
    plan.meets_reboot = True
    if not allow.force:
        plan.refuse(node.name, Refusal("its reboot has not finished", FORCE, "undrain it anyway"))
    return allow.force


def _may_override_reason(
    node: SchedulerNode, plan: DrainPlan, allow: Overrides, effect: str
) -> bool:
    if is_ours(node) or not (node.reason or node.drained):
        return True
    plan.meets_foreign_reason = True
    if not allow.force:
        who = node.reason_by or "someone else"
        saying = f": “{node.reason}”" if node.reason else ""
        plan.refuse(node.name, Refusal(f"{who} took it out of service{saying}", FORCE, effect))
    return allow.force


# Released names.
Plan = DrainPlan
held_to = refuse_changed_nodes
