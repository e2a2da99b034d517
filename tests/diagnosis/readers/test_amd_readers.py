"""rccl-tests, RVS, rocm-smi, and ROCm's lines in a job's log or the kernel's."""

import json

import pytest

from gputui.diagnosis import readers
from gputui.diagnosis.readers import nccl_tests
from tests.support.needs import SAMPLES
from tests.support.pastes import under_pdsh

NVIDIAS = ("nvidia", "cuda", "xid", "nvlink")


def read(text):
    [found] = readers.diagnose(text.splitlines(keepends=True))
    return found


def sample(name):
    if not (SAMPLES / "amd").exists():
        pytest.skip("needs the samples")
    expected = json.loads((SAMPLES / "amd/expected.json").read_text())[name]
    return (SAMPLES / "amd" / name).read_text(), expected


def words(found):
    said = [found.summary, *found.notes, *(f"{f.summary} {f.action}" for f in found.findings)]
    return " ".join(said).lower()


def test_the_rccl_sample():
    text, expected = sample("rccl-all-reduce-mi350x.txt")
    found = read(text)
    for key in ("in_place_busbw_gbs", "floor_gbs", "wrong"):
        assert found.details[key] == expected[key]
    assert list(found.details["devices"]) == expected["first_devices"]
    assert (found.verdict, found.details["ranks"]) == (expected["verdict"], 8)


def test_the_rvs_sample():
    text, expected = sample("rvs-gst-mi300x.txt")
    found = read(text)
    [result] = found.details["results"]
    assert (found.verdict, result["gpu_id"]) == (expected["verdict"], expected["kfd_gpu_id"])
    assert [result[key] == expected[key] for key in ("gflops", "target_gflops")] == [True, True]
    for end in range(len(text.rstrip())):
        assert "pass" not in [each.verdict for each in readers.diagnose(text[:end].splitlines())]


def test_the_rocm_smi_sample():
    text, expected = sample("rocm-smi-mi300x-after-reset.txt")
    found = read(text)
    assert (found.details["gpus"], found.details["idle"]) == (expected["gpus"], expected["idle"])
    assert found.details["memory_held"][0]["gpus"] == expected["gpus_with_vram_held"]
    [finding] = found.findings
    assert (finding.rule, finding.remedy, finding.certain) == ("memory-held", "reboot", False)
    assert "shows no processes" in found.notes[0]


def test_the_kernel_sample():
    found = read(sample("kernel.log")[0])
    assert (found.verdict, found.cause) == ("fail", "hardware")
    assert not any(word in words(found) for word in NVIDIAS)


def rccl(busbw=320.0, gpus=8, size=8 << 30, model="MI300X", ratio=None, host="m1", address=None):
    algbw = busbw / (ratio or 2 * (gpus - 1) / gpus)
    ranks = (
        f"#  Rank {n} Group 0 Pid 7 on {host.format(n // 4)} device {n} "
        f"[{(address or '0000:{}5:00').format(n)}] AMD Instinct {model}\n"
        for n in range(gpus)
    )
    return (
        f"# nThread 1 nGpus {gpus} minBytes 8\nrccl-tests: Version develop\n{''.join(ranks)}"
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
        f" {size} 2 float sum -1 9.1 200.00 350.00 0 9.1 {algbw:.2f} {busbw:.2f} 0\n"
        "# Out of bounds values : 0 OK\n# Avg bus bandwidth : 100.0\n"
    )


def test_an_all_reduce_below_amds_floor_fails_in_explain_alone():
    found = read(rccl() + rccl(290, host="m2") + rccl(330))
    [finding] = found.findings
    assert (found.verdict, found.cause, found.details["floor_gbs"]) == ("fail", "hardware", 304)
    assert (finding.node, finding.component) == ("m2", "xgmi")
    assert ("XGMI" in finding.action, "0000:75:00" in finding.evidence[0]) == (True, True)
    assert nccl_tests.parse(rccl(290)).verdict == "pass"  # a check has floors of its own
    assert [read(rccl(model=model)).verdict for model in ("MI300X", "MI355X")] == ["pass", "fail"]


@pytest.mark.parametrize(
    "other",
    [
        {"gpus": 4},
        {"size": 1 << 30},
        {"ratio": 7 / 8},
        {"host": "m{}"},
        {"address": "0000:05:00.{}"},
        {"model": "MI210"},
    ],
    ids=str,
)
def test_the_floor_is_only_for_amds_own_run(other):
    found = read(rccl(100, **other))
    assert (found.verdict, found.details["floor_gbs"]) == ("pass", None)


def test_a_crash_of_rccl_tests_has_its_cause():
    found = read(
        "# nThreads: 1 nGpus: 4 nRanks: 1 minBytes: 8\n"
        "m1: Test HIP failure common.cu.cpp:1129 'hipErrorInvalidDevice'\n"
    )
    assert (found.kind, found.verdict, found.cause) == ("nccl-tests", "error", "configuration")


