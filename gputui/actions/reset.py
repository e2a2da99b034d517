"""Reset: pause a node's monitors, reset its GPUs, read them back, and watch it again."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from gputui.actions import audit
from gputui.actions.action import Action, HowTo, Note, Option, Preview, named, refusal_notes
from gputui.actions.boot import ask_boot_and_vendor, is_own_host
from gputui.actions.node_call import call_node
from gputui.actions.occupancy import Occupancy, read_occupancies, read_occupancy
from gputui.actions.reset_policy import (
    Answer,
    argument_for,
    gpus_named,
    judge,
    taken_by_reset,
    why_held,
    why_not_listed,
)
from gputui.actions.site import Site, operator_name
from gputui.core import hostlist
from gputui.core.errors import InputError
from gputui.core.model import BY_RESET, GPU_FLAG, Outcome, Pause, Result
from gputui.core.vendors import NVIDIA, Vendor

if TYPE_CHECKING:
    from gputui.diagnosis.node import Node

#: How long the monitors get to let go of the GPUs.
RELEASE_WITHIN_S = 30.0
# A login, and one reading of GPUs that are slow to start.
_READ_WITHIN_S = 90
_AT_ONCE = 8

#: Only a dialog offers it. A command leaves out --gpu.
EVERY_GPU = Option("", "a", "every GPU")


class Reset(Action):
    verb = "reset"

    def __init__(
        self,
        site: Site,
        hosts: Mapping[str, str],
        gpus: Sequence[int] | None = None,
        reason: str = "",
        vendors: Mapping[str, Vendor] | None = None,
    ) -> None:
        """`hosts` has each node with the name by which ssh reaches it. None is every GPU.

        For the preview, `read` asks each node that is not in `vendors` for its own.
        """
        super().__init__(site, list(hosts))
        if gpus is not None and (not gpus or min(gpus) < 0):
            raise InputError("Name a GPU by its index, which starts at 0.")
        self._named = None if gpus is None else sorted(set(gpus))
        self._hosts, self._reason = hosts, reason
        self._shown: dict[str, Occupancy] = {}
        self._vendors = dict(vendors or {})

    @property
    def gpus(self) -> list[int] | None:
        return None if EVERY_GPU in self.chosen else self._named

    def question(self, nodes: Sequence[str]) -> str:
        alike: dict[str, list[str]] = {}
        for node in nodes:
            gpus = taken_by_reset(self.gpus, self._shown_vendor(node))
            alike.setdefault(gpus_named(gpus), []).append(node)
        parts = (f"{gpus} of {named(names)}" for gpus, names in alike.items())
        return f"Reset {', and '.join(parts) or gpus_named(self.gpus)}?"

    async def read(self) -> None:
        self._shown = await read_occupancies(self.site, self.nodes)
        slots = asyncio.Semaphore(_AT_ONCE)

        async def ask(node: str) -> None:
            async with slots:
                answer = await ask_boot_and_vendor(self.site, self._hosts[node])
            if not isinstance(answer, str):
                self._vendors[node] = answer[1]

        free = (name for name, each in self._shown.items() if not _why_busy(each))
        await asyncio.gather(*(ask(name) for name in free if name not in self._vendors))

    def _shown_vendor(self, node: str) -> Vendor:
        return self._vendors.get(node, NVIDIA)

    def preview(self, how_to: HowTo) -> Preview:
        refused = {name: why for name, each in self._shown.items() if (why := _why_busy(each))}
        changes = [name for name in self.nodes if name not in refused]
        if not changes:
            return Preview([refusal_notes(refused)], [], is_refused=True)
        serving = hostlist.compress(
            name
            for name, each in self._shown.items()
            if name in changes and each.node and each.node.in_service
        )
        alike: dict[str, list[str]] = {}
        for name in changes:
            alike.setdefault(self._shown_vendor(name).name, []).append(name)
        undrained = f"{serving}: not drained. A job that starts during the reset may fail."
        blocks = [
            refusal_notes(refused),
            *(self._steps(names, is_all=len(alike) == 1) for names in alike.values()),
            [Note(undrained, "warning")] * bool(serving),
            [Note("A reset destroys evidence for a warranty claim. Collect that first.", "muted")],
        ]
        some = any(taken_by_reset(self._named, self._shown_vendor(name)) for name in changes)
        return Preview(blocks, changes, options=[EVERY_GPU] * some)

    def _steps(self, nodes: Sequence[str], is_all: bool) -> list[Note]:
        """For nodes of one vendor."""
        vendor = self._shown_vendor(nodes[0])
        every_gpu = vendor.reset.every_gpu
        command = [*self.site.config.recovery.reset_command_for(vendor), every_gpu or "GPU"]
        steps = (
            f"{hostlist.compress(nodes)}: "
            * (not is_all)
            + f"Pauses every monitor there, runs `{' '.join(command)}` on the node, reads the "
            f"GPU{'s' * bool(every_gpu)} back, and lifts the pause. It is refused if any other "
            "program holds a GPU."
        )
        wider = f"A reset of one {vendor.title} GPU takes those linked to it, so all are reset."
        return [Note(steps), *[Note(wider, "warning")] * bool(every_gpu)]

    async def apply(self) -> list[Result]:
        await asyncio.to_thread(lambda: self.site.store.check_writable())
        slots = asyncio.Semaphore(_AT_ONCE)
        occupancies = await read_occupancies(self.site, self.nodes)

        async def visit(node: str) -> Result:
            async with slots:
                return await self._visit(node, occupancies[node])

        return await asyncio.gather(*map(visit, self.nodes))

    async def _visit(self, node: str, occupancy: Occupancy) -> Result:
        if node in self._shown and (why := _why_busy(self._shown[node])):
            return await self._record(node, Outcome.REFUSED, why)  # the yes did not cover it
        if why := _why_busy(occupancy):
            return await self._record(node, Outcome.REFUSED, why)
        answer = await ask_boot_and_vendor(self.site, self._hosts[node])
        if is_own_host(self._hosts[node], None if isinstance(answer, str) else answer[0]):
            why = "gputui runs on this host. Reset it from another one, or by hand."
            return await self._record(node, Outcome.REFUSED, why)
        if isinstance(answer, str):
            return await self._record(node, Outcome.FAILED, f"it does not answer: {answer}")
        shown, vendor = taken_by_reset(self.gpus, self._shown_vendor(node)), answer[1]
        self._vendors[node], gpus = vendor, taken_by_reset(self.gpus, vendor)
        if node in self._shown and shown and not gpus:  # the yes did not cover the others
            why = f"a reset takes all of its {vendor.title} GPUs. Ask for every GPU."
            return await self._record(node, Outcome.REFUSED, why)
        ours = Pause(operator_name() + BY_RESET, time.time(), f"resetting {gpus_named(gpus)}")
        try:
            pause = await asyncio.to_thread(self._pause, node, ours)
            if pause != ours and pause.is_for_reset:
                why = (
                    f"{pause.operator.removesuffix(BY_RESET)} is resetting it already. If that "
                    f"reset was killed, run `gputui unpause {node}`."
                )
                return await self._record(node, Outcome.REFUSED, why)
            return await self._reset(node, vendor)
        finally:
            await asyncio.to_thread(_lift, self.site, [node], lambda pause: pause == ours)

    def _pause(self, node: str, ours: Pause) -> Pause:
        """Returns the pause that is in force: ours, or an earlier one."""
        store = self.site.store
        longest_s = RELEASE_WITHIN_S + self.site.config.recovery.command_timeout_s
        abandoned_before = ours.at - longest_s - 3 * _READ_WITHIN_S
        with store.audited(entries := []):
            earlier = store.pauses.by_node().get(node)
            if earlier and not (earlier.is_for_reset and earlier.at < abandoned_before):
                return earlier
            store.pauses.set([node], ours)
            entries += audit.entries("pause", [Result(node, Outcome.PAUSED)], ours.reason)
        return ours

    async def _reset(self, node: str, vendor: Vendor) -> Result:
        site, host, settings = self.site, self._hosts[node], self.site.config.recovery
        release = {"op": "await-release", "wait_s": RELEASE_WITHIN_S}
        found = await call_node(site, host, release, Answer, RELEASE_WITHIN_S + _READ_WITHIN_S)
        if isinstance(found, str):
            return await self._record(node, Outcome.FAILED, f"it does not answer: {found}")
        if why := why_held(found.holders) or _why_busy(await read_occupancy(site, node)):
            return await self._record(node, Outcome.REFUSED, why)
        if why := why_not_listed(found.gpus, self.gpus, vendor):
            return await self._record(node, Outcome.FAILED, why)
        indexes = taken_by_reset(self.gpus, vendor) or range(len(found.gpus))
        argv = [*settings.reset_command_for(vendor), argument_for(found.gpus, indexes, vendor)]
        ids = await self._audit(Result(node, Outcome.UNKNOWN, "not read back"))
        request = {"op": "reset", "argv": argv, "within_s": settings.command_timeout_s}
        within_s = settings.command_timeout_s + _READ_WITHIN_S
        answer = await call_node(site, host, request, Answer, within_s)
        if isinstance(answer, str):
            result = Result(node, Outcome.UNKNOWN, f"it stopped answering in the reset: {answer}")
        else:
            result = judge(node, answer, indexes, argv[0], vendor)
        return (await audit.finish(site.store, ids, [result]))[0]

    async def _record(self, node: str, outcome: Outcome, why: str) -> Result:
        await self._audit(result := Result(node, outcome, why))
        return result

    async def _audit(self, result: Result) -> list[int]:
        gpus = taken_by_reset(self.gpus, self._shown_vendor(result.name))
        flags = tuple(f"{GPU_FLAG}{index}" for index in gpus or ())
        reasons = {result.name: self._reason}
        return await audit.begin(self.site.store, self.verb, [result], reasons, flags)


def gpus_to_reset(nodes: Sequence["Node"]) -> list[int] | None:
    """The GPUs whose findings call for a reset, if all the nodes agree. Otherwise every GPU."""
    first, *others = ({f.gpu for f in node.findings if f.remedy.resets} for node in nodes)
    if None in first or any(other != first for other in others):
        return None
    return sorted(gpu for gpu in first if gpu is not None) or None


async def lift_reset_pause(site: Site, nodes: Sequence[str]) -> None:
    """Lifts the pauses that a killed reset left behind. A person's pause stays."""
    await asyncio.to_thread(_lift, site, nodes, lambda pause: pause.is_for_reset)


def _lift(site: Site, nodes: Sequence[str], is_ours: Callable[[Pause], bool]) -> None:
    store = site.store
    with store.audited(entries := []):
        pauses = store.pauses.by_node()
        lifted = [node for node in nodes if node in pauses and is_ours(pauses[node])]
        store.pauses.set(lifted, None)
        results = [Result(node, Outcome.UNPAUSED) for node in lifted]
        entries += audit.entries("unpause", results, "the reset has ended")


def _why_busy(occupancy: Occupancy) -> str:
    """On a node that no scheduler has, only the search for holders protects a job."""
    return occupancy.obstacle if occupancy.is_scheduled else ""
