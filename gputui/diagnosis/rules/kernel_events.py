"""Kernel events to findings. One failure prints many lines, and only its cause is blamed."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gputui.core.model import Component, Finding, KernelEvent, KernelMessage, Remedy, Severity
from gputui.diagnosis import xid
from gputui.diagnosis.kernel_lines import slot_of
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rule_set import RuleSet
from gputui.diagnosis.rules import gpu_events, host_events
from gputui.diagnosis.rules.error_counters import RAM_UNCORRECTED
from gputui.diagnosis.rules.gpus import LOST
from gputui.diagnosis.rules.link_drops import flapping
from gputui.diagnosis.rules.repeated_xids import following_one_gpu, in_place_of_job_blame
from gputui.node import xid_lines
from gputui.node.kernel_messages import disk_in, sxid_is_fatal

_INFO, _WARNING, _CRITICAL = Severity.INFO, Severity.WARNING, Severity.CRITICAL

#: How long an event's finding lasts, unless something shows that the problem is over.
HOLD_S = {_CRITICAL: 24 * 3600, _WARNING: 3600, _INFO: 900}
_SAME_FAILURE_WITHIN_S = 60
_EVIDENCE_LINES = 3
# The audit dates a reset from its start. The node's own lines are dated less exactly.
_OWN_RESET_FROM_S, _OWN_RESET_UNTIL_S = -30, 300

#: The kernel logs a fatal SXid.
SWITCH_FATAL = Rule("sxid-fatal", _CRITICAL, Component.NVSWITCH, remedy=Remedy.REBOOT)
#: The kernel logs a non-fatal SXid.
SWITCH_ERROR = Rule("sxid", _INFO, Component.NVSWITCH, remedy=Remedy.WATCH)
#: The kernel logs a failed probe or a failed `RmInitAdapter`.
INIT_FAILED = Rule("gpu-init-failed", _CRITICAL, Component.GPU, remedy=Remedy.REBOOT)
#: The kernel logs that a GPU requires the open kernel modules. This replaces that GPU's
#: `gpu-init-failed`.
NEEDS_OPEN_MODULES = Rule(
    "needs-open-modules",
    _CRITICAL,
    Component.DRIVER,
    "Install NVIDIA's open kernel modules. The GPU is not at fault, and a reboot will not help.",
    remedy=Remedy.TELL_SITE,
)
#: The kernel logs that the driver failed to update its Rx Detect link mask.
NVLINK_WEDGED = Rule("nvlink-wedged", _CRITICAL, Component.NVLINK, remedy=Remedy.REBOOT)
#: The kernel logs an error from `nvidia-peermem`.
PEER_MEMORY = Rule(
    "peer-memory",
    _INFO,
    Component.DRIVER,
    "Do not drain. NVIDIA calls the 'invalid context' line harmless, and R560 removes it.",
    remedy=Remedy.NONE,
)
#: The kernel logs a driver API mismatch, which may be only a container's.
CLIENT_MISMATCH = Rule(
    "client-mismatch",
    _WARNING,
    Component.DRIVER,
    "If `nvidia-smi` fails too, drain and reboot it. If not, a container brought its own driver.",
    remedy=Remedy.TELL_OWNER,
)
#: The kernel logs a fatal PCIe error, or a failed recovery from one.
AER_FATAL = Rule("aer-fatal", _CRITICAL, Component.PCIE, remedy=Remedy.REBOOT)
#: The kernel logs a non-fatal PCIe error, any other failed recovery, or a containment that
#: recovered.
AER_UNCORRECTED = Rule("aer-uncorrected", _WARNING, Component.PCIE, remedy=Remedy.WATCH)
#: The kernel logs a corrected PCIe error.
AER_CORRECTED = Rule("aer-corrected", _INFO, Component.PCIE, remedy=Remedy.WATCH)
#: The kernel logs that a PCIe port cut off its devices (DPC).
CONTAINED = Rule("pcie-contained", _CRITICAL, Component.PCIE, remedy=Remedy.REBOOT)
#: The kernel logs that an mlx5 adapter's firmware stopped.
NIC_DEAD = Rule("nic-dead", _CRITICAL, Component.NIC, remedy=Remedy.REBOOT)
#: The kernel logs a cable or optic error.
CABLE_ERROR = Rule(
    "cable-error",
    _WARNING,
    Component.CABLE,
    "Check the optic and its airflow.",
    remedy=Remedy.TELL_SITE,
)
#: The kernel logs a machine check.
MACHINE_CHECK = Rule(
    "machine-check",
    _WARNING,
    Component.CPU,
    "Do not drain yet. See `ras-mc-ctl --errors`.",
    remedy=Remedy.WATCH,
)
#: The kernel logs a corrected RAM error.
RAM_NOTE = Rule("ram-note", _INFO, Component.RAM, remedy=Remedy.WATCH)
#: The kernel logs that an NVMe controller is down.
DISK_LOST = Rule(
    "disk-lost",
    _CRITICAL,
    Component.DISK,
    "Drain it, and have the drive replaced.",
    remedy=Remedy.REPAIR,
)
#: The kernel logs an NVMe timeout or medium error.
DISK_ERROR = Rule(
    "disk-error",
    _WARNING,
    Component.DISK,
    "Do not drain yet. See `nvme smart-log`.",
    remedy=Remedy.WATCH,
)
#: The kernel logs that the host ran out of memory.
HOST_OOM = Rule(
    "host-oom",
    _WARNING,
    Component.SOFTWARE,
    "Do not drain: check the job, and the node's daemons.",
    remedy=Remedy.TELL_OWNER,
)
#: The kernel logs that a cgroup passed its memory limit.
JOB_OOM = Rule("job-oom", _INFO, Component.SOFTWARE, remedy=Remedy.TELL_OWNER)

# Kinds and codes that are absent here, such as a link coming up, are shown but raise nothing.
_MEANINGS: dict[tuple[str, object], tuple[Rule, str]] = {
    ("driver", "probe-failed"): (INIT_FAILED, "the driver could not start a GPU"),
    ("driver", "init-failed"): (INIT_FAILED, "{gpu} failed to initialise"),
    ("driver", "version-mismatch"): (CLIENT_MISMATCH, "a program hit a driver version mismatch"),
    ("driver", "needs-open-modules"): (NEEDS_OPEN_MODULES, "{gpu} needs the open kernel modules"),
    ("driver", "nvlink-wedged"): (NVLINK_WEDGED, "the driver cannot bring up its NVLinks"),
    ("driver", "peer-memory"): (PEER_MEMORY, "the peer memory module logged an error"),
    ("aer", "fatal"): (AER_FATAL, "fatal PCIe error at {pci}"),
    ("aer", "recovery-failed"): (AER_UNCORRECTED, "no recovery from a PCIe error at {pci}"),
    ("aer", "contained"): (CONTAINED, "the PCIe port at {pci} cut off its devices after an error"),
    ("aer", "non-fatal"): (AER_UNCORRECTED, "uncorrected PCIe error at {pci}"),
    ("aer", "corrected"): (AER_CORRECTED, "corrected PCIe errors at {pci}"),
    ("nic", "firmware-dead"): (NIC_DEAD, "the firmware of the NIC at {pci} has stopped"),
    ("nic", "cable-error"): (CABLE_ERROR, "a NIC reports a cable or optic error"),
    ("mce", None): (MACHINE_CHECK, "the CPU logged a machine check"),
    ("edac", "corrected"): (RAM_NOTE, "corrected RAM errors"),
    ("edac", "uncorrected"): (RAM_UNCORRECTED, "uncorrectable RAM error"),
    ("nvme", "controller-lost"): (DISK_LOST, "an NVMe drive stopped answering"),
    ("nvme", "timeout"): (DISK_ERROR, "an NVMe drive timed out"),
    ("nvme", "medium-error"): (DISK_ERROR, "an NVMe drive has bad blocks"),
    ("oom", "host"): (HOST_OOM, "the host ran out of memory and killed a process"),
    ("oom", "cgroup"): (JOB_OOM, "a job passed its memory limit"),
    ("firmware", "fatal-pcie"): (AER_FATAL, "the firmware reports a fatal PCIe error at {pci}"),
    ("firmware", "recoverable-pcie"): (AER_UNCORRECTED, "uncorrected PCIe error at {pci}"),
    ("firmware", "corrected-pcie"): (AER_CORRECTED, "corrected PCIe errors at {pci}"),
    ("firmware", "fatal-memory"): (RAM_UNCORRECTED, "the firmware reports a fatal RAM error"),
    ("firmware", "recoverable-memory"): (RAM_UNCORRECTED, "uncorrectable RAM error"),
    ("firmware", "corrected-memory"): (RAM_NOTE, "corrected RAM errors"),
    ("gpu", "init-failed"): (INIT_FAILED, "{gpu} failed to initialise"),
    **gpu_events.MEANINGS,
    **host_events.MEANINGS,
}
_UNCORRECTED_PCIE = ("fatal", "non-fatal", "contained", "fatal-pcie", "recoverable-pcie")

GpuAt = Callable[[str | None], int | None]
#: The recovery action that the GPU at an address asks for now, if that is known.
RecoveryAt = Callable[[str | None], str | None]


class _Judged(NamedTuple):
    event: KernelEvent
    rule: Rule
    #: Its summary, with {gpu}, {pci} and {disk} yet to be filled in.
    template: str


def _unknown(pci: str | None) -> None:
    return None


def event_findings(node: Node, now: float) -> list[Finding]:
    def already_fixed(event: KernelEvent) -> bool:
        gpu = node.gpu_at(event.message.pci)
        recovered_at = 0.0 if gpu is None else node.recovered_at.get(gpu, 0.0)
        return event.at <= max(node.returned_at, recovered_at)

    def recovery_at(pci: str | None) -> str | None:
        gpu, gpus = node.gpu_at(pci), node.health.gpus if node.health else ()
        return gpus[gpu].recovery if gpu is not None and gpu < len(gpus) else None

    if node.awaits_gpus:
        return []  # or a finding would be raised twice: by PCI address, and then by GPU
    events = [event for event in node.events if not already_fixed(event)]
    if not events:
        return []
    ports = [port.name for port in (node.health and node.health.ports) or ()]
    if node.reset_at:
        events = _not_fixed_by_reset(events, node, recovery_at)
    return judge(events, node.gpu_at, now, recovery_at, ports)


def _not_fixed_by_reset(
    events: Sequence[KernelEvent], node: Node, recovery_at: RecoveryAt
) -> list[KernelEvent]:
    fixed = {
        event
        for event, rule, _ in _in_context(events, recovery_at)
        if rule.remedy is not None
        and rule.remedy.resets
        and event.at <= node.last_reset_of(node.gpu_at(event.message.pci))
    }
    own = {
        event
        for event in events
        if (event.message.kind, event.message.code) == ("gpu", "reset")
        and any(
            _OWN_RESET_FROM_S <= event.at - at <= _OWN_RESET_UNTIL_S
            for at in node.reset_at.values()
        )
    }
    return [event for event in events if event not in fixed and event not in own]


def judge(
    events: Sequence[KernelEvent],
    gpu_at: GpuAt,
    now: float,
    recovery_at: RecoveryAt = _unknown,
    ports: Collection[str] = (),
) -> list[Finding]:
    """`events` are of one boot of one node and in order, oldest first."""
    since = now - HOLD_S[_WARNING]
    found = [*stated_findings(events, gpu_at, now, recovery_at), *flapping(events, since, ports)]
    return in_place_of_job_blame(found, list(following_one_gpu(events, gpu_at, since)))


def stated_findings(
    events: Sequence[KernelEvent],
    gpu_at: GpuAt,
    now: float,
    recovery_at: RecoveryAt = _unknown,
    left_out: Mapping[int, int] | None = None,
) -> list[Finding]:
    """The findings that single lines state.

    `left_out` gives, for an event's sequence number, how many similar lines were dropped for it.
    """
    groups: defaultdict[tuple[str, str], list[Finding]] = defaultdict(list)
    lines: defaultdict[tuple[str, str], int] = defaultdict(int)
    for judged in _first_causes(list(_not_recovered(events)), recovery_at):
        if now - judged.event.at <= HOLD_S[judged.rule.severity]:
            finding = _finding(judged, gpu_at)
            groups[finding.key].append(finding)
            lines[finding.key] += 1 + (left_out or {}).get(judged.event.sequence, 0)
    return [_merged(group, lines[key]) for key, group in groups.items()]


def _meaning(event: KernelEvent, recovery_at: RecoveryAt) -> tuple[Rule, str] | None:
    message = event.message
    match message.kind, message.code:
        case "off-bus", _:
            return LOST, "{gpu} fell off the bus"
        case "xid", int(code) if event.source == "nvml":
            return _xid_meaning(code, xid.look_up_bare(code, recovery_at(message.pci)))
        case "xid", int(code):
            return _xid_meaning(code, xid.look_up(code, message.text))
        case "sxid", code:
            if (fatal := sxid_is_fatal(message.text)) is None:
                return None
            rule, word = (SWITCH_FATAL, "fatal") if fatal else (SWITCH_ERROR, "non-fatal")
            return rule, f"{word} NVSwitch error (SXid {code}) at {{pci}}"
    return _MEANINGS.get((message.kind, message.code))


def _xid_meaning(code: int, entry: xid.Xid) -> tuple[Rule, str]:
    if code == xid.OFF_THE_BUS:
        return LOST, "{gpu} fell off the bus (Xid 79)"
    rule = entry.remedy.rule(f"xid-{code}", entry.component)
    return rule, f"{{gpu}}: {entry.meaning} (Xid {code})"


def _finding(judged: _Judged, gpu_at: GpuAt) -> Finding:
    event, rule, template = judged
    message, gpu = event.message, gpu_at(event.message.pci)
    subject = f"GPU {gpu}" if gpu is not None else f"GPU {message.pci}" if message.pci else "a GPU"
    gpu = None if rule in gpu_events.OF_THE_NODE else gpu
    summary = template.replace("{gpu}", subject)
    summary = summary.replace("{pci}", message.pci or "an unnamed device")
    device = message.pci.partition(".")[0].lower() if message.pci and gpu is None else None
    if "{disk}" in template:
        device = disk_in(message.text)
        summary = summary.replace("{disk}", device or "a disk")
    # A log line is about the past. Only the driver's state can say that it holds now.
    return rule.finding(summary, event.at, message.text, gpu=gpu, device=device).but(certain=False)


def _merged(group: list[Finding], count: int) -> Finding:
    worst = min(group, key=lambda f: (f.severity.rank, f.remedy is not Remedy.REBOOT))
    lines = list(dict.fromkeys(line for finding in (worst, *group) for line in finding.evidence))
    more = [f"{count:,} such lines"] if count > min(len(lines), _EVIDENCE_LINES) else []
    return worst.but(since=group[0].since, evidence=(*lines[:_EVIDENCE_LINES], *more))


def _not_recovered(events: Sequence[KernelEvent]) -> Iterator[KernelEvent]:
    """Without the Xids of each GPU that the driver has since declared healthy."""
    healthy_from: dict[object, int] = {}
    advice_withdrawn_at: dict[object, int] = {}
    for place, event in enumerate(events):
        is_change = _is_xid(event.message, xid.RECOVERY_CHANGED)
        change = xid_lines.recovery_change_in(event.message.text) if is_change else None
        if change is not None and change.after == xid.NO_RECOVERY:
            slot = slot_of(event.message.pci)
            advice_withdrawn_at[slot] = place
            # These two end without a reset, and a masked address could be any GPU's.
            if slot and change.before not in (xid.DRAIN_PEER_TRAFFIC, xid.RECOVER_IMEX_DOMAIN):
                healthy_from[slot] = place
    for place, event in enumerate(events):
        ends = advice_withdrawn_at if event.message.code == xid.RECOVERY_CHANGED else healthy_from
        if event.message.kind != "xid" or place > ends.get(slot_of(event.message.pci), -1):
            yield event


def _in_context(events: Sequence[KernelEvent], recovery_at: RecoveryAt) -> Iterator[_Judged]:
    """Each event that means something, read with the lines around it."""
    times: defaultdict[object, list[float]] = defaultdict(list)
    for event in sorted(events, key=lambda event: event.at):
        times[event.message.kind, event.message.code, slot_of(event.message.pci)].append(event.at)
    pcie_error: _Judged | None = None
    for event in events:
        message, slot = event.message, slot_of(event.message.pci)
        if (meaning := _meaning(event, recovery_at)) is None:
            continue
        rule, template = meaning
        if _is_xid(message, xid_lines.CLEAN_UP):
            cause = xid_lines.cause_in(message.text)
            if cause and not _any_near(times["xid", cause, slot], event.at):
                rule, template = _named_cause(cause, recovery_at(message.pci))
        elif message.code == "recovery-failed" and pcie_error is not None:
            # The kernel says this of any driver with no error handler, as NVIDIA's is.
            is_near = abs(event.at - pcie_error.event.at) <= _SAME_FAILURE_WITHIN_S
            rule = AER_FATAL if is_near and pcie_error.rule.severity is _CRITICAL else rule
        elif rule is CONTAINED and _any_near(times["aer", "recovered", slot], event.at):
            rule, template = AER_UNCORRECTED, "the PCIe port at {pci} recovered from an error"
        judged = _Judged(event, rule, template)
        if message.code in _UNCORRECTED_PCIE and rule.component is Component.PCIE:
            pcie_error = judged
        yield judged


def _named_cause(code: int, recovery: str | None) -> tuple[Rule, str]:
    """The Xid that an Xid 45 names. With no recovery action known, use the catalogue's entry."""
    return _xid_meaning(
        code, xid.look_up_bare(code, recovery) if recovery else xid.look_up(code, "")
    )


