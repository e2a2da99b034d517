"""Runs a run's steps in order, starting from the first that has not ended."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec.structs import replace

from gputui.burnin.check import Probe
from gputui.burnin.judging import NoVerdictError, against_peers, with_hardware_faults
from gputui.burnin.lab import NodeLab
from gputui.burnin.preflight import (
    nothing_applies,
    obstacle,
    probe_command,
    read_probe,
    why_skipped,
)
from gputui.burnin.remote_steps import RemoteSteps
from gputui.burnin.suites import Step, Suite
from gputui.burnin.thresholds import with_floors
from gputui.burnin.vendor_groups import vendor_groups
from gputui.core.check_results import PROBE_STEP, BlamedPart, CheckResult, CheckVerdict
from gputui.core.config import Config
from gputui.core.errors import GputuiError
from gputui.core.model import Baseline, Finding, Remedy, Severity
from gputui.store.records import Observations, ObservedFault
from gputui.store.store import Store

#: Returns the nodes that must not be loaded now, with the reason for each.
Occupied = Callable[[], Awaitable[Mapping[str, str]]]


class Runner:
    def __init__(
        self, run_id: int, store: Store, config: Config, stations: RemoteSteps, occupied: Occupied
    ) -> None:
        self._run_id = run_id
        self._store = store
        self._runs = store.runs
        self._config = config
        self._remote_steps = stations
        self._occupied = occupied
        self._plan, self._attempt, _ = store.runs.status(run_id)
        self._with_torch = False
        self._probes: dict[str, Probe] = {}
        self._unprobed: dict[str, NoVerdictError] = {}

    async def run_steps(self, suite: Suite, nodes: Sequence[str]) -> None:
        """Runs the remaining steps on `nodes`, which are those of the run that may be used."""
        run = self._runs.get(self._run_id)
        left = [(s, p) for s, p in zip(suite.steps, run.steps, strict=True) if p.ended_at is None]
        self._with_torch = any(step.check.needs_torch for step, _ in left)
        if any(progress.started_at for _, progress in left):
            await self._remote_steps.reconnect_all(nodes)
        if left:
            await self._probe("probe", nodes)
        for place, (step, progress) in enumerate(left):
            resumed = progress.started_at is not None
            if place and not resumed:
                await asyncio.gather(*map(self._remote_steps.retry_node, nodes))
            if place or resumed:
                back = [node for node in self._unprobed if node not in self._remote_steps.dead]
                await self._probe(f"probe-{step.name}", back)
            await self._run_step(suite, step, nodes, resumed=resumed)

    take = run_steps  # its released name

    def save_hardware_faults(self, suite: Suite) -> None:
        """Saves the hardware faults seen during a cancelled step, which gives no other verdict."""
        for step, progress in zip(suite.steps, self._runs.get(self._run_id).steps, strict=True):
            if progress.started_at and not progress.ended_at:
                hardware_faults = self._runs.hardware_faults(self._run_id, step.name, self._attempt)
                failed = [
                    CheckResult(node=node, verdict=CheckVerdict.FAIL, summary="").failing(*faults)
                    for node, faults in hardware_faults.items()
                ]
                self._save(step, failed, ends_step=False)

    async def _probe(self, key: str, nodes: Sequence[str]) -> None:
        lab = self._lab(PROBE_STEP, nodes, (), loads=False)
        command = probe_command(lab.workload("probe", {}, 0) if self._with_torch else None)
        gpus, baselines = {}, self._store.baselines.of(nodes)
        for node, execution in (await lab.execute(key, dict.fromkeys(nodes, command))).items():
            probe = read_probe(execution)
            if isinstance(probe, Probe):
                self._probes[node] = replace(probe, baseline=baselines.get(node, Baseline()))
                gpus[node] = probe.hardware.gpus
                self._unprobed.pop(node, None)
            else:
                self._unprobed[node] = probe
        self._runs.set_gpus(self._run_id, gpus)
        self._store.record(Observations(gpus=gpus), time.time())

    async def _run_step(
        self, suite: Suite, step: Step, usable: Sequence[str], *, resumed: bool
    ) -> None:
        done = {r.node: r for r in self._runs.results(self._run_id) if r.step == step.name}
        nodes = [node for node in usable if node not in done]
        # A resumed step keeps the nodes that it began with, or its executions' keys would not
        # match.
        obstacles = await self._obstacles(step, now=not resumed)
        refusals = {node: cause.result(node) for node, cause in obstacles.items()}
        refusals |= self._skipped(suite, step)
        refused = [refusals[node] for node in nodes if node in refusals]
        if refused or not resumed:
            self._save(step, refused, ends_step=False)
        passed = [result for result in done.values() if result.verdict is CheckVerdict.PASS]
        spares = [r.node for r in passed if r.node in usable and r.node not in refusals]
        able = [node for node in nodes if node not in refusals]
        lab = self._lab(step.name, able, spares, loads=step.check.loads)
        results = self._against_peers(step, await _results_by_vendor(step, lab), passed)
        hardware_faults = self._runs.hardware_faults(self._run_id, step.name, self._attempt)
        results += [done[spare] for spare in spares if spare in hardware_faults]
        results = [
            with_hardware_faults(result, hardware_faults.get(result.node, ())) for result in results
        ]
        self._save(step, results, ends_step=True)

    def _skipped(self, suite: Suite, step: Step) -> dict[str, CheckResult]:
        """The results of the nodes to whose GPUs the step does not apply."""
        checks, results = [each.check for each in suite.steps], {}
        for node, probe in self._probes.items():
            if why := why_skipped(step.check, probe):
                result = CheckResult(node=node, verdict=CheckVerdict.INCOMPLETE, summary=why)
                is_tested = not nothing_applies(checks, probe)
                skipped = result.but(verdict=CheckVerdict.PASS, skipped=True)
                results[node] = skipped if is_tested else result
        return results

    def _against_peers(
        self, step: Step, results: Mapping[str, CheckResult], earlier: Sequence[CheckResult]
    ) -> list[CheckResult]:
        before, judged = {result.node: result for result in earlier}, dict(results)
        for nodes, _ in vendor_groups([*results, *before], self._probes, len(self._plan.hosts)):
            own = [results[node] for node in nodes if node in results]
            peers = [before[node] for node in nodes if node in before]
            judged |= {r.node: r for r in against_peers(own, peers, step.check.peer_rules)}
        return list(judged.values())

    async def _obstacles(self, step: Step, *, now: bool) -> dict[str, NoVerdictError]:
        found = dict(self._unprobed)
        for node, probe in self._probes.items():
            if cause := obstacle(step.check, probe, self._config.fleet.gpus_per_node or 0):
                found[node] = cause
        if now:
            occupied = await self._occupied() if step.check.loads else {}
            found |= {
                n: NoVerdictError(CheckVerdict.INCOMPLETE, why) for n, why in occupied.items()
            }
            found |= {
                n: NoVerdictError(CheckVerdict.ERROR, why)
                for n, why in self._remote_steps.dead.items()
            }
        return found

    def _lab(
        self, step: str, nodes: Sequence[str], spares: Sequence[str], *, loads: bool
    ) -> NodeLab:
        return NodeLab(
            python=self._remote_steps.python,
            nodes=nodes,
            spares=spares,
            run_size=len(self._plan.hosts),
            probes=self._probes,
            config=self._config,
            token=f"{self._plan.token}-{self._attempt}-{step}",
            stations=self._remote_steps,
            store=self._runs,
            run_id=self._run_id,
            attempt=self._attempt,
            step=step,
            loads=loads,
        )

    def _save(self, step: Step, results: Sequence[CheckResult], *, ends_step: bool) -> None:
        self._record_faults(step, results)
        named = [
            with_floors(result).but(check=step.check.name, step=step.name) for result in results
        ]
        self._runs.add_results(self._run_id, step.name, named, ends_step=ends_step)

    def _record_faults(self, step: Step, results: Sequence[CheckResult]) -> None:
        now, rule = time.time(), f"check-{step.check.name}"
        rack_of = self._config.rack_by_node() or self._store.racks.by_node()
        observed = [
            ObservedFault(
                result.node, rack_of.get(result.node), _finding(fault, rule, self._run_id, now)
            )
            for result in results
            for fault in reversed(result.faults)
        ]
        self._store.record(Observations(faults={s.key: s for s in observed}), now)
        # Passing a short stress test does not cancel having failed a long one.
        failed = {
            r.node
            for r in self._runs.results(self._run_id)
            if r.check == step.check.name and r.verdict is CheckVerdict.FAIL
        }
        passed = {result.node for result in results if result.verdict is CheckVerdict.PASS}
        self._store.end_faults(passed - failed, rule, now)

    salvage = save_hardware_faults  # its released name


async def _results_by_vendor(step: Step, lab: NodeLab) -> dict[str, CheckResult]:
    """Runs the check on each vendor's nodes apart, and all at once."""
    labs = [lab]
    if not step.check.mixes_vendors:
        judged = set(lab.nodes)
        labs = [
            dataclasses.replace(
                lab,
                nodes=[node for node in nodes if node in judged],
                spares=[node for node in nodes if node not in judged],
                run_size=size,
            )
            for nodes, size in vendor_groups([*lab.nodes, *lab.spares], lab.probes, lab.run_size)
        ]

    async def run(own: NodeLab) -> list[CheckResult]:
        results = await _results_of(step, own)
        if own.nodes and own.nodes[0] in own.fractions:
            own.fractions[own.nodes[0]] = 1.0
        return results

    tasks = [asyncio.create_task(run(each)) for each in labs]
    try:
        by_node = {r.node: r for results in await asyncio.gather(*tasks) for r in results}
    finally:
        for task in tasks:
            task.cancel()
    return {node: by_node[node] for node in lab.nodes}


