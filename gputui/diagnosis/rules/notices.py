"""Notices: findings about a rack or the whole fleet, shown once and not on each node."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gputui.core import hostlist
from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.text import counted
from gputui.diagnosis.latch import Verdicts
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule, Threshold
from gputui.diagnosis.rules import heat
from gputui.diagnosis.thermal import MAX_POWER_RATIO, NOMINAL_INLET_C, most_of
from gputui.diagnosis.trend import HARDER_WORK, Snapshot
from gputui.diagnosis.window import Floats
from gputui.node.wire import GpuMetric, ThrottleReason

#: For 10 s, on three quarters of a rack's busy nodes (and at least 3), half of the GPUs are
#: throttled or the node is warmer than its GPU model runs at that power. The rack's heat warnings
#: then become info, except on a GPU that is 10 °C above the rack's upper quartile and works no
#: harder.
HOT_RACK = Rule(
    "hot-rack",
    Severity.WARNING,
    Component.COOLING,
    "Do not drain its nodes one by one. Have the rack's cooling checked.",
    remedy=Remedy.TELL_SITE,
    # Healthy inlets lie anywhere from 18 to 27 °C.
    threshold=Threshold(10, "°C above other nodes of its GPU model"),
)
#: On some nodes, this user may not read the kernel log.
NO_KERNEL_LOG = Rule(
    "no-kernel-log",
    Severity.INFO,
    Component.CONNECTION,
    "Counters and NVML's Xids still arrive. For the rest, join the nodes' group systemd-journal.",
    remedy=Remedy.TELL_SITE,
)
#: On some nodes, neither the kernel log nor NVML's events can be read.
NO_XIDS = Rule(
    "no-xids",
    Severity.WARNING,
    Component.CONNECTION,
    "Neither NVML nor the kernel log gives them. Join the group systemd-journal on the nodes.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)
#: Some nodes have no InfiniBand adapter.
NO_INFINIBAND = Rule("no-infiniband", Severity.INFO, Component.NIC, remedy=Remedy.NONE)
#: Some nodes' host keys are waiting to be trusted.
UNKNOWN_KEYS = Rule(
    "unknown-host-keys",
    Severity.WARNING,
    Component.CONNECTION,
    "Check the fingerprints and accept them: `t` here, or `gputui trust`.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)
#: A job with the timing hook has stopped making progress, but has not ended.
JOB_HUNG = Rule("job-hung", Severity.CRITICAL, Component.SOFTWARE, remedy=Remedy.TELL_OWNER)
#: The scheduler does not answer.
SCHEDULER_DOWN = Rule(
    "scheduler-down", Severity.WARNING, Component.CONNECTION, blind=True, remedy=Remedy.TELL_SITE
)
#: Slurm's commands are installed here, but not configured.
NO_SCHEDULER = Rule("no-scheduler", Severity.INFO, Component.CONNECTION, remedy=Remedy.TELL_SITE)
#: The database cannot be written. What gputui sees is kept in memory and written later.
STORE_FAILING = Rule(
    "store-failing", Severity.WARNING, Component.CONNECTION, blind=True, remedy=Remedy.TELL_SITE
)
#: A recorder's socket is there, but this gputui cannot mirror it, and runs agents of its own.
NOT_ATTACHED = Rule("not-attached", Severity.INFO, Component.CONNECTION, remedy=Remedy.NONE)
#: This host cannot keep up, so nodes are sampled less often.
SAMPLING_SLOWED = Rule(
    "sampling-slowed",
    Severity.WARNING,
    Component.CONNECTION,
    "Problems take longer to show. Watch fewer nodes with -w, or free this host's cores.",
    remedy=Remedy.TELL_SITE,
)
#: Automation met more faults than it may act on, and has stopped.
BREAKER_TRIPPED = Rule(
    "breaker-tripped",
    Severity.CRITICAL,
    Component.SOFTWARE,
    "No more nodes are drained unattended. Find the cause, then run `gputui auto reset`.",
    remedy=Remedy.TELL_SITE,
)
#: A plug-in's rules did not load, or raised an error.
RULE_FAILING = Rule(
    "rule-failing",
    Severity.WARNING,
    Component.SOFTWARE,
    "Fix or uninstall that plug-in. The other rules still run.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)

_LACKING = {
    UNKNOWN_KEYS: "unknown host key",
    NO_XIDS: "Xids cannot be read",
    NO_KERNEL_LOG: "kernel log unreadable",
    NO_INFINIBAND: "no InfiniBand",
}

HOT_RACK_AFTER_S = 10
_MIN_RACK_NODES = 3
_RACK_SHARE = 0.75
_OWN_PROBLEM_C = 10
# The back row of a chassis is hotter by design, so a rack's heat is that of its upper quartile.
_BACK_ROW_QUANTILE = 0.75
# If a GPU throttles while its core is cooler than this, the rack's air is not the cause.
_NEAR_LIMIT_C = 80
_HEAT = GpuMetric.TEMPERATURE_C, GpuMetric.MEMORY_TEMPERATURE_C


def judge_racks(
    fleet: Snapshot, warmer_c: Floats, rack_of: NDArray[np.intp], racks: int
) -> Verdicts:
    """A rack is hot when most of its busy nodes are. `rack_of` is -1 for none."""
    throttled = fleet.throttled_by(ThrottleReason.THERMAL | ThrottleReason.HARDWARE_THERMAL)
    mostly_throttled = most_of(throttled, fleet.busy | throttled)
    counted_nodes = (mostly_throttled | ~np.isnan(warmer_c)) & (rack_of >= 0)
    too_warm = warmer_c >= fleet.settings.threshold(HOT_RACK)
    hot_nodes = counted_nodes & (mostly_throttled | too_warm)
    judged = np.bincount(rack_of[counted_nodes], minlength=racks)
    hot = np.bincount(rack_of[hot_nodes], minlength=racks)
    return Verdicts(
        (hot >= _MIN_RACK_NODES) & (hot >= _RACK_SHARE * judged), judged >= _MIN_RACK_NODES
    )


def hot_rack_finding(warmer_c: Floats, rack: str, members: Sequence[Node], since: float) -> Finding:
    above = _quantile(warmer_c[[node.index for node in members]], 0.5)
    how = f"{above:.0f} °C above its peers" if above >= 1 else "most of its GPUs are throttled"
    nodes = hostlist.compress(node.name for node in members)
    return HOT_RACK.finding(f"rack {rack} runs hot: {how}", since, nodes, device=rack)


def blamed_on_rack(
    finding: Finding, node: Node, members: Sequence[Node], fleet: Snapshot
) -> Finding:
    """Lowers a heat warning to info if the GPU's whole rack is about as hot."""
    if finding.component is not Component.COOLING or finding.severity is not Severity.WARNING:
        return finding

    def own_and_racks(metric: GpuMetric) -> tuple[float, float]:
        own = float(fleet[metric][node.index, finding.gpu])
        return own, _quantile(
            fleet[metric][[member.index for member in members]], _BACK_ROW_QUANTILE
        )

    if any(own_c >= racks_c + _OWN_PROBLEM_C for own_c, racks_c in map(own_and_racks, _HEAT)):
        own_w, racks_w = own_and_racks(GpuMetric.POWER_W)
        if not own_w > HARDER_WORK * racks_w:
            return finding
    action = f"Do not drain: all of rack {node.rack} is hot. Have the rack's cooling checked."
    return finding.but(severity=Severity.INFO, remedy=Remedy.TELL_SITE, action=action)


