"""What a recorder sends, as length-prefixed MessagePack. Nothing is ever sent to it.

After `Hello` comes a snapshot: `Fleet`, every node in `Updates`, the scheduler's reading, a `Tick`
and the jobs. Then come the changes of each tick, and between them the history, newest first.
"""

import math
from typing import Any, TypedDict

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gputui.core.model import Baseline, Finding, KernelEvent, LinkProblem, State
from gputui.core.telemetry import Health, Inventory, Port
from gputui.diagnosis.counters import GrowthHistory
from gputui.diagnosis.jobs.model import JobReport
from gputui.monitoring.scheduler_reader import SchedulerReading

#: Raise it with any change to these frames, or to what they hold.
PROTOCOL = 5


class Hello(Struct, frozen=True):
    """Every release must be able to read it."""

    release: str
    protocol: int
    #: A digest of each setting that must be the same, by a name for people.
    settings: dict[str, str] = {}
    refused: bool = False


class Array(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Array":
        return cls(values.dtype.str, values.shape, values.tobytes())

    def rows(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        values = np.frombuffer(self.data, self.dtype, math.prod(self.shape))
        return np.take(values.reshape(self.shape), rows, axis=0)


class NodeFields(TypedDict, total=False):
    """Those of a node's fields that have changed. All but `growth` are named as in `Node`."""

    problem: LinkProblem | None
    login_noise: str
    garbled_lines: int
    dropped_kernel_lines: int
    inventory: Inventory | None
    health: Health | None
    findings: tuple[Finding, ...]
    state: State
    gpu_count: int
    most_gpus_seen: int
    baseline: Baseline
    ports_seen_active: set[str]
    awaiting_recovery: set[int]
    recovered_at: dict[int, float]
    ports_at_best: dict[str, Port]
    mounted_at: dict[str, float]
    last_job_ids: dict[int, str]
    events: tuple[KernelEvent, ...]
    growth: GrowthHistory


class Fleet(Struct, frozen=True, tag=True):
    """It holds from the next `Tick` on."""

    #: In the order of the arrays' rows, each with its SSH destination once that is resolved.
    nodes: dict[str, str | None]


class Updates(Struct, frozen=True, tag=True):
    nodes: dict[str, NodeFields]


class Tick(Struct, frozen=True, tag=True):
    at: float
    interval_s: float
    live: Array
    sampled_at: Array
    hosts: Array
    gpus: Array
    groups: Array
    notices: tuple[Finding, ...]


class JobUpdate(Struct, frozen=True, tag=True):
    report: JobReport
    trace: Array


class JobsDone(Struct, frozen=True, tag=True):
    """The `JobUpdate`s since the last one are all the jobs."""

    trace_interval_s: float
    node_points: Array | None
    invalid_files: dict[str, list[str]]


class EarlierTick(Struct, frozen=True, tag=True):
    at: float
    hosts: Array
    gpus: Array


class EarlierPoints(Struct, frozen=True, tag=True):
    node_points: Array


Frame = (
    Fleet | Updates | SchedulerReading | Tick | JobUpdate | JobsDone | EarlierTick | EarlierPoints
)


def _plain(value: Any) -> Any:
    """A figure that a rule took from an array."""
    return value.item()


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
decode = msgspec.msgpack.Decoder(Frame, strict=False).decode
decode_hello = msgspec.msgpack.Decoder(Hello).decode


def encoded(frame: Hello | Frame) -> bytes:
    body = _encode(frame)
    return len(body).to_bytes(4, "big") + body
