"""Looks at a node with the live rules, to see whether its fault has gone."""

import time
from collections.abc import Callable

from gputui.actions.site import Site
from gputui.core.model import Finding, Remedy
from gputui.core.recovery_records import StepState
from gputui.diagnosis.node import Node
from gputui.diagnosis.rules import boot, reachability
from gputui.monitoring.monitor import Monitor

_WINDOW_TICKS = 3
# Its sshd is up before its driver, its fabric and its mounts are.
_SETTLES_WITHIN_S = 300


def judge(node: Node, fault: Finding | None) -> tuple[StepState, str]:
    """RUNNING while it may still be starting."""
    just_booted = node.health is not None and node.health.just_booted
    starting = [
        f
        for f in node.findings
        if f.blind or boot.is_excused(f) or (just_booted and f.rule == reachability.DRIVER_DOWN.id)
    ]
    left = [
        f
        for f in node.findings
        if f.is_fault
        and f not in starting
        and (
            f.remedy.drains or f.remedy is Remedy.RESET_WHEN_IDLE or (fault and f.key == fault.key)
        )
    ]
    if left:
        still = "still there" if fault and left[0].rule == fault.rule else "another fault"
        return StepState.FAULTY, f"{still}: {left[0].summary}"
    if starting:
        return StepState.RUNNING, starting[0].summary
    return StepState.DONE, "the fault has gone" if fault else "it shows no fault"


async def verify(
    site: Site, name: str, host: str, fault: Finding | None, waiting: Callable[[str], None]
) -> tuple[StepState, str]:
    monitor = Monitor(site, {name: host})
    give_up_at = time.monotonic() + min(_SETTLES_WITHIN_S, site.config.recovery.boot_timeout_s)
    async with monitor.running():
        while True:
            await monitor.watch(_WINDOW_TICKS * monitor.interval_s)
            state, detail = judge(monitor.nodes[0], fault)
            if state is not StepState.RUNNING:
                return state, detail
            if time.monotonic() > give_up_at:
                return StepState.UNKNOWN, f"it cannot be judged: {detail}"
            waiting(f"waiting: {detail}")
