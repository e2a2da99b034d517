"""The real step runner on a made-up MI300X tree: its guards, its faults, and a mixed run."""

import asyncio
import contextlib
import json
import os
import sys

import pytest

from gputui.burnin.check import Command
from gputui.burnin.remote_steps import RemoteSteps
from gputui.burnin.step_report import execution_of, read_step_report
from gputui.core.check_results import RunPlan
from gputui.core.hostlist import THIS_HOST
from gputui.node.amdgpu_kfd import PROCESSES
from gputui.node.hardware_watch import HardwareWatch
from tests.support.amd import AmdNode

pytestmark = pytest.mark.slow

FATAL = "uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!"
NO_SUCH_PID = 2**22 + 1


@pytest.fixture
def node(hardware):
    return AmdNode(hardware)


@pytest.fixture
def load(node, make_site, tmp_path):
    """Runs a load, during which `meanwhile` is called. With `ends`, the load then ends."""
    fleet, checks = {"python": str(node.hardware.launcher)}, {"work_dir": str(tmp_path)}
    site = make_site(fleet=fleet, checks=checks)
    plan = RunPlan(token="t", hosts={"n1": THIS_HOST}, config={}, hold=False, on_busy=False)
    started, gate = tmp_path / "started", tmp_path / "gate"
    script = f"touch {started}; until [ -e {gate} ]; do sleep 0.05; done"

    async def load(meanwhile=lambda: None, ends=True):
        with contextlib.closing(RemoteSteps(plan, site.config, site.ssh)) as steps:
            step = asyncio.create_task(
                steps.run("n1", "load", Command(["sh", "-c", script], 60), loads=True)
            )
            while not (started.exists() or step.done()):
                await asyncio.sleep(0.02)
            meanwhile()
            if ends:
                gate.touch()
            execution = await step
        assert started.exists() == (execution.ended != "busy")
        return execution

    return load


def blamed(execution):
    return [(fault.component, fault.gpu) for fault in execution.faults]


async def test_a_process_with_vram_refuses_the_load(node, load):
    node.set(5, pid=4242, memory_mib=9000)
    execution = await load()
    assert (execution.ended, "GPU 5 is in use by pid 4242" in execution.detail) == ("busy", True)


async def test_no_load_runs_on_gpus_that_cannot_be_read(node, load):
    for gpu in range(8):
        for name in (
            "gpu_metrics",
            "gpu_busy_percent",
            "pp_dpm_sclk",
            "hwmon/*/temp2_input",
            "hwmon/*/power1_input",
        ):
            node.file(gpu, name).unlink()
    execution = await load()
    assert (execution.ended, "cannot be read (unreadable)" in execution.detail) == ("busy", True)


async def test_no_load_runs_while_a_gpus_processes_cannot_be_listed(node, load):
    node.path(PROCESSES + "41").mkdir()
    os.mkfifo(node.path(f"{PROCESSES}41/vram_{node.gpus[5].kfd_gpu_id}"))
    execution = await load()
    assert (execution.ended, "on GPU 5 cannot be listed" in execution.detail) == ("busy", True)


async def test_no_load_runs_if_one_gpu_gives_no_temperature(node, load):
    for name in ("gpu_metrics", "hwmon/*/temp2_input", "hwmon/*/temp3_input"):
        node.file(6, name).unlink()
    execution = await load()
    assert (execution.ended, "GPU 6 gives no temperature" in execution.detail) == ("busy", True)


async def test_a_gpu_that_states_no_limits_is_guarded_all_the_same(node, load):
    node.file(2, "hwmon/*/temp2_label").write_text("")
    execution = await load(lambda: node.set(2, hotspot_c=107), ends=False)
    assert (execution.ended, blamed(execution)) == ("overheated", [("cooling", 2)])


@pytest.mark.parametrize("heat", [{"hotspot_c": 107}, {"memory_c": 96}], ids=str)
async def test_the_load_is_stopped_near_shutdown(node, load, heat):
    node.file(2, "hwmon/*/temp3_crit").write_text("94000")
    node.file(2, "hwmon/*/temp3_emergency").write_text("99000")
    execution = await load(lambda: node.set(2, **heat), ends=False)
    assert (execution.ended, blamed(execution)) == ("overheated", [("cooling", 2)])


async def test_old_counts_and_a_few_corrected_link_errors_fail_nothing(node, load):
    node.set(1, errors={("umc", "ue"): 3}, bad_pages="RR")
    node.hardware.write(f"{PROCESSES}77/vram_{node.gpus[0].kfd_gpu_id}", "0")

    def meanwhile():
        node.set(4, errors={("xgmi_wafl", "ce"): 2})
        node.log(4, "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3 pasid:32770)")

    execution = await load(meanwhile)
    assert (execution.ok, execution.faults) == (True, ())
    # No tick is counted, so the temperature says that it was not throttled.
    assert [each.throttled_share for each in execution.load] == [0] * 8


async def test_errors_during_a_load_blame_their_parts(node, load):
    def meanwhile():
        node.set(1, errors={("umc", "ue"): 1})
        node.set(2, errors={("umc", "de"): 1})
        node.set(3, errors={("xgmi_wafl", "ue"): 1})
        node.set(4, errors={("xgmi_wafl", "ce"): 5000})
        node.log(6, "ring comp_1.0.0 timeout, signaled seq=3, emitted seq=5")

    parts = {("hbm", 1), ("hbm", 2), ("xgmi", 3), ("xgmi", 4), ("gpu", 6)}
    assert set(blamed(await load(meanwhile))) == parts


