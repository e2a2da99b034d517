"""The checks on MI300X nodes, alone and beside H100s. Torch's answers are made up."""

import os
import uuid
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from gputui.burnin.preflight import obstacle, read_probe
from gputui.burnin.readiness import Answers, _note, problems
from gputui.burnin.suites import load_suite, single_check
from gputui.burnin.vendor_groups import vendor_groups
from gputui.checks import coldstart, inventory, known_loss, memory, nccl, pcie, stress
from gputui.checks.workloads import common
from gputui.checks.workloads.probe import device_id
from gputui.core.check_results import Execution, GpuLoad, Hardware
from gputui.core.config import CheckSettings, Config
from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.monitoring.tools_check import _software
from tests.burnin.test_readiness import node as h100_node
from tests.support.amd import BUSES
from tests.support.labs import ScriptedLab
from tests.support.needs import SAMPLES, need_path

MODEL = "AMD Instinct MI300X"
#: Each of HIP's devices' GPU, as on the real node of kfd-mi210.txt.
HIP_ORDER = (3, 2, 0, 1, 7, 6, 4, 5)
CPX_ORDER = tuple(gpu for gpu in HIP_ORDER for _ in range(8))
SHARED = Config(checks=CheckSettings(shared_dir="/shared"))


def properties(gpu, has=("pci", "uuid")):
    """As ROCm's torch gives them."""
    known = {
        "pci": {"pci_domain_id": 0, "pci_bus_id": BUSES[gpu], "pci_device_id": 0},
        "uuid": {"uuid": uuid.UUID(bytes=f"{0xC0FFEE00 + gpu:016x}".encode())},
    }
    return SimpleNamespace(**{name: value for key in has for name, value in known[key].items()})


def probed(order=HIP_ORDER, has=("pci", "uuid"), gpus=8, **record):
    mode = "CPX/NPS4" if len(order) > 8 else "SPX/NPS1"
    identities = tuple(
        GpuIdentity(
            uuid=f"GPU-{0xC0FFEE00 + gpu:016x}",
            pci=f"0000:{bus:02x}:00.0",
            model=MODEL,
            vendor="amd",
            partitioned=len(order) > 8,
            partition_mode=mode,
        )
        for gpu, bus in enumerate(BUSES[:gpus])
    )
    health = (GpuHealth("ok", gpu_links_up=7),) * gpus
    hardware = Hardware("ok", "6.10.5", identities, health, gpus_on_bus=gpus, vendor="amd")
    record = {
        "torch": "2.13.0+rocm7.1",
        "torch_runtime": "ROCm",
        "cuda_devices": ["AMD Radeon Graphics"] * len(order),
        "device_ids": [device_id(properties(gpu, has), on_rocm=True) for gpu in order],
    } | record
    return Execution(ended="exited", status=0, records=[record], hardware=hardware)


def mi300x(*arguments, **options):
    return read_probe(probed(*arguments, **options))


async def judged(check, probe, answer, **settings):
    def execution(node, call):
        load = (GpuLoad(throttled_share=0),) * 8
        return Execution(ended="exited", status=0, records=answer(call), load=load)

    [result] = await ScriptedLab(["n1"], execution, probe=probe).judge(check, **settings)
    return result


def blamed(result):
    return [(fault.component, fault.gpu) for fault in result.faults]


def stress_records(devices, tflops, bad=None, **changes):
    healthy = {"tflops": tflops, "products": 9, "wrong_products": 0, "nonfinite_products": 0}
    healthy |= {"digest": "", "platform": ""}
    return lambda call: [
        {"gpu": d} | healthy | (changes if d == bad else {}) for d in range(devices)
    ]


@pytest.mark.parametrize("has", [("pci",), ("uuid",)])
@pytest.mark.parametrize("order", [HIP_ORDER, HIP_ORDER[::-1]], ids=["as kfd", "reordered"])
async def test_a_slow_device_is_blamed_on_its_own_gpu(order, has):
    probe = mi300x(order, has)
    result = await judged(stress.CHECK, probe, stress_records(8, 560))
    assert (result.verdict, result.device, bool(result.floors)) == ("pass", MODEL, True)
    slow = [each | {"tflops": 200 if each["gpu"] == 0 else 560} for each in stress_records(8, 0)(0)]
    result = await judged(stress.CHECK, probe, lambda call: slow)
    assert blamed(result) == [("gpu", order[0])]
    assert result.summary.startswith(f"GPU {order[0]}: 200 TFLOP/s")
    assert result.gpu_metrics[order[0]]["tflops"] == 200


