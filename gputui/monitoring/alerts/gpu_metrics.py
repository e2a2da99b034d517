"""Each GPU's series, under dcgm-exporter's names whatever its vendor, so one query covers a fleet.

They are written out here and not by prometheus-client, which would add `_total` to the counters'
names, and which sorts and escapes a GPU's labels anew for each of its series.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputui.core.telemetry import GpuHealth, GpuIdentity
from gputui.core.text import clean
from gputui.core.vendors import vendor_named
from gputui.diagnosis.window import Floats
from gputui.node.wire import GpuMetric

_SAMPLED = {
    GpuMetric.UTIL_PCT: ("GPU_UTIL", "Share of time in which a kernel ran, in %."),
    GpuMetric.MEMORY_UTIL_PCT: ("MEM_COPY_UTIL", "Share of time in which memory was used, in %."),
    GpuMetric.MEMORY_USED_MIB: ("FB_USED", "Memory in use, in MiB."),
    GpuMetric.TEMPERATURE_C: ("GPU_TEMP", "The GPU's temperature, in C."),
    GpuMetric.MEMORY_TEMPERATURE_C: ("MEMORY_TEMP", "Its memory's temperature, in C."),
    GpuMetric.POWER_W: ("POWER_USAGE", "Power drawn, in W."),
    GpuMetric.CLOCK_MHZ: ("SM_CLOCK", "The core clock, in MHz."),
    GpuMetric.MEMORY_CLOCK_MHZ: ("MEM_CLOCK", "The memory clock, in MHz."),
    GpuMetric.PCIE_GEN: ("PCIE_LINK_GEN", "The PCIe link's generation now."),
}
_REPORTED = {
    "pcie_width": ("PCIE_LINK_WIDTH", "gauge", "The PCIe link's lanes now."),
    "pcie_replays": ("PCIE_REPLAY_COUNTER", "counter", "PCIe retries."),
    "ecc_corrected": ("ECC_SBE_AGG_TOTAL", "counter", "Corrected ECC errors in its lifetime."),
    "ecc_uncorrected": ("ECC_DBE_AGG_TOTAL", "counter", "Uncorrected ECC errors in its lifetime."),
    "ecc_uncorrected_since_reset": (
        "ECC_DBE_VOL_TOTAL",
        "counter",
        "Uncorrected ECC errors since the driver was loaded.",
    ),
    "remap_failed": ("ROW_REMAP_FAILURE", "gauge", "1 if bad memory could not be replaced."),
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\""})


class NodeGpus(NamedTuple):
    """The GPUs of a node that is answering."""

    name: str
    row: int
    identities: Sequence[GpuIdentity]
    healths: Sequence[GpuHealth]


def exposition(
    nodes: Sequence[NodeGpus], samples: Floats, hostname_label: str = "Hostname"
) -> Iterator[str]:
    """One family at a time. `samples` is [node, GPU, metric]."""
    rows, columns, labels, healths = [], [], [], []
    for node in nodes:
        for index, (identity, health) in enumerate(
            zip(node.identities, node.healths, strict=False)
        ):
            if health.state == "ok" and index < samples.shape[1]:
                rows.append(node.row)
                columns.append(index)
                labels.append(_labels(node.name, index, identity, hostname_label))
                healths.append(health)
    for metric, (field, meaning) in _SAMPLED.items():
        name, values = f"DCGM_FI_DEV_{field}", samples[rows, columns, metric].tolist()
        lines = (f"{name}{of} {v:.7g}\n" for of, v in zip(labels, values, strict=True) if v == v)
        yield _heading(name, "gauge", meaning) + "".join(lines)
    for attribute, (field, kind, meaning) in _REPORTED.items():
        name, counts = f"DCGM_FI_DEV_{field}", [getattr(health, attribute) for health in healths]
        pairs = zip(labels, counts, strict=True)
        lines = (f"{name}{of} {count:d}\n" for of, count in pairs if count is not None)
        yield _heading(name, kind, meaning) + "".join(lines)


def _heading(name: str, kind: str, meaning: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


def _labels(node: str, index: int, gpu: GpuIdentity, hostname_label: str) -> str:
    own = vendor_named(gpu.vendor).metric_labels
    known = {
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.pci and gpu.pci.upper().rjust(16, "0"),
        **{label: text.format(index=index) for label, text in own.items()},
        "modelName": gpu.model,
        hostname_label: node,
    }
    pairs = (f',{label}="{_escaped(text)}"' for label, text in known.items() if text)
    return f'{{gpu="{index}"{"".join(pairs)}}}'


def _escaped(text: str) -> str:
    text = clean(text, 200)
    return text.translate(_ESCAPES) if '"' in text or "\\" in text else text
