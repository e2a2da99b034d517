"""The checks that measure each GPU alone, judging records written here. No GPU is involved."""

import pytest
from msgspec import structs

from gputui.burnin.check import Probe
from gputui.checks import memory, pcie, roofline, serving, stress
from gputui.core.check_results import Execution, GpuLoad, Hardware
from gputui.core.telemetry import GpuHealth, GpuIdentity
from tests.support.labs import ScriptedLab

H100 = "NVIDIA H100 80GB HBM3"
LOAD = GpuLoad(70, 78, 690, max_pcie_gen=5, throttled_share=0)
IDENTITY = GpuIdentity(model=H100, max_pcie_gen=5, max_pcie_width=16)
HEALTHY = {
    "stress": {
        "tflops": 650,
        "products": 4000,
        "wrong_products": 0,
        "nonfinite_products": 0,
        "digest": "right",
        "platform": "H100, torch 2.13",
    },
    "memory": {
        "tested_bytes": 75 * 10**9,
        "total_bytes": 85 * 10**9,
        "copy_gbs": 2900,
        "wrong_words": 0,
    },
    "pcie": {"to_gpu_gbs": 55, "from_gpu_gbs": 53, "copies": 900, "wrong_copies": 0},
    "roofline": {"points": [[1, 3], [100, 280], [5000, 720]]},
    "serving": {
        "prefill_tokens_per_s": 1.2e6,
        "prefill_tflops": 510,
        "decode_tokens_per_s": 60_000,
        "decode_gbs": 2400,
        "decode_error": 0.004,
        "cache_limit_bytes": 80 * 2**30,
        "cache_bytes_per_token": 16384,
    },
}
every_check = pytest.mark.parametrize(
    "check", [m.CHECK for m in (stress, memory, pcie, roofline, serving)], ids=lambda c: c.name
)


def execution(check, gpus=8, changed=None, *, everywhere=None, load=LOAD, lanes=16, gpu=IDENTITY):
    """A healthy node. `changed` alters records by GPU; `load` and `lanes` are those of GPU 3."""
    healthy = HEALTHY[check.name] | (everywhere or {})
    return Execution(
        ended="exited",
        status=0,
        records=[{"gpu": i, **healthy, **(changed or {}).get(i, {})} for i in range(gpus)][::-1],
        load=tuple(load if i == 3 else LOAD for i in range(gpus)),
        hardware=Hardware(
            gpus=(gpu,) * gpus,
            health=tuple(GpuHealth("ok", pcie_width=lanes if i == 3 else 16) for i in range(gpus)),
        ),
    )


async def judge(check, *executions, gpus=8, model=H100, **settings):
    by_node = {f"n{number}": each for number, each in enumerate(executions)}
    probe = Probe(torch="2.13.0", cuda_devices=(model,) * gpus)
    lab = ScriptedLab(list(by_node), lambda node, call: by_node[node], probe=probe)
    return await lab.judge(check, **settings)


def blamed(result):
    return {(fault.component, fault.gpu) for fault in result.faults}


@every_check
async def test_a_healthy_node_passes_with_metrics_for_each_gpu(check):
    (result,) = await judge(check, execution(check))
    assert (result.verdict, result.device) == ("pass", H100)
    assert list(result.gpu_metrics) == list(range(8))
    for rule in check.peer_rules:
        assert result.metrics[rule.metric] == result.gpu_metrics[7][rule.metric]


@every_check
async def test_broken_output_is_an_error_that_blames_nothing_and_costs_one_node(check):
    whole = execution(check)
    crash = "RuntimeError: on GPU 2, OutOfMemoryError: CUDA out of memory"
    *broken, sound = await judge(
        check,
        structs.replace(whole, records=whole.records[:5]),
        structs.replace(whole, records=whole.records[:1] * 8),
        execution(check, changed={3: dict.fromkeys(HEALTHY[check.name])}),
        structs.replace(whole, status=1, output=crash),
        Execution(ended="deadline", detail="it ran out of time"),
        whole,
    )
    causes = ["cut off", "garbled", "garbled", "on GPU 2", "out of time"]
    for result, cause in zip(broken, causes, strict=True):
        assert (result.verdict, result.faults) == ("error", ())
        assert cause in result.summary
    assert sound.verdict == "pass"


