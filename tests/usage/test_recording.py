"""What a recorder counts each GPU as."""

import math
import time

import pytest

from gputui.core.job_records import JobStatus
from gputui.core.model import Job, SchedulerNode
from gputui.core.telemetry import Process
from gputui.core.text import timestamp
from gputui.diagnosis.node import Node
from gputui.monitoring.writers.job_records import JobRecordWriter
from gputui.usage.holdings import holding_of
from gputui.usage.report import read_report
from tests.recovery.conftest import rigged
from tests.support.scripted import ScriptedFleet
from tests.support.waiting import until


def schedule(fleet, name, state, *jobs, **fields):
    node = fleet.by_name[name]
    node.scheduled, node.jobs = SchedulerNode(name=name, state=state, gpus=8, **fields), jobs


def job(job_id, user, gpus=0):
    return Job(job_id, user, "train", "running", (), account=f"{user}-lab", gpus_per_node=gpus)


async def gpus_by(fleet, by):
    """The mean count of GPUs in each use, over 20 s after the nodes have settled."""
    await fleet.run_for(10)
    since = fleet.now
    await fleet.run_for(30)
    await fleet.store_now()
    totals = read_report(fleet.site, since, since + 20, fleet.now).totals
    groups = {k: tuple(round(h * 180, 2) for h in hours) for k, hours in totals.groups[by].items()}
    return groups, totals


async def test_free_and_out_of_service_follow_the_scheduler_whatever_the_gpus_read(make_site):
    fleet = ScriptedFleet(make_site(), list("abcdefg"), unattended=True)
    for name in fleet.by_name:
        fleet[name].read(util_pct=97)
    schedule(fleet, "a", "idle")
    schedule(fleet, "b", "idle", flags=frozenset(["drain"]), reason="new fans")
    schedule(fleet, "c", "mixed", job("1", "bo"), flags=frozenset(["drain"]), allocated_share=0.25)
    schedule(fleet, "d", "allocated", job("2", "cpu"), allocated_share=0)
    fleet["d"].read(util_pct=0)
    schedule(fleet, "e", "allocated", job("3", "bo"))
    fleet["e"].set_health(3, state="lost")
    schedule(fleet, "f", "idle", gpus_withheld=1)
    schedule(fleet, "g", "idle", flags=frozenset(["drain"]), reason="gputui: GPU 0 is lost")
    fleet["g"].set_health(0, state="lost")
    nodes, totals = await gpus_by(fleet, "node")
    assert nodes == {
        "a": (0, 0, 8, 0, 0),
        "b": (0, 0, 0, 8, 0),
        "c": (2, 0, 0, 6, 0),
        "d": (0, 8, 0, 0, 0),
        "e": (7, 0, 0, 0, 1),
        "f": (0, 0, 7, 1, 0),
        "g": (0, 0, 0, 8, 0),
    }
    causes = {"new fans", "draining", "withheld as unhealthy", "pcie fault"}
    assert totals.out_of_service_by_cause.keys() == causes


async def test_on_a_shared_node_the_idle_gpus_are_those_of_the_job_that_holds_them(make_site):
    fleet = ScriptedFleet(make_site(), ["a"], unattended=True)
    jobs = job("1", "works", 2), job("2", "sleeps", 4), job("3", "cpu")
    schedule(fleet, "a", "mixed", *jobs, allocated_share=0.75)
    fleet["a"].read(util_pct=0)
    for gpu in range(8):
        fleet["a"].set_health(gpu, processes=(Process(7, job="1"),) * (gpu < 2))
        fleet["a"].read(gpu, util_pct=90 * (gpu < 2))
    accounts, _ = await gpus_by(fleet, "account")
    assert accounts == {"sleeps-lab": (0, 4, 0, 0, 0), "works-lab": (2, 0, 0, 0, 0)}


async def test_gpus_that_no_job_can_have_are_not_free(make_site):
    fleet = ScriptedFleet(make_site(), list("abcd"), unattended=True)
    schedule(fleet, "a", "mixed", job("1", "bo", 3), gpus_withheld=2, allocated_share=3 / 6)
    fleet.by_name["b"].scheduled = SchedulerNode(name="b", state="idle", had_gpus=True)
    for name, flags in (("c", ["completing"]), ("d", ["completing", "drain"])):
        schedule(fleet, name, "idle", job("2", "bo"), flags=frozenset(flags), allocated_share=0)
        fleet[name].read(util_pct=0)
    assert (await gpus_by(fleet, "node"))[0] == {
        "a": (3, 0, 3, 2, 0),
        "b": (0, 0, 0, 8, 0),
        "c": (0, 8, 0, 0, 0),
        "d": (0, 0, 0, 8, 0),
    }


