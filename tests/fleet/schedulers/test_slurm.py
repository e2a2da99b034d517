import os
import time

import pytest

from gputui.actions.drain_policy import same_drain, signed
from gputui.core.model import Job
from gputui.fleet.schedulers import slurm_output
from gputui.fleet.schedulers.protocol import SchedulerError, lists_every_job
from gputui.fleet.schedulers.slurm import Slurm
from tests.support.waiting import until


async def test_reads_nodes_and_jobs_whatever_their_text_holds(slurm, monkeypatch):
    slurm.set("node02", "DRAIN", "ticket 7 | State=IDLE\nsecond \x1b[31mline [bob]")
    slurm.set("node03", "DOWN", "PSU")
    job = slurm.start_job("node01", name="train|llm, v2")
    monkeypatch.setenv("SINFO_PARTITION", "absent")
    nodes, [running] = await Slurm().nodes(), await Slurm().jobs()
    assert len(nodes) == 6
    assert nodes["node02"].reason == "ticket 7 | State=IDLE second line [bob]"
    assert [nodes[f"node0{n}"].label for n in (2, 3, 4)] == ["drained", "down", "idle"]
    assert (nodes["node04"].gpus, nodes["node04"].reason) == (8, None)
    assert (running.id, running.name, running.nodes) == (job, "train|llm, v2", ("node01",))


async def test_all_never_reaches_scontrol(slurm):
    with pytest.raises(SchedulerError, match="whole cluster"):
        await Slurm().drain(["aLL"], "x")
    assert slurm.reasons() == {}


@pytest.mark.skipif(os.getuid() != 0, reason="it takes root to act as another user")
async def test_rights_are_tested_without_a_change(slurm):
    await Slurm().check_rights()
    with pytest.raises(SchedulerError, match=r"refused you.*write_prefix"):
        await Slurm(write_prefix=["setpriv", "--reuid=65534"]).check_rights()
    assert slurm.reasons() == {}


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("gpu:8", 8),
        ("gpu:h100:8(S:0-1)", 8),
        ("gpu:a100:2(S:0),gpu:v100:2(S:0,1),mps:400", 4),
        ("gpu:2080:4", 4),
        ("gpu:h100:no_consume:8", 8),
        ("gpu:no_consume:8", 8),
        ("gpu:1g.10gb:56(S:0-1)", 8),
        ("gpu:nvidia_h100_80gb_hbm3_3g.40gb:16", 8),
        ("gpu:a100:2,gpu:4g.20gb:2,gpu:3g.20gb:2", 4),
        ("gpu:amd_instinct_mi300x_oam:8(S:0-1)", 8),
        ("gpu:mi300x:64(S:0-1)", 8),
        ("gpu:mi325x:16", 8),
        ("gpu:mi300x_cpx:16", 2),
        ("gpu:spx:5,gpu:mi300x-cpx:24", 8),
        ("gpu:64", 8),
        ("gpu:16", 16),
        ("gpu:a16:32", 32),
        ("gpu_mem:80", 0),
        ("(null)", 0),
    ],
)
def test_gpu_count(gres, count):
    assert slurm_output.gpu_count(gres) == count


@pytest.mark.parametrize(
    ("state", "label", "drained"),
    [
        ("down+drain+not_responding", "down", True),
        ("mixed+drain", "draining", True),
        ("idle+cloud+powered_down+brand_new", "off", False),
        ("drained*", "drained", True),
        ("idle~", "off", False),
    ],
)
def test_states_of_new_and_old_releases(state, label, drained):
    record = "\x1f".join(["n1", "n1", "n1", state, "gpu:8", "Unknown", "none"]) + "\x1e\n"
    node = slurm_output.parse_nodes(record)["n1"]
    assert (node.label, node.drained) == (label, drained)


def submit(slurm, *options):
    return slurm.run("sbatch", "--parsable", "-o", "/dev/null", *options, "--wrap", "sleep 300")


