"""`gputui reset` through a real sshd. A script stands in for `nvidia-smi -r`."""

import asyncio
import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest

from gputui.actions import reset
from gputui.actions.audit import entries
from gputui.actions.pause import Pause
from gputui.actions.reset import Reset, lift_reset_pause
from gputui.core import model
from gputui.core.model import Outcome, Result
from gputui.monitoring.monitor import Monitor
from gputui.node.files import Files
from gputui.node.holders import find_holders
from tests.support.needs import ROOT, need_path
from tests.support.waiting import eventually

XID_95 = "NVRM: Xid (PCI:0000:{}0:00): 95, pid=7, Uncontained: FBHUB. RST: Yes"


@pytest.fixture
def node(cluster):
    node = cluster.node("node03")
    node.set(holders_in_proc=1, count=4)
    return node


@pytest.fixture
def site_with(make_site, cluster, node):
    """The script notes its argument in the node's file `resets`, and then runs these lines."""

    def make(lines="", scheduler="none", **recovery):
        script = node.folder / "reset"
        script.write_text(f'#!/bin/sh\ncd {node.folder}\necho "$1" >> resets\n{lines}\n')
        script.chmod(0o755)
        return make_site(
            fleet={"ssh_config": cluster.ssh_config, "nodes": "node03"},
            scheduler={"kind": scheduler},
            recovery={"reset_command": [str(script)], "reboot_command": ["false"], **recovery},
        )

    return make


def resets(node):
    log = node.folder / "resets"
    return log.read_text().split() if log.exists() else []


async def reset_node(site, gpus=None):
    [result] = await Reset(site, {"node03": "node03"}, gpus).apply()
    return result


def rules(monitor):
    return {(finding.rule, finding.gpu) for finding in monitor.nodes[0].findings}


@pytest.mark.slow
async def test_two_monitors_let_go_first_and_then_forget_that_gpus_xid(site_with, node):
    node.log(XID_95.format(2))
    node.log(XID_95.format(3))
    held = "for pid in $(cat holders); do [ ! -e /proc/$pid/fd/0 ] || exit 255; done"
    sites = [site_with(held) for _ in range(3)]
    async with contextlib.AsyncExitStack() as stack:

        async def watch(site):
            return await stack.enter_async_context(Monitor(site, await site.hosts()).running())

        monitors = [await watch(site) for site in sites[:2]]
        await eventually(lambda: all(rules(m) >= {("xid-95", 1), ("xid-95", 2)} for m in monitors))
        assert len(node.holders) == 2
        assert await reset_node(sites[0], [1]) == Result("node03", Outcome.RESET, "GPU 1")
        assert resets(node) == ["uuid-node03-1"]
        monitors.append(await watch(sites[2]))
        await eventually(lambda: len(node.holders) == 3)
        await eventually(
            lambda: all(
                m.nodes[0].answering_gpus and {g for r, g in rules(m) if r == "xid-95"} == {2}
                for m in monitors
            )
        )
    log = [(e.action, e.outcome, e.overrides) for e in sites[0].store.audit(["node03"], 9)]
    assert log == [
        ("pause", "paused", ()),
        ("reset", "reset", ("--gpu=1",)),
        ("unpause", "unpaused", ()),
    ]


@pytest.mark.slow
async def test_a_foreign_holder_is_named_and_so_is_a_monitor_that_ignores_the_pause(
    site_with, make_site, node, cluster, tmp_path, monkeypatch
):
    site = site_with()
    program = "import pynvml; pynvml.nvmlInit(); print(flush=True); input()"
    pipe = subprocess.PIPE
    holder = await asyncio.create_subprocess_exec(
        node.launcher, "-c", program, stdin=pipe, stdout=pipe
    )
    await holder.stdout.readline()
    result = await reset_node(site)
    await holder.communicate(b"\n")
    assert (result.outcome, f"(pid {holder.pid}, " in result.detail) == ("refused", True)

    monkeypatch.setattr(reset, "RELEASE_WITHIN_S", 0.3)
    other = make_site(fleet={"ssh_config": cluster.ssh_config}, store={"path": tmp_path / "b.db"})
    async with Monitor(other, {"node03": "node03"}).running():
        await eventually(lambda: node.holders)
        result = await reset_node(site)
    assert "still held by a gputui monitor" in result.detail
    assert (resets(node), site.store.operator_state().pauses) == ([], {})


