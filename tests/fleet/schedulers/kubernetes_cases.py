"""What only Kubernetes does. test_contract.py runs these in turn, on its one API server."""

import contextlib
import json

import pytest

from gputui.actions.drain_policy import Overrides, capacity, is_ours
from gputui.actions.occupancy import read_occupancy
from gputui.actions.operations import Operations
from gputui.core import config
from gputui.core.model import Outcome, Result
from gputui.fleet.schedulers import kubernetes
from gputui.fleet.schedulers.protocol import SchedulerError, gpu_nodes
from gputui.monitoring import doctor, job_ending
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


def bare_node(name, taints=(), capacity=None):
    ready = [{"type": "Ready", "status": "True"}]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name},
        "spec": {"taints": taints},
        "status": {"capacity": capacity or {}, "conditions": ready},
    }


async def a_health_taint_is_anothers_hold(cluster, fleet):
    health = "sagemaker.amazonaws.com/node-health-status"
    ordinary = {"key": GPU, "value": "present", "effect": "NoSchedule"}
    sick = {"key": health, "value": "Unschedulable", "effect": "NoSchedule"}
    cluster.create(
        bare_node("well", [ordinary, sick | {"effect": "PreferNoSchedule"}], {GPU: "8"}),
        bare_node("sick", [ordinary, sick], {GPU: "8"}),
    )
    scheduler, operations = fleet.site.scheduler, Operations(fleet.site)
    nodes = await scheduler.nodes()
    assert (nodes["well"].label, nodes["well"].in_service) == ("idle", True)
    assert (nodes["sick"].label, nodes["sick"].in_service) == ("tainted", False)
    [result] = await operations.drain({"sick": "fan"}, Overrides())
    assert (result.outcome, f"{health}=Unschedulable" in result.detail) == ("refused", True)
    [result] = await operations.drain({"sick": "fan"}, Overrides(force=True, beyond_limit=True))
    assert result.outcome == "drained"
    [result] = await operations.undrain(["sick"], Overrides())
    assert (result.outcome, f"still has the taint {health}" in result.detail) == ("failed", True)
    cluster.run("delete", "node", "well", "sick")


async def resources_count_by_whole_names_and_sidecars_add(cluster, fleet):
    hami, both = pod("hami", "shared"), pod("both", "amd", gpus=0)
    limits = hami["spec"]["containers"][0]["resources"]["limits"]
    limits |= {"nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30}
    four = {"image": "none", "resources": {"limits": {"amd.com/gpu": 4}}}
    both["spec"]["containers"] = [four | {"name": "main"}]
    both["spec"]["initContainers"] = [four | {"name": "side", "restartPolicy": "Always"}]
    cluster.create(
        bare_node("shared", capacity={GPU: "8", "nvidia.com/gpumem": "640k"}),
        bare_node("sliced", capacity={"nvidia.com/mig-1g.10gb": "56"}),
        bare_node("amd", capacity={"amd.com/gpu": "8"}),
        hami,
        both,
    )
    nodes = await fleet.site.scheduler.nodes()
    read = [(nodes[name].gpus, nodes[name].state) for name in ("shared", "sliced", "amd")]
    assert read == [(8, "mixed"), (8, "idle"), (8, "allocated")]
    cluster.run("delete", "--force", "pod/hami", "pod/both", "no/shared", "no/sliced", "no/amd")


def device_slice(name, driver, devices, generation=2):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {
            "driver": driver,
            "nodeName": "dra",
            "pool": {"name": "dra", "generation": generation, "resourceSliceCount": 1},
            "devices": [
                {"name": device, "attributes": {k: {"string": v} for k, v in stated.items()}}
                for device, stated in devices.items()
            ],
        },
    }


def allocate(cluster, name, driver, device):
    request = {"name": "one", "exactly": {"deviceClassName": driver}}
    cluster.create(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": name},
            "spec": {"devices": {"requests": [request]}},
        }
    )
    result = {"request": "one", "driver": driver, "pool": "dra", "device": device}
    cluster.set_status(f"resourceclaim/{name}", allocation={"devices": {"results": [result]}})


def claiming(name, node, **source):
    made = pod(name, node, gpus=0)
    made["spec"]["resourceClaims"] = [{"name": "device", **source}]
    return made


