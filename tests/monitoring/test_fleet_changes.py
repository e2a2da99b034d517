"""Nodes join and leave a running monitor."""

import pytest

from gputui.core.model import State
from gputui.monitoring.monitor import Monitor
from gputui.node.wire import GpuMetric
from gputui.ui.app import GputuiApp
from tests.support.waiting import eventually


async def test_the_nodes_that_stay_keep_their_findings_and_history(make_fleet):
    fleet, changes = make_fleet(racks={"r1": "n[01-02]", "r2": "n[03-20]"}), []
    fleet["n07"].read(3, clock_mhz=900)
    fleet["n08"].log("NVRM: Xid (PCI:0000:40:00): 48, DBE")
    fleet["n01"].log("NVRM: Xid (PCI:0000:40:00): 48, DBE")
    await fleet.run_for(40)
    before = {name: fleet.by_name[name].findings for name in ("n07", "n08")}
    assert all(before.values())
    fleet.change_listeners.append(changes.extend)

    await fleet.change_to([f"n{n:02}" for n in range(3, 17)])
    await fleet.run_for(30)
    await fleet.store_now()

    assert changes == []
    assert {n.name: n.findings for n in fleet.nodes if n.findings} == before
    assert fleet.by_name["n16"].state is State.OK
    clocks = fleet.window.history([fleet.by_name["n07"].index], [3], GpuMetric.CLOCK_MHZ)
    assert clocks[:, 0].tolist() == [900] * 71
    fleet["n07"].read(3, clock_mhz=1980)
    await fleet.run_for(25)
    assert fleet.rules("n07") == []


async def test_an_empty_listing_removes_nobody(fleet):
    await fleet.change_to([])
    assert len(fleet.nodes) == 12


async def test_screens_follow_the_fleet(fleet):
    app = GputuiApp(fleet)
    async with app.run_test(size=(120, 40)) as pilot:
        listing = app.screen.listing
        await pilot.press("G", "space", "enter")
        await eventually(lambda: getattr(app.screen, "node", None))
        assert app.screen.node.name == "n12"
        await fleet.change_to(["n01", "a-much-longer-name"])
        await pilot.pause()
        assert "has&#160;left&#160;the&#160;fleet" in app.export_screenshot()
        assert app.screen.targets("drain") == []
        await pilot.press("d", "tab", "escape")
        assert {node.name for node in listing.rows} == {"n01", "a-much-longer-name"}
        assert not listing.marks


@pytest.mark.slow
async def test_a_change_starts_and_ends_only_the_agents_of_its_nodes(cluster, make_site):
    nodes = {name: cluster.node(name) for name in ("a", "b", "c")}
    site = make_site(fleet={"ssh_config": cluster.ssh_config, "interval_s": 0.2})
    async with Monitor(site, {"a": "a", "b": "b"}).running() as monitor:
        await monitor.watch(0)
        agent = set(nodes["b"].processes)
        await monitor.set_fleet({"c": "c", "b": "b"})
        await eventually(lambda: "c" in monitor.by_name and monitor.by_name["c"].state is State.OK)
        await monitor.set_fleet({"b": "b"})
        await eventually(lambda: not nodes["a"].processes and not nodes["c"].processes)
        nodes["b"].log("NVRM: Xid (PCI:0000:40:00): 48, DBE")
        await eventually(lambda: monitor.nodes[0].state is State.CRITICAL and monitor.nodes[0].live)
        assert set(nodes["b"].processes) == agent
