"""Each rule fires on its fault, on that node alone, and a healthy fleet is quiet."""

import datetime
import random

import pytest

from gputui.core.model import Pause, SchedulerNode, State
from gputui.core.telemetry import Mount, Process
from gputui.diagnosis import engine
from gputui.node.wire import ThrottleReason
from tests.support.scripted import IDLE

CRITICAL, WARNING, UNKNOWN, OK = State.CRITICAL, State.WARNING, State.UNKNOWN, State.OK
GPU3 = "PCI:0000:40:00"


def logs(*lines):
    return lambda node: node.log(*lines)


def gpu_health(**changes):
    return lambda node: node.set_health(3, **changes)


def gpu_reads(**values):
    return lambda node: node.read(3, **values)


def port(**changes):
    return lambda node: node.set_port(1, **changes)


def driver(state):
    return lambda node: node.lose_driver(state)


def mount(state):
    return lambda node: node.set_health(mounts=(Mount("/data", "nfs", state),))


def confined(node):
    node.fit(2)
    node.set_identity(confined_to_job="17")


# The rule, the fault, the node's state, whether a drain is advised, and the seconds it may take.
FAULTS = [
    ("gpu-lost", gpu_health(state="lost"), CRITICAL, True, 1),
    ("gpu-lost", logs(f"NVRM: Xid ({GPU3}): 79, GPU has fallen off the bus."), CRITICAL, True, 1),
    ("gpu-missing", lambda node: node.fit(7), CRITICAL, True, 1),
    ("confined-login", confined, UNKNOWN, False, 1),
    ("gpu-hung", gpu_health(state="hung"), CRITICAL, True, 1),
    ("gpu-slow", gpu_health(state="slow"), UNKNOWN, False, 1),
    ("gpu-unreadable", gpu_health(state="denied"), UNKNOWN, False, 1),
    ("needs-reset", gpu_health(state="reset-required"), CRITICAL, True, 1),
    ("needs-reboot", gpu_health(recovery="reboot"), CRITICAL, True, 1),
    ("remap-failed", gpu_health(remap_failed=True), CRITICAL, True, 1),
    ("remap-pending", gpu_health(remap_pending=True), WARNING, False, 1),
    ("ecc-since-reset", gpu_health(ecc_uncorrected_since_reset=1), WARNING, False, 1),
    ("sram-worn-out", gpu_health(sram_worn_out=True), CRITICAL, True, 1),
    ("memory-unrepairable", gpu_health(memory_unrepairable=True), CRITICAL, True, 1),
    ("repair-pending", gpu_health(repair_pending=True), WARNING, False, 1),
    ("stop-peer-traffic", gpu_health(recovery="drain"), WARNING, False, 1),
    ("imex-recovery", gpu_health(recovery="imex"), WARNING, False, 1),
    ("ecc-off", lambda node: node.set_identity(3, ecc_enabled=False), WARNING, False, 1),
    ("mount-slow", mount("slow"), OK, False, 1),
    ("mount-gone", mount("broken"), WARNING, False, 1),
    ("mount-hung", mount("hung"), WARNING, False, 1),
    ("pcie-narrow", gpu_health(pcie_width=8), WARNING, True, 1),
    ("nvlink-down", gpu_health(gpu_links_up=17), CRITICAL, True, 1),
    ("fabric-down", gpu_health(fabric="failed"), CRITICAL, True, 1),
    ("fabric-waiting", gpu_health(fabric="starting"), WARNING, False, 1),
    ("gpu-lost", driver("gpu-lost"), CRITICAL, True, 1),
    ("driver-mismatch", driver("mismatch"), CRITICAL, True, 1),
    ("driver-hung", driver("hung"), CRITICAL, True, 1),
    ("driver-down", driver("not-loaded"), CRITICAL, True, 1),
    ("driver-down", driver("no-library"), CRITICAL, True, 1),
    ("driver-unreadable", driver("denied"), UNKNOWN, False, 1),
    ("driver-starting", driver("starting"), UNKNOWN, False, 1),
    ("pause-stuck", driver("pausing"), UNKNOWN, False, 1),
    ("unreachable", lambda node: setattr(node, "reachable", False), UNKNOWN, False, 1),
    ("stale", lambda node: setattr(node, "sampling", False), UNKNOWN, False, 5),
    ("thermal-slowdown", gpu_reads(holdback=ThrottleReason.THERMAL), WARNING, True, 3),
    ("thermal-slowdown", gpu_reads(thermal_margin_c=-2, temperature_c=89), WARNING, False, 3),
    ("thermal-emergency", gpu_reads(holdback=32 | 16, clock_mhz=600), CRITICAL, True, 3),
    ("hardware-slowdown", gpu_reads(holdback=ThrottleReason.POWER_BRAKE), CRITICAL, True, 3),
    ("hot-outlier", gpu_reads(temperature_c=82), WARNING, False, 30),
    ("hot-outlier", gpu_reads(memory_temperature_c=90), WARNING, False, 30),
    ("slow-clock", gpu_reads(clock_mhz=1400), WARNING, True, 30),
    ("slow-clock", gpu_reads(clock_mhz=1400, holdback=ThrottleReason.SETTING), WARNING, False, 30),
    ("pcie-slow", gpu_reads(pcie_gen=3), WARNING, True, 30),
    (
        "disk-full",
        lambda node: node.host.update(disk_used_pct=100, disk_free_mib=0),
        WARNING,
        False,
        3,
    ),
    ("ram-pressure", lambda node: node.host.update(memory_pressure_pct=60), WARNING, False, 30),
    ("ecc-uncorrected", gpu_health(ecc_uncorrected=1), CRITICAL, True, 1),
    ("ecc-corrected", gpu_health(ecc_corrected=5000), WARNING, False, 1),
    ("pcie-replays", gpu_health(pcie_replays=400), WARNING, False, 1),
    ("nvlink-errors", gpu_health(gpu_link_recoveries=1), WARNING, False, 1),
    ("ram-uncorrected", lambda node: node.set_health(ram_uncorrected=1), CRITICAL, True, 1),
    ("ram-corrected", lambda node: node.set_health(ram_corrected=500), WARNING, False, 1),
    ("port-down", port(state="down", physical_state="Polling"), CRITICAL, True, 1),
    ("port-unmanaged", port(state="init"), WARNING, False, 1),
    ("port-slow", port(rate_gbps=200), WARNING, True, 1),
    ("port-errors", port(errors={"symbol_error": 900}), WARNING, True, 1),
    ("port-flapping", port(errors={"link_downed": 2}), WARNING, True, 1),
    ("port-counter-saturated", port(errors={"local_link_integrity_errors": 15}), OK, False, 1),
    ("adapter-hung", lambda node: node.set_health(adapter_hung=True), CRITICAL, True, 1),
    ("xid-48", logs(f"NVRM: Xid ({GPU3}): 48, DBE"), CRITICAL, True, 1),
    ("xid-119", lambda node: node.nvml_xid(3, 119), CRITICAL, True, 1),
    ("xid-63", logs(f"NVRM: Xid ({GPU3}): 63, Row Remapper"), WARNING, False, 1),
    ("xid-31", logs(f"NVRM: Xid ({GPU3}): 31, MMU Fault"), OK, False, 1),
    ("sxid-fatal", logs("SXid (PCI:0000:05:00.0): 20034, Fatal, Link 1"), CRITICAL, True, 1),
    ("sxid", logs("SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 1"), OK, False, 1),
    ("gpu-init-failed", logs("NVRM: GPU 0000:40:00.0: RmInitAdapter failed!"), CRITICAL, True, 1),
    ("client-mismatch", logs("NVRM: API mismatch: the client has"), WARNING, False, 1),
    ("aer-fatal", logs("pcieport 0000:00:03.0: AER: Uncorrectable (Fatal) e"), CRITICAL, True, 1),
    ("aer-uncorrected", logs("x 0000:00:03.0: AER: Uncorrected (Non-Fatal) e"), WARNING, False, 1),
    ("aer-corrected", logs("pcieport 0000:00:03.0: AER: Corrected error"), OK, False, 1),
    ("nic-dead", logs("mlx5_core 0000:5e:00.0: device's health compromised"), CRITICAL, True, 1),
    ("cable-error", logs("mlx5_core 0000:5e:00.0: module 0, Cable error, Bus"), WARNING, False, 1),
    ("machine-check", logs("mce: [Hardware Error]: Machine check events"), WARNING, False, 1),
    ("ram-note", logs("EDAC MC0: 1 CE memory read error"), OK, False, 1),
    ("ram-uncorrected", logs("EDAC MC0: 1 UE memory read error"), CRITICAL, True, 1),
    ("disk-lost", logs("nvme nvme0: controller is down; will reset"), CRITICAL, True, 1),
    ("disk-error", logs("nvme nvme0: I/O 5 QID 2 timeout, aborting"), WARNING, False, 1),
    ("host-oom", logs("Out of memory: Killed process 1 (python)"), WARNING, False, 1),
    ("job-oom", logs("Memory cgroup out of memory: Killed process 1"), OK, False, 1),
]


