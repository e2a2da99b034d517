"""Fabric Manager's own log, and its lines in a journal or in `systemctl status`."""

import re

from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.text import counted
from gputui.diagnosis.readers._base import Diagnosis, Findings, Line, Reader, located
from gputui.diagnosis.readers._hosts import ByHost
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rules.gpus import FABRIC_DOWN
from gputui.diagnosis.rules.kernel_events import SWITCH_ERROR, SWITCH_FATAL

MISMATCH = Rule(
    "fabric-manager-mismatch",
    Severity.CRITICAL,
    Component.DRIVER,
    "Drain it: CUDA cannot start. Install the Fabric Manager of the driver's own version.",
    remedy=Remedy.DRAIN,
)
NOT_STARTED = Rule(
    "fabric-manager-failed",
    Severity.CRITICAL,
    Component.SOFTWARE,
    "If the node has NVSwitches, drain it: CUDA cannot start. See /var/log/fabricmanager.log.",
    remedy=Remedy.DRAIN,
)
NOT_NEEDED = Rule(
    "fabric-manager-unneeded",
    Severity.INFO,
    Component.SOFTWARE,
    "Nothing to do on a node with no NVSwitch. On an HGX board, look for them with `lspci`.",
    remedy=Remedy.NONE,
)
OTHER_ERROR = Rule(
    "fabric-manager-error",
    Severity.WARNING,
    Component.OTHER,
    "Do not drain yet. Run `gputui explain` on `nvidia-smi -q` for the fabric's current state.",
    remedy=Remedy.CHECK,
)
UNFINISHED = Rule(
    "fabric-manager-starting",
    Severity.WARNING,
    Component.NVSWITCH,
    "Run `gputui explain` on the node's `nvidia-smi -q` for the fabric's current state.",
    blind=True,
    remedy=Remedy.WATCH,
)

_OWN_LINE = re.compile(r"\[\w{3} +\d+ \d{4} [\d:]+\] \[([A-Z]+)\] \[tid \d+\] (.*)")
_JOURNAL_LINE = re.compile(
    r"(?:\d\d:\d\d:\d\d\S* (\S+) )?(?:(?:nv|nvidia)-fabricmanager[\w.-]*(?:\[\d+\])?:|systemd\[1\]:"
    r"(?=.*(?:nvidia-fabricmanager|NVIDIA fabric manager))) (.*)"
)
# IMEX writes its log in the same layout.
_OWN_WORDS = re.compile(r"fabric ?manager|nvswitch|multicast|inband", re.I)
_SWITCH_ERROR = re.compile(
    r"detected NVSwitch (non-)?fatal error (\d{1,6})(?:.*?bus id \w*?(\w{4}:\w\w:\w\w))?"
)
_STARTING = "is running with the following configuration"
_READY = "Successfully configured all the available"
_NOTHING_TO_DO = "NV_WARN_NOTHING_TO_DO"
_LOGGED = FABRIC_DOWN.advising(
    Remedy.REBOOT, "Drain it, then `gputui reboot`. If it recurs, have the baseboard inspected."
)
_FAILED_UNIT = NOT_STARTED.advising(
    Remedy.CHECK,
    "Do not drain yet: it also fails where there is no NVSwitch. "
    "Run `gputui explain` on its journal.",
)
# Errors that stop a start, and so are cleared by a later successful one. The first match counts.
_START_FAILURES = (
    (
        MISMATCH,
        "Fabric Manager's version is not the driver's",
        re.compile(r"(?:interface|driver) version \S+ (?:don't|doesn't|does not) match", re.I),
    ),
    (
        _LOGGED,
        "Fabric Manager does not find the NVSwitches or GPUs that the board should have",
        re.compile(r"number of (?:NVSwitches|GPUs).{0,40}(?:don't|doesn't|does not) match", re.I),
    ),
    (
        _LOGGED,
        "NVLinks failed to train",
        re.compile(r"(?:NVLink|trunk|access).{0,60}(?:not trained|training fail|failed to train)"),
    ),
)
_STOPPED = NOT_STARTED.advising(
    Remedy.CHECK, "If the node has NVSwitches, start it again: new jobs cannot use the GPUs."
)
_EXITED = re.compile(r"Failed to start|Failed with result|failed! Exit code|aborting fabric", re.I)
_UNIT = re.compile(r"(?:\S{1,3} )?([\w@.-]{1,80})\.service - ")
_UNIT_FAILED = "Active: failed"
_OPENS = re.compile(f"{_OWN_LINE.pattern}|{_UNIT.pattern}")
_BARE = re.compile(rf"fabric manager NVIDIA GPU driver|{_NOTHING_TO_DO}|detected NVSwitch")


