"""What tools put before a kernel message. Only known prefixes are removed."""

import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from gputui.core.tables.dates import MONTH_OF
from gputui.core.text import clean
from gputui.node.kernel_log import FIRST_USER_PRIORITY, journal_entry, journal_text

_HOST = r"[A-Za-z0-9](?:[\w.-]{0,252})"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_ISO = rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[-+]\d\d(?::?\d\d)?)?"
_FACILITY = r"kern|user|mail|daemon|auth|authpriv|syslog|cron|local\d"
# The kernel begins messages with these, so they name no host and no file.
_KERNEL_TAG = (
    r"kernel|NVRM|nvidia-nv\w+|mlx5_\w+|nvme\d+|mce|AER|DPC|BERT|INFO|BUG|rcu|watchdog|md/\w+|traps"
    r"|amdgpu|audit|task|note|warning|oom_reaper|oom-kill|blk_update_request|print_req_error"
)

# Added by whoever gathered the log: a quote, grep's file and line, and pdsh's or clush's host.
_GATHERED = re.compile(
    r"[\s>`\ufeff]*"
    rf"(?:(?!(?:{_KERNEL_TAG}|{_FACILITY}):|\d{{4}}-\d\d-\d\dT)(?:"
    rf"(?P<task>\d{{1,6}}): (?! )|\d{{1,9}}[:-](?!\d\d-\d\d|\d+[.-])|(?P<label>{_HOST}): "
    r"|(?P<file>[\w./@+~-]{1,200}?)(?::|-\d{1,9}-(?=[\[A-Z]|\d{4}-)))"
    r"\s*){0,4}"
)
_STAMPED = re.compile(
    r"(?:(?P<record>\d{1,5}),\d{1,20},(?P<micros>\d{1,20}),[^;]{0,80};"
    rf"|(?P<facility>{_FACILITY}) *:\w+ *: |<(?P<priority>\d{{1,3}})>(?:1 )?)?"
    # dmesg -T and -H, in any language
    rf"(?:\[(?:[^\s\d\]]{{1,12}} )?(?P<ctime>[^\s\]]{{1,12}} +\d\d? {_CLOCK}(?: \d{{4}})?)"
    r"(?: <[ \d.]+>)?\] ?|(?P<human>\[[^\s\d\]]{1,12} ?\d\d? \d\d:\d\d\]) "
    r"|(?P<dmesg_iso>\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[-+][\d:]{4,5}) "
    # syslog and journalctl
    rf"|\[?(?P<date>{_ISO}|\w{{3}} {_ISO} [\w+-]{{1,6}}|\d{{10}}\.\d+"
    rf"|(?:\w{{3}} )?[^\s\]]{{1,12}} +\d\d?(?: \d{{4}})? {_CLOCK}(?: \d{{4}})?)\]? +)?"
    r"(?:\[ *(?P<monotonic>\d{1,10}\.\d+)(?: <[ \d.]+>)?\] (?=\S+ kernel: ))?"
    rf"(?P<tagged>(?:(?P<host>{_HOST}|<\w+>|\[\w+\]|\*+) )?(?:\[?kern\.\w+\]? )?"
    r"kernel(?:: ?| - - (?:- |\[[^\]]*\] )| - ) *)?"
    r"(?:\[ *(?:(?P<uptime>\d{1,10}\.\d+)|(?P<delta>\+\d+\.\d+))?(?: ?<[ \d.]+>)?\] ?)?"
    r"(?:\[ *[TC]\d+\] ?)? *"
)
# A host and a program's tag, as syslog or RFC 5424 has them. A driver and its device look alike.
# With `NVRM` for a tag, there is no telling a program from a forwarder that drops `kernel:`.
_PROGRAM_TAG = re.compile(
    r"(?!(?:pcieport|amdgpu|nvme|mlx5_core|EDAC|XFS|EXT4-fs) )"
    rf"(?:[^\s\[]+\[\d+\]: |{_HOST} (?!NVRM: )(?:\S+: |\S+ (?:-|\d+) \S+ (?:-|\[)))"
)
_MONOTONIC_PROGRAM = re.compile(rf"{_HOST} [^\s\[]+\[\d+\]: ")
# Other programs stamp their lines as `dmesg -T` does, so there the text must be the kernel's too.
_SUBSYSTEM = re.compile(
    rf"(?:{_KERNEL_TAG}|usb|pci\w*|ACPI|nvidia[\w-]*|nvme|EXT4-fs|XFS|BTRFS|EDAC|IPv[46]|IPVS|perf"
    r"|(?:eth|ib|en[ops]|veth|docker|cni|cali|br-|bond|loop)\w*\d\w*|systemd[\w-]*\[\d+\]|scsi|sd"
    r"|x86/\w+|nfs|NFS|Lustre\w*|LNet\w*|overlayfs|hrtimer|clocksource|workqueue|TCP|NET|smp\w*)"
    r"(?::| \S+(?: \S+)?:) |Linux version \d|Command line: |device \S+ (?:entered|left) promisc"
)
_SPELLED = re.compile(
    r"(?:\w{3} )?(?P<month>\S+) +(?P<day>\d\d?)(?: (?P<early_year>\d{4}))? "
    r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)\S*(?: (?P<year>\d{4}))?"
)
_A_LEAP_YEAR = 2000


