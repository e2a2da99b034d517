"""Every write, from a key or a command alike: audited first, then done, then read back."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gputui.drain_policy import (
    Overrides,
    Plan,
    checked_reason,
    held_to,
    plan_drain,
    plan_hold,
    plan_undrain,
    signed,
)
from gputui.errors import GputuiError
from gputui.model import AuditEntry, HostKeyOffer, Job, Outcome, Pause, Result, SchedulerNode
from gputui.repair_loop import Standing
from gputui.schedulers.protocol import Scheduler, SchedulerError
from gputui.site import Site, operator_name

Nodes = Mapping[str, SchedulerNode]


@dataclass(frozen=True)
class Situation:
    """The scheduler's view just now, for the operator to confirm against."""

    nodes: Nodes
    #: None when the jobs could not be listed.
    jobs: list[Job] | None
    requeue_command: str | None
    repairs: Mapping[str, Standing]


@dataclass(frozen=True)
class _Change:
    action: str
    done: Outcome
    reasons: Mapping[str, str]
    plan: Callable[[Nodes], Plan]
    write: Callable[[list[str], str], Awaitable[None]]
    landed: Callable[[SchedulerNode], bool]


class Operations:
    def __init__(self, site: Site) -> None:
        site.refuse_if_read_only()
        self._site = site
        self._store = site.store
        self.operator = operator_name()
        self.limit_pct = site.config.scheduler.drain_limit_pct

    async def situation(self, targets: Sequence[str]) -> Situation:
        scheduler, wanted = self._scheduler, set(targets)
        nodes, repairs = await scheduler.nodes(), await self._repairs()
        try:
            jobs = [job for job in await scheduler.jobs() if not wanted.isdisjoint(job.nodes)]
        except SchedulerError:
            return Situation(nodes, None, None, repairs)
        if not jobs and any(nodes[name].busy for name in wanted & nodes.keys()):
            return Situation(nodes, None, None, repairs)  # the site hides other people's jobs
        return Situation(nodes, jobs, scheduler.requeue_command(jobs) if jobs else None, repairs)

    async def drain(
        self, reasons: Mapping[str, str], allow: Overrides, shown: Nodes | None = None
    ) -> list[Result]:
        """Drains each node with its own reason. Running jobs are left alone.

        `shown` is the scheduler's view that the operator confirmed against, if they did.
        """

        def plan(nodes: Nodes) -> Plan:
            return plan_drain(list(reasons), nodes, self.limit_pct, allow)

        return await self._apply(self._draining("drain", reasons, plan), allow, shown)

    async def hold(self, reasons: Mapping[str, str]) -> list[Result]:
        """Keeps jobs off nodes for a burn-in, or rewrites such a hold. The limit does not apply."""
        change = self._draining("hold", reasons, lambda nodes: plan_hold(list(reasons), nodes))
        return await self._apply(change, Overrides(), None)

    async def undrain(
        self, names: Sequence[str], allow: Overrides, reason: str = "", shown: Nodes | None = None
    ) -> list[Result]:
        scheduler, repairs = self._scheduler, await self._repairs()
        reason = reason and checked_reason(reason)
        forced = {name for name, standing in repairs.items() if standing.unproven and allow.force}
        skipping = f"{reason} (with no burn-in passed since its repair)".lstrip()
        change = _Change(
            action="undrain",
            done=Outcome.UNDRAINED,
            reasons={name: skipping if name in forced else reason for name in names},
            plan=lambda nodes: plan_undrain(names, nodes, allow, repairs),
            write=lambda names, _: scheduler.undrain(names),
            landed=lambda node: not node.drained,
        )
        return await self._apply(change, allow, shown)

    async def pause(self, names: Sequence[str], reason: str = "") -> list[Result]:
        """Has every gputui on this database close its NVML handles on these nodes."""
        pause = Pause(self.operator, time.time(), reason and checked_reason(reason))
        return await asyncio.to_thread(self._set_pause, names, pause)

    async def unpause(self, names: Sequence[str]) -> list[Result]:
        return await asyncio.to_thread(self._set_pause, names, None)

    async def trust(self, offers: Sequence[HostKeyOffer]) -> list[Result]:
        return await asyncio.to_thread(self._trust, offers)

    @property
    def _scheduler(self) -> Scheduler:
        if self._site.scheduler is None:
            raise GputuiError(
                "There is no scheduler here to drain in. Run gputui where `sinfo` works, "
                "or set kind and bin_dir under [scheduler]."
            )
        return self._site.scheduler

    async def _repairs(self) -> dict[str, Standing]:
        return await asyncio.to_thread(self._store.repairs.under_way, time.time())

    def _draining(
        self, action: str, reasons: Mapping[str, str], plan: Callable[[Nodes], Plan]
    ) -> _Change:
        reasons = {node: checked_reason(reason) for node, reason in reasons.items()}
        scheduler = self._scheduler
        return _Change(
            action=action,
            done=Outcome.DRAINED,
            reasons=reasons,
            plan=plan,
            write=lambda names, reason: scheduler.drain(names, signed(reason, self.operator)),
            landed=lambda node: (
                node.drained and signed(reasons[node.name], self.operator) in (node.reason or "")
            ),
        )

    async def _apply(self, change: _Change, allow: Overrides, shown: Nodes | None) -> list[Result]:
        with contextlib.ExitStack() as turn:
            await asyncio.to_thread(turn.enter_context, self._store.exclusively())
            try:
                before = await self._scheduler.nodes()
                plan = held_to(change.plan(before), shown or before, before)
            except SchedulerError as error:
                plan = Plan(settled=[Result(n, Outcome.FAILED, str(error)) for n in change.reasons])
            # Written ahead, so that a write is on record even if we die before its answer.
            pending = [Result(name, Outcome.UNKNOWN, "not read back") for name in plan.writes]
            ids = await asyncio.to_thread(
                self._audit, change.action, [*pending, *plan.settled], change.reasons, allow
            )
            written = await self._write(change, plan.writes, before) if plan.writes else []
            outcomes = {i: (r.outcome, r.detail) for i, r in zip(ids, written, strict=False)}
            try:
                await asyncio.to_thread(self._store.settle_audit, outcomes)
            except GputuiError as error:
                written = [
                    Result(r.name, r.outcome, f"{r.detail} {error}".strip()) for r in written
                ]
        results = {result.name: result for result in (*written, *plan.settled)}
        return [results[name] for name in change.reasons]

    async def _write(self, change: _Change, names: list[str], before: Nodes) -> list[Result]:
        by_reason = defaultdict(list)
        for name in names:
            by_reason[change.reasons[name]].append(name)
        errors: dict[str, SchedulerError] = {}
        for reason, group in by_reason.items():
            try:
                await change.write(group, reason)
            except SchedulerError as error:
                errors |= dict.fromkeys(group, error)
        try:
            after = await self._scheduler.nodes()
        except SchedulerError as error:
            why = f"It could not be read back, and may yet land. {error}"
            return [Result(name, Outcome.UNKNOWN, why) for name in names]
        return [_read_back(change, before[n], after.get(n), errors.get(n)) for n in names]

    def _set_pause(self, names: Sequence[str], pause: Pause | None) -> list[Result]:
        done = Outcome.PAUSED if pause else Outcome.UNPAUSED
        before = self._store.directives().pauses
        changing = {name for name in names if (name in before) != bool(pause)}
        results = [
            Result(name, done)
            if name in changing
            else Result(name, Outcome.UNCHANGED, "already paused" if pause else "not paused")
            for name in names
        ]
        reasons = dict.fromkeys(names, pause.reason if pause else "")
        entries = self._entries("pause" if pause else "unpause", results, reasons, Overrides())
        self._store.set_pause(sorted(changing), pause, entries)
        return results

    def _trust(self, offers: Sequence[HostKeyOffer]) -> list[Result]:
        fingerprints = {offer.host: offer.fingerprint for offer in offers}
        pending = [Result(offer.host, Outcome.UNKNOWN) for offer in offers]
        ids = self._audit("trust", pending, fingerprints, Overrides())
        results = [_add_known_host(offer) for offer in offers]
        self._store.settle_audit(
            {i: (r.outcome, r.detail) for i, r in zip(ids, results, strict=True)}
        )
        return results

    def _audit(
        self, action: str, results: list[Result], reasons: Mapping[str, str], allow: Overrides
    ) -> list[int]:
        return self._store.add_audit(self._entries(action, results, reasons, allow))

    def _entries(
        self, action: str, results: list[Result], reasons: Mapping[str, str], allow: Overrides
    ) -> list[AuditEntry]:
        now, who = time.time(), self.operator
        return [
            AuditEntry(now, who, action, r.name, reasons[r.name], r.outcome, r.detail, allow.flags)
            for r in results
        ]


def _read_back(
    change: _Change,
    before: SchedulerNode,
    after: SchedulerNode | None,
    error: SchedulerError | None,
) -> Result:
    if after is not None and change.landed(after):
        notes = [f"its reason was: {before.reason}"] if before.reason else []
        notes += ["it is still down"] if after.state == "down" else []
        return Result(before.name, change.done, "; ".join(notes))
    if error is not None and error.may_have_landed:
        return Result(before.name, Outcome.UNKNOWN, f"It may yet land. {error}")
    reads = f"it reads {after.label} ({after.reason or 'no reason'})" if after else "it has gone"
    return Result(before.name, Outcome.FAILED, str(error or f"The write passed, but {reads}."))


def _add_known_host(offer: HostKeyOffer) -> Result:
    path = Path(offer.known_hosts_file)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "a+b") as file:
            file.seek(0)
            listed, line = file.read(), offer.known_hosts_line.encode()
            if line not in listed.splitlines():
                file.write((b"\n" if listed[-1:] not in (b"", b"\n") else b"") + line + b"\n")
    except OSError as error:
        return Result(offer.host, Outcome.FAILED, f"Cannot write {path}: {error.strerror}.")
    return Result(offer.host, Outcome.TRUSTED, f"added to {path}")
