"""The report as CSV: one fact a row, to be filtered by its `kind`."""

import csv
import io
from collections.abc import Iterator

from gputui.burnin.reports import run_summary
from gputui.burnin.reports.order import NO_ORDER, Order
from gputui.core.check_results import CheckResult, Hardware, RunRecord, node_verdicts
from gputui.core.text import as_cell

Row = dict[str, object]

_COLUMNS = (
    *("run", "fleet", "kind", "node", "step", "check", "verdict", "device"),
    *("component", "part", "gpu", "serial", "metric", "value", "summary"),
    *("relation", "threshold", "source", "met"),
)


def render(record: RunRecord, order: Order = NO_ORDER) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(out, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    common = {"run": record.run.id, "fleet": record.run.fleet}
    for row in _rows(record, order):
        writer.writerow({column: as_cell(value) for column, value in (common | row).items()})
    return out.getvalue()


def _rows(record: RunRecord, order: Order) -> Iterator[Row]:
    outcome = {n: group.title.lower() for group in run_summary.groups(record) for n in group.nodes}
    for node, verdict in node_verdicts(record.run, record.results).items():
        yield {"kind": "node", "node": node, "verdict": verdict, "summary": outcome[node]}
    for result in run_summary.every_result(record):
        shared = ("node", "step", "check", "verdict", "device")
        common = {column: getattr(result, column) for column in shared}
        common["verdict"] = run_summary.outcome_of(result)
        yield from (common | row for row in _result_rows(record, result))
    for node in record.run.nodes:
        yield from (
            {"kind": "hardware", "node": node} | row for row in _hardware_rows(record, node)
        )
    for name, value in order.fields:
        if value:
            yield {"kind": "order", "metric": name.lower(), "summary": value}
    for caveat in run_summary.caveats(record):
        yield {"kind": "caveat", "summary": caveat}
    for line in record.run.suite_text.splitlines():
        yield {"kind": "suite", "summary": line}


def _hardware_rows(record: RunRecord, node: str) -> Iterator[Row]:
    hardware = record.hardware.get(node, Hardware())
    yield {"metric": "driver", "summary": hardware.driver_version}
    for index, gpu in enumerate(record.gpus.get(node, ())):
        which = {"gpu": index, "serial": gpu.serial, "device": gpu.model}
        yield {"metric": "vbios", "summary": gpu.firmware, **which}
        yield {"metric": "uuid", "summary": gpu.uuid, **which}
    for adapter in hardware.adapters or ():
        which = {"part": adapter.name, "device": adapter.board}
        yield {"metric": "firmware", "summary": adapter.firmware, **which}


def _result_rows(record: RunRecord, result: CheckResult) -> Iterator[Row]:
    def of(gpu: int | None) -> Row:
        return {"gpu": gpu, "serial": run_summary.identity(record, result.node, gpu).serial}

    yield {"kind": "result", "summary": result.summary}
    for fault in result.faults:
        blamed = {"component": fault.component, "part": run_summary.part(record, fault)}
        yield {"kind": "fault", "summary": fault.summary, **blamed, **of(fault.gpu)}
    for each in result.thresholds or ():
        limit = {"relation": each.relation, "threshold": each.limit, "source": each.source}
        reading = {"metric": each.metric, "value": each.value, "part": each.device, **of(each.gpu)}
        yield {"kind": "threshold", "summary": each.basis, "met": each.met, **limit, **reading}
    for gpu, metrics in ((None, result.metrics), *result.gpu_metrics.items()):
        for metric, value in metrics.items():
            yield {"kind": "metric", "metric": metric, "value": value, **of(gpu)}
