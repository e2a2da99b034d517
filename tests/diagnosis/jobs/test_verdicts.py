"""Each verdict, from ranks' reports through the real monitor."""

import itertools
import re

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gputui.cli.jobs import jobs as jobs_command
from gputui.core.check_results import CheckResult
from gputui.core.model import Job
from gputui.core.telemetry import Checkpoint, Process, RankTimings, Span
from gputui.diagnosis.jobs.ranks import reading_of
from gputui.diagnosis.jobs.step_breakdown import breakdown_of
from gputui.diagnosis.jobs.wording import holds_back
from gputui.diagnosis.node import Node
from gputui.node.rank_log import RankLog
from gputui.node.wire import ThrottleReason
from gputui.training.hook.gputui_timings.ledger import Ledger
from tests.support.timed import job, rank, run_jobs

NODES = ["n01", "n02"]
GB = 1e9


async def report_of(fleet, timed, seconds=2):
    [report] = await run_jobs(fleet, timed, seconds=seconds)
    return report


def late(rank, by_s=0.3, **its):
    return job(NODES, {rank: {"collective_s": 0.02, **its}}, collective_s=by_s + 0.02)


def throttle(node, gpu):
    node.read(gpu, holdback=ThrottleReason.THERMAL, memory_temperature_c=96, clock_mhz=1110)


@pytest.mark.parametrize(
    ("memory_util_pct", "bound"), [(30, "compute"), (85, "memory"), (None, "unattributed")]
)
async def test_a_healthy_job_blames_nothing(fleet, memory_util_pct, bound):
    for name in NODES:
        fleet[name].read(memory_util_pct=memory_util_pct)
    await fleet.run_for(1)
    jitter = {rank: {"collective_s": 0.05 + rank % 5 / 100} for rank in range(16)}
    report = await report_of(fleet, job(NODES, jitter, dataloader_s=0.02, pcie_s=0.01))
    assert (report.state, report.gpus, report.nodes) == ("running", 16, tuple(NODES))
    assert (report.verdict.bound, report.verdict.culprit) == (bound, None)
    assert (report.gpu_hours_lost_per_day, fleet.notices) == (None, ())


@pytest.mark.parametrize(
    ("memory_util", "sm", "tensor", "dram", "bound"),
    [
        (90, 92, 65, 40, "compute"),
        (20, 85, 0, 15, "compute"),
        (30, 80, 12, 72, "memory"),
        (2, 12, 0, 1, "unattributed"),
    ],
    ids=["matrices", "no tensor cores", "decoding", "spinning"],
)
async def test_gpm_outranks_the_memory_controller(fleet, memory_util, sm, tensor, dram, bound):
    for name in NODES:
        fleet[name].read(
            memory_util_pct=memory_util,
            sm_active_pct=sm,
            tensor_active_pct=tensor,
            dram_active_pct=dram,
        )
    await fleet.run_for(1)
    verdict = (await report_of(fleet, job(NODES))).verdict
    assert verdict.bound == bound
    assert (
        f"inside the GPU: cores (SMs) {sm}% busy, tensor cores {tensor}%, DRAM {dram}%"
        in verdict.evidence
    )


async def test_a_starved_job_is_told_how_many_workers_would_feed_it(fleet):
    throttle(fleet["n01"], 2)  # which costs a starved job nothing
    report = await report_of(fleet, job(NODES, dataloader_s=0.5, workers=4, cores=6), seconds=5)
    assert (report.verdict.bound, report.shares.dataloader) == ("dataloader", 0.5)
    assert report.gpu_hours_lost_per_day == 0.5 * 16 * 24
    assert report.verdict.action == (
        "Do not drain. It has 4 workers a rank; 8 would break even, and 14 would leave a margin. "
        "That takes as many cores a GPU, and it has 6."
    )


async def test_workers_are_not_advised_when_storage_is_the_limit(fleet):
    for name in NODES:
        fleet[name].host = {"cpu_pct": 20, "iowait_pct": 40}
    report = await report_of(fleet, job(NODES, dataloader_s=0.5, workers=4))
    assert "wait on storage" in report.verdict.action


