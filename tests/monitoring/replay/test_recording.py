"""What monitors store of their nodes, and how it ages."""

import sqlite3

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gputui.core.history_records import NewFault
from gputui.core.model import Component, Finding, KernelEvent, KernelMessage, Severity
from gputui.core.text import DAY_S
from gputui.monitoring.playback import Playback, curves
from gputui.monitoring.writers import telemetry
from gputui.node.wire import GpuMetric, HostMetric, ThrottleReason
from gputui.store.database import StoreError
from gputui.store.frames.frames import BANDED, LEAST, MEAN, MOST, Condition, Frame, Resolution
from gputui.store.frames.packing import pack, pack_rows, unpack
from gputui.store.records import Observations, ObservedFault
from gputui.store.telemetry import Retention
from tests.support.footage import NOON, XID_79, finish, started

POWER = GpuMetric.POWER_W
KEEP = Retention(samples_days=30, minutes_days=2, hours_days=10, events_days=5)


def stored(fleet, node, resolution):
    return fleet.site.store.telemetry.frames(node, resolution, 0, 2 * NOON)


def rows(fleet):
    with sqlite3.connect(fleet.site.database_path) as db:
        return dict(db.execute("SELECT shelf, count(*) FROM telemetry GROUP BY shelf"))


@settings(max_examples=30)
@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_packing_keeps_whole_units_and_what_is_unknown(data, widths):
    values = st.floats(-1e9, 1e9, width=32) | st.just(np.nan)
    frames = [
        Frame(
            Resolution.MINUTE,
            60.0 * n,
            60.0 * n + 60,
            n,
            *(
                data.draw(arrays(np.float32, shape, elements=values))
                for shape in ((3, len(HostMetric)), (3, width, len(GpuMetric)), (2, width, 6))
            ),
            bytes([width]),
        )
        for n, width in enumerate(widths)
    ]
    for given_, back, width in zip(frames, unpack(pack(frames)), widths, strict=True):
        assert (back[:4], back.condition) == (given_[:4], given_.condition)
        np.testing.assert_array_equal(back.hosts, np.rint(given_.hosts))
        np.testing.assert_array_equal(back.gpus[:, :width], np.rint(given_.gpus))
        np.testing.assert_array_equal(back.bands[:, :width], np.rint(given_.bands))
        assert np.isnan(back.gpus[:, width:]).all()
    assert unpack(pack(frames)[:-9]) == []


def test_rows_that_are_packed_together_are_as_if_each_were_packed_alone():
    chance = np.random.default_rng(0)

    def frame(width):
        shapes = (3, len(HostMetric)), (3, width, len(GpuMetric)), (2, width, len(BANDED))
        parts = [chance.choice(np.float32([np.nan, -7, 0, 640, 1e6]), shape) for shape in shapes]
        return Frame(Resolution.MINUTE, 0.0, 60.0, 60, *parts, chance.bytes(2))

    widths = [chance.integers(0, 3, chance.integers(1, 3)).tolist() for _ in range(60)]
    frames = [list(map(frame, each)) for each in widths]
    assert pack_rows(frames) == list(map(pack, frames))


async def test_a_counter_that_makes_no_finding_is_in_the_next_minute(make_fleet):
    fleet = started(make_fleet("n1"))
    await fleet.run_for(70)
    fleet["n1"].set_health(0, ecc_corrected=3)
    await fleet.run_for(115)
    await fleet.store_now()
    first, *_, last = (
        Condition.unpacked(frame.condition) for frame in stored(fleet, "n1", Resolution.MINUTE)
    )
    assert not first.health.gpus[0].ecc_corrected
    assert not last.findings
    assert last.health.gpus[0].ecc_corrected == 3


async def test_a_minute_has_its_mean_extremes_flags_and_peers_and_unknown_stays_unknown(make_fleet):
    fleet = started(make_fleet("n[1-3]"))
    fleet["n3"].reachable = False
    await fleet.run_for(45)
    fleet["n1"].read(2, power_w=240, holdback=ThrottleReason.POWER_CAP)
    await fleet.run_for(14)
    fleet["n1"].read(2, holdback=ThrottleReason.SETTING)
    await fleet.run_for(2)
    await fleet.store_now()

    [minute] = stored(fleet, "n1", Resolution.MINUTE)
    assert minute[1:4] == (NOON, NOON + 60, 60)
    assert minute.gpus[[MEAN, LEAST, MOST], 2, POWER].tolist() == [540, 240, 640]
    assert (
        minute.gpus[MEAN, 2, GpuMetric.HOLDBACK]
        == ThrottleReason.POWER_CAP | ThrottleReason.SETTING
    )
    assert minute.bands[:, 2, BANDED.index(POWER)].tolist() == [640, 640]
    assert np.isnan(minute.gpus[:, :, GpuMetric.PCIE_RX_MBS]).all()
    silent = Playback(fleet.site.store, "n3").scene(NOON + 30)
    assert silent.frame.samples == 0
    assert np.isnan(silent.frame.gpus).all()
    assert "connection refused" in silent.node.findings[0].summary
    assert stored(fleet, "n1", Resolution.SAMPLE) == []


