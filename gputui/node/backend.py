"""What the agent needs of a GPU vendor. Each has one `Backend`, listed in `backends.py`."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional

from .files import Files
from .wire import GpuMetric

Values = Dict[GpuMetric, Optional[float]]

SAMPLES_PER_HEALTH = 10
SLOW_AFTER_S = 2.0
HUNG_AFTER_S = 10.0
PCI_DEVICES = "/sys/bus/pci/devices/"


class DriverInfo(NamedTuple):
    #: A `DriverState`.
    state: str
    detail: Optional[str] = None
    version: Optional[str] = None
    gpu_count: int = 0


class GpuReading(NamedTuple):
    """A `GpuState`, the known fields of `GpuIdentity` and `GpuHealth`, and one sample."""

    state: str
    identity: Dict[str, Any]
    health: Dict[str, Any]
    values: Values


class Backend:
    """One vendor's driver. `read_info` and the readers may block: each runs on its own thread."""

    #: The name of its table on the bastion, in `gputui.core.vendors`.
    vendor = ""
    #: A pattern for the start of each kernel line that its table on the bastion reads.
    kernel_keywords = ""
    #: How long its first calls may take, before they count as hung.
    starts_within_s = HUNG_AFTER_S

    def __init__(self, files: Files) -> None:
        self.files = files

    @classmethod
    def gpus_on_bus(cls, files: Files) -> List[str]:
        """Their PCI addresses, in order, whether or not the driver is loaded."""
        raise NotImplementedError

    def read_info(self) -> DriverInfo:
        raise NotImplementedError

    def readers(self, gpu_count: int) -> List[Callable[[], GpuReading]]:
        """One for each GPU, in the order of their PCI addresses."""
        raise NotImplementedError

    def take_xids(self) -> List[List[int]]:
        """Each GPU's index and code, if the driver sends events besides the kernel log's."""
        return []


def pci_classes(files: Files, vendor_id: int) -> Dict[str, int]:
    """The class and subclass of each of a vendor's devices, but for those given to a guest."""
    return {
        address: (files.number(PCI_DEVICES + address + "/class") or 0) >> 8
        for address in files.names(PCI_DEVICES)
        if files.number(PCI_DEVICES + address + "/vendor") == vendor_id
        and "DRIVER=vfio-pci" not in files.text(PCI_DEVICES + address + "/uevent")
    }


def known(fields: Dict[str, Any]) -> Dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
