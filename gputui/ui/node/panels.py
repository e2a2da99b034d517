"""The node screen's tables: its GPUs, its host, its jobs and its kernel events."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gputui.core.model import KernelEvent
from gputui.core.telemetry import GpuHealth, Process
from gputui.core.text import UNKNOWN, counted, duration, number
from gputui.core.vendors import Vendor, vendor_named
from gputui.diagnosis import peers
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Window, known
from gputui.monitoring import fleet_status
from gputui.monitoring.monitor import Monitor
from gputui.node.wire import GpuMetric, HostMetric
from gputui.ui import findings_panel
from gputui.ui.widgets.chart import Series
from gputui.ui.widgets.lines import Column, Line, clipped, fit, joined, wrapped

_EVENTS_SHOWN = 12
_PEERS_SAMPLED = 96
_USUAL_THROTTLE_REASONS = {"idle", "power_cap", "setting"}


class Charted(NamedTuple):
    title: str
    metric: GpuMetric
    unit: str
    min_span: float
    ceiling: float = float("inf")


CHARTS = (
    Charted("GPU temp", GpuMetric.TEMPERATURE_C, " °C", 20),
    Charted("HBM", GpuMetric.MEMORY_TEMPERATURE_C, " °C", 20),
    Charted("Clock", GpuMetric.CLOCK_MHZ, " MHz", 400),
    Charted("Power", GpuMetric.POWER_W, " W", 200),
    Charted("GPU util", GpuMetric.UTIL_PCT, "%", 40, 100),
    Charted("PCIe in", GpuMetric.PCIE_RX_MBS, " MB/s", 1000),
)
_LINK_CHART = Charted("Links out", GpuMetric.GPU_LINK_TX_MBS, " MB/s", 1000)

_METRIC_OF_COLUMN = {
    "SM": GpuMetric.SM_ACTIVE_PCT,
    "TENSOR": GpuMetric.TENSOR_ACTIVE_PCT,
    "DRAM": GpuMetric.DRAM_ACTIVE_PCT,
}
# Each with the narrowest table that has room for it.
_GPU_COLUMNS = (
    (Column("GPU", 3, right=True), 0),
    (Column("UTIL", 4, right=True), 0),
    (Column("MEM", 4, right=True), 100),
    (Column("SM", 4, right=True), 150),
    (Column("TENSOR", 6, right=True), 150),
    (Column("DRAM", 4, right=True), 150),
    (Column("USED GiB", 8, right=True), 72),
    (Column("°C", 3, right=True), 0),
    (Column("HBM", 3, right=True), 0),
    (Column("WATTS", 5, right=True), 0),
    (Column("MHz", 5, right=True), 0),
    (Column("PCIe", 7), 64),
    (Column("REPLAYS", 7, right=True), 130),
    (Column("LINKS", 6, right=True), 90),
    (Column("LINK GB/s", 9, right=True), 140),
    (Column("ECC CE/UE", 9, right=True), 110),
    (Column("REMAP", 5, right=True), 120),
    (Column("SERIAL", 15), 150),
)


def title(node: Node, width: int) -> Line:
    scheduled = f"  {node.scheduled.label}" if node.scheduled else ""
    name: Line = [
        (f" {fleet_status.SYMBOLS[node.state]} ", node.state),
        (node.name, "text bold"),
        (f"  {node.state}", node.state),
        (f"{scheduled}  {f'{node.repair.stage}  ' if node.repair else ''}", "accent"),
    ]
    return clipped(name + findings_panel.identity(node), width)


def chart_for(node: Node, charted: Charted) -> Charted:
    """The chart itself, or another if the node's GPUs never give its metric."""
    return _LINK_CHART if charted.metric in node.vendor.unread_metrics else charted