class Line(NamedTuple):
    """A line of a saved log, apart from its prefixes."""

    text: str
    #: Who wrote it, if its prefixes say.
    writer: Literal["kernel", "program"] | None = None
    #: As the line itself names it.
    host: str | None = None
    #: The host that pdsh or the like put before it.
    label: str | None = None
    #: The file or task that it came from, which separates hosts but does not name one.
    stream: str | None = None
    date: str | None = None
    uptime_s: float | None = None
    boot_id: str | None = None

    @property
    def node(self) -> str | None:
        if self.label and self.host:
            is_label = self.host.partition(".")[0] in (self.label, "localhost")
            return self.label if is_label else self.host
        return self.host or self.label

    @property
    def origin(self) -> tuple[str | None, str | None]:
        """The same for the lines of one machine, and different for those of two."""
        return self.node, self.label if self.node else self.stream

    @property
    def lacks_year(self) -> bool:
        return self.date is not None and re.search(r"(?<![.,\d])\d{4}", self.date) is None


def split(line: str) -> Line:
    gathered = _GATHERED.match(line)
    assert gathered is not None  # every part of either pattern is optional
    label, stream = gathered["label"], gathered["file"] or gathered["task"]
    if line.startswith('{"', gathered.end()) and (entry := _journal_line(line[gathered.end() :])):
        return entry._replace(label=label, stream=stream)
    stamp = _STAMPED.match(line, gathered.end())
    assert stamp is not None
    text, host = line[stamp.end() :].rstrip(" `\r\n"), stamp["host"]
    uptime = stamp["uptime"] or stamp["monotonic"]
    return Line(
        text,
        _writer(stamp, text),
        host if host and host[0].isalnum() else None,
        label,
        stream,
        stamp["ctime"] or stamp["dmesg_iso"] or stamp["date"],
        float(uptime) if uptime else int(stamp["micros"]) / 1e6 if stamp["micros"] else None,
    )


def seconds_of(date: str) -> float | None:
    """For ordering the lines of one log: a missing zone is UTC, and a missing year is 2000."""
    try:
        if iso := re.search(_ISO, date):
            when = datetime.fromisoformat(iso[0])
            return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        if (found := _SPELLED.fullmatch(date)) is None:
            return float(date)
        year = int(found["year"] or found["early_year"] or _A_LEAP_YEAR)
        month = MONTH_OF.get(found["month"].lower().rstrip(".")) or int(found["month"][:-1])
        day, hour, minute, second = map(int, found.group("day", "hour", "minute", "second"))
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _writer(stamp: re.Match[str], text: str) -> Literal["kernel", "program"] | None:
    priority = stamp["record"] or stamp["priority"]
    if int(priority or 0) >= FIRST_USER_PRIORITY or stamp["facility"] not in (None, "kern"):
        return "program"
    if stamp["tagged"]:
        # Prose may say "the kernel: ..." as well.
        is_stamped = stamp["date"] or stamp["uptime"] or stamp["monotonic"] or stamp["ctime"]
        return "kernel" if is_stamped or _SUBSYSTEM.match(text) else None
    if stamp["uptime"]:
        if _MONOTONIC_PROGRAM.match(text):
            return "program"
        if len(stamp["uptime"].partition(".")[2]) == 6:
            return "kernel"
    elif stamp["date"] and _PROGRAM_TAG.match(text):
        return "program"
    if stamp["record"] or stamp["facility"] or stamp["dmesg_iso"]:
        return "kernel"
    may_be_dmesg = priority or any(stamp.group("ctime", "human", "delta", "uptime"))
    return "kernel" if may_be_dmesg and _SUBSYSTEM.match(text) else None


def _journal_line(line: str) -> Line | None:
    """From `journalctl -o json`."""
    entry = journal_entry(line)
    if entry is None or not any(key.startswith("__") for key in entry):
        return None

    def field(name: str) -> str | None:
        return clean(value, 255) if isinstance(value := entry.get(name), str) else None

    def seconds(name: str) -> str | None:
        micros = field(name) or ""
        return f"{int(micros) / 1e6:.6f}" if re.fullmatch(r"[0-9]{1,20}", micros) else None

    if (text := journal_text(entry)) is None:
        return Line(str(entry.get("MESSAGE")), "program")
    uptime = seconds("_SOURCE_MONOTONIC_TIMESTAMP") or seconds("__MONOTONIC_TIMESTAMP")
    return Line(
        clean(text, 2000),
        "kernel",
        host=field("_HOSTNAME"),
        date=seconds("__REALTIME_TIMESTAMP"),
        uptime_s=float(uptime) if uptime else None,
        boot_id=field("_BOOT_ID"),
    )
