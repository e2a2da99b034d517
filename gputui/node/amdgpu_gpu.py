"""One AMD GPU, read from sysfs into vendor-neutral values.

Two files are never read: a read clears `xgmi_error`, and `pcie_bw` measures for a second.
"""

import errno
import re
import time
from typing import Any, Callable, Dict, List, Optional, Set

from . import amdgpu_kfd, amdgpu_metrics
from .amdgpu_metrics import Metrics, first
from .amdgpu_ras import Ras
from .backend import (
    HUNG_AFTER_S,
    PCI_DEVICES,
    SAMPLES_PER_HEALTH,
    GpuReading,
    Values,
    known,
)
from .files import Files
from .rates import Rate, known_sum
from .sysfs import BLOCKED, DeviceFiles
from .wire import GpuMetric, ThrottleReason

#: By PCI device id. A VM gives no `product_name`, and firmware spells it in several ways.
MODELS = {
    0x738C: "MI100",
    0x740F: "MI210",
    0x7408: "MI250X",
    0x740C: "MI250",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74B5: "MI300X VF",
    0x74A5: "MI325X",
    0x75A0: "MI350X",
    0x75B0: "MI350X VF",
    0x75A3: "MI355X",
}

_MIB, _MILLI, _MICRO = 1 << 20, 1000, 1000000
_MOST_C, _MOST_W, _MOST_MHZ, _MOST_MIB, _MOST_LANES = 199, 4000, 9999, 1 << 24, 32
_NAME = r"[ -~]{1,80}"
_CLOCK_LEVEL = re.compile(r"^\w+: ([0-9]{1,4})Mhz( \*)?", re.M | re.I)
_LANE_RATES_GTS = (2.5, 5, 8, 16, 32, 64)
# These come from the GPU's firmware. The driver can give the memory in use by itself.
_FROM_FIRMWARE = (
    GpuMetric.UTIL_PCT,
    GpuMetric.TEMPERATURE_C,
    GpuMetric.POWER_W,
    GpuMetric.CLOCK_MHZ,
)
_RESETS_WITHIN_S = 120
# A process that has ended can take some seconds to give its memory back.
_HELD_FOR_READINGS = 3
HELD_SHARE, IDLE_PCT = 0.1, 5


