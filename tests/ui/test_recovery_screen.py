"""How recoveries and automation show in the UI, from what is stored of them."""

import os
import time

import pytest

from gputui.burnin.control import RunControl
from gputui.burnin.suites import load_suite
from gputui.core.recovery_records import AutoState, NodeRecovery, RecoveryStep, StepName, StepState
from gputui.monitoring import fleet_status
from gputui.recovery import breaker
from gputui.store import run_locks
from gputui.ui.app import GputuiApp
from tests.support.screens import lines, listed, shows, text, type_keys


@pytest.fixture
async def fleet(make_fleet):
    fleet = make_fleet("gpu[001-012]")
    await fleet.run_for(2)
    return fleet


async def stored_recovery(fleet, target):
    """It has no process, so it reads as interrupted until its lock is taken."""
    control, now = RunControl(fleet.site), time.time()
    suite = load_suite("after-recovery", fleet.site.config)
    proposal = await control.propose(target, suite, hold=False)
    run_id = await control.create(proposal, "recovery")
    steps = (
        RecoveryStep(StepName.DRAIN, StepState.DONE, "drained", now, now),
        RecoveryStep(StepName.JOBS, StepState.RUNNING, "waiting for job 7 ([b]ada) to end", now),
    )
    for name in proposal.nodes:
        fleet.site.store.recoveries.save(NodeRecovery(run=run_id, node=name, steps=steps))
    return run_id


@pytest.mark.parametrize("ascii_only", [False, True])
async def test_an_interrupted_recovery_comes_first_and_offers_to_go_on(fleet, ascii_only):
    await stored_recovery(fleet, "gpu[003-012]")
    await fleet.store_now()
    app = GputuiApp(fleet, ascii_only=ascii_only)
    async with app.run_test(size=(80, 24)):
        await shows(app, "recovery interrupted at jobs", "v steps")
        await type_keys(app, "v")
        await shows(app, "10 interrupted", "job 7 ([b]ada)", "R resume x cancel", "Press R")
        assert all(map(str.isascii, lines(app))) == ascii_only
        assert "gpu012" not in text(app)
        await type_keys(app, "end")
        await shows(app, "gpu012")
        await type_keys(app, "x")
        await shows(app, "Its nodes stay drained")
        await type_keys(app, "n", "3")
        await shows(app, "recovery interrupted")
        await type_keys(app, "enter")
        await shows(app, "Press R")


async def test_a_node_that_is_being_recovered_is_dealt_with(fleet):
    fleet["gpu002"].log("NVRM: Xid (PCI:0000:40:00): 95, pid=7, Uncontained: FBHUB. RST: Yes")
    fleet["gpu009"].reachable = False
    run_id = await stored_recovery(fleet, "gpu002")
    lock = run_locks.acquire(fleet.site.database_path, run_id)
    await fleet.run_for(20)
    await fleet.store_now()
    app = GputuiApp(fleet)
    async with app.run_test(size=(160, 48)):
        await shows(app, "recovering (jobs): waiting for job 7")
        assert listed(app)[:2] == ["gpu009", "gpu002"]
        await type_keys(app, "down", "v")
        await shows(app, "1 running", "● jobs waiting for job 7", "· check", "The node now")
    shown = fleet_status.node_json(fleet.by_name["gpu002"], fleet.window, 0)["recovery"]
    os.close(lock)
    assert (shown["id"], shown["state"], shown["step"]) == (run_id, "running", "jobs")


@pytest.mark.parametrize(
    ("configured", "running", "width", "expected"),
    [
        ("off", "dry-run", 80, "auto: dry-run"),
        ("recover", None, 80, "no recorder"),
        ("recover", None, 160, "auto: recover, but no recorder runs"),
    ],
)
async def test_the_header_shows_the_mode(
    make_fleet, monkeypatch, configured, running, width, expected
):
    fleet = make_fleet("gpu[001-003]", auto={"mode": configured})
    monkeypatch.setattr(type(fleet), "automation", AutoState(running))
    await fleet.run_for(1)
    app = GputuiApp(fleet)
    async with app.run_test(size=(width, 24)):
        await shows(app, expected, "3 ok")


async def test_a_tripped_breaker_is_shown_and_reset_with_a_key(fleet):
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)):
        await type_keys(app, "R")
        assert not app.screen.is_modal
        assert "auto:" not in text(app)
        breaker.trip(fleet.site.store, "5 nodes share one fault", time.time())
        await fleet.store_now()
        await fleet.run_for(1)
        await shows(app, "auto: tripped", "5 nodes share one fault", "12 ok")
        await type_keys(app, "R")
        await shows(app, "Reset automation's breaker?")
        await type_keys(app, "y")
        await shows(app, "The breaker is reset.")
    assert fleet.site.store.automation.state(time.time()).trip is None
