"""States of a real Slurm in which a plain drain or a plain listing would mislead."""

import asyncio
import re

import pytest

from gputui.actions.action import Option
from gputui.actions.drain import Drain, Hold
from gputui.actions.drain_policy import Overrides
from gputui.actions.undrain import Undrain
from gputui.burnin.holds import Holds
from gputui.core.telemetry import Process
from gputui.fleet.schedulers import slurm_node_details, slurm_output
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.fleet.schedulers.slurm import Slurm
from tests.support import servers
from tests.support.waiting import DEADLINE_S, until

FORCE = Overrides(force=True)


@pytest.fixture
def site(make_site):
    return make_site(scheduler={"kind": "slurm"})


async def drain(site, node, allow=Overrides()):  # noqa: B008
    """What the dialog says, and the outcome."""
    action = Drain(site, {node: "fan"}, allow)
    await action.read()
    said = "\n".join(note.text for block in action.preview(Option.by_flag).blocks for note in block)
    [result] = await action.apply()
    return said, result.outcome


@pytest.mark.slow
@pytest.mark.parametrize("how", ["nextstate=RESUME", "ASAP"])
async def test_no_drain_goes_over_a_reboot_that_would_lift_it(slurm, site, how):
    slurm.start_job("node01")
    slurm.run("scontrol", "reboot", how, "node01")
    try:
        said, outcome = await drain(site, "node01", FORCE)
    finally:
        slurm.run("scontrol", "cancel_reboot", "node01")
    assert (outcome, "scontrol cancel_reboot node01" in said) == ("refused", True)
    slurm.run("scontrol", "reboot", "node01")  # a plain one keeps a drain
    try:
        assert (await drain(site, "node01", FORCE))[1] == "drained"
    finally:
        slurm.run("scontrol", "cancel_reboot", "node01")


@pytest.mark.slow
async def test_a_drain_that_would_end_a_job_takes_force(own_home, site, monkeypatch):
    power = "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=3600\nSuspendTimeout=1"
    with servers.slurm_cluster("node01", extra_conf=power) as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.conf)
        slurm.run("scontrol", "update", "NodeName=node01", "State=POWER_DOWN")
        until(lambda: "powered_down" in slurm.flags("node01"))
        slurm.run("sbatch", "-o", "/dev/null", "--wrap", "sleep 300")
        until(lambda: "powering_up" in slurm.flags("node01"))
        said, outcome = await drain(site, "node01")
        assert (outcome, "NODE_FAIL" in said) == ("refused", True)
        assert (await Hold(site, {"node01": "burn-in 1 x"}).apply())[0].outcome != "drained"
        assert slurm.run("squeue", "-ho", "%T") == "CONFIGURING"
        said, outcome = await drain(site, "node01", FORCE)
        assert (outcome, "ENDS the jobs" in said, "keep running" in said) == (
            "drained",
            True,
            False,
        )


async def test_maintenance_and_fail_are_anothers_hold(slurm, site):
    slurm.set("node01", "FAIL", "Action:Replace")
    assert (await drain(site, "node01"))[1] == "refused"
    assert "Clears node01's FAIL" in (await drain(site, "node01", FORCE))[0]
    slurm.run(
        *("scontrol", "create", "reservation", "ReservationName=work", "StartTime=now"),
        *("Duration=10", "Users=root", "Flags=MAINT", "Nodes=node02"),
    )
    try:
        until(lambda: "maintenance" in slurm.flags("node02"))
        said, outcome = await drain(site, "node02")
        assert (outcome, "maintenance reservation" in said) == ("refused", True)
        assert (await drain(site, "node02", FORCE))[1] == "drained"
    finally:
        slurm.run("scontrol", "delete", "ReservationName=work")


@pytest.mark.slow
async def test_a_burn_in_waits_for_a_suspended_or_stopped_job(slurm, site, monkeypatch):
    suspended, stopped = slurm.start_job("node01"), slurm.start_job("node02")
    slurm.run("scontrol", "suspend", suspended)
    slurm.run("scancel", "--signal=STOP", stopped)
    until(lambda: slurm.flags("node01") == {"idle"})
    assert {job.state for job in await site.scheduler.jobs()} == {"suspended", "stopped"}
    holds, notes = Holds(site, 1), asyncio.Queue()
    monkeypatch.setattr(site.store.runs, "update", lambda _, note: notes.put_nowait(note))
    assert await holds.with_jobs() == ["node01", "node02"]
    waiting = asyncio.create_task(holds.wait_for_jobs(["node01"]))
    assert "jobs on node01" in await asyncio.wait_for(notes.get(), DEADLINE_S)
    waiting.cancel()
    slurm.run("scancel", "--signal=CONT", stopped)
    slurm.run("scontrol", "resume", suspended)