@pytest.mark.parametrize(
    ("rule", "fault", "state", "drain", "within_s"), FAULTS, ids=[f[0] for f in FAULTS]
)
async def test_a_fault_is_found_on_its_node_alone(fleet, rule, fault, state, drain, within_s):
    assert fleet.all_findings() == {}
    began = fleet.now
    fault(fleet["n05"])
    await fleet.run_for(within_s)
    node = fleet.by_name["n05"]
    [finding] = node.findings
    assert (finding.rule, node.state, finding.advises_drain) == (rule, state, drain)
    assert began - 20 <= finding.since <= began + 1
    assert list(fleet.all_findings()) == ["n05"]


@pytest.mark.parametrize("after_s", [0, 1])
async def test_a_large_fleet_finds_a_fault_that_shows_on_every_other_sample(
    fleet, monkeypatch, after_s
):
    monkeypatch.setattr(engine, "HALF_RATE_FROM_NODES", len(fleet.nodes))
    await fleet.run_for(after_s)
    for _ in range(55):
        for readings in ({"clock_mhz": 1200}, {}):
            fleet["n05"].read(3, **readings)
            await fleet.run_for(1)
    assert [finding.rule for finding in fleet.by_name["n05"].findings] == ["slow-clock"]


@pytest.mark.parametrize("after_s", [0, 1])
@pytest.mark.parametrize(
    ("rule", "fault", "within_s"), [(*f[:2], f[-1]) for f in FAULTS if f[-1] in (3, 30)]
)
async def test_a_large_fleet_finds_a_lasting_fault_within_a_tick_of_a_small_one(
    fleet, monkeypatch, rule, fault, within_s, after_s
):
    monkeypatch.setattr(engine, "HALF_RATE_FROM_NODES", len(fleet.nodes))
    await fleet.run_for(after_s)
    fault(fleet["n05"])
    await fleet.run_for(within_s - 2)
    assert fleet.all_findings() == {}
    await fleet.run_for(2)
    assert [finding.rule for finding in fleet.by_name["n05"].findings] == [rule]
    assert list(fleet.all_findings()) == ["n05"]