async def test_pageable_copies_are_the_jobs_fault_even_beside_one_narrow_link(fleet):
    fleet["n01"].set_health(0, pcie_width=8)
    report = await report_of(fleet, job(NODES, pcie_s=0.25, pcie_bytes=GB, pageable_bytes=GB))
    assert (report.verdict.bound, report.verdict.culprit) == ("pcie", None)
    assert report.verdict.action.startswith("Do not drain. Load with pin_memory=True")
    assert "they run at 4 GB/s, 100% of it pageable" in report.verdict.evidence


@pytest.mark.parametrize("alone", [True, False])
async def test_a_narrow_link_is_the_nodes_fault(fleet, alone):
    fleet["n01"].set_health(0, pcie_width=4)
    timed = job(["n01"], per_node=1, pcie_s=0.3) if alone else late(0, pcie_s=0.3)
    verdict = (await report_of(fleet, timed)).verdict
    assert (verdict.bound, verdict.culprit.node, verdict.culprit.gpu) == ("pcie", "n01", 0)
    assert (verdict.culprit.explained_by.rule, verdict.advises_drain) == ("pcie-narrow", True)


async def test_one_ranks_checkpoint_stalls_all_and_makes_no_straggler(fleet):
    saver = {"saving_s": 20, "saves": 1, "step_s": 1, "collective_s": 0}
    saver["checkpoint"] = Checkpoint(20, 80, 10 * GB, "single")
    report = await report_of(fleet, job(NODES, {0: saver}, step_s=5 / 3, collective_s=2 / 3))
    assert (report.verdict.bound, report.step_s) == ("checkpoint", 1)
    assert (report.shares.checkpoint, report.shares.straggler) == (0.25, 0)
    facts, asynchronous, sharded, interval = report.verdict.evidence
    assert facts == "it stalls for 20 s every 80 s, writing 10 GB at 500 MB/s"
    assert asynchronous.endswith("saves up to 25%")
    assert sharded.endswith("would be 10 s if storage keeps up: saves 12%")
    assert interval.startswith("saving every 5.64 h is best")


def checkpoint_shares(stalls_s, steps_between):
    """What is read after each step and save of a rank whose steps take 0.1 s."""
    ledger, log, now = Ledger(), None, 0.0
    ledger.step(now)
    for stall_s, steps in zip(stalls_s, steps_between, strict=False):
        for step in range(steps + 1):
            if step < steps:
                ledger.step(now := now + 0.1)
            else:
                ledger.begin(now, "checkpoint")
                ledger.end(now := now + stall_s)
            line = ledger.report()
            log = log or RankLog(line)
            log.add(line)
            if saved := line.get("checkpoint"):
                told = rank(recent=Span(*log.recent), checkpoint=Checkpoint(**saved))
                yield breakdown_of([reading_of(told, Node("n", 0), 0)]).shares.checkpoint


@pytest.mark.parametrize(("stall_s", "steps"), [(1, 21), (3, 70), (5, 70), (8, 40), (20, 600)])
def test_regular_saves_have_their_share_from_the_first_and_wherever_the_span_begins(stall_s, steps):
    shares = list(checkpoint_shares([stall_s] * 12, itertools.repeat(steps)))
    assert shares == pytest.approx([stall_s / (stall_s + steps / 10)] * len(shares), abs=0.001)


def test_saves_at_uneven_intervals_are_summed():
    *_, share = checkpoint_shares([0.5] * 40, itertools.cycle([35, 5]))
    assert share == pytest.approx(0.2, abs=0.02)


async def test_one_save_is_given_no_interval(fleet):
    saved = Checkpoint(20, 80, is_first=True)
    verdict = (await report_of(fleet, job(NODES, checkpoint=saved))).verdict
    assert verdict.evidence[0] == "its only save so far stalled it for 20 s"
    assert not re.search("every|less often", " ".join([*verdict.evidence, verdict.action]))


@pytest.mark.parametrize("waiting_s", [0.1, 0.6])
async def test_a_small_cause_does_not_hide_a_long_wait_in_collectives(fleet, waiting_s):
    verdict = (
        await report_of(fleet, job(NODES, dataloader_s=0.11, collective_s=waiting_s))
    ).verdict
    told = "besides, it waits in collectives 60% of the time" in verdict.evidence
    assert (verdict.bound, told) == ("dataloader", waiting_s == 0.6)


