"""Racks from the scheduler, and all that uses them."""

import asyncio
import time

import pytest

from gputui.core import config, starter_config
from gputui.core.history_records import Scope
from gputui.core.model import SchedulerNode
from gputui.fleet.schedulers import racks
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.history.queries import HistoryQueries
from gputui.monitoring import doctor
from gputui.node.wire import ThrottleReason
from gputui.ui.app import GputuiApp
from tests.support import servers
from tests.support.screens import shows

TREE = """
SwitchName=leaf1 Nodes=node[01-02]
SwitchName=leaf1-rail2 Nodes=node[01-02]
SwitchName=leaf.2 Nodes=node03
SwitchName=spine Switches=leaf1,leaf1-rail2,leaf.2
"""


class Racked:
    """A scheduler that puts four nodes in each rack."""

    name = "racked"

    def __init__(self, count):
        self.count, self.refuses = count, False

    async def nodes(self):
        names = (f"n{n:02}" for n in range(1, self.count + 1))
        return {name: SchedulerNode(name=name, state="idle", gpus=8) for name in names}

    async def jobs(self):
        return []

    async def racks(self, listed):
        if self.refuses:
            raise SchedulerError("Refused", "Ask.")
        return racks.FoundRacks({n: f"cab{(int(n[1:]) - 1) // 4}" for n in listed}, "a test")


async def read(fleet, scheduler=None):
    await fleet._read_scheduler(scheduler or fleet.site.scheduler)
    await fleet.run_for(1)
    return {node.name: node.rack for node in fleet.nodes}


def test_blocks_are_racks_and_groups_of_them_are_not():
    output = (
        "BlockName=b1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\n"
        "BlockName=b2 BlockIndex=1 Nodes=n3\n"
        "BlockName=empty BlockIndex=2 BlockSize=2\n"
        "SwitchName=new Level=0 LinkSpeed=1 Nodes=(null)\n"
        "AggregatedBlock=b1,b2 BlockIndex=3 Nodes=n[1-4] BlockSize=4\n"
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-5] Switches=new\n"
    )
    assert racks.from_topology(output) == {"n1": "b1", "n2": "b1", "n3": "b2"}


def test_only_a_feature_that_names_a_rack_is_one():
    output = "a h100,rack07\nb r750,rack-a1\nc rackB\nd rackmount,track1,rack\ne (null)\nf cab3\n"
    assert racks.from_features(output) == {"a": "rack07", "b": "rack-a1", "c": "rackB"}
    assert racks.from_features(output, "cab*") == {"f": "cab3"}
    assert "e" not in racks.from_features(output, "*")


def test_one_label_serves_for_the_whole_fleet():
    leaf, rack = "network.topology.nvidia.com/leaf", "oci.oraclecloud.com/host.rack_id"
    labels = {"a": {leaf: "s1", "x.io/track": "t", "cab": "7"}, "b": {leaf: "s2", rack: ""}}
    assert racks.from_labels(labels) == ({"a": "s1", "b": "s2"}, f"the label {leaf}")
    assert racks.from_labels(labels, "cab").by_node == {"a": "7"}
    assert racks.from_labels(labels, "other") == ({}, "no node has the label other")
    labels["b"][rack] = "r9"
    assert racks.from_labels(labels).by_node == {"b": "r9"}


async def test_the_rule_the_history_and_nodes_that_join_have_them(make_fleet):
    fleet, scheduler = make_fleet("n[01-16]"), Racked(16)
    await fleet.run_for(2)
    assert (await read(fleet, scheduler))["n05"] == "cab1"
    scheduler.count = 20
    await fleet._read_scheduler(scheduler)
    await fleet.change_to(list(await scheduler.nodes()))
    for name in ("n17", "n18", "n19", "n20"):
        fleet[name].read(temperature_c=88, holdback=ThrottleReason.THERMAL)
    fleet["n05"].set_health(0, remap_failed=True)
    await fleet.run_for(15)
    assert [notice.summary[:18] for notice in fleet.notices] == ["rack cab4 runs hot"]
    await fleet.store_now()
    [incident] = HistoryQueries(make_fleet().site).incidents(Scope(rack="cab1"))
    assert incident.lead.node == "n05"

    scheduler.refuses = True
    assert (await read(fleet, scheduler))["n20"] == "cab4"
    assert [notice.rule for notice in fleet.notices] == ["hot-rack"]
    later = make_fleet()
    await later.run_for(1)
    assert later.by_name["n05"].rack == "cab1"


