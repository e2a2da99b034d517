"""`reset` and `collect` on an AMD node, through a real sshd. Scripts play amd-smi and sudo."""

import os
import shutil
import zipfile

import pytest

from gputui.actions import evidence
from gputui.actions.action import Option
from gputui.actions.reset import Reset
from gputui.actions.reset_policy import Answer, Gpu, judge
from gputui.core.errors import GputuiError
from gputui.core.model import Outcome, Remedy, Result
from gputui.core.vendors import AMD, NVIDIA
from gputui.diagnosis.rules import gpus
from gputui.history import claims
from gputui.history.warranty import write_bundle
from gputui.node import reset as node_reset
from gputui.node.amdgpu_kfd import PROCESSES
from gputui.node.files import Files
from gputui.node.holders import find_holders
from gputui.recovery import chain
from tests.support.amd import AmdNode
from tests.support.hardware import Hardware
from tests.support.needs import ROOT, need_path

SUDO = '[ "$1" = -n ] || exit 9; shift; [ "$1" = -l ] || exec "$@"'
RESET = "echo 'GPU: 0'; echo '    GPU_RESET: Successfully reset GPU'"


@pytest.fixture
def amd(cluster):
    """It has only the programs that `install` gives it. Each notes its arguments."""
    node = AmdNode(hardware := cluster.node("mi1"), gpus=2)
    (folder := hardware.folder / "bin").mkdir()
    python = need_path(ROOT / ".tools/python3.6/bin/python")
    hardware.launch_with(python, before=f"export PATH={folder}", driver=False)
    install(node, "sudo", SUDO, log=os.devnull)
    return node


def install(node, program, lines, log="calls"):
    script = node.hardware.folder / "bin" / program
    script.write_text(f'#!/bin/sh\ncd {node.hardware.folder}\necho "$*" >> {log}\n{lines}\n')
    script.chmod(0o755)


def calls(node):
    log = node.hardware.folder / "calls"
    return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def site(make_site, cluster):
    return make_site(fleet={"ssh_config": cluster.ssh_config}, scheduler={"kind": "none"})


@pytest.mark.slow
async def test_one_gpus_reset_needs_and_takes_them_all(site, amd):
    install(amd, "amd-smi", RESET)
    amd.path(f"{PROCESSES}4242").mkdir()
    [result] = await Reset(site, {"mi1": "mi1"}, [1]).apply()
    assert (result.outcome, "pid 4242" in result.detail, calls(amd)) == ("refused", True, [])

    amd.path(f"{PROCESSES}4242").rmdir()
    action = Reset(site, {"mi1": "mi1"}, [1])
    await action.read()
    preview = action.preview(Option.by_flag)
    text = " ".join(note.text for block in preview.blocks for note in block)
    assert "`sudo -n amd-smi reset -G -g all`" in text
    assert ("so all are reset" in text, preview.options) == (True, [])
    assert action.question(["mi1"]) == "Reset every GPU of mi1?"
    assert await action.apply() == [Result("mi1", Outcome.RESET, "GPUs 0, 1")]
    assert calls(amd) == ["reset -G -g all"]
    assert list(site.store.operator_state().reset_at["mi1"]) == [None]

    action = Reset(site, {"mi1": "mi1"}, [1], vendors={"mi1": NVIDIA})
    await action.read()
    [result] = await action.apply()
    assert (result.outcome, len(calls(amd))) == ("refused", 1)


@pytest.mark.slow
async def test_a_reset_that_leaves_a_page_pending_or_memory_held_has_failed(site, amd):
    install(amd, "amd-smi", RESET)
    for state, words in [
        ({"bad_pages": "RP"}, "GPU 1 still needs a reset"),
        ({"bad_pages": "RR", "memory_mib": 147_000}, "GPU 1 still has memory held"),
    ]:
        amd.set(1, **state)
        [result] = await Reset(site, {"mi1": "mi1"}).apply()
        assert (result.outcome, words in result.detail) == ("failed", True), result
    assert site.store.operator_state().reset_at == {}


@pytest.mark.slow
def test_doctor_asks_sudo_about_amds_command(invoke, cluster, amd):
    for tool in ("sh", "env"):
        (amd.hardware.folder / "bin" / tool).symlink_to(shutil.which(tool))
    install(amd, "amd-smi", RESET)
    install(amd, "sudo", "")
    ran = invoke("doctor", "-w", "mi1", "-F", cluster.ssh_config, "--json")
    [step] = [step for step in ran.json["steps"] if step["link"] == "reset"]
    assert (step["verdict"], calls(amd)) == ("ok", ["-n -l -n amd-smi reset -G -g all"]), step


def test_the_read_back_waits_while_gpus_are_resetting(monkeypatch, tmp_path):
    states = iter(["resetting", "resetting", "ok"])

    class Sampler:
        def __init__(self, sources):
            pass

        def poll(self):
            health = {"state": next(states), "processes": []}
            return {"state": "ok", "gpus": [{"identity": {}, "health": health, "values": [0] * 40}]}

        def release(self):
            pass

    monkeypatch.setenv("GPUTUI_HOST_ROOT", str(tmp_path))
    monkeypatch.setattr(node_reset, "Sampler", Sampler)
    monkeypatch.setattr(node_reset, "_POLL_S", 0)
    answer = node_reset.reset({"argv": ["true"], "within_s": 60}, {})
    assert [gpu["state"] for gpu in answer["gpus"]] == ["ok"]


