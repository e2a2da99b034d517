"""Runs the rounds of pairs and their retries, and keeps the results."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from gputui.burnin import pairs
from gputui.burnin.check import Lab, Limit, Probe
from gputui.burnin.judging import NoVerdictError
from gputui.burnin.pairs import Link, PairOutcome
from gputui.core.check_results import Pair, Threshold

from ._allreduce import Broken, Measured, NcclSettings, Reading, all_reduce, ranks_on
from ._nccl_paths import bypassed_ports, carrying_ports, pair_floor

_MAX_RETRY_ROUNDS = 32
# A node that hangs costs each round its whole timeout, so it is dropped after this many.
_MAX_FAILED_ROUNDS = 3
# CPUs are shared, so only a very large shortfall counts there.
CPU_TOLERANCE = 0.9
_ROUNDS_SHARE_OF_TIME = 0.9


class PairRounds:
    def __init__(
        self,
        lab: Lab,
        settings: NcclSettings,
        nodes: Sequence[str],
        *,
        spares: Sequence[str],
        inside_gbs: Mapping[str, float | None],
        port: str | None = None,
        prefix: str = "",
    ) -> None:
        """With `port` it tests that rail alone, and its keys need a `prefix`."""
        self._lab, self._settings, self._nodes, self._spares = lab, settings, nodes, spares
        self._port, self._prefix = port, prefix
        self.inside_gbs = inside_gbs
        #: Each node's floor in a pair. 0 is none.
        self.floor_gbs: dict[str, float] = {}
        self._floors: dict[str, Limit] = {}
        self._beside_peers: dict[Link, Limit] = {}
        #: The links that NVLink carried, and no port.
        self.over_nvlink: set[Link] = set()
        self._carrying: dict[str, frozenset[str]] = {}
        self.readings: dict[Link, list[Reading]] = {}
        #: The nodes that dropped out, and why.
        self.absent: dict[str, NoVerdictError] = {}
        #: What each link should reach: its peers' rate, or the least that is allowed.
        self.expected_gbs: dict[Link, float] = {}
        self.blame = pairs.isolate({})
        self.trials: pairs.Trials = {}
        #: The partners with which each node has crashed since it last finished.
        self._crashed_with: dict[str, list[str]] = defaultdict(list)

    async def run(self) -> None:
        spares = self._spares
        planned = list(
            islice(pairs.rounds(self._nodes, spares), most_rounds(self._settings, len(self._nodes)))
        )
        for number, links in enumerate(planned, 1):
            await self._run_round(f"round{number}", links)
            if self._port is None:
                self._lab.progress(_ROUNDS_SHARE_OF_TIME * number / len(planned))
            if number == _MAX_FAILED_ROUNDS and not any(map(best_gbs, self.readings.values())):
                break  # nothing works; if anything can, the retries find it
        self._assess()
        for number in range(1, _MAX_RETRY_ROUNDS + 1):
            links = pairs.retries(
                self.trials, self.blame, self.present(self._nodes), self.present(spares)
            )
            if not links:
                break
            await self._run_round(f"retry{number}", links)
            self._assess()

    def present(self, nodes: Sequence[str]) -> list[str]:
        return [node for node in nodes if node not in self.absent]

    def network_links(self) -> list[Link]:
        """Those that finished, and that NVLink did not carry."""
        finished = (pair for pair, readings in self.readings.items() if best_gbs(readings))
        return [pair for pair in finished if pair not in self.over_nvlink]

    def carrying(self) -> dict[str, frozenset[str]]:
        """The largest set of ports that each node used at once, where its counters can be read."""
        return {node: ports for node, ports in self._carrying.items() if node not in self.absent}

    def thresholds(self, node: str, links: Sequence[Link]) -> list[Threshold]:
        """The slowest of these links of a node, against the limits that it was graded by."""
        rates = {pair: gbs for pair in links if (gbs := best_gbs(self.readings[pair]))}
        if not rates:
            return []
        pair = min(rates, key=rates.__getitem__)
        limits = [min(self._floors[end] for end in pair)]
        if len(self.readings) > 1:  # a lone pair is its own peer
            limits.append(self._beside_peers[pair])
        metric = "slowest_rail_gbs" if self._port else "slowest_pair_gbs"
        device = self._port or pairs.other_end(pair, node)
        return [each.floor(metric, rates[pair], device=device) for each in limits if each.amount]

    async def _run_round(self, key: str, links: Sequence[Link]) -> None:
        links = [pair for pair in links if self.absent.keys().isdisjoint(pair)]
        readings = await asyncio.gather(
            *(
                all_reduce(
                    self._lab,
                    self._settings,
                    f"{self._prefix}{key}-{place}",
                    pair,
                    ring=True,
                    port=self._port,
                )
                for place, pair in enumerate(links)
            )
        )
        for pair, reading in zip(links, readings, strict=True):
            self._note(pair, reading)
        if self._port is None:
            self._lab.record_pairs(
                [Pair(*pair, best_gbs(self.readings.get(pair, ()))) for pair in links]
            )

    def _note(self, pair: Link, reading: Reading) -> None:
        if isinstance(reading, Broken) and reading.absent:
            self.absent.update(dict.fromkeys(reading.absent, reading.cause))
            return
        self.readings.setdefault(pair, []).append(reading)
        if isinstance(reading, Measured):
            self._note_path(pair, reading)
        for node, partner in (pair, pair[::-1]):
            if not isinstance(reading, Broken):
                self._crashed_with[node].clear()
                continue
            self._crashed_with[node].append(partner)
            recovered = {
                other for other in self._crashed_with[node] if not self._crashed_with[other]
            }
            if len(recovered - {partner}) >= _MAX_FAILED_ROUNDS:
                self.absent[node] = crash_cause(reading, "with one good partner after another")

    def _note_path(self, pair: Link, reading: Measured) -> None:
        probes = self._lab.probes
        if not all(probes[node].cuda_devices for node in pair):
            return  # gloo uses TCP
        if self._port is None and all(bypassed_ports(probes[n], n, reading) for n in pair):
            self.over_nvlink.add(pair)
            return
        for node in pair:
            ports = carrying_ports(probes[node], reading.sent_bytes.get(node, {}))
            if ports is not None:
                self._carrying[node] = max(self._carrying.get(node, ports), ports, key=len)

    def _assess(self) -> None:
        probes = self._lab.probes
        self._floors = {
            node: pair_floor(
                probes[node],
                self._settings,
                self.inside_gbs.get(node),
                [self._port] if self._port else self._carrying.get(node, ()),
            )
            for node in (*self._nodes, *self._spares)
        }
        self.floor_gbs = {node: floor.amount for node, floor in self._floors.items()}
        self.trials, self.expected_gbs, self._beside_peers = grade(
            self.readings, probes, self._settings, self.floor_gbs, self.over_nvlink
        )
        self.blame = pairs.isolate(self.trials, self._spares)


def most_rounds(settings: NcclSettings, nodes: int) -> int | None:
    """The limit on rounds.

    Three nodes need all three, or one would be in every pair and set the pace.
    """
    return max(settings.rounds, 3 if nodes == 3 else 1) if settings.rounds else None


def crash_cause(reading: Broken, where: str) -> NoVerdictError:
    return NoVerdictError(reading.cause.verdict, f"the all-reduce failed {where}: {reading.cause}")


def best_gbs(readings: Sequence[Reading]) -> float | None:
    """None if the link never finished, or ever gave wrong values."""
    finished = [reading for reading in readings if not isinstance(reading, Broken)]
    if not finished or any(reading.wrong_on for reading in finished):
        return None
    return max(reading.busbw_gbs for reading in finished)


def grade(
    readings: Mapping[Link, Sequence[Reading]],
    probes: Mapping[str, Probe],
    settings: NcclSettings,
    least: Mapping[str, float],
    over_nvlink: Collection[Link],
) -> tuple[pairs.Trials, dict[Link, float], dict[Link, Limit]]:
    """Each try's outcome, the rate that was expected of each link, and its peers' floor."""
    kind = {node: (probe.device, ranks_on(probe, settings)) for node, probe in probes.items()}
    alike: dict[tuple[frozenset[tuple[str, int]], bool], list[Link]] = defaultdict(list)
    for pair in readings:
        alike[frozenset((kind[pair[0]], kind[pair[1]])), pair in over_nvlink].append(pair)
    trials, expected_gbs = {}, {}
    floors: dict[Link, Limit] = {}
    for links in alike.values():
        usual = _usual_gbs({pair: best_gbs(readings[pair]) or 0.0 for pair in links})
        on_cpu = not probes[links[0][0]].cuda_devices
        share = 1 - max(settings.tolerance, CPU_TOLERANCE if on_cpu else 0)
        beside_peers = Limit.share_of(share, usual, "peers", "the median of nodes' best pairs")
        floors |= dict.fromkeys(links, beside_peers)
        for pair in links:
            allowed = min(least[pair[0]], least[pair[1]])
            floor = max(beside_peers.amount, allowed)
            trials[pair] = [_outcome(one, floor) for one in readings[pair]]
            expected_gbs[pair] = max(usual, allowed)
    return trials, expected_gbs, floors


def _usual_gbs(rates: Mapping[Link, float]) -> float:
    """The median of each node's best rate.

    A median of pairs fails: one bad node of 3 is in most.
    """
    best: dict[str, float] = defaultdict(float)
    for pair, rate in rates.items():
        for node in pair:
            best[node] = max(best[node], rate)
    return statistics.median_high([rate for rate in best.values() if rate] or [0.0])


def _outcome(reading: Reading, floor_gbs: float) -> PairOutcome:
    if isinstance(reading, Broken):
        return PairOutcome.BROKEN
    if reading.wrong_on:
        return PairOutcome.WRONG
    return PairOutcome.SLOW if reading.busbw_gbs < floor_gbs else PairOutcome.GOOD
