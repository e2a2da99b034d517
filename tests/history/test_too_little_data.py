import time

import pytest

from gputui.core.history_records import NewFault, ServicePeriod
from gputui.core.model import Component
from gputui.core.plan_records import Failures, PlanRecord
from gputui.history.analysis import review
from gputui.history.groups import groups
from gputui.history.wording import statements
from gputui.planner.measures import enough_failures
from tests.support.histories import fault, selection, stay, store


def fleet(days, nodes=range(40), since=0, batch=None):
    return [
        stay(f"s{n}", f"n{n}", since, days, batch=batch or f"b{n % 2}", rack=f"r{n % 8 // 2}")
        for n in nodes
    ]


def said(found):
    return " ".join(each.sentence for each in statements(review(found)))


def test_a_new_install_gives_counts_and_says_what_is_needed(make_site, invoke):
    site, began = make_site(), time.time() - 300
    store(
        site,
        [NewFault("n1", Component.GPU, began + 5, began + 60)],
        [ServicePeriod(f"s{n}", f"n{n}", began, batch="b", rack="r") for n in range(3)],
    )
    history = ("history", "--db", site.database_path)
    text = " ".join(invoke(*history).out.split())
    assert "They need at least 7 days and 30 node-days of service; so far there are 5" in text
    assert "incidents per 1,000" not in text
    assert "Half of the faults" not in text
    found = invoke(*history, "--json").json
    assert (found["total"], found["incident_rate"], found["repairs"]) == (1, None, None)
    assert found["groups"] == [{"key": "gpu", "failures": 1, "trend": None, "rate": None}]
    assert (found["by_age"], found["not_enough_data"]["period_days_needed"]) == ([], 7)
    assert invoke(*history, "--csv").out.splitlines()[1].endswith(",,,")


@pytest.mark.parametrize(("days", "cause"), [(0.1, "no-evidence"), (7, "batch")])
def test_a_large_fleet_needs_a_week_though_it_has_the_node_days(days, cause):
    faults = [fault(f"n{n}", 0.01) for n in range(0, 80, 2)]
    found = review(selection(faults, fleet(days, range(1000))))
    assert (found.blame.cause, found.incident_rate is None) == (cause, days < 7)


def test_a_batch_that_came_today_is_neither_rated_nor_blamed():
    stays = fleet(100) + fleet(100, range(40, 240), since=99.5, batch="new")
    found = selection([fault(f"n{n}", 99.6) for n in range(40, 60)], stays)
    assert review(found).blame.cause == "no-evidence"
    assert groups(found, "batch")[0][:3] == ("new", 20, None)
    assert "not enough data yet to compare batch new" in said(found)


@pytest.mark.parametrize(
    ("days", "incidents", "trend"), [(27, 20, None), (100, 9, None), (28, 10, "steady")]
)
def test_steady_needs_weeks_and_incidents(days, incidents, trend):
    faults = [fault(f"n{n}", days * n / incidents) for n in range(incidents)]
    assert groups(selection(faults, fleet(days)), "component")[0].trend == trend


def test_an_age_that_was_only_just_reached_has_no_rate():
    found = review(selection([fault("n1", 30.005)], fleet(30.01)))
    assert [band.from_days for band in found.by_age] == [0]


def test_the_planner_takes_no_rate_from_a_large_fleets_first_day():
    assert enough_failures(PlanRecord(failures=Failures(40, 4000, [], None))) is None
    assert enough_failures(PlanRecord(failures=Failures(40, 4000, [40], None)))
