"""The database stays small under a flood, and loses nothing that people need."""

import shutil
import time

import pytest

from gputui.core.model import Announcement, KernelEvent, KernelMessage
from gputui.core.recovery_records import AutoAct
from gputui.core.text import DAY_S
from gputui.diagnosis.kernel_lines import parse_message
from gputui.history.queries import HistoryQueries
from gputui.monitoring import doctor
from gputui.store import kernel_events, line_caps, retention
from gputui.store.coverage import RecorderProcess
from gputui.store.records import JobInterval, Observations
from gputui.store.store import Store
from tests.diagnosis.test_kernel_floods import FLOODS, LOST, XID

DAY = 20_000 * DAY_S
KEEP = retention.Retention(365, 7, 90, 90, timings_days=10, routine_days=10)
TIMEOUT = XID + "119, Timeout"


@pytest.fixture
def store(make_site):
    return make_site().store


@pytest.fixture
def small_cap(monkeypatch):
    monkeypatch.setattr(line_caps, "FIRST_LINES", 5)
    monkeypatch.setattr(line_caps, "HOURLY_LINES", 3)


def logged(texts, apart_s=1.0):
    return [
        KernelEvent("boot", "kmsg", n, DAY + n * apart_s, parse_message(text))
        for n, text in enumerate(texts)
    ]


def write(store, events):
    store.record(Observations(events=[("n1", event) for event in events]), DAY)


def read(store, most=10_000):
    return store.kernel_events_between("n1", 0, 2 * DAY, most)


def total(events):
    return sum(1 + event.omitted for event in events)


def column(store, sql):
    return [value for (value,) in store._sql.query(sql)]


@pytest.mark.parametrize("flood", sorted(FLOODS.keys() - {"noise"}))
def test_a_flood_is_capped_and_counted_and_hides_nothing(store, flood):
    grave, line = FLOODS[flood]
    texts = [*map(line, range(700)), grave, *map(line, range(700, 1400))]
    write(store, logged(texts))
    assert len(read(store)) < 170
    for shown in (read(store), read(store, 20), store.kernel_events_before("n1", 0, 2 * DAY, 20)):
        assert grave in [event.message.text for event in shown]
        assert total(shown) == len(texts)
    assert len(read(store, 20)) == 20


def test_monitors_and_restarts_count_each_line_once(store, small_cap):
    events, other = logged([TIMEOUT] * 60), Store(store.path)
    write(store, events[:30])
    write(other, events[:20])
    write(other, events[20:45])
    other.close()
    write(store, events[30:])
    write(store, events)
    assert [(e.sequence, e.omitted) for e in read(store)] == [*((n, 0) for n in range(5)), (59, 54)]


def test_one_line_an_hour_stays_until_those_are_capped_too(store, small_cap):
    write(store, logged([TIMEOUT] * 60, apart_s=360))
    kept = [(event.sequence, event.omitted) for event in read(store)[5:]]
    assert kept == [(9, 4), (19, 9), (29, 9), (59, 29)]


def test_nvmls_report_of_the_same_xid_is_not_counted(store, small_cap):
    for event in logged([TIMEOUT] * 30, apart_s=10):
        bare = KernelMessage("xid", 119, event.message.pci, "NVML reports Xid 119 on GPU 0")
        echo = KernelEvent("boot", "nvml", int(event.at * 1e6), event.at + 0.5, bare)
        write(store, [echo, event] if event.sequence % 2 else [event, echo])
    assert (total(read(store)), {event.source for event in read(store)}) == (30, {"kmsg"})


def test_a_long_period_is_read_by_pages(store, monkeypatch):
    monkeypatch.setattr(kernel_events, "_PAGE_SIZE", 4)
    events = logged([TIMEOUT] * 10, apart_s=0)
    write(store, events)
    assert read(store) == events


async def test_an_incident_shows_its_count(make_fleet, invoke, small_cap):
    fleet = make_fleet("n1")
    await fleet.run_for(1)
    for _ in range(5):
        fleet["n1"].log(*[LOST] * 8)
        await fleet.run_for(1)
        await fleet.store_now()
    [period] = column(fleet.site.store, "SELECT period FROM line_caps")
    fault = period.removeprefix("fault ")
    queries = HistoryQueries(fleet.site)
    assert total(queries.kernel_lines(queries.incident(int(fault)))) == 40
    assert f"[34 more like this left out] {LOST}" in invoke("history", "show", fault).out
    assert invoke("history", "show", fault, "--json").json["kernel_lines"][-1]["omitted"] == 34