@pytest.mark.parametrize(
    ("status", "output", "words"),
    [
        (0, "GPU: 0\n    GPU_RESET: Failed to reset GPU\n", "(GPU_RESET: Failed to reset GPU)"),
        (0, "    GPU_RESET: [AMDSMI_STATUS_BUSY] Unable to reset GPU", "amd-smi failed"),
        (0, "Parameter '-G' is invalid. Run '--help' for more info. Error code: -2", "'-G'"),
        (1, "sudo: amd-smi: command not found", "whole path in reset_commands"),
        (203, "", "needs root"),
        (12, "", "reset_command failed"),
    ],
)
def test_amd_smi_can_fail_with_any_status(status, output, words):
    result = judge("n", Answer([Gpu("a", "ok")], [], status, output=output), [0], "sudo", AMD)
    assert (result.outcome, words in result.detail) == ("failed", True), result
    assert "nvidia" not in result.detail.lower()


def test_a_vendors_own_command_outranks_the_general_one(make_site):
    def commands(**recovery):
        settings = make_site(recovery=recovery).config.recovery
        return [" ".join(settings.reset_command_for(vendor)) for vendor in (NVIDIA, AMD)]

    assert commands() == ["sudo -n nvidia-smi -r -i", "sudo -n amd-smi reset -G -g"]
    assert commands(reset_command=["a"]) == ["a", "a"]
    assert commands(reset_command=["a"], reset_commands={"amd": ["b"]}) == ["a", "b"]
    with pytest.raises((GputuiError, ValueError), match="write nvidia or amd"):
        commands(reset_commands={"AMD": ["b"]})


def test_holders_are_kfds_processes_and_those_with_a_device_open(tmp_path):
    node = AmdNode(Hardware(tmp_path, tmp_path), gpus=1)
    for pid, name, device in [
        (1, "train", "/dev/kfd"),
        (2, "exporter", "/dev/dri/renderD128"),
        (3, "Xorg", "/dev/dri/card0"),
        (4, "rdcd", None),
        (5, "python3", None),  # another user's
        (6, "python3", None),
    ]:
        node.hardware.write(f"/proc/{pid}/comm", name)
        node.path(f"/proc/{pid}/fd").mkdir()
        if device:
            node.path(f"/proc/{pid}/fd/3").symlink_to(device)
    node.path(f"{PROCESSES}5").mkdir()
    assert [holder["pid"] for holder in find_holders(Files(str(node.path("/"))))] == [1, 2, 4, 5]


async def test_a_recovery_plans_to_reset_every_gpu(fleet):
    fleet["n01"].fit_amd()
    await fleet.run_for(2)
    fault = gpus.REMAP_PENDING.advising(Remedy.RESET, "").finding("", 0.0, gpu=3)
    amd, nvidia = (chain.case_of(node, [fault], (), 0.0) for node in fleet.nodes[:2])
    assert (amd.gpus, nvidia.gpus) == (None, (3,))


@pytest.mark.slow
async def test_collect_stores_amds_evidence_and_the_claim_is_amds(site, amd, tmp_path):
    amd.hardware.write("/sys/class/dmi/id/chassis_serial", "S1234")
    amd.hardware.write("/sys/bus/pci/slots/4/address", "0000:05:00")
    amd.set(1, bad_pages="RRF", errors={("umc", "ue"): 2})
    for name in ("xgmi_error", "pcie_bw"):
        os.mkfifo(amd.file(0, name))  # a read would block

    async def collect():
        [(result, items)] = await evidence.collect(site, {"mi1": "mi1"})
        assert "nvidia" not in result.detail.lower()
        return {item.item: item for item in items}

    bare = await collect()
    assert {name: item.state for name, item in bare.items()} == {
        "amd-smi": "missing",
        "amdgpu-sysfs": "stored",
        "chassis-serial": "stored",
        "gpu-slots": "stored",
    }
    bundle = write_bundle(site, "mi1", False, tmp_path)
    [met] = claims.criteria_met(bundle.claim)
    assert (met.part, met.criterion) == (amd.gpus[1].serial, "page retirement failure")
    with zipfile.ZipFile(bundle.path) as files:
        report = files.read("report.md").decode()
        [sysfs] = [files.read(name) for name in files.namelist() if "amdgpu-sysfs" in name]
    assert b"ras/aca_umc| ue: 2" in sysfs
    assert ("neither amd-smi nor rocm-smi" in report, "AGFHC" in report) == (True, True)
    assert not any(word in report.lower() for word in ("nvidia", "dcgm", "remap"))

    install(amd, "rocm-smi", "echo a table")
    item = (await collect())["amd-smi"]
    assert (item.state, item.origin) == ("stored", "rocm-smi")

    refusal = "Command 'xgmi' is not supported on the system. Error code: -7"
    install(amd, "amd-smi", f'[ "$1" = xgmi ] && echo "{refusal}" || echo "about $1"')
    item = (await collect())["amd-smi"]
    assert (item.state, item.problem) == ("partial", f"amd-smi xgmi: {refusal}")
    assert b"$ amd-smi bad-pages\nabout bad-pages" in site.store.collected.content(item)
    metrics = [call.split()[1:] for call in calls(amd) if call.startswith("metric")]
    assert all(options and not {"--pcie", "--xgmi-err"} & set(options) for options in metrics)
