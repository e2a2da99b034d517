"""The parts add up to the whole, whatever was recorded and by however many recorders."""

import contextlib
import math
import sqlite3
import tempfile
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputui.core.text import DAY_S
from gputui.core.usage_records import Entry, Label, Observed, Use
from gputui.store.store import Store
from gputui.usage.holdings import Holder, Holding, entries_of
from gputui.usage.totals import totals

START = 1_800_000_000
#: Each node has one use throughout, so its hours are known whatever is cut or joined.
NODES = {"a": (8, Use.BUSY), "b": (4, Use.FREE), "c": (1, Use.OUT_OF_SERVICE)}


def observed(began, ended, names):
    entries = [Entry(n, Label("bo"), NODES[n][1], NODES[n][0] * (ended - began)) for n in names]
    return Observed(START + began, START + ended, {n: NODES[n][0] for n in names}, entries)


def summed(store, since, until):
    usage, period = store.usage, (START + since, START + until)
    return totals(usage.slices(*period), usage.members(), usage.labels(), *period)


recordings = st.lists(
    st.tuples(st.integers(0, 300), st.integers(1, 70), st.sets(st.sampled_from("abc"), min_size=1)),
    min_size=1,
    max_size=12,
)


@settings(max_examples=60)
@given(recordings, st.integers(-20, 200), st.integers(1, 300), st.sampled_from([0, 2, 200]))
def test_each_second_of_each_gpu_counts_once(recorded, since, length, age_days):
    """Gaps, restarts, overlapping recorders and nodes that join, against a count by the second."""
    recorded = sorted((began, began + lasts, sorted(names)) for began, lasts, names in recorded)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "db"))
        for each in recorded:
            store.usage.add([observed(*each)], START)
        for _ in range(12):
            store.usage.add([], START + age_days * DAY_S)
        found = summed(store, since, since + length)
        store.close()

    seen = {n: {s for a, b, names in recorded if n in names for s in range(a, b)} for n in NODES}
    anyone, period = set().union(*seen.values()), set(range(since, since + length))
    expected = [0.0] * len(Use)
    for name, (gpus, use) in NODES.items():
        if seconds := seen[name]:
            joined = max((s for s in anyone if s < min(seconds)), default=-math.inf)
            left = min((s for s in anyone if s > max(seconds)), default=math.inf)
            expected[use] += gpus * len(period & seconds)
            expected[Use.UNRECORDED] += gpus * sum(joined < s < left for s in period - seconds)
    assert [3600 * each for each in found.hours] == pytest.approx(expected, abs=0.01)
    for parts in (found.over_time, found.groups["node"].values()):
        assert sum(each.total for each in parts) == pytest.approx(found.hours.total)


def test_old_slices_are_joined_but_not_across_a_gap(make_site):
    store = make_site().store
    store.usage.add([observed(s, s + 10, "ab") for s in range(0, 600, 10) if s != 300], START)
    before = summed(store, 0, 600)
    for _ in range(20):
        store.usage.add([], START + 3600)
    store.usage.add([], START + 2 * DAY_S)
    edges = [(each.began_at - START, each.ended_at - START) for each in store.usage.slices(0, 2e9)]
    assert edges == [(0, 300), (310, 600)]
    assert summed(store, 0, 600).hours == pytest.approx(before.hours)
    assert summed(store, 300, 310).hours.availability is None


@pytest.mark.parametrize("damage", [b"x", "text", zlib.compress(b"short")])
def test_a_damaged_row_is_unrecorded_and_does_not_stop_the_recorder(make_site, damage):
    site = make_site()
    site.store.usage.add([observed(s, s + 10, "a") for s in (0, 10, 20)], START)
    with contextlib.closing(sqlite3.connect(site.database_path)) as db, db:
        db.execute("UPDATE usage SET entries = ? WHERE began_at = ?", [damage, START + 10])
    for _ in range(2):
        hours = summed(site.store, 0, 30).hours
        assert (hours.busy * 450, hours.unrecorded * 450) == pytest.approx((20, 10))
        site.store.usage.add([], START + 3600)


@given(st.data())
def test_a_nodes_entries_add_up_to_its_gpus(data):
    held = data.draw(st.lists(st.tuples(st.floats(0, 2), st.integers(0, 3)), max_size=3))
    holders = tuple(Holder(Label(f"u{n}"), *each) for n, each in enumerate(held))
    holding = Holding(8, holders, data.draw(st.sampled_from(list(Use)[2:])), "x", 1)
    busy_s = data.draw(st.floats(0, 1)) * holding.allocated * 60
    unread_s = data.draw(st.floats(0, 1)) * (holding.allocated * 60 - busy_s)
    entries = list(entries_of("n", holding, 60, busy_s, unread_s))
    assert sum(each.gpu_s for each in entries) == pytest.approx(8 * 60)
    assert sum(e.gpu_s for e in entries if e.use is Use.BUSY) == pytest.approx(busy_s, abs=1e-6)
