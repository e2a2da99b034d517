"""NVIDIA. Its kernel lines are in `node/kernel_messages.py`, and its Xids in `diagnosis/xid.py`."""

from gputui.core.model import Component, Remedy
from gputui.core.vendors.vendor import ResetTool, Vendor, Warranty

_FIELD_DIAGNOSTIC = "Drain it, run NVIDIA's field diagnostic, and ask for an RMA."
_REBOOT = "Reboot the node."
_NEEDS_ROOT = "Let your login run it through sudo with no password, or set reset_command."
_RESET = ResetTool(
    command=("sudo", "-n", "nvidia-smi", "-r", "-i"),
    # From nvidia-smi's manual. 1 is sudo's.
    statuses={
        1: ("sudo refused it, or the command failed", _NEEDS_ROOT),
        2: ("nvidia-smi does not accept its arguments", "Check reset_command under [recovery]."),
        3: ("this GPU cannot be reset, or not alone", "Reset every GPU, or reboot the node."),
        4: ("a reset needs root", _NEEDS_ROOT),
        6: ("nvidia-smi did not find the GPU", _REBOOT),
        8: ("a GPU's power cable is loose", "Have the hardware inspected."),
        9: ("the driver is not loaded", _REBOOT),
        10: ("the driver found an interrupt fault", _REBOOT),
        12: ("nvidia-smi cannot load NVML", "Check the driver's installation."),
        13: ("this driver has no reset", _REBOOT),
        14: ("the GPU's infoROM is corrupt", "Have the GPU inspected."),
        15: ("the GPU has fallen off the bus", _REBOOT),
        255: ("the driver refused it", "Stop any program that it names, or else reboot the node."),
    },
)
_REMAP, _SRAM = "row-remapping failure", "SRAM errors past the threshold"
_WARRANTY = Warranty(
    items={
        "nvidia-bug-report": "nvidia-bug-report.sh's output",
        "nvidia-smi": "Counters, driver and firmware (nvidia-smi -q)",
    },
    query="nvidia-smi",
    query_source="nvidia-smi",
    fields=("DRAM Uncorrectable", "Remapping Failure Occurred", "SRAM Threshold Exceeded"),
    criterion_of_rule={"remap-failed": _REMAP, "xid-64": _REMAP, "sram-worn-out": _SRAM},
    criterion_of_flag={"Remapping Failure Occurred": _REMAP, "SRAM Threshold Exceeded": _SRAM},
    check="dcgm",
    diagnostic="field diagnostic",
)

NVIDIA = Vendor(
    name="nvidia",
    title="NVIDIA",
    interface="NVML",
    smi="nvidia-smi",
    link="NVLink",
    link_component=Component.NVLINK,
    partitioned="MIG",
    # The card versions' names end in PCIe or NVL.
    baseboard_models=r"SXM|HBM3|\b(H200|H800|H20|G?B[23]00)$",
    remap_failed="failed to remap a memory row",
    remap_pending="has a memory row waiting to be remapped",
    remapped="rows remapped",
    is_proven=True,
    without_kernel_log="at most Xids show here",
    metric_labels={"device": "nvidia{index}"},  # as dcgm-exporter's
    reset=_RESET,
    warranty=_WARRANTY,
    runtime="CUDA",
    visible_devices="CUDA_VISIBLE_DEVICES",
    torch_runtime="CUDA",
    collectives="NCCL",
    torch_matches_agent=True,
    check_env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
    hide_gpus_env={"CUDA_VISIBLE_DEVICES": ""},
    gpu_access="you may open /dev/nvidia*",
    advice={
        ("no-driver", Remedy.TELL_SITE): (
            "Install the NVIDIA driver, or leave this node out of the fleet if it has no GPU."
        ),
        ("driver-down", Remedy.DRAIN): "Drain it, then load the nvidia module or reinstall it.",
        ("driver-unreadable", Remedy.TELL_SITE): (
            "Try `nvidia-smi` on the node, and check that you may open /dev/nvidia*."
        ),
        ("gpu-unreadable", Remedy.TELL_SITE): "Try `nvidia-smi` on the node.",
        ("remap-failed", Remedy.REPAIR): _FIELD_DIAGNOSTIC,
        ("sram-worn-out", Remedy.REPAIR): _FIELD_DIAGNOSTIC,
        ("memory-unrepairable", Remedy.REPAIR): _FIELD_DIAGNOSTIC,
        ("ecc-off", Remedy.TELL_SITE): (
            "Memory errors go undetected. Turn ECC on with `nvidia-smi -e 1`, and reset the GPU "
            "when idle."
        ),
        ("power-limit", Remedy.TELL_SITE): (
            "It will slow a job down. Ask who set it; `nvidia-smi -pl` sets it back."
        ),
        ("slow-clock", Remedy.TELL_SITE): (
            "Do not drain: its clocks were set. `nvidia-smi -rac` resets them."
        ),
    },
)
