"""One NVIDIA GPU, read through pynvml into vendor-neutral values."""

import collections
import itertools
from typing import Any, Deque, Dict, List, Optional, Sequence, Tuple

from .backend import SAMPLES_PER_HEALTH as SAMPLES_PER_HEALTH
from .backend import GpuReading, known
from .backend import Values as Values
from .nvml_device import Device
from .rates import Rate, known_sum
from .wire import GpuMetric, ThrottleReason

_NOT_SUPPORTED, _NO_PERMISSION, _GPU_LOST, _RESET_REQUIRED = 3, 4, 15, 16
_CGROUP_BLOCK, _UNKNOWN_ERROR = 17, 999

_FIELD_MEMORY_TEMPERATURE = 82
_FIELD_LINK_COUNT = 91
_FIELD_LINK_TX_KIB, _FIELD_LINK_RX_KIB = 138, 139
_FIELD_RECOVERY_ACTION = 230
# One of each set answers: the first on Ampere and older, then Hopper's, then Blackwell's.
_FIELDS_LINK_ERRORS = ((38, 45, 52), (161, 163))
_FIELDS_LINK_UNCORRECTED = ((), (208, 221))
_FIELDS_LINK_RECOVERIES = ((59,), (162,), (215,))
_ALL_LINKS = 0xFFFFFFFF
_MAX_LINKS = 36
# Drivers mark "no value" with numbers near the top of the type.
_PLACEHOLDER = 0x7FFFFFF0
_PLACEHOLDER_64 = 1 << 62

_GPM_METRICS = {
    2: GpuMetric.SM_ACTIVE_PCT,
    5: GpuMetric.TENSOR_ACTIVE_PCT,
    10: GpuMetric.DRAM_ACTIVE_PCT,
}
# GPM gives a mean between two samples, so it is also asked this often at the start.
_EARLY_GPM_SAMPLES = 2
_MAX_XIDS = 64
_XIDS_PER_CODE = 8

_THROTTLE_REASONS = {
    0x1: ThrottleReason.IDLE,
    0x2 | 0x10 | 0x100: ThrottleReason.SETTING,
    0x4: ThrottleReason.POWER_CAP,
    0x8: ThrottleReason.HARDWARE_SLOWDOWN,
    0x20: ThrottleReason.THERMAL,
    0x40: ThrottleReason.HARDWARE_THERMAL,
    0x80: ThrottleReason.POWER_BRAKE,
    ~0x1FF: ThrottleReason.OTHER,
}
_RECOVERY_ACTIONS = {0: "none", 2: "reboot", 7: "reboot", 3: "drain", 5: "imex"}
_FABRIC_STATES = {1: "not-started", 2: "starting"}
_FABRIC_FLAGS = {
    0: "degraded-bandwidth",
    2: "route-recovery",
    4: "route-unhealthy",
    6: "timeout-recovery",
}


