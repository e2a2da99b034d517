"""AMD nodes' kernel lines and counters, alone and beside NVIDIA's."""

import itertools
import json
import re

import pytest
from msgspec.structs import replace

from gputui.core.config import AutoSettings
from gputui.core.model import KernelEvent, SchedulerNode
from gputui.core.vendors import AMD, VENDORS
from gputui.diagnosis import catalogue, log_prefixes
from gputui.diagnosis.kernel_lines import parse_bare_message, parse_message, slot_of
from gputui.diagnosis.readers import _job_signs
from gputui.diagnosis.rules.kernel_events import judge
from gputui.node.backends import BACKENDS
from gputui.node.kernel_log import Record, thin_lines, thin_out
from gputui.node.kernel_messages import GPU_EVENTS, KEYWORDS
from gputui.node.wire import ThrottleReason
from gputui.recovery.idle_checks import due_nodes
from gputui.recovery.policy import faults_to_act_on
from tests.support.needs import SAMPLES, need_path

FATAL = "{1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!"
PAGE_FAULT = "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:8 pasid:1, for process {} pid 9)"
NVIDIAS_WORDS = re.compile(r"nvidia|nvml|nvlink|xid|\brows?\b", re.IGNORECASE)


def line(gpu, text):
    return f"amdgpu 0000:{gpu + 1:x}0:00.0: amdgpu: {text}"


@pytest.fixture
async def mixed(make_fleet):
    """n01 to n06 are NVIDIA's. The others run far hotter, with slower clocks and fewer links."""
    fleet = make_fleet()
    for name in list(fleet.script)[6:]:
        fleet[name].fit_amd()
    await fleet.run_for(2)
    return fleet


def faults(fleet, name="n07"):
    return [finding for finding in fleet.by_name[name].findings if finding.is_fault]


def test_each_real_line_has_the_state_that_it_should():
    lines = need_path(SAMPLES / "amd/kernel.log").read_text().splitlines()
    expected = json.loads((SAMPLES / "amd/expected.json").read_text())["kernel.log"]
    for text, right in zip(lines, expected, strict=True):
        message, state = parse_message(text), "none"
        if message:
            found = judge([KernelEvent("", "kmsg", 1, 0.0, message)], lambda pci: None, 0.0)
            state = found[0].severity if found else "detail"
            assert slot_of(message.pci) == slot_of(right["pci"]), text
        assert state == right["state"], text
        assert bool(KEYWORDS.search(log_prefixes.split(text).text)) == (state != "none"), text


def test_every_vendor_has_a_back_end_and_a_table_of_known_codes_and_rules():
    assert {backend.vendor for backend in BACKENDS} == VENDORS.keys()
    codes = {code for each in GPU_EVENTS.values() for code in each}
    assert {code for code, _ in AMD.kernel_lines} == codes
    advised = {rule for vendor in VENDORS.values() for rule, _ in vendor.advice}
    assert advised <= {*catalogue.all_rules(), *(sign.rule.id for sign in _job_signs._SIGNS)}


async def test_healthy_nodes_of_two_vendors_are_not_compared(mixed):
    await mixed.run_for(90)
    assert (mixed.all_findings(), mixed.notices) == ({}, ())


async def test_counts_from_before_we_watched_are_no_fault(make_fleet):
    fleet = make_fleet("n07")
    fleet["n07"].fit_amd()
    fleet["n07"].set_health(2, ecc_uncorrected=3, ecc_deferred=9, gpu_link_errors=90_000)
    await fleet.run_for(3)
    assert fleet.all_findings() == {}


def errors(count, kind, block):
    return f"{{2}}socket: 1, die: 0, {count} new {kind} hardware errors detected in {block} block"


