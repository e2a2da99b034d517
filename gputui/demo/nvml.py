"""pynvml's interface over simulated GPUs, for the real agent to read."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import pynvml

from gputui.demo.hardware import (
    FULL_CLOCK_MHZ,
    HBM_LIMIT_C,
    MODEL,
    SimulatedGpu,
    SimulatedNode,
)
from gputui.node.agent import Agent
from gputui.node.backend import GpuReading
from gputui.node.backends import backend_of
from gputui.node.background_call import BackgroundCall
from gputui.node.driver import GpuPoller
from gputui.node.nvml_backend import NvmlBackend
from gputui.node.nvml_device import Device

_LINKS = 18
_MEMORY_MIB = 81_559

# Each answers nvmlDeviceGet<name>. Any other query is not supported.
_QUERIES: dict[str, Callable[..., Any]] = {
    "Name": lambda gpu: MODEL,
    "UUID": lambda gpu: f"GPU-{gpu.serial}",
    "Serial": lambda gpu: gpu.serial,
    "VbiosVersion": lambda gpu: "96.00.00.00.00",
    "PciInfo": lambda gpu: SimpleNamespace(domain=0, bus=gpu.bus, device=0),
    "MaxClockInfo": lambda gpu, clock: FULL_CLOCK_MHZ,
    "EnforcedPowerLimit": lambda gpu: 700_000,
    "TemperatureThreshold": lambda gpu, kind: {0: 92, 2: HBM_LIMIT_C}.get(kind, 87),
    "MaxPcieLinkGeneration": lambda gpu: 5,
    "MaxPcieLinkWidth": lambda gpu: 16,
    "CurrPcieLinkGeneration": lambda gpu: 5 if gpu.pid else 1,
    "CurrPcieLinkWidth": lambda gpu: gpu.pcie_width,
    "PcieReplayCounter": lambda gpu: 0,
    "PcieThroughput": lambda gpu, received: int(gpu.pcie_rx_mbs * (1000 if received else 200)),
    "UtilizationRates": lambda gpu: SimpleNamespace(
        gpu=round(gpu.util_pct), memory=round(gpu.memory_util_pct)
    ),
    "MemoryInfo": lambda gpu, version=None: SimpleNamespace(
        total=_MEMORY_MIB << 20, used=gpu.memory_mib << 20
    ),
    "TemperatureV": lambda gpu, sensor: round(gpu.core_c),
    "PowerUsage": lambda gpu: int(gpu.power_w * 1000),
    "ClockInfo": lambda gpu, clock: 2619 if clock == 2 else round(gpu.clock_mhz),
    "CurrentClocksEventReasons": lambda gpu: (
        0x20 if gpu.throttled else 0x1 if gpu.pid is None else 0x4 if gpu.power_w > 650 else 0
    ),
    "TotalEccErrors": lambda gpu, uncorrected, lifetime: (
        gpu.ecc_corrected
        if not uncorrected
        else gpu.ecc_uncorrected
        if lifetime
        else gpu.ecc_uncorrected_since_reset
    ),
    "RemappedRows": lambda gpu: (0, gpu.ecc_uncorrected, gpu.ecc_uncorrected_since_reset, 0),
    "NvLinkState": lambda gpu, link: 1,
    "ComputeRunningProcesses": lambda gpu: (
        [SimpleNamespace(pid=gpu.pid, usedGpuMemory=gpu.memory_mib << 20)] if gpu.pid else []
    ),
    "FieldValues": lambda gpu, ids: [_field(gpu, field) for field in ids],
}


def _field(gpu: SimulatedGpu, field: int | tuple[int, int]) -> SimpleNamespace:
    fields = {
        82: round(gpu.hbm_c),
        91: _LINKS,
        138: gpu.link_kib,
        139: gpu.link_kib,
        161: 0,
        162: 0,
    }
    value = fields.get(field if isinstance(field, int) else field[0])
    return SimpleNamespace(
        nvmlReturn=pynvml.NVML_ERROR_NOT_SUPPORTED if value is None else 0,
        valueType=pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG,
        value=SimpleNamespace(ullVal=value),
    )


class _SimulatedDevice(Device):
    def gpm_metrics(self, ids: Sequence[int]) -> list[float | None]:
        """SMs, tensor cores and DRAM."""
        use = self.get("UtilizationRates") or SimpleNamespace(gpu=0, memory=0)
        return [0.9 * use.gpu, 0.9 * max(0, use.gpu - use.memory), 0.8 * use.memory]


class _DirectCall(BackgroundCall[GpuReading]):
    """A simulated GPU never hangs, and hundreds of threads would slow the demo's server."""

    def start(self) -> None:
        self.result = self._work()


class _InProcessPoller(GpuPoller):
    def release(self) -> bool:
        return True

    def _call_of(self, read: Callable[[], GpuReading]) -> BackgroundCall[GpuReading]:
        return _DirectCall(read)


def simulated_agent(
    node: SimulatedNode, timings_dir: str | None = None, timings_every: int = 1
) -> Agent:
    """A back end that reads files needs no stand-in: the node has those files."""
    files, kind = node.files, backend_of(node.files)
    nvml = _simulated_nvml(node.gpus)
    backend = NvmlBackend(files, nvml, _SimulatedDevice) if kind is NvmlBackend else kind(files)
    poller = _InProcessPoller(backend)
    return Agent(files, poller, timings_dir=timings_dir, timings_every=timings_every)


def _simulated_nvml(gpus: Sequence[SimulatedGpu]) -> SimpleNamespace:
    def device_query(answer: Callable[..., Any]) -> Callable[..., Any]:
        def query(gpu: SimulatedGpu, *arguments: Any) -> Any:
            if gpu.lost:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            return answer(gpu, *arguments)

        return query

    def next_xid(event_set: list[SimulatedGpu], timeout_ms: int) -> SimpleNamespace:
        if not event_set[0].xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=event_set[0].xids.pop(0))

    return SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        nvmlMemory_v2=pynvml.nvmlMemory_v2,
        c_nvmlEccSramErrorStatus_v1_t=pynvml.c_nvmlEccSramErrorStatus_v1_t,
        c_nvmlGpuFabricInfoV_t=pynvml.c_nvmlGpuFabricInfoV_t,
        nvmlInit=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "simulated",
        nvmlDeviceGetCount=lambda: len(gpus),
        nvmlDeviceGetHandleByIndex=gpus.__getitem__,
        nvmlEventSetCreate=list,
        nvmlDeviceRegisterEvents=lambda gpu, kinds, event_set: event_set.append(gpu),
        nvmlEventSetWait_v2=next_xid,
        **{f"nvmlDeviceGet{name}": device_query(answer) for name, answer in _QUERIES.items()},
    )