async def test_a_partition_has_no_floor_and_blames_the_gpu_that_it_is_part_of():
    probe = mi300x(CPX_ORDER)
    healthy = await judged(stress.CHECK, probe, stress_records(64, 70))
    assert (healthy.verdict, healthy.device) == ("pass", f"{MODEL} CPX/NPS4")
    assert "(worst of 8 GPUs); no floor" in healthy.summary
    result = await judged(stress.CHECK, probe, stress_records(64, 70, bad=35, wrong_products=1))
    assert (blamed(result), list(result.gpu_metrics)) == ([("gpu", 7)], list(range(8)))
    assert result.gpu_metrics[7]["wrong_products"] == 1


async def test_partitions_that_compete_for_memory_do_not_fail_their_gpu():
    sizes = {"tested_bytes": 10**10, "total_bytes": 10**10, "wrong_words": 0}
    records = [{"gpu": d, "copy_gbs": 300 if d == 5 else 900} | sizes for d in range(64)]
    assert (await judged(memory.CHECK, mi300x(CPX_ORDER), lambda call: records)).verdict == "pass"


async def test_coldstart_and_known_loss_blame_the_right_gpu_and_link():
    copies = [{"gpu": d, "gbs": 20, "intact": d != 0} for d in range(8)]
    record = {"read_gbs": 5, "intact": True, "copies": copies}
    assert blamed(await judged(coldstart.CHECK, mi300x(), lambda _: [record])) == [("pcie", 3)]

    good = [4 * 0.9**step for step in range(40)]

    def curves(bad_alone):
        def answer(call):
            bad = bad_alone if call.key == "alone" else 0
            own = [{"gpu": d, "losses": [1] * 40 if d == bad else good} for d in range(8)]
            return [{"reference": True, "losses": good}, *own]

        return answer

    assert blamed(await judged(known_loss.CHECK, mi300x(), curves(4))) == [("gpu", 7)]
    assert blamed(await judged(known_loss.CHECK, mi300x(), curves(None))) == [("xgmi", None)]


@pytest.mark.parametrize(("ranks", "healthy_gbs"), [(8, 304), (4, 130), (2, 44)])
async def test_an_all_reduce_has_a_floor_for_the_links_that_its_ranks_use(ranks, healthy_gbs):
    def at(gbs):
        return lambda call: [{"rank": r, "busbw_gbs": gbs, "wrong": 0} for r in range(ranks)]

    healthy = await judged(nccl.CHECK, mi300x(), at(healthy_gbs), ranks=ranks)
    assert (healthy.verdict, list(healthy.floors)) == ("pass", ["xgmi_busbw_gbs"])
    slow = await judged(nccl.CHECK, mi300x(), at(healthy_gbs / 2), ranks=ranks)
    assert blamed(slow) == [("xgmi", None)]


@pytest.mark.parametrize(
    ("probe", "words"),
    [
        (mi300x(HIP_ORDER[:4]), "amdgpu shows 8 GPUs, and torch 2.13.0+rocm7.1 can use 4"),
        (mi300x(CPX_ORDER[:16]), "can use 2"),
        (mi300x((), torch_runtime="CUDA"), "use a build for ROCm"),
        (mi300x(has=()), "does not say which GPU each device is"),
        (mi300x(gpus=7), "none of the node's GPUs: hide it with HIP_VISIBLE_DEVICES"),
        (
            replace(mi300x(), hardware=Hardware("denied", gpus_on_bus=8), device_gpus=()),
            "the driver's state is denied",
        ),
    ],
)
def test_gpus_that_cannot_all_be_tested_or_named_are_not_tested(probe, words):
    cause = obstacle(stress.CHECK, probe, 0)
    assert (cause.verdict, words in str(cause)) == ("incomplete", True), cause


async def test_amds_own_rccl_tests_output_passes():
    output = need_path(SAMPLES / "amd" / "rccl-all-reduce-mi350x.txt").read_text()
    models, programs = ("AMD Instinct MI350X",) * 8, frozenset({"all_reduce_perf"})
    probe = replace(mi300x(), cuda_devices=models, programs=programs)
    ran = Execution(ended="exited", status=0, output=output)
    [result] = await ScriptedLab(["n1"], lambda *_: ran, probe=probe).judge(nccl.CHECK)
    assert (result.verdict, result.metrics) == ("pass", {"xgmi_busbw_gbs": 367.51})
    assert "(rccl-tests)" in result.summary


