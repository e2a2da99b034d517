"""What every report says: which nodes are accepted, which are rejected, and which parts failed."""

from collections import Counter
from dataclasses import dataclass

from gputui.core import hostlist
from gputui.core.check_results import (
    BlamedPart,
    CheckResult,
    CheckVerdict,
    RunRecord,
    node_verdicts,
)
from gputui.core.model import Component
from gputui.core.telemetry import GpuIdentity
from gputui.core.text import UNKNOWN, clean, counted, duration, timestamp

SIGNS = {
    CheckVerdict.FAIL: "✖",
    CheckVerdict.ERROR: "▲",
    CheckVerdict.INCOMPLETE: "?",
    CheckVerdict.PASS: "✔",
}
SKIPPED_SIGN = "–"
NOT_RUN = "it has not run"

DEMO_FLEET = "SIMULATED"
#: On paper a dash could be read as "none".
NOT_KNOWN = "unknown"


@dataclass(frozen=True)
class Table:
    title: str
    heading: tuple[str, ...]
    rows: list[tuple[str, ...]]
    #: How to read it.
    note: str = ""


@dataclass(frozen=True)
class Group:
    title: str
    verdict: CheckVerdict
    nodes: list[str]


def sign_of(result: CheckResult) -> str:
    return SKIPPED_SIGN if result.skipped else SIGNS[result.verdict]


def outcome_of(result: CheckResult) -> str:
    return "skipped" if result.skipped else result.verdict.value


def title(record: RunRecord) -> str:
    run = record.run
    fleet = f" ({run.fleet})" if run.fleet else ""
    return f"Burn-in {run.id}: {run.suite} on {run.target}{fleet}"


def caveats(record: RunRecord) -> list[str]:
    """What a reader must know before believing any figure."""
    run, found = record.run, []
    if run.fleet == DEMO_FLEET:
        found.append("SIMULATED: no figure or serial here comes from real hardware.")
    # Some checks, such as the dataloader's, run on the CPU of a node with GPUs too.
    on_gpus = {result.node for result in record.results if result.device not in ("cpu", None)}
    if on_cpu := {result.node for result in record.results if result.device == "cpu"} - on_gpus:
        found.append(
            f"Checks ran on the CPU of {hostlist.compress(on_cpu)}, so no GPU was tested there."
        )
    skipped: dict[tuple[str, str], list[str]] = {}
    for result in record.results:
        if result.skipped:
            skipped.setdefault((result.step, result.summary), []).append(result.node)
    for (step, why), nodes in skipped.items():
        found.append(f"The step {step} was skipped on {hostlist.compress(nodes)}, as {why}.")
    if len(run.steps) == 1:
        found.append(
            f"Only {run.steps[0].check} was checked. A pass says nothing about other checks."
        )
    if steps := dict.fromkeys(r.step for r in record.results if r.thresholds is None):
        which = "this run" if len(steps) == len(run.steps) else ", ".join(steps)
        found.append(
            f"The thresholds of {which} were not recorded. Each verdict is as it was given then."
        )
    if run.state != "finished":
        found.append(f"This run is {run.state}" + (f": {run.note}" if run.note else "."))
    return found


def facts(record: RunRecord) -> list[tuple[str, str]]:
    run = record.run
    devices = sorted({result.device for result in record.results if result.device})
    ended = run.ended_at and f"{timestamp(run.ended_at)}, {duration(run.ended_at - run.started_at)}"
    return [
        ("Fleet", run.fleet or UNKNOWN),
        ("Nodes", f"{hostlist.compress(run.nodes)} ({len(run.nodes):,})"),
        ("Device", ", ".join(devices) or NOT_KNOWN),
        ("Suite", run.suite),
        ("State", run.state),
        ("Operator", run.operator),
        ("Started", timestamp(run.started_at)),
        ("Ended", ended or UNKNOWN),
    ]


