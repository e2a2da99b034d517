"""Waiting for a node's new boot. It needs nothing from the process that asked for the reboot."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from gputui.actions import audit
from gputui.actions.boot import Boot, ask_boot
from gputui.actions.site import Site
from gputui.core.model import Outcome, Result
from gputui.core.settings.recovery import RecoverySettings
from gputui.core.text import duration
from gputui.fleet.schedulers.protocol import Rebooter, SchedulerError

_BEGINS_WITHIN_S = 300


class RebootResult(NamedTuple):
    result: Result
    #: It answers on a new boot.
    came_back: bool
    #: It stopped answering at some point, or is on a new boot.
    went_down: bool


def begins_within_s(settings: RecoverySettings) -> float:
    """A node that still answers on its old boot after this long is not rebooting."""
    return min(settings.boot_timeout_s, _BEGINS_WITHIN_S)


def is_new_boot(boot: Boot, before: Boot | None, since_request_s: float) -> bool:
    if before is not None and before.id and boot.id:
        return boot.id != before.id
    return boot.uptime_s is not None and boot.uptime_s < since_request_s


async def wait_for_boot(
    site: Site, node: str, host: str, before: Boot | None, requested_at: float
) -> RebootResult:
    """Also completes the node's pending `reboot` entry in the audit log."""
    ended = await _watch(site, node, host, before, requested_at)
    note = await (_await_scheduler if ended.came_back else _withdraw)(site, node)
    result = Result(node, ended.result.outcome, f"{ended.result.detail} {note}".strip())
    pending = await asyncio.to_thread(lambda: site.store.pending_audit("reboot", node))
    if pending:
        [result] = await audit.finish(site.store, [max(pending)], [result])
    return ended._replace(result=result)


async def _watch(
    site: Site, node: str, host: str, before: Boot | None, requested_at: float
) -> RebootResult:
    settings, went_down = site.config.recovery, False
    while True:
        asked_after_s = time.time() - requested_at
        boot = await ask_boot(site, host)
        waited_s = time.time() - requested_at
        if isinstance(boot, str):
            went_down = True
            if asked_after_s >= settings.boot_timeout_s:
                why = f"it has not come back after {duration(waited_s)}. Check its console. {boot}"
                return RebootResult(Result(node, Outcome.FAILED, why), False, True)
        elif is_new_boot(boot, before, waited_s):
            detail = f"back after {duration(waited_s)}."
            return RebootResult(Result(node, Outcome.REBOOTED, detail), True, True)
        elif asked_after_s >= begins_within_s(settings):
            cause = "reboot_command" if settings.reboot_command else "Slurm's RebootProgram"
            why = f"it is still on its old boot after {duration(waited_s)}. Check {cause}."
            return RebootResult(Result(node, Outcome.FAILED, why), False, went_down)
        else:
            before = boot
        await asyncio.sleep(_poll_s(waited_s))


async def _await_scheduler(site: Site, node: str) -> str:
    """The scheduler's daemon on the node may start later than sshd. Returns a note, or nothing."""
    if not isinstance(site.scheduler, Rebooter):
        return ""
    began, within_s = time.monotonic(), begins_within_s(site.config.recovery)
    while True:
        with contextlib.suppress(SchedulerError):
            listed = (await site.require_scheduler().nodes()).get(node)
            if listed is None or not listed.reboot_pending:
                return ""
            if not listed.reboot_issued:  # something else rebooted it, and Slurm would do so again
                return await _withdraw(site, node)
        if (waited_s := time.monotonic() - began) >= within_s:
            return "The scheduler has not seen it come back. Check slurmd there."
        await asyncio.sleep(_poll_s(waited_s))


async def _withdraw(site: Site, node: str) -> str:
    """Or the node would reboot later, with nobody expecting it. Returns a note, or nothing."""
    if site.config.recovery.reboot_command or not isinstance(site.scheduler, Rebooter):
        return ""  # a request that is pending there is somebody else's
    try:
        listed = (await site.require_scheduler().nodes()).get(node)
        if listed is None or not listed.reboot_pending:
            return ""
        if listed.reboot_issued:
            return "Slurm has issued the reboot, and waits for it until its ResumeTimeout."
        await site.scheduler.cancel_reboot(node)
    except SchedulerError as error:
        return f"Withdrawing the request failed, so check the node's state. {error}"
    return "The request was withdrawn from the scheduler."


def _poll_s(waited_s: float) -> float:
    return min(10, max(1, waited_s / 30))
