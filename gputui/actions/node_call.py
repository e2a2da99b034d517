"""One request to a node, on a login of its own, with its answer decoded."""

import contextlib
from typing import Any, TypeVar

import msgspec

from gputui.actions.site import Site
from gputui.core.text import clean
from gputui.fleet.problems import LinkError
from gputui.fleet.rpc import StepClient

T = TypeVar("T", bound=msgspec.Struct)


async def call_node(
    site: Site, host: str, request: dict[str, Any], answer: type[T], within_s: float
) -> T | str:
    """A string says why there is no answer."""
    with contextlib.closing(StepClient(site.ssh, site.config.fleet.python)) as client:
        try:
            return msgspec.json.decode(await client.call(host, request, within_s), type=answer)
        except LinkError as error:
            return f"{error.problem.cause}. {error.problem.fix}"
        except (msgspec.MsgspecError, ValueError) as error:
            return clean(f"its answer is garbled: {error}.")
