import contextlib
import shutil
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from gputui.core.errors import InputError
from gputui.store import database
from gputui.store.store import Store


def rows(site, sql):
    with contextlib.closing(sqlite3.connect(site.database_path)) as db:
        return db.execute(sql).fetchall()


def other_database(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE recipes (name)")


def newer_database(path):
    Store(path).close()
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("INSERT INTO _sqlite_migrations (migration_set, name) VALUES ('gputui', '999')")


def damaged_database(path):
    Store(path).close()
    path.write_bytes(path.read_bytes()[:100] + b"\xff" * 8000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("my notes"), "not a gputui database"),
        (other_database, "not a gputui database"),
        (newer_database, "newer gputui"),
        (damaged_database, "malformed"),
    ],
)
def test_a_file_that_we_cannot_use_is_left_as_it_was(tmp_path, make, message):
    make(tmp_path / "file")
    before = (tmp_path / "file").read_bytes()
    with pytest.raises(InputError, match=message):
        Store(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == before


def test_a_new_file_is_for_the_team_and_in_wal(tmp_path):
    with contextlib.closing(Store(tmp_path / "new/team.db")) as store:
        assert store.journal_mode == "wal"
    assert stat.S_IMODE((tmp_path / "new/team.db").stat().st_mode) == 0o660


def test_a_network_filesystem_gets_a_rollback_journal(tmp_path, monkeypatch):
    mounts = "/dev/a / ext4 rw 0 0\nnas:/h /home\\040dirs nfs4 rw 0 0\n/dev/b /home xfs rw 0 0"
    assert database.filesystem_of(Path("/home dirs/a/x.db"), mounts) == "nfs4"
    assert database.filesystem_of(Path("/homely/x.db"), mounts) == "ext4"
    Store(tmp_path / "moved.db").close()
    monkeypatch.setattr(database, "filesystem_of", lambda path, mounts: "nfs4")
    for name in ("new.db", "moved.db"):
        with contextlib.closing(Store(tmp_path / name)) as store:
            assert store.journal_mode == "delete"


def test_it_opens_in_the_middle_of_a_checkpoint(tmp_path):
    """A checkpoint copies the first page first, which then counts pages that the file lacks."""
    source, path = tmp_path / "source.db", tmp_path / "x.db"
    store = Store(source)
    shutil.copy(f"{source}-wal", f"{path}-wal")
    [(page_size,)] = store._sql.query("PRAGMA page_size")
    store.close()
    path.write_bytes(source.read_bytes()[:page_size])
    with contextlib.closing(Store(path)) as store:
        assert store._sql.query("PRAGMA integrity_check") == [("ok",)]
        assert store._sql.query("SELECT count(*) FROM audit") == [(0,)]


@pytest.mark.slow
def test_many_processes_may_be_the_first_to_open_it(tmp_path):
    script = (
        "import sys, pathlib; from gputui.store.store import Store; print(flush=True); input();"
        "Store(pathlib.Path(sys.argv[1])).check_writable()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "x.db"], **pipes)
        for _ in range(6)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 6


async def test_two_monitors_write_one_fault_and_one_event(make_fleet):
    monitors = make_fleet(racks={"r1": "n01"}), make_fleet(racks={"r1": "n01"})
    for fleet in monitors:
        fleet["n01"].log("NVRM: Xid (PCI:0000:40:00): 48, DBE")
        fleet["n02"].nvml_xid(0, 31)
        await fleet.run_for(2)
        await fleet.store_now()
    site = monitors[0].site
    assert rows(
        site, "SELECT node, part, rule, component, serial, rack, ended_at FROM incidents"
    ) == [("n01", "gpu3", "xid-48", "hbm", "n01-3", "r1", None)]
    assert rows(site, "SELECT node, code FROM kernel_events ORDER BY node") == [
        ("n01", 48),
        ("n02", 31),
    ]
    assert (
        rows(site, "SELECT count(*) FROM parts")
        == rows(site, "SELECT count(*) FROM placements")
        == [(96,)]
    )


async def test_a_fault_ends_with_its_finding_and_a_flap_is_the_same_one(fleet):
    async def width(lanes, seconds=1):
        fleet["n01"].set_health(0, pcie_width=lanes)
        await fleet.run_for(seconds)
        await fleet.store_now()
        return [
            ended for (ended,) in rows(fleet.site, "SELECT ended_at IS NOT NULL FROM incidents")
        ]

    assert [await width(8), await width(16), await width(8)] == [[0], [1], [0]]
    await width(16)
    fleet.now += 3600
    assert await width(8) == [1, 0]


async def test_a_later_monitor_carries_on_from_the_store(fleet, make_fleet):
    fleet["n01"].nvml_xid(3, 119)
    fleet["n02"].set_health(0, pcie_width=8)
    fleet["n03"].set_health(0, pcie_width=8)
    await fleet.run_for(1)
    await fleet.store_now()

    later = make_fleet()
    later.now += 100
    later["n02"].set_health(0, pcie_width=8)
    await later.run_for(50)
    await later.store_now()
    assert later.rules("n01") == ["xid-119"]  # which NVML will not report again
    assert later.by_name["n02"].findings[0].since == fleet.by_name["n02"].findings[0].since
    assert rows(fleet.site, "SELECT node FROM incidents WHERE ended_at IS NOT NULL") == [("n03",)]


async def test_a_lost_gpu_is_known_by_the_serial_that_sat_there(fleet, make_fleet):
    await fleet.store_now()
    later = make_fleet()
    later["n01"].set_identity(3, uuid=None, serial=None, pci=None)
    later["n01"].set_health(3, state="lost")
    await later.run_for(1)
    await later.store_now()
    assert rows(fleet.site, "SELECT rule, serial FROM incidents") == [("gpu-lost", "n01-3")]


async def test_placements_follow_a_part_that_moves(fleet):
    await fleet.store_now()
    fleet["n01"].set_identity(0, serial="spare")
    fleet["n02"].set_identity(5, serial="n01-0")
    await fleet.run_for(1)
    await fleet.store_now()
    assert rows(
        fleet.site,
        "SELECT serial, node, gpu, ended_at IS NULL FROM placements"
        " WHERE serial IN ('spare', 'n01-0', 'n02-5') ORDER BY serial, id",
    ) == [
        ("n01-0", "n01", 0, 0),
        ("n01-0", "n02", 5, 1),
        ("n02-5", "n02", 5, 0),
        ("spare", "n01", 0, 1),
    ]


async def test_what_is_seen_while_the_database_is_locked_is_stored_afterwards(
    make_fleet, monkeypatch
):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 0.05)
    fleet = make_fleet()
    fleet["n01"].set_health(0, remap_failed=True)
    await fleet.run_for(1)
    with contextlib.closing(sqlite3.connect(fleet.site.database_path)) as other:
        other.execute("BEGIN IMMEDIATE")
        await fleet.store_now()
    await fleet.run_for(1)
    assert [notice.rule for notice in fleet.notices] == ["store-failing"]
    await fleet.store_now()
    await fleet.run_for(1)
    assert (fleet.notices, rows(fleet.site, "SELECT rule FROM incidents")) == (
        (),
        [("remap-failed",)],
    )


@pytest.mark.parametrize(("serial", "gap_s"), [("replacement", 3600), ("n01-0", 30 * 86400)])
async def test_a_new_finding_is_not_added_to_a_fault_that_nobody_saw_end(
    fleet, make_fleet, serial, gap_s
):
    later = make_fleet()
    later.now += gap_s
    later["n01"].set_identity(0, serial=serial)
    for monitor in (fleet, later):
        monitor["n01"].set_health(0, remap_failed=True)
        await monitor.run_for(1)
        await monitor.store_now()
    assert rows(fleet.site, "SELECT serial, ended_at IS NULL FROM incidents") == [
        ("n01-0", 0),
        (serial, 1),
    ]


def test_a_second_store_in_a_process_leaves_the_first_its_locks(tmp_path):
    path = tmp_path / "x.db"
    with contextlib.closing(Store(path)) as first:
        first.operator_state()
        Store(path).close()
        # If it took itself for the last user, this process would delete the WAL from under us.
        script = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]);"
        script += "db.execute('SELECT * FROM pauses').fetchall(); db.close()"
        subprocess.run([sys.executable, "-c", script, path], check=True)
        assert (tmp_path / "x.db-wal").exists()
