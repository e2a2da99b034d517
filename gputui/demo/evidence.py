"""The demo's answer to `collect`. Every item says that it is simulated."""

import base64
import gzip
from typing import Any

from gputui.core.artifacts import BUG_REPORT, CHASSIS_SERIAL, GPU_QUERY, GPU_SLOTS
from gputui.demo.hardware import MODEL, SimulatedGpu, SimulatedNode
from gputui.node.amdgpu_backend import AmdgpuBackend
from gputui.node.amdgpu_evidence import from_sysfs

_READ_WITHIN_S = 30
_LABEL = "SIMULATED: no program ran, and no hardware gave this.\n"


def _of_nvidia(hardware: SimulatedNode) -> dict[str, bytes]:
    return {
        BUG_REPORT: gzip.compress(_LABEL.encode() + (hardware.root / "dev/kmsg").read_bytes()),
        GPU_QUERY: "\n".join([_LABEL, *map(_query, hardware.gpus)]).encode(),
    }


def _of_amd(hardware: SimulatedNode) -> dict[str, bytes]:
    sysfs = from_sysfs(hardware.files, AmdgpuBackend.gpus_on_bus(hardware.files), _READ_WITHIN_S)
    return {"amd-smi": _LABEL.encode(), "amdgpu-sysfs": _LABEL.encode() + sysfs.content}


_OF_VENDOR = {"nvidia": _of_nvidia, "amd": _of_amd}


def collected(name: str, hardware: SimulatedNode) -> dict[str, Any]:
    slots = (
        f"Designation: GPU {place}\nBus Address: 0000:{gpu.bus:02x}:00.0\n"
        for place, gpu in enumerate(hardware.gpus, 1)
    )
    contents = {
        **_OF_VENDOR[hardware.vendor](hardware),
        CHASSIS_SERIAL: f"SIMULATED-{name}\n".encode(),
        GPU_SLOTS: "\n".join([_LABEL, *slots]).encode(),
    }
    items = {
        item: {"content": base64.b64encode(content).decode(), "origin": "simulated", "problem": ""}
        for item, content in contents.items()
    }
    return {"simulated": True, "vendor": hardware.vendor, "items": items}


def _query(gpu: SimulatedGpu) -> str:
    fields = {
        "Product Name": MODEL,
        "Serial Number": gpu.serial,
        "DRAM Correctable": gpu.ecc_corrected,
        "DRAM Uncorrectable": gpu.ecc_uncorrected,
    }
    lines = (f"    {k:<38}: {'GPU is lost' if gpu.lost else v}\n" for k, v in fields.items())
    return f"GPU 00000000:{gpu.bus:02X}:00.0\n{''.join(lines)}"
