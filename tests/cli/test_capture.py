"""`doctor --capture` keeps a node's raw answers and no identifier, and `explain` replays them."""

import errno
import json
import os
import re

import pytest

from gputui.demo.amdgpu_files import metrics_table
from gputui.diagnosis.kernel_lines import parse_bare_message
from gputui.node.amdgpu_kfd import TOPOLOGY
from gputui.node.scrubbing import scrubbed
from tests.support.amd import AmdNode
from tests.support.needs import SAMPLES, need_path

UUID = "7f3a91c2-55de-4b0a-9c11-0e2f6a7b8c9d"
SECRETS = [
    *(UUID, "1654023011234", "alice", "hunter2", "4711", "acme", "10.77.4.12", "0c:42:a1:5e:7b:01"),
    "first-boot",
]


@pytest.fixture
def capture(gputui, hardware, tmp_path):
    (tmp_path / "site.toml").write_text(f'[fleet]\npython = "{hardware.launcher}"')

    def capture():
        path = tmp_path / "node.json"
        gputui("doctor", "-w", "localhost", "--capture", path)
        return path

    return capture


def findings(ran):
    return {(f["rule"], f["gpu"]) for f in ran["findings"] if f["severity"] != "info"}


def test_a_replay_finds_what_the_live_node_shows_and_names_nobody(gputui, hardware, capture):
    hardware.set(0, uuid=f"GPU-{UUID}", serial=1654023011234, pid=900, remap_failed=1)
    hardware.set(1, pcie_width=4, fabric_health=1)
    hardware.set(2, error=15)
    hardware.set(gpm=1, gpm2=88)
    hardware.on_bus("0000:c0:00.0", 0x068000)
    hardware.port("mlx5_0", link_downed=255)
    hardware.write("/proc/900/comm", "acme_train")
    hardware.write("/proc/900/environ", "TOKEN=hunter2\0SLURM_JOB_ID=4711\0USER=alice")
    hardware.write("/proc/self/cgroup", "0::/user.slice/user-4711.slice/alice")
    hardware.write("/proc/self/mounts", "10.77.4.12:/acme /mnt/acme nfs rw,addr=10.77.4.12 0 0")
    hardware.log("NVRM: Xid (PCI:0000:40:00): 48, pid=900, name=acme_train, DBE", uptime_s=900)
    hardware.log("Out of memory: Killed process 901 (acme_eval) total-vm:1kB, UID:4711")
    path = capture()

    assert [secret for secret in SECRETS if secret in path.read_text()] == []
    answers = json.loads(path.read_text())["gpus"][0]["answers"]
    assert (answers["PowerUsage"], answers["field 82"], answers["gpm 2"]) == (640_000, 70, 88)
    assert (answers["MarginTemperature"], answers["GpuFabricInfoV"]["clusterUuid"]) == (
        {"error": 3},
        None,
    )
    [live] = gputui("status", "-w", "localhost", "--window", 0, "--json").json["nodes"]
    replayed = gputui("explain", path, "--json")
    assert (replayed.code, replayed.json["cause"]) == (1, "hardware")
    assert findings(replayed.json) == findings(live)
    assert findings(live) == {
        ("remap-failed", 0),
        ("pcie-narrow", 1),
        ("fabric-degraded", 1),
        ("gpu-lost", 2),
        ("xid-48", 3),
        ("fabric-manager-down", None),
        ("host-oom", None),
    }


