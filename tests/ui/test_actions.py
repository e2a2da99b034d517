"""Keys that act, against a real Slurm."""

import contextlib

import pytest

from gputui.actions.site import operator_name
from gputui.ui.app import GputuiApp
from tests.support.screens import cursor, listed, shows, text
from tests.support.waiting import eventually


@pytest.fixture
def ui(slurm, make_fleet):
    @contextlib.asynccontextmanager
    async def ui():
        fleet = make_fleet("node[01-06]", scheduler={"kind": "slurm"})
        fleet["node03"].set_health(2, remap_failed=True)
        await fleet.run_for(1)
        app = GputuiApp(fleet)
        async with app.run_test(size=(80, 24), notifications=True) as pilot:
            await shows(app, "idle")
            yield app, pilot, fleet

    return ui


async def test_the_dialog_says_all_that_matters_and_enter_does_not_confirm(ui, slurm):
    job = slurm.start_job("node03", name="[b]llm")
    async with ui() as (app, pilot, _):
        await pilot.press("d")
        await shows(
            app,
            "Drain node03?",
            "Reason: GPU 2 failed to remap a memory row",
            "Leaves 5 of 6 nodes in service (40 of 48 GPUs)",
            "keep running",
            f"job {job} “[b]llm” of {operator_name()}",
            f"scontrol requeue {job}",
        )
        await pilot.press("enter")
        await shows(app, "press y to drain")
        await pilot.press("n")
        await eventually(lambda: "Drain node03?" not in text(app))
        await pilot.press("q")  # which waits for any write
    assert (slurm.reasons(), app.monitor.site.store.audit(None, 9)) == ({}, [])


async def test_the_reason_can_be_edited_and_a_y_in_it_confirms_nothing(ui, slurm):
    async with ui() as (app, pilot, _):
        await pilot.press("d", "e", "ctrl+u", *"noisy fan", "enter")
        await shows(app, "Reason: noisy fan")
        assert slurm.reasons() == {}
        await pilot.press("y")
        await shows(app, "node03 drained")
        assert slurm.reasons() == {"node03": f"gputui: noisy fan ({operator_name()})"}


async def test_a_dialog_keeps_its_target_when_the_list_changes_beneath_it(ui, slurm):
    async with ui() as (app, pilot, fleet):
        await pilot.press("d")
        fleet["node01"].set_health(0, state="lost")
        await fleet.run_for(1)
        await pilot.press("y")
        await shows(app, "node03 drained")
        assert list(slurm.reasons()) == ["node03"]
        assert (listed(app)[0], cursor(app)) == ("node01", "node03")


async def test_marked_nodes_each_get_their_own_reason_and_the_limit_its_own_key(ui, slurm):
    async with ui() as (app, pilot, _):
        await pilot.press("space", "space", "space", "d")
        await shows(
            app,
            "Drain 3 nodes: node[01-03]?",
            "Drain limit reached (2 of 6 nodes",
            "Press l to",
            "nothing on node[01-02]",
        )
        await pilot.press("f", "y")
        await shows(app, "That is refused")
        await pilot.press("l", "y")
        await shows(app, "node[01-03] drained")
        assert ["remap" in reason for reason in slurm.reasons().values()] == [False, False, True]
        assert "marked" not in text(app)


async def test_anothers_reason_is_shown_and_lifted_only_by_force(ui, slurm):
    slurm.set("node03", "DRAIN", "PSU [swap]")
    async with ui() as (app, pilot, _):
        await pilot.press("u")
        await shows(app, "“PSU [swap]”. Press f to")
        await pilot.press("y")
        await shows(app, "That is refused")
        await pilot.press("f")
        await shows(app, "still critical")
        await pilot.press("y")
        await shows(app, "node03 undrained")
        assert slurm.reasons() == {}


async def test_p_pauses_and_resumes(ui):
    async with ui() as (app, pilot, fleet):
        await pilot.press("p", "y")
        await eventually(lambda: fleet.by_name["node03"].pause)
        await pilot.press("p")
        await shows(app, "Resume watching node03?")
        await pilot.press("y")
        await eventually(lambda: not fleet.site.store.operator_state().pauses)


async def test_with_no_scheduler_the_dialog_says_so(fleet):
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24), notifications=True) as pilot:
        await pilot.press("d")
        await shows(app, "There is no scheduler here")


async def test_the_dialog_says_what_a_drain_costs_the_run(slurm, make_fleet):
    fleet = make_fleet(
        "node[01-06]",
        scheduler={"kind": "slurm"},
        plan={"gpu_hours": 70_000, "min_gpus": 8},
        tranches=[{"name": "t1", "nodes": "node[01-06]", "week": 0}],
    )
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)) as pilot:
        await shows(app, "finish wk 10")  # 70,000 / (48 x 168 x 0.85) = 10.2
        await pilot.press("d")
        await shows(app, "Delays the run's finish by 22.0 h, still in week 10")  # 8 x 5.5 days / 48


async def test_a_drain_that_waits_names_who_holds_the_lock(slurm, make_fleet):
    fleet = make_fleet("node[01-06]", scheduler={"kind": "slurm"})
    app = GputuiApp(fleet)
    async with app.run_test(size=(200, 24)) as pilot:
        await shows(app, "node01")
        with fleet.site.store.exclusively():
            await pilot.press("d")
            await shows(app, "Drain node01?")
            await pilot.press("y")
            await shows(app, "team.db.drain.lock, which is held by")
            assert slurm.reasons() == {}
        await eventually(lambda: "node01" in slurm.reasons())
