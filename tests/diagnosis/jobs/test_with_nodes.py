"""A job is judged with its nodes, and one with no hook by what its GPUs do."""

import zlib

import pytest

from gputui.core.model import Job, SchedulerNode
from gputui.core.telemetry import GpuLoader, Loaders, Process, Ras, RasAnswer
from gputui.diagnosis.jobs import drain_advice
from gputui.monitoring import fleet_status
from gputui.monitoring.alerts import payloads
from gputui.monitoring.alerts.model import Message
from gputui.monitoring.alerts.scanner import AlertScanner
from gputui.monitoring.writers.job_records import jobs_hit
from gputui.node.wire import ThrottleReason
from gputui.ui.jobs.lines import sign
from tests.support.ras import ras_json
from tests.support.scripted import IDLE
from tests.support.timed import job, run_jobs

NODES = ("n01", "n02")
SPINNING = {"util_pct": 100, "power_w": 125, "memory_util_pct": 0, "temperature_c": 40}


@pytest.fixture
def fleet(make_fleet):
    return make_fleet("n[01-05]")


def schedule(fleet, nodes=NODES, job_id="77", **values):
    listed = Job(job_id, "ada", "train", "running", tuple(nodes))
    for name in set(nodes) & fleet.by_name.keys():
        fleet.by_name[name].jobs += (listed,)
        fleet[name].read(**{"memory_util_pct": 30} | values)


async def report_after(fleet, seconds):
    await fleet.run_for(seconds)
    [report] = fleet.jobs.reports
    return report


def suspects(report):
    return [(each.node, each.gpu, each.finding.rule) for each in report.suspects]


def throttle(node, gpu):
    node.read(gpu, holdback=ThrottleReason.THERMAL, temperature_c=90, clock_mhz=810)


async def test_a_healthy_job_has_no_suspect_and_a_green_tick(fleet):
    schedule(fleet)
    fleet["n03"].set_health(0, state="lost")
    fleet["n01"].set_health(0, remap_pending=True)  # it neither slows the job nor asks for a drain
    report = await report_after(fleet, 32)
    assert (report.verdict.bound, report.suspects, sign(report)[1]) == ("compute", (), "ok")


async def test_every_suspect_is_listed_and_the_gravest_leads(fleet):
    schedule(fleet)
    throttle(fleet["n01"], 2)
    fleet["n02"].set_health(3, state="lost")
    report = await report_after(fleet, 5)
    assert (report.verdict.bound, report.verdict.remedy) == ("node-fault", "reboot")
    assert suspects(report) == [("n02", 3, "gpu-lost"), ("n01", 2, "thermal-slowdown")]
    assert report.verdict.action == "Drain n[01-02], then `gputui requeue` the job."
    assert (report.place_to_look, drain_advice.drain_doubt(report)) == (("n02", 3), "")


async def test_a_slow_clock_costs_the_job_its_share(fleet):
    schedule(fleet)
    throttle(fleet["n01"], 2)
    report = await report_after(fleet, 5)
    assert report.verdict.lost == pytest.approx(1 - 810 / 1980)


async def test_another_jobs_gpu_is_no_suspect(fleet):
    for job_id, gpus in (("1", range(4)), ("2", range(4, 8))):
        schedule(fleet, ["n01"], job_id)
        for gpu in gpus:
            fleet["n01"].set_health(gpu, processes=(Process(gpu + 1, job=job_id),))
    throttle(fleet["n01"], 6)
    await fleet.run_for(5)
    assert {r.key.id: r.verdict.bound for r in fleet.jobs.reports} == {
        "1": "compute",
        "2": "node-fault",
    }
    [observed] = AlertScanner(fleet, fleet.now).scan(fleet.now).sightings.values()
    assert [each.id for each in observed.alert.jobs] == ["2"]


def hold(node, gpus, job_id="77"):
    for gpu in gpus:
        node.set_health(gpu, processes=(Process(gpu + 1, job=job_id),))