def without_drain_in_warm_rack(
    finding: Finding, node: Node, members: Sequence[Node], fleet: Snapshot
) -> Finding:
    """No drain for throttling, if the rack's other nodes would be about as hot at that power.

    A rack's first GPUs throttle before `hot-rack` fires. It may never fire, if the racks that
    this one is compared with are as hot, or idle.
    """
    if finding.rule != heat.THERMAL.id or not finding.advises_drain:
        return finding
    own = node.index, finding.gpu
    others = [member.index for member in members if member is not node and member.live]
    if len(others) + 1 < _MIN_RACK_NODES or fleet[GpuMetric.TEMPERATURE_C][own] < _NEAR_LIMIT_C:
        return finding
    recent_w = fleet.load.recent_w
    more_work = np.fmax(1, recent_w[own] / np.fmax(1, recent_w[others])).clip(max=MAX_POWER_RATIO)

    def above_rack_c(metric: GpuMetric) -> float:
        rise_c = _quantile(
            (fleet[metric][others] - NOMINAL_INLET_C) * more_work, _BACK_ROW_QUANTILE
        )
        return float(fleet[metric][own]) - NOMINAL_INLET_C - rise_c

    core_c, memory_c = map(above_rack_c, _HEAT)
    if not np.fmax(core_c, memory_c) < _OWN_PROBLEM_C:
        return finding
    action = f"Do not drain yet: rack {node.rack} is nearly as hot. Have its cooling checked."
    return finding.but(remedy=Remedy.TELL_SITE, action=action)


def _quantile(values: Floats, share: float) -> float:
    ordered = np.sort(values[~np.isnan(values)])
    return float(ordered[int(share * len(ordered))]) if len(ordered) else math.nan


def source_notices(nodes: Sequence[Node], now: float) -> Iterator[Finding]:
    lacking: dict[Rule, list[Node]] = {rule: [] for rule in _LACKING}
    for node in nodes:
        if node.problem and node.problem.offer:
            lacking[UNKNOWN_KEYS].append(node)
        if not (node.live and node.inventory and node.health):
            continue
        if node.inventory.kernel_log is None:
            has_xids = all(gpu.reports_xids for gpu in node.health.gpus)
            lacking[NO_KERNEL_LOG if has_xids else NO_XIDS].append(node)
        if node.health.ports == ():
            lacking[NO_INFINIBAND].append(node)
    for rule, those in lacking.items():
        if those:
            notice = rule.finding(f"{_LACKING[rule]} on {counted(len(those), 'node')}", now)
            yield _advised_for(those, notice)


def _advised_for(nodes: Sequence[Node], notice: Finding) -> Finding:
    vendors = {node.vendor.title: node.vendor for node in nodes}
    actions = {title: vendor.applied([notice])[0].action for title, vendor in vendors.items()}
    if len(distinct := set(actions.values())) == 1:
        return notice.but(action=distinct.pop())
    return notice.but(action=" ".join(f"{title}: {actions[title]}" for title in sorted(actions)))


# Released names.
doubted_by_rack = without_drain_in_warm_rack
