"""Drain and undrain in a real Slurm."""

import asyncio
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.actions.drain_policy import Overrides, plan_drain
from gputui.actions.operations import Operations
from gputui.actions.site import operator_name
from gputui.core.errors import GputuiError
from gputui.core.model import SchedulerNode
from tests.support.waiting import until

PLAIN, FORCE, BEYOND = Overrides(), Overrides(force=True), Overrides(beyond_limit=True)


@pytest.fixture
def site(slurm, make_site):
    return make_site(scheduler={"kind": "slurm"})


async def drain(site, *nodes, allow=PLAIN, reason="hot"):
    return [r.outcome for r in await Operations(site).drain(dict.fromkeys(nodes, reason), allow)]


async def undrain(site, *nodes, allow=PLAIN):
    return [result.outcome for result in await Operations(site).undrain(nodes, allow)]


async def test_a_drain_lands_leaves_jobs_running_and_is_audited(site, slurm):
    job = slurm.start_job("node01")
    reason = '"GPU 3" at 96 °C; $(touch x) State=RESUME \'; DROP TABLE audit; --"'
    assert await drain(site, "node01", reason=reason) == ["drained"]
    assert slurm.reasons() == {"node01": f"gputui: {reason} ({operator_name()})"}
    assert slurm.running_jobs() == [job]
    assert await drain(site, "node01") == ["unchanged"]
    assert await undrain(site, "node01", "node02") == ["undrained", "unchanged"]
    assert slurm.reasons() == {}
    first, *later = site.store.audit(None, 10)
    assert (first.operator, first.node, first.reason) == (operator_name(), "node01", reason)
    assert [entry.outcome for entry in (first, *later)] == [
        "drained",
        "unchanged",
        "undrained",
        "unchanged",
    ]


@pytest.mark.parametrize("state", ["DRAIN", "DOWN", "FAIL"])
async def test_anothers_reason_is_overwritten_only_by_force(site, slurm, state):
    slurm.set("node01", state, "PSU swap")
    assert await drain(site, "node01", "node02", allow=BEYOND) == ["refused", "drained"]
    assert slurm.reasons()["node01"] == "PSU swap"
    assert await drain(site, "node01", allow=FORCE) == ["drained"]
    entry = site.store.audit(["node01"], 1)[0]
    assert (entry.overrides, "PSU swap" in entry.detail) == (("--force",), True)


async def test_anothers_drain_is_lifted_only_by_force_and_down_stays_down(site, slurm):
    slurm.set("node01", "DOWN", "PSU swap")
    slurm.set("node01", "DRAIN", "PSU swap")
    assert await undrain(site, "node01") == ["refused"]
    assert "drain" in slurm.flags("node01")
    assert await undrain(site, "node01", allow=FORCE) == ["failed"]
    assert site.store.audit(["node01"], 1)[0].outcome == "undrained"
    assert slurm.flags("node01") & {"down", "drain"} == {"down"}


async def test_the_limit_counts_all_of_gputuis_drains_and_has_its_own_override(site, slurm):
    slurm.set("node06", "DRAIN", "not ours, so not counted")
    assert await drain(site, "node01", "node02", "node03") == ["refused"] * 3
    assert await drain(site, "node01") + await drain(site, "node02") == ["drained"] * 2
    assert await drain(site, "node03", allow=FORCE) == ["refused"]
    assert await drain(site, "node03", allow=BEYOND) == ["drained"]


async def test_operators_who_act_at_once_cannot_pass_the_limit_together(slurm, make_site):
    sites = [make_site(scheduler={"kind": "slurm"}) for _ in range(4)]
    outcomes = await asyncio.gather(*(drain(s, f"node0{n + 1}") for n, s in enumerate(sites)))
    assert sorted(outcomes) == [["drained"]] * 2 + [["refused"]] * 2


async def test_only_names_that_slurm_listed_are_sent(site, slurm):
    # To scontrol, ALL is the cluster and localhost is a node's host name.
    assert await drain(site, "ALL", "localhost", "aa", "node02") == ["refused"] * 3 + ["drained"]
    assert list(slurm.reasons()) == ["node02"]


async def test_only_the_read_back_counts(slurm, make_site):
    only_reads = ["sh", "-c", '[ "$2" != show ] || exec "$@"', "sh"]
    liar = make_site(scheduler={"kind": "slurm", "write_prefix": only_reads})
    assert await drain(liar, "node01") == ["failed"]


async def test_a_write_that_times_out_is_unknown_and_on_record(slurm, make_site):
    controller = slurm.daemon("slurmctld")
    hang_first = ["sh", "-c", f'[ $2 = show ] || kill -STOP {controller}; exec "$@"', "sh"]
    site = make_site(scheduler={"kind": "slurm", "write_prefix": hang_first})
    try:
        assert await drain(site, "node01") == ["unknown"]
    finally:
        os.kill(controller, signal.SIGCONT)
    assert site.store.audit(None, 1)[0].outcome == "unknown"
    until(lambda: "node01" in slurm.reasons())  # and it does land


def test_read_only_has_no_operations(make_site):
    with pytest.raises(GputuiError, match="--read-only"):
        Operations(make_site(read_only=True))


@given(
    reasons=st.lists(
        st.sampled_from([None, None, "gputui: x (a)", "theirs"]), min_size=1, max_size=60
    ),
    picks=st.sets(st.integers(0, 59)),
    limit_pct=st.integers(0, 100),
)
def test_no_plan_touches_anothers_reason_or_passes_the_limit(reasons, picks, limit_pct):
    nodes = {
        f"n{n}": SchedulerNode(
            name=f"n{n}",
            state="idle",
            gpus=8,
            reason=reason,
            flags=frozenset(["drain"] * bool(reason)),
        )
        for n, reason in enumerate(reasons)
    }
    targets = [f"n{n}" for n in picks]
    plan = plan_drain(targets, nodes, limit_pct, PLAIN)
    assert sorted(plan.writes + [result.name for result in plan.settled]) == sorted(targets)
    assert all(nodes[name].reason is None for name in plan.writes)
    held = len(plan.writes) + reasons.count("gputui: x (a)")
    assert not plan.writes or held <= max(2, len(nodes) * limit_pct / 100)


async def test_a_yes_does_not_cover_a_node_that_changed_after_it_was_shown(site, slurm):
    await drain(site, "node01")
    shown = (await Operations(site).situation(["node01", "node02"])).nodes
    await drain(site, "node02")
    results = await Operations(site).undrain(["node01", "node02"], PLAIN, shown=shown)
    assert [result.outcome for result in results] == ["undrained", "refused"]
    assert list(slurm.reasons()) == ["node02"]
