"""What the agent needs of a GPU vendor. Each has one `Backend`, listed in `backends.py`."""

from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional, Tuple

from .files import Files
from .wire import GpuMetric

if TYPE_CHECKING:
    from .programs import Item, Programs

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
    #: A pattern for the device files that a process holds a GPU by.
    device_files = ""
    #: Processes' names, which the kernel cuts to 15 characters. The first keep every GPU open, and
    #: often run as root, whose open files we cannot read. A reset works with the second running.
    known_holders: Tuple[str, ...] = ()
    part_of_the_driver: Tuple[str, ...] = ()

    def __init__(self, files: Files) -> None:
        self.files = files

    @classmethod
    def gpus_on_bus(cls, files: Files) -> List[str]:
        """Their PCI addresses, in order, whether or not the driver is loaded."""
        raise NotImplementedError

    @classmethod
    def other_holders(cls, files: Files, pids: List[int]) -> List[int]:
        """The processes that hold a GPU, by signs besides their open files. `pids` are all."""
        return []

    @classmethod
    def evidence(cls, files: Files, quick: "Programs", slow: "Programs") -> Dict[str, "Item"]:
        """What `collect` stores, by the names in its vendor's table."""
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
        if vendor_id == _vendor_of(files, PCI_DEVICES + address)
        and "DRIVER=vfio-pci" not in files.text(PCI_DEVICES + address + "/uevent")
    }


def _vendor_of(files: Files, folder: str) -> Optional[int]:
    """Were one GPU left out for a bad file, those after it would get the wrong numbers."""
    return files.number(folder + "/vendor") or files.number(folder + "/subsystem_vendor")


def known(fields: Dict[str, Any]) -> Dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
