"""The table that rocm-smi prints when it is given no option."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gputui.core.check_results import CheckVerdict
from gputui.core.model import Finding, Remedy
from gputui.core.text import counted
from gputui.diagnosis.readers._base import (
    Cause,
    Diagnosis,
    Findings,
    Line,
    Reader,
    located,
    verdict_of,
)
from gputui.diagnosis.readers._hosts import ByHost
from gputui.diagnosis.rules.gpus import UNREADABLE, memory_held_on
from gputui.node.amdgpu_gpu import HELD_SHARE, IDLE_PCT

_HEADER = re.compile(r"(?:Device|GPU) .{0,200}\bSCLK .{0,100}\bVRAM% +GPU%")
_OPENS = re.compile(rf"=+ ?(?:ROCm System Management Interface|Concise Info)|{_HEADER.pattern}")
_ROW_START = re.compile(r"([0-9]{1,3}) +\S")
_SHARE = r"(?:([0-9]{1,3})%|N/A)"
# The power cap comes before the two shares, so a row that is cut after its fan's does not match.
_ROW_END = re.compile(rf" (?:[0-9.]+W|N/A|Unsupported) +{_SHARE} +{_SHARE}$")
_LATER_PARTITION = re.compile(r"\S, (?:[A-Z]PX|N/A), [1-9]")
_FEWEST_CELLS = 10
_IF_NO_PROCESS = (
    "If `rocm-smi --showpids` lists no process, drain it, then `gputui reboot`: jobs will run out "
    "of memory, and a reset may not free it."
)
_NO_READINGS = UNREADABLE.advising(
    Remedy.CHECK, "It may be in a reset. Run `gputui explain` on the node's `dmesg`."
)


class _Gpu(NamedTuple):
    memory_pct: int | None
    use_pct: int | None


@dataclass
class _Table:
    gpus: dict[int, _Gpu] = field(default_factory=dict)
    has_broken_row: bool = False

    @property
    def is_idle(self) -> bool:
        uses = [gpu.use_pct for gpu in self.gpus.values() if gpu.use_pct is not None]
        return bool(uses) and max(uses) < IDLE_PCT

    @property
    def held(self) -> list[int]:
        """While any GPU works, a job is there, and its other ranks may be waiting."""
        shares = {n: gpu.memory_pct or 0 for n, gpu in self.gpus.items() if gpu.use_pct is not None}
        return [n for n, share in shares.items() if self.is_idle and share > 100 * HELD_SHARE]

    def read_row(self, index: int, text: str) -> None:
        end = _ROW_END.search(text)
        if end is None or len(text.split()) < _FEWEST_CELLS:
            self.has_broken_row = True
        elif not _LATER_PARTITION.search(text):  # the first one's row is the whole GPU's
            self.gpus[index] = _Gpu(*(None if cell is None else int(cell) for cell in end.groups()))

    def findings(self) -> Iterator[Finding]:
        if self.held:
            yield memory_held_on(self.held, 0.0).but(action=_IF_NO_PROCESS)
        for index, gpu in self.gpus.items():
            if gpu.use_pct is None:
                yield _NO_READINGS.finding(f"GPU {index} gives no readings", 0.0, gpu=index)


class _Host:
    def __init__(self, node: str | None) -> None:
        self.node = node
        #: The newest. Memory that an earlier one shows as held may have been freed since.
        self.table: _Table | None = None
        self._has_title = self._awaits_ruler = self._is_open = False

    @property
    def is_cut_short(self) -> bool:
        table = self.table
        return table is not None and (self._awaits_ruler or table.has_broken_row or not table.gpus)

    def read(self, text: str) -> None:
        if "Concise Info" in text:
            self._has_title = True
        elif _HEADER.match(text):
            self.table, self._is_open = _Table(), True
            # A paste that leaves out the title may leave out the last ruler too.
            self._awaits_ruler, self._has_title = self._has_title, False
        elif self.table and self._is_open:
            has_rows = bool(self.table.gpus or self.table.has_broken_row)
            if start := _ROW_START.match(text):
                self.table.read_row(int(start[1]), text)
            elif has_rows and text:
                self._is_open = False
                self._awaits_ruler &= not text.startswith("===")


class RocmSmiReader(Reader):
    kind = "rocm-smi"
    reads = "rocm-smi's table"
    cues = ("Concise Info", "VRAM%")

    def __init__(self) -> None:
        self._hosts = ByHost(_OPENS, _Host)

    def feed(self, line: Line) -> None:
        host, text = self._hosts.route(line)
        host.read(text.strip())

    def finish(self) -> Diagnosis | None:
        tables = [(host.node, host.table) for host in self._hosts if host.table]
        if not tables:
            return None
        kept = Findings()
        for node, table in tables:
            kept.add(*(located(finding, node) for finding in table.findings()))
        findings, gpus = kept.in_order(), sum(len(table.gpus) for _, table in tables)
        verdict, is_idle = verdict_of(findings), all(table.is_idle for _, table in tables)
        summary = counted(gpus, "idle GPU" if is_idle else "GPU")
        summary += f" on {len(tables):,} nodes" * (len(tables) > 1)
        summary += f", {counted(sum(finding.is_fault for finding in findings), 'fault')}"
        if any(host.is_cut_short for host in self._hosts):
            summary += "; the table is cut short or garbled"
            verdict = CheckVerdict.INCOMPLETE if verdict is CheckVerdict.PASS else verdict
        held = [{"node": node, "gpus": table.held} for node, table in tables if table.held]
        waiting = "The table shows no processes, so a job that is waiting looks the same."
        unjudged = (
            "Not checked: ECC errors, bad pages, heat, and XGMI and PCIe links. A GPU that is gone "
            "is just left out."
        )
        return Diagnosis.of(
            self.kind,
            summary,
            findings,
            verdict=verdict,
            # A driver that keeps memory has failed, and was not merely set up wrongly.
            cause=Cause.HARDWARE if held else None,
            notes=(waiting, unjudged) if held else (unjudged,),
            details={"gpus": gpus, "idle": is_idle, "memory_held": held},
            # Jobs print it as they start.
            incidental=verdict is CheckVerdict.PASS,
        )


READER = RocmSmiReader
