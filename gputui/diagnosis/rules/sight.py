"""What keeps a node from being seen: its link, a pause, its driver."""

from collections.abc import Iterator
from dataclasses import replace

from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule
from gputui.model import Component, Finding, Severity
from gputui.node.driver import HUNG_AFTER_S
from gputui.text import counted

_INFO, _WARNING, _CRITICAL = Severity.INFO, Severity.WARNING, Severity.CRITICAL
_LINK, _DRIVER = Component.CONNECTION, Component.DRIVER
_WAIT = "Wait a moment."

CONNECTING = Rule("connecting", _INFO, _LINK, _WAIT, blind=True)
UNREACHABLE = Rule("unreachable", _WARNING, _LINK, "Run `gputui doctor`.", blind=True)
NOT_EXPECTED = Rule("not-expected", _INFO, _LINK, "Nothing to do.", blind=True)
STALE = Rule("stale", _WARNING, _LINK, "gputui reconnects if the silence lasts.", blind=True)
GARBLED = Rule("garbled", _INFO, _LINK, "Find what else prints on this node's SSH sessions.")
PAUSED = Rule("paused", _INFO, _DRIVER, "Reset the GPU, then unpause the node.", blind=True)
PAUSE_STUCK = Rule(
    "pause-stuck",
    _WARNING,
    _DRIVER,
    "A GPU reset would be refused. If this lasts, only a reboot frees the driver.",
    blind=True,
)
STARTING = Rule("driver-starting", _INFO, _DRIVER, _WAIT, blind=True)
NO_DRIVER = Rule(
    "no-driver",
    _WARNING,
    _DRIVER,
    "Install the NVIDIA driver, or leave this node out of the fleet if it has no GPU.",
    blind=True,
)
DRIVER_UNREADABLE = Rule(
    "driver-unreadable",
    _WARNING,
    _DRIVER,
    "Try `nvidia-smi` on the node, and check that you may open /dev/nvidia*.",
    blind=True,
)
DRIVER_DOWN = Rule(
    "driver-down", _CRITICAL, _DRIVER, "Drain it, then load the nvidia module or reinstall it."
)
DRIVER_MISMATCH = Rule(
    "driver-mismatch",
    _CRITICAL,
    _DRIVER,
    "Drain it and reboot it: the driver was upgraded, and new GPU jobs will fail.",
)
DRIVER_HUNG = Rule("driver-hung", _CRITICAL, _DRIVER, "Drain it and reboot it.")


def link_finding(node: Node) -> Finding | None:
    if node.live:
        return None
    problem, since = node.problem, node.heard_at
    if problem is None:
        if node.health is None:
            return CONNECTING.finding("connecting", since)
        return STALE.finding("no data", since)
    if node.undelivered:
        return NOT_EXPECTED.finding("not delivered yet", since, problem.cause)
    if node.scheduled is not None and node.scheduled.powered_down:
        return NOT_EXPECTED.finding("powered down by the scheduler", since, problem.cause)
    summary = f"no answer ({problem.cause})" if problem.stage == "network" else problem.cause
    return replace(UNREACHABLE, action=problem.mend).finding(summary, since)


def driver_findings(node: Node, now: float) -> Iterator[Finding]:
    if node.garbled_lines:
        yield GARBLED.finding(f"{counted(node.garbled_lines, 'garbled line')} skipped", now)
    health = node.health
    expected, source = node.expected_gpus
    detail = [health.driver_detail] if health and health.driver_detail else []
    match health.driver if health else "starting":
        case "starting":
            yield STARTING.finding("waiting for the GPU driver", now)
        case "paused":
            yield _paused(node, now)
        case "pausing":
            yield PAUSE_STUCK.finding("paused, but the sampler is stuck in the driver", now)
        case "no-library" if expected:
            yield DRIVER_DOWN.finding(
                "no NVIDIA driver: libnvidia-ml.so.1 is missing",
                now,
                f"{source} {counted(expected, 'GPU')}",
            )
        case "no-library":
            yield NO_DRIVER.finding("no NVIDIA driver: libnvidia-ml.so.1 is missing", now)
        case "not-loaded":
            yield DRIVER_DOWN.finding("the NVIDIA driver is not loaded", now, *detail)
        case "mismatch":
            summary = "driver version mismatch between library and kernel module"
            yield DRIVER_MISMATCH.finding(summary, now, *detail)
        case "hung":
            yield DRIVER_HUNG.finding("driver hung: NVML does not answer", now - HUNG_AFTER_S)
        case "denied":
            yield DRIVER_UNREADABLE.finding("no permission to read the GPUs", now, *detail)
        case "failed":
            yield DRIVER_UNREADABLE.finding(": ".join(["cannot read the GPUs", *detail]), now)
        case "ok" if not expected:
            yield NO_DRIVER.finding("the driver shows no GPU", now)


def _paused(node: Node, now: float) -> Finding:
    if node.pause is None:
        return STARTING.finding("resuming after a pause", now)
    why = f": {node.pause.reason}" if node.pause.reason else ""
    return PAUSED.finding(f"paused by {node.pause.operator}{why}", node.pause.at)