class Gpu:
    def __init__(self, nvml: Any, index: int, device: Optional[Device] = None) -> None:
        self.device = device or Device(nvml, index)
        self._get = self.device.get
        self._identity: Dict[str, Any] = {}
        self._health: Dict[str, Any] = {}
        self._slow_values: Values = {}
        self._activity: Values = {}
        self._samples = 0
        self._link_rx, self._link_tx = Rate(1024 / 1e6), Rate(1024 / 1e6)
        self.xids: Deque[int] = collections.deque(maxlen=_MAX_XIDS)
        #: Xids that its event set reported for another GPU, with the address of that GPU's handle.
        self.others_xids: Deque[Tuple[int, int]] = collections.deque(maxlen=_MAX_XIDS)

    def read(self) -> GpuReading:
        """Blocks for as long as the driver does."""
        self.device.errors = set()
        if not self.device.attach():
            return GpuReading(self._state({}), {}, {}, {})
        health_is_due = self._samples % SAMPLES_PER_HEALTH == 0
        if self._collect_xids() or health_is_due:
            self._identity.update(known(self._read_identity()))
            self._health = self._read_health()
            self._slow_values = self._read_traffic()
        if health_is_due or self._samples < _EARLY_GPM_SAMPLES:
            self._activity = self._read_activity()
        self._samples += 1
        values = self._read_values()
        state = self._state(values)
        if state != "ok":
            self._samples = 0  # so that a GPU that comes back is read afresh
            return GpuReading(state, dict(self._identity), known(self._health), {})
        values.update(self._slow_values)
        values.update(self._activity)
        return GpuReading(state, dict(self._identity), known(self._health), values)

    def _state(self, values: Values) -> str:
        errors = self.device.errors
        if _GPU_LOST in errors:
            return "lost"
        if _RESET_REQUIRED in errors:
            return "reset-required"
        if any(value is not None for value in values.values()):
            return "ok"
        if errors & {_NO_PERMISSION, _CGROUP_BLOCK}:
            return "denied"
        return "lost" if _UNKNOWN_ERROR in errors else "unreadable"

    def _number(self, name: str, *arguments: Any) -> Optional[int]:
        value = self._get(name, *arguments)
        return value if value is not None and value < _PLACEHOLDER else None

    def _fields(self, ids: Sequence[Any]) -> List[Optional[int]]:
        return [_count(value) for value in self.device.fields(ids)]

    def _collect_xids(self) -> bool:
        """Keeps only a few of each code, so that a flood of one code leaves room for others."""
        received = False
        for address, code in itertools.islice(iter(self.device.next_xid, None), 16 * _MAX_XIDS):
            received = True
            if address is None or address == self.device.address:
                if self.xids.count(code) < _XIDS_PER_CODE:
                    self.xids.append(code)
            elif (address, code) not in self.others_xids:
                self.others_xids.append((address, code))
        return received

    def _read_identity(self) -> Dict[str, Any]:
        device = self.device
        errors_so_far, device.errors = device.errors, set()
        memory = device.memory()
        shares_host_memory = memory is None and _NOT_SUPPORTED in device.errors
        device.errors |= errors_so_far
        pci, mig = self._get("PciInfo"), self._get("MigMode")
        c2c, ecc = self._get("C2cModeInfoV"), self._get("EccMode")
        return {
            "uuid": self._get("UUID"),
            "serial": self._get("Serial") or None,
            "model": self._get("Name"),
            "firmware": self._get("VbiosVersion"),
            "pci": pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
            "memory_total_mib": memory and memory.total >> 20,
            "shares_host_memory": shares_host_memory,
            "partitioned": mig and mig[0] == 1,
            "max_clock_mhz": self._number("MaxClockInfo", 1),
            "power_limit_w": _thousandths(self._number("EnforcedPowerLimit")),
            "temperature_limit_c": (
                self._number("TemperatureThreshold", 3) or self._number("TemperatureThreshold", 1)
            )
            or None,
            "shutdown_temperature_c": self._number("TemperatureThreshold", 0) or None,
            "memory_temperature_limit_c": self._number("TemperatureThreshold", 2) or None,
            "max_pcie_gen": self._number("MaxPcieLinkGeneration") or None,
            "max_pcie_width": self._number("MaxPcieLinkWidth") or None,
            "superchip": c2c and bool(c2c.isC2cEnabled),
            "default_power_limit_w": _thousandths(self._number("PowerManagementDefaultLimit")),
            "ecc_enabled": ecc and bool(ecc[0]),
            "persistence": _flag(self._get("PersistenceMode")),
        }

    def _read_health(self) -> Dict[str, Any]:
        rows = self._get("RemappedRows") or (None, None, None, None)
        retirement_pending = self._get("RetiredPagesPendingStatus") if rows[2] is None else None
        recovery, link_count = self._fields([_FIELD_RECOVERY_ACTION, _FIELD_LINK_COUNT])
        links = range(min(_MAX_LINKS, _MAX_LINKS if link_count is None else link_count))
        states = [self._get("NvLinkState", link) for link in links]
        present = [link for link in links if states[link] is not None]
        uncorrected = self._link_counter(_FIELDS_LINK_UNCORRECTED, present)
        errors = self._link_counter(_FIELDS_LINK_ERRORS, present)
        sram = self.device.filled("SramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t")
        processes = self._get("ComputeRunningProcesses")
        # With MIG on, NVML lists them only for root.
        should_list = not self._identity.get("partitioned")
        return {
            "ecc_corrected": _count(self._get("TotalEccErrors", 0, 1)),
            "ecc_uncorrected": _count(self._get("TotalEccErrors", 1, 1)),
            "ecc_uncorrected_since_reset": _count(self._get("TotalEccErrors", 1, 0)),
            "remapped_rows": known_sum(rows[:2]),
            "remap_pending": _flag(known_sum([rows[2], retirement_pending])),
            "remap_failed": _flag(rows[3]),
            "sram_worn_out": sram and bool(sram.bThresholdExceeded),
            "repair_pending": _flag(known_sum(self._get("RepairStatus") or ())),
            "memory_unrepairable": _flag(self._get("UnrepairableMemoryFlag_v1")),
            "recovery": None if recovery is None else _RECOVERY_ACTIONS.get(recovery, "reset"),
            "pcie_width": self._number("CurrPcieLinkWidth") or None,
            "pcie_replays": self._get("PcieReplayCounter"),
            "gpu_links": len(present) or None,
            "gpu_links_up": states.count(1) if present else None,
            "gpu_link_errors": known_sum([errors, uncorrected]),
            "gpu_link_uncorrected": uncorrected,
            "gpu_link_recoveries": self._link_counter(_FIELDS_LINK_RECOVERIES, present),
            **self._read_fabric(),
            "reports_xids": self.device.hears_xids(),
            "processes": [
                {"pid": p.pid, "memory_mib": p.usedGpuMemory and p.usedGpuMemory >> 20}
                for p in (processes or [])[:32]
            ],
            "processes_unknown": (processes is None and should_list) or None,
        }

    def _link_counter(self, choices: Sequence[Sequence[int]], links: List[int]) -> Optional[int]:
        totals, *per_link = choices
        candidates: List[List[Any]] = [[(f, n) for f in ids for n in links] for ids in per_link]
        for ids in [*candidates, list(totals) if links else []]:
            total = known_sum(self._fields(ids))
            if total is not None:
                return total
        return None

    def _read_fabric(self) -> Dict[str, Any]:
        info = self.device.filled("GpuFabricInfoV", "c_nvmlGpuFabricInfoV_t")
        # Drivers before R550 have only the call that gives no health.
        info = info or self.device.filled("GpuFabricInfo", "c_nvmlGpuFabricInfo_t")
        if info is None or info.state == 0:
            return {}
        if info.state in _FABRIC_STATES:
            return {"fabric": _FABRIC_STATES[info.state]}
        if info.status == _NOT_SUPPORTED:
            return {}  # a GPU that could join a fabric, in a machine that has none
        return {
            "fabric": "ready" if info.status == 0 else "failed",
            "fabric_clique": info.cliqueId if info.status == 0 else None,
            "fabric_faults": fabric_faults_of(getattr(info, "healthMask", 0)) or None,
        }

    def _read_activity(self) -> Values:
        means = self.device.gpm_metrics(list(_GPM_METRICS)) or ()
        return {
            metric: round(mean, 1) if mean is not None and 0 <= mean <= 100 else None
            for metric, mean in zip(_GPM_METRICS.values(), means)
        }

    def _read_traffic(self) -> Values:
        sent, received = self._fields(
            [(_FIELD_LINK_TX_KIB, _ALL_LINKS), (_FIELD_LINK_RX_KIB, _ALL_LINKS)]
        )
        return {
            GpuMetric.GPU_LINK_TX_MBS: self._link_tx.update(sent),
            GpuMetric.GPU_LINK_RX_MBS: self._link_rx.update(received),
            GpuMetric.PCIE_GEN: self._number("CurrPcieLinkGeneration") or None,
            # Each of these blocks for about 20 ms, which is why they are not read every sample.
            GpuMetric.PCIE_TX_MBS: _thousandths(self._number("PcieThroughput", 0)),
            GpuMetric.PCIE_RX_MBS: _thousandths(self._number("PcieThroughput", 1)),
        }

    def _read_values(self) -> Values:
        use, memory = self._get("UtilizationRates"), self.device.memory()
        core_c = _temperature(self._get("TemperatureV", 0) or self._get("Temperature", 0))
        memory_c = _temperature(self._fields([_FIELD_MEMORY_TEMPERATURE])[0])
        reasons = self._get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._get("CurrentClocksThrottleReasons")
        return {
            GpuMetric.UTIL_PCT: use and use.gpu,
            GpuMetric.MEMORY_UTIL_PCT: use and use.memory,
            GpuMetric.MEMORY_USED_MIB: memory and memory.used >> 20,
            GpuMetric.TEMPERATURE_C: core_c,
            GpuMetric.MEMORY_TEMPERATURE_C: memory_c,
            GpuMetric.THERMAL_MARGIN_C: self._thermal_margin(core_c, memory_c),
            GpuMetric.POWER_W: _thousandths(self._number("PowerUsage")),
            GpuMetric.CLOCK_MHZ: self._number("ClockInfo", 1),
            GpuMetric.MEMORY_CLOCK_MHZ: self._number("ClockInfo", 2),
            GpuMetric.HOLDBACK: None if reasons is None else throttle_reasons_of(reasons),
        }

    def _thermal_margin(self, core_c: Optional[int], memory_c: Optional[int]) -> Optional[int]:
        """Degrees left to the nearest limit. Newer GPUs give a margin, older ones thresholds."""
        margins = [self._number("MarginTemperature")]
        for now, limit in (
            (core_c, self._identity.get("temperature_limit_c")),
            (memory_c, self._identity.get("memory_temperature_limit_c")),
        ):
            if now is not None and limit is not None:
                margins.append(limit - now)
        return min((margin for margin in margins if margin is not None), default=None)


def throttle_reasons_of(clock_event_reasons: int) -> int:
    return sum(flag for bits, flag in _THROTTLE_REASONS.items() if clock_event_reasons & bits)


def fabric_faults_of(health_mask: int) -> List[str]:
    """Each flag has two bits: 0 is unknown, 1 true and 2 false. The configuration has four."""
    faults = [name for shift, name in _FABRIC_FLAGS.items() if health_mask >> shift & 0x3 == 1]
    return faults + ["misconfigured"] * (health_mask >> 8 & 0xF > 1)


def _count(value: Optional[float]) -> Optional[int]:
    return int(value) if value is not None and 0 <= value < _PLACEHOLDER_64 else None


def _temperature(celsius: Optional[int]) -> Optional[int]:
    """A sensor that is not fitted reads 0, or a placeholder."""
    return celsius if celsius is not None and 0 < celsius < 200 else None


def _thousandths(value: Optional[int]) -> Optional[int]:
    return None if value is None else round(value / 1000)


def _flag(value: Optional[int]) -> Optional[bool]:
    return None if value is None else bool(value)


# Released names.
Reading = GpuReading
holdback_of = throttle_reasons_of