@pytest.mark.slow
async def test_a_healthy_fleet_with_every_harmless_oddity_is_quiet(make_fleet):
    fleet, noise = make_fleet("n[01-40]"), random.Random(1)
    for name in ("n01", "n02"):
        fleet[name].read(**IDLE)
    fleet["n03"].read(holdback=ThrottleReason.POWER_CAP, clock_mhz=1650, power_w=700)
    fleet["n04"].set_health(
        2, ecc_corrected=90_000, ecc_uncorrected=3, remapped_rows=3, pcie_replays=999
    )
    fleet["n05"].fit(4)
    fleet["n05"].set_health(3, gpu_links_up=0)  # a card with no bridge
    fleet["n06"].fit(8, model="L40S")
    fleet["n06"].read(temperature_c=84, memory_temperature_c=None, clock_mhz=1300)
    fleet["n07"].set_identity(0, partitioned=True)
    fleet["n07"].set_health(0, gpu_links_up=0)
    fleet["n07"].read(0, util_pct=None, clock_mhz=900)
    fleet["n08"].fit(1, model="GB10")
    fleet["n08"].set_identity(0, shares_host_memory=True)
    fleet["n08"].set_health(0, pcie_width=1)
    fleet["n08"].read(pcie_gen=1)
    fleet["n09"].read(temperature_c=85, power_w=900)  # hotter because it works harder
    fleet["n10"].log("mlx5_core 0000:5c:00.0: Detected insufficient power on the PCIe slot (27W).")
    fleet["n10"].log(
        "mlx5_core 0000:01:00.0 eth0: Link down", "mlx5_core 0000:01:00.0 eth0: Link up"
    )
    fleet["n11"].log(f"NVRM: Xid ({GPU3}): 48, DBE", age_s=30 * 86400)
    for node in fleet.script.values():
        node.set_port(3, state="down", physical_state="Disabled", rate_gbps=None)  # never cabled

    def jitter():
        for n in range(12, 41):
            for gpu in range(8):
                flicker = ThrottleReason.HARDWARE_SLOWDOWN if noise.random() < 0.01 else 0
                fleet[f"n{n}"].read(
                    gpu,
                    temperature_c=noise.gauss(64, 4),
                    clock_mhz=noise.gauss(1950, 40),
                    holdback=flicker,
                )

    for _ in range(12):
        await fleet.run_for(10, jitter)
        assert fleet.all_findings() == {}
    assert fleet.notices == ()


