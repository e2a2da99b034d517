"""What `collect` stores of AMD's GPUs. Nothing here may read `xgmi_error` or `pcie_bw`."""

import re
import time
from typing import Dict, List, Optional

from . import amdgpu_kfd
from .amdgpu_gpu import AmdGpu
from .amdgpu_ras import bad_pages
from .backend import PCI_DEVICES, GpuReading
from .files import Files
from .parallel import results_within
from .programs import Item, Programs

# `amd-smi metric` reads those two files if it is given --xgmi-err, --pcie or no option at all.
_COMMANDS = {
    "amd-smi": (
        "static",
        "metric --ecc --ecc-blocks",
        "bad-pages",
        "xgmi",
        "firmware",
        "metric --usage --power --clock --temperature --mem-usage",
    ),
    "rocm-smi": ("--showallinfo", "--showrasinfo"),
}
# Older versions of amd-smi print an error and exit with 0.
_REFUSAL = re.compile(rb"[^\n]{0,200}Error code: -?\d+")
_RAS_FILE = re.compile(r"\w+_err_count|aca_\w+|event_state|gpu_vram_bad_pages|features")
_OTHER_FILES = ("product_number", "pcie_replay_count", "current_link_speed", "current_link_width")
_BAD_PAGES = "ras/gpu_vram_bad_pages"


def from_tools(programs: Programs) -> Item:
    """Each command's output under its command line. A command that hangs is the last."""
    tool = next(filter(programs.has, _COMMANDS), None)
    if tool is None:
        return Item(problem="neither amd-smi nor rocm-smi is installed, or on the PATH")
    content, problems = b"", []
    for arguments in _COMMANDS[tool]:
        began = time.monotonic()
        output, origin, problem = programs.run([tool, *arguments.split()])
        refusal = _REFUSAL.match(output.strip())
        if refusal:
            output, problem = b"", refusal.group().decode("utf-8", "replace")
        if output:
            content += b"$ %s\n%s\n" % (origin.encode(), output)
        if problem:
            problems.append(f"{origin}: {problem}")
        if time.monotonic() - began >= programs.within_s:
            break
    return Item(content, tool, "; ".join(problems))


def from_sysfs(files: Files, addresses: List[str], within_s: float) -> Item:
    """For each GPU, fields in the layout of `nvidia-smi -q`, and then its files line by line."""
    names = {pci: _file_names(files, pci) for pci in addresses}

    def read_files(pci: str) -> Dict[str, Optional[str]]:
        folder = f"{PCI_DEVICES}{pci}/"
        return results_within(within_s / 2, lambda name: _text(files, folder + name), names[pci])

    readings = results_within(
        within_s,
        lambda pci: AmdGpu(files, pci, lambda: amdgpu_kfd.partitions(files)).read(),
        addresses,
    )
    texts = results_within(within_s, read_files, addresses)
    version = files.text("/sys/module/amdgpu/version") or files.text("/proc/sys/kernel/osrelease")
    lines, problems = [f"Driver Version : {version}"], []
    for pci in addresses:
        own = {name: texts.get(pci, {}).get(name) for name in names[pci]}
        fields = _fields(readings.get(pci), own)
        lines += ["", f"GPU {pci}"]
        lines += [f"    {name} : {value}" for name, value in fields.items() if value is not None]
        for name, text in own.items():
            shown = ["(unreadable)"] if text is None else text.splitlines() or ["(empty)"]
            lines += [f"    {name}| {line}" for line in shown]
        ras = [text for name, text in own.items() if name.startswith("ras/")]
        if not ras or None in ras:
            problems.append(pci)
    problem = "RAS files are missing or unreadable on " + ", ".join(problems) if problems else ""
    return Item("\n".join([*lines, ""]).encode("utf-8", "replace"), PCI_DEVICES, problem)


def _file_names(files: Files, pci: str) -> List[str]:
    folder = f"{PCI_DEVICES}{pci}/"
    return [
        *("ras/" + name for name in files.names(folder + "ras") if _RAS_FILE.fullmatch(name)),
        *(name for name in _OTHER_FILES if files.exists(folder + name)),
        *("fw_version/" + name for name in files.names(folder + "fw_version")),
    ]


def _text(files: Files, path: str) -> Optional[str]:
    try:
        return files.read(path).decode("utf-8", "replace").strip()
    except OSError:
        return None


def _fields(reading: Optional[GpuReading], texts: Dict[str, Optional[str]]) -> Dict[str, object]:
    state, identity, health, _ = reading or GpuReading("hung", {}, {}, {})
    pages = bad_pages(texts.get(_BAD_PAGES))
    return {
        "State": state,
        "Product Name": identity.get("model"),
        "Serial Number": identity.get("serial"),
        "GPU UUID": identity.get("uuid"),
        "Board Part Number": texts.get("product_number"),
        "VBIOS Version": identity.get("firmware"),
        "Uncorrectable Errors": health.get("ecc_uncorrected"),
        "Pages Retired": pages["remapped_rows"],
        "Page Retirement Failed": {True: "Yes", False: "No"}.get(pages["remap_failed"]),
    }