@pytest.mark.parametrize(
    ("held", "fault", "gpus", "blamed"),
    [
        (range(7), {"state": "lost"}, 8, True),
        (range(7), {"remap_failed": True}, 8, True),
        (range(4), {"remap_failed": True}, 4, False),
    ],
)
async def test_a_job_that_fills_its_node_holds_the_faulty_gpu_too(fleet, held, fault, gpus, blamed):
    schedule(fleet, ["n01"])
    hold(fleet["n01"], held)
    fleet["n01"].set_health(7, **fault)
    report = await report_after(fleet, 3)
    assert (report.gpus, bool(report.suspects)) == (gpus, blamed)


@pytest.mark.parametrize("fault", [{"state": "lost"}, {"remap_failed": True}])
@pytest.mark.parametrize("held", [[6], [4, 5, 6]])
async def test_a_faulty_gpu_stays_with_the_job_whose_process_it_ended(fleet, fault, held):
    for job_id, gpus in (("1", range(4)), ("2", held)):
        schedule(fleet, ["n01"], job_id)
        hold(fleet["n01"], gpus, job_id)
    await fleet.run_for(2)
    fleet["n01"].set_health(6, processes=(), **fault)
    await fleet.run_for(3)
    assert {r.key.id: (r.verdict.bound, r.gpus) for r in fleet.jobs.reports} == {
        "1": ("compute", 4),
        "2": ("node-fault", len(held)),
    }
    [observed] = AlertScanner(fleet, fleet.now).scan(fleet.now).sightings.values()
    assert [each.id for each in observed.alert.jobs] == ["2"]
    hit = jobs_hit(fleet.by_name["n01"], observed.alert.finding)
    assert [(each.id, each.on_gpu) for each in hit] == [("2", True)]


async def test_a_verdict_from_some_of_the_gpus_says_so(fleet):
    schedule(fleet)
    fleet["n02"].read(util_pct=None, memory_util_pct=None)
    report = await report_after(fleet, 3)
    assert report.verdict.summary.endswith("(seen on 8 of 16 GPUs)")
    assert sign(report)[1] == "unknown"


async def test_a_verdict_from_some_of_the_ranks_says_so(fleet):
    fleet["n01"].read(memory_util_pct=30)
    [report] = await run_jobs(fleet, {"n01": job(NODES)["n01"]}, seconds=3)
    assert report.verdict.summary.endswith("(seen on 8 of 16 ranks)")
    assert sign(report)[1] == "unknown"


async def test_one_gpu_that_spins_alone_alerts_nobody(fleet):
    schedule(fleet, ["n01"], **SPINNING)
    hold(fleet["n01"], [0])
    await fleet.run_for(2)
    fleet.now += 700
    report = await report_after(fleet, 2)
    assert (report.state, fleet.notices, sign(report)[1]) == ("running", (), "warning")


async def test_a_timed_job_keeps_its_verdict_and_culprit_and_gains_the_suspects(fleet):
    throttle(fleet["n01"], 3)
    fleet["n02"].set_health(1, remap_failed=True)
    timed = job(NODES, {3: {"collective_s": 0.02}}, collective_s=0.32)
    [report] = await run_jobs(fleet, timed, seconds=5)
    assert (report.verdict.bound, report.verdict.culprit.rank) == ("straggler", 3)
    assert suspects(report) == [("n02", 1, "remap-failed"), ("n01", 3, "thermal-slowdown")]
    assert "Drain n02 too" in report.verdict.action


@pytest.mark.parametrize("other", ["n02", "elsewhere"])
async def test_a_verdict_from_some_of_the_nodes_says_so(fleet, other):
    schedule(fleet, ["n01", other])
    fleet["n02"].reachable = False
    report = await report_after(fleet, 3)
    assert report.verdict.summary.endswith("(seen on 1 of 2 nodes)")
    assert (report.unseen_nodes, sign(report)[1]) == ((other,), "unknown")


async def test_the_node_that_costs_most_leads_and_stays_up_while_drained(fleet):
    schedule(fleet, ["n02"], "1")
    schedule(fleet, ["n03", "n04"], "2")
    for name in ("n01", "n02", "n03"):
        fleet[name].set_health(0, remap_failed=True)
    fleet.by_name["n03"].scheduled = SchedulerNode(
        name="n03", state="allocated", flags=frozenset({"drain"})
    )

    def order():
        return [node.name for node in sorted(fleet.nodes, key=fleet_status.urgency)][:3]

    await fleet.run_for(2)
    assert order() == ["n03", "n02", "n01"]
    fleet.by_name["n03"].jobs = fleet.by_name["n04"].jobs = ()
    await fleet.run_for(2)
    assert order() == ["n02", "n01", "n03"]


