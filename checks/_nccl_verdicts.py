"""Each node's verdict from the pairs and the full set."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gputui.burnin.check import Limit, PeerRule
from gputui.burnin.pairs import Link, PairOutcome, other_end, outcome_of
from gputui.core import hostlist
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict
from gputui.core.model import Component
from gputui.core.text import counted, figure

from ._allreduce import Broken, Reading
from ._nccl_survey import CPU_TOLERANCE, PairRounds, best_gbs, crash_cause

# On a retry no two spares meet, so only their earlier results can show that a node is still slow.
# These are no stricter than the rounds are, so they never judge a reading that was not repeated.
_BY_NCCL = PeerRule("pair_busbw_gbs", "GB/s in pairs", Component.NIC, 0.2)
_BY_GLOO = PeerRule("gloo_pair_busbw_gbs", "GB/s in pairs", Component.NIC, CPU_TOLERANCE)
_BY_NVLINK = PeerRule("nvlink_pair_busbw_gbs", "GB/s in pairs over NVLink", Component.NVLINK, 0.2)
PAIR_RULES = (_BY_NCCL, _BY_GLOO, _BY_NVLINK)

# Many nodes cross more switches than two do, and wait for the slowest.
_FULL_SET_SHARE = 0.5


def after_pairs(results: Sequence[CheckResult], survey: PairRounds) -> list[CheckResult]:
    links: dict[str, list[Link]] = defaultdict(list)
    for pair in survey.readings:
        for node in pair:
            links[node].append(pair)
    doubtful = set(survey.blame.doubtful)
    return [_of_node(result, links[result.node], doubtful, survey) for result in results]


def _of_node(
    result: CheckResult, links: Sequence[Link], doubtful: set[Link], survey: PairRounds
) -> CheckResult:
    node, blame = result.node, survey.blame
    if node in blame.culprits:
        result = result.judged_by(*survey.thresholds(node, blame.culprits[node]))
        return _culprit(_rated(result, links, survey), blame.culprits[node], survey)
    if node in survey.absent:
        return result.but(verdict=survey.absent[node].verdict, summary=str(survey.absent[node]))
    if node not in blame.cleared:
        bad = [pair for pair in links if pair in blame.bad]
        return _undecided(result.judged_by(*survey.thresholds(node, bad)), bad, survey)
    good = [pair for pair in links if outcome_of(survey.trials[pair]) is PairOutcome.GOOD]
    result = _rated(result, good, survey)
    # Results with a partner that has its own problem do not count against it.
    links = [p for p in links if blame.cleared.issuperset(p) and survey.absent.keys().isdisjoint(p)]
    result = result.judged_by(*survey.thresholds(node, links or good))
    if bad := [pair for pair in links if pair in blame.bad]:
        return _bad_links(result, bad, survey)
    if unsettled := [pair for pair in links if pair in doubtful]:
        doubt = f"it did badly with {_partners(node, unsettled)}, and the retries ran out"
        return result.but(verdict=CheckVerdict.INCOMPLETE, summary=doubt)
    return _did_well(result, good, survey)


def _did_well(result: CheckResult, good: Sequence[Link], survey: PairRounds) -> CheckResult:
    metric, floor = _pair_metric(result), survey.floor_gbs[result.node]
    over_nvlink = sum(pair in survey.over_nvlink for pair in good)
    if over_ports := len(good) - over_nvlink:
        rate = (
            f"{figure(result.metrics[metric])} GB/s with {counted(over_ports, 'partner')} (torch)"
        )
        result = also(result, rate if floor else f"{rate}, with no floor")
        result = result.but(floors=result.floors | ({metric: floor} if floor else {}))
    if over_nvlink:
        rate = f"{figure(result.metrics[_BY_NVLINK.metric])} GB/s over NVLink"
        untested = "" if over_ports else ", so its ports are untested"
        result = also(result, f"{rate} with {counted(over_nvlink, 'partner')}{untested}")
    return result


def _culprit(result: CheckResult, evidence: Sequence[Link], survey: PairRounds) -> CheckResult:
    if outcome_of(survey.trials[evidence[0]]) is PairOutcome.BROKEN:
        return _crashed(result, evidence, survey)
    summary = f"{_symptom(result.node, evidence, survey)}, which do well with others"
    part = Component.NVLINK if survey.over_nvlink.issuperset(evidence) else Component.NIC
    return result.failing(BlamedPart(part, summary))


def _bad_links(result: CheckResult, bad: Sequence[Link], survey: PairRounds) -> CheckResult:
    faults = [
        BlamedPart(
            Component.CABLE,
            f"{_symptom(result.node, [pair], survey)}; both do well with others, so it is the link",
            device=other_end(pair, result.node),
        )
        for pair in bad
        if survey.blame.bad[pair] is not PairOutcome.BROKEN
    ]
    return result.failing(*faults) if faults else _crashed(result, bad, survey)


def _undecided(result: CheckResult, bad: Sequence[Link], survey: PairRounds) -> CheckResult:
    """For a node that did well with no partner, but had too few good partners to be blamed."""
    if not bad:
        return result.but(
            verdict=CheckVerdict.INCOMPLETE,
            summary="no healthy partner was left to test its network with",
        )
    measured = [pair for pair in bad if survey.blame.bad[pair] is not PairOutcome.BROKEN]
    if not measured:
        return _crashed(result, bad, survey)
    symptom = _symptom(result.node, measured, survey)
    wrong = any(survey.blame.bad[pair] is PairOutcome.WRONG for pair in measured)
    if not wrong and not survey.blame.cleared and len(survey.trials) > 1:
        advice = "no pair does better, so look at the switches and NCCL's settings"
        return result.but(verdict=CheckVerdict.INCOMPLETE, summary=f"{symptom}; {advice}")
    advice = "cannot tell which end or the link is to blame: test it with two good nodes"
    return result.failing(BlamedPart(Component.NIC, f"{symptom}; {advice}"))


def _crashed(result: CheckResult, links: Sequence[Link], survey: PairRounds) -> CheckResult:
    reading = next(one for one in survey.readings[links[0]] if isinstance(one, Broken))
    cause = crash_cause(reading, f"with {_partners(result.node, links)}")
    return result.but(verdict=cause.verdict, summary=str(cause))


def _symptom(node: str, links: Sequence[Link], survey: PairRounds) -> str:
    if wrong := [pair for pair in links if PairOutcome.WRONG in survey.trials[pair]]:
        return f"wrong values in the all-reduce with {_partners(node, wrong)}"
    rate = statistics.median(_rates(links, survey))
    expected = figure(survey.expected_gbs[links[0]])
    return f"{figure(rate)} GB/s, not {expected}, with {_partners(node, links)}"


def _partners(node: str, links: Sequence[Link]) -> str:
    if len(links) > 4:
        return counted(len(links), "partner")
    return hostlist.compress(other_end(pair, node) for pair in links)


def _rates(links: Iterable[Link], survey: PairRounds) -> list[float]:
    return [rate for pair in links if (rate := best_gbs(survey.readings[pair])) is not None]


def _rated(result: CheckResult, links: Sequence[Link], survey: PairRounds) -> CheckResult:
    by_metric = {
        _pair_metric(result): _rates((p for p in links if p not in survey.over_nvlink), survey),
        _BY_NVLINK.metric: _rates((p for p in links if p in survey.over_nvlink), survey),
    }
    medians = {metric: statistics.median(rates) for metric, rates in by_metric.items() if rates}
    return result.but(metrics=result.metrics | medians)


def _pair_metric(result: CheckResult) -> str:
    return (_BY_GLOO if result.device == "cpu" else _BY_NCCL).metric


def also(result: CheckResult, finding: str) -> CheckResult:
    return result.but(summary="; ".join(filter(None, (result.summary, finding))))


def full_set_floor_gbs(results: Sequence[CheckResult]) -> float:
    """The full set's minimum rate. On CPU there is none: more ranks only share the same cores."""
    if any(result.device == "cpu" for result in results):
        return 0.0
    rates = (result.metrics.get(rule.metric) for result in results for rule in PAIR_RULES)
    return _FULL_SET_SHARE * min(filter(None, rates), default=0.0)


