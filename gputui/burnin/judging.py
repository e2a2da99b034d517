"""Helpers that checks share to turn executions into verdicts."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from gputui.burnin.thresholds import Limit
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import figure

R = TypeVar("R", bound=msgspec.Struct)

#: The component to blame when a check runs on the CPU in place of a GPU.
WITHOUT_A_GPU = {Component.GPU: Component.CPU, Component.HBM: Component.RAM}

_MIN_PEERS = 3
# CPUs are shared and vary far more than GPUs do, so only a very large shortfall counts there.
_CPU_TOLERANCE = 0.8
_LOST_PEER = re.compile(r"by peer|remote process|Dist(Store|Network)Error|Rendezvous")
_EXCEPTION_LINE = re.compile(
    r"^(?:\[rank\d+\]: *)?[\w.]*(?:Error|Exception)\b(?!.*ChildFailed).*: ."
)


@dataclass(frozen=True)
class PeerRule:
    """A metric of a node or of each GPU, in which more is better, to compare with its peers'."""

    metric: str
    #: As in "GPU 3: 410 TFLOP/s, peers 660".
    unit: str
    component: Component
    #: The share by which it may fall short of the median.
    tolerance: float = 0.1


class NoVerdictError(Exception):
    """An execution gave no usable result. That is never a pass, and never blames the hardware."""

    def __init__(self, verdict: CheckVerdict, cause: str) -> None:
        super().__init__(cause)
        self.verdict = verdict

    def result(self, node: str, device: str | None = None) -> CheckResult:
        return CheckResult(node=node, verdict=self.verdict, summary=str(self), device=device)


def records_of(execution: Execution, kind: type[R], at_least: int = 1) -> list[R]:
    """The workload's records, or NoVerdictError if it did not finish or reported too few."""
    require_ok(execution)
    try:
        records = msgspec.convert(execution.records, list[kind])  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise NoVerdictError(CheckVerdict.ERROR, f"its output is garbled: {error}") from None
    if len(records) < at_least:
        cause = f"its output is cut off: {len(records)} of {at_least} results"
        raise NoVerdictError(CheckVerdict.ERROR, cause)
    return records


def require_ok(execution: Execution) -> None:
    if execution.ended in ("busy", "cancelled", "overheated"):
        raise NoVerdictError(CheckVerdict.INCOMPLETE, execution.detail)
    if execution.ended != "exited":
        raise NoVerdictError(CheckVerdict.ERROR, execution.detail)
    if execution.status != 0:
        raise NoVerdictError(CheckVerdict.ERROR, failure_message(execution))


def require_all_ok(executions: Mapping[str, Execution]) -> None:
    """For one job on several nodes. Names the node that failed first, not those it took down."""
    for node, execution in sorted(executions.items(), key=lambda item: _is_victim(item[1])):
        try:
            require_ok(execution)
        except NoVerdictError as error:
            raise NoVerdictError(
                error.verdict, f"{node}: {error}" if len(executions) > 1 else str(error)
            ) from None


def _is_victim(execution: Execution) -> bool:
    lost_a_peer = execution.ended == "exited" and _LOST_PEER.search(failure_message(execution))
    return bool(lost_a_peer) or execution.ended in ("cancelled", "deadline")


def failure_message(execution: Execution) -> str:
    """A failed command's first exception, or else its last line."""
    lines = [line.strip() for line in execution.output.splitlines() if line.strip()]
    relevant = [line for line in lines if _EXCEPTION_LINE.match(line)][:1] or lines[-1:]
    return ": ".join([f"it ended with status {execution.status}", *relevant])[:300]


def with_hardware_faults(result: CheckResult, witnessed: Iterable[BlamedPart]) -> CheckResult:
    """Adds the hardware faults seen during the check, which may name the failed part exactly."""
    added = [fault for fault in witnessed if fault not in result.faults]
    port = next((fault for fault in added if fault.component is Component.CABLE), None)
    vague = next((f for f in result.faults if f.component is Component.NIC and not f.device), None)
    if port is None or vague is None:
        return result.failing(*added)
    named = msgspec.structs.replace(port, summary=f"{port.summary}; {vague.summary}")
    others = [fault for fault in (*result.faults, *added) if fault not in (port, vague)]
    return result.but(faults=()).failing(named, *others)


def against_peers(
    results: Sequence[CheckResult], earlier: Sequence[CheckResult], rules: Sequence[PeerRule]
) -> list[CheckResult]:
    """Fails each result that is too far below the median of its peers on the same device."""
    readings: defaultdict[tuple[str | None, PeerRule], list[float]] = defaultdict(list)
    for result in (*results, *earlier):
        for rule in rules:
            readings[result.device, rule] += [value for _, value in _readings(result, rule)]
    medians = {key: statistics.median(v) for key, v in readings.items() if len(v) >= _MIN_PEERS}
    return [_against_medians(result, rules, medians) for result in results]


def _readings(result: CheckResult, rule: PeerRule) -> list[tuple[int | None, float]]:
    per_gpu = [(gpu, m[rule.metric]) for gpu, m in result.gpu_metrics.items() if rule.metric in m]
    whole = [(None, result.metrics[rule.metric])] if rule.metric in result.metrics else []
    return [*per_gpu] or [*whole]


def _against_medians(
    result: CheckResult,
    rules: Sequence[PeerRule],
    medians: Mapping[tuple[str | None, PeerRule], float],
) -> CheckResult:
    on_cpu = result.device == "cpu"
    # A GPU that is already blamed, as for overheating, is slow for that reason.
    blamed = {fault.gpu for fault in result.faults}
    thresholds, faults = [], []
    for rule in rules:
        if (median := medians.get((result.device, rule))) is None:
            continue
        tolerance = max(_CPU_TOLERANCE, rule.tolerance) if on_cpu else rule.tolerance
        least = Limit.share_of(1 - tolerance, median, "peers", "their median")
        for gpu, value in _readings(result, rule):
            thresholds.append(least.floor(rule.metric, value, gpu))
            if value < least.amount and gpu not in blamed:
                subject = "" if gpu is None or on_cpu else f"GPU {gpu}: "
                summary = f"{subject}{figure(value)} {rule.unit}, peers {figure(median)}"
                part = (WITHOUT_A_GPU.get(rule.component) if on_cpu else None) or rule.component
                faults.append(BlamedPart(part, summary, None if on_cpu else gpu))
    return (result.judged_by(*thresholds) if thresholds else result).failing(*faults)


# Released names.
with_witnessed = with_hardware_faults
last_words = failure_message
