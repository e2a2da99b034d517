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
from gputui.fleet.schedulers.runner import CommandOutput, CommandRunner, write_each

T = TypeVar("T")

_PAGE_SIZE = 500
_PATCH_TRIES = 4
_PODS_FRESH_S = 1.0
_HOLDING_A_NODE = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
_UNSCHEDULED = "spec.nodeName=,status.phase=Pending"
_ENDED = "spec.nodeName!=,status.phase!=Running,status.phase!=Pending"

_CHECK_SERVER = "Check the API server with `kubectl get --raw /readyz`."
_NEEDS_RIGHTS = (
    "Ask for a ClusterRole with get, list and patch on nodes, list on pods, "
    "and, to evict, create on pods/eviction."
)


class _ConflictError(SchedulerError):
    pass


_FAILURES = (
    (r"\(Conflict\)", _ConflictError, "It changed meanwhile", "Try again."),
    (r"disruption budget", BudgetError, "A disruption budget forbids it", "Try again later."),
    (r"\(Forbidden\)", SchedulerError, "Kubernetes refused you", _NEEDS_RIGHTS),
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
        self.runner = CommandRunner(
            subject="Kubernetes' API server",
            if_absent="Put kubectl on PATH, or set bin_dir under [scheduler].",
            if_silent=_CHECK_SERVER,
            bin_dir=settings.bin_dir,
            timeout_s=settings.timeout_s,
        )

    async def nodes(self) -> dict[str, SchedulerNode]:
        self._just_listed = None
        pods, in_use = await self.pods(), Counter[str]()
        for pod in pods:
            in_use[pod.node] += pod.gpus
        nodes = {
            node.metadata.name: node_of(node, in_use[node.metadata.name])
            async for node in self._list("nodes", Page[NodeObject])
            if hostlist.is_name(node.metadata.name)
        }
        self._just_listed = time.monotonic(), pods
        return nodes

    async def jobs(self) -> list[Job]:
        # Listing pods is the expensive call, and `nodes` has nearly always just made it.
        listed, self._just_listed = self._just_listed, None
        fresh = listed is not None and time.monotonic() - listed[0] < _PODS_FRESH_S
        return [pod.job for pod in (listed[1] if listed and fresh else await self.pods())]

    async def pods(self) -> list[Pod]:
        listed = self._list("pods", Page[PodObject], fieldSelector=_HOLDING_A_NODE)
        return [pod async for each in listed if (pod := pod_of(each))]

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

    async def _set_cordon(self, seen: SchedulerNode, reason: str | None) -> None:
        """Cordons or uncordons with a patch, since `kubectl cordon` exits 0 when it is denied."""
        for tries_left in reversed(range(_PATCH_TRIES)):
            node = await self._get(_path("nodes", seen.name), NodeObject)
            now = node_of(node)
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

    async def _list(self, kind: str, shape: type[Page[T]], **query: str) -> AsyncIterator[T]:
        """Lists raw, by pages: with `get -o json`, kubectl would hold and rewrite every object."""
        path, query = _path(kind), query | {"limit": str(_PAGE_SIZE)}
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
    return "/".join(["/api/v1", *(quote(part, safe="") for part in parts)])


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
