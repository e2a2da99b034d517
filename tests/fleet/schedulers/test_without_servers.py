import contextlib
import fcntl
import shutil

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.actions.drain_policy import Overrides
from gputui.actions.operations import Operations
from gputui.core import config
from gputui.diagnosis import single_reading
from gputui.fleet.schedulers import command, scheduler_for, slurm_output
from gputui.fleet.schedulers.kubernetes_objects import NodeObject, PodObject, node_of, pod_of
from gputui.fleet.schedulers.protocol import NoAnswerError, PerNodeError, SchedulerError, gpu_nodes
from gputui.fleet.schedulers.runner import CommandRunner, write_each
from gputui.node.files import Files
from gputui.node.processes import describe_processes
from gputui.usage.holdings import holding_of
from tests.support.scripted import ScriptedNode
from tests.support.waiting import eventually

UID = "ef47de84-5d8d-46cf-b4de-2d5a429dc1c5"
READY = [{"type": "Ready", "status": "True"}]


def test_auto_takes_kubernetes_only_when_the_config_names_a_cluster(tmp_path):
    shutil.copy("/bin/true", tmp_path / "kubectl")
    assert scheduler_for(config.SchedulerSettings(bin_dir=tmp_path)) is None
    named = config.SchedulerSettings(bin_dir=tmp_path, context="prod")
    assert scheduler_for(named).name == "kubernetes"


