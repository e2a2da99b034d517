"""The systemd unit, its drop-in for [auto], the watchdog, and what `doctor` says of them."""

import asyncio
import os
import shutil
import socket
import subprocess
import time

import pytest

from gputui.core import config
from gputui.monitoring import unit_check, watchdog
from gputui.store.coverage import RecorderProcess
from tests.support.needs import ROOT

UNIT = ROOT / "fixtures/gputui-record.service"
DROP_IN = ROOT / "fixtures/gputui-record-auto.conf"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A script plays systemctl. It shows the settings that it is asked for, from these files."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "systemctl").write_text(
        f'#!/bin/sh\ngrep -E "^($(echo "${{2#*=}}" | tr , "|"))=" {tmp_path}/shown\n'
    )
    (folder / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(*files, state="loaded"):
        text = "\n".join([f"LoadState={state}", *(file.read_text() for file in files)])
        every = "CapabilityBoundingSet=cap_chown cap_setgid cap_setuid"
        (tmp_path / "shown").write_text(text.replace("CapabilityBoundingSet=~", every))

    return install


def unit_steps(invoke, auto):
    config.site_file().write_text(f'[scheduler]\nkind = "none"\n[auto]\n{auto}')
    steps = invoke("doctor", "--json").json["steps"]
    return [(step["verdict"], step["detail"]) for step in steps if step["link"] == "unit"]


@pytest.mark.parametrize("auto", ['mode = "recover"', "idle_check_days = 7"])
def test_doctor_asks_for_the_drop_in_until_it_is_installed(invoke, install, auto):
    install(UNIT)
    [(verdict, detail)] = unit_steps(invoke, auto)
    assert verdict == "broken"
    assert "blocks sudo (NoNewPrivileges, LockPersonality" in detail
    assert "kills runs when it restarts (KillMode=mixed)" in detail
    assert unit_steps(invoke, "") == []
    install(UNIT, DROP_IN)
    assert [verdict for verdict, _ in unit_steps(invoke, auto)] == ["ok"]
    install(state="not-found")
    assert [verdict for verdict, _ in unit_steps(invoke, auto)] == ["note"]


def test_doctor_sees_a_setting_that_only_implies_no_new_privileges(invoke, install, tmp_path):
    (extra := tmp_path / "extra.conf").write_text("ProtectClock=yes")
    install(UNIT, DROP_IN, extra)
    said = ("broken", "gputui-record.service blocks sudo (ProtectClock)")
    assert unit_steps(invoke, 'mode = "drain"') == [said]


@pytest.mark.skipif(not shutil.which("setpriv"), reason="this system has no setpriv")
def test_doctor_sees_a_running_recorder_that_cannot_use_sudo(invoke, install, make_site):
    install(UNIT, DROP_IN)
    command = ["setpriv", "--no-new-privs", *["--reuid=65534"] * (os.getuid() == 0), "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        cat.stdin.write(b"\n")
        cat.stdout.readline()
        for pid in (cat.pid, os.getpid()):
            process = RecorderProcess(socket.gethostname(), pid, "ops", time.time())
            make_site().store.coverage.heartbeat(process, time.time(), leaving=False)
        details = [detail for verdict, detail in unit_steps(invoke, 'mode = "drain"')]
    assert f"the recorder, process {cat.pid}, cannot use sudo" in details
    assert len(details) == 2 + unit_check.cannot_use_sudo(os.getpid())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this system has no systemd")
def test_systemd_accepts_the_drop_in(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/usr/local/bin/gputui", shutil.which("true")))
    (folder := tmp_path / f"{UNIT.name}.d").mkdir()
    shutil.copy(DROP_IN, folder)
    done = subprocess.run(
        ["systemd-analyze", "verify", unit],
        capture_output=True,
        text=True,
        env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"},  # which prints the unit as it applies
    )
    assert (done.returncode, f"{DROP_IN.name}:" in done.stderr) == (0, False)
    assert "KillMode: process" in done.stdout
    assert "SystemCallFilter" not in done.stdout


async def test_the_watchdog_hears_of_each_tick_and_of_nothing_between(fleet, monkeypatch):
    name = f"gputui-test-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    monkeypatch.setenv("WATCHDOG_USEC", "300000000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind(f"\0{name}")
        task = asyncio.create_task(watchdog.report_each_tick(fleet))
        for _ in range(3):
            await asyncio.sleep(0)
            assert systemd.recv(64) == b"WATCHDOG=1"
            with pytest.raises(BlockingIOError):
                systemd.recv(64)
            await fleet.run_for(1)
        task.cancel()
        await asyncio.wait([task])
