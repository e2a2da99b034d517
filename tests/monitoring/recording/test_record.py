"""`gputui record`: real processes on one database, and what it waits out."""

import asyncio
import contextlib
import datetime
import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from gputui.core.errors import InputError
from gputui.core.model import Announcement, SchedulerNode
from gputui.fleet.feed import Feed
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.monitoring import forecast, service
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.monitor import Monitor
from gputui.monitoring.scheduler_reader import SchedulerReader
from gputui.planner import stored_plan
from gputui.store import database
from gputui.store.coverage import RecorderProcess
from tests.support.bugs import failing_thrice
from tests.support.needs import ROOT
from tests.support.waiting import eventually, until


def test_recorders_and_operators_share_a_database(hardware, make_site, invoke, tmp_path):
    site, config = make_site(), tmp_path / "site.toml"
    config.write_text(
        f'[fleet]\nnodes = "localhost"\npython = "{hardware.launcher}"\ninterval_s = 0.2\n'
        '[scheduler]\nkind = "none"'
    )
    hardware.log("NVRM: Xid (PCI:0000:40:00): 48, DBE")
    logs = [tmp_path / "text.log", tmp_path / "json.log"]
    with contextlib.ExitStack() as stack:
        recorders = []
        for log, flags in zip(logs, ([], ["--json"]), strict=True):
            command = [sys.executable, "-m", "gputui", "record", *flags]
            output = stack.enter_context(log.open("w"))
            recorders.append(subprocess.Popen(command, stdout=output, stderr=output))
            stack.callback(recorders[-1].wait)
            stack.callback(recorders[-1].kill)
        until(lambda: len(site.store.coverage.recorders(time.time())) == 2)
        until(lambda: all("xid-48" in log.read_text() for log in logs))
        for number in range(30):
            hardware.log(f"NVRM: Xid (PCI:0000:40:00): {100 + number}, another")
            assert invoke("since").code == 0
        assert invoke("ack", "localhost", "--rule", "xid-48", "--window", "0").code == 0
        until(lambda: len(site.store.kernel_events(["localhost"], 0, 99)["localhost"]) > 8)
        steps = invoke("doctor", "--json").json["steps"]
        assert [step["verdict"] for step in steps if step["link"] == "recorder"] == ["ok", "ok"]
        for recorder, number in zip(recorders, (signal.SIGTERM, signal.SIGINT), strict=True):
            recorder.send_signal(number)
        assert [recorder.wait() for recorder in recorders] == [0, 0]

    text = logs[0].read_text()
    entries = [json.loads(line) for line in logs[1].read_text().splitlines()]
    assert text.count(" began localhost critical xid-48: ") == 1
    assert text.endswith(" stopped on a signal\n")
    assert "store-failing" not in text + str(entries)
    assert [entry["event"] for entry in entries if entry["rule"] == "xid-48"] == ["began"]
    with contextlib.closing(sqlite3.connect(site.database_path)) as db:
        for table, key in (("incidents", "part || rule"), ("kernel_events", "code")):
            [(count, distinct)] = db.execute(f"SELECT count(*), count(DISTINCT {key}) FROM {table}")
            assert count == distinct > 0
    assert site.store.coverage.recorders(time.time()) == {}
    until(lambda: not hardware.processes)