#: Each with its rule, severity and remedy.
LINES = {
    FATAL: "gpu-fatal-error critical reboot",
    errors(1, "uncorrectable", "umc"): "ecc-uncorrected critical reset",
    errors(1, "uncorrectable", "xgmi_wafl"): "xgmi-uncorrected critical reboot",
    errors(1, "deferred", "umc"): "ecc-deferred warning watch",
    errors(2000, "correctable", "xgmi_wafl"): "xgmi-errors warning watch",
    errors(3, "correctable", "xgmi_wafl"): "gpu-corrected info none",
    "2 uncorrectable hardware errors detected in gfx block": "gpu-fatal-error critical reboot",
    "GPU reset begin!": "gpu-reset critical reboot",
    "GPU reset(2) failed": "gpu-reset-failed critical reboot",
    "device lost from bus!": "gpu-lost critical reboot",
    "Saved bad pages 130 reaches threshold value 128": "bad-page-limit critical repair",
    "RAS records:130 exceed threshold:128": "bad-page-limit critical repair",
    "RAS records:130 exceed error threshold": "bad-page-limit critical repair",
    "ERROR: GPU HW Critical Temperature Fault(aka CTF)": "thermal-emergency critical repair",
    "qcm fence wait loop timeout expired": "ring-timeout warning check",
    "XCC 3: Queue preemption failed for queue with doorbell_id: 80": "ring-timeout warning check",
    "SMU: I'm not done with your previous command": "gpu-firmware-silent warning watch",
    "WARN: GPU is throttled, expect performance decrease. HBM.": "thermal-slowdown warning watch",
    PAGE_FAULT.format("python3"): "job-page-fault info tell-owner",
    PAGE_FAULT.format("GPU reset begin!"): "job-page-fault info tell-owner",
}


@pytest.mark.parametrize("text", LINES)
async def test_a_kernel_line(mixed, text):
    assert KEYWORDS.search(line(3, text))
    mixed["n07"].log(line(3, text))
    await mixed.run_for(2)
    [found] = mixed.by_name["n07"].findings
    assert [found.rule, found.severity, found.remedy] == LINES[text].split()
    assert "GPU 3" in found.summary
    assert not found.certain
    assert not NVIDIAS_WORDS.search(found.summary + found.action)


@pytest.mark.parametrize(
    "text",
    [
        line(3, "WARN: GPU is throttled, expect performance decrease. PPT."),
        line(3, "RAS records:120 exceeds 90% of threshold:128"),
        line(3, "0 uncorrectable hardware errors detected in umc block"),
        "amdgpu: GPU res[41]: segfault at 0 ip 0 sp 0 error 4 in GPU reset begin!",
        "traps: x[41] trap int3 in " + line(3, "GPU reset begin!"),
    ],
)
def test_lines_that_state_no_fault(text):
    assert parse_bare_message(text) is None


@pytest.mark.parametrize(
    "flood",
    [
        line(2, PAGE_FAULT),
        "amdgpu error {}[7]: segfault at 0 ip 0 sp 0 error 4",
        "NVRM: Xid (PCI:0000:30:00): 13, pid=1, name={}, Graphics Exception",
    ],
)
def test_a_flood_hides_no_fatal_error(flood):
    names = map("".join, itertools.product("abcdefghijkl", repeat=3))
    texts = [line(3, FATAL), *map(flood.format, names)]
    kept, _ = thin_out(Record(n, n, text) for n, text in enumerate(texts))
    assert kept[0].text == thin_lines(texts, 200)[0] == texts[0]


async def test_one_fault_that_resets_eight_gpus_is_one_finding_and_one_stored_fault(mixed):
    node = mixed["n07"]
    node.log(line(3, FATAL), line(5, FATAL), line(1, "ring sdma0 timeout, signaled seq=1"))
    node.log(*(line(n, text) for n in range(8) for text in ("GPU reset begin!", "MODE1 reset")))
    for state in ("resetting", "ok"):
        for gpu in range(8):
            node.set_health(gpu, state=state)
        await mixed.run_for(3)
        await mixed.store_now()
        [fault] = faults(mixed)
        assert (fault.rule, fault.gpu) == ("gpu-fatal-error", None)
        assert mixed.by_name["n07"].state == "critical"
        assert ("gpu-resetting" in mixed.rules("n07")) == (state == "resetting")
    assert len(mixed.site.store.faults.columns().node.codes) == 1


async def test_a_reset_in_progress_is_unknown_and_not_denied(mixed):
    for gpu in range(8):
        mixed["n07"].set_health(gpu, state="resetting")
    await mixed.run_for(2)
    assert mixed.all_findings() == {"n07": ["the driver is resetting 8 GPUs"]}
    assert mixed.by_name["n07"].state == "unknown"


@pytest.mark.parametrize(("reset_ago_s", "rules"), [(5, []), (3000, ["gpu-reset"])])
async def test_our_own_reset_is_no_fault(mixed, reset_ago_s, rules):
    mixed.by_name["n07"].reset_at = {None: mixed.now - reset_ago_s}
    mixed["n07"].log(line(0, "GPU reset begin!"))
    await mixed.run_for(2)
    assert mixed.rules("n07") == rules