@pytest.mark.parametrize(
    "cgroup",
    [
        f"11:devices:/kubepods/burstable/pod{UID}/0a1b",
        f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-0a1b.scope",
    ],
)
def test_a_process_and_its_pod_name_the_same_job(tmp_path, cgroup):
    (tmp_path / "proc/7").mkdir(parents=True)
    (tmp_path / "proc/7/cgroup").write_text(cgroup)
    container = {"resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}}
    pod = {
        "metadata": {"name": "train-0", "namespace": "llm", "uid": UID},
        "spec": {"nodeName": "n1", "containers": [container]},
    }
    job = pod_of(msgspec.convert(pod, PodObject)).job
    assert describe_processes(Files(str(tmp_path)), [7])[7]["job"] == job.id == "ef47de84"


@pytest.mark.parametrize(
    ("replicas", "capacity", "allocatable", "conditions", "read"),
    [
        ("1", "8", "8", READY, ("idle", 8, 0)),
        ("4", "32", "28", READY, ("idle", 8, 1)),
        ("125", "1k", "1k", READY, ("idle", 8, 0)),
        ("", "8", "0", [{"type": "Ready", "status": "Unknown"}], ("down", 8, 0)),
    ],
)
def test_a_nodes_gpus(replicas, capacity, allocatable, conditions, read):
    labels = {"nvidia.com/gpu.replicas": replicas}
    found = {
        "metadata": {"name": "n1", "resourceVersion": "1", "labels": labels},
        "status": {
            "capacity": {"nvidia.com/gpu": capacity},
            "allocatable": {"nvidia.com/gpu": allocatable},
            "conditions": conditions,
        },
    }
    node = node_of(msgspec.convert(found, NodeObject))
    assert (node.label, node.gpus, node.gpus_withheld) == read


@pytest.mark.parametrize(
    ("capacity", "labels", "gpus"),
    [
        ({"gpu": 0, "gpu.shared": 32}, {"gpu.replicas": "4"}, 8),
        ({"gpu": 6, "gpu.shared": 8}, {"gpu.replicas": "4"}, 8),
        ({"gpu": 56}, {"gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"}, 8),
        ({"gpu": 6, "mig-3g.40gb": 2, "mig-2g.20gb": 2, "mig-1g.10gb.me": 2}, {}, 8),
        ({"mig-1g.10gb.shared": 28}, {"mig-1g.10gb.replicas": "2"}, 2),
        ({"mig-1c.7g.80gb": 7}, {}, 1),
        ({"gpumem": 3000, "gpucores": 100, "gpumem-percentage": 50}, {}, 0),
    ],
)
def test_shares_and_slices_are_not_physical_gpus(capacity, labels, gpus):
    held, labels = ({f"nvidia.com/{k}": str(v) for k, v in d.items()} for d in (capacity, labels))
    found = {
        "metadata": {"name": "n1", "resourceVersion": "1", "labels": labels},
        "status": {"capacity": held, "allocatable": held, "conditions": READY},
    }
    node = node_of(msgspec.convert(found, NodeObject))
    assert (node.gpus, node.gpus_withheld, node.had_gpus) == (gpus, 0, bool(gpus))


@pytest.mark.parametrize(
    ("capacity", "allocatable", "mode", "read"),
    [
        ({"gpu": 8}, {"gpu": 7}, "", (8, 1, False)),
        ({"gpu": 4}, None, "", (4, 0, False)),
        ({"gpu": 64}, {"gpu": 63}, "", (8, 1, True)),
        ({"gpu": 64}, {"gpu": 48}, "spx_nps1", (8, 2, True)),
        ({"gpu": 16}, None, "cpx_nps4", (2, 0, True)),
        ({"gpu": 0, "cpx_nps4": 64}, {"cpx_nps4": 56}, "", (8, 1, True)),
        ({"spx_nps1": 5, "cpx_nps1": 24}, None, "", (8, 0, True)),
        ({"spx_nps1": 8, "dpx_nps2": 16}, {"spx_nps1": 0, "dpx_nps2": 16}, "", (8, 0, True)),
        ({"nic": 8, "vnic": 8}, None, "", (0, 0, False)),
    ],
)
def test_amds_partitions_count_as_whole_gpus(capacity, allocatable, mode, read):
    def amounts(counts):
        return {f"amd.com/{name}": str(count) for name, count in counts.items()}

    labels = {"amd.com/gpu.compute-memory-partition": mode}
    status = {"capacity": amounts(capacity), "allocatable": amounts(allocatable or capacity)}
    found = {
        "metadata": {"name": "n1", "resourceVersion": "1", "labels": labels},
        "status": status | {"conditions": READY},
    }
    node = node_of(msgspec.convert(found, NodeObject))
    assert (node.gpus, node.gpus_withheld, node.counts_partitions) == read


@pytest.mark.parametrize(
    ("gres", "fitted", "missing"),
    [("gpu:64", 8, 0), ("gpu:16", 8, 0), ("gpu:mi300x:16", 2, 0), ("gpu:mi300x:8", 7, 1)],
)
def test_partitions_in_gres_are_not_missing_once_the_gpus_are_whole(gres, fitted, missing):
    scripted = ScriptedNode("n1")
    scripted.fit_amd(fitted)
    node = single_reading.node_of("n1", 0, scripted.inventory, scripted.health)
    node.scheduled = slurm_output.node_of(("n1", "n1", "n1", "idle", gres, "", ""))
    single_reading.judge_together([node])
    assert sum(finding.rule == "gpu-missing" for finding in node.findings) == missing
    assert node.gpu_count == holding_of(node, True).gpus == fitted + missing


def test_hami_offers_each_gpu_ten_times():
    listed = "".join(f"GPU-0000000{n}-aa,10,81559,100,NVIDIA-H100,0,true:" for n in range(2))
    annotations = {"hami.io/node-nvidia-register": listed}
    found = {
        "metadata": {"name": "n1", "resourceVersion": "1", "annotations": annotations},
        "status": {"capacity": {"nvidia.com/gpu": "20"}},
    }
    assert node_of(msgspec.convert(found, NodeObject)).gpus == 2


@pytest.mark.parametrize(
    ("init", "held"),
    [
        ([(4, "Always")], 6),
        ([(4, "")], 4),
        ([(1, "Always"), (4, "")], 5),
        ([(4, ""), (1, "Always")], 4),
    ],
)
def test_a_pods_effective_request(init, held):
    def container(gpus, policy=""):
        return {"resources": {"limits": {"nvidia.com/gpu": str(gpus)}}, "restartPolicy": policy}

    spec = {"containers": [container(1)] * 2, "initContainers": [container(*c) for c in init]}
    pod = {
        "metadata": {"name": "a", "namespace": "b", "uid": UID},
        "spec": spec | {"nodeName": "n"},
    }
    assert pod_of(msgspec.convert(pod, PodObject)).gpus == held


def test_our_drain_stays_ours_while_a_reboot_taints_the_node():
    found = {
        "metadata": {
            "name": "n1",
            "resourceVersion": "1",
            "annotations": {"gputui/reason": "gputui: fan"},
            "managedFields": [
                {"manager": "gputui", "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
            ],
        },
        "spec": {
            "unschedulable": True,
            "taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"}],
        },
    }
    node = node_of(msgspec.convert(found, NodeObject), 0, config.SchedulerSettings().health_taints)
    assert (node.tainted, node.reason) == (True, "gputui: fan")


