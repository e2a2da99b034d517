"""A simulated month of a fleet under `[auto]`: whom it drains, and when its breaker trips."""

import argparse
import asyncio
import heapq
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Container, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest import mock

from msgspec.structs import replace
from simulated.background import everyday_life, xid_line
from simulated.faults import KINDS, Kind
from simulated.workload import Allocation
from simulated.world import CABLED_PORTS, Agent, Script, World

from gputui.actions.site import Site, is_unattended
from gputui.actions.undrain import Undrain
from gputui.core.config import Config
from gputui.core.model import Finding, Job, SchedulerNode
from gputui.core.text import DAY_S
from gputui.diagnosis import catalogue
from gputui.diagnosis.node import Node
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.finding_changes import Change, FindingTracker
from gputui.monitoring.monitor import Monitor
from gputui.recovery import policy
from gputui.recovery.automation import Automation
from gputui.recovery.breaker import ResetBreaker
from gputui.recovery.policy import HOUR_S
from gputui.store.records import Observations, ObservedFault

_FINE_S, _COARSE_S = 5, 900
#: Ticks are fine for this long after a fault begins, and after the breaker is reset.
_FINE_FOR_S = 60
#: Jobs change their load this many times less often than in `diagnosis.py`.
_JOB_STRETCH = 50
#: What a reconnecting agent sends again.
_KEPT_LOG_LINES = 20
#: apt-daily-upgrade.timer spreads a fleet's upgrades over an hour.
_UPGRADE_TAKES_S = HOUR_S
_XID_109_PER_NODE_DAY = 0.05
#: The arrays of `Hardware` that a fault may change.
_BREAKABLE = (
    *("rise_c", "hbm_rise_c", "power_limit", "speed_limit", "braked_share", "pcie_gen"),
    *("silent", "disk_free_mib", "ram_pressure_pct"),
)
_MISMATCH = next(kind for kind in KINDS if kind.name == "driver-mismatch")


class Trial(NamedTuple):
    nodes: int = 1024
    days: float = 30
    faults_per_1000_node_days: float = 4
    #: Of the rates in `simulated.background`.
    noise_share: float = 0.1


QUICK = Trial(64, 1.5, 200, 0.3)


def _acts_on_any_fault(node: Node, _inferred: object) -> list[Finding]:
    return [f for f in node.findings if f.is_fault and not f.blind] if node.live else []


def _never_trips(faults: Sequence[policy.Fault], *rest: Any) -> policy.Fault | None:
    return next((fault for fault in faults if fault.node not in rest[-1]), None)


#: Each replaces parts of `policy`, to show that the benchmark can fail.
WRONG_POLICIES: dict[str, dict[str, Any]] = {
    "any-fault": {"faults_to_act_on": _acts_on_any_fault},
    "no-breaker": {"choose": _never_trips},
}


@dataclass
class Score:
    #: By what was truly wrong with the node: "healthy", "faulty" or "storm".
    drains: Counter[str] = field(default_factory=Counter)
    healthy_drained: list[str] = field(default_factory=list)
    #: By whether the fault's rule is certain, and asks for a drain.
    planted: Counter[bool] = field(default_factory=Counter)
    missed: list[str] = field(default_factory=list)
    trips: list[str] = field(default_factory=list)
    #: The findings that began on healthy nodes, by rule.
    noise: Counter[str] = field(default_factory=Counter)
    ticks: Counter[int] = field(default_factory=Counter)

    @property
    def passed(self) -> bool:
        return not self.drains["healthy"] and len(self.trips) == 1


class UnevenWorld(World):
    """Its ticks vary in length. What happens between two of them happens at its own time."""

    def advance(self, step_s: int) -> list[Node]:
        end = self.now + step_s
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, script = heapq.heappop(self._agenda)
            if (wait_s := next(script, None)) is not None:
                self.start(script, wait_s)
        self.now, self.interval_s = end - step_s, step_s
        reviewed = self.tick()
        self.interval_s = _FINE_S
        return reviewed

    def is_loaded(self, agent: Agent) -> bool:
        return bool(self._demand[agent.node.index].min() > 0.6)

    def _run_jobs(self, allocation: Allocation) -> Script:
        return (_JOB_STRETCH * lasts_s for lasts_s in super()._run_jobs(allocation))