async def test_an_outlier_needs_both_a_large_z_and_a_gap_that_matters(fleet):
    fleet["n01"].read(0, temperature_c=70)  # an endless z, among peers that all read 64
    await fleet.run_for(40)
    assert fleet.all_findings() == {}
    for index, node in enumerate(fleet.script.values()):
        node.read(temperature_c=45 + 3 * index)
    fleet["n01"].read(temperature_c=84)  # 18 above the median, in a wide spread
    await fleet.run_for(40)
    assert fleet.all_findings() == {}


async def test_gpus_are_compared_within_their_job(fleet):
    for name, node in fleet.script.items():
        for gpu in range(8):
            node.set_health(gpu, processes=(Process(1, job="small" if name == "n01" else "big"),))
    fleet["n01"].read(clock_mhz=1400)
    await fleet.run_for(40)
    assert fleet.all_findings() == {}


async def test_a_finding_outlasts_a_lull_and_clears_after_a_recovery(fleet):
    fleet["n01"].read(5, holdback=ThrottleReason.THERMAL, memory_temperature_c=96, clock_mhz=1110)
    await fleet.run_for(3)
    [finding] = fleet.by_name["n01"].findings
    assert finding.summary == "GPU 5 HBM 96 °C, peers 72: thermal slowdown"
    assert "clock 1,110 MHz, peers 1,980" in finding.evidence
    fleet["n01"].read(5, holdback=0, memory_temperature_c=72, clock_mhz=1980)
    await fleet.run_for(15)
    assert fleet.by_name["n01"].findings == (finding,)
    await fleet.run_for(6)
    assert fleet.all_findings() == {}


async def test_faults_that_only_peers_reveal(make_fleet):
    fleet = make_fleet()
    fleet["n01"].fit(7)
    fleet["n02"].set_port(2, state="down", physical_state="Polling")
    fleet["n03"].set_identity(4, max_pcie_width=8)
    fleet["n03"].set_health(4, pcie_width=8)
    await fleet.run_for(3)
    assert fleet.all_findings() == {
        "n01": ["1 GPU missing: 7 of 8 present"],
        "n02": ["InfiniBand mlx5_2/1 is down"],
        "n03": ["GPU 4 PCIe link is x8, not x16"],
    }


@pytest.mark.parametrize("witness", ["config", "scheduler", "bus"])
async def test_a_lone_node_is_missing_a_gpu_if_anyone_says_so(make_fleet, witness):
    fleet = make_fleet("n1", fleet={"gpus_per_node": 8} if witness == "config" else {})
    fleet["n1"].fit(7)
    fleet["n1"].set_identity(gpus_on_bus=8 * (witness == "bus"))
    fleet.nodes[0].scheduled = SchedulerNode(
        name="n1", state="idle", gpus=8 * (witness == "scheduler")
    )
    await fleet.run_for(1)
    assert fleet.rules("n1") == ["gpu-missing"]


async def test_a_gpu_node_on_which_the_scheduler_counts_none_is_withheld(fleet):
    told = ("idle", True), ("down", True), ("idle", False)
    for node, (state, had_gpus) in zip(fleet.nodes, told, strict=False):
        node.scheduled = SchedulerNode(name=node.name, state=state, had_gpus=had_gpus)
        node.needs_review = True
    await fleet.run_for(1)
    assert fleet.all_findings() == {
        "n01": ["the scheduler offers none of its GPUs"],
        "n02": ["down in the scheduler"],
    }
    assert fleet.rules("n01") == ["gpu-withheld"]


@pytest.mark.parametrize("state", ["no-library", "not-loaded"])
async def test_a_node_with_no_gpu_is_unknown_and_not_sick(make_fleet, state):
    fleet = make_fleet("cpu1")
    fleet["cpu1"].lose_driver(state)
    await fleet.run_for(1)
    assert (fleet.rules("cpu1"), fleet.nodes[0].state) == (["no-driver"], UNKNOWN)