@pytest.mark.parametrize(
    ("module", "change", "component", "words"),
    [
        (stress, {"tflops": 550}, "gpu", "550 TFLOP/s, peers 650"),
        (stress, {"wrong_products": 2}, "gpu", "2 of 4,000 products"),
        (stress, {"wrong_products": 1, "nonfinite_products": 1}, "gpu", "NaN"),
        (stress, {"digest": "wrong"}, "gpu", "7 peers agree"),
        (memory, {"copy_gbs": 2400}, "hbm", "peers 2,900"),
        (memory, {"wrong_words": 1}, "hbm", "1 word read back wrong"),
        (pcie, {"from_gpu_gbs": 36}, "pcie", "from the GPU, peers 53"),
        (pcie, {"wrong_copies": 1}, "pcie", "1 of 900 copies"),
        (roofline, {"points": [[1, 3], [5000, 600]]}, "gpu", "peers 720"),
        (roofline, {"points": [[1, 2], [5000, 720]]}, "hbm", "peers 3,000"),
        (serving, {"prefill_tokens_per_s": 8e5}, "gpu", "in prefill, peers"),
        (serving, {"decode_tokens_per_s": 40_000}, "hbm", "in decode, peers"),
        (serving, {"decode_error": None}, "gpu", "NaN"),
    ],
)
async def test_one_bad_gpu_is_named_with_its_part(module, change, component, words):
    (result,) = await judge(module.CHECK, execution(module.CHECK, changed={3: change}))
    assert (result.verdict, blamed(result)) == ("fail", {(component, 3)})
    assert result.summary.startswith("GPU 3: ")
    assert words in result.summary


@pytest.mark.parametrize(
    ("module", "slow"),
    [
        (stress, {"tflops": 330}),
        (memory, {"copy_gbs": 1200}),
        (roofline, {"points": [[1, 3], [5000, 300]]}),
        (roofline, {"points": [[1, 1], [5000, 720]]}),
        (serving, {"prefill_tflops": 100}),
        (serving, {"decode_gbs": 300}),
    ],
)
async def test_gpus_that_are_all_slow_fail_by_a_datasheet_if_there_is_one(module, slow):
    ran = execution(module.CHECK, everywhere=slow)
    (known,) = await judge(module.CHECK, ran)
    (unknown,) = await judge(module.CHECK, ran, model="NVIDIA Z1")
    assert (len(known.faults), unknown.verdict) == (8, "pass")
    assert "under the floor" in known.summary


async def test_throttling_blames_the_cooling_and_the_node_shows_its_hottest_gpu():
    ran = execution(stress.CHECK, load=GpuLoad(88, 96, 500, 5, throttled_share=0.6))
    (result,) = await judge(stress.CHECK, ran)
    assert blamed(result) == {("cooling", 3)}
    assert result.summary == "GPU 3: throttled 60% of the time, at up to 88 °C (HBM 96 °C)"
    assert result.metrics["max_temperature_c"] == 88
    (tolerated,) = await judge(stress.CHECK, ran, max_throttled_share=0.7)
    assert tolerated.verdict == "pass"


@pytest.mark.parametrize("check", [stress.CHECK, pcie.CHECK], ids=lambda check: check.name)
async def test_a_gpu_that_nvml_did_not_show_under_load_has_not_passed(check):
    (result,) = await judge(check, execution(check, load=GpuLoad()))
    assert result.verdict == "incomplete"
    assert result.summary.startswith("GPU 3: the driver did not show")


@pytest.mark.parametrize(
    ("nodes", "verdicts"),
    [
        (["a", "b", "a"], ["pass", "fail", "pass"]),
        (["a", "b"], ["incomplete", "incomplete"]),
        (["a", "b", "c"], ["incomplete"] * 3),
        (["aa", "aa", "ab"], ["pass", "pass", "fail"]),
        (["aa", "aa", "bb"], ["pass", "pass", "incomplete"]),
    ],
)
async def test_the_vote_blames_only_a_gpu_that_stands_alone_against_a_majority(nodes, verdicts):
    executions = [
        execution(stress.CHECK, len(node), {i: {"digest": d} for i, d in enumerate(node)})
        for node in nodes
    ]
    results = await judge(stress.CHECK, *executions, gpus=len(nodes[0]))
    assert [result.verdict for result in results] == verdicts


async def test_another_torch_does_not_vote_with_the_rest():
    usual = execution(stress.CHECK, 1)
    other = execution(stress.CHECK, 1, {0: {"digest": "other", "platform": "H100, torch 2.6"}})
    results = await judge(stress.CHECK, usual, usual, other, gpus=1)
    assert {result.verdict for result in results} == {"pass"}


async def test_memory_that_is_mostly_held_by_something_else_has_not_passed():
    ran = execution(memory.CHECK, changed={3: {"tested_bytes": 10**10}})
    (result,) = await judge(memory.CHECK, ran)
    assert result.verdict == "incomplete"
    assert "GPU 3: only 10 of 85 GB" in result.summary


