"""The amdgpu reader, on made-up sysfs trees and on real nodes' files."""

import errno
import json
import os
import shutil
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputui.demo.amdgpu_files import metrics_table
from gputui.node import amdgpu_gpu, amdgpu_kfd, amdgpu_metrics, sysfs
from gputui.node.amdgpu_backend import AmdgpuBackend
from gputui.node.backend import SAMPLES_PER_HEALTH
from gputui.node.backends import backend_of
from gputui.node.files import Files
from gputui.node.wire import ThrottleReason
from tests.support.amd import AmdNode
from tests.support.needs import ROOT, SAMPLES, need_path
from tests.support.waiting import until

BUSY = {"util_pct": 98, "memory_util_pct": 41, "memory_mib": 150_000, "hotspot_c": 83}
BUSY |= {"memory_c": 61, "power_w": 744, "clock_mhz": 1410, "memory_clock_mhz": 1300}


class WatchedFiles(Files):
    def __init__(self, node):
        super().__init__(str(node.path("/")))
        self.paths, self.fails = [], lambda path: None

    def read(self, path):
        self.paths.append(path)
        if number := self.fails(path):
            raise OSError(number, os.strerror(number))
        return super().read(path)


class Reader:
    def __init__(self, node):
        self.files = WatchedFiles(node)
        self.backend = AmdgpuBackend(self.files)
        self.info = self.backend.read_info()
        self.readers = self.backend.readers(self.info.gpu_count)

    def sample(self, gpu=0):
        """Everything that is known of it, by name."""
        state, identity, health, values = self.readers[gpu]()
        named = {metric.name.lower(): v for metric, v in values.items() if v is not None}
        return {"state": state, **identity, **health, **named}

    def health(self, gpu=0):
        return [self.sample(gpu) for _ in range(SAMPLES_PER_HEALTH)][-1]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a busy machine does not make an ordinary file look blocked."""
    monkeypatch.setattr(sysfs, "_WAIT_S", 60)


@pytest.fixture
def node(hardware):
    return AmdNode(hardware, 2, **BUSY)


def expected(name):
    return json.loads(need_path(SAMPLES / "amd/expected.json").read_text())[name]


@pytest.mark.slow
@pytest.mark.parametrize("old_python", [False, True], ids=["this Python", "Python 3.6"])
def test_the_agent_reads_a_node(hardware, start, old_python):
    node = AmdNode(hardware, **BUSY)
    if old_python:
        hardware.launch_with(need_path(ROOT / ".tools/python3.6/bin/python"), driver=False)
    node.set(2, pid=4242, errors={("umc", "ce"): 7, ("gfx", "ce"): 1}, bad_pages="RR")
    hardware.write("/proc/4242/cgroup", "0::/system.slice/slurmstepd.scope/job_4711/step_0")
    node.log(3, "MEM ECC is active.")
    node.log(3, "GPU reset begin!")
    agent = start().settled()
    agent.read_until(lambda: any(p.job for p in agent.health.gpus[2].processes))
    agent.read_until(lambda: agent.kernel_lines and None not in list(agent.gpu(7).values())[:9])

    inventory, gpu, health = agent.inventory, agent.inventory.gpus[2], agent.health.gpus[2]
    assert (inventory.vendor, inventory.gpus_on_bus) == ("amd", 8)
    assert (gpu.vendor, gpu.model, gpu.pci) == ("amd", "AMD Instinct MI300X", "0000:3d:00.0")
    assert (gpu.temperature_limit_c, gpu.shutdown_temperature_c) == (100, 110)
    assert (health.ecc_corrected, health.remapped_rows, health.gpu_links_up) == (8, 2, 7)
    assert [(p.pid, p.job, p.memory_mib) for p in health.processes] == [(4242, "4711", 150_000)]
    assert list(agent.gpu(7).values())[:9] == [98, 41, 150_000, 83, 61, 17, 744, 1410, 1300]
    assert [line.text[-16:] for line in agent.kernel_lines] == ["GPU reset begin!"]
    assert not hardware.ever_opened_by


def test_a_real_mi350x(hardware):
    right, source = expected("mi350x-vf"), SAMPLES / "amd/mi350x-vf"
    node = AmdNode(hardware, 0)
    folder = f"/sys/bus/pci/devices/{right['pci']}/"
    shutil.copytree(source / "device", node.path(folder), copy_function=shutil.copyfile)
    node.path(folder).chmod(0o755)
    hardware.write(
        folder + "hwmon/hwmon0/power1_input", (source / "hwmon/power1_input").read_text()
    )
    hardware.write(
        amdgpu_kfd.TOPOLOGY + "1/properties", (source / "kfd/properties_node1").read_text()
    )
    hardware.write(folder + "vendor", "0x1002")
    hardware.write(folder + "device", "0x" + right.pop("device_id"))
    node.path(folder + "driver").symlink_to("../../../bus/pci/drivers/amdgpu")
    read = Reader(node).sample()
    assert {key: read[key] for key in right} == right
    assert (read["state"], read["model"]) == ("ok", "AMD Instinct MI350X VF")
    assert not {"temperature_c", "util_pct", "serial", "ecc_uncorrected"} & read.keys()


@pytest.mark.parametrize("name", ["kfd-mi210.txt", "kfd-mi300x-cpx.txt"])
def test_hips_order_on_real_nodes(hardware, name):
    right, texts = expected(name), {}
    for line in (SAMPLES / "amd" / name).read_text().splitlines():
        path, _, text = line.partition(":")
        texts[path] = texts.get(path, "") + text + "\n"
    for path, text in texts.items():
        hardware.write(amdgpu_kfd.TOPOLOGY + path, text)
    partitions = amdgpu_kfd.partitions(Files(str(hardware.folder / "root")))
    assert len(partitions) == right["kfd_gpu_nodes"]
    assert list(dict.fromkeys(each.pci for each in partitions)) == right["pci_in_hip_order"]


def test_the_figures_of_a_real_mi300x_in_a_table(node):
    right = expected("exporter-mi300x-vf.json")
    real = json.loads((SAMPLES / "amd/exporter-mi300x-vf.json").read_text())
    stats, lifetime = real["Stats"], real["Stats"]["ViolationStats"]
    for name in ("hwmon/*/temp2_input", "hwmon/*/temp3_input", "hwmon/*/power1_input"):
        node.file(0, name).unlink()
    reader = Reader(node)
    for elapsed in (0, 1000):
        fields = {
            "power_w": stats["PackagePower"],
            "hotspot_c": stats["Temperature"]["JunctionTemperature"],
            "memory_c": stats["Temperature"]["MemoryTemperature"],
            "pcie_tenths_gts": 10 * real["Status"]["PCIeStatus"]["Speed"],
            "ticks": lifetime["CurrentAccumulatedCounter"] + elapsed,
            "power_cap_ticks": lifetime["PPTResidencyAccumulated"],
            "socket_heat_ticks": lifetime["SocketThermalResidencyAccumulated"],
        }
        table = metrics_table(9, {name: [value] for name, value in fields.items()})
        node.file(0, "gpu_metrics").write_bytes(table)
        read = reader.sample()
    for key in ("power_w", "temperature_c", "memory_temperature_c", "pcie_gen"):
        assert read[key] == right[key]
    assert (read["holdback"], read.get("pcie_rx_mbs")) == (0, right["pcie_rx"])


def test_a_tagged_table_is_read_by_its_tags():
    def entry(tag_id, kind, layout, *values):
        tag = 2 << 24 | kind << 20 | tag_id << 10 | len(values)
        return struct.pack(f"<Q{len(values)}{layout}", tag, *values)

    entries = [
        entry(60, 0, "B", 1, 2, 3),  # not one of ours, and of an odd length
        entry(0, 3, "h", 77),
        entry(1, 3, "h", -1),
        entry(9, 6, "Q", 5 << 32),
        entry(31, 2, "H", 1, 0, 0xFFFF),
        entry(3, 2, "H", 0xFFFF),
        struct.pack("<Q", 15 << 20 | 1),  # of an unknown type, so the rest cannot be found
        entry(4, 2, "H", 50),
    ]
    body = struct.pack("<i", len(entries)) + b"".join(entries)
    assert amdgpu_metrics.parse(struct.pack("<HBB", len(body) + 4, 1, 9) + body) == {
        "hotspot_c": [77],
        "ticks": [5 << 32],
        "link_states": [1, 0, None],
    }


@given(st.integers(0, 11), st.binary(max_size=400), st.integers(0, 400))
def test_a_table_that_is_cut_short_only_loses_fields(revision, body, length):
    table = struct.pack("<HBB", 404, 1, revision) + body
    assert amdgpu_metrics.parse(table[:length]).items() <= amdgpu_metrics.parse(table).items()


@pytest.mark.parametrize("revision", [6, 7, 8, 9])
@pytest.mark.parametrize(
    ("counter", "growth", "reasons"),
    [
        ("power_cap_ticks", 900, ThrottleReason.POWER_CAP),
        ("memory_heat_ticks", 400, ThrottleReason.THERMAL),
        ("socket_heat_ticks", 5, 0),
        ("prochot_ticks", 1000, ThrottleReason.HARDWARE_THERMAL),
    ],
)
def test_throttling_is_a_counters_growth_across_its_wrap(node, revision, counter, growth, reasons):
    near_wrap = 2**32 - 3
    node.set(metrics_revision=revision, ticks={"ticks": near_wrap, counter: near_wrap})
    reader = Reader(node)
    assert "holdback" not in reader.sample()
    node.set(ticks={"ticks": 997, counter: growth - 3})
    assert reader.sample()["holdback"] == reasons
    node.set(ticks={"ticks": 10, counter: 1})  # a reset has restarted them
    assert "holdback" not in reader.sample()


def test_an_mi200s_throttle_bits():
    def reasons(bits):
        table = amdgpu_metrics.parse(metrics_table(3, {"throttle_bits": [bits]}))
        return amdgpu_metrics.throttle_reasons({}, table)

    assert [reasons(bits) for bits in (0, 1, 1 << 17, 1 << 36, 2**64 - 1)] == [0, 4, 4, 8, None]


def test_an_unknown_table_costs_only_what_it_alone_gives(node):
    whole = Reader(node).sample()
    node.file(0, "gpu_metrics").write_bytes(struct.pack("<HBB", 400, 1, 10) + bytes(396))
    read = Reader(node).sample()
    assert read == {key: value for key, value in whole.items() if key != "gpu_links_up"}


LOST_WITH = {
    "gpu_busy_percent": {"util_pct"},
    "mem_info_vram_used": {"memory_used_mib"},
    "hwmon/*/temp3_input": {"memory_temperature_c"},
    "hwmon/*/power1_input": {"power_w"},
    "pp_dpm_mclk": {"memory_clock_mhz"},
    "current_link_width": {"pcie_width"},
    "serial_number": {"serial"},
    "ras/aca_gfx": {"ecc_corrected", "ecc_uncorrected"},
    "ras/aca_xgmi_wafl": {"gpu_link_errors", "gpu_link_uncorrected"},
}


@pytest.mark.parametrize("name", LOST_WITH)
@pytest.mark.parametrize("damage", [None, b"", b"\xff\xfe-1 x", b"9" * 5000])
def test_a_bad_file_costs_one_value_on_one_gpu(node, name, damage):
    for gpu in (0, 1):
        node.file(gpu, "gpu_metrics").unlink()
    reader = Reader(node)
    whole = [reader.health(0), reader.health(1)]
    path = node.file(0, name)
    path.unlink() if damage is None else path.write_bytes(damage)
    lost = LOST_WITH[name] - {"serial"}  # an identity is kept once it is known
    assert reader.health(0) == {key: v for key, v in whole[0].items() if key not in lost}
    assert reader.health(1) == whole[1]


@pytest.mark.slow
def test_a_file_that_blocks_costs_its_own_value_until_it_answers(node, monkeypatch):
    monkeypatch.setattr(sysfs, "_WAIT_S", 0.2)
    reader = Reader(node)
    whole = until(lambda: "memory_used_mib" in (read := reader.sample()) and read)
    path = node.file(0, "mem_info_vram_used")
    path.unlink()
    os.mkfifo(path)
    until(lambda: whole.keys() - reader.sample().keys() == {"memory_used_mib"})
    reader.files.paths.clear()
    assert reader.health()["state"] == "ok"
    assert not any(each.endswith(path.name) for each in reader.files.paths)
    with path.open("w"):
        node.set(0, memory_mib=7)
    until(lambda: reader.sample().get("memory_used_mib") == 7)


def test_files_that_a_read_disturbs_are_never_read_and_ras_seldom(node):
    for name in ("xgmi_error", "pcie_bw"):
        node.file(0, name).write_text("0")
    reader = Reader(node)
    reader.health()
    names = [path.rpartition("/")[2] for path in reader.files.paths]
    assert {"xgmi_error", "pcie_bw"}.isdisjoint(names)
    assert (names.count("aca_umc"), names.count("gpu_metrics")) == (1, SAMPLES_PER_HEALTH)


@pytest.mark.parametrize(
    ("number", "runtime_status", "state"),
    [
        (errno.EPERM, "active", "resetting"),
        (errno.EBUSY, "active", "resetting"),
        (errno.EPERM, "suspended", "ok"),
        (errno.EACCES, "active", "denied"),
        (errno.EINVAL, "active", "unreadable"),
    ],
)
def test_why_a_gpu_gives_no_reading(node, hardware, number, runtime_status, state):
    hardware.write(node.gpus[0].folder + "power/runtime_status", runtime_status)
    reader = Reader(node)
    model = reader.sample()["model"]
    reader.files.fails = lambda path: "mem_info" not in path and "runtime" not in path and number
    assert (reader.sample()["state"], reader.sample()["model"]) == (state, model)
    reader.files.fails = lambda path: None
    assert reader.sample()["util_pct"] == 98


def test_a_reset_that_never_ends_is_a_hang(node, monkeypatch):
    monkeypatch.setattr(amdgpu_gpu, "_RESETS_WITHIN_S", 0.01)
    reader = Reader(node)
    reader.files.fails = lambda path: errno.EPERM
    until(lambda: reader.sample()["state"] == "hung")


def test_a_gpu_that_leaves_the_bus_keeps_its_number(node):
    reader = Reader(node)
    reader.sample(0)
    shutil.rmtree(node.path(node.gpus[0].folder))
    assert reader.backend.read_info().gpu_count == 2
    assert [reader.sample(gpu)["state"] for gpu in (0, 1)] == ["lost", "ok"]


def test_errors_by_block_and_bad_pages(node):
    errors = {("umc", "ue"): 1, ("sdma", "ue"): 2, ("umc", "de"): 3, ("xgmi_wafl", "ce"): 1533}
    node.set(0, errors=errors, bad_pages="RRPF")
    node.file(0, "ras/aca_sdma").rename(node.file(0, "ras/sdma_err_count"))
    read = Reader(node).sample()
    names = ("ecc_uncorrected", "ecc_corrected", "ecc_deferred", "gpu_link_errors", "remapped_rows")
    assert [read[name] for name in names] == [3, 0, 3, 1533, 2]
    assert (read["remap_pending"], read["remap_failed"]) == (True, True)
    node.file(0, "ras/aca_umc").write_text("Query currently inaccessible\n")
    assert "ecc_uncorrected" not in Reader(node).sample()


def test_a_silent_block_hides_no_new_error_of_another(node):
    reader = Reader(node)
    node.set(0, errors={("gfx", "ue"): 2})
    seen = [reader.health().get("ecc_uncorrected")]
    for umc in (0, 1):
        node.set(0, errors={("umc", "ue"): umc})
        node.file(0, "ras/aca_gfx").write_text("Query currently inaccessible\n")
        seen.append(reader.health().get("ecc_uncorrected"))
    assert seen == [2, None, 3]


def test_the_old_errors_of_a_block_that_appears_late_are_no_growth(node):
    reader = Reader(node)
    seen = [reader.health()["ecc_uncorrected"]]
    for count in (5, 6, 0, 1):  # its count restarts in between
        node.file(0, "ras/aca_vcn").write_text(f"ue: {count}\nce: 0\n")
        seen.append(reader.health()["ecc_uncorrected"])
    assert seen == [0, 0, 1, 0, 1]


def test_a_link_with_no_state_is_not_counted_as_down(node):
    reader, seen = Reader(node), []
    for last in (1, 0xFFFF, 0):
        node.set(0, link_states=(0xFFFF, 1, 1, 1, 1, 1, 1, last))
        seen.append(reader.health().get("gpu_links_up"))
    assert seen == [7, None, 6]


@pytest.mark.parametrize("name", ["class", "vendor", "device"])
def test_a_bad_file_renumbers_no_gpu(node, name):
    node.file(0, "subsystem_vendor").write_text("0x1002\n")
    node.file(0, name).write_text("")
    reader = Reader(node)
    assert [reader.sample(gpu)["pci"] for gpu in (0, 1)] == [gpu.pci for gpu in node.gpus]


@pytest.mark.parametrize("text", ["", "x", "-1"])
def test_a_process_of_unknown_size_still_uses_its_gpu(node, hardware, text):
    node.set(0, util_pct=0)
    hardware.write(f"{amdgpu_kfd.PROCESSES}41/vram_{node.gpus[0].kfd_gpu_id}", text)
    reader = Reader(node)
    read = [reader.health() for _ in range(3)][-1]
    assert (read["processes"], read["memory_held"]) == ([{"pid": 41, "memory_mib": None}], False)
    assert reader.sample(1)["processes"] == []


def test_a_gpu_reads_only_its_own_sizes(node, hardware):
    for gpu in node.gpus:
        hardware.write(f"{amdgpu_kfd.PROCESSES}41/vram_{gpu.kfd_gpu_id}", "4096")
    reader = Reader(node)
    reader.sample(0)
    sizes = [path for path in reader.files.paths if path.startswith(amdgpu_kfd.PROCESSES)]
    assert sizes == [f"{amdgpu_kfd.PROCESSES}41/vram_{node.gpus[0].kfd_gpu_id}"]


def test_the_narrowest_pcie_hop_counts(node):
    node.set(0, pcie_width=8)
    node.file(1, "current_link_speed").write_text("16.0 GT/s PCIe\n")
    reader = Reader(node)
    links = [(read["pcie_width"], read["pcie_gen"]) for read in map(reader.sample, (0, 1))]
    assert links == [(8, 5), (16, 4)]


def test_processes_on_partitions_and_on_hidden_gpus(node, hardware):
    hardware.write(amdgpu_kfd.TOPOLOGY + "20/properties", "simd_count 152\nlocation_id 1281\n")
    hardware.write(amdgpu_kfd.TOPOLOGY + "20/gpu_id", "777")
    node.file(0, "current_compute_partition").write_text("CPX\n")
    own, other = (gpu.kfd_gpu_id for gpu in node.gpus)
    for gpu_id, size in ((own, 1 << 20), (777, 2 << 20), (other, 0)):
        hardware.write(f"{amdgpu_kfd.PROCESSES}41/vram_{gpu_id}", str(size))
    reader = Reader(node)
    read = reader.sample(0)
    assert (read["partitioned"], read["partition_mode"]) == (True, "CPX/NPS1")
    assert (read["processes"], reader.sample(1)["processes"]) == (
        [{"pid": 41, "memory_mib": 3}],
        [],
    )
    shutil.rmtree(node.path(amdgpu_kfd.TOPOLOGY))
    assert Reader(node).sample(1)["processes"] == [{"pid": 41, "memory_mib": None}]


@pytest.mark.parametrize(
    ("state", "is_held"),
    [({}, True), ({"pid": 7}, False), ({"util_pct": 60}, False), ({"memory_mib": 285}, False)],
)
def test_memory_that_no_process_holds(node, state, is_held):
    node.set(0, **{"util_pct": 0} | state)
    reader = Reader(node)
    assert [reader.health()["memory_held"] for _ in range(3)] == [False, False, is_held]


def test_the_back_end_follows_the_gpus_on_the_bus(hardware):
    files = Files(str(hardware.folder / "root"))
    folder = "/sys/bus/pci/devices/0000:01:00.0/"
    for name, text in (("vendor", "0x1002"), ("class", "0x030000"), ("uevent", "DRIVER=radeon")):
        hardware.write(folder + name, text)
    assert backend_of(files).vendor == "nvidia"
    hardware.write(folder + "uevent", "DRIVER=amdgpu")  # the CPU's own graphics
    hardware.on_bus("0000:02:00.0", 0x030200)
    assert backend_of(files).vendor == "nvidia"
    node = AmdNode(hardware, 2)
    assert (backend_of(files).vendor, Reader(node).info.gpu_count) == ("amd", 2)
    for gpu in (0, 1):
        node.file(gpu, "uevent").write_text("")
    assert (backend_of(files).vendor, Reader(node).info.state) == ("amd", "not-loaded")
