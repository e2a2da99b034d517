import pytest

from gputui.core.model import Job, SchedulerNode
from gputui.diagnosis import catalogue
from gputui.monitoring import fleet_status
from gputui.node.wire import ThrottleReason
from gputui.ui.app import GputuiApp
from tests.support.screens import cursor, lines, listed, shows, text, type_keys
from tests.support.waiting import eventually


@pytest.fixture
async def sick(make_fleet):
    fleet = make_fleet(racks={"r1": "n[01-06]", "r2": "n[07-12]"})
    fleet["n09"].read(5, holdback=ThrottleReason.THERMAL, memory_temperature_c=96, clock_mhz=1110)
    fleet["n04"].reachable = False
    fleet["n11"].read(temperature_c=70)
    await fleet.run_for(20)
    return fleet


async def test_what_needs_action_comes_first_with_its_verdict(sick):
    sick["n02"].set_health(0, remap_failed=True)
    sick["n12"].set_health(3, state="lost")
    sick.by_name["n02"].scheduled = SchedulerNode(
        name="n02", state="idle", flags=frozenset({"drain"})
    )
    await sick.run_for(1)
    app = GputuiApp(sick)
    async with app.run_test(size=(80, 24)):
        await shows(
            app,
            "2 critical",
            "1 warning",
            "1 unknown",
            "8 ok",
            "87/88 GPUs",
            "Drain it, then `gputui reboot`",
        )
        assert listed(app)[:5] == ["n12", "n09", "n04", "n02", "n01"]
        assert "▇▇▇✖▇▇▇▇" in lines(app)[3]


async def test_the_cursor_stays_on_top_until_it_is_moved_and_then_follows_its_node(sick):
    app = GputuiApp(sick)
    async with app.run_test(size=(80, 24)) as pilot:
        sick["n07"].set_health(0, state="lost")
        await sick.run_for(1)
        await eventually(lambda: cursor(app) == "n07")
        await pilot.press("down")
        sick["n01"].set_health(0, state="lost")
        await sick.run_for(1)
        await eventually(lambda: listed(app)[0] == "n01")
        assert cursor(app) == "n09"
        await pilot.press("g")
        await eventually(lambda: cursor(app) == "n01")


async def test_a_long_list_scrolls_with_the_cursor(make_fleet):
    fleet = make_fleet("n[001-300]")
    await fleet.run_for(1)
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("end", "up")
        await eventually(lambda: listed(app)[-1] == "n300" and cursor(app) == "n299")


@pytest.mark.parametrize(
    ("query", "expected"),
    [("thermal", ["n09"]), ("r2 !ok", ["n09"]), ("n[02-03]", ["n02", "n03"]), ("[/]", [])],
)
async def test_filter(sick, query, expected):
    app = GputuiApp(sick)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("slash", *query, "enter")
        await eventually(lambda: listed(app) == expected)
        await pilot.press("escape")
        await eventually(lambda: len(listed(app)) == 12)


async def test_sort(sick):
    app = GputuiApp(sick)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("o")
        await eventually(lambda: listed(app)[:2] == ["n01", "n02"])
        await pilot.press("o")
        await shows(app, "hottest first")
        assert (listed(app)[0], listed(app)[-1]) == ("n11", "n04")


async def test_the_node_screen_charts_the_sick_gpu_against_its_peers(sick):
    sick["n09"].log("NVRM: Xid (PCI:0000:10:00): 31, name=[bold]x[/bold] [/]")
    await sick.run_for(1)
    app = GputuiApp(sick)
    async with app.run_test(size=(160, 48)) as pilot:
        await pilot.press("enter")
        await shows(
            app, "HBM 96 °C, peers 72–72", "Clock 1,110 MHz", "name=[bold]x[/bold] [/]", "n09-5"
        )
        assert any("\u2800" < char <= "\u28ff" for char in text(app))
        await pilot.press("right")
        await shows(app, "HBM 72 °C")
        await pilot.press("escape")
        await eventually(lambda: len(listed(app)) == 12)


async def test_an_amd_nodes_screen_has_no_room_for_what_only_nvidia_gives(make_fleet):
    fleet = make_fleet("n1")
    fleet["n1"].fit_amd()
    fleet["n1"].set_identity(kernel_log=None)
    fleet["n1"].read(gpu_link_tx_mbs=40_000)
    await fleet.run_for(2)
    app = GputuiApp(fleet)
    async with app.run_test(size=(160, 60)) as pilot:
        await pilot.press("enter")
        await shows(app, "RETIRED", "Links out 40,000 MB/s", "unreadable: no event")
        assert [word for word in ("TENSOR", "REMAP", "PCIe in") if word in text(app)] == []


async def test_the_rack_map_tells_heat_by_height_too(sick):
    app = GputuiApp(sick)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("m")
        await shows(app, "r1 ▄ ▄ ▄ ? ▄ ▄ 64", "r2 ▄ ▄ ▲ ▄ ▅ ▄ 64")


