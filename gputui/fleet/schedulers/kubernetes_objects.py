"""The parts of Kubernetes' nodes and pods that gputui reads, and what they mean to it."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from msgspec import Struct

from gputui.core import hostlist
from gputui.core.job_records import JobRecord, JobStatus
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import clean
from gputui.fleet.schedulers.kubernetes_devices import Claims, NodeDevices
from gputui.fleet.schedulers.kubernetes_resources import (
    gpu_amounts,
    physical_gpus,
    unhealthy_labels,
)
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


class _Taint(_Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class _NodeSpec(_Part, frozen=True):
    unschedulable: bool = False
    taints: list[_Taint] = []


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
    restart_policy: str = ""


class _PodClaim(_Part, frozen=True):
    #: In a pod's spec, empty for a claim that is made from a template. Its status then names it.
    resource_claim_name: str | None = None


class _PodSpec(_Part, frozen=True):
    node_name: str = ""
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    scheduling_gates: list[dict[str, str]] = []
    resource_claims: list[_PodClaim] = []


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
    resource_claim_statuses: list[_PodClaim] = []


class PodObject(_Part, frozen=True):
    metadata: _PodMetadata
    spec: _PodSpec
    status: _PodStatus = _PodStatus()


class _PageMetadata(_Part, frozen=True, rename={"next": "continue"}):
    next: str = ""


class Page(_Part, Generic[T], frozen=True):
    items: list[T]
    metadata: _PageMetadata


def node_of(
    node: NodeObject,
    gpus_in_use: int = 0,
    health_taints: Sequence[str] = (),
    devices: NodeDevices | None = None,
) -> SchedulerNode:
    """`gpus_in_use` counts as pods ask: a share or a slice of a GPU is one.

    `devices` are from its ResourceSlices, if it has or had any.
    """
    metadata, status = node.metadata, node.status
    capacity, allocatable = gpu_amounts(status.capacity), gpu_amounts(status.allocatable)
    whole = physical_gpus(capacity, allocatable, metadata.labels, metadata.annotations)
    gpus, offered = whole.gpus, sum(allocatable.values())
    if devices is not None:  # a device plugin beside the driver offers the same GPUs
        gpus, offered = max(gpus, devices.gpus), max(offered, devices.at_once)
    addresses = {each.type: each.address for each in reversed(status.addresses)}
    hostname = addresses.get("Hostname", "")
    address = addresses.get("InternalIP") or addresses.get("ExternalIP", "")
    ready = _Condition("Ready", "True") in status.conditions
    use = "idle" if not gpus_in_use else "mixed" if gpus_in_use < offered else "allocated"
    reason, reason_by = _cordon_reason(node)
    # A cordon's reason comes first: a node that we reboot is tainted as not ready meanwhile.
    if (taints := _health_taints(node, health_taints)) and reason is None:
        reason, reason_by = _taint_reason(taints)
    flags = {
        "drain": node.spec.unschedulable,
        "tainted": taints,
    }
    return SchedulerNode(
        name=node.metadata.name,
        state=use if ready else "down",
        flags=frozenset(flag for flag, is_set in flags.items() if is_set),
        gpus=gpus,
        gpus_withheld=whole.withheld if ready else 0,
        counts_partitions=whole.from_partitions,
        unhealthy_labels=unhealthy_labels(metadata.labels),
        # Once its device plugin has died, the resource stays, with a capacity of 0.
        had_gpus=bool(capacity) or devices is not None,
        hostname=hostname if hostlist.is_name(hostname) else None,
        address=address if re.fullmatch(r"[\w:][\w.:-]*", address) else None,
        reason=reason,
        reason_by=reason_by,
        allocated_share=min(1.0, gpus_in_use / offered) if offered else None,
    )


def pod_of(pod: PodObject, claims: Claims | None = None) -> Pod | None:
    """The pod, or None unless it holds GPUs on a node.

    With no `claims` to say what they are for, a pod's claims are taken to hold one GPU.
    """
    metadata, spec = pod.metadata, pod.spec
    claimed = int(bool(spec.resource_claims))
    if claims is not None:
        named = (*spec.resource_claims, *pod.status.resource_claim_statuses)
        names = [each.resource_claim_name for each in named if each.resource_claim_name]
        claimed = len(claims.of_pod(metadata.uid, metadata.namespace, names))
    # Not their sum: Kubernetes can meet a limit by making a claim.
    gpus = max(_gpus_asked(spec), claimed)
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
        account=clean(metadata.namespace),
        gpus_per_node=gpus,
    )
    return Pod(job, metadata.uid, gpus, stays_as)


def waits_for_gpus(pod: PodObject) -> bool:
    """A pod with a scheduling gate is held, and no free node would start it.

    Any claim counts, since only its allocation will show which driver it is for.
    """
    held = pod.spec.scheduling_gates or pod.metadata.deletion_timestamp
    asks = bool(pod.spec.resource_claims or _gpus_asked(pod.spec))
    return not pod.spec.node_name and not held and asks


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


def _health_taints(node: NodeObject, patterns: Sequence[str]) -> list[_Taint]:
    """A pattern is a key, or `key=value`. PreferNoSchedule keeps no pod off."""
    return [
        taint
        for taint in node.spec.taints
        if taint.effect in ("NoSchedule", "NoExecute")
        and any(
            fnmatchcase(f"{taint.key}={taint.value}" if "=" in pattern else taint.key, pattern)
            for pattern in patterns
        )
    ]


def _taint_reason(taints: Sequence[_Taint]) -> tuple[str, str]:
    names = dict.fromkeys(f"{t.key}={t.value}" if t.value else t.key for t in taints)
    return clean(f"taint {', '.join(names)}"), clean(taints[0].key.partition("/")[0])


def _gpus_asked(spec: _PodSpec) -> int:
    """Kubernetes' effective request, which it works out for each resource by itself.

    A sidecar runs from its turn among the init containers to the pod's end. Any other init
    container runs beside only the sidecars before it.
    """
    running, starting = Counter[str](), Counter[str]()
    for container in spec.init_containers:
        asked = Counter(gpu_amounts(container.resources.limits))
        starting |= running + asked
        if container.restart_policy == "Always":
            running += asked
    for container in spec.containers:
        running.update(gpu_amounts(container.resources.limits))
    return (running | starting).total()
