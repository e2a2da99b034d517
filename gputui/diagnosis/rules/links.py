"""A GPU's PCIe lanes and GPU links, judged by a setting, its peers, its past or its siblings.

The driver's maximum is not used: healthy cloud GPUs run x8 of x16, and superchips x1.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.diagnosis.node import Node
from gputui.diagnosis.peer_builds import Build, usual
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rule_set import RuleSet

#: A GPU has fewer PCIe lanes than `[fleet] pcie_width`, its peers, its past or most of its node's
#: GPUs. The driver's maximum is not used: healthy cloud GPUs run x8 of x16, and superchips x1.
NARROW_LINK = Rule(
    "pcie-narrow",
    Severity.WARNING,
    Component.PCIE,
    "Drain it, and have the GPU and its riser reseated.",
    remedy=Remedy.REPAIR,
)
#: A GPU has fewer NVLinks up than its peers, its node's other GPUs or its past, or than its
#: baseboard wires. A card with none up may just have no bridge, and is not compared with others.
LINK_DOWN = Rule(
    "nvlink-down",
    Severity.CRITICAL,
    Component.NVLINK,
    "Drain it, then `gputui reboot`. If the link stays down, have the baseboard inspected.",
    remedy=Remedy.REBOOT,
)
#: A GPU has fewer XGMI links up than its peers, its node's other GPUs or its past.
XGMI_DOWN = replace(LINK_DOWN, id="xgmi-down", component=Component.XGMI)
_DOWN_RULES = {rule.component: rule for rule in (LINK_DOWN, XGMI_DOWN)}

_AS_ITS_PEERS = "Do not drain: its peers have the same now. Ask what was changed on them all."
_MAY_BE_BY_DESIGN = (
    "Do not drain yet: it may be built that way. Set pcie_width under [fleet] to be sure."
)
_WHOLE_BASEBOARD = 8


def link_findings(node: Node, peer_build: Build, now: float) -> Iterator[Finding]:
    gpus = node.answering_gpus
    sibling_links = usual(health.gpu_links_up for _, _, health in gpus)
    for index, gpu, health in gpus:
        if finding := _narrow(node, index, gpu, health, peer_build, now):
            yield finding
        if finding := _links_down(node, index, gpu, health, peer_build, sibling_links, now):
            yield finding


def _narrow(
    node: Node, index: int, gpu: GpuIdentity, health: GpuHealth, peer_build: Build, now: float
) -> Finding | None:
    width = health.pcie_width
    if not (width and gpu.copies_over_pcie):
        return None

    def narrower_than(full: int, source: str, rule: Rule = NARROW_LINK) -> Finding:
        summary = f"GPU {index} PCIe link is x{width}, not x{full}"
        return rule.finding(summary, now, f"{source} x{full}", gpu=index)

    if (setting := node.configured_pcie_width) is not None:
        return narrower_than(setting, "the pcie_width setting is") if width < setting else None
    peers = peer_build.pcie_widths[index] if index < len(peer_build.pcie_widths) else None
    if peers and width < peers:
        return narrower_than(peers, "its peers have")
    if width < (past := node.baseline_of(gpu).pcie_width or 0):
        rule = NARROW_LINK.advising(Remedy.TELL_SITE, _AS_ITS_PEERS) if peers else NARROW_LINK
        return narrower_than(past, "earlier it had", rule)
    # If its maximum is just as low, the slot is narrow by design.
    if peers or width >= (gpu.max_pcie_width or width + 1):
        return None
    alike = [
        its.pcie_width or 0 for _, other, its in node.answering_gpus if other.model == gpu.model
    ]
    wider = [each for each in alike if each > width]
    if not wider:
        return None
    if 2 * len(wider) > len(alike):
        return narrower_than(min(wider), "its node's other GPUs have")
    rule = NARROW_LINK.advising(Remedy.WATCH, _MAY_BE_BY_DESIGN)
    return narrower_than(min(wider), "some of its node's GPUs have", rule).but(
        severity=Severity.INFO
    )


def _links_down(
    node: Node,
    index: int,
    gpu: GpuIdentity,
    health: GpuHealth,
    peer_build: Build,
    siblings: int | None,
    now: float,
) -> Finding | None:
    up = health.gpu_links_up
    # Partitioning turns NVLink off, and links to a switch are trained as the GPU joins the fabric.
    if up is None or (gpu.partitioned and up == 0) or _awaits_fabric(node, health):
        return None

    vendor = node.vendor
    down = _DOWN_RULES[vendor.link_component]

    def fewer_than(full: int, source: str, rule: Rule = down) -> Finding:
        summary = f"GPU {index} has {up} {vendor.link}s up, {source} {full}"
        return rule.finding(summary, now, gpu=index)

    peers, on_baseboard = peer_build.gpu_links_up, _on_baseboard(node, gpu, health)
    # With none up, it may be a card with no bridge.
    comparable = up > 0 or on_baseboard
    if comparable and up < (others := peers or siblings or 0):
        return fewer_than(others, "peers")
    if up < (past := node.baseline_of(gpu).links_up or 0):
        if up == peers:
            rule = down.advising(Remedy.TELL_SITE, _AS_ITS_PEERS)
            return fewer_than(past, "earlier", rule).but(severity=Severity.WARNING)
        return fewer_than(past, "earlier")
    if peers is None and up < (health.gpu_links or 0) and _has_every_link_wired(node, gpu, health):
        return fewer_than(health.gpu_links or 0, "of")
    return None


def _awaits_fabric(node: Node, health: GpuHealth) -> bool:
    manager_is_down = node.health is not None and node.health.services.fabric_manager is False
    waiting = health.fabric in ("not-started", "starting")
    return health.gpu_links_up == 0 and (waiting or (health.fabric is None and manager_is_down))


def _on_baseboard(node: Node, gpu: GpuIdentity, health: GpuHealth) -> bool:
    is_board_model = re.search(node.vendor.baseboard_models, gpu.model or "") is not None
    return is_board_model or _is_switched(node, health)


def _is_switched(node: Node, health: GpuHealth) -> bool:
    return health.fabric is not None or bool(node.inventory and node.inventory.nvswitches_on_bus)


def _has_every_link_wired(node: Node, gpu: GpuIdentity, health: GpuHealth) -> bool:
    """False in a VM with one GPU, or with part of a board whose GPUs are wired to each other."""
    if _is_switched(node, health):
        return len(node.gpus) > 1
    return len(node.gpus) >= _WHOLE_BASEBOARD and _on_baseboard(node, gpu, health)


RULES = RuleSet(link_findings, order=40)
