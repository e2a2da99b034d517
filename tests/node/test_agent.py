"""The packed agent as a node runs it, with the real pynvml over the C stand-in."""

import json
import os
import platform
import signal
import time
from ctypes.util import find_library
from types import SimpleNamespace

import pytest

from gputui.fleet import payload
from gputui.fleet.stream import Sample
from gputui.node.agent import Agent
from gputui.node.driver import bare_report
from gputui.node.files import Files
from gputui.node.wire import PACKED, PAUSE, RUN, GpuMetric, ThrottleReason, every
from tests.support.needs import ROOT, need_path, need_program
from tests.support.waiting import until


@pytest.mark.parametrize("old_python", [False, True], ids=["this Python", "Python 3.6"])
def test_reads_every_source(hardware, start, old_python):
    if old_python:
        hardware.launch_with(need_path(ROOT / ".tools/python3.6/bin/python"))
    hardware.set(2, pid=4242, ecc_corrected=7, remapped=2, pcie_replays=5, reasons=0x4 | 0x400)
    hardware.write("/proc/4242/comm", "python")
    hardware.write("/proc/4242/status", "Name:\tpython\nUid:\t0\t0\t0\t0")
    hardware.write("/proc/4242/cgroup", "0::/system.slice/slurmstepd.scope/job_4711/step_0/user")
    hardware.write("/proc/meminfo", "MemTotal:  4194304 kB\nMemAvailable:  1048576 kB")
    hardware.write("/proc/pressure/io", "some avg10=12.50 avg60=1.00\nfull avg10=3.00")
    hardware.port("mlx5_0", symbol_error=3, link_downed="N/A (no PMA)")
    hardware.log("NVRM: Xid (PCI:0000:30:00): 13, Graphics Exception", uptime_s=940)
    hardware.log("usb 1-1: new high-speed USB device")

    agent = start().settled()
    agent.read_until(lambda: agent.health.ports and agent.health.gpus[2].processes[0].job)

    assert agent.inventory.python.startswith("3.6.") == old_python
    assert (agent.inventory.driver_version, agent.inventory.boot_id) == ("580.95.05", "first-boot")
    identity, health = agent.inventory.gpus[2], agent.health.gpus[2]
    assert (identity.uuid, identity.serial) == ("uuid-node-2", "serial-node-2")
    assert (identity.pci, identity.memory_total_mib) == ("0000:30:00.0", 81920)
    assert agent.gpu(2) == {
        "util_pct": 97,
        "memory_util_pct": 55,
        "memory_used_mib": 61440,
        "temperature_c": 62,
        "memory_temperature_c": 70,
        "thermal_margin_c": 25,
        "power_w": 640,
        "clock_mhz": 1980,
        "memory_clock_mhz": 1980,
        "holdback": ThrottleReason.POWER_CAP | ThrottleReason.OTHER,
        "pcie_gen": 5,
        "pcie_rx_mbs": 1200,
        "pcie_tx_mbs": 300,
        "gpu_link_rx_mbs": None,
        "gpu_link_tx_mbs": None,
        "sm_active_pct": None,
        "tensor_active_pct": None,
        "dram_active_pct": None,
    }
    assert (health.ecc_corrected, health.remapped_rows, health.pcie_replays) == (7, 2, 5)
    assert (health.gpu_links_up, health.gpu_links, health.fabric) == (18, 18, "ready")
    [process] = health.processes
    assert (process.name, process.user, process.job) == ("python", "root", "4711")
    [port] = agent.health.ports
    assert (port.name, port.rate_gbps, port.errors) == ("mlx5_0/1", 400, {"symbol_error": 3})
    assert (agent.host("ram_used_mib"), agent.host("io_pressure_pct")) == (3072, 12.5)
    assert [(line.age_s, line.text[:9]) for line in agent.kernel_lines] == [(60, "NVRM: Xid")]

    agent.tell(PAUSE)
    agent.read_until(lambda: agent.health.driver == "paused")
    agent.process.stdin.close()
    assert agent.process.wait() == 0