@pytest.mark.parametrize(
    "line",
    [
        f"NVRM: GPU at PCI:0000:91:00: GPU-{UUID}",
        "NVRM: GPU Board Serial Number: 1654023011234",
        "watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [acme_train:12]",
        "INFO: task acme_train:12 blocked for more than 120 seconds.",
        "nvme nvme1: new ctrl: NQN nqn.2020-01.com.acme:vol, addr 10.77.4.12:4420",
        "mlx5_core 0000:5e:00.0 eth0: set mac 0c:42:a1:5e:7b:01",
        "oom-kill:constraint=NONE,task_memcg=/slurm/uid_4711/job_1,task=acme_train,pid=3,uid=4711",
        "amdgpu 0000:8b:00.0: fault (for process acme_train pid 18 thread acme:cs0 pid 1)",
        "amdgpu 0000:8b:00.0: amdgpu:  Process acme pid 18 thread acme io pid 19",
        "EXT4-fs (md0): error on kiln-07",
    ],
    ids=range(10),
)
def test_identifiers_leave_a_kernel_line_and_pci_addresses_stay(line):
    raw = {"gpus": [], "files": {}, "folders": {}, "mounts": [], "kernel_lines": [[1, 0, line]]}
    [(_, _, text)] = scrubbed(raw, "kiln-07.example.com")["kernel_lines"]
    assert [secret for secret in (*SECRETS, "kiln") if secret in text] == []
    assert text.count("0000:") == line.count("0000:")


def test_scrubbing_changes_the_meaning_of_no_real_amdgpu_line():
    log = need_path(SAMPLES / "amd/kernel.log").read_text()
    lines = [[0, 0, re.sub(r"^\[[^]]*\d\] ", "", line)] for line in log.splitlines()]
    raw = {"gpus": [], "files": {}, "folders": {}, "mounts": [], "kernel_lines": lines}

    def meanings(capture):
        parsed = (parse_bare_message(text) for *_, text in capture["kernel_lines"])
        return [each and (each.kind, each.code, each.pci) for each in parsed]

    assert "python" not in str(scrubbed(raw, "kiln"))
    assert meanings(scrubbed(raw, "kiln")) == meanings(raw)


@pytest.mark.slow
def test_an_amd_node_replays_through_its_own_reader_and_names_nobody(gputui, hardware, capture):
    node = AmdNode(hardware, 4, util_pct=99, memory_mib=150_000, pid=900)
    node.set(0, bad_pages="RF")
    node.set(1, pcie_width=4)
    node.file(2, "pp_dpm_mclk").unlink()
    node.file(2, "gpu_busy_percent").unlink()
    node.file(2, "gpu_busy_percent").mkdir()
    node.file(3, "unique_id").unlink()  # so that its id comes from kfd
    with node.path(f"{TOPOLOGY}{node.gpus[0].kfd_node}/properties").open("a") as properties:
        properties.write("hive_id 1654023011234\n")
    hardware.write("/proc/900/comm", "acme_train")
    hardware.write("/proc/900/environ", "TOKEN=hunter2\0SLURM_JOB_ID=4711\0USER=alice")
    node.log(3, "ring comp_1.0.0 timeout, signaled seq=2, emitted seq=4")
    node.log(3, "[gfxhub0] retry page fault (for process acme_train pid 900 thread acme pid 900)")
    path = capture()

    ids = [(gpu.serial, str(gpu.unique_id), f"{gpu.unique_id:x}") for gpu in node.gpus]
    secrets = [*SECRETS, *(each for forms in ids for each in forms)]
    assert [secret for secret in secrets if secret in path.read_text()] == []
    saved = json.loads(path.read_text())
    reads, folder = saved["sysfs"]["reads"], node.gpus[2].folder
    assert reads[folder + "gpu_metrics"] == [
        {"hex": node.file(2, "gpu_metrics").read_bytes().hex()}
    ]
    assert reads[folder + "pp_dpm_mclk"] == [{"errno": errno.ENOENT}]
    assert reads[folder + "gpu_busy_percent"] == [{"errno": errno.EISDIR}]
    own_id = int(reads[folder + "unique_id"][0], 16)
    assert f"unique_id {own_id}\n" in reads[f"{TOPOLOGY}{node.gpus[2].kfd_node}/properties"][0]
    [live] = gputui("status", "-w", "localhost", "--window", 2, "--json").json["nodes"]
    replayed = gputui("explain", path, "--json").json
    assert findings(replayed) == findings(live) >= {("remap-failed", 0), ("pcie-narrow", 1)}
    assert "4 × AMD Instinct MI300X" in replayed["summary"]

    # What only a real driver does: counters that grow, and reads that a reset refuses.
    reads[folder + "gpu_metrics"] = [
        {"hex": metrics_table(7, {"ticks": [n], "prochot_ticks": [n]}).hex()} for n in (0, 500)
    ]
    reads |= {name: [{"errno": errno.EPERM}] for name in reads if node.gpus[1].folder in name}
    reads[node.gpus[1].folder + "vendor"] = ["0x1002"]
    reads[node.gpus[1].folder + "class"] = ["0x120000"]
    saved["sysfs"]["links"][node.gpus[1].folder + "driver"] = "amdgpu"
    saved["sysfs"]["present"].append(node.gpus[1].folder)
    later = gputui("explain", "-", "--json", stdin=json.dumps(saved).encode()).json["findings"]
    assert {("gpu-resetting", None), ("thermal-emergency", 2)} <= {
        (f["rule"], f["gpu"]) for f in later
    }

    for damaged in (
        saved | {"vendor": "intel"},
        json.loads(json.dumps(saved).replace('"hex": "', '"hex": "z')),
    ):
        ran = gputui("explain", "-", stdin=json.dumps(damaged).encode())
        assert (ran.code, "damaged, or from a newer gputui" in ran.err) == (2, True)