async def test_no_name_or_reason_becomes_a_record(slurm):
    slurm.set("node02", "DRAIN", "x\x1e\nnode03\x1fa\x1fa\x1fdown\x1fgpu:8\x1froot\x1fforged")
    name = "x\x1e\n77; echo PASTED\x1falice\x1fRUNNING\x1fnode03\x1fforged"
    job = slurm.start_job("node01", name=name)
    nodes, jobs = await Slurm().nodes(), await Slurm().jobs()
    assert [name for name, node in nodes.items() if node.reason] == ["node02"]
    assert Slurm().requeue_command(jobs) == f"scontrol requeue {job}"
    with pytest.raises(SchedulerError, match="no id"):
        await Slurm().requeue(Job(job, "alice", "x", "running", (), queue_id="77; echo"))


async def test_requeue_takes_one_task_of_an_array_and_a_heterogeneous_job_whole(slurm):
    array = submit(slurm, "-a", "1-2", "-w", "node01")
    fixed = submit(slurm, "--no-requeue", "-w", "node02")
    until(lambda: len(slurm.running_jobs()) == 3)
    jobs = {job.queue_id: job for job in await Slurm().jobs()}
    last = jobs[f"{array}_2"]
    assert (last.id, last.restarts, jobs[fixed].can_requeue) == (array, 0, False)
    assert abs(last.started_at - time.time()) < 600
    assert Slurm().requeue_command([last, jobs[fixed]]) == f"scontrol requeue {array}_2"
    await Slurm().requeue(last)
    assert sorted(slurm.running_jobs()) == sorted([jobs[f"{array}_1"].id, fixed])

    rows = [f"3+{n}|{3 + n}|bo|RUNNING|n{n}|x\x1e\n" for n in (0, 1)]
    fields = ("JobArrayID", *slurm_output.JOB_FIELDS)
    parts = slurm_output.parse_jobs("".join(rows), fields=fields, field_end="|")
    assert Slurm().requeue_command(parts) == "scontrol requeue 3"


async def test_shares_and_accounts_are_read_and_an_account_forges_nothing(slurm):
    account = "a\x1f1\x1froot\x1fRUNNING\x1fnode06\x1f"
    submit = ("sbatch", "--parsable", "-o", "/dev/null", "--wrap", "sleep 300", "-w", "node01")
    asked = (["--gres=gpu:2", "-A", account], ["--gpus=h100:4"], [])
    ids = [slurm.run(*submit, *flags) for flags in asked]
    until(lambda: sorted(slurm.running_jobs()) == sorted(ids))
    jobs, nodes = {job.id: job for job in await Slurm().jobs()}, await Slurm().nodes()
    assert [jobs[each].gpus_per_node for each in ids] == [2, 4, 0]
    assert (jobs[ids[0]].nodes, jobs[ids[1]].account) == (("node01",), "")
    assert jobs[ids[0]].account.startswith("a 1 root")
    assert (nodes["node01"].allocated_share, nodes["node02"].allocated_share) == (0.75, 0)


@pytest.mark.parametrize(
    ("gres", "used", "share"),
    [
        ("gpu:h100:8(S:0-1)", "gpu:h100:3(IDX:0,2-3)", 3 / 8),
        ("gpu:8", "gpu:(null):2(IDX:0-1)", 2 / 8),
        ("gpu:a100:2,gpu:1g.10gb:14", "gpu:a100:0(IDX:N/A),gpu:1g.10gb:4(IDX:2-5)", 4 / 16),
        ("gpu:4,shard:16", "gpu:(null):1(IDX:0),shard:(null):4(0/4,4/4,0/4,0/4)", 2 / 4),
        ("(null)", "gpu:0", None),
        ("gpu:8", "", None),
    ],
)
def test_the_share_of_a_nodes_gpus_that_jobs_hold(gres, used, share):
    record = ["n1", "n1", "n1", "mixed", gres, "Unknown", "none"]
    assert slurm_output.node_of(record, used).allocated_share == share


def test_a_job_list_is_whole_or_an_error():
    names = [f"rack{n}-gpu" for n in range(300)]
    row = f"3|bo|RUNNING|{','.join(names)}|x\x1e\n".replace("|", "\x1f")
    assert slurm_output.parse_jobs(row)[0].nodes == tuple(names)
    for misprint in (row[:-5], "JOBID NAME\n", "3;" + row):
        with pytest.raises(SchedulerError, match="not what was asked for"):
            slurm_output.parse_jobs(misprint)


