"""`gputui recover` on real Slurm and sshd."""

import shlex
import time

import pytest
from msgspec.structs import replace

from gputui.node.boot import BOOT_ID
from gputui.store.database import lock_path
from tests.recovery.conftest import HEAL, NEW_BOOT
from tests.support.amd import AmdNode
from tests.support.waiting import until

pytestmark = pytest.mark.slow

LOST, NEEDS_RESET = {"error": 15}, {"field230": 1}


def steps(node):
    return [(step["name"], step["state"]) for step in node["steps"]]


def recover(invoke, *flags):
    ran = invoke("recover", "node03", "--yes", "--json", *flags)
    return ran.code, ran.json["nodes"][0]


def test_a_lost_gpu_is_recovered_once_and_needs_repair_when_it_returns(rig, invoke):
    node = rig.configure("node03")
    assert recover(invoke)[1]["outcome"] == "refused"
    assert rig.slurm.reasons() == {}

    recorder = rig.record()

    def alerts():
        return [entry["event"] for entry in recorder.entries() if entry["rule"] == "gpu-lost"]

    node.set(3, **LOST)
    until(alerts)
    # Its sessions end, and slurmd restarts with no reboot asked of Slurm.
    sessions = " ".join(str(process.pid) for process in node.processes)
    restart = shlex.join(rig.slurm.reboot_command())
    rig.on_reboot(f'kill -9 {sessions}; {NEW_BOOT}; {HEAL}; {restart} "$1"')
    code, first = recover(invoke, "--wait")
    assert (code, first["outcome"], rig.ran("reboots")) == (0, "recovered", ["node03"])
    names = ["drain", "collect", "jobs", "reboot", "verify", "check", "undrain"]
    assert [step["name"] for step in first["steps"]] == names
    assert rig.slurm.reasons() == {}
    [repair] = invoke("repair", "list", "--json").json["repairs"]
    assert (repair["stage"], repair["burn_in"]["verdict"]) == ("probation", "pass")
    assert invoke("burnin", "show", 1).code == 0
    until(lambda: alerts() == ["began", "ended"])
    until(lambda: invoke("status", "--json", "--window", "0").json["nodes"][0]["state"] == "ok")

    node.set(3, **LOST)
    code, second = recover(invoke, "--wait")
    assert (code, second["outcome"], rig.ran("reboots")) == (1, "needs-repair", ["node03"])
    assert rig.slurm.reasons()["node03"].startswith("gputui: needs repair: GPU 3")
    assert invoke("history", "warranty", "node03", "-o", rig.folder / "claim.zip").code == 0


@pytest.mark.parametrize(
    ("reset", "reboot", "outcome", "reboots"),
    [(HEAL, HEAL, "recovered", 0), (":", HEAL, "recovered", 1), ("exit 3", ":", "needs-repair", 1)],
)
def test_a_reset_is_followed_by_one_reboot_at_most(rig, invoke, reset, reboot, outcome, reboots):
    rig.configure("node03").set(2, **NEEDS_RESET)
    rig.on_reset(reset)
    rig.on_reboot(f"{NEW_BOOT}; {reboot}")
    _, node = recover(invoke, "--wait")
    assert (node["outcome"], len(rig.ran("resets")), len(rig.ran("reboots"))) == (
        outcome,
        1,
        reboots,
    )
    assert ("node03" in rig.slurm.reasons()) == (outcome != "recovered")
    assert not rig.store.operator_state().pauses


def test_an_amd_nodes_own_reset_is_no_new_fault(rig, invoke):
    amd = AmdNode(rig.configure("node03"))
    amd.set(2, bad_pages="P")
    pages = amd.file(2, "ras/gpu_vram_bad_pages")
    begin = f"4,1,1000000000,-;amdgpu {amd.gpus[0].pci}: amdgpu: GPU reset begin!"
    rig.on_reset(f"sed -i s/P/R/ {pages}; echo '{begin}' >> root/dev/kmsg")
    _, node = recover(invoke, "--wait")
    assert (node["outcome"], rig.ran("resets"), rig.ran("reboots")) == ("recovered", ["all"], [])


@pytest.mark.parametrize(
    ("reboot", "check", "outcome", "last"),
    [
        ("echo 'exit 1' > python", "true", "needs-repair", ("reboot", "faulty")),
        ("exit 7", "true", "failed", ("reboot", "failed")),
        ("exec sleep 600", "true", "failed", ("reboot", "failed")),
        (f"{NEW_BOOT}; {HEAL}", "false", "needs-repair", ("check", "faulty")),
    ],
    ids=["never back", "fails", "hangs and does nothing", "fails its suite"],
)
def test_a_node_that_is_not_proven_stays_drained(rig, invoke, reboot, check, outcome, last):
    rig.configure("node03", recovery="boot_timeout_s = 2\ncommand_timeout_s = 1").set(3, **LOST)
    if check == "false":
        rig.configure("node03")
    rig.on_reboot(reboot)
    rig.on_check(check)
    code, node = recover(invoke, "--wait")
    assert (code, node["outcome"], steps(node)[-1]) == (1, outcome, last)
    assert rig.ran("reboots") == ["node03"]
    assert rig.slurm.reasons()["node03"].startswith("gputui: ")


