"""The repair loop: its stages, its guard on undraining against a real Slurm, and its keys."""

import os
import time

import pytest

from gputui.burnin.control import RunControl
from gputui.core.check_results import CheckResult, CheckVerdict, Run, RunPlan, StepProgress
from gputui.core.history_records import NewFault
from gputui.core.model import Component, Severity
from gputui.core.repair_state import BurnInAfterRepair, Repair, repair_status
from gputui.core.text import DAY_S
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rules.scheduler_states import DOWN, DRAIN_VANISHED, NOT_RESPONDING
from gputui.monitoring import fleet_status
from gputui.store import run_locks
from gputui.store.records import Observations, ObservedFault
from gputui.ui.app import GputuiApp
from gputui.ui.burnin.run_loader import RunLoader
from tests.support.screens import shows

PASS = BurnInAfterRepair(1, "pass", 2 * DAY_S)
BACK = {"back_at": DAY_S}
SERVING = BACK | {"trial": PASS, "undrained_at": 3 * DAY_S}


def faults_on(*days, critical=True):
    return {"faults": tuple((day * DAY_S, critical) for day in days)}


@pytest.mark.parametrize(
    ("facts", "day", "stage", "ends_on"),
    [
        ({}, 99, "in-repair", None),
        (BACK, 99, "back", None),
        (BACK | {"trial": BurnInAfterRepair(1, "incomplete", 0)}, 9, "back", None),
        (BACK | {"trial": BurnInAfterRepair(1, "running", 0)}, 9, "burn-in", None),
        (BACK | {"trial": BurnInAfterRepair(1, "fail", 0)}, 9, "failed", None),
        (BACK | {"trial": PASS} | faults_on(0.5), 99, "passed", None),
        (BACK | {"trial": PASS} | faults_on(2.5, critical=False), 9, "passed", None),
        (BACK | {"trial": PASS} | faults_on(2.5), 9, "failed", None),
        (
            BACK | {"trial": BurnInAfterRepair(1, "pass", 2 * DAY_S, under_scheduler=False)},
            3,
            "probation",
            9,
        ),
        (SERVING | faults_on(0.5), 9.9, "probation", 10),
        (SERVING, 10, "in-service", 10),
        (SERVING | faults_on(9, 15), 21, "probation", 22),
        (SERVING | faults_on(11), 12, "in-service", 10),
        ({"undrained_at": DAY_S}, 2, "probation", 8),
    ],
)
def test_the_stage_follows_from_the_facts(facts, day, stage, ends_on):
    found = repair_status(Repair(id=1, node="n1", ticket="T", started_at=0, **facts), day * DAY_S)
    assert (found.stage, found.probation_ends_at) == (stage, ends_on and ends_on * DAY_S)


def burn_in(site, node, *verdicts, suite="after-repair", state="finished"):
    """A run of two steps, as its process would leave it."""
    steps = tuple(StepProgress(name, name, 1) for name in ("stress", "memory"))
    run = Run(
        id=0, state=state, target=node, nodes=(node,), suite=suite, suite_text="",
        operator="someone", started_at=time.time(), steps=steps,
    )  # fmt: skip
    plan = RunPlan(token="t", hosts={}, config={}, hold=True, on_busy=False)
    run_id = site.store.runs.create(run, plan)
    for step, verdict in zip(steps, verdicts, strict=False):
        result = CheckResult(node=node, step=step.name, verdict=CheckVerdict(verdict), summary="")
        site.store.runs.add_results(run_id, step.name, [result], ends_step=True)
    return run_id


@pytest.fixture
def started(monkeypatch, preflight_answers):
    """The runs that were asked for. The real suite would take an hour."""
    proposals = []

    async def start(self, proposal):
        proposals.append((proposal.suite.name, proposal.nodes))
        return burn_in(self._site, proposal.nodes[0], "pass", "pass")

    monkeypatch.setattr(RunControl, "start", start)
    return proposals