def rvs(module, *lines, name="a1"):
    messages = [f"Action name :{name}", f"Module name :{module}", *(f"[{name}] {x}" for x in lines)]
    return "".join(f"[RESULT] [1101.68 ] {message}\n" for message in messages)


def gst(*met, name="a1"):
    starts = [f"[GPU:: {n + 705:5}] Start of GPU ramp up" for n in range(len(met))]
    ends = [
        f"[GPU:: {n + 705:5}] GFLOPS 900 Target GFLOPS: 1000 met: {each}"
        for n, each in enumerate(met)
        if each
    ]
    return rvs("gst", *starts, *ends, name=name)


def summary(result, module="GST"):
    return (
        f"+{'=' * 69}+\n|   ROCm Validation Suite (RVS) Summary   |\n"
        "| GPU Name - GPU ID      |                           |\n"
        "| AMD Instinct MI300X - 705 | AMD Instinct MI300X - 706 |\n"
        "| 0 - 2 - 0000:05:00.0      | 1 - 3 - 0000:26:00.0      |\n"
        f"+{'-' * 69}+\n| Action Name | Module | Result  |\n"
        f"| a1          | {module}    | \x1b[32m{result}   \x1b[0m  |\n+{'-' * 69}+\n"
    )


ACTION_FAILED = "RVS-ERROR [gst] [a1] Action failed to run successfully.\n"
MEMORY = [f"mem Test {n}{end}" for n in (1, 2) for end in (": begins", " : PASS")] * 2
RVS = [
    (gst("TRUE", "TRUE") + summary("PASS"), "pass", None, []),
    (summary("PASS"), "pass", None, []),
    (summary("PASS")[:-72], "incomplete", "unknown", [("rvs-untested", None)]),
    (summary("FAIL", "PBQT"), "fail", "hardware", [("rvs-failed", None)]),
    (gst("TRUE", "FALSE") + ACTION_FAILED, "fail", "hardware", [("rvs-failed", "gpu_id 706")]),
    (gst("TRUE", "FALSE") + summary("FAIL"), "fail", "hardware", [("rvs-failed", "0000:26:00.0")]),
    (
        gst("FALSE", "TRUE") + gst("TRUE", "TRUE"),
        "fail",
        "hardware",
        [("rvs-failed", "gpu_id 705")],
    ),
    (gst("FALSE", "FALSE"), "fail", "configuration", [("rvs-all-missed", None)]),
    (gst("TRUE", None), "incomplete", "unknown", [("rvs-untested", None)]),
    (gst("TRUE") + rvs("iet", name="a2"), "incomplete", "unknown", [("rvs-untested", None)]),
    (rvs("iet", "[GPU:: 7] Power(W) 741.0", "[GPU:: 7] pass: TRUE"), "pass", None, []),
    (rvs("smqt", " smqt 7 pass: false"), "fail", "hardware", [("rvs-failed", "gpu_id 7")]),
    (rvs("gst", "gst 7 GFLOPS 9.5 Target stress : 9.0 met :TRUE"), "pass", None, []),
    (rvs("peqt", "peqt false"), "fail", "hardware", [("rvs-failed", None)]),
    (rvs("pbqt", "p2p [GPU:: 2 - 7] peers:false") + gst("TRUE", name="a2"), "pass", None, []),
    (rvs("pebb", "pcie-bandwidth h2d::true"), "incomplete", "unknown", [("rvs-untested", None)]),
    (rvs("mem", *MEMORY), "pass", None, []),
    (rvs("mem", *MEMORY[:-1]) + summary("PASS"), "incomplete", "unknown", [("rvs-untested", None)]),
    (
        rvs("mem", *MEMORY[:-1]) + "[INFO  ] [1102.1] [a1] mem Number of errors :3\n",
        "fail",
        "hardware",
        [("rvs-wrong-results", None)],
    ),
    (
        gst(None) + "[ERROR ] [1102.1] [a1] gst 705 blas error !!!\n" + ACTION_FAILED,
        "error",
        "unknown",
        [("rvs-untested", None)],
    ),
    (
        "RVS-ERROR [GST] [a1] key 'target_stress' was not found\n" + ACTION_FAILED,
        "error",
        "configuration",
        [("rvs-untested", None)],
    ),
]


@pytest.mark.parametrize(("text", "verdict", "cause", "findings"), RVS, ids=range(len(RVS)))
def test_rvs(text, verdict, cause, findings):
    found = read(text)
    assert (found.verdict, found.cause) == (verdict, cause)
    assert [(finding.rule, finding.device) for finding in found.findings] == findings


def rocm_smi(*gpus, partition=0):
    rows = (
        f"{n}  {n + 2}  0x74a1,  705  42.0°C  139.0W  NPS1, SPX, {n and partition}  132Mhz  900Mhz"
        f"  0%  auto  750.0W  {memory}  {use}\n"
        for n, (memory, use) in enumerate(gpus)
    )
    return (
        "===== ROCm System Management Interface =====\n===== Concise Info =====\n"
        "Device  Node  IDs  Temp  Power  Partitions  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%\n"
        f"  (DID,  GUID)  (Junction)  (Socket)\n==========\n{''.join(rows)}==========\n"
    )


