"""Watches the hardware while a check's command runs, through the agent's own readers."""

import json
import os
import time
from typing import Any, Callable, Dict, List, Optional, Set

from .agent import Agent
from .backend import SAMPLES_PER_HEALTH
from .driver import STARTS_WITHIN_S, Report
from .kernel_log import thin_lines
from .thinning import thin
from .wire import GpuMetric, HostMetric, ThrottleReason
from .xid_lines import kind_of_bare_xid

_SHUTDOWN_MARGIN_C = 3
# For GPUs that report only a thermal margin. They shut down at about -8.
_LEAST_MARGIN_C = -5
# For a GPU that states no shutdown temperature. It is that of an MI300X's hotspot.
_USUAL_SHUTDOWN_C = 110
_MAX_LINES = 200
_SHUTDOWN_LIMITS = {
    GpuMetric.TEMPERATURE_C: "shutdown_temperature_c",
    GpuMetric.MEMORY_TEMPERATURE_C: "memory_shutdown_temperature_c",
}
# With no driver, no GPU can be in use or be loaded.
_NO_DRIVER = ("no-library", "not-loaded")
# Nor can one in these states.
_OUT_OF_REACH = ("lost", "reset-required", "hung", "denied")
_RELEASED_WITHIN_S = _LISTED_WITHIN_S = 10
_PEAKS = {
    "max_temperature_c": GpuMetric.TEMPERATURE_C,
    "max_memory_temperature_c": GpuMetric.MEMORY_TEMPERATURE_C,
    "max_power_w": GpuMetric.POWER_W,
    "max_pcie_gen": GpuMetric.PCIE_GEN,
}
_THROTTLED = (
    ThrottleReason.THERMAL
    | ThrottleReason.HARDWARE_THERMAL
    | ThrottleReason.HARDWARE_SLOWDOWN
    | ThrottleReason.POWER_BRAKE
)