def test_a_burn_in_does_not_make_up_for_a_failed_check_that_it_lacks(slurm, invoke, make_site):
    site = make_site()
    store, failed = site.store, Rule("check-nccl", Severity.CRITICAL, Component.NIC)
    fault = ObservedFault("node01", None, failed.finding("slow", time.time()))
    store.record(Observations(faults={fault.key: fault}), time.time())
    invoke("drain", "node01", "--reason", "slow", "-y")
    invoke("repair", "start", "node01", "--ticket", "T")
    invoke("repair", "back", "node01")
    burn_in(site, "node01", "pass", "pass")
    [repair] = invoke("repair", "list", "--json").json["repairs"]
    assert (repair["stage"], repair["next"]) == ("failed", "gputui check nccl -w node01")
    assert invoke("undrain", "node01", "--yes").code == 1
    assert store.runs.failed_checks(["node01", "node02"]) == {"node01": ["nccl"]}
    assert invoke("undrain", "node01", "--yes", "--force").code == 0
    assert store.runs.failed_checks(["node01"]) == {}


def test_a_repaired_node_returns_only_through_its_burn_in(slurm, invoke, make_site, started):
    site = make_site()

    def repair():
        return invoke("repair", "list", "--json").json["repairs"][0]

    assert "not drained" in invoke("repair", "start", "node01", "--ticket", "T").out
    assert invoke("repair", "back", "node01").code == 1
    assert "gputui collect node01" in invoke("drain", "node01", "--reason", "Xid 79", "-y").err
    burn_in(site, "node01", "pass", "pass")  # before the repair, so it proves nothing
    assert invoke("repair", "start", "node01", "--ticket", " ").code == 2
    assert invoke("repair", "start", "node01", "--ticket", "T", "--read-only").code == 1
    assert "Did you mean" in invoke("repair", "start", "node1", "--ticket", "T").out
    for ticket in ("HW-1", "HW-7"):
        assert invoke("repair", "start", "node01", "--ticket", ticket).code == 0
    assert (repair()["stage"], repair()["ticket"]) == ("in-repair", "HW-7")
    assert "gputui repair back node01" in invoke("undrain", "node01", stdin="y\n").out

    assert invoke("repair", "back", "node01", "--note", "new riser").code == 0
    burn_in(site, "node01", "pass", "pass", suite="quick")
    refused = invoke("undrain", "node01", "--yes")
    assert refused.code == 1
    assert "gputui burnin start node01 --suite after-repair" in refused.out
    run_id = burn_in(site, "node01", "pass", state="running")
    lock = run_locks.acquire(site.database_path, run_id)
    assert repair()["stage"] == "burn-in"
    os.close(lock)
    assert repair()["stage"] == "back"
    site.store.runs.update(run_id, state="cancelled")
    burn_in(site, "node01", "pass", "fail")
    assert repair()["stage"] == "failed"
    assert (invoke("undrain", "node01", stdin="n\n").code, started) == (1, [])
    assert "has started" in invoke("undrain", "node01", stdin="y\n").out
    assert (started, list(slurm.reasons())) == ([("after-repair", ["node01"])], ["node01"])

    assert (invoke("undrain", "node01", "--yes").code, slurm.reasons()) == (0, {})
    assert (repair()["stage"], repair()["restarts"]) == ("probation", 0)
    now = time.time()
    with site.store.audited([]):
        site.store.faults.insert([NewFault("node01", Component.SOFTWARE, now)], "operator")
        site.store.faults.insert([NewFault("node01", Component.HBM, now + DAY_S)], "operator")
    assert repair()["restarts"] == 1
    assert list(site.store.repairs.in_progress(now + 7.9 * DAY_S)) == ["node01"]
    assert site.store.repairs.in_progress(now + 8.1 * DAY_S) == {}


