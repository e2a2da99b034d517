"""Monitors attach to a recorder, and carry on without it."""

import asyncio
import contextlib
import os
import socket
import time

import numpy as np
import pytest
from msgspec.structs import replace

from gputui.core.model import SchedulerNode, State
from gputui.monitoring import doctor, fleet_status
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.monitor import Monitor
from gputui.monitoring.scheduler_reader import SchedulerReading
from gputui.monitoring.sharing import access, identity, mirror, server
from gputui.node.wire import GpuMetric
from gputui.store.coverage import RecorderProcess
from tests.support.scripted import ScriptedFleet, ScriptedNode
from tests.support.waiting import eventually

XID = "NVRM: Xid (PCI:0000:40:00): 48, DBE"
pytestmark = pytest.mark.slow
NAMES = [f"n{n:02}" for n in range(1, 13)]


class Team:
    """A recorder that is fed by hand but ticks by the real clock, and monitors beside it."""

    def __init__(self, make_site, folder, stack):
        self._make_site, self._folder, self._stack = make_site, folder, stack
        self.entries, self.hangs = [], False
        self.recorder = ScriptedFleet(self.site(), NAMES)

    def site(self, ssh="Host *\nHostName 127.0.0.1\n", **sections):
        config = self._folder / f"ssh-{hash(ssh)}"
        config.write_text(ssh)
        fleet = {"interval_s": 0.2, "ssh_config": config}
        return self._make_site(fleet=fleet, store={"path": self._folder / "team.db"}, **sections)

    def start(self, work):
        task = asyncio.create_task(work)
        self._stack.push_async_callback(asyncio.wait, [task])
        self._stack.callback(task.cancel)
        return task

    async def serve(self):
        self.serving = self.start(server.share(self.recorder, EventLog(self.entries.append)))
        await eventually(access.socket_path(self.recorder.site.database_path).exists)

    async def keep_ticking(self):
        while True:
            if not self.hangs:
                self.recorder.now = time.time() - 1
                await self.recorder.run_for(1)
            await asyncio.sleep(0.05)

    async def client(self, names=NAMES, site=None):
        monitor = Monitor(
            site or self.site(), {name: name for name in names}, attach=True, follow_fleet=True
        )
        monitor._feed.run = asyncio.Event().wait  # no node is dialled
        await self._stack.enter_async_context(monitor.running())
        await monitor.next_tick()
        return monitor