def groups(record: RunRecord) -> list[Group]:
    verdicts = node_verdicts(record.run, record.results)

    def having(*wanted: CheckVerdict) -> list[str]:
        return [node for node, verdict in verdicts.items() if verdict in wanted]

    return [
        Group("Accepted", CheckVerdict.PASS, having(CheckVerdict.PASS)),
        Group("Rejected", CheckVerdict.FAIL, having(CheckVerdict.FAIL)),
        Group(
            "Not fully tested",
            CheckVerdict.INCOMPLETE,
            having(CheckVerdict.ERROR, CheckVerdict.INCOMPLETE),
        ),
    ]


def every_result(record: RunRecord) -> list[CheckResult]:
    """One for each step and node, so that what has not run cannot be taken for a pass."""
    found = {(result.step, result.node): result for result in record.results}
    return [
        found.get((step.name, node))
        or CheckResult(
            node=node,
            verdict=CheckVerdict.INCOMPLETE,
            summary=NOT_RUN,
            check=step.check,
            step=step.name,
        )
        for step in record.run.steps
        for node in record.run.nodes
    ]


def identity(record: RunRecord, node: str, gpu: int | None) -> GpuIdentity:
    gpus = record.gpus.get(node, ())
    return gpus[gpu] if gpu is not None and 0 <= gpu < len(gpus) else GpuIdentity()


def part(record: RunRecord, fault: BlamedPart) -> str:
    """As in "GPU 3 hbm", "cable mlx5_2" or "cable to gpu007"."""
    gpu = "" if fault.gpu is None else f"GPU {fault.gpu}"
    component = "" if gpu and fault.component is Component.GPU else fault.component
    device = f"to {fault.device}" if fault.device in record.run.nodes else fault.device
    return " ".join(filter(None, (gpu, component, device)))


def blame(record: RunRecord, node: str, fault: BlamedPart) -> str:
    serial = identity(record, node, fault.gpu).serial
    return f"{part(record, fault)}{f', serial {serial}' if serial else ''}: {fault.summary}"


def tables(record: RunRecord) -> list[Table]:
    return [
        table for table in (_blamed_parts(record), _untested(record), _steps(record)) if table.rows
    ]


def printable_lines(text: str) -> str:
    return "\n".join(clean(line.expandtabs(), len(line) * 8) for line in text.splitlines())


def _blamed_parts(record: RunRecord) -> Table:
    rows: list[tuple[str, ...]] = []
    for result in sorted(record.results, key=lambda result: hostlist.natural_key(result.node)):
        for fault in result.faults:
            gpu = identity(record, result.node, fault.gpu)
            serial = gpu.serial or gpu.uuid or (UNKNOWN if fault.gpu is None else NOT_KNOWN)
            rows.append(
                (
                    result.node,
                    part(record, fault),
                    serial,
                    gpu.pci or UNKNOWN,
                    result.step,
                    fault.summary,
                )
            )
        if result.verdict is CheckVerdict.FAIL and not result.faults:
            rows.append((result.node, UNKNOWN, UNKNOWN, UNKNOWN, result.step, result.summary))
    return Table("Failed parts", ("Node", "Part", "Serial", "PCI", "Step", "Evidence"), rows)


def _untested(record: RunRecord) -> Table:
    alike: dict[tuple[str, str, str], list[str]] = {}
    for result in every_result(record):
        if result.verdict in (CheckVerdict.ERROR, CheckVerdict.INCOMPLETE):
            alike.setdefault((result.step, result.verdict, result.summary), []).append(result.node)
    return Table(
        "Not tested (this does not mean that the hardware is faulty)",
        ("Nodes", "Step", "Verdict", "Cause"),
        [(hostlist.compress(nodes), *cause) for cause, nodes in alike.items()],
    )


def _steps(record: RunRecord) -> Table:
    counts = Counter((result.step, outcome_of(result)) for result in every_result(record))
    outcomes = (*CheckVerdict, "skipped")
    rows: list[tuple[str, ...]] = [
        (
            step.name,
            step.check,
            duration(step.ended_at - step.started_at)
            if step.started_at and step.ended_at
            else UNKNOWN,
            ", ".join(f"{n:,} {v}" for v in outcomes if (n := counts[step.name, v])),
        )
        for step in record.run.steps
    ]
    return Table(counted(len(rows), "step"), ("Step", "Check", "Took", "Nodes"), rows)
