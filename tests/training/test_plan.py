"""The decisions, which need no torch."""

import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.training.plan import (
    FORMATS,
    Device,
    Fit,
    Footprint,
    PlanError,
    Request,
    choose_format,
    common_request,
    decide,
    search,
)

GIB = 2**30
H100 = Device("H100", (9, 0), 72 * GIB)
L40 = Device("L40", (8, 9), 40 * GIB)
A100 = Device("A100", (8, 0), 36 * GIB)
V100 = Device("V100", (7, 0), 14 * GIB)
P40 = Device("P40", (6, 1), 20 * GIB)
fleets = st.lists(st.sampled_from([H100, L40, A100, V100, P40]), min_size=1, max_size=9)


def planned(request, devices, working_bytes, resident=GIB):
    sizes = request.micro_batches()
    fits = [search(sizes, working_bytes, resident, 0, each.budget_bytes) for each in devices]
    return decide(request, devices, fits, checkpointing=False)


@given(fleets, st.integers(1, 96), st.integers(0, 13 * GIB), st.integers(1, 6 * GIB))
def test_the_plan_is_exact_and_the_largest_that_fits_every_rank(devices, share, floor, sample):
    def working_bytes(size):  # flat at first, as where one large gradient is the peak
        return max(floor, sample * size)

    request = Request(share * len(devices), len(devices))
    plan = planned(request, devices, working_bytes)
    room = min(device.budget_bytes for device in devices) - GIB
    exact = [size for size in range(1, share + 1) if share % size == 0]
    assert plan.micro_batch == max(size for size in exact if working_bytes(size) <= room)
    assert plan.micro_batch * plan.accumulation * len(devices) == request.global_batch
    batches = [batch for rank in range(len(devices)) for batch in plan.samples(1000, rank)]
    assert {len(batch) for batch in batches} == {plan.micro_batch}
    assert [n for batch in batches for n in batch] == [*range(1000, 1000 + request.global_batch)]
    reordered = planned(request, devices[::-1], working_bytes)
    assert (reordered.micro_batch, reordered.format) == (plan.micro_batch, plan.format)


@given(st.integers(1, 5000), st.integers(1, 300), st.integers(1, 4))
def test_a_batch_is_exact_or_refused_with_suggestions_that_all_work(batch, world, least):
    def sizes(batch, world):
        return Request(batch, world, min_micro_batch=least).micro_batches()

    if batch % world == 0 and batch // world >= least:
        assert all(batch % (size * world) == 0 and size >= least for size in sizes(batch, world))
        return
    with pytest.raises(PlanError) as refusal:
        sizes(batch, world)
    worlds, batches = str(refusal.value).partition("Use ")[2].split("a global batch")
    assert all(sizes(batch, int(other)) for other in re.findall(r"\d+", worlds))
    assert {bool(sizes(int(other), world)) for other in re.findall(r"\d+", batches)} == {True}


def test_the_refusal_names_both_ways_out():
    with pytest.raises(PlanError) as refusal:
        Request(24, 5).micro_batches()
    assert str(refusal.value) == (
        "A global batch of 24 cannot be split evenly over a world size of 5."
        " Use a world size of 1, 2, 3, 4, 6, 8, 12 or 24; or a global batch of 20 or 25."
    )


@given(fleets)
def test_the_weakest_device_sets_the_format(devices):
    best = {H100: "fp8", L40: "fp8", A100: "bf16", V100: "fp16", P40: "fp32"}
    chosen, _ = choose_format(Request(1, 1), devices)
    assert chosen == max((best[device] for device in devices), key=list(FORMATS).index)


def test_a_format_that_the_script_cannot_use_is_passed_over():
    assert choose_format(Request(1, 1, ("fp32", "bf16")), [H100])[0] == "bf16"
    assert choose_format(Request(1, 1, ("fp32", "bf16")), [V100])[0] == "fp32"
    with pytest.raises(PlanError, match=r"V100 on rank 1 has no tensor .* bf16\. Add 'fp16'"):
        choose_format(Request(2, 2, ("bf16",)), [H100, V100])


def test_the_plan_says_why():
    plan = planned(Request(64, 2), [H100, A100], lambda size: GIB + 3 * GIB * size, 8 * GIB)
    assert str(plan).splitlines() == [
        "Global batch 64 = world size 2 x micro-batch 8 x accumulation 4",
        "  bf16: A100 on rank 1 has no tensor cores for fp8.",
        "  Micro-batch 8: the next exact size, 16, does not fit A100 on rank 1,"
        " with a budget of 36.0 GiB (9.0 GiB fixed and 3.0 GiB a sample).",
        "  No checkpointing: the model fits without it.",
    ]


def test_the_search_counts_the_optimizers_scratch_and_tries_nothing_hopeless():
    tried = []
    fit = search([1, 2, 4, 8], lambda size: tried.append(size) or 10 * size, 50, 0, 100)
    assert (fit, tried) == (Fit(4, 50, 10), [1, 2, 4])
    assert search([1, 2], lambda size: 10 * size, 50, 51, 100).micro_batch == 0


def test_the_search_does_not_leap_to_a_distant_size():
    tried = []
    sizes = Request(97, 1).micro_batches()
    fit = search(sizes, lambda size: tried.append(size) or 10 * size, 0, 0, 100)
    assert (sizes, tried, fit) == ([1, 97], [1, 2, 4, 8], Fit(1, 0, 10))


def test_more_ranks_are_not_advised_where_the_probe_itself_has_no_room():
    with pytest.raises(PlanError, match="unsharded weights, so more ranks would not help"):
        decide(Request(2, 2, sharded=True), [H100, A100], [Fit(1, 0, 0), Fit(0)], False)


def test_sharding_divides_the_state_and_ddp_adds_its_buckets():
    footprint = Footprint(800, 800, 1600, optimizer_scratch=800, gathered=100)
    requests = [Request(8, 1), Request(8, 8), Request(8, 8, sharded=True)]
    assert [footprint.resident(request) for request in requests] == [3200, 4000, 600]
    assert [footprint.scratch(request) for request in requests] == [800, 800, 100]


def test_ranks_that_ask_for_different_things_are_named():
    with pytest.raises(PlanError, match="global_batch is 6 on rank 0 but 9 on rank 2"):
        common_request([Request(6, 3), Request(6, 3), Request(9, 3)])


def test_importing_the_package_loads_nothing_else():
    script = (
        "import sys, gputui; a = {*sys.modules}; import gputui.training; print(*{*sys.modules} - a)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"gputui.training"]


def _amd(architecture):
    return Device(architecture, (9, 0), 100 * GIB, architecture)


@pytest.mark.parametrize(
    ("architectures", "number_format", "e4m3"),
    [
        (["gfx942"], "fp8", "float8_e4m3fnuz"),
        (["gfx950"], "fp8", "float8_e4m3fn"),
        (["gfx90a"], "bf16", None),
        (["gfx906"], "fp32", None),
        (["gfx942", "gfx90a"], "bf16", None),
        (["gfx942", "gfx950"], "bf16", None),
    ],
)
def test_on_rocm_the_architecture_decides_the_format(architectures, number_format, e4m3):
    devices = [_amd(each) for each in architectures]
    plan = decide(Request(8, len(devices)), devices, [Fit(4, 1, 1)] * len(devices), False)
    assert (plan.format, plan.fp8_types and plan.fp8_types[0]) == (number_format, e4m3)
    assert ("fnuz" in str(plan)) == (architectures == ["gfx942"])
