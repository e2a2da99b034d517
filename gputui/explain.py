"""Reads a saved kernel log and says what it shows."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gputui.diagnosis.diagnostician import merged
from gputui.diagnosis.kernel_lines import LogEntry, read_log
from gputui.diagnosis.rules.events import judge
from gputui.errors import InputError
from gputui.model import Finding, KernelEvent
from gputui.text import clean, encoding_of

MAX_BYTES = 256 << 20
_MAX_LINE = 2000
_KERNEL_LINE = re.compile(
    r"kernel:|^\W{0,8}\[ *\+?\d+\.\d+\]|^\W{0,8}\[\w{3} \w{3} +\d|^\d+,\d+,\d+,\S*;|^kern +:"
    r"|^\d{4}-\d\d-\d\dT[\d:]+,\d{6}|NVRM|nvidia-nv|mlx5_|Linux version \d|\bpci(eport)? \w{4}:"
)
_HOW_TO_SAVE = "Save one with `dmesg` or `journalctl -k`."


@dataclass(frozen=True)
class Explanation:
    entries: list[LogEntry]
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> str:
        return "fail" if any(finding.is_fault for finding in self.findings) else "pass"


def explain(file: str) -> Explanation:
    """`file` is a path, or - for stdin."""
    name = "The input" if file == "-" else file
    recognised = False

    def watched(lines: Iterator[str]) -> Iterator[str]:
        nonlocal recognised
        for line in lines:
            recognised = recognised or _KERNEL_LINE.search(line) is not None
            yield line

    try:
        with _opened(file) as stream:
            entries = list(read_log(watched(_lines(stream, name))))
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or cut short"
        raise InputError(f"Cannot read {file}: {cause}. Check the path and the file.") from None
    if not (entries or recognised):
        raise InputError(f"{name} holds no line of a kernel log. {_HOW_TO_SAVE}")
    # A saved log has no dependable times, so all of it counts as one moment.
    events = [KernelEvent("", "file", entry.line, 0.0, entry.message) for entry in entries]
    return Explanation(entries, merged(judge(events, lambda pci: None, now=0.0)))


@contextlib.contextmanager
def _opened(file: str) -> Iterator[IO[str]]:
    if file != "-" and Path(file).stat().st_size > MAX_BYTES:
        raise _too_large(file)
    with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as raw:
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        yield io.TextIOWrapper(data, encoding_of(data.peek(4)), errors="replace")


def _lines(stream: IO[str], name: str) -> Iterator[str]:
    size, inside_long_line = 0, False
    while piece := stream.readline(_MAX_LINE):
        size += len(piece)
        if size > MAX_BYTES:
            raise _too_large(name)
        if not inside_long_line:
            # A crash leaves NULs in a log, right ahead of the lines that matter most.
            yield clean(piece.strip("\0\n"), _MAX_LINE)
        inside_long_line = not piece.endswith("\n")


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} is over {MAX_BYTES >> 20} MiB. Cut it down first, as with `tail -n 500000`."
    )
