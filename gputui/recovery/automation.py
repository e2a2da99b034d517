"""`[auto]`: runs beside the recorder's monitor, and carries out what `policy` decides."""

import asyncio
import contextlib
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gputui.actions.drain import Drain, reason_for
from gputui.actions.drain_policy import is_ours
from gputui.actions.evidence import collect
from gputui.actions.site import Site, is_unattended, operator_name
from gputui.burnin.control import RunControl
from gputui.burnin.suites import load_suite
from gputui.core import hostlist
from gputui.core.check_results import Run
from gputui.core.errors import GputuiError, InputError, explained
from gputui.core.model import Outcome, Remedy, SchedulerNode
from gputui.core.recovery_records import AutoAct, AutoAction, StepName
from gputui.diagnosis.rules.reachability import CONNECTING, STARTING
from gputui.fleet.schedulers.protocol import Queue
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.finding_changes import SETTLED_AFTER_S
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor
from gputui.recovery import announcing, breaker, chain, idle_checks, policy
from gputui.recovery.policy import Fault, Trip
from gputui.recovery.recover import REQUEUE, Recover
from gputui.store.database import LockHeldError, file_lock
from gputui.store.records import FaultKey

_UPKEEP_EVERY_S = 5
_FIRST_RETRY_S, _LONGEST_RETRY_S = 15, 3600
# Another recorder holds the lock for a moment at a time. Longer than this, and it is stuck.
_LOCK_STUCK_AFTER_S = 60


@dataclass
class _Retry:
    at: float = 0.0
    after_s: float = _FIRST_RETRY_S

    def put_off(self, now: float) -> None:
        self.at, self.after_s = now + self.after_s, min(2 * self.after_s, _LONGEST_RETRY_S)


def _is_own_drain(node: SchedulerNode | None) -> bool:
    return node is not None and is_ours(node) and f"({operator_name()})" in (node.reason or "")