@pytest.mark.parametrize("lines", [[FATAL, "GPU reset begin!"], ["GPU reset begin!"]], ids=len)
async def test_a_fault_that_resets_eight_gpus_blames_the_node_once(node, load, lines):
    execution = await load(lambda: [node.log(gpu, line) for line in lines for gpu in range(8)])
    assert blamed(execution) == [("gpu", None)]
    assert ("fatal" in execution.faults[0].summary) == (FATAL in lines)


class ScriptedAgent:
    """Each tick gives the next health of two GPUs, and the last one stays."""

    sent_bytes = property(lambda self: {})

    def __init__(self, *ticks):
        self.ticks = list(ticks)

    def tick(self, paused):
        state, pids = self.ticks.pop(0) if len(self.ticks) > 1 else self.ticks[0]
        gpu = {"state": state, "processes": [{"pid": pid} for pid in pids]}
        health = {"type": "health", "driver": "ok", "gpus": [gpu, gpu]}
        return "\n".join(map(json.dumps, [{"type": "inventory", "vendor": "amd"}, health])).encode()


class SlowToList(ScriptedAgent):
    def tick(self, paused):
        unknown = b'"processes_unknown": true, ' if len(self.ticks) > 1 else b""
        return super().tick(paused).replace(b'"processes"', unknown + b'"processes"')


def test_a_slow_list_of_processes_is_waited_for():
    watch = HardwareWatch(SlowToList(("ok", []), ("ok", []), ("ok", [41])))
    assert (watch.unguarded, watch.busy_with) == (None, "GPU 0 is in use by pid 41")


def test_a_reset_is_seen_without_the_kernel_log():
    watch = HardwareWatch(ScriptedAgent(("ok", []), ("resetting", []), ("ok", [])))
    report = read_step_report(json.dumps({"ended": "exited", **watch.step_report()}).encode())
    [fault] = execution_of(report, with_hardware=False).faults
    assert (fault.gpu, fault.summary) == (None, "the driver reset 2 GPUs")


@pytest.mark.parametrize(("pid", "waits"), [(NO_SUCH_PID, True), (1, False)])
def test_a_step_waits_for_the_memory_of_a_process_that_has_ended(pid, waits):
    watch = HardwareWatch(ScriptedAgent(("ok", []), *[("ok", [pid])] * 3, ("ok", [])))
    watch.sample()
    watch.await_release()
    assert (watch.busy_with is None) == waits


# It answers for torch: the probe with HIP's order, and an all-reduce at its vendor's rate.
FAKE_TORCH = """#!{python}
import json, os, sys
node, words = os.environ["GPUTUI_NODE"], " ".join(sys.argv)
on_amd = node.startswith("amd")
if "workloads.probe" in words:
    ids = [{{"pci": "0000:1b:00.0"}}, {{"pci": "0000:05:00.0"}}] if on_amd else []
    records = [{{"torch": "2", "cuda_devices": ["one name"] * 2, "device_ids": ids}}]
else:
    with open("{log}", "a") as log:
        port = words.split("--master-port=")[1].split()[0]
        print(port, node, os.environ.get("GPUTUI_DEVICE_GPUS"), file=log)
    records = [{{"rank": r, "busbw_gbs": 45 if on_amd else 300, "wrong": 0}} for r in (0, 1)]
with open(os.environ["GPUTUI_RECORDS"], "w") as file:
    file.write("".join(json.dumps(record) + "\\n" for record in records))
"""


def test_a_mixed_run_keeps_vendors_apart_and_skips_dcgm_on_amd(cluster, gputui, tmp_path):
    for name in ("amd1", "amd2"):
        AmdNode(cluster.node(name), gpus=2)
    for name in ("nv1", "nv2", "nv3"):
        cluster.node(name).set(count=2)
    python, log = tmp_path / "python", tmp_path / "jobs"
    python.write_text(FAKE_TORCH.format(python=f"{sys.executable} -S", log=log))
    python.chmod(0o755)
    steps = ('check = "inventory"', 'check = "dcgm"', 'check = "nccl"\nrounds = 1')
    (tmp_path / "mixed.toml").write_text("".join(f"[[steps]]\n{step}\n" for step in steps))
    (tmp_path / "site.toml").write_text(
        f'[fleet]\nssh_config = "{cluster.ssh_config}"\ncheck_python = "{python}"\n'
        f'[scheduler]\nkind = "none"\n[store]\npath = "team.db"\n'
        f'[checks]\nwork_dir = "{tmp_path}"\nsuites_dir = "."\n'
    )
    flags = ("--suite", "mixed", "--yes", "--json", "--no-preflight", "--wait")
    ran = gputui("burnin", "start", "amd[1-2],nv[1-3]", *flags)
    not_passed = {
        (r["step"], r["node"][:-1], r["verdict"], r["skipped"])
        for r in ran.json["results"]
        if r["verdict"] != "pass" or r["skipped"]
    }
    assert not_passed == {("dcgm", "amd", "skipped", True), ("dcgm", "nv", "incomplete", False)}
    jobs = {}
    for port, name, gpus in map(str.split, log.read_text().splitlines()):
        jobs.setdefault(port, set()).add(name)
        assert (gpus == "1,0") == name.startswith("amd")
    assert {"amd1", "amd2"} in jobs.values()
    assert all(len({name[0] for name in job}) == 1 for job in jobs.values())
    assert "– dcgm  amd[1-2]  skipped: it does not apply" in gputui("burnin", "show", 1).out
    report = gputui("burnin", "report", 1, "--format", "md").out
    assert "The step dcgm was skipped on amd" in report

    alone = gputui("check", "dcgm", "-w", "amd1", "--yes", "--json")
    assert [r["verdict"] for r in alone.json["results"]] == ["incomplete"]
