"""Reboot: have a drained, empty node rebooted, by the site's command or by the scheduler."""

import asyncio
import contextlib
import itertools
import shutil
import time
from collections.abc import Mapping, Sequence

from gputui.actions import audit
from gputui.actions.action import Action, HowTo, Note, Preview, refusal_notes
from gputui.actions.boot import Boot, is_own_host, read_boot
from gputui.actions.drain_policy import held_by, is_ours, same_drain
from gputui.actions.occupancy import Occupancy, read_occupancies
from gputui.actions.reboot_wait import RebootResult, begins_within_s, is_new_boot, wait_for_boot
from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.model import Outcome, Result, SchedulerNode
from gputui.core.text import duration, last_line
from gputui.fleet.schedulers.protocol import NoAnswerError, Rebooter, RebootSettings, SchedulerError
from gputui.fleet.schedulers.runner import CommandRunner

__all__ = ["Reboot", "RebootResult", "wait_for_boot", "why_no_reboot"]

_AT_ONCE = 8
_SET_COMMAND = "Set reboot_command under [recovery]"
_CHECK_COMMAND = "Check reboot_command under [recovery]."
#: A GPU server often needs this long to boot.
_SLOW_BOOT_S = 600


async def why_no_reboot(site: Site) -> str:
    """Empty if this site has a way to reboot a node."""
    if (scheduler := site.scheduler) is None:
        return "A reboot needs a drain, and so a scheduler. Set kind under [scheduler]."
    if command := site.config.recovery.reboot_command:
        return "" if shutil.which(command[0]) else f"Cannot run {command[0]}. {_CHECK_COMMAND}"
    if not isinstance(scheduler, Rebooter):
        return f"This scheduler cannot reboot a node. {_SET_COMMAND}."
    try:
        if not (await scheduler.reboot_settings()).program:
            return f"Slurm has no RebootProgram. {_SET_COMMAND}, or RebootProgram in slurm.conf."
    except SchedulerError as error:
        return str(error)
    return ""


def why_refused(name: str, occupancy: Occupancy, shown: SchedulerNode | None = None) -> str:
    """`shown` is the node as the operator saw it."""
    if (node := occupancy.node) is None:
        return occupancy.obstacle
    if node.reboot_pending:
        return "the scheduler is rebooting it already. Wait until it is back."
    if node.reason and not is_ours(node):
        return (
            f"{node.reason_by or 'someone else'} took it out of service: “{node.reason}”. "
            f"Ask them, or take it over with `gputui drain {name} --force`."
        )
    if not (node.taken_out and is_ours(node)):
        return f"gputui has not drained it. Run `gputui drain {name}` first."
    if shown is not None and not same_drain(node, shown.reason or ""):
        return f"it changed meanwhile: {node.reason}"
    return occupancy.obstacle


