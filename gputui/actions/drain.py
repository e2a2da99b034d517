"""Drain: keep new jobs off nodes. Running jobs go on, unless they are evicted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from gputui.actions.action import HowTo, Note, Option, Preview, named
from gputui.actions.drain_policy import (
    BEYOND_LIMIT,
    FORCE,
    MAX_REASON,
    DrainPlan,
    Overrides,
    checked_reason,
    plan_drain,
    plan_hold,
    signed,
)
from gputui.actions.drain_preview import capacity_left, effect_on_jobs, side_effects
from gputui.actions.evict import evict_pods, evictor_of
from gputui.actions.scheduler_write import (
    Nodes,
    SchedulerAction,
    SchedulerSnapshot,
    SchedulerWrite,
    left_out_notes,
)
from gputui.actions.site import Site, operator_name
from gputui.core import hostlist
from gputui.core.model import Job, Outcome, Result, Severity
from gputui.core.text import counted

if TYPE_CHECKING:
    from gputui.diagnosis.node import Node

EVICT = Option("--evict", "v", "evict")
_REASONS_SHOWN = 5

#: What draining these nodes costs the training run, in a sentence, if there is a plan.
CostToRun = Callable[[SchedulerSnapshot, Sequence[str]], str]


def reason_for(node: "Node") -> str:
    """The node's findings in brief, for the scheduler's reason field."""
    findings = [f for f in node.findings if f.is_fault] or [
        f for f in node.findings if f.severity is not Severity.INFO
    ]
    return "; ".join(f.summary for f in findings[:2])[:MAX_REASON] or "drained by hand, no finding"


def doubt_about(nodes: Iterable["Node"]) -> str:
    """Why a drain is not advised, if it is not."""
    names = hostlist.compress(n.name for n in nodes if not any(f.advises_drain for f in n.findings))
    return f"gputui sees nothing on {names} that a drain would fix." if names else ""


class Drain(SchedulerAction):
    verb = "drain"

    def __init__(
        self,
        site: Site,
        reasons: Mapping[str, str],
        allow: Overrides = Overrides(),  # noqa: B008 (it is frozen)
        *,
        evict: bool = False,
        doubt: str = "",
        cost_to_run: CostToRun | None = None,
    ) -> None:
        """`reasons` maps each node to its reason."""
        super().__init__(site, list(reasons), allow)
        self.reasons = {node: checked_reason(reason) for node, reason in reasons.items()}
        #: One result for each pod, once it has evicted.
        self.evictions: list[Result] | None = None
        self._doubt, self._cost_to_run = doubt, cost_to_run
        if evict:
            evictor_of(site)  # which refuses now, before anything is drained
            self.chosen.add(EVICT)

    def set_reason(self, reason: str) -> None:
        self.reasons = dict.fromkeys(self.nodes, checked_reason(reason))

    def toggle(self, option: Option) -> None:
        if option is not EVICT:
            self.chosen.discard(EVICT)  # it was chosen for other nodes
        super().toggle(option)

    def question(self, nodes: Sequence[str]) -> str:
        return f"Drain {named(nodes)}{' and evict' * (EVICT in self.chosen)}?"

    def plan(self, nodes: Nodes) -> DrainPlan:
        return plan_drain(self.nodes, nodes, self._limit_pct, self.allow)

    def evictable(self) -> list[Job]:
        if self.snapshot is None or not self.snapshot.can_evict:
            return []
        drained = set(self.plan(self.snapshot.nodes).drained_after)
        return [job for job in self.snapshot.jobs or () if not drained.isdisjoint(job.nodes)]

    def preview(self, how_to: HowTo) -> Preview:
        intro = [[Note(self._doubt, "warning")] * bool(self._doubt), self._reason_notes()]
        if (snapshot := self.snapshot) is None:
            return Preview(intro, self.nodes)
        plan, evicts, evictable = self.plan(snapshot.nodes), EVICT in self.chosen, self.evictable()
        changes = plan.drained_after if evicts else plan.writes
        blocks = [left_out_notes(plan, how_to, but=changes), *intro]
        blocks += self._consequences(snapshot, plan) if plan.writes else []
        if changes or evictable:
            jobs = effect_on_jobs(snapshot, plan.drained_after, evicts, how_to(EVICT))
            notes = [Note(line, "warning" if evicts else "") for line in jobs]
            blocks.insert(0 if evicts else len(blocks), notes)
        offered = {
            FORCE: plan.meets_foreign_reason or plan.ends_jobs,
            BEYOND_LIMIT: plan.passes_limit,
            EVICT: evictable,
        }
        options = [option for option, applies in offered.items() if applies]
        return Preview(blocks, changes, not changes and plan.refuses_some, options)

    async def apply(self) -> list[Result]:
        results = await self._commit(_draining(self.site, self.verb, self.reasons, self.plan))
        if EVICT in self.chosen:
            shown = (self.snapshot.jobs or []) if self.snapshot else None
            self.evictions = await evict_pods(self.site, results, self.reasons, shown)
        return results + (self.evictions or [])

    @property
    def _limit_pct(self) -> float:
        return self.site.config.scheduler.drain_limit_pct

    def _consequences(self, snapshot: SchedulerSnapshot, plan: DrainPlan) -> list[list[Note]]:
        nodes = [snapshot.nodes[name] for name in plan.writes]
        cost = self._cost_to_run(snapshot, plan.writes) if self._cost_to_run else ""
        return [
            [Note(line, "warning") for node in nodes for line in side_effects(node)],
            [Note(line) for line in (capacity_left(snapshot, plan, self._limit_pct), cost) if line],
        ]

    def _reason_notes(self) -> list[Note]:
        if len(different := set(self.reasons.values())) == 1:
            return [Note(f"Reason: {different.pop()}", "accent")]
        lines = ["Reasons:", *(f"  {n}: {self.reasons[n]}" for n in self.nodes[:_REASONS_SHOWN])]
        if (others := len(self.nodes) - _REASONS_SHOWN) > 0:
            lines.append(f"  and {counted(others, 'more node')}, each with its own")
        return [Note(line, "accent") for line in lines]


class Hold(Drain):
    """Keeps jobs off nodes for a burn-in, or rewrites such a hold. The limit does not apply."""

    verb = "hold"

    def plan(self, nodes: Nodes) -> DrainPlan:
        return plan_hold(self.nodes, nodes)


def _draining(
    site: Site, action: str, reasons: Mapping[str, str], plan: Callable[[Nodes], DrainPlan]
) -> SchedulerWrite:
    scheduler, operator = site.require_scheduler(), operator_name()
    return SchedulerWrite(
        action=action,
        done=Outcome.DRAINED,
        reasons=reasons,
        plan=plan,
        write=lambda nodes, reason: scheduler.drain(nodes, signed(reason, operator)),
        took_effect=lambda node: (
            node.drained and signed(reasons[node.name], operator) in (node.reason or "")
        ),
    )