async def test_pcie_blames_a_narrow_link_and_its_slow_device_as_one_gpu():
    probe = mi300x()
    gpus = tuple(replace(gpu, max_pcie_gen=5, max_pcie_width=16) for gpu in probe.hardware.gpus)
    health = tuple(GpuHealth("ok", pcie_width=8 if gpu == 3 else 16) for gpu in range(8))
    rates = [27 if gpu == 3 else 54 for gpu in HIP_ORDER]
    ran = Execution(
        ended="exited",
        status=0,
        records=[
            {"gpu": d, "to_gpu_gbs": gbs, "from_gpu_gbs": gbs, "copies": 9, "wrong_copies": 0}
            for d, gbs in enumerate(rates)
        ],
        load=(GpuLoad(max_pcie_gen=5),) * 8,
        hardware=replace(probe.hardware, gpus=gpus, health=health),
    )
    [result] = await ScriptedLab(["n1"], lambda *_: ran, probe=probe).judge(pcie.CHECK)
    assert blamed(result) == [("pcie", 3)]


async def test_inventory_names_xgmi_and_the_amd_driver():
    lab = ScriptedLab(["n1", "n2", "n3", "n4"], None, probe=mi300x())
    good = lab.probes["n1"].hardware
    short = (GpuHealth("ok", gpu_links_up=6), *good.health[1:])
    lab.probes["n3"] = replace(mi300x(), hardware=replace(good, health=short))
    lab.probes["n4"] = replace(mi300x(), hardware=Hardware("not-loaded", vendor="amd"))
    first, _, third, fourth = await lab.judge(inventory.CHECK)
    assert (first.verdict, blamed(third)) == ("pass", [("xgmi", 0)])
    assert "xgmi_links" in {each.metric for each in first.thresholds}
    assert fourth.summary == "the AMD kernel module is not loaded"


def test_a_node_that_lost_all_its_gpus_stays_with_the_largest_group():
    bare = replace(h100_node(), hardware=Hardware())
    probes = {"a1": mi300x(), "h": h100_node(), "a2": mi300x(), "bare": bare}
    # A fifth node did not answer, and may be of either vendor.
    assert vendor_groups(probes, probes, 5) == [(["a1", "a2", "bare"], 4), (["h"], 2)]


def test_the_preflight_of_a_mixed_run_has_only_notes():
    answers = Answers({"a": mi300x(), "h1": h100_node(), "h2": h100_node()})
    found = problems(load_suite("acceptance", SHARED), answers, SHARED)
    assert {(each.nodes, each.stops) for each in found} == {(("a",), False)}
    assert [each.cause.split(":")[0].split(",")[0] for each in found] == [
        "it does not apply to AMD GPUs",
        "its network is not tested",
        "rccl-tests (all_reduce_perf) is not on the checks' PATH",
    ]
    [alone] = problems(single_check("dcgm", {}, SHARED), answers, SHARED)
    assert (alone.nodes, alone.stops) == (("a",), True)


@pytest.mark.parametrize(("runtime", "stops"), [("ROCm", False), ("CUDA", True)])
def test_a_busy_node_needs_a_torch_for_its_own_vendor(runtime, stops):
    answers = Answers()
    _note(answers, "a", probed((), torch_runtime=runtime), in_use=True)
    assert bool(problems(single_check("stress", {}, SHARED), answers, SHARED)) == stops


def test_doctor_asks_for_rocm_and_not_for_dcgm():
    def steps(probe):
        return {step.link: " ".join(map(str, step[1:])) for step in _software(probe, Config())}

    assert "with 8 GPUs" in steps(mi300x(CPX_ORDER))["torch"]
    assert steps(mi300x())["dcgmi"].startswith("ok not needed")
    assert "A build for ROCm" in steps(mi300x((), torch_runtime="CUDA"))["torch"]
    assert "/dev/kfd" in steps(mi300x(()))["torch"]


def test_a_workload_names_a_device_by_its_gpu_and_lends_it_by_hips_list(monkeypatch):
    environment = {"GPUTUI_DEVICE_GPUS": "3,0", "HIP_VISIBLE_DEVICES": "6,4"}
    monkeypatch.setattr(os, "environ", environment | {"CUDA_VISIBLE_DEVICES": "0,1"})
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert [common.name_of(torch.device("cuda", i)) for i in (0, 1)] == ["GPU 3", "GPU 0"]
    assert common.showing_only([1]) == {"HIP_VISIBLE_DEVICES": "4", "CUDA_VISIBLE_DEVICES": "4"}