async def test_only_a_job_that_a_free_node_would_help_is_waiting(slurm):
    held = submit(slurm, "--hold")
    submit(slurm, "--begin=now+1hour")
    submit(slurm, f"--dependency=afterok:{held}")
    until(lambda: "None" not in slurm.run("squeue", "-h", "-o", "%r"))
    assert not await Slurm().has_waiting_jobs()
    slurm.set("node02", "DRAIN", "fan")
    submit(slurm, "-w", "node02")
    assert await Slurm().has_waiting_jobs()


async def test_private_jobs_make_the_list_partial_except_for_the_privileged(tmp_path, monkeypatch):
    def answers(tool, text):
        (tmp_path / tool).write_text(f"#!/bin/sh\nprintf '{text}'\n")
        (tmp_path / tool).chmod(0o755)

    monkeypatch.setattr(os, "getuid", lambda: 1)
    answers("squeue", "")
    answers("scontrol", "PrivateData   = jobs,usage\nSlurmUser   = slurm(64030)\n")
    assert not await lists_every_job(Slurm(tmp_path))
    with pytest.raises(SchedulerError, match="PrivateData"):
        await Slurm(tmp_path).has_waiting_jobs()
    answers("sacctmgr", "Operator\n")
    assert await lists_every_job(Slurm(tmp_path))


@pytest.mark.slow
async def test_a_reboot_keeps_our_drain(slurm):
    scheduler, reason = Slurm(), signed("fan", "alice")
    assert await scheduler.reboot_settings() == (f"{slurm.folder}/reboot-program", 60, False)
    for everything in ("all", "asap", "node[01-06]", ""):
        with pytest.raises(SchedulerError, match="Name each node"):
            await scheduler.reboot(everything)
    await scheduler.drain(["node01", "node02"], reason)
    slurm.start_job("node03")
    await scheduler.reboot("node03")
    assert (await scheduler.nodes())["node03"].reboot_pending
    await scheduler.cancel_reboot("node03")
    await scheduler.reboot("node01")
    until(lambda: slurm.reboots() == ["node01"])
    node = (await scheduler.nodes())["node01"]
    assert (node.reboot_issued, node.label, same_drain(node, reason)) == (True, "reboot", True)
    assert not same_drain(node, reason[:-2])
    slurm.on_reboot()
    slurm.play_reboot("node01")
    await scheduler.reboot("node02")
    until(lambda: len(slurm.reboots()) == 2 and slurm.flags("node02") == {"idle", "drain"})
    nodes = await scheduler.nodes()
    assert not any(node.reboot_pending for node in nodes.values())
    assert all(same_drain(nodes[name], reason) for name in ("node01", "node02"))


@pytest.mark.slow
def test_undrain_revives_only_a_node_that_is_down_under_our_reason(slurm, invoke):
    assert invoke("drain", "node01", "--reason", "fan", "--yes").code == 0
    slurm.play_reboot("node01")  # Slurm marks a node down when it did not ask for the reboot
    assert "down" in slurm.flags("node01")
    assert (invoke("undrain", "node01", "--yes").code, slurm.flags("node01")) == (0, {"idle"})
    slurm.set("node02", "DRAIN", "PSU")
    slurm.set("node02,node03", "DOWN", "PSU")
    ran = invoke("undrain", "node02,node03", "--yes", "--force")
    assert (ran.code, ran.out.count("it is still down (PSU)")) == (1, 2)
    assert slurm.flags("node02") - {"not_responding"} == {"down"}


async def test_down_and_maintenance_reach_the_monitor(slurm, make_fleet):
    fleet = make_fleet("node01,node02,node03", scheduler={"kind": "slurm"})
    slurm.set("node01", "DOWN", "PSU")
    slurm.run(
        *("scontrol", "create", "reservation", "ReservationName=work", "StartTime=now"),
        *("Duration=10", "Users=root", "Flags=MAINT", "Nodes=node02"),
    )
    try:
        until(lambda: "maintenance" in slurm.flags("node02"))
        await fleet._read_scheduler(fleet.site.scheduler)
    finally:
        slurm.run("scontrol", "delete", "ReservationName=work")
    await fleet.run_for(1)
    assert [node.state for node in fleet.nodes] == ["critical", "unknown", "ok"]
    assert fleet.all_findings()["node01"] == ["down in the scheduler: PSU"]
