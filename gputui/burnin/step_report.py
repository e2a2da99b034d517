"""Reads a node's report on a step, and finds the hardware faults in it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from gputui.core.check_results import Adapter, BlamedPart, Ending, Execution, GpuLoad, Hardware
from gputui.core.model import Component, KernelEvent, Severity
from gputui.core.telemetry import Health, Inventory, Xids
from gputui.core.text import cleaned
from gputui.diagnosis import xid
from gputui.diagnosis.counters import Counters, subject_of
from gputui.diagnosis.kernel_lines import parse_message
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules.error_counters import limit_of
from gputui.diagnosis.rules.gpu_events import RING_TIMEOUT
from gputui.diagnosis.rules.kernel_events import judge

_COUNTERS = {
    "ecc_uncorrected": (Component.HBM, "uncorrectable ECC errors"),
    "ecc_deferred": (Component.HBM, "deferred ECC errors"),
    "ecc_corrected": (Component.HBM, "corrected ECC errors"),
    "pcie_replays": (Component.PCIE, "PCIe replays"),
    "gpu_link_recoveries": (Component.NVLINK, "NVLink retrainings"),
    "gpu_link_errors": (Component.NVLINK, "NVLink errors"),
    "link_downed": (Component.CABLE, "link drops"),
    "carrier_down_count": (Component.CABLE, "link drops"),
    "link_error_recovery": (Component.CABLE, "link retrainings"),
    "local_link_integrity_errors": (Component.CABLE, "link integrity errors"),
    "symbol_error": (Component.CABLE, "symbol errors"),
    "port_rcv_errors": (Component.CABLE, "damaged packets"),
    "ram_uncorrected": (Component.RAM, "uncorrectable errors"),
    "ram_corrected": (Component.RAM, "corrected errors"),
    "local_ack_timeout_err": (Component.NIC, "unanswered sends"),
    "packet_seq_err": (Component.NIC, "out-of-sequence packets"),
    "rx_drops": (Component.NIC, "dropped packets"),
}
#: By the kind of link between a node's GPUs.
_COUNTERS_BY_LINK = {
    Component.NVLINK: _COUNTERS,
    Component.XGMI: _COUNTERS
    | {
        "gpu_link_uncorrected": (Component.XGMI, "uncorrectable XGMI errors"),
        "gpu_link_errors": (Component.XGMI, "corrected XGMI errors"),
    },
}
# Healthy links count a few of these under load, so the live rules' rate limit applies.
_HAVE_A_HEALTHY_RATE = {
    (Component.PCIE, "pcie_replays"),
    (Component.XGMI, "gpu_link_errors"),
    (Component.NIC, "local_ack_timeout_err"),
    (Component.NIC, "packet_seq_err"),
    (Component.NIC, "rx_drops"),
}


class StepReport(msgspec.Struct, frozen=True):
    #: None while the step is still running.
    ended: Ending | None
    status: int | None = None
    detail: str = ""
    seconds: float = 0.0
    output: str = ""
    records: list[dict[str, Any]] = []
    load: tuple[GpuLoad, ...] = ()
    hot_gpu: int | None = None
    inventory: Inventory = Inventory()
    health_before: Health | None = None
    health_after: Health | None = None
    kernel_lines: tuple[str, ...] = ()
    xids: tuple[tuple[int, int], ...] = ()
    port_sent_bytes: dict[str, int] = {}
    readings: tuple[tuple[float | None, ...], ...] = ()
    adapters: tuple[Adapter, ...] | None = None
    #: The GPUs that were seen in a reset.
    reset_gpus: tuple[int, ...] = ()


def read_step_report(answer: bytes) -> StepReport:
    try:
        fields = msgspec.json.decode(answer, type=dict[str, Any])
        raw = {"output": fields.pop("output", "")}  # kept as it was, and cleaned where it is shown
        return msgspec.convert(cleaned(fields) | raw, StepReport)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        return StepReport("lost", detail=f"the node's answer is garbled: {error}")


def execution_of(testimony: StepReport, *, with_hardware: bool) -> Execution:
    inventory, health = testimony.inventory, testimony.health_after
    hardware = None
    if with_hardware and health is not None:
        hardware = Hardware(
            health.driver,
            inventory.driver_version,
            inventory.gpus,
            health.gpus,
            health.ports or (),
            inventory.gpus_on_bus,
            inventory.nvswitches_on_bus,
            health.services,
            health.just_booted,
            testimony.readings,
            testimony.adapters,
            inventory.vendor,
        )
    return Execution(
        ended=testimony.ended or "lost",
        status=testimony.status if testimony.ended == "exited" else None,
        detail=testimony.detail,
        seconds=testimony.seconds,
        output=testimony.output,
        records=testimony.records,
        load=testimony.load,
        faults=() if testimony.ended == "busy" else tuple(_faults(testimony)),
        hardware=hardware,
        port_sent_bytes=testimony.port_sent_bytes,
    )


def _faults(report: StepReport) -> Iterator[BlamedPart]:
    if report.hot_gpu is not None:
        yield BlamedPart(Component.COOLING, report.detail, report.hot_gpu)
    logged = list(_kernel_faults(report))
    yield from logged
    if report.reset_gpus and not logged:  # the kernel log may be closed to this login
        first, *others = report.reset_gpus
        which = f"{len(report.reset_gpus)} GPUs" if others else f"GPU {first}"
        yield BlamedPart(Component.GPU, f"the driver reset {which}", None if others else first)
    before, after = report.health_before, report.health_after
    if before is None or after is None:
        return
    for index, (old, new) in enumerate(zip(before.gpus, after.gpus, strict=False)):
        fell = old.state == "ok" and new.state in ("lost", "hung", "reset-required")
        if fell and all(fault.gpu != index for fault in logged):
            yield BlamedPart(Component.GPU, f"GPU {index} stopped answering ({new.state})", index)
    yield from _counter_faults(
        Node("", 0, inventory=report.inventory, health=after), before, report.seconds
    )


def _kernel_faults(report: StepReport) -> Iterator[BlamedPart]:
    node = Node("", 0, inventory=report.inventory)
    node.take_events(
        KernelEvent(report.inventory.boot_id, "kmsg", place, 0.0, message)
        for place, line in enumerate(report.kernel_lines)
        if (message := parse_message(line))
    )
    node.take_xids(Xids(report.xids), 0.0)
    for finding in judge(list(node.events), node.gpu_at, now=0.0):
        # Our workloads are known to be correct, so here even an application Xid blames the GPU. The
        # exception is a command that we killed: the driver logs its clean-up.
        is_xid = finding.rule.startswith("xid-") and finding.rule != f"xid-{xid.RECOVERY_CHANGED}"
        timed_out = finding.rule == RING_TIMEOUT.id and report.ended in ("exited", "deadline")
        if (
            finding.severity is Severity.CRITICAL
            or timed_out
            or (is_xid and (finding.is_fault or report.ended == "exited"))
        ):
            blames_job = finding.component is Component.SOFTWARE
            component = Component.GPU if blames_job else finding.component
            yield BlamedPart(component, finding.summary, finding.gpu, finding.device)


def _counter_faults(node: Node, before: Health, seconds: float) -> Iterator[BlamedPart]:
    counters, after = Counters(), node.health or before
    counters.update(before, 1)
    counters.update(after, 2)
    for counter, (component, noun) in _COUNTERS_BY_LINK[node.vendor.link_component].items():
        for owner, growth in counters.growth(counter, since=0):
            at_least, within_s = limit_of(node, counter, owner)
            if (component, counter) in _HAVE_A_HEALTHY_RATE and growth.amount < at_least * max(
                60, seconds
            ) / within_s:
                continue
            gpu = owner if isinstance(owner, int) else None
            port = owner if isinstance(owner, str) else None
            yield BlamedPart(
                component,
                f"{subject_of(owner, after.ports or ())}: {noun} grew by {growth.amount:,}",
                gpu,
                port,
            )


# Released names.
Testimony = StepReport
read_testimony = read_step_report
