"""All-reduce inside each node, across every pair, and across the full set."""

import asyncio
from collections.abc import Iterator, Sequence

from gputui.burnin.check import Check, Lab, Obstacle, Setup
from gputui.burnin.judging import against_peers
from gputui.core.check_results import CheckResult, CheckVerdict

from . import _nccl_inside
from ._allreduce import Broken, NcclSettings, all_reduce, ranks_on
from ._nccl_rails import after_counters, each_rail_alone
from ._nccl_survey import PairRounds, most_rounds
from ._nccl_verdicts import PAIR_RULES, after_full_set, after_pairs, full_set_floor_gbs

_NO_PARTNER = "no partner is left to test its network with: start a run with two healthy nodes"
_JOB_S = 25
_FULL_SET_TRIES = 3
_USUAL_RAILS = 8
_ONE_RANK = "one rank has nothing to all-reduce with: name more nodes, or on CPU set ranks=2"


async def run(lab: Lab, settings: NcclSettings) -> list[CheckResult]:
    results = await _inside(lab, settings)
    if len(lab.nodes) + len(lab.spares) == 1:
        return [_alone(results[0], lab.run_size)]
    # A node that is slow inside would be slow in every pair, and its network be blamed for it.
    inside_gbs = {result.node: _nccl_inside.inside_gbs(result) for result in _passed(results)}
    survey = PairRounds(lab, settings, list(inside_gbs), spares=lab.spares, inside_gbs=inside_gbs)
    await survey.run()
    paired = after_pairs(_passed(results), survey)
    results = _updated(results, after_counters(paired, survey, lab, settings))
    if settings.rails:
        results = _updated(results, await each_rail_alone(lab, settings, _passed(results), survey))
    spares = [node for node in survey.present(lab.spares) if node in survey.blame.cleared]
    return _updated(results, await _full_set(lab, settings, _passed(results), spares))


async def _inside(lab: Lab, settings: NcclSettings) -> list[CheckResult]:
    tested = await asyncio.gather(
        *(
            _nccl_inside.inside(lab, settings, node, f"inside{place}")
            for place, node in enumerate(lab.nodes)
            if ranks_on(lab.probes[node], settings) > 1
        )
    )
    untested = [
        CheckResult(
            node=node, verdict=CheckVerdict.PASS, summary="", device=lab.probes[node].device
        )
        for node in lab.nodes
    ]
    return _updated(untested, against_peers(tested, (), _nccl_inside.PEER_RULES))


def _alone(result: CheckResult, run_size: int) -> CheckResult:
    if result.verdict is not CheckVerdict.PASS:
        return result
    if run_size > 1:
        return result.but(verdict=CheckVerdict.INCOMPLETE, summary=_NO_PARTNER)
    if result.metrics:
        return result.but(summary=f"{result.summary}; no other node to pair it with")
    return result.but(verdict=CheckVerdict.INCOMPLETE, summary=_ONE_RANK)


def _obstacles(setup: Setup, settings: NcclSettings) -> Iterator[Obstacle]:
    nodes = list(setup.probes)
    several = [node for node in nodes if ranks_on(setup.probes[node], settings) > 1]
    if len(nodes) == 1 and setup.run_size > 1:
        yield Obstacle(nodes, _NO_PARTNER)
    elif len(nodes) == 1 and not several:
        yield Obstacle(nodes, _ONE_RANK)
    elif len(nodes) == 1:
        yield Obstacle(nodes, "its network is not tested, with no other node to pair", stops=False)
    for node in several:
        probe = setup.probes[node]
        if probe.cuda_devices and "all_reduce_perf" not in probe.programs:
            tests = f"{_nccl_inside.tests_of(probe)} (all_reduce_perf)"
            cause = f"{tests} is not on the checks' PATH, so torch measures instead"
            yield Obstacle([node], cause, stops=False)


async def _full_set(
    lab: Lab, settings: NcclSettings, results: Sequence[CheckResult], spares: Sequence[str]
) -> list[CheckResult]:
    nodes = [*(result.node for result in results), *spares]
    dropped: list[CheckResult] = []
    for attempt in range(1, _FULL_SET_TRIES + 1):
        if not results or len(nodes) < 3:  # two nodes have met as a pair
            break
        reading = await all_reduce(lab, settings, f"all{attempt}", nodes)
        floor_gbs = full_set_floor_gbs(results)
        judged = [after_full_set(result, reading, len(nodes), floor_gbs) for result in results]
        if isinstance(reading, Broken):
            dropped += [result for result in judged if result.node in reading.absent]
            results = [result for result in results if result.node not in reading.absent]
            nodes = [node for node in nodes if node not in reading.absent]
        settled = not isinstance(reading, Broken) and (
            reading.wrong_on or reading.busbw_gbs >= floor_gbs
        )
        if settled or attempt == _FULL_SET_TRIES:
            return [*dropped, *judged]
    return dropped


def _passed(results: Sequence[CheckResult]) -> list[CheckResult]:
    return [result for result in results if result.verdict is CheckVerdict.PASS]


def _updated(results: Sequence[CheckResult], newer: Sequence[CheckResult]) -> list[CheckResult]:
    by_node = {result.node: result for result in newer}
    return [by_node.get(result.node, result) for result in results]


def _expected_s(settings: NcclSettings, nodes: int) -> float:
    rounds = nodes - 1 + nodes % 2 if nodes > 1 else 0
    rails = _USUAL_RAILS if settings.rails and nodes > 1 else 0
    return _JOB_S * (1 + rails + min(rounds, most_rounds(settings, nodes) or rounds) + (nodes > 2))


CHECK = Check(
    name="nccl",
    summary="All-reduce is right and fast inside each node, across every pair and across all",
    settings=NcclSettings,
    run=run,
    expected_s=_expected_s,
    peer_rules=(*_nccl_inside.PEER_RULES, *PAIR_RULES),
    obstacles=_obstacles,
)