@pytest.mark.parametrize(
    ("link", "summary"),
    [
        ({"lanes": 8}, "GPU 3: PCIe link is x8, not x16"),
        ({"load": GpuLoad(max_pcie_gen=4)}, "GPU 3: PCIe link is Gen4 under load, not Gen5"),
    ],
)
async def test_a_degraded_link_is_one_fault_that_explains_the_rate(link, summary):
    halved = {3: {"to_gpu_gbs": 26, "from_gpu_gbs": 26}}
    (result,) = await judge(pcie.CHECK, execution(pcie.CHECK, changed=halved, **link))
    assert (result.summary, blamed(result)) == (summary, {("pcie", 3)})


@pytest.mark.parametrize(
    ("gpu", "verdict"),
    [
        (IDENTITY, "pass"),
        (structs.replace(IDENTITY, superchip=True), "pass"),
        (structs.replace(IDENTITY, max_pcie_gen=4), "pass"),
        (GpuIdentity(shares_host_memory=True), "pass"),
    ],
)
async def test_a_rate_that_all_gpus_share_is_the_hosts_design(gpu, verdict):
    ran = execution(pcie.CHECK, everywhere={"to_gpu_gbs": 25, "from_gpu_gbs": 25}, gpu=gpu)
    (result,) = await judge(pcie.CHECK, ran)
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("gpus", "lanes", "gen", "gbs", "settings", "verdict", "words"),
    [
        (1, 8, 4, 13.2, {}, "pass", "Gen4 x8"),
        (1, 8, 4, 13.2, {"width": 16}, "fail", "x8, not x16"),
        (8, 16, 5, 14.2, {}, "pass", "as its peers are"),
        (1, 16, 5, 14.2, {}, "incomplete", "set min_gbs"),
        (8, 16, 5, 3, {}, "fail", "under the floor"),
        (8, 16, 7, 90, {}, "pass", "no floor"),
    ],
    ids=["g6e L40S", "a set width", "p5 H100", "no peer", "no host is built so", "a new link"],
)
async def test_cloud_gpus_with_narrow_links(gpus, lanes, gen, gbs, settings, verdict, words):
    ran = Execution(
        ended="exited",
        status=0,
        records=[
            HEALTHY["pcie"] | {"gpu": gpu, "to_gpu_gbs": gbs, "from_gpu_gbs": gbs}
            for gpu in range(gpus)
        ],
        load=(GpuLoad(max_pcie_gen=gen),) * gpus,
        hardware=Hardware(
            gpus=(structs.replace(IDENTITY, max_pcie_gen=gen),) * gpus,
            health=(GpuHealth("ok", pcie_width=lanes),) * gpus,
        ),
    )
    (result,) = await judge(pcie.CHECK, ran, gpus=gpus, **settings)
    assert (result.verdict, words in result.summary) == (verdict, True), result.summary


async def test_with_no_gpu_there_is_no_link_to_test():
    (result,) = await judge(pcie.CHECK, None, gpus=0)
    assert result.verdict == "incomplete"
    assert "no GPU" in result.summary


async def test_a_nodes_roofline_is_the_lowest_of_its_gpus():
    changed = {1: {"points": [[1, 2.8], [100, 280], [5000, 720]]}}
    changed[2] = {"points": [[1, 3], [100, 280], [5000, 700]]}
    (result,) = await judge(roofline.CHECK, execution(roofline.CHECK, changed=changed))
    assert result.curves == {"tflops against flops_per_byte": [(1, 2.8), (100, 280), (5000, 700)]}
    assert result.metrics == pytest.approx(
        {"peak_tflops": 700, "bandwidth_gbs": 2800, "ridge_flops_per_byte": 250}
    )
    assert result.gpu_metrics[0]["ridge_flops_per_byte"] == 240


async def test_light_traffic_is_not_held_to_the_datasheet():
    ran = execution(serving.CHECK, everywhere={"decode_gbs": 300})
    (result,) = await judge(serving.CHECK, ran, batch=1)
    assert result.verdict == "pass"
    assert result.metrics["cache_limit_tokens"] == 5 * 2**20


@pytest.mark.parametrize(("min_gbs", "verdict"), [(60, "fail"), (10, "pass")])
async def test_a_site_sets_its_own_pcie_floor(min_gbs, verdict):
    (result,) = await judge(pcie.CHECK, execution(pcie.CHECK), min_gbs=min_gbs)
    assert result.verdict == verdict
