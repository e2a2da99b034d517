"""AMD Instinct."""

from gputui.core.model import Component, Remedy
from gputui.core.vendors.vendor import ResetTool, Vendor, Warranty
from gputui.node.kernel_messages import DEVICE
from gputui.node.wire import GpuMetric

# The device, then maybe the driver's name again, a RAS event's number, and the die.
_GPU = (
    rf"(?:amdgpu {DEVICE}: (?:amdgpu: )?|amdgpu: |\[drm:amdgpu_\w+ \[amdgpu\]\] \*ERROR\* )"
    r"(?:\{\d+\})?(?:socket: \d+, die: \d+,? )?(?:XCC \d+: )? *"
)
# Older drivers leave out "new". A line with "in total" repeats the one before it.
_ERRORS = r"[1-9]\d* (?:new )?{} hardware errors detected in (?:{}) block"
_LINES = (
    ("fatal-error", r"uncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT\) detected"),
    ("memory-uncorrected", _ERRORS.format("uncorrectable", "umc")),
    ("xgmi-uncorrected", _ERRORS.format("uncorrectable", "xgmi_wafl")),
    ("fatal-error", _ERRORS.format("uncorrectable", r"\w+")),
    ("memory-deferred", _ERRORS.format("deferred", "umc")),
    # From a thousand at once, which is also the limit for the counter's growth.
    ("xgmi-corrected", r"(?=\d{4})" + _ERRORS.format("correctable", "xgmi_wafl")),
    ("corrected", _ERRORS.format("correctable", r"\w+")),
    ("reset-failed", r"(?:GPU reset\(\d+\)|GPU mode1 reset|ASIC reset|Ring \S+ reset) failed"),
    ("reset", r"GPU reset begin!"),
    ("init-failed", r"Fatal error during GPU init"),
    ("lost", r"device lost from bus!"),
    ("bad-page-limit", r"Saved bad pages \d+ reaches threshold value"),
    ("bad-page-limit", r"RAS records:\d+ exceed (?:error )?threshold"),
    ("overheated", r"ERROR: GPU (?:HW Critical Temperature Fault|over temperature range)"),
    ("ring-timeout", r"ring \S+ timeout|qcm fence wait loop timeout|Queue preemption failed"),
    ("firmware-silent", r"Failed to send message \w+, response|SMU: I'm not done with your"),
    ("throttled", r"WARN: GPU thermal throttling temperature reached"),
    # The other cause that it may name is PPT, the power cap.
    ("throttled", r"WARN: GPU is throttled.{0,80}?\b(?:Prochot|SOC|VR|HBM)\b"),
    ("page-fault", r"\[\w+\] (?:(?:no-)?retry )?page fault \("),
    ("oversubscribed", r"Runlist is getting oversubscribed"),
    (
        "detail",
        r"\[Hardware Error\]: |\d+ \w+ hardware errors detected in total|Dumping IP State"
        r"|MODE\d reset|GPU \w+ mode1 reset|GPU reset(?:\(\d+\))? succeeded"
        r"|in page starting at address|\w*VM_L2_PROTECTION_FAULT_STATUS",
    ),
)
_ACCEPTANCE_TEST = "Drain it, run AMD's field health check (AGFHC), and ask for an RMA."
_SEE_KERNEL_LOG = (
    "Do not drain yet. Run `gputui explain` on its `dmesg`: amdgpu's lines there show the cause."
)
_NEEDS_ROOT = (
    "Let your login run it through sudo with no password. If sudo does not find amd-smi, give its "
    "whole path in reset_commands under [recovery]."
)
_NO_RESET = ("amd-smi has no reset there, as in a VM", "Reboot the node.")
_RESET = ResetTool(
    command=("sudo", "-n", "amd-smi", "reset", "-G", "-g"),
    # Only 1, which is sudo's too, holds for every version. The others are the newest's.
    statuses={
        1: ("sudo refused it, or the command failed", _NEEDS_ROOT),
        194: ("amd-smi does not accept its arguments, as in a VM", "Reboot the node."),
        199: _NO_RESET,
        200: _NO_RESET,
        203: ("a reset needs root", _NEEDS_ROOT),
    },
    # The driver resets the whole XGMI hive.
    every_gpu="all",
    failure=r"(?:Failed|Unable) to reset|Error code: -?\d|\berror: |AMDSMI has returned error",
)
_RETIREMENT = "page retirement failure"
_WARRANTY = Warranty(
    items={
        "amd-smi": "Counters, links and firmware (amd-smi)",
        "amdgpu-sysfs": "Error counts and bad pages (sysfs)",
    },
    query="amdgpu-sysfs",
    query_source="sysfs",
    fields=("Uncorrectable Errors", "Pages Retired", "Page Retirement Failed"),
    criterion_of_rule={"remap-failed": _RETIREMENT, "bad-page-limit": "bad pages at the threshold"},
    criterion_of_flag={"Page Retirement Failed": _RETIREMENT},
    check="memory",
    diagnostic="AGFHC health check",
)