def after_full_set(
    result: CheckResult, reading: Reading, size: int, floor_gbs: float
) -> CheckResult:
    """Every node here did well in pairs, so a failure now can seldom be traced to one node."""
    where = f"across all {size} nodes"
    if isinstance(reading, Broken):
        cause = crash_cause(reading, where)
        return result.but(verdict=cause.verdict, summary=str(cause))
    result = result.but(metrics=result.metrics | {"full_set_busbw_gbs": reading.busbw_gbs})
    if floor_gbs:
        usual_gbs = floor_gbs / _FULL_SET_SHARE
        least = Limit.share_of(_FULL_SET_SHARE, usual_gbs, "peers", "the slowest node in pairs")
        result = result.judged_by(least.floor("full_set_busbw_gbs", reading.busbw_gbs))
    rate = f"{figure(reading.busbw_gbs)} GB/s {where} (torch)"
    if result.node in reading.wrong_on and len(reading.wrong_on) == 1:
        return result.failing(BlamedPart(Component.NIC, f"it alone received wrong values {where}"))
    if len(reading.wrong_on) > 1:
        doubt = f"wrong values {where}, but in no pair: run it on each half to find the culprit"
        return result.but(verdict=CheckVerdict.INCOMPLETE, summary=doubt)
    if reading.busbw_gbs < floor_gbs:
        doubt = f"only {rate}, though pairs do well: look at the links between switches"
        return result.but(verdict=CheckVerdict.INCOMPLETE, summary=doubt)
    return also(result, rate)
