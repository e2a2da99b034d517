"""One NVIDIA GPU, read through pynvml into vendor-neutral values."""

import collections
import ctypes
from typing import Any, Deque, Dict, List, NamedTuple, Optional, Sequence, Set

from .rates import Rate, known_sum
from .wire import GpuMetric, Holdback

Values = Dict[GpuMetric, Optional[float]]

SAMPLES_PER_HEALTH = 10

_NOT_SUPPORTED, _NO_PERMISSION, _GPU_LOST, _RESET_REQUIRED = 3, 4, 15, 16
_CGROUP_BLOCK, _UNKNOWN_ERROR = 17, 999

_FIELD_MEMORY_TEMPERATURE = 82
_FIELD_LINK_COUNT = 91
_FIELD_LINK_TX_KIB, _FIELD_LINK_RX_KIB = 138, 139
_FIELD_RECOVERY_ACTION = 230
# One of each set answers: the first on Ampere and older, then Hopper's, then Blackwell's.
_FIELDS_LINK_ERRORS = ((38, 45, 52), (161, 163), (208, 221))
_FIELDS_LINK_RECOVERIES = ((59,), (162,), (215,))
_ALL_LINKS = 0xFFFFFFFF
_MAX_LINKS = 36
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
# Drivers mark "no value" with numbers near the top of the type.
_PLACEHOLDER = 0x7FFFFFF0
_PLACEHOLDER_64 = 1 << 62

_XID_EVENTS = 0x8
_HOLDBACKS = {
    0x1: Holdback.IDLE,
    0x2 | 0x10 | 0x100: Holdback.SETTING,
    0x4: Holdback.POWER_CAP,
    0x8: Holdback.HARDWARE_SLOWDOWN,
    0x20: Holdback.THERMAL,
    0x40: Holdback.HARDWARE_THERMAL,
    0x80: Holdback.POWER_BRAKE,
    ~0x1FF: Holdback.OTHER,
}
_RECOVERY_ACTIONS = {0: "none", 2: "reboot", 7: "reboot", 3: "drain", 5: "drain"}
_FABRIC_STATES = {1: "not-started", 2: "starting"}


class Reading(NamedTuple):
    state: str
    identity: Dict[str, Any]
    health: Dict[str, Any]
    values: Values


class Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._index = index
        self._handle: Any = None
        self._event_set: Any = None
        self._errors: Set[int] = set()
        self._identity: Dict[str, Any] = {}
        self._health: Dict[str, Any] = {}
        self._slow_values: Values = {}
        self._samples = 0
        self._link_rx, self._link_tx = Rate(1024 / 1e6), Rate(1024 / 1e6)
        self.xids: Deque[int] = collections.deque(maxlen=64)

    def read(self) -> Reading:
        """Blocks for as long as the driver does."""
        self._errors = set()
        if self._handle is None:
            self._attach()
        if self._handle is None:
            return Reading(self._state({}), {}, {}, {})
        if self._collect_xids() or self._samples % SAMPLES_PER_HEALTH == 0:
            self._identity.update(_known(self._read_identity()))
            self._health = self._read_health()
            self._slow_values = self._read_traffic()
        self._samples += 1
        values = self._read_values()
        state = self._state(values)
        if state != "ok":
            self._samples = 0  # so that a GPU that comes back is read afresh
            return Reading(state, dict(self._identity), _known(self._health), {})
        values.update(self._slow_values)
        return Reading(state, dict(self._identity), _known(self._health), values)

    def _state(self, values: Values) -> str:
        if _GPU_LOST in self._errors:
            return "lost"
        if _RESET_REQUIRED in self._errors:
            return "reset-required"
        if any(value is not None for value in values.values()):
            return "ok"
        if self._errors & {_NO_PERMISSION, _CGROUP_BLOCK}:
            return "denied"
        return "lost" if _UNKNOWN_ERROR in self._errors else "unreadable"

    def _call(self, function: str, *arguments: Any) -> Any:
        """The function's answer, or None. A failure costs this one value."""
        try:
            return getattr(self._nvml, function)(*arguments)
        except self._nvml.NVMLError as error:
            self._errors.add(error.value)
        except UnicodeDecodeError as error:
            return error.object.decode("utf-8", "replace")
        except AttributeError:
            pass  # this pynvml lacks the call
        return None

    def _get(self, name: str, *arguments: Any) -> Any:
        return self._call("nvmlDeviceGet" + name, self._handle, *arguments)

    def _number(self, name: str, *arguments: Any) -> Optional[int]:
        value = self._get(name, *arguments)
        return value if value is not None and value < _PLACEHOLDER else None

    def _fields(self, ids: Sequence[Any]) -> List[Optional[int]]:
        fields = self._get("FieldValues", ids) if ids else None
        return [None] * len(ids) if fields is None else [_field_value(field) for field in fields]

    def _attach(self) -> None:
        self._handle = self._call("nvmlDeviceGetHandleByIndex", self._index)
        if self._handle is not None:
            # A set of its own, because a lost GPU can no longer say which one it is.
            self._event_set = self._call("nvmlEventSetCreate")
        if self._event_set is not None:
            self._call("nvmlDeviceRegisterEvents", self._handle, _XID_EVENTS, self._event_set)
        if self._errors:
            self._event_set = None

    def _collect_xids(self) -> bool:
        collected = 0
        while self._event_set is not None and collected < 64:
            event = self._call("nvmlEventSetWait_v2", self._event_set, 0)
            if event is None:
                break
            self.xids.append(event.eventData)
            collected += 1
        return collected > 0

    def _memory(self) -> Any:
        return self._get("MemoryInfo", self._nvml.nvmlMemory_v2) or self._get("MemoryInfo")

    def _read_identity(self) -> Dict[str, Any]:
        errors_so_far, self._errors = self._errors, set()
        memory = self._memory()
        shares_host_memory = memory is None and _NOT_SUPPORTED in self._errors
        self._errors |= errors_so_far
        pci, mig = self._get("PciInfo"), self._get("MigMode")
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
        }

    def _read_health(self) -> Dict[str, Any]:
        rows = self._get("RemappedRows") or (None, None, None, None)
        retirement_pending = self._get("RetiredPagesPendingStatus") if rows[2] is None else None
        recovery, link_count = self._fields([_FIELD_RECOVERY_ACTION, _FIELD_LINK_COUNT])
        links = range(min(_MAX_LINKS, _MAX_LINKS if link_count is None else link_count))
        states = [self._get("NvLinkState", link) for link in links]
        present = [link for link in links if states[link] is not None]
        return {
            "ecc_corrected": _count(self._get("TotalEccErrors", 0, 1)),
            "ecc_uncorrected": _count(self._get("TotalEccErrors", 1, 1)),
            "ecc_uncorrected_since_reset": _count(self._get("TotalEccErrors", 1, 0)),
            "remapped_rows": known_sum(rows[:2]),
            "remap_pending": _flag(known_sum([rows[2], retirement_pending])),
            "remap_failed": _flag(rows[3]),
            "sram_worn_out": self._sram_worn_out(),
            "recovery": None if recovery is None else _RECOVERY_ACTIONS.get(recovery, "reset"),
            "pcie_width": self._number("CurrPcieLinkWidth") or None,
            "pcie_replays": self._get("PcieReplayCounter"),
            "gpu_links": len(present) or None,
            "gpu_links_up": states.count(1) if present else None,
            "gpu_link_errors": self._link_counter(_FIELDS_LINK_ERRORS, present),
            "gpu_link_recoveries": self._link_counter(_FIELDS_LINK_RECOVERIES, present),
            "fabric": self._fabric(),
            "reports_xids": self._event_set is not None,
            "processes": [
                {"pid": p.pid, "memory_mib": p.usedGpuMemory and p.usedGpuMemory >> 20}
                for p in (self._get("ComputeRunningProcesses") or [])[:32]
            ],
        }

    def _link_counter(self, choices: Sequence[Sequence[int]], links: List[int]) -> Optional[int]:
        totals, *per_link = choices
        candidates: List[List[Any]] = [[(f, n) for f in ids for n in links] for ids in per_link]
        for ids in [*candidates, list(totals) if links else []]:
            total = known_sum(self._fields(ids))
            if total is not None:
                return total
        return None

    def _sram_worn_out(self) -> Optional[bool]:
        status = self._nvml.c_nvmlEccSramErrorStatus_v1_t()
        answered = self._get("SramEccErrorStatus", ctypes.pointer(status)) is not None
        return bool(status.bThresholdExceeded) if answered else None

    def _fabric(self) -> Optional[str]:
        info = self._nvml.c_nvmlGpuFabricInfoV_t()
        if self._get("GpuFabricInfoV", ctypes.pointer(info)) is None or info.state == 0:
            return None
        return _FABRIC_STATES.get(info.state, "ready" if info.status == 0 else "failed")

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
        use, memory = self._get("UtilizationRates"), self._memory()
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
            GpuMetric.HOLDBACK: None if reasons is None else holdback_of(reasons),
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


def holdback_of(clock_event_reasons: int) -> int:
    return sum(flag for bits, flag in _HOLDBACKS.items() if clock_event_reasons & bits)


def _field_value(field: Any) -> Optional[int]:
    if field.nvmlReturn != 0 or field.valueType >= len(_VALUE_MEMBERS):
        return None
    return _count(getattr(field.value, _VALUE_MEMBERS[field.valueType]))


def _count(value: Optional[float]) -> Optional[int]:
    return int(value) if value is not None and 0 <= value < _PLACEHOLDER_64 else None


def _temperature(celsius: Optional[int]) -> Optional[int]:
    """A sensor that is not fitted reads 0, or a placeholder."""
    return celsius if celsius is not None and 0 < celsius < 200 else None


def _thousandths(value: Optional[int]) -> Optional[int]:
    return None if value is None else round(value / 1000)


def _flag(value: Optional[int]) -> Optional[bool]:
    return None if value is None else bool(value)


def _known(fields: Dict[str, Any]) -> Dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