@pytest.mark.parametrize("meanwhile", ["undrains", "drains", "reboots", "cancels"])
def test_it_waits_for_a_job_and_yields_to_whoever_acts_meanwhile(rig, invoke, meanwhile):
    node, job = rig.configure("node03"), rig.slurm.start_job("node03")
    node.set(3, **LOST)
    ran = invoke("recover", "node03", stdin="y\n")
    assert f"Waits for job {job}" in ran.err
    rig.waits_for(f"waiting for job {job}")
    if meanwhile == "undrains":
        rig.slurm.run("scontrol", "update", "NodeName=node03", "State=RESUME")
    elif meanwhile == "drains":
        rig.slurm.set("node03", "DRAIN", "bob swaps a fan")
    elif meanwhile == "cancels":
        assert invoke("burnin", "cancel", 1).code == 0
    else:
        node.set(3, error=None)
        node.write("/proc/sys/kernel/random/boot_id", "by hand")
        rig.slurm.run("scancel", job)
    outcome = {"reboots": "recovered", "cancels": "failed"}.get(meanwhile, "refused")
    assert (rig.ended().outcome, rig.ran("reboots")) == (outcome, [])
    assert (job in rig.slurm.running_jobs()) == (meanwhile != "reboots")
    assert ("node03" in rig.slurm.reasons()) == (meanwhile in ("drains", "cancels"))


DIES_IN_EACH_STEP = """
    import os, signal, sys
    if "gputui.recovery.process" in sys.orig_argv:
        from gputui.actions.reboot import Reboot
        from gputui.actions.undrain import Undrain
        from gputui.recovery.steps import NodeSteps

        def die_once(name):
            if not os.path.exists(mark := os.environ["DIED"] + name):
                open(mark, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)

        def dies_after(kind, method, name):
            original = getattr(kind, method)
            async def wrapped(self, *arguments):
                result = await original(self, *arguments)
                die_once(name(*arguments))
                return result
            setattr(kind, method, wrapped)

        dies_after(NodeSteps, "_take", lambda step: step)
        dies_after(Reboot, "request", lambda: "request")
        dies_after(Undrain, "apply", lambda: "write")
"""


