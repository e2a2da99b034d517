"""The parts of Kubernetes' nodes and pods that gputui reads, and what they mean to it."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar

from msgspec import Struct

from gputui.core import hostlist
from gputui.core.job_records import JobRecord, JobStatus
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import clean
from gputui.fleet.schedulers.protocol import Pod
from gputui.node.processes import POD_ID_LENGTH

T = TypeVar("T")

MANAGER = "gputui"
REASON = "gputui/reason"
#: Writing a value that is already there takes no ownership, so this records the cordon that we took
#: over.
TAKEN_OVER = "gputui/taken-over"

_ENDINGS = {
    "OOMKilled": JobStatus.OUT_OF_MEMORY,
    "DeadlineExceeded": JobStatus.TIMEOUT,
    "NodeLost": JobStatus.NODE_FAILURE,
    **dict.fromkeys(("Evicted", "Preempting"), JobStatus.PREEMPTED),
}
_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")


class _Part(Struct, frozen=True, rename="camel", gc=False):
    pass


class _Fields(_Part, frozen=True, rename={"spec": "f:spec"}):
    spec: dict[str, Any] = {}


class _Manager(_Part, frozen=True):
    manager: str = ""
    time: str = ""
    fields_v1: _Fields = _Fields()


class _Owner(_Part, frozen=True):
    kind: str


class _NodeMetadata(_Part, frozen=True):
    name: str
    resource_version: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    managed_fields: list[_Manager] = []


class _NodeSpec(_Part, frozen=True):
    unschedulable: bool = False


class _Address(_Part, frozen=True):
    type: str
    address: str


class _Condition(_Part, frozen=True):
    type: str
    status: str


class _NodeStatus(_Part, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    addresses: list[_Address] = []
    conditions: list[_Condition] = []


class NodeObject(_Part, frozen=True):
    metadata: _NodeMetadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _PodMetadata(_Part, frozen=True):
    name: str
    namespace: str
    uid: str
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}
    owner_references: list[_Owner] = []


class _Resources(_Part, frozen=True):
    limits: dict[str, str] = {}


class _Container(_Part, frozen=True):
    resources: _Resources = _Resources()


class _PodSpec(_Part, frozen=True):
    node_name: str = ""
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    scheduling_gates: list[dict[str, str]] = []


class _Terminated(_Part, frozen=True):
    exit_code: int = 0
    reason: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _ContainerState(_Part, frozen=True):
    terminated: _Terminated | None = None


class _ContainerStatus(_Part, frozen=True):
    state: _ContainerState = _ContainerState()


class _PodStatus(_Part, frozen=True):
    phase: str = "Unknown"
    reason: str = ""
    start_time: datetime | None = None
    container_statuses: list[_ContainerStatus] = []


class PodObject(_Part, frozen=True):
    metadata: _PodMetadata
    spec: _PodSpec
    status: _PodStatus = _PodStatus()


class _PageMetadata(_Part, frozen=True, rename={"next": "continue"}):
    next: str = ""


class Page(_Part, Generic[T], frozen=True):
    items: list[T]
    metadata: _PageMetadata


def node_of(node: NodeObject, gpus_in_use: int = 0) -> SchedulerNode:
    status = node.status
    capacity, allocatable = _gpus(status.capacity), _gpus(status.allocatable)
    # Under time-slicing, each GPU is offered this many times.
    replicas = _count(node.metadata.labels.get("nvidia.com/gpu.replicas", "")) or 1
    addresses = {each.type: each.address for each in reversed(status.addresses)}
    hostname = addresses.get("Hostname", "")
    address = addresses.get("InternalIP") or addresses.get("ExternalIP", "")
    ready = _Condition("Ready", "True") in status.conditions
    use = "idle" if not gpus_in_use else "mixed" if gpus_in_use < allocatable else "allocated"
    reason, reason_by = _cordon_reason(node)
    return SchedulerNode(
        name=node.metadata.name,
        state=use if ready else "down",
        flags=frozenset(["drain"] if node.spec.unschedulable else []),
        gpus=capacity // replicas,
        gpus_withheld=-(max(0, capacity - allocatable) // -replicas) if ready else 0,
        # Once its device plugin has died, the resource stays, with a capacity of 0.
        had_gpus=any(map(_GPU_RESOURCE.match, status.capacity)),
        hostname=hostname if hostlist.is_name(hostname) else None,
        address=address if re.fullmatch(r"[\w:][\w.:-]*", address) else None,
        reason=reason,
        reason_by=reason_by,
    )


def pod_of(pod: PodObject) -> Pod | None:
    """The pod, or None unless it holds GPUs on a node."""
    metadata, spec = pod.metadata, pod.spec
    gpus = _gpus_asked(spec)
    if not (gpus and spec.node_name):
        return None
    stays_as = ""
    if "kubernetes.io/config.mirror" in metadata.annotations:
        stays_as = "a mirror pod"
    elif _Owner("DaemonSet") in metadata.owner_references:
        stays_as = "a DaemonSet's pod"
    job = Job(
        id=clean(metadata.uid[:POD_ID_LENGTH]),
        user=clean(metadata.namespace),
        name=clean(metadata.name),
        state="terminating" if metadata.deletion_timestamp else clean(pod.status.phase.lower()),
        nodes=(spec.node_name,),
        started_at=pod.status.start_time.timestamp() if pod.status.start_time else None,
    )
    return Pod(job, metadata.uid, gpus, stays_as)


def waits_for_gpus(pod: PodObject) -> bool:
    """A pod with a scheduling gate is held, and no free node would start it."""
    held = pod.spec.scheduling_gates or pod.metadata.deletion_timestamp
    return not pod.spec.node_name and not held and _gpus_asked(pod.spec) > 0


def record_of(pod: PodObject) -> JobRecord | None:
    """How the pod ended, or None unless it has ended and held GPUs."""
    if (held := pod_of(pod)) is None or pod.status.phase not in ("Succeeded", "Failed"):
        return None
    ends = [end for each in pod.status.container_statuses if (end := each.state.terminated)]
    end = next((each for each in ends if each.exit_code), ends[0] if ends else None)
    status = JobStatus.COMPLETED
    if pod.status.phase == "Failed":
        reason = pod.status.reason or (end.reason if end else "")
        status = _ENDINGS.get(reason, JobStatus.FAILED)
    job = held.job
    return JobRecord(
        *(job.id, job.user, job.name, job.nodes, status),
        started_at=end.started_at.timestamp() if end and end.started_at else None,
        ended_at=end.finished_at.timestamp() if end and end.finished_at else None,
        exit_code=end.exit_code if end else None,
        alias=job.name,
    )


def cordon_patch(node: NodeObject, reason: str | None) -> dict[str, Any]:
    """The patch that cordons, or with no reason uncordons. It applies only to this node version."""
    taken_over = _foreign_cordon(node) if reason and node.spec.unschedulable else None
    return {
        "metadata": {
            "resourceVersion": node.metadata.resource_version,
            "annotations": {REASON: reason, TAKEN_OVER: taken_over},
        },
        "spec": {"unschedulable": True if reason else None},
    }


def _cordon_reason(node: NodeObject) -> tuple[str | None, str | None]:
    """`kubectl uncordon` leaves our annotation behind, so it counts only for our own cordon."""
    if not node.spec.unschedulable:
        return None, None
    annotations = node.metadata.annotations
    if REASON in annotations and _foreign_cordon(node) in (None, annotations.get(TAKEN_OVER)):
        return clean(annotations[REASON]), MANAGER
    manager = clean(_cordoner(node).manager)
    return f"cordoned by {manager}" if manager else "cordoned", manager or None


def _foreign_cordon(node: NodeObject) -> str | None:
    cordoner = _cordoner(node)
    return None if cordoner.manager == MANAGER else f"{cordoner.manager}@{cordoner.time}"


def _cordoner(node: NodeObject) -> _Manager:
    managers = node.metadata.managed_fields
    return next((m for m in managers if "f:unschedulable" in m.fields_v1.spec), _Manager())


def _gpus_asked(spec: _PodSpec) -> int:
    running = sum(_gpus(each.resources.limits) for each in spec.containers)
    return max([running, *(_gpus(each.resources.limits) for each in spec.init_containers)])


def _gpus(resources: Mapping[str, str]) -> int:
    return sum(_count(amount) for name, amount in resources.items() if _GPU_RESOURCE.match(name))


def _count(quantity: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9})(k?)", quantity)
    return int(found[1]) * (1000 if found[2] else 1) if found else 0
