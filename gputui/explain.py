"""Reads a saved kernel log, `dcgmi diag` or nccl-tests output, and says what it shows."""

import contextlib
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gputui.burnin import dcgm_output, nccl_output
from gputui.burnin.dcgm_output import DcgmOutput
from gputui.burnin.nccl_output import NcclOutput
from gputui.diagnosis.diagnostician import merged
from gputui.diagnosis.kernel_lines import LogEntry, read_log
from gputui.diagnosis.rules.events import judge
from gputui.errors import InputError
from gputui.model import Finding, KernelEvent
from gputui.results import Verdict
from gputui.text import clean, encoding_of

MAX_BYTES = 256 << 20
_MAX_LINE = 2000
_HEAD_LINES = 20_000
_KERNEL_LINE = re.compile(
    r"kernel:|^\W{0,8}\[ *\+?\d+\.\d+\]|^\W{0,8}\[\w{3} \w{3} +\d|^\d+,\d+,\d+,\S*;|^kern +:"
    r"|^\d{4}-\d\d-\d\dT[\d:]+,\d{6}|NVRM|nvidia-nv|mlx5_|Linux version \d|\bpci(eport)? \w{4}:"
)


@dataclass(frozen=True)
class KernelLog:
    entries: list[LogEntry]
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> Verdict:
        return Verdict.FAIL if any(finding.is_fault for finding in self.findings) else Verdict.PASS


Explanation = DcgmOutput | NcclOutput | KernelLog


def explain(file: str) -> list[Explanation]:
    """Each kind of output that `file` holds, worst first. It is a path, or - for stdin."""
    name = "The input" if file == "-" else file
    try:
        with _opened(file) as stream:
            found = _read(_pieces(stream, name))
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or cut short"
        raise InputError(f"Cannot read {file}: {cause}. Check the path and the file.") from None
    if not found:
        raise InputError(
            f"{name} holds no line of a kernel log, of `dcgmi diag` or of nccl-tests. "
            "Save a kernel log with `dmesg` or `journalctl -k`, and a tool's output with `2>&1`."
        )
    return sorted(found, key=lambda explanation: explanation.verdict.rank)


def _read(pieces: Iterator[str]) -> list[Explanation]:
    # A kernel log may be huge, so the whole is kept only if its head shows a tool's output.
    kept = list(itertools.islice(pieces, _HEAD_LINES))
    found = _tool_outputs(kept)
    if found and (rest := list(pieces)):
        kept += rest
        found = _tool_outputs(kept)
    log = _kernel_log(_lines(itertools.chain(kept, pieces)))
    # NCCL names mlx5 adapters as the kernel does, so beside a tool's output only events count.
    return [*found, log] if log and (log.entries or not found) else found


def _tool_outputs(pieces: list[str]) -> list[Explanation]:
    text = "".join(pieces).replace("\0", "")
    return [output for output in (dcgm_output.parse(text), nccl_output.parse(text)) if output]


def _kernel_log(lines: Iterator[str]) -> KernelLog | None:
    recognised = False

    def watched() -> Iterator[str]:
        nonlocal recognised
        for line in lines:
            recognised = recognised or _KERNEL_LINE.search(line) is not None
            yield line

    entries = list(read_log(watched()))
    if not (entries or recognised):
        return None
    # A saved log has no dependable times, so all of it counts as one moment.
    events = [KernelEvent("", "file", entry.line, 0.0, entry.message) for entry in entries]
    return KernelLog(entries, merged(judge(events, lambda pci: None, now=0.0)))


@contextlib.contextmanager
def _opened(file: str) -> Iterator[IO[str]]:
    if file != "-" and Path(file).stat().st_size > MAX_BYTES:
        raise _too_large(file)
    with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as raw:
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        yield io.TextIOWrapper(data, encoding_of(data.peek(4)), errors="replace")


def _pieces(stream: IO[str], name: str) -> Iterator[str]:
    """Lines, of which a long one comes in several pieces."""
    size = 0
    while piece := stream.readline(_MAX_LINE):
        size += len(piece)
        if size > MAX_BYTES:
            raise _too_large(name)
        yield piece


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    inside_long_line = False
    for piece in pieces:
        if not inside_long_line:
            # A crash leaves NULs in a log, right ahead of the lines that matter most.
            yield clean(piece.strip("\0\n"), _MAX_LINE)
        inside_long_line = not piece.endswith("\n")


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} is over {MAX_BYTES >> 20} MiB. Cut it down first, as with `tail -n 500000`."
    )
