"""`gputui report` in each format, and its screen."""

import csv
import io
import time
from html.parser import HTMLParser

import pytest

from gputui.core.job_records import JobRecord, JobStatus
from gputui.core.text import DAY_S, to_ascii
from gputui.core.usage_records import Entry, Label, Observed, Use
from gputui.store.records import JobInterval
from gputui.ui.app import GputuiApp
from gputui.ui.report.lines import report_lines
from gputui.usage.report import read_report
from tests.support.screens import settle, text, type_keys

HOSTILE = "=<script>[b]|*x*`"


def record(store, now):
    entries = [
        Entry("n01", Label(HOSTILE, HOSTILE), Use.BUSY, 6 * 3600),
        Entry("n01", Label(HOSTILE, HOSTILE), Use.ALLOCATED_IDLE, 2 * 3600),
        Entry("n02", Label(cause=HOSTILE), Use.OUT_OF_SERVICE, 8 * 3600),
    ]
    store.usage.add([Observed(now - 7200, now - 3600, {"n01": 8, "n02": 8}, entries)], now)
    store.jobs.add([JobInterval("1", "a", "bo", now - 7200, now - 3600, 8, "pcie", 1, 0.1, 0.05)])
    store.jobs.add([JobInterval("2", "b", "bo", now - 7200, now - 3600, 8, "compute", 1)])
    ends = [(n % 8, JobStatus.COMPLETED if n % 8 else JobStatus.FAILED) for n in range(160)]
    with store.audited([]):
        store.job_records.insert(
            (
                JobRecord(str(n), "bo", "a", (f"n0{node + 1}",), status, now - DAY_S, now - 60)
                for n, (node, status) in enumerate(ends)
            ),
            now,
        )


@pytest.fixture
def site(make_site, monkeypatch):
    site = make_site()
    monkeypatch.setenv("GPUTUI_DB", str(site.database_path))
    return site


def test_the_figures(site, invoke):
    record(site.store, time.time())
    found = invoke("report", "--since", "4h", "--json").json
    assert found["gpu_hours"] == pytest.approx(
        {
            "total": 64,
            "busy": 6,
            "allocated_idle": 2,
            "free": 0,
            "out_of_service": 8,
            "unrecorded": 48,
        }
    )
    assert (found["availability"], found["goodput"]) == pytest.approx((0.5, 0.85))
    assert [(each["key"], each["gpu_hours"]["total"]) for each in found["groups"]] == [
        (HOSTILE, pytest.approx(8))
    ]
    assert [each["node"] for each in found["lemons"]] == ["n01"]
    assert (found["failures"]["incidents"], found["failures_before"]) == (0, None)
    assert invoke("report", "--json").json["gpu_hours"]["total"] == pytest.approx(32, abs=0.5)
    assert "gputui burnin start 'n01'" in invoke("report").out


def test_failures_and_repairs_are_set_against_the_period_before(site, invoke, tmp_path):
    rows = [("n01", 1, 2), ("n02", 2, 4), ("n03", 3, 6), ("n01", 9, 10)]
    lines = [
        f"{node},gpu,{(at := int(time.time() - days * DAY_S))},{at + hours * 3600}"
        for node, days, hours in rows
    ]
    (tmp_path / "f.csv").write_text("\n".join(["node,component,start,end", *lines]))
    assert invoke("history", "import", str(tmp_path / "f.csv")).code == 0
    found = invoke("report", "--since", "7d", "--json").json
    assert found["failures"] == {"incidents": 3, "repairs": 3, "median_repair_s": 4 * 3600}
    assert found["failures_before"] == {"incidents": 1, "repairs": 1, "median_repair_s": 36_000}


def test_a_period_before_that_was_recorded_in_part_says_so(site, invoke):
    record(site.store, time.time())
    assert "Recording began partway" in invoke("report", "--since", "90m").out
    assert "Recording began partway" not in invoke("report", "--since", "45m").out


