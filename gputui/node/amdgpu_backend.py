"""AMD's GPUs, through the amdgpu driver's files in sysfs. It needs neither root nor ROCm."""

from typing import TYPE_CHECKING, Callable, Dict, List

from . import amdgpu_kfd
from .amdgpu_gpu import MODELS, AmdGpu
from .backend import PCI_DEVICES, Backend, DriverInfo, GpuReading, pci_classes
from .files import Files
from .sysfs import DeviceFiles
from .wire import MAX_GPUS

if TYPE_CHECKING:
    from .programs import Item, Programs

_AMD = 0x1002
# Instinct GPUs have no display: they are "other display controllers", or accelerators.
_COMPUTE_CLASSES = (0x0380, 0x1200)


class AmdgpuBackend(Backend):
    vendor = "amd"
    kernel_keywords = (
        r"amdgpu.{0,200}?(?i:error|reset|fault|timeout|fail|throttl|bad page|oversubscribed"
        r"|lost from|RAS records|SMU: |Dumping IP|in page starting)|\[drm\] VRAM is lost"
    )
    device_files = r"/dev/(?:kfd|dri/renderD\d+)"
    known_holders = ("amd-smi", "rocm-smi", "rdcd", "gpuagent", "amdgpu_top", "nvtop")

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self._module = DeviceFiles(files, "/sys/module/amdgpu/")
        #: A GPU that leaves the bus keeps its place, and reads as lost.
        self._addresses: List[str] = []
        self._partitions: List[amdgpu_kfd.Partition] = []

    @classmethod
    def gpus_on_bus(cls, files: Files) -> List[str]:
        """A card with a display counts only if amdgpu drives it, and the node has no Instinct."""
        classes = pci_classes(files, _AMD)
        instinct = [
            address
            for address, kind in classes.items()
            if kind in _COMPUTE_CLASSES or files.number(PCI_DEVICES + address + "/device") in MODELS
        ]
        return sorted(instinct or (address for address in classes if _is_driven(files, address)))

    @classmethod
    def other_holders(cls, files: Files, pids: List[int]) -> List[int]:
        """kfd lists every user's processes, with or without memory on a GPU."""
        return [int(name) for name in files.names(amdgpu_kfd.PROCESSES) if name.isdigit()]

    @classmethod
    def evidence(cls, files: Files, quick: "Programs", slow: "Programs") -> Dict[str, "Item"]:
        from . import amdgpu_evidence  # the sampler has no use for it

        # sysfs comes first, since a tool that hangs in the driver may block it.
        sysfs = amdgpu_evidence.from_sysfs(files, cls.gpus_on_bus(files), quick.within_s)
        return {"amdgpu-sysfs": sysfs, "amd-smi": amdgpu_evidence.from_tools(quick)}

    def read_info(self) -> DriverInfo:
        driven = {each for each in self.gpus_on_bus(self.files) if _is_driven(self.files, each)}
        if not driven:
            self._addresses = []
            return DriverInfo("not-loaded")
        self._addresses = sorted(driven.union(self._addresses))[:MAX_GPUS]
        partitions = self._module.ask("kfd", lambda: amdgpu_kfd.partitions(self.files))
        self._partitions = self._partitions if partitions is None else partitions
        # Only AMD's own build of the module has a version. The kernel's has the kernel's.
        version = self._module.matching("version", r"[!-~]{1,40}")
        version = version or self.files.text("/proc/sys/kernel/osrelease") or None
        return DriverInfo("ok", version=version, gpu_count=len(self._addresses))

    def readers(self, gpu_count: int) -> List[Callable[[], GpuReading]]:
        addresses = self._addresses[:gpu_count]
        return [AmdGpu(self.files, pci, lambda: self._partitions).read for pci in addresses]


def _is_driven(files: Files, address: str) -> bool:
    folder = PCI_DEVICES + address
    is_linked = files.link_name(folder + "/driver") == "amdgpu"
    return is_linked or "DRIVER=amdgpu" in files.text(folder + "/uevent").split()