async def test_the_configs_racks_come_first(make_fleet):
    await read(make_fleet(), Racked(12))
    fleet = make_fleet(racks={"mine": "n01"})
    assert set((await read(fleet, Racked(12))).values()) == {"mine", None}
    assert fleet.site.rack_by_node() == {"n01": "mine"}


@pytest.mark.slow
async def test_an_open_ui_draws_them(fleet):
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("m")
        await shows(app, "No racks are known")
        await read(fleet, Racked(12))
        await shows(app, "cab0", "cab2")


def test_init_quotes_names_and_leaves_the_sites_racks_alone(tmp_path):
    odd = {'a "b" \\1': ["n1"], "c.d": ["n2", "n3"]}
    cluster = starter_config.Cluster("slurm", ["n1"], 4, odd, "a test")
    starter_config.write(tmp_path / "found.toml", None, None, None, None, cluster)
    starter_config.write(tmp_path / "plain.toml", None, None, None, None)
    assert config.load([tmp_path / "found.toml", tmp_path / "plain.toml"]).racks == odd


@pytest.mark.slow
def test_slurms_topology_gives_racks_to_the_monitor_and_to_init(make_fleet, invoke, monkeypatch):
    with servers.slurm_cluster("node[01-03]", topology=TREE) as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.conf)
        monkeypatch.setenv("SLURM_TOPO_LEN", "20")
        fleet = make_fleet("node[01-03]", scheduler={"kind": "slurm", "timeout_s": 20})
        assert list(asyncio.run(read(fleet)).values()) == ["leaf1", "leaf1", "leaf.2"]
        ran = invoke("init")
        assert "Found 2 racks in Slurm's topology" in ran.out
        written = config.load([config.user_file()])
        assert written.racks == {"leaf1": ["node01", "node02"], "leaf.2": ["node03"]}
        assert (written.scheduler.kind, written.fleet.nodes) == ("slurm", None)
        assert '# nodes = "node[01-03]"' in config.user_file().read_text()


@pytest.mark.slow
async def test_without_a_topology_features_do_and_slurm_is_seldom_asked(slurm, make_fleet):
    fleet = make_fleet("node[01-06]", scheduler={"kind": "slurm"})
    scheduler, calls = fleet.site.scheduler, []
    run = scheduler.runner.run

    async def counted(*command, **options):
        calls.append(command)
        return await run(*command, **options)

    scheduler.runner.run = counted
    for _ in range(2):
        assert set((await read(fleet)).values()) == {None}
    assert (sum("topology" in call for call in calls), fleet.notices) == (1, ())
    [line] = [step for step in await doctor._scheduler(fleet.site) if step.link == "racks"]
    assert (line.verdict, "Slurm gives no topology, and" in line.detail) == ("note", True)

    def set_features(features):
        for kind in ("AvailableFeatures", "ActiveFeatures")[:: 1 if features else -1]:
            slurm.run("scontrol", "update", "NodeName=node[01-02]", f"{kind}={features}")

    set_features("h100,rack07")
    try:
        scheduler._find_racks_at = time.monotonic()
        assert list((await read(fleet)).values())[:3] == ["rack07", "rack07", None]
    finally:
        set_features("")
    line = await doctor._racks(fleet.site, await scheduler.nodes())
    assert line.detail == "1 rack, from Slurm's node features; in no rack: node[03-06]"
