"""Which of a node's findings could explain a slow or stopped rank."""

from collections.abc import Mapping, Sequence

from gputui.core.model import Finding, Severity
from gputui.diagnosis.jobs.model import Rank
from gputui.diagnosis.rules import (
    clocks,
    error_counters,
    gpus,
    heat,
    links,
    pcie_speed,
    ports,
)

#: By node.
Faults = Mapping[str, Sequence[Finding]]

_SLOW_COPIES = (gpus.NARROW_LINK, pcie_speed.SLOW_PCIE, error_counters.PCIE_REPLAYS)
_SLOW_STEPS = (
    heat.THERMAL,
    heat.HARDWARE_THERMAL,
    clocks.POWER_BRAKE,
    clocks.SLOW_CLOCK,
    gpus.NARROW_LINK,
    pcie_speed.SLOW_PCIE,
    gpus.LINK_DOWN,
    links.XGMI_DOWN,
    error_counters.NVLINK_ERRORS,
    error_counters.XGMI_ERRORS,
    ports.SLOW,
    ports.DOWN,
    error_counters.PORT_ERRORS,
    error_counters.PORT_FLAPPING,
)
_RULES_BY_CAUSE = {
    "pcie": {rule.id for rule in _SLOW_COPIES},
    "compute": {rule.id for rule in _SLOW_STEPS},
    "dataloader": set[str](),
}


def can_slow(finding: Finding) -> bool:
    return any(finding.rule in rules for rules in _RULES_BY_CAUSE.values())


def slowing(rank: Rank, cause: str, faults: Faults) -> Finding | None:
    """A GPU's finding explains a rank only if the rank is known to run on that GPU."""
    own = (f for f in faults.get(rank.node, ()) if f.gpu in (None, rank.gpu))
    return next((finding for finding in own if finding.rule in _RULES_BY_CAUSE[cause]), None)


def stopping(rank: Rank, faults: Faults) -> Finding | None:
    """A lost GPU lists no process, so a rank whose GPU is not known may have been on any."""
    own = (f for f in faults.get(rank.node, ()) if rank.gpu is None or f.gpu in (None, rank.gpu))
    critical = (finding for finding in own if finding.severity is Severity.CRITICAL)
    return next((finding for finding in critical if finding.advises_drain), None)


def slowing_any(nodes: Sequence[str], faults: Faults) -> list[str]:
    return [
        f"{node}: {finding.summary}"
        for node in nodes
        for finding in faults.get(node, ())
        if finding.rule in _RULES_BY_CAUSE["compute"]
    ]
