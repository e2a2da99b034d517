"""NVIDIA. Its kernel lines are in `node/kernel_messages.py`, and its Xids in `diagnosis/xid.py`."""

from gputui.core.model import Component, Remedy
from gputui.core.vendors.vendor import Vendor

_FIELD_DIAGNOSTIC = "Drain it, run NVIDIA's field diagnostic, and ask for an RMA."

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
    metric_labels={"device": "nvidia{index}"},  # as dcgm-exporter's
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
