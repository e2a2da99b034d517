"""AMD's own rocm-smi and our reader, on the same made-up sysfs tree."""

import ast
import json
import os
import platform
import random
import struct
import subprocess
import sys

import pytest

from gputui.demo.amdgpu_files import TABLE_BYTES
from gputui.node import amdgpu_kfd, amdgpu_metrics
from gputui.node.amdgpu_gpu import AmdGpu
from gputui.node.files import Files
from gputui.node.wire import GpuMetric
from tests.support.amd import AmdNode
from tests.support.needs import ROOT, lacking, need_path, need_program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="ROCm is built for x86 alone"),
]

#: rocm-smi's name for each of our fields, with the first revision that has it.
NAMES = {
    "hotspot_c": ("temperature_hotspot", 3),
    "memory_c": ("temperature_mem", 3),
    "util_pct": ("average_gfx_activity", 3),
    "memory_util_pct": ("average_umc_activity", 3),
    "pcie_width": ("pcie_link_width", 3),
    "pcie_tenths_gts": ("pcie_link_speed", 3),
    "clock_mhz": ("current_gfxclk", 3),
    "memory_clock_mhz": ("current_uclk", 3),
    "power_w": ("current_socket_power", 4),
    "pcie_replays": ("pcie_replay_count_acc", 4),
    "link_read_kib": ("xgmi_read_data_acc", 4),
    "link_written_kib": ("xgmi_write_data_acc", 4),
    "ticks": ("accumulation_counter", 6),
    "prochot_ticks": ("prochot_residency_acc", 6),
    "power_cap_ticks": ("ppt_residency_acc", 6),
    "socket_heat_ticks": ("socket_thm_residency_acc", 6),
    "regulator_heat_ticks": ("vr_thm_residency_acc", 6),
    "memory_heat_ticks": ("hbm_thm_residency_acc", 6),
    "link_states": ("xgmi_link_status", 7),
}
ONLY_IN_1_3 = {"power_w": "average_socket_power", "throttle_bits": "indep_throttle_status"}


@pytest.fixture
def node(hardware):
    """With the further files that rocm-smi needs to start."""
    node = AmdNode(hardware, len(TABLE_BYTES))
    hardware.write("/sys/module/amdgpu/initstate", "live\n")
    node.path("/sys/bus/pci/drivers/amdgpu").mkdir(parents=True)
    for n, gpu in enumerate(node.gpus):
        for name in (f"card{n}", f"renderD{128 + n}"):
            node.file(n, f"drm/{name}").mkdir(parents=True)
            node.path(f"/sys/class/drm/{name}").mkdir(parents=True)
            node.path(f"/sys/class/drm/{name}/device").symlink_to(f"../../../..{gpu.folder}")
        hardware.write(f"{gpu.folder}hwmon/hwmon{gpu.kfd_node}/in2_label", "vddboard\n")
        kfd = node.path(f"{amdgpu_kfd.TOPOLOGY}{gpu.kfd_node}")
        with (kfd / "properties").open("a") as properties:
            properties.write(
                f"cpu_cores_count 0\ndrm_render_minor {128 + n}\nvendor_id 4098\nhive_id 1\n"
                "array_count 32\nsimd_arrays_per_engine 1\ncu_per_simd_array 10\n"
            )
        (kfd / "name").write_text("ip discovery\n")
        (kfd / "io_links").mkdir()
        (kfd / "p2p_links").mkdir()
    return node


def rocm_smi(node, *flags):
    """By PCI address. It runs in a mount namespace, where the made-up tree is /sys."""
    program = need_path(ROOT / ".tools/rocm-smi/bin/rocm-smi")
    if os.geteuid():
        lacking("root")
    script = 'mount --bind "$0" /sys && mount -t tmpfs none /dev/shm && exec "$@"'
    walls = [need_program("unshare"), "--mount", "sh", "-c", script, node.path("/sys")]
    output = subprocess.check_output(
        [*walls, sys.executable, program, "--json", "--showbus", *flags]
    )
    return {card["PCI Bus"].lower(): card for card in json.loads(output).values()}


def test_every_field_of_a_table_of_random_bytes(node):
    tables = {}
    for index, (revision, size) in enumerate(TABLE_BYTES.items()):
        table = struct.pack("<HBB", size, 1, revision) + random.Random(revision).randbytes(size - 4)
        node.file(index, "gpu_metrics").write_bytes(table)
        tables[node.gpus[index].pci] = revision, table
    cards = rocm_smi(node, "--showmetrics")
    for pci, (revision, table) in tables.items():
        shown = {name.partition(" (")[0]: value for name, value in cards[pci].items()}
        names = {ours: name for ours, (name, since) in NAMES.items() if revision >= since}
        names |= ONLY_IN_1_3 if revision == 3 else {}
        theirs = {ours: ast.literal_eval(shown[name]) for ours, name in names.items()}
        listed = {
            name: value if isinstance(value, list) else [value] for name, value in theirs.items()
        }
        assert amdgpu_metrics.parse(table) == listed, f"1.{revision}"


def test_the_files_of_each_gpu(node):
    for index in range(len(node.gpus)):
        node.set(index, util_pct=50 + index, memory_mib=9000 + index, clock_mhz=1400 + index)
    flags = "--showuse --showmeminfo vram --showuniqueid --showserial --showclocks --showmaxpower"
    files = Files(str(node.path("/")))
    cards = rocm_smi(node, *flags.split(), "--showvbios")
    assert len(cards) == len(node.gpus)
    for pci, card in cards.items():
        _, identity, _, values = AmdGpu(files, pci, list).read()
        assert int(card["GPU use (%)"]) == values[GpuMetric.UTIL_PCT]
        assert int(card["VRAM Total Used Memory (B)"]) >> 20 == values[GpuMetric.MEMORY_USED_MIB]
        assert int(card["VRAM Total Memory (B)"]) >> 20 == identity["memory_total_mib"]
        assert card["sclk clock speed:"] == f"({values[GpuMetric.CLOCK_MHZ]}Mhz)"
        assert card["mclk clock speed:"] == f"({values[GpuMetric.MEMORY_CLOCK_MHZ]}Mhz)"
        assert float(card["Max Graphics Package Power (W)"]) == identity["power_limit_w"]
        assert f"GPU-{int(card['Unique ID'], 16):016x}" == identity["uuid"]
        assert card["Serial Number"] == identity["serial"]
        assert card["VBIOS version"] == identity["firmware"]
