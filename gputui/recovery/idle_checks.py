"""Checks of idle nodes: which are due, and when the recorder starts one."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from gputui.actions.drain_policy import capacity
from gputui.actions.site import Site
from gputui.burnin.control import RunControl
from gputui.burnin.suites import Suite, load_suite
from gputui.core import hostlist
from gputui.core.check_results import Run
from gputui.core.config import AutoSettings, Config
from gputui.core.model import SchedulerNode, State
from gputui.core.text import DAY_S
from gputui.diagnosis.node import Node
from gputui.fleet.schedulers.protocol import Queue, SchedulerError
from gputui.monitoring.event_log import EventLog
from gputui.recovery import breaker, policy

#: The rule of an act that keeps a node out because it failed.
RULE = "idle-check"
# After a job has made a check give way, the fleet is left to the queue for this long.
_QUIET_AFTER_GIVING_WAY_S = 600
# These say what kind of node it is. Any other flag means that Slurm has plans for it.
_PLAIN_FLAGS = frozenset({"cloud", "dynamic_norm"})


def idle_suite(config: Config) -> Suite:
    return load_suite(config.auto.idle_check_suite or config.recovery.suite, config)


def is_idle(node: SchedulerNode | None) -> bool:
    return bool(node and node.state == "idle" and not node.reason and node.flags <= _PLAIN_FLAGS)


def due_nodes(
    nodes: Iterable[Node], tested_at: Mapping[str, float], settings: AutoSettings, now: float
) -> list[str]:
    """The idle and healthy ones whose last suite is too old, longest untested first."""
    before = now - (settings.idle_check_days or 0) * DAY_S
    due = [
        node.name
        for node in nodes
        if node.state is State.OK
        and node.vendor.is_proven
        and is_idle(node.scheduled)
        and not (node.jobs or node.pause or (node.repair and node.repair.unproven))
        and tested_at.get(node.name, 0.0) <= before
    ]
    return sorted(due, key=lambda name: tested_at.get(name, 0.0))


async def jobs_are_waiting(site: Site) -> bool:
    """True too if the scheduler cannot say."""
    try:
        return not isinstance(site.scheduler, Queue) or await site.scheduler.has_waiting_jobs()
    except SchedulerError:
        return True


class IdleChecks:
    def __init__(self, site: Site, log: EventLog) -> None:
        self._site, self._log, self._settings = site, log, site.config.auto
        #: In a dry run, when it last said that it would check each node.
        self._would_have_checked: dict[str, float] = {}

    async def start_due(self, nodes: Sequence[Node], runs: Sequence[Run], now: float) -> None:
        """`runs` are those that have not finished. One of these checks runs at a time."""
        site = self._site
        if any(run.kind == "idle-check" for run in runs):
            return
        busy = {name for run in runs for name in run.nodes}
        idle = [node for node in nodes if is_idle(node.scheduled) and node.name not in busy]
        if not idle or not (room := await asyncio.to_thread(self._room, nodes, now)):
            return
        tested_at = await asyncio.to_thread(site.store.runs.last_tested_at)
        names = due_nodes(idle, tested_at | self._would_have_checked, self._settings, now)[:room]
        if not names or await jobs_are_waiting(site):
            return
        target, suite = hostlist.compress(names), idle_suite(site.config)
        if self._settings.mode == "dry-run":
            self._would_have_checked |= dict.fromkeys(names, now)
            self._log.note("dry-run", f"would run {suite.name} on {target}")
            return
        control = RunControl(site)
        run_id = await control.create(await control.propose(target, suite), "idle-check")
        await control.launch(run_id)

    def _room(self, nodes: Sequence[Node], now: float) -> int:
        """How many may be tested now. Each could fail, and then counts as a drain."""
        store, settings = self._site.store, self._settings
        state, last = store.automation.state(now), store.runs.last_of_kind("idle-check")
        gave_way_at = (last.ended_at or 0) if last and last.state == "cancelled" else 0
        if state.trip or now - gave_way_at < _QUIET_AFTER_GIVING_WAY_S:
            return 0
        acts = store.automation.acts_since(now - policy.HOUR_S)
        drains = policy.recent_drains(acts, settings, state.reset_at, now)
        if trip := policy.idle_check_trip(drains, RULE, settings):
            breaker.trip(store, trip.reason, now)
            return 0
        listed = {node.name: node.scheduled for node in nodes if node.scheduled}
        fleet = capacity(listed, self._site.config.scheduler.drain_limit_pct)
        rooms = settings.max_per_hour - len(drains), fleet.limit - fleet.drained_by_gputui
        return max(0, min(settings.idle_check_nodes, *rooms))
