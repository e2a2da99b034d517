"""The burn-in screens, over runs that are made up. Suites and proposals are the real ones."""

import asyncio
import contextlib
import re
import time

import pytest
from msgspec import structs

from gputui.burnin.check import Probe
from gputui.burnin.control import RunControl
from gputui.core.check_results import StepProgress
from gputui.core.errors import GputuiError
from gputui.core.model import Outcome, Result
from gputui.ui.app import GputuiApp
from tests.support.screens import cursor, lines, shows, text
from tests.support.waiting import eventually
from tests.ui.made_up_runs import Shelf, made_up_run

pytestmark = pytest.mark.slow

TRANCHES = [{"name": "t1", "nodes": "n[001-008]"}, {"name": "t2", "nodes": "n[009-012]"}]


@pytest.fixture
def asked(monkeypatch):
    """The changes that the UI asks for. None of them is made."""
    calls = []
    answers = {"start": 7, "release": [Result("n001", Outcome.UNDRAINED)]}

    def noting(name):
        async def note(self, subject, **options):
            calls.append((name, subject, *options.items()))
            return answers.get(name)

        return note

    for name in ("start", "resume", "cancel", "release"):
        monkeypatch.setattr(RunControl, name, noting(name))
    return calls


@pytest.fixture
def ui(make_fleet, monkeypatch, asked):
    @contextlib.asynccontextmanager
    async def ui(shelf, size=(80, 24), **sections):
        fleet = make_fleet("n[001-012]", **{"tranches": TRANCHES} | sections)
        for name in ("recent", "get", "record", "output"):
            monkeypatch.setattr(fleet.site.store.runs, name, getattr(shelf, name))
        await fleet.run_for(1)
        app = GputuiApp(fleet)
        async with app.run_test(size=size, notifications=True) as pilot:
            yield app, pilot

    return ui


def under_way(size):
    now = time.time()
    steps = (
        StepProgress("stress", "stress", 600, now - 1200, now - 600),
        StepProgress("roofline", "roofline", 600, now - 600),
        StepProgress("nccl", "nccl", 1230),
    )
    record = made_up_run(size, state="running", ended_at=None, steps=steps)
    return structs.replace(record, results=record.results[:size], pairs={})


async def open_run(app, pilot):
    await pilot.press("3")
    await shows(app, "Run 7: quick on t1", "NODE ")
    await pilot.press("enter")
    await shows(app, "Nodes Pairs Metrics Curves")


async def test_each_view_points_at_what_is_wrong_without_colour(ui):
    async with ui(Shelf(made_up_run(8))) as (app, pilot):
        await open_run(app, pilot)
        await pilot.press("down")
        await shows(app, "✖ 3 fail", "✔ 5 pass", "✖ n003 [✖] ✔ ✔", "GPU 5, serial SN-n003-5")
        await pilot.press("tab")
        await shows(app, "n001 n002 n003 n004", "32%", "n002 – n004 120 GB/s, 32%")
        await pilot.press("tab")
        await shows(app, "stress tflops 410 ▲", "1 outlier: n003 GPU 5: 410")
        await pilot.press("tab")
        await shows(app, "tflops (log) against flops_per_byte (log)")
        await pilot.press("1")
        await shows(app, "No findings")


async def test_enter_shows_the_raw_output_as_text(ui):
    async with ui(Shelf(made_up_run(8))) as (app, pilot):
        await open_run(app, pilot)
        await pilot.press("left", "enter")
        await shows(app, "[b]roofline[/] on n002 line 0")
        await pilot.press("G")
        await shows(app, "line 499")


async def test_a_run_is_live_until_it_ends_and_the_cursor_keeps_its_node(ui):
    shelf = Shelf(under_way(8))
    async with ui(shelf) as (app, pilot):
        await open_run(app, pilot)
        await shows(app, "m left", "step 2 of 3", "n001 ✔ ● ·")
        await pilot.press("down")
        shelf.records[7] = made_up_run(8)
        await eventually(lambda: app.screen.redraw() or "finished" in text(app))
        assert cursor(app) == "n001"
        read = shelf.records_read
        await app.screen.runs.refresh(7)
        assert shelf.records_read == read


async def test_b_shows_the_plan_and_only_y_starts_it(ui, asked):
    async with ui(Shelf(made_up_run(8))) as (app, pilot):
        await pilot.press("3", "down", "b")
        await shows(app, "Burn in t2?", "[quick]", "4 nodes: n[009-012]", "Takes about", "Steps:")
        await pilot.press("right")
        await shows(app, "[acceptance]", "Takes about")
        await pilot.press("enter")
        await shows(app, "press y to start")
        assert asked == []
        await pilot.press("y")
        await shows(app, "Nodes Pairs Metrics Curves")
        ((name, proposal),) = asked
        assert (name, proposal.suite.name, len(proposal.nodes)) == ("start", "acceptance", 4)


