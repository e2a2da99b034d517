"""Kubernetes, through kubectl, so that the site's own authentication applies."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec

from gputui.core import hostlist
from gputui.core.config import SchedulerSettings
from gputui.core.job_records import JobRecord
from gputui.core.model import Job, SchedulerNode
from gputui.core.text import clean, last_line
from gputui.fleet.schedulers.kubernetes_devices import (
    ClaimObject,
    Claims,
    NodeDevices,
    SliceObject,
    devices_by_node,
)
from gputui.fleet.schedulers.kubernetes_objects import (
    MANAGER,
    NodeObject,
    Page,
    PodObject,
    cordon_patch,
    node_of,
    pod_of,
    record_of,
    waits_for_gpus,
)
from gputui.fleet.schedulers.protocol import (
    BudgetError,
    NoAnswerError,
    NotConfiguredError,
    Pod,
    SchedulerError,
    SchedulerKind,
)
from gputui.fleet.schedulers.racks import FoundRacks, from_labels
from gputui.fleet.schedulers.runner import CommandOutput, CommandRunner, write_each

T = TypeVar("T")

_PAGE_SIZE = 500
_PATCH_TRIES = 4
_PODS_FRESH_S = 1.0
_ASK_AGAIN_AFTER_S = 300
_CORE_API, _DEVICES_API = "/api/v1", "/apis/resource.k8s.io/v1"
_SLICES, _CLAIMS = "resourceslices", "resourceclaims"
_HOLDING_A_NODE = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
_UNSCHEDULED = "spec.nodeName=,status.phase=Pending"
_ENDED = "spec.nodeName!=,status.phase!=Running,status.phase!=Pending"

_CHECK_SERVER = "Check the API server with `kubectl get --raw /readyz`."
_NEEDS_RIGHTS = (
    "Ask for a ClusterRole with get, list and patch on nodes, list on pods, "
    "resourceslices and resourceclaims, and, to evict, create on pods/eviction."
)
_WITHOUT = {
    _SLICES: "GPUs from Dynamic Resource Allocation are not counted",
    _CLAIMS: "every pod with a claim is taken to hold a GPU",
}


class _ConflictError(SchedulerError):
    pass


class _ForbiddenError(SchedulerError):
    pass


class _NotFoundError(SchedulerError):
    pass


_FAILURES = (
    (r"\(Conflict\)", _ConflictError, "It changed meanwhile", "Try again."),
    (r"disruption budget", BudgetError, "A disruption budget forbids it", "Try again later."),
    (r"\(Forbidden\)", _ForbiddenError, "Kubernetes refused you", _NEEDS_RIGHTS),
    (r"\(NotFound\)", _NotFoundError, "kubectl failed", _CHECK_SERVER),
    (
        r"Unauthorized|must be logged in|getting credentials",
        SchedulerError,
        "You are not logged in to Kubernetes",
        "Log in again, so that `kubectl get nodes` works.",
    ),
    (r"refused|no such host", SchedulerError, "Kubernetes' API server is down", _CHECK_SERVER),
    (
        r"(?i)timeout|timed out|deadline exceeded|EOF|connection (reset|lost)",
        NoAnswerError,
        "Kubernetes' API server did not answer",
        _CHECK_SERVER,
    ),
)


class Kubernetes:
    name = "kubernetes"

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._cluster_flags: list[str] | None = None
        self._just_listed: tuple[float, list[Pod]] | None = None
        #: The kinds of Dynamic Resource Allocation that could not be listed, with when and why.
        self._unlisted: dict[str, tuple[float, SchedulerError]] = {}
        self._had_devices: set[str] = set()
        self._racks = from_labels({})
        self.runner = CommandRunner(
            subject="Kubernetes' API server",
            if_absent="Put kubectl on PATH, or set bin_dir under [scheduler].",
            if_silent=_CHECK_SERVER,
            bin_dir=settings.bin_dir,
            timeout_s=settings.timeout_s,
        )

    async def nodes(self) -> dict[str, SchedulerNode]:
        self._just_listed = None
        devices = await self._devices()
        pods, claims = await self._pods_and_claims(has_devices=bool(devices))
        asked = Counter[str]()
        for pod in pods:
            asked[pod.node] += pod.gpus
        nodes, labels = {}, {}
        async for node in self._list("nodes", Page[NodeObject]):
            if hostlist.is_name(name := node.metadata.name):
                own, labels[name] = devices.get(name), node.metadata.labels
                claimed = len(claims.on_node(name, own or NodeDevices())) if claims else 0
                # Pods that share a claim each count its GPUs, so the claims' own count is better.
                in_use = claimed or asked[name]
                nodes[name] = node_of(node, in_use, self._settings.health_taints, own)
        self._had_devices &= nodes.keys()
        self._racks = from_labels(labels, self._settings.rack_label)
        self._just_listed = time.monotonic(), pods
        return nodes

    async def jobs(self) -> list[Job]:
        # Listing pods is the expensive call, and `nodes` has nearly always just made it.
        listed, self._just_listed = self._just_listed, None
        fresh = listed is not None and time.monotonic() - listed[0] < _PODS_FRESH_S
        return [pod.job for pod in (listed[1] if listed and fresh else await self.pods())]

    async def racks(self, listed: Mapping[str, SchedulerNode]) -> FoundRacks:
        return self._racks

    async def pods(self) -> list[Pod]:
        pods, _ = await self._pods_and_claims(has_devices=False)
        return pods

    def blind_spots(self) -> list[SchedulerError]:
        found = []
        for kind, (_, error) in self._unlisted.items():
            if isinstance(error, _ForbiddenError):
                fix = f"If the cluster uses them, ask for list on {kind} in resource.k8s.io."
                found.append(SchedulerError(f"you may not list {kind}, so {_WITHOUT[kind]}", fix))
            elif kind == _CLAIMS:  # asked for only because a pod has one
                cause = f"the cluster has no resource.k8s.io/v1, so {_WITHOUT[kind]}"
                found.append(SchedulerError(cause, "That API came with Kubernetes 1.34."))
        return found

    async def has_waiting_jobs(self) -> bool:
        listed = self._list("pods", Page[PodObject], fieldSelector=_UNSCHEDULED)
        return any([waits_for_gpus(pod) async for pod in listed])

    async def job_records(self, ids: Sequence[str]) -> list[JobRecord]:
        """The pods that have ended and are not deleted yet, by their ids or their names."""
        listed, wanted = self._list("pods", Page[PodObject], fieldSelector=_ENDED), set(ids)
        records = [record async for pod in listed if (record := record_of(pod))]
        return [record for record in records if wanted & {record.id, record.alias}]

    async def drain(self, nodes: Mapping[str, SchedulerNode], reason: str) -> None:
        await write_each(nodes, lambda name: self._set_cordon(nodes[name], reason))

    async def undrain(self, nodes: Mapping[str, SchedulerNode]) -> None:
        await write_each(nodes, lambda name: self._set_cordon(nodes[name], None))

    async def evict(self, pod: Pod) -> None:
        namespace, name = pod.job.user, pod.job.name
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            # A StatefulSet's next pod has the same name, and may be on a healthy node.
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        path = _path("namespaces", namespace, "pods", name, "eviction")
        await self._kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction).encode())

    async def check_rights(self) -> None:
        answer = await self._run("auth", "can-i", "patch", "nodes", "--all-namespaces")
        if answer.output.startswith(b"no"):
            raise SchedulerError("Kubernetes does not let you patch nodes", _NEEDS_RIGHTS)
        if answer.status != 0:
            raise _failure(answer)

    def requeue_command(self, jobs: Sequence[Job]) -> None:
        return None

    async def _devices(self) -> dict[str, NodeDevices]:
        """A node whose driver has died loses its slices, and stays here with no devices."""
        if (slices := await self._list_if_able(_SLICES, Page[SliceObject])) is None:
            return {}
        devices = devices_by_node(slices, self._settings.dra_drivers)
        self._had_devices.update(devices)
        return dict.fromkeys(self._had_devices, NodeDevices()) | devices

    async def _pods_and_claims(self, has_devices: bool) -> tuple[list[Pod], Claims | None]:
        listed = self._list("pods", Page[PodObject], fieldSelector=_HOLDING_A_NODE)
        pods, claims = [pod async for pod in listed], None
        # After the pods: a claim is allocated before its pod is bound, so none is missed.
        if has_devices or any(pod.spec.resource_claims for pod in pods):
            found = await self._list_if_able(_CLAIMS, Page[ClaimObject])
            claims = None if found is None else Claims(found, self._settings.dra_drivers)
        return [held for pod in pods if (held := pod_of(pod, claims))], claims

    async def _list_if_able(self, kind: str, shape: type[Page[T]]) -> list[T] | None:
        """None if the cluster has no such API, or this user may not list it."""
        refusal = self._unlisted.get(kind)
        if refusal and time.monotonic() - refusal[0] < _ASK_AGAIN_AFTER_S:
            return None
        try:
            items = [item async for item in self._list(kind, shape, _DEVICES_API)]
        except (_ForbiddenError, _NotFoundError) as error:
            self._unlisted[kind] = time.monotonic(), error
            return None
        self._unlisted.pop(kind, None)
        return items

    async def _set_cordon(self, seen: SchedulerNode, reason: str | None) -> None:
        """Cordons or uncordons with a patch, since `kubectl cordon` exits 0 when it is denied."""
        for tries_left in reversed(range(_PATCH_TRIES)):
            node = await self._get(_path("nodes", seen.name), NodeObject)
            now = node_of(node, health_taints=self._settings.health_taints)
            if (now.drained, now.reason) != (seen.drained, seen.reason):
                cause = f"It changed meanwhile: {now.reason or 'uncordoned'}"
                raise SchedulerError(cause, "Check its state, and try again.")
            patch = json.dumps(cordon_patch(node, reason))
            try:
                await self._kubectl(
                    *("patch", "node", seen.name, "--type=merge"),
                    *(f"--field-manager={MANAGER}", f"--patch={patch}"),
                )
                return
            except _ConflictError:  # as a rule, only its kubelet's heartbeat
                if not tries_left:
                    raise

    async def _list(
        self, kind: str, shape: type[Page[T]], api: str = _CORE_API, **query: str
    ) -> AsyncIterator[T]:
        """Lists raw, by pages: with `get -o json`, kubectl would hold and rewrite every object."""
        path, query = f"{api}/{kind}", query | {"limit": str(_PAGE_SIZE)}
        while True:
            page = await self._get(f"{path}?{urlencode(query)}", shape)
            for item in page.items:
                yield item
            if not page.metadata.next:
                return
            query["continue"] = page.metadata.next

    async def _get(self, path: str, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._kubectl("get", "--raw", path), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cause = f"kubectl's answer is not a Kubernetes object ({clean(str(error), 200)})"
            raise SchedulerError(cause, _CHECK_SERVER) from None

    async def _kubectl(self, *arguments: str, stdin: bytes = b"") -> bytes:
        answer = await self._run(*arguments, stdin=stdin)
        if answer.status != 0:
            raise _failure(answer)
        return answer.output

    async def server(self) -> str:
        """The API server's address, which tells one cluster from another. It asks no server."""
        where = "--output=jsonpath={.clusters[0].cluster.server}"
        return (await self._run("config", "view", "--minify", where)).output.decode(
            errors="replace"
        )

    async def _run(self, *arguments: str, stdin: bytes = b"") -> CommandOutput:
        # Chosen once, so that `kubectl config use-context` cannot redirect a running gputui.
        if self._cluster_flags is None:
            self._cluster_flags = await self._choose_cluster()
        return await self.runner.run("kubectl", *arguments, *self._cluster_flags, stdin=stdin)

    async def _choose_cluster(self) -> list[str]:
        file, context = self._settings.kubeconfig, self._settings.context
        if file and not os.access(file, os.R_OK):
            raise NotConfiguredError(f"Cannot read {file}", "Check kubeconfig under [scheduler].")
        flags = [f"--kubeconfig={file}"] if file else []
        answer = await self.runner.run(
            *("kubectl", "config", "view", "--minify", *flags),
            *([f"--context={context}"] if context else []),
            '--output=jsonpath={.current-context}{"\\n"}{.clusters[0].cluster.server}',
        )
        chosen, _, server = answer.output.decode(errors="replace").partition("\n")
        if answer.status == 0 and server:
            return [*flags, f"--context={chosen}"]
        if not (file or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
            return []  # in a pod, with its service account
        # Left to itself, kubectl would try whatever listens on localhost:8080.
        raise NotConfiguredError(
            f"kubectl has no cluster to ask ({_error_text(answer)})",
            "Set kubeconfig and context under [scheduler].",
        )


def _path(*parts: str) -> str:
    return "/".join([_CORE_API, *(quote(part, safe="") for part in parts)])


def _error_text(answer: CommandOutput) -> str:
    return last_line(answer.errors).removeprefix("error: ") or "no message"


def _failure(answer: CommandOutput) -> SchedulerError:
    message = _error_text(answer)
    for pattern, kind, cause, fix in _FAILURES:
        if re.search(pattern, message):
            return kind(f"{cause} ({message})", fix)
    return SchedulerError(f"kubectl failed ({message})", _CHECK_SERVER)


SCHEDULER = SchedulerKind(
    create=Kubernetes,
    # kubectl on PATH is not enough: its current context could be any cluster.
    detect=lambda settings: bool(settings.context or settings.kubeconfig),
    priority=10,
)
