"""Follows the kernel log, by /dev/kmsg or else the journal, and keeps what concerns hardware."""

import collections
import json
import os
import re
import subprocess
from typing import Any, Deque, Dict, Iterator, List, NamedTuple, Optional, Tuple

from .files import Files

# A coarse sieve that saves bandwidth. The bastion decides what a line means.
_WORTH_SENDING = re.compile(
    r"NVRM|SXid|AER|PCIe Bus Error|mlx5(?!.*ACCESS_REG)|nvme|mce:|EDAC|[Oo]ut of memory"
)
_KMSG_RECORD = re.compile(r"(\d{1,20}),(\d{1,20}),(\d{1,20}),[^;]*;(.*)")
_FIRST_USER_PRIORITY = 8

_READS_PER_POLL = 20000
# journalctl can take some seconds to print what it holds.
_POLLS_OF_BACKLOG = 10
_MAX_TEXT = 600
# A flood repeats a few messages. Capping each kind lets a rare line through in the midst of one.
_KIND_PREFIX = 36
_LINES_PER_KIND = 8
_MAX_KINDS = 128


class Record(NamedTuple):
    sequence: int
    uptime_s: float
    text: str


def parse_kmsg(line: str) -> Optional[Record]:
    found = _KMSG_RECORD.match(line)
    if found is None or int(found.group(1)) >= _FIRST_USER_PRIORITY:
        return None
    return Record(int(found.group(2)), int(found.group(3)) / 1e6, found.group(4))


def parse_journal(line: str) -> Optional[Record]:
    try:
        entry = json.loads(line)
        micros = int(entry.get("_SOURCE_MONOTONIC_TIMESTAMP") or entry["__MONOTONIC_TIMESTAMP"])
        message = entry["MESSAGE"]
        text = (
            message if isinstance(message, str) else bytes(list(message)).decode("utf-8", "replace")
        )
        return Record(micros, micros / 1e6, text.replace("\n", " "))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def thin_out(records: Iterator[Record]) -> Tuple[List[Record], int]:
    """The newest few records of each kind, in order, and how many others there were."""
    kinds: collections.OrderedDict[str, Deque[Record]] = collections.OrderedDict()
    seen = 0
    for record in records:
        seen += 1
        kind = record.text[:_KIND_PREFIX]
        kinds.setdefault(kind, collections.deque(maxlen=_LINES_PER_KIND)).append(record)
        kinds.move_to_end(kind)
        if len(kinds) > _MAX_KINDS:
            del kinds[next((key for key in kinds if "Xid" not in key), next(iter(kinds)))]
    kept = sorted(record for kind_records in kinds.values() for record in kind_records)
    return kept, seen - len(kept)


class KernelLog:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._journal: Optional[subprocess.Popen[bytes]] = None
        self._partial = b""
        self._fd = -1
        self._polls = 0
        self.source: Optional[str] = None
        try:
            self._fd = os.open(files.root + "/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            self.source = "kmsg"
        except OSError:
            self._follow_journal()

    def poll(self) -> Optional[Dict[str, Any]]:
        """A report of what is new, if anything is."""
        if self.source is None:
            return None
        parse = parse_kmsg if self.source == "kmsg" else parse_journal
        parsed = map(parse, self._new_lines())
        records, dropped = thin_out(r for r in parsed if r and _WORTH_SENDING.search(r.text))
        report = {"type": "kernel", "source": self.source, "dropped": dropped}
        if self._journal is not None and self._journal.poll() is not None:
            self.close()
        self._polls += 1
        if not records:
            return None
        # Ages, not times: a node's wall clock may be hours off. The log's clock drifts from the
        # uptime too, so once the backlog is through, the newest line is taken to be new.
        now_s = float(self._files.text("/proc/uptime").partition(" ")[0] or 0)
        if self._polls > _POLLS_OF_BACKLOG:
            now_s = records[-1].uptime_s
        lines = [[r.sequence, max(0.0, now_s - r.uptime_s), r.text[:_MAX_TEXT]] for r in records]
        return dict(report, lines=lines)

    def close(self) -> None:
        if self._journal is not None:
            self._journal.kill()
            self._journal.communicate()
        elif self.source is not None:
            os.close(self._fd)
        self._journal = self.source = None

    def _follow_journal(self) -> None:
        command = ["journalctl", "--dmesg", "--quiet", "--no-pager", "--output=json"]
        if self._files.root:
            command.append("--root=" + self._files.root)
        try:
            # For a user outside its groups, journalctl prints nothing and reports success.
            probe = subprocess.check_output(
                [*command, "--lines=1"], stderr=subprocess.DEVNULL, timeout=3
            )
            if not probe.strip():
                return
            self._journal = subprocess.Popen(
                [*command, "--lines=5000", "--follow"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except (OSError, subprocess.SubprocessError):
            return
        assert self._journal.stdout is not None
        self._fd = self._journal.stdout.fileno()
        os.set_blocking(self._fd, False)
        self.source = "journal"

    def _new_lines(self) -> Iterator[str]:
        for _ in range(_READS_PER_POLL):
            try:
                chunk = os.read(self._fd, 8192)
            except BrokenPipeError:
                continue  # the ring overwrote records that we had not read
            except OSError:
                return
            if not chunk:
                return
            lines = (self._partial + chunk).split(b"\n")
            self._partial = lines.pop()[:65536]
            for line in lines:
                yield line.decode("utf-8", "replace")