async def test_a_counter_that_was_reset_has_not_grown(fleet):
    fleet["n01"].set_health(0, pcie_replays=50)
    await fleet.run_for(1)
    fleet["n01"].set_health(0, pcie_replays=0)
    await fleet.run_for(1)
    fleet["n01"].set_health(0, pcie_replays=40)
    await fleet.run_for(1)
    assert fleet.all_findings() == {}


async def test_growth_that_has_stopped_is_forgotten(fleet):
    fleet["n01"].set_health(0, pcie_replays=500)
    await fleet.run_for(1)
    fleet.now += 600
    await fleet.run_for(6)
    assert fleet.all_findings() == {}


async def test_one_fault_with_many_signs_is_one_finding(fleet):
    fleet["n01"].log(
        f"NVRM: Xid ({GPU3}): 79, GPU has fallen off the bus.",
        "NVRM: GPU 0000:40:00.0: GPU has fallen off the bus.",
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48 LTSSM Fault Up",
        "NVRM: Xid (PCI:0000:10:00): 74, NVLink: fatal error detected on link 14",
        f"NVRM: Xid ({GPU3}): 154, action changed from 0x0 (None) to 0x2 (Node Reboot)",
    )
    fleet["n01"].nvml_xid(3, 79)
    fleet["n01"].set_health(3, state="lost")
    await fleet.run_for(1)
    assert fleet.all_findings() == {"n01": ["GPU 3 fell off the bus (Xid 79)"]}
    assert [event.message.code for event in fleet.nodes[0].events].count(79) == 1


async def test_a_flood_of_one_xid_does_not_push_out_another(fleet):
    fleet["n01"].log(f"NVRM: Xid ({GPU3}): 48, DBE", *[f"NVRM: Xid ({GPU3}): 45, Ch 1"] * 2000)
    await fleet.run_for(1)
    assert fleet.rules("n01") == ["xid-48", "xid-45"]
    assert len(list(fleet.nodes[0].events)) < 50


@pytest.mark.parametrize("recovery", ["reboot", "xid 154", "field", "undrain", "a day"])
async def test_an_xid_stands_until_the_node_recovers(fleet, recovery):
    node = fleet["n01"]
    node.log(f"NVRM: Xid ({GPU3}): 119, Timeout")
    node.set_health(3, recovery="reset" if recovery == "field" else None)
    await fleet.run_for(30)
    assert "xid-119" in fleet.rules("n01")
    match recovery:
        case "reboot":
            node.set_identity(boot_id="second-boot")
        case "xid 154":
            node.log(
                f"NVRM: Xid ({GPU3}): 154, GPU recovery action changed from 0x1 (R) to 0x0 (None)"
            )
        case "field":
            node.lose_driver("paused")
            await fleet.run_for(1)
            node.fit(8)
            node.set_health(driver="ok")
            node.set_health(3, recovery="none")
        case "undrain":
            fleet.nodes[0].return_to_service(fleet.now)
        case "a day":
            fleet.now += 86400
    await fleet.run_for(5)
    assert fleet.all_findings() == {}
    node.log(f"NVRM: Xid ({GPU3}): 119, Timeout")
    await fleet.run_for(1)
    assert fleet.rules("n01") == ["xid-119"]


async def test_losing_sight_of_a_fault_does_not_mend_it(fleet):
    fleet["n01"].set_health(3, remap_failed=True)
    await fleet.run_for(1)
    fleet.nodes[0].pause = Pause("alice", fleet.now, "")
    fleet["n01"].lose_driver("paused")
    await fleet.run_for(10)
    assert (fleet.rules("n01"), fleet.nodes[0].state) == (["paused", "remap-failed"], CRITICAL)
    fleet["n01"].reachable = False
    await fleet.run_for(10)
    assert fleet.rules("n01") == ["unreachable", "remap-failed"]


async def test_a_hot_rack_is_said_once_and_no_drain_is_advised(make_fleet):
    racks = {f"r{n}": f"n[{4 * n + 1:02}-{4 * n + 4:02}]" for n in range(5)}
    fleet = make_fleet("n[01-20]", racks=racks)
    for name in ("n01", "n02", "n03", "n04", "n09"):
        fleet[name].read(temperature_c=88, holdback=ThrottleReason.THERMAL)
    await fleet.run_for(15)
    assert [notice.summary for notice in fleet.notices] == [
        "rack r0 runs hot: 24 °C above its peers"
    ]
    assert [node.name for node in fleet.nodes if node.state is not OK] == ["n09"]
    assert not any(finding.advises_drain for finding in fleet.nodes[0].findings)
    fleet["n02"].read(6, temperature_c=99)  # and this one has a fault of its own besides
    await fleet.run_for(6)
    assert [(f.gpu, f.advises_drain) for f in fleet.nodes[1].findings if f.is_fault] == [(6, True)]