def test_reads_faults_that_only_structures_and_fields_show(hardware, start):
    hardware.set(0, sram_exceeded=1)
    hardware.set(1, fabric_status=999)
    hardware.set(2, field230=2, links_up=17, field161=2, field163=1, field162=1)
    hardware.set(3, margin=2**32 - 2, threshold="error 3")
    agent = start().settled()
    gpus = agent.health.gpus
    assert (gpus[0].sram_worn_out, gpus[1].sram_worn_out, gpus[1].fabric) == (True, None, "failed")
    assert (gpus[2].recovery, gpus[2].gpu_links_up) == ("reboot", 17)
    assert (gpus[2].gpu_link_errors, gpus[2].gpu_link_recoveries) == (3 * 18, 18)
    assert agent.gpu(3)["thermal_margin_c"] == -2


@pytest.mark.parametrize(
    ("code", "state"), [(15, "lost"), (999, "lost"), (16, "reset-required"), (17, "denied")]
)
def test_one_dead_gpu_leaves_the_others_in_sight(hardware, start, code, state):
    hardware.set(3, error=code)
    agent = start().settled()
    assert agent.states == ["ok"] * 3 + [state] + ["ok"] * 4
    assert set(agent.gpu(3).values()) == {None}
    assert agent.gpu(4)["temperature_c"] == 62


def test_a_gpu_that_is_lost_later_keeps_its_identity(hardware, start):
    agent = start().settled()
    hardware.set(3, error=15)
    agent.read_until(lambda: agent.states[3] == "lost")
    assert agent.inventory.gpus[3].serial == "serial-node-3"


@pytest.mark.parametrize(("code", "state"), [(18, "mismatch"), (9, "not-loaded"), (4, "denied")])
def test_a_driver_that_will_not_start_leaves_the_rest_flowing(hardware, start, code, state):
    hardware.set(init=f"error {code}")
    hardware.write("/proc/meminfo", "MemTotal: 2048 kB\nMemAvailable: 1024 kB")
    agent = start().settled()
    assert (agent.health.driver, agent.host("ram_used_mib")) == (state, 1)
    hardware.set(init=None)
    agent.read_until(lambda: agent.states == ["ok"] * 8)


@pytest.mark.skipif(bool(find_library("nvidia-ml")), reason="this machine has a real driver")
def test_no_library(hardware, start):
    hardware.launch_with(driver=False)
    assert start().settled().health.driver == "no-library"


@pytest.mark.skipif(bool(find_library("nvidia-ml")), reason="this machine has a real driver")
def test_the_gpu_operators_library_is_found(hardware, start, stand_in_library):
    hardware.launch_with(driver=False)
    library = (stand_in_library / "libnvidia-ml.so.1").read_bytes()
    folder = f"/run/nvidia/driver/usr/lib/{platform.machine()}-linux-gnu"
    hardware.write(f"{folder}/libnvidia-ml.so.1", library)
    assert start().settled().states == ["ok"] * 8


@pytest.mark.parametrize("reading", [0, 2**63 - 16, 0x7FFFFFF2, "error 3"])
def test_a_sensor_that_is_not_fitted_is_unknown(hardware, start, reading):
    hardware.set(field82=reading)
    assert start().settled().gpu(0)["memory_temperature_c"] is None


def test_mig_is_labelled_and_has_no_utilisation(hardware, start):
    hardware.set(mig=1, util="error 3", memory_used="error 4", remapped="error 3")
    agent = start().settled()
    assert agent.inventory.gpus[0].partitioned
    assert not agent.inventory.gpus[0].shares_host_memory
    assert (agent.states[0], agent.gpu(0)["util_pct"]) == ("ok", None)