class Reboot(Action):
    verb = "reboot"

    def __init__(self, site: Site, hosts: Mapping[str, str]) -> None:
        """`hosts` has each node with the name by which ssh reaches it."""
        super().__init__(site, list(hosts))
        self._hosts = hosts
        #: From `request`: each node's boot just before, and when its reboot was asked for.
        self.before: dict[str, Boot | None] = {}
        self.requested_at: dict[str, float] = {}
        self._requests: list[Result] = []
        self._shown: dict[str, Occupancy] = {}
        self._refused: dict[str, str] = {}
        #: Set if the scheduler is the one to reboot.
        self._settings: RebootSettings | None = None

    @property
    def under_way(self) -> list[str]:
        """After `request`, the nodes whose reboot may have begun."""
        return [r.name for r in self._requests if r.outcome in (Outcome.STARTED, Outcome.UNKNOWN)]

    async def read(self) -> None:
        site = self.site
        shown, no_way = await read_occupancies(site, self.nodes), await why_no_reboot(site)
        if not (no_way or site.config.recovery.reboot_command):
            assert isinstance(site.scheduler, Rebooter)
            self._settings = await site.scheduler.reboot_settings()
        refused = {name: no_way or why_refused(name, shown[name]) for name in self.nodes}
        self._shown, self._refused = shown, {name: why for name, why in refused.items() if why}

    def preview(self, how_to: HowTo) -> Preview:
        refusals, settings = refusal_notes(self._refused), self.site.config.recovery
        if not (changes := [name for name in self.nodes if name not in self._refused]):
            return Preview([refusals], [], is_refused=True)
        how = "Asks the scheduler to reboot it"
        if settings.reboot_command:
            how = f"Runs `{' '.join(settings.reboot_command)} NODE` on this host"
        steps = (
            f"{how}, and waits up to {duration(settings.boot_timeout_s)} for a new boot. "
            "The node stays drained."
        )
        evidence = "A reboot destroys evidence for a warranty claim. Collect that first."
        blocks = [refusals, [Note(steps)], self._warnings(changes), [Note(evidence, "muted")]]
        return Preview(blocks, changes)

    async def apply(self) -> list[Result]:
        await self.request()
        return await self.wait()

    async def request(self) -> list[Result]:
        no_way, self._requests = await why_no_reboot(self.site), []
        waiting = iter(self.nodes)
        while batch := list(itertools.islice(waiting, _AT_ONCE)):
            self._requests += await self._request(batch, no_way)
        return self._requests

    async def wait(self) -> list[Result]:
        async def wait_for(request: Result) -> Result:
            if request.name not in self.under_way:
                return request
            name = request.name
            before, requested_at = self.before[name], self.requested_at[name]
            ended = await wait_for_boot(self.site, name, self._hosts[name], before, requested_at)
            return ended.result

        return await asyncio.gather(*map(wait_for, self._requests))

    def _warnings(self, changes: Sequence[str]) -> list[Note]:
        nodes = [each.node for name, each in self._shown.items() if each.node and name in changes]
        lines = []
        if held := hostlist.compress(node.name for node in nodes if held_by(node) is not None):
            lines.append(f"{held}: drained by a burn-in. A check that still runs there is lost.")
        if (settings := self._settings) is not None:
            if (timeout_s := settings.resume_timeout_s) is not None and timeout_s < _SLOW_BOOT_S:
                lines.append(
                    f"Slurm's ResumeTimeout is only {timeout_s:g} s. "
                    "It marks a node down if its boot takes longer."
                )
            silent = hostlist.compress(node.name for node in nodes if node.not_responding)
            if silent and not settings.from_controller:
                lines.append(
                    f"{silent}: not responding, so Slurm cannot reboot it. {_SET_COMMAND}."
                )
        return [Note(line, "warning") for line in lines]

    async def _request(self, names: Sequence[str], no_way: str) -> list[Result]:
        site = self.site
        store = await asyncio.to_thread(lambda: site.store)  # it may still be opening
        refused = {name: no_way or self._refused.get(name, "") for name in names}
        asked = [name for name in names if not refused[name]]
        boots = await asyncio.gather(*(read_boot(site, self._hosts[name]) for name in asked))
        self.before |= zip(asked, boots, strict=True)
        with contextlib.ExitStack() as lock:
            await asyncio.to_thread(lock.enter_context, store.exclusively())
            now = await read_occupancies(site, names)
            for name in asked:
                refused[name] = await asyncio.to_thread(self._why_refused, name, now[name])
            entries = [
                Result(name, Outcome.REFUSED, why)
                if (why := refused[name])
                else Result(name, Outcome.UNKNOWN, "not read back")
                for name in names
            ]
            reasons = {name: (each.node and each.node.reason) or "" for name, each in now.items()}
            ids = await audit.begin(store, self.verb, entries, reasons)

        async def send(entry: Result) -> Result:
            return entry if refused[entry.name] else await self._send(entry.name)

        return await audit.finish(store, ids, await asyncio.gather(*map(send, entries)))

    def _why_refused(self, name: str, occupancy: Occupancy) -> str:
        boot, now = self.before[name], time.time()
        if is_own_host(self._hosts[name], boot):
            return "gputui runs on this host. Reboot it from another one, or by hand."
        # The scheduler knows nothing of a reboot that a colleague's reboot_command began.
        settings = self.site.config.recovery
        lasts_s = begins_within_s(settings) if boot else settings.boot_timeout_s
        for entry in self.site.store.pending_audit(self.verb, name).values():
            if now - entry.at < lasts_s and not (boot and is_new_boot(boot, None, now - entry.at)):
                ago = duration(now - entry.at)
                return f"{entry.operator} asked for its reboot {ago} ago. Wait until it is back."
        return why_refused(name, occupancy, self._shown[name].node if self._shown else None)

    async def _send(self, name: str) -> Result:
        self.requested_at[name] = time.time()
        try:
            if self.site.config.recovery.reboot_command:
                return await self._run_command(name)
            assert isinstance(self.site.scheduler, Rebooter)
            await self.site.scheduler.reboot(name)
        except NoAnswerError as error:
            return Result(name, Outcome.UNKNOWN, f"It may still take effect. {error}")
        except SchedulerError as error:
            return Result(name, Outcome.FAILED, str(error))
        return Result(name, Outcome.STARTED, "the scheduler was asked")

    async def _run_command(self, name: str) -> Result:
        settings = self.site.config.recovery
        runner = CommandRunner(
            subject="reboot_command",
            if_absent=_CHECK_COMMAND,
            if_silent="It was killed. If it needs longer, raise command_timeout_s.",
            bin_dir=None,
            timeout_s=settings.command_timeout_s,
        )
        status, output, errors = await runner.run(*settings.reboot_command, name)
        if status != 0:
            said = last_line(errors or output) or "no message"
            why = f"reboot_command ended with status {status} ({said}). {_CHECK_COMMAND}"
            return Result(name, Outcome.FAILED, why)
        return Result(name, Outcome.STARTED, "reboot_command has run")