@pytest.mark.parametrize("caught_up", [True, False])
async def test_a_rank_that_is_on_time_again_is_not_passed_off_as_ever_late(fleet, caught_up):
    newest = {"latest": Span(3, 3, collective_s=0.96)} if caught_up else {}
    verdict = (await report_of(fleet, late(13, **newest))).verdict
    assert ("may have paused once" in " ".join(verdict.evidence)) == caught_up


async def test_a_checkpoint_that_has_left_only_the_savers_span_makes_no_straggler(fleet):
    saver = {"step_s": 1, "collective_s": 0, "checkpoint": Checkpoint(20, 3600)}
    report = await report_of(fleet, job(NODES, {0: saver}, step_s=5 / 3, collective_s=2 / 3))
    assert report.verdict.lost is None


@pytest.mark.parametrize(("hot_gpu", "drain"), [(5, True), (4, False), (None, False)])
async def test_a_straggler_is_drained_only_if_its_own_gpu_explains_it(fleet, hot_gpu, drain):
    if hot_gpu is not None:
        throttle(fleet["n02"], hot_gpu)
    report = await report_of(fleet, late(13), seconds=5)
    verdict, culprit = report.verdict, report.verdict.culprit
    assert (verdict.bound, culprit.rank, culprit.node, culprit.gpu) == ("straggler", 13, "n02", 5)
    assert (verdict.lost, verdict.advises_drain) == (pytest.approx(0.3), drain)
    said = {5: "Slows job 4711 pretrain by 30%.", 4: "Job 4711 pretrain (ada, 16 GPUs) runs on it."}
    assert holds_back([report], "n02") == said.get(hot_gpu, "")


async def test_one_slow_loader_is_named_as_that_and_no_fault_excuses_it(fleet):
    throttle(fleet["n01"], 3)
    verdict = (await report_of(fleet, late(3, dataloader_s=0.3), seconds=5)).verdict
    assert verdict.summary == "waits 30% of the time for the slow loader of rank 3 on n01 GPU 3"
    assert not verdict.advises_drain


async def test_slow_loaders_on_several_nodes_are_the_dataloader(fleet):
    slow = {"dataloader_s": 0.3, "collective_s": 0}
    verdict = (await report_of(fleet, job(NODES, {1: slow, 9: slow}, collective_s=0.3))).verdict
    assert (verdict.bound, verdict.lost) == ("dataloader", pytest.approx(0.3))


async def test_waiting_with_nobody_late_is_unattributed(fleet):
    verdict = (await report_of(fleet, job(NODES, collective_s=0.5))).verdict
    assert (verdict.bound, verdict.lost, verdict.advises_drain) == ("unattributed", 0.5, False)


async def test_what_a_stack_does_not_measure_is_unknown(fleet):
    report = await report_of(fleet, job(NODES, dataloader_s=0.2, pcie_s=None, collective_s=None))
    assert (report.shares.pcie, report.shares.collective, report.shares.straggler) == (None,) * 3
    assert report.shares.compute == pytest.approx(0.8)


async def test_a_job_without_timings_shows_its_counters_and_how_to_get_the_rest(fleet):
    fleet.by_name["n01"].jobs = (Job("9", "bo", "tune", "running", ("n01",)),)
    fleet["n01"].read(util_pct=40, memory_util_pct=10)
    fleet["n01"].host = {"cpu_pct": 99}
    fleet["n02"].set_health(1, processes=(Process(77, name="python", user="cy"),))
    await fleet.run_for(2)
    listed, stray = fleet.jobs.reports
    assert (listed.key, listed.gpus, listed.shares) == (("9", "tune", "bo"), 8, None)
    assert listed.verdict.summary == "no timings; its GPUs are idle 60% of the time"
    assert "host CPUs 99% busy" in listed.verdict.evidence[1]
    assert "gputui run" in listed.verdict.action
    assert (stray.key, stray.gpus) == (("", "python", "cy"), 1)