async def _results_of(step: Step, lab: NodeLab) -> list[CheckResult]:
    """One result for each of the lab's nodes, even if a site's check misbehaves."""
    try:
        given = (
            {result.node: result for result in await step.check.run(lab, step.settings)}
            if lab.nodes
            else {}
        )
        cause = NoVerdictError(CheckVerdict.ERROR, "the check gave no result for this node")
    except NoVerdictError as error:
        given, cause = {}, error
    except Exception as error:
        if _is_gputui_error(error):
            raise
        given, cause = {}, NoVerdictError(CheckVerdict.ERROR, f"the check crashed: {error!r}"[:300])
    results = [given.get(node) or cause.result(node) for node in lab.nodes]
    return [
        r.but(device=lab.probes[r.node].device)
        if r.device is None and step.check.needs_torch
        else r
        for r in results
    ]


def _is_gputui_error(error: Exception) -> bool:
    """An error of gputui's own, such as the store's, interrupts the run. It is not a result."""
    if isinstance(error, ExceptionGroup):
        return error.subgroup(GputuiError) is not None
    return isinstance(error, GputuiError)


def _finding(fault: BlamedPart, rule: str, run_id: int, now: float) -> Finding:
    return Finding(
        rule=rule,
        severity=Severity.CRITICAL,
        component=fault.component,
        summary=fault.summary,
        action=Remedy.DRAIN.advice,
        remedy=Remedy.DRAIN,
        since=now,
        evidence=(f"run {run_id}",),
        gpu=fault.gpu,
        device=fault.device,
    )
