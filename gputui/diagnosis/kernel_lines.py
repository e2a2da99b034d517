"""What a line of the kernel log says, whichever tool printed it and with whatever prefix."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

from gputui.core.model import EventKind, KernelMessage
from gputui.core.vendors import VENDORS
from gputui.node import kernel_messages
from gputui.node.kernel_messages import ADDRESS, KEYWORDS

if TYPE_CHECKING:
    from gputui.diagnosis.log_prefixes import Line

from gputui.node.thinning import Kind

# The kernel's messages that quote a name, a path or a setting of some program's.
_QUOTES_A_PROGRAM = re.compile(
    r"traps: |audit[:(]|type=\d+ audit|(?:INFO: )?task[ :]|CPU: \d|Comm: |oom[-_]|Killed process"
    r"|(?:Memory cgroup o|O)ut of memory|Memory cgroup stats|\[ *\d+\] +\d|[Pp]rocess ['`\"\d]"
    r"|warning: [`']|note: |(?:Kernel c|C)ommand line|x86/\w+|ptrace |coredump: "
)
_STARTS = re.compile(rf"\{{\d+\}}\[Hardware Error|{KEYWORDS.pattern}")
_MAX_UNFINISHED = 1000
# Lines of other hosts, or of other CPUs, may come between those of one message.
_CONTINUES_WITHIN_LINES = 500


class LogEntry(NamedTuple):
    line: int
    last_line: int
    message: KernelMessage


def parse_message(text: str) -> KernelMessage | None:
    """`text` may have any known prefix."""
    line = _split(text) if KEYWORDS.search(text) else None
    return None if line is None or line.writer == "program" else _message(line.text, text)


def parse_bare_message(text: str) -> KernelMessage | None:
    """`text` is straight from the kernel, so nothing in it is taken for a prefix."""
    return _message(text, text)


def read_log(lines: Iterable[str]) -> Iterator[LogEntry]:
    """The events in a saved log. Lines count from 1, and one message may span several."""
    joiner = MessageJoiner()
    for number, text in enumerate(lines, start=1):
        if KEYWORDS.search(text):
            yield from (entry for entry, _ in joiner.add(number, text, _split(text)))
    yield from (entry for entry, _ in joiner.finish())


def _split(text: str) -> "Line":
    from gputui.diagnosis import log_prefixes  # only saved logs need it, and it is slow to load

    return log_prefixes.split(text)


def behind_unknown_prefix(line: "Line") -> KernelMessage | None:
    """The message that `line` would be, if the text before it were a known prefix."""
    text = line.text
    is_drivers_own = text.startswith(("NVRM: ", "amdgpu")) and "Xid (" not in text[7:]
    if line.writer == "program" or is_drivers_own or _QUOTES_A_PROGRAM.match(text):
        return None
    if _recognise(text) or kernel_messages.begins_with_a_programs_name(text):
        return None
    rests = (text[start.start() :] for start in itertools.islice(_STARTS.finditer(text), 4))
    # Whoever cut the line may have cut its `NVRM:` too.
    rests = ("NVRM: " + rest if rest.startswith("Xid") else rest for rest in rests)
    return next(filter(None, (_message(rest, text) for rest in rests)), None)


def kind_of(message: KernelMessage) -> Kind:
    return kernel_messages.kind_of(message.kind, message.code, message.pci, message.text)


@functools.lru_cache(maxsize=1024)
def slot_of(pci: str | None) -> tuple[int, ...] | None:
    """Domain, bus and device as numbers, since each tool pads and spells an address its own way."""
    if pci is None or not re.fullmatch(ADDRESS, pci):
        return None
    return tuple(int(part, 16) for part in pci.partition(".")[0].split(":"))


@dataclass(slots=True)
class _Unfinished:
    first: "Line"
    line: int
    last_line: int
    #: Without its prefixes.
    text: str
    #: The first line as it was saved.
    saved: str


class MessageJoiner:
    """Puts each host's lines together into messages, which it yields with their first lines."""

    def __init__(self) -> None:
        self._unfinished: dict[object, _Unfinished] = {}

    def add(self, number: int, saved: str, line: "Line") -> Iterator[tuple[LogEntry, "Line"]]:
        if line.writer == "program":
            return
        origin: object = line.origin
        if line.writer is None and self._unfinished:
            # journalctl names no host on the further lines of a message.
            latest_origin, latest = next(reversed(self._unfinished.items()))
            follows = latest.last_line == number - 1 and latest.first.label == line.label
            if follows and kernel_messages.join(latest.text, line.text):
                origin = latest_origin
        before = self._unfinished.pop(origin, None)
        is_near = before is not None and number - before.last_line <= _CONTINUES_WITHIN_LINES
        if before and is_near and (text := kernel_messages.join(before.text, line.text)):
            before.text, before.last_line = text, number
            self._unfinished[origin] = before
            return
        if before:
            yield from _finished(before)
        self._unfinished[line.origin] = _Unfinished(line, number, number, line.text, saved.strip())
        if len(self._unfinished) > _MAX_UNFINISHED:
            yield from _finished(self._unfinished.pop(next(iter(self._unfinished))))

    def finish(self) -> Iterator[tuple[LogEntry, "Line"]]:
        unfinished, self._unfinished = self._unfinished, {}
        for each in unfinished.values():
            yield from _finished(each)


def _finished(message: _Unfinished) -> Iterator[tuple[LogEntry, "Line"]]:
    first = message.first.text
    # For a line of JSON, show only its message.
    shown = message.saved if '{"' not in message.saved else first
    if found := _message(message.text, shown + message.text[len(first) :]):
        yield LogEntry(message.line, message.last_line, found), message.first


@functools.cache
def _vendors_lines() -> list[tuple[str, re.Pattern[str]]]:
    lines = (line for vendor in VENDORS.values() for line in vendor.kernel_lines)
    return [(code, re.compile(pattern)) for code, pattern in lines]


def _recognise(text: str) -> kernel_messages.Message | None:
    if message := kernel_messages.recognise(text):
        return message
    for code, pattern in _vendors_lines():
        if (found := pattern.match(text)) and not kernel_messages.begins_with_a_programs_name(text):
            return kernel_messages.Message("gpu", code, found.groupdict().get("pci"))
    return None


def _message(text: str, shown: str) -> KernelMessage | None:
    if (found := _recognise(text)) is None:
        return None
    shown = shown.replace("\\x0a", " ").strip()
    return KernelMessage(cast(EventKind, found.kind), found.code, found.pci, shown)