def test_unified_memory_is_the_hosts(hardware, start):
    hardware.set(memory_used="error 3")
    hardware.write("/proc/meminfo", "MemTotal: 4194304 kB\nMemAvailable: 1048576 kB")
    agent = start().settled()
    assert agent.inventory.gpus[0].shares_host_memory
    assert agent.gpu(0)["memory_used_mib"] == 3072


def test_a_name_that_is_not_utf8_costs_that_name_at_most(hardware, start):
    hardware.set(0, name=b"H\xff100", pid=7)
    hardware.write("/proc/7/comm", b"tr\xe9\x1b[2Jin")
    agent = start().settled()
    agent.read_until(lambda: agent.health.gpus[0].processes[0].name)
    assert agent.inventory.gpus[0].model == "H\ufffd100"
    assert agent.health.gpus[0].processes[0].name == "tr\ufffdin"


def test_a_hung_gpu_costs_that_gpu_alone_and_no_query_queues_behind_it(hardware, start):
    agent = start().settled()
    hardware.set(5, hang=1)
    agent.read_until(lambda: agent.states[5] == "hung")
    assert agent.gpu(5)["temperature_c"] is None
    assert agent.gpu(4)["temperature_c"] == 62
    # Hundreds of ticks have passed, and each would have added a thread.
    assert max(process.num_threads() for process in hardware.processes) <= 11
    hardware.set(5, hang=None)
    agent.read_until(lambda: agent.states[5] == "ok")


def test_a_hung_driver_is_reported_while_the_kernel_log_flows(hardware, start):
    hardware.write("/run/nvidia-persistenced/socket", "")
    hardware.set(hang=1)
    agent = start()
    agent.read_until(lambda: agent.health.driver == "hung")
    hardware.log("NVRM: Xid (PCI:0000:10:00): 119, Timeout")
    agent.read_until(lambda: agent.kernel_lines)
    assert len(hardware.ever_opened_by) == 1
    agent.process.stdin.close()
    until(lambda: not hardware.processes)


def test_a_sampler_that_crashes_is_replaced(hardware, start):
    agent = start().settled()
    hardware.set(crash=1)
    agent.read_until(lambda: agent.health.driver == "failed")
    hardware.set(crash=None)
    agent.read_until(lambda: agent.states == ["ok"] * 8)


def test_xids_arrive_through_nvml_with_no_kernel_log(hardware, start):
    (hardware.folder / "root/dev/kmsg").unlink()
    agent = start().settled()
    assert agent.inventory.kernel_log is None
    hardware.set(6, xid=48)
    assert agent.read_until(lambda: agent.xids).xids == [(6, 48)]


def test_the_journal_stands_in_for_a_closed_kmsg(hardware, start, tmp_path):
    (hardware.folder / "root/dev/kmsg").unlink()
    entry = {"MESSAGE": list(b"NVRM: Xid (PCI:0000:10:00): 79, \xff"), "__MONOTONIC_TIMESTAMP": "9"}
    journalctl = tmp_path / "journalctl"
    journalctl.write_text(
        f"#!/bin/sh\necho '{json.dumps(entry)}'\ncase $* in *--follow*) exec sleep 600; esac\n"
    )
    journalctl.chmod(0o755)
    hardware.launch_with(before=f"PATH={tmp_path}:$PATH")
    agent = start()
    agent.read_until(lambda: agent.kernel_lines)
    assert agent.inventory.kernel_log == "journal"
    agent.process.stdin.close()
    until(lambda: not hardware.processes)


def test_a_flood_is_thinned_and_the_rare_line_gets_through(hardware, start):
    for n in range(3000):
        hardware.log(f"NVRM: Xid (PCI:0000:10:00): {79 if n == 1500 else 45}, pid={n}")
    hardware.log("NVRM: Xid (PCI:0000:10:00): 48, written by a program", priority=12)
    agent = start().settled()
    codes = [line.text.split()[3] for line in agent.kernel_lines]
    assert codes == ["79,"] + ["45,"] * 8