def _first_causes(events: Sequence[KernelEvent], recovery_at: RecoveryAt) -> Iterator[_Judged]:
    """Leaves out events that another one caused, such as NVSwitch errors after a lost GPU."""
    everything = list(_in_context(events, recovery_at))

    def times_of(wanted: Callable[[KernelMessage, Rule], bool]) -> list[float]:
        return sorted(event.at for event, rule, _ in everything if wanted(event.message, rule))

    def causes_advice(message: KernelMessage, rule: Rule) -> bool:
        is_critical = (
            message.kind in ("xid", "sxid", "off-bus", "aer") and rule.severity is _CRITICAL
        )
        return is_critical and not _is_xid(message, xid.RECOVERY_CHANGED)

    lost_at = times_of(lambda _, rule: rule is LOST)
    critical_at = times_of(causes_advice)
    beyond_reset_at = times_of(lambda m, r: causes_advice(m, r) and r.remedy is not Remedy.RESET)
    fatal_at = times_of(lambda m, r: m.kind != "panic" and r.severity is _CRITICAL)
    unsupported = {
        slot_of(e.message.pci) for e, rule, _ in everything if rule is NEEDS_OPEN_MODULES
    }
    explained_at = {
        effect: sorted(event.at for event, rule, _ in everything if rule in causes)
        for effect, causes in gpu_events.CAUSES.items()
    }
    for judged in _once_for_the_node(everything):
        event, rule, _ = judged
        causes = explained_at.get(rule, [])
        if _is_xid(event.message, xid.RECOVERY_CHANGED):
            causes = beyond_reset_at if rule.remedy is Remedy.REBOOT else critical_at
        elif rule.component in (Component.NVLINK, Component.NVSWITCH, Component.XGMI):
            causes = lost_at
        elif rule is host_events.PANIC:
            causes = fatal_at
        elif rule is INIT_FAILED and unsupported:
            slot = slot_of(event.message.pci)
            if slot is None or not unsupported.isdisjoint((slot, None)):
                continue
        if not _any_near(causes, event.at):
            yield judged


