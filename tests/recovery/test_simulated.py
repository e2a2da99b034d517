"""A small run of the benchmark of automation, which a wrong policy fails."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module("automation")


def test_it_drains_each_certain_fault_and_no_healthy_node_and_trips_once(bench):
    score = bench.simulate(bench.QUICK, 1000)
    assert score.passed
    assert "driver-mismatch" in score.trips[0]
    assert score.noise["xid-109"]
    assert score.drains["faulty"] >= score.planted[True] > 0
    assert score.drains["storm"] < 5
    assert score.missed == []


def test_a_policy_that_acts_on_any_fault_drains_healthy_nodes(bench):
    score = bench.simulate(bench.QUICK, 1000, "any-fault")
    assert score.drains["healthy"]
    assert not score.passed


def test_a_policy_with_no_breaker_fails(bench):
    score = bench.simulate(bench.Trial(16, 1), 1000, "no-breaker")
    assert (score.trips, score.passed) == ([], False)
