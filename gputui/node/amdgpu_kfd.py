"""What kfd, amdgpu's compute driver, says of the GPUs and of the processes on them."""

import re
from typing import Dict, List, NamedTuple, Optional

from .files import Files

TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes/"
PROCESSES = "/sys/class/kfd/kfd/proc/"

_PROPERTY = re.compile(r"^(\w+) ([0-9]{1,20})$", re.M)
_SIZE_FILE = re.compile(r"vram_[0-9]+$")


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


def users_of(files: Files, pci: str, partitions: List[Partition]) -> Dict[int, Optional[int]]:
    """Each process on that GPU, with its bytes there if they are known.

    A GPU must never look free by mistake. So a process whose size cannot be read counts, and if the
    GPU's ids are hidden, so does every process on a hidden GPU.
    """
    own = {each.gpu_id for each in partitions if each.pci == pci}
    listed = {each.gpu_id for each in partitions}
    is_hidden = None in own or not own
    users: Dict[int, Optional[int]] = {}
    for pid in filter(str.isdigit, files.names(PROCESSES)):
        folder = PROCESSES + pid
        # It has a file for every partition of the node, which may be 64.
        ids = {int(name[5:]) for name in files.names(folder) if _SIZE_FILE.match(name)}
        own_sizes = [files.number(f"{folder}/vram_{each}") for each in ids if each in own]
        hidden_ids = ids - listed if is_hidden else ()
        hidden_sizes = [files.number(f"{folder}/vram_{each}") for each in hidden_ids]
        may_use_it = any(size != 0 for size in own_sizes + hidden_sizes)
        if may_use_it and files.exists(folder):  # the process may have just ended
            users[int(pid)] = sum(size for size in own_sizes if size and size > 0) or None
    return users
