"""The team's lock under a stopped holder, and a database that is deleted while it is open."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from gputui.actions.drain import Drain
from gputui.actions.pause import Pause
from gputui.core.errors import GputuiError
from gputui.store import database, locks, run_locks
from gputui.store.database import DatabaseGoneError, LockHeldError, async_file_lock, file_lock
from gputui.store.store import Store

HOLDS = """
import pathlib, sys
from gputui.store.database import file_lock
with file_lock(pathlib.Path(sys.argv.pop(1)), "drain"):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "team.db"


@pytest.fixture
def holder(path, monkeypatch):
    monkeypatch.setattr(locks, "_NAME_AFTER_S", 0.05)
    command = [sys.executable, "-c", HOLDS, path, "drain", "n07\x1b[2J"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture
def scheduler(tmp_path):
    """Any call to it leaves a trace."""
    trace = ["touch", str(tmp_path / "called")]
    return {"kind": "command", "nodes_command": ["true"], "drain_command": trace}


async def test_a_stopped_holder_is_named_and_not_waited_for(holder, make_site, scheduler):
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    with pytest.raises(LockHeldError) as refused:
        await Drain(make_site(scheduler=scheduler), {"n01": "hot"}).apply()
    said = str(refused.value)
    assert "`gputui drain n07" in said
    assert f"(process {holder.pid} on {os.uname().nodename}), since 20" in said
    assert f"is stopped. Continue it (`kill -CONT {holder.pid}`)" in said
    assert "\x1b" not in said


async def test_a_healthy_holder_is_named_once_and_waited_for(holder, path):
    said = []
    locks.on_lock_wait.set(lambda text: (said.append(text), holder.stdin.close()))
    async with async_file_lock(path, "drain"):
        [text] = said
    assert f"process {holder.pid}" in text
    assert "stopped" not in text


def test_a_command_says_whom_it_waits_for(holder, invoke, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_TIMEOUT_S", 0.5)
    (config := tmp_path / "c.toml").write_text(
        '[fleet]\nnodes = "n01"\n[scheduler]\nkind = "command"\nnodes_command = ["true"]'
    )
    ran = invoke("drain", "n01", "--reason", "hot", "--yes", "--config", config)
    assert (ran.code, "Waiting up to" in ran.err, f"process {holder.pid}" in ran.err) == (1, 1, 1)


def test_a_caller_can_refuse_to_wait_and_a_killed_holder_frees_the_lock(holder, path):
    with pytest.raises(LockHeldError, match=str(holder.pid)), file_lock(path, "drain", wait_s=0):
        pass
    holder.kill()
    holder.wait()
    with file_lock(path, "drain", wait_s=0):
        assert str(os.getpid()) in database.lock_file(path, "drain").read_text()


async def test_a_cancelled_wait_leaves_no_thread_waiting(holder, make_site, scheduler):
    task = asyncio.create_task(Drain(make_site(scheduler=scheduler), {"n01": "hot"}).apply())
    await asyncio.wait([task], timeout=0.3)
    task.cancel()
    await asyncio.wait_for(asyncio.get_running_loop().shutdown_default_executor(), 30)
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_deleted_database_shows_and_refuses_every_action(
    make_fleet, scheduler, path, replaced
):
    fleet = make_fleet("n[01-02]", scheduler=scheduler)
    await fleet.run_for(2)
    for file in path.parent.glob("team.db*"):
        file.unlink()
    with contextlib.closing(Store(path)) if replaced else contextlib.nullcontext():
        await fleet._writer.exchange(fleet.nodes, fleet.now)
        await fleet.run_for(1)
    [notice] = [each for each in fleet.notices if each.rule == "store-failing"]
    assert "was deleted or replaced" in notice.action
    for action in (Drain(fleet.site, {"n01": "hot"}), Pause(fleet.site, ["n01"], "reset")):
        with pytest.raises(GputuiError, match="was deleted or replaced"):
            await action.apply()
    with pytest.raises(DatabaseGoneError):
        fleet.site.store.check_writable()
    assert not (path.parent / "called").exists()
    assert path.exists() == replaced


def test_asking_about_a_run_brings_no_deleted_file_back(tmp_path):
    path = tmp_path / "team" / "team.db"
    lock = run_locks.acquire(path, 1)
    assert (run_locks.is_held(path, 1), run_locks.is_held(path, 2)) == (True, False)
    assert run_locks.acquire(path, 1) is None
    shutil.rmtree(path.parent)
    assert (run_locks.is_held(path, 1), path.parent.exists()) == (False, False)
    os.close(lock)


async def test_a_lock_file_that_cannot_be_opened_is_one_message(path):
    for purpose in ("drain", "runs", "migrate"):
        database.lock_path(path, purpose).mkdir()
    with pytest.raises(database.UnavailableError, match="Is a directory"):
        Store(path)
    with pytest.raises(database.StoreError, match="Is a directory"), file_lock(path, "drain"):
        pass
    with pytest.raises(database.StoreError, match="Is a directory"):
        await async_file_lock(path, "drain").__aenter__()
    for ask in (run_locks.acquire, run_locks.is_held):
        with pytest.raises(database.StoreError, match="Is a directory"):
            ask(path, 1)
