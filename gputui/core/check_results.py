"""The stored results of checks and burn-in runs. Times are seconds since the epoch."""

import math
from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from gputui.core.errors import ExitCode
from gputui.core.model import Component
from gputui.core.telemetry import GpuHealth, GpuIdentity, Port, Services


class CheckVerdict(StrEnum):
    """Worst first. Only `fail` blames the hardware."""

    FAIL = "fail"
    #: The check itself failed: a crash, a timeout, a full disk, an unreachable node.
    ERROR = "error"
    #: It could not test all that it should: a tool is missing, or a test was skipped.
    INCOMPLETE = "incomplete"
    PASS = "pass"

    @property
    def rank(self) -> int:
        return list(CheckVerdict).index(self)

    @property
    def exit_code(self) -> ExitCode:
        return {CheckVerdict.PASS: ExitCode.OK, CheckVerdict.FAIL: ExitCode.FAILED}.get(
            self, ExitCode.UNKNOWN
        )


class BlamedPart(Struct, frozen=True):
    """The part that a failed check blames. Each is stored as a fault."""

    component: Component
    summary: str
    gpu: int | None = None
    #: A port, a path, or the node at the other end of a link.
    device: str | None = None


#: Where a threshold came from. `link` is the rate of the node's own links, `default` a setting that
#: the suite left out, and `check` a limit that no setting changes.
ThresholdSource = Literal["datasheet", "peers", "link", "suite", "config", "default", "check"]
Relation = Literal["at least", "at most", "exactly", "contains"]