class MemoryScheduler:
    name = "memory"

    def __init__(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        self._nodes = {
            name: SchedulerNode(name=name, state="mixed", gpus=agent.model.gpus)
            for name, agent in fleet.agents.items()
        }

    async def nodes(self) -> dict[str, SchedulerNode]:
        return dict(self._nodes)

    async def jobs(self) -> list[Job]:
        return []

    async def drain(self, nodes: Mapping[str, SchedulerNode], reason: str) -> None:
        for name in nodes:
            self._set(name, flags=frozenset({"drain"}), reason=reason)
            self._fleet.saw_drain(name, reason)

    async def undrain(self, nodes: Mapping[str, SchedulerNode]) -> None:
        for name in nodes:
            self._set(name, flags=frozenset(), reason=None)

    def _set(self, name: str, **changes: Any) -> None:
        self._nodes[name] = replace(self._nodes[name], **changes)
        self._fleet.by_name[name].scheduled = self._nodes[name]


class WithoutEvidence(Automation):
    async def _collect(self, name: str, host: str) -> None:
        """There is no node to log in to."""


class Fleet:
    """The world, its ground truth and its operator. To `Automation` it is the monitor."""

    interval_s = _FINE_S

    def __init__(self, trial: Trial, seed: int, database: Path) -> None:
        self.trial, self.score = trial, Score()
        self._shows_progress = trial.days > 2
        self.world = UnevenWorld(trial.nodes, _FINE_S, [seed])
        self.agents = {agent.node.name: agent for agent in self.world.agents}
        self.by_name = {name: agent.node for name, agent in self.agents.items()}
        self.nodes, self.hosts = list(self.by_name.values()), {name: name for name in self.agents}
        self.tracker = FindingTracker()
        config = {"auto": {"mode": "drain"}, "store": {"path": database}}
        self.site = Site(Config.model_validate(config))
        vars(self.site)["scheduler"] = MemoryScheduler(self)
        self.automation = self.site.store.automation.state(self.world.now)
        #: Ground truth: the nodes with a fault of their own, and those with the new driver.
        self._faulty: dict[str, Kind] = {}
        self._upgraded: set[str] = set()
        self._spared: set[int] = set()
        self._drained: set[str] = set()
        self._as_new = {name: agent.health for name, agent in self.agents.items()}
        self._hardware = {key: getattr(self.world.hardware, key).copy() for key in _BREAKABLE}
        self._operator_actions: list[Coroutine[Any, Any, object]] = []
        self._fine_from: list[float] = []
        self._fine_until = self.world.now + _FINE_FOR_S

    def refresh(self) -> None:
        """`run` reads the store on each tick."""

    def saw_drain(self, name: str, reason: str) -> None:
        truth = "storm" if name in self._upgraded else "healthy"
        truth = "faulty" if name in self._faulty else truth
        self.score.drains[truth] += 1
        self._drained.add(name)
        if truth == "healthy":
            self.score.healthy_drained.append(f"{name}: {reason}")

    async def run(self) -> None:
        world, store = self.world, self.site.store
        automation = WithoutEvidence(self.site, mock.create_autospec(EventLog, instance=True))
        end = world.now + self.trial.days * DAY_S
        self._plan()
        while world.now < end:
            day_before = (end - world.now) // DAY_S
            self._record(world.advance(self._step_s()))
            if self._shows_progress and (left := (end - world.now) // DAY_S) < day_before:
                print(f"{left + 1:.0f} days left, {time.process_time():.0f} s", file=sys.stderr)
            while self._operator_actions:
                await self._operator_actions.pop(0)
            self.automation = store.automation.state(world.now)
            unattended = is_unattended.set(True)
            await automation.act(cast(Monitor, self), world.now)
            is_unattended.reset(unattended)
            if not self.automation.trip and (trip := store.automation.state(world.now).trip):
                day = self.trial.days - (end - trip.at) / DAY_S
                self.score.trips.append(f"day {day:.2f}: {trip.reason}")

    def _plan(self) -> None:
        """No fault begins in the last 12 hours, so that each has its outcome."""
        world, trial, rng = self.world, self.trial, self.world.rng
        seconds = trial.days * DAY_S
        faults = rng.poisson(trial.faults_per_1000_node_days * trial.nodes * trial.days / 1000)
        starts = [(at, self._fault()) for at in rng.uniform(600, seconds - 12 * HOUR_S, faults)]
        for after_s, script in (*starts, (rng.uniform(0.3, 0.6) * seconds, self._storm())):
            world.start(script, after_s)
            heapq.heappush(self._fine_from, world.now + after_s)
        world.start(everyday_life(world, self._spared, trial.noise_share))
        world.start(self._jobs_time_out())

    def _step_s(self) -> int:
        now = self.world.now
        while self._fine_from and self._fine_from[0] <= now + _FINE_S:
            self._fine_until = max(self._fine_until, heapq.heappop(self._fine_from) + _FINE_FOR_S)
        step_s = int(min([_COARSE_S, *(at - now for at in self._fine_from[:1])]))
        step_s = _FINE_S if now < self._fine_until else step_s
        self.score.ticks[_FINE_S if step_s == _FINE_S else _COARSE_S] += 1
        return step_s

    def _record(self, reviewed: Sequence[Node]) -> None:
        """What the monitor does with a tick's findings."""
        seen, now = Observations(), self.world.now
        for node in reviewed:
            del self.agents[node.name]._log[:-_KEPT_LOG_LINES]
            for change in self.tracker.update(node.name, node.findings, now):
                finding = change.finding
                if change.change is Change.BEGAN and not self._is_sick(node.name):
                    self.score.noise[finding.rule] += 1
                if finding.is_fault and change.change is Change.ENDED:
                    seen.recovered.add(change.key)
                elif finding.is_fault:
                    seen.faults[change.key] = ObservedFault(node.name, node.rack, finding, ())
        if seen:
            self.site.store.record(seen, now)

    def _is_sick(self, name: str) -> bool:
        return name in self._faulty or name in self._upgraded

    def _jobs_time_out(self) -> Script:
        world = self.world
        while True:
            yield world.rng.exponential(DAY_S / _XID_109_PER_NODE_DAY / len(world.agents))
            agent = world.agents[world.rng.integers(len(world.agents))]
            agent.log(xid_line(0, 109, "channel 0x00000008, errorString CTX SWITCH TIMEOUT"))

    def _fault(self) -> Script:
        """Half are of a certain rule. The operator repairs each some hours later."""
        world, rng = self.world, self.world.rng
        certain = bool(rng.random() < 0.5)
        kinds = [k for k in KINDS if k.part != "rack" and _is_certain(k) == certain]
        kind = kinds[rng.integers(len(kinds))]
        agents = [
            agent
            for name, agent in self.agents.items()
            if agent.connected and not self._is_sick(name) and name not in self._drained
            if kind.fits(agent.model) and (world.is_loaded(agent) or not kind.needs_load)
        ]
        if not agents:
            return
        agent = agents[rng.integers(len(agents))]
        name = agent.node.name
        self._faulty[name] = kind
        self._spared.add(agent.node.index)
        self.score.planted[certain] += 1
        owner = int(rng.integers(CABLED_PORTS if kind.part == "port" else agent.model.gpus))
        breakage = kind.breakage(agent, owner, rng.random())
        world.start(_until_repaired(breakage, agent, self._faulty))
        yield rng.uniform(2, 10) * HOUR_S
        if certain and name not in self._drained:
            why = ", while the breaker was tripped" if self.automation.trip else ""
            self.score.missed.append(f"{kind.name} on {name}{why}")
        yield from self._repair(agent)

    def _storm(self) -> Script:
        """The upgrade reaches every node. The operator reboots them all, and then resets."""
        world, rng = self.world, self.world.rng
        delays = sorted(rng.uniform(0, _UPGRADE_TAKES_S, len(world.agents)).tolist())
        for at in delays[: 2 * policy.STORM_NODES]:
            heapq.heappush(self._fine_from, world.now + at)
        for index, after_s in zip(rng.permutation(len(delays)), delays, strict=True):
            world.start(self._upgrade(world.agents[index]), after_s)
        yield 2 * HOUR_S
        for agent in world.agents:
            world.start(self._reboot_upgraded(agent), rng.uniform(0, HOUR_S))
        yield 1.5 * HOUR_S
        self._operator_actions.append(ResetBreaker(self.site).apply())
        heapq.heappush(self._fine_from, world.now + _COARSE_S)

    def _upgrade(self, agent: Agent) -> Script:
        self._upgraded.add(agent.node.name)
        self._spared.add(agent.node.index)
        yield from _MISMATCH.breakage(agent, 0, 1)

    def _reboot_upgraded(self, agent: Agent) -> Script:
        if agent.node.name not in self._faulty:  # that one is rebooted with its repair
            yield from self._repair(agent)

    def _repair(self, agent: Agent) -> Script:
        name, index = agent.node.name, agent.node.index
        agent.disconnect()
        self._faulty.pop(name, None)
        yield 300
        for key, values in self._hardware.items():
            getattr(self.world.hardware, key)[index] = values[index]
        agent.reboot()
        agent.health = self._as_new[name]
        agent.connect()
        self._upgraded.discard(name)
        self._spared.discard(index)
        yield 2 * _COARSE_S
        if name in self._drained and not self._is_sick(name):
            self._operator_actions.append(self._undrain(name))

    async def _undrain(self, name: str) -> None:
        await Undrain(self.site, [name]).apply()
        self._drained.discard(name)
        self.by_name[name].return_to_service(self.world.now)


def _until_repaired(breakage: Script, agent: Agent, faulty: Container[str]) -> Script:
    """It also ends when the driver lists no GPU to break."""
    while agent.node.name in faulty and agent.health.gpus:
        if (wait_s := next(breakage, None)) is None:
            return
        yield wait_s


def _is_certain(kind: Kind) -> bool:
    rule = catalogue.all_rules().get(kind.name.partition(",")[0])
    return rule is not None and rule.certain and bool(rule.remedy and rule.remedy.drains)


def simulate(trial: Trial, seed: int, wrong_policy: str | None = None) -> Score:
    replaced = WRONG_POLICIES[wrong_policy] if wrong_policy else {}
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(trial, seed, Path(folder) / "gputui.db")
        # The audit log and the breaker read the wall clock.
        with (
            mock.patch.dict(vars(time), time=lambda: fleet.world.now),
            mock.patch.dict(vars(policy), replaced),
        ):
            asyncio.run(fleet.run())
        fleet.site.close()
    return fleet.score


def describe(trial: Trial, seed: int, score: Score) -> Iterator[str]:
    yield f"Automation of a SIMULATED fleet: {trial.nodes} nodes, {trial.days:g} days, seed {seed}."
    fine, coarse = score.ticks[_FINE_S], score.ticks[_COARSE_S]
    yield f"ticks: {fine} of {_FINE_S} s, {coarse} of up to {_COARSE_S} s"
    noise = ", ".join(f"{count} {rule}" for rule, count in score.noise.most_common())
    yield f"findings on healthy nodes: {noise or 'none'}"
    yield f"faults planted: {score.planted[True]} certain, {score.planted[False]} others"
    drains = score.drains
    yield (
        f"drains: {drains['healthy']} healthy, {drains['faulty']} faulty, "
        f"{drains['storm']} in the storm"
    )
    yield from (f"  {line}" for line in score.healthy_drained[:10])
    yield f"certain faults missed: {len(score.missed)}"
    yield from (f"  {line}" for line in score.missed)
    yield f"trips: {len(score.trips)}"
    yield from (f"  {line}" for line in score.trips)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small fleet with many faults")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--wrong-policy", choices=WRONG_POLICIES, help="plant one, so it fails")
    args = parser.parse_args()
    trial = QUICK if args.quick else Trial()
    score = simulate(trial, args.seed, args.wrong_policy)
    print(*describe(trial, args.seed, score), f"CPU: {time.process_time():.0f} s", sep="\n")
    sys.exit(not score.passed)


if __name__ == "__main__":
    main()