class AmdGpu:
    def __init__(
        self, files: Files, pci: str, partitions: Callable[[], List[amdgpu_kfd.Partition]]
    ) -> None:
        self._files, self._pci, self._partitions = files, pci, partitions
        self._folder = PCI_DEVICES + pci + "/"
        self._own = DeviceFiles(files, self._folder)
        self._ras = Ras(self._own)
        self._hwmon = ""
        #: By label, the prefix of a temperature's files.
        self._sensors: Dict[str, str] = {}
        self._identity: Dict[str, Any] = {"vendor": "amd", "pci": pci}
        self._health: Dict[str, Any] = {}
        self._metrics: Metrics = {}
        self._pcie_gen: Optional[int] = None
        self._stated_links: Set[int] = set()
        self._link_rx, self._link_tx = Rate(1024 / 1e6), Rate(1024 / 1e6)
        self._samples = self._held_readings = 0
        self._state, self._state_since = "ok", 0.0

    def read(self) -> GpuReading:
        health_is_due = self._samples % SAMPLES_PER_HEALTH == 0
        if health_is_due:
            self._find_sensors()
            self._identity.update(known(self._read_identity()))
        self._own.errors = set()
        values = self._read_values()
        state = self._state_of(values)
        if state != "ok":
            self._samples = self._held_readings = 0  # so that it is read afresh when it is back
            return GpuReading(state, dict(self._identity), self._health, {})
        if health_is_due:
            self._health = known(self._read_health(values))
        self._samples += 1
        values[GpuMetric.PCIE_GEN] = self._pcie_gen
        return GpuReading(state, dict(self._identity), self._health, values)

    def _state_of(self, values: Values) -> str:
        errors = self._own.errors
        if any(values[metric] is not None for metric in _FROM_FIRMWARE):
            state = "ok"
        elif not self._files.exists(self._folder):
            state = "lost"
        elif BLOCKED in errors:
            state = "slow"
        elif errors.isdisjoint((errno.EPERM, errno.EBUSY)):
            state = "denied" if errno.EACCES in errors else "unreadable"
        elif self._own.text("power/runtime_status") == "suspended":
            # An idle card that has powered down refuses reads, as one does during a reset.
            state = "ok"
            values.update({GpuMetric.UTIL_PCT: 0, GpuMetric.HOLDBACK: int(ThrottleReason.IDLE)})
        else:
            state = "resetting"
        if state != self._state:
            self._state, self._state_since = state, time.monotonic()
        limit_s = {"slow": HUNG_AFTER_S, "resetting": _RESETS_WITHIN_S}.get(state)
        return "hung" if limit_s and time.monotonic() - self._state_since >= limit_s else state

    def _find_sensors(self) -> None:
        for hwmon in self._files.names(self._folder + "hwmon")[:1]:
            self._hwmon = f"hwmon/{hwmon}/"
            for name in self._files.names(self._folder + self._hwmon):
                if re.fullmatch(r"temp\d+_label", name):
                    label = self._own.text(self._hwmon + name) or ""
                    self._sensors[label] = self._hwmon + name[: -len("label")]

    def _celsius(self, label: str, name: str) -> Optional[int]:
        prefix = self._sensors.get(label)
        return (self._own.number(prefix + name, _MILLI, _MOST_C) or None) if prefix else None

    def _watts(self, name: str) -> Optional[int]:
        """An MI250's second die reads 0: the first gives the whole module's."""
        return self._own.number(self._hwmon + name, _MICRO, _MOST_W) or None

    def _clock_mhz(self, name: str) -> Optional[int]:
        levels = _CLOCK_LEVEL.findall(self._own.text(name) or "")
        return next((int(mhz) for mhz, is_current in levels if is_current), None)

    def _link_gts(self, name: str) -> Optional[float]:
        speed = self._own.matching(name, r"[0-9]{1,3}(\.[0-9])? GT/s.*")
        return float(speed.split()[0]) if speed else None

    def _read_identity(self) -> Dict[str, Any]:
        own = self._own
        unique_id = int(own.matching("unique_id", r"[0-9a-f]{1,16}") or "0", 16) or next(
            (each.unique_id for each in self._partitions() if each.pci == self._pci), None
        )
        device_id = own.matching("device", r"0x[0-9a-f]{4}")
        model = device_id and MODELS.get(int(device_id, 16))
        compute = own.matching("current_compute_partition", r"[A-Z]PX")
        memory = own.matching("current_memory_partition", r"NPS[0-9]")
        levels = _CLOCK_LEVEL.findall(own.text("pp_dpm_sclk") or "")
        return {
            "uuid": f"GPU-{unique_id:016x}" if unique_id else None,
            "serial": own.matching("serial_number", r"(?!0+$|N/A$)[!-~]{1,80}"),
            "model": (model and "AMD Instinct " + model)
            or own.matching("product_name", _NAME)
            or (device_id and "AMD GPU " + device_id),
            "firmware": own.matching("vbios_version", _NAME),
            "memory_total_mib": own.number("mem_info_vram_total", _MIB, _MOST_MIB) or None,
            "partitioned": compute and compute != "SPX",
            "partition_mode": "/".join(filter(None, (compute, memory))) or None,
            "max_clock_mhz": max((int(mhz) for mhz, _ in levels), default=None),
            "power_limit_w": self._watts("power1_cap"),
            "default_power_limit_w": self._watts("power1_cap_default"),
            "temperature_limit_c": self._celsius("junction", "crit"),
            "shutdown_temperature_c": self._celsius("junction", "emergency"),
            "memory_temperature_limit_c": self._celsius("mem", "crit"),
            "memory_shutdown_temperature_c": self._celsius("mem", "emergency"),
            "max_pcie_gen": _generation(self._link_gts("max_link_speed")),
            "max_pcie_width": own.number("max_link_width", most=_MOST_LANES) or None,
        }

    def _read_values(self) -> Values:
        """A value's own file comes first. `gpu_metrics` gives most of them too."""
        own, before = self._own, self._metrics
        table = self._metrics = amdgpu_metrics.parse(own.read("gpu_metrics") or b"")

        def either(value: Optional[int], field: str, most: int) -> Optional[int]:
            return first(table, field, most) if value is None else value

        core_c = either(self._celsius("junction", "input"), "hotspot_c", _MOST_C) or None
        memory_c = either(self._celsius("mem", "input"), "memory_c", _MOST_C) or None
        power_w = self._watts("power1_input") or self._watts("power1_average")
        margins = [
            self._identity[limit] - now
            for now, limit in (
                (core_c, "temperature_limit_c"),
                (memory_c, "memory_temperature_limit_c"),
            )
            if now and limit in self._identity
        ]
        return {
            GpuMetric.UTIL_PCT: either(own.number("gpu_busy_percent", most=100), "util_pct", 100),
            GpuMetric.MEMORY_UTIL_PCT: either(
                own.number("mem_busy_percent", most=100), "memory_util_pct", 100
            ),
            GpuMetric.MEMORY_USED_MIB: own.number("mem_info_vram_used", _MIB, _MOST_MIB),
            GpuMetric.TEMPERATURE_C: core_c,
            GpuMetric.MEMORY_TEMPERATURE_C: memory_c,
            GpuMetric.THERMAL_MARGIN_C: min(margins, default=None),
            GpuMetric.POWER_W: either(power_w, "power_w", _MOST_W) or None,
            GpuMetric.CLOCK_MHZ: either(self._clock_mhz("pp_dpm_sclk"), "clock_mhz", _MOST_MHZ),
            GpuMetric.MEMORY_CLOCK_MHZ: either(
                self._clock_mhz("pp_dpm_mclk"), "memory_clock_mhz", _MOST_MHZ
            ),
            GpuMetric.HOLDBACK: amdgpu_metrics.throttle_reasons(before, table),
            GpuMetric.GPU_LINK_RX_MBS: self._link_rx.update(
                known_sum(table.get("link_read_kib", ()))
            ),
            GpuMetric.GPU_LINK_TX_MBS: self._link_tx.update(
                known_sum(table.get("link_written_kib", ()))
            ),
        }

    def _read_health(self, values: Values) -> Dict[str, Any]:
        own, table = self._own, self._metrics
        # The files give the last hop, which may be inside the module, and the table the slot's.
        widths = (
            own.number("current_link_width", most=_MOST_LANES),
            first(table, "pcie_width", _MOST_LANES),
        )
        speeds = self._link_gts("current_link_speed"), (first(table, "pcie_tenths_gts") or 0) / 10
        self._pcie_gen = min(filter(None, map(_generation, speeds)), default=None)
        users = own.ask(
            "processes", lambda: amdgpu_kfd.users_of(self._files, self._pci, self._partitions())
        )
        is_unused = users == {} and self._files.exists(amdgpu_kfd.PROCESSES)
        replays = own.number("pcie_replay_count")
        return dict(
            self._ras.read(self._files.names(self._folder + "ras")),
            pcie_width=min(filter(None, widths), default=None),
            pcie_replays=first(table, "pcie_replays") if replays is None else replays,
            gpu_links_up=self._links_up(table.get("link_states", [])),
            memory_held=self._is_memory_held(values, is_unused),
            processes=[
                {"pid": pid, "memory_mib": size and min(size >> 20, _MOST_MIB)}
                for pid, size in sorted((users or {}).items())[:32]
            ],
            processes_unknown=users is None or None,
        )

    def _links_up(self, states: List[Optional[int]]) -> Optional[int]:
        """A link that is not wired reads as down or has no state, so there is no total to give."""
        stated = {link for link, state in enumerate(states) if state is not None}
        self._stated_links |= stated
        return states.count(1) if stated and stated == self._stated_links else None

    def _is_memory_held(self, values: Values, is_unused: bool) -> bool:
        """kfd sees no graphics programs, so this is said only of the Instinct models."""
        used, util = values[GpuMetric.MEMORY_USED_MIB], values[GpuMetric.UTIL_PCT]
        total = self._identity.get("memory_total_mib")
        is_held = (
            is_unused
            and "Instinct" in self._identity.get("model", "")
            and (util is not None and util < IDLE_PCT)
            and bool(used and total and used > HELD_SHARE * total)
        )
        self._held_readings = self._held_readings + 1 if is_held else 0
        return self._held_readings >= _HELD_FOR_READINGS


def _generation(gts: Optional[float]) -> Optional[int]:
    return sum(rate <= (gts or 0) for rate in _LANE_RATES_GTS) or None