def test_killed_in_each_step_it_resumes_and_reboots_once(rig, invoke, inject, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", inject(DIES_IN_EACH_STEP)["PYTHONPATH"])
    monkeypatch.setenv("DIED", str(rig.folder / "died-"))
    rig.configure("node03").set(3, **LOST)
    assert recover(invoke, "--wait")[0] == 3
    assert recover(invoke, "--wait")[0] == 3
    while rig.store.runs.get(1).state == "interrupted":
        invoke("burnin", "resume", 1)
        until(lambda: not rig.store.runs.get(1).active)
    died = {path.name.removeprefix("died-") for path in rig.folder.glob("died-*")}
    assert died == {"collect", "jobs", "request", "reboot", "verify", "check", "write", "undrain"}
    assert (rig.recovery().outcome, rig.ran("reboots")) == ("recovered", ["node03"])
    assert rig.slurm.reasons() == {}
    assert [each for each in rig.audit("node03") if each[0] == "reboot"] == [("reboot", "rebooted")]


def test_several_nodes_each_get_their_own_outcome(rig, invoke):
    rig.configure("node01", "node02", "node03", "node04")
    for name in ("node01", "node02", "node03"):
        rig.nodes[name].set(1, **LOST)
    rig.slurm.set("node02", "DRAIN", "bob swaps a fan")
    job = rig.slurm.start_job("node03")
    ran = invoke("recover", "node[01-04]", "--yes", "--json")
    refused = {n["name"] for n in ran.json["nodes"] if n["outcome"] == "refused"}
    assert (ran.code, refused) == (1, {"node02", "node04"})
    until(lambda: rig.recovery().outcome == "recovered")  # node01 does not wait for node03's job
    rig.slurm.run("scancel", job)
    rig.ended()
    assert [r.outcome for r in rig.store.recoveries.of_run(1)] == ["recovered"] * 2
    assert rig.slurm.reasons() == {"node02": "bob swaps a fan"}


DIES_ONCE_AUDITED = """
    import os, signal, sys
    if "gputui.recovery.process" in sys.orig_argv:
        from gputui.actions import audit

        async def begin(store, action, *arguments, original=audit.begin):
            ids = await original(store, action, *arguments)
            if action in ("reset", "reboot"):
                os.kill(os.getpid(), signal.SIGKILL)
            return ids
        audit.begin = begin
"""


def test_killed_between_the_audit_and_the_command_it_says_so(rig, invoke, inject, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", inject(DIES_ONCE_AUDITED)["PYTHONPATH"])
    rig.configure("node03", recovery="boot_timeout_s = 3").set(2, **NEEDS_RESET)
    assert steps(recover(invoke, "--wait")[1])[-1] == ("reset", "running")
    assert rig.store.operator_state().pauses
    assert steps(recover(invoke, "--wait")[1])[-3:] == [
        ("reset", "skipped"),
        ("verify", "faulty"),
        ("reboot", "running"),
    ]
    assert not rig.store.operator_state().pauses
    _, node = recover(invoke, "--wait")
    assert (node["outcome"], rig.ran("resets"), rig.ran("reboots")) == ("failed", [], [])
    assert "killed as it asked for the reboot" in node["detail"]


def test_killed_in_a_reboot_that_began_late_it_waits_for_the_boot(rig, invoke):
    node = rig.configure("node03")
    node.set(3, **LOST)
    rig.on_reboot("mv python python.off; kill -9 $PPID")
    assert recover(invoke, "--wait")[0] == 3
    recovery = rig.recovery()
    long_ago = replace(recovery.steps[-1], started_at=time.time() - 7200)
    rig.store.recoveries.save(replace(recovery, steps=(*recovery.steps[:-1], long_ago)))
    node.launch_with(before="echo >> $0.asked; exit 1")
    invoke("burnin", "resume", 1)
    asked = node.folder / "python.asked"
    until(lambda: rig.recovery().outcome or (asked.exists() and len(asked.read_text()) > 1))
    node.set(3, error=None)
    node.write(BOOT_ID, "second-boot")
    node.launch_with()
    assert (rig.ended().outcome, rig.ran("reboots")) == ("recovered", ["node03"])


def test_of_an_array_only_the_task_there_is_requeued_even_if_suspended(rig, invoke):
    rig.configure("node03").set(3, **LOST)
    slurm, flags = rig.slurm, ("--array=0-1", "--gres=gpu:8", "-x", "node[01-02,05-06]")
    slurm.run("sbatch", "-o", "/dev/null", *flags, "--wrap", "sleep 300")
    until(lambda: len(slurm.running_jobs()) == 2)
    tasks = dict(line.split() for line in slurm.run("squeue", "-h", "-o", "%N %i").splitlines())
    slurm.run("scontrol", "suspend", tasks["node03"])
    ran = invoke("recover", "node03", "--requeue", "--yes")
    assert f"Requeues job {tasks['node03']} " in ran.err
    assert rig.ended().outcome == "recovered"
    assert rig.recovery().steps[2].detail == f"job {tasks['node03']} requeued"
    assert "Restarts=1" in slurm.run("scontrol", "show", "job", tasks["node03"])
    assert "Restarts=0" in slurm.run("scontrol", "show", "job", tasks["node04"])


def test_a_job_that_may_not_be_requeued_is_waited_for_and_it_says_why(rig, invoke):
    rig.configure("node03").set(3, **LOST)
    flags = ("--parsable", "-o", "/dev/null", "-N2", "-w", "node[03-04]", "--no-requeue")
    job = rig.slurm.run("sbatch", *flags, "--wrap", "sleep 300")
    until(lambda: job in rig.slurm.running_jobs())
    ran = invoke("recover", "node03", "--requeue", "--yes")
    assert (f"Waits for job {job}" in ran.err, "Requeues" in ran.err) == (True, False)
    rig.waits_for(f"job {job} was not requeued")
    assert (rig.slurm.running_jobs(), rig.ran("reboots")) == ([job], [])


def test_a_node_that_does_not_answer_is_refused_with_what_to_do(rig, invoke):
    rig.configure("node03").launch_with(before="exit 255")
    code, node = recover(invoke)
    assert (code, rig.slurm.reasons()) == (1, {})
    assert "does not answer; if it has hung, run `gputui drain node03` and" in node["detail"]


def test_it_warns_of_the_need_for_torch_and_stops_with_its_database(rig, invoke):
    rig.configure("node03").set(3, **LOST)
    rig.config.write_text(rig.config.read_text().replace('suite = "short.toml"', ""))
    rig.on_reboot(f"rm {rig.store.path}*")
    ran = invoke("recover", "node03", "--yes", "--wait")
    assert "after-recovery needs torch" in ran.err
    assert "evidence stored: 1 of 4 items; `gputui audit -w node03` has the details\n" in ran.err
    assert (ran.code, "was deleted, so recovery 1 has stopped" in ran.err) == (1, True)
    assert "node03" in rig.slurm.reasons()


def test_it_stops_when_its_lock_file_is_deleted_and_so_reboots_once(rig, invoke):
    rig.configure("node03").set(3, **LOST)
    job = rig.slurm.start_job("node03")
    recover(invoke)
    rig.waits_for(job)
    [process] = rig.run_processes()
    lock_path(rig.store.path, "runs").unlink()
    until(lambda: process not in rig.run_processes())
    run = rig.store.runs.get(1)
    assert (run.state, "lock file" in run.note) == ("interrupted", True)
    invoke("burnin", "resume", 1)
    rig.slurm.run("scancel", job)
    assert (rig.ended().outcome, rig.ran("reboots")) == ("recovered", ["node03"])