def test_adapters_can_be_left_unread(hardware, start):
    hardware.port("mlx5_0")
    hardware.port("mlx5_bond_0")
    agent = start(ignored=["*bond*"])
    agent.read_until(lambda: agent.health.ports)
    assert [port.name for port in agent.health.ports] == ["mlx5_0/1"]


def test_a_pause_closes_every_handle_until_it_is_lifted(hardware, start):
    agent = start().settled()
    assert hardware.holders
    agent.tell(PAUSE)
    agent.read_until(lambda: agent.health.driver == "paused")
    ticks = agent.samples
    agent.read_until(lambda: agent.samples > ticks + 20)
    assert not hardware.holders
    agent.tell(RUN)
    agent.read_until(lambda: agent.states == ["ok"] * 8)


def test_it_keeps_the_interval_that_it_is_told(start):
    agent = start(paused=True).read_until(lambda: True)
    began = time.monotonic()
    agent.tell(every(0.25) + RUN)
    ticks = agent.read_until(lambda: agent.health.driver != "paused").samples
    agent.read_until(lambda: agent.samples == ticks + 6)
    assert time.monotonic() - began >= 5 * 0.25


def test_an_agent_that_starts_paused_never_opens_nvml(hardware, start):
    agent = start(paused=True)
    agent.read_until(lambda: agent.samples > 20)
    assert not hardware.ever_opened_by


def test_it_ends_when_its_lease_is_not_renewed(hardware, start):
    agent = start(lease_s=1)
    assert agent.process.wait() == 0
    until(lambda: not hardware.processes)


def test_the_sampler_does_not_outlive_a_killed_agent(hardware, start):
    agent = start().settled()
    os.kill(agent.process.pid, signal.SIGKILL)
    until(lambda: not hardware.processes)


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh", "fish"])
def test_the_remote_command_is_valid_in_any_login_shell(hardware, start, shell):
    command = [need_program(shell), "-c", payload.remote_command(str(hardware.launcher))]
    assert start(command).settled().states == ["ok"] * 8


def test_a_new_line_is_new_however_far_the_logs_clock_has_drifted(hardware, start):
    agent = start()
    agent.read_until(lambda: agent.samples > 12)
    hardware.log("NVRM: Xid (PCI:0000:10:00): 48, DBE", uptime_s=900)
    assert agent.read_until(lambda: agent.kernel_lines).kernel_lines[0].age_s == 0


def test_samples_are_json_unless_packed_ones_are_asked_for(start):
    for packed, first_byte in (False, b"["), (True, PACKED):
        agent = start(packed=packed).settled()
        assert next(line for line in agent.process.stdout if line[:1] != b"{")[:1] == first_byte


@pytest.mark.slow
def test_bundled_samples_come_in_one_write(start):
    agent = start(interval_s=1.0, bundle_ticks=3)
    writes = (agent.decoder.feed(agent.process.stdout.read1()) for _ in range(20))
    bare = (each for each in writes if each and all(isinstance(m, Sample) for m in each))
    assert len(next(each for each in bare if len(each) > 1)) % 3 == 0


def test_a_change_of_memory_alone_is_reported_only_once_a_minute(tmp_path):
    process, reported = {"pid": 7, "memory_mib": 0}, []

    def poll():
        health = {"state": "ok", "processes": [{**process}]}
        gpu = {"identity": {}, "values": [None] * len(GpuMetric), "health": health}
        return dict(bare_report("ok"), gpus=[gpu])

    agent = Agent(Files(str(tmp_path)), SimpleNamespace(poll=poll, release=lambda: True))
    for tick in range(1, 100):
        process.update(memory_mib=tick, pid=7 if tick < 80 else 8)
        reported += [tick] * (b'"type":"health"' in agent.tick(paused=False))
    agent.close()
    assert [tick for tick in reported if tick > 20] == [60, 80]