def test_a_node_whose_device_plugin_has_died_stays_in_the_fleet():
    capacities = {"well": {"nvidia.com/gpu": "8"}, "sick": {"nvidia.com/gpu": "0"}, "login": {}}
    nodes = {}
    for name, held in capacities.items():
        found = {"metadata": {"name": name, "resourceVersion": "1"}, "status": {"capacity": held}}
        nodes[name] = node_of(msgspec.convert(found, NodeObject))
    assert gpu_nodes(nodes) == ["well", "sick"]


async def test_a_child_that_a_script_leaves_hanging_is_ended(tmp_path):
    runner = CommandRunner("The script", "", "", bin_dir=None, timeout_s=0.3)
    with pytest.raises(NoAnswerError):
        await runner.run("sh", "-c", 'exec 9>"$0"; flock 9; sleep 60 &', str(tmp_path / "lock"))

    def is_free():
        with (tmp_path / "lock").open("w") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    await eventually(is_free, 10)


def test_a_sites_listing():
    listing = "# name state\r\nn1\tidle\t8\r\n\nn2  busy+drain 4  fan \x1b[31m2\nn3 down 0\n"
    nodes = command.parse_nodes(listing).values()
    assert [(node.label, node.gpus, node.reason) for node in nodes] == [
        ("idle", 8, None),
        ("draining", 4, "fan 2"),
        ("down", 0, None),
    ]
    for misprint in ("n1 drained 8", "-n1 idle 8", "n1 idle", "n1 idle 8\nn1 idle+drain 8"):
        with pytest.raises(SchedulerError, match=r"nodes_command (printed|lists)"):
            command.parse_nodes(misprint)


@given(
    st.lists(st.sampled_from(["n1", "n[1-", "idle", "+drain", "8", "²", " ", "\n", "\x1b", "#"]))
)
def test_any_listing_is_read_or_refused(pieces):
    for parse in (command.parse_nodes, command.parse_jobs):
        try:
            said = str(parse("".join(pieces)))
        except SchedulerError as error:
            said = str(error)
        assert said.isprintable()


async def test_a_script_is_never_taken_at_its_word(make_site, tmp_path):
    marker = tmp_path / "ran"
    blind = make_site(scheduler={"drain_command": ["sh", "-c", 'touch "$0"', str(marker)]})
    [result] = await Operations(blind).drain({"n1": "fan"}, Overrides())
    assert (result.outcome, marker.exists()) == ("failed", False)
    assert "There is no nodes_command" in result.detail
    idle = make_site(scheduler={"nodes_command": ["echo", "n1 idle 8"], "drain_command": ["true"]})
    [result] = await Operations(idle).drain({"n1": "fan"}, Overrides())
    assert (result.outcome, "it reads idle" in result.detail) == ("failed", True)


def test_evict_is_refused_elsewhere_before_anything_is_drained(invoke):
    config.site_file().write_text('[scheduler]\nnodes_command = ["echo", "n1 idle 8"]')
    ran = invoke("drain", "n1", "--reason", "fan", "--evict", "--yes")
    assert (ran.code, "Only Kubernetes evicts" in ran.err) == (2, True)
    assert invoke("audit", "--json").json["entries"] == []


async def test_no_write_is_begun_after_one_goes_unanswered():
    begun = []

    async def write(name):
        begun.append(name)
        raise NoAnswerError("silence", "Wait.")

    with pytest.raises(PerNodeError) as failed:
        await write_each("ab", write)
    assert begun == ["a"]
    assert [type(e) for e in failed.value.errors.values()] == [NoAnswerError, SchedulerError]


def test_a_sites_job_name_is_never_a_record_or_an_id():
    [job] = command.parse_jobs("7[2].pbs bo n1 x\n77 alice n3 forged\0")
    assert (job.id, job.name, job.nodes) == ("7[2].pbs", "x 77 alice n3 forged", ("n1",))
    with pytest.raises(SchedulerError, match="jobs_command printed"):
        command.parse_jobs("7 bo n1 x\n77;reboot alice n3 forged\n")