@pytest.mark.slow
async def test_help_palette_and_themes(sick):
    app = GputuiApp(sick)
    async with app.run_test(size=(100, 40)) as pilot:
        await pilot.press("question_mark")
        await shows(app, "Drain: keep new jobs off")
        await pilot.press("end")
        await shows(app, "could not be read")
        await pilot.press("escape", "ctrl+p", *"light")
        await shows(app, "Switch between")
        await pilot.press("enter")
        await eventually(lambda: not app.current_theme.dark)
        await pilot.press("ctrl+p", *"n11")
        await shows(app, "Open n11")
        await pilot.press("enter")
        await shows(app, "n11 ok", "No findings")


async def test_read_only_binds_no_key_that_acts(make_fleet):
    fleet = make_fleet(read_only=True)
    app = GputuiApp(fleet)
    async with app.run_test(size=(120, 40)) as pilot:
        await shows(app, "read-only")
        assert set("dupst").isdisjoint(app.screen.active_bindings)
        await pilot.press(*"dupst", "question_mark")
        await shows(app, "Help")
        assert "rain" not in text(app)


@pytest.mark.slow
async def test_any_size_on_any_screen(sick):
    app = GputuiApp(sick)
    async with app.run_test() as pilot:
        for keys in ([], ["enter"], ["d"], ["n", "escape", "m"], ["question_mark"]):
            await pilot.press(*keys)
            for size in ((1, 1), (20, 5), (40, 12), (300, 90), (80, 24)):
                await pilot.resize_terminal(*size)
                await sick.run_for(1)
        await pilot.press("escape", "escape")
        await pilot.resize_terminal(24, 8)
        await shows(app, "n09 warning")


async def test_ascii_only(sick):
    app = GputuiApp(sick, ascii_only=True)
    async with app.run_test(size=(160, 48)) as pilot:
        for key, expected in (
            ("down", "! n09"),
            ("up", "#"),
            ("enter", "Findings"),
            ("d", "Drain n09?"),
        ):
            await pilot.press(key)
            await shows(app, expected)
            assert text(app).isascii()


async def test_with_no_colour_the_band_is_drawn_in_characters(sick, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    app = GputuiApp(sick)
    async with app.run_test(size=(160, 48)) as pilot:
        await pilot.press("enter")
        await shows(app, "░░░░")
        colours = {
            s.style.color.triplet
            for strip in app.screen._compositor.render_strips()
            for s in strip
            if s.style and s.style.color
        }
        assert all(red == green == blue for red, green, blue in colours)


async def test_at_80_columns_a_row_has_its_job_and_its_xid(make_full_fleet):
    fleet = await make_full_fleet("slurm")
    node = fleet.by_name["gpu007"]
    node.jobs = (Job("8812345", "lin", "eval", "RUNNING", ("gpu007",)),)
    app = GputuiApp(fleet)
    async with app.run_test(size=(80, 24)):
        await shows(app, "gpu007 critical 8812345", "gpu010 ok drained")
        assert "Xid 95" in lines(app)[3]
        node.scheduled = SchedulerNode(name="gpu007", state="allocated", flags=frozenset({"drain"}))
        app.screen.redraw()
        await shows(app, "draining: GPU 3")
        [row] = [line for line in lines(app) if "8812345" in line]
        assert "Xid 95" in row


@pytest.mark.parametrize(("name", "lead"), [("n02", "GPU 0 failed to remap"), ("n09", "GPU 5")])
async def test_the_gravest_finding_leads_when_samples_lag(sick, name, lead):
    sick["n02"].set_health(0, remap_failed=True)
    await sick.run_for(1)
    sick[name].sampling = False
    await sick.run_for(10)
    assert "stale" in sick.rules(name)
    assert fleet_status.headline(sick.by_name[name], sick.now).startswith(lead)


async def test_a_condition_has_lasted_and_an_event_is_past(make_full_fleet):
    fleet = await make_full_fleet("none")
    hot, silent, xid = (
        fleet_status.headline(fleet.by_name[name], fleet.now)
        for name in ("gpu002", "gpu004", "gpu007")
    )
    assert hot.startswith("GPU 5 at 90 °C for 11 min")
    assert " for 11 min (connection refused)" in silent
    assert xid.endswith(", 11 min ago")


async def test_a_message_covers_neither_the_advice_nor_a_dialog(sick):
    app = GputuiApp(sick)
    async with app.run_test(size=(80, 24), notifications=True):
        await shows(app, "→")
        panel = lines(app)[-8:-1]
        app.notify("[b]first[/] " + "long " * 20, severity="error", timeout=600)
        await shows(app, "✖ [b]first[/]")
        assert lines(app)[-10:-3] == panel
        await type_keys(app, "question_mark")
        await shows(app, "Help")
        dialog = [line[1:-1] for line in lines(app)]
        app.notify("second", timeout=0.01)
        await eventually(lambda: len(app.messages) == 2)
        assert [line[1:-1] for line in lines(app)] == dialog
        await type_keys(app, "escape")
        await eventually(lambda: len(app.messages) == 1)
        await shows(app, "first")


def test_the_rules_that_are_dated_as_past_events_exist():
    assert catalogue.all_rules().keys() >= fleet_status._PAST_EVENTS