@pytest.mark.parametrize(
    ("change", "rule", "words"),
    [
        ({"ecc_uncorrected": 1}, "ecc-uncorrected", "1 new uncorrectable ECC error"),
        ({"remap_failed": True}, "remap-failed", "AGFHC"),
        ({"remap_pending": True}, "remap-pending", "page waiting to be retired"),
        ({"gpu_links_up": 6}, "xgmi-down", "6 XGMI links up, peers 7"),
        ({"gpu_links_up": 0}, "xgmi-down", "0 XGMI links up, peers 7"),
        ({"gpu_link_errors": 5000}, "xgmi-errors", "5,000 corrected XGMI errors"),
        ({"gpu_link_uncorrected": 1}, "xgmi-uncorrected", "1 uncorrectable XGMI error"),
        ({"ecc_deferred": 1}, "ecc-deferred", "1 new deferred ECC error"),
        ({"memory_held": True}, "memory-held", "held on 1 idle GPU"),
        ({"state": "lost"}, "gpu-lost", "GPU 3 is lost"),
        ({"state": "denied"}, "gpu-unreadable", "`amd-smi metric --usage`"),
    ],
)
async def test_what_sysfs_shows_is_found_and_never_acted_on_unattended(mixed, change, rule, words):
    mixed["n07"].set_health(3, gpu_link_uncorrected=0, ecc_deferred=0)
    await mixed.run_for(1)
    mixed["n07"].set_health(3, **change)
    await mixed.run_for(2)
    [found] = mixed.by_name["n07"].findings
    text = " ".join([found.summary, found.action, *found.evidence])
    assert (found.rule, words in text, NVIDIAS_WORDS.search(text)) == (rule, True, None), text
    assert faults_to_act_on(mixed.by_name["n07"], inferred={rule}) == []


async def test_the_same_fault_on_nvidia_is_acted_on_with_nvidias_advice(mixed):
    mixed["n01"].set_health(3, remap_failed=True)
    await mixed.run_for(2)
    [found] = faults_to_act_on(mixed.by_name["n01"], ())
    assert "NVIDIA's field diagnostic" in found.action


async def test_idle_amd_nodes_are_not_checked_unattended(mixed):
    nodes = [mixed.by_name["n01"], mixed.by_name["n07"]]
    for node in nodes:
        node.scheduled, node.jobs = SchedulerNode(name=node.name, state="idle"), ()
    assert due_nodes(nodes, {}, AutoSettings(idle_check_days=7), mixed.now) == ["n01"]


async def test_the_notice_of_an_unreadable_kernel_log_has_each_vendors_advice(mixed):
    actions = []
    for name in ("n07", "n01"):
        mixed[name].inventory = replace(mixed[name].inventory, kernel_log=None)
        await mixed.run_for(2)
        actions += [notice.action for notice in mixed.notices]
    amds, both = actions
    assert "resets and fatal errors are missed" in amds
    assert both == f"AMD: {amds} NVIDIA: {catalogue.all_rules()['no-kernel-log'].action}"


async def test_a_hosts_own_fault_stays_certain(mixed):
    mixed["n07"].set_health(ram_uncorrected=1)
    await mixed.run_for(2)
    assert [f.rule for f in faults_to_act_on(mixed.by_name["n07"], ())] == ["ram-uncorrected"]


@pytest.mark.parametrize(
    ("reading", "rules"),
    [
        ({"holdback": ThrottleReason.THERMAL, "temperature_c": 100}, ["thermal-slowdown"]),
        ({"holdback": ThrottleReason.HARDWARE_THERMAL}, ["thermal-emergency"]),
        ({"holdback": ThrottleReason.POWER_CAP, "clock_mhz": 1000}, []),
        ({"holdback": None, "clock_mhz": 1000}, []),
        ({"holdback": ThrottleReason.POWER_CAP, "clock_mhz": 1000, "power_w": None}, []),
        ({"holdback": 0, "clock_mhz": 500, "power_w": None}, ["slow-clock"]),
        ({"holdback": None, "clock_mhz": 500, "power_w": 400}, ["slow-clock"]),
    ],
)
async def test_throttling(mixed, reading, rules):
    mixed["n07"].read(3, **reading)
    await mixed.run_for(40)
    assert [(f.rule, f.certain) for f in faults(mixed)] == [(rule, False) for rule in rules]


async def test_a_missing_driver_is_named_by_the_gpus_on_the_bus(mixed):
    mixed["n07"].lose_driver("not-loaded")
    mixed["n07"].inventory = replace(mixed["n07"].inventory, gpus_on_bus=8)
    await mixed.run_for(2)
    [found] = faults(mixed)
    assert (found.summary[:13], "amdgpu module" in found.action) == ("no AMD driver", True)
