"""The node screen's tables: its GPUs, its host, its jobs and its kernel events."""

from typing import NamedTuple

import numpy as np

from gputui import views
from gputui.diagnosis import peers
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Window, known
from gputui.monitor import Monitor
from gputui.node.wire import GpuMetric, HostMetric
from gputui.text import UNKNOWN, counted, duration, number
from gputui.ui.chart import Series
from gputui.ui.lines import Column, Line, clipped, fit, joined, wrapped

_EVENTS_SHOWN = 12
_PROCESSES_SHOWN = 16
_PEERS_SAMPLED = 96
_USUAL_HOLDBACKS = {"idle", "power_cap", "setting"}


class Charted(NamedTuple):
    title: str
    metric: GpuMetric
    unit: str
    min_span: float
    ceiling: float = float("inf")


CHARTS = (
    Charted("core", GpuMetric.TEMPERATURE_C, " °C", 20),
    Charted("HBM", GpuMetric.MEMORY_TEMPERATURE_C, " °C", 20),
    Charted("clock", GpuMetric.CLOCK_MHZ, " MHz", 400),
    Charted("power", GpuMetric.POWER_W, " W", 200),
    Charted("SM busy", GpuMetric.UTIL_PCT, "%", 40, 100),
    Charted("PCIe in", GpuMetric.PCIE_RX_MBS, " MB/s", 1000),
)

# Each with the narrowest table that has room for it.
_GPU_COLUMNS = (
    (Column("GPU", 3, right=True), 0),
    (Column("UTIL", 4, right=True), 0),
    (Column("MEM", 4, right=True), 100),
    (Column("USED GiB", 8, right=True), 72),
    (Column("°C", 3, right=True), 0),
    (Column("HBM", 3, right=True), 0),
    (Column("WATTS", 5, right=True), 0),
    (Column("MHz", 5, right=True), 0),
    (Column("PCIe", 7), 64),
    (Column("REPLAYS", 7, right=True), 130),
    (Column("NVLINK", 6, right=True), 90),
    (Column("NVL GB/s", 8, right=True), 140),
    (Column("ECC c/u", 9, right=True), 110),
    (Column("REMAP", 5, right=True), 120),
    (Column("SERIAL", 15), 150),
)


def series(monitor: Monitor, node: Node, gpu: int, charted: Charted) -> Series:
    """The GPU's past, and that of a sample of the GPUs that are its peers now."""
    window, cohorts = monitor.window, monitor.diagnostician.snapshot.cohorts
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
    return Series(own, low, high, monitor.interval_s, charted.min_span, charted.ceiling)


def chart_title(gpu: int, charted: Charted, line: Series) -> str:
    if not len(line.values):
        return charted.title
    low, high = known(line.peers_low[-1]), known(line.peers_high[-1])
    band = "" if low is None else f", peers {number(low)}–{number(high)}"
    return f"GPU {gpu} {charted.title} {number(known(line.values[-1]), charted.unit)}{band}"


def gpu_table(node: Node, window: Window, selected: int, width: int) -> list[Line]:
    if not node.gpus:
        return [[("No GPU has been seen on this node.", "muted")]]
    columns = [column for column, needs in _GPU_COLUMNS if width >= needs]
    lines: list[Line] = [
        [("   ", ""), *(c.cell(c.title, "muted bold") for c in columns), ("NOTE", "muted bold")]
    ]
    for gpu in views.gpus_of(node, window):
        fault = next((f for f in node.findings if f.gpu == gpu.index and f.is_fault), None)
        texts, chosen = (
            _gpu_texts(gpu, window.hosts[node.index, HostMetric.RAM_TOTAL_MIB]),
            gpu.index == selected,
        )
        lines.append(
            [
                ("❯" if chosen else " ", "accent bold"),
                (f"{views.SYMBOLS[fault.severity]} ", fault.severity) if fault else ("  ", ""),
                *(c.cell(texts[c.title], "text bold" if chosen else "") for c in columns),
                *_gpu_notes(gpu),
            ]
        )
    return [clipped(line, width) for line in lines]


