"""`gputui reboot` on real Slurm and sshd. A script plays the reboot."""

import asyncio
import socket
import time

import pytest

from gputui.actions.action import Option
from gputui.actions.boot import Boot, is_own_host, read_boot
from gputui.actions.drain import Drain
from gputui.actions.occupancy import occupancy_of, read_occupancy
from gputui.actions.reboot import Reboot, wait_for_boot, why_no_reboot
from gputui.core.model import Job, Outcome, SchedulerNode
from gputui.fleet.schedulers.slurm import Slurm
from gputui.node.boot import BOOT_ID
from gputui.node.files import Files
from tests.support import servers
from tests.support.waiting import eventually

HOSTS = {"node03": "node03"}
NEW_BOOT = f"echo boot-$$ > root{BOOT_ID}"


@pytest.fixture
def node(cluster):
    return cluster.node("node03")


@pytest.fixture
def site_with(make_site, cluster, slurm, node):
    """The script notes its argument in the node's file `reboots`, and then runs these lines.

    With None, Slurm's RebootProgram is used, which only logs.
    """

    def make(lines=NEW_BOOT, timeout_s=30, **recovery):
        script = node.folder / "reboot"
        script.write_text(f'#!/bin/sh\ncd {node.folder}\necho "$1" >> reboots\n{lines}\n')
        script.chmod(0o755)
        command = {} if lines is None else {"reboot_command": [str(script)]}
        return make_site(
            fleet={"ssh_config": cluster.ssh_config},
            scheduler={"kind": "slurm", "timeout_s": timeout_s},
            recovery={"reset_command": ["false"], **command, **recovery},
        )

    return make


def reboots(node):
    log = node.folder / "reboots"
    return log.read_text().split() if log.exists() else []


async def drained(site):
    await Drain(site, {"node03": "GPU lost"}).apply()
    return site


async def reboot(site):
    [result] = await Reboot(site, HOSTS).apply()
    return result


def audited(site):
    return [entry.outcome for entry in site.store.audit(["node03"], 99) if entry.action == "reboot"]


async def test_slurm_reboots_it_and_it_comes_back_under_our_drain(site_with, slurm, node):
    site = await drained(site_with(None))
    slurm.on_reboot(f'cd {node.folder}; {NEW_BOOT}; exec {" ".join(slurm.reboot_command())} "$1"')
    action = Reboot(site, HOSTS)
    await action.read()
    notes = [note.text for block in action.preview(Option.by_flag).blocks for note in block]
    assert any("ResumeTimeout is only" in note for note in notes)
    [result] = await action.apply()
    after = (await site.scheduler.nodes())["node03"]
    assert (result.outcome, slurm.reboots(), audited(site)) == (
        "rebooted",
        ["node03"],
        ["rebooted"],
    )
    assert (after.drained, after.reboot_pending, after.has_our_reason) == (True, False, True)
    assert node.ever_opened_by == set()


async def test_another_process_takes_up_the_wait_and_nobody_reboots_it_twice(site_with, node):
    site = await drained(site_with(""))
    before, requested_at = await read_boot(site, "node03"), time.time()
    assert before == Boot("first-boot", 1000)
    [request] = await Reboot(site, HOSTS).request()
    assert request.outcome is Outcome.STARTED
    assert "asked for its reboot" in (await reboot(site)).detail
    node.write(BOOT_ID, "second-boot")
    ended = await wait_for_boot(site_with(""), "node03", "node03", before, requested_at)
    assert (ended.came_back, audited(site)) == (True, ["rebooted", "refused"])
    assert reboots(node) == ["node03"]
    node.write("/proc/uptime", "5.00 0")
    assert (await wait_for_boot(site, "node03", "node03", None, time.time() - 60)).came_back


async def test_a_command_that_fails_does_nothing_or_hangs(site_with, node):
    result = await reboot(await drained(site_with("echo BMC is away >&2; exit 3")))
    assert (result.outcome, "status 3 (BMC is away)" in result.detail) == ("failed", True)

    result = await reboot(site_with("", boot_timeout_s=1))
    assert (result.outcome, "still on its old boot" in result.detail) == ("failed", True)

    site = site_with("sleep 300 & echo $! > child; wait", command_timeout_s=1, boot_timeout_s=1)
    action = Reboot(site, HOSTS)
    assert (await action.request())[0].outcome is Outcome.UNKNOWN
    child = int((node.folder / "child").read_text())
    await eventually(lambda: not Files().text(f"/proc/{child}/cmdline"))
    node.write(BOOT_ID, "second-boot")  # it took effect all the same
    assert (await action.wait())[0].outcome is Outcome.REBOOTED
    assert audited(site) == ["failed", "failed", "rebooted"]