amounts = st.floats(0, 1e6)
spans = st.builds(Span, st.floats(1e-4, 1e6), st.integers(1, 99), *[st.none() | amounts] * 7)
saves = st.none() | st.builds(Checkpoint, amounts, amounts)


@given(st.lists(st.tuples(spans, saves), min_size=1, max_size=5))
def test_shares_add_up_whatever_ranks_say(said):
    told = [
        RankTimings("f", "", "j", "u", rank, "running", 9, 0, 9, span, span, save)
        for rank, (span, save) in enumerate(said)
    ]
    if anatomy := breakdown_of([reading_of(each, Node("n", 0), 0) for each in told]):
        shares = [share for share in msgspec.structs.astuple(anatomy.shares) if share is not None]
        assert sum(shares) == pytest.approx(1)
        assert min(shares) >= 0


async def test_a_busy_job_is_placed_on_its_nodes_measured_roofline(fleet):
    metrics = {"peak_tflops": 600, "bandwidth_gbs": 3000}
    with fleet.site.store._sql.writing() as db:
        result = CheckResult(node="n02", verdict="pass", summary="", metrics=metrics)
        row = (0, "roofline", "n02", "roofline", "pass", 1, msgspec.json.encode(result).decode())
        db.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    for name in NODES:
        fleet[name].read(memory_util_pct=80)
    await run_jobs(fleet, job(NODES))
    await fleet.settle_jobs(fleet.now)
    assert fleet.jobs.reports[0].verdict.evidence[1] == (
        "on n02's measured roofline: about 2,400 of 3,000 GB/s, "
        "left of the ridge at 200 FLOP/byte (600 TFLOP/s)"
    )


@pytest.mark.parametrize(
    "timed",
    [
        job(NODES, {3: {"step_s": 1.4}}),
        job(NODES, {3: {"step_s": 120}}, collective_s=0.15),
    ],
    ids=["nobody waits", "its clock jumped"],
)
async def test_a_slow_rank_that_holds_nobody_back_is_no_straggler(fleet, timed):
    throttle(fleet["n01"], 3)
    report = await report_of(fleet, timed, seconds=5)
    assert (report.verdict.culprit, report.shares.straggler, report.step_s) == (None, 0, 1)


async def test_late_loaders_do_not_hide_a_throttled_rank_that_is_later_still(fleet):
    throttle(fleet["n02"], 5)
    loading = {"dataloader_s": 0.15, "collective_s": 0.35}
    but = {1: loading, 9: loading, 13: {"collective_s": 0}}
    verdict = (await report_of(fleet, job(NODES, but, collective_s=0.5), seconds=5)).verdict
    assert (verdict.bound, verdict.culprit.rank, verdict.advises_drain) == ("straggler", 13, True)


async def test_a_rank_on_an_unknown_gpu_is_not_drained_for_one_gpus_fault(fleet):
    throttle(fleet["n02"], 0)
    verdict = (await report_of(fleet, late(13, gpu=None), seconds=5)).verdict
    assert (verdict.culprit.rank, verdict.advises_drain) == (13, False)
    assert verdict.evidence[1].startswith("its GPU is not known")


async def test_a_rank_may_name_its_gpu_by_pci_address(fleet):
    throttle(fleet["n02"], 0)
    verdict = (await report_of(fleet, late(13, gpu="0000:10:00.0"), seconds=5)).verdict
    assert (verdict.culprit.rank, verdict.advises_drain) == (13, True)


async def test_a_job_whose_only_gpu_throttles_is_not_told_that_all_is_well(fleet):
    throttle(fleet["n01"], 0)
    verdict = (await report_of(fleet, job(["n01"], per_node=1), seconds=5)).verdict
    assert verdict.action.startswith("See the findings of n01")


@pytest.mark.parametrize(("window", "warned"), [("5", True), ("40", False)])
async def test_a_short_look_does_not_clear_a_stragglers_node(fleet, monkeypatch, window, warned):
    await report_of(fleet, late(13))
    monkeypatch.setattr("gputui.cli.jobs.watched", lambda options, window_s: fleet)
    ran = CliRunner().invoke(jobs_command, ["--window", window])
    assert "nothing in n02's telemetry explains it" in ran.stdout
    assert ("use --window 40" in ran.stderr) == warned