async def test_gpus_that_a_cpu_job_blocks_are_its_waste(make_site):
    fleet = ScriptedFleet(make_site(), ["a"], unattended=True)
    schedule(fleet, "a", "allocated", job("1", "works", 1), job("2", "cpu"), allocated_share=1 / 8)
    fleet["a"].read(util_pct=0)
    fleet["a"].read(0, util_pct=90)
    fleet["a"].set_health(0, processes=(Process(7, job="1"),))
    users, _ = await gpus_by(fleet, "user")
    assert users == {"cpu": (0, 7, 0, 0, 0), "works": (1, 0, 0, 0, 0)}


def test_a_fault_stays_the_cause_across_a_silent_scheduler():
    node = Node("a", 0)
    cause = holding_of(node, True, "pcie fault").cause
    node.scheduled = SchedulerNode(name="a", state="down", gpus=8, reason="rebooted")
    assert holding_of(node, True, cause).cause == "pcie fault"


async def test_a_node_that_answers_late_is_unrecorded_for_as_long_as_the_rest(make_site):
    fleet = ScriptedFleet(make_site(), ["a", "b"], unattended=True)
    since, fleet["b"].reachable = fleet.now - 3600, False
    await fleet.run_for(12)
    fleet["b"].reachable = True
    await fleet.run_for(20)
    await fleet.store_now()
    nodes = read_report(fleet.site, since, since + 3620, fleet.now).totals.groups["node"]
    assert nodes["b"].total == pytest.approx(nodes["a"].total)


async def test_with_no_scheduler_a_gpu_with_a_process_is_allocated(make_site):
    fleet = ScriptedFleet(make_site(), ["a"], unattended=True)
    for gpu in range(8):
        fleet["a"].set_health(gpu, processes=(Process(7, user="bo"),) * (gpu < 3))
        fleet["a"].read(gpu, util_pct=90 * (gpu < 1))
    assert (await gpus_by(fleet, "node"))[0] == {"a": (1, 2, 5, 0, 0)}


async def test_a_stopped_recorder_leaves_a_gap_and_a_node_counts_from_its_joining(make_site):
    fleet = ScriptedFleet(make_site(), ["a"], unattended=True)
    await fleet.run_for(10)
    since = fleet.now
    await fleet.run_for(10)
    fleet.now += 99
    await fleet.run_for(11)
    await fleet.change_to(["b", "a"])
    await fleet.run_for(40)
    await fleet.store_now()
    nodes = read_report(fleet.site, since, since + 150, fleet.now).totals.groups["node"]
    assert nodes["a"].total * 450 == pytest.approx(150)
    assert nodes["a"].unrecorded * 450 == pytest.approx(100)
    assert 20 <= nodes["b"].total * 450 <= 30


@pytest.mark.slow
def test_on_real_slurm_four_nodes_in_four_states_are_a_quarter_each(
    cluster, slurm, make_site, tmp_path, monkeypatch, invoke
):
    site = make_site()
    monkeypatch.setenv("GPUTUI_DB", str(site.database_path))
    with rigged(cluster, slurm, site, tmp_path) as rig:
        rig.configure("node01", "node02", "node03", "node04")
        for name, node in rig.nodes.items():
            for gpu in range(8):
                node.set(gpu, util=0 if name == "node02" else 95)
        slurm.start_job("node01")
        slurm.start_job("node02")
        slurm.set("node03", "DRAIN", "new fans")
        rig.record()

        def seen_whole():
            slices = site.store.usage.slices(0, time.time())
            return [each for each in slices if set(each.entries["use"]) == {0, 1, 2, 3}]

        until(lambda: len(seen_whole()) > 4)
        since, until_at = math.ceil(seen_whole()[0].began_at), int(seen_whole()[-1].ended_at)
    found = invoke(
        "report", "--since", timestamp(since), "--until", timestamp(until_at), "--json"
    ).json
    hours = found["gpu_hours"]
    assert hours.pop("total") == pytest.approx(32 * (until_at - since) / 3600)
    assert hours.pop("unrecorded") == 0
    assert list(hours.values()) == pytest.approx([8 * (until_at - since) / 3600] * 4)
    assert found["availability"] == pytest.approx(0.75)
    assert [each["cause"] for each in found["lost"] if "fans" in each["cause"]]


@pytest.mark.slow
async def test_on_real_slurm_a_job_that_is_requeued_for_its_node_has_died(slurm, make_site):
    scheduler = make_site(scheduler={"kind": "slurm"}).scheduler
    writer = JobRecordWriter({"node01", "node02"}, has_scheduler=True)
    lost, moved = slurm.start_job("node01"), slurm.start_job("node02")
    await writer.saw_listing(scheduler, await scheduler.jobs(), time.time())
    slurm.set("node01", "DOWN", "Not responding")
    slurm.run("scontrol", "requeue", moved)
    until(lambda: slurm.run("squeue", "-h", "-o", "%T").split() == ["PENDING"] * 2)
    await writer.saw_listing(scheduler, [], time.time(), await scheduler.nodes())
    ends = {record.id: record.status for record in writer.take()}
    assert ends == {lost: JobStatus.NODE_FAILURE, moved: JobStatus.REQUEUED}
