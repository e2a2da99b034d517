"""Which boot a node is on, and whether the node is the host that gputui runs on."""

import ipaddress
import socket
from typing import NamedTuple

import msgspec

from gputui.actions.node_call import call_node
from gputui.actions.site import Site
from gputui.core.hostlist import THIS_HOST
from gputui.core.text import clean
from gputui.core.vendors import Vendor, vendor_named
from gputui.node.boot import BOOT_ID
from gputui.node.files import Files

_ANSWER_WITHIN_S = 15


class Boot(NamedTuple):
    #: Empty if the node hides it.
    id: str
    uptime_s: float | None


class _Answer(msgspec.Struct):
    id: str
    uptime_s: float | None
    vendor: str | None = None


async def ask_boot_and_vendor(site: Site, host: str) -> tuple[Boot, Vendor] | str:
    """A string says why the node does not answer."""
    answer = await call_node(site, host, {"op": "boot"}, _Answer, _ANSWER_WITHIN_S)
    if isinstance(answer, str):
        return answer
    return Boot(clean(answer.id, 100), answer.uptime_s), vendor_named(answer.vendor)


async def ask_boot(site: Site, host: str) -> Boot | str:
    answer = await ask_boot_and_vendor(site, host)
    return answer if isinstance(answer, str) else answer[0]


async def read_boot(site: Site, host: str) -> Boot | None:
    """None if the node does not answer."""
    boot = await ask_boot(site, host)
    return None if isinstance(boot, str) else boot


def is_own_host(host: str, boot: Boot | None) -> bool:
    """The boot id tells under any alias, and from inside a container on that host."""
    if boot is not None and boot.id:
        return boot.id == Files().text(BOOT_ID)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return _short(host) in (THIS_HOST, _short(socket.gethostname()))
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((host, 0))  # only a local address can be bound
    except OSError:
        return False
    return True


def _short(name: str) -> str:
    return name.partition(".")[0].lower()
