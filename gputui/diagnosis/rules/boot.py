"""A node's sshd is up before its fabrics and mounts are, so a fresh boot gets a grace period."""

import math

from gputui.core.model import Finding, Remedy, Severity
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import Renumbering
from gputui.diagnosis.rules import fabric, links, mounts, ports

_GRACE_S = 180
_COMING_UP = {
    rule.id
    for rule in (
        fabric.FABRIC_WAITING,
        fabric.MANAGER_DOWN,
        fabric.IMEX_DOWN,
        fabric.NO_PEERMEM,
        links.LINK_DOWN,
        links.XGMI_DOWN,
        mounts.GONE,
        ports.UNMANAGED,
    )
}


def is_excused(finding: Finding) -> bool:
    return finding.rule in _COMING_UP and finding.remedy is Remedy.NONE


class Boots:
    def __init__(self) -> None:
        #: Each node's boot, and when it began. The first boot that we see is of unknown age.
        self._latest: dict[int, tuple[str, float]] = {}

    def renumber(self, moves: Renumbering) -> None:
        self._latest = moves.keys(self._latest)

    def excuse(self, findings: list[Finding], node: Node, now: float) -> list[Finding]:
        if node.inventory is None:
            return findings
        boot_id, began = self._latest.setdefault(node.index, (node.inventory.boot_id, -math.inf))
        if boot_id != node.inventory.boot_id:
            _, began = self._latest[node.index] = node.inventory.boot_id, now
        if now - began > _GRACE_S and not (node.health and node.health.just_booted):
            return findings
        action = "Wait a moment: it has just rebooted."
        return [
            f.but(severity=Severity.INFO, remedy=Remedy.NONE, action=action)
            if f.rule in _COMING_UP
            else f
            for f in findings
        ]
