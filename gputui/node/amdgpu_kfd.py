"""What kfd, amdgpu's compute driver, says of the GPUs and of the processes on them."""

import re
from typing import Dict, List, NamedTuple, Optional

from .files import Files

TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes/"
PROCESSES = "/sys/class/kfd/kfd/proc/"

_PROPERTY = re.compile(r"^(\w+) ([0-9]{1,20})$", re.M)


class Partition(NamedTuple):
    """One of kfd's nodes, which HIP shows as a device. A GPU that is not divided has one."""

    pci: str
    gpu_id: Optional[int]
    unique_id: Optional[int]


def partitions(files: Files) -> List[Partition]:
    """In HIP's order, which is not that of the bus. A device cgroup hides those that it denies."""
    found = []
    for node in sorted(filter(str.isdigit, files.names(TOPOLOGY)), key=int):
        text = files.text(TOPOLOGY + node + "/properties")
        facts = {name: int(value) for name, value in _PROPERTY.findall(text)}
        if facts.get("simd_count") and "location_id" in facts:
            # The lowest three bits, a PCI function's, number the partitions.
            bus, device = divmod(facts["location_id"] >> 3, 32)
            pci = "{:04x}:{:02x}:{:02x}.0".format(facts.get("domain", 0), bus, device)
            gpu_id = files.number(TOPOLOGY + node + "/gpu_id")
            found.append(Partition(pci, gpu_id, facts.get("unique_id")))
    return found


def memory_by_process(files: Files) -> Dict[int, Dict[int, int]]:
    """By pid, the bytes that it has on each partition that it uses. Raises OSError with no kfd."""
    if not files.exists(PROCESSES):
        raise FileNotFoundError(PROCESSES)
    found = {}
    for pid in filter(str.isdigit, files.names(PROCESSES)):
        names = [name for name in files.names(PROCESSES + pid) if re.fullmatch(r"vram_\d+", name)]
        sizes = {int(name[5:]): files.number(f"{PROCESSES}{pid}/{name}") for name in names}
        found[int(pid)] = {gpu_id: size for gpu_id, size in sizes.items() if size and size > 0}
    return found


def users_of(
    pci: str, partitions: List[Partition], memory: Dict[int, Dict[int, int]]
) -> Dict[int, Optional[int]]:
    """Each process on that GPU, with its bytes there.

    If the GPU's ids are hidden, every process on a hidden GPU counts, so that it never looks free.
    """
    own = {each.gpu_id for each in partitions if each.pci == pci}
    listed = {each.gpu_id for each in partitions}
    users: Dict[int, Optional[int]] = {}
    for pid, sizes in sorted(memory.items()):
        if own & sizes.keys():
            users[pid] = sum(size for gpu_id, size in sizes.items() if gpu_id in own)
        elif (None in own or not own) and sizes.keys() - listed:
            users[pid] = None
    return users