async def test_a_check_that_fails_in_another_process_is_captured(make_fleet):
    fleet = started(make_fleet("n[1-2]"))
    await fleet.run_for(5)
    told = {"rule": "check-stress", "summary": "wrong results", "action": "", "since": fleet.now}
    finding = Finding(severity=Severity.CRITICAL, component=Component.GPU, gpu=0, **told)
    sightings = [ObservedFault(node, None, finding) for node in ("n1", "unwatched")]
    fleet.site.store.record(Observations(faults={s.key: s for s in sightings}), fleet.now)
    await fleet.store_now()
    await fleet.run_for(3)
    await finish(fleet)
    assert [len(stored(fleet, node, Resolution.SAMPLE)) for node in ("n1", "n2")] == [8, 0]


async def test_a_fault_keeps_each_sample_before_and_after_with_the_node_as_it_stood(
    make_fleet, monkeypatch
):
    monkeypatch.setattr(telemetry, "AFTER_S", 40)
    fleet = started(make_fleet("n[1-2]"))
    await fleet.run_for(30, lambda: fleet["n1"].read(0, power_w=600 + fleet.now // 1 - NOON))
    fleet["n1"].log(XID_79, age_s=1.5)
    fleet["n1"].set_health(0, state="lost")
    await fleet.run_for(70)
    await finish(fleet)

    samples = stored(fleet, "n1", Resolution.SAMPLE)
    assert [frame.began_at - NOON for frame in samples] == list(range(71))
    assert [frame.gpus[MEAN, 0, POWER] for frame in samples[:30]] == list(range(600, 630))
    assert samples[29].bands[:, 0, BANDED.index(POWER)].tolist() == [640, 640]
    assert stored(fleet, "n2", Resolution.SAMPLE) == []
    playback = Playback(fleet.site.store, "n1")
    before, after = playback.scene(NOON + 29).node, playback.scene(NOON + 30).node
    assert (before.state, before.findings, before.health.gpus[0].state) == ("ok", (), "ok")
    assert (after.state, after.health.gpus[0].state) == ("critical", "lost")
    assert after.gpus[0].serial == "n1-0"
    assert playback.next_fault(NOON, 1) == NOON + 30
    assert playback.next_fault(NOON + 30, -1) is None
    assert playback.frame_at(NOON + 80).resolution is Resolution.MINUTE


async def test_a_mass_failure_is_captured_within_bounds_and_warnings_leave_room(
    make_fleet, monkeypatch
):
    monkeypatch.setattr(telemetry, "CAPTURES_AN_HOUR", 4)
    fleet = started(make_fleet())
    await fleet.run_for(2)
    for name in list(fleet.script)[:6]:
        fleet[name].set_health(0, remap_pending=True)
    await fleet.run_for(2)
    assert fleet.by_name["n01"].state == "warning"
    for name in list(fleet.script)[6:]:
        fleet[name].log(XID_79)
    await fleet.run_for(2)
    await finish(fleet)
    captured = [name for name in fleet.script if stored(fleet, name, Resolution.SAMPLE)]
    assert captured == ["n01", "n02", "n07", "n08"]
    assert rows(fleet)["fresh"] == 12


async def test_overlapping_monitors_store_a_time_once_and_the_fuller_minute_wins(make_fleet):
    late, early = started(make_fleet("n[2-3]"), NOON + 10), started(make_fleet("n[1-2]"))
    for fleet, seconds in ((late, 10), (early, 20)):
        await fleet.run_for(seconds)
        fleet["n2"].log(XID_79)
        await fleet.run_for(5)
    for fleet in (late, early, late):
        await finish(fleet)
    assert rows(early) == {"fresh": 3, "samples": 1}
    assert [frame.samples for frame in stored(early, "n2", Resolution.MINUTE)] == [25]
    assert [f.began_at - NOON for f in stored(early, "n2", Resolution.SAMPLE)] == list(range(25))


async def test_a_failing_store_gets_the_newest_minutes_when_it_is_back(make_fleet, monkeypatch):
    def full(frames):
        raise StoreError(fleet.site.database_path, sqlite3.OperationalError("disk is full"))

    monkeypatch.setattr(telemetry, "_BACKLOG_MINUTES", 3)
    fleet = started(make_fleet("n1"))
    with monkeypatch.context() as broken:
        broken.setattr(fleet.site.store.telemetry, "add", full)
        for minute in range(6):
            fleet.now = NOON + 60 * minute
            await fleet.run_for(2)
            await fleet.store_now()
        await fleet.run_for(1)
        assert [notice.rule for notice in fleet.notices if notice.blind] == ["store-failing"]
    await fleet.store_now()
    minutes = stored(fleet, "n1", Resolution.MINUTE)
    assert [(frame.began_at - NOON) // 60 for frame in minutes] == [2, 3, 4]


async def test_minutes_are_joined_thinned_and_dropped_and_a_gap_stays_a_gap(make_fleet):
    fleet = started(make_fleet("n1"))
    await fleet.run_for(60)
    fleet["n1"].read(power_w=400)
    await fleet.run_for(20)
    started(fleet, NOON + 600)["n1"].log(XID_79)
    await fleet.run_for(5)
    await finish(fleet)
    footage, playback = fleet.site.store.telemetry, Playback(fleet.site.store, "n1")

    def tidy(after_s):
        while footage.compact(KEEP, NOON + after_s, 2):
            pass
        assert playback.frame_at(NOON + 300) is None
        return rows(fleet)

    assert tidy(3600) == {"fresh": 3, "samples": 1}
    assert tidy(2 * DAY_S) == {"minutes": 1, "samples": 1}
    power = curves(stored(fleet, "n1", Resolution.MINUTE), 0, POWER)[0, -11:]
    np.testing.assert_array_equal(power, [640, 400, *[np.nan] * 8, 400])
    assert tidy(2 * DAY_S + 3600) == {"hours": 1, "samples": 1}
    first, second = stored(fleet, "n1", Resolution.HOUR)
    assert (first[1:4], second[1:4]) == ((NOON, NOON + 80, 80), (NOON + 600, NOON + 605, 5))
    assert first.gpus[:, 0, POWER].tolist() == [580, 400, 640]
    assert playback.step(NOON, 1) == NOON + 600
    assert playback.step(NOON + 600, -1) == NOON
    assert tidy(11 * DAY_S) == {"samples": 1}
    assert tidy(31 * DAY_S) == {}


def test_old_kernel_events_go_unless_they_are_near_an_incident(make_site):
    store, message = make_site().store, KernelMessage("xid", 13, None, "Xid 13")
    times = [NOON - 700, NOON - 500, NOON + 1200, NOON + 1400, NOON + 2 * DAY_S]
    events = [
        (node, KernelEvent("boot", "kmsg", n, at, message))
        for node in ("n1", "n2")
        for n, at in enumerate(times)
    ]
    store.record(Observations(events=events), NOON)
    with store.audited([]):
        store.faults.insert([NewFault("n1", Component.GPU, NOON, NOON + 1000)], "operator")
    store.telemetry.expire_events(KEEP, NOON + 6 * DAY_S)
    kept = store.kernel_events(["n1", "n2"], 0, 10)
    assert [event.sequence for event in kept["n1"]] == [1, 2, 4]
    assert [event.sequence for event in kept["n2"]] == [4]


@pytest.mark.parametrize(("days", "kept"), [(1, 1), (30, 2)])
async def test_a_monitor_ages_telemetry_as_the_config_says(make_fleet, tmp_path, days, kept):
    keep = {"path": str(tmp_path / "team.db"), "minutes_days": days, "hours_days": days}
    fleet = make_fleet("n1", store=keep)
    for at in (NOON, NOON + 3 * DAY_S):
        await started(fleet, at).run_for(1)
        await finish(fleet)
    assert sum(rows(fleet).values()) == kept


async def test_a_first_sample_in_the_middle_of_a_tick_is_stored_like_any_other(make_fleet):
    fleet = make_fleet()
    review = fleet._review_nodes

    def hear_meanwhile(now):
        yield from review(now)
        fleet.receive(fleet._batch())

    fleet._review_nodes, fleet.now = hear_meanwhile, NOON
    await fleet.tick(NOON)
    await finish(fleet)
    [minute] = stored(fleet, "n01", Resolution.MINUTE)
    assert minute.gpus.shape[1] == 8