async def test_a_closed_or_absent_source_is_one_notice(fleet):
    for node in fleet.script.values():
        node.set_identity(kernel_log=None)
    fleet.nodes[0].ports_seen_active.clear()
    fleet["n01"].set_health(ports=())
    await fleet.run_for(1)
    assert fleet.all_findings() == {}
    assert [(notice.severity, notice.summary) for notice in fleet.notices] == [
        ("info", "kernel log unreadable on 12 nodes"),
        ("info", "no InfiniBand on 1 node"),
    ]


async def test_nodes_that_are_not_expected_to_answer_say_why(make_fleet):
    due = datetime.date.today() + datetime.timedelta(days=9)
    fleet = make_fleet("n[1-2]", tranches=[{"name": "t2", "nodes": "n1", "due": due}])
    fleet.nodes[1].scheduled = SchedulerNode(
        name="n2", state="idle", flags=frozenset({"powered_down"})
    )
    fleet["n1"].reachable = fleet["n2"].reachable = False
    await fleet.run_for(1)
    assert fleet.all_findings() == {
        "n1": ["not delivered yet"],
        "n2": ["powered down by the scheduler"],
    }
    assert all(node.set_aside and node.state is UNKNOWN for node in fleet.nodes)


async def test_throttling_that_comes_and_goes_is_found(fleet):
    for _ in range(3):
        for holdback in (ThrottleReason.THERMAL, 0):
            fleet["n01"].read(0, holdback=holdback)
            await fleet.run_for(2)
    assert fleet.rules("n01") == ["thermal-slowdown"]


async def test_a_fault_that_is_in_sight_clears_while_the_gpus_are_not(fleet):
    fleet["n01"].lose_driver("denied")
    fleet["n01"].set_port(0, state="down")
    await fleet.run_for(1)
    fleet["n01"].set_port(0, state="active")
    await fleet.run_for(1)
    assert fleet.rules("n01") == ["driver-unreadable"]


async def test_a_port_that_a_reboot_renames_has_not_gone(fleet):
    fleet["n01"].set_identity(boot_id="second-boot")
    fleet["n01"].set_port(0, name="mlx5_bond_0/1")
    await fleet.run_for(2)
    assert fleet.all_findings() == {}


async def test_a_node_with_no_way_to_hear_xids_is_not_passed_over(fleet):
    fleet["n01"].set_identity(kernel_log=None)
    fleet["n01"].set_health(0, reports_xids=False)
    await fleet.run_for(1)
    assert [(notice.rule, notice.blind) for notice in fleet.notices] == [("no-xids", True)]


@pytest.mark.parametrize(
    ("in_log", "in_nvml", "summary"),
    [
        (True, False, "GPU 3 fell off the bus (Xid 79)"),
        (True, True, "GPU 3 fell off the bus (Xid 79)"),
        (False, True, "GPU 3 is lost: it fell off the bus"),
    ],
)
async def test_a_gpu_that_was_lost_before_it_was_seen_is_named_by_its_number(
    make_fleet, in_log, in_nvml, summary
):
    fleet = make_fleet()
    fleet["n01"].set_identity(3, uuid=None, serial=None, pci=None)
    fleet["n01"].set_health(3, state="lost")
    if in_log:
        fleet["n01"].log(f"NVRM: Xid ({GPU3}): 79, GPU has fallen off the bus.")
    if in_nvml:
        fleet["n01"].nvml_xid(3, 79)
    await fleet.run_for(2)
    assert fleet.all_findings() == {"n01": [summary]}


async def test_a_first_report_in_the_middle_of_a_tick_is_not_stale(make_fleet):
    fleet = make_fleet()
    review = fleet._review_nodes

    def hear_meanwhile(now):
        fleet.receive(fleet._batch())
        yield from review(now)

    fleet._review_nodes = hear_meanwhile
    await fleet.tick(fleet.now)
    assert fleet.rules("n01") == ["connecting"]
    await fleet.run_for(1)
    assert fleet.all_findings() == {}
