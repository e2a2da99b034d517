"""Recognises the kernel's messages about hardware. Each counts only from the start of its text."""

import functools
import re
from typing import List, NamedTuple, Optional, Pattern, Tuple, Union

from . import xid_lines
from .backends import BACKENDS
from .thinning import Kind, LineSeverity

_FOR_VENDORS_TABLES = "|".join(filter(None, (backend.kernel_keywords for backend in BACKENDS)))
#: Every recognised message contains one of these, and so does each of its continuation lines.
KEYWORDS = re.compile(
    _FOR_VENDORS_TABLES
    + r"|NVRM|S?Xid \(|AER|PCIe Bus Error|DPC|mlx5(?!.*ACCESS_REG)|nvme|mce:|EDAC|[Oo]ut of memory"
    r"|\[Hardware Error|BERT:|Kernel panic|BUG: soft|Watchdog detected|INFO: rcu_|EXT[234]-fs"
    r"|XFS \(|BTRFS|md/|nvidia-peermem|nv_mem |error status/|oom_reaper"
)
#: Interfaces go down and up while a node that has just booted sets up its network.
NETWORK_SETS_UP_FOR_S = 120
LINK_LOST = ("link-down", "cable-unplugged")

ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?"
_PCI = rf"(?P<pci>{ADDRESS})(?![\w*])"
# People mask addresses before they post a log.
DEVICE = rf"(?:{_PCI}|<[^>]{{1,30}}>|[\w:.*?#<>\[\]\u2026-]{{2,40}}?)"
_XID = rf"Xid \((?:PCI: ?)?(?:{_PCI})?[^)]{{0,60}}\): (?P<code>\d{{1,6}})\b"
_PORT = rf"(?:[\w()-]+ {DEVICE}(?::pcie\d+)?: +)?"
_AER = _PORT + r"(?:AER: |(?=PCIe Bus Error))(?:.{0,40}?(?:severity=|Multiple ))?"
_MLX5 = rf"(?:mlx5_core {DEVICE}:? |(?:infiniband )?mlx5_\w+:(?:\d+:| )).{{0,120}}?"
_GPU = rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{DEVICE}[: \\#]"
_NVME = r"(?:nvme )?nvme\d+: "
# A file system on a loop device is a user's file, not one of the node's disks.
_DISK = r"\((?:device )?(?!loop)[^)]{1,40}\): "
_RECORD = r"(?:\{\d+\})?\[Hardware Error\]: +"
_BERT = r"BERT: Error records from previous boot"
_APEI = r"Hardware error from APEI"

_CRITICAL, _WARNING, _ROUTINE = LineSeverity.CRITICAL, LineSeverity.WARNING, LineSeverity.ROUTINE
# The first match wins. Each pattern is longer than the 15 characters of a program's name.
_MESSAGES: List[Tuple[str, Optional[str], LineSeverity, str]] = [
    ("xid", None, _WARNING, "NVRM: " + _XID),
    ("sxid", None, _ROUTINE, r"(?:nvidia-nvswitch\w*: )?S" + _XID),
    ("off-bus", None, _CRITICAL, _GPU + r".{0,300}?fallen off the bus"),
    (
        "driver",
        "needs-open-modules",
        _CRITICAL,
        rf"(?:{_GPU}|NVRM: installed).{{0,120}}?requires use of the NVIDIA open",
    ),
    ("driver", "probe-failed", _CRITICAL, r"NVRM: The NVIDIA probe routine failed"),
    ("driver", "init-failed", _CRITICAL, rf"NVRM: (?:GPU {DEVICE}: )?RmInitAdapter failed"),
    ("driver", "version-mismatch", _WARNING, r"NVRM: API mismatch"),
    (
        "driver",
        "nvlink-wedged",
        _CRITICAL,
        r"NVRM:? (?:GPU\d+ )?knvlink\w+: (?:Failed to update Rx Detect Link mask"
        r"|Getting peer\S+ postRxDetLinkMask failed)",
    ),
    ("driver", "peer-memory", _ROUTINE, r"(?:nvidia-peermem|nv_mem) \w+:\d+ (?:ERROR|\S+ error)"),
    ("aer", "recovery-failed", _WARNING, _AER + r"(?:can't recover|[Dd]evice recovery failed)"),
    ("aer", "recovered", _CRITICAL, _AER + r"[Dd]evice recovery successful"),
    ("aer", "fatal", _CRITICAL, _AER + r"Uncorrect(?:ed|able) \(Fatal\)"),
    ("aer", "non-fatal", _WARNING, _AER + r"Uncorrect(?:ed|able) \(Non-Fatal\)"),
    ("aer", "corrected", _ROUTINE, _AER + r"Correct(?:ed|able)\b(?![\[:]| \(\d)"),
    (
        "aer",
        "contained",
        _CRITICAL,
        _PORT + r"DPC:? (?:containment event"
        r"|(?:unmasked uncorrectable error|ERR_(?:NON)?FATAL|RP PIO error) detected)",
    ),
    ("nic", "firmware-dead", _CRITICAL, _MLX5 + r"(?:health compromised|Fatal error \d+ detected)"),
    ("nic", "cable-error", _WARNING, _MLX5 + r"Cable error"),
    ("nic", "cable-unplugged", _WARNING, _MLX5 + r"Cable unplugged"),
    ("nic", "cable-plugged", _WARNING, _MLX5 + r"Cable plugged"),
    ("nic", "slot-power", _ROUTINE, _MLX5 + r"insufficient power"),
    ("nic", "link-down", _WARNING, _MLX5 + r"Link (?:down|DOWN)"),
    ("nic", "link-up", _WARNING, _MLX5 + r"Link (?:up|ACTIVE)"),
    ("edac", "corrected", _ROUTINE, r"EDAC MC\d+: \d+ CE .{0,80}?\b(?:on|error|memory)\b"),
    ("edac", "uncorrected", _CRITICAL, r"EDAC MC\d+: \d+ UE .{0,80}?\b(?:on|error|memory)\b"),
    ("mce", None, _WARNING, r"mce: \[Hardware Error\]: (?:Machine check|CPU \d+: Machine Check)"),
    ("firmware", None, _ROUTINE, rf"(?:{_BERT}|{_RECORD}).{{0,200}}?event severity: \w"),
    (
        "nvme",
        "controller-lost",
        _CRITICAL,
        _NVME + r"(?:controller is down|(?:Disabling|Removing) .*failure)",
    ),
    ("nvme", "timeout", _WARNING, _NVME + r"I/O .{0,120}timeout"),
    (
        "nvme",
        "medium-error",
        _WARNING,
        r"(?:blk_update_request: |print_req_error: )?critical medium error, dev nvme",
    ),
    ("oom", "cgroup", _ROUTINE, r"Memory cgroup out of memory: Kill"),
    ("oom", "host", _WARNING, r"Out of memory(?: \(\w+\))?: Kill"),
    ("panic", None, _CRITICAL, r"Kernel panic - not syncing"),
    ("lockup", "soft", _WARNING, r"(?:(?:NMI )?watchdog: )?BUG: soft lockup - CPU"),
    (
        "lockup",
        "hard",
        _CRITICAL,
        r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?Watchdog detected hard LOCKUP",
    ),
    ("lockup", "rcu", _WARNING, r"(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stall"),
    (
        "filesystem",
        "read-only",
        _CRITICAL,
        rf"(?:EXT[234]-fs|XFS|BTRFS(?: \w+)?) {_DISK}"
        r"(?:Remounting filesystem read-only|forced readonly)",
    ),
    (
        "filesystem",
        "shut-down",
        _CRITICAL,
        rf"XFS {_DISK}(?:Filesystem has been shut down|(?:Corruption of|Log I/O|Metadata I/O|I/O)"
        r"(?!.*xfs_fs_goingdown).{0,200}Shutting down filesystem)",
    ),
    ("raid", "failed", _CRITICAL, r"md/(?:raid|linear).{0,200}?(?:failing array|Cannot continue)"),
    ("raid", "degraded", _WARNING, r"md/raid\S*: Disk failure on "),
]
#: What a GPU's driver can say, as codes of the kind `gpu`. Each vendor's table on the bastion has
#: its own wording for them.
GPU_EVENTS = {
    _CRITICAL: (
        *("fatal-error", "memory-uncorrected", "xgmi-uncorrected", "reset", "reset-failed"),
        *("init-failed", "lost", "bad-page-limit", "overheated"),
    ),
    _WARNING: ("memory-deferred", "xgmi-corrected", "ring-timeout", "firmware-silent", "throttled"),
    _ROUTINE: ("corrected", "page-fault", "oversubscribed", "detail"),
}
_SEVERITIES = {(kind, label): severity for kind, label, severity, _ in _MESSAGES}
_SEVERITIES.update({("gpu", code): level for level in GPU_EVENTS for code in GPU_EVENTS[level]})

# What follows the program's name in kernel messages that begin with one. Each pattern is too long
# to be a name, or a program could use it to hide a real Xid that names the program.
_AFTER_A_PROGRAMS_NAME = re.compile(
    r"\[\d+\]:? (?:segfault at|trap [\w ]{4,20} ip:|general protection|unhandled \w{5}"
    r"|bad frame in|vsyscall \w{4}|memfd_create|illegal instr|bus error \(\d)"
    r"| invoked oom-killer|: page allocation (?:failure|stall)|: vmalloc(?: error: |: allocation)"
    r"| \(\d+\):? (?:drop_caches|used greatest|/proc/\d+/oom|attempted to|uses deprecated)"
    r"| uses obsolete \(P|: attempt to access beyond"
)
_RECORD_LINE = re.compile(_RECORD)
_RECORD_FACT = re.compile(r"event severity:|Error \d+, type:|section.type:|:\s+device_id:|DIMM loc")
_SECTIONS = (("PCIe error", "pcie"), ("memory error", "memory"), ("processor error", "processor"))
_CONTINUATIONS = [
    (
        re.compile(r"NVRM: (?:The NVIDIA GPU|API mismatch)"),
        re.compile(
            r"NVRM: (?:\(PCI ID|fallen off|installed in this|this kernel module|make sure"
            r"|components have)"
        ),
    ),
    (re.compile(_AER), re.compile(_PORT + r"(?:AER: +)?device \[\w{4}:\w{4}\] error status")),
    (re.compile(r"(?:Memory cgroup o|O)ut of memory"), re.compile(r"oom_reaper: reaped")),
]
_MAX_JOINED = 1000

Code = Union[int, str, None]


class Message(NamedTuple):
    kind: str
    code: Code
    pci: Optional[str]


@functools.lru_cache(maxsize=None)
def _compiled(pattern: str) -> Pattern[str]:
    """On first use: compiling them all would add 20 ms to every start."""
    return re.compile(pattern)


def recognise(text: str) -> Optional[Message]:
    """`text` is the kernel's own, with no prefix."""
    for kind, label, _, pattern in _MESSAGES:
        found = _compiled(pattern).match(text)
        if found is None:
            continue
        if begins_with_a_programs_name(text):
            return None
        if kind == "firmware":
            return _firmware_record(text)
        groups = found.groupdict()
        return Message(kind, int(groups["code"]) if "code" in groups else label, groups.get("pci"))
    return None


def begins_with_a_programs_name(text: str) -> bool:
    return _AFTER_A_PROGRAMS_NAME.search(text) is not None


def join(message: str, line: str) -> Optional[str]:
    """`message` with `line` appended, or None if `line` does not continue it."""
    record = _RECORD_LINE.match(line)
    if record is not None:
        tag = line[: line.index("[")]
        same_record = message.startswith((tag + "[Hardware Error]", "BERT: Error records"))
        if not same_record or _APEI in line or all("event severity" in t for t in (message, line)):
            return None
        if not _RECORD_FACT.search(line):
            return message
        line = line[record.end() :]
    elif not any(rest.match(line) and first.match(message) for first, rest in _CONTINUATIONS):
        return None
    return message + " " + line if len(message) < _MAX_JOINED else message


def kind_of_line(text: str) -> Kind:
    message = recognise(text)
    if message is not None:
        return kind_of(message.kind, message.code, message.pci, text)
    if _compiled(_FOR_VENDORS_TABLES).match(text) and not begins_with_a_programs_name(text):
        return _kind_by_wording(text)
    return Kind(LineSeverity.UNRECOGNISED, text[:12], text[:36])


def _kind_by_wording(text: str) -> Kind:
    """For a line that only the bastion can read. Lines that differ only in numbers are alike."""
    device = re.search(ADDRESS, text[:40])
    words = re.sub(r"\w*\d\w*", "", text[device.end() if device else 0 :][:120])
    return Kind(_WARNING, words[:48], device and device.group())


def kind_of(kind: str, code: Code, pci: Optional[str], text: str) -> Kind:
    level = _SEVERITIES.get((kind, code if isinstance(code, str) else None), _WARNING)
    if kind == "xid" and isinstance(code, int):
        return _kind_of_xid(code, pci, text)
    if kind == "sxid":
        fatal = sxid_is_fatal(text)
        return Kind(_CRITICAL if fatal else level, (kind, code, fatal), pci)
    if kind == "firmware":
        severity = str(code).partition("-")[0]
        level = _CRITICAL if severity in ("fatal", "recoverable") else _ROUTINE
    return Kind(level, (kind, code), pci or disk_in(text))


def sxid_is_fatal(text: str) -> Optional[bool]:
    """None for the lines of registers that follow the error itself."""
    word = re.search(r"\): \d+,.*?\b(Non-fatal|Fatal)\b", text)
    return word[1] == "Fatal" if word else None


def disk_in(text: str) -> Optional[str]:
    """The block device of a file system's message, or the array of a RAID message."""
    found = re.search(r"(?:-fs|XFS|BTRFS(?: \w+)?) \((?:device )?([\w.-]+)|md/\w+?:?(md\w+):", text)
    return (found[1] or found[2]) if found else None


def _kind_of_xid(code: int, pci: Optional[str], text: str) -> Kind:
    severity = xid_lines.severity_of_xid(code)
    if code in xid_lines.NVLINK5:
        error = xid_lines.nvlink_error_in(text)
        return Kind(_CRITICAL if error and error.fatal else severity, ("xid", code, error), pci)
    if code == xid_lines.RECOVERY_CHANGED:
        return Kind(severity, ("xid", code, xid_lines.recovery_change_in(text)), pci)
    if code == xid_lines.CLEAN_UP:
        cause = xid_lines.cause_in(text)
        return Kind(xid_lines.severity_of_xid(cause or code), ("xid", code, cause), pci)
    # A fault that follows one GPU through several programs shows only if each program is kept.
    process = xid_lines.process_in(text) if severity is _ROUTINE else None
    return Kind(severity, ("xid", code), (pci, process and process.name))


def _firmware_record(text: str) -> Message:
    """An APEI record. Its code is its severity and its section, as in `fatal-pcie`."""
    # The kernel numbers the records of this boot, in braces.
    if text.startswith("BERT") or not (text.startswith("{") or _APEI in text):
        return Message("firmware", "previous-boot", None)
    head, *sections = re.split(r"Error \d+, type: ", text)
    severity = re.findall(r"event severity: (\w+)", text)[0]
    section = next((s for s in sections if s.startswith(severity)), (sections or [head])[0])
    part = next((name for words, name in _SECTIONS if words in section), "other")
    device = re.search("device_id: " + _PCI, section)
    if severity not in ("fatal", "recoverable"):
        severity = "corrected"
    return Message("firmware", severity + "-" + part, device["pci"] if device else None)