class Threshold(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A limit that a check applied, and the reading that it judged by it."""

    metric: str
    #: None is NaN or infinity.
    value: float | str | None
    relation: Relation
    limit: float | str
    met: bool
    source: ThresholdSource
    #: How the limit follows from its source, as in "40% of 989".
    basis: str = ""
    gpu: int | None = None
    #: A port, or the node at the other end of a link.
    device: str | None = None
    #: Readings that met one limit are stored once, with the value that came closest to it.
    readings: int = 1

    @property
    def margin(self) -> float:
        """By what share of the limit the value met it. The lower, the worse."""
        if self.value is None:
            return -math.inf
        if isinstance(self.value, str) or isinstance(self.limit, str):
            return 0.0 if self.met else -1.0
        over = (self.value - self.limit) / (abs(self.limit) or 1)
        return {"at least": over, "at most": -over}.get(self.relation, -abs(over))


class CheckResult(Struct, frozen=True, kw_only=True):
    node: str
    verdict: CheckVerdict
    summary: str
    #: What it ran on: a GPU's model, or "cpu".
    device: str | None = None
    #: Each name ends in its unit.
    metrics: dict[str, float] = {}
    gpu_metrics: dict[int, dict[str, float]] = {}
    #: The lowest passing value of each metric that has one.
    floors: dict[str, float] = {}
    #: Points to plot, by "Y against X", as in "tflops against flops_per_byte".
    curves: dict[str, list[tuple[float, float]]] = {}
    faults: tuple[BlamedPart, ...] = ()
    #: The runner fills in these: the check's name, and the name of the suite's step.
    check: str = ""
    step: str = ""
    #: What its figures were judged against. None in a stored result: they were not recorded.
    thresholds: tuple[Threshold, ...] | None = None
    #: The check does not apply to this node's GPUs, and did not run. It is stored as a `pass`, so
    #: that it holds no node back, but is never shown as one.
    skipped: bool = False

    def but(self, **changes: object) -> "CheckResult":
        return structs.replace(self, **changes)

    def judged_by(self, *thresholds: Threshold) -> "CheckResult":
        """A copy that records these thresholds too. Its verdict is unchanged."""
        kept: dict[object, Threshold] = {}
        for each in (*(self.thresholds or ()), *_condensed(thresholds)):
            # Of two limits on one reading from one source, the stricter decides.
            reading = each.metric, each.source, each.gpu, each.device, each.value
            if reading not in kept or each.margin < kept[reading].margin:
                kept[reading] = each
        return self.but(thresholds=tuple(kept.values()))

    def failing(self, *faults: BlamedPart) -> "CheckResult":
        """A failed copy with these faults added, or itself if there are none."""
        if not faults:
            return self
        every = (*self.faults, *faults)
        more = f" (+{len(every) - 1} more)" if len(every) > 1 else ""
        return self.but(verdict=CheckVerdict.FAIL, summary=every[0].summary + more, faults=every)


def _condensed(thresholds: tuple[Threshold, ...]) -> list[Threshold]:
    """Every reading that missed its limit, and one for all those that met the same limit."""
    met: dict[object, list[Threshold]] = {}
    for each in thresholds:
        if each.met:
            met.setdefault((each.metric, each.source, each.limit), []).append(each)
    return [
        *(
            structs.replace(min(alike, key=lambda each: each.margin), readings=len(alike))
            for alike in met.values()
        ),
        *(each for each in thresholds if not each.met),
    ]


class DatedResult(Struct, frozen=True):
    run: int
    at: float
    result: CheckResult


class Measurement(DatedResult, frozen=True):
    #: The node's GPUs, as the run found them.
    gpus: tuple[GpuIdentity, ...]


class GpuLoad(Struct, frozen=True):
    """What the driver showed of one GPU while a command ran. None is unknown."""

    max_temperature_c: float | None = None
    max_memory_temperature_c: float | None = None
    max_power_w: float | None = None
    max_pcie_gen: float | None = None
    #: The share of samples in which heat or the hardware throttled its clock.
    throttled_share: float | None = None


class Adapter(Struct, frozen=True):
    """An InfiniBand, RoCE or EFA adapter. None is unknown."""

    name: str
    firmware: str | None = None
    #: The maker's name for the board, such as NVIDIA's PSID.
    board: str | None = None


class Hardware(Struct, frozen=True):
    """A node as the agent's readers saw it when a command ended."""

    driver: str = "no-library"
    driver_version: str | None = None
    gpus: tuple[GpuIdentity, ...] = ()
    health: tuple[GpuHealth, ...] = ()
    ports: tuple[Port, ...] = ()
    gpus_on_bus: int = 0
    nvswitches_on_bus: int = 0
    services: Services = Services()
    just_booted: bool = False
    #: Each GPU's last sample, in the order of `GpuMetric`.
    readings: tuple[tuple[float | None, ...], ...] = ()
    #: None if they were not read.
    adapters: tuple[Adapter, ...] | None = None
    #: A name in `gputui.core.vendors`.
    vendor: str = "nvidia"


Ending = Literal["exited", "deadline", "overheated", "busy", "cancelled", "lost", "unreachable"]


class Execution(Struct, frozen=True, kw_only=True):
    """The outcome of one command on one node."""

    ended: Ending
    status: int | None = None
    #: Why, for any ending but "exited".
    detail: str = ""
    seconds: float = 0.0
    #: stdout and stderr together. The middle of a long one is left out.
    output: str = ""
    #: What the workload passed to `report`, from any of this node's ranks.
    records: list[dict[str, Any]] = []
    load: tuple[GpuLoad, ...] = ()
    #: New Xids, error counters that grew, and the GPU whose heat stopped the command.
    faults: tuple[BlamedPart, ...] = ()
    #: Only for a command that asks for it.
    hardware: Hardware | None = None
    #: What each active port sent while the command ran, where its counter can be read.
    port_sent_bytes: dict[str, int] = {}

    @property
    def ok(self) -> bool:
        return self.ended == "exited" and self.status == 0


class Pair(Struct, frozen=True, array_like=True):
    """Bus bandwidth between two nodes; None if their all-reduce failed."""

    first: str
    second: str
    busbw_gbs: float | None


#: The step under which the probes of a run's nodes are stored.
PROBE_STEP = "(probe)"

RunState = Literal["waiting", "running", "interrupted", "finished", "cancelled"]


RunKind = Literal["burn-in", "recovery", "idle-check"]


class StepProgress(Struct, frozen=True):
    name: str
    check: str
    expected_s: float
    started_at: float | None = None
    ended_at: float | None = None
    #: From 0 to 1, for a check that reports progress, such as the rounds of pairs.
    fraction: float | None = None


class Run(Struct, frozen=True, kw_only=True):
    id: int
    #: "interrupted" means that its process has died. `resume` continues it.
    state: RunState
    #: What it is waiting for, or why it stopped.
    note: str = ""
    #: The tranche or range, as the operator named it.
    target: str
    nodes: tuple[str, ...]
    suite: str
    suite_text: str
    #: The config's name for the fleet. It is SIMULATED in the demo, and a report must show it.
    fleet: str | None = None
    operator: str
    started_at: float
    ended_at: float | None = None
    steps: tuple[StepProgress, ...] = ()
    #: The nodes that it drained, and has not released.
    held: tuple[str, ...] = ()
    kind: RunKind = "burn-in"

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    def seconds_left(self, now: float) -> float:
        left = 0.0
        for step in self.steps:
            spent = now - (step.started_at or now)
            if step.ended_at is None and step.fraction:
                left += spent * (1 - step.fraction) / step.fraction
            elif step.ended_at is None:
                left += max(0.0, step.expected_s - spent)
        return left


class RunPlan(Struct, frozen=True, kw_only=True):
    """How a run was started, so that it resumes the same way whatever the config says by then."""

    #: Names its folders on nodes.
    token: Annotated[str, Meta(pattern=r"^[\w-]*$")]
    hosts: dict[str, str]
    config: dict[str, Any]
    hold: bool
    on_busy: bool
    release: bool = False
    #: The two last take their config from whoever starts or resumes them, and never from here.
    kind: RunKind = "burn-in"
    #: A recovery requeues its nodes' jobs.
    requeue: bool = False


class RunRecord(Struct, frozen=True):
    """Everything stored about one run, except its raw output."""

    run: Run
    #: In the order of the suite's steps, and then of the run's nodes.
    results: list[CheckResult]
    #: By the name of the step that measured them. There may be over 100,000.
    pairs: dict[str, list[Pair]]
    #: Each node's GPUs by index, as the run found them: the serials for a claim.
    gpus: dict[str, tuple[GpuIdentity, ...]]
    #: Each node that answered, as the run last probed it: its driver and its adapters.
    hardware: dict[str, Hardware] = {}


def node_verdicts(run: Run, results: list[CheckResult]) -> dict[str, CheckVerdict]:
    """Each node's worst verdict. A step that has not run on it is incomplete."""
    found = {(result.node, result.step): result.verdict for result in results}
    return {
        node: min(
            (found.get((node, step.name), CheckVerdict.INCOMPLETE) for step in run.steps),
            key=lambda verdict: verdict.rank,
        )
        for node in run.nodes
    }


def releasable(run: Run, results: list[CheckResult]) -> list[str]:
    verdicts = node_verdicts(run, results)
    return [node for node in run.held if verdicts[node] is CheckVerdict.PASS]


def possible_changes(run: Run, results: list[CheckResult]) -> set[str]:
    """Which of release, resume, retry and cancel would do something to the run now."""
    all_passed = set(node_verdicts(run, results).values()) <= {CheckVerdict.PASS}
    repeats = run.kind == "burn-in"
    possible = {
        "release": run.state in ("finished", "cancelled") and bool(releasable(run, results)),
        "resume": run.state == "interrupted" or (run.state == "cancelled" and repeats),
        "retry": run.state in ("finished", "cancelled") and not all_passed and repeats,
        "cancel": run.active or run.state == "interrupted",
    }
    return {change for change, applies in possible.items() if applies}


# Released names.
Verdict = CheckVerdict
Fault = BlamedPart