async def test_the_dialog_and_the_command_give_one_duration_and_one_preflight(
    ui, invoke, preflight_answers
):
    preflight_answers.probes |= dict.fromkeys(("n009", "n010"), Probe(torch="2.13.0"))
    preflight_answers.failed["n011"] = "unreachable: [b]refused"
    ran = await asyncio.to_thread(
        invoke, "burnin", "start", "n[009-012]", "--suite", "acceptance", "--dry-run", "--json"
    )
    (takes,) = re.findall(r"about (\d+h \d\dm)\.", ran.err)
    said = ("dcgm on n[009-010]: dcgmi is not", "every step on n011: unreachable: [b]refused")
    assert (ran.code, all(line in ran.err for line in said)) == (3, True)
    assert ["dcgm"] in [problem["steps"] for problem in ran.json["preflight"]]
    async with ui(Shelf(made_up_run(8))) as (app, pilot):
        await pilot.press("3", "down", "b")
        await shows(app, "[quick]", said[1])
        await pilot.press("right")
        await shows(app, f"Takes about {takes}", *said)


async def test_c_on_the_fleet_runs_one_check_on_the_marked_nodes(ui, asked):
    async with ui(Shelf(made_up_run(8))) as (app, pilot):
        await pilot.press("space", "space", "c")
        await shows(app, "Check n[001-002]?", "roofline", "Takes about")
        await pilot.press("y")
        await eventually(lambda: asked)
        proposal = asked[0][1]
        assert (list(proposal.nodes), len(proposal.steps)) == (["n001", "n002"], 1)


async def test_what_cannot_be_planned_cannot_be_started(ui, asked, monkeypatch):
    async def refuse(*arguments, **options):
        raise GputuiError("Run 3 has n001.")

    monkeypatch.setattr(RunControl, "propose", refuse)
    async with ui(Shelf()) as (app, pilot):
        await pilot.press("3", "b")
        await shows(app, "Run 3 has n001.")
        await pilot.press("y")
        await shows(app, "That cannot start.")
    assert asked == []


@pytest.mark.parametrize(
    ("state", "key", "question", "call"),
    [
        ("finished", "r", "Release n001? They passed", ("release", 7)),
        ("finished", "F", "3 nodes: n[002-004]", ("resume", 7, ("retry_failed", True))),
        ("interrupted", "R", "Resume run 7?", ("resume", 7)),
        ("running", "x", "Cancel run 7?", ("cancel", 7)),
    ],
)
async def test_a_change_to_a_run_is_confirmed_first(ui, asked, state, key, question, call):
    async with ui(Shelf(made_up_run(8, state=state, held=("n001", "n003")))) as (app, pilot):
        await open_run(app, pilot)
        await pilot.press(key, "enter")
        await shows(app, question, "Enter does nothing")
        assert asked == []
        await pilot.press("y")
        await eventually(lambda: asked == [call])


async def test_read_only_changes_nothing_but_saves_reports(ui, asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "burnin-7.html").write_text("mine")
    shelf = Shelf(made_up_run(8, state="interrupted", held=("n001",)))
    async with ui(shelf, read_only=True) as (app, pilot):
        for keys in ([], ["3"], ["enter"]):
            await pilot.press(*keys)
            await shows(app, "Run 7" if keys else "read-only")
            assert set(app.screen.active_bindings).isdisjoint("bcrRFx")
        await pilot.press("w")
        await shows(app, "Wrote")
    assert (tmp_path / "burnin-7.html").read_text() == "mine"
    assert "SN-n003-5" in (tmp_path / "burnin-7-2.html").read_text()


async def test_an_empty_or_failing_store_is_explained(ui):
    shelf = Shelf()
    async with ui(shelf, tranches=[]) as (app, pilot):
        await pilot.press("3", "down", "enter", "b", "w")
        await shows(app, "There is no run yet")
        shelf.error = GputuiError("The database is locked.")
        await eventually(lambda: app.screen.redraw() or "database is locked" in text(app))


async def test_512_nodes_fit_any_terminal_and_the_bad_link_still_shows(ui):
    async with ui(Shelf(made_up_run(512)), size=(160, 48)) as (app, pilot):
        await open_run(app, pilot)
        await pilot.press("G")
        await eventually(lambda: cursor(app) == "n512")
        await pilot.press("tab")
        await shows(app, "n001 3 ■", "worst of")
        for size in ((80, 24), (20, 6)):
            await pilot.resize_terminal(*size)
            await pilot.press("tab", "tab", "tab", "tab")
            assert len(lines(app)) == size[1]
