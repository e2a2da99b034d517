"""Tables of what the nodes were made of when the run probed them."""

from collections.abc import Iterable

from gputui.burnin.reports.run_summary import NOT_KNOWN, Table
from gputui.core import hostlist
from gputui.core.check_results import Hardware, RunRecord
from gputui.core.telemetry import GpuIdentity

# As many as fit across a page.
_SERIALS_A_ROW = 8


def versions(record: RunRecord) -> Table:
    """Nodes that are built alike share a row, the most usual first."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for node in record.run.nodes:
        alike.setdefault(_build(record, node), []).append(node)
    rows = [
        (f"{hostlist.compress(nodes)} ({len(nodes):,})", *build)
        for build, nodes in sorted(alike.items(), key=lambda item: -len(item[1]))
    ]
    heading = ("Nodes", "GPUs", "Driver", "VBIOS", "Adapter firmware")
    return Table(
        "Hardware and versions", heading, rows, "As the run last read them from each node."
    )


def serials(record: RunRecord) -> Table:
    most = max(map(len, record.gpus.values()), default=0)
    width = min(most, _SERIALS_A_ROW) or 1
    rows = []
    for node in record.run.nodes if most else ():
        found = [_serial(gpu) for gpu in record.gpus.get(node, ())] or [NOT_KNOWN]
        for first in range(0, len(found), width):
            cells = found[first : first + width]
            name = f"{node}, from GPU {first}" if first else node
            rows.append((name, *cells, *[""] * (width - len(cells))))
    heading = ("Node", *(f"GPU {index}" for index in range(width)))
    if not most:
        return Table(
            "Serials", ("Nodes", "GPUs"), [(hostlist.compress(record.run.nodes), NOT_KNOWN)]
        )
    note = "The serials of adapters and chassis are not read, as that needs root."
    return Table("Serials", heading, rows, note)


def _serial(gpu: GpuIdentity) -> str:
    return gpu.serial or NOT_KNOWN + f" (UUID {gpu.uuid})" * bool(gpu.uuid)


def _build(record: RunRecord, node: str) -> tuple[str, ...]:
    gpus, hardware = record.gpus.get(node, ()), record.hardware.get(node, Hardware())
    adapters = [
        (each.name, (each.firmware or NOT_KNOWN) + f" ({each.board})" * bool(each.board))
        for each in hardware.adapters or ()
    ]
    return (
        _tally(((f"GPU {i}", gpu.model) for i, gpu in enumerate(gpus)), counted=True),
        hardware.driver_version or NOT_KNOWN,
        _tally(((f"GPU {i}", gpu.firmware) for i, gpu in enumerate(gpus)), counted=False),
        "no adapter found" if hardware.adapters == () else _tally(adapters, counted=True),
    )


def _tally(parts: Iterable[tuple[str, str | None]], *, counted: bool) -> str:
    """The most usual value, and then the parts that differ, by name."""
    having: dict[str, list[str]] = {}
    for name, value in parts:
        having.setdefault(value or NOT_KNOWN, []).append(name)
    if not having:
        return NOT_KNOWN
    (usual, names), *others = sorted(having.items(), key=lambda item: -len(item[1]))
    first = f"{len(names)} × {usual}" if counted or others else usual
    return "; ".join([first, *(f"{value} on {', '.join(names)}" for value, names in others)])
