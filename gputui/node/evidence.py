"""Gathers what a warranty claim needs and a reboot would destroy. It leaves no file behind."""

import base64
import os
from typing import Any, Dict

from .backends import backend_of
from .files import Files
from .programs import Item as Item
from .programs import Programs

_TEXT_BYTES = 1 << 20
_SLOTS = "/sys/bus/pci/slots"
_NO_SERIALS = ("", "not specified", "to be filled by o.e.m.", "default string", "none", "n/a")


def collect(request: Dict[str, Any]) -> Dict[str, Any]:
    files = Files.of_this_host()
    os.umask(0o022)  # sudo keeps it, and we must be able to read what root writes
    quick = Programs(files, request["quick_s"], _TEXT_BYTES)
    slow = Programs(files, request["report_s"], request["report_bytes"])
    backend = backend_of(files)
    items = {
        "chassis-serial": _chassis_serial(files, quick),
        "gpu-slots": _slots(files, quick),
        **backend.evidence(files, quick, slow),
    }
    return {
        "vendor": backend.vendor,
        "items": {
            name: dict(item._asdict(), content=base64.b64encode(item.content).decode("ascii"))
            for name, item in items.items()
        },
    }


def _chassis_serial(files: Files, programs: Programs) -> Item:
    problem = ""
    for name, keyword in (("chassis", "chassis"), ("product", "system")):
        path = f"/sys/class/dmi/id/{name}_serial"
        item = Item(files.text(path).encode(), path)
        if not item.content:
            item = programs.as_root(["dmidecode", "-s", f"{keyword}-serial-number"])
        lines = item.content.decode("utf-8", "replace").splitlines()
        serial = " ".join(line.strip() for line in lines if not line.startswith("#")).strip()
        if not item.problem and serial.lower() not in _NO_SERIALS:
            return Item(serial.encode() + b"\n", item.origin)
        problem = item.problem or "the firmware holds no serial"
    return Item(problem=problem)


def _slots(files: Files, programs: Programs) -> Item:
    item = programs.as_root(["dmidecode", "-t", "slot"])
    if b"Designation" in item.content:
        return item
    lines = [f"slot {n}: {files.text(f'{_SLOTS}/{n}/address')}\n" for n in files.names(_SLOTS)]
    if lines:
        return Item("".join(lines).encode("utf-8", "replace"), _SLOTS)
    return Item(problem=(item.problem or "the firmware lists no slot") + f"; {_SLOTS} has none")
