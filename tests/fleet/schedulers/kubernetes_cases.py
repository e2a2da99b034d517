"""What only Kubernetes does. test_contract.py runs these in turn, on its one API server."""

import contextlib
import json

import pytest

from gputui.actions.drain_policy import Overrides, is_ours
from gputui.actions.operations import Operations
from gputui.core import config
from gputui.core.model import Outcome, Result
from gputui.fleet.schedulers import kubernetes
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.monitoring import job_ending
from gputui.ui.app import GputuiApp
from tests.support.screens import shows, text
from tests.support.servers import stopped
from tests.support.waiting import until

GPU = "nvidia.com/gpu"


def pod(name, node, gpus=1, **metadata):
    container = {"name": "main", "image": "none", "resources": {"limits": {GPU: gpus}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, **metadata},
        "spec": {"nodeName": node, "containers": [container]},
    }


def ending(cluster):
    pods = json.loads(cluster.run("get", "--raw", "/api/v1/pods"))["items"]
    return {p["metadata"]["name"] for p in pods if "deletionTimestamp" in p["metadata"]}


async def a_stale_reason_is_not_taken_for_ours(cluster, fleet):
    scheduler = fleet.site.scheduler
    await scheduler.drain({"node04": (await scheduler.nodes())["node04"]}, "gputui: fan")
    cluster.run("uncordon", "node04")
    cluster.run("cordon", "node04")
    assert "gputui: fan" in cluster.run("get", "--raw", "/api/v1/nodes/node04")
    node = (await scheduler.nodes())["node04"]
    assert (node.drained, is_ours(node), node.reason) == (True, False, "cordoned by kubectl")
    await scheduler.undrain({"node04": node})
    assert "gputui/" not in cluster.run("get", "--raw", "/api/v1/nodes/node04")


async def a_patch_outlasts_a_heartbeat_and_yields_to_a_cordon(cluster, fleet):
    scheduler = fleet.site.scheduler
    seen, run = {"node04": (await scheduler.nodes())["node04"]}, scheduler.runner.run
    meanwhile = [("cordon", "node04"), ("label", "node", "node04", "beat=1")]

    async def run_late(program, verb, *arguments, **options):
        if verb == "patch":
            cluster.run(*meanwhile.pop())
        return await run(program, verb, *arguments, **options)

    scheduler.runner.run = run_late
    with pytest.raises(SchedulerError, match="changed meanwhile: cordoned by kubectl"):
        await scheduler.drain(seen, "gputui: fan")
    assert not meanwhile
    assert "gputui" not in cluster.run("get", "--raw", "/api/v1/nodes/node04")
    cluster.run("uncordon", "node04")


async def a_viewer_is_refused_whatever_the_context_becomes(cluster, fleet):
    cluster.run("config", "use-context", "viewer")
    viewer = kubernetes.Kubernetes(config.SchedulerSettings(**cluster.settings))
    try:
        with pytest.raises(SchedulerError, match=r"not let you patch.*ClusterRole"):
            await viewer.check_rights()
    finally:
        cluster.run("config", "use-context", "admin")
    fleet.site.scheduler = viewer
    [result] = await Operations(fleet.site).drain({"node04": "fan"}, Overrides())
    assert (result.outcome, "Kubernetes refused you" in result.detail) == ("failed", True)
    lost = kubernetes.Kubernetes(config.SchedulerSettings(**cluster.settings, context="typo"))
    with pytest.raises(SchedulerError, match=r"no cluster to ask.*typo"):
        await lost.nodes()


async def pages_are_joined_and_a_withheld_gpu_is_a_finding(cluster, fleet):
    cluster.set_status("node/node04", allocatable={GPU: "7"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kubernetes, "_PAGE_SIZE", 4)
        await fleet._read_scheduler(fleet.site.scheduler)
    await fleet.run_for(1)
    assert all(node.scheduled for node in fleet.nodes)
    assert fleet.all_findings() == {"node04": ["the scheduler withholds 1 of 8 GPUs"]}
    cluster.set_status("node/node04", allocatable={GPU: "8"})


async def the_dialog_evicts_only_when_asked_and_only_what_it_showed(cluster, fleet):
    cluster.create(pod("shown", "node05"))
    fleet["node05"].set_health(2, remap_failed=True)
    await fleet.run_for(1)
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24), notifications=True) as pilot:
        await pilot.press("d")
        await shows(app, "These keep running", "“shown” of default", "Press v to evict")
        await pilot.press("y")
        await shows(app, "node05 drained")
        assert ending(cluster) == set()
        app.clear_notifications()
        await pilot.press("slash", *"05", "enter", "d")
        await shows(app, "already drained", "Press v to evict")
        await pilot.press("v")
        await shows(app, "EVICTS these pods", "evict: on")
        assert "keep running" not in text(app)
        cluster.create(pod("late", "node05"))
        await pilot.press("y")
        await shows(app, "evicted: default/shown", "default/late stays")
    assert ending(cluster) == {"shown"}


