"""The months before the demo starts: an inventory, and its faults.

Each cause's incidents are assigned to its nodes in turn, and only their times are random. So the
same patterns show in a small fleet as in a large one.
"""

import random
from collections.abc import Iterator

from msgspec import Struct

from gputui.core.history_records import NewFault, ServicePeriod
from gputui.core.model import Component
from gputui.core.text import DAY_S
from gputui.demo.builds import BUILDS
from gputui.demo.hardware import BUSES, MODEL, serial_of
from gputui.demo.scenario import DELIVERED, GPUS, NodePlan, amd_tranche, numbered, read_scenario

# No past fault is recent enough to merge with one of the live demo's.
_QUIET_DAYS = 4
_LONGEST_REPAIR_DAYS = 3
_WARRANTY_DAYS = 3 * 365
_SHIPPING_DAYS = 14
# Days from a GPU's failure until its slot holds another.
_SWAP_DAYS = 2


class _Kind(Struct, frozen=True):
    component: Component
    repair_h: float
    summary: str
    lines: list[str]
    of_gpu: bool = False
    rule: str = ""


class _Cause(Struct, frozen=True):
    rate: float
    kinds: list[str]


class _Offender(Struct, frozen=True):
    node: int
    gpu: int
    kind: str
    times: int
    within_days: float


class _Outage(Struct, frozen=True):
    kind: str
    days_ago: float
    most_nodes: int


class _Pattern(Struct, frozen=True):
    node: int
    gpu: int
    kind: str
    days_ago: list[float]
    to: int = 0


class _Past(Struct, frozen=True):
    days: float
    batches: list[str]
    bad_batch: str
    hot_rack_of: int
    hot_for_days: float
    usual: _Cause
    in_bad_batch: _Cause
    in_hot_rack: _Cause
    offender: _Offender
    outage: _Outage
    travelling_part: _Pattern
    killing_slot: _Pattern
    kinds: dict[str, _Kind]


class _Scenario(Struct, frozen=True):
    nodes: int
    past: _Past


def simulated_past(fleet: list[NodePlan], now: float) -> tuple[list[ServicePeriod], list[NewFault]]:
    generator = _Generator(fleet, now)
    generator.swap_parts()
    periods = [period for slot in generator.slots.values() for period in slot]
    return periods, sorted(generator.faults(), key=lambda fault: fault.started_at)


def amd_periods(nodes: list[NodePlan], now: float) -> list[ServicePeriod]:
    """The AMD tranche is too new to have had a fault."""
    tranche = amd_tranche()
    delivered_at = now - tranche.delivered_days_ago * DAY_S
    return [
        ServicePeriod(
            serial_of(node.name, gpu),
            node.name,
            now - tranche.accepted_days_ago * DAY_S,
            batch="M-0001",
            rack=node.rack,
            slot=f"0000:{bus:02x}:00.0",
            model=BUILDS[node.vendor].model,
            part_number="SIM-MI300X-OAM",
            delivered_at=delivered_at,
            warranty_ends_at=delivered_at + _WARRANTY_DAYS * DAY_S,
        )
        for node in nodes
        for gpu, bus in enumerate(BUSES)
    ]


