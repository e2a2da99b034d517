"""Undrain: return drained nodes to service."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gputui.actions.action import HowTo, Note, Preview
from gputui.actions.drain_policy import (
    FORCE,
    DrainPlan,
    Overrides,
    checked_reason,
    plan_undrain,
    still_out,
)
from gputui.actions.scheduler_write import (
    SchedulerAction,
    SchedulerSnapshot,
    SchedulerWrite,
    left_out_notes,
    read_repairs,
)
from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.model import Outcome, Result, SchedulerNode, State
from gputui.fleet.schedulers.protocol import SchedulerError

if TYPE_CHECKING:
    from gputui.diagnosis.node import Node

# Slurm marks an undrained node as not responding until it has registered again.
_RESPONDS_WITHIN_S = 15
_FIRST_PAUSE_S = 0.1


class Undrain(SchedulerAction):
    verb = "undrain"

    def __init__(
        self,
        site: Site,
        nodes: Sequence[str],
        allow: Overrides = Overrides(),  # noqa: B008 (it is frozen)
        reason: str = "",
        watched: Sequence["Node"] = (),
    ) -> None:
        """`watched` are the nodes as a monitor sees them, if one does."""
        super().__init__(site, nodes, allow)
        self._reason = reason and checked_reason(reason)
        self._watched = {node.name: node for node in watched}
        #: After `apply`, the nodes that have no drain and still take no jobs. Each has failed.
        self.still_out: dict[str, SchedulerNode] = {}

    def plan(self, snapshot: SchedulerSnapshot) -> DrainPlan:
        return plan_undrain(self.nodes, snapshot.nodes, self.allow, snapshot.repairs)

    @property
    def untested(self) -> list[str]:
        """The repaired nodes whose next step is their burn-in."""
        if (snapshot := self.snapshot) is None:
            return []
        return [n for n in self.plan(snapshot).unproven if snapshot.repairs[n].needs_burn_in]

    def preview(self, how_to: HowTo) -> Preview:
        if (snapshot := self.snapshot) is None:
            return Preview([], self.nodes)
        plan = self.plan(snapshot)
        notes = left_out_notes(plan, how_to)
        if self.allow.force and (unproven := hostlist.compress(plan.unproven)):
            notes.append(Note(f"Skips the burn-in after repair on {unproven}.", "warning"))
        for name in plan.writes:
            notes.append(Note(f"{name} is drained for: {snapshot.nodes[name].reason}", "accent"))
            if (node := self._watched.get(name)) and node.state is not State.OK and node.findings:
                still = f"  Its state is still {node.state}: {node.findings[0].summary}"
                notes.append(Note(still, "critical" if node.state is State.CRITICAL else "warning"))
        return Preview(
            [notes, [Note("New jobs may start there at once.")] * bool(plan.writes)],
            plan.writes,
            not plan.writes and plan.refuses_some,
            [FORCE] * bool(plan.meets_foreign_reason or plan.unproven or plan.meets_reboot),
        )

    async def apply(self) -> list[Result]:
        scheduler, repairs = self.site.require_scheduler(), await read_repairs(self.site)
        forced = {name for name, status in repairs.items() if status.unproven and self.allow.force}
        skipping = f"{self._reason} (with no burn-in passed since its repair)".lstrip()
        change = SchedulerWrite(
            action=self.verb,
            done=Outcome.UNDRAINED,
            reasons={name: skipping if name in forced else self._reason for name in self.nodes},
            plan=lambda nodes: plan_undrain(self.nodes, nodes, self.allow, repairs),
            write=lambda nodes, _: scheduler.undrain(nodes),
            took_effect=lambda node: not (node.drained or (node.taken_out and node.has_our_reason)),
        )
        return await self._fail_those_still_out(await self._commit(change))

    async def _fail_those_still_out(self, results: list[Result]) -> list[Result]:
        """The audit log keeps "undrained", since the drain is gone."""
        done = {r.name for r in results if r.outcome in (Outcome.UNDRAINED, Outcome.UNCHANGED)}
        within_s = min(_RESPONDS_WITHIN_S, self.site.config.scheduler.timeout_s)
        nodes, pause_s, give_up_at = self.last_read, _FIRST_PAUSE_S, time.monotonic() + within_s
        while True:
            out = {n: nodes[n] for n in done & nodes.keys() if not nodes[n].in_service}
            awaited = any(node.not_responding and not node.taken_out for node in out.values())
            if not awaited or (left_s := give_up_at - time.monotonic()) <= 0:
                break
            await asyncio.sleep(min(pause_s, left_s))
            pause_s *= 1.5
            try:
                nodes = await self.site.require_scheduler().nodes()
            except SchedulerError:
                break
        self.still_out = out
        return [
            Result(r.name, Outcome.FAILED, _why_not_back(out[r.name])) if r.name in out else r
            for r in results
        ]


def _why_not_back(node: SchedulerNode) -> str:
    if node.drained:
        return f"it was drained again at once: {node.reason}"
    return f"it has no drain now, but {still_out(node)}."


class EndRoutineCheck(Undrain):
    """Nobody has accepted the node as it is, so its past and its faults still count."""

    verb = "end-check"