class _Host:
    def __init__(self, node: str | None) -> None:
        self.node = node
        self.seen = self.starting = self.has_subnet_manager = self.in_own_log = False
        #: `systemctl status` is printing Fabric Manager's unit.
        self.in_status = False
        self.lasting = Findings()
        self._of_this_start: dict[str, Finding] = {}
        self._exit: str | None = None
        self._stop: str | None = None
        #: It is printed above the journal's lines, but is newer than all of them.
        self.failed_status: str | None = None

    @property
    def only_status(self) -> bool:
        has_lines = self.in_own_log or self._of_this_start or self.lasting.in_order()
        return self.failed_status is not None and not has_lines

    def read(self, message: str, level: str = "") -> None:
        self.has_subnet_manager |= "Detected NVL5+" in message
        if found := _SWITCH_ERROR.search(message):
            self.lasting.add(located(_switch_error(found, message), self.node))
        elif _READY in message or message.startswith("Started "):
            self.starting, self._of_this_start, self._exit = False, {}, None
            self._stop = None
        elif message.startswith("Stopped "):
            self.starting, self._stop = False, message
        elif _STARTING in message or message.startswith("Starting NVIDIA fabric manager"):
            self.starting = True
        elif finding := self._start_failure(message):
            self._of_this_start.setdefault(finding.rule, finding)
        elif _EXITED.search(message):
            self._exit = self._exit or message
        elif level in ("ERROR", "CRITICAL", "FATAL"):
            finding = OTHER_ERROR.finding("Fabric Manager logged an error", 0.0, message)
            self._of_this_start.setdefault(finding.rule, finding)

    def _start_failure(self, message: str) -> Finding | None:
        if _NOTHING_TO_DO in message:
            # Blackwell's switches are reached through a subnet manager, which then did not start.
            rule = NOT_STARTED if self.has_subnet_manager else NOT_NEEDED
            return rule.finding("Fabric Manager found no NVSwitch", 0.0, message)
        for rule, summary, pattern in _START_FAILURES:
            if pattern.search(message):
                return rule.finding(summary, 0.0, message).but(certain=False)
        return None

    def findings(self) -> list[Finding]:
        found = dict(self._of_this_start)
        other = found.pop(OTHER_ERROR.id, None)
        if found:
            return list(found.values())
        if self._exit:
            message = (*(other.evidence if other else ()), self._exit)
            return [NOT_STARTED.finding("Fabric Manager failed", 0.0, *message)]
        if self.failed_status:
            return [_FAILED_UNIT.finding("Fabric Manager failed", 0.0, self.failed_status)]
        # A fatal error is followed by lines on what it did to jobs.
        if other and not any(finding.is_fault for finding in self.lasting.in_order()):
            return [other]
        if self.starting:
            return [UNFINISHED.finding("the log ends before the fabric is set up", 0.0)]
        if self._stop:
            return [_STOPPED.finding("Fabric Manager was stopped", 0.0, self._stop)]
        return []


def _switch_error(found: re.Match[str], message: str) -> Finding:
    mild, code, pci = found.groups()
    summary = f"{mild or ''}fatal NVSwitch error (SXid {code}){f' at {pci}' if pci else ''}"
    rule = SWITCH_ERROR if mild else SWITCH_FATAL
    return rule.finding(summary, 0.0, message, device=pci and pci.lower()).but(certain=False)


class FabricManagerReader(Reader):
    kind = "fabric-manager"
    reads = "Fabric Manager's log"
    cues = ("] [tid ", "fabricmanager", "fabric manager", "NOTHING_TO_DO", "detected NVSwitch")

    def __init__(self) -> None:
        self._hosts = ByHost(_OPENS, _Host)

    def feed(self, line: Line) -> None:
        if not any(cue in line.text for cue in (*self.cues, ".service - ", _UNIT_FAILED)):
            return
        host, text = self._hosts.route(line)
        if found := _UNIT.match(text.strip()):
            host.in_status = found[1] == "nvidia-fabricmanager"
        elif host.in_status and text.strip().startswith(_UNIT_FAILED):
            host.seen, host.failed_status = True, text.strip()[:500]
        elif found := _OWN_LINE.search(text):
            host.in_own_log = True
            host.seen = host.seen or _OWN_WORDS.search(text) is not None
            host.read(found[2][:500], found[1])
        elif found := _JOURNAL_LINE.search(line.text):
            host = self._hosts.named(found[1]) if found[1] else host
            host.seen = True
            host.read(found[2][:500])
        elif _BARE.search(text):
            host.seen = True
            host.read(text.strip()[:500])

    def finish(self) -> Diagnosis | None:
        hosts = [host for host in self._hosts if host.seen]
        if not hosts:
            return None
        # In `systemctl status`, only the journal's lines name the host.
        if len(hosts) == 2 and hosts[0].node is None and hosts[0].only_status:
            status = hosts.pop(0)
            hosts[0].failed_status = status.failed_status
        found = Findings()
        for host in hosts:
            found.add(*host.lasting.in_order())
            found.add(*(located(finding, host.node) for finding in host.findings()))
        findings = found.in_order()
        return Diagnosis.of(
            self.kind,
            counted(sum(finding.is_fault for finding in findings), "fault"),
            findings,
            incidental=not (findings or any(host.in_own_log for host in hosts)),
        )


READER = FabricManagerReader