@pytest.mark.slow
async def test_each_failure_has_its_cause_and_the_pause_is_lifted(site_with, node):
    node.launch_with(need_path(ROOT / ".tools/python3.6/bin/python"))
    for site_of, gpus, outcome, words in [
        (
            lambda: site_with("echo no root; exit 4"),
            None,
            "failed",
            "needs root (status 4: no root)",
        ),
        (lambda: site_with("exec sleep 60", command_timeout_s=0.2), [0], "unknown", "did not end"),
        (lambda: site_with(reset_command=[str(node.folder / "x")]), [0], "failed", "cannot run"),
        (lambda: site_with(), [7], "failed", "it has no GPU 7"),
        (lambda: site_with("echo 15 > 2.error"), [2], "failed", "GPU 2 is lost. Reboot"),
    ]:
        result = await reset_node(site := site_of(), gpus)
        assert (result.outcome, words in result.detail) == (outcome, True), result
        state = site.store.operator_state()
        assert (state.pauses, state.reset_at) == ({}, {})
    assert resets(node)[0] == ",".join(f"uuid-node03-{gpu}" for gpu in range(4))


@pytest.mark.slow
async def test_only_a_resets_own_pause_is_lifted(site_with, node):
    site = site_with()
    site.store.set_pause(["node03"], model.Pause("ada/reset", time.time(), ""), [])
    assert "ada is resetting it already" in (await reset_node(site)).detail
    await lift_reset_pause(site, ["node03"])
    assert site.store.operator_state().pauses == {}

    site.store.set_pause(["node03"], model.Pause("ada/reset", time.time(), ""), [])
    await Pause(site, ["node03"], "firmware").apply()
    assert (await reset_node(site)).outcome is Outcome.RESET
    await lift_reset_pause(site, ["node03"])
    assert site.store.operator_state().pauses["node03"].reason == "firmware"


@pytest.mark.slow
async def test_a_job_or_our_own_host_refuses_it(site_with, node, slurm):
    job = slurm.start_job("node03")
    result = await reset_node(site_with(scheduler="slurm"))
    assert (result.outcome, f"job {job} of" in result.detail) == ("refused", True)
    boot_id = "/proc/sys/kernel/random/boot_id"
    node.write(boot_id, Files().text(boot_id))
    assert "gputui runs on this host" in (await reset_node(site_with())).detail
    assert resets(node) == []


async def test_a_reset_clears_only_what_came_before_it_and_a_reset_fixes(fleet):
    node = fleet["n01"]
    node.set_health(1, ecc_uncorrected=0)
    await fleet.run_for(1)
    node.log(XID_95.format(2))
    node.log("NVRM: Xid (PCI:0000:20:00): 64, pid=7, row remapping failed")
    node.set_health(1, ecc_uncorrected=1, remap_pending=True)
    await fleet.run_for(30)
    assert {rule for rule, _ in rules(fleet)} >= {"xid-95", "ecc-uncorrected"}
    [entry] = entries("reset", [Result("n01", Outcome.RESET)], "")
    fleet.site.store.add_audit([model.structs.replace(entry, at=fleet.now)])
    await fleet.store_now()
    await fleet.run_for(2)
    assert rules(fleet) == {("xid-64", 1), ("remap-pending", 1)}
    node.log(XID_95.format(2))
    node.set_health(1, ecc_uncorrected=2)
    await fleet.run_for(2)
    assert {rule for rule, _ in rules(fleet)} >= {"xid-95", "ecc-uncorrected"}


def test_holders_are_found_by_open_device_or_else_by_name(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    for pid, name, command, device in [
        (1, "python3", "python3\0-c\0x\0gputui-sampler\0", None),  # another user's
        (2, "nv-hostengine", "", None),
        (3, "train", "", "/dev/nvidia3"),
        (4, "nvidia-persiste", "", "/dev/nvidia0"),
        (5, "nv-fabricmanage", "", "/dev/nvidia0"),
        (6, "slurmd", "", os.devnull),
        (7, "python3", "python3\0-c\0x\0gputui-agent\0", None),
    ]:
        folder = Path(tmp_path, f"proc/{pid}")
        (folder / "fd").mkdir(parents=True)
        (folder / "comm").write_text(name)
        (folder / "cmdline").write_text(command)
        (folder / "maps").write_text("/usr/lib/libnvidia-ml.so.1")
        if device:
            (folder / "fd/3").symlink_to(device)
    found = find_holders(Files(str(tmp_path)), listed_by_nvml=[99])
    assert {h["pid"]: h["is_monitor"] for h in found} == {1: True, 2: False, 3: False, 99: False}
