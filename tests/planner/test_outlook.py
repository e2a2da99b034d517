import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.core.goodput import best_interval_s, goodput, mean_time_to_failure_s
from gputui.planner.plan import Outage, Plan, Reliability, Stage, Tranche
from gputui.planner.projection import Projection
from gputui.planner.uncertainty import fitted_shape, kept_share
from gputui.planner.wording import against_promise

REFERENCE = [(4, 128), (10, 256), (16, 512)]
MONDAY = datetime.date(2026, 9, 7)


def plan(arrivals=REFERENCE, gpu_hours=1_500_000, **rest):
    tranches = tuple(Tranche.arriving(f"t{n}", *each) for n, each in enumerate(arrivals, 1))
    return Plan(gpu_hours=gpu_hours, tranches=tranches, start=MONDAY, **rest)


def staged(**weeks):
    stages = tuple(Stage(name, week, 16, f"{name} team") for name, week in weeks.items())
    first = plan(REFERENCE[:2])
    return first.but(tranches=(*first.tranches, Tranche(name="t3", gpus=512, stages=stages)))


def drained(gpus, since, until, **rest):
    return plan(today=since, outages=(Outage("t3", "drained", ("n",), gpus, until),), **rest)


STAGED = staged(gpus=16, network=17, optics=20, power=18, data=15, burnin=21)


@pytest.mark.parametrize(
    ("case", "exact", "week"),
    [
        (plan(), 25.152, 25),
        (plan(min_gpus=128), 24.295, 24),
        (plan(min_gpus=896), 27.723, 27),
        (plan(REFERENCE[::-1]), 25.152, 25),
        (plan([(4, 128), (10, 256), (10, 512)]), 21.723, 21),
        (plan([(4, 128), (10.5, 256), (16.5, 512)]), 25.652, 25),
        (plan([(0, 896)], 255_897.6), 2.0, 1),
        (plan(gpu_hours=15_000_000), 130.663, 130),
        (plan(gpu_hours=200_000), 13.647, 13),
        (plan([*REFERENCE, (30, 1024)]), 25.152, 25),
        (plan().with_stage("t3", "gpus", 17), 25.723, 25),
        (plan().with_stage("t1", "gpus", 6), 25.152, 25),
        (STAGED, 28.009, 28),
        (drained(32, 18, 22), 25.295, 25),
        (drained(8, 18, 20, min_gpus=896), 29.723, 29),
        (plan([(4, 128), (10, 256), (16, 256, 2.0)]), 25.152, 25),
    ],
)
def test_worked_cases(case, exact, week):
    outlook = Projection(case)
    assert (outlook.finish, outlook.finish_week) == (pytest.approx(exact, abs=5e-4), week)
    assert outlook.done_by(outlook.finish) == pytest.approx(case.gpu_hours)
    assert outlook.promised + sum(c.weeks for c in outlook.causes) == pytest.approx(outlook.finish)


@pytest.mark.parametrize(
    ("optics", "said"),
    [
        (17, "That is 4.0 days later than promised, in the same week."),
        (18, "That is 8.0 days after the promised week 25."),
    ],
)
def test_a_slip_within_the_promised_week_is_not_after_that_week(optics, said):
    assert against_promise(Projection(staged(gpus=16, optics=optics))) == said


def test_dates():
    assert plan().last_day(Projection(plan()).finish) == datetime.date(2027, 3, 2)
    assert plan().last_day(2.0) == datetime.date(2026, 9, 20)
    assert plan().last_day(1e9) is None


@pytest.mark.parametrize(("case", "short"), [(plan(min_gpus=1024), 128), (plan([]), 256)])
def test_a_run_that_can_never_start_says_what_it_lacks(case, short):
    outlook = Projection(case)
    assert (outlook.finish, outlook.band, outlook.stranded, outlook.improvements) == (
        None,
        None,
        None,
        [],
    )
    assert outlook.gpus_short == short


def test_stranded_hours_by_cause():
    assert Projection(plan(min_gpus=128)).stranded == (0, 0)
    assert Projection(plan()).stranded == (0, 129_024)
    assert Projection(plan(min_gpus=896)).stranded == (0, 516_096)
    assert Projection(STAGED).stranded == (430_080, 129_024)


def test_only_the_critical_path_would_help():
    outlook = Projection(STAGED)
    assert outlook.causes == [("t3's burn-in 35 days late (burnin team)", pytest.approx(5 * 4 / 7))]
    assert [
        (v.tranche, v.stages[0].name, round(v.gain_weeks, 3)) for v in outlook.improvements
    ] == [
        ("t3", "burnin", 0.571),
        ("t2", "gpus", 0.429),
    ]
    assert Projection(STAGED.with_stage("t3", "optics", 17)).finish == outlook.finish
    [improvement, _] = Projection(STAGED.with_stage("t3", "optics", 20.1)).improvements
    assert improvement.pulled_weeks == pytest.approx(0.9)


def test_a_stage_with_no_date_makes_its_tranche_unknown_and_not_early():
    outlook = Projection(staged(gpus=16, optics=None))
    assert (outlook.tranches[2].usable, outlook.tranches[2].binding[0].name) == (None, "optics")
    assert outlook.finish == Projection(plan(REFERENCE[:2])).finish


@pytest.mark.parametrize(("shape", "band"), [(3.0, (24.935, 25.419)), (None, (25.088, 25.224))])
def test_the_band(shape, band):
    reliability = Reliability(shape=shape)
    found = Projection(plan(assumed=reliability, measured=reliability)).band
    assert found == pytest.approx(band, abs=5e-4)


def test_with_no_failures_there_is_no_band_and_no_loss():
    never = Reliability(failures_per_node_day=0)
    outlook = Projection(plan(assumed=never, measured=never))
    assert (outlook.band, kept_share(112, never)) == ((outlook.finish,) * 2, 1)


def test_a_shape_is_fitted_only_to_counts_that_vary_more_than_chance():
    assert (fitted_shape([2, 10, 6]), fitted_shape([5, 6, 7])) == (3.6, None)


@pytest.mark.parametrize(
    ("gpus", "rate", "stall_s", "mttf_h", "interval_min", "kept"),
    [
        (896, 4.195, 224, 51.081, 151.3, 0.9483),
        (896, 4.195, 28, 51.081, 53.5, 0.9794),
        (896, 6.5, 224, 32.967, 121.5, 0.9351),
        (16_384, 6.5, 28, 1.803, 10.0, 0.8296),
    ],
)
def test_goodput(gpus, rate, stall_s, mttf_h, interval_min, kept):
    mttf_s = mean_time_to_failure_s(gpus / 8, rate / 1000)
    interval_s = best_interval_s(stall_s, mttf_s)
    assert (round(mttf_s / 3600, 3), round(interval_s / 60, 1)) == (mttf_h, interval_min)
    assert round(goodput(interval_s, stall_s, mttf_s, 600), 4) == kept


ARRIVAL = st.tuples(st.floats(0, 60), st.integers(1, 2000), st.sampled_from([0.5, 1.0, 2.2]))


@given(st.lists(ARRIVAL, max_size=8), ARRIVAL, st.integers(1, 3000), st.randoms())
def test_more_gpus_never_finish_later_and_order_does_not_matter(arrivals, extra, least, random):
    def finish(arrivals):
        return Projection(plan(arrivals, min_gpus=least)).finish or float("inf")

    assert finish(random.sample(arrivals, len(arrivals))) == pytest.approx(finish(arrivals))
    assert finish([*arrivals, extra]) <= finish(arrivals) * (1 + 1e-9)