def test_counts_go_with_their_lines(store, small_cap):
    write(store, logged([TIMEOUT] * 20))
    store.telemetry.expire_the_rest(KEEP, DAY + DAY_S)
    assert total(read(store)) == 20
    store.telemetry.expire_events(KEEP, DAY + 91 * DAY_S)
    store.telemetry.expire_the_rest(KEEP, DAY + 91 * DAY_S)
    assert column(store, "SELECT node FROM line_caps UNION SELECT node FROM omitted_lines") == []


def test_old_timings_go_and_their_gpu_hours_stay(store, monkeypatch):
    monkeypatch.setattr(retention, "_AT_ONCE", 100)
    store.jobs.add(
        JobInterval(name, name, "ann", DAY + 100, DAY + 3.5 * DAY_S, 8, "ok")
        for name in ("llm-a", "llm-b", "other")
    )
    before = store.plans.work("llm-*", DAY + DAY_S)
    while store.telemetry.expire_the_rest(KEEP, DAY + 13.2 * DAY_S):
        assert store.plans.work("llm-*", DAY + DAY_S) == before
    assert store.plans.work("llm-*", DAY + DAY_S) == before
    assert sum(day.gpu_hours for day in before) == 2 * 8 * 60
    assert column(store, "SELECT min(began_at) FROM job_timings") == [DAY + 3 * DAY_S]


def test_routine_rows_go_and_records_stay(store):
    for _ in range(3):
        store.announcements.add(Announcement(DAY, "n1", "drain", "text", False))
    store.automation.add(*(AutoAct(DAY, "n1", "", "r", "drain", dry) for dry in (True, False)))
    for pid in range(150):
        store.automation.set_mode("host", pid, "drain")
    store.coverage.heartbeat(RecorderProcess("host", 0, "ann", DAY), DAY, leaving=False)
    with store._sql.writing() as db:
        for run, kind in enumerate(("idle-check", "burn-in")):
            db.execute(
                "INSERT INTO runs (id, state, target, suite, suite_text, operator, plan,"
                " started_at, ended_at) VALUES (?, 'finished', '', '', '', '', ?, 0, ?)",
                [run, f'{{"kind": "{kind}"}}', DAY],
            )
            for node in ("pass", "fail"):
                db.execute("INSERT INTO results VALUES (?1, 's', ?2, 'c', ?2, 0, '')", [run, node])
                db.execute(
                    "INSERT INTO executions VALUES (NULL, ?, 's', ?, 1, 'k', 1, '')", [run, node]
                )
    outputs = "SELECT run || node FROM executions ORDER BY 1"
    store.telemetry.expire_the_rest(KEEP, DAY + 9 * DAY_S)
    assert (len(store.announcements.after(0)), len(column(store, outputs))) == (3, 4)
    store.telemetry.expire_the_rest(KEEP, DAY + 11 * DAY_S)
    assert list(store.announcements.after(0)) == [3]
    assert [act.dry_run for act in store.automation.acts_since(0)] == [False]
    assert column(store, "SELECT pid FROM auto_modes ORDER BY 1") == [0, *range(50, 150)]
    assert column(store, outputs) == ["0fail", "1fail", "1pass"]


async def test_a_monitor_notes_the_size(fleet):
    await fleet.store_now()
    assert column(fleet.site.store, "SELECT bytes > 0 FROM database_sizes")[0] == 1


def test_doctor_gives_the_size_and_warns_before_the_disk_fills(make_site, monkeypatch):
    site, now = make_site(), time.time()
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=200_000_000))
    site.store.sizes.record(now)
    with site.store._sql.writing() as db:
        db.execute("INSERT INTO collected VALUES ('n', 0, 'i', 0, '', '', 0, zeroblob(5000000))")
    [early] = doctor._storage(site, now + 3600)
    assert "(collected 5.0 MB, " in early.detail
    assert "growth is unknown" in early.detail
    fast, warning = doctor._storage(site, now + DAY_S / 2)
    assert "10.0 MB a day" in fast.detail
    assert (warning.verdict, "full in 20.0 days" in warning.detail) == ("note", True)
    [slow] = doctor._storage(site, now + 5 * DAY_S)
    assert "1.0 MB a day" in slow.detail