@pytest.mark.slow
def test_doctor_names_amdgpu_and_a_file_that_blocks_costs_a_capture_nothing_else(
    gputui, hardware, capture
):
    node = AmdNode(hardware, 1)
    node.file(0, "current_compute_partition").write_text("CPX\n")
    node.file(0, "ras/aca_umc").unlink()
    os.mkfifo(node.file(0, "ras/aca_umc"))
    reads = json.loads(capture().read_text())["sysfs"]["reads"]
    assert reads[node.gpus[0].folder + "ras/aca_umc"] == [{"errno": -1}]
    said = gputui("doctor", "-w", "localhost").out
    assert re.search(r"amdgpu +localhost: 1 × AMD Instinct MI300X in CPX/NPS1, driver 6.10.5", said)
    assert "not judged: error counts\n" in said
    assert not re.search(r"(?i)nvml|xid", said)
    steps = gputui("doctor", "-w", "localhost", "--json").json["steps"]
    assert {step["link"] for step in steps if step["title"] == "amdgpu"} == {"nvml"}


def test_a_driver_that_will_not_start_is_captured_too(gputui, hardware, capture):
    hardware.set(init="error 18")
    assert findings(gputui("explain", capture(), "--json").json) == {("driver-mismatch", None)}


def test_a_damaged_capture_is_refused_and_a_file_is_never_replaced(gputui, capture):
    path = capture()
    whole = path.read_text()
    again = gputui("doctor", "-w", "localhost", "--capture", path)
    assert (again.code, "is there already" in again.err, path.read_text()) == (2, True, whole)
    for damaged in (whole[:2000], whole.replace("640000", '"x"'), whole.replace(": 1,", ": 2,", 1)):
        ran = gputui("explain", "-", stdin=damaged.encode())
        assert (ran.code, "damaged, or from a newer gputui" in ran.err) == (2, True)


def test_a_capture_is_of_one_node_that_is_not_paused(gputui, tmp_path):
    ran = gputui("doctor", "-w", "n[1-2]", "--capture", tmp_path / "node.json")
    assert (ran.code, "Choose one with -w" in ran.err) == (2, True)
    gputui("pause", "localhost", "-w", "localhost", "--yes")
    ran = gputui("doctor", "-w", "localhost", "--capture", tmp_path / "node.json")
    assert (ran.code, "is paused" in ran.err, (tmp_path / "node.json").exists()) == (1, True, False)
