"""What the scheduler says of a node, through the real monitor and audit log."""

import time

import pytest

from gputui.actions.drain_policy import Overrides, capacity
from gputui.actions.operations import Operations
from gputui.core.model import SchedulerNode
from gputui.fleet.schedulers.protocol import SchedulerError


class Listing:
    name = "listing"
    job_list_is_costly = True

    def __init__(self):
        self.listed, self.job_lists, self.silent = {}, 0, False
        self.shows("n1", "idle")
        self.shows("n2", "idle")

    def shows(self, name, state, reason=None):
        base, *flags = state.split("+")
        self.listed[name] = SchedulerNode(
            name=name, state=base, flags=frozenset(flags), gpus=8, reason=reason
        )

    async def nodes(self):
        if self.silent:
            raise SchedulerError("no answer", "Wait.")
        return dict(self.listed)

    async def jobs(self):
        self.job_lists += 1
        return []

    async def drain(self, nodes, reason):
        for name in nodes:
            self.shows(name, "idle+drain", reason)

    async def undrain(self, nodes):
        for name in nodes:
            self.shows(name, "idle")


@pytest.fixture
def fleet(make_fleet):
    fleet = make_fleet("n1,n2")
    fleet.site.scheduler = Listing()
    return fleet


async def read(fleet, later_s=0):
    """n1's state, and its findings with their severities."""
    await fleet._scheduler_reader.read(fleet.site.scheduler, time.time() + later_s)
    await fleet.run_for(1)
    node = fleet.by_name["n1"]
    return node.state, {finding.rule: finding.severity for finding in node.findings}


EXPECTED = ("unknown", {"node-unavailable": "info"})


@pytest.mark.parametrize(
    ("state", "reads"),
    [
        ("down+not_responding", ("critical", {"node-down": "critical"})),
        ("down+drain", EXPECTED),
        ("down+reboot_issued", EXPECTED),
        ("down+powered_down", EXPECTED),
        ("idle+maintenance+reserved", EXPECTED),
        ("idle+not_responding", EXPECTED),
    ],
)
async def test_a_node_that_takes_no_jobs_is_neither_ok_nor_capacity(fleet, state, reads):
    scheduler = fleet.site.scheduler
    scheduler.shows("n1", state, "PSU")
    assert await read(fleet) == reads
    assert capacity(scheduler.listed, 10).gpus_in_service == 8
    scheduler.silent = True
    assert await read(fleet) == reads
    scheduler.silent = False
    scheduler.shows("n1", "idle")
    assert await read(fleet) == ("ok", {})


async def test_not_responding_is_a_warning_once_it_lasts_even_if_ssh_fails_too(fleet):
    fleet.site.scheduler.shows("n1", "idle+not_responding")
    await read(fleet)
    assert fleet._scheduler_reader.wait_s() < fleet.site.config.scheduler.poll_s
    assert await read(fleet, 25) == ("warning", {"node-not-responding": "warning"})
    fleet["n1"].reachable = False
    assert set((await read(fleet, 26))[1]) == {"unreachable", "node-not-responding"}
    fleet.site.scheduler.shows("n1", "idle")
    assert set((await read(fleet, 27))[1]) == {"unreachable"}


async def test_a_vanished_drain_warns_only_beside_a_fault_and_ends(fleet):
    scheduler, operations = fleet.site.scheduler, Operations(fleet.site)
    await operations.drain({"n1": "fan"}, Overrides())
    assert await read(fleet, 10 * 86_400) == ("ok", {})
    scheduler.shows("n1", "idle")
    assert await read(fleet, 10 * 86_400 + 30) == ("ok", {"drain-vanished": "info"})
    assert await read(fleet, 12 * 86_400) == ("ok", {})
    fleet["n1"].set_health(3, state="lost")
    assert (await read(fleet))[1]["drain-vanished"] == "warning"
    await operations.undrain(["n1"], Overrides())
    assert "drain-vanished" not in (await read(fleet))[1]


async def test_our_own_undrain_or_drain_during_a_read_is_no_vanished_drain(fleet):
    scheduler, operations = fleet.site.scheduler, Operations(fleet.site)
    nodes = scheduler.nodes

    async def drained_just_after():
        scheduler.nodes, listed = nodes, await nodes()
        await operations.drain({"n1": "fan"}, Overrides())
        return listed

    async def undrained_just_before():
        scheduler.nodes = nodes
        await operations.undrain(["n1"], Overrides())
        return await nodes()

    for scheduler.nodes in (drained_just_after, undrained_just_before):
        assert await read(fleet) == ("ok", {})


async def test_an_idle_fleets_jobs_are_seldom_listed(fleet):
    scheduler = fleet.site.scheduler
    for later_s in (0, 30, 60, 301, 330):
        await read(fleet, later_s)
    assert scheduler.job_lists == 2
    scheduler.shows("n2", "mixed")
    await read(fleet, 360)
    assert scheduler.job_lists == 3
