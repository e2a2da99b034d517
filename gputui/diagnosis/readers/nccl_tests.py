"""Reads what an nccl-tests or rccl-tests program printed.

`parse` judges correctness and completeness. `explain` also judges speed, where the vendor publishes
a floor for that very run.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from gputui.core.check_results import CheckVerdict
from gputui.core.datasheet import datasheet_of
from gputui.core.model import Component, Remedy, Severity
from gputui.core.text import UNKNOWN, clean, counted, figure
from gputui.core.vendors import vendor_of_model
from gputui.diagnosis.readers._base import (
    MAX_LINE,
    Diagnosis,
    Line,
    LocatedFinding,
    Reader,
    located,
)
from gputui.diagnosis.rule import Rule

N = TypeVar("N", int, float)

WRONG_VALUES = Rule(
    "nccl-wrong-values",
    Severity.CRITICAL,
    Component.GPU,
    "Data was corrupted, and the output does not say where. Run `gputui check nccl` on each node.",
    remedy=Remedy.CHECK,
)
TOO_SLOW = Rule(
    "nccl-too-slow",
    Severity.WARNING,
    Component.OTHER,
    "Find the slow node or link with `gputui check nccl`.",
    remedy=Remedy.CHECK,
)

_MAX_RANKS = 1 << 17
_HINTS = ("nThread", "busbw", "bounds", "ccl-tests", "Collective", ".cu:", ".cu.cpp:")
#: The published floors are for all-reduces of this size.
_FLOOR_BYTES = 8 << 30
_MAX_DEVICES = 64
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,2})?"
# mpirun --tag-output puts its tag wherever a write begins, even inside a row.
_MPI_TAG = re.compile(r"\[[\w@.-]{1,80},\d+\] ?<std(?:out|err)>:")
# NCCL's own log can land in the middle of a row too, which then goes on in the next line.
_NCCL_LOG = re.compile(
    r"(?:^ *\d|[A-Za-z])[\w.-]{0,80}:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN) "
)
_START = re.compile(r"nThread(?:s:)? (\d{1,4}) nGpus:? (\d{1,4})")
_ANNOUNCEMENT = re.compile(r"# ?(?:[nr]ccl-tests version|Collective test starting)")
_RANK = re.compile(r"\bRank (\d{1,9}) .*?Pid \d+ on (\S+) device")
_DEVICE = re.compile(r" device \d+ \[([0-9A-Fa-fx:.]{2,20})\] (.{1,80})")
_HEADER = re.compile(r"# ?(size count .*busbw.*)")
_ROW = re.compile(r"(?<!\S)\d+ \d+ [a-z]\w+ .*")
_CELLS = {
    "algbw": re.compile(_NUMBER),
    "busbw": re.compile(_NUMBER),
    "#wrong": re.compile(r"N/A|0|[1-9]\d{0,19}|\d(?:\.\d{1,9})?e\+\d\d"),
    "error": re.compile(r"\S+"),
}
_OUT_OF_BOUNDS = re.compile(r"# ?Out of bounds values ?: (\d{1,20}) (?:OK|FAILED)")
_AVERAGE = re.compile(rf"# ?Avg bus bandwidth ?: ({_NUMBER})?(.*)")
_CRASH = re.compile(
    r"Test (?:NCCL|CUDA|HIP) failure \S+:\d+|Test (?:failure|timeout \(\d+s\)) \S+:\d+"
    r"|Segmentation fault|exited on signal \d+|exited with non-zero status"
)
_OWN_CRASH = re.compile(r"Test (?:NCCL |CUDA |HIP )?failure \S+\.cu(?:\.cpp)?:\d+")


class NcclOutput(Struct, frozen=True, kw_only=True):
    """One run, or several in one text: then the verdict is the worst. None is not shown."""

    verdict: CheckVerdict
    summary: str
    #: The best of any size, in place or out of place.
    peak_busbw_gbs: float | None = None
    #: The footer's mean over all sizes, so it depends on the sweep. Of several runs, the last.
    avg_busbw_gbs: float | None = None
    ranks: int | None = None
    nodes: int | None = None
    #: Elements that came out wrong. None if they were not checked, or not counted.
    wrong: int | None = None
    out_of_bounds: int | None = None


class _Row(NamedTuple):
    """The in-place half of one."""

    size: int
    is_float_sum: bool
    algbw_gbs: float
    busbw_gbs: float


@dataclass
class _Run:
    started: bool = False
    gpus_per_process: int = 0
    #: By rank, its PCI address.
    devices: dict[int, str] = field(default_factory=dict)
    model: str = ""
    largest: _Row | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    peak_busbw_gbs: float | None = None
    wrong: int | None = None
    checked: bool = False
    broken_rows: int = 0
    out_of_bounds: int | None = None
    avg_busbw_gbs: float | None = None
    too_slow: bool = False
    crash: str = ""
    ends_in_its_average: bool = False

    def read(self, line: str) -> None:
        if _CRASH.search(line):
            self.crash = self.crash or line[:300]
        elif match := _START.search(line):
            self.started, self.gpus_per_process = True, int(match[1]) * int(match[2])
        elif match := _RANK.search(line):
            self.hosts[int(match[1]) % _MAX_RANKS] = match[2][:80]
            if int(match[1]) < _MAX_DEVICES and (device := _DEVICE.search(line)):
                self.devices[int(match[1])], self.model = device.groups()
        elif match := _HEADER.search(line):
            self.columns = match[1].split()
        elif match := _OUT_OF_BOUNDS.search(line):
            self.out_of_bounds = int(match[1])
        elif match := _AVERAGE.search(line):
            self.avg_busbw_gbs = float(match[1]) if match[1] else None
            self.too_slow = "FAILED" in match[2]
        elif self.columns and self.out_of_bounds is None and (match := _ROW.search(line)):
            self._read_row(match[0].split())

    def _read_row(self, cells: list[str]) -> None:
        size, is_float_sum = int(cells[0][:20]), cells[2:4] == ["float", "sum"]
        names, cells = self.columns[3:], cells[3:]
        # A collective that reduces nothing may leave redop blank.
        if not (cells and cells[0].isalpha()):
            names = [name for name in names if name != "redop"]
        row = [(name, cell) for name, cell in zip(names, cells, strict=False) if name in _CELLS]
        whole = len(row) == sum(name in _CELLS for name in names)
        if not (whole and all(_CELLS[name].fullmatch(cell) for name, cell in row)):
            self.broken_rows += 1
            return
        rates = [float(cell) for name, cell in row if name == "busbw"]
        self.peak_busbw_gbs = _combined(max, self.peak_busbw_gbs, *rates)
        last = dict(row)
        if "algbw" in last and (self.largest is None or size >= self.largest.size):
            self.largest = _Row(size, is_float_sum, float(last["algbw"]), float(last["busbw"]))
        checks = [(name, cell) for name, cell in row if "bw" not in name and cell != "N/A"]
        self.checked |= bool(checks)
        # The `error` of old builds is a deviation, which a good run may have too.
        counts = [int(float(cell)) for name, cell in checks if name == "#wrong"]
        self.wrong = _combined(sum, self.wrong, *counts)

    @property
    def ranks(self) -> int:
        """A paste may leave some out of the list."""
        return max(len(self.hosts), self.gpus_per_process) if self.hosts else 0

    @property
    def in_place_busbw_gbs(self) -> float | None:
        return self.largest.busbw_gbs if self.largest else None

    @property
    def addresses(self) -> list[str]:
        return [address for _, address in sorted(self.devices.items())]

    @property
    def floor_gbs(self) -> float | None:
        """None unless this is the vendor's own test: a large all-reduce over one node's GPUs."""
        sheet, row, ranks = datasheet_of(self.model), self.largest, self.ranks
        if not (sheet and row and vendor_of_model(self.model).has_allreduce_floors):
            return None
        # The output need not name its collective, but only an all-reduce has this ratio.
        is_allreduce = abs(row.busbw_gbs - row.algbw_gbs * 2 * (ranks - 1) / ranks) < 0.1
        # A GPU's partitions differ only in the PCI function.
        gpus = {address.partition(".")[0] for address in self.devices.values()}
        is_whole_node = (
            ranks == sheet.nvlink_gpus
            and len(set(self.hosts.values())) == 1
            and len(gpus) == len(self.devices)
        )
        is_theirs = is_allreduce and row.is_float_sum and row.size >= _FLOOR_BYTES
        return sheet.allreduce_busbw_gbs if is_theirs and is_whole_node else None

    @property
    def share_of_floor(self) -> float | None:
        floor_gbs = self.floor_gbs
        return self.largest.busbw_gbs / floor_gbs if self.largest and floor_gbs else None

    def judge(self) -> tuple[CheckVerdict, str]:
        if self.wrong:
            return CheckVerdict.FAIL, f"{counted(self.wrong, 'value')} came out wrong"
        if self.out_of_bounds:
            return CheckVerdict.FAIL, f"{counted(self.out_of_bounds, 'result')} out of bounds"
        if self.too_slow:
            return CheckVerdict.FAIL, "the average bus bandwidth is below NCCL_TESTS_MIN_BW"
        if self.crash:
            return CheckVerdict.ERROR, f"it crashed: {self.crash}"
        if self.ends_in_its_average:
            why = "its last line has no line break, so it may be cut off. If it is whole, add one"
            return CheckVerdict.INCOMPLETE, why
        if self.out_of_bounds is None or self.avg_busbw_gbs is None:
            return CheckVerdict.INCOMPLETE, "its output is cut off before the end"
        if self.peak_busbw_gbs is None:
            return CheckVerdict.INCOMPLETE, "its table of results is missing"
        if self.broken_rows:
            return CheckVerdict.INCOMPLETE, "some of its results are cut off or garbled"
        return CheckVerdict.PASS, "no wrong values" if self.checked else "values were not checked"


def _combined(how: Callable[[list[N]], N], *values: N | None) -> N | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None


class _Runs:
    """Reads line by line, and keeps only the totals of the runs that are over."""

    def __init__(self) -> None:
        self.total = _Run()
        #: The run whose speed is reported: the lowest against its floor, or else the last.
        self.timed = _Run()
        self._ranks = 0
        self._run = _Run()
        self._worst: tuple[CheckVerdict, str] | None = None
        self._recognised = False
        self._before_log = ""

    def read(self, text: str, may_be_cut: bool = False) -> None:
        text = _MPI_TAG.sub(" ", text) if "<std" in text else text
        if " NCCL " in text and (log := _NCCL_LOG.search(text)):
            self._before_log = (self._before_log + text[: log.start()])[-MAX_LINE:]
            return
        line, self._before_log = " ".join((self._before_log + text).split()), ""
        if may_be_cut and not text[-1:].isspace() and _AVERAGE.search(line):
            self._run.ends_in_its_average = True  # whose number may have lost digits
            return
        announced = _ANNOUNCEMENT.search(line) is not None
        self._recognised |= announced
        opens, run = announced or _START.search(line), self._run
        # A paste may hold only the tables.
        if (opens and (run.started or run.columns)) or (run.columns and _HEADER.search(line)):
            self._close()
        self._run.read(line)

    def _close(self) -> None:
        run, total, self._run = self._run, self.total, _Run()
        shown = run.started or run.columns or run.out_of_bounds is not None
        self._recognised |= bool(shown or _OWN_CRASH.search(run.crash))
        judged = run.judge()
        if self._worst is None or judged[0].rank < self._worst[0].rank:
            self._worst = judged
        total.peak_busbw_gbs = _combined(max, total.peak_busbw_gbs, run.peak_busbw_gbs)
        total.wrong = _combined(sum, total.wrong, run.wrong)
        total.out_of_bounds = _combined(sum, total.out_of_bounds, run.out_of_bounds)
        total.hosts = max(total.hosts, run.hosts, key=len)
        self._ranks = max(self._ranks, run.ranks)
        share, lowest = run.share_of_floor, self.timed.share_of_floor
        if lowest is None or (share is not None and share < lowest):
            self.timed = run if run.largest or not self.timed.largest else self.timed
        if run.avg_busbw_gbs is not None:
            total.avg_busbw_gbs = run.avg_busbw_gbs

    def output(self) -> NcclOutput | None:
        self.read("")
        self._close()
        if not (self._recognised and self._worst):
            return None
        (verdict, why), total = self._worst, self.total
        if verdict is CheckVerdict.PASS and total.peak_busbw_gbs is not None:
            why = f"peak bus bandwidth {figure(total.peak_busbw_gbs)} GB/s, {why}"
        return NcclOutput(
            verdict=verdict,
            summary=why,
            peak_busbw_gbs=total.peak_busbw_gbs,
            avg_busbw_gbs=total.avg_busbw_gbs,
            ranks=self._ranks or None,
            nodes=len(set(total.hosts.values())) or None,
            wrong=total.wrong,
            out_of_bounds=total.out_of_bounds,
        )


def parse(text: str) -> NcclOutput | None:
    """None if `text` is not the output of nccl-tests."""
    if not any(word in text for word in _HINTS):
        return None
    runs, lines = _Runs(), text.splitlines()
    for number, line in enumerate(lines, start=1):
        runs.read(clean(line, MAX_LINE), number == len(lines) and not text[-1].isspace())
    return runs.output()


def _findings(output: NcclOutput, hosts: set[str]) -> list[LocatedFinding]:
    if output.verdict is not CheckVerdict.FAIL:
        return []
    rule = WRONG_VALUES if output.wrong or output.out_of_bounds else TOO_SLOW
    return [located(rule.finding(output.summary, 0.0), min(hosts) if len(hosts) == 1 else None)]


def _against_floor(output: NcclOutput, run: _Run) -> tuple[NcclOutput, list[LocatedFinding]]:
    """For output that has otherwise passed."""
    busbw_gbs, floor_gbs = run.in_place_busbw_gbs, run.floor_gbs
    if busbw_gbs is None or floor_gbs is None:
        return output, []
    vendor = vendor_of_model(run.model)
    speed = f"in-place bus bandwidth {busbw_gbs:g} GB/s"
    floor = f"{vendor.title}'s floor of {floor_gbs:g}"
    if busbw_gbs >= floor_gbs:
        values = output.summary.rpartition(", ")[2]
        return structs.replace(output, summary=f"{speed} meets {floor}, {values}"), []
    action = f"Find the slow GPU or {vendor.link} with `gputui check nccl`."
    rule = replace(TOO_SLOW, component=vendor.link_component, action=action)
    summary = f"{speed} is below {floor}"
    finding = rule.finding(summary, 0.0, f"{run.model} at {', '.join(run.addresses)}")
    failed = structs.replace(output, verdict=CheckVerdict.FAIL, summary=summary)
    return failed, [located(finding, min(run.hosts.values()))]


def _figures(output: NcclOutput) -> str:
    figures = (
        ("Ranks", output.ranks, ""),
        ("nodes", output.nodes, ""),
        ("peak bus bandwidth", output.peak_busbw_gbs, " GB/s"),
        ("mean over all sizes", output.avg_busbw_gbs, " GB/s"),
        ("wrong values", output.wrong, ""),
        ("out of bounds", output.out_of_bounds, ""),
    )
    parts = [
        f"{name} {UNKNOWN if n is None else f'{round(n, 2):,}{unit}'}" for name, n, unit in figures
    ]
    return ", ".join(parts) + "."


class NcclTestsReader(Reader):
    kind = "nccl-tests"
    reads = "nccl-tests or rccl-tests"
    cues = (*_HINTS, " Pid ")

    def __init__(self) -> None:
        self._runs = _Runs()

    def feed(self, line: Line) -> None:
        self._runs.read(line.text, may_be_cut=not line.ended)

    def finish(self) -> Diagnosis | None:
        if (output := self._runs.output()) is None:
            return None
        notes, timed = [_figures(output)], self._runs.timed
        findings = _findings(output, set(self._runs.total.hosts.values()))
        if output.verdict is CheckVerdict.PASS and timed.floor_gbs is not None:
            output, findings = _against_floor(output, timed)
        elif output.verdict is CheckVerdict.PASS:
            notes.append("Speed is not judged here. Compare the peak with that of similar nodes.")
            if (vendor := vendor_of_model(timed.model)).has_allreduce_floors:
                test = "`all_reduce_perf -b 8 -e 8G -f 2 -g 8` on one node"
                notes.append(f"{vendor.title}'s floors are for {test}, with undivided GPUs.")
        return Diagnosis.of(
            self.kind,
            output.summary,
            findings,
            verdict=output.verdict,
            notes=tuple(notes),
            details={
                **structs.asdict(output),
                "in_place_busbw_gbs": timed.in_place_busbw_gbs,
                "floor_gbs": timed.floor_gbs,
                "devices": timed.addresses,
            },
            absorbs="job-log" if output.verdict is CheckVerdict.ERROR else None,
            parsed=output,
        )


READER = NcclTestsReader
