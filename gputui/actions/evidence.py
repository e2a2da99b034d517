"""`collect`: brings a node's evidence into the store before a reboot destroys it."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gputui.actions.action import Action, HowTo, Note, Preview, named
from gputui.actions.site import Site, operator_name
from gputui.core import hostlist
from gputui.core.artifacts import Artifact, items_of
from gputui.core.errors import GputuiError
from gputui.core.model import AuditEntry, Outcome, Result
from gputui.core.text import clean
from gputui.core.vendors import vendor_named
from gputui.fleet.problems import LinkError
from gputui.fleet.rpc import StepClient

REPORT_WITHIN_S = 300
# In base64 it must fit a node's answer.
MOST_REPORT_BYTES = 20 << 20
_QUICK_S = 30
# At most this many quick programs run, counting each check of sudo.
_QUICK_RUNS = 18
_AT_ONCE = 8


class _Item(msgspec.Struct):
    content: bytes = b""
    origin: str = ""
    problem: str = "the node left it out"


class _Answer(msgspec.Struct):
    items: dict[str, _Item]
    simulated: bool = False
    vendor: str | None = None


class CollectResult(NamedTuple):
    result: Result
    exhibits: list[Artifact]

    @property
    def artifacts(self) -> list[Artifact]:
        return self.exhibits  # the field keeps its released name


class Collect(Action):
    verb = "collect"

    def __init__(
        self, site: Site, hosts: Mapping[str, str], within_s: float = REPORT_WITHIN_S
    ) -> None:
        super().__init__(site, list(hosts))
        self._hosts, self._within_s = hosts, within_s
        #: Each node's items, once it is applied.
        self.collected: list[CollectResult] = []

    def question(self, nodes: Sequence[str]) -> str:
        return f"Collect from {named(nodes)}?"

    def preview(self, how_to: HowTo) -> Preview:
        text = (
            "Stores what the GPU vendor's tools report, the chassis serial and the GPU "
            "slots, through sudo -n where that is allowed. Do it before a reboot or a reset."
        )
        return Preview([[Note(text)]], self.nodes)

    async def apply(self) -> list[Result]:
        self.collected = await collect(self.site, self._hosts, self._within_s)
        return [each.result for each in self.collected]


async def collect(
    site: Site, hosts: Mapping[str, str], within_s: float = REPORT_WITHIN_S
) -> list[CollectResult]:
    """`hosts` has each node with the name by which ssh reaches it."""
    site.refuse_if_read_only()
    await asyncio.to_thread(site.store.check_writable)
    if paused := (await asyncio.to_thread(site.store.operator_state)).pauses.keys() & hosts.keys():
        names = hostlist.compress(paused)
        raise GputuiError(
            f"{names}: paused, so its GPUs must be left alone. Run `gputui unpause {names}`."
        )
    request: dict[str, Any] = {
        "op": "collect",
        "quick_s": _QUICK_S,
        "report_s": within_s,
        "report_bytes": MOST_REPORT_BYTES,
    }
    timeout_s, slots = 2 * within_s + _QUICK_RUNS * _QUICK_S, asyncio.Semaphore(_AT_ONCE)

    async def visit(node: str) -> CollectResult:
        async with slots:
            began = time.time()
            try:
                reply = await client.call(hosts[node], request, timeout_s)
                answer: _Answer | str = msgspec.json.decode(reply, type=_Answer)
            except LinkError as error:
                answer = f"{error.problem.cause}. {error.problem.fix}"
            except (msgspec.MsgspecError, ValueError) as error:
                answer = clean(f"the node's answer is garbled: {error}")
            return await asyncio.to_thread(_store, site, node, began, answer)

    with contextlib.closing(StepClient(site.ssh, site.config.fleet.python)) as client:
        return await asyncio.gather(*map(visit, hosts))


def _store(site: Site, node: str, at: float, answer: _Answer | str) -> CollectResult:
    """`answer` is a string if the node did not answer, and then says why."""
    contents: dict[Artifact, bytes] = {}
    if isinstance(answer, str):
        result = Result(node, Outcome.FAILED, answer)
    else:
        for name in items_of(vendor_named(answer.vendor)):
            item = answer.items.get(name, _Item())
            origin, problem = clean(item.origin, 200), clean(item.problem, 400)
            artifact = Artifact(
                node, at, name, answer.simulated, origin, problem, len(item.content)
            )
            contents[artifact] = item.content
        result = _result(node, list(contents))
    entry = AuditEntry(at, operator_name(), "collect", node, "", result.outcome, result.detail)
    with site.store.audited([entry]):
        for artifact, content in contents.items():
            site.store.collected.insert(artifact, content)
    return CollectResult(result, list(contents))


def _result(node: str, artifacts: list[Artifact]) -> Result:
    lacking = [artifact for artifact in artifacts if artifact.state != "stored"]
    count = f"{len(artifacts) - len(lacking)} of {len(artifacts)} items"
    notes = [count + " (SIMULATED)" * artifacts[0].simulated]
    notes += [f"{artifact.item} is {artifact.state}: {artifact.problem}" for artifact in lacking]
    outcome = Outcome.RECORDED if any(artifact.size for artifact in artifacts) else Outcome.FAILED
    return Result(node, outcome, "; ".join(notes))


# Released names.
Haul = CollectResult