class Automation:
    def __init__(self, site: Site, log: EventLog) -> None:
        """Raises InputError if the config asks for what cannot be done."""
        config = site.config
        self._site, self._log, self._settings = site, log, config.auto
        self._inferred = policy.inferred_rules(config.auto, config.rules)
        self._checks_idle_nodes = config.auto.idle_check_days is not None
        self._is_on = config.auto.mode != "off" or self._checks_idle_nodes
        #: The faults that need no more thought, each with its finding's start.
        self._settled: dict[FaultKey, float] = {}
        #: Nodes whose drain was refused or failed, and runs that keep being interrupted.
        self._retries: dict[str | int, _Retry] = {}
        #: The drains that could not be read back, and may still take effect.
        self._unconfirmed: dict[str, Fault] = {}
        self._drained_count = 0
        self._has_reported_mode = False
        self._locked_out_since: float | None = None
        self._collecting: set[asyncio.Task[None]] = set()
        self._idle_checks = idle_checks.IdleChecks(site, log)
        if self._is_on:
            self._check_config()

    async def run(self, monitor: Monitor, forecast: Forecast) -> None:
        """Until it is cancelled."""
        is_unattended.set(True)
        began_at, upkeep_at, has_seen_fleet = time.monotonic(), 0.0, False
        hosts = monitor.hosts
        while True:
            await monitor.next_tick()
            if monitor.hosts is not hosts:
                if monitor.hosts.keys() - hosts.keys():
                    began_at, has_seen_fleet = time.monotonic(), False
                hosts = monitor.hosts
            # Until every node has been tried, a fault that they all share could pass for one's.
            has_seen_fleet |= time.monotonic() - began_at > SETTLED_AFTER_S or not any(
                f.rule in (CONNECTING.id, STARTING.id) for n in monitor.nodes for f in n.findings
            )
            try:
                if has_seen_fleet and self._settings.mode != "off":
                    await self.act(monitor, time.time())
                if time.monotonic() >= upkeep_at:
                    upkeep_at = time.monotonic() + _UPKEEP_EVERY_S
                    await self._keep_up(monitor)
                    self._log.note_part("automation")
            except Exception as error:  # not even a bug may end the recording
                self._log.note_part("automation", explained(error))
                await asyncio.sleep(_UPKEEP_EVERY_S)

    async def act(self, monitor: Monitor, now: float) -> None:
        """Takes the nodes that have a fault, one at a time."""
        if monitor.automation.trip:
            return
        found = self._unsettled(monitor, now)
        if not self._has_work(monitor, found, now):
            return
        with self._lock() as is_locked:
            while is_locked and await self._act_once(monitor, found, now):
                found = self._unsettled(monitor, now := max(now, time.time()))

    def _unsettled(self, monitor: Monitor, now: float) -> list[Fault]:
        found = {
            FaultKey(node.name, *finding.key): finding
            for node in monitor.nodes
            if node.findings
            for finding in policy.faults_to_act_on(node, self._inferred)
        }
        self._settled = {
            key: since
            for key, since in self._settled.items()
            if key in found and found[key].since == since
        }
        return [Fault(k.node, f, f.since) for k, f in found.items() if k not in self._settled]

    def _has_work(self, monitor: Monitor, found: Sequence[Fault], now: float) -> bool:
        if not found:
            return False
        drained = sum(bool(node.scheduled and node.scheduled.drained) for node in monitor.nodes)
        if drained < self._drained_count:  # there may be room under the limit again
            self._retries = {key: r for key, r in self._retries.items() if isinstance(key, int)}
        self._drained_count = drained
        return any(not self._is_resting(monitor, fault, now) for fault in found)

    def _is_resting(self, monitor: Monitor, fault: Fault, now: float) -> bool:
        """A new finding waits one tick: by then its like has shown on any other node."""
        first_seen_at = monitor.tracker.first_seen_at(fault.node, fault.finding) or now
        is_new = abs(now - first_seen_at) < monitor.interval_s / 2
        recovery = monitor.by_name[fault.node].recovery
        is_recovering = recovery is not None and recovery.outcome is None
        return is_new or is_recovering or now < self._retries.get(fault.node, _Retry()).at

    async def _act_once(self, monitor: Monitor, found: Sequence[Fault], now: float) -> bool:
        store = self._site.store
        state = await asyncio.to_thread(store.automation.state, now)
        found = await asyncio.to_thread(self._dated, found, now)
        if state.trip or not found:
            return False
        acts = await asyncio.to_thread(
            store.automation.acts_since, min(now - policy.HOUR_S, *(f.began_at for f in found))
        )
        touched_at = await asyncio.to_thread(
            store.automation.last_drained_or_undrained, {fault.node for fault in found}
        )
        listed = await self._site.require_scheduler().nodes()
        for act in await self._confirm_drains(listed, now):
            acts.append(act)
            touched_at[act.node] = now
        due = await self._due(monitor, found, listed, acts, touched_at, now)
        resting = {fault.node for fault in due if self._is_resting(monitor, fault, now)}
        match policy.choose(due, acts, self._settings, state.reset_at, now, resting):
            case Trip(reason):
                await asyncio.to_thread(breaker.trip, store, reason, now)
            case Fault() as fault:
                await self._take(monitor, fault, listed, now)
                return True
            case None:  # the rest are part of a storm that an operator has seen
                await self._leave([fault for fault in due if fault.node not in resting], now)
        return False

    async def _due(
        self,
        monitor: Monitor,
        found: Sequence[Fault],
        listed: Mapping[str, SchedulerNode],
        acts: Sequence[AutoAct],
        touched_at: Mapping[str, float],
        now: float,
    ) -> list[Fault]:
        """The faults that still need a drain. It settles the others."""
        acts_on, due, left = defaultdict(list), [], []
        for act in acts:
            acts_on[act.node].append(act)
        for fault in found:
            node, drained_at = listed.get(fault.node), touched_at.get(fault.node, 0.0)
            is_settled = policy.is_settled(
                fault, acts_on[fault.node], drained_at, self._settings.mode == "dry-run"
            )
            if node is not None and policy.is_free_to_take(node) and not is_settled:
                due.append(fault)
                continue
            self._settle(fault)
            if node is not None and self._awaits_recovery(fault, node, monitor, drained_at, now):
                await self._recover(monitor, fault)
            elif not is_settled:
                left.append(fault)
        await self._leave(left, now)
        return due

    async def _confirm_drains(
        self, listed: Mapping[str, SchedulerNode], now: float
    ) -> list[AutoAct]:
        """Records those that took effect after all, so that they count against the breaker."""
        acts = []
        for name in [name for name in self._unconfirmed if _is_own_drain(listed.get(name))]:
            fault = self._unconfirmed.pop(name)
            acts.append(await self._note(fault, "drain", now))
            await self._announce(name, "drain", f"drained: {fault.finding.summary}")
        return acts

    async def _leave(self, faults: Sequence[Fault], now: float) -> None:
        """On record, so that no recorder takes them later."""
        if faults:
            acts = [AutoAct(now, f.node, *f.finding.key, "leave") for f in faults]
            await asyncio.to_thread(self._site.store.automation.add, *acts)
        for fault in faults:
            self._settle(fault)

    def _dated(self, found: Sequence[Fault], now: float) -> list[Fault]:
        """Those on nodes that are in no run, each dated from its record or its last recovery."""
        store = self._site.store
        in_runs = {node for run in store.runs.unfinished() for node in run.nodes}
        began, acks = store.open_faults(0), store.acks.active(now)
        recoveries = store.recoveries.recovered_since({fault.node for fault in found}, 0)
        returned_at = {recovery.node: recovery.ended_at or 0.0 for recovery in recoveries}
        dated = []
        for node, finding, since in found:
            key = FaultKey(node, *finding.key)
            if node in in_runs:
                self._retries.setdefault(node, _Retry()).at = now + _UPKEEP_EVERY_S
            elif not (key in acks and acks[key].covers(finding.severity, now)):
                began_at = max(began.get(key, since), returned_at.get(node, 0.0))
                dated.append(Fault(node, finding, began_at))
        return dated

    async def _take(
        self, monitor: Monitor, fault: Fault, listed: Mapping[str, SchedulerNode], now: float
    ) -> None:
        name = fault.node
        drain = Drain(self._site, {name: reason_for(monitor.by_name[name])})
        drain.shown = listed
        if self._settings.mode == "dry-run":
            await self._say_only(monitor, fault, drain.plan(listed).writes != [], now)
            return
        [result] = await drain.apply()
        if result.outcome is not Outcome.DRAINED:
            if result.outcome is Outcome.UNKNOWN:
                self._unconfirmed[name] = fault
            self._retries.setdefault(name, _Retry()).put_off(now)
            text = f"could not be drained for {fault.finding.summary}: {result.detail}"
            await self._announce(name, "drain", text, attention=True)
            return
        self._retries.pop(name, None)
        self._unconfirmed.pop(name, None)
        self._settle(fault)
        await self._note(fault, "drain", now)
        await self._announce(name, "drain", f"drained: {fault.finding.summary}")
        monitor.refresh()
        if not (self._recovers(monitor, name) and await self._recover(monitor, fault)):
            task = asyncio.create_task(self._collect(name, monitor.hosts[name]))
            self._collecting.add(task)
            task.add_done_callback(self._collecting.discard)

    def _recovers(self, monitor: Monitor, name: str) -> bool:
        """A fault with no known fix is only drained."""
        faults = policy.faults_to_act_on(monitor.by_name[name], self._inferred)
        return self._settings.mode == "recover" and any(
            f.remedy is not Remedy.DRAIN for f in faults
        )

    def _awaits_recovery(
        self, fault: Fault, node: SchedulerNode, monitor: Monitor, drained_at: float, now: float
    ) -> bool:
        """It drained the node itself, and was stopped before it could go on."""
        return (
            self._recovers(monitor, fault.node)
            and _is_own_drain(node)
            and policy.may_go_on_to_recover(fault, monitor.by_name[fault.node], drained_at, now)
            and not self._site.store.recoveries.began_since(fault.node, fault.began_at)
        )

    async def _recover(self, monitor: Monitor, fault: Fault) -> bool:
        node = monitor.by_name[fault.node]
        faults = {node.name: policy.faults_to_act_on(node, self._inferred) or [fault.finding]}
        options = [REQUEUE] * self._settings.requeue
        try:
            [result] = await Recover(self._site, [node], monitor.hosts, options, faults).apply()
            problem = "" if result.outcome is Outcome.STARTED else result.detail
        except GputuiError as error:
            problem = str(error)
        if problem:
            text = f"stays drained, as no recovery could start: {problem}"
            await self._announce(node.name, "recover", text, attention=True)
        return not problem

    async def _collect(self, name: str, host: str) -> None:
        with contextlib.suppress(GputuiError):  # the store's failure is a notice already
            [(result, _)] = await collect(self._site, {name: host})
            stored = (
                "no evidence was stored" if result.outcome is Outcome.FAILED else "evidence stored"
            )
            await self._announce(name, "collect", f"{stored}: {result.detail}")

    async def _say_only(self, monitor: Monitor, fault: Fault, may_drain: bool, now: float) -> None:
        node, store = monitor.by_name[fault.node], self._site.store
        faults = chain.faults_to_fix(policy.faults_to_act_on(node, self._inferred))
        actions: list[AutoAction] = []
        if may_drain:
            fix = chain.first_fix(chain.case_of(node, faults, (), now))
            actions.append("drain")
            if any(each.remedy is not Remedy.DRAIN for each in faults):
                actions += ["requeue"] if self._settings.requeue and node.jobs else []
                actions += ["reset" if fix is StepName.RESET else "reboot"] if fix else []
        for action in actions:
            await self._note(fault, action, now, dry_run=True)
        for finding in faults:
            self._settle(Fault(node.name, finding, now))
        self._settle(fault)
        would = f"would {', '.join(actions)}" if actions else "would meet the drain limit"
        text = f"{would} (dry run): {fault.finding.summary}"
        await asyncio.to_thread(announcing.record, store, node.name, "dry-run", text)

    async def _keep_up(self, monitor: Monitor) -> None:
        store, now = self._site.store, time.time()
        process = socket.gethostname(), os.getpid()
        if not self._has_reported_mode:
            await asyncio.to_thread(store.automation.set_mode, *process, self._settings.mode)
            self._has_reported_mode = True
        if not self._is_on:
            return
        with self._lock() as is_locked:
            if not is_locked:
                return
            runs = await asyncio.to_thread(store.runs.unfinished)
            for run in runs:
                await self._take_up(run, now)
            if self._checks_idle_nodes:
                await self._idle_checks.start_due(monitor.nodes, runs, now)

    async def _take_up(self, run: Run, now: float) -> None:
        """Resumes a recovery of its own whose process died, and ends such an idle check."""
        is_wanted = run.kind == "idle-check" or self._settings.mode == "recover"
        if (run.state, run.operator) != ("interrupted", operator_name()) or not is_wanted:
            return
        if run.kind == "burn-in" or now < (retry := self._retries.setdefault(run.id, _Retry())).at:
            return
        retry.put_off(now)
        if run.kind == "idle-check":
            await asyncio.to_thread(self._site.store.runs.update, run.id, cancelling=True)
        await RunControl(self._site).resume(run.id)
        self._log.note("resumed", f"run {run.id} on {hostlist.compress(run.nodes)}")

    @contextlib.contextmanager
    def _lock(self) -> Iterator[bool]:
        """Whether this recorder may decide now. Another that shares the database may be."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(file_lock(self._site.database_path, "auto", wait_s=0))
                self._locked_out_since = None
            except LockHeldError:
                self._locked_out_since = self._locked_out_since or time.monotonic()
                if time.monotonic() - self._locked_out_since > _LOCK_STUCK_AFTER_S:
                    raise
            yield self._locked_out_since is None

    def _settle(self, fault: Fault) -> None:
        self._settled[FaultKey(fault.node, *fault.finding.key)] = fault.finding.since

    async def _note(
        self, fault: Fault, action: AutoAction, now: float, *, dry_run: bool = False
    ) -> AutoAct:
        act = AutoAct(now, fault.node, *fault.finding.key, action, dry_run)
        await asyncio.to_thread(self._site.store.automation.add, act)
        return act

    async def _announce(self, node: str, action: str, text: str, attention: bool = False) -> None:
        await asyncio.to_thread(
            announcing.announce, self._site.store, node, action, text, attention=attention
        )

    def _check_config(self) -> None:
        site, config = self._site, self._site.config
        if site.read_only and self._settings.mode != "dry-run":
            raise InputError("[auto] would change nodes, and --read-only is on. Drop one of them.")
        if site.scheduler is None:
            raise InputError("[auto] needs a scheduler to drain in. Set kind under [scheduler].")
        if self._settings.mode == "recover":
            load_suite(config.recovery.suite, config)
        if self._checks_idle_nodes:
            idle_checks.idle_suite(config)
            if not isinstance(site.scheduler, Queue):
                raise InputError(
                    "auto.idle_check_days: this scheduler cannot say when a job is waiting, so a "
                    "check could not give way. Remove that line."
                )
