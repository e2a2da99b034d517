"""What healthy nodes do that looks like a fault, and faults that hide among it."""

from gputui.model import State
from gputui.node.wire import Holdback
from gputui.telemetry import Process

RACKS = {f"r{n}": f"n[{4 * n + 1:02}-{4 * n + 4:02}]" for n in range(4)}


def run_job(node, job):
    for gpu in range(8):
        node.set_health(gpu, processes=(Process(1, job=job),))


async def test_a_capped_gpu_is_slow_only_if_its_cap_is_low(fleet):
    fleet["n01"].read(0, holdback=Holdback.POWER_CAP, clock_mhz=1500, power_w=635)
    fleet["n02"].read(0, holdback=Holdback.POWER_CAP, clock_mhz=1500, power_w=350)
    await fleet.run_for(31)
    assert fleet.all_findings() == {"n02": ["GPU 0 clock 1,500 MHz, peers 1,980"]}


async def test_one_slow_sample_proves_a_power_brake_but_not_a_flicker(fleet):
    fleet.interval_s = 5
    fleet["n01"].read(0, holdback=Holdback.HARDWARE_SLOWDOWN)
    fleet["n02"].read(0, holdback=Holdback.HARDWARE_SLOWDOWN | Holdback.POWER_BRAKE)
    await fleet.run_for(2)
    assert list(fleet.all_findings()) == ["n02"]
    await fleet.run_for(1)
    assert fleet.rules("n01") == ["hardware-slowdown"]


async def test_the_errors_of_a_replug_are_not_a_bad_cable(fleet):
    fleet["n01"].set_port(0, errors={"link_downed": 1, "symbol_error": 900})
    await fleet.run_for(1)
    assert fleet.all_findings() == {}
    fleet["n01"].set_port(0, errors={"link_downed": 1, "symbol_error": 1100})
    await fleet.run_for(1)
    assert fleet.all_findings() == {"n01": ["InfiniBand mlx5_0/1: 200 symbol errors"]}


async def test_fabrics_are_given_time_after_a_reboot(fleet):
    fleet["n01"].set_identity(boot_id="second-boot")
    fleet["n01"].set_health(0, fabric="starting")
    fleet["n01"].set_port(0, state="init")
    await fleet.run_for(1)
    assert (len(fleet.rules("n01")), fleet.nodes[0].state) == (2, State.OK)
    fleet.now += 180
    await fleet.run_for(5)
    assert [finding.severity for finding in fleet.nodes[0].findings] == ["warning"] * 2


async def test_a_rank_that_worked_alone_is_hotter_for_a_while(fleet):
    for node in fleet.script.values():
        node.read(power_w=140, temperature_c=40)
    fleet["n01"].read(0, power_w=640, temperature_c=64)
    fleet.interval_s = 10
    await fleet.run_for(30)
    for node in fleet.script.values():
        node.read(power_w=640)
    await fleet.run_for(5)
    assert fleet.all_findings() == {}
    await fleet.run_for(7)  # and by now the others should have caught up
    assert fleet.rules("n01") == ["hot-outlier"]


async def test_heat_stands_out_of_the_spread_of_inlets(fleet):
    for index, node in enumerate(fleet.script.values()):
        node.read(temperature_c=55 + index)
    fleet["n01"].read(0, temperature_c=82)  # 4.7 robust standard deviations
    await fleet.run_for(31)
    assert fleet.rules("n01") == ["hot-outlier"]


async def test_heat_that_more_power_explains_is_no_outlier(fleet):
    fleet["n01"].read(0, temperature_c=81, power_w=720)
    fleet["n02"].read(0, temperature_c=81)
    await fleet.run_for(31)
    assert list(fleet.all_findings()) == ["n02"]


async def test_a_rack_is_judged_by_its_power_whatever_its_job(make_fleet):
    fleet = make_fleet("n[01-16]", racks=RACKS)
    for name in ("n01", "n02", "n03", "n04"):
        run_job(fleet[name], "alone in its rack")
        fleet[name].read(temperature_c=79)
    for name in ("n05", "n06", "n07", "n08"):
        fleet[name].read(temperature_c=72, power_w=770)
    await fleet.run_for(12)
    assert [n.summary for n in fleet.notices] == ["rack r0 runs hot: 15 °C above its peers"]


async def test_in_a_hot_rack_the_hardest_worker_throttles_first_and_is_not_blamed(make_fleet):
    fleet = make_fleet("n[01-16]", racks=RACKS)
    for name in ("n01", "n02", "n03", "n04"):
        fleet[name].read(temperature_c=75)
    await fleet.run_for(12)
    fleet["n01"].read(0, temperature_c=87, power_w=800, holdback=Holdback.THERMAL)
    await fleet.run_for(4)
    assert (fleet.rules("n01"), fleet.nodes[0].state) == (["thermal-slowdown"], State.OK)