class HardwareWatch:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._reports: Dict[str, Report] = {}
        self._rows: List[List[Optional[float]]] = []
        self._kernel_lines: List[str] = []
        self._xids: List[List[int]] = []
        self._peaks: Dict[int, Dict[str, float]] = {}
        self._throttled: Dict[int, List[int]] = {}
        self._at_limit: Dict[int, List[int]] = {}
        self._reset_gpus: Set[int] = set()
        self._began = time.monotonic()
        self._poll()
        self._poll_while(lambda: self._is_starting, self._began + STARTS_WITHIN_S + 2)
        self._poll_while(lambda: bool(self._unlisted_gpus), time.monotonic() + _LISTED_WITHIN_S)
        self._health_before = self._reports["health"]
        self._pids_before = self._pids
        self._reset_gpus.clear()
        self._sent_before = agent.sent_bytes
        self._kernel_lines, self._xids, self._began = [], [], time.monotonic()

    @property
    def busy_with(self) -> Optional[str]:
        for index, gpu in enumerate(self._reports["health"]["gpus"]):
            for process in gpu["processes"]:
                owner = " of " + process["user"] if process.get("user") else ""
                return "GPU {} is in use by pid {}{}".format(index, process["pid"], owner)
        return None

    @property
    def unguarded(self) -> Optional[str]:
        """What the guards cannot see of a GPU that a load would reach."""
        for index in self._unlisted_gpus:
            return f"the processes on GPU {index} cannot be listed"
        for index, (gpu, row) in enumerate(zip(self._reports["health"]["gpus"], self._rows)):
            heat = row[GpuMetric.TEMPERATURE_C], row[GpuMetric.THERMAL_MARGIN_C]
            if gpu["state"] not in _OUT_OF_REACH and heat == (None, None):
                return f"GPU {index} gives no temperature"
        return None

    @property
    def unreadable(self) -> Optional[str]:
        """The state of the driver or its GPUs, if they give the guards nothing to watch."""
        health = self._reports["health"]
        states = [gpu["state"] for gpu in health["gpus"]]
        if states:
            return None if "ok" in states else str(states[0])
        has_driver = health["driver"] not in _NO_DRIVER
        return (
            health["driver"] if has_driver and self._reports["inventory"]["gpus_on_bus"] else None
        )

    @property
    def overheating_gpu(self) -> Optional[int]:
        for index, (gpu, row) in enumerate(zip(self._reports["inventory"]["gpus"], self._rows)):
            for metric, limit in _SHUTDOWN_LIMITS.items():
                now_c, shutdown_c = row[metric], gpu.get(limit) or _USUAL_SHUTDOWN_C
                if now_c and now_c >= shutdown_c - _SHUTDOWN_MARGIN_C:
                    return index
            margin_c = row[GpuMetric.THERMAL_MARGIN_C]
            if margin_c is not None and margin_c <= _LEAST_MARGIN_C:
                return index
        return None

    def sample(self) -> None:
        self._poll()
        for index, row in enumerate(self._rows):
            peaks = self._peaks.setdefault(index, {})
            for name, metric in _PEAKS.items():
                value = row[metric]
                if value is not None:
                    peaks[name] = max(value, peaks.get(name, value))
            throttle_reasons = row[GpuMetric.HOLDBACK]
            if throttle_reasons is not None:
                counts = self._throttled.setdefault(index, [0, 0])
                counts[bool(int(throttle_reasons) & _THROTTLED)] += 1
                peaks["throttled_share"] = counts[True] / sum(counts)
            margin_c = row[GpuMetric.THERMAL_MARGIN_C]
            # Where the driver does not say, a GPU is throttled while it is at its limit.
            if index not in self._throttled and margin_c is not None:
                counts = self._at_limit.setdefault(index, [0, 0])
                counts[margin_c <= 0] += 1
                peaks["throttled_share"] = counts[True] / sum(counts)

    def await_release(self) -> None:
        """amdgpu lists an ended process until its memory is free. The next step would refuse."""
        self._poll_while(
            lambda: any(map(_has_ended, self._pids - self._pids_before)),
            time.monotonic() + _RELEASED_WITHIN_S,
        )

    def step_report(self) -> Dict[str, Any]:
        for _ in range(SAMPLES_PER_HEALTH + 1):  # so that the slow counters are read once more
            self._poll()
        return {
            "inventory": self._reports["inventory"],
            "health_before": self._health_before,
            "health_after": self._reports["health"],
            "kernel_lines": self._kernel_lines,
            "xids": self._xids,
            "reset_gpus": sorted(self._reset_gpus),
            "port_sent_bytes": {
                port: sent - self._sent_before[port]
                for port, sent in self._agent.sent_bytes.items()
                if sent >= self._sent_before.get(port, sent + 1)
            },
            "readings": self._rows,
            "load": [self._peaks[index] for index in sorted(self._peaks)],
        }

    @property
    def _pids(self) -> Set[int]:
        return {each["pid"] for gpu in self._reports["health"]["gpus"] for each in gpu["processes"]}

    @property
    def _unlisted_gpus(self) -> List[int]:
        """Those whose processes are unknown. A slow list arrives with the next health report."""
        gpus = enumerate(self._reports["health"]["gpus"])
        return [i for i, gpu in gpus if gpu["state"] == "ok" and gpu.get("processes_unknown")]

    @property
    def _is_starting(self) -> bool:
        health = self._reports["health"]
        return health["driver"] == "starting" or any(g["state"] == "slow" for g in health["gpus"])

    def _poll_while(self, condition: Callable[[], bool], give_up_at: float) -> None:
        while condition() and time.monotonic() < give_up_at:
            time.sleep(0.05)
            self._poll()

    def _poll(self) -> None:
        for message in map(json.loads, self._agent.tick(paused=False).decode().splitlines()):
            if isinstance(message, list):
                starts = range(len(HostMetric), len(message), len(GpuMetric))
                self._rows = [message[start : start + len(GpuMetric)] for start in starts]
            elif message["type"] == "kernel":
                watched_s = time.monotonic() - self._began + 1
                new = [text for _, age_s, text in message["lines"] if age_s <= watched_s]
                self._kernel_lines = thin_lines(self._kernel_lines + new, _MAX_LINES)
            elif message["type"] == "xids":
                self._xids = thin(self._xids + message["events"], kind_of_bare_xid, _MAX_LINES)
            else:
                self._reports[message["type"]] = message
        states = [gpu["state"] for gpu in self._reports["health"]["gpus"]]
        self._reset_gpus.update(i for i, state in enumerate(states) if state == "resetting")

    testimony = step_report  # its released name


def _has_ended(pid: int) -> bool:
    return not os.path.exists(f"/proc/{pid}")


# Released names.
Witness = HardwareWatch