async def test_an_alert_names_the_job_its_owner_and_its_size(fleet):
    schedule(fleet)
    fleet["n02"].set_health(3, state="lost")
    await fleet.run_for(2)
    [observed] = AlertScanner(fleet, fleet.now).scan(fleet.now).sightings.values()
    message = Message(firing=(observed.alert,))
    for render in payloads.BY_KIND.values():
        assert "job 77 train of ada, 16 GPUs" in str(render(message, None, fleet.now))


async def test_idle_takes_30_s_says_who_and_since_when_and_alerts_nobody(fleet):
    schedule(fleet, **IDLE)
    began = fleet.now
    assert (await report_after(fleet, 25)).verdict.bound == "unattributed"
    report = await report_after(fleet, 8)
    assert (report.verdict.bound, report.idle_since) == ("idle", pytest.approx(began, abs=3))
    assert report.verdict.summary.startswith("ada holds 16 GPUs, unused for")
    assert (report.needs_action, fleet.notices) == (False, ())
    fleet["n01"].read(0, util_pct=40)
    assert (await report_after(fleet, 1)).verdict.bound != "idle"


async def test_gpus_that_all_spin_are_hung_and_never_bound_by_compute(fleet):
    schedule(fleet, **SPINNING)
    report = await report_after(fleet, 10)
    assert (report.state, report.verdict.bound) == ("running", "unattributed")
    report = await report_after(fleet, 23)
    assert (report.state, report.verdict.advises_drain) == ("hung", False)
    assert [notice.rule for notice in fleet.notices] == ["job-hung"]


@pytest.mark.parametrize(
    ("gpu", "values"),
    [
        (0, {"power_w": 600, "memory_util_pct": 40}),
        (0, IDLE),
        (None, {"gpu_link_rx_mbs": 40_000}),
        (None, {"memory_util_pct": 20}),
        (None, {"memory_util_pct": None}),
    ],
    ids=["one evaluates", "one loads or saves", "a large collective", "small kernels", "unknown"],
)
async def test_a_job_in_which_something_may_work_is_not_hung(fleet, gpu, values):
    schedule(fleet, **SPINNING)
    fleet["n01"].read(gpu, **values)
    await fleet.run_for(2)
    fleet.now += 300
    assert (await report_after(fleet, 2)).state == "running"


async def test_spinning_beside_an_idle_gpu_is_hung_in_the_end_and_names_it(fleet):
    schedule(fleet, **SPINNING)
    fleet["n02"].read(5, **IDLE)
    await fleet.run_for(2)
    fleet.now += 600
    report = await report_after(fleet, 2)
    assert report.state == "hung"
    assert "idle, so the others may wait for it: n02 GPU 5" in report.verdict.evidence


async def test_spinning_beside_a_lost_gpu_is_hung_by_that_node(fleet):
    schedule(fleet, **SPINNING)
    fleet["n02"].set_health(5, state="lost")
    fleet["n02"].read(5, **dict.fromkeys(SPINNING))
    report = await report_after(fleet, 33)
    assert (report.state, report.verdict.bound) == ("hung", "node-fault")
    assert report.hang.advises_drain


@pytest.mark.parametrize(
    ("others", "its"), [({"power_w": 420}, {"power_w": 640}), ({}, {"util_pct": 55})]
)
async def test_the_one_gpu_unlike_the_others_is_a_likely_straggler(fleet, others, its):
    schedule(fleet, **others)
    fleet["n02"].read(4, **its)
    verdict = (await report_after(fleet, 33)).verdict
    assert (verdict.bound, verdict.advises_drain) == ("straggler", False)
    assert verdict.summary.startswith("likely waits for n02 GPU 4")


@pytest.mark.parametrize(("cpu_pct", "bound"), [(95, "dataloader"), (10, "unattributed")])
async def test_underused_gpus_on_busy_hosts_are_likely_starved(fleet, cpu_pct, bound):
    schedule(fleet, util_pct=35, power_w=250)
    for name in NODES:
        fleet[name].host["cpu_pct"] = cpu_pct
    assert (await report_after(fleet, 33)).verdict.bound == bound


