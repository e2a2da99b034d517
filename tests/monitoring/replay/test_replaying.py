"""The replay screen and command, on what a scripted fleet has recorded."""

import click
import pytest

from gputui.cli.options import Options
from gputui.core.history_records import NewFault
from gputui.core.model import Component, Job
from gputui.store.records import JobInterval
from gputui.ui.replay_app import ReplayApp
from tests.support.footage import NOON, XID_79, finish, started
from tests.support.screens import shows, text


@pytest.fixture
async def site(make_fleet):
    """n1 is watched at 11:00 and from 12:00, and its GPU 0 falls off the bus at 12:00:20."""
    fleet = started(make_fleet("n[1-2]"), NOON - 3600)
    fleet.by_name["n1"].jobs = (Job("77", "ada", "pretrain", "RUNNING", ("n1", "n2")),)
    await fleet.run_for(3)
    fleet["n1"].read(0, power_w=340)
    await fleet.run_for(3)
    fleet["n1"].read(0, power_w=611)
    await started(fleet).run_for(20)
    fleet["n1"].log(XID_79 + " [bold]")
    fleet["n1"].set_health(0, state="lost")
    await fleet.run_for(4)
    await finish(fleet)
    store = fleet.site.store
    store.jobs.add(
        [JobInterval("77", "pretrain", "ada", NOON, NOON + 20, 16, "compute", 2.5, 0.25)]
    )
    with store.audited([]):
        fault = NewFault("n1", Component.POWER, NOON - 86_400, summary="PSU 2 died")
        store.faults.insert([fault], "operator")
    return fleet.site


@pytest.mark.slow
async def test_the_screen_moves_through_samples_minutes_gaps_and_incidents(site):
    began_at = site.store.faults.of_node("n1")[-1].started_at
    app = ReplayApp(site, "n1", began_at)
    async with app.run_test(size=(160, 60)) as pilot:
        await shows(app, "REPLAY 2026-10-05 12:00:20 UTC a sample every 1 s", "n1 critical")
        await shows(app, "fallen off the bus. [bold]", "lost")
        await pilot.press("left")
        await shows(app, "12:00:19 UTC", "No findings.", "Power 611 W, peers 640–640", "2 nodes")
        await shows(app, "step 2.5 s", "loader 25%", "No hardware event.")
        await pilot.press("comma")
        await shows(app, "11:59:19 UTC gap", "nobody was recording")
        assert "No findings" not in text(app)
        assert "611" not in text(app)
        await pilot.press("left")
        await shows(app, "11:00:00 UTC minute's mean of 6 samples", "min 340, max 640", "Power 490")
        await pilot.press("left")
        await pilot.pause()
        await pilot.press("left_square_bracket")
        await shows(app, "2026-10-04 12:00:00 UTC gap", "Fault ", "PSU 2 died")
        await pilot.press("right_square_bracket", "space")
        await shows(app, "12:00:23 UTC")
        await pilot.press("z")
        await shows(app, "minute's mean of 24 samples")
        await pilot.press("question_mark")
        await shows(app, "previous or next fault")
        await pilot.press("escape", "escape")
    assert app.return_value == 0


async def test_an_amd_node_is_replayed_with_its_links_traffic(make_fleet):
    fleet = started(make_fleet("n1"))
    fleet["n1"].fit_amd()
    fleet["n1"].read(gpu_link_tx_mbs=40_000)
    await fleet.run_for(3)
    await finish(fleet)
    app = ReplayApp(fleet.site, "n1", NOON + 1)
    async with app.run_test(size=(160, 60)):
        await shows(app, "RETIRED", "Links out 40,000 MB/s")


def test_json_gives_frames_gaps_and_lines_for_an_incident_or_a_time(site, invoke):
    fault = site.store.faults.of_node("n1")[-1]
    told = invoke("replay", "--incident", fault.id, "--json").json
    assert told == invoke("replay", fault.id, "--json").json
    frames = told["frames"]
    assert [frame["at"][-3:] for frame in frames] == [f"{second:02}Z" for second in range(24)]
    assert [frame["gpus"][0]["power_w"] for frame in frames] == [611] * 20 + [None] * 4
    assert [frame["state"] for frame in frames] == ["ok"] * 20 + ["critical"] * 4
    assert frames[0]["job_timings"][0]["step_s"] == 2.5
    assert [gap["until"] for gap in told["gaps"]] == ["2026-10-05T12:00:00Z", told["until"]]
    assert [line["code"] for line in told["kernel_lines"]] == [79]

    [minute] = invoke("replay", "n1", "--at", "2026-10-05 11:00", "--json").json["frames"]
    gpu = minute["gpus"][0]
    assert (minute["resolution"], minute["samples"], minute["length_s"]) == ("minute", 6, 6)
    assert [each["power_w"] for each in (gpu, gpu["min"], gpu["max"])] == [490, 340, 640]
    assert gpu["peers"]["low"]["power_w"] == 640
    coarse = invoke("replay", "n1", "--since", "2026-10-05", "--resolution", "minute", "--json")
    assert [frame["samples"] for frame in coarse.json["frames"]] == [6, 24]
    gap = invoke("replay", "n1", "--at", "2026-10-05 11:30", "--json")
    assert (gap.code, gap.json["frames"], len(gap.json["gaps"])) == (3, [], 1)


def test_bad_input_names_its_fix(site, invoke):
    for arguments, words in (
        ([], "Name one node or one incident"),
        (["n1", "--incident", "1"], "Name one node or one incident"),
        (["N1"], "Did you mean 'n1'?"),
        (["9999"], "There is no incident 9999"),
        (["--incident", "9" * 30], "is not an incident's id"),
        (["n1", "--at", "teatime"], "--at is 'teatime', which is not a clear date"),
        (["n1", "--since", "1h"], "go with --json"),
        (["n1", "--json", "--since", "1h", "--until", "2h"], "Give an earlier --since"),
        (["n1"], "use `gputui replay --json`"),
    ):
        ran = invoke("replay", *arguments)
        assert (ran.code, words in ran.err) == (2, True), ran.err


def test_naming_the_database_keeps_the_retention(tmp_path):
    (tmp_path / "site.toml").write_text("[store]\nminutes_days = 30")
    with click.Context(click.Command("any")):
        assert Options(db=str(tmp_path / "other.db")).site().config.store.minutes_days == 30
