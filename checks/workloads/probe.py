"""Reports what this environment has. Unlike the other workloads, it must run without torch."""

import contextlib
import fcntl
import json
import os
import socket
from pathlib import Path
from typing import Any

_SIOCGIFADDR = 0x8915


def network() -> "dict[str, object]":
    interfaces, routes = {}, []
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                interfaces[name] = socket.inet_ntoa(answer[20:24])
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    defaults = sorted((int(row[6]), row[0]) for row in routes if row[1] == row[7] == "00000000")
    named = os.environ.get("NCCL_SOCKET_IFNAME") or os.environ.get("GLOO_SOCKET_IFNAME", "")
    return {
        "interfaces": interfaces,
        "default_interface": defaults[0][1] if defaults else "",
        "ssh_address": "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]),
        "socket_ifname": named,
    }


def device_id(found: Any, on_rocm: bool) -> "dict[str, object]":
    """`found` is a device's properties. They have a PCI address only in a recent torch."""
    pci = uuid = None
    with contextlib.suppress(AttributeError):
        pci = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
    with contextlib.suppress(AttributeError, ValueError):
        text = str(found.uuid)
        # HIP's 16 bytes are the text of the GPU's id, which torch then shows in hex.
        uuid = "GPU-" + (bytes.fromhex(text.replace("-", "")).decode() if on_rocm else text)
    return {"pci": pci, "uuid": uuid}


def main() -> None:
    found = {"cores": len(os.sched_getaffinity(0)), "network": network()}
    try:
        import torch

        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        devices = [torch.cuda.get_device_properties(index) for index in gpus]
        runtime = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else None
        found["cuda_devices"] = [device.name for device in devices]
        found["device_ids"] = [device_id(device, runtime == "ROCm") for device in devices]
        found["torch_has_cuda"], found["torch_runtime"] = bool(runtime), runtime
        found["torch"] = torch.__version__
    except Exception as error:  # a broken installation can raise anything
        found["torch_error"] = f"{type(error).__name__}: {error}"
    with open(os.environ["GPUTUI_RECORDS"], "w") as records:  # noqa: PTH123
        json.dump(found, records)


if __name__ == "__main__":
    main()
