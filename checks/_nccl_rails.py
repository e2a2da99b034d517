"""Finds one idle or slow port among several, which can hide within a pair's tolerance."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from gputui.burnin.check import Lab
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict
from gputui.core.model import Component
from gputui.core.text import counted

from ._allreduce import LARGE_MB, NcclSettings, ranks_on
from ._nccl_paths import fabric_ports
from ._nccl_survey import PairRounds
from ._nccl_verdicts import after_pairs, also

# TCP never reaches this share of the ports' rate, so above it the counters must be wrong.
_TCP_SHARE = 0.5


def after_counters(
    results: Sequence[CheckResult], survey: PairRounds, lab: Lab, settings: NcclSettings
) -> list[CheckResult]:
    """Fails nodes with idle ports.

    Ports are counted, since similar nodes may name them differently.
    """
    if settings.size_mb < LARGE_MB:
        return list(results)
    carrying = survey.carrying()
    alike: dict[tuple[str, int], dict[str, frozenset[str]]] = defaultdict(dict)
    for node, ports in carrying.items():
        alike[lab.probes[node].device, ranks_on(lab.probes[node], settings)][node] = ports
    faults = {
        node: fault for group in alike.values() for node, fault in _idle(group, survey).items()
    }
    return [
        result.but(faults=()).failing(faults[result.node], *result.faults)
        if result.node in faults
        else _over_tcp(result, lab, settings)
        if carrying.get(result.node) == frozenset()
        else result
        for result in results
    ]


def _idle(carrying: Mapping[str, frozenset[str]], survey: PairRounds) -> dict[str, BlamedPart]:
    """A node may use fewer ports as its partner does, so blame needs a partner that uses all."""
    usual = statistics.median_low(map(len, carrying.values()))
    whole = {node for node, ports in carrying.items() if len(ports) >= usual}
    tested = {node for pair in survey.network_links() if whole & {*pair} for node in pair}
    names = Counter(name for node in whole for name in carrying[node])
    faults = {}
    for node in (tested & carrying.keys()) - whole:
        ports = carrying[node]
        unused = sorted(
            n for n, count in names.items() if count * 2 > len(whole) and n not in ports
        )
        summary = f"{counted(len(ports), 'port')} carried the all-reduce, and on its peers {usual}"
        if len(unused) == usual - len(ports):
            summary += f": {', '.join(unused)} did not"
        port = unused[0] if len(unused) == 1 else None
        faults[node] = BlamedPart(Component.NIC, summary, device=port)
    return faults


def _over_tcp(result: CheckResult, lab: Lab, settings: NcclSettings) -> CheckResult:
    """Marks a pass as incomplete if no port carried anything.

    Ethernet ports may be meant for TCP.
    """
    ports = [p for p in fabric_ports(lab.probes[result.node]) if p.link_layer != "Ethernet"]
    line_gbs = sum(port.rate_gbps or 0.0 for port in ports) / 8
    rate_gbs = result.metrics.get("pair_busbw_gbs")
    if (
        result.verdict is not CheckVerdict.PASS
        or settings.min_pair_gbs is not None
        or rate_gbs is None
    ):
        return result
    if rate_gbs >= _TCP_SHARE * line_gbs:
        return result
    used_tcp = f"{lab.probes[result.node].vendor.collectives} used TCP"
    doubt = f"no port carried the all-reduce, so {used_tcp}: look at its settings and plug-in"
    return also(result, doubt).but(verdict=CheckVerdict.INCOMPLETE)


async def each_rail_alone(
    lab: Lab, settings: NcclSettings, results: Sequence[CheckResult], survey: PairRounds
) -> list[CheckResult]:
    """Tests one port at a time, among nodes whose carrying ports have the same names."""
    by_node = {result.node: result for result in results}
    groups: dict[frozenset[str], list[str]] = defaultdict(list)
    for node, ports in survey.carrying().items():
        is_spare = node in lab.spares and node in survey.blame.cleared
        # NCCL_IB_HCA does not choose among EFA devices.
        on_efa = any(p.link_layer == "EFA" for p in fabric_ports(lab.probes[node]))
        if (node in by_node or is_spare) and len(ports) > 1 and not on_efa:
            groups[ports].append(node)
    for number, (ports, members) in enumerate(groups.items()):
        spares = [node for node in members if node not in by_node]
        nodes = [node for node in by_node if node in members]
        for place, port in enumerate(sorted(ports)):
            if not nodes or len(nodes) + len(spares) < 2:
                break
            rail = PairRounds(
                lab,
                settings.model_copy(update={"rounds": 1, "min_pair_gbs": _rail_floor(settings)}),
                nodes,
                spares=spares,
                inside_gbs=survey.inside_gbs,
                port=port,
                prefix=f"rail{number}.{place}-",
            )
            await rail.run()
            for found in after_pairs([by_node[node] for node in nodes], rail):
                by_node[found.node] = by_node[found.node].but(thresholds=found.thresholds)
                if found.verdict is not CheckVerdict.PASS:
                    by_node[found.node] = _on_rail(by_node[found.node], found, port)
                    nodes.remove(found.node)
        else:
            by_node |= {n: also(by_node[n], f"{len(ports)} rails pass on their own") for n in nodes}
    return list(by_node.values())


def _rail_floor(settings: NcclSettings) -> float | None:
    """No floor for one rail if the site sets its own, which is for all rails together."""
    return None if settings.min_pair_gbs is None else 0.0


def _on_rail(result: CheckResult, found: CheckResult, port: str) -> CheckResult:
    where = f"over {port} alone"
    faults = [BlamedPart(f.component, f"{where}: {f.summary}", device=port) for f in found.faults]
    return result.but(verdict=found.verdict, summary=f"{where}: {found.summary}").failing(*faults)