def _gpu_texts(gpu: views.Gpu, host_ram_mib: float) -> dict[str, str]:
    values, identity = gpu.values, gpu.identity
    health = gpu.health if gpu.state == "ok" else None
    total_mib = known(host_ram_mib) if identity.shares_host_memory else identity.memory_total_mib

    def count(name: str) -> str:
        return number(getattr(health, name, None))

    return {
        "GPU": str(gpu.index),
        "UTIL": number(values[GpuMetric.UTIL_PCT], "%"),
        "MEM": number(values[GpuMetric.MEMORY_UTIL_PCT], "%"),
        "USED GiB": f"{_scaled(values[GpuMetric.MEMORY_USED_MIB], 1024)}/{_scaled(total_mib, 1024)}",
        "°C": number(values[GpuMetric.TEMPERATURE_C]),
        "HBM": number(values[GpuMetric.MEMORY_TEMPERATURE_C]),
        "WATTS": number(values[GpuMetric.POWER_W]),
        "MHz": number(values[GpuMetric.CLOCK_MHZ]),
        "PCIe": f"{number(values[GpuMetric.PCIE_GEN])}/{number(identity.max_pcie_gen)} x{count('pcie_width')}",
        "REPLAYS": count("pcie_replays"),
        "NVLINK": f"{count('gpu_links_up')}/{count('gpu_links')}",
        "NVL GB/s": _scaled(values[GpuMetric.GPU_LINK_TX_MBS], 1000),
        "ECC c/u": f"{count('ecc_corrected')}/{count('ecc_uncorrected')}",
        "REMAP": count("remapped_rows"),
        "SERIAL": identity.serial or UNKNOWN,
    }


def _gpu_notes(gpu: views.Gpu) -> Line:
    notes = [(gpu.state, "muted" if gpu.state == "unknown" else "critical")] * (gpu.state != "ok")
    notes += [
        (reason.replace("_", " "), "muted" if reason in _USUAL_HOLDBACKS else "warning")
        for reason in gpu.holdbacks or ()
    ]
    notes += [("MIG", "muted")] * gpu.identity.partitioned
    notes += [("memory shared with the host", "muted")] * gpu.identity.shares_host_memory
    return joined(notes)


def _scaled(value: float | None, divisor: float) -> str:
    return number(None if value is None else value / divisor)


def host_lines(node: Node, window: Window, width: int) -> list[Line]:
    host = {metric: known(window.hosts[node.index, metric]) for metric in HostMetric}
    pressures = (
        HostMetric.CPU_PRESSURE_PCT,
        HostMetric.MEMORY_PRESSURE_PCT,
        HostMetric.IO_PRESSURE_PCT,
    )
    ports = node.health.ports if node.health and node.live else None
    active = (
        f"{sum(port.state == 'active' for port in ports)} of {len(ports)} active" if ports else None
    )
    inventory = node.inventory
    rows = {
        "CPU": f"{number(host[HostMetric.CPU_PCT], '%')}, iowait {number(host[HostMetric.IOWAIT_PCT], '%')}",
        "RAM": f"{_scaled(host[HostMetric.RAM_USED_MIB], 1024)} of {_scaled(host[HostMetric.RAM_TOTAL_MIB], 1024)} GiB",
        "Pressure": "CPU {}, RAM {}, I/O {}".format(*(number(host[m], "%") for m in pressures)),
        "Disk": f"root {number(host[HostMetric.DISK_USED_PCT], '%')} full, "
        f"read {number(host[HostMetric.DISK_READ_MBS])}, write {number(host[HostMetric.DISK_WRITE_MBS])} MB/s",
        "InfiniBand": f"{active}, in {_scaled(host[HostMetric.INFINIBAND_RX_MBS], 1000)}, "
        f"out {_scaled(host[HostMetric.INFINIBAND_TX_MBS], 1000)} GB/s"
        if active
        else UNKNOWN,
        "Driver": (inventory and inventory.driver_version) or UNKNOWN,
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
    gpus = node.health.gpus if node.health and node.live else ()
    processes = [
        (index, process)
        for index, gpu in enumerate(gpus)
        if gpu.state == "ok"
        for process in gpu.processes
    ]
    for index, process in processes[:_PROCESSES_SHOWN]:
        job = process.job or node.job_on(index)
        about = (
            f"GPU {index}",
            f"pid {process.pid}",
            process.name,
            process.user,
            job and f"job {job}",
        )
        memory = f"{_scaled(process.memory_mib, 1024)} GiB"
        lines.append(joined([(text or "", "muted") for text in (*about, memory)]))
    return [clipped(line, width) for line in lines] or [[("None seen.", "muted")]]


def event_lines(node: Node, now: float, width: int) -> list[Line]:
    lines = [
        line
        for event in list(node.events)[: -_EVENTS_SHOWN - 1 : -1]
        for line in wrapped(
            event.message.text, "", width, (f"{duration(now - event.at):>4} ago  ", "muted")
        )[:3]
    ]
    if node.dropped_kernel_lines:
        lines.append(
            [(f"{counted(node.dropped_kernel_lines, 'repeated line')} not shown", "muted")]
        )
    if node.inventory is None:
        return [[("The kernel log has not been read.", "muted")]]
    if node.inventory.kernel_log is None:
        return [
            *lines,
            *wrapped("The kernel log is unreadable: only Xids show here.", "muted", width),
        ]
    return lines or [[("No hardware event.", "muted")]]