@pytest.mark.parametrize(
    ("util_pct", "cpu_pct", "busy_pct", "bound"),
    [
        (35, 20, 100, "dataloader"),
        (0, 20, 100, "dataloader"),
        (35, 95, 40, "dataloader"),
        (35, 20, 40, "unattributed"),
        (35, 95, 0, "unattributed"),
        (0, 95, 0, "idle"),
    ],
)
async def test_the_loaders_workers_decide_starvation(fleet, util_pct, cpu_pct, busy_pct, bound):
    schedule(fleet, ["n01"], util_pct=util_pct, power_w=250)
    fleet["n01"].host["cpu_pct"] = cpu_pct
    fleet["n01"].reports.append(Loaders(tuple(GpuLoader(gpu, 2, busy_pct) for gpu in range(8))))
    assert (await report_after(fleet, 33)).verdict.bound == bound


async def test_one_failed_reading_does_not_restart_the_watch(fleet):
    schedule(fleet, **SPINNING)
    await fleet.run_for(20)
    fleet["n01"].read(0, power_w=None)
    await fleet.run_for(1)
    fleet["n01"].read(0, **SPINNING)
    assert (await report_after(fleet, 12)).state == "hung"


EVEN = dict.fromkeys(range(8), 9)
ONE_BEHIND = ras_json(EVEN | {5: 8})


async def ask_ras(fleet, *answers):
    for gpu in range(8):
        fleet["n01"].set_health(gpu, processes=(Process(100 + gpu),))
    await fleet.run_for(1)
    fleet["n01"].reports += [Ras((RasAnswer(9, zlib.compress(answer)),)) for answer in answers]


@pytest.mark.parametrize(
    ("answers", "its", "state", "ending"),
    [
        ([ONE_BEHIND] * 2, SPINNING, "hung", "waiting for rank 5"),
        ([ONE_BEHIND] * 2, IDLE, "running", " s"),  # it may be saving
        ([ras_json(EVEN, missing={5: True})], IDLE, "hung", "waiting for rank 5"),
        ([ONE_BEHIND, ras_json(dict.fromkeys(EVEN, 12))], SPINNING, "running", "in collectives"),
        ([b"nonsense"], SPINNING, "hung", " s"),
    ],
)
async def test_ras_names_the_awaited_rank_or_shows_progress(fleet, answers, its, state, ending):
    schedule(fleet, ["n01"], **SPINNING)
    fleet["n01"].read(5, **its)
    await ask_ras(fleet, *answers)
    report = await report_after(fleet, 33)
    assert (report.state, report.verdict.advises_drain) == (state, False)
    assert report.verdict.summary.endswith(ending)
    assert any("NCCL's RAS" in line for line in report.verdict.evidence)
    assert report.place_to_look == (("n01", 5) if "rank" in ending else None)


async def test_ras_names_the_rank_that_a_timed_hang_does_not_until_it_is_withdrawn(fleet):
    stopped = job(["n01"], quiet_s=200)
    await ask_ras(fleet, ONE_BEHIND, ONE_BEHIND)
    [report] = await run_jobs(fleet, stopped)
    assert (report.verdict.culprit.rank, report.verdict.advises_drain) == (5, False)
    assert report.hang.summary.endswith("is hung, waiting for rank 5")
    await ask_ras(fleet, ras_json(dict.fromkeys(EVEN, 12)))
    assert [report.state for report in await run_jobs(fleet, stopped)] == ["running"]
    fleet["n01"].reports.append(Ras())
    [report] = await run_jobs(fleet, stopped)
    assert (report.state, report.verdict.culprit) == ("hung", None)


async def test_jobs_that_share_a_silent_node_stay_listed_as_unknown(fleet):
    for job_id, gpus in (("1", range(2)), ("2", range(2, 8))):
        schedule(fleet, ["n01"], job_id)
        for gpu in gpus:
            fleet["n01"].set_health(gpu, processes=(Process(gpu + 1, job=job_id),))
    await fleet.run_for(2)
    fleet["n01"].reachable = False
    await fleet.run_for(2)
    listed = {report.key.id: (report.state, report.gpus) for report in fleet.jobs.reports}
    assert listed == {"1": ("unknown", 2), "2": ("unknown", 6)}
