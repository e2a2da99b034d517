"""Stored results and the config, turned into the calculators' inputs."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputui.core import config
from gputui.core.check_results import CheckVerdict, Measurement
from gputui.core.datasheet import datasheet_of
from gputui.core.text import counted, timestamp
from gputui.planner.capacity import fields
from gputui.planner.capacity.inputs import NOT_MARKET_DATA, Field, Value
from gputui.planner.capacity.placement import Host
from gputui.planner.capacity.serving import Pool, format_of

CHECKS = ("roofline", "serving", "stress", "pcie", "storage", "dataloader", "coldstart")
POOL_FIELDS = (fields.POOL_PRICE, fields.POOL_BANDWIDTH, fields.POOL_MEMORY)
_EXAMPLE_POOLS = {"Example A": ("fp8", 3.0, 2.8, 80.0), "Example B": ("bf16", 1.8, 1.6, 80.0)}


class Evidence(NamedTuple):
    #: By the field's key.
    known: Mapping[str, Value] = {}
    #: Their prices, bandwidths and memory are in `known`, since they can be edited.
    pools: Sequence[Pool] = ()
    hosts: Sequence[Host] = ()
    #: The live fleet was sampled, so a node's health is known and a job can be placed.
    watched: bool = False
    #: Each reserved tranche's GPUs, and the week from which they are paid for.
    reserved: Sequence[tuple[int, float]] = ()

    def knowing(self, more: Mapping[str, Value]) -> "Evidence":
        return self._replace(known={**self.known, **more})


def from_checks(found: Sequence[Measurement], models: Mapping[str, str]) -> Evidence:
    """`models` is what each node holds now. A result from a GPU that has gone does not count."""
    found = [_with_drivers_name(each) for each in found]
    on_gpus = (m.result for m in found if m.result.device not in (None, "cpu"))
    model_of = {result.node: str(result.device) for result in on_gpus}
    # An inventory may say H100 for what the driver calls NVIDIA H100 80GB HBM3.
    in_full = {words: _named_by(words, set(model_of.values())) for words in set(models.values())}
    for node, words in models.items():
        if model_of.get(node) not in in_full[words]:
            model_of[node] = in_full[words][0] if len(in_full[words]) == 1 else words
    healthy = [m for m in found if m.result.verdict is CheckVerdict.PASS]
    # Unlike a MIG slice, a partition goes by its GPU's name, with a share of its memory and speed.
    of_whole = [m for m in healthy if not any(g.partitioned and g.partition_mode for g in m.gpus)]
    known, pools = dict(_of_hosts(healthy)), list[Pool]()
    for model, _ in Counter(model_of.values()).most_common():
        nodes = tuple(node for node in model_of if model_of[node] == model)
        own = [m for m in of_whole if m.result.device == model == model_of[m.result.node]]
        tflops = _median(own, "roofline", "peak_tflops") or _median(own, "stress", "tflops")
        values = {
            fields.POOL_BANDWIDTH: _median(own, "roofline", "bandwidth_gbs", 1e-3),
            fields.POOL_MEMORY: _median(own, "serving", "cache_limit_gb") or _memory(own),
        }
        known |= {fields.of_pool(model, f).key: value for f, value in values.items() if value}
        if not pools:
            known |= dict(_of_gpus(own))
        pools.append(_pool(model)._replace(nodes=nodes, tflops=tflops and tflops.number))
    return Evidence(known, pools)


def stress_headrooms(found: Sequence[Measurement]) -> dict[str, float]:
    """By node. A run that overheated counts as much as one that passed."""
    margins = defaultdict(list)
    for each in found:
        for index, gpu in enumerate(each.gpus if each.result.check == "stress" else ()):
            read = each.result.gpu_metrics.get(index, {})
            for metric, limit in (
                ("max_temperature_c", gpu.temperature_limit_c),
                ("max_memory_temperature_c", gpu.memory_temperature_limit_c),
            ):
                if limit and metric in read:
                    margins[each.result.node].append(limit - read[metric])
    return {node: min(each) for node, each in margins.items()}


def with_config(evidence: Evidence, settings: config.Config) -> Evidence:
    """A price in the config is given. A rate there is used only until it is measured."""
    said = settings.capacity.model_dump(exclude_none=True, exclude={"pools"})
    for field, key in (
        (fields.FAILURES, "failures_per_1000_node_days"),
        (fields.RESTART, "restart_s"),
    ):
        if key in settings.plan.model_fields_set:
            said[field.key] = getattr(settings.plan, key)
    given = {key: Value(number, "given", "the config") for key, number in said.items()}
    evidence = evidence._replace(known=given | dict(evidence.known))
    measured = {key: value for key, value in evidence.known.items() if value.origin == "measured"}
    return with_pools(evidence, settings.capacity.pools, "the config").knowing(measured)


def with_pools(
    evidence: Evidence, said: Mapping[str, config.PoolSettings], source: str
) -> Evidence:
    """A name is that of a known pool, or whole words of it. Any other is a new pool."""
    pools, known = {pool.name: pool for pool in evidence.pools}, {}
    for words, settings in said.items():
        alike = _named_by(words, [pool.name for pool in evidence.pools])
        for name in [words] if words in pools else alike or [words]:
            pool = pools.get(name) or _pool(name)
            pools[name] = pool._replace(format=settings.format or pool.format)
            for field in POOL_FIELDS:
                if (number := getattr(settings, field.key)) is not None:
                    known[fields.of_pool(name, field).key] = Value(number, "given", source)
    return evidence.knowing(known)._replace(pools=list(pools.values()))


def with_example_pools(evidence: Evidence) -> Evidence:
    known = {
        fields.of_pool(name, field).key: Value(number, "assumed", NOT_MARKET_DATA)
        for name, (_, *numbers) in _EXAMPLE_POOLS.items()
        for field, number in zip(POOL_FIELDS, numbers, strict=True)
    }
    pools = [Pool(name, format) for name, (format, *_) in _EXAMPLE_POOLS.items()]
    return evidence.knowing(known)._replace(pools=pools)


def whole_memory(mib: int) -> Value:
    return Value(mib * 2**20 / 1e9, "measured", "the driver's total")


def _with_drivers_name(found: Measurement) -> Measurement:
    """ROCm's torch may give different models one name, such as "AMD Radeon Graphics"."""
    models, device = {gpu.model for gpu in found.gpus}, found.result.device
    is_whole = not any(gpu.partitioned for gpu in found.gpus)
    if device in (None, "cpu", *models) or not (is_whole and len(models) == 1 and all(models)):
        return found
    return replace(found, result=found.result.but(device=models.pop()))