def test_jobs_whose_end_is_unknown_clear_no_node(site, invoke):
    now = time.time()
    job = JobRecord("1", "bo", "a", ("n01",), JobStatus.ENDED, now - DAY_S, now - 60)
    with site.store.audited([]):
        site.store.job_records.insert([job], now)
    assert "no record of how any job ended" in invoke("report").out


def test_a_few_jobs_clear_no_node(site, invoke):
    now = time.time()
    jobs = [
        JobRecord(str(n), "bo", "a", ("n01",), JobStatus.COMPLETED, now - DAY_S, now - 60)
        for n in range(30)
    ]
    for some, words in ((jobs[:3], "Not enough data yet: 3 jobs"), (jobs, "No node stands out")):
        with site.store.audited([]):
            site.store.job_records.insert(some, now)
        assert words in invoke("report").out


def test_before_any_recording_the_configs_fleet_is_unrecorded(make_site):
    site = make_site(fleet={"nodes": "n[1-3]", "gpus_per_node": 4})
    now = time.time()
    hours = read_report(site, now - 3600, now, now).totals.hours
    assert (hours.unrecorded, hours.recorded, hours.availability) == (pytest.approx(12), 0, None)


def test_in_ascii_each_use_has_its_own_sign(site):
    record(site.store, now := time.time())
    lines = report_lines(read_report(site, now - DAY_S, now, now), "user", 80, 4)
    [key] = [line for line in lines if ("free  ", "muted") in line]
    assert len({to_ascii(sign) for sign, _ in key[::2]}) == len(Use)


def test_names_stay_text(site, invoke):
    record(site.store, time.time())
    rows = list(csv.reader(io.StringIO(invoke("report", "--format", "csv").out)))
    assert rows[1][:3] == [f"'{HOSTILE}", "8.0000", "6.0000"]
    markdown = invoke("report", "--format", "md").out
    assert "<script>" not in markdown
    assert r"\|\*x\*" in markdown
    page, tags, words = HTMLParser(), set(), []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), words.append
    page.feed(invoke("report", "--format", "html").out)
    assert (HOSTILE in words, "svg" in tags, "script" in tags) == (True, True, False)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_period_with_no_recording_is_never_available(site, invoke, recorded):
    if recorded:
        record(site.store, time.time())
    period = ("--since", "20d", "--until", "10d")
    found = invoke("report", *period, "--json").json
    hours = found["gpu_hours"]
    assert hours["total"] == hours["unrecorded"] == pytest.approx(16 * 240 * recorded)
    assert found["availability"] is None
    for form in ([], ["--format", "md"], ["--format", "html"]):
        assert "Nothing was recorded" in invoke("report", *period, *form).out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--since", "1d", "--until", "2d"], "Swap"),
        (["--since", "today", "--until", "today"], "later --until"),
        (["--since", "tomorrow"], "in the future"),
        (["--since", "soon"], "not a clear date"),
        (["--json", "--format", "md"], "not both"),
        (["-w", "n01"], "--by node"),
    ],
)
def test_bad_input_is_refused(site, invoke, arguments, words):
    ran = invoke("report", *arguments)
    assert (ran.code, ran.out, words in ran.err) == (2, "", True)


async def test_the_screen_splits_the_hours_writes_a_page_and_offers_a_burn_in(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    record(fleet.site.store, time.time())
    app = GputuiApp(fleet)
    async with app.run_test(size=(160, 48)) as pilot:
        for key, words in (
            ("7", HOSTILE),
            ("tab", "GPU-hours by account"),
            ("z", "last 30 days"),
            ("w", "Wrote"),
            ("b", "n01"),
        ):
            await type_keys(app, key)
            await settle(pilot)
            assert words in text(app)
        assert app.screen.is_modal
    assert "Lemon nodes" in next(tmp_path.glob("gpu-use-*.html")).read_text()