@pytest.fixture
def team(make_site, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(mirror, "_RETRY_S", 0.05)

    @contextlib.asynccontextmanager
    async def team(scheduler=None):
        async with contextlib.AsyncExitStack() as stack:
            team = Team(make_site, tmp_path_factory.mktemp("t"), stack)
            team.recorder.site.scheduler = scheduler
            team.recorder["n07"].read(3, clock_mhz=900)
            team.recorder["n08"].log(XID)
            team.recorder.now -= 50
            team.recorder.interval_s = 1
            await team.recorder.run_for(40)
            team.recorder.interval_s = 0.2
            team.start(team.keep_ticking())
            await team.serve()
            yield team

    return team


def linked(monitor):
    return [host for host in monitor._feed._settings.hosts if host]


def why_not(monitor):
    return " ".join(notice.summary for notice in monitor.notices if notice.rule == "not-attached")


async def test_a_client_opens_on_the_recorders_fleet_and_follows_it(team):
    async with team() as team:
        client, recorder = await team.client(), team.recorder
        assert client.is_all_mirrored
        assert linked(client) == []
        assert [n.state for n in client.nodes] == [n.state for n in recorder.nodes]
        assert list(client.by_name["n08"].events) == list(recorder.by_name["n08"].events) != []
        await eventually(lambda: len(client.window.history([6], [3], GpuMetric.CLOCK_MHZ)) > 40)
        assert np.all(client.window.history([6], [3], GpuMetric.CLOCK_MHZ) == 900)
        recorder["n02"].log(XID)
        await eventually(lambda: client.by_name["n02"].state is State.CRITICAL)
        await client._writer.exchange(client.nodes, time.time(), last=True)
        assert not client.site.store.open_faults(0)
        assert not client.site.store.telemetry.nodes()
        [step] = await doctor._socket(client.site, True)
        assert step.verdict == "ok"


async def test_a_client_has_the_racks_that_the_recorder_found(team):
    async with team() as team:
        recorder, found = team.recorder, {"n01": "r1", "n02": "r1"}
        recorder.scheduler_reading = SchedulerReading(time.time(), {}, [], False, {}, found)
        client = await team.client()
        await eventually(lambda: client.by_name["n02"].rack == "r1")
        recorder.site.store.racks.save(NAMES, found)
        for racks, verdict in (({"r1": "n[01-02]"}, "ok"), ({"r2": "n[01-02]"}, "note")):
            [step] = await doctor._socket(team.site(racks=racks), True)
            assert step.verdict == verdict, step


async def test_it_connects_only_to_the_nodes_that_the_recorder_lacks(team):
    async with team() as team:
        client = await team.client(["extra", "n08", "n01"])
        assert linked(client) == ["extra"]
        assert [n.state for n in client.nodes] == [State.UNKNOWN, State.CRITICAL, State.OK]
        team.recorder.script["extra"] = ScriptedNode("extra")
        await team.recorder.set_fleet({name: name for name in ("n08", "extra")})
        await eventually(lambda: linked(client) == ["n01"])
        await eventually(lambda: client.by_name["extra"].state is State.OK)
        assert client.by_name["n01"].state is State.UNKNOWN


@pytest.mark.parametrize("how", ["dies", "hangs"])
async def test_without_the_recorder_nothing_is_fresh_and_no_finding_is_lost(team, how):
    async with team() as team:
        client = await team.client()
        [slow] = client.by_name["n07"].findings
        team.hangs = True
        if how == "dies":
            team.serving.cancel()
        await eventually(lambda: why_not(client))
        assert linked(client) == NAMES
        assert not any(node.live or node.state is State.OK for node in client.nodes)
        assert np.isnan(client.window.gpus).all()

        own = ScriptedFleet(team.site(), NAMES)  # as its own agents would report
        own["n07"].read(3, clock_mhz=900)
        own.now = time.time()
        client.receive(own._batch())
        await eventually(lambda: client.by_name[NAMES[-1]].state is State.OK)
        assert [(f.rule, f.since) for f in client.by_name["n07"].findings] == [
            (slow.rule, slow.since)
        ]
        assert client.by_name["n08"].state is State.CRITICAL

        team.hangs = False
        if how == "dies":
            await team.serve()
        await eventually(lambda: client.is_all_mirrored and not why_not(client))
        assert linked(client) == []


async def test_it_keeps_its_own_readings_until_a_new_recorder_has_some(team):
    async with team() as team:
        client, own = await team.client(), ScriptedFleet(team.site(), NAMES)
        team.serving.cancel()
        await eventually(lambda: why_not(client))

        def sample():
            own.now = time.time()
            if not client.mirrored:
                client.receive(own._batch())

        client.listeners.append(sample)
        await eventually(lambda: client.by_name["n01"].state is State.OK)
        team.recorder = ScriptedFleet(team.site(), NAMES)
        team.recorder["n01"].sampling = False
        await team.serve()
        await eventually(lambda: client.mirrored or "still connecting" in why_not(client))
        assert (linked(client), client.by_name["n01"].state) == (NAMES, State.OK)
        team.recorder["n01"].sampling = True
        await eventually(lambda: client.is_all_mirrored and not why_not(client))


async def test_it_says_when_a_recorder_has_no_socket(make_site):
    site = make_site(fleet={"interval_s": 0.2})
    recorder = RecorderProcess(socket.gethostname(), os.getpid(), "ops", time.time())
    site.store.coverage.heartbeat(recorder, time.time(), leaving=False)
    monitor = Monitor(site, {"n01": "n01"}, attach=True)
    monitor._feed.run = asyncio.Event().wait
    async with monitor.running():
        await monitor.next_tick()
        assert "older release" in why_not(monitor)
        [step] = await doctor._socket(site, True)
        assert "older release" in step.detail
        site.store.coverage.heartbeat(recorder, time.time(), leaving=True)
        await eventually(lambda: not why_not(monitor))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_a_socket_that_an_outsider_owns_is_not_trusted(team):
    async with team() as team:
        os.chown(access.socket_path(team.recorder.site.database_path), 61234, -1)
        assert "belongs to uid 61234" in why_not(await team.client())


async def test_it_says_why_it_does_not_attach(team, monkeypatch):
    async with team() as team:
        ruled = await team.client(site=team.site(rules={"xid-48": {"enabled": False}}))
        assert "another [rules]" in why_not(ruled)
        assert linked(ruled) == NAMES
        assert fleet_status.exit_code([], ruled.notices) == 0
        tainted = team.site(scheduler={"kind": "none", "health_taints": ["ours"]})
        assert "another health_taints" in why_not(await team.client(site=tainted))
        ssh = "Host n03\nPort 2\nHost *\nHostName 127.0.0.1\nUser other\n"
        routed = await team.client(site=team.site(ssh))
        assert "elsewhere for n03" in why_not(routed)
        assert linked(routed) == ["n03"]
        monkeypatch.setattr(identity, "version", lambda _: "9.9")
        assert "this is 9.9" in why_not(await team.client())
        monkeypatch.setattr(access, "peer_of", lambda _: access.Peer(1, 61234, frozenset({61234})))
        assert "uid 61234" in why_not(await team.client())


@pytest.mark.parametrize("limit", [("_MAX_UNSENT_BYTES", 200_000), ("_MAX_UNREAD_S", 2)])
async def test_a_client_that_stops_reading_is_dropped_alone(team, monkeypatch, limit):
    monkeypatch.setattr(server, *limit)
    async with team() as team:
        client = await team.client()
        with socket.socket(socket.AF_UNIX) as stalled:
            stalled.connect(str(access.socket_path(client.site.database_path)))
            await eventually(lambda: team.entries)
        assert [entry.event for entry in team.entries] == ["dropped"]
        await client.next_tick()
        assert client.is_all_mirrored


async def test_a_client_that_was_dropped_attaches_again_at_once(team, monkeypatch):
    async with team() as team:
        client = await team.client()
        monkeypatch.setattr(mirror, "_RETRY_S", 3600)
        unread_s = iter([3600])
        monkeypatch.setattr(server._Client, "unread_s", property(lambda _: next(unread_s, 0)))
        await eventually(lambda: team.entries)
        team.recorder["n02"].log(XID)
        await eventually(lambda: client.by_name["n02"].state is State.CRITICAL)


class Scheduler:
    name = "site"

    def __init__(self):
        self.listed = {name: SchedulerNode(name=name, state="idle", gpus=8) for name in NAMES}
        self.reads = 0

    async def nodes(self):
        self.reads += 1
        return dict(self.listed)

    async def jobs(self):
        return []


async def test_a_client_follows_the_recorders_listing_and_reads_its_own_after_an_action(team):
    theirs, ours = Scheduler(), Scheduler()
    async with team(theirs) as team:
        recorder, site = team.recorder, team.site()
        site.scheduler, recorder._follows_fleet = ours, True
        team.start(recorder._follow_scheduler(theirs))
        client, ever_linked = await team.client(site=site), []
        client.listeners.append(lambda: ever_linked.extend(linked(client)))
        await eventually(lambda: client.nodes[0].scheduled)

        recorder.script["new"] = ScriptedNode("new")
        theirs.listed["new"] = replace(theirs.listed.pop("n01"), name="new")
        recorder.refresh()
        await eventually(lambda: "new" in client.by_name and client.by_name["new"].live)
        assert "n01" not in client.by_name
        assert client.by_name["new"].scheduled.name == "new"
        assert (ours.reads, ever_linked) == (0, [])

        ours.listed = theirs.listed | {"n02": SchedulerNode(name="n02", state="down", gpus=8)}
        client.refresh()
        await eventually(lambda: client.by_name["n02"].scheduled.state == "down")
        await client.next_tick()
        await client.next_tick()
        assert (ours.reads, client.by_name["n02"].scheduled.state) == (1, "down")


async def test_a_second_recorder_serves_when_the_first_has_gone(team):
    async with team() as team:
        first, client = team.serving, await team.client()
        await team.serve()
        team.recorder["n02"].log(XID)
        first.cancel()
        await eventually(lambda: why_not(client))
        await eventually(lambda: client.is_all_mirrored)
        assert client.by_name["n02"].state is State.CRITICAL


async def test_a_recorder_that_cannot_make_the_socket_says_so(make_site, tmp_path):
    site, entries = make_site(store={"path": tmp_path / ("x" * 110) / "team.db"}), []
    fleet = ScriptedFleet(site, ["localhost"])
    task = asyncio.create_task(server.share(fleet, EventLog(entries.append)))
    while not entries:
        await fleet.run_for(1)
    assert "too long" in entries[0].text
    assert not task.done()
    task.cancel()


@pytest.mark.parametrize(
    ("uid", "groups", "mode", "admitted"),
    [
        (0, {0}, 0o600, True),
        (7, {1}, 0o600, True),
        (8, {1, 9}, 0o660, True),
        (8, {1}, 0o666, False),
        (8, {9}, 0o600, False),
    ],
)
def test_who_is_of_the_team(uid, groups, mode, admitted):
    database = os.stat_result((mode, 0, 0, 1, 7, 9, 0, 0, 0, 0))
    assert access.is_of_team(access.Peer(1, uid, frozenset(groups)), database) is admitted
