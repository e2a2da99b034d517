"""Applies the live rules to a run's nodes, so that a check and the fleet screen agree."""

from collections.abc import Mapping, Sequence

from gputui.burnin.check import Probe
from gputui.core.check_results import Hardware
from gputui.core.config import RuleConfig
from gputui.core.model import Finding
from gputui.core.telemetry import Health, Inventory
from gputui.diagnosis.catalogue import rule_settings
from gputui.diagnosis.single_reading import GpuValues, judge_together, node_of
from gputui.node.wire import GpuMetric


def live_findings(
    probes: Mapping[str, Probe],
    pcie_width: int | None,
    values: Mapping[str, Sequence[GpuValues]] | None = None,
    rules: Mapping[str, RuleConfig] | None = None,
) -> dict[str, tuple[Finding, ...]]:
    """The nodes are compared with each other. `values` replace their GPUs' last readings."""
    nodes = []
    for index, (name, probe) in enumerate(probes.items()):
        node = node_of(name, index, *_reports(probe.hardware))
        node.configured_pcie_width, node.baseline = pcie_width, probe.baseline
        nodes.append(node)
    readings = values or {name: _readings(probe.hardware) for name, probe in probes.items()}
    # One reading cannot show that a site's own condition has lasted.
    settings = rule_settings({name: c for name, c in (rules or {}).items() if not c.metric})
    judge_together(nodes, [readings.get(name, ()) for name in probes], settings)
    return {node.name: node.findings for node in nodes}


def _reports(hardware: Hardware) -> tuple[Inventory, Health]:
    inventory = Inventory(
        gpus=hardware.gpus, nvswitches_on_bus=hardware.nvswitches_on_bus, vendor=hardware.vendor
    )
    return inventory, Health(
        "ok",
        gpus=hardware.health,
        ports=hardware.ports,
        services=hardware.services,
        just_booted=hardware.just_booted,
    )


def _readings(hardware: Hardware) -> list[GpuValues]:
    return [dict(zip(GpuMetric, row, strict=False)) for row in hardware.readings]