def test_force_skips_the_burn_in_and_is_audited(slurm, invoke):
    drained = invoke("drain", "node02", "--reason", "Xid 79", "--yes", "--json")
    assert (drained.code, drained.err) == (0, "")
    invoke("repair", "start", "node02", "--ticket", "HW-2")
    assert (invoke("undrain", "node02", "--yes", "--force").code, slurm.reasons()) == (0, {})
    *_, began, forced = invoke("audit", "--json").json["entries"]
    assert (began["action"], began["reason"]) == ("repair-start", "HW-2")
    assert forced["overrides"] == ["--force"]
    assert "no burn-in passed" in forced["reason"]
    assert "with no burn-in passed" in invoke("repair", "list").out

    invoke("drain", "node02", "--reason", "again", "--yes")
    invoke("repair", "start", "node02", "--ticket", "HW-3")
    assert invoke("undrain", "node02", "--yes").code == 1
    every = invoke("repair", "list", "--all", "--json").json["repairs"]
    assert [repair["ticket"] for repair in every] == ["HW-2", "HW-3"]


async def test_r_moves_a_node_along_and_other_monitors_see_it(slurm, make_fleet, started):
    fleet, other = (make_fleet("node[01-02]", scheduler={"kind": "slurm"}) for _ in range(2))
    fleet["node01"].set_health(2, remap_failed=True)
    await fleet.run_for(1)
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24), notifications=True) as pilot:

        async def press(keys, *expected):
            app.clear_notifications()
            await pilot.press(*keys.split())
            await shows(app, *expected)

        await shows(app, "idle")
        await press("r", "Drain node01 first")
        await press("d", "Leaves 5 of 6")
        await press("y", "Press e to")
        await press("e", "Collect from node01?")
        await press("n", "r repairs")
        await press("r enter", "The ticket is empty")
        await press("y 7 enter", "node01 recorded")
        await press("", "(ticket y7): press r when it is back")
        await other.store_now()
        assert (
            fleet_status.node_json(other.nodes[0], other.window, 0)["repair"]["stage"]
            == "in-repair"
        )
        await press("r enter", "node01 recorded")
        await press("", "not burnt in")
        await press("u", "b burn in first", "f force")
        await press("y", "That is refused")
        await press("b", "[after-repair]", "Takes about")
        assert (started, list(slurm.reasons())) == ([], ["node01"])
        await press("y", "stress")
        fleet.refresh()
        await press("escape", "press r to undrain it")
        await press("r", "New jobs may start")
        await press("y", "node01 undrained")
        await press("enter", "On probation for 6d more")
    assert (started, slurm.reasons()) == ([("after-repair", ["node01"])], {})


@pytest.mark.parametrize(("rule", "counts"), [(DOWN, 1), (NOT_RESPONDING, 0), (DRAIN_VANISHED, 0)])
def test_of_the_schedulers_findings_only_down_is_a_failure(make_site, rule, counts):
    store, now = make_site().store, time.time()
    with store.repairs._sql.writing():
        store.repairs.begin("n1", "T", now - 60)
    fault = ObservedFault("n1", None, rule.finding("x", now))
    store.record(Observations(faults={fault.key: fault}), now)
    [repair] = store.repairs.of(["n1"])
    assert (len(store.faults.columns().numbers), len(repair.faults)) == (counts, counts)


def test_a_node_that_release_would_refuse_is_not_offered(slurm, invoke, make_site):
    site = make_site()
    failed = Rule("check-nccl", Severity.CRITICAL, Component.NIC)
    fault = ObservedFault("node01", None, failed.finding("slow", time.time()))
    site.store.record(Observations(faults={fault.key: fault}), time.time())
    run_id = burn_in(site, "node01", "pass", "pass")
    site.store.runs.update_nodes(run_id, ["node01"], held=True)
    shown = invoke("burnin", "show", str(run_id)).out
    assert ("node01 stays drained" in shown, "undrains them" in shown) == (True, False)
    released = invoke("burnin", "release", str(run_id))
    assert (released.code, "nccl" in released.out) == (1, True)
    assert RunLoader(site)._read(run_id)[1].releasable == []
