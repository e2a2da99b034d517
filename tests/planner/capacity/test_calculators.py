import contextlib
import json
import random

import pytest

from gputui.core.check_results import CheckResult, CheckVerdict, Measurement
from gputui.core.errors import InputError
from gputui.core.telemetry import GpuIdentity
from gputui.planner.capacity import evidence, fields, placement
from gputui.planner.capacity.calculators import CALCULATE
from gputui.planner.capacity.evidence import Evidence
from gputui.planner.capacity.inputs import Value
from gputui.planner.capacity.placement import Host
from gputui.planner.capacity.serving import format_of
from gputui.ui.capacity import lines
from gputui.ui.widgets.lines import width_of

EVERY_FIELD = {field for _, inputs in fields.CALCULATORS.values() for field in inputs}


@pytest.mark.parametrize("text", ["-1", "inf", "nan", "1e999", "1e99", "many", "", "9" * 5000])
def test_no_field_takes_nonsense(text):
    for field in EVERY_FIELD:
        with pytest.raises(InputError, match=f"^{field.flag} is"):
            field.read(text, field.flag)


@pytest.mark.parametrize("name", CALCULATE)
def test_any_mix_of_limits_gives_finite_figures_that_fit_the_screen(name):
    chance, inputs, answered = random.Random(0), fields.CALCULATORS[name][1], 0
    assert {each.field for each in CALCULATE[name](Evidence(), {}).inputs} >= set(inputs)
    for _ in range(60):
        given = {f.key: chance.choice([f.least, f.most]) for f in inputs if chance.random() < 0.6}
        with contextlib.suppress(InputError):
            sheet = CALCULATE[name](Evidence(), given)
            json.dumps(sheet.json(), allow_nan=False)
            drawn = [line for table in sheet.tables for line in lines.table(table, 78)]
            assert max(map(width_of, drawn[1:])) <= 78
            answered += 1
    assert answered > 30


@pytest.mark.parametrize(
    ("field", "number", "down", "up"),
    [
        (fields.STACK, 0.97, 0.96, 0.98),
        (fields.STACK, 1, 0.99, 1),
        (fields.CONTEXT, 8192, 4096, 16_384),
        (fields.GPUS, 896, 890, 900),
        (fields.STACKS, 1, 1, 2),
        (fields.ON_DEMAND, 1, 0.99, 1.1),
    ],
)
def test_arrows_step_to_round_values_within_limits(field, number, down, up):
    assert (field.nudged(number, -1), field.nudged(number, 1)) == (down, up)


def test_formats_follow_the_models_name():
    names = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA B200", "Tesla T4", "Gaudi 3"
    assert list(map(format_of, names)) == ["bf16", "fp8", "fp4", "fp16", None]
    names = "NVIDIA A16", *(f"NVIDIA GeForce RTX {n}090" for n in "345"), "Quadro RTX 5000"
    assert list(map(format_of, names)) == ["bf16", "bf16", "fp8", "fp4", None]
    names = (f"AMD Instinct MI{n}" for n in ("250X/MI250", "300X VF", "325X", "355X", "60"))
    assert list(map(format_of, names)) == ["bf16", "fp8", "fp8", "fp4", None]


@pytest.mark.parametrize(
    ("params_b", "layers", "kv_heads", "head_size"),
    [(1, 16, 8, 64), (3, 28, 8, 128), (8, 32, 8, 128), (70, 80, 8, 128), (405, 126, 8, 128)],
)
def test_a_models_shape_is_that_of_llama_3(params_b, layers, kv_heads, head_size):
    sheet = CALCULATE["pools"](evidence.with_example_pools(Evidence()), {"params_b": params_b})
    taken = {each.field.key: each.value.number for each in sheet.inputs}
    assert (taken["layers"], taken["kv_width"]) == (layers, kv_heads * head_size)
    route = next(each for each in sheet.figures["routes"] if each["params_b"] == 8)
    assert route["kv_cache_gb"] == pytest.approx(2 * 32 * 1024 * 8192 * 32 * 2 / 1e9, abs=0.1)


def test_a_timed_stall_holds_until_another_checkpoint_is_described():
    timed = Evidence({"stall_s": Value(61, "measured", "jobs")})
    assert CALCULATE["checkpoint"](timed, {"failures": 1}).figures["stall_s"] == 61
    assert CALCULATE["checkpoint"](timed, {"writers": 1}).figures["stall_s"] == 224


def test_failed_nodes_cpus_and_swapped_gpus_do_not_set_a_pools_rate():
    def roofline(node, device, gbs, verdict=CheckVerdict.PASS):
        result = CheckResult(node=node, verdict=verdict, summary="", check="roofline")
        return Measurement(1, 0, result.but(device=device, metrics={"bandwidth_gbs": gbs}), ())

    results = [
        roofline("good", "H100", 2800),
        roofline("bad", "H100", 900, CheckVerdict.FAIL),
        roofline("login", "cpu", 20),
        roofline("swapped", "A100", 1600),
    ]
    found = evidence.from_checks(results, {"swapped": "H100"})
    assert [(pool.name, len(pool.nodes)) for pool in found.pools] == [("H100", 3)]
    assert found.known["H100.bandwidth_tbs"].number == pytest.approx(2.8)


def test_each_instinct_is_a_pool_of_its_own_whatever_torch_calls_it():
    def roofline(node, model, gbs, mib, device="AMD Radeon Graphics", **identity):
        result = CheckResult(node=node, verdict=CheckVerdict.PASS, summary="", check="roofline")
        gpu = GpuIdentity(model=model, memory_total_mib=mib, **identity)
        return Measurement(1, 0, result.but(device=device, metrics={"bandwidth_gbs": gbs}), (gpu,))

    older, newer = "AMD Instinct MI300X", "AMD Instinct MI325X"
    results = [
        roofline("a", older, 4200, 196_288),
        roofline("divided", older, 600, 24_000, older, partitioned=True, partition_mode="CPX/NPS4"),
        roofline("b", newer, 4800, 261_824),
        roofline("c", "H100", 2500, 81_559, "H100"),
    ]
    found = evidence.from_checks(results, {"a": older, "unchecked": "MI300X"})
    sheet = CALCULATE["pools"](found, {})
    read = [
        (pool["name"], len(pool["nodes"]), pool["bandwidth_tbs"], round(pool["memory_gb"]))
        for pool in sheet.figures["pools"]
    ]
    assert read == [(older, 3, 4.2, 206), (newer, 1, 4.8, 275), ("H100", 1, 2.5, 86)]
    rows = [lines.input_row(each, 40, chosen=False, typed=None) for each in sheet.inputs]
    assert any("MI325X memory" in "".join(text for text, _ in row) for row in rows)


def test_a_job_goes_to_idle_healthy_nodes_of_one_model_in_the_coolest_racks():
    hosts = [
        Host("hot1", "hot", "H100", 3, ""),
        Host("hot2", "hot", "H100", 6, ""),
        Host("warm", "warm", "H100", 10, ""),
        Host("cool", "cool", "H100", 25, ""),
        Host("busy", "cool", "H100", 25, "", busy=True),
        Host("sick", "cool", "H100", 30, "critical"),
        Host("bad-sink", "cool", "H100", 1, ""),
        Host("unseen", "new", "H100", None, ""),
        *(Host(f"old{n}", "old", "A100", 40, "") for n in range(5)),
    ]

    def placed(count):
        found = placement.place(placement.racks(hosts), count, 5, ["H100", "A100"])
        return [host.name for host in found]

    assert placed(4) == ["cool", "warm", "unseen", "busy"]
    assert placed(5) == placed(6) == [f"old{n}" for n in range(5)]
