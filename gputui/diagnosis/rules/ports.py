"""RDMA ports. An uncabled one is always down, so each is compared with its peers and its past."""

from collections.abc import Iterator

from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.telemetry import Port
from gputui.diagnosis.node import Node
from gputui.diagnosis.peer_builds import Build
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rule_set import RuleSet

#: An RDMA port is down, though it was active earlier or is active on the node's peers.
DOWN = Rule(
    "port-down",
    Severity.CRITICAL,
    Component.CABLE,
    "Drain it, and check the cable and its optics.",
    remedy=Remedy.REPAIR,
)
#: An RDMA port that should be active is not, though its cable is up. The subnet manager is at
#: fault.
UNMANAGED = Rule(
    "port-unmanaged",
    Severity.WARNING,
    Component.NIC,
    "Do not drain: the cable is up. Check the subnet manager.",
    remedy=Remedy.TELL_SITE,
)
#: An RDMA port runs at a lower rate than on the node's peers, or than it did earlier.
SLOW = Rule(
    "port-slow",
    Severity.WARNING,
    Component.CABLE,
    "Drain it, and reseat or replace the cable.",
    remedy=Remedy.REPAIR,
)
#: A port's error counter is stuck at its maximum.
SATURATED = Rule(
    "port-counter-saturated",
    Severity.INFO,
    Component.CABLE,
    "Clear it with `perfquery -R`, so that new errors show.",
    remedy=Remedy.TELL_SITE,
)
#: Reading an adapter's counters has blocked for 30 s.
ADAPTER_HUNG = Rule(
    "adapter-hung",
    Severity.CRITICAL,
    Component.NIC,
    "Drain it, then `gputui reboot`.",
    remedy=Remedy.REBOOT,
)

_COUNTER_MAXIMA = {
    "link_downed": 255,
    "link_error_recovery": 255,
    "local_link_integrity_errors": 15,
    "port_rcv_errors": 65535,
    "symbol_error": 65535,
}


def port_findings(node: Node, norm: Build, now: float) -> Iterator[Finding]:
    """`norm` is how the node's peers are built."""
    if node.health is None:
        return
    if node.health.adapter_hung:
        yield ADAPTER_HUNG.finding("an InfiniBand adapter does not answer", now)
    if node.health.ports is None:
        return
    ports = {port.name: port for port in node.health.ports}
    active = {name for name, port in ports.items() if port.state == "active"}
    best = node.ports_at_best
    # A hypervisor takes a virtual function away to service its host, and a pod takes one to use it.
    detached = {name for name, port in best.items() if port.detachable and name not in ports}
    expected = dict.fromkeys(node.ports_seen_active - detached, "it was active earlier")
    fixed = [name for name in active if not ports[name].detachable]
    # As many ports under other names, or half as many ports, mean another kind of node.
    if norm.active_ports and len(fixed) < len(norm.active_ports):
        names = norm.active_ports if 2 * len(ports) > len(norm.active_ports) else frozenset(ports)
        expected |= dict.fromkeys(names & norm.active_ports, "it is active on this node's peers")
    for name in sorted(expected.keys() - active):
        gone = Port(name, "gone", link_layer=best[name].link_layer if name in best else None)
        yield _inactive(ports.get(name, gone), expected[name], now)
    usual_rates = dict(norm.port_rates or ())
    for name in sorted(active):
        yield from _degraded(ports[name], usual_rates.get(name), best.get(name), now)


def _inactive(port: Port, why_expected: str, now: float) -> Finding:
    unmanaged = port.physical_state == "LinkUp" and port.state in ("init", "armed")
    summary = f"{port.title} is {'up but not active' if unmanaged else port.state or 'down'}"
    evidence = [
        why_expected,
        *([f"physical state {port.physical_state}"] if port.physical_state else []),
    ]
    return (UNMANAGED if unmanaged else DOWN).finding(summary, now, *evidence, device=port.name)


def _degraded(
    port: Port, usual_gbps: float | None, best: Port | None, now: float
) -> Iterator[Finding]:
    source, full = ("peers", usual_gbps) if usual_gbps else ("earlier", best and best.rate_gbps)
    if port.rate_gbps and full and port.rate_gbps < full:
        summary = f"{port.title} runs at {port.rate_gbps:g} Gb/s, {source} {full:g}"
        yield SLOW.finding(summary, now, device=port.name)
    if stuck := [name for name, count in port.errors.items() if count == _COUNTER_MAXIMA.get(name)]:
        summary = f"{port.title}: {', '.join(stuck)} saturated, so growth cannot be seen"
        yield SATURATED.finding(summary, now, device=port.name)


RULES = RuleSet(port_findings, order=70)
