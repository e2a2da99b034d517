"""A real UI on a real terminal, which is suspended, or whose output is not read."""

import asyncio
import contextlib
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import termios
import threading

import pytest

from gputui.fleet.liveness import BEATS_PER_LEASE, Liveness
from tests.support.waiting import eventually, until

SHORT_LEASE = "from gputui import cli; from gputui.fleet import feed; feed.LEASE_S = 6; cli.main()"


def read_all(terminal):
    with contextlib.suppress(OSError):
        while os.read(terminal, 65536):
            pass


@pytest.mark.slow
@pytest.mark.parametrize("stall", ["suspended", "unread"])
def test_a_stalled_ui_holds_no_node_and_comes_back(cluster, tmp_path, stall):
    node = cluster.node("n1")
    node.set(count=1)
    (tmp_path / "site.toml").write_text('[fleet]\ninterval_s = 0.2\n[scheduler]\nkind = "none"\n')
    database = tmp_path / "team.db"
    command = [sys.executable, "-c", SHORT_LEASE, "-w", "n1", "-F", cluster.ssh_config]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    threading.Thread(target=read_all, args=[ours], daemon=True).start()
    with subprocess.Popen(
        [*command, "--db", database], stdin=theirs, stdout=theirs, stderr=theirs
    ) as ui:

        def released():
            if stall == "unread":
                os.write(ours, b"T")  # a frame to write
            return not node.holders

        try:
            until(lambda: node.holders)
            if stall == "suspended":
                ui.send_signal(signal.SIGSTOP)
            else:
                termios.tcflow(theirs, termios.TCOOFF)
            until(released)
            assert node.processes
            until(lambda: not node.processes)

            ui.send_signal(signal.SIGCONT)
            termios.tcflow(theirs, termios.TCOON)
            until(lambda: node.holders)
            node.log("NVRM: Xid (PCI:0000:10:00): 48, DBE")
            with contextlib.closing(sqlite3.connect(database)) as db:
                rules = until(lambda: db.execute("SELECT rule FROM incidents").fetchall())
            assert rules == [("xid-48",)]
        finally:
            ui.kill()
            os.close(theirs)
    os.close(ours)


async def test_a_late_collector_does_not_take_a_running_monitor_for_stalled():
    states = []
    liveness = Liveness(states.append)
    liveness.beat(0.001 * BEATS_PER_LEASE)
    subprocess.run(["sleep", "0.05"], check=True)
    await asyncio.sleep(0)
    liveness.beat(0.001 * BEATS_PER_LEASE)
    assert states == []
    await eventually(lambda: "gone" in states)
    liveness.beat(60)
    assert states == ["stalled", "gone", "running"]


async def test_after_a_stall_only_nodes_with_no_new_sample_are_reviewed_and_none_is_blamed(fleet):
    fleet["n05"].sampling = False
    fleet.now += 20
    fleet.window.sampled_at[[node.index for node in fleet.nodes if node.name != "n05"]] = fleet.now
    fleet.reviewed.clear()
    fleet._resume_after_stall(fleet.now)
    await fleet.run_for(1)
    assert fleet.reviewed == {"n05"}
    assert [finding.rule for finding in fleet.by_name["n05"].findings] == ["connecting"]