async def an_eviction_into_a_hang_is_unknown(cluster, fleet):
    cluster.create(pod("stuck", "node02"))
    scheduler, drained = fleet.site.scheduler, [Result("node02", Outcome.DRAINED)]
    with contextlib.ExitStack() as hang:

        async def hang_and_evict(pod):
            hang.enter_context(stopped(cluster.daemon("kube-apiserver")))
            scheduler.runner.timeout_s = 0.3
            await kubernetes.Kubernetes.evict(scheduler, pod)

        scheduler.evict = hang_and_evict
        [result] = await Operations(fleet.site).evict(drained, {"node02": "fan"}, None)
    assert (result.outcome, "default/stuck could not" in result.detail) == ("unknown", True)


async def an_ended_pod_says_how_it_ended(cluster, fleet):
    cluster.create(pod("crashed", "node06"))
    ended = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": "2026-10-05T03:00:00Z"}
    container = {"name": "main", "state": {"terminated": ended}}
    cluster.set_status("pod/crashed", phase="Failed", containerStatuses=[container])
    answer = await job_ending.why(fleet.site, "crashed")
    assert (answer.job.status, answer.job.nodes) == ("out-of-memory", ("node06",))
    assert (answer.diagnosis.cause, "log" in answer.missing) == ("job", True)


async def only_an_unscheduled_gpu_pod_is_waiting(cluster, fleet):
    cluster.create(pod("no-gpus", "", gpus=0))
    assert not await fleet.site.scheduler.has_waiting_jobs()
    cluster.create(pod("waiting", ""))
    assert await fleet.site.scheduler.has_waiting_jobs()
    cluster.run("delete", "pod", "no-gpus", "waiting")


CASES = (
    a_stale_reason_is_not_taken_for_ours,
    a_patch_outlasts_a_heartbeat_and_yields_to_a_cordon,
    a_viewer_is_refused_whatever_the_context_becomes,
    pages_are_joined_and_a_withheld_gpu_is_a_finding,
    the_dialog_evicts_only_when_asked_and_only_what_it_showed,
    an_eviction_into_a_hang_is_unknown,
    an_ended_pod_says_how_it_ended,
    only_an_unscheduled_gpu_pod_is_waiting,
)


def evicts_by_command(cluster, invoke):
    daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}
    cluster.create(
        pod("free", "node06"),
        pod("guarded", "node06", labels={"app": "serve"}),
        pod("daemon", "node06", ownerReferences=[daemon_set]),
        pod("mirror", "node06", annotations={"kubernetes.io/config.mirror": "x"}),
        pod("no-gpu", "node06", gpus=0),
        pod("theirs", "node04"),
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": "serve"},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "serve"}}},
        },
    )
    ready = [{"type": "Ready", "status": "True"}]
    cluster.set_status("pod/guarded", phase="Running", conditions=ready)
    cluster.set_status("pdb/serve", observedGeneration=1, currentHealthy=1, desiredHealthy=1)
    cluster.run("cordon", "node04")
    settings = "".join(f'{key} = "{value}"\n' for key, value in cluster.settings.items())
    config.site_file().write_text(f'[scheduler]\ncontext = "operator"\n{settings}')
    before = ending(cluster)

    ran = invoke("drain", "node[04,06]", "--reason", "fan", "--evict", "--yes", "--json")
    assert (ran.code, [node["outcome"] for node in ran.json["nodes"]]) == (
        1,
        ["refused", "drained"],
    )
    told = {(each["outcome"], each["detail"]) for each in ran.json["evictions"]}
    assert told == {
        ("evicted", "default/free"),
        ("refused", "default/guarded is kept by a disruption budget"),
        ("unchanged", "default/daemon stays: it is a DaemonSet's pod"),
        ("unchanged", "default/mirror stays: it is a mirror pod"),
    }
    assert ending(cluster) - before - {"stuck"} == {"free"}  # that one may land at any time
    audit = invoke("audit", "--json").json["entries"]
    assert told <= {(e["outcome"], e["detail"]) for e in audit if e["action"] == "evict"}


def recovers_a_node(cluster, rig, invoke):
    cluster.run("delete", "pod", "--all", "--force")  # with no kubelet, earlier ones never leave
    cluster.run("uncordon", "node01")
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}
    cluster.create(
        pod("web", "node01", labels={"app": "web"}),
        pod("exporter", "node01", ownerReferences=[daemon_set]),
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": "web"},
            "spec": budget,
        },
    )
    cluster.set_status("pod/web", phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    cluster.set_status("pdb/web", observedGeneration=1, currentHealthy=1, desiredHealthy=1)
    rig.configure("node01").set(3, error=15)
    settings = "".join(f'{key} = "{value}"\n' for key, value in cluster.settings.items())
    ours = f'kind = "kubernetes"\ncontext = "operator"\n{settings}'
    rig.config.write_text(rig.config.read_text().replace('kind = "slurm"\n', ours))

    assert invoke("recover", "node01", "--requeue", "--yes").code == 0
    rig.waits_for("default/web is kept by a disruption budget")
    assert "web" not in ending(cluster)
    cluster.set_status("pdb/web", currentHealthy=2, disruptionsAllowed=1)
    until(lambda: "web" in ending(cluster))
    assert rig.ran("reboots") == []
    cluster.run("delete", "pod", "web", "--force")  # as its kubelet would
    assert (rig.ended().outcome, rig.ran("reboots")) == ("recovered", ["node01"])
    assert cluster.run("get", "node", "node01", "-o=jsonpath={.spec.unschedulable}") != "true"
    assert "exporter" not in ending(cluster)
