"""Dynamic Resource Allocation: the GPUs that ResourceSlices offer and ResourceClaims hold."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

_WHOLE_GPU_TYPES = ("", "gpu", "amdgpu")
#: The attributes by which a partition names its GPU, and those by which that GPU names itself.
_PARENT_ATTRIBUTES = ("parentUUID", "parentPciAddr")
_OWN_ATTRIBUTES = ("uuid", "pciAddr", "pciBusID")
#: Newer releases of AMD's driver give a partition its GPU's address as its own.
_AMD_PARTITION = "amdgpu-partition"
#: On a device that is one of several ways to divide a GPU, which AMD's driver does on demand.
_MODE_ATTRIBUTE = "computePartition"


class _Part(Struct, frozen=True, rename="camel", gc=False):
    pass


class _Attribute(_Part, frozen=True):
    string: str = ""


class _Device(_Part, frozen=True):
    name: str
    node_name: str = ""
    attributes: dict[str, _Attribute] = {}


class _Pool(_Part, frozen=True):
    name: str
    generation: int = 0


class _SliceSpec(_Part, frozen=True):
    driver: str
    pool: _Pool
    node_name: str = ""
    devices: list[_Device] | None = None


class SliceObject(_Part, frozen=True):
    spec: _SliceSpec


class _Result(_Part, frozen=True):
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None


class _Results(_Part, frozen=True):
    results: list[_Result] = []


class _Requirement(_Part, frozen=True):
    key: str
    operator: str
    values: list[str] = []


class _Term(_Part, frozen=True):
    match_fields: list[_Requirement] = []


class _NodeSelector(_Part, frozen=True):
    node_selector_terms: list[_Term] = []


class _Allocation(_Part, frozen=True):
    devices: _Results = _Results()
    node_selector: _NodeSelector = _NodeSelector()


class _Consumer(_Part, frozen=True):
    uid: str


class _ClaimStatus(_Part, frozen=True):
    allocation: _Allocation = _Allocation()
    reserved_for: list[_Consumer] = []


class _ClaimMetadata(_Part, frozen=True):
    name: str
    namespace: str


class ClaimObject(_Part, frozen=True):
    metadata: _ClaimMetadata
    status: _ClaimStatus = _ClaimStatus()


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


class NodeDevices(NamedTuple):
    #: Physical GPUs.
    gpus: int = 0
    #: What can be claimed: GPUs, and partitions of them.
    offered: frozenset[DeviceId] = frozenset()
    #: How many of those can be held at one time.
    at_once: int = 0


def devices_by_node(
    slices: Iterable[SliceObject], drivers: Collection[str]
) -> dict[str, NodeDevices]:
    specs = [each.spec for each in slices if each.spec.driver in drivers]
    newest: defaultdict[tuple[str, str], int] = defaultdict(int)
    for spec in specs:
        pool = spec.driver, spec.pool.name
        newest[pool] = max(newest[pool], spec.pool.generation)
    offered: defaultdict[str, set[DeviceId]] = defaultdict(set)
    gpus: defaultdict[str, set[object]] = defaultdict(set)
    at_once: defaultdict[str, set[object]] = defaultdict(set)
    for spec in specs:
        if spec.pool.generation < newest[spec.driver, spec.pool.name]:
            continue  # its driver has not deleted it yet
        for device in spec.devices or ():
            if node := device.node_name or spec.node_name:
                device_id = DeviceId(spec.driver, spec.pool.name, device.name)
                offered[node].add(device_id)
                if gpu := _physical_gpu(device, device_id):
                    gpus[node].add(gpu)
                at_once[node].add(gpu if _MODE_ATTRIBUTE in device.attributes else device_id)
    return {
        node: NodeDevices(len(gpus[node]), frozenset(ids), len(at_once[node]))
        for node, ids in offered.items()
    }


def _physical_gpu(device: _Device, device_id: DeviceId) -> object:
    """What identifies the GPU that the device is, or is a part of. None if that is not stated."""
    stated = {name.rpartition("/")[2]: value.string for name, value in device.attributes.items()}
    if stated.get("type", "") in _WHOLE_GPU_TYPES:
        return next(filter(None, map(stated.get, _OWN_ATTRIBUTES)), device_id)
    names = _PARENT_ATTRIBUTES + _OWN_ATTRIBUTES * (stated["type"] == _AMD_PARTITION)
    return next(filter(None, map(stated.get, names)), None)


class Claims:
    """The allocated claims on GPUs. Admin access, which monitors use, takes a GPU from nobody."""

    def __init__(self, claims: Sequence[ClaimObject], drivers: Collection[str]) -> None:
        self._by_name: dict[tuple[str, str], set[DeviceId]] = {}
        self._by_consumer: defaultdict[str, set[DeviceId]] = defaultdict(set)
        self._by_node: defaultdict[str, set[DeviceId]] = defaultdict(set)
        self._all: set[DeviceId] = set()
        for claim in claims:
            allocation = claim.status.allocation
            held = {
                DeviceId(each.driver, each.pool, each.device)
                for each in allocation.devices.results
                if each.driver in drivers and not each.admin_access
            }
            self._all |= held
            self._by_name[claim.metadata.namespace, claim.metadata.name] = held
            for consumer in claim.status.reserved_for:
                self._by_consumer[consumer.uid] |= held
            for term in allocation.node_selector.node_selector_terms:
                for field in term.match_fields:
                    if (field.key, field.operator, len(field.values)) == ("metadata.name", "In", 1):
                        self._by_node[field.values[0]] |= held

    def of_pod(self, uid: str, namespace: str, claim_names: Iterable[str]) -> set[DeviceId]:
        named = (self._by_name.get((namespace, name), ()) for name in claim_names)
        return self._by_consumer.get(uid, set()).union(*named)

    def on_node(self, name: str, devices: NodeDevices) -> set[DeviceId]:
        """Also those whose pod is not bound yet, or has just gone."""
        return self._by_node.get(name, set()) | (self._all & devices.offered)