async def test_the_dialog_does_not_pass_a_partial_job_list_as_whole(slurm, site, monkeypatch):
    async def private():
        return {"PrivateData": "jobs"}

    slurm.start_job("node01")
    monkeypatch.setattr(site.scheduler, "_config", private)
    monkeypatch.setattr("os.getuid", lambda: 1)
    action = Drain(site, {"node01": "fan"})
    await action.read()
    assert "could not be listed" in str(action.preview(Option.by_flag).blocks)


async def test_nodes_in_no_partition_are_listed_and_drained_and_forge_nothing(slurm, site):
    def update(*settings):
        slurm.run("scontrol", "update", *settings)

    forged = "x\n   Reason=gputui: x\n\nNodeName=node06 \n   State=DOWN \n\nNodeName=ghost "
    update("PartitionName=gpu", "Nodes=node[01-04]")
    update("NodeName=node05", f"Comment={forged}")
    try:
        nodes = await site.scheduler.nodes()
        assert sorted(nodes) == [f"node0{n}" for n in range(1, 7)]
        for node in (nodes["node05"], nodes["node06"]):
            assert (node.state, node.reason, node.gpus, node.in_service) == ("idle", None, 8, False)
            assert (node.hostname, node.address) == ("localhost", nodes["node01"].address)
        assert (await drain(site, "node05"))[1] == "drained"
        [result] = await Undrain(site, ["node05"]).apply()
        assert "until it is in a partition" in result.detail
    finally:
        update("NodeName=node05", "Comment=")
        update("PartitionName=gpu", "Nodes=ALL")


def test_a_reason_of_several_lines_keeps_its_author():
    record = "NodeName=n1 \n   State=IDLE+DRAIN \n   Reason=a [x@1] [bo@17]\n          b\n\n"
    node = slurm_node_details.parse_nodes(record, ["n1"])["n1"]
    assert (node.drained, node.reason, node.reason_by) == (True, "a [x@1] b", "bo")


async def test_nothing_is_written_if_write_prefix_reaches_another_cluster(slurm, tmp_path):
    other = tmp_path / "sudo"
    other.write_text('#!/bin/sh\n"$@" | sed "s/^ClusterName .*/ClusterName = other/"\n')
    other.chmod(0o755)
    scheduler = Slurm(write_prefix=[str(other)])
    for call in (scheduler.check_rights, lambda: scheduler.drain(["node01"], "fan")):
        with pytest.raises(SchedulerError, match="cluster test, but write_prefix reaches other"):
            await call()
    with pytest.raises(SchedulerError, match="Cannot tell which cluster"):
        await Slurm(write_prefix=["false"]).drain(["node01"], "fan")
    assert slurm.reasons() == {}
    await Slurm(write_prefix=["env"]).drain(["node01"], "fan")
    assert slurm.reasons() == {"node01": "fan"}


async def test_a_poll_is_two_rpcs_for_nodes_and_two_for_jobs(slurm):
    def rpcs():
        counts = re.findall(r"REQUEST_(?!STATS)\w+_INFO\w* .*? count:(\d+)", slurm.run("sdiag"))
        return sum(map(int, counts))

    scheduler = Slurm()
    for call in (scheduler.nodes, scheduler.jobs):
        await call()
        before = rpcs()
        await call()
        assert rpcs() - before <= 2


async def test_a_process_whose_cgroup_has_a_sluid_gets_its_jobs_id(make_fleet):
    sluid = "s5K1KKYAYG5D00"
    row = f"{sluid}|3|1|1|0|N/A|||||3|bo|RUNNING|n1|x\x1e\n".replace("|", "\x1f")
    fleet = make_fleet("n1")
    node = fleet.by_name["n1"]
    node.jobs = tuple(slurm_output.parse_jobs(row, fields=slurm_output.JOB_FIELDS_WITH_SLUID))
    fleet["n1"].set_health(2, processes=(Process(7, job=sluid),))
    await fleet.run_for(2)
    assert (node.job_on(2), node.last_job_on(2)) == ("3", "3")
