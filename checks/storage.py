"""How fast checkpoints are written and read, from one node and from all at once."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from pydantic import Field

from gputui.burnin.check import (
    NONE_ALLOWED,
    Check,
    Command,
    Lab,
    Limit,
    Obstacle,
    PeerRule,
    Settings,
    Setup,
)
from gputui.burnin.judging import NoVerdictError, against_peers, records_of
from gputui.burnin.vendor_groups import vendor_groups
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import counted, figure

from ._shared_dir import unusable_shared_dir

_GPU_NODE_MB = 16384
_CPU_NODE_MB = 64
_ALONE_TRIES = 3
_NO_FOLDER = "set shared_dir under [checks] to a folder on the storage that takes checkpoints"
# Storage divides its bandwidth unevenly, and a short write measures little but its fsync.
_PEER_MIN_MB = 1024
_PEER_RULES = (
    PeerRule("write_gbs", "GB/s written", Component.DISK, 0.8),
    PeerRule("read_gbs", "GB/s read", Component.DISK, 0.8),
)

Seconds = Annotated[float, Meta(gt=0)]


class StorageSettings(Settings):
    size_mb: int | None = Field(
        None, ge=4, le=1 << 20, description="MiB from each node; unset, 16384, or 64 with no GPU"
    )
    streams: int = Field(8, ge=1, le=256, description="Files that each node writes at once")
    checkpoint_gb: float = Field(
        1120, gt=0, description="Size of the checkpoint, to estimate stalls"
    )
    min_write_gbs: float = Field(0, ge=0, description="A node's least rate, with all writing")
    min_read_gbs: float = Field(0, ge=0, description="A node's least rate, with all reading")
    timeout_s: float = Field(3600, ge=1, le=86400, description="The time allowed to each pass")


class Record(Struct, frozen=True):
    size_bytes: Annotated[int, Meta(gt=0)]
    write_s: Seconds
    read_s: Seconds
    damaged_blocks: int
    #: Whether it started when the other nodes did.
    in_step: bool


async def run(lab: Lab, settings: StorageSettings) -> list[CheckResult]:
    folder = lab.config.checks.shared_dir
    if folder is None:
        return [
            NoVerdictError(CheckVerdict.INCOMPLETE, _NO_FOLDER).result(node, "cpu")
            for node in lab.nodes
        ]
    has_gpus = any(lab.probes[n].cuda_devices or lab.probes[n].hardware.gpus for n in lab.nodes)
    size_mb = settings.size_mb or (_GPU_NODE_MB if has_gpus else _CPU_NODE_MB)

    def command(meeting: Mapping[str, Any] | None = None) -> Command:
        given = {
            "folder": folder,
            "size_bytes": size_mb << 20,
            "room_bytes": (size_mb << 20) * (len(lab.nodes) if meeting else 1),
            "streams": settings.streams,
            "timeout_s": settings.timeout_s,
            "meeting": meeting,
        }
        return lab.workload("storage", given, settings.timeout_s)

    for place, first in enumerate(lab.nodes[:_ALONE_TRIES]):
        alone = await lab.execute(f"alone{place}", {first: command()})
        if alone[first].ok:
            break
    together = alone
    if len(lab.nodes) > 1:
        lab.progress(0.5)
        host, port = await lab.endpoint("meeting", first)
        meeting = {"host": host, "port": port, "nodes": len(lab.nodes)}
        together = await lab.execute(
            "together", {node: command(meeting | {"hosting": node == first}) for node in lab.nodes}
        )
    results = judge(alone, together, folder, settings)
    if size_mb < _PEER_MIN_MB:
        return results
    by_node = {result.node: result for result in results}
    for nodes, _ in vendor_groups(by_node, lab.probes, lab.run_size):
        by_node |= {r.node: r for r in against_peers([by_node[n] for n in nodes], (), _PEER_RULES)}
    return list(by_node.values())


def judge(
    alone: Mapping[str, Execution],
    together: Mapping[str, Execution],
    folder: str,
    settings: StorageSettings,
) -> list[CheckResult]:
    alone_records, _ = _records(alone)
    records, broken = _records(together)
    shared = _rates("alone_", *alone_records.values())
    in_step = len(records) == 1 or all(record.in_step for record in records.values())
    if records and in_step:
        shared |= _rates("total_", *records.values())
        shared["stall_s"] = settings.checkpoint_gb / shared["total_write_gbs"]
        shared["restore_s"] = settings.checkpoint_gb / shared["total_read_gbs"]
    results = []
    for node in together:
        result = broken.get(node) or _rated(node, records[node], shared, len(records), settings)
        damaged = sum(of[node].damaged_blocks for of in (alone_records, records) if node in of)
        faults = _faults(result.metrics, damaged, settings)
        if damaged or node in records:
            result = result.judged_by(NONE_ALLOWED.ceiling("damaged_blocks", damaged))
        results.append(
            result.failing(*(BlamedPart(Component.DISK, f, device=folder) for f in faults))
        )
    return results


def _records(
    executions: Mapping[str, Execution],
) -> tuple[dict[str, Record], dict[str, CheckResult]]:
    records, broken = {}, {}
    for node, execution in executions.items():
        try:
            records[node] = records_of(execution, Record)[0]
        except NoVerdictError as error:
            broken[node] = error.result(node, "cpu")
    return records, broken


def _rates(prefix: str, *records: Record) -> dict[str, float]:
    """The combined rates. A checkpoint is done when its slowest node is."""
    if not records:
        return {}
    size_gb = sum(record.size_bytes for record in records) / 1e9
    return {
        f"{prefix}write_gbs": size_gb / max(record.write_s for record in records),
        f"{prefix}read_gbs": size_gb / max(record.read_s for record in records),
    }


def _rated(
    node: str, record: Record, shared: Mapping[str, float], nodes: int, settings: StorageSettings
) -> CheckResult:
    metrics = _rates("", record) | dict(shared)
    rates = f"writes {figure(metrics['write_gbs'])} and reads {figure(metrics['read_gbs'])} GB/s"
    if "stall_s" in shared:
        verdict = CheckVerdict.PASS
        total = (
            f"{figure(settings.checkpoint_gb)} GB from {counted(nodes, 'node')} "
            f"would stall training for {figure(shared['stall_s'])} s"
        )
    else:
        verdict = CheckVerdict.INCOMPLETE
        total = "the nodes could not reach each other to start at once, so there is no total"
    least = {"write_gbs": settings.min_write_gbs, "read_gbs": settings.min_read_gbs}
    floors = {metric: floor for metric, floor in least.items() if floor}
    summary = f"{rates}; {total}" + "; no floor is set" * (not floors)
    return CheckResult(
        node=node, verdict=verdict, summary=summary, device="cpu", metrics=metrics, floors=floors
    ).judged_by(*(Limit.setting(settings, f"min_{m}").floor(m, metrics[m]) for m in floors))


def _faults(metrics: Mapping[str, float], damaged: int, settings: StorageSettings) -> Iterator[str]:
    if damaged:
        yield "data read back differs from what was written"
    for verb, floor in (("write", settings.min_write_gbs), ("read", settings.min_read_gbs)):
        rate = metrics.get(f"{verb}_gbs", floor)
        if rate < floor:
            yield f"{verb}s {figure(rate)} GB/s, and should reach {figure(floor)}"


def _obstacles(setup: Setup, settings: StorageSettings) -> Iterator[Obstacle]:
    if setup.config.checks.shared_dir is None:
        yield Obstacle(list(setup.probes), _NO_FOLDER)
    yield unusable_shared_dir(setup)


CHECK = Check(
    name="storage",
    summary="Checkpoints are written and read back intact: their rates, and the stall they imply",
    settings=StorageSettings,
    run=run,
    # At 2 GB/s a node, and 40 GB/s in all.
    expected_s=lambda settings, nodes: (
        20 + (settings.size_mb or _GPU_NODE_MB) / 1000 * (1 + max(1, nodes / 20))
    ),
    needs_gpus=False,
    mixes_vendors=True,  # the storage's total is of all that write to it
    obstacles=_obstacles,
)
