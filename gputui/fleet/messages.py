"""What passes between the monitor and its collector process, as length-prefixed MessagePack."""

import asyncio
from typing import Literal

import msgspec
from msgspec import Struct

from gputui.core.model import LinkProblem
from gputui.core.telemetry import Report


class SshSettings(Struct, frozen=True):
    config_file: str | None
    #: Where accepted keys go when ssh_config names no usable known_hosts.
    own_known_hosts: str
    transport: Literal["auto", "asyncssh", "ssh"] = "auto"


class Start(Struct, frozen=True, tag=True):
    """The collector's settings. From here on, a node is identified by its index in `hosts`."""

    hosts: list[str]
    paused: frozenset[int]
    ssh: SshSettings
    python: str | None
    interval_s: float
    ignored_adapters: list[str]
    timings_dir: str | None = None
    #: How often to read the timings, in ticks.
    timings_every: int = 1


class SetHosts(Struct, frozen=True, tag=True):
    """The list only grows, so an index never names two nodes. An empty host ends its link."""

    hosts: list[str]
    paused: frozenset[int]
    timings_every: int


class SetPaused(Struct, frozen=True, tag=True):
    nodes: frozenset[int]


class SetInterval(Struct, frozen=True, tag=True):
    interval_s: float


class RetryNow(Struct, frozen=True, tag=True):
    pass


class Heartbeat(Struct, frozen=True, tag=True):
    """The monitor's loop runs. After `lease_s` with no heartbeat, the agents are ended."""

    lease_s: float


Command = Start | Heartbeat | SetHosts | SetPaused | SetInterval | RetryNow


class LinkUp(Struct, frozen=True, tag=True, array_like=True):
    node: int
    login_noise: str


class LinkDown(Struct, frozen=True, tag=True, array_like=True):
    node: int
    problem: LinkProblem


class Reported(Struct, frozen=True, tag=True, array_like=True):
    node: int
    report: Report


class Garbled(Struct, frozen=True, tag=True, array_like=True):
    node: int
    lines: int


class Undecoded(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """A report as its agent wrote it. The feed decodes it, and passes it on only if garbled."""

    node: int
    line: bytes


Event = LinkUp | LinkDown | Reported | Garbled | Undecoded


class Samples(Struct, frozen=True, array_like=True):
    """One float32 row for each of `nodes`, which all have `gpus` GPUs. NaN is unknown."""

    gpus: int
    nodes: list[int]
    rows: bytes


class Batch(Struct, frozen=True, array_like=True):
    at: float
    events: list[Event]
    samples: list[Samples]
    #: How long the collector was busy since its last batch.
    busy_s: float = 0.0


def frame(message: Command | Batch) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "big") + body


async def read_frame(stream: asyncio.StreamReader) -> bytes | None:
    """The next frame's body, or None once the other side has gone."""
    try:
        return await stream.readexactly(int.from_bytes(await stream.readexactly(4), "big"))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