AMD = Vendor(
    name="amd",
    title="AMD",
    interface="amdgpu",
    smi="amd-smi",
    link="XGMI link",
    link_component=Component.XGMI,
    partitioned="divided",
    baseboard_models=r"\bMI(250|3\d\d)",
    remap_failed="failed to retire a memory page",
    remap_pending="has a memory page waiting to be retired",
    remapped="pages retired",
    is_proven=False,
    most_gpus=8,
    remapped_title="RETIRED",
    unread_metrics=frozenset(
        {
            GpuMetric.SM_ACTIVE_PCT,
            GpuMetric.TENSOR_ACTIVE_PCT,
            GpuMetric.DRAM_ACTIVE_PCT,
            GpuMetric.PCIE_RX_MBS,
            GpuMetric.PCIE_TX_MBS,
        }
    ),
    metric_labels={"vendor": "amd"},
    reset=_RESET,
    warranty=_WARRANTY,
    runtime="HIP",
    visible_devices="ROCR_VISIBLE_DEVICES",
    has_allreduce_floors=True,
    models=r"\bAMD\b|Instinct|\bMI ?\d{2,3}",
    log_marks=(
        r"\bHIP (?:error|out of|failure|GPUs)|\bhip(?:Error|Ipc)|HIPBLAS_|HSA_STATUS_|GPU node-\d"
        r"|ROCm-capable|/dev/kfd|RCCL version|/hipify/|\bamdgpu[ :]"
    ),
    torch_runtime="ROCm",
    collectives="RCCL",
    # HIP follows kfd's order, shows each partition as a device, and takes names from libdrm.
    torch_matches_agent=False,
    check_env={
        "HSA_NO_SCRATCH_RECLAIM": "1",  # some releases of RCCL refuse to start without it
        "PYTORCH_TUNABLEOP_ENABLED": "0",  # it picks kernels by timing, so GPUs' sums would differ
    },
    # HIP may take an empty list for no list.
    hide_gpus_env={"HIP_VISIBLE_DEVICES": "-1"},
    gpu_access="you may open /dev/kfd and /dev/dri/render* (group render)",
    skipped_checks={"dcgm": "DCGM tests only NVIDIA's GPUs"},
    advice={
        ("cuda-failure", Remedy.CHECK): _SEE_KERNEL_LOG,
        ("cuda-no-device", Remedy.TELL_SITE): (
            "Check that the job asks for GPUs, and may open /dev/kfd and /dev/dri. Then try "
            "`amd-smi list` on the node."
        ),
        ("nccl-set-up", Remedy.TELL_SITE): (
            "Check RCCL's variables, the locked-memory limit, the size of /dev/shm, and that the "
            "amdgpu driver matches the image's ROCm."
        ),
        ("no-driver", Remedy.TELL_SITE): (
            "Load the amdgpu module, or leave this node out of the fleet if it has no GPU."
        ),
        ("no-kernel-log", Remedy.TELL_SITE): (
            "Counters still arrive, but resets and fatal errors are missed. Join the nodes' group "
            "systemd-journal."
        ),
        ("driver-down", Remedy.DRAIN): "Drain it, then load the amdgpu module or reinstall it.",
        ("driver-unreadable", Remedy.TELL_SITE): "Try `amd-smi list` on the node.",
        ("gpu-unreadable", Remedy.TELL_SITE): "Try `amd-smi metric --usage` on the node.",
        ("remap-failed", Remedy.REPAIR): _ACCEPTANCE_TEST,
        ("bad-page-limit", Remedy.REPAIR): _ACCEPTANCE_TEST,
        ("power-limit", Remedy.TELL_SITE): (
            "It will slow a job down. Ask who set it; `amd-smi set --power-cap` sets it back."
        ),
    },
    kernel_lines=(
        *((code, f"{_GPU}(?:{pattern})") for code, pattern in _LINES),
        ("detail", r"\[drm\] VRAM is lost due to GPU reset"),
    ),
)