async def test_a_node_that_never_comes_back(site_with):
    site = await drained(site_with("rm python", boot_timeout_s=1))
    action = Reboot(site, HOSTS)
    await action.request()
    ended = await wait_for_boot(site, "node03", "node03", action.before["node03"], time.time())
    assert (ended.came_back, ended.went_down, audited(site)) == (False, True, ["failed"])
    assert "has not come back" in ended.result.detail


async def test_a_request_that_slurm_has_not_issued_blocks_others_and_is_withdrawn(site_with, slurm):
    slurm.start_job("node03")  # which keeps the request pending
    site = await drained(site_with(None, boot_timeout_s=1))
    slurm.run("scontrol", "reboot", "node03")
    assert "rebooting it already" in (await reboot(site)).detail
    ended = await wait_for_boot(site, "node03", "node03", Boot("first-boot", 1), time.time() - 9)
    after = (await site.scheduler.nodes())["node03"]
    assert "withdrawn" in ended.result.detail
    assert (after.reboot_pending, after.drained, slurm.reboots()) == (False, True, [])
    assert after.reason.startswith("gputui: GPU lost")


async def test_it_needs_our_drain_as_it_was_shown_and_another_host(site_with, slurm, node):
    site = site_with()
    assert "gputui has not drained it" in (await reboot(site)).detail
    slurm.set("node03", "DRAIN", "PSU swap")
    assert "took it out of service: “PSU swap”" in (await reboot(site)).detail
    slurm.set("node03", "DRAIN", "gputui: fan (ada)")
    action = Reboot(site, HOSTS)
    await action.read()
    slurm.set("node03", "DRAIN", "gputui: do not touch (lin)")
    assert "changed meanwhile" in (await action.apply())[0].detail
    node.write(BOOT_ID, Files().text(BOOT_ID))
    assert "gputui runs on this host" in (await reboot(site)).detail
    assert (reboots(node), audited(site)) == ([], ["refused"] * 4)


async def test_a_suspended_job_hidden_jobs_or_a_silent_scheduler_refuse_it(
    site_with, slurm, node, monkeypatch
):
    job = slurm.start_job("node03")
    slurm.run("scontrol", "suspend", job)
    site = await drained(site_with())
    assert "is suspended there" in (await reboot(site)).detail
    slurm.run("scancel", job)
    while (await read_occupancy(site, "node03")).obstacle:
        await asyncio.sleep(0.1)
    with servers.stopped(slurm.daemon("slurmctld")):
        assert "cannot say that it is empty" in (await reboot(site_with(timeout_s=0.5))).detail
    monkeypatch.setattr(Slurm, "lists_every_job", lambda self: asyncio.sleep(0, False))
    assert "PrivateData" in (await reboot(site)).detail
    assert reboots(node) == []


def test_the_command_prints_json_and_obeys_read_only(site_with, slurm, cluster, invoke, tmp_path):
    [script] = site_with().config.recovery.reboot_command
    config = tmp_path / "config.toml"
    config.write_text(f'[recovery]\nreboot_command = ["{script}"]\nreset_command = ["true"]\n')
    flags = ("--yes", "--json", "--config", config, "-F", cluster.ssh_config)
    slurm.set("node03", "DRAIN", "gputui: fan (ada)")
    for command, outcome in (("reboot", "rebooted"), ("reset", "reset")):
        assert "--read-only is on" in str(invoke(command, "node03", "--read-only", *flags))
        ran = invoke(command, "node03", *flags)
        assert (ran.code, ran.json["nodes"][0]["outcome"]) == (0, outcome)


async def test_with_no_way_to_reboot_it_names_the_setting(make_site, tmp_path):
    assert "reboot_command" in await why_no_reboot(make_site(scheduler={"kind": "kubernetes"}))
    absent = {"reboot_command": [str(tmp_path / "absent")]}
    assert "Cannot run" in await why_no_reboot(
        make_site(scheduler={"kind": "slurm"}, recovery=absent)
    )


def test_a_silent_node_is_our_own_host_by_name_or_address():
    assert all(is_own_host(h, None) for h in ("localhost", "127.0.0.1", socket.gethostname()))
    assert not is_own_host("node03", None)


@pytest.mark.parametrize(
    ("state", "flags", "job_state", "is_empty"),
    [
        ("down", {"completing"}, "completing", True),
        ("down", set(), "terminating", True),
        ("idle", {"completing"}, "completing", False),
        ("allocated", {"not_responding"}, "running", False),
        ("allocated", set(), None, False),
    ],
)
def test_only_a_dead_nodes_stopped_job_does_not_count(state, flags, job_state, is_empty):
    node = SchedulerNode(name="n", state=state, flags=frozenset(flags))
    jobs = [Job("7", "ada", "train", job_state, ("n",))] if job_state else []
    assert (not occupancy_of(node, jobs, True).obstacle) == is_empty
