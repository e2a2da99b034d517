"""Why gputui cannot read a node: its connection, a pause or its driver."""

from collections.abc import Iterator
from dataclasses import replace

from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.core.telemetry import Health
from gputui.core.text import counted
from gputui.diagnosis.node import Node
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rule_set import RuleSet
from gputui.diagnosis.rules.gpus import LOST
from gputui.node.driver import HUNG_AFTER_S

_INFO, _WARNING, _CRITICAL = Severity.INFO, Severity.WARNING, Severity.CRITICAL
_LINK, _DRIVER = Component.CONNECTION, Component.DRIVER
_WAIT = "Wait a moment."
NO_ANSWER = "no answer"

#: The node has neither answered nor failed yet.
CONNECTING = Rule("connecting", _INFO, _LINK, _WAIT, blind=True, remedy=Remedy.NONE)
#: SSH, the host key, the login or the agent failed. The finding says which, and how to fix it.
UNREACHABLE = Rule(
    "unreachable", _WARNING, _LINK, "Run `gputui doctor`.", blind=True, remedy=Remedy.TELL_SITE
)
#: The node is silent, and is powered down or not delivered yet.
NOT_EXPECTED = Rule("not-expected", _INFO, _LINK, blind=True, remedy=Remedy.NONE)
#: No sample has come for three intervals plus 1.5 s. The node's values are blanked.
STALE = Rule(
    "stale",
    _WARNING,
    _LINK,
    "gputui reconnects if the silence lasts.",
    blind=True,
    remedy=Remedy.WATCH,
)
#: Lines that did not come from the agent were skipped.
GARBLED = Rule(
    "garbled",
    _INFO,
    _LINK,
    "Find what else prints on this node's SSH sessions.",
    remedy=Remedy.TELL_SITE,
)
#: An operator paused the node's GPU sampling.
PAUSED = Rule(
    "paused",
    _INFO,
    _DRIVER,
    "A reset lifts its own pause. End any other with `gputui unpause`.",
    blind=True,
    remedy=Remedy.NONE,
)
#: The node is paused, but the sampler is stuck in the driver and still holds its handles.
PAUSE_STUCK = Rule(
    "pause-stuck",
    _WARNING,
    _DRIVER,
    "A GPU reset would be refused. If this lasts, only a reboot frees the driver.",
    blind=True,
    remedy=Remedy.WATCH,
)
#: The GPU driver is starting.
STARTING = Rule("driver-starting", _INFO, _DRIVER, _WAIT, blind=True, remedy=Remedy.NONE)
#: The node has no GPU driver or no GPU, and nothing says that it should.
NO_DRIVER = Rule(
    "no-driver",
    _WARNING,
    _DRIVER,
    "Install the GPUs' driver, or leave this node out of the fleet if it has no GPU.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)
#: This user may not read the GPU driver, or it fails or crashes.
DRIVER_UNREADABLE = Rule(
    "driver-unreadable",
    _WARNING,
    _DRIVER,
    "Try the vendor's tool on the node, and check that you may open its devices.",
    blind=True,
    remedy=Remedy.TELL_SITE,
)
#: A node that should have GPUs has no NVML library, or no kernel module loaded.
DRIVER_DOWN = Rule(
    "driver-down",
    _CRITICAL,
    _DRIVER,
    "Drain it, then load the driver's module or reinstall it.",
    remedy=Remedy.DRAIN,
)
#: The driver's library and its kernel module differ in version.
DRIVER_MISMATCH = Rule(
    "driver-mismatch",
    _CRITICAL,
    _DRIVER,
    "Drain it, then `gputui reboot`: the driver was upgraded, and new GPU jobs will fail.",
    remedy=Remedy.REBOOT,
    certain=True,
)
#: The driver has not started, or no GPU has answered, in 10 s. NVML's first start without the
#: persistence daemon is given 45 s.
DRIVER_HUNG = Rule(
    "driver-hung", _CRITICAL, _DRIVER, "Drain it, then `gputui reboot`.", remedy=Remedy.REBOOT
)

_DRIVER_ABSENT = {
    "no-library": "no {vendor.title} driver: its {vendor.interface} library is missing",
    "not-loaded": "no {vendor.title} driver: its kernel module is not loaded",
}
_DRIVER_STATES = {
    "starting": (STARTING, "waiting for the GPU driver"),
    "pausing": (PAUSE_STUCK, "paused, but the sampler is stuck in the driver"),
    "gpu-lost": (LOST, "the driver will not start: a GPU is lost or needs a reset"),
    "mismatch": (DRIVER_MISMATCH, "driver version mismatch between library and kernel module"),
    "hung": (DRIVER_HUNG, "driver hung: {vendor.interface} does not answer"),
    "denied": (DRIVER_UNREADABLE, "no permission to read the GPUs"),
    "failed": (DRIVER_UNREADABLE, "the GPUs cannot be read"),
}


def link_finding(node: Node) -> Finding | None:
    if node.live:
        return None
    problem, since = node.problem, node.heard_at
    if problem is None:
        if node.health is None or node.awaits_first_sample:
            return CONNECTING.finding("connecting", since)
        return STALE.finding("no data", since)
    if node.undelivered:
        return NOT_EXPECTED.finding("not delivered yet", since, problem.cause)
    if node.scheduled is not None and node.scheduled.powered_down:
        return NOT_EXPECTED.finding("powered down by the scheduler", since, problem.cause)
    summary = f"{NO_ANSWER} ({problem.cause})" if problem.stage == "network" else problem.cause
    return replace(UNREACHABLE, action=problem.fix).finding(summary, since)


def driver_findings(node: Node, now: float) -> Iterator[Finding]:
    if node.garbled_lines:
        yield GARBLED.finding(f"{counted(node.garbled_lines, 'garbled line')} skipped", now)
    health = node.health or Health("starting")
    expected, source = node.expected_gpus
    if health.driver == "paused":
        yield _paused(node, now)
    elif health.driver == "ok":
        if not expected:
            yield NO_DRIVER.finding("the driver shows no GPU", now)
    elif health.driver in _DRIVER_ABSENT:
        rule = DRIVER_DOWN if expected else NO_DRIVER
        evidence = [f"{source} {counted(expected, 'GPU')}"] if expected else []
        yield rule.finding(_DRIVER_ABSENT[health.driver].format(vendor=node.vendor), now, *evidence)
    else:
        rule, summary = _DRIVER_STATES[health.driver]
        since = now - HUNG_AFTER_S if rule is DRIVER_HUNG else now
        summary = summary.format(vendor=node.vendor)
        yield rule.finding(summary, since, *filter(None, [health.driver_detail]))


def _paused(node: Node, now: float) -> Finding:
    if node.pause is None:
        return STARTING.finding("resuming after a pause", now)
    why = f": {node.pause.reason}" if node.pause.reason else ""
    return PAUSED.finding(f"paused by {node.pause.operator}{why}", node.pause.at)


RULES = RuleSet(lambda node, _, now: driver_findings(node, now), order=20)