FREE, HELD, BUSY, SILENT = ("0%", "0%"), ("75%", "0%"), ("75%", "100%"), ("N/A", "N/A")
OLD_TABLE = (
    "GPU  Temp   AvgPwr  SCLK    MCLK     Fan  Perf  PwrCap  VRAM%  GPU%\n"
    "0    35.0c  42.0W   800Mhz  1600Mhz  0%   auto  300.0W   80%   0%\n"
)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (rocm_smi(FREE, FREE), "pass"),
        (rocm_smi(HELD, BUSY), "pass"),
        (rocm_smi(HELD, FREE) + rocm_smi(FREE, FREE), "pass"),
        (rocm_smi(FREE, SILENT, partition=1), "pass"),
        (rocm_smi(FREE, SILENT), "incomplete"),
        (rocm_smi(FREE, FREE)[:-11], "incomplete"),
        (OLD_TABLE[:-12], "incomplete"),
        (OLD_TABLE, "fail"),
    ],
    ids=range(8),
)
def test_rocm_smi(text, verdict):
    assert read(text).verdict == verdict


def test_hosts_are_judged_apart():
    for good, bad in ((rocm_smi(BUSY), rocm_smi(HELD)), (gst("TRUE"), gst("FALSE"))):
        found = read(under_pdsh(m1=good, m2=bad, m3=good))
        assert ([f.node for f in found.findings], found.details["gpus"]) == (["m2"], 3)


FAULT = "Memory access fault by GPU node-3 (Agent handle: 0x5a) on address 0x70. Reason: "
EXCEPTION = "HW Exception by GPU node-4 (Agent handle: 0x5a) reason :"
QUEUE = ":0:rocdevice.cpp :2875: 91 us: [pid:7 tid:0x7f] Callback: Queue 0x7 aborting with error : "
RCCL = "m1:51:52 [1] /src/rccl/hipify/src/transport/p2p.cc:239 NCCL WARN "


@pytest.mark.parametrize(
    ("line", "rule", "cause"),
    [
        ("torch.OutOfMemoryError: HIP out of memory. GPU 2 has a total of", "cuda-oom", "job"),
        (QUEUE + "HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed", "cuda-oom", "job"),
        (" 33%|████" + FAULT + "Write access to a read-only page.", "cuda-illegal-access", "job"),
        (QUEUE + "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: The", "cuda-illegal-access", "job"),
        (QUEUE + "HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation", "cuda-assert", "job"),
        (QUEUE + "HSA_STATUS_ERROR_INVALID_PACKET_FORMAT: The AQL", "cuda-failure", "unknown"),
        ("a.hip:94: operator(): Device-side assertion `i < n' failed.", "cuda-assert", "job"),
        (
            "CUDA error: unspecified launch failure\nSearch for `hipErrorLaunchFailure' in",
            "cuda-failure",
            "unknown",
        ),
        (FAULT + "DRAM ECC failure.", "ecc-uncorrected", "hardware"),
        (EXCEPTION + "ECC", "ecc-uncorrected", "hardware"),
        ("RuntimeError: hipErrorECCNotCorrectable", "ecc-uncorrected", "hardware"),
        (EXCEPTION + "GPU Hang", "cuda-failure", "unknown"),
        (FAULT + "Generic hang recovery.", "cuda-failure", "unknown"),
        ("RuntimeError: HIP error: unspecified launch failure", "cuda-failure", "unknown"),
        ("RuntimeError: HIP error: invalid device function", "cuda-too-new", "configuration"),
        ("RuntimeError: No HIP GPUs are available", "cuda-no-device", "configuration"),
        (RCCL + "hipIpcGetMemHandle failed : invalid argument", "nccl-set-up", "configuration"),
        (RCCL + "Cuda failure 'invalid device ordinal'", "cuda-no-device", "configuration"),
        (RCCL + "NET/IB : Got completion with error 12, opcode 0", "nccl-ib-error", "network"),
    ],
)
def test_rocms_errors_have_the_causes_of_cudas(line, rule, cause):
    harmless = RCCL + 'Missing "iommu=pt" from kernel command line which can lead to a hang!\n'
    found = read(f"{harmless}{line}\n")
    assert ([finding.rule for finding in found.findings], found.cause) == ([rule], cause)
    assert not any(word in words(found) for word in NVIDIAS)


def test_a_kernel_log_gets_amds_advice_and_a_timeout_blames_nobody():
    found = read("[ 1.0] amdgpu 0000:05:00.0: amdgpu: Saved bad pages 9 reaches threshold value 9")
    assert (found.cause, "AGFHC" in found.findings[0].action) == ("hardware", True)
    assert read("[ 1.0] amdgpu 0000:05:00.0: amdgpu: ring comp_1.0.0 timeout").cause == "unknown"