class _Generator:
    def __init__(self, fleet: list[NodePlan], now: float) -> None:
        scenario = read_scenario(_Scenario)
        self._past, self._scenario_nodes, self._fleet, self._now = (
            scenario.past,
            scenario.nodes,
            fleet,
            now,
        )
        self._random = random.Random(0)
        self._nodes = [node for node in fleet if node.tranche == DELIVERED]
        batches = scenario.past.batches
        self._batch = {node.name: batches[n % len(batches)] for n, node in enumerate(self._nodes)}
        #: What each slot of each node has held, oldest first.
        self.slots = {
            (node.name, gpu): [self._first_period(node, gpu)]
            for node in self._nodes
            for gpu in range(GPUS)
        }

    def swap_parts(self) -> None:
        """Adds the earlier parts, working backwards from the serials that the live GPUs have."""
        travel, slot = self._past.travelling_part, self._past.killing_slot
        here, there = (self.slots[self._node(n).name, travel.gpu] for n in (travel.node, travel.to))
        if here is not there:
            ours, theirs = here[0], there[0]
            self._held_before(here, theirs.serial, theirs.batch, travel.days_ago[0])
            self._held_before(there, ours.serial, ours.batch, travel.days_ago[0])
        held = self.slots[self._node(slot.node).name, slot.gpu]
        for place, days_ago in reversed(list(enumerate(slot.days_ago[:-1], 1))):
            self._held_before(held, f"{held[-1].serial}-old{place}", held[-1].batch, days_ago)

    def faults(self) -> Iterator[NewFault]:
        past, hot_rack = self._past, self._node(self._past.hot_rack_of).rack
        bad = [node for node in self._nodes if self._batch[node.name] == past.bad_batch]
        hot = [node for node in self._nodes if node.rack == hot_rack]
        yield from self._faults_of(past.usual, self._nodes, past.days)
        yield from self._faults_of(past.in_bad_batch, bad, past.days)
        yield from self._faults_of(past.in_hot_rack, hot, past.hot_for_days)

        offender, outage = past.offender, past.outage
        # One of the bad batch, or in a small fleet it would make another batch look as bad.
        wanted = self._nodes.index(self._node(offender.node))
        lemon = min(bad or hot, key=lambda node: abs(self._nodes.index(node) - wanted))
        for _ in range(offender.times):
            days_ago = self._random.uniform(_QUIET_DAYS, offender.within_days)
            yield self._fault(offender.kind, lemon, offender.gpu, days_ago)
        for node in self._nodes[: min(outage.most_nodes, max(4, len(self._nodes) // 3))]:
            yield self._fault(outage.kind, node, 0, outage.days_ago - self._random.random() / 2000)
        travel, slot = past.travelling_part, past.killing_slot
        for number, days_ago in zip((travel.node, travel.to), travel.days_ago, strict=True):
            yield self._fault(travel.kind, self._node(number), travel.gpu, days_ago)
        for days_ago in slot.days_ago:
            yield self._fault(slot.kind, self._node(slot.node), slot.gpu, days_ago)

    def _faults_of(self, cause: _Cause, nodes: list[NodePlan], days: float) -> Iterator[NewFault]:
        nodes = self._random.sample(nodes, len(nodes))
        reserved = self._past.travelling_part.gpu, self._past.killing_slot.gpu
        gpus = [gpu for gpu in range(GPUS) if gpu not in reserved]
        for turn in range(round(cause.rate * len(nodes) * days / 1000)):
            yield self._fault(
                cause.kinds[turn % len(cause.kinds)],
                nodes[turn % len(nodes)],
                self._random.choice(gpus),
                self._random.uniform(_QUIET_DAYS, days),
            )

    def _fault(self, name: str, node: NodePlan, gpu: int, days_ago: float) -> NewFault:
        kind, at = self._past.kinds[name], self._ago(days_ago)
        period = next(period for period in self.slots[node.name, gpu] if at < period.until)
        repair_s = kind.repair_h * 3600 * self._random.lognormvariate(0, 0.6)
        return NewFault(
            node.name,
            kind.component,
            at,
            at + min(repair_s, _LONGEST_REPAIR_DAYS * DAY_S),
            serial=period.serial if kind.of_gpu else "",
            summary=kind.summary.format(gpu=gpu),
            evidence=tuple(line.format(gpu=gpu, pci=period.slot[:-2]) for line in kind.lines),
            rule=kind.rule,
            part=f"gpu{gpu}" if kind.of_gpu else "",
        )

    def _first_period(self, node: NodePlan, gpu: int) -> ServicePeriod:
        delivered_at = self._ago(self._past.days + _SHIPPING_DAYS)
        return ServicePeriod(
            serial_of(node.name, gpu),
            node.name,
            self._ago(self._past.days),
            batch=self._batch[node.name],
            rack=node.rack,
            slot=f"0000:{BUSES[gpu]:02x}:00.0",
            model=MODEL,
            part_number="SIM-H100-SXM5",
            delivered_at=delivered_at,
            warranty_ends_at=delivered_at + _WARRANTY_DAYS * DAY_S,
        )

    def _held_before(
        self, held: list[ServicePeriod], serial: str, batch: str, failed_ago: float
    ) -> None:
        at = self._ago(failed_ago - _SWAP_DAYS)
        held[:1] = [
            held[0]._replace(serial=serial, batch=batch, ended_at=at),
            held[0]._replace(started_at=at),
        ]

    def _node(self, number: int) -> NodePlan:
        node = numbered(self._fleet, number, self._scenario_nodes)
        return node if node.tranche == DELIVERED else self._nodes[-1]

    def _ago(self, days: float) -> float:
        return self._now - days * DAY_S
