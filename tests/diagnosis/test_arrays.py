import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.diagnosis.jobs.traces import Traces
from gputui.diagnosis.peers import MIN_COHORT, band, compare
from gputui.diagnosis.window import Window
from gputui.node.wire import GpuMetric, HostMetric

readings = st.one_of(st.just(math.nan), st.integers(-50, 3000).map(float))


@given(st.lists(st.tuples(readings, st.integers(-1, 3)), min_size=1, max_size=60))
def test_medians_and_spreads_are_those_of_each_cohorts_known_values(gpus):
    values = np.array([value for value, _ in gpus], dtype=np.float32)
    peers = compare(values, np.array([cohort for _, cohort in gpus]))
    for place, (value, cohort) in enumerate(gpus):
        known = [v for v, c in gpus if c == cohort >= 0 and not math.isnan(v)]
        if len(known) < MIN_COHORT or math.isnan(value):
            assert math.isnan(peers.median[place])
        else:
            median = statistics.median(known)
            spread = 1.4826 * statistics.median(abs(v - median) for v in known)
            assert (peers.median[place], peers.sigma[place]) == pytest.approx(
                (median, spread), abs=0.01
            )


def test_the_band_leaves_out_what_is_unknown():
    history = np.array([[*range(11), math.nan], [math.nan] * 12], dtype=np.float32)
    low, high = band(history)
    assert (low[0], high[0]) == (1, 9)
    assert math.isnan(low[1])


def put(window, gpus, value):
    row = np.full(len(HostMetric) + gpus * len(GpuMetric), value, dtype=np.float32)
    window.put([0], gpus, row.tobytes(), at=1)
    window.advance(np.array([True]), 0)


def test_the_window_keeps_the_newest_ticks_in_order_and_stays_its_size():
    window = Window(1)
    for tick in range(1500):
        put(window, 2, tick)
    assert window.history([0], [1], GpuMetric.POWER_W)[:, 0].tolist() == list(range(900, 1500))


def test_the_past_survives_a_node_with_more_gpus():
    window = Window(1)
    put(window, 1, 10)
    put(window, 4, 20)
    put(window, 4, 1e30)
    history = window.history([0, 0], [0, 3], GpuMetric.POWER_W)
    np.testing.assert_array_equal(history, [[10, math.nan], [20, 20], [math.nan, math.nan]])


@pytest.mark.parametrize(("nodes", "depth"), [(1, 300), (1024, 300), (2000, 200), (16384, 100)])
def test_a_larger_fleet_keeps_fewer_of_its_newest_points(nodes, depth):
    traces = Traces(nodes)
    for point in range(400):
        traces.add(np.float32(point))
    traces.add_earlier(np.float32(-1))
    assert traces.of(nodes - 1)[:, 0].tolist() == list(range(400 - depth, 400))
