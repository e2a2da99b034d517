"""NVIDIA's GPUs, through NVML."""

import ctypes
import importlib
import os
import re
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional

from .backend import HUNG_AFTER_S, Backend, DriverInfo, GpuReading, pci_classes
from .files import Files
from .gpu import Gpu
from .nvml_device import Device
from .wire import MAX_GPUS

if TYPE_CHECKING:
    from .programs import Item, Programs

#: Without persistence mode the first calls start every GPU, at some seconds each.
STARTS_WITHIN_S = 45.0

_NVIDIA = 0x10DE
_DISPLAY_CLASS = 0x03
_OTHER_BRIDGE_CLASS = 0x0680
_INIT_ERRORS = {
    4: "denied",
    9: "not-loaded",
    12: "no-library",
    15: "gpu-lost",
    16: "gpu-lost",
    17: "denied",
    18: "mismatch",
}
# The GPU Operator keeps the driver in a container's root, where the loader does not look.
_OPERATOR_LIBRARIES = [
    f"/run/nvidia/driver/usr/{folder}/libnvidia-ml.so.1"
    for folder in ("lib64", f"lib/{os.uname().machine}-linux-gnu")
]


class NvmlBackend(Backend):
    vendor = "nvidia"
    device_files = r"/dev/nvidia\d+"
    known_holders = ("nv-hostengine", "dcgm-exporter", "nvidia-smi", "nvtop", "nvitop")
    # On Ampere's NVSwitch systems a reset even needs Fabric Manager.
    part_of_the_driver = ("nvidia-persiste", "nv-fabricmanage")

    def __init__(
        self, files: Files, nvml: Any = None, device: Callable[[Any, int], Device] = Device
    ) -> None:
        super().__init__(files)
        self._nvml: Any = nvml or importlib.import_module("pynvml")
        self._device = device
        self._initialised = False
        self._gpus: List[Gpu] = []
        is_persistent = files.exists("/run/nvidia-persistenced/socket")
        self.starts_within_s = HUNG_AFTER_S if is_persistent else STARTS_WITHIN_S

    @classmethod
    def gpus_on_bus(cls, files: Files) -> List[str]:
        classes = pci_classes(files, _NVIDIA)
        return sorted(address for address in classes if classes[address] >> 8 == _DISPLAY_CLASS)

    @classmethod
    def other_holders(cls, files: Files, pids: List[int]) -> List[int]:
        """Where there are device files, they decide: a daemon may keep NVML mapped once closed."""
        if files.exists("/dev/nvidiactl"):
            return []
        library = re.compile(r"/lib(?:nvidia-ml|cuda)\.so")
        return [pid for pid in pids if library.search(files.text(f"/proc/{pid}/maps"))]

    @classmethod
    def evidence(cls, files: Files, quick: "Programs", slow: "Programs") -> Dict[str, "Item"]:
        return {
            "nvidia-smi": quick.run(["nvidia-smi", "-q"]),
            "nvidia-bug-report": slow.as_root(["nvidia-bug-report.sh"], "nvidia-bug-report.log"),
        }

    def read_info(self) -> DriverInfo:
        try:
            if not self._initialised:
                self._initialise()
                self._initialised = True
            count = min(self._nvml.nvmlDeviceGetCount(), MAX_GPUS)
        except self._nvml.NVMLError as error:
            return DriverInfo(_INIT_ERRORS.get(error.value, "failed"), f"NVML error {error.value}")
        try:
            version = self._nvml.nvmlSystemGetDriverVersion()
        except (self._nvml.NVMLError, UnicodeDecodeError):
            version = None
        return DriverInfo("ok", version=version, gpu_count=count)

    def readers(self, gpu_count: int) -> List[Callable[[], GpuReading]]:
        self._gpus = [
            Gpu(self._nvml, index, self._device(self._nvml, index)) for index in range(gpu_count)
        ]
        return [gpu.read for gpu in self._gpus]

    def take_xids(self) -> List[List[int]]:
        xids = []
        for index, gpu in enumerate(self._gpus):
            xids += [[index, gpu.xids.popleft()] for _ in range(len(gpu.xids))]
        for gpu in self._gpus:
            for address, code in [gpu.others_xids.popleft() for _ in range(len(gpu.others_xids))]:
                owners = (
                    n for n, other in enumerate(self._gpus) if other.device.address == address
                )
                xid = [next(owners, self._gpus.index(gpu)), code]
                xids += [xid] * (xid not in xids)
        return xids

    def _initialise(self) -> None:
        try:
            self._nvml.nvmlInit()
        except self._nvml.NVMLError as error:
            library = _INIT_ERRORS.get(error.value) == "no-library" and _operators_nvml(self.files)
            if not library:
                raise
            self._nvml.nvmlLib = library
            self._nvml.nvmlInit()


def nvswitches_on_bus(files: Files) -> int:
    return list(pci_classes(files, _NVIDIA).values()).count(_OTHER_BRIDGE_CLASS)


def _operators_nvml(files: Files) -> Optional[ctypes.CDLL]:
    for path in _OPERATOR_LIBRARIES:
        try:
            return ctypes.CDLL(files.root + path)
        except OSError:
            continue
    return None