def _named_by(words: str, models: Iterable[str]) -> list[str]:
    pattern = re.compile(rf"(?<!\w){re.escape(words)}(?!\w)", re.IGNORECASE)
    return [model for model in models if pattern.search(model)]


def _pool(model: str) -> Pool:
    sheet = datasheet_of(model)
    rated_tbs = sheet.memory_gbs / 1000 if sheet and sheet.memory_gbs else None
    return Pool(model, format_of(model), rated_tbs=rated_tbs)


def _of_hosts(healthy: Sequence[Measurement]) -> Iterator[tuple[str, Value]]:
    yield from _those_found(
        (fields.WRITE, _median(healthy, "storage", "alone_write_gbs")),
        (fields.CORE_RATE, _median(healthy, "dataloader", "samples_per_core_s")),
        (fields.CORES, _median(healthy, "dataloader", "cores_per_gpu")),
        (fields.NETWORK, _median(healthy, "coldstart", "to_ram_gbs")),
    )
    # A total holds for the nodes that wrote together, and only many can find the storage's limit.
    runs = Counter(m.run for m in reversed(healthy) if m.result.check == "storage").most_common(1)
    widest = [m for run, nodes in runs if nodes > 1 for m in healthy if m.run == run]
    yield from _those_found((fields.STORAGE, _median(widest, "storage", "total_write_gbs")))


def _of_gpus(own: Sequence[Measurement]) -> Iterator[tuple[str, Value]]:
    copies = _median(own, "coldstart", "to_gpu_gbs") or _median(own, "pcie", "to_gpu_gbs")
    return _those_found(
        (fields.PCIE, copies), (fields.HBM, _median(own, "roofline", "bandwidth_gbs"))
    )


def _those_found(*pairs: tuple[Field, Value | None]) -> Iterator[tuple[str, Value]]:
    return ((field.key, value) for field, value in pairs if value)


def _median(
    found: Sequence[Measurement], check: str, metric: str, scale: float = 1
) -> Value | None:
    """Over nodes, of each node's worst GPU."""
    readings = []
    for each in (m for m in found if m.result.check == check):
        parts = (each.result.metrics, *each.result.gpu_metrics.values())
        if (worst := min((p[metric] for p in parts if metric in p), default=0)) > 0:
            readings.append((worst, each.at))
    if not readings:
        return None
    numbers, times = zip(*readings, strict=True)
    source = f"{check} on {counted(len(numbers), 'node')}, {timestamp(max(times))[:10]}"
    return Value(statistics.median(numbers) * scale, "measured", source)


def _memory(own: Sequence[Measurement]) -> Value | None:
    sizes = [gpu.memory_total_mib for m in own for gpu in m.gpus if gpu.memory_total_mib]
    return whole_memory(min(sizes)) if sizes else None
