"""The files that amdgpu keeps in sysfs, for a simulated MI300X."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gputui.node import amdgpu_metrics
from gputui.node.amdgpu_kfd import PROCESSES, TOPOLOGY
from gputui.node.backend import PCI_DEVICES

TOTAL_MIB = 196_288
#: Of `gpu_metrics`, by its revision.
TABLE_BYTES = {3: 120, 4: 288, 5: 360, 6: 1664, 7: 2208, 8: 3872}
_RAS_BLOCKS = ("umc", "gfx", "sdma", "mmhub", "xgmi_wafl")

#: By path, from the node's root.
Contents = dict[str, str | bytes]


@dataclass
class AmdGpuState:
    """Healthy and idle, until it is changed."""

    pci: str
    unique_id: int
    serial: str
    #: kfd's number for its node, which gives its place in HIP's order.
    kfd_node: int
    device_id: int = 0x74A1
    name: str = "AMD Instinct MI300X OAM"
    util_pct: int = 0
    memory_util_pct: int = 0
    memory_mib: int = 285
    hotspot_c: int = 42
    memory_c: int = 36
    power_w: int = 140
    clock_mhz: int = 132
    memory_clock_mhz: int = 900
    pcie_width: int = 16
    link_states: tuple[int, ...] = (0, 1, 1, 1, 1, 1, 1, 1)
    link_kib: int = 0
    #: `ticks` and the throttles' ticks, by their names in `amdgpu_metrics.FIELDS`.
    ticks: dict[str, int] = field(default_factory=dict)
    #: By block and kind, such as ("umc", "ue").
    errors: dict[tuple[str, str], int] = field(default_factory=dict)
    #: One letter for each: R, P or F.
    bad_pages: str = ""
    metrics_revision: int = 7
    pid: int | None = None

    @property
    def folder(self) -> str:
        return f"{PCI_DEVICES}{self.pci}/"

    @property
    def kfd_gpu_id(self) -> int:
        return 20_000 + self.kfd_node


def fixed_files(gpu: AmdGpuState) -> Contents:
    hwmon, kfd = f"hwmon/hwmon{gpu.kfd_node}/", f"{TOPOLOGY}{gpu.kfd_node}/"
    own = {
        "vendor": "0x1002",
        "device": f"{gpu.device_id:#06x}",
        "class": "0x120000",
        "uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME={gpu.pci}",
        "unique_id": f"{gpu.unique_id:016x}",
        "serial_number": gpu.serial,
        "product_name": gpu.name,
        "vbios_version": "113-M3000100-102",
        "mem_info_vram_total": TOTAL_MIB << 20,
        "current_compute_partition": "SPX",
        "current_memory_partition": "NPS1",
        "current_link_speed": "32.0 GT/s PCIe",
        "current_link_width": 16,
        "max_link_speed": "32.0 GT/s PCIe",
        "max_link_width": 16,
        "pcie_replay_count": 0,
        hwmon + "name": "amdgpu",
        hwmon + "power1_cap": 750_000_000,
        hwmon + "power1_cap_default": 750_000_000,
        hwmon + "temp2_label": "junction",
        hwmon + "temp2_crit": 100_000,
        hwmon + "temp2_emergency": 110_000,
        hwmon + "temp3_label": "mem",
        hwmon + "temp3_crit": 105_000,
        hwmon + "temp3_emergency": 115_000,
    }
    location = int(gpu.pci[5:7], 16) << 8
    properties = f"simd_count 1216\nlocation_id {location}\ndomain 0\nunique_id {gpu.unique_id}\n"
    return {
        **{gpu.folder + name: f"{value}\n" for name, value in own.items()},
        kfd + "properties": properties,
        kfd + "gpu_id": f"{gpu.kfd_gpu_id}\n",
    }


def changing_files(gpu: AmdGpuState) -> Contents:
    hwmon = f"hwmon/hwmon{gpu.kfd_node}/"
    own = {
        "gpu_busy_percent": gpu.util_pct,
        "mem_busy_percent": gpu.memory_util_pct,
        "mem_info_vram_used": gpu.memory_mib << 20,
        "pp_dpm_sclk": f"0: 500Mhz \n1: {gpu.clock_mhz}Mhz *\n2: 2100Mhz ",
        "pp_dpm_mclk": f"0: {gpu.memory_clock_mhz}Mhz *\n1: 1300Mhz ",
        hwmon + "temp2_input": gpu.hotspot_c * 1000,
        hwmon + "temp3_input": gpu.memory_c * 1000,
        hwmon + "power1_input": gpu.power_w * 1_000_000,
    }
    for block in _RAS_BLOCKS:
        kinds = ("ue", "ce", "de") if block == "umc" else ("ue", "ce")
        own[f"ras/aca_{block}"] = "\n".join(f"{k}: {gpu.errors.get((block, k), 0)}" for k in kinds)
    files: Contents = {gpu.folder + name: f"{value}\n" for name, value in own.items()}
    files[gpu.folder + "ras/gpu_vram_bad_pages"] = "".join(
        f"{page:#010x} : 0x00001000 : {flag}\n" for page, flag in enumerate(gpu.bad_pages, 4096)
    )
    files[gpu.folder + "gpu_metrics"] = metrics_table(gpu.metrics_revision, _metrics_of(gpu))
    if gpu.pid is not None:
        files[f"{PROCESSES}{gpu.pid}/vram_{gpu.kfd_gpu_id}"] = f"{gpu.memory_mib << 20}\n"
    return files


def _metrics_of(gpu: AmdGpuState) -> dict[str, Sequence[int]]:
    ticks = {name: [gpu.ticks.get(name, 0)] for name in amdgpu_metrics.FIELDS if "ticks" in name}
    own = {name: [value] for name, value in vars(gpu).items() if name in amdgpu_metrics.FIELDS}
    traffic = [gpu.link_kib // 7 * state for state in gpu.link_states]
    return {
        **own,
        **ticks,
        "pcie_tenths_gts": [320],
        "pcie_replays": [0],
        "link_read_kib": traffic,
        "link_written_kib": traffic,
        "link_states": gpu.link_states,
    }


def metrics_table(revision: int, metrics: Mapping[str, Sequence[int]]) -> bytes:
    """`gpu_metrics` 1.`revision`. A field that is not given has no value."""
    fields = {name: amdgpu_metrics.FIELDS[name] for name in metrics}
    if revision == amdgpu_metrics.TAGGED_REVISION:
        entries = []
        for name, (layout, _, tag_id) in fields.items():
            if tag_id is not None:
                kind, count = amdgpu_metrics.TAG_TYPES.index(layout[-1]), len(metrics[name])
                tag = kind << 20 | tag_id << 10 | count
                entries.append(struct.pack(f"<Q{layout}", tag, *metrics[name]))
        body = struct.pack("<i", len(entries)) + b"".join(entries)
        return struct.pack("<HBB", 4 + len(body), 1, revision) + body
    size = TABLE_BYTES[revision]
    table = bytearray(struct.pack("<HBB", size, 1, revision).ljust(size, b"\xff"))
    for name, (layout, offsets, _) in fields.items():
        if offset := offsets[amdgpu_metrics.COLUMN_OF_REVISION[revision]]:
            struct.pack_into("<" + layout, table, offset, *metrics[name])
    return bytes(table)