async def claims_make_a_node_busy_and_unread_ones_count_as_gpus(cluster, fleet):
    site, operator, driver = fleet.site, fleet.site.scheduler, "gpu.nvidia.com"
    devices = {"gpu-0": {"type": "gpu", "uuid": "GPU-0"}} | {
        f"gpu-1-mig-{n}": {"type": "mig", "parentUUID": "GPU-1"} for n in range(3)
    }
    cluster.create(
        bare_node("dra"),
        device_slice("gpus", driver, devices),
        device_slice("outdated", driver, {"gpu-9": {}}, generation=1),
        device_slice("nics", "dra.net", {"nic-0": {}}),
        claiming("network", "dra", resourceClaimName="nic"),
    )
    allocate(cluster, "nic", "dra.net", "nic-0")
    empty = await read_occupancy(site, "dra")
    assert (empty.node.gpus, empty.node.state, empty.obstacle) == (2, "idle", "")

    allocate(cluster, "made-x7", driver, "gpu-0")
    assert "calls it busy" in (await read_occupancy(site, "dra")).obstacle
    cluster.create(
        claiming("trainer", "dra", resourceClaimTemplateName="made"),
        claiming("queued", "", resourceClaimTemplateName="made"),
    )
    made = [{"name": "device", "resourceClaimName": "made-x7"}]
    cluster.set_status("pod/trainer", resourceClaimStatuses=made)
    assert await operator.has_waiting_jobs()
    assert operator.blind_spots() == []

    settings = config.SchedulerSettings(**cluster.settings, context="viewer")
    site.scheduler = kubernetes.Kubernetes(settings)
    unsure = await read_occupancy(site, "dra")
    assert ({job.name for job in unsure.jobs}, unsure.node.busy) == ({"network", "trainer"}, True)
    notes = [step.detail for step in await doctor._scheduler(site) if step.verdict == "note"]
    assert ["resourceslices" in notes[0], "resourceclaims" in notes[1]] == [True, True]
    with pytest.MonkeyPatch.context() as patch:  # as on a cluster before 1.34
        patch.setattr(kubernetes, "_DEVICES_API", "/apis/resource.k8s.io/v0")
        site.scheduler = kubernetes.Kubernetes(config.SchedulerSettings(**cluster.settings))
        assert "is pending there" in (await read_occupancy(site, "dra")).obstacle
        assert ["1.34" in each.fix for each in site.scheduler.blind_spots()] == [True]

    site.scheduler = operator
    results = await Operations(site).evict([Result("dra", Outcome.DRAINED)], {"dra": "fan"}, None)
    assert [(r.outcome, r.detail) for r in results] == [("evicted", "default/trainer")]
    cluster.run("delete", "resourceslices,resourceclaims", "--all")
    assert "dra" in gpu_nodes(await operator.nodes())  # as when its driver has died
    cluster.run("delete", "--force", "pod/network", "pod/trainer", "pod/queued", "node/dra")


async def amds_partitions_taint_and_labels_are_read(cluster, fleet):
    label = "metricsexporter.amd.com.gpu.3.state"
    taint = {"key": "amd-gpu-unhealthy", "effect": "NoSchedule"}
    small = pod("small", "mixed", gpus=0)
    small["spec"]["containers"][0]["resources"]["limits"] = {"amd.com/cpx_nps4": 16}
    scheduler = fleet.site.scheduler
    before = capacity(await scheduler.nodes(), 5).gpus
    cluster.create(
        bare_node("single", [taint], {"amd.com/gpu": "64"}),
        bare_node("mixed", capacity={"amd.com/cpx_nps4": "64"}),
        small,
    )
    cluster.run("label", "node", "node05", f"{label}=unhealthy")
    nodes = await scheduler.nodes()
    assert capacity(nodes, 5).gpus == before + 16
    assert (nodes["single"].in_service, nodes["single"].reason) == (False, f"taint {taint['key']}")
    assert (nodes["mixed"].state, nodes["mixed"].allocated_share) == ("mixed", 0.25)
    assert "small" in [job.name for job in await scheduler.jobs()]
    await fleet._read_scheduler(scheduler)
    await fleet.run_for(1)
    [found] = fleet.by_name["node05"].findings
    assert (found.rule, found.evidence) == ("gpu-withheld", (f"label {label}=unhealthy",))
    cluster.run("label", "node", "node05", f"{label}-")
    cluster.run("delete", "--force", "pod/small", "no/single", "no/mixed")


async def amds_dra_driver_offers_two_gpus_in_each_of_its_forms(cluster, fleet):
    driver, bus = "gpu.amd.com", "resource.kubernetes.io/pciBusID"
    parts = {f"gpu-{n}": f"0000:0{n // 8}:00.0" for n in range(16)}
    older, newer = (
        {name: {"type": "amdgpu-partition", key: pci} for name, pci in parts.items()}
        for key in ("parentPciAddr", bus)
    )
    modes = {"spx": "amdgpu", "dpx": "amdgpu-partition", "cpx": "amdgpu-partition"}
    on_demand = {
        f"gpu-{n}-{mode}": {"type": kind, "computePartition": mode, "pciAddr": f"0000:0{n}:00.0"}
        for n in range(2)
        for mode, kind in modes.items()
    }
    cluster.create(bare_node("dra"))
    for devices, share in ((older, 1 / 16), (newer, 1 / 16), (on_demand, 1 / 2)):
        cluster.create(device_slice("amd", driver, devices))
        allocate(cluster, "first", driver, next(iter(devices)))
        node = (await fleet.site.scheduler.nodes())["dra"]
        assert (node.gpus, node.allocated_share) == (2, share)
        cluster.run("delete", "resourceslice/amd", "resourceclaim/first")
    cluster.run("delete", "node/dra")


async def labels_give_the_racks(cluster, fleet):
    label = "topology.kubernetes.io/rack"
    cluster.run("label", "node", "node01", "node02", f"{label}=a1")
    await fleet._read_scheduler(fleet.site.scheduler)
    await fleet.run_for(1)
    cluster.run("label", "node", "node01", "node02", f"{label}-")
    assert fleet.racks == {"a1": ["node01", "node02"]}
    assert [node.rack for node in fleet.nodes[:3]] == ["a1", "a1", None]


CASES = (
    labels_give_the_racks,
    a_stale_reason_is_not_taken_for_ours,
    a_patch_outlasts_a_heartbeat_and_yields_to_a_cordon,
    a_viewer_is_refused_whatever_the_context_becomes,
    pages_are_joined_and_a_withheld_gpu_is_a_finding,
    the_dialog_evicts_only_when_asked_and_only_what_it_showed,
    an_eviction_into_a_hang_is_unknown,
    an_ended_pod_says_how_it_ended,
    only_an_unscheduled_gpu_pod_is_waiting,
    a_health_taint_is_anothers_hold,
    resources_count_by_whole_names_and_sidecars_add,
    claims_make_a_node_busy_and_unread_ones_count_as_gpus,
    amds_partitions_taint_and_labels_are_read,
    amds_dra_driver_offers_two_gpus_in_each_of_its_forms,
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
