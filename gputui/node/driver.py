"""All of a node's GPUs, each read on its own thread, so that a hung one blocks no other."""

from typing import Any, Callable, Dict, List, Optional

from .backend import HUNG_AFTER_S as HUNG_AFTER_S
from .backend import SAMPLES_PER_HEALTH, Backend, GpuReading
from .backend import SLOW_AFTER_S as SLOW_AFTER_S
from .background_call import BackgroundCall, run_all
from .files import Files
from .nvml_backend import STARTS_WITHIN_S as STARTS_WITHIN_S
from .nvml_backend import NvmlBackend
from .nvml_device import Device
from .processes import Description, describe_processes
from .wire import GpuMetric

Report = Dict[str, Any]

READ_WAIT_S = 0.3

_NO_READING = GpuReading("slow", {}, {}, {})


def bare_report(state: str, detail: Optional[str] = None) -> Report:
    return {"state": state, "detail": detail, "version": None, "gpus": [], "xids": []}


class GpuPoller:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._polls = 0
        self._info = BackgroundCall(backend.read_info)
        self._reads: List[BackgroundCall[GpuReading]] = []
        self._pids: List[int] = []
        self._processes = BackgroundCall(lambda: describe_processes(backend.files, self._pids))

    def poll(self) -> Report:
        """What is known now. It returns promptly, whatever the driver does."""
        stuck = any(read.busy_for_s > SLOW_AFTER_S for read in self._reads)
        if self._polls % SAMPLES_PER_HEALTH == 0 and not stuck:
            run_all([self._info], READ_WAIT_S)
        self._polls += 1
        info, starts_within_s = self._info.result, self._backend.starts_within_s
        if info is None:
            return bare_report("hung" if self._info.busy_for_s >= starts_within_s else "starting")
        if info.gpu_count != len(self._reads):
            self._reads = list(map(self._call_of, self._backend.readers(info.gpu_count)))
        run_all(self._reads, READ_WAIT_S)
        readings = [_reading_of(read, starts_within_s) for read in self._reads]
        self._look_up_processes(readings)
        all_hung = bool(readings) and all(reading.state == "hung" for reading in readings)
        return dict(
            bare_report("hung" if all_hung else info.state, info.detail),
            version=info.version,
            gpus=[gpu_report(reading, self._processes.result or {}) for reading in readings],
            xids=self._backend.take_xids(),
        )

    def _call_of(self, read: Callable[[], GpuReading]) -> "BackgroundCall[GpuReading]":
        """The demo overrides it, to read without threads."""
        return BackgroundCall(read)

    def _look_up_processes(self, readings: List[GpuReading]) -> None:
        self._pids = sorted({p["pid"] for r in readings for p in r.health.get("processes", ())})
        if self._pids != sorted(self._processes.result or ()):
            run_all([self._processes], READ_WAIT_S)


def gpu_report(reading: GpuReading, known: Dict[int, Description]) -> Report:
    processes = [dict(p, **known.get(p["pid"], {})) for p in reading.health.get("processes", ())]
    return {
        "identity": reading.identity,
        "health": dict(reading.health, state=reading.state, processes=processes),
        "values": [reading.values.get(metric) for metric in GpuMetric],
    }


def _reading_of(read: "BackgroundCall[GpuReading]", starts_within_s: float) -> GpuReading:
    waited_s = read.busy_for_s
    last = read.result or (_NO_READING if read.busy else _NO_READING._replace(state="unreadable"))
    if waited_s < SLOW_AFTER_S:
        return last
    hung_after_s = starts_within_s if read.result is None else HUNG_AFTER_S
    return last._replace(state="hung" if waited_s >= hung_after_s else "slow", values={})


# Released names.
PATIENCE_S = READ_WAIT_S


class Driver(GpuPoller):
    def __init__(
        self, nvml: Any, files: Files, device: Callable[[Any, int], Device] = Device
    ) -> None:
        super().__init__(NvmlBackend(files, nvml, device))
