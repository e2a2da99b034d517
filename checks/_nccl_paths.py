"""Which links a node's all-reduces use, and the minimum rate that they should reach."""

from collections.abc import Collection, Mapping

from gputui.burnin.check import Limit, Probe
from gputui.core.check_results import ThresholdSource
from gputui.core.datasheet import PINNED_COPY_GBS, datasheet_of
from gputui.core.telemetry import Port

from ._allreduce import LARGE_MB, Measured, NcclSettings, ranks_on

_BASEBOARD_SHARE = 0.7
# On a board with no switch, two of its four GPUs share only a third of their links.
_PART_OF_BASEBOARD_SHARE = 0.2
# Half of what one link of the oldest NVLink carries.
_ANY_NVLINK_GBS = 10.0
#: Many cards that go through the host's memory reach only a few GB/s.
ANY_PCIE_GBS = 1.0
# Over PCIe, the network's traffic shares each GPU's link, and may go through the host's memory.
_PAIR_SHARE_WITH_NVLINK, _PAIR_SHARE_WITH_PCIE = 0.5, 0.2
# NCCL spreads its bytes evenly, and what else a node sends meanwhile is far less.
_CARRYING_SHARE = 0.25
_LEAST_CARRIED_BYTES = 64 << 20


def joined_by_nvlink(probe: Probe, ranks: int) -> bool:
    """Whether the GPUs' own links, NVLink or XGMI, join all the ranks.

    Bridges join only a few cards: with more, PCIe is the limit.
    """
    sheet, health = datasheet_of(probe.device), probe.hardware.health
    if sheet and sheet.allreduce_busbw_gbs and (ranks == sheet.nvlink_gpus or not health):
        return True
    return any(gpu.gpu_links_up for gpu in health) and (sheet is None or ranks <= sheet.nvlink_gpus)


def inside_floor(probe: Probe, settings: NcclSettings) -> Limit | None:
    sheet, ranks = datasheet_of(probe.device), ranks_on(probe, settings)
    if sheet is None or settings.size_mb < LARGE_MB:
        return None
    if not joined_by_nvlink(probe, ranks):
        return Limit(ANY_PCIE_GBS, "check", "any GPUs over PCIe")
    if sheet.allreduce_busbw_gbs is None:
        return Limit(_ANY_NVLINK_GBS, "check", "any GPUs over NVLink")
    share = _BASEBOARD_SHARE if ranks == sheet.nvlink_gpus else _PART_OF_BASEBOARD_SHARE
    if sheet.mesh:
        share = _BASEBOARD_SHARE * min(1, (ranks - 1) / (sheet.nvlink_gpus - 1))
    return Limit.share_of(share, sheet.allreduce_busbw_gbs, "datasheet", sheet.name)


def pair_floor(
    probe: Probe, settings: NcclSettings, inside_gbs: float | None, carrying: Collection[str]
) -> Limit:
    """A pair's minimum rate, or 0 for none. Peers cannot show that all are slow, as on TCP.

    `carrying` are the ports that NCCL was seen to use, if any were.
    """
    if settings.min_pair_gbs is not None:
        return Limit.setting(settings, "min_pair_gbs")
    if not probe.cuda_devices or settings.size_mb < LARGE_MB:
        return Limit(0.0, "check")
    sheet, ranks = datasheet_of(probe.device), ranks_on(probe, settings)
    ports = [port for port in probe.hardware.ports if port.name in carrying] or fabric_ports(probe)
    rates = sorted((port.rate_gbps or 0.0 for port in ports), reverse=True)
    limits: list[tuple[float | None, ThresholdSource, str]] = [
        (sum(rates[:ranks]) / 8, "link", "the ports' line rate"),
        (inside_gbs, "link", "the rate inside the node"),
    ]
    if joined_by_nvlink(probe, ranks) and ranks > 1:
        share = _PAIR_SHARE_WITH_NVLINK
        if sheet and sheet.allreduce_busbw_gbs:
            limits.append((sheet.allreduce_busbw_gbs, "datasheet", sheet.name))
        else:
            limits.append((_pcie_gbs(probe, ranks), "link", "the GPUs' PCIe links"))
    else:
        share = _PAIR_SHARE_WITH_PCIE
        limits.append((_pcie_gbs(probe, 1), "link", "one GPU's PCIe link"))
    return min(
        Limit.share_of(share, gbs, source, of) for gbs, source, of in limits if gbs is not None
    )


def _pcie_gbs(probe: Probe, gpus: int) -> float | None:
    hardware = probe.hardware
    if not (hardware.gpus and hardware.health and hardware.gpus[0].copies_over_pcie):
        return None
    full_gbs = PINNED_COPY_GBS.get(hardware.gpus[0].max_pcie_gen or 0)
    width = hardware.health[0].pcie_width
    return gpus * full_gbs * width / 16 if full_gbs and width else None


def fabric_ports(probe: Probe) -> list[Port]:
    """The active ports of one kind, since NCCL never mixes kinds.

    Virtual Ethernet ports are left out.
    """
    active = [port for port in probe.hardware.ports if port.state == "active"]
    return (
        [port for port in active if port.link_layer in ("InfiniBand", None)]
        or [port for port in active if port.link_layer == "EFA"]
        or [port for port in active if not port.detachable]
    )


def carrying_ports(probe: Probe, sent_bytes: Mapping[str, int]) -> frozenset[str] | None:
    """The ports that carried the traffic. None unless each of the fastest ports has a counter."""
    ports = fabric_ports(probe)
    fastest = max((port.rate_gbps or 0.0 for port in ports), default=0.0)
    if not sent_bytes or any(p.rate_gbps == fastest and p.name not in sent_bytes for p in ports):
        return None
    least = max(_LEAST_CARRIED_BYTES, _CARRYING_SHARE * max(sent_bytes.values()))
    return frozenset(name for name, sent in sent_bytes.items() if sent >= least)


def bypassed_ports(probe: Probe, node: str, reading: Measured) -> bool:
    """Whether NVLink carried it between the nodes, as inside a rack of GB200."""
    hardware = probe.hardware
    if not any(gpu.superchip for gpu in hardware.gpus) or not any(
        gpu.fabric == "ready" for gpu in hardware.health
    ):
        return False
    line_gbs = sum(port.rate_gbps or 0.0 for port in fabric_ports(probe)) / 8
    if reading.busbw_gbs > line_gbs:
        return reading.busbw_gbs >= _ANY_NVLINK_GBS
    unused = carrying_ports(probe, reading.sent_bytes.get(node, {})) == frozenset()
    return unused and reading.busbw_gbs >= _PAIR_SHARE_WITH_NVLINK * line_gbs
