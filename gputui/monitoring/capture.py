"""`doctor --capture`: saves one node's raw answers, which `explain` and the tests replay."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.errors import GputuiError, InputError
from gputui.core.text import clean
from gputui.diagnosis.capture import Capture
from gputui.fleet.problems import LinkError
from gputui.fleet.rpc import StepClient
from gputui.node.driver import STARTS_WITHIN_S

_ANSWER_WITHIN_S = 2 * STARTS_WITHIN_S


async def save_capture(site: Site, path: Path) -> str:
    """Returns the node's name. It never writes over a file."""
    if await asyncio.to_thread(path.exists):
        raise InputError(f"{path} is there already. Name another file, or remove that one.")
    hosts = await site.hosts()
    if len(hosts) != 1:
        raise InputError(
            f"A capture is of one node, not of {hostlist.compress(hosts)}. Choose one with -w."
        )
    [(node, host)] = hosts.items()
    if node in (await asyncio.to_thread(site.store.operator_state)).pauses:
        raise GputuiError(
            f"{node} is paused, so its GPUs may not be read. Run `gputui unpause {node}`."
        )
    request = {"op": "capture", "ignored_adapters": site.config.fleet.ignore_adapters}
    try:
        with contextlib.closing(StepClient(site.ssh, site.config.fleet.python)) as caller:
            answer = await caller.call(host, request, _ANSWER_WITHIN_S)
        capture = msgspec.json.decode(answer, type=Capture)
    except LinkError as error:
        raise GputuiError(f"{node}: {error.problem.cause}. {error.problem.fix}") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise GputuiError(clean(f"{node}'s answer is garbled: {error}. Try again.")) from None
    _write(path, msgspec.json.format(msgspec.json.encode(capture), indent=1) + b"\n")
    return node


def _write(path: Path, content: bytes) -> None:
    try:
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
