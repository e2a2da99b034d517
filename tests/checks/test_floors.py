"""The datasheet, and what a check says of hardware that it has no floor for."""

import pytest

from gputui.burnin.check import Probe
from gputui.checks import memory, roofline, serving, stress
from gputui.core.check_results import Execution, GpuLoad
from gputui.core.datasheet import datasheet_of
from tests.support import real_nodes
from tests.support.labs import ScriptedLab

H100 = "NVIDIA H100 80GB HBM3"
every_check = pytest.mark.parametrize("module", [stress, memory, roofline, serving])


async def judged(module, model, tflops, gbs):
    record = {
        "gpu": 0,
        "tflops": tflops,
        "products": 9,
        "digest": "",
        "platform": "",
        **dict.fromkeys(("wrong_products", "nonfinite_products", "wrong_words", "decode_error"), 0),
        **dict.fromkeys(("tested_bytes", "total_bytes", "cache_limit_bytes"), 10**10),
        **dict.fromkeys(
            ("prefill_tokens_per_s", "decode_tokens_per_s", "cache_bytes_per_token"), 9
        ),
        "copy_gbs": gbs,
        "decode_gbs": gbs,
        "prefill_tflops": tflops,
        "points": [[1, gbs / 1000], [5000, tflops]],
    }
    ran = Execution(ended="exited", status=0, records=[record], load=(GpuLoad(throttled_share=0),))
    probe = Probe(torch="2.13.0", cuda_devices=(model,) if model else ())
    [result] = await ScriptedLab(["n1"], lambda *_: ran, probe=probe).judge(module.CHECK)
    return result


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA GH200 480GB", "GH200 96 GB"),
        ("NVIDIA GH200 144G HBM3e", "GH200 144 GB"),
        ("NVIDIA H200", "H200 SXM"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA H800 PCIe", "H800 PCIe"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA GB300", "GB300"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA L40", "L40"),
        ("Tesla V100-SXM2-32GB", "V100 SXM2"),
        ("NVIDIA B300 SXM6 AC MIG 1g.34gb", None),
        ("NVIDIA A10-4Q", None),
        ("NVIDIA RTX A4000", None),
        ("AMD Instinct MI300X VF", "MI300X"),
        ("AMD Instinct MI250X/MI250", "MI250"),
        ("AMD Instinct MI250X", "MI250X"),
        ("AMD Instinct MI300A", None),
    ],
)
def test_names_that_are_alike_are_told_apart(model, name):
    assert getattr(datasheet_of(model), "name", None) == name


def test_every_captured_node_has_a_datasheet(hardware):
    for capture in real_nodes.expected():
        real_nodes.stand_behind(hardware, capture)
        model = (hardware.folder / "0.name").read_text()
        assert datasheet_of(model).name.split()[0] in model


@every_check
@pytest.mark.parametrize(
    ("model", "tflops", "gbs"), [("Tesla T4", 22, 240), ("NVIDIA GB200", 1500, 6500)]
)
async def test_healthy_figures_pass_and_a_tenth_of_them_fails(module, model, tflops, gbs):
    healthy = await judged(module, model, tflops, gbs)
    assert (healthy.verdict, "no floor" in healthy.summary) == ("pass", False)
    assert healthy.floors
    assert all(healthy.metrics[metric] > floor for metric, floor in healthy.floors.items())
    assert (await judged(module, model, tflops / 10, gbs / 10)).verdict == "fail"


@every_check
@pytest.mark.parametrize(
    ("model", "tflops", "gbs"),
    [("MI300X", 552, 4177), ("MI325X", 554, 4177), ("MI355X", 956, 6000)],
)
async def test_amds_own_pass_marks_pass_and_a_slow_gpu_fails(module, model, tflops, gbs):
    name = f"AMD Instinct {model}"
    assert (await judged(module, name, tflops, gbs)).verdict == "pass"
    assert (await judged(module, name, tflops * 1.7, gbs)).verdict == "pass"
    slower = 4 if module is serving else 2
    slow = await judged(module, name, tflops / slower, gbs / slower)
    if module is memory and model != "MI300X":
        assert "no floor is known" in slow.summary
    else:
        assert slow.verdict == "fail"


async def test_a_floor_says_that_it_is_from_a_pass_mark():
    result = await judged(stress, "AMD Instinct MI355X", 470, 1)
    [basis] = [each.basis for each in result.thresholds if each.metric == "tflops"]
    assert (result.verdict, basis) == ("fail", "60% of 956 (the vendor's pass mark for MI355X)")


async def test_a_result_keeps_each_limit_and_where_it_came_from():
    result = await judged(stress, H100, 300, 1)
    found = {
        each.metric: (each.limit, each.met, each.source, each.basis) for each in result.thresholds
    }
    assert found["tflops"] == (pytest.approx(395.6), False, "datasheet", "40% of 989 (H100 SXM)")
    assert found["throttled_share"] == (0.1, True, "default", "max_throttled_share")


@every_check
@pytest.mark.parametrize("model", ["NVIDIA Z1", f"{H100} MIG 1g.10gb", None])
async def test_a_check_with_no_floor_says_so(module, model):
    result = await judged(module, model, 90, 400)
    assert (result.verdict, result.floors) == ("pass", {})
    assert "no floor" in result.summary


async def test_a_model_with_half_a_datasheet_is_held_to_that_half():
    result = await judged(roofline, "NVIDIA A10G", 60, 480)
    assert list(result.floors) == ["bandwidth_gbs"]
    assert "no floor is known for TFLOP/s on" in result.summary


@every_check
@pytest.mark.parametrize(("model", "tflops", "gbs"), [("NVIDIA Z1", 0.1, 2), (H100, 9000, 30_000)])
async def test_an_absurd_figure_neither_passes_nor_blames_a_part(module, model, tflops, gbs):
    assert (await judged(module, model, tflops, gbs)).verdict == "incomplete"
