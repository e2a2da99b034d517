"""Crashes, full disks and locks. After each, nothing stored is lost and the database works."""

import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from gputui.actions.drain_policy import Overrides
from gputui.actions.operations import Operations
from gputui.core.errors import GputuiError
from gputui.core.model import AuditEntry, Outcome
from gputui.store import database, migrate
from gputui.store.schema import MIGRATIONS
from gputui.store.store import Store
from tests.support.needs import ROOT
from tests.support.waiting import until

ENTRY = AuditEntry(1.0, "alice", "drain", "n01", "hot", Outcome.DRAINED)
NOBODY = 65534


def rows(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


def stored(path, *entries):
    with contextlib.closing(Store(path)) as store:
        store.add_audit(entries)
        assert rows(path, "PRAGMA integrity_check") == [("ok",)]
        assert store.journal_mode == "wal"
        return store.audit(None, 10)


def killed_in(path, source):
    prelude = """
        import os, pathlib, sys
        from gputui.store.store import Store
        path = pathlib.Path(sys.argv[1])
        def die(*_): os.kill(os.getpid(), 9)
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(source)
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL


def test_a_write_that_is_killed_half_way_leaves_no_trace(tmp_path):
    path = tmp_path / "x.db"
    killed_in(
        path,
        """
        from gputui.model import AuditEntry, Outcome
        store = Store(path)
        store.add_audit([AuditEntry(1.0, "alice", "drain", "n01", "hot", Outcome.DRAINED)])
        with store.audited([]):
            # More than SQLite's cache holds, so that pages reach the disk ahead of the commit.
            store._audit.insert([AuditEntry(2, "bob", "", "", "x" * 10**6, Outcome.FAILED)] * 8)
            die()
        """,
    )
    assert Path(f"{path}-wal").stat().st_size > 4_000_000
    assert stored(path, ENTRY) == [ENTRY, ENTRY]


def test_a_migration_that_is_killed_half_way_is_run_again(tmp_path, monkeypatch):
    path = tmp_path / "x.db"
    with monkeypatch.context() as older_release:
        for module in (database, migrate):
            older_release.setattr(module, "MIGRATIONS", dict(list(MIGRATIONS.items())[:3]))
        stored(path, ENTRY)
    killed_in(
        path,
        """
        from gputui.store.schema import MIGRATIONS
        MIGRATIONS["004_history"] = (
            die() if "CREATE TABLE notes" in sql else sql for sql in MIGRATIONS["004_history"])
        Store(path)
        """,
    )
    assert ("source",) not in rows(path, "SELECT name FROM pragma_table_info('incidents')")
    assert stored(path) == [ENTRY]
    assert len(rows(path, "SELECT * FROM _sqlite_migrations")) == len(MIGRATIONS)


def test_a_file_whose_maker_is_killed_after_the_last_migration_is_in_wal(tmp_path):
    killed_in(
        tmp_path / "x.db",
        """
        from gputui.store import migrating
        apply = migrating.apply_pending
        migrating.apply_pending = lambda db: die(apply(db))
        Store(path)
        """,
    )
    assert stored(tmp_path / "x.db", ENTRY) == [ENTRY]


async def test_a_drain_that_is_killed_is_on_record_and_blocks_nobody(slurm, make_site, tmp_path):
    site, config = make_site(scheduler={"kind": "slurm"}), tmp_path / "killer.toml"
    config.write_text(
        '[scheduler]\nkind = "slurm"\n'
        """write_prefix = ["sh", "-c", '[ $2 = show ] || kill -9 $PPID; exec "$@"', "sh"]"""
    )
    options = ["--config", config, "--db", site.database_path, "--reason", "hot", "--yes"]
    done = subprocess.run([sys.executable, "-m", "gputui", "drain", "node01", *options])
    assert done.returncode == -signal.SIGKILL
    until(lambda: "node01" in slurm.reasons())
    [entry] = site.store.audit(None, 10)
    assert (entry.node, entry.reason, entry.outcome) == ("node01", "hot", "unknown")
    [result] = await Operations(site).undrain(["node01"], Overrides())
    assert result.outcome == "undrained"


@contextlib.contextmanager
def no_more_pages(store):
    """SQLite then gives the error that it gives for ENOSPC."""
    store._sql.query("PRAGMA max_page_count = 1")
    yield "disk is full. Free some space"
    store._sql.query("PRAGMA max_page_count = 1000000")


@contextlib.contextmanager
def no_more_bytes(store):
    """The kernel then cuts a write short, in the middle of a commit."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = Path(f"{store.path}-wal").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 6000, limits[1]))
    try:
        yield "free space"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("full", [no_more_pages, no_more_bytes])
async def test_what_is_seen_while_the_disk_is_full_is_stored_once_there_is_room(fleet, full):
    path = fleet.site.database_path
    fleet["n01"].set_health(0, remap_failed=True)
    await fleet.run_for(1)
    await fleet.store_now()
    for node in fleet.script.values():
        node.log(*(f"NVRM: Xid (PCI:0000:40:00): 48, {n} {'x' * 500}" for n in range(10)))
    with full(fleet.site.store) as fix:
        await fleet.run_for(1)
        await fleet.store_now()
    await fleet.run_for(1)
    [notice] = fleet.notices
    assert (notice.summary, fix in notice.action) == ("not recording", True)
    assert rows(path, "SELECT rule FROM incidents") == [("remap-failed",)]
    await fleet.store_now()
    assert rows(path, "SELECT count(*) FROM incidents") == [(13,)]
    assert rows(path, "SELECT count(*) FROM kernel_events") == [(120,)]
    assert rows(path, "PRAGMA integrity_check") == [("ok",)]


@contextlib.contextmanager
def without_privilege():
    """Root may write to any file."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_read_only_database_refuses_a_write_and_says_how_to_fix_it():
    with tempfile.TemporaryDirectory() as folder:  # others cannot enter pytest's own
        path = Path(folder) / "x.db"
        stored(path, ENTRY)
        before = path.read_bytes()
        path.chmod(0o444)
        path.parent.chmod(0o555)
        with without_privilege(), pytest.raises(GputuiError, match=r"readonly.*added to the group"):
            stored(path, ENTRY)
        assert path.read_bytes() == before
        path.chmod(0o660)
        path.parent.chmod(0o700)
        assert stored(path, ENTRY) == [ENTRY, ENTRY]


def test_a_database_of_the_first_format_opens_for_one_who_may_only_read_it():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(shutil.copy(ROOT / "fixtures/format-1.db", folder))
        path.chmod(0o444)
        path.parent.chmod(0o777)
        with without_privilege(), contextlib.closing(Store(path)) as store:
            assert (list(store.operator_state().pauses), store.baselines.of(["gpu023"])) == (
                ["gpu023"],
                {},
            )


async def test_nothing_is_drained_while_the_audit_log_is_locked(slurm, make_site, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 0.05)
    site = make_site(scheduler={"kind": "slurm"})
    operations = Operations(site)
    with contextlib.closing(sqlite3.connect(site.database_path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(GputuiError, match="locked"):
            await operations.drain({"node01": "hot"}, Overrides())
    assert slurm.reasons() == {}