def series(monitor: Monitor, node: Node, gpu: int, charted: Charted) -> Series:
    """The GPU's past, and that of a sample of the GPUs that are its peers now."""
    window, cohorts = monitor.window, monitor.rule_engine.snapshot.cohorts
    gpu = min(gpu, cohorts.shape[1] - 1)
    alike = (cohorts == cohorts[node.index, gpu]) & (cohorts >= 0)
    alike[node.index, gpu] = False
    peer_nodes, peer_gpus = np.nonzero(alike)
    # An odd stride, so that the sample is not the same slot of every node.
    stride = (len(peer_nodes) // _PEERS_SAMPLED) | 1
    low, high = peers.band(
        window.history(peer_nodes[::stride], peer_gpus[::stride], charted.metric)
    )
    own = window.history([node.index], [gpu], charted.metric)[:, 0]
    return Series(
        f"GPU {gpu}", own, low, high, monitor.interval_s, charted.min_span, charted.ceiling
    )


def chart_title(charted: Charted, line: Series) -> str:
    if not len(line.values):
        return charted.title
    low, high = known(line.peers_low[-1]), known(line.peers_high[-1])
    band = "" if low is None else f", peers {number(low)}–{number(high)}"
    return f"{charted.title} {number(known(line.values[-1]), charted.unit)}{band}"


def gpu_table(node: Node, window: Window, selected: int, width: int) -> list[Line]:
    if not node.gpus:
        return [[("No GPU has been seen on this node.", "muted")]]
    columns = _gpu_columns(node.vendor, width)
    lines: list[Line] = [
        [
            ("   ", ""),
            *(c.cell(c.title, "muted bold") for c in columns.values()),
            ("NOTE", "muted bold"),
        ]
    ]
    for gpu in fleet_status.gpus_of(node, window):
        fault = next((f for f in node.findings if f.gpu == gpu.index and f.is_fault), None)
        texts, chosen = (
            _gpu_texts(gpu, window.hosts[node.index, HostMetric.RAM_TOTAL_MIB]),
            gpu.index == selected,
        )
        lines.append(
            [
                ("❯" if chosen else " ", "accent bold"),
                (f"{fleet_status.SYMBOLS[fault.severity]} ", fault.severity)
                if fault
                else ("  ", ""),
                *(c.cell(texts[key], "text bold" if chosen else "") for key, c in columns.items()),
                *_gpu_notes(gpu),
            ]
        )
    return [clipped(line, width) for line in lines]


def _gpu_columns(vendor: Vendor, width: int) -> dict[str, Column]:
    """By the keys of their texts."""
    columns = {
        column.title: column
        for column, needs in _GPU_COLUMNS
        if width >= needs and _METRIC_OF_COLUMN.get(column.title) not in vendor.unread_metrics
    }
    if "REMAP" in columns:
        columns["REMAP"] = Column(vendor.remapped_title, len(vendor.remapped_title), right=True)
    return columns


def _gpu_texts(gpu: fleet_status.Gpu, host_ram_mib: float) -> dict[str, str]:
    identity = gpu.identity
    health = gpu.health if gpu.health and gpu.state == "ok" else GpuHealth("unreadable")
    total_mib = known(host_ram_mib) if identity.shares_host_memory else identity.memory_total_mib

    def value(metric: GpuMetric, unit: str = "", per: float = 1) -> str:
        return _scaled(gpu.values[metric], per, unit)

    generation = f"{value(GpuMetric.PCIE_GEN)}/{number(identity.max_pcie_gen)}"
    return {
        "GPU": str(gpu.index),
        "UTIL": value(GpuMetric.UTIL_PCT, "%"),
        "MEM": value(GpuMetric.MEMORY_UTIL_PCT, "%"),
        "SM": value(GpuMetric.SM_ACTIVE_PCT, "%"),
        "TENSOR": value(GpuMetric.TENSOR_ACTIVE_PCT, "%"),
        "DRAM": value(GpuMetric.DRAM_ACTIVE_PCT, "%"),
        "USED GiB": f"{value(GpuMetric.MEMORY_USED_MIB, per=1024)}/{_scaled(total_mib, 1024)}",
        "°C": value(GpuMetric.TEMPERATURE_C),
        "HBM": value(GpuMetric.MEMORY_TEMPERATURE_C),
        "WATTS": value(GpuMetric.POWER_W),
        "MHz": value(GpuMetric.CLOCK_MHZ),
        "PCIe": f"{generation} x{number(health.pcie_width)}",
        "REPLAYS": number(health.pcie_replays),
        "LINKS": number(health.gpu_links_up) + (f"/{health.gpu_links}" if health.gpu_links else ""),
        "LINK GB/s": value(GpuMetric.GPU_LINK_TX_MBS, per=1000),
        "ECC CE/UE": f"{number(health.ecc_corrected)}/{number(health.ecc_uncorrected)}",
        "REMAP": number(health.remapped_rows),
        "SERIAL": identity.serial or UNKNOWN,
    }


def _gpu_notes(gpu: fleet_status.Gpu) -> Line:
    faults = gpu.health.fabric_faults if gpu.health else ()
    notes = [(gpu.state, "muted" if gpu.state == "unknown" else "critical")] * (gpu.state != "ok")
    notes += [
        (reason.replace("_", " "), "muted" if reason in _USUAL_THROTTLE_REASONS else "warning")
        for reason in gpu.throttle_reasons or ()
    ]
    notes += [(f"fabric {fault.replace('-', ' ')}", "warning") for fault in faults]
    notes += [("ECC off", "warning")] * (gpu.identity.ecc_enabled is False)
    if gpu.identity.partitioned:
        mode = gpu.identity.partition_mode or vendor_named(gpu.identity.vendor).partitioned
        notes.append((mode, "muted"))
    notes += [("memory shared with the host", "muted")] * gpu.identity.shares_host_memory
    return joined(notes)


def _scaled(value: float | None, divisor: float, unit: str = "") -> str:
    return number(None if value is None else value / divisor, unit)


def host_lines(node: Node, window: Window, width: int) -> list[Line]:
    def value(name: str, unit: str = "", per: float = 1) -> str:
        return _scaled(known(window.hosts[node.index, HostMetric[name.upper()]]), per, unit)

    ports = (node.health.ports if node.health and node.live else None) or ()
    active = sum(port.state == "active" for port in ports)
    fabric = (
        f"in {value('infiniband_rx_mbs', per=1000)}, out {value('infiniband_tx_mbs', per=1000)}"
    )
    disk = f"read {value('disk_read_mbs')}, write {value('disk_write_mbs')} MB/s"
    waits = [value(f"{resource}_pressure_pct", "%") for resource in ("cpu", "memory", "io")]
    rows = {
        "CPU": f"{value('cpu_pct', '%')}, iowait {value('iowait_pct', '%')}",
        "RAM": f"{value('ram_used_mib', per=1024)} of {value('ram_total_mib', per=1024)} GiB",
        "Pressure": "CPU {}, RAM {}, I/O {}".format(*waits),
        "Disk": f"{value('disk_used_pct', '%')} full, {disk}",
        "InfiniBand": f"{active} of {len(ports)} active, {fabric} GB/s" if ports else UNKNOWN,
        "Driver": (node.inventory and node.inventory.driver_version) or UNKNOWN,
    }
    return [clipped([(fit(label, 12), "muted"), (text, "")], width) for label, text in rows.items()]


def job_lines(node: Node, width: int) -> list[Line]:
    lines: list[Line] = [
        joined(
            [
                (f"job {job.id}", "text bold"),
                (job.name, ""),
                (job.user, ""),
                (counted(len(job.nodes), "node"), "muted"),
            ]
        )
        for job in node.jobs
    ]
    alike: dict[tuple[str | None, str | None, str | None], list[tuple[int, Process]]] = {}
    for index, gpu in enumerate(node.health.gpus if node.health and node.live else ()):
        for process in gpu.processes if gpu.state == "ok" else ():
            job = process.job or node.job_on(index)
            about = process.name, process.user, job and f"job {job}"
            alike.setdefault(about, []).append((index, process))
    for about, processes in alike.items():
        gpus = ",".join(dict.fromkeys(str(index) for index, _ in processes))
        pids = ", ".join(dict.fromkeys(str(process.pid) for _, process in processes))
        lines.append(joined([(text or "", "") for text in (f"GPU {gpus}", *about)]))
        lines.append([(f"  pid {pids}", "muted")])
    return [clipped(line, width) for line in lines] or [[("No job or GPU process.", "muted")]]


def logged(events: Iterable[KernelEvent], now: float, width: int) -> list[Line]:
    return [
        line
        for event in list(events)[: -_EVENTS_SHOWN - 1 : -1]
        for line in wrapped(
            event.shown, "", width, (f"{duration(now - event.at):>4} ago  ", "muted")
        )[:3]
    ]


def event_lines(node: Node, now: float, width: int) -> list[Line]:
    lines = logged(node.events, now, width)
    if node.dropped_kernel_lines:
        lines.append(
            [(f"{counted(node.dropped_kernel_lines, 'repeated line')} not shown", "muted")]
        )
    if node.inventory is None:
        return [[("The kernel log has not been read.", "muted")]]
    if node.inventory.kernel_log is None:
        note = f"The kernel log is unreadable: {node.vendor.without_kernel_log}."
        return [*lines, *wrapped(note, "muted", width)]
    return lines or [[("No hardware event.", "muted")]]