async def test_it_waits_for_scheduler_and_database_and_follows_the_fleet(make_site, monkeypatch):
    monkeypatch.setattr(service, "_RETRY_S", (0.01,))
    monkeypatch.setattr(SchedulerReader, "wait_s", lambda _: 0.01)
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 0.01)
    monkeypatch.setattr(Feed, "run", lambda _: asyncio.Event().wait())  # no node is dialled
    site, entries, listed = make_site(fleet={"interval_s": 0.1}), [], []

    async def jobs():
        return []

    async def nodes():
        if not entries:
            raise SchedulerError("The scheduler is down", "Start it.")
        return {name: SchedulerNode(name=name, state="idle", gpus=8) for name in listed}

    async def logged(event, text):
        await eventually(lambda: any(e.event == event and text in e.text for e in entries), 20)

    site.scheduler = SimpleNamespace(name="site", nodes=nodes, jobs=jobs)
    site.database_path.touch()
    task = asyncio.create_task(service.keep_recording(site, EventLog(entries.append)))
    await logged("waiting", "scheduler is down")
    await logged("waiting", "lists no node")
    with contextlib.closing(sqlite3.connect(site.database_path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        listed.append("n1")
        await logged("waiting", "locked")
    await logged("recording", "1 node ")
    listed.append("n2")
    await logged("recording", "2 nodes")
    task.cancel()
    await asyncio.wait([task])
    assert [e.event for e in entries] == ["waiting"] * 3 + ["recording", "joined", "recording"]


async def test_a_bug_in_the_forecast_costs_it_alone_until_it_works(make_site, monkeypatch):
    monkeypatch.setattr(forecast, "_READ_EVERY_S", 0.01)
    monkeypatch.setattr(Monitor, "run", lambda _: asyncio.Event().wait())  # no node is dialled
    failing_thrice(monkeypatch, stored_plan, "read_plan_record")
    site, entries = (
        make_site(
            fleet={"nodes": "n1"},
            plan={"gpu_hours": 1000, "start": datetime.date.today()},
            tranches=[{"name": "t1", "nodes": "n1", "due": datetime.date.today()}],
        ),
        [],
    )
    task = asyncio.create_task(service.keep_recording(site, EventLog(entries.append)))
    await eventually(lambda: len(entries) > 2 or task.done())
    task.cancel()
    await asyncio.wait([task])
    assert [entry.event for entry in entries] == ["recording", "failing", "mended"]
    assert entries[1].text.startswith("the forecast: A bug in gputui: KeyError at bugs.py")


@pytest.mark.parametrize(
    ("kind", "cause"), [("none", "no scheduler"), ("command", "nodes_command")]
)
async def test_a_mistake_in_the_config_is_not_waited_out(make_site, kind, cause):
    with pytest.raises(InputError, match=cause):
        await service.keep_recording(make_site(scheduler={"kind": kind}), EventLog(print))


async def test_the_log_tells_once_of_a_beginning_and_an_end(fleet, make_fleet):
    entries = []
    log = EventLog(entries.append)

    async def look(fleet, seconds):
        await fleet.run_for(seconds)
        log.review(fleet.nodes, fleet.notices, fleet.now)
        return [(entry.event, entry.node, entry.rule) for entry in entries]

    fleet["n01"].set_health(0, remap_failed=True)
    began = [("began", "n01", "remap-failed")]
    assert await look(fleet, 1) == await look(fleet, 1) == began
    successor = make_fleet()
    log.start_over(successor.hosts, successor.now)
    assert await look(successor, 1) == began
    assert await look(successor, 45) == [*began, ("ended", "n01", "remap-failed")]


async def test_a_fault_does_not_end_because_its_node_leaves(fleet):
    entries = []
    log = EventLog(entries.append)
    fleet["n01"].set_health(0, remap_failed=True)
    await fleet.run_for(1)
    log.review(fleet.nodes, (), fleet.now)
    log.start_over({"n02"}, fleet.now)
    log.review(fleet.nodes[1:], (), fleet.now + 3600)
    assert [entry.event for entry in entries] == ["began"]


def test_doctor_does_not_take_a_killed_recorder_for_a_running_one(make_site, invoke):
    with subprocess.Popen(["true"]) as dead:
        pass
    coverage, now = make_site().store.coverage, time.time()
    for host in (socket.gethostname(), "elsewhere"):
        coverage.heartbeat(RecorderProcess(host, dead.pid, "ops", now), now, leaving=False)
    [step] = [s for s in invoke("doctor", "--json").json["steps"] if s["link"] == "recorder"]
    assert "on elsewhere" in str(step)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this system has no systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "gputui-record.service"
    text = (ROOT / "fixtures" / unit.name).read_text()
    unit.write_text(text.replace("/usr/local/bin/gputui", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, unit.name in done.stderr) == (0, False)


async def test_a_tranche_that_falls_due_while_it_runs_is_expected_to_answer(make_fleet):
    due = datetime.date.today() + datetime.timedelta(days=2)
    fleet = make_fleet(tranches=[{"name": "t2", "nodes": "n12", "due": due}])
    fleet["n12"].reachable = False
    await fleet.run_for(2)
    assert fleet.rules("n12") == ["not-expected"]
    fleet.now += 3 * 86_400
    await fleet.run_for(1)
    assert fleet.rules("n12") == ["unreachable"]


async def test_a_later_fault_is_not_dated_from_an_incident_open_at_the_start(fleet, make_fleet):
    fleet["n01"].set_health(0, remap_failed=True)
    await fleet.run_for(1)
    await fleet.store_now()
    successor = make_fleet()
    await successor.run_for(2)
    successor.now += 30 * 86_400
    successor["n01"].set_health(0, remap_failed=True)
    await successor.run_for(1)
    assert [finding.since for finding in successor.by_name["n01"].findings] == [successor.now]


@pytest.mark.slow
def test_a_recorder_logs_acts_and_reports_a_deleted_database(hardware, make_site, tmp_path):
    site, log = make_site(), tmp_path / "text.log"
    (tmp_path / "site.toml").write_text(
        f'[fleet]\nnodes = "localhost"\npython = "{hardware.launcher}"\ninterval_s = 0.2\n'
        f'[scheduler]\nkind = "none"\n[store]\npath = "{site.database_path}"'
    )
    command = [sys.executable, "-m", "gputui", "record"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        try:
            until(lambda: " recording " in log.read_text())
            site.store.announcements.add(Announcement(time.time(), "localhost", "drain", "drained"))
            until(lambda: " act localhost: drained\n" in log.read_text())
            site.database_path.unlink()
            until(lambda: "store-failing" in log.read_text())
        finally:
            process.terminate()
    assert (process.returncode, site.database_path.exists()) == (0, False)
