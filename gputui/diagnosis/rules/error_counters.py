"""Error counters that have grown while we watched."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.text import counted, duration
from gputui.diagnosis.counters import Growth, Owner, subject_of
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule, Threshold
from gputui.diagnosis.rule_set import RuleSet

_WARNING, _CRITICAL = Severity.WARNING, Severity.CRITICAL
_WATCH = "Do not drain yet. Drain it if this goes on or the job slows."

#: A GPU has had a new uncorrectable ECC error in the last hour.
ECC_UNCORRECTED = Rule(
    "ecc-uncorrected", _CRITICAL, Component.HBM, remedy=Remedy.RESET, certain=True
)
#: A GPU has found a new uncorrectable error in memory that no program has read yet.
ECC_DEFERRED = Rule(
    "ecc-deferred",
    _WARNING,
    Component.HBM,
    "Do not drain yet: the driver retires that page. Drain it if more come.",
    remedy=Remedy.WATCH,
)
#: A GPU's count of corrected ECC errors grows fast.
ECC_CORRECTED = Rule(
    "ecc-corrected",
    _WARNING,
    Component.HBM,
    _WATCH,
    remedy=Remedy.WATCH,
    threshold=Threshold(1000, "errors in 10 minutes"),
)
#: A link has more replays in 10 minutes than PCIe allows it: 160, 310 or 620 at Gen4, 5 or 6 x16.
#: The threshold applies if the link's speed is unknown, or if the site sets it.
PCIE_REPLAYS = Rule(
    "pcie-replays",
    _WARNING,
    Component.PCIE,
    _WATCH,
    remedy=Remedy.WATCH,
    threshold=Threshold(100, "replays in 10 minutes"),
)
#: NVLink errors grow fast. One retraining in 10 minutes is enough, as is one uncorrected error on
#: NVLink 5.
NVLINK_ERRORS = Rule(
    "nvlink-errors",
    _WARNING,
    Component.NVLINK,
    _WATCH,
    remedy=Remedy.WATCH,
    threshold=Threshold(1000, "errors in 10 minutes"),
)
#: Corrected XGMI errors grow fast, or the kernel logs 1,000 at once.
XGMI_ERRORS = replace(NVLINK_ERRORS, id="xgmi-errors", component=Component.XGMI)
#: An XGMI link has had a new uncorrectable error in the last hour, or the kernel logs one.
XGMI_UNCORRECTED = Rule("xgmi-uncorrected", _CRITICAL, Component.XGMI, remedy=Remedy.REBOOT)
#: A port's symbol or receive errors grow fast, or it has 3 retrainings or 2 integrity errors in 10
#: minutes.
PORT_ERRORS = Rule(
    "port-errors",
    _WARNING,
    Component.CABLE,
    "Drain it, and clean or replace the cable and optics.",
    remedy=Remedy.REPAIR,
    threshold=Threshold(100, "symbol or receive errors in 10 minutes"),
)
#: A port's counter shows repeated link drops. Or the kernel logs 3 drops of an mlx5 link in an hour
#: or 5 in a day, not counting a boot's first 2 minutes; if three adapters drop together, the remedy
#: is `tell-site`.
PORT_FLAPPING = Rule(
    "port-flapping",
    _WARNING,
    Component.CABLE,
    "Drain it, and replace the cable or its optics.",
    remedy=Remedy.REPAIR,
    threshold=Threshold(2, "link drops in an hour"),
)
#: A RoCE or EFA port has many dropped or out-of-sequence packets, or 100 unanswered sends in 10
#: minutes.
PORT_RETRIES = Rule(
    "port-retries",
    _WARNING,
    Component.NIC,
    "Do not drain: a congested or lossy network does this. Have the switches checked.",
    remedy=Remedy.TELL_SITE,
    threshold=Threshold(1000, "dropped or out-of-sequence packets in 10 minutes"),
)
#: The host has had an uncorrectable RAM error in the last hour, or the kernel logs one.
RAM_UNCORRECTED = Rule(
    "ram-uncorrected",
    _CRITICAL,
    Component.RAM,
    "Drain it, and have the DIMM replaced.",
    remedy=Remedy.REPAIR,
    certain=True,
)
#: The host's count of corrected RAM errors grows fast.
RAM_CORRECTED = Rule(
    "ram-corrected",
    _WARNING,
    Component.RAM,
    _WATCH,
    remedy=Remedy.WATCH,
    threshold=Threshold(100, "errors in 10 minutes"),
)


class _Limit(NamedTuple):
    rule: Rule
    noun: str
    #: None is the rule's threshold.
    at_least: int | None = None
    within_s: int = 600


_LIMITS = {
    "ecc_uncorrected": _Limit(ECC_UNCORRECTED, "new uncorrectable ECC error", 1, 3600),
    "ecc_deferred": _Limit(ECC_DEFERRED, "new deferred ECC error", 1, 3600),
    "ecc_corrected": _Limit(ECC_CORRECTED, "corrected ECC error"),
    "pcie_replays": _Limit(PCIE_REPLAYS, "PCIe replay"),
    "gpu_link_recoveries": _Limit(NVLINK_ERRORS, "NVLink retraining", 1),
    # NVLink 5 corrects most errors silently, so it counts only those that got through.
    "gpu_link_uncorrected": _Limit(NVLINK_ERRORS, "uncorrected NVLink error", 1),
    "gpu_link_errors": _Limit(NVLINK_ERRORS, "NVLink error"),
    # One drop may be a switch's reboot, or a replug.
    "link_downed": _Limit(PORT_FLAPPING, "link drop", within_s=3600),
    "carrier_down_count": _Limit(PORT_FLAPPING, "link drop", within_s=3600),
    "local_ack_timeout_err": _Limit(PORT_RETRIES, "unanswered send", 100),
    "packet_seq_err": _Limit(PORT_RETRIES, "out-of-sequence packet"),
    "rx_drops": _Limit(PORT_RETRIES, "dropped packet"),
    "link_error_recovery": _Limit(PORT_ERRORS, "link retraining", 3),
    "local_link_integrity_errors": _Limit(PORT_ERRORS, "link integrity error", 2),
    "symbol_error": _Limit(PORT_ERRORS, "symbol error"),
    "port_rcv_errors": _Limit(PORT_ERRORS, "damaged packet"),
    "ram_uncorrected": _Limit(RAM_UNCORRECTED, "uncorrectable error", 1, 3600),
    "ram_corrected": _Limit(RAM_CORRECTED, "corrected error"),
}
#: By the kind of link between a node's GPUs.
_LIMITS_BY_LINK = {
    Component.NVLINK: _LIMITS,
    Component.XGMI: _LIMITS
    | {
        "gpu_link_uncorrected": _Limit(XGMI_UNCORRECTED, "uncorrectable XGMI error", 1, 3600),
        "gpu_link_errors": _Limit(XGMI_ERRORS, "corrected XGMI error"),
    },
}

# Gigatransfers a second on a lane, by PCIe generation. PCIe allows an error in 10^12 of them.
_LANE_RATES = (2.5, 5, 8, 16, 32, 64)


def limit_of(node: Node, counter: str, owner: Owner) -> tuple[int, int]:
    """The least growth that raises a finding, and within how many seconds."""
    rule, _, at_least, within_s = _LIMITS_BY_LINK[node.vendor.link_component][counter]
    follows_link = rule is PCIE_REPLAYS and node.rule_settings.own_threshold(rule) is None
    for index, gpu, health in node.answering_gpus if follows_link else ():
        if index == owner and gpu.copies_over_pcie and gpu.max_pcie_gen and health.pcie_width:
            lane_rate = _LANE_RATES[min(gpu.max_pcie_gen, len(_LANE_RATES)) - 1]
            a_minute = math.ceil(lane_rate * health.pcie_width * 60 / 1000)
            return a_minute * within_s // 60, within_s
    return at_least or math.ceil(node.rule_settings.threshold(rule)), within_s


def _growth(node: Node, counter: str, rule: Rule, since: float) -> Iterator[tuple[Owner, Growth]]:
    """If a reset is the rule's remedy, what a GPU counted before its last reset is left out."""
    for owner, growth in node.counters.growth(counter, since):
        resets = rule.remedy is not None and rule.remedy.resets
        if resets and isinstance(owner, int) and (at := node.last_reset_of(owner)) > since:
            yield from (each for each in node.counters.growth(counter, at) if each[0] == owner)
        else:
            yield owner, growth


def growth_findings(node: Node, now: float) -> Iterator[Finding]:
    ports = (node.health and node.health.ports) or ()
    limits = _LIMITS_BY_LINK[node.vendor.link_component]
    for counter, (rule, noun, _, within_s) in limits.items():
        since = max(now - within_s, node.returned_at)
        for owner, growth in _growth(node, counter, rule, since):
            at_least, _ = limit_of(node, counter, owner)
            if growth.amount < at_least:
                continue
            gpu = owner if isinstance(owner, int) else None
            port = owner if isinstance(owner, str) else None
            yield rule.finding(
                f"{subject_of(owner, ports)}: {counted(growth.amount, noun)}",
                growth.at,
                f"{counter} grew by {growth.amount:,}; the limit is {at_least:,} "
                f"in {duration(within_s)}",
                gpu=gpu,
                device=port,
            )


RULES = RuleSet(lambda node, _, now: growth_findings(node, now), order=90)