def _once_for_the_node(everything: Sequence[_Judged]) -> Iterator[_Judged]:
    """Where linked GPUs all log one fault, only the first of them counts."""
    firsts: dict[Rule, KernelEvent] = {}
    for judged in everything:
        event, rule, _ = judged
        if rule in gpu_events.OF_THE_NODE:
            first = firsts.setdefault(rule, event)
            if abs(event.at - first.at) > _SAME_FAILURE_WITHIN_S:
                firsts[rule] = event
            elif event.message.pci != first.message.pci:
                continue
        yield judged


def _is_xid(message: KernelMessage, code: int) -> bool:
    return message.kind == "xid" and message.code == code


def _any_near(sorted_times: Sequence[float], at: float) -> bool:
    place = bisect.bisect_left(sorted_times, at - _SAME_FAILURE_WITHIN_S)
    return place < len(sorted_times) and sorted_times[place] <= at + _SAME_FAILURE_WITHIN_S


def episodes(
    events: Sequence[KernelEvent], gpu_at: GpuAt
) -> Iterator[tuple[Finding, list[KernelEvent]]]:
    """The faults that a running monitor would have recorded, with their events, oldest first."""
    runs: defaultdict[tuple[str, str], list[list[tuple[Finding, KernelEvent]]]] = defaultdict(list)
    for judged in _first_causes(events, _unknown):
        event, finding = judged.event, _finding(judged, gpu_at)
        if finding.is_fault:
            alike = runs[finding.key]
            if not alike or event.at - alike[-1][-1][1].at > HOLD_S[finding.severity]:
                alike.append([])
            alike[-1].append((finding, event))
    for run in (run for alike in runs.values() for run in alike):
        yield _merged([finding for finding, _ in run], len(run)), [event for _, event in run]


RULES = RuleSet(lambda node, _, now: event_findings(node, now), order=10)
